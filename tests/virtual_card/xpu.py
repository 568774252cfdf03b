"""A stand-in for `torch.xpu` in a CPU build of torch, with the virtual card behind two devices.

native/clients/xpu_device.cpp makes their tensors. Streams and graphs are SYCL's own.
"""

import ctypes
import functools
import os
import time
from contextlib import contextmanager
from ctypes import c_bool, c_void_p
from importlib import metadata

import torch

from . import device

_native = ctypes.CDLL(os.environ["VIRTUAL_CARD_XPU"])
_current_streams = {}


class Stream:
    def __init__(self):
        self.index = _native.current_device()
        self.sycl_queue = device.call_client("new_queue", c_void_p)


def _index_of(where):
    index = where if where is None or isinstance(where, int) else torch.device(where).index
    return _native.current_device() if index is None else index


class on_device:
    def __init__(self, where):
        self.idx = _index_of(where)

    def __enter__(self):
        self._before = _native.current_device()
        _native.set_device(self.idx)

    def __exit__(self, *error):
        _native.set_device(self._before)


def current_stream(where=None):
    index = _index_of(where)
    if index not in _current_streams:
        with on_device(index):
            _current_streams[index] = Stream()
    return _current_streams[index]


@contextmanager
def stream(new):
    before, _current_streams[new.index] = current_stream(new.index), new
    try:
        yield
    finally:
        _current_streams[new.index] = before


def _current_queue():
    return c_void_p(current_stream().sycl_queue)


class XPUGraph:
    """It records our launches. torch's own operators run at once, and are not replayed."""

    def capture_begin(self):
        self._graph = c_void_p(device.call_client("begin_recording", c_void_p, _current_queue()))
        self._spans = device.recorded_spans = []
        _native.set_capturing(True)

    def capture_end(self):
        _native.set_capturing(False)
        device.recorded_spans = None
        device.call_client("end_recording", None, self._graph)

    def replay(self):
        with device.touching(self._spans):
            device.call_client("replay", None, self._graph, _current_queue())


@contextmanager
def graph(recording):
    with stream(Stream()):
        recording.capture_begin()
        try:
            yield
        finally:
            recording.capture_end()


class Event:
    def __init__(self, enable_timing=False):
        self._time = None

    def record(self):
        self._time = time.perf_counter()

    def synchronize(self):
        """The card has run a launch by the time that it returns."""

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


def _properties(where=None):
    return device.properties()


def _nothing(*arguments, **keywords):
    pass


def install():
    year, minor, patch = map(int, metadata.version("intel-sycl-rt").split("."))
    torch.version.xpu = f"{year}{minor:02}{patch:02}"
    # Dynamo hashes these functions, which those of ctypes do not allow.
    vars(torch.xpu).update(
        _lazy_init=_nothing,
        _lazy_call=_nothing,
        synchronize=_nothing,
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        device_count=lambda: _native.device_count(),
        current_device=lambda: _native.current_device(),
        set_device=lambda where: _native.set_device(_index_of(where)),
        device=on_device,
        get_device_properties=_properties,
        mem_get_info=lambda where=None: (_properties().total_memory,) * 2,
        memory_reserved=lambda where=None: 0,
        memory_allocated=lambda where=None: 0,
        current_stream=current_stream,
        is_current_stream_capturing=lambda: device.call_client(
            "is_recording", c_bool, _current_queue()
        ),
        **{thing.__name__: thing for thing in (Stream, stream, XPUGraph, graph, Event)},
    )
    torch._C._xpu_getDevice = torch.xpu.current_device
    torch._C._xpu_getCurrentRawStream = lambda index: current_stream(index).sycl_queue
    allocate = functools.partial(torch.empty_strided, device="xpu")
    torch._C._dynamo.guards._empty_strided_xpu = lambda *layout: allocate(
        *layout[:2], dtype=layout[2]
    )
