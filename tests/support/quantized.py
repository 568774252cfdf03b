"""Low-precision operands of every kind, their float64 values, and bounds for their products."""

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from onednn_ops import QTensor, quantize
from onednn_ops._core.formats import FORMATS
from onednn_ops.nn._packed_weight import PackedWeight
from support import FLOATS, assert_rounded, with_gradients

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BYTES = [torch.int8, torch.uint8, E4M3, E5M2]
MATRIX_ENGINES = ("hopper", "xe", "xe_hpg")
OUT_FORMATS = ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"]
SCHEMES = {name: (name, None) for name in FORMATS} | {
    "fp8_128x128": ("fp8", (128, 128)),
    "int4_128": ("int4", (1, 128)),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def quantized(weight, scheme):
    format, block = SCHEMES[scheme]
    return quantize(weight, format, block=block)


def uneven(*shape, device="cpu"):
    """Random values whose size changes along every dimension, so that no scale can stand in."""
    values = torch.randn(shape)
    for dim, size in enumerate(reversed(shape)):
        steps = 2 ** (torch.arange(size) // (16 if dim == 0 else 1) % 5 / 2 - 1.25)
        values *= steps.view(size, *[1] * dim)
    return values.to(device)


def on_a_grid(*shape, device="cpu"):
    """Their products add up exactly in float32, so two kernels agree whatever their order."""
    return (uneven(*shape, device=device) * 4).round() / 4


def elements(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape).to(dtype)


def values(operand):
    return operand.dequantize(torch.float64) if isinstance(operand, QTensor) else operand.double()


def is_float(operand):
    return isinstance(operand, torch.Tensor) and operand.dtype in FLOATS


def assert_product(target, function, oracle, inputs, terms=None):
    """Checks a bilinear function of its first two inputs, and the gradients of the floats.

    `terms` is the length of a sum that runs over more than one dimension.
    """
    trained = [index for index, value in enumerate(inputs) if is_float(value)]

    def of_floats(function, fixed):
        def call(*floats):
            given = dict(zip(trained, floats, strict=True))
            return function(*(given.get(index, value) for index, value in enumerate(fixed)))

        return call

    def results(function, inputs, grad):
        if not trained:
            return [function(*inputs)]
        return with_gradients(of_floats(function, inputs), [inputs[i] for i in trained], grad)

    out = function(*inputs)
    # Small integers are exact in any type to which a GPU may round the incoming gradient.
    grad = torch.randint(-3, 4, out.shape, device=out.device).to(out.dtype)
    exact = [values(value) for value in inputs]
    got = results(function, inputs, grad)
    want = results(oracle, exact, grad.double())
    sizes = results(oracle, [value.abs() for value in exact], grad.double().abs())
    assert [gradient.dtype for gradient in got[1:]] == [inputs[i].dtype for i in trained]

    extra = 0.0
    for own, other in (0, 1), (1, 0):
        narrow = is_float(inputs[own]) and inputs[own].itemsize == 2
        if target.engine in MATRIX_ENGINES and narrow and not is_float(inputs[other]):
            dtype = inputs[own].dtype
            if not torch.equal(exact[other].to(dtype).double(), exact[other]):
                extra = torch.finfo(dtype).eps / 2
    terms = terms or max(max(value.shape, default=1) for value in inputs)
    for triple in (out, want[0], sizes[0]), *zip(got, want, sizes, strict=True):
        assert_rounded(*triple, terms, extra)
    return out


def assert_same_qtensor(got, want):
    assert (got.format, got.shape, got.block) == (want.format, want.shape, want.block)
    torch.testing.assert_close(got.tensor_scale, want.tensor_scale, rtol=0, atol=0)
    assert (got.data.dtype, got.scale.dtype) == (want.data.dtype, want.scale.dtype)
    assert torch.equal(got.scale.view(torch.uint8), want.scale.view(torch.uint8))
    assert torch.equal(got.data.view(torch.uint8), want.data.view(torch.uint8))


def assert_its_engine_ran(target):
    own = "torch" if target.backend == "reference" else target.engine
    # A call that has no product, such as a bias's gradient, names no shape.
    products = [name for name in target.ran if ":" in name or target.backend != "sycl"]
    assert {name.split(":")[0] for name in products} == {own}


@st.composite
def _restrided(draw, tensor):
    """The same values in any order of dimensions, with gaps and a storage offset."""
    strides, step = [0] * tensor.dim(), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(tensor.dim()))):
        strides[dim] = step
        step *= max(tensor.shape[dim], 1) + draw(st.sampled_from([0, 0, 3]))
    offset = draw(st.sampled_from([0, 0, 1]))
    return tensor.new_zeros(offset + step).as_strided(tensor.shape, strides, offset).copy_(tensor)


_BLOCK_SIZES = st.sampled_from([1, 1, -1, -1, 2, 3, 16, 32])


@st.composite
def _by_hand(draw, shape):
    dtype = draw(st.sampled_from([*BYTES, *FLOATS]))
    block = draw(_BLOCK_SIZES), draw(_BLOCK_SIZES)
    counts = [draw(st.sampled_from([size, 1])) for size in shape[:-2]]
    counts += [1 if block[d] == -1 else -(-shape[d] // block[d]) for d in (-2, -1)[-len(shape) :]]
    scale = zero_point = tensor_scale = None
    if draw(st.integers(0, 3)):
        scale = (torch.rand(counts) / 8 + 1 / 32).to(draw(st.sampled_from([*FLOATS, E4M3])))
    if draw(st.booleans()):
        kind = draw(st.sampled_from([torch.uint8, torch.int8, torch.int32, torch.int64]))
        own = counts if scale is None or draw(st.booleans()) else []
        zero_point = torch.randint(0, 4 if dtype.is_floating_point else 100, own).to(kind)
    if not draw(st.integers(0, 3)):
        tensor_scale = torch.rand(shape[:-2]) + 0.5
    return QTensor(
        elements(shape, dtype), scale, zero_point, block=block, tensor_scale=tensor_scale
    )


@st.composite
def any_operand(draw, shape, device, floats=True):
    kind = draw(st.sampled_from(["format", "by_hand", "bytes", *(["float"] * 2 if floats else [])]))
    if kind == "by_hand":
        operand = draw(_by_hand(shape))
    elif kind == "format":
        block = draw(st.none() | st.tuples(_BLOCK_SIZES, _BLOCK_SIZES))
        source, format = uneven(*shape), draw(st.sampled_from(list(FORMATS)))
        if len(shape) > 1 and draw(st.booleans()):
            operand = quantize(source.mT.to(device), format, block=block).mT
        else:
            operand = quantize(source.to(device), format, block=block)
    else:
        operand = elements(shape, draw(st.sampled_from(FLOATS if kind == "float" else BYTES)))
    if draw(st.booleans()):
        return operand.to(device)
    return tree_map_only(torch.Tensor, lambda part: draw(_restrided(part.to(device))), operand)


@st.composite
def any_pair(draw, a_shape, b_shape, device):
    """At most one is a float tensor."""
    a = draw(any_operand(a_shape, device))
    return a, draw(any_operand(b_shape, device, floats=not is_float(a)))


def formats_of(model):
    return {name: p.format for name, p in model.named_parameters() if isinstance(p, PackedWeight)}


def packed_names(model):
    return set(formats_of(model))


def assert_same_model(got, want):
    """Two language models."""
    assert formats_of(got) == formats_of(want)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)
    tokens = torch.tensor([[3, 9, 27, 31]], device=want.device)
    assert torch.equal(got(tokens).logits, want(tokens).logits)
