"""Connects onednn_ops to the card: its `sycl` backend sends CPU tensors there."""

import functools

from onednn_ops._backends import sycl
from onednn_ops._backends.sycl import intel, xmx
from onednn_ops._runtime import encode, library
from onednn_ops._runtime.buffers import extent
from onednn_ops._runtime.problems import tensors_of
from onednn_ops._runtime.rows import at

from . import HAS_XPU, device


class _EncodedWithTensors(encode.Encoded):
    """Also remembers where each tensor of the steps lies: its buffer, offset and size."""

    def __init__(self, problems, locate, *more):
        super().__init__(problems, locate, *more)
        tensors = [tensor for problem in problems for tensor in tensors_of(problem).values()]
        self.tensors = [(*locate(tensor), extent(tensor) * tensor.itemsize) for tensor in tensors]


def _guard_memory():
    run = library.Library.run

    def run_within_tensors(kernels, steps, arguments, context):
        if not isinstance(steps, _EncodedWithTensors):  # the `cpu` backend's
            return run(kernels, steps, arguments, context)
        rows, *buffers = arguments
        spans = [(buffers[i] + offset, size) for i, offset, size in set(at(steps.tensors, rows))]
        with device.touching(spans, on=context.stream):
            return run(kernels, steps, arguments, context)

    sycl.Encoded = xmx.Encoded = _EncodedWithTensors
    library.Library.run = run_within_tensors


@functools.cache
def _engines(where):
    intel.check_driver(device.properties())
    sycl.library_for(where)
    return intel.engines(device.properties())


def connect():
    _guard_memory()
    if not HAS_XPU:  # or else the card has tensors of its own
        sycl.cpu_queue, sycl.engines = device.queue, _engines
        intel.card_of = lambda where: device.properties()
