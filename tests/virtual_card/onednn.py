"""oneDNN's GPU GEMM on this process's card. Start it with `--oneapi building.ONEDNN_RUNTIME`."""

import ctypes
import functools
import os
from unittest import mock

import torch

from . import building, device

# dnnl_data_type_t
_TYPES = {torch.float16: 1, torch.bfloat16: 2, torch.int32: 4, torch.int8: 5, torch.uint8: 6}
_UINT4 = 12


@functools.cache
def _gemm():
    function = ctypes.CDLL(str(building.onednn())).gemm
    function.restype = ctypes.c_char_p
    return function


def _in_sycl_memory(tensor):
    """oneDNN refuses any other. The tensor must have no gaps."""
    size = tensor.nbytes
    address = device.call_client("allocate_on_host", ctypes.c_void_p, ctypes.c_size_t(size))
    flat = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _matrix(tensor):
    fields = tensor.data_ptr(), *tensor.shape, *tensor.stride(), _TYPES[tensor.dtype]
    return (ctypes.c_int64 * 6)(*fields)


def gemm(a, b, out_dtype, *, scales=None, zero_points=None, silu=False):
    """With `scales` and `zero_points` [K/group, N], b [K/2, N] has pairs of 4-bit codes along K."""
    out = _in_sycl_memory(torch.full((len(a), b.shape[1]), 77, dtype=out_dtype))
    extras = [None if t is None else _matrix(_in_sycl_memory(t)) for t in (scales, zero_points)]
    weight = _matrix(_in_sycl_memory(b))
    if scales is not None:
        assert b.stride(0) == 1
        weight[1], weight[4], weight[5] = 2 * len(b), 2 * b.stride(1), _UINT4
    operands = _matrix(_in_sycl_memory(a)), weight, _matrix(out)
    with mock.patch.dict(os.environ, VIRTUAL_CARD_LENIENT="1"), device.touching([]):
        name = _gemm()(ctypes.c_void_p(device.queue()), *operands, *extras, ctypes.c_bool(silu))
    assert name.startswith(b"jit:gemm"), name
    return out.clone()
