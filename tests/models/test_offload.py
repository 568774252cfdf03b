"""`offload` against the resident model: on each GPU, and behind the stand-in for torch.xpu."""

import copy
import io
import json
import re
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import (
    LAYOUTS,
    OUTSIDE_THE_INTERFACE,
    VOCABULARY,
    assert_agree,
    families,
    tiny_model,
)
from virtual_card import HAS_XPU

from onednn_ops import dequantize, load, nn, offload, optimize, save
from onednn_ops._models.offloading import budget
from onednn_ops._models.offloading.slots import Slots
from onednn_ops._runtime.program import Program

DEPTH = 5
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]

if HAS_XPU:

    def attention(*tensors, attn_mask, own=torch.nn.functional.scaled_dot_product_attention, **how):
        """The stand-in has none."""
        mask = None if attn_mask is None else attn_mask.cpu()
        return own(*(t.cpu() for t in tensors), attn_mask=mask, **how).to(tensors[0].device)

    @pytest.fixture
    def xpu(monkeypatch):
        monkeypatch.setenv("ONEDNN_OPS_BACKEND", "reference")  # the virtual card is slow
        monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", attention)
        return "xpu"

    @pytest.fixture
    def gpu(xpu):
        return xpu
else:

    @pytest.fixture(
        params=[name for name in ("cuda", "xpu") if getattr(torch, name).is_available()]
    )
    def gpu(request):
        return request.param


def tokens(count, device):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(VOCABULARY, (1, count), generator=generator).to(device)


def deep_model(family="qwen3_moe", weights="int4", **settings):
    depth = {"num_hidden_layers": DEPTH}
    if family == "nemotron_h":
        depth = {"layers_block_type": ["attention", *["moe"] * DEPTH]}
    return optimize(tiny_model(family, **depth | settings), weights=weights)


def least_for(model, device):
    with pytest.raises(ValueError, match="needs at least") as refusal:
        offload(model, device, memory=0)
    return int(re.search(r"\((\d+) bytes\)", str(refusal.value))[1])


def both(model, gpu):
    """The model with all its experts offloaded, and a resident copy."""
    resident = copy.deepcopy(model).to(gpu)
    assert offload(model, gpu, memory=least_for(model, gpu)) is model
    assert on_host(model)
    return model, resident


def on_host(model):
    return {name for name, parameter in model.named_parameters() if parameter.is_cpu}


@torch.no_grad()
def logits(model, count=19):
    return {"logits": model(tokens(count, model.device), use_cache=False).logits}


def step(model, count=19):
    model.zero_grad()
    batch = tokens(count, model.device)
    model(batch, labels=batch, use_cache=False).loss.backward()
    # The embedding's gradient has come through all. The terms of the attention's nearly cancel.
    named = [(n, p.grad) for n, p in model.named_parameters() if re.search("embed|expert|lora", n)]
    return {name: gradient for name, gradient in named if gradient is not None}


def adapted(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, init_lora_weights=False, target_modules=["o_proj"], target_parameters=EXPERTS
    )
    return peft.get_peft_model(model, config)


@pytest.fixture
def work(monkeypatch):
    """The layers that were copied whole, and the devices on which our operators ran."""
    copied, devices, fill, execute = [], [], Slots._fill, Program.execute
    monkeypatch.setattr(Slots, "_fill", lambda s, x: (copied.append(x.index), fill(s, x)))
    monkeypatch.setattr(
        Program,
        "execute",
        lambda p, *rest: (devices.append(p.buffers.device), execute(p, *rest))[1],
    )
    return copied, devices


@families(*LAYOUTS[:4])
@pytest.mark.parametrize("weights", [None, "int4"])
def test_results_and_gradients_are_the_resident_models(family, weights, gpu):
    model, resident = both(deep_model(family, weights), gpu)
    for count in 19, 2:
        assert_agree(logits(model, count), logits(resident, count))
        assert_agree(step(model, count), step(resident, count))


@pytest.mark.parametrize("family", OUTSIDE_THE_INTERFACE)
def test_experts_outside_transformers_interface(family, gpu):
    model, resident = both(deep_model(family), gpu)
    for count in 19, 2:
        assert_agree(step(model, count), step(resident, count))


