"""Divides experts' parameters among ranks."""

from types import MethodType
from typing import Any

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from ..integrations._transformers_experts import is_on_our_kernels
from ..nn._experts import Experts
from ._forward import sharded_forward


def _is_experts(module: Module) -> bool:
    return isinstance(module, Experts) or is_on_our_kernels(module)


def _check(name: str, module: Any, mesh: DeviceMesh) -> None:
    own = list(module.parameters(recurse=False))
    if any(isinstance(parameter, DTensor) for parameter in own):
        raise ValueError(f"{name} is sharded already; call shard_experts once, before fully_shard")
    stacked = {parameter.shape[:1] for parameter in own} == {(module.num_experts,)}
    if not stacked or len(own) != len([*module.parameters(), *module.buffers()]):
        raise ValueError(
            f"{name} cannot be sharded: all its tensors must be its own parameters, with one "
            "entry for each expert, which those of quantized experts and of a norm are not"
        )
    if "forward" in vars(module):
        raise ValueError(f"{name} cannot be sharded: something else has replaced its forward")
    for parameter in own:
        if parameter.device.type not in (mesh.device_type, "cpu", "meta"):
            raise ValueError(f"{name} is on {parameter.device}, but mesh is on {mesh.device_type}")


def shard_experts(model: Module, mesh: DeviceMesh) -> set[Parameter]:
    """Leaves each rank of `mesh` a share of every layer's experts, in place.

    Each rank then passes tokens of its own, which travel to their experts and back. All must run
    each forward and backward pass. The experts' gradients are those of the mean of the ranks'
    losses, as with DDP and FSDP.

    Args:
        model: Holds or is `nn.Experts`, or transformers' experts with
            `experts_implementation="onednn_ops"`. The first rank's values are kept.
        mesh: Has one dimension. Its size need not divide the number of experts.

    Returns:
        The new parameters, `DTensor`s with the old names and shapes, for `fully_shard`'s
        `ignored_params`. `DistributedDataParallel(model)` ignores them by itself.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, as mesh["name"] has; got {mesh.ndim}')
    layers = {name or "model": m for name, m in model.named_modules() if _is_experts(m)}
    if not layers:
        raise ValueError(
            "model has no onednn_ops.nn.Experts, and no transformers experts with "
            'experts_implementation="onednn_ops"'
        )
    for name, module in layers.items():
        _check(name, module, mesh)

    owners: dict[Parameter, list[tuple[Module, str]]] = {}  # tied weights have several
    for module in layers.values():
        for name, parameter in module.named_parameters(remove_duplicate=False):
            owners.setdefault(parameter, []).append((module, name))
        module.forward = MethodType(sharded_forward, module)
    sharded = set()
    while owners:  # each whole tensor is freed before the next share is made
        whole, places = owners.popitem()
        parameter = Parameter(
            distribute_tensor(whole.detach(), mesh, [Shard(0)]), whole.requires_grad
        )
        sharded.add(parameter)
        for module, name in places:
            module.register_parameter(name, parameter)

    ignored = [n for n, p in model.named_parameters(remove_duplicate=False) if p in sharded]
    ignored += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return sharded
