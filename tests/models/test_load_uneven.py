"""Checkpoints whose modules differ from each other, or from what the family usually publishes."""

import copy
import io
import json
import re

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

import transformers
from support import publisher
from support.models import MODEL_SIZES, MODELS, TOKENS, assert_agree, families
from support.published import FP8, GPTQ, MODELOPT, assert_loads_as_decoded, model_of, stock_of
from support.publisher import edit_json, publish, write_weights
from support.quantized import packed_names

from onednn_ops import dequantize, load, save

STACK = "model.layers.1.mlp.experts.gate_up_proj"
V4_NAMES = {"scale_name": lambda name: name.removesuffix("weight") + "scale"}
FACTORED = {"act_order": GPTQ | {"desc_act": True, "group_size": 16}, "two_tensor_scales": MODELOPT}
each_factored = pytest.mark.parametrize("settings", FACTORED.values(), ids=FACTORED)


def but_for(pattern, changes, scheme=publisher.gptq):
    def encode(name, shape, settings):
        return scheme(name, shape, settings | (changes if re.search(pattern, name) else {}))

    return encode


@pytest.mark.parametrize("odd", ["self_attn", r"experts\.0\.gate", r"experts\.3\.", r"\.up_proj"])
@pytest.mark.parametrize(
    "changes", [{"group_size": 16}, {"group_size": -1}, {"bits": 8}, {"desc_act": True}], ids=str
)
def test_some_projections_have_settings_of_their_own(odd, changes, tmp_path):
    source = model_of("qwen3_moe", 64)
    _, decoded = publish(source, tmp_path, GPTQ, encode=but_for(odd, changes))
    model = assert_loads_as_decoded(tmp_path, source, decoded)
    assert len(packed_names(model)) == 12
    is_wider = "bits" in changes and odd != "self_attn"
    assert model.get_parameter(STACK).format == ("uint8" if is_wider else "int4")


def test_a_short_last_group_that_two_sizes_fit_is_refused_without_its_indices(tmp_path):
    source, settings = model_of("qwen3_moe"), GPTQ | {"dynamic": {"+:x": {"group_size": 40}}}
    tensors, decoded = publish(source, tmp_path, settings)
    assert_loads_as_decoded(tmp_path, source, decoded)
    write_weights(tmp_path, {name: t for name, t in tensors.items() if "g_idx" not in name})
    with pytest.raises(
        ValueError, match=r"has 2 scales for \d+ weights, and blocks of \[32, 40\] all fit"
    ):
        load(tmp_path)


@pytest.mark.parametrize("left", [r"experts\.0\.", r"experts\.2\.up", "gate_proj"])
def test_floats_among_packed_experts_expand_their_stack_alone(left, tmp_path, caplog):
    source = model_of("qwen3_moe")
    only = rf"^(?!.*layers\.1\..*{left}).*_proj\.weight$"
    model = assert_loads_as_decoded(tmp_path, source, publish(source, tmp_path, GPTQ, only=only)[1])
    assert f"expanded {STACK} to floats, as the file has part of it in floats" in caplog.text
    assert STACK.replace(".1.", ".0.") in packed_names(model)


@families("deepseek_v4")
def test_deepseek_v4(family, tmp_path):
    def encode(name, shape, settings):
        is_expert = re.search(r"experts\.\d", name)
        return (publisher.deepseek_fp4 if is_expert else publisher.fp8)(
            name, shape, settings | V4_NAMES
        )

    sizes = dict.fromkeys(["moe_intermediate_size", "head_dim", "q_lora_rank", "o_lora_rank"], 32)
    sizes |= {
        "num_hidden_layers": 2,
        "n_routed_experts": 4,
        "o_groups": 2,
        "num_key_value_heads": 1,
    }
    config = transformers.AutoConfig.for_model(family, **MODEL_SIZES | sizes)
    source = transformers.AutoModelForCausalLM.from_config(config)
    only, settings = r"\.(w\d|wq_.|wo_.|attn\.wkv)\.weight$", FP8 | {"scales": "float8_e8m0fnu"}
    tensors, decoded = publish(source, tmp_path, settings, only=only, encode=encode)
    assert any(name.endswith("layers.0.ffn.experts.0.w1.scale") for name in tensors)
    layer = assert_loads_as_decoded(tmp_path, source, decoded).model.layers[0]
    assert (layer.mlp.experts.down_proj.format, layer.self_attn.q_a_proj.weight.format) == (
        "mxfp4",
        "fp8",
    )


def test_an_fp8_expert_among_fp4_ones_expands_their_stack(tmp_path, caplog):
    def encode(name, shape, settings):
        if re.search(r"experts\.\d", name) and "layers.1.mlp.experts.2.up" not in name:
            return publisher.deepseek_fp4(name, shape, settings)
        return publisher.fp8(name, shape, settings | V4_NAMES)

    source, settings = model_of("deepseek_v3", 32), FP8 | {"scales": "float8_e8m0fnu"}
    _, decoded = publish(source, tmp_path, settings, encode=encode)
    model = assert_loads_as_decoded(tmp_path, source, decoded)
    assert model.model.layers[0].mlp.experts.gate_up_proj.format == "mxfp4"
    assert f"expanded {STACK} to floats, as no one format holds all its parts" in caplog.text


def test_fp8_experts_that_are_stacked_as_their_transposed_module_has_them(tmp_path):
    source = model_of("gpt_oss")
    _, decoded = publish(source, tmp_path, FP8, only=r"experts\.\w+_proj$")
    assert len(packed_names(assert_loads_as_decoded(tmp_path, source, decoded))) == 4