def test_a_few_tokens_stay_on_the_cpu_and_more_copy_each_layer_once(gpu, work):
    model, (copied, devices) = both(deep_model(), gpu)[0], work
    devices.clear()
    logits(model, 4)
    assert (copied, devices.count(torch.device("cpu"))) == ([], DEPTH)
    devices.clear()
    logits(model, 5)
    assert copied == [0, 1, 2, 3, 4]
    assert torch.device("cpu") not in devices


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_adapters_train_with_one_copy_each_way(reentrant, gpu, work):
    model, resident = map(adapted, both(deep_model(), gpu))
    assert not [name for name in on_host(model) if "lora" in name]
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
    got = step(model)
    assert work[0] == [0, 1, 2, 3, 4, 2, 1, 0]
    assert sum("experts" in name for name in got) == 4 * DEPTH
    assert_agree(got, step(resident))


def test_one_token_with_an_adapter_copies_only_its_experts(gpu, work):
    model, resident = map(adapted, both(deep_model(), gpu))
    assert_agree(logits(model, 1), logits(resident, 1))
    assert not work[0]
    assert_agree(step(model, 2), step(resident, 2))
    assert_agree(logits(model.merge_and_unload()), logits(resident))


def test_trainer_leaves_the_experts_on_the_host(gpu, tmp_path):
    from transformers import Trainer, TrainingArguments

    if HAS_XPU:
        pytest.skip("Trainer seeds the device's generator, which the stand-in lacks")
    pair = list(map(adapted, both(deep_model(), gpu)))
    before = on_host(pair[0])
    data = [{"input_ids": row, "labels": row} for row in tokens(38, "cpu").view(2, 19)]
    losses = []
    for model in pair:
        settings = TrainingArguments(tmp_path, max_steps=3, learning_rate=0.01, report_to=[])
        losses.append(Trainer(model, settings, train_dataset=data).train().training_loss)
    assert on_host(pair[0]) == before
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_saved_adapter_generates_as_on_the_resident_model(gpu, tmp_path):
    if HAS_XPU:
        pytest.skip("safetensors cannot read onto the stand-in")
    base = deep_model()
    adapted(copy.deepcopy(base)).save_pretrained(tmp_path)
    load_adapter = pytest.importorskip("peft").PeftModel.from_pretrained
    pair = [load_adapter(model, tmp_path) for model in both(base, gpu)]
    assert len(on_host(pair[0])) == 2 * DEPTH
    assert torch.equal(*(model.generate(tokens(9, gpu), max_new_tokens=5) for model in pair))


def test_the_benchmark(gpu, tmp_path):
    if HAS_XPU:
        pytest.skip("the stand-in does not count memory")
    pytest.importorskip("peft")
    command = [sys.executable, "-m", "onednn_ops", "bench", "model", "--offload", "--device", gpu]
    sizes = ["--shrink", "2", "--depth", "20", "--tokens", "256", "--memory", "1400MiB"]
    subprocess.run([*command, *sizes, "--json", tmp_path / "rows"], check=True)
    rows = json.loads((tmp_path / "rows").read_text())["rows"]
    assert [row["work"] for row in rows] == ["a token", "a token", "prompt", "LoRA step"]


def test_two_passes_before_one_backward_and_a_checkpoint_around_all(gpu):
    def gradient(model):
        x = torch.linspace(-1, 1, 19 * 32).view(1, 19, 32).to(gpu).requires_grad_()

        def run(x):
            return model.model(inputs_embeds=x, use_cache=False)[0]

        first = torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False)
        loss = (first * run(x.flip(1))).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return {"x": x.grad}

    assert_agree(*map(gradient, both(deep_model(), gpu)))


def test_training_after_inference_mode(gpu):
    model, resident = both(deep_model(), gpu)
    with torch.inference_mode():
        assert_agree(logits(model), logits(resident))
    assert_agree(step(model), step(resident))


