"""The ways in which publishers name a quantized matrix's tensors, each with its decoder."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from . import decoders
from .files import Tensors

Suffixes = tuple[str, ...]


def with_suffix(weight: str, suffix: str) -> str:
    """One that begins with a dot takes the place of `.weight`."""
    return (weight.removesuffix(".weight") if suffix.startswith(".") else weight) + suffix


class Layout(NamedTuple):
    decode: Callable[[decoders.Stored], Any]
    parts: Mapping[str, Suffixes]  # what each may add to the float weight's name
    is_as_in_module: bool = True  # or else it is [..., out, in] whatever the float weight is

    def names(self, tensors: Tensors, weight: str) -> dict[str, str]:
        """Each part's name in the file, or else its usual one."""
        names = {}
        for part, suffixes in self.parts.items():
            options = [with_suffix(weight, suffix) for suffix in suffixes]
            names[part] = next(filter(tensors.lists, options), options[0])
        return names

    def weights_of(self, name: str) -> Iterator[str]:
        """Those whose codes or scale a tensor of this name could be."""
        for suffix in *self.parts["codes"], *self.parts["scale"]:
            if suffix and name.endswith(suffix):
                yield name.removesuffix(suffix) + (".weight" if suffix.startswith(".") else "")


# Activations and the cache stay in float, so their scales are passed over.
UNUSED: Suffixes = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale"),
    *("_input_scale", "_activation_scale", ".output_scale", ".k_scale", ".v_scale"),
)
WORDS = Layout(
    decoders.gptq_or_awq,
    {
        "codes": (".qweight",),
        "scale": (".scales",),
        "zero_point": (".qzeros",),
        "groups": (".g_idx",),
    },
    is_as_in_module=False,
)
GPT_OSS = Layout(decoders.gpt_oss, {"codes": ("_blocks",), "scale": ("_scales",)}, False)
FP8 = Layout(
    decoders.in_place,
    {"codes": ("",), "scale": ("_scale_inv", "_scale", ".scale", ".qscale_weight")},
)
MODELOPT = Layout(
    decoders.in_place,
    {
        "codes": ("",),
        "scale": ("_scale", "_weight_scale"),
        "tensor_scale": ("_scale_2", "_weight_scale_2"),
    },
)
_COMPRESSED = {
    "scale": ("_scale", "_scale_inv"),
    "zero_point": ("_zero_point",),
    "groups": ("_g_idx",),
}
PACKED = Layout(
    decoders.packed,
    {
        "codes": ("_packed",),
        **_COMPRESSED,
        "shape": ("_shape",),
        "inverse_scale": ("_global_scale",),
    },
)
UNPACKED = Layout(decoders.in_place, {"codes": ("",), **_COMPRESSED})
