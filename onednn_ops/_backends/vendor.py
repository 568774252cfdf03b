"""The cases in which `auto` hands a float product whose epilogue is at most a bias to torch.

- On a CPU with AMX, large bf16 products: our kernels multiply in float32 vectors.
- On CUDA, dense products that only the portable engine could run.
- On XPU, dense products, until `bench --tune` has shown ours ahead on that card.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import scaling, sycl, tuning
from .buffers import Buffers, Runner, tensors_of
from .problems import Problem, Product, Ragged
from .reference.product import dense_products, finish

# The mean rows of a group from which torch was measured to be faster; see docs/performance.md.
_LARGE_GROUP = {Ragged.NONE: 32, Ragged.ROWS: 32, Ragged.DEPTH: 128}
_LARGE_MATRIX = 256 * 256  # below this, the loop's own cost would undo the gain


@functools.cache
def _has_matrix_hardware() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_amx_tile_supported()


def _is_faster_on_cpu(p: Product) -> bool:
    if not (
        p.a.dtype == torch.bfloat16 and _has_matrix_hardware() and torch.backends.mkldnn.enabled
    ):
        return False
    if p.offsets is None:
        # A weight's gradient is thin in its depth, so the smallest side stands for the rows.
        rows, *matrix = sorted((*p.out.shape[-2:], p.a.shape[-1]))
        return rows >= _LARGE_GROUP[p.ragged] and matrix[0] * matrix[1] >= _LARGE_MATRIX
    rows, stack = (len(p.out), p.b) if p.ragged == Ragged.ROWS else (len(p.b), p.out)
    enough_rows = _LARGE_GROUP[p.ragged] * len(p.offsets)
    return rows >= enough_rows and stack.shape[1:].numel() >= _LARGE_MATRIX


def _is_faster_on_gpu(p: Product, device: torch.device) -> bool:
    # Matrix engines load lines that are a multiple of 16 bytes apart.
    if any(stride != 1 and stride % 8 for stride in (*p.a.stride(), *p.b.stride())):
        return True
    engine = sycl.choose_engine(device, "auto")
    if device.type == "xpu":
        return not tuning.is_ahead_of_torch(p, device, engine)
    return engine == "portable" or p.a.dtype == torch.float32


def is_faster(p: Problem, device: torch.device) -> bool:
    if not isinstance(p, Product) or p.residual is not None or scaling.is_low_precision(p):
        return False
    # Only an MoE layer gathers, and it may round its pre-activation.
    rounds_twice = p.activation[0] and p.a_rows is None
    if rounds_twice or any(t is not None and t.dtype != p.a.dtype for t in (p.out, p.b, p.bias)):
        return False
    if device.type == "cpu":
        return _is_faster_on_cpu(p)
    return p.offsets is None and _is_faster_on_gpu(p, device)


def _call_for(p: Product) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """torch's function for a dense product, with its arguments."""
    if p.bias is None:
        return torch.mm if p.a.dim() == 2 else torch.bmm, [p.a, p.b]
    if p.a.dim() == 3:
        return torch.baddbmm, [p.bias, p.a, p.b]
    one_row = len(p.bias) == 1 or not p.bias.stride(0)  # torch fuses only a 1-D bias
    return torch.addmm, [p.bias[0] if one_row else p.bias, p.a, p.b]


def solve(problem: Product) -> None:
    for p in dense_products(problem):
        function, arguments = _call_for(p)
        if problem.a_rows is None:
            function(*arguments, out=p.out)
        else:
            finish(p, function(*arguments).float())


def runner(problems: Sequence[Any], buffers: Buffers) -> Runner:
    """Dense products may be small, so all that can be is settled before they run."""
    calls = []
    for p in problems:
        if p.offsets is not None or any(t.storage_offset() for t in tensors_of(p).values()):
            return buffers.in_torch(problems, solve)
        function, arguments = _call_for(p)
        views = [(buffers.locate(t)[0], tuple(t.shape), t.stride()) for t in (p.out, *arguments)]
        calls.append((function, views))

    def run(real: Sequence[Tensor]) -> str:
        # Autocast leaves calls with `out` alone.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for function, views in calls:
                out, *arguments = [real[i].as_strided(shape, steps) for i, shape, steps in views]
                function(*arguments, out=out)
        return "torch"

    return run