def test_weights_that_change_are_seen(gpu):
    pair = both(deep_model(weights=None), gpu)
    for change in (
        lambda model: [p.data.mul_(1.5) for p in model.parameters() if p.dim() == 3],
        lambda model: optimize(model, weights={"experts": "int8"}),
        dequantize,
    ):
        step(pair[0])
        for model in pair:
            change(model)
        assert_agree(*map(logits, pair))
        assert len(on_host(pair[0])) == 2 * DEPTH


def test_moves_copies_and_files(gpu, tmp_path):
    model, resident = both(deep_model(), gpu)
    before, want, file = on_host(model), logits(resident), io.BytesIO()
    torch.save(model.to(gpu), file)
    for same in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert on_host(same) == before
        assert_agree(logits(same), want)
    save(model, tmp_path)
    assert_agree(logits(load(tmp_path)), want)
    assert {p.dtype for p in model.to(gpu, torch.bfloat16).parameters()} == {torch.bfloat16}
    assert on_host(model) == before
    assert not on_host(model.cpu().to(gpu))


def test_more_memory_holds_more_layers(gpu):
    model = deep_model(weights=None)
    want, least = logits(copy.deepcopy(model).to(gpu)), least_for(model, gpu)
    layer = sum(p.nbytes for p in model.model.layers[0].mlp.experts.parameters())
    for more, streamed in (1, 4), (3, 0), (2, 3), (0, 5):
        offload(model, gpu, memory=least + more * layer)
        assert len(on_host(model)) == 2 * streamed
        assert_agree(logits(model), want)
    assert not on_host(offload(model, gpu))


