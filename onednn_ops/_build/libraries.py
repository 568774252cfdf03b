"""The CPU and CUDA libraries, and the build of all that a compiler allows."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ptx, sycl
from .architectures import ARCHITECTURES
from .steps import BuildError, Step, run_steps
from .toolchain import Toolchain
from .tree import COMPILE, Tree

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "vl", "dq"))]
# The lanes and flags of each CPU variant.
_BASELINE: dict[str, tuple[int, list[str]]] = {"baseline": (4, [])}
_X86 = {"avx2": (8, _AVX2), "avx512": (16, [*_AVX512, "-mprefer-vector-width=512"])}
_X86_DEVELOPMENT = {"avx512_on_avx2": (16, [*_AVX2, "-Wno-psabi"])}

# Without traps, selects vectorise. The results stay IEEE's.
_CPU = ["-fopenmp-simd", "-fno-trapping-math", "-ffp-contract=fast", "-fno-strict-aliasing"]
SANITIZE_CPU = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# With line numbers alone, and calls in place of inline checks, the build takes half as long.
SANITIZE_CPU += ["-g1", "--param=asan-instrumentation-with-call-threshold=0"]


def cpu_library(tree: Tree, cxx: list[str], variant: str, lanes: int, flags: list[str]) -> Step:
    defines = [f"-DONEDNN_OPS_LANES={lanes}", f'-DONEDNN_OPS_ISA="{variant}"']
    command = [*cxx, "-c", *COMPILE, *_CPU, *flags, *defines]
    objects = [
        tree.compile(f"{variant}_{source.stem}.o", command, str(source.relative_to(tree.sources)))
        for source in sorted((tree.sources / "cpu").rglob("*.cpp"))
    ]
    return tree.link(f"cpu_{variant}", cxx, objects, [*flags, "-l:libgomp.so.1"])


def cpu_libraries(tree: Tree, development: bool, extra_flags: Sequence[str] = ()) -> list[Step]:
    variants = dict(_BASELINE)
    if platform.machine() == "x86_64":
        variants |= _X86 | (_X86_DEVELOPMENT if development else {})
    return [
        cpu_library(tree, find_cxx(), name, lanes, [*flags, *extra_flags])
        for name, (lanes, flags) in variants.items()
    ]


def cuda_library(tree: Tree, cxx: list[str], icpx: Path) -> list[Step]:
    """Empty where this icpx cannot compile for NVIDIA GPUs."""
    clang = icpx.parent / "compiler" / "clang"
    builtins = icpx.parents[1] / "lib/clc/remangled-l64-signed_char.libspirv-nvptx64-nvidia-cuda.bc"
    if not (clang.exists() and builtins.exists()):
        return []
    device = ["-fsycl-device-only", "-nocudalib", "-fsycl-targets=nvptx64-nvidia-cuda"]
    device += ["-Xsycl-target-backend", "--cuda-gpu-arch=sm_90a"]
    # This vectoriser gains nothing on a GPU, and would take nine tenths of the build.
    scalar = "-fno-slp-vectorize"
    command = [str(icpx), *sycl.SYCL, *device, *COMPILE, scalar]
    bitcode = tree.compile("kernels.bc", command, "sycl/launch/cuda/kernels.cpp")

    lower = [str(clang), "--target=nvptx64-nvidia-cuda", "-march=sm_90a", "--cuda-feature=+ptx85"]
    lower += ["-O3", scalar, "-S", "-mllvm", "-enable-global-offset=false"]
    lower += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(builtins), str(bitcode.output)]
    text = Step(tree.objects / "kernels.ptx", lower, [bitcode])
    script = Path(ptx.__file__)
    embed = [sys.executable, str(script), str(text.output)]
    source = Step(tree.objects / "kernels_ptx.cpp", embed, [text], reads=[script])
    table = Step(tree.objects / "kernels_ptx.o", [*cxx, "-c", "-fPIC", source.output], [source])
    launcher = tree.compile("cuda.o", [*cxx, "-c", *COMPILE, *_CPU], "sycl/launch/cuda/library.cpp")
    return [tree.link("cuda", cxx, [launcher, table], ["-ldl"])]


def find_cxx() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    # icpx would bring fast maths and its own runtime libraries into the CPU kernels.
    for command in named, ["g++"], ["clang++"]:
        if command and Path(command[0]).name not in ("icpx", "icx") and shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found: install g++ or clang++, or name one in CXX")


def build(
    sources: Path,
    objects: Path,
    libraries: Path,
    *,
    toolchains: Sequence[Toolchain] = (),
    native_code: bool = False,
    development: bool = False,
    relocatable: bool = False,
) -> None:
    """Build the CPU libraries, and the SYCL ones for each toolchain.

    `native_code` is for every listed Intel GPU, and needs ocloc.
    """
    if sys.platform != "linux":
        raise BuildError(f"onednn_ops needs Linux, not {sys.platform}; on Windows, use WSL2")
    tree = Tree(sources, objects, libraries, relocatable)
    goals: list[Step] = []
    for toolchain in toolchains:  # the first that can compile for NVIDIA GPUs
        goals = goals or cuda_library(tree, find_cxx(), toolchain.icpx)
    for toolchain in toolchains:
        goals += sycl.for_gpus(tree, toolchain, ARCHITECTURES.values() if native_code else ())
    run_steps([*goals, *cpu_libraries(tree, development)], objects)
