"""PEFT's adapters on experts, against stock PEFT on stock experts."""

import copy
import subprocess
import sys

import pytest
import torch
from support.models import MODELS, OUTSIDE_THE_INTERFACE, TOKENS, assert_agree, families, tiny_model
from support.quantized import packed_names

import onednn_ops.integrations.transformers  # noqa: F401
from onednn_ops import dequantize, load, nn, optimize, save

peft = pytest.importorskip("peft")
EXPERTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]


def config(**options):
    targets = {"target_modules": ["o_proj"], "target_parameters": EXPERTS}
    return peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | targets | options)


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def bases(family="qwen3_moe", weights="int4"):
    """Ours, and a stock model with the same values."""
    stock = tiny_model(family)
    ours = optimize(copy.deepcopy(stock), weights=weights)
    stock.load_state_dict(dequantize(copy.deepcopy(ours)).state_dict())
    return ours, stock


def step(model, call=None):
    model.zero_grad()
    result = (model if call is None else call)(TOKENS, labels=TOKENS, use_cache=False)
    result.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"logits": result.logits.detach(), **gradients}


@pytest.fixture
def summed(monkeypatch):
    """The experts for which PEFT has built a summed weight."""
    built, register = [], torch.nn.utils.parametrize.register_parametrization

    def watched(module, *rest):
        built.extend([module] * ("Experts" in type(module).__name__))
        return register(module, *rest)

    monkeypatch.setattr(torch.nn.utils.parametrize, "register_parametrization", watched)
    return built


def assert_like_stock(ours, stock, summed, call=None):
    got = step(ours, call)
    assert not summed
    want = step(stock)
    assert summed
    summed.clear()
    assert any("experts" in name for name in want)
    assert_agree(got, want)


@families(*MODELS)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_each_family_trains_as_on_stock_peft(family, weights, summed):
    assert_like_stock(*map(adapted, bases(family, weights)), summed)


@pytest.mark.parametrize("family", OUTSIDE_THE_INTERFACE)
@pytest.mark.parametrize("weights", [None, "int4"])
def test_experts_outside_transformers_interface(family, weights, summed):
    stacks = [*EXPERTS, "input_linear.weight", "output_linear.weight"]
    options = {"target_modules": [], "target_parameters": stacks}
    ours, stock = (adapted(base, **options) for base in bases(family, weights))
    assert_like_stock(ours, stock, summed)
    want = {"logits": stock(TOKENS).logits}
    assert_agree({"logits": ours.merge_and_unload()(TOKENS).logits}, want)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "target_parameters": None},
        {"use_rslora": True, "rank_pattern": {"down_proj": 7}},
        {"target_parameters": ["experts.down_proj"]},
    ],
    ids=str,
)
def test_options(options, summed):
    assert_like_stock(*(adapted(base, **options) for base in bases()), summed)


def test_optimize_after_peft_and_experts_by_name(summed):
    stock = adapted(tiny_model("mixtral"))
    named = copy.deepcopy(stock)
    named.set_experts_implementation("onednn_ops")
    for ours in optimize(copy.deepcopy(stock)), named:
        assert_like_stock(ours, stock, summed)


def test_several_adapters_and_none(summed):
    ours, stock = bases()
    without = ours(TOKENS).logits
    models = list(map(adapted, (ours, stock)))
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("second", config(r=2, lora_alpha=3))
    for active in ["second"], ["default", "second"]:
        for model in models:
            model.base_model.set_adapter(active)
        assert_like_stock(*models, summed)
    with models[0].disable_adapter():
        assert torch.equal(models[0](TOKENS).logits, without)
    with pytest.raises(ValueError, match="does not support mixed adapter batches"):
        models[0].eval()(TOKENS, adapter_names=["second"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, summed):
    ours, stock = map(adapted, bases())
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    assert_like_stock(ours.train(), stock, summed)


def test_one_compiled_graph(summed):
    ours, stock = map(adapted, bases())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_like_stock(ours, stock, summed, compiled)


def test_adapter_files_go_both_ways(tmp_path):
    for writer in 0, 1:
        models = bases()
        trained = adapted(models[writer])
        trained.save_pretrained(tmp_path / str(writer))
        reloaded = peft.PeftModel.from_pretrained(models[1 - writer], tmp_path / str(writer))
        assert_agree({"logits": reloaded(TOKENS).logits}, {"logits": trained(TOKENS).logits})


@families("qwen3_moe", "gpt_oss")
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("targets", [["o_proj"], "all-linear"], ids=str)
def test_a_merge_gives_float_weights_that_save(family, targets, safe, tmp_path):
    base = bases(family)[0]
    packed = packed_names(base)
    model = adapted(base, target_modules=targets)
    want = {"logits": model(TOKENS).logits}
    merged = model.merge_and_unload(safe_merge=safe)
    untouched = {name for name in packed if "experts" not in name and "o_proj" not in name}
    assert packed_names(merged) == (set() if targets == "all-linear" else untouched)
    assert not any(parameter.requires_grad for parameter in merged.parameters())
    merged.save_pretrained(tmp_path)
    for result in merged, load(tmp_path):
        assert_agree({"logits": result(TOKENS).logits}, want)
    if targets == "all-linear":
        assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_our_own_experts(summed):
    layer, x = optimize(nn.MoE(32, 32, 4, 2), weights="int8"), torch.randn(9, 32)
    model = adapted(layer, target_modules=[], target_parameters=["experts.up", "experts.down"])
    got = model(x)
    assert not summed
    torch.testing.assert_close(got, model.merge_and_unload()(x))


@pytest.mark.slow
def test_a_quantized_load_is_enough_though_peft_is_imported_later(tmp_path):
    save(bases()[0], tmp_path)
    script = f"""
import onednn_ops, torch
model = onednn_ops.load({str(tmp_path)!r})
import peft
torch.nn.utils.parametrize.register_parametrization = None
model = peft.get_peft_model(model, peft.LoraConfig(target_parameters={EXPERTS}))
model(torch.tensor([[1, 2]]))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
