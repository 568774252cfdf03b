"""Published weights that are a QTensor times something that a GEMM cannot apply itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.qtensor import QTensor, flatten, unflatten_qtensor


class Factored(NamedTuple):
    """The weight that `core` `[...,N,K]` stands for, together with one of two factors.

    An int32 factor `[...,bands,K]` is act-order GPTQ's: in each equal band of rows, `core`'s column
    j is the weight's column `factor[j]`. A float32 one `[...,N,1]` multiplies the rows: it is
    nvfp4's tensor scale, where an expert's gate and up projections each have their own.
    """

    core: QTensor
    factor: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.core.shape

    def to(self, device: Any) -> "Factored":
        return Factored(self.core.to(device), self.factor.to(device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.core.dequantize(torch.promote_types(dtype, torch.float32))
        if self.factor.is_floating_point():
            return (values * self.factor).to(dtype)
        bands = values.unflatten(-2, (self.factor.shape[-2], -1)).to(dtype)
        return _reordered(bands, self.factor.unsqueeze(-2), back=True).flatten(-3, -2)


def checked(core: QTensor, factor: Tensor) -> Factored:
    """For a factor from a file. A column that is out of range would crash a GPU."""
    (*stack, rows, cols), shape = core.shape, list(factor.shape)
    if factor.dtype == torch.float32:
        fits = shape == [*stack, rows, 1]
    else:
        bands = [[*stack, count, cols] for count in (1, 2) if rows % count == 0]
        fits = factor.dtype == torch.int32 and shape in bands
        columns = torch.arange(cols, device=factor.device)
        fits = fits and (factor.is_meta or bool((factor.sort().values == columns).all()))
    if not fits:
        raise ValueError(
            f"a factor of {shape} in {factor.dtype} neither scales the rows of {core} nor orders "
            "its columns"
        )
    return Factored(core, factor)


def _reordered(values: Tensor, columns: Tensor, back: bool) -> Tensor:
    columns = columns.long().expand(values.shape)
    return (
        torch.empty_like(values).scatter(-1, columns, values)
        if back
        else values.gather(-1, columns)
    )


def _applied(rows: Tensor, factor: Tensor, expert_ids: Tensor | None, back: bool) -> Tensor:
    if expert_ids is not None:
        factor = factor[expert_ids.clamp(max=len(factor) - 1)]  # past that, a row is skipped
    if factor.is_floating_point():
        return (rows * factor).to(rows.dtype)
    return _reordered(rows, factor, back)


class _Apply(torch.autograd.Function):
    """Saves each expert's factor, where torch would save a copy of it for every row."""

    @staticmethod
    def forward(rows: Tensor, factor: Tensor, expert_ids: Tensor | None) -> Tensor:
        return _applied(rows, factor, expert_ids, back=False)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        factor, expert_ids = ctx.saved_tensors
        return _applied(grad, factor, expert_ids, back=True), None, None


def _apply(rows: Tensor, factor: Tensor, expert_ids: Tensor | None) -> Tensor:
    if rows.requires_grad and torch.is_grad_enabled():
        return _Apply.apply(rows, factor, expert_ids)
    return _applied(rows, factor, expert_ids, back=False)


def multiply(
    gemm: Callable[[Tensor, QTensor], Tensor],
    x: Tensor,
    weight: Factored,
    expert_ids: Tensor | None = None,
) -> Tensor:
    """`x @ weight.mT`, as `gemm` gives it for a QTensor. For a stack, each row has an expert."""
    (*parts, _, layout), factor = flatten(weight.core), weight.factor
    if factor.is_floating_point():
        # The GEMM takes the largest, so that its result has the right size for float16.
        largest = factor.abs().amax(-2, keepdim=True).clamp(min=torch.finfo(factor.dtype).tiny)
        out = gemm(x, unflatten_qtensor(*parts, largest, layout))
        return _apply(out, (factor / largest).squeeze(-1), expert_ids)
    bands, outs = factor.shape[-2], []
    for band in range(bands):
        core = unflatten_qtensor(*[_band(part, band, bands) for part in parts], None, layout)
        outs.append(gemm(_apply(x, factor[..., band, :], expert_ids), core))
    return outs[0] if bands == 1 else torch.cat(outs, -1)


def _band(part: Tensor | None, band: int, bands: int) -> Tensor | None:
    return None if part is None else part.chunk(bands, -2)[band]
