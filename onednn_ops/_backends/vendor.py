"""The one case in which `auto` hands a product to torch: large bf16 groups on a CPU with AMX.

Our CPU kernels multiply in float32 vectors, which matrix hardware outruns several times over.
"""

import functools

import torch

from .problems import Problem, Product, Ragged
from .reference.product import dense_products, finish

# The mean rows of a group from which torch was measured to be faster; see docs/performance.md.
_LARGE_GROUP = {Ragged.ROWS: 32, Ragged.DEPTH: 128}
_LARGE_MATRIX = 256 * 256  # below this, the loop's own cost would undo the gain


@functools.cache
def _has_matrix_hardware() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()


def is_faster(p: Problem, device: torch.device) -> bool:
    if not (device.type == "cpu" and _has_matrix_hardware() and isinstance(p, Product)):
        return False
    # Only an MoE layer gathers, and it may round its pre-activation.
    rounds_twice = p.activation[0] and p.a_rows is None
    if p.offsets is None or rounds_twice or not torch.backends.mkldnn.enabled:
        return False
    if any(t is not None and t.dtype != torch.bfloat16 for t in (p.out, p.a, p.b, p.bias)):
        return False
    rows, stack = (len(p.out), p.b) if p.ragged == Ragged.ROWS else (len(p.b), p.out)
    enough_rows = _LARGE_GROUP[p.ragged] * len(p.offsets)
    return rows >= enough_rows and stack.shape[1:].numel() >= _LARGE_MATRIX


def solve(problem: Product) -> None:
    for p in dense_products(problem):
        out = p.out if problem.a_rows is None else None
        if p.bias is None:
            value = torch.mm(p.a, p.b, out=out)
        else:
            value = torch.addmm(p.bias, p.a, p.b, out=out)
        if out is None:
            finish(p, value.float())
