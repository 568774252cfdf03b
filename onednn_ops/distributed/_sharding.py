"""Divides experts' parameters among ranks."""

from types import MethodType
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from .._models.transformers_experts import is_on_our_kernels
from ..nn._experts import Experts
from ..nn._moe import MoE
from ..nn._packed_weight import PackedWeight, like, map_parts
from ._forward import sharded_forward
from ._gradients import mark_expert_gradients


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
            "entry for each expert, which those of a norm are not"
        )
    if "forward" in vars(module):
        raise ValueError(f"{name} cannot be sharded: something else has replaced its forward")
    for parameter in own:
        if parameter.device.type not in (mesh.device_type, "cpu", "meta"):
            raise ValueError(f"{name} is on {parameter.device}, but mesh is on {mesh.device_type}")


def _distribute(whole: Tensor, mesh: DeviceMesh) -> DTensor:
    if not isinstance(whole, PackedWeight):
        return distribute_tensor(whole, mesh, [Shard(0)])
    parts = map_parts(lambda part: distribute_tensor(part, mesh, [Shard(0)]).to_local(), whole)
    return DTensor.from_local(
        like(whole, parts), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
    )


def shard_experts(model: Module, mesh: DeviceMesh) -> Any:
    """Leaves each rank of `mesh` a share of every layer's experts, in place.

    Each rank then passes tokens of its own, which travel to their experts and back. All must run
    each forward and backward pass. The experts' gradients are those of the mean of the ranks'
    losses, as with DDP and FSDP.

    Args:
        model: Holds or is `nn.Experts`, or transformers' experts with
            `experts_implementation="onednn_ops"`. The first rank's values are kept.
        mesh: Has one dimension. Its size need not divide the number of experts.

    Returns:
        The new parameters, `DTensor`s with the old names and shapes, as a set in the model's
        order. It serves as an optimizer's group, and as `fully_shard`'s `ignored_params`.
        `DistributedDataParallel(model)` ignores them by itself.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, as mesh["name"] has; got {mesh.ndim}')
    # Every token needs a shared expert, so every rank keeps it.
    shared = {m.shared for m in model.modules() if isinstance(m, MoE)}
    layers = {
        n or "model": m for n, m in model.named_modules() if _is_experts(m) and m not in shared
    }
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
        parameter = Parameter(_distribute(whole.detach(), mesh), whole.requires_grad)
        sharded.add(parameter)
        for module, name in places:
            module.register_parameter(name, parameter)

    ignored = [n for n, p in model.named_parameters(remove_duplicate=False) if p in sharded]
    ignored += getattr(model, "_ddp_params_and_buffers_to_ignore", [])
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    model.register_forward_pre_hook(mark_expert_gradients)
    return dict.fromkeys(p for p in model.parameters() if p in sharded).keys()
