"""A swapped module takes what torch's takes, and a fused activation is never lost."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from onednn_ops import nn, optimize


def stock_and_ours():
    stock = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.PReLU(), torch.nn.Linear(32, 4))
    return stock, optimize(copy.deepcopy(stock))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_nested_tensors(layout):
    (stock, *_), (ours, *_) = stock_and_ours()
    rows = [torch.randn(2, 32), torch.randn(3, 32)]
    got = ours(torch.nested.nested_tensor(rows, layout=layout))
    assert_close(got.unbind(), tuple(map(stock, rows)))


def test_sparse_inputs_and_complex_weights():
    (stock, *_), (ours, *_) = stock_and_ours()
    x = torch.randn(3, 32)
    assert_close(ours(x.to_sparse()), stock(x))
    layer, x = nn.Linear(32, 4, dtype=torch.complex64), x.to(torch.complex64)
    assert_close(layer(x), F.linear(x, layer.weight, layer.bias))


def test_fx_and_every_derivative_of_torch_func():
    stock, ours = stock_and_ours()
    x = torch.randn(3, 32)
    assert_close(torch.fx.symbolic_trace(ours)(x), stock(x))
    assert_close(
        *(torch.func.hessian(lambda x, m=m: m(x).square().sum())(x) for m in (ours, stock))
    )


def test_torchaos_weights():
    quantization = pytest.importorskip("torchao.quantization")
    models, x = stock_and_ours(), torch.randn(3, 32)
    for model in models:
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    assert type(models[1][0].weight) is not torch.nn.Parameter
    assert_close(*(model(x) for model in models))


def test_an_activation_follows_torchs_linear():
    layer, x = nn.Linear(32, 4, activation="gelu"), torch.randn(3, 32)
    assert_close(layer(x.to_sparse()), layer(x))
    assert_close(torch.func.jacfwd(layer)(x), torch.autograd.functional.jacobian(layer, x))


@pytest.mark.parametrize("kind", [nn.Linear, nn.QuantizedLinear])
def test_only_a_layer_without_an_activation_is_torchs_linear(kind):
    options = {"format": "int8"} if kind is nn.QuantizedLinear else {}
    layer = kind(8, 8, activation="relu", **options)
    for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert (isinstance(twin, kind), isinstance(twin, torch.nn.Linear)) == (True, False)
    layer.activation = None
    assert type(layer) is kind
    layer.activation = "tanh"
    assert not isinstance(layer, torch.nn.Linear)


def test_quantizing_keeps_a_layer_fused():
    layer = nn.Linear(32, 8, activation="relu")
    for packed in nn.QuantizedLinear.from_float(layer, "int8"), optimize(layer, weights="int8"):
        assert isinstance(packed, nn.QuantizedLinear)
        assert not isinstance(packed, torch.nn.Linear)
        assert packed(torch.randn(9, 32)).min() == 0


def test_torchaos_conversion_leaves_a_fused_layer():
    float8 = pytest.importorskip("torchao.float8")
    model = torch.nn.Sequential(nn.Linear(32, 32, activation="relu"), nn.Linear(32, 32))
    fused, plain = model
    float8.convert_to_float8_training(model)
    assert (model[0] is fused, model[1] is plain) == (True, False)


def test_peft_refuses_a_fused_layer():
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(nn.Linear(32, 32, activation="relu"))
    with pytest.raises(ValueError, match=r"Target module FusedLinear.* is not supported"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
