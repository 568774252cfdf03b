"""Hooks the native build into setuptools. The project's metadata is in pyproject.toml."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parent


def load_builder() -> ModuleType:
    """Import onednn_ops._build by its path, because importing the package needs torch."""
    path = ROOT / "onednn_ops/_build/__init__.py"
    spec = importlib.util.spec_from_file_location("onednn_ops_build", path)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main() -> None:
    from setuptools import Extension, setup
    from setuptools.command.bdist_wheel import bdist_wheel
    from setuptools.command.build_ext import build_ext

    class BuildKernels(build_ext):
        def run(self) -> None:
            package = (ROOT if self.inplace else Path(self.build_lib)) / "onednn_ops"
            if not self.inplace:
                for earlier in "_lib", "_csrc":  # or the wheel would hold what another build left
                    shutil.rmtree(package / earlier, ignore_errors=True)
                shutil.copytree(
                    ROOT / "csrc", package / "_csrc"
                )  # for `python -m onednn_ops build`
            folders = ROOT / "csrc", ROOT / "build/native", package / "_lib"
            builder = load_builder()
            tools = builder.toolchain
            for_all = bool(os.environ.get("ONEDNN_OPS_BUILD_FOR_EVERY_TORCH"))  # as by `make dist`
            builder.build(
                *folders,
                toolchains=tools.for_wheel() if for_all else tools.for_source_install(),
                native_code=for_all and tools.has_recent_ocloc(),
                relocatable=not self.inplace,
            )

    class AnyPythonWheel(bdist_wheel):
        """The libraries are loaded by ctypes, so they tie a wheel to a platform alone."""

        def get_tag(self) -> tuple[str, str, str]:
            return "py3", "none", super().get_tag()[2]

    setup(
        ext_modules=[Extension("onednn_ops._lib.kernels", sources=[])],
        cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
    )


if __name__ == "__main__":
    main()
