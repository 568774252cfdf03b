"""The XMX engines' safety net: no kernel variant serves a device before it has passed there."""

import threading
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._eltwise import NO_ACTIVATION
from . import abi, library
from .problems import Product

# Odd ends, an empty group, unused rows, and more than one tile each way.
_ENDS, _RAGGED, _SIDE, _DEPTH = [5, 5, 270, 281], 288, 264, 104


class SelfTestWarning(UserWarning):
    pass


def _small_integers(shape: tuple[int, ...], like: Tensor, dense_rows: bool) -> Tensor:
    """Their sums are exact in any order. No generator is used, so the random state stays."""
    index = torch.arange(torch.Size(shape).numel(), device="cpu")
    values = ((index * index // 7 + index) % 11 - 5).to(like.dtype).to(like.device)
    return values.view(shape) if dense_rows else values.view(*shape[:-2], shape[-1], shape[-2]).mT


def _samples(like: Product) -> Iterator[Product]:
    """Small products for the same kernel variant: one stored plainly, one through the epilogue."""
    a_dense_k, b_dense_n = like.a.stride(-1) == 1, like.b.stride(-1) == 1
    groups = len(_ENDS)
    offsets: Tensor | None = torch.tensor(_ENDS, dtype=torch.int32, device=like.a.device)
    shapes: tuple[tuple[int, ...], ...]
    if a_dense_k:
        shapes = (_RAGGED, _DEPTH), (groups, _DEPTH, _SIDE), (_RAGGED, _SIDE)
    elif b_dense_n:
        shapes = (_SIDE, _RAGGED), (_RAGGED, _DEPTH), (groups, _SIDE, _DEPTH)
    else:
        shapes = (groups, _SIDE, _DEPTH), (groups, _DEPTH, _DEPTH), (groups, _SIDE, _DEPTH)
        offsets = None
    a = _small_integers(shapes[0], like.a, a_dense_k)
    b = _small_integers(shapes[1], like.a, b_dense_n)
    bias = _small_integers((groups, shapes[2][-1]), like.a, True)
    out = a.new_full(shapes[2], torch.nan)
    yield Product(out, a, b, offsets, None, None, NO_ACTIVATION)
    yield Product(
        torch.full_like(out, torch.nan).float(), a, b, offsets, bias, None, ("relu", 0, 0)
    )


def _is_capturing(device: torch.device) -> bool:
    # torch has had XPU graphs since 2.11.
    if device.type != "xpu" or not hasattr(torch.xpu, "is_current_stream_capturing"):
        return False
    with torch.xpu.device(device):
        return bool(torch.xpu.is_current_stream_capturing())


class Engine:
    """One XMX engine on one device. `portable` solves a product there on the portable engine."""

    def __init__(
        self, library_name: str, device: torch.device, portable: Callable[[Product], object]
    ) -> None:
        self._library_name, self._device, self._portable = library_name, device, portable
        self._trusted = self._tested = 0  # a bit for each variant
        self._lock = threading.Lock()
        self._warned = False
        self._kernels: library.Library | None = None
        try:
            self._kernels = library.load(library_name)
        except library.UnavailableError as error:
            self._warn(str(error))

    def submit(self, problem: Product, context: abi.Context) -> str:
        """The name of what ran, which is empty where the portable engine must run instead."""
        if self._kernels is None:
            return ""
        attempt = abi.Context.from_buffer_copy(context)
        attempt.trusted = self._trusted
        ran = self._kernels.solve(problem, attempt)
        if ran or not attempt.variant or _is_capturing(self._device):
            return ran
        with self._lock:
            if not attempt.variant & self._tested:
                self._test(self._kernels, problem, attempt)
                self._tested |= attempt.variant
        attempt.trusted = self._trusted
        return self._kernels.solve(problem, attempt)

    def _test(self, kernels: library.Library, like: Product, context: abi.Context) -> None:
        for sample in _samples(like):
            expected = torch.empty_like(sample.out)
            self._portable(sample._replace(out=expected))
            trial = abi.Context(stream=context.stream, shape=context.shape, trusted=context.variant)
            try:
                ran = kernels.solve(sample, trial)
            except RuntimeError as error:
                self._warn(f"variant {context.variant:#x} failed to build or launch ({error})")
                return
            if not torch.equal(sample.out, expected):
                self._warn(f"variant {context.variant:#x} ({ran}) gave a wrong result")
                return
        self._trusted |= context.variant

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
