"""The transformers integration, against each family's own eager experts."""

import copy
import functools
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from support.models import (
    EXPERTS,
    EXPERTS_CLASSES,
    FUSED,
    HIDDEN,
    LAYOUTS,
    MODELS,
    ON_GROUPED_GEMM,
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

INTEGRATION = "onednn_ops.integrations.transformers"
importlib.import_module(INTEGRATION)

OURS = "onednn_ops"

# A 16-bit result passes about eight roundings, forward and backward, of half an eps each.
ROUNDINGS_IN_EPS = 4


def run_model(model, implementation, tokens):
    model.set_experts_implementation(implementation)
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach(), **gradients}


def check_model(family, device):
    model = tiny_model(family).to(device)
    tokens = torch.randint(1, VOCABULARY, (2, 9), device=device)
    expected = run_model(model, "eager", tokens)
    assert any("experts.down_proj" in name for name in expected)
    assert_agree(run_model(model, OURS, tokens), expected)


@families(*MODELS)
def test_model_matches_eager(family, calls):
    check_model(family, "cpu")
    assert set(calls()) == set(path_of(family))


@families("granitemoe", "gpt_oss")
def test_model_matches_eager_on_each_backend(family, main_target):
    check_model(family, main_target.device)


def test_generate_matches_eager(main_target):
    model = tiny_model("qwen3_moe").to(main_target.device)
    prompts = torch.randint(1, VOCABULARY, (2, 5), device=main_target.device)
    expected = model.generate(prompts, max_new_tokens=6, do_sample=False)
    model.set_experts_implementation(OURS)
    assert torch.equal(model.generate(prompts, max_new_tokens=6, do_sample=False), expected)


def test_chosen_at_load(tmp_path, calls):
    model = tiny_model("mixtral")
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation=OURS)
    tokens = torch.randint(1, VOCABULARY, (1, 7))
    with torch.inference_mode():
        assert_agree({"logits": loaded(tokens).logits}, {"logits": model(tokens).logits})
    assert calls() == FUSED * model.config.num_hidden_layers


def test_discovery_finds_the_families():
    assert {"granitemoe", "mixtral", "qwen3_moe", "gpt_oss"} <= dict(EXPERTS_CLASSES).keys()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "name"), EXPERTS_CLASSES)
def test_every_experts_class_matches_eager(family, name, calls):
    experts, inputs = tiny_experts(family, name), routed_tokens()
    expected = run_experts(experts, "eager", *inputs)
    assert_agree(run_experts(experts, OURS, *inputs), expected)
    assert calls() == path_of(family)


def assert_takes(path, experts, calls):
    inputs = routed_tokens()
    assert_agree(run_experts(experts, OURS, *inputs), run_experts(experts, "eager", *inputs))
    assert calls() == path


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, FUSED) for name in ("swish", "gelu", "gelu_new", "gelu_pytorch_tanh")),
        *((name, FUSED) for name in ("quick_gelu", "relu")),
        *((name, ON_GROUPED_GEMM) for name in ("gelu_10", "relu2", "leaky_relu")),
    ],
    ids=str,
)
@families("mixtral", "nemotron_h")
def test_the_activation_decides_the_path(family, name, path, calls):
    experts = tiny_experts(family)
    experts.act_fn = transformers.activations.ACT2FN[name]
    assert_takes(path, experts, calls)


@families("bailing_hybrid", "step3p7")
def test_a_layer_without_its_familys_late_limit_is_fused(family, calls):
    experts = tiny_experts(family)
    experts.limit = None
    assert_takes(FUSED, experts, calls)


@pytest.mark.parametrize("where", ["subclass", "wrapper", "instance"])
@families("gpt_oss")
def test_a_users_own_gate_is_applied(family, where, calls, monkeypatch):
    experts, inputs = tiny_experts(family), routed_tokens()
    kind, stock = type(experts), type(experts)._apply_gate
    doubled = copy.deepcopy(experts)
    doubled.down_proj.data *= 2

    def gate(self, rows):
        return 2 * stock(self, rows)

    expected = run_experts(doubled, "eager", *inputs)["out"]
    if where == "subclass":
        experts.__class__ = type(kind.__name__, (kind,), {"_apply_gate": gate})
    elif where == "wrapper":
        monkeypatch.setattr(kind, "_apply_gate", functools.wraps(stock)(gate))
    else:
        experts._apply_gate = functools.partial(gate, experts)
    assert_agree({"out": run_experts(experts, OURS, *inputs)["out"]}, {"out": expected})
    assert calls() == ON_GROUPED_GEMM


def test_a_hook_on_the_activation_still_runs(calls):
    experts = tiny_experts("mixtral")
    experts.act_fn.register_forward_hook(lambda module, inputs, out: -out)
    assert_takes(ON_GROUPED_GEMM, experts, calls)


def test_float64_experts_take_float32_routing_weights():
    experts, (x, ids, weights) = tiny_experts("mixtral").double(), routed_tokens()
    inputs = x.double(), ids, weights
    assert_agree(run_experts(experts, OURS, *inputs), run_experts(experts, "eager", *inputs))


