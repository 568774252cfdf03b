"""What test_reliability.py runs, in its own process or in a worker."""

import hashlib
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from onednn_ops import grouped_gemm, linear, moe, prelu, quantize

ROWS, SIDE, EXPERTS = 96, 72, 3  # enough work for the CPU kernels to start their threads


def cases(seed=0, device="cpu"):
    """Each operator as a function and its trained inputs. Nothing of ours has run yet."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return (torch.randn(shape, generator=generator) / 4).bfloat16().to(device)

    x, stack, bias = normal(ROWS, SIDE), normal(EXPERTS, SIDE, SIDE), normal(SIDE)
    offsets = torch.tensor([2, 2, ROWS - 1], device=device)
    ids = torch.randint(EXPERTS, (ROWS, 2), generator=generator).to(device)
    return {
        "grouped_gemm": (partial(grouped_gemm, offsets=offsets, activation="silu"), [x, stack]),
        "linear": (partial(linear, activation="gelu"), [x, stack[0], bias]),
        "quantized": (lambda x: linear(x, quantize(stack[0], "int8"), activation="silu"), [x]),
        "prelu": (prelu, [normal(16 * ROWS, SIDE), bias]),
        "moe": (
            lambda x, *weights: moe(x, ids, *weights),
            [x, normal(ROWS, 2), normal(EXPERTS, 2 * SIDE, SIDE), stack],
        ),
    }


def forward(function, inputs):
    """The result, and a function that runs its backward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*leaves)
    return out.detach(), partial(torch.autograd.grad, out, leaves, out.detach())


def step(function, inputs):
    out, backward = forward(function, inputs)
    return out, *backward()


def digest(tensors):
    joined = torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
    return hashlib.sha256(joined.cpu().numpy()).hexdigest()


def digests(seed=0, device="cpu"):
    return {name: digest(step(*case)) for name, case in cases(seed, device).items()}


def forward_digests(seed=0):
    """Where there is a GPU, torch forbids a backward pass in a fork of a process that ran one."""
    return {name: digest([function(*inputs)]) for name, (function, inputs) in cases(seed).items()}


def race(seeds, device):
    """`digests` for each seed, from threads that start together and switch at every chance."""
    barrier, interval = threading.Barrier(len(seeds)), sys.getswitchinterval()

    def run(seed):
        found = {}
        for name, case in cases(seed, device).items():
            barrier.wait()
            try:
                found[name] = digest(step(*case))
            except BaseException:
                barrier.abort()
                raise
        return found

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(len(seeds)) as pool:
            return list(pool.map(run, seeds))
    finally:
        sys.setswitchinterval(interval)


@contextmanager
def _one_mebibyte_left():
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits, hoard = resource.getrlimit(resource.RLIMIT_AS), []
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**23, limits[1]))
    try:
        with suppress(MemoryError):
            while True:
                hoard.append(bytearray(2**20))
        hoard.pop()
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_out_of_memory():
    """The errors of a call whose result does not fit and of one whose scratch memory does not."""
    operators, errors = cases(), []
    tall = torch.zeros(2**15, SIDE)
    # Scratch memory belongs to a thread, so another makes the programs. PReLU needs none.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(digests).result()
    step(*operators["prelu"])
    for call in partial(prelu, tall, tall[0]), partial(step, *operators["grouped_gemm"]):
        with _one_mebibyte_left():
            try:
                call()
            except RuntimeError as error:
                errors.append(str(error))
    return errors, digests()
