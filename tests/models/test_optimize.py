import copy
import logging
import pickle

import pytest
import torch
from support.quantized import packed_names
from torch.nn.utils import parametrizations, prune

from onednn_ops import nn, optimize, quantize


class Initialised(torch.nn.Linear):
    def reset_parameters(self):
        torch.nn.init.eye_(self.weight)
        torch.nn.init.ones_(self.bias)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    layers = torch.nn.Linear(32, 32), torch.nn.PReLU(32), Initialised(32, 32), Doubled(32, 8)
    return torch.nn.Sequential(*layers)


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "onednn_ops")
    return caplog


def test_keeps_results_parameters_and_hooks(main_target, log):
    model = network().to(main_target.device)
    stock, before, seen = copy.deepcopy(model), list(model.parameters()), []
    model[0].register_forward_hook(lambda module, *_: seen.append(module))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, stock)]
    assert optimize(model) is model
    assert [type(model[0]), type(model[1]), type(model[3])] == [nn.Linear, nn.PReLU, Doubled]
    assert {Initialised, nn.Linear, torch.nn.Linear} < set(type(model[2]).__mro__)
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))

    x = torch.randn(5, 32, device=main_target.device)
    for m, optimizer in zip((model, stock), optimizers, strict=True):
        m(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    torch.testing.assert_close(model(x), stock(x))
    assert seen == [model[0]] * 2
    assert log.messages == [
        "swapped Linear: * (2 in all)",
        "swapped PReLU: * (1 in all)",
        "left Linear, as it has its own forward: * (1 in all)",
    ]


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_second_call_changes_nothing(weights, log):
    model = optimize(network(), weights=weights)

    def identities():
        things = *model.modules(), *model.parameters(), *model.buffers()
        return [(id(thing), type(thing)) for thing in things]

    before = identities()
    log.clear()
    optimize(model, weights=weights and "int8")
    assert identities() == before
    outcomes = [record.message for record in log.records if record.levelno == logging.INFO]
    assert {outcome.split()[0] for outcome in outcomes} == {"left"}


@pytest.mark.parametrize("weights", [None, "mxfp8"])
def test_copies(weights):
    model, x = optimize(optimize(network()), weights=weights), torch.randn(3, 32)
    want = model(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model[0].reset_parameters()
    assert not torch.equal(model(x), want)
    assert all(torch.equal(other(x), want) for other in copies)
    assert all(type(other[2]) is type(model[2]) for other in copies)


def test_a_lone_layer_sees_new_weights():
    layer, x = optimize(torch.nn.Linear(64, 64)), torch.randn(2, 64)
    assert type(layer) is nn.Linear
    layer(x).sum().backward()
    torch.optim.AdamW(layer.parameters(), fused=True).step()
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    layer.weight.data.copy_(torch.eye(64))
    torch.testing.assert_close(layer(x), x + layer.bias)


def test_quantizes_all_but_routers_and_tied_weights(log):
    linear = torch.nn.Linear
    shared = linear(32, 32)
    model = torch.nn.ModuleDict(
        {
            "embedding": torch.nn.Embedding(50, 32),
            "head": linear(32, 50),
            "mlp": torch.nn.ModuleDict({"gate": linear(32, 64), "once": shared, "again": shared}),
            "block": torch.nn.ModuleDict(
                {"gate": linear(32, 2), "experts": torch.nn.ModuleList([linear(32, 32)])}
            ),
            "custom": torch.nn.ModuleDict({"pick": linear(32, 4), "all": nn.Experts(32, 16, 4)}),
            "router": torch.nn.Sequential(linear(32, 4)),
            "moe": nn.MoE(32, 16, 4, 2),
            "grouped": nn.GroupedLinear(2, 32, 8),
        }
    )
    model.head.weight = model.embedding.weight
    want = quantize(shared.weight, "int8").dequantize()
    optimize(model, weights="int4")
    assert packed_names(model) == {
        *(f"mlp.{name}.weight" for name in ("gate", "once")),
        *(f"{name}.{w}" for name in ("custom.all", "moe.experts") for w in ("up", "down")),
        *("block.experts.0.weight", "grouped.weight"),
    }
    assert torch.equal(shared.weight.dequantize(), want)
    assert model.head.weight is model.embedding.weight
    assert type(model.head) is type(model.block.gate) is nn.Linear
    assert type(model.moe.experts) is nn.QuantizedExperts
    assert "kept it float, as its weight is tied: head" in log.text
    assert "as it is a router: block.gate, custom.pick, router.*" in log.text


def test_weights_that_a_parent_reads_stay_float(log):
    model = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        want = model(x)
        torch.testing.assert_close(optimize(model, weights="int4")(x), want)
    assert "as MultiheadAttention reads its weight: self_attn.out_proj" in log.text


class ReadsInAProperty(torch.nn.ModuleDict):
    @property
    def matrix(self):
        return self.layer.weight

    def forward(self, x):
        return x @ self.matrix


class ReadsInAGenerator(torch.nn.ModuleDict):
    def forward(self, x):
        return sum(row @ self.layer.weight for row in x)


@pytest.mark.parametrize("parent", [ReadsInAProperty, ReadsInAGenerator])
def test_a_read_outside_a_methods_own_body_counts(parent):
    model, x = parent({"layer": torch.nn.Linear(4, 4)}), torch.randn(2, 4)
    want = model(x)
    assert torch.equal(optimize(model, weights="int8")(x), want)


@pytest.mark.parametrize("activation", ["relu", torch.relu, torch.nn.ReLU()])
def test_an_attribute_named_activation_keeps_its_meaning(activation, log):
    layer, x = torch.nn.Linear(8, 8), torch.randn(8, 8)
    layer.activation = activation
    want = layer(x)
    assert torch.equal(optimize(layer)(x), want)
    assert layer.activation is activation
    assert "as it has its own activation attribute" in log.text


def test_what_it_cannot_take_keeps_working(log):
    patched = torch.nn.Linear(4, 4)
    patched.forward = torch.neg
    model = torch.nn.ModuleDict(
        {
            "parametrized": parametrizations.weight_norm(torch.nn.Linear(4, 4)),
            "lazy": torch.nn.LazyLinear(4),
            "own": patched,
            "complex64": torch.nn.Linear(4, 4, dtype=torch.complex64),
            "parameter": prune.l1_unstructured(torch.nn.Linear(4, 4), "weight", 0.5),
        }
    )
    optimize(model, weights="int8")
    assert not packed_names(model)
    for (name, layer), message in zip(model.items(), log.messages[:5], strict=True):
        assert name in message.partition(":")[0]
        assert layer(torch.ones(4, dtype=getattr(torch, name, torch.float32))).shape == (4,)


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("head", {"head"}),
        (["layers.1"], {"layers.1.q_proj", "layers.1.out"}),
        (("*_proj", "he?d"), {"layers.0.q_proj", "layers.1.q_proj", "head"}),
        (["layers.*.out"], {"layers.0.out", "layers.1.out"}),
        (["proj"], set()),
    ],
)
def test_skip(skip, left, log):
    def layer():
        return torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("q_proj", "out")})

    layers = torch.nn.ModuleList([layer(), layer()])
    model = torch.nn.ModuleDict({"layers": layers, "head": torch.nn.Linear(4, 4)})
    optimize(model, weights="int8", skip=skip)
    assert {name for name, m in model.named_modules() if type(m) is torch.nn.Linear} == left
    assert ("matches no module" in log.text) == (not left)


def test_quantizing_nothing_gets_a_warning(caplog):
    model = optimize(network()[:3], weights="int4")
    optimize(model, weights="int4")
    assert not caplog.messages
    optimize(model[0], weights="int8")
    optimize(torch.nn.Conv1d(1, 1, 1), weights="int8")
    assert caplog.messages == [
        "no weight was quantized to int8: left Linear, as it is already int4",
        "no weight was quantized to int8: the model has no linear layers or experts",
    ]


def test_bad_arguments_change_nothing():
    model = network()
    with pytest.raises(ValueError, match=r"weights must be one of .*'int3'"):
        optimize(model, weights="int3")
    with pytest.raises(TypeError, match="skip must hold patterns"):
        optimize(model, skip=[torch.nn.Linear])
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        optimize("granite")
    assert type(model[0]) is torch.nn.Linear
