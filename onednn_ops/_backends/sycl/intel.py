"""What an Intel GPU can run, from its `torch.xpu.get_device_properties()`."""

import warnings
from typing import Any

import torch

from ..._build.architectures import MIN_DRIVER, identify, is_recent_driver
from ..._runtime import library
from . import runtime


class SlowCardWarning(UserWarning):
    """The card cannot use its matrix engines. The message has the fix."""


def card_of(device: torch.device) -> Any:
    return torch.xpu.get_device_properties(device)


def refused_families(card: Any) -> tuple[str, ...]:
    architecture = identify(card.architecture)
    return architecture.refuses if architecture else ()


def check_driver(card: Any) -> None:
    """An old driver may end the process when it is handed a kernel, so none is loaded for it."""
    if not is_recent_driver(card.driver_version):
        least = ".".join(map(str, MIN_DRIVER))
        raise library.UnavailableError(
            f"{card.name} has driver {card.driver_version} ({card.platform_name}), and "
            f"onednn_ops needs the Level Zero driver of compute-runtime {least} or later: upgrade "
            "it, as https://dgpu-docs.intel.com describes"
        )


def _best_engine(card: Any) -> str:
    # The has_subgroup_* properties would not do: they read False where ocloc is missing.
    architecture = identify(card.architecture)
    if architecture is None:
        raise library.UnavailableError(
            f"its architecture, {card.architecture:#x}, is unknown. If the card is a new one, "
            "upgrade torch and onednn_ops, or report it with the output of "
            "`python -m onednn_ops check`"
        )
    library.load(runtime.name_of(architecture.engine))
    return architecture.engine


def engines(card: Any) -> tuple[str, ...]:
    """Those that suit the card and were built, the best first."""
    try:
        return tuple(dict.fromkeys([_best_engine(card), "portable"]))
    except library.UnavailableError as error:
        message = f"onednn_ops cannot use XMX on {card.name}, so products are slow: {error}"
        warnings.warn(message, SlowCardWarning, stacklevel=2)
        return ("portable",)
