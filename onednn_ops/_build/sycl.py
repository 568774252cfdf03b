"""The libraries that submit to a SYCL queue.

Each engine has its own, so that no device is handed a kernel that it cannot compile. Each is named
for the release of oneAPI whose headers it was built with.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path

from . import oneapi
from .architectures import Architecture
from .steps import Step, max_jobs
from .toolchain import OLDEST_FOR_XMX, Toolchain
from .tree import COMPILE, Tree

# icpx defaults to fast maths.
SYCL = ["-fsycl", "-fp-model=precise"]
XMX_ENGINES = ("xe", "xe_hpg")
_EXTENSIONS = "-spirv-ext=" + ",".join(
    f"+SPV_INTEL_{name}"
    for name in ("2d_block_io", "subgroup_matrix_multiply_accumulate", "split_barrier")
)
OPTIONS = "-cl-fp32-correctly-rounded-divide-sqrt"
# The CPU device refuses this one, so the portable SPIR-V goes without. Its pointers come inside a
# struct, which the GPU compiler addresses in 64 bits anyway, as the virtual card confirms.
GPU_OPTIONS = f"{OPTIONS} -cl-intel-greater-than-4GB-buffer-required"


def library_name(release: oneapi.Release, engine: str = "portable") -> str:
    return f"sycl-{oneapi.spell(release)}-{engine}"


def library(
    tree: Tree, toolchain: Toolchain, engine: str, *, devices: Sequence[str] = (), source: str = ""
) -> Step:
    """Holds SPIR-V, which the driver compiles at first use, and native code for `devices`."""
    name, runtime = library_name(toolchain.release, engine), toolchain.runtime
    targets = ["spir64_gen", "spir64"] if devices else ["spir64"]
    # With a module for each kernel, a device compiles only those that it runs.
    driver = [str(toolchain.icpx), *SYCL, "-fsycl-device-code-split=per_kernel"]
    driver += [f"-fsycl-targets={','.join(targets)}"]

    compiler = [*driver, "-c", *COMPILE, "-Wno-psabi"]
    flags = ["-O3", f"-Wl,-rpath,{':'.join(_runtime_folders(tree, toolchain))}"]
    if runtime:
        headers = runtime.prefix / "include"
        compiler += ["-isystem", str(headers / "sycl/stl_wrappers"), "-isystem", str(headers)]
        flags += [f"-L{runtime.prefix / 'lib'}"]
    folder = "launch/queue" if engine == "portable" else f"gemm/{engine}"
    source = source or f"sycl/{folder}/library.cpp"
    objects = [tree.compile(f"{name}-{'-'.join(targets)}.o", compiler, source)]
    if toolchain.release[0] > toolchain.compiler_release[0]:
        plain = [str(toolchain.icpx), "-c", *COMPILE]
        objects += [tree.compile("device_images.o", plain, "sycl/launch/queue/device_images.cpp")]
        flags += ["-Wl,--wrap=__sycl_register_lib,--wrap=__sycl_unregister_lib"]

    if engine != "portable":
        flags += [word for to in targets for word in (f"-Xspirv-translator={to}", _EXTENSIONS)]
    flags += ["-Xsycl-target-backend=spir64", OPTIONS if engine == "portable" else GPU_OPTIONS]
    if devices:
        # Native code takes most of the build, and there are too few libraries to fill the cores.
        flags += [f"-fsycl-max-parallel-link-jobs={min(max_jobs(), 8)}"]
        flags += ["-Xsycl-target-backend=spir64_gen"]
        flags += [f"-device {','.join(devices)} -options '{GPU_OPTIONS}'"]
    return tree.link(name, driver, objects, flags)


def _runtime_folders(tree: Tree, toolchain: Toolchain) -> list[str]:
    """The runtime of the environment's wheels, which is an XPU torch's, comes first."""
    own = toolchain.runtime.prefix if toolchain.runtime else toolchain.icpx.parents[1]
    local = [] if tree.relocatable else [Path(sys.prefix), own]
    return ["$ORIGIN/../../../..", *(str(prefix / "lib") for prefix in local)]


def for_gpus(tree: Tree, toolchain: Toolchain, cards: Collection[Architecture] = ()) -> list[Step]:
    """Each card gets native code for the portable engine and for its own."""
    has_xmx = toolchain.compiler_release >= OLDEST_FOR_XMX
    return [
        library(
            tree,
            toolchain,
            engine,
            devices=sorted({card.binary for card in cards if engine in ("portable", card.engine)}),
        )
        for engine in ("portable", *(XMX_ENGINES if has_xmx else ()))
    ]
