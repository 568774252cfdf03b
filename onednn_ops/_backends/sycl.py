"""The `sycl` backend: one kernel source for XPU tensors, CUDA tensors and the CPU's SYCL device."""

import ctypes
import functools
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from . import abi, library
from .problems import Problem, Product

# From this many results on, a product has enough tiles for work-groups to claim them as they go.
_CLAIM_TILES_FROM = 1 << 22


@functools.cache
def cpu_queue() -> int:
    """The address of an in-order queue on the CPU device."""
    # The .icd file in Intel's OpenCL wheel names a path that does not exist.
    runtime = Path(sys.prefix, "lib", "libintelocl.so")
    if runtime.exists():
        os.environ.setdefault("OCL_ICD_FILENAMES", str(runtime))
    kernels, queue = library.load("sycl"), ctypes.c_void_p()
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
        return library.load("sycl")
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


def engines(device: torch.device) -> list[str]:
    """Those that the device can run, best first."""
    library_for(device)
    current_stream(device)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        return ["hopper", "portable"]
    return ["portable"]


def _with_dense_dimension(matrix: Tensor) -> Tensor:
    """Matrix engines load dense lines, and a copy costs far less than the portable engine."""
    return matrix if 1 in matrix.stride()[-2:] else matrix.contiguous()


def submit(problem: Problem, engine: str, device: torch.device) -> str:
    """Launches on the device's current stream, and does not wait."""
    kernels = library_for(device)
    context = abi.Context(
        stream=current_stream(device), device=device.index or 0, engine=abi.ENGINES.get(engine, 0)
    )
    if isinstance(problem, Product) and problem.out.is_cuda:
        a, b = _with_dense_dimension(problem.a), _with_dense_dimension(problem.b)
        if a is not problem.a or b is not problem.b:
            problem = problem._replace(a=a, b=b)
        if problem.out.numel() >= _CLAIM_TILES_FROM:
            counter = problem.out.new_empty(1, dtype=torch.int32)
            context.tile_counter = counter.data_ptr()
    return kernels.solve(problem, context)


def solve(problem: Problem, engine: str) -> str:
    device = problem.out.device
    ran = submit(problem, engine, device)
    if device.type == "cpu":  # torch's CPU code knows nothing of the queue
        library_for(device).call("onednn_ops_wait", ctypes.c_void_p(cpu_queue()))
    return ran
