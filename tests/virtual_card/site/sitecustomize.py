"""Python runs this at its start under scripts/on-card. It hooks the imports that need the card."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path


class _AfterImport:
    """Calls a function of virtual_card as soon as a package has loaded."""

    def __init__(self, package, module, function):
        self._package, self._module, self._function = package, module, function
        self._is_finding = False

    def find_spec(self, name, path, target=None):
        if name != self._package or self._is_finding:
            return None
        self._is_finding = True
        spec = importlib.util.find_spec(name)
        self._is_finding = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module):
                execute(module)
                getattr(importlib.import_module(f"virtual_card.{self._module}"), self._function)()

            spec.loader.exec_module = execute_and_call
        return spec


sys.executable = os.environ["VIRTUAL_CARD_EXECUTABLE"]
sys.path.append(str(Path(__file__).parents[2]))
sys.meta_path.insert(0, _AfterImport("onednn_ops", "backend", "connect"))
if xpu_device := os.environ.get("VIRTUAL_CARD_XPU"):
    ctypes.CDLL(xpu_device)
    sys.meta_path.insert(0, _AfterImport("torch", "xpu", "install"))
