"""PReLU, forward and backward."""

import torch

from ..._runtime.problems import Prelu
from .base import solve, wide
from .recipes import narrow


@solve.register
def _prelu(p: Prelu) -> None:
    positive, value = p.x > 0, p.x if p.grad is None else p.grad
    if p.scaled is not None:
        # One product needs no more than the float32 that the kernels use.
        slopes = p.weight.to(torch.promote_types(p.weight.dtype, torch.float32))
        products = value * slopes
        if not value.is_floating_point():
            products = narrow(products, value.dtype)
        p.scaled.copy_(torch.where(positive, value, products))
    if p.sums is not None:
        terms = torch.where(positive, 0, wide(value) * p.x)
        p.sums.zero_()[:, :, :, :1] = terms.sum_to_size(p.weight.shape)
