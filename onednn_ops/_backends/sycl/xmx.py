"""The XMX engines' safety net: no kernel variant serves a device before it has passed there."""

import ctypes
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime import abi, library
from ..._runtime.encode import Encoded
from ..._runtime.problems import Gemm
from .xmx_samples import DEFAULT_GATE, low_precision_samples, packed_samples, with_epilogues

# An empty group, unused rows, more than one tile each way, and odd ends: Max 1100 cards are
# reported to mishandle odd heights in paired loads (intel/intel-xpu-backend-for-triton#7965).
_ENDS, _RAGGED, _SIDE, _K = [5, 5, 270, 281], 288, 272, 104
_ALL = 2**64 - 1


class SelfTestWarning(UserWarning):
    pass


class _Variant(NamedTuple):
    shape: int
    dtype: torch.dtype
    a_dense_k: bool
    b_dense_n: bool
    low_precision: bool = False
    fused: bool = False  # the xe engine's kernels that finish in registers
    packed: bool = False  # the xe engine's kernel for weights that are dense along k

    @staticmethod
    def of_bit(bit: int) -> "_Variant":
        """The `*launch.hpp` files in csrc/sycl/gemm number them."""
        if 48 <= bit < 56:
            dtype = torch.float16 if bit & 4 else torch.bfloat16
            return _Variant(bit & 3, dtype, True, False, packed=True)
        if 32 <= bit < 48:
            dtype = (torch.bfloat16, torch.float16, torch.int8)[bit // 4 - 8]
            shape = abi.SHAPES["decode" if bit & 2 else "large"]
            return _Variant(shape, dtype, True, not bit & 1, low_precision=True)
        dtype = torch.float16 if bit & 4 else torch.bfloat16
        fused = {0: abi.SHAPES["medium"], 7: abi.SHAPES["large"]}.get(bit // 8)
        return _Variant(fused or bit // 8, dtype, bool(bit & 2), not bit & 1, fused=bool(fused))


def _small_integers(shape: tuple[int, ...], like: Tensor, dense_rows: bool) -> Tensor:
    """Their sums are exact in any order. No generator is used, so the random state stays."""
    index = torch.arange(torch.Size(shape).numel(), device="cpu")
    values = ((index * index // 7 + index) % 11 - 5).to(like.dtype).to(like.device)
    return values.view(shape) if dense_rows else values.view(*shape[:-2], shape[-1], shape[-2]).mT


def _samples(variant: _Variant, device: torch.device) -> Iterator[Gemm]:
    """Small products for the variant: one nearly plain, and the others with epilogues."""
    shape, dtype, a_dense_k, b_dense_n, low_precision, fused, packed = variant
    if packed:
        yield from packed_samples(dtype, shape, device)
        return
    if low_precision:
        yield from low_precision_samples(dtype, shape == abi.SHAPES["decode"], b_dense_n, device)
        return
    groups, like = len(_ENDS), torch.empty(0, dtype=dtype, device=device)
    offsets: Tensor | None = torch.tensor(_ENDS, dtype=torch.int32, device=device)
    shapes: tuple[tuple[int, ...], ...]
    if a_dense_k:
        shapes = (_RAGGED, _K), (groups, _K, _SIDE), (_RAGGED, _SIDE)
    elif b_dense_n:
        shapes = (_SIDE, _RAGGED), (_RAGGED, _K), (groups, _SIDE, _K)
    else:
        shapes = (groups, _SIDE, _K), (groups, _K, _K), (groups, _SIDE, _K)
        offsets = None
    a = _small_integers(shapes[0], like, a_dense_k)
    b = _small_integers(shapes[1], like, b_dense_n)
    bias = _small_integers((groups, 1, shapes[2][-1]), like, True)
    plain = Gemm(a.new_empty(shapes[2]), a, b, offsets)
    # A residual keeps it from the kernels that finish in registers.
    yield plain if fused else plain._replace(residual=_small_integers(shapes[2], like, True))
    if not fused:
        yield from with_epilogues(plain._replace(out=plain.out.float()), bias, a_dense_k)
    elif a_dense_k:
        yield from with_epilogues(plain, bias, True)


def _agrees(sample: Gemm, got: Tensor, expected: Tensor) -> bool:
    """The sums are exact, but two kernels may round the steps of SiLU differently."""
    if sample.gate == DEFAULT_GATE:
        info = torch.finfo(got.dtype)
        least = max(2**-100, info.tiny * info.eps)
        return torch.allclose(got, expected, rtol=max(2**-20, info.eps), atol=least)
    return torch.equal(got, expected)


def _is_capturing(device: torch.device) -> bool:
    # torch has had XPU graphs since 2.11.
    if device.type != "xpu" or not hasattr(torch.xpu, "is_current_stream_capturing"):
        return False
    with torch.xpu.device(device):
        return bool(torch.xpu.is_current_stream_capturing())


class Engine:
    """One XMX engine on one device. The portable library runs the steps, and calls this one."""

    def __init__(self, library_name: str, device: torch.device, portable: library.Library) -> None:
        self._library_name, self._device, self._portable = library_name, device, portable
        self._trusted = self._tested = 0  # a bit for each variant
        self._lock = threading.Lock()
        self._warned = False
        function = library.load(library_name).functions.onednn_ops_gemm
        self._gemm = ctypes.cast(function, ctypes.c_void_p).value

    def run(self, steps: Encoded, arguments: Sequence[int], context: abi.Context) -> str:
        context.xmx_gemm = self._gemm
        context.tested, context.trusted = self._tested, self._trusted
        if ran := self._portable.run(steps, arguments, context):
            return ran
        if not _is_capturing(self._device):
            with self._lock:
                for bit in range(64):
                    if (context.untested & ~self._tested) >> bit & 1:
                        self._trusted |= self._passes(bit, context.stream) << bit
                        self._tested |= 1 << bit
        context.tested, context.trusted = _ALL, self._trusted
        return self._portable.run(steps, arguments, context)

    def _solve(self, sample: Gemm, shape: int, trusted: int, stream: int) -> Tensor:
        out = torch.full_like(sample.out, torch.nan if sample.out.is_floating_point() else 1)
        steps = Encoded([sample._replace(out=out)], lambda t: (0, t.data_ptr()), [shape])
        context = abi.Context(stream, self._gemm, tested=_ALL, trusted=trusted)
        self._portable.run(steps, [0, 0], context)
        if out.is_cpu:
            self._portable.call("onednn_ops_wait", ctypes.c_void_p(stream))
        return out

    def _passes(self, bit: int, stream: int) -> bool:
        variant = _Variant.of_bit(bit)
        for sample in _samples(variant, self._device):
            expected = self._solve(sample, abi.SHAPES["large"], 0, stream)
            try:
                got = self._solve(sample, variant.shape, 1 << bit, stream)
            except torch.OutOfMemoryError:
                raise  # no fault of the variant's, which the next call tests again
            except RuntimeError as error:
                self._warn(f"variant {bit} failed to build or launch ({error})")
                return False
            if not _agrees(sample, got, expected):
                self._warn(f"variant {bit} gave a wrong result")
                return False
        return True

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"onednn_ops cannot use all of {self._library_name} on {self._device}: {cause}. "
                "Results stay right, from the much slower portable engine. Please report this, "
                "with the output of `python -m onednn_ops check`.",
                SelfTestWarning,
                stacklevel=2,
            )
