import copy
import pickle

import pytest
import torch
from support.models import (
    LAYOUTS,
    MODELS,
    VOCABULARY,
    assert_agree,
    families,
    path_of,
    routed_tokens,
    run_experts,
    tiny_experts,
    tiny_model,
    transformers,
)
from support.quantized import packed_names

from onednn_ops import optimize, quantize
from onednn_ops.distributed import _sharding as sharding


def with_rounded_weights(model, ours):
    """A stock copy whose weights hold the values that their formats in `ours` give them."""
    model = copy.deepcopy(model)
    for name in packed_names(ours):
        weight = model.get_parameter(name).data
        owner = model.get_submodule(name.rpartition(".")[0])
        weight = weight.mT if getattr(owner, "is_transposed", False) else weight
        weight.copy_(quantize(weight, ours.get_parameter(name).format).dequantize())
    return model


@families(*LAYOUTS)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_experts_and_their_gradients(family, weights, calls):
    stock, arguments = tiny_experts(family), routed_tokens()
    ours = optimize(copy.deepcopy(stock), weights=weights)
    assert len(packed_names(ours)) == (2 if weights else 0)
    got = run_experts(pickle.loads(pickle.dumps(ours)), "eager", *arguments)
    assert calls()[: len(path_of(family))] == path_of(family)
    stock = with_rounded_weights(stock, ours)
    want = run_experts(stock, "eager", *arguments)
    assert [got.pop(name) for name in packed_names(ours)] == [None] * len(packed_names(ours))
    assert_agree(got, {name: want[name] for name in want.keys() - packed_names(ours)})


@families(*MODELS)
def test_quantized_model(family):
    stock, tokens = tiny_model(family), torch.randint(3, VOCABULARY, (1, 9))
    ours = optimize(copy.deepcopy(stock), weights="mxfp4")
    names = packed_names(ours)
    assert any(name.endswith("experts.down_proj") for name in names)
    assert "lm_head.weight" not in names
    formats = {name: "mxfp4" if ".experts." in name else "int8" for name in names}
    assert {name: ours.get_parameter(name).format for name in names} == formats
    assert not any("router" in name or ".gate." in name for name in names)
    stock = with_rounded_weights(stock, ours)
    with torch.no_grad():
        assert_agree({"logits": ours(tokens).logits}, {"logits": stock(tokens).logits})
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(ours.generate(tokens, **options), stock.generate(tokens, **options))


def test_one_layer_can_be_skipped_and_the_configuration_is_not_touched(calls):
    model, tokens = tiny_model("mixtral"), torch.tensor([[3, 4]])
    sibling = type(model)(model.config)
    optimize(model, skip="layers.0")(tokens)
    assert calls() == ["moe"]
    sibling(tokens)
    assert calls() == []


def test_an_experts_subclass_with_its_own_forward_is_left():
    experts = tiny_experts("mixtral")
    experts.__class__ = kind = type("Own", (type(experts),), {"forward": lambda self, x, *_: x})
    assert type(optimize(experts, weights="int8")) is kind
    assert not packed_names(experts)


def test_transformers_can_still_resize_and_tie():
    model = optimize(tiny_model("mixtral"))
    model.resize_token_embeddings(64, mean_resizing=False)
    assert model(torch.tensor([[63]])).logits.shape == (1, 1, 64)


def test_a_model_that_reads_its_own_weights():
    config = transformers.MambaConfig(vocab_size=50, hidden_size=32, num_hidden_layers=1)
    model = optimize(transformers.MambaForCausalLM(config).eval(), weights="int8")
    assert any("in_proj" in name for name in packed_names(model))
    assert not any("dt_proj" in name for name in packed_names(model))
    assert model(torch.tensor([[3, 4]])).logits.isfinite().all()


def test_a_quantized_model_compiles_to_one_graph():
    torch.compiler.reset()
    model, tokens = optimize(tiny_model("granitemoe"), weights="int4"), torch.tensor([[3, 4, 5]])
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    with torch.no_grad():
        torch.testing.assert_close(*(m(tokens, use_cache=False).logits for m in (compiled, model)))


def test_optimized_experts_can_be_sharded():
    experts = tiny_experts("mixtral")
    experts.config._experts_implementation = "eager"
    assert not sharding._is_experts(experts)
    assert sharding._is_experts(optimize(experts))
