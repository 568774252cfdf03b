"""The cases in which `auto` hands a float product to torch.

The epilogue is at most a bias, or on a CPU an activation that torch applies without a second
rounding.

- On a CPU with AVX-512 BF16, large bf16 products: our kernels multiply in float32 vectors. On AMD's
  and with AMX, where they multiply bf16 too, only the largest.
- On CUDA, dense products that only the portable engine could run.
- On XPU, dense products, until `bench --tune` has shown ours ahead on that card.
- On XPU without an XMX engine, groups of rows, if torch has a native `grouped_mm` there.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._build.sycl import XMX_ENGINES
from .._core import torch_private
from .._core.eltwise import resolve
from .._runtime import scaling
from .._runtime.buffers import Buffers, Runner
from .._runtime.library import UnavailableError
from .._runtime.problems import Gemm, Problem, Ragged
from . import cpu, reference, sycl
from .reference.eltwise import split
from .reference.gemm import dense_products, finish
from .sycl import tuning
from .sycl.eligibility import engine_takes

# The mean rows of a group from which torch beats our float32 vectors. On an Emerald Rapids with 2
# and 8 threads and Granite's up projection, that is 12 to 32, and 64 to over 128 for dW.
_LARGE_GROUP = {Ragged.NONE: 32, Ragged.ROWS: 32, Ragged.K: 128}
_LARGE_MATRIX = 256 * 256  # below this, the loop's own cost would undo the gain
# A dense weight of this size is worth handing over as soon as our kernel would have to pack it.
_HUGE_MATRIX, _STREAMED_ROWS = 1024 * 1024, 12
_SIDE_AGAINST_PAIRS = 256  # the least side of a product that torch wins against bf16 pairs
_ROWS_AGAINST_AMX, _SIDE_AGAINST_AMX = 256, 2048
_AMX_STEP = 32

# The post-op and its algorithm in torch's fused linear. Its ReLU is of no use, as it drops NaN.
_POST_OPS = {
    resolve(name, None, None): post_op
    for name, post_op in {
        "gelu": ("gelu", "none"),
        "gelu_tanh": ("gelu", "tanh"),
        "silu": ("swish", ""),
        "sigmoid": ("sigmoid", ""),
        "tanh": ("tanh", ""),
    }.items()
}
_RELU = resolve("relu", None, None)  # the same before a rounding as after it
_SILU = resolve("silu", None, None)


@functools.cache
def has_matrix_hardware() -> bool:
    """Whether torch multiplies bf16 as it is. ONEDNN_MAX_CPU_ISA may forbid that."""
    return torch_private.multiplies_bf16()


def _mixes_rows(p: Gemm) -> bool:
    """On AMX, torch pads a row of a with what follows it, and a NaN there reaches its sums."""
    a = p.tensors[0]
    is_transposed = a.stride(-2) == 1 and a.stride(-1) != 1
    if is_transposed or not torch_private.has_amx():
        return False
    return p.ragged == Ragged.K or a.shape[-1] % _AMX_STEP != 0


def _is_faster_on_cpu(p: Gemm) -> bool:
    a, b = p.tensors
    if not (a.dtype == torch.bfloat16 and has_matrix_hardware() and torch.backends.mkldnn.enabled):
        return False
    rows, groups = p.out.shape[-2], 1 if p.offsets is None else max(len(p.offsets), 1)
    if cpu.uses_amx():
        # Ours gains more by its epilogue, or by transposing a, than torch by its product.
        bare = not p.activation.algorithm and p.a_rows is None and a.stride(-1) == 1
        large = rows >= _ROWS_AGAINST_AMX * groups and min(p.b.shape[-2:]) >= _SIDE_AGAINST_AMX
        return p.ragged != Ragged.K and bare and large
    if cpu.multiplies_bf16_pairs():
        if a.stride(-1) == b.stride(-2) == 1:  # ours reads such weights in place
            return False
        large = rows >= _SIDE_AGAINST_PAIRS * groups and min(b.shape[-2:]) >= _SIDE_AGAINST_PAIRS
        # torch's activation gives no pre-activation, which would take a second product.
        twice = p.activation in _POST_OPS and p.pre_activation is not None and p.a_rows is None
        return p.ragged != Ragged.K and not twice and large
    if p.offsets is None:
        if min(p.out.shape[-2:]) > _STREAMED_ROWS and math.prod(b.shape[-2:]) >= _HUGE_MATRIX:
            return True
        # A weight's gradient is thin in its k, so the smallest side stands for the rows.
        rows, *matrix = sorted((*p.out.shape[-2:], p.a.shape[-1]))
        return rows >= _LARGE_GROUP[p.ragged] and matrix[0] * matrix[1] >= _LARGE_MATRIX
    rows, stack = (p.out.shape[0], b) if p.ragged == Ragged.ROWS else (b.shape[0], p.out)
    enough_rows = _LARGE_GROUP[p.ragged] * len(p.offsets)
    return rows >= enough_rows and math.prod(stack.shape[1:]) >= _LARGE_MATRIX


def _best_engine(device: torch.device) -> str | None:
    try:
        return sycl.choose_engine(device, "auto")
    except UnavailableError:
        return None


def _has_aligned_rows(matrix: Tensor) -> bool:
    """Dense rows that do not overlap, and start at multiples of 16 bytes from the first."""
    *pitches, step = matrix.stride()
    if min(matrix.shape[-2:]) < 2:  # the stride of such a dimension says nothing
        return False
    is_aligned = not any(pitch * matrix.itemsize % 16 for pitch in pitches)
    return step == 1 and pitches[-1] >= matrix.shape[-1] and is_aligned


def _suits_grouped_mm(p: Gemm, device: torch.device) -> bool:
    """Only groups of rows are native there, and it takes no bias."""
    if device.type != "xpu" or p.ragged != Ragged.ROWS or p.bias is not None:
        return False
    a, b = p.tensors
    return (
        len(b) > 0
        and _has_aligned_rows(a)
        and a.shape[1] * a.itemsize % 16 == 0  # so that a copy of its rows is aligned too
        and (_has_aligned_rows(b) or _has_aligned_rows(b.mT))
        and _best_engine(device) not in XMX_ENGINES
        and torch_private.has_xpu_grouped_mm()
    )


def _is_faster_on_gpu(p: Gemm, device: torch.device) -> bool:
    if p.offsets is not None:
        return _suits_grouped_mm(p, device)
    engine = _best_engine(device)
    if engine is None:
        return True
    if device.type == "cuda":
        return not engine_takes(p, device, engine)
    if not tuning.is_ahead_of_torch(p, device, engine):
        return True
    was_tuned_on_xmx = engine != "portable" and p.out.dtype != torch.float32
    return was_tuned_on_xmx and not engine_takes(p, device, engine)


def _is_one_row(bias: Tensor) -> bool:
    return bias.shape[-2] == 1 or not bias.stride(-2)


def _rounds_once(p: Gemm, device: torch.device) -> bool:
    if device.type != "cpu":
        # A GPU adds any other bias to the rounded product.
        has_fused_bias = p.bias is None or (p.out.dim() == 2 and _is_one_row(p.bias))
        return not p.activation.algorithm and (has_fused_bias or p.out.dtype == torch.float32)
    if not p.activation.algorithm:
        return True
    # The fused linear is slow on a weight with gaps.
    a, b = p.tensors
    dense_weight = b.stride()[-2:] in ((b.shape[-1], 1), (1, b.shape[-2]))
    is_linear = a.dim() == 2 and dense_weight and (p.bias is None or _is_one_row(p.bias))
    return p.activation == _RELU or (
        p.activation in _POST_OPS and is_linear and bool(torch_private.fused_linear)
    )


def is_faster(p: Problem, device: torch.device) -> bool:
    if not isinstance(p, Gemm) or p.residual is not None or scaling.is_low_precision(p):
        return False
    if any(t is not None and t.dtype != p.out.dtype for t in (*p.tensors, p.bias)):
        return False
    # Only an MoE layer gathers, and it may round its pre-activation.
    if p.a_rows is None and not _rounds_once(p, device):
        return False
    if device.type == "cpu":
        return _is_faster_on_cpu(p) and not _mixes_rows(p)
    return p.out.dtype != torch.float64 and _is_faster_on_gpu(p, device)


def _call_for(p: Gemm) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """torch's function for a dense product, with its arguments."""
    a, b = p.tensors
    if p.bias is None:
        return torch.mm if a.dim() == 2 else torch.bmm, [a, b]
    if a.dim() == 3:
        return torch.baddbmm, [p.bias, a, b]
    # torch fuses only a 1-D bias.
    return torch.addmm, [p.bias[0] if _is_one_row(p.bias) else p.bias, a, b]


