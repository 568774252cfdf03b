import copy
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onednn_ops import Gate, nn, quantize
from onednn_ops._core.formats import FORMATS
from onednn_ops.nn import _stored_weight
from onednn_ops.nn._packed_weight import parts_of

formats = pytest.mark.parametrize("format", FORMATS)
KINDS = {
    "linear": (nn.Linear, nn.QuantizedLinear, (70, 24), {"activation": "gelu"}),
    "grouped": (nn.GroupedLinear, nn.QuantizedGroupedLinear, (3, 70, 24), {"activation": "relu"}),
    "experts": (nn.Experts, nn.QuantizedExperts, (70, 33, 3), {"bias": True, "gate": Gate(True)}),
}
kinds = pytest.mark.parametrize("kind", KINDS)


def float_module(kind, **options):
    stock, _, sizes, fixed = KINDS[kind]
    return stock(*sizes, **fixed, **options)


def quantized_module(kind, format, **options):
    _, quantized, sizes, fixed = KINDS[kind]
    return quantized(*sizes, format=format, **fixed, **options)


def inputs(kind, tokens=5, dtype=torch.float32, device="cpu"):
    others = {
        "linear": [],
        "grouped": [torch.tensor([2, 2, tokens])],
        "experts": [torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)],
    }
    return [t.to(device) for t in (torch.randn(tokens, 70).to(dtype), *others[kind])]


