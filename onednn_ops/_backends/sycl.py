"""The `sycl` backend: one kernel source for XPU tensors, CUDA tensors and the CPU's SYCL device."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from .._build.architectures import identify
from .._build.sycl import XMX_ENGINES
from . import abi, library, runtime, tuning, xmx
from .problems import Problem, Product

# From this many results on, a product has enough tiles for work-groups to claim them as they go.
_CLAIM_TILES_FROM = 1 << 22


@functools.cache
def cpu_queue() -> int:
    """The address of an in-order queue on the CPU device."""
    # The .icd file in Intel's OpenCL wheel names a path that does not exist.
    opencl = Path(sys.prefix, "lib", "libintelocl.so")
    if opencl.exists():
        os.environ.setdefault("OCL_ICD_FILENAMES", str(opencl))
    kernels, queue = library.load(runtime.name_of("portable")), ctypes.c_void_p()
    try:
        kernels.call("onednn_ops_cpu_queue", ctypes.byref(queue))
    except RuntimeError as error:
        raise library.UnavailableError(
            f"SYCL has no CPU device ({error}): install the intel-opencl-rt that matches "
            "intel-sycl-rt, as `make dev` does"
        ) from error
    return int(queue.value or 0)


@functools.cache
def library_for(device: torch.device) -> library.Library:
    if device.type in ("xpu", "cpu"):
        return library.load(runtime.name_of("portable"))
    if device.type != "cuda" or torch.version.hip:
        raise library.UnavailableError(f"onednn_ops has no kernels for {device.type} tensors")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise library.UnavailableError("onednn_ops's CUDA kernels need compute capability 8.0")
    return library.load("cuda")


def current_stream(device: torch.device) -> int:
    """The address of the queue or stream. It is torch's, and may change between any two calls."""
    if device.type == "xpu":
        return int(torch.xpu.current_stream(device).sycl_queue)
    if device.type == "cuda":
        return int(torch._C._cuda_getCurrentRawStream(device.index))
    return cpu_queue()


@functools.cache
def engines(device: torch.device) -> tuple[str, ...]:
    """Those that the device can run, its default first."""
    library_for(device)
    if device.type == "cpu":
        cpu_queue()
        emulations = {name: runtime.name_of(name, emulated=True) for name in XMX_ENGINES}
        return "portable", *(
            n for n, built in emulations.items() if library.path_of(built).exists()
        )
    if device.type == "cuda":
        best = "hopper" if torch.cuda.get_device_capability(device) == (9, 0) else "portable"
    else:
        # The has_subgroup_* properties would not do: they read False where ocloc is missing.
        card = identify(torch.xpu.get_device_properties(device).architecture)
        best = card.engine if card else "portable"
    return tuple(dict.fromkeys([best, "portable"]))


def choose_engine(device: torch.device, forced: str) -> str:
    available = engines(device)
    if forced in available:
        return forced
    if forced == "auto" or forced not in abi.ENGINES:
        return available[0]
    raise library.UnavailableError(
        f"ONEDNN_OPS_ENGINE={forced} cannot run on {device}; choose from {', '.join(available)}"
    )


@functools.cache
def _xmx_engine(device: torch.device, name: str) -> xmx.Engine:
    built = runtime.name_of(name, emulated=device.type == "cpu")
    return xmx.Engine(built, device, lambda problem: solve(problem, "portable"))


def _with_dense_dimension(matrix: Tensor) -> Tensor:
    """Matrix engines load dense lines, and a copy costs far less than the portable engine."""
    return matrix if 1 in matrix.stride()[-2:] else matrix.contiguous()


def submit(problem: Problem, engine: str, device: torch.device) -> str:
    """Launches on the device's current stream, and does not wait."""
    context = abi.Context(
        stream=current_stream(device), device=device.index or 0, engine=abi.ENGINES[engine]
    )
    if isinstance(problem, Product):
        context.shape = tuning.shape_for(problem, device, engine)
        if engine == "hopper" and problem.out.numel() >= _CLAIM_TILES_FROM:
            counter = problem.out.new_empty(1, dtype=torch.int32)
            context.tile_counter = counter.data_ptr()
        if engine in XMX_ENGINES and (ran := _xmx_engine(device, engine).submit(problem, context)):
            return ran
    return library_for(device).solve(problem, context)


def solve(problem: Problem, engine: str) -> str:
    device = problem.out.device
    engine = choose_engine(device, engine)
    # The copies must live until the CPU device is done. A GPU's allocator follows its stream.
    if engine != "portable" and isinstance(problem, Product) and problem.a.dtype != torch.float32:
        a, b = _with_dense_dimension(problem.a), _with_dense_dimension(problem.b)
        if a is not problem.a or b is not problem.b:
            problem = problem._replace(a=a, b=b)
    ran = submit(problem, engine, device)
    if device.type == "cpu":  # torch's CPU code knows nothing of the queue
        library_for(device).call("onednn_ops_wait", ctypes.c_void_p(cpu_queue()))
    return ran
