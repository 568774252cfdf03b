"""Builds the card, and the small libraries that its tests drive it with."""

import importlib.util
import platform
import runpy
import sys
from pathlib import Path

NATIVE, ROOT = Path(__file__).resolve().parent / "native", Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build/virtual_card"

# By its path: importing onednn_ops would import torch, which doubles the time to start a card.
builder = sys.modules.get("onednn_ops_build") or runpy.run_path(ROOT / "setup.py")["load_builder"]()
steps, sycl, libraries, trees = (
    importlib.import_module(f"{builder.__name__}.{name}")
    for name in ("steps", "sycl", "libraries", "tree")
)
toolchain, oneapi, BuildError = builder.toolchain, builder.oneapi, builder.BuildError

ONEDNN_RUNTIME = "2026.0.0"  # PyPI's onednn of this version is oneDNN 3.11
TREE = trees.Tree(NATIVE, FOLDER, FOLDER)
# The interpreter changes the rounding mode, lets integers wrap, and reads registers as any type.
_INTERPRETER = ["-march=native", "-frounding-math", "-ffp-contract=off", "-fwrapv"]
_INTERPRETER += ["-fno-strict-aliasing", "-fno-trapping-math", "-Wno-maybe-uninitialized"]
_INTERPRETER += ["-U_FORTIFY_SOURCE"]  # which would define open()


def driver():
    if platform.machine() != "x86_64":
        raise BuildError("Intel's driver needs an x86-64 host")
    return toolchain.install_driver(ROOT / "scripts/install_driver.sh")


def driver_libraries():
    return driver() / "root/usr/lib/x86_64-linux-gnu"


def build(*goals, records=FOLDER):
    steps.run_steps(goals, records)
    return goals[0].output


def _library(name, sources, compile_flags, link_flags):
    cxx = libraries.find_cxx()
    compiler = [*cxx, "-c", *trees.COMPILE, *map(str, compile_flags)]
    objects = [TREE.compile(f"{name}-{Path(s).stem}.o", compiler, str(s)) for s in sources]
    return build(TREE.link(name, cxx, objects, list(map(str, link_flags))))


def card():
    """The library to preload."""
    headers, own = driver() / "root/usr/include", FOLDER / "include"
    # Only these: the rest are those of the driver's libc, and not of the host's.
    own.mkdir(parents=True, exist_ok=True)
    for name in "drm", "level_zero":
        if not (own / name).is_symlink():
            (own / name).symlink_to(headers / name)
    flags = [*_INTERPRETER, "-isystem", own, "-isystem", own / "level_zero", "-idirafter", headers]
    loader = driver_libraries() / "libze_loader.so.1"
    return _library("card", sorted(NATIVE.glob("*.cpp")), flags, [loader])


def _on_runtime(name, runtime, compile_flags=(), link_flags=()):
    folder = runtime.prefix / "lib"
    libsycl = next(folder.glob("libsycl.so.?"))
    return _library(
        f"{name}-{runtime.prefix.name}",
        [f"clients/{name}.cpp"],
        ["-O1", "-w", "-isystem", runtime.prefix / "include", *compile_flags],
        [*link_flags, libsycl],
    )


def queue(runtime):
    """What torch would do on a real card: make a queue, and describe the device."""
    return _on_runtime("queue", runtime)


def product(runtime):
    """The checkout's own libraries, for a runtime that `make dev` did not build for."""
    tree = trees.Tree(ROOT / "csrc", ROOT / "build/native", ROOT / "onednn_ops/_lib")
    build(*sycl.for_gpus(tree, toolchain.for_release(runtime.release)), records=tree.objects)


def xpu_device():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    compile_flags = ["-std=c++20", "-O0", "-w", "-isystem", torch / "include"]
    link_flags = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
    return _library("xpu_device", ["clients/xpu_device.cpp"], compile_flags, link_flags)


def onednn():
    """oneDNN's GPU GEMM from PyPI, for a process with `--oneapi ONEDNN_RUNTIME`."""
    runtime = toolchain.install_runtime(ONEDNN_RUNTIME)
    packages = f"onednn=={ONEDNN_RUNTIME}", f"onednn-devel=={ONEDNN_RUNTIME}", "tbb==2023.*"
    prefix = toolchain.install_packages(f"onednn-{ONEDNN_RUNTIME}", *packages, alone=True)
    needed = [prefix / "lib/libdnnl.so", "-Wl,--no-as-needed", prefix / "lib/libtbb.so.12"]
    needed += [f"-Wl,-rpath,{prefix / 'lib'}"]
    return _on_runtime("onednn_gemm", runtime, ["-isystem", prefix / "include"], needed)


def probes():
    """Kernels for the card's own tests, built as an XMX engine is."""
    tools = toolchain.for_release(oneapi.find_runtime().release)
    tree = trees.Tree(ROOT / "csrc", FOLDER / "probes", FOLDER / "probes")
    source = str(NATIVE / "clients/probes.cpp")
    return build(sycl.library(tree, tools, "probes", source=source), records=tree.objects)
