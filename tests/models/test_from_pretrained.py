"""Quantizing through transformers' loader, and the defaults that say what is quantized."""

import copy
import pickle
import weakref

import pytest
import torch
from support.models import (
    MODEL_SIZES,
    MODELS,
    OUTSIDE_THE_INTERFACE,
    TOKENS,
    families,
    tiny_model,
    transformers,
)
from support.published import AWQ, model_of
from support.publisher import publish
from support.quantized import assert_same_model, formats_of, packed_names
from transformers import AutoModelForCausalLM

from onednn_ops import dequantize, load, optimize, quantize, save
from onednn_ops.integrations.transformers import OnednnOpsConfig
from onednn_ops.nn._factored import Factored
from onednn_ops.nn._packed_weight import from_qtensor


@families(*MODELS)
def test_quantizing_on_load_equals_optimize(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    want = optimize(
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype="bfloat16"), weights="int4"
    )
    options = {"quantization_config": OnednnOpsConfig("int4"), "dtype": torch.bfloat16}
    assert "int4" in formats_of(want).values()
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path, **options), want)
    assert_same_model(load(tmp_path, weights="int4", dtype=torch.bfloat16), want)


@families(*MODELS)
def test_save_pretrained_and_from_pretrained(family, tmp_path):
    model = optimize(tiny_model(family), weights="int4")
    model.save_pretrained(tmp_path / "first", max_shard_size="10KB")
    assert len(list((tmp_path / "first").glob("*.safetensors"))) > 1
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    assert_same_model(loaded, model)
    pickle.loads(pickle.dumps(copy.deepcopy(loaded))).save_pretrained(tmp_path / "second")
    assert_same_model(load(tmp_path / "second"), model)


def test_a_mapping_a_block_and_skip(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    weights = {"layers.0.*.experts": None, "experts": "fp8", "lm_head": "int8", "*": "int4"}
    options = {"block": (1, 8), "skip": ["layers.1.self_attn", "[kvo]_proj"]}
    config = OnednnOpsConfig(weights, **options)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    assert formats_of(model) == {
        "model.layers.0.self_attn.q_proj.weight": "int4",
        "model.layers.1.mlp.experts.gate_up_proj": "fp8",
        "model.layers.1.mlp.experts.down_proj": "fp8",
        "lm_head.weight": "int8",
    }
    assert model.lm_head.weight.block == (1, 8)
    assert_same_model(load(tmp_path, weights=weights, **options), model)
    with pytest.raises(ValueError, match=r"weights\['mlp'\] must be one of"):
        OnednnOpsConfig({"mlp": "int3"})


def test_the_usual_options(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "inner")
    options = {"attn_implementation": "eager", "revision": "main", "token": False}
    model = load(
        tmp_path, weights="int8", subfolder="inner", device="cpu", use_cache=False, **options
    )
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    with pytest.raises(ValueError, match="device and device_map"):
        load(tmp_path / "inner", device="cpu", device_map="auto")
    with pytest.raises(ValueError, match="trust_remote_code must be False"):
        load(tmp_path / "inner", trust_remote_code=True)


def test_a_deleted_model_is_freed_at_once(tmp_path):
    save(optimize(tiny_model("mixtral"), weights="int4"), tmp_path)
    model = load(tmp_path)
    weight = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
    del model
    assert weight() is None


def test_weights_arrive_on_their_device(main_target, tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    device = torch.device(main_target.device)
    model = load(tmp_path, weights="int4", device=device)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device.type}
    assert_same_model(model, optimize(load(tmp_path, device=device), weights="int4"))


def test_a_published_checkpoints_floats_can_be_quantized_too(tmp_path):
    publish(model_of("qwen3_moe"), tmp_path, AWQ)
    model = load(tmp_path, weights={"lm_head": "int8"})
    assert formats_of(model) == formats_of(load(tmp_path)) | {"lm_head.weight": "int8"}


def test_another_task_gets_a_float_head_that_trains(tmp_path):
    source = optimize(tiny_model("mixtral"), weights="int4")
    save(source, tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert formats_of(model) == formats_of(source)
    model(TOKENS, labels=torch.tensor([1])).loss.backward()
    assert model.score.weight.grad.any()
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(TOKENS)[0], source.model(TOKENS)[0])


def test_a_dequantized_model_is_stock_again(tmp_path):
    save(optimize(tiny_model("gpt_oss"), weights="mxfp4"), tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    want, size = model(TOKENS).logits, model.get_memory_footprint()
    assert type(model.dequantize()) is transformers.GptOssForCausalLM
    assert model.get_memory_footprint() > 2 * size
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(load(tmp_path)(TOKENS).logits, want)


def test_a_model_without_experts_gets_the_format_that_was_named():
    sizes = MODEL_SIZES | {"num_hidden_layers": 1, "intermediate_size": 16}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    assert set(formats_of(optimize(model, weights="int4")).values()) == {"int4"}
    assert "lm_head.weight" not in packed_names(model)


@pytest.mark.parametrize("head", [None, "int8"])
def test_resizing_the_vocabulary(head):
    model = optimize(tiny_model("mixtral"), weights={"lm_head": head, "*": "int4"})
    want = model(TOKENS).logits
    model.resize_token_embeddings(64, mean_resizing=False)
    torch.testing.assert_close(model(TOKENS).logits[..., :50], want)


@pytest.mark.parametrize("family", OUTSIDE_THE_INTERFACE)
def test_experts_outside_transformers_interface(family, tmp_path, caplog):
    stock = tiny_model(family)
    model = optimize(copy.deepcopy(stock), weights="int4")
    stacks = {name for name, p in stock.named_parameters() if p.dim() == 3}
    assert stacks == {name for name, format in formats_of(model).items() if format == "int4"}
    assert "stay float" not in caplog.text
    stock.load_state_dict(dequantize(copy.deepcopy(model)).state_dict())
    torch.testing.assert_close(model(TOKENS).logits, stock(TOKENS).logits)
    save(model, tmp_path)
    assert_same_model(load(tmp_path), model)


def test_a_large_weight_that_stays_float_is_named(caplog):
    optimize(
        torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Conv1d(64, 64, 3)), weights="int8"
    )
    assert caplog.messages == [
        "large weights stay float, as Conv1d has no quantized form: *.weight"
    ]


@pytest.mark.parametrize("kind", ["order", "scale"])
def test_jetmoes_experts_with_a_factor_stay_packed(kind, monkeypatch):
    experts = optimize(tiny_model("jetmoe")).model.layers[0].mlp.input_linear
    stack, rows, cols = experts.weight.shape
    order = torch.rand(stack, 1, cols).argsort().int()
    core = quantize(experts.weight.detach(), "int4")
    weight = Factored(core, order if kind == "order" else torch.rand(stack, rows, 1))
    experts.weight = torch.nn.Parameter(from_qtensor(weight, torch.float32), False)
    x, sizes = torch.randn(9, cols), [2, 0, 3, 0, 4, 0]
    want = torch.cat([t @ w.T for t, w in zip(x.split(sizes), weight.dequantize(), strict=True)])
    monkeypatch.delattr(Factored, "dequantize")
    torch.testing.assert_close(experts(x, sizes), want)
