"""The native build. It imports neither torch nor the rest of the package, so setup.py can run it."""

from .libraries import build
from .steps import BuildError

__all__ = ["BuildError", "build"]
