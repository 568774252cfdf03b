"""The one case in which `auto` hands a product to torch: large bf16 groups on a CPU with AMX.

Our CPU kernels multiply in float32 vectors, which matrix hardware outruns several times over.
"""

import functools

import torch

from .problems import Problem, Product, Ragged, for_each_group

# The mean rows of a group from which torch was measured to be faster; see docs/performance.md.
_LARGE_GROUP = {Ragged.ROWS: 32, Ragged.DEPTH: 128}
_LARGE_MATRIX = 256 * 256  # below this, the loop's own cost would undo the gain


@functools.cache
def _has_matrix_hardware() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()


def is_faster(problem: Problem) -> bool:
    if not (_has_matrix_hardware() and isinstance(problem, Product)):
        return False
    out, a, b, offsets, bias, _, activation = problem
    if offsets is None or activation[0] or not torch.backends.mkldnn.enabled:
        return False
    if any(t is not None and t.dtype != torch.bfloat16 for t in (out, a, b, bias)):
        return False
    rows, stack = (len(a), b) if problem.ragged == Ragged.ROWS else (len(b), out)
    enough_rows = _LARGE_GROUP[problem.ragged] * len(offsets)
    return rows >= enough_rows and stack.shape[1:].numel() >= _LARGE_MATRIX


def solve(problem: Problem, engine: str) -> str:
    assert isinstance(problem, Product)
    assert problem.offsets is not None
    out, bias = problem.out, problem.bias
    with torch.no_grad(), torch._C._DisableAutocast():
        for group, (where, a, b) in enumerate(for_each_group(problem)):
            if bias is None:
                torch.mm(a, b, out=out[where])
            else:
                torch.addmm(bias[group], a, b, out=out[where])
        if problem.ragged == Ragged.ROWS:
            out[max(problem.offsets.tolist(), default=0) :].zero_()
    return "torch"
