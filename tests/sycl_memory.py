"""Moves a problem's tensors into SYCL allocations, the only memory the device sanitizer guards."""

import ctypes

import torch

from onednn_ops._backends import library, runtime, sycl


def extent(tensor):
    """How many elements lie from the first to the last, gaps included."""
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def solving_in_sycl_memory(solve, *, out_short_by=0):
    """Wraps Library.solve. Each allocation ends exactly where its tensor does."""

    def moved_solve(kernels, problem, context):
        base = library.load(runtime.name_of("portable"))
        base.functions.onednn_ops_allocate.restype = ctypes.c_void_p
        queue, allocations, moved = ctypes.c_void_p(sycl.cpu_queue()), [], {}
        for name, tensor in problem._asdict().items():
            if not isinstance(tensor, torch.Tensor) or tensor.numel() == 0:
                continue
            skew, size = tensor.data_ptr() % 64, extent(tensor) * tensor.itemsize
            granted = skew + size - out_short_by * (name == "out")
            allocations.append(base.functions.onednn_ops_allocate(queue, ctypes.c_size_t(granted)))
            memory = (ctypes.c_char * size).from_address(allocations[-1] + skew)
            ctypes.memmove(memory, tensor.data_ptr(), granted - skew)
            flat = torch.frombuffer(memory, dtype=tensor.dtype)
            moved[name] = flat.as_strided(tensor.shape, tensor.stride())

        ran = solve(kernels, problem._replace(**moved), context)
        base.call("onednn_ops_wait", queue)
        for name in "pre_activation", "out":  # they may be one tensor
            if name in moved:
                size = extent(moved[name]) * moved[name].itemsize
                ctypes.memmove(getattr(problem, name).data_ptr(), moved[name].data_ptr(), size)
        for allocation in allocations:
            base.functions.onednn_ops_free(queue, ctypes.c_void_p(allocation))
        return ran

    return moved_solve
