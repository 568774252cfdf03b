"""The float64 loop that the tests trust, and error bounds that follow from the types."""

import json
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from onednn_ops import grouped_gemm
from onednn_ops._backends import cpu, vendor
from onednn_ops._runtime.buffers import Buffers
from onednn_ops._runtime.problems import Copy

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
GOLDEN_RTOL = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=["f32", "bf16", "f16"])
each_layout = pytest.mark.parametrize("transposed", [False, True], ids=["GKN", "GNK"])


def golden(name):
    """pytest parameters (meta, arrays) for each case of a file of oneDNN's results."""
    with np.load(Path(__file__).parents[1] / "golden" / f"{name}.npz") as file:
        return [
            pytest.param(
                meta,
                {
                    array: torch.from_numpy(file[f"{case}.{array}"]).to(getattr(torch, dtype))
                    for array, dtype in meta["dtypes"].items()
                },
                id=case,
            )
            for case, meta in json.loads(str(file["meta"])).items()
        ]


def assert_equals_golden(got, want):
    atol = 1e-5 * max([1, *want.abs().flatten().tolist()])
    torch.testing.assert_close(got.cpu(), want, rtol=GOLDEN_RTOL[want.dtype], atol=atol)


def chooser(data):
    """A function by which Hypothesis picks one of its arguments."""
    return lambda *values: data.draw(st.sampled_from(values))


@st.composite
def strided(draw, shape, dtype, device):
    """A tensor with any order of dimensions, gaps, broadcasts and storage offset."""
    order = draw(st.permutations(range(len(shape))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in order:
        strides[dim] = 0 if draw(st.integers(0, 11)) == 7 else step
        step *= max(shape[dim], 1) + draw(st.sampled_from([0, 0, 3, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    return torch.randn(offset + step, device=device).to(dtype).as_strided(shape, strides, offset)


@contextmanager
def planned_copies():
    """The elements of each copy in the calls that are planned inside."""
    sizes, in_torch = [], Buffers.in_torch

    def watched(buffers, problems, solve):
        sizes.extend(p.out.numel() for p in problems if isinstance(p, Copy))
        return in_torch(buffers, problems, solve)

    with mock.patch.object(Buffers, "in_torch", watched):
        yield sizes


def ends(sizes, device="cpu", dtype=torch.int32):
    return torch.tensor(list(accumulate(sizes)), dtype=dtype, device=device)


def spans(offsets):
    return [slice(*pair) for pair in pairwise([0, *offsets.tolist()])]


def operands(sizes, k, n, dtype, device, *, tail=0, transposed=False):
    x = torch.randn(sum(sizes) + tail, k, dtype=dtype, device=device)
    weight = torch.randn(len(sizes), *((n, k) if transposed else (k, n)), device=device).to(dtype)
    return x, weight.mT if transposed else weight, ends(sizes, device)


def loop(x, weight, offsets, bias=None, activation=lambda z: z):
    parts = [
        activation(x[rows] @ matrix + (0 if bias is None else bias[group]))
        for group, (rows, matrix) in enumerate(zip(spans(offsets), weight, strict=True))
    ]
    tail = x.new_zeros(len(x) - sum(map(len, parts)), weight.shape[2])
    return torch.cat([*parts, tail])


def summing_error(terms):
    """Of a float32 sum, as a share of the sum of its terms' sizes."""
    return (8 + terms**0.5) * 2**-24


def assert_rounded(got, want, magnitude, terms, extra=0.0):
    """got is want, rounded once, from a float32 sum of terms whose sizes add up to magnitude."""
    info = torch.finfo(got.dtype)
    summing = summing_error(terms) + extra
    bound = info.eps / 2 * (want.abs() + info.tiny) + summing * magnitude
    assert got.shape == want.shape
    wrong = ~((got.double() - want).abs() <= bound)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}"


def with_gradients(function, inputs, grad):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, grad, materialize_grads=True)


def assert_matches(function, oracle, inputs, grad=None):
    """Checks a bilinear function's result and gradients, element by element. Returns them."""
    if grad is None:
        grad = torch.randn_like(function(*inputs))
    got = with_gradients(function, inputs, grad)
    # Unused rows may hold NaN, which the oracle never reads.
    want = with_gradients(oracle, [t.double() for t in inputs], grad.double())
    sizes = with_gradients(oracle, [t.double().abs() for t in inputs], grad.double().abs())
    terms = max(size for tensor in inputs for size in tensor.shape)
    # On a GPU, the incoming gradient is rounded to the operands' type.
    narrowed = not grad.is_cpu and grad.dtype != inputs[0].dtype
    for index, triple in enumerate(zip(got, want, sizes, strict=True)):
        extra = torch.finfo(inputs[0].dtype).eps / 2 if narrowed and index in (1, 2) else 0.0
        assert_rounded(*triple, terms, extra)
    assert [g.dtype for g in got[1:]] == [t.dtype for t in inputs]
    return got


def assert_matches_loop(x, weight, offsets, bias=None, grad=None, out_dtype=None):
    got = assert_matches(
        lambda x, w, b=None: grouped_gemm(x, w, offsets, b, out_dtype=out_dtype),
        lambda x, w, b=None: loop(x, w, offsets, b),
        [x, weight] if bias is None else [x, weight, bias],
        grad,
    )
    assert got[0].dtype == (out_dtype or x.dtype)
    return got


def pretend_bf16_hardware(monkeypatch):
    """A processor on which torch multiplies bf16 and our kernels do not."""
    monkeypatch.setattr(vendor, "has_matrix_hardware", lambda: True)
    monkeypatch.setattr(cpu, "multiplies_bf16_pairs", lambda: False)
    monkeypatch.setattr(cpu, "uses_amx", lambda: False)
