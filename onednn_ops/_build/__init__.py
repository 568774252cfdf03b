"""The native build. It imports neither torch nor the rest of the package, so setup.py can run it."""

from . import oneapi, toolchain
from .libraries import build
from .steps import BuildError

__all__ = ["BuildError", "build", "oneapi", "toolchain"]
