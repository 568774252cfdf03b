"""Whole models under torch.compile, with Inductor and with our backend, and under torch.export."""

import copy
import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from support.docs import run_examples
from torch import nn
from torch._dynamo.utils import counters
from torch.export import Dim

import onednn_ops
from onednn_ops import Eltwise, Gate
from onednn_ops._compile.rewrites import rewrite


@pytest.fixture
def ran(monkeypatch, capsys):
    """Counts the operators that have run since it was last called."""
    torch.compiler.reset()
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    return lambda: Counter(re.findall(r"^onednn_ops,(\w+),cpu,", capsys.readouterr().err, re.M))


class Ours(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = onednn_ops.nn.InnerProduct((4, 2), 16)
        self.prelu = onednn_ops.nn.PReLU(16)
        self.linear = onednn_ops.nn.Linear(16, 16, activation=Eltwise("swish", 1.702))
        self.moe = onednn_ops.nn.MoE(16, 8, 6, 2, bias=True, gate=Gate(True, 7.0, 1.0))
        self.grouped = onednn_ops.nn.GroupedLinear(2, 16, 16)

    def forward(self, x, offsets):
        x = self.linear(self.prelu(self.first(x)))
        routing = self.moe.route(x)
        return self.grouped(x + self.moe(x, routing), offsets) + self.moe.balancing_loss(routing)


def our_inputs(tokens):
    return torch.randn(tokens, 4, 2), torch.randint(tokens + 1, (2,)).sort().values


OUR_FORWARD = Counter(inner_product=1, prelu=1, linear=2, route=1, moe=1, grouped_gemm=1)


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(
            nn.Linear(16, 24), nn.LeakyReLU(0.2), nn.Linear(24, 16), nn.Dropout(0.0)
        )
        self.prelu = nn.PReLU(16)

    def forward(self, x):
        return self.prelu(x + self.block(x))


def step(model, *inputs):
    out = model(*inputs)
    out = getattr(out, "logits", out)
    if not torch.is_grad_enabled():
        return out
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()))


def assert_one_graph_serves(model, make_inputs, ran, oracle=None, **options):
    """Gives the operators of one compiled step, which are the same for every token count."""
    compiled, counts = torch.compile(model, fullgraph=True, dynamic=True, **options), []
    for tokens in 13, 2, 16, 40:
        inputs = make_inputs(tokens)
        want = step(oracle or model, *inputs)
        ran()
        with torch.compiler.set_stance("fail_on_recompile" if counts else "default"):
            got = step(compiled, *inputs)
        counts.append(ran())
        torch.testing.assert_close(got, want)
    assert counts == counts[:1] * 4
    return counts[0]


def rewrites_alone(module, inputs):
    rewrite(module)
    return torch._dynamo.lookup_backend("aot_eager")(module, inputs)


@pytest.mark.slow
def test_our_modules_train_under_inductor(ran):
    counts = assert_one_graph_serves(Ours(), our_inputs, ran)
    assert counts >= OUR_FORWARD + Counter(moe_backward=1, prelu_backward=1, linear_backward=1)


@pytest.mark.parametrize("training", [False, True])
def test_the_backend_runs_a_stock_model_on_our_operators(ran, training):
    with torch.set_grad_enabled(training):
        counts = assert_one_graph_serves(
            Stock(), lambda tokens: [torch.randn(tokens, 16)], ran, backend="onednn_ops"
        )
    backward = Counter(linear_backward=2, prelu_backward=1) if training else Counter()
    assert counts == Counter(linear=2, prelu=1) + backward


def test_the_backend_is_found_without_an_import():
    script = (
        "import sys, torch; torch.compile(abs, backend='onednn_ops');"
        "assert 'onednn_ops' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_options_reach_inductor(ran):
    def compiled(**options):
        return torch.compile(nn.Linear(4, 4), backend="onednn_ops", **options)(torch.ones(3, 4))

    graphs = []
    compiled(mode="max-autotune-no-cudagraphs")
    assert ran() == Counter(linear=1)
    compiled(options={"post_grad_custom_post_pass": graphs.append, "fx_graph_cache": False})
    assert "onednn_ops._dense" in str(graphs[0])
    with pytest.raises(RuntimeError, match="no_such_option"):
        compiled(options={"no_such_option": True})


def language_model(experts):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    import onednn_ops.integrations.transformers  # noqa: F401

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=64,
        hidden_size=32,
        moe_intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=6,
        num_experts_per_tok=2,
        initializer_range=0.1,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=experts)


