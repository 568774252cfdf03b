"""The `sycl` backend: one kernel source for XPU tensors, CUDA tensors and the CPU's SYCL device."""

import ctypes
import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..._build.sycl import XMX_ENGINES
from ..._core.torch_private import stream_reader
from ..._runtime import abi, library
from ..._runtime.buffers import Runner
from ..._runtime.encode import Encoded, Locate
from ..._runtime.problems import Gemm, Problem
from . import intel, runtime, tuning, xmx

_processes_with_cpu_queue: set[int] = set()


@functools.cache
def cpu_queue() -> int:
    """The address of an in-order queue on the CPU device."""
    if _processes_with_cpu_queue - {os.getpid()}:
        raise library.UnavailableError(
            "SYCL's CPU device does not survive a fork: start workers with 'spawn', or unset "
            "ONEDNN_OPS_BACKEND"
        )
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
    _processes_with_cpu_queue.add(os.getpid())
    os.register_at_fork(after_in_child=cpu_queue.cache_clear)
    return int(queue.value or 0)


@functools.cache
def library_for(device: torch.device) -> library.Library:
    if device.type == "xpu":
        intel.check_driver(intel.card_of(device))
    if device.type in ("xpu", "cpu"):
        return library.load(runtime.name_of("portable"))
    if device.type != "cuda" or torch.version.hip:
        raise library.UnavailableError(f"onednn_ops has no kernels for {device.type} tensors")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise library.UnavailableError("onednn_ops's CUDA kernels need compute capability 8.0")
    return library.load("cuda")


@functools.cache
def engines(device: torch.device) -> tuple[str, ...]:
    """Those that the device can run, its default first."""
    library_for(device)
    if device.type == "cpu":
        cpu_queue()
        return ("portable",)
    if device.type == "xpu":
        return intel.engines(intel.card_of(device))
    is_hopper = torch.cuda.get_device_capability(device) == (9, 0)
    return ("hopper", "portable") if is_hopper else ("portable",)


def choose_engine(device: torch.device, forced: str) -> str:
    available = engines(device)
    if forced in available:
        return forced
    if forced == "auto":
        return available[0]
    raise library.UnavailableError(
        f"ONEDNN_OPS_ENGINE={forced} cannot run on {device}; choose from {', '.join(available)}"
    )


@functools.cache
def _xmx_engine(device: torch.device, name: str) -> xmx.Engine:
    return xmx.Engine(name, device, library_for(device))


def runner(
    problems: Sequence[Problem], locate: Locate, device: torch.device, engine: str
) -> Runner:
    """It launches on the device's current stream, and on a GPU does not wait."""
    engine = choose_engine(device, engine)
    shapes = [tuning.shape_for(p, device, engine) if isinstance(p, Gemm) else 0 for p in problems]
    steps, kernels = Encoded(problems, locate, shapes), library_for(device)
    submit = _xmx_engine(device, engine).run if engine in XMX_ENGINES else kernels.run
    blank = abi.Context(device=device.index or 0, engine=abi.ENGINES[engine])
    current_stream = cpu_queue if device.type == "cpu" else stream_reader(device)
    waits = device.type == "cpu"  # torch's CPU code knows nothing of the queue

    def run(buffers: Sequence[Tensor], rows: int) -> str:
        context = abi.Context.from_buffer_copy(blank)
        context.stream = current_stream()
        try:
            return submit(steps, [rows, *map(Tensor.data_ptr, buffers)], context)
        finally:  # after an error or Ctrl-C too, as the buffers are about to be freed
            if waits:
                kernels.call("onednn_ops_wait", ctypes.c_void_p(context.stream))

    return run
