"""What a backend is asked to compute. Arguments are checked, and results allocated but unset.

An operator is a plan: a generator that checks its arguments, yields its results, and then yields
the problems that fill them in. Only a problem gives a new tensor its values, so from the results
on, a plan may take views and call `new_empty`, but nothing else of torch's.
"""

from collections.abc import Callable, Generator, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.eltwise import NO_ACTIVATION, Activation
from .._core.formats import ALL, Block
from .._core.gate import NO_GATE, Gating
from .._core.qtensor import Layout, QTensor, flatten, unflatten_qtensor
from .._core.scoring import Scoring

Operand = Tensor | QTensor


class Ragged(IntEnum):
    """The dimension of a product that the groups divide between them."""

    NONE = 0  # a [G,M,K] @ b [G,K,N] -> [G,M,N], or all three without G
    ROWS = 1  # a [M,K] @ b [G,K,N] -> [M,N]
    K = 2  # a [M,K] @ b [K,N] -> [G,M,N]


class Gemm(NamedTuple):
    """out = activation(a @ b + bias + residual_scale * residual), for each group.

    bias and residual broadcast against out. With offsets, bias is [G,1,N]. The residual
    may be out or pre_activation. out and pre_activation have dense rows.

    a and b may be quantized, or integer or fp8 tensors; so may out, bias and residual be, but for
    4-bit types. out_scale and out_zero_point (not int64) are one value each. With an
    out_format, out and out_scales are a QTensor's data and scale, as bytes or in their own types.
    With a gate or a_rows, a is a float tensor, and there is none of those four.
    """

    out: Tensor
    a: Operand
    b: Operand
    offsets: Tensor | None = None
    bias: Tensor | None = None
    pre_activation: Tensor | None = None
    activation: Activation = NO_ACTIVATION
    residual: Tensor | None = None
    residual_scale: float = 1.0
    a_rows: Tensor | None = None  # int32; a[a_rows] stands for a
    gate: Gating = NO_GATE  # halves out's columns
    tile_counter: Tensor | None = None  # an engine's workspace
    out_scale: Tensor | None = None
    out_zero_point: Tensor | None = None
    out_format: str | None = None
    out_scales: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """a and b, where neither is quantized."""
        assert isinstance(self.a, Tensor)
        assert isinstance(self.b, Tensor)
        return self.a, self.b

    @property
    def ragged(self) -> Ragged:
        if self.offsets is None:
            return Ragged.NONE
        return Ragged.ROWS if len(self.b.shape) == 3 else Ragged.K


class EltwiseBackward(NamedTuple):
    """out = grad * activation'(pre_activation), all 2-D. out may be pre_activation."""

    out: Tensor
    grad: Tensor
    pre_activation: Tensor
    activation: Activation


class GroupSums(NamedTuple):
    """out[g] = the sum of group g's rows. Without offsets, the groups share the rows evenly."""

    out: Tensor
    rows: Tensor
    offsets: Tensor | None = None
    row_weights: Tensor | None = None  # float32


class SortSlots(NamedTuple):
    """Sorts the slots of `ids` by expert. csrc/onednn_ops.h describes this and the next four."""

    out: Tensor  # int32: offsets, row_of_slot and token_of_row, one after the other
    ids: Tensor
    counts: Tensor | None = None  # a GPU's workspace

    def parts(self) -> tuple[Tensor, ...]:
        return split_routing(self.out, self.ids.numel())


def split_routing(routing: Tensor, slots: int) -> tuple[Tensor, ...]:
    return routing.split([routing.shape[0] - 2 * slots, slots, slots])


class Gather(NamedTuple):
    out: Tensor
    source: Operand
    source_rows: Tensor | None  # without them, this dequantizes a GEMM's `a` for an engine


class Permute(NamedTuple):
    out: Tensor
    tokens: Tensor
    row_of_slot: Tensor  # [T, top_k]


class Combine(NamedTuple):
    out: Tensor
    rows: Tensor
    row_of_slot: Tensor  # [T, top_k]
    weights: Tensor | None = None


class GateBackward(NamedTuple):
    out: Tensor  # the routing weights in the rows' order, in at least float32
    pre_activation: Tensor
    grad: Tensor | None
    weights: Tensor
    grad_out: Tensor
    down_bias: Tensor | None
    grad_pre_activation: Tensor | None
    weighted: Tensor | None
    grad_weights: Tensor | None
    offsets: Tensor
    row_of_slot: Tensor
    activation: Activation
    gate: Gating
    terms: Tensor | None = None  # an XMX engine's workspace