def text(tokens):
    return [torch.randint(64, (1, tokens))]


@pytest.mark.slow
def test_a_transformers_model_with_our_experts_trains_in_one_graph(ran):
    model, oracle = language_model("onednn_ops"), language_model("eager")
    counts = assert_one_graph_serves(model, text, ran, oracle, backend="aot_eager")
    assert counts == Counter(moe=1, moe_backward=1)


@pytest.mark.slow
@torch.no_grad()
def test_a_stock_transformers_model_is_rewritten(ran):
    model, oracle = language_model("grouped_mm").eval(), language_model("eager").eval()
    counts = assert_one_graph_serves(model, text, ran, oracle, backend=rewrites_alone)
    assert counts == Counter(linear=6, grouped_mm=2)  # attention's four, the router and the head


LOAD_AND_RUN = """
import sys, torch, onednn_ops
for name in "whole", "decomposed":
    program = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()
    for inputs, want in torch.load(f"{sys.argv[1]}/cases.pt"):
        torch.testing.assert_close(program(*inputs), want)
"""


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_loads_and_trains(ran, tmp_path, strict):
    model, shapes = Ours(), [{0: Dim("tokens")}, None]
    program = torch.export.export(model, our_inputs(9), dynamic_shapes=shapes, strict=strict)
    # Only public operators are promised to later releases.
    used = set(re.findall(r"torch\.ops\.onednn_ops\.(\w+)", program.graph_module.code))
    assert used == OUR_FORWARD.keys()
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    for tokens in 2, 33:
        inputs = our_inputs(tokens)
        want = step(copy.deepcopy(model), *inputs)
        ran()
        torch.testing.assert_close(step(loaded, *inputs), want, atol=0, rtol=0)
        assert ran() >= OUR_FORWARD


@pytest.mark.slow
@torch.no_grad()
def test_an_exported_program_runs_in_another_process(tmp_path):
    model, shapes = Ours(), [{0: Dim("tokens")}, None]
    program = torch.export.export(model, our_inputs(9), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "whole.pt2")
    torch.export.save(program.run_decompositions(), tmp_path / "decomposed.pt2")
    cases = [(inputs, model(*inputs)) for inputs in map(our_inputs, (2, 33))]
    torch.save(cases, tmp_path / "cases.pt")
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, tmp_path], check=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "onednn_ops"])
@torch.no_grad()
def test_the_cache_on_disk_serves_one_release(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    linear = onednn_ops.linear if backend == "inductor" else nn.functional.linear

    def hits(release):
        monkeypatch.setattr("onednn_ops._runtime.compile_cache._digest_of_sources", lambda: release)
        torch._dynamo.reset()
        counters.clear()
        with torch.compiler.config.patch(cache_key_tag="the user's"):
            torch.compile(lambda x: linear(x, x), backend=backend)(torch.ones(4, 4))
            assert torch.compiler.config.cache_key_tag.startswith("the user's")
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits(release) for release in ("old", "old", "new")] == [0, 1, 0]


@pytest.mark.slow
def test_the_manuals_examples(ran, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("compiling.md")["y"].shape == (3, 64)
    assert ran() == Counter(linear=3, linear_backward=2, route=1, moe=1)


@pytest.mark.slow
def test_an_aotinductor_package_loads_though_its_arguments_are_infinite(tmp_path):
    """A gate without a limit has an infinite one."""
    layer, x = onednn_ops.nn.MoE(32, 32, 4, 2).eval(), torch.randn(8, 32)
    with torch.no_grad():
        exported, path = torch.export.export(layer, (x,)), str(tmp_path / "layer.pt2")
        torch._inductor.aoti_compile_and_package(exported, package_path=path)
        torch.testing.assert_close(torch._inductor.aoti_load_package(path)(x), layer(x))
