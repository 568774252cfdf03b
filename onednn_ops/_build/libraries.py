"""The kernel libraries, and the commands that make each."""

import os
import platform
import shlex
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import ptx
from .steps import BuildError, Step, run_steps

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "vl", "dq"))]
# The lanes and flags of each CPU variant.
_BASELINE: dict[str, tuple[int, list[str]]] = {"baseline": (4, [])}
_X86 = {"avx2": (8, _AVX2), "avx512": (16, [*_AVX512, "-mprefer-vector-width=512"])}
_X86_DEVELOPMENT = {"avx512_on_avx2": (16, [*_AVX2, "-Wno-psabi"])}

_COMPILE = ["-std=c++17", "-O3", "-Wall", "-fPIC", "-fvisibility=hidden", "-fno-math-errno"]
# Without traps, selects vectorise. The results stay IEEE's.
_CPU = ["-fopenmp-simd", "-fno-trapping-math", "-ffp-contract=fast", "-fno-strict-aliasing"]
# icpx defaults to fast maths.
_SYCL = ["-fsycl", "-fp-model=precise", "-fsycl-device-code-split=per_kernel"]


@dataclass(frozen=True)
class Tree:
    sources: Path
    objects: Path
    libraries: Path

    def compile(self, name: str, command: list[str], source: str) -> Step:
        action = [*command, f"-I{self.sources}", self.sources / source]
        return Step(self.objects / name, action, compiles=True)  # type: ignore[arg-type]

    def link(self, name: str, linker: list[str], objects: list[Step], flags: list[str]) -> Step:
        action = [*linker, "-shared", *(str(step.output) for step in objects), *flags]
        return Step(self.libraries / f"libonednn_ops_{name}.so", action, objects)


def cpu_library(tree: Tree, cxx: list[str], variant: str, lanes: int, flags: list[str]) -> Step:
    defines = [f"-DONEDNN_OPS_LANES={lanes}", f'-DONEDNN_OPS_ISA="{variant}"']
    command = [*cxx, "-c", *_COMPILE, *_CPU, *flags, *defines]
    objects = [
        tree.compile(f"{variant}_{source.stem}.o", command, f"cpu/{source.name}")
        for source in sorted((tree.sources / "cpu").glob("*.cpp"))
    ]
    return tree.link(f"cpu_{variant}", cxx, objects, ["-l:libgomp.so.1"])


def sycl_library(tree: Tree, icpx: Path) -> Step:
    command = [str(icpx), *_SYCL]
    library = tree.compile("sycl.o", [*command, "-c", *_COMPILE], "sycl/queue/library.cpp")
    # The runtime of the environment's wheels, which is an XPU torch's, comes before the compiler's.
    folders = ["$ORIGIN/../../../..", f"{sys.prefix}/lib", str(icpx.parents[1] / "lib")]
    return tree.link("sycl", command, [library], ["-O3", f"-Wl,-rpath,{':'.join(folders)}"])


def cuda_library(tree: Tree, cxx: list[str], icpx: Path) -> Step | None:
    """None where this icpx cannot compile for NVIDIA GPUs."""
    clang = icpx.parent / "compiler" / "clang"
    builtins = icpx.parents[1] / "lib/clc/remangled-l64-signed_char.libspirv-nvptx64-nvidia-cuda.bc"
    if not (clang.exists() and builtins.exists()):
        return None
    device = ["-fsycl-device-only", "-nocudalib", "-fsycl-targets=nvptx64-nvidia-cuda"]
    device += ["-Xsycl-target-backend", "--cuda-gpu-arch=sm_90a"]
    command = [str(icpx), *_SYCL[:2], *device, *_COMPILE]
    bitcode = tree.compile("kernels.bc", command, "sycl/cuda/kernels.cpp")

    lower = [str(clang), "--target=nvptx64-nvidia-cuda", "-march=sm_90a", "--cuda-feature=+ptx85"]
    lower += ["-O3", "-S", "-mllvm", "-enable-global-offset=false"]
    lower += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", str(builtins), str(bitcode.output)]
    text = Step(tree.objects / "kernels.ptx", lower, [bitcode])
    source = Step(tree.objects / "kernels_ptx.cpp", partial(ptx.embed, text.output), [text])
    table = Step(tree.objects / "kernels_ptx.o", [*cxx, "-c", "-fPIC", source.output], [source])
    launcher = tree.compile("cuda.o", [*cxx, "-c", *_COMPILE, *_CPU], "sycl/cuda/library.cpp")
    return tree.link("cuda", cxx, [launcher, table], ["-ldl"])


def find_cxx() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    # icpx would bring fast maths and its own runtime libraries into the CPU kernels.
    for command in named, ["g++"], ["clang++"]:
        if command and Path(command[0]).name not in ("icpx", "icx") and shutil.which(command[0]):
            return command
    raise BuildError("no C++ compiler was found: install g++ or clang++, or name one in CXX")


def build(
    sources: Path, objects: Path, libraries: Path, *, icpx: str | None, development: bool = False
) -> None:
    """Build the CPU libraries, and with `icpx` the SYCL ones too."""
    if sys.platform != "linux":
        raise BuildError(f"onednn_ops needs Linux, not {sys.platform}; on Windows, use WSL2")
    tree, cxx = Tree(sources, objects, libraries), find_cxx()
    goals: list[Step | None] = []
    if icpx:
        compiler = Path(icpx).resolve()
        goals += [cuda_library(tree, cxx, compiler), sycl_library(tree, compiler)]
    variants = dict(_BASELINE)
    if platform.machine() == "x86_64":
        variants |= _X86 | (_X86_DEVELOPMENT if development else {})
    goals += [cpu_library(tree, cxx, name, *variant) for name, variant in variants.items()]
    run_steps([goal for goal in goals if goal], objects)