@families(*LAYOUTS)
def test_sentinels_give_no_output_and_no_gradient(family, main_target):
    experts, (x, ids, weights) = tiny_experts(family), routed_tokens()
    skipped = torch.rand(ids.shape) < 0.4
    skipped[0] = True
    expected = run_experts(experts, "eager", x, ids, weights.masked_fill(skipped, 0))
    expected["weights"].masked_fill_(skipped, 0)

    sentinels = torch.tensor([EXPERTS, EXPERTS + 1, 2**40, -1, -3])[torch.randint(5, ids.shape)]
    x[0] = torch.nan
    inputs = x, sentinels.where(skipped, ids), weights.masked_fill(skipped, torch.nan)
    actual = run_experts(experts, OURS, *inputs, device=main_target.device)
    assert_agree(actual, expected)
    assert not actual["weights"].cpu()[skipped].any()
    assert not actual["out"][0].any()
    assert not actual["x"][0].any()


@pytest.mark.parametrize("tokens", [0, 3], ids=["no tokens", "only sentinels"])
@families(*LAYOUTS)
def test_idle_experts_give_zeros(family, tokens):
    x, ids, weights = routed_tokens(tokens)
    actual = run_experts(tiny_experts(family), OURS, x, torch.full_like(ids, EXPERTS), weights)
    assert actual["out"].shape == x.shape
    assert not any(tensor.any() for tensor in actual.values())


@pytest.mark.parametrize(
    ("parameters", "states", "routing", "autocast"),
    [
        ("bfloat16", "bfloat16", "bfloat16", False),
        ("bfloat16", "bfloat16", "float32", False),
        ("float16", "float16", "float32", False),
        ("bfloat16", "float32", "float32", False),
        ("float32", "bfloat16", "float32", False),
        ("float32", "float32", "float32", True),
        ("float32", "bfloat16", "bfloat16", True),
    ],
)
@families("mixtral", "nemotron_h")
def test_mixed_types(family, parameters, states, routing, autocast, main_target):
    experts = tiny_experts(family).to(getattr(torch, parameters))
    x, ids, weights = routed_tokens()
    x, weights = x.to(getattr(torch, states)), weights.to(getattr(torch, routing))
    device = torch.device(main_target.device)
    wrap = torch.autocast(device.type, torch.bfloat16, enabled=autocast)
    actual = run_experts(experts, OURS, x, ids, weights, device=device, wrap=wrap)
    assert actual["out"].dtype == x.dtype

    expected = run_experts(experts.float(), "eager", x.float(), ids, weights.float())
    coarsest = torch.float16 if parameters == "float16" else torch.bfloat16
    assert_agree(actual, expected, ROUNDINGS_IN_EPS * torch.finfo(coarsest).eps)


@pytest.mark.parametrize("fused", [True, False])
def test_sums_over_experts_are_float32(fused):
    experts = tiny_experts("gpt_oss").bfloat16().requires_grad_(False)
    if not fused:
        experts._apply_gate = experts._apply_gate
    experts.config._experts_implementation = OURS
    experts.down_proj.zero_()
    experts.down_proj_bias.fill_(1)
    x, ids, _ = routed_tokens(1)
    out = experts(x.bfloat16(), ids, torch.tensor([[1025.0, 1.0, -1024.0]]))
    assert out.tolist() == [[2.0] * HIDDEN]  # bfloat16 would lose both ones


@families("gpt_oss", "nemotron_h")
def test_same_call_gives_same_bits(family, main_target):
    experts, inputs = tiny_experts(family), routed_tokens(300)
    first, second = (run_experts(experts, OURS, *inputs, device=main_target.device) for _ in "12")
    assert_agree(first, second, tolerance=0)


@families("mixtral", "gpt_oss", "ergo")
def test_one_compiled_graph_serves_any_routing(family, calls):
    def compiled(experts):
        return torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")

    torch.compiler.reset()
    experts = tiny_experts(family)
    for tokens, stance in (19, "default"), (11, "fail_on_recompile"):
        inputs = routed_tokens(tokens)
        with torch.compiler.set_stance(stance):
            actual = run_experts(experts, OURS, *inputs, wrap=compiled)
        assert_agree(actual, run_experts(experts, "eager", *inputs))
        assert calls() == path_of(family)


@families("mixtral", "nemotron_h")
def test_mismatched_routing_is_refused(family):
    experts, (x, ids, weights) = tiny_experts(family), routed_tokens()
    with pytest.raises(ValueError, match="expert_ids must have"):
        run_experts(experts, OURS, x, ids[1:], weights[1:])
    with pytest.raises(ValueError, match="expert_weights must have"):
        run_experts(experts, OURS, x, ids, weights[:, :1])


@pytest.mark.parametrize(
    "installed", [None, SimpleNamespace(__version__="5.6.2")], ids=["missing", "too old"]
)
def test_import_error_says_what_to_install(installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", installed)
    monkeypatch.delitem(sys.modules, INTEGRATION)
    with pytest.raises(ImportError, match=r'pip install "transformers>=5\.17"'):
        importlib.import_module(INTEGRATION)
