"""Moves a call's tensors into SYCL allocations, the only memory the device sanitizer guards."""

import ctypes

import torch

from onednn_ops._backends import library, runtime, sycl


def extent(tensor):
    """How many elements lie from the first to the last, gaps included."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def executing_in_sycl_memory(execute, *, last_short_by=0):
    """Wraps Program.execute. Each allocation ends exactly where its tensor does."""

    def moved_execute(program, buffers):
        base = library.load(runtime.name_of("portable"))
        base.functions.onednn_ops_allocate.restype = ctypes.c_void_p
        queue, allocations, moved = ctypes.c_void_p(sycl.cpu_queue()), [], list(buffers)
        for index, tensor in enumerate(buffers):
            if tensor.numel() == 0:
                continue
            skew, size = tensor.data_ptr() % 64, extent(tensor) * tensor.itemsize
            granted = skew + size - last_short_by * (tensor is buffers[-1])
            allocations.append(base.functions.onednn_ops_allocate(queue, ctypes.c_size_t(granted)))
            memory = (ctypes.c_char * size).from_address(allocations[-1] + skew)
            ctypes.memmove(memory, tensor.data_ptr(), granted - skew)
            flat = torch.frombuffer(memory, dtype=tensor.dtype)
            moved[index] = flat.as_strided(tensor.shape, tensor.stride())

        ran = execute(program, moved)
        for tensor, copy in zip(buffers, moved, strict=True):
            if tensor.numel():
                ctypes.memmove(tensor.data_ptr(), copy.data_ptr(), extent(copy) * copy.itemsize)
        for allocation in allocations:
            base.functions.onednn_ops_free(queue, ctypes.c_void_p(allocation))
        return ran

    return moved_execute