@families("qwen3_vl_moe")
@pytest.mark.parametrize("published_flipped", [False, True])
def test_fp8_experts_that_transformers_would_transpose(family, published_flipped, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = MODEL_SIZES | MODELS["qwen3_moe"] | {"head_dim": 16, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    source = transformers.AutoModelForImageTextToText.from_config(config)

    def before(floats):
        stacks = {name: source.get_parameter(name) for name in floats if ".experts." in name}
        return floats | {name: t.mT if published_flipped else t for name, t in stacks.items()}

    _, decoded = publish(source, tmp_path, FP8, only=r"experts\.\w+_proj$", before=before)
    assert len(packed_names(assert_loads_as_decoded(tmp_path, source, decoded))) == 4


@pytest.mark.parametrize("settings", [GPTQ, *FACTORED.values()], ids=["gptq", *FACTORED])
@pytest.mark.parametrize("only", [r"experts\.\d", r"experts\.\d+\.down"])
def test_llama_4s_experts_as_linear_layers(only, settings, tmp_path, monkeypatch):
    sizes = MODEL_SIZES | {"num_hidden_layers": 1, "num_local_experts": 3, "head_dim": 16}
    config = transformers.Llama4TextConfig(**sizes, intermediate_size=32, intermediate_size_mlp=32)
    source, stack = transformers.Llama4ForCausalLM(config), "model.layers.0.feed_forward.experts"

    def before(floats):
        gate, up = floats.pop(f"{stack}.gate_up_proj").mT.chunk(2, 1)
        stacks = {"gate": gate, "up": up, "down": floats.pop(f"{stack}.down_proj").mT}
        return floats | {
            f"{stack}.{e}.{n}_proj.weight": t[e] for n, t in stacks.items() for e in range(3)
        }

    _, decoded = publish(source, tmp_path, settings, only=only, before=before)
    gate, up, down = (
        torch.stack([decoded.pop(f"{stack}.{e}.{name}_proj.weight") for e in range(3)]).mT
        for name in ("gate", "up", "down")
    )
    decoded |= {f"{stack}.gate_up_proj": torch.cat([gate, up], 2), f"{stack}.down_proj": down}
    model = assert_loads_as_decoded(tmp_path, source, decoded)
    assert f"{stack}.down_proj" in packed_names(model)

    assert load(tmp_path, dtype=torch.bfloat16)(TOKENS).logits.isfinite().all()
    monkeypatch.delattr("onednn_ops.nn._factored.Factored.dequantize")  # they stay packed
    got, want = adapted_step(model), adapted_step(stock_of(source, decoded))
    assert_agree(got, {name: want[name] for name in got})


def test_gpt_2s_layers_hold_the_transpose_of_what_gptq_stores(tmp_path):
    def encode(name, shape, settings):
        tensors, values = publisher.gptq(name, shape[::-1], settings)
        return {key: t for key, t in tensors.items() if "bias" not in key}, values.T

    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    source = transformers.GPT2LMHeadModel(config)
    _, decoded = publish(source, tmp_path, GPTQ, only=r"\.c_\w+\.weight", encode=encode)
    assert_loads_as_decoded(tmp_path, source, decoded)


def test_modelopts_settings_may_have_a_file_of_their_own(tmp_path):
    source = model_of("mixtral")
    _, decoded = publish(source, tmp_path, MODELOPT)
    edit_json(tmp_path / "config.json", quantization_config=None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert packed_names(assert_loads_as_decoded(tmp_path, source, decoded))


def adapted_step(model, call=None):
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    result = (model if call is None else call)(tokens, labels=tokens, use_cache=False)
    result.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"logits": result.logits.detach(), **gradients}


@each_factored
def test_adapters_train_over_weights_with_a_factor(main_target, settings, tmp_path, monkeypatch):
    peft, source, models = pytest.importorskip("peft"), model_of("qwen3_moe"), []
    _, decoded = publish(source, tmp_path, settings)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}
    for model in load(tmp_path), stock_of(source, decoded):
        torch.manual_seed(1)
        models.append(
            peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **targets))
        )
    monkeypatch.delattr("onednn_ops.nn._factored.Factored.dequantize")  # they stay packed
    assert_agree(adapted_step(models[0].to(main_target.device)), adapted_step(models[1]))


@each_factored
def test_weights_with_a_factor_are_compiled_copied_and_expanded(settings, tmp_path):
    publish(model_of("qwen3_moe"), tmp_path, settings)
    model = load(tmp_path)
    assert model.get_parameter(STACK).encoding.is_factored
    want = adapted_step(model)
    torch.compiler.reset()
    assert_agree(
        adapted_step(model, torch.compile(model, fullgraph=True, backend="aot_eager")), want
    )

    twin, file = copy.deepcopy(model).to_empty(device="cpu"), io.BytesIO()
    torch.save(model.state_dict(), file)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    weight = model.get_parameter(STACK)
    assert torch.equal(twin.get_parameter(STACK), weight)
    assert torch.equal(weight[1:3], weight.dequantize()[1:3])
    with pytest.raises(RuntimeError, match="cannot be requantized in place"):
        weight.data.mul_(2)
    assert_agree({"logits": dequantize(model)(TOKENS).logits}, {"logits": want["logits"]})


def test_a_stored_order_that_is_no_permutation_is_refused(tmp_path):
    import safetensors.torch

    publish(model_of("qwen3_moe"), tmp_path, FACTORED["act_order"])
    save(load(tmp_path), tmp_path)
    with safetensors.safe_open(path := tmp_path / "model.safetensors", "pt") as file:
        tensors, metadata = safetensors.torch.load(path.read_bytes()), file.metadata()
    tensors[f"{STACK}.factor"][0, 0, 0] = 10**6
    safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=r"model\.safetensors: a factor .* nor orders its columns"):
        load(tmp_path)
