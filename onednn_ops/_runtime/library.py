"""Loads a kernel library and calls it."""

import ctypes
import functools
import sys
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path

from . import abi
from .encode import Encoded

FOLDER = Path(__file__).resolve().parents[1] / "_lib"
_REBUILD = "run `pip install -e .` in a checkout of onednn_ops, or `make dev` to work on it"
BUILD_FOR_XPU = "run `python -m onednn_ops build`"


class UnavailableError(RuntimeError):
    """A backend cannot run here. The message says what to do."""


def path_of(name: str) -> Path:
    return FOLDER / f"libonednn_ops_{name}.so"


class Library:
    def __init__(self, path: Path, remedy: str = _REBUILD) -> None:
        if sys.platform != "linux":
            raise UnavailableError(
                f"onednn_ops's kernels need Linux, not {sys.platform}: on Windows use WSL2, or set "
                "ONEDNN_OPS_BACKEND=reference to compute with plain PyTorch"
            )
        if not path.exists():
            raise UnavailableError(f"{path} has not been built: {remedy}")
        try:
            self.functions = ctypes.CDLL(str(path))
            version = self.functions.onednn_ops_abi_version()
        except (OSError, AttributeError) as error:
            raise UnavailableError(f"{path} cannot be loaded ({error}): {remedy}") from error
        self._function = functools.cache(self._find)
        if version != abi.VERSION:
            raise UnavailableError(
                f"{path} has interface version {version}, but this package needs {abi.VERSION}: "
                f"{remedy}"
            )

    def _find(self, name: str) -> Callable[..., bytes | None]:
        function = self.functions[name]
        function.restype = ctypes.c_char_p
        return function

    def call(self, name: str, *arguments: object) -> None:
        if message := self._function(name)(*arguments):
            raise RuntimeError(f"{name} failed: {message.decode()}")

    def run(self, steps: Encoded, arguments: Sequence[int], context: abi.Context) -> str:
        """`arguments` are the number of rows, and then the buffers' addresses.

        Returns the name of what ran, which is empty if an XMX variant needs its self-test first.
        """
        self.call(
            "onednn_ops_run", steps.program, array("Q", arguments).tobytes(), ctypes.byref(context)
        )
        ran: bytes = context.ran or b""
        return ran.decode()


@functools.cache
def load(name: str) -> Library:
    if name.startswith("sycl-"):
        return Library(path_of(name), BUILD_FOR_XPU)
    if name == "cuda":
        return Library(path_of(name), f"with Intel's compiler `icpx` on PATH, {_REBUILD}")
    return Library(path_of(name))