class Route(NamedTuple):
    """Each token's `ids` and, in `out`, their weights. Both are dense."""

    out: Tensor
    ids: Tensor
    logits: Tensor
    bias: Tensor | None
    ranks: Tensor  # the kernels' workspace
    scoring: Scoring


class RouteBackward(NamedTuple):
    """out = the logits' gradient, where `grad` is the weights'."""

    out: Tensor
    ids: Tensor
    logits: Tensor
    grad: Tensor
    scoring: Scoring


class Prelu(NamedTuple):
    """scaled = where(x > 0, grad, grad * weight). Without `grad`, x stands for it.

    All are 7-D: three axes of groups, three of rows, and the columns. The weight has size 1 in the
    rows, and may in the columns. `sums` has its shape but for `chunks` in the first axis of rows,
    along which it adds up to the weight's gradient.
    """

    x: Tensor
    weight: Tensor
    grad: Tensor | None
    scaled: Tensor | None
    sums: Tensor | None
    chunks: int

    @property
    def out(self) -> Tensor:
        return next(result for result in (self.scaled, self.sums) if result is not None)


class Quantize(NamedTuple):
    """out = the scales of x [G,rows,cols]; without a format, its tensor scales for nvfp4.

    All but x are contiguous, in any shape.
    """

    out: Tensor
    x: Tensor
    format: str | None
    block: Block
    ceil: bool = False
    data: Tensor | None = None
    zero_point: Tensor | None = None
    tensor_scale: Tensor | None = None  # read
    ranges: Tensor | None = None  # a workspace, for blocks that are cut into parts

    @property
    def block_sizes(self) -> list[int]:
        pairs = zip(self.x.shape[1:], self.block, strict=True)
        return [max(size if block == ALL else min(block, size), 1) for size, block in pairs]


class QuantizeStatic(NamedTuple):
    """out = x's floats [G,rows,cols] / its scale + its zero point, saturated. out is contiguous."""

    out: Tensor
    x: QTensor


class Copy(NamedTuple):
    """torch's own copy, on every backend."""

    out: Tensor
    source: Tensor
    scale: float = 1.0


class Zero(NamedTuple):
    """torch's own fill, on every backend."""

    out: Tensor


# A problem whose `out` has no elements is never handed to a backend.
Problem = (
    Gemm
    | EltwiseBackward
    | GroupSums
    | SortSlots
    | Gather
    | Permute
    | Combine
    | GateBackward
    | Route
    | RouteBackward
    | Prelu
    | Quantize
    | QuantizeStatic
    | Copy
    | Zero
)
Plan = Iterator[list[Tensor] | Problem]
Steps = Generator[Problem, None, Tensor]  # for `tensor = yield from ...`


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to each tensor of a problem or an operand, in the order of its fields."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, QTensor):
        return unflatten_qtensor(*[map_tensors(function, part) for part in flatten(value)])
    if isinstance(value, Problem):
        return type(value)(*[map_tensors(function, field) for field in value])
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def tensors_of(problem: Problem) -> dict[str, Tensor]:
    """A QTensor's data goes by its field's name, and its other tensors by that and a number."""
    return {
        f"{name}{index or ''}": tensor
        for name, value in problem._asdict().items()
        for index, tensor in enumerate(tensors_in(value))
    }


def copied(tensor: Tensor, dtype: torch.dtype | None = None) -> Steps:
    """A contiguous copy."""
    out = tensor.new_empty(tensor.shape, dtype=dtype)
    yield Copy(out, tensor)
    return out


def with_data(operand: Operand, data: Tensor) -> Operand:
    return unflatten_qtensor(data, *flatten(operand)[1:]) if isinstance(operand, QTensor) else data


def with_dense_lines(operand: Operand, anyway: bool = False) -> Generator[Problem, None, Operand]:
    """4-bit elements need a dense packed dimension. With `anyway`, others get a dense one too."""
    data, *_, layout = flatten(operand)
    packed_dim = Layout(*layout).packed_dim
    if packed_dim and data.stride(packed_dim) != 1 and data.shape[packed_dim] > 1:
        transposed = yield from copied(data.transpose(packed_dim, -1))
        return with_data(operand, transposed.transpose(packed_dim, -1))
    if anyway and not packed_dim and 1 not in data.stride()[-2:]:
        return with_data(operand, (yield from copied(data)))
    return operand


def addressable(problem: Problem) -> Iterator[Problem]:
    """The problem as the C ABI can describe it."""
    if isinstance(problem, Gemm):
        a = yield from with_dense_lines(problem.a)
        problem = problem._replace(a=a, b=(yield from with_dense_lines(problem.b)))
    yield problem


def dense(tensor: Tensor) -> Steps:
    return tensor if tensor.is_contiguous() else (yield from copied(tensor))
