"""Published quantization schemes. Each repacks a matrix as `quantize` would have laid it out."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._core.formats import ALL, E4M3, E8M0, check_block, count_blocks, unpack_nibbles, widen_e8m0
from ..._core.qtensor import QTensor
from . import manifest, models
from .files import CONFIG, SCHEME_FILES, Tensors, read_json

FLOAT_SCALES = (torch.float16, torch.bfloat16, torch.float32)


class Scheme:
    """A matrix's tensors are named by a stem and a suffix."""

    suffixes: tuple[str, ...]  # the elements' comes first
    float_suffix = ""  # that of the float weight which they stand for
    is_as_in_module = False  # or else it is [..., out, in] even where the module's is transposed

    def __init__(self, settings: dict[str, Any]) -> None:
        """Raises ValueError for a variant that it cannot read."""

    def stems(self, tensors: Tensors) -> set[str]:
        telling = self.suffixes[:2]
        return {n.removesuffix(end) for n in tensors for end in telling if n.endswith(end)}

    def names(self, tensors: Tensors, stem: str) -> list[str]:
        return [stem + suffix for suffix in self.suffixes if stem + suffix in tensors]

    def read(self, tensors: Tensors, stem: str) -> QTensor:
        raise NotImplementedError


def checked_read(
    tensors: Tensors, name: str, dtypes: Sequence[torch.dtype], shape: Sequence[int | None] | None
) -> Tensor:
    """None stands for any size, or for any shape of two or more dimensions."""
    if name not in tensors:
        raise tensors.missing(name)
    tensor = tensors[name]
    wanted = [None] * max(2, tensor.dim()) if shape is None else shape
    fits = tensor.dim() == len(wanted) and all(
        size in (None, got) for size, got in zip(wanted, tensor.shape, strict=True)
    )
    if not fits or tensor.dtype not in dtypes:
        sizes = ", ".join("any" if size is None else str(size) for size in wanted)
        raise tensors.error(
            f"{name} must be [{sizes}] in {' or '.join(map(str, dtypes))}; "
            f"got {list(tensor.shape)} in {tensor.dtype}",
            name,
        )
    return tensor


class Mxfp4(Scheme):
    """gpt-oss's."""

    suffixes = "_blocks", "_scales"

    def read(self, tensors: Tensors, stem: str) -> QTensor:
        blocks = checked_read(tensors, f"{stem}_blocks", [torch.uint8], [None, None, None, 16])
        scales = checked_read(tensors, f"{stem}_scales", [torch.uint8, E8M0], blocks.shape[:-1])
        return QTensor(blocks.flatten(-2), scales, format="mxfp4")


class Fp8Blocks(Scheme):
    """DeepSeek's and Qwen3's. Despite their name, the scales multiply."""

    suffixes = "", "_scale_inv"
    is_as_in_module = True

    def __init__(self, settings: dict[str, Any]) -> None:
        if settings.get("weight_block_size") is None:
            raise ValueError("FP8 without weight_block_size is not supported")
        self.block = check_block(settings["weight_block_size"])

    def stems(self, tensors: Tensors) -> set[str]:
        end = self.suffixes[1]
        # Bytes are read as e8m0, which only the company of other bytes makes likely.
        types = {tensors.describe(name)[0]: name for name in tensors if name.endswith(end)}
        if "U8" in types and types.keys() - {"U8", "F8_E8M0"}:
            raise tensors.error(f"{types['U8']} holds bytes, among float scales", types["U8"])
        fp8 = {name for name in tensors if tensors.describe(name)[0].startswith("F8_")}
        return {name.removesuffix(end) for name in tensors if name in fp8 or name.endswith(end)}

    def read(self, tensors: Tensors, stem: str) -> QTensor:
        data = checked_read(tensors, stem, [E4M3], None)
        grid = [*data.shape[:-2], *map(count_blocks, data.shape[-2:], self.block)]
        scale = checked_read(tensors, f"{stem}_scale_inv", [*FLOAT_SCALES, E8M0, torch.uint8], grid)
        scale = widen_e8m0(scale.view(torch.uint8)) if scale.itemsize == 1 else scale.float()
        return QTensor(data, scale, format="fp8", block=self.block)


class _Int4(Scheme):
    """Eight nibbles an int32, with a scale and a zero point for each group of inputs."""

    suffixes: tuple[str, ...] = ".qweight", ".qzeros", ".scales"
    float_suffix = ".weight"

    def __init__(self, settings: dict[str, Any]) -> None:
        if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
            raise ValueError(f"{bits}-bit weights are not supported, only 4-bit ones")
        self.block = check_block((1, settings.get("group_size", settings.get("q_group_size", 128))))

    def _groups(self, tensors: Tensors, stem: str, n: int, k: int) -> tuple[Tensor, Tensor]:
        """The scales `[n, groups]`, and the zero points' words `[groups, n / 8]`."""
        groups = count_blocks(k, self.block[1])
        scales = checked_read(tensors, f"{stem}.scales", FLOAT_SCALES, [groups, n])
        words = checked_read(tensors, f"{stem}.qzeros", [torch.int32], [groups, count_blocks(n, 8)])
        return transposed(scales), words


