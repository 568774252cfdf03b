"""The XMX engines' safety net: no kernel variant serves a device before it has passed there."""

import ctypes
import threading
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import abi, library
from ..._runtime.encode import Encoded
from . import runtime, xmx_variants
from .xmx_samples import DEFAULT_GATE, Sample, samples_for, steps_of

_ALL = 2**64 - 1


class SelfTestWarning(UserWarning):
    pass


def _agrees(sample: Sample, got: Tensor, expected: Tensor) -> bool:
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

    def __init__(self, name: str, device: torch.device, portable: library.Library) -> None:
        self._library_name, self._device, self._portable = runtime.name_of(name), device, portable
        self._variants = xmx_variants.variants(name)
        self._trusted, self._tested = 0, xmx_variants.refused(name, device)  # a bit for each
        self._lock = threading.Lock()
        self._warned = False
        function = library.load(self._library_name).functions.onednn_ops_gemm
        self._gemm = ctypes.cast(function, ctypes.c_void_p).value

    def run(self, steps: Encoded, arguments: Sequence[int], context: abi.Context) -> str:
        context.xmx_gemm = self._gemm
        tested = self._tested
        # A variant that fails gives way to another, which may be untested too.
        while True:
            context.tested, context.trusted = tested, self._trusted
            if ran := self._portable.run(steps, arguments, context):
                return ran
            tested = _ALL if _is_capturing(self._device) else self._test(context)

    def _test(self, context: abi.Context) -> int:
        """Tests the variants that a run asked for. Returns the bits of all that are tested."""
        with self._lock:
            for bit in range(len(self._variants)):
                if (context.untested & ~self._tested) >> bit & 1:
                    self._trusted |= self._passes(bit, context.stream) << bit
                    self._tested |= 1 << bit
            return self._tested

    def _solve(self, sample: Sample, shape: str, trusted: int, stream: int) -> Tensor:
        out = torch.full_like(sample.out, torch.nan if sample.out.is_floating_point() else 1)
        problems = steps_of(sample._replace(out=out))
        steps = Encoded(problems, lambda t: (0, t.data_ptr()), [abi.SHAPES[shape]] * len(problems))
        context = abi.Context(stream, self._gemm, tested=_ALL, trusted=trusted)
        self._portable.run(steps, [0, 0], context)
        if out.is_cpu:
            self._portable.call("onednn_ops_wait", ctypes.c_void_p(stream))
        return out

    def _passes(self, bit: int, stream: int) -> bool:
        variant = self._variants[bit]
        for sample in samples_for(variant, self._device):
            expected = self._solve(sample, "large", 0, stream)
            try:
                got = self._solve(sample, variant.shape, 1 << bit, stream)
            except torch.OutOfMemoryError:
                raise  # no fault of the variant's, which the next call tests again
            except RuntimeError as error:
                self._warn(f"{variant} failed to build or launch ({error})")
                return False
            if not _agrees(sample, got, expected):
                self._warn(f"{variant} gave a wrong result")
                return False
        return True

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"onednn_ops cannot use all of {self._library_name} on {self._device}: {cause}. "
                "Results stay right, from slower kernels. Please report this, "
                "with the output of `python -m onednn_ops check`.",
                SelfTestWarning,
                stacklevel=2,
            )
