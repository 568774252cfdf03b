"""Published quantization schemes: what their settings must say, and which layouts they use."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..._core.formats import check_block
from . import layouts, manifest, models
from .decoders import Hints
from .files import CONFIG, SCHEME_FILES, read_json
from .layouts import Layout

Settings = dict[str, Any]
_OF_ACTIVATIONS = "input_activations", "output_activations", "kv_cache_scheme"


class Scheme(NamedTuple):
    layouts: tuple[Layout, ...]  # a matrix has the first one whose codes are in the file
    hints: Hints


class _Method(NamedTuple):
    layouts: tuple[Layout, ...]
    # For some keys, at any depth of the settings: a pattern of the values that can be read.
    allowed: Mapping[str, str]
    hints: Callable[[Settings], dict[str, Any]] = lambda _: {}


def _cleaned(value: Any) -> Any:
    """In lower case, with numbers and flags that were written as strings made what they say."""
    if isinstance(value, dict):
        return {str(key).lower(): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if isinstance(value, str):
        value = value.strip().lower()
        if re.fullmatch(r"-?(0|[1-9]\d{0,18})(\.0+)?|true|false|null", value):
            return _cleaned(json.loads(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _found(settings: Any, *keys: str) -> Iterator[Any]:
    """The values that the weights' settings give these keys, at any depth."""
    if isinstance(settings, dict):
        yield from (settings[key] for key in keys if settings.get(key) is not None)
        settings = [value for key, value in settings.items() if key not in _OF_ACTIVATIONS]
    for value in settings if isinstance(settings, list) else ():
        yield from _found(value, *keys)


def _version(pattern: str, text: object) -> tuple[int, ...] | None:
    found = re.search(rf"{pattern}(\d+)\.(\d+)(?:\.(\d+))?", str(text))
    return found and tuple(int(number or 0) for number in found.groups())


def _less_one(settings: Settings) -> str:
    """What became of a zero point of 0, in a layout that stores each less one."""
    if auto_round := _version("", settings.get("autoround_version")):
        return "clamped" if auto_round >= (0, 16) else "borrows"
    gptq_model = _version("gptqmodel:", settings.get("meta"))
    return "borrows" if gptq_model and gptq_model <= (7, 3, 4) else "wraps"


def _gptq(settings: Settings) -> dict[str, Any]:
    is_plain = (settings.get("checkpoint_format") or settings.get("format")) == "gptq_v2"
    reorders = all(_found(settings, "desc_act")) and not settings.get("static_groups")
    return {
        "zero_points": "plain" if is_plain else _less_one(settings),
        "act_order": bool(settings.get("desc_act") and reorders),
    }


def _auto_round(settings: Settings) -> dict[str, Any]:
    packing = str(settings.get("packing_format") or settings.get("backend") or "auto")
    is_less_one = packing == "auto" or re.search("gptq(?!model)", packing)
    return {"zero_points": _less_one(settings) if is_less_one else "plain"}


def _compressed_tensors(settings: Settings) -> dict[str, Any]:
    groups = list(_found(settings.get("config_groups"), "weights"))
    integers = [g for g in groups if isinstance(g, dict) and g.get("type", "int") == "int"]
    return {
        "asymmetric": bool(integers) and all(g.get("symmetric") is False for g in integers),
        "act_order": bool(integers) and all(g.get("actorder") in ("group", True) for g in integers),
    }


_BITS = dict.fromkeys(["bits", "w_bit", "num_bits"], "4|8|16|32")
_GPTQ_LAYOUTS = dict.fromkeys(["checkpoint_format", "format"], "gptq|gptq_v2")
_NUMBERS = r"(opt_)?(rtn_)?(int(_a?sym)?|(block_|mx_|nv_)?fp\w*|b?float\d*|bf16)"
_MODELOPT = "(w4a16_)?nvfp4|mxfp8|fp8|fp8_per_channel_per_token|fp8_pb_wo|mixed_precision"
_COMPRESSED = r"((nvfp4-|mxfp4-)?pack|int|float|naive|mxfp8)-quantized|mixed-precision|dense"
_AUTO_ROUND = _Method(
    (layouts.WORDS, layouts.PACKED, layouts.UNPACKED),
    _BITS
    | {"data_type": _NUMBERS}
    | dict.fromkeys(["packing_format", "backend"], r"(?!.*(fake|mlx|e5m3|marlin|gguf)).*")
    | dict.fromkeys(["rotation_config", "hadamard_config", "transform_config"], r"\{\}"),
    _auto_round,
)
_METHODS = {
    "mxfp4": _Method((layouts.GPT_OSS,), {}),
    "fp8": _Method((layouts.FP8,), {}),
    "gptq": _Method((layouts.WORDS,), _BITS | _GPTQ_LAYOUTS | {"is_marlin_format": "False"}, _gptq),
    "awq": _Method(
        (layouts.WORDS,),
        dict.fromkeys(_BITS, "4") | {"version": "gemm", "format": "gemm", "zero_point": "True"},
    ),
    "auto-round": _AUTO_ROUND,
    "intel/auto-round": _AUTO_ROUND,
    "compressed-tensors": _Method(
        (layouts.PACKED, layouts.UNPACKED),
        # A rotation at any other location must be applied at run time.
        _BITS | {"format": _COMPRESSED, "location": "weight_input|weight_output"},
        _compressed_tensors,
    ),
    "modelopt": _Method((layouts.MODELOPT,), {"quant_algo": _MODELOPT, "pre_quant_scale": "False"}),
}


def scheme_for(settings: Any) -> Scheme:
    """Raises ValueError for one that cannot be read."""
    settings = _cleaned(settings if isinstance(settings, dict) else {"quant_method": settings})
    name = settings.get("quant_method") or (
        "modelopt" if [*_found(settings, "quant_algo")] else None
    )
    name = str(name).replace("_", "-")
    if name not in _METHODS:
        raise ValueError(f"unknown quant_method {name!r}; load reads {', '.join(_METHODS)}")
    method = _METHODS[name]
    for key, pattern in method.allowed.items():
        for value in _found(settings, key):
            if not re.fullmatch(pattern, str(value)):
                plain = re.fullmatch(r"[\w|]+", pattern)
                choices = f", only {pattern.replace('|', ' or ')}" if plain else ""
                raise ValueError(f"{name} with {key}={value!r:.80} cannot be read{choices}")
    sizes = _found(settings, "group_size", "q_group_size", "weight_block_size", "block_structure")
    blocks = frozenset(_as_block(size, name) for size in sizes)
    return Scheme(method.layouts, Hints(blocks, **method.hints(settings)))


def _as_block(size: Any, method: str) -> tuple[int, int]:
    if isinstance(size, str) and (sides := re.fullmatch(r"(\d+)x(\d+)", size)):
        size = list(map(int, sides.groups()))
    is_whole_tensor = size == 0 and method.endswith("auto-round")
    return check_block(size if isinstance(size, list) else (1, -1 if is_whole_tensor else size))


def find_settings(config: Any, folder: Path) -> Settings | None:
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
