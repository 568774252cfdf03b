"""The `sycl` backend: one kernel source for XPU tensors, CUDA tensors and the CPU's SYCL device."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .._build.architectures import identify
from .._build.sycl import XMX_ENGINES
from .._qtensor import QTensor, layout_of, put_together
from . import abi, library, runtime, scaling, tuning, xmx
from .buffers import Runner
from .encode import Encoded, Locate
from .problems import Gather, Operand, Prelu, Problem, Product, Route, with_dense_lines

# From this many results on, a product has enough tiles for work-groups to claim them as they go.
_CLAIM_TILES_FROM = 1 << 22
# Gathering slows Hopper's loads by a tenth, which from this many rows and columns exceeds a copy.
_COPY_ROWS_FROM = 4096
# PReLU's chunks are sized to keep its partial sums few. Smaller ones end a launch more evenly.
_FINER_WITHOUT_SUMS = 8
# Routing gives a work-group at least this many slots. Each reads the counts of all the others.
_CHUNK_SLOTS, _MOST_CHUNKS = 512, 64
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
    if device.type in ("xpu", "cpu"):
        return library.load(runtime.name_of("portable"))
    if device.type != "cuda" or torch.version.hip:
        raise library.UnavailableError(f"onednn_ops has no kernels for {device.type} tensors")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise library.UnavailableError("onednn_ops's CUDA kernels need compute capability 8.0")
    return library.load("cuda")


def _stream_finder(device: torch.device) -> Callable[[], int]:
    """For the address of the queue or stream. It is torch's, and may change between two calls."""
    if device.type == "xpu":
        return lambda: torch.xpu.current_stream(device).sycl_queue
    if device.type == "cuda":
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
    return cpu_queue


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
    return xmx.Engine(built, device, library_for(device))


def _expanded(a: Operand, dtype: torch.dtype) -> Generator[Problem, None, Operand]:
    """Hopper expands only b in its kernel. The scales that can wait for the sums still do."""
    parts = scaling.split(a, -1)
    rows = parts.data.new_empty(a.shape, dtype=dtype)
    yield Gather(rows, a, None)
    if not isinstance(a, QTensor):
        return rows
    scale, tensor_scale = (part and part.values for part in (parts.sum_scale, parts.tensor_scale))
    layout = layout_of(a)._replace(format=0, packed_dim=0, padding=0)
    return put_together(rows, scale, None, tensor_scale, layout)


def _hopper_gathers(p: Product) -> bool:
    """Its kernel for floats can, in copies of 16 bytes."""
    if scaling.is_low_precision(p) or min(len(p.out), p.b.shape[-1]) >= _COPY_ROWS_FROM:
        return False
    a, _ = p.tensors
    return a.stride(1) == 1 and a.shape[1] % 8 == 0


def _fit_product(p: Product, engine: str) -> Iterator[Problem]:
    a, arithmetic, parts = p.a, scaling.arithmetic(p), scaling.split(p.a, -1)
    if engine == "portable" or parts.dtype == torch.float32:
        yield p
        return
    if p.a_rows is not None and not (engine == "hopper" and _hopper_gathers(p)):
        a = parts.data.new_empty(len(p.a_rows), a.shape[1])
        yield Gather(a, p.a, p.a_rows)
        p = p._replace(a_rows=None)
    elif engine == "hopper" and not parts.is_plain and arithmetic.itemsize == len(a.shape) == 2:
        a = yield from _expanded(a, arithmetic)
    # Matrix engines load dense lines, and a copy costs far less than the portable engine.
    a = yield from with_dense_lines(a, anyway=True)
    b = yield from with_dense_lines(p.b, anyway=True)
    claims = engine == "hopper" and p.out.numel() >= _CLAIM_TILES_FROM
    counter = p.out.new_empty(1, dtype=torch.int32) if claims else None
    yield p._replace(a=a, b=b, tile_counter=counter)


def fit(problem: Problem, device: torch.device, engine: str) -> list[Problem]:
    """The problem as the engine needs it: with workspaces, and after any copies."""
    if isinstance(problem, Product):
        return [p for p in _fit_product(problem, choose_engine(device, engine)) if p.out.numel()]
    if isinstance(problem, Prelu) and problem.sums is None:
        return [problem._replace(chunks=problem.chunks * _FINER_WITHOUT_SUMS)]
    if isinstance(problem, Route):
        chunks = min(max(problem.ids.numel() // _CHUNK_SLOTS, 1), _MOST_CHUNKS)
        if chunks > 1:
            return [problem._replace(counts=problem.out.new_empty(chunks, len(problem.parts()[0])))]
    return [problem]


def runner(
    problems: Sequence[Problem], locate: Locate, device: torch.device, engine: str
) -> Runner:
    """It launches on the device's current stream, and on a GPU does not wait."""
    engine = choose_engine(device, engine)
    shapes = [
        tuning.shape_for(p, device, engine) if isinstance(p, Product) else 0 for p in problems
    ]
    steps, kernels = Encoded(problems, locate, shapes), library_for(device)
    submit = _xmx_engine(device, engine).run if engine in XMX_ENGINES else kernels.run
    blank = abi.Context(device=device.index or 0, engine=abi.ENGINES[engine])
    current_stream = _stream_finder(device)
    waits = device.type == "cpu"  # torch's CPU code knows nothing of the queue

    def run(buffers: Sequence[Tensor]) -> str:
        context = abi.Context.from_buffer_copy(blank)
        context.stream = current_stream()
        try:
            return submit(steps, [buffer.data_ptr() for buffer in buffers], context)
        finally:  # after an error or Ctrl-C too, as the buffers are about to be freed
            if waits:
                kernels.call("onednn_ops_wait", ctypes.c_void_p(context.stream))

    return run
