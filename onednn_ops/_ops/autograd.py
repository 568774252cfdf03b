"""The autograd rules that the GEMM families share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import ne
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import debug_unwrap

from .._core import torch_private
from .._core.torch_private import apply_function
from .operands import Structure, join, split
from .shortcut import record_function_call

Gradients = tuple[Tensor | None, ...]


def _wrapped_by(tensor: Tensor) -> Iterator[Tensor]:
    """The tensors inside one of torch.func's wrappers, each of which may require grad."""
    while (inner := debug_unwrap(tensor, recurse=False)) is not tensor:
        yield (tensor := inner)


def _may_have_tangent(tensor: Tensor) -> bool:
    return debug_unwrap(tensor) is not tensor or forward_ad.unpack_dual(tensor).tangent is not None


def needs_autograd(tensors: Sequence[Tensor]) -> bool:
    # A Function refuses a tangent that it cannot carry, and a private operator would drop it.
    if torch_private.is_forward_mode() and any(map(_may_have_tangent, tensors)):
        return True
    if not torch.is_grad_enabled():
        return False
    return torch_private.any_requires_grad(*tensors) or (
        torch_private.may_transform()
        and any(inner.requires_grad for tensor in tensors for inner in _wrapped_by(tensor))
    )


def save_for_backward(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.saved_types = _types_of(tensors)


def _types_of(tensors: Sequence[Tensor | None]) -> list[tuple[torch.Size, torch.dtype] | None]:
    return [None if tensor is None else (tensor.shape, tensor.dtype) for tensor in tensors]


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    """A hook, or a write to `.data`, can change them, and the kernels trust their sizes."""
    tensors = ctx.saved_tensors
    if (types := _types_of(tensors)) != ctx.saved_types:
        before, now = next(pair for pair in zip(ctx.saved_types, types, strict=True) if ne(*pair))
        raise RuntimeError(
            f"onednn_ops saved a tensor of {before} for its backward pass, but autograd handed "
            f"back one of {now}: a saved-tensor hook or a write to `.data` has changed it"
        )
    return tensors


def in_their_places(gradients: Iterable[Tensor], wanted: Iterable[bool]) -> Gradients:
    """A backward operator returns only the wanted gradients. Autograd takes None for the rest."""
    given = iter(gradients)
    return tuple([next(given) if needed else None for needed in wanted])


class _Gradients(torch.autograd.Function):
    """A backward pass, which is linear in the incoming gradient. Other derivatives of it raise.

    torch's once_differentiable looks only at that gradient. Where it is a constant, as in a
    gradient penalty, the terms that come through the saved tensors would vanish.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(compute: Callable[..., Sequence[Tensor]], *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(compute(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.compute, _, *saved = inputs
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError("onednn_ops has no second derivative of its matrix products")

    @staticmethod
    def jvp(ctx: Any, _: None, of_grad: Tensor, *of_saved: Tensor | None) -> Any:
        if any(tangent is not None for tangent in of_saved):
            raise NotImplementedError("onednn_ops has no second derivative of its matrix products")
        return _Gradients.apply(ctx.compute, of_grad, *ctx.saved_tensors)


def is_backward_differentiated() -> bool:
    """Whether the running backward pass must go through `gradients_of`."""
    return torch.is_grad_enabled() or torch_private.is_forward_mode()


def gradients_of(compute: Callable[..., Sequence[Tensor]], grad: Tensor, *saved: Any) -> Any:
    """`compute(grad, *saved)`, where autograd may be watching."""
    return _Gradients.apply(compute, grad, *saved)


@dataclass(frozen=True)
class _Call:
    family: "Family"
    structure: Structure
    options: Any


class _Function(torch.autograd.Function):
    """Its results are the operator's, and then what that keeps for the backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.family.forward.call(call.structure, list(tensors), (call.options, True)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, *tensors = inputs
        needs = ctx.needs_input_grad
        ctx.call, kept = call, output[1:]
        ctx.wanted = tuple(
            [places is not None and needs[1 + places[0]] for places in call.structure]
        )
        call.family.drop_unread(tensors, ctx.wanted, call.options)
        save_for_backward(ctx, *tensors, *kept)
        if kept:
            ctx.mark_non_differentiable(*kept)
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *of_kept: None) -> Gradients:
        call, wanted, needs = ctx.call, ctx.wanted, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        saved = saved_tensors(ctx)

        def compute(grad: Tensor, *saved: Tensor, overwrite: bool = False) -> Sequence[Tensor]:
            operands, kept = join(call.structure, saved), saved[len(needs) - 1 :]
            return call.family.backward(grad, operands, kept, call.options, wanted, overwrite)

        if is_backward_differentiated():
            return in_their_places(gradients_of(compute, grad, *saved), needs)
        overwrite = bool(of_kept) and _may_overwrite(ctx, saved, -len(of_kept))
        return in_their_places(compute(grad, *saved, overwrite=overwrite), needs)


def _may_overwrite(ctx: Any, saved: Sequence[Tensor], index: int) -> bool:
    """If so, it counts as overwritten, so that a pass that fails midway cannot be run again."""
    pre_activation = saved[index]
    if torch.compiler.is_compiling() or type(pre_activation) is not Tensor:
        return False
    if torch_private.may_transform() or not torch_private.is_last_use_of_saved(ctx, index):
        return False
    torch.autograd.graph.increment_version(pre_activation)
    return True


def drop_unread_input(tensors: list[Any], wanted: Sequence[bool], options: Any) -> None:
    """Beside a frozen weight and no activation, no gradient of a GEMM reads its input's values."""
    x = tensors[0]
    if not (wanted[1] or options.algorithm) and x.is_contiguous():  # its gradient takes its layout
        tensors[0] = x.new_empty(()).expand(x.shape)


class Family:
    """A differentiable operator. A call takes the operands and the options, and gives the results.

    Args:
        forward: The private operator. It takes the operands, the options, and whether to return
            after its result what the backward pass needs.
        backward: From (grad, operands, what was kept, options, wanted, overwrite), gives the
            wanted gradients. With `overwrite`, it may reuse the pre-activation's memory.
        check: Refuses operands and options through which no gradient can pass.
        drop_unread: Replaces the tensors that need not be saved, in their list.
    """

    def __init__(
        self,
        name: str,
        forward: Any,
        backward: Callable[..., Sequence[Tensor]],
        check: Callable[..., None],
        drop_unread: Callable[..., None] = drop_unread_input,
    ) -> None:
        self.forward, self.backward, self.drop_unread = forward, backward, drop_unread
        self._check, self._function = check, type(name, (_Function,), {})
        forward.differentiable = self._in_traced_graph

    def __call__(self, operands: Sequence[Any], options: Any) -> Sequence[Tensor]:
        structure, tensors = split(operands)
        if not needs_autograd(tensors):
            return self.forward.call(structure, tensors, (options, False))
        return self._apply(operands, options)[:1]

    def _apply(self, operands: Sequence[Any], options: Any) -> Sequence[Tensor]:
        self._check(*operands, options)
        structure, tensors = split(operands)
        call = _Call(self, structure, options)
        results = apply_function(self._function, call, *tensors)
        record_function_call(self._function, (call,), tensors, results)
        return results

    def _in_traced_graph(self, *args: Any) -> Sequence[Tensor]:
        *operands, options, training = args
        return self._apply(operands, options)[: None if training else 1]