def _fused_linear(p: Gemm) -> None:
    post_op, algorithm = _POST_OPS[p.activation]
    bias = None if p.bias is None else p.bias[0].contiguous()
    a, b = p.tensors
    p.out.copy_(torch_private.fused_linear(a, b.T, bias, post_op, [], algorithm))
    if post_op == "gelu" and p.out.amax().isnan():  # torch's turns infinity into NaN
        exact = torch.empty_like(p.out)
        reference.solve(p._replace(out=exact, pre_activation=None))
        torch.where(p.out.isnan(), exact, p.out, out=p.out)


def _gate(p: Gemm, value: Tensor) -> None:
    """SwiGLU takes a third of the passes over memory that the general gate does."""
    if p.activation != _SILU or p.gate.layout == "none" or p.gate[1:] != (math.inf, 0):
        finish(p._replace(pre_activation=None), value.float())
        return
    g, u = split(value, p.gate)
    p.out.copy_(torch.nn.functional.silu(g.float(), inplace=True).mul_(u.float()))


def _solve_by_grouped_mm(p: Gemm) -> None:
    """Like our kernels, it clamps the offsets, zeroes the unused rows, and never syncs."""
    assert p.offsets is not None
    a, b = p.tensors
    if p.a_rows is not None:  # an unused row names no token
        a = a.index_select(0, p.a_rows.clamp(0, len(a) - 1))
    a, b = (t.clone() if t.data_ptr() % 16 else t for t in (a, b))
    ends = p.offsets.clamp(0, len(a)).cummax(0).values.int()
    unused = (torch.arange(len(a), device=a.device) >= ends[-1]).unsqueeze(1)
    value = torch_private.grouped_mm(a, b, offs=ends).masked_fill_(unused, 0)
    if p.a_rows is None:
        p.out.copy_(value)
        return
    if p.pre_activation is not None:
        p.pre_activation.copy_(value)
    _gate(p, value)
    p.out.masked_fill_(unused, 0)


