"""A packed weight as a tensor: what it reads as, and what a write does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support.quantized import assert_same_qtensor

from onednn_ops import dequantize, nn, optimize, quantize
from onednn_ops._core.formats import FORMATS
from onednn_ops.nn._packed_weight import PackedWeight

formats = pytest.mark.parametrize("format", FORMATS)
modes = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])


def layer_of(format="int4", **options):
    return nn.QuantizedLinear(64, 24, format=format, **options)


@formats
def test_is_a_frozen_parameter_like_the_float_one(format):
    layer = layer_of(format, dtype=torch.bfloat16).requires_grad_()
    weight = layer.weight
    assert isinstance(weight, torch.nn.Parameter)
    assert (weight.shape, weight.dtype, weight.requires_grad) == ((24, 64), torch.bfloat16, False)
    assert weight.nbytes < 0.6 * 2 * weight.numel()
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert not [*layer.buffers(), *layer.children()]
    assert torch.equal(weight.data, weight.dequantize(torch.bfloat16))


READS = {
    "sum": lambda w: w + 1,
    "norm": lambda w: torch.linalg.norm(w, dim=1),
    "row": lambda w: w[3] * 1,
    "rows": lambda w: w[2:9] * 1,
    "columns": lambda w: w[:, 5:40:2] * 1,
    "chosen rows": lambda w: w[torch.tensor([7, 1])],
    "transpose": lambda w: w.T.contiguous(),
    "reshape": lambda w: w.reshape(4, -1).sum(0),
    "chunks": lambda w: torch.cat(w.chunk(5)[::-1]),
    "chunks of columns": lambda w: torch.stack(w.chunk(2, 1)),
    "embedding": lambda w: F.embedding(torch.tensor([0, 23]), w),
    "zeros": torch.zeros_like,
    "numpy": lambda w: torch.from_numpy(w.numpy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "integers": lambda w: (w * 100).int(),
}


@modes
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(("format", "block"), [("int4", None), ("nvfp4", None), ("fp8", (16, 32))])
def test_a_read_sees_the_dequantized_values(format, block, read, mode):
    weight = layer_of(format, block=block).weight
    with mode():
        got = READS[read](weight)
    assert type(got) is torch.Tensor
    assert torch.equal(got, READS[read](weight.dequantize()))


@given(st.sampled_from(list(FORMATS)), st.slices(24), st.none() | st.just((5, 16)))
def test_any_rows_keep_their_values(format, rows, block):
    weight = layer_of(format, block=block).weight
    if (rows.step or 1) > 0:
        assert torch.equal(weight[rows], weight.dequantize()[rows])


@modes
@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: x @ w.T + b])
def test_a_product_runs_our_kernel(product, mode, monkeypatch, capfd):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    layer, x = layer_of(), torch.randn(2, 3, 64)
    with mode():
        got = product(x, layer.weight, layer.bias)
    assert "onednn_ops,gemm,cpu," in capfd.readouterr().err
    torch.testing.assert_close(got, F.linear(x, layer.weight.dequantize(), layer.bias))


def test_a_gradient_passes_through_torchs_linear():
    weight, x = layer_of().weight, torch.randn(3, 64, requires_grad=True)
    F.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, weight.dequantize().sum(0).expand(3, -1))


def assign_data(weight, new):
    weight.data = new


@formats
@pytest.mark.parametrize(
    "write",
    [torch.Tensor.copy_, assign_data, lambda w, new: w.data.zero_().add_(new)],
    ids=["copy", "assign", "add"],
)
def test_a_write_requantizes(format, write):
    layer, new, x = layer_of(format), torch.randn(24, 64), torch.randn(1, 64)
    layer(x)
    write(layer.weight, new)
    assert_same_qtensor(layer.weight.qtensor(), quantize(new, format))
    torch.testing.assert_close(
        layer(x), F.linear(x, quantize(new, format).dequantize(), layer.bias)
    )


def test_a_write_that_cannot_be_kept_names_the_remedy():
    weight = layer_of("nvfp4").weight
    before = weight.dequantize()
    for write in (
        lambda: weight[:, :3].zero_(),
        lambda: weight[:3].fill_(1),
        lambda: weight.t_(),
        lambda: assign_data(weight, torch.ones(3, 64)),
        lambda: assign_data(weight, torch.ones(24, 64).byte()),
        lambda: setattr(weight, "scale", torch.ones(1)),
        lambda: setattr(weight, "_codes", torch.ones(1)),
    ):
        with pytest.raises((AttributeError, RuntimeError, ValueError), match="dequantize"):
            write()
    assert torch.equal(weight, before)


def test_a_scale_that_no_longer_fits_is_refused():
    layer = layer_of()
    layer.weight.qtensor().scale.data = torch.ones(2, 2)
    with pytest.raises(ValueError, match=r"weight's scale must have shape \[24, 2\]"):
        layer(torch.ones(1, 64))


def test_safetensors_refuses_it_rather_than_write_other_bytes(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    with pytest.raises((RuntimeError, ValueError)):
        safetensors.save_file(layer_of().state_dict(), tmp_path / "file")
    assert not (tmp_path / "file").exists()


def test_dequantize_gives_the_float_modules_back():
    layers = nn.InnerProduct((4, 8), 64), torch.nn.Linear(64, 32), nn.MoE(32, 16, 4, 2)
    model, x = optimize(torch.nn.Sequential(*layers), weights="int8"), torch.randn(5, 4, 8)
    assert sum(isinstance(p, PackedWeight) for p in model.parameters()) == 4
    floats = dequantize(copy.deepcopy(model))
    assert [*map(type, floats)] == [nn.InnerProduct, nn.Linear, nn.MoE]
    torch.testing.assert_close(floats(x), model(x))
    floats(x).sum().backward()
    assert all(type(p) is torch.nn.Parameter and p.grad.any() for p in floats.parameters())


def test_a_compiled_function_may_read_it_as_any_tensor():
    weight, x = layer_of().weight, torch.randn(3, 64)

    def function(x, weight):
        return F.linear(x, weight) / weight.norm(dim=1)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, weight), function(x, weight.dequantize()))


def test_an_exported_program_is_saved_packed(tmp_path):
    layer, x = nn.QuantizedLinear(512, 512, format="int4"), torch.randn(3, 512)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(x), layer(x))
    assert (tmp_path / "layer.pt2").stat().st_size < 512 * 512
