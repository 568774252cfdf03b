"""quantize's rows: one large matrix to each block format, beside plain torch and torchao."""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import quantize
from ..._backends.reference import recipes
from ..._core.formats import E8M0, FORMATS
from ..._core.qtensor import flatten
from .layers import rotated_copies
from .measure import OURS, Case, Contender, WrongResultError


def _as_bytes(*tensors: Tensor) -> list[Tensor]:
    return [tensor.view(torch.uint8) for tensor in tensors]


def _ours(format: str, two_levels: bool, x: Tensor) -> list[Tensor]:
    return _as_bytes(*flatten(quantize(x, format, tensor_scale=two_levels))[:2])


def _oracle(format: str, two_levels: bool, x: Tensor) -> list[Tensor]:
    x = x.float()
    return _as_bytes(
        *recipes.quantize(x / recipes.tensor_scale(x) if two_levels else x, format)[:2]
    )


def _torch(format: str, two_levels: bool, x: Tensor) -> list[Tensor]:
    """The recipe for whole, finite blocks, which spares it the oracle's padding and masks."""
    known = FORMATS[format]
    blocks = x.unflatten(-1, (-1, known.block[1]))
    amax, values = blocks.abs().amax(-1, keepdim=True).float(), blocks.float()
    if two_levels:
        second_level = recipes.float_scale(amax.max(), 448 * 6)
        amax, values = amax / second_level, values / second_level
    if known.scale == E8M0:
        scale = recipes.mx_scale(amax, known.element)
        values = values * ((254 - scale.int()) << 23).view(torch.float32)
    else:
        scale = recipes.fp_scale(amax)
        values = values / scale.float()
    data = recipes.narrow(values, known.element).flatten(-2)
    if known.packed:
        data = data[:, 0::2] | data[:, 1::2] << 4
    return _as_bytes(data, scale.squeeze(-1))


def _torchao(format: str) -> Contender:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return lambda x: _as_bytes(*to_mx(x, FORMATS[format].element, 32)[::-1])


def _verify_bytes(name: str, got: Sequence[Tensor], want: Sequence[Tensor]) -> None:
    for mine, theirs in zip(got, want, strict=True):
        # A peer that multiplies by a reciprocal moves a few ties.
        allowed = 0 if name.startswith(OURS) else mine.numel() // 100
        if (mine != theirs).count_nonzero() > allowed:
            raise WrongResultError(f"{name} differs from the recipe")


@dataclass(frozen=True)
class Row:
    shape: tuple[int, int]
    format: str
    two_levels: bool = False

    def labels(self) -> dict[str, str]:
        levels = ", two levels" if self.two_levels else ""
        return {"shape": "x".join(map(str, self.shape)), "format": self.format + levels}

    def prepare(self, device: torch.device, dtype: torch.dtype, compiled: bool) -> Case:
        torch.manual_seed(0)
        x = torch.randn(self.shape, device=device, dtype=dtype)
        inputs = [x, *(x.clone() for _ in range(1, rotated_copies(x.nbytes)))]
        options = self.format, self.two_levels
        peers: dict[str, Contender] = {"torch": functools.partial(_torch, *options)}
        if FORMATS[self.format].scale == E8M0 and importlib.util.find_spec("torchao"):
            peers["torchao"] = _torchao(self.format)
        if compiled:
            torch.compiler.reset()
            peers |= {
                f"{name} compiled": torch.compile(peer, fullgraph=True, dynamic=False)
                for name, peer in peers.items()
            }
        ours = functools.partial(_ours, *options)
        # No element can be written before the whole matrix has given its tensor scale.
        moved = (1 + self.two_levels) * x.nbytes + sum(result.nbytes for result in ours(x))
        oracle = functools.partial(_oracle, *options)
        return Case(
            self.labels(),
            inputs,
            {OURS: ours, **peers},
            oracle,
            flops=0,
            bytes=moved,
            verify=_verify_bytes,
        )


def rows(device: torch.device, *_: object) -> list[Row]:
    shape = (4096, 4096) if device.type == "cpu" else (16384, 8192)
    return [*(Row(shape, name) for name in ("mxfp8", "mxfp4", "nvfp4")), Row(shape, "nvfp4", True)]