def solve(problem: Gemm) -> None:
    if problem.offsets is not None and not problem.out.is_cpu:
        _solve_by_grouped_mm(problem)
        return
    for result in problem.out, problem.pre_activation:
        if result is not None and result.is_cpu:
            cpu.prefer_huge_pages(result)
    for p in dense_products(problem):
        function, arguments = _call_for(p)
        if problem.a_rows is not None:
            _gate(p, function(*arguments, out=p.pre_activation))
        elif not p.activation.algorithm:
            function(*arguments, out=p.out)
        elif p.activation == _RELU:
            value = p.out if p.pre_activation is None else p.pre_activation
            torch.clamp(function(*arguments, out=value), min=0, out=p.out)
        else:
            _fused_linear(p)
            if p.pre_activation is not None:  # two of torch's products take no longer than ours
                function(*arguments, out=p.pre_activation)


def runner(problems: Sequence[Any], buffers: Buffers) -> Runner:
    """Dense GEMMs may be small, so all that can be is settled before they run."""
    if any(p.offsets is not None or p.activation.algorithm for p in problems):
        return buffers.in_torch(problems, solve)
    calls = []
    for p in problems:
        function, arguments = _call_for(p)
        calls.append((function, buffers.viewer([p.out, *arguments])))

    def run(real: Sequence[Tensor], rows: int) -> str:
        with torch_private.without_views_tracked():  # autocast leaves calls with `out` alone
            for function, make_real in calls:
                out, *arguments = make_real(real, rows)
                if out.is_cpu:
                    cpu.prefer_huge_pages(out)
                function(*arguments, out=out)
        return "torch"

    return run
