"""This process's card: its queue, its properties, its faults and its counts."""

import ctypes
import functools
import json
import os
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

_card = ctypes.CDLL(None)  # it is preloaded
_lock = threading.RLock()
# While a graph records, the list of what its launches may touch.
recorded_spans = None


class CardFault(AssertionError):
    """No RuntimeError, which onednn_ops would take for a kernel that the driver cannot build."""


def _call(library, name, result, *arguments):
    function = library[name]
    function.restype = result
    return function(*arguments)


@functools.cache
def _client():
    library = ctypes.CDLL(os.environ["VIRTUAL_CARD_QUEUE"])
    _call(library, "default_queue", ctypes.c_void_p)
    assert _call(_card, "virtual_card_watch_kernels", ctypes.c_bool), "Level Zero has no tracer"
    return library


def call_client(name, result=None, *arguments):
    """A function of native/clients/queue.cpp."""
    return _call(_client(), name, result, *arguments)


@functools.cache
def queue():
    return call_client("default_queue", ctypes.c_void_p)


@functools.cache
def properties():
    """With the names of `torch.xpu.get_device_properties()`."""
    return SimpleNamespace(**json.loads(call_client("describe", ctypes.c_char_p)))


def driver_seconds():
    """What the driver has spent so far on loading and compiling modules."""
    return _call(_card, "virtual_card_driver_seconds", ctypes.c_double)


@contextmanager
def touching(spans, on=None):
    """Kernels inside may touch only these addresses and sizes. It waits, and raises any fault."""
    words = [word for span in spans for word in span]
    if recorded_spans is not None:
        recorded_spans.extend(spans)
    with _lock:
        _card.virtual_card_set_tensors((ctypes.c_uint64 * len(words))(*words), len(words) // 2)
        try:
            yield
        finally:
            call_client("wait_for", None, ctypes.c_void_p(on or queue()))
            _card.virtual_card_set_tensors(None, 0)
            if fault := _call(_card, "virtual_card_take_fault", ctypes.c_char_p):
                raise CardFault(fault.decode())


@contextmanager
def counting():
    """Gives a list, which afterwards has the counts of each launch inside."""
    launches = []
    with tempfile.NamedTemporaryFile() as file:
        with mock.patch.dict(os.environ, VIRTUAL_CARD_COUNTS=file.name):
            yield launches
        launches += map(json.loads, Path(file.name).read_text().splitlines())
