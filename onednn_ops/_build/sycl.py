"""The libraries that submit to a SYCL queue.

Each engine has its own, so that no device is handed a kernel that it cannot compile. Each is named
for its compiler's version, because it needs that version's runtime or a later one of that year.
"""

import functools
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .architectures import Architecture
from .steps import BuildError, Step
from .tree import COMPILE, Tree

# icpx defaults to fast maths.
SYCL = ["-fsycl", "-fp-model=precise"]
XMX_ENGINES = ("xe", "xe_hpg")
# Earlier compilers lack the SPIR-V extensions below.
OLDEST_FOR_XMX = (2025, 2)
_EXTENSIONS = "-spirv-ext=" + ",".join(
    f"+SPV_INTEL_{name}"
    for name in ("2d_block_io", "subgroup_matrix_multiply_accumulate", "split_barrier")
)
OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"
# The CPU device refuses this one, so the portable SPIR-V goes without. Its pointers come inside a
# struct, which the GPU compiler addresses in 64 bits anyway, as check-xe confirms.
GPU_OPTIONS = f"{OPTIONS} -cl-intel-greater-than-4GB-buffer-required"
# Add -g for line numbers in a report, at the cost of a slower build.
_SANITIZE = ["-O1", "-Xarch_device", "-fsanitize=address"]
# Watching private memory too would make a run take several times as long.
_SANITIZE += ["-Xarch_device", "-mllvm=-asan-spir-privates=0", "-Wno-unused-command-line-argument"]


@functools.cache
def compiler_version(icpx: Path) -> tuple[int, int, int]:
    banner = subprocess.run([icpx, "--version"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"(20\d\d)\.(\d+)\.(\d+)", banner)
    if not found:
        raise BuildError(f"{icpx} is not Intel's oneAPI compiler: its --version says {banner!r}")
    return int(found[1]), int(found[2]), int(found[3])


def library_name(version: Sequence[int], engine: str = "portable", emulated: bool = False) -> str:
    return f"sycl-{version[0]}.{version[1]}-{engine}{'-emulated' if emulated else ''}"


def library(
    tree: Tree,
    icpx: Path,
    engine: str,
    *,
    devices: Sequence[str] = (),
    emulated: bool = False,
    sanitize: bool = False,
) -> Step:
    """Holds SPIR-V, which the driver compiles at first use, and native code for `devices`."""
    name = library_name(compiler_version(icpx), engine, emulated)
    sources = ["queue/library" if engine == "portable" else f"{engine}/library"]
    sources += ["xmx/emulation_probe"] * (emulated and engine == "xe")
    sources += ["queue/sanitizer_memory"] * (sanitize and engine == "portable")

    targets = ["spir64_gen", "spir64"] if devices else ["spir64"]
    # With a module for each kernel, a device compiles only those that it runs.
    driver = [str(icpx), *SYCL, "-fsycl-device-code-split=per_kernel"]
    driver += [f"-fsycl-targets={','.join(targets)}"]
    compile_flags = ["-c", *COMPILE, "-Wno-psabi", *["-DONEDNN_OPS_EMULATE"] * emulated]
    objects = [
        tree.compile(
            f"{name}-{'-'.join(targets)}-{Path(source).name}.o",
            [*driver, *compile_flags, *_SANITIZE * sanitize],
            f"sycl/{source}.cpp",
        )
        for source in sources
    ]

    # The runtime of the environment's wheels, which is an XPU torch's, comes before the compiler's.
    folders = ["$ORIGIN/../../../.."]
    if not tree.relocatable:
        folders += [f"{sys.prefix}/lib", str(icpx.parents[1] / "lib")]
    flags = ["-O3", f"-Wl,-rpath,{':'.join(folders)}", *_SANITIZE * sanitize]
    gpu_only = engine in XMX_ENGINES and not emulated
    if gpu_only:
        flags += [word for to in targets for word in (f"-Xspirv-translator={to}", _EXTENSIONS)]
    flags += ["-Xsycl-target-backend=spir64", GPU_OPTIONS if gpu_only else OPTIONS]
    if devices:
        flags += ["-Xsycl-target-backend=spir64_gen"]
        flags += [f"-device {','.join(devices)} -options '{GPU_OPTIONS}'"]
    return tree.link(name, driver, objects, flags)


def for_gpus(tree: Tree, icpx: Path, cards: Sequence[Architecture] = ()) -> list[Step]:
    """Each card gets native code for the portable engine and for its own."""
    has_xmx = compiler_version(icpx) >= OLDEST_FOR_XMX
    return [
        library(
            tree,
            icpx,
            engine,
            devices=[card.name for card in cards if engine in ("portable", card.engine)],
        )
        for engine in ("portable", *(XMX_ENGINES if has_xmx else ()))
    ]