def transposed(matrix: Tensor) -> Tensor:
    """`contiguous` would keep the strides of a dimension of size 1."""
    return matrix.T.clone(memory_format=torch.contiguous_format)


def _borrows_between_zero_points(settings: dict[str, Any]) -> bool:
    """GPTQModel up to 7.3.4 lowers a word's eight at once, so a 0 borrows from the next."""
    found = re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(settings.get("meta")))
    return found is not None and tuple(map(int, found.groups())) <= (7, 3, 4)


class Gptq(_Int4):
    suffixes = (*_Int4.suffixes, ".g_idx")

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        if settings.get("desc_act"):
            raise ValueError("act-order GPTQ (desc_act) is not supported")
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if layout not in ("gptq", "gptq_v2"):
            raise ValueError(f"GPTQ's layout {layout!r} is not supported, only gptq and gptq_v2")
        # What undoes the older layout, which stores each zero point less one.
        self.word_offset, self.nibble_offset = 0, int(layout == "gptq")
        if layout == "gptq" and _borrows_between_zero_points(settings):
            self.word_offset, self.nibble_offset = 0x11111111, 0

    def read(self, tensors: Tensors, stem: str) -> QTensor:
        words = transposed(checked_read(tensors, f"{stem}.qweight", [torch.int32], [None, None]))
        n, k = len(words), 8 * words.shape[1]
        if (name := f"{stem}.g_idx") in tensors:
            in_order = torch.arange(k) // (k if self.block[1] == ALL else self.block[1])
            if (checked_read(tensors, name, [torch.int32, torch.int64], [k]) != in_order).any():
                raise tensors.error(f"{name} is permuted: act-order GPTQ is not supported", name)
        scale, zero_words = self._groups(tensors, stem, n, k)
        zeros = unpack_nibbles((zero_words + self.word_offset).view(torch.uint8), -1, n)
        zero_point = transposed((zeros + self.nibble_offset) & 15)
        return QTensor(words.view(torch.uint8), scale, zero_point, format="int4", block=self.block)


class Awq(_Int4):
    _COLUMNS = 0, 2, 4, 6, 1, 3, 5, 7  # of a word's nibbles, from the lowest

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(settings)
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm":
            raise ValueError(f"AWQ's layout {layout!r} is not supported, only gemm")
        if not settings.get("zero_point", True):
            raise ValueError("AWQ without zero points is not supported")

    def read(self, tensors: Tensors, stem: str) -> QTensor:
        words = checked_read(tensors, f"{stem}.qweight", [torch.int32], [None, None])
        k, n = len(words), 8 * words.shape[1]
        scale, zero_words = self._groups(tensors, stem, n, k)
        zeros = unpack_nibbles(zero_words.view(torch.uint8), -1, n)
        data = torch.zeros(n, count_blocks(k, 2), dtype=torch.uint8)
        zero_point = torch.empty(scale.shape, dtype=torch.uint8)
        for place, column in enumerate(self._COLUMNS):
            nibbles = (words.view(torch.uint8)[:, place // 2 :: 4] >> 4 * (place % 2)) & 15
            nibbles[: k - 1 : 2] |= nibbles[1::2] << 4
            data[column::8] = nibbles[::2].T
            zero_point[column::8] = zeros[:, place::8].T
        return QTensor(data, scale, zero_point, format="int4", block=self.block, shape=(n, k))


_SCHEMES = {"mxfp4": Mxfp4, "fp8": Fp8Blocks, "gptq": Gptq, "awq": Awq}


def scheme_for(settings: Any) -> Scheme:
    method = str(settings.get("quant_method") if isinstance(settings, dict) else settings).lower()
    if method not in _SCHEMES:
        raise ValueError(f"unknown quant_method {method!r}; load reads {', '.join(_SCHEMES)}")
    return _SCHEMES[method](settings)


def find_settings(config: Any, folder: Path) -> dict[str, Any] | None:
    """None for a float checkpoint. They leave `config`. A scheme that we cannot read is refused."""
    path, settings = folder / CONFIG, models.take_quantization(config)
    for name, method in SCHEME_FILES.items():
        if settings is None and (folder / name).exists():
            path, settings = folder / name, {"quant_method": method, **read_json(folder / name)}
    is_ours = isinstance(settings, dict) and manifest.NAME in (
        *settings,
        settings.get("quant_method"),
    )
    try:
        if settings is not None and not is_ours:
            scheme_for(settings)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
    return settings
