"""Lets torch's `clip_grad_norm_` and `GradScaler` take the experts' gradients beside all others.

Both put every gradient into one call, which DTensor refuses for a mix of plain tensors and
DTensors, or of meshes. So the experts' gradients get a subclass that takes those calls apart.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module

from .._core.torch_private import without_torch_function
from ._forward import sharded_forward


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.as_subclass(Tensor)


class _Norm(Tensor):
    """The norm of an expert parameter's whole gradient. Stacking makes the others' whole too."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            if function is torch.stack:
                args = [_whole(norm) for norm in args[0]], *args[1:]
            return function(*args, **kwargs or {})


def _unscale(function: Any, gradients: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Every rank must skip a step that overflowed on one."""
    function([g.to_local() if isinstance(g, DTensor) else g for g in gradients], found_inf, inverse)
    for mesh in dict.fromkeys(g.device_mesh for g in gradients if isinstance(g, DTensor)):
        for group in mesh.get_all_groups():
            torch.distributed.all_reduce(found_inf, torch.distributed.ReduceOp.MAX, group)


class _ExpertGradient(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with without_torch_function():
            if name == "_amp_foreach_non_finite_check_and_unscale_":
                return _unscale(function, *args)
            if name == "_foreach_norm":
                return [cls._norm(gradient, *args[1:], **kwargs) for gradient in args[0]]
            if name == "_foreach_mul_" and isinstance(args[1], Tensor):
                return [gradient.mul_(args[1]) for gradient in args[0]]
            if function is torch.linalg.vector_norm and len(args) <= 2 and {*kwargs} <= {"dtype"}:
                return cls._norm(*args, **kwargs)
            return function(*args, **kwargs)

    @staticmethod
    def _norm(gradient: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _whole(torch.linalg.vector_norm(gradient, *args, **kwargs)).as_subclass(_Norm)


def _mark(parameter: Tensor) -> None:
    if isinstance(parameter.grad, DTensor):
        parameter.grad.__class__ = _ExpertGradient


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mark_expert_gradients(model: Module, args: Any) -> None:
    """A forward pre-hook, since FSDP2 and `to_empty` replace `shard_experts`'s parameters."""
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__func__", None) is sharded_forward:
            for parameter in module.parameters():
                if (
                    parameter.requires_grad
                    and _mark not in (parameter._post_accumulate_grad_hooks or {}).values()
                ):
                    parameter.register_post_accumulate_grad_hook(_mark)