@pytest.mark.parametrize("is_stored_packed", [False, True])
def test_load_puts_each_tensor_in_its_place(is_stored_packed, gpu, tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=DEPTH, tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    optimize(model, weights="int4")
    if is_stored_packed:
        save(model, tmp_path)
    options = {"weights": None if is_stored_packed else "int4", "device": gpu}
    with pytest.raises(ValueError, match=r"^memory is 1KiB, but the model needs") as refusal:
        load(tmp_path, memory="1KiB", **options)
    loaded = load(tmp_path, memory=re.search(r"least (\S+)", str(refusal.value))[1], **options)
    model, resident = both(model, gpu)
    assert on_host(loaded) == on_host(model)
    assert_agree(logits(loaded), logits(resident))
    assert not on_host(load(tmp_path, **options))


def test_our_own_layers_and_a_stock_model(gpu):
    layers = torch.nn.Sequential(*(nn.MoE(32, 32, 4, 2, shared_intermediate=8) for _ in range(3)))
    x = torch.randn(3, 7, 32).to(gpu)
    model, resident = both(layers, gpu)
    assert {name.split(".")[1] for name in on_host(model)} == {"experts"}
    for each in model, resident:
        each(x).mul_(2).sum().backward()
    assert_agree(*({n: p.grad for n, p in m.named_parameters()} for m in (model, resident)))
    assert_agree(*map(logits, both(tiny_model("mixtral", num_hidden_layers=DEPTH), gpu)))


def test_load_fetches_no_kernels_from_the_hub(gpu, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    assert not load(tmp_path, device=gpu).use_kernels


def test_compiled(gpu):
    model, resident = both(deep_model(), gpu)
    assert_agree(logits(torch.compile(model, backend="eager")), logits(resident))


def test_the_card_holds_no_more_than_the_budget(gpu):
    if HAS_XPU:
        pytest.skip("the stand-in does not count memory")
    allocated = torch.get_device_module(gpu).memory_allocated
    model, before = deep_model(), allocated()
    least = least_for(model, gpu)
    offload(model, gpu, memory=least)
    assert allocated() - before <= least
    assert all(model.get_parameter(name).is_pinned() for name in on_host(model))


def test_a_slot_is_kept_until_a_busy_card_has_read_it(gpu):
    if HAS_XPU:
        pytest.skip("the stand-in computes at once")
    layers = torch.nn.Sequential(*(nn.MoE(512, 512, 4, 2) for _ in range(DEPTH)))
    model, resident = both(layers.requires_grad_(False), gpu)
    x, same = torch.randn(16384, 512).to(gpu), []
    want = resident(x)
    torch.accelerator.synchronize()

    def run():
        with torch.Stream(gpu):
            same.extend(torch.equal(model(x), want) for _ in range(3))

    threads = [threading.Thread(target=run) for _ in range(2)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert same == [True] * 6


def our_layers(gpu):
    layers = torch.nn.Sequential(*(nn.MoE(32, 32, 4, 2) for _ in range(DEPTH)))
    return *both(layers.requires_grad_(False), gpu), torch.randn(19, 32).to(gpu)


def forward_in_a_thread(model, x, results):
    thread = threading.Thread(target=lambda: results.append(model(x)), daemon=True)
    thread.start()
    return thread


def test_a_forward_pass_waits_for_another_threads_backward_node(gpu, monkeypatch):
    model, resident, x = our_layers(gpu)
    claim, threads, results = Slots.claim, [], []

    def claim_and_intrude(slots, staging):
        claim(slots, staging)
        if staging.index == 2:  # a whole pass leaves another layer in its slot
            threads.append(forward_in_a_thread(model, x, results))
            threads[-1].join(2)

    def gradient(layers):
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(layers(leaf), leaf, x)[0]

    monkeypatch.setattr(Slots, "claim", claim_and_intrude)
    assert torch.equal(gradient(model), gradient(resident))
    for thread in threads:
        thread.join(60)
    assert len(results) == len(threads) > 0
    assert all(torch.equal(result, resident(x)) for result in results)


def test_a_failed_backward_pass_does_not_hold_up_other_threads(gpu, monkeypatch):
    model, resident, x = our_layers(gpu)
    claim, results = Slots.claim, []
    loss = model(x.clone().requires_grad_()).sum()
    monkeypatch.setattr(Slots, "claim", lambda *args: (claim(*args), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    forward_in_a_thread(model, x, results).join(60)
    assert torch.equal(*results, resident(x))


def test_a_static_cache(gpu):
    if HAS_XPU:
        pytest.skip("the stand-in cannot be compiled for")
    options = {"max_new_tokens": 5, "cache_implementation": "static"}
    model, resident = both(deep_model(), gpu)
    want = resident.generate(tokens(9, gpu), max_new_tokens=5)
    assert torch.equal(model.generate(tokens(9, gpu), **options), want)


@given(st.lists(st.integers(1, 100), max_size=12), st.integers(0, 1200))
def test_the_streamed_layers_fit_and_are_evenly_spaced(sizes, more):
    room = min(sum(sizes), 2 * max(sizes, default=0)) + more
    chosen = budget.spread(sizes, room)
    streamed = [sizes[index] for index in chosen]
    assert sum(sizes) - sum(streamed) + 2 * max(streamed, default=0) <= room
    assert bool(chosen) == (sum(sizes) > room)
    gaps = [b - a for a, b in zip([-1, *chosen], chosen, strict=False)]
    assert max(gaps, default=0) - min(gaps, default=0) <= 1


@pytest.mark.parametrize(
    ("text", "size"),
    [("10GiB", 10 << 30), (" 1.5 gb", 15 * 10**8), ("7B", 7), (3e9, 3 * 10**9), (5, 5)],
)
def test_sizes(text, size):
    assert budget.parse(text) == size


@pytest.mark.parametrize("memory", ["10", "ten GiB", -1, float("nan"), True, [1]], ids=str)
def test_a_bad_budget(memory):
    with pytest.raises((TypeError, ValueError), match=r"^memory must be"):
        offload(torch.nn.Linear(2, 2), "cpu", memory=memory)


def test_refusals_and_the_cpu_as_the_device(tmp_path):
    model = deep_model()
    want, least = logits(model), least_for(model, "cpu")
    with pytest.raises(ValueError, match=rf"\({least} bytes\) on cpu"):
        offload(model, "cpu", memory=least - 1)
    for device in "xpu:9", "disk", "meta":
        with pytest.raises(ValueError, match=r"^device "):
            offload(model, device)
    assert torch.equal(logits(offload(model, "cpu", memory=least))["logits"], want["logits"])
    with pytest.raises(ValueError, match="weight is on the meta device"):
        offload(torch.nn.Linear(2, 2, device="meta"), "cpu")
    with pytest.raises(ValueError, match="pass device too"):
        load(tmp_path, memory="1GiB")
