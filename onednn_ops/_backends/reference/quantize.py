"""Quantizing a stack of matrices."""

from ..._core.formats import spread
from ..._core.qtensor import flatten, layout_of
from ..._runtime.problems import Quantize, QuantizeStatic
from . import recipes
from .base import solve


@solve.register
def _quantize(p: Quantize) -> None:
    x = p.x.float()
    if p.format is None:
        p.out.copy_(recipes.tensor_scale(x).view(p.out.shape))
        return
    if p.tensor_scale is not None:
        x = x / p.tensor_scale.view(-1, 1, 1)
    results = recipes.quantize(x, p.format, p.block, p.ceil)
    for out, result in zip((p.data, p.out, p.zero_point), results, strict=True):
        if out is not None and result is not None:
            out.copy_(result.reshape(out.shape))


@solve.register
def _quantize_static(p: QuantizeStatic) -> None:
    (x, scale, zero_point, _, _), layout = flatten(p.x), layout_of(p.x)
    values = x.float() / spread(scale.float(), layout.scale_block, x.shape)
    if zero_point is not None:
        values += spread(zero_point.float(), layout.zero_point_block, x.shape)
    p.out.copy_(recipes.narrow(values, p.out.dtype))