def assert_same_state(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


def check_against_dequantized(kind, format, device):
    source = float_module(kind, device=device)
    before = copy.deepcopy(source.state_dict())
    module = KINDS[kind][1].from_float(source, format)
    assert_same_state(source.state_dict(), before)
    assert not {*map(id, source.parameters())} & {*map(id, module.parameters())}
    for name, parameter in source.named_parameters():
        if "bias" not in name:
            parameter.data = quantize(parameter, format).dequantize()

    x, *others = inputs(kind, device=device)
    x.requires_grad_()
    biases = [name for name, p in module.named_parameters() if p.requires_grad]
    results = []
    for m in module, source:
        out = m(x, *others)
        leaves = [x, *map(m.get_parameter, biases)]
        results.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
    assert biases
    torch.testing.assert_close(*results)


@kinds
@formats
def test_is_the_float_module_with_dequantized_weights(kind, format):
    check_against_dequantized(kind, format, "cpu")


def test_runs_on_every_backend(main_target):
    check_against_dequantized("linear", "int4", main_target.device)


def test_from_torchs_linear():
    source = torch.nn.Linear(64, 8, bias=False, dtype=torch.bfloat16).eval()
    module = nn.QuantizedLinear.from_float(source, "fp8", block=(4, 32))
    assert (module.bias, module.training, module.weight.requires_grad) == (None, False, False)
    weight = module.weight
    assert (weight.shape, weight.dtype) == ((8, 64), torch.bfloat16)
    assert weight.qtensor().scale.shape == (2, 2)
    assert "format='fp8', block=(4, 32)" in repr(module)


def test_refusals():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(ValueError, match=r"format must be one of .*'int3'"):
        nn.QuantizedLinear(4, 4, format="int3")
    with pytest.raises(TypeError, match="must be a float Experts; got Linear"):
        nn.QuantizedExperts.from_float(nn.Linear(4, 4), "int8")
    with pytest.raises(TypeError, match="must be a float Linear; got QuantizedLinear"):
        nn.QuantizedLinear.from_float(nn.QuantizedLinear(4, 4, format="int8"), "int4")
    with pytest.raises(TypeError, match="its own forward"):
        nn.QuantizedLinear.from_float(Doubled(4, 4), "int8")


def header(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def octets(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


# Written by hand from docs/checkpoints.md. These must load in every later release.
VERSION_1 = {
    "int4": (
        {
            "data": octets([0x21, 0x0F]),
            "scale": torch.tensor([[0.5, 2.0]], dtype=torch.float16),
            "zero_point": octets([2, 8]),
        },
        [-0.5, 0, 14],
    ),
    "int8": (
        {"data": torch.tensor([[-128, 1, 3]], dtype=torch.int8), "scale": torch.tensor([[2, 0.5]])},
        [-256, 2, 1.5],
    ),
    "uint8": (
        {
            "data": octets([0, 255, 3]),
            "scale": torch.tensor([[2, 0.5]]),
            "zero_point": octets([9, 1]),
        },
        [-18, 492, 1],
    ),
    "fp8": ({"data": octets([0x38, 0xC0, 0x7E]), "scale": torch.tensor([[3, 0.5]])}, [3, -6, 224]),
    "fp8_e5m2": ({"data": octets([0x3C, 0xC0, 0x42]), "scale": torch.ones(1, 2)}, [1, -2, 3]),
    "mxfp8": ({"data": octets([0x38, 0xC0, 0x7E]), "scale": octets([128, 125])}, [2, -4, 112]),
    "mxfp8_e5m2": ({"data": octets([0x3C, 0xC0, 0x42]), "scale": octets([127, 128])}, [1, -2, 6]),
    "mxfp4": ({"data": octets([0xF1, 0x05]), "scale": octets([128, 126])}, [1, -12, 1.5]),
    "nvfp4": (
        {
            "data": octets([0xF1, 0x05]),
            "scale": octets([0x38, 0x40]),
            "tensor_scale": torch.tensor([[0.25]]),
        },
        [0.125, -1.5, 1.5],
    ),
}


@formats
def test_format_version_1(format):
    tensors, values = VERSION_1[format]
    fields = {"version": 1, "format": format, "block": [1, 2], "columns": 3, "dtype": "float32"}
    state = {f"weight.{name}": t for name, t in tensors.items()}
    module = nn.QuantizedLinear(3, 1, bias=False, format=format, block=(1, 2))
    module.load_state_dict(state | {"weight._extra_state": header(**fields)})
    assert module(torch.eye(3)).flatten().tolist() == values
    written = _stored_weight.write(module.weight, "weight")
    assert json.loads(bytes(written.pop("weight._extra_state").tolist())) == fields
    assert_same_state(written, state)


@given(
    st.sampled_from(list(FORMATS)),
    st.tuples(st.integers(0, 40), st.integers(0, 9)),
    st.none() | st.tuples(st.sampled_from([-1, 1, 4]), st.sampled_from([-1, 2, 16, 48])),
)
def test_any_state_dict_comes_back(format, sizes, block):
    source, other = (nn.QuantizedLinear(*sizes, format=format, block=block) for _ in range(2))
    other.load_state_dict(source.state_dict())
    assert_same_state(other.state_dict(), source.state_dict())
    x = torch.randn(2, sizes[0])
    assert torch.equal(other(x), source(x))


FIELDS = {"format": "int4", "block": [1, 32], "columns": 70, "dtype": "float32"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_extra_state": header(version=3)}, "format version 3, but this onednn_ops reads"),
        ({"_extra_state": header(version=1)}, "_extra_state is not a packed weight's header"),
        ({"_extra_state": torch.ones(9)}, "_extra_state is not a packed weight's header"),
        ({"_extra_state": None}, "weight._extra_state is missing"),
        ({"zero_point": None}, "weight.zero_point is missing"),
        ({"data": torch.zeros(24, 35)}, r"weight.data must be \[24, 35\] in torch.uint8"),
        ({"scale": torch.ones(24, 2)}, r"weight.scale must be \[24, 3\]"),
        ({"_extra_state": header(version=1, **FIELDS | {"columns": 69})}, r"shape=\[24, 69\]"),
        ({"_extra_state": header(version=1, **FIELDS | {"block": [1, 30]})}, r"block=\(1, 30\)"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    module = quantized_module("linear", "int4")
    before = copy.deepcopy(module.state_dict())
    state = _stored_weight.write(quantized_module("linear", "int4").weight, "weight")
    state |= {f"weight.{name}": t for name, t in change.items()}
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict({n: t for n, t in state.items() if t is not None}, strict=False)
    assert_same_state(module.state_dict(), before)


def test_formats_with_like_tensors_are_told_apart():
    module = quantized_module("linear", "mxfp8")
    with pytest.raises(RuntimeError, match=r"'mxfp8_e5m2'.* in the state dict, but .*'mxfp8'"):
        module.load_state_dict(quantized_module("linear", "mxfp8_e5m2").state_dict())


def test_a_float_state_dict_is_quantized():
    module, source = quantized_module("linear", "mxfp8"), float_module("linear")
    module.load_state_dict(source.state_dict())
    assert torch.equal(module.weight, quantize(source.weight, "mxfp8").dequantize())


@formats
def test_casts_leave_the_packed_tensors(format):
    module = quantized_module("experts", format)

    def parts():
        return [part for part in parts_of(module.up) if part is not None]

    before = copy.deepcopy(parts())
    for dtype, cast in [
        (torch.float16, module.half),
        (torch.float64, module.double),
        (torch.float32, lambda: module.type(torch.float32)),
        (torch.bfloat16, lambda: module.to("cpu", torch.bfloat16)),
    ]:
        cast()
        torch.testing.assert_close(parts(), before, rtol=0, atol=0)
        assert module.up_bias.dtype == module.up.dtype == dtype
    assert module(*inputs("experts", dtype=torch.bfloat16)).dtype == torch.bfloat16
    module.to("meta", torch.float16)
    assert [(b.is_meta, b.dtype) for b in parts()] == [(True, b.dtype) for b in before]


def through_torch_save(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@kinds
@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp8"])
def test_copies(kind, format):
    module, arguments = quantized_module(kind, format), inputs(kind)
    want = module(*arguments)
    filled = quantized_module(kind, format, device="meta")
    assert filled(*(t.to("meta") for t in arguments)).shape == want.shape
    filled.to_empty(device="cpu").load_state_dict(module.state_dict())
    assigned = quantized_module(kind, format, device="meta")
    assigned.load_state_dict(through_torch_save(module.state_dict()), assign=True)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), filled, assigned]
    copies.append(through_torch_save(module, weights_only=False))
    module.reset_parameters()
    assert not torch.equal(module(*arguments), want)
    assert all(torch.equal(other(*arguments), want) for other in copies)


def test_a_change_of_the_packed_tensors_is_seen():
    module, x = nn.QuantizedLinear(64, 8, bias=False, format="int8"), torch.randn(1, 64)
    want = module(x)
    module.weight.qtensor().scale.mul_(2)
    assert torch.equal(module(x), 2 * want)
    module.weight.data = module.weight * 2
    assert torch.equal(module(x), 4 * want)


def test_threads():
    module = quantized_module("experts", "int4")
    calls = [inputs("experts") for _ in range(8)]
    want = [module(*arguments) for arguments in calls]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda call: module(*call), calls)), want)


@pytest.mark.parametrize(
    ("kind", "format", "backend"),
    [
        ("linear", "mxfp8", "inductor"),
        ("grouped", "nvfp4", "aot_eager"),
        ("experts", "int4", "aot_eager"),
    ],
)
def test_compiles_once_and_exports(kind, format, backend):
    torch.compiler.reset()
    module = quantized_module(kind, format)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in 5, 9:
            arguments = inputs(kind, tokens)
            assert torch.equal(compiled(*arguments), module(*arguments))
            module.load_state_dict(quantized_module(kind, format).state_dict())
    exported = torch.export.export(module, tuple(arguments)).module()
    assert torch.equal(exported(*arguments), module(*arguments))
