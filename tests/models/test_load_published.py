import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

import transformers
from support.models import MODELS, TOKENS, families, tiny_model
from support.published import AWQ, FP8, GPTQ, MODELOPT, MXFP4, assert_loads_as_decoded, model_of
from support.publisher import edit_json, publish, random_bits, write_weights
from support.quantized import packed_names

from onednn_ops import load, nn, save
from onednn_ops._models.checkpoints import decoders, files, layouts, schemes

AUTO_ROUND, COMPRESSED = {"quant_method": "auto-round"}, {"quant_method": "compressed-tensors"}
EXPERT = "model.layers.1.mlp.experts.2.up_proj"


@pytest.mark.parametrize(
    ("family", "settings", "intermediate", "shards"),
    [
        ("gpt_oss", MXFP4, 96, 1),
        ("gpt_oss", MXFP4, 32, 3),
        ("qwen3_moe", FP8, 48, 3),
        ("qwen3_moe", FP8 | {"scales": "bfloat16"}, 40, 1),  # gate ends inside a block
        ("qwen3_moe", FP8 | {"weight_block_size": [128, 128]}, 48, 1),
        ("deepseek_v3", FP8 | {"scales": "float8_e8m0fnu"}, 48, 2),
        ("qwen3_moe", GPTQ, 48, 3),  # a short last group
        ("mixtral", GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}, 48, 1),
        ("qwen3_moe", AWQ, 48, 1),
        ("mixtral", AWQ, 32, 3),
        ("qwen3_moe", {"quant_method": "fp8"}, 48, 1),
        ("deepseek_v3", FP8 | {"weight_block_size": [1, 32], "scales": "float8_e8m0fnu"}, 64, 1),
        ("qwen3_moe", GPTQ | {"bits": 8}, 48, 1),
        ("qwen3_moe", GPTQ | {"autoround_version": "0.16.1"}, 64, 1),  # zero points of 16
        ("qwen3_moe", GPTQ | {"desc_act": True, "static_groups": True}, 64, 1),
        ("qwen3_moe", GPTQ | {"desc_act": True, "group_size": -1}, 64, 1),
        ("qwen3_moe", GPTQ | {"desc_act": True}, 48, 2),
        ("mixtral", GPTQ | {"desc_act": True, "bits": 8, "group_size": 16}, 48, 1),
        ("qwen3_moe", MODELOPT, 48, 1),
    ],
)
def test_stays_packed_and_equals_the_decoder(family, settings, intermediate, shards, tmp_path):
    source = model_of(family, intermediate)
    _, decoded = publish(source, tmp_path, settings, shards)
    model = assert_loads_as_decoded(tmp_path, source, decoded)
    wanted = r"experts\.\w+_proj$" + ("" if settings is MXFP4 else r"|_proj\w*\.weight$")
    assert packed_names(model) == {name for name in source.state_dict() if re.search(wanted, name)}
    assert isinstance(model.lm_head, nn.Linear)
    assert not model.training

    save(model, tmp_path)
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert torch.equal(load(tmp_path)(TOKENS).logits, model(TOKENS).logits)


def test_the_mxfp4_decoder_agrees_with_that_of_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, decoded = publish(model_of("gpt_oss", 32), tmp_path, MXFP4)
    name = "model.layers.0.mlp.experts.down_proj"
    theirs = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    assert torch.equal(theirs.float().cpu(), decoded[name])


def test_what_has_no_quantized_form_is_expanded(tmp_path, caplog):
    source = model_of("qwen3_moe")
    _, decoded = publish(source, tmp_path, FP8, only=r"(mlp\.gate|down_proj)\.weight")
    model = assert_loads_as_decoded(tmp_path, source, decoded)
    assert packed_names(model) == {f"model.layers.{i}.mlp.experts.down_proj" for i in range(2)}
    assert "expanded model.layers.0.mlp.gate.weight to floats" in caplog.text


def test_an_older_gptq_folder(tmp_path):
    source = model_of("qwen3_moe", attention_bias=True, tie_word_embeddings=True)
    torch.nn.init.normal_(source.model.layers[0].self_attn.q_proj.bias)
    tensors, decoded = publish(source, tmp_path, GPTQ)
    write_weights(tmp_path, {name: t for name, t in tensors.items() if "g_idx" not in name})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    edit_json(tmp_path / "config.json", quantization_config=None, dtype=None)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', "utf-8-sig")
    model = assert_loads_as_decoded(tmp_path, source, decoded)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("quantizer", "layout", "word"),
    [
        (["gptqmodel:2.2.0"], "gptq", 0xF0F8EFF0 - 0x11111111),
        ("gptqmodel:0.9.0", "gptq", 0xF0F8EFF0 - 0x11111111),
        (["optimum:1.24.0", "gptqmodel:7.3.4-dev"], "gptq", 0xF0F8EFF0 - 0x11111111),
        (["gptqmodel:7.10.0"], "gptq", 0xEFE7DEEF),
        (None, "gptq", 0xEFE7DEEF),
        ("0.9.2", "auto_round:auto_gptq", 0xF0F8EFF0 - 0x11111111),
        ("0.9.2", "auto_round:gptqmodel", 0xF0F8EFF0),
        ("0.16.1", "auto_round", 0xF0F8EFF0),
        (["gptqmodel:2.2.0"], "gptq_v2", 0xF0F8EFF0),
    ],
)
def test_a_gptq_zero_point_of_0_leaves_its_neighbour_alone(quantizer, layout, word):
    settings = GPTQ | {"checkpoint_format": layout, "meta": {"quantizer": quantizer}}
    if layout.startswith("auto_round"):
        settings = {
            "quant_method": "auto-round",
            "packing_format": layout,
            "autoround_version": quantizer,
        }
    tensors = files.InMemory(
        {
            "w.qweight": torch.zeros(4, 8, dtype=torch.int32),
            "w.qzeros": torch.tensor([[word - 2**32]], dtype=torch.int32),
            "w.scales": torch.ones(1, 8).half(),
        }
    )
    stored = decoders.Stored(
        tensors, layouts.WORDS.names(tensors, "w.weight"), schemes.scheme_for(settings).hints
    )
    assert decoders.gptq_or_awq(stored).zero_point.flatten().tolist() == [
        0,
        15,
        15,
        14,
        8,
        15,
        0,
        15,
    ]


def test_generation_settings_may_be_in_the_models_configuration(tmp_path):
    model_of("mixtral").save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", num_beams=3, repetition_penalty=1.5)
    settings = load(tmp_path).generation_config
    assert (settings.num_beams, settings.repetition_penalty) == (3, 1.5)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert settings.to_diff_dict() == stock.generation_config.to_diff_dict()


def test_a_float_checkpoint_comes_optimized(tmp_path):
    source = model_of("mixtral").bfloat16()
    source.generation_config.max_new_tokens = 7
    source.save_pretrained(tmp_path, max_shard_size="100KB")
    model = load(str(tmp_path))
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert isinstance(model.lm_head, nn.Linear)
    assert model.generation_config.max_new_tokens == 7


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "unknown quant_method 'bitsandbytes'"),
        (GPTQ | {"bits": 3}, "bits=3 cannot be read, only 4 or 8"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": "2"}}}, "bits=2"),
        (AWQ | {"bits": 8}, "bits=8"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq"),
        (AUTO_ROUND | {"packing_format": "auto_round:fake"}, "packing_format='auto_round:fake'"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "data_type='mx_int'"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": {"apply": [{"location": "input"}]}}, "location='input'"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"group_size": 0}, "above 0"),
        (AWQ | {"version": "gemv"}, "gemv"),
    ],
)
def test_unknown_schemes_are_refused_before_the_weights_are_needed(settings, cause, tmp_path):
    transformers.MixtralConfig().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=settings)
    with pytest.raises(ValueError, match=rf"config\.json: .*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        (GPTQ, {f"{EXPERT}.qweight": None}, f"{EXPERT}.qweight is missing"),
        (GPTQ, {f"{EXPERT}.scales": None}, f"{EXPERT}.scales is missing"),
        (
            GPTQ,
            {f"{EXPERT}.g_idx": torch.arange(64) % 3},
            "g_idx does not divide 64 weights into 2 equal groups",
        ),
        (GPTQ | {"desc_act": True}, {f"{EXPERT}.g_idx": None}, "g_idx is missing"),
        (GPTQ, {f"{EXPERT}.qzeros": random_bits(torch.int32, 2, 3)}, "only 4 and 8 bits a value"),
        (GPTQ, {f"{EXPERT}.weight": torch.ones(48, 64)}, f"{EXPERT}.weight is there twice"),
        (FP8, {f"{EXPERT}.weight_scale_inv": torch.ones(3, 5)}, "5 scales for 64 weights"),
        (MODELOPT, {f"{EXPERT}.weight_scale_2": None}, "weight_scale_2 is missing"),
        (AWQ, {f"{EXPERT}.qzeros": random_bits(torch.int32, 4, 5)}, r"qzeros must be \[4, 6\]"),
        (AWQ, {"model.norm.weight": None}, "model.norm.weight is missing"),
        (AWQ, {"model.norm.weight": torch.ones(3)}, r"model.norm.weight has shape \[3\]"),
        (AWQ, {"model.norm.weight": torch.ones(64).int()}, "model.norm.weight has type I32"),
        (FP8, {f"{EXPERT}.weight_scale_inv": None}, f"{EXPERT}.weight_scale_inv is missing"),
        (FP8, {f"{EXPERT}.weight": None, f"{EXPERT}.weight_scale_inv": None}, "weight is missing"),
        (FP8, {f"{EXPERT}.weight_scale_inv": torch.ones(2, 2).byte()}, "bytes, among float scales"),
        (FP8, {f"{EXPERT}.weight": torch.ones(48, 64)}, "in torch.float8_e4m3fn or .*; got"),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(settings, change, cause, tmp_path):
    tensors, _ = publish(model_of("qwen3_moe"), tmp_path, settings)
    write_weights(tmp_path, {name: t for name, t in (tensors | change).items() if t is not None})
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization_config": None}, "is fp8, but the checkpoint names no scheme"),
        ({"moe_intermediate_size": 32}, r"has shape \[64, 48\], but config.json's model needs"),
        ({"num_experts": 5, "num_local_experts": 5}, "beyond the model's 5 experts"),
        ({"vocab_size": 10**6}, r"it holds \d+ values, but config.json's model needs"),
        ({"model_type": "unheard_of"}, "config.json: .* no model_type 'unheard_of'"),
        ({"architectures": ["pipeline"]}, "config.json: .* none of the architectures"),
    ],
)
def test_a_configuration_that_does_not_fit(change, cause, tmp_path):
    publish(model_of("qwen3_moe"), tmp_path, FP8)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("number", ["7", "r"])
def test_a_misnumbered_float_expert_takes_no_other_ones_place(number, tmp_path):
    tensors, _ = publish(model_of("qwen3_moe"), tmp_path, FP8, only=r"q_proj\.weight")
    tensors[f"{EXPERT}.weight".replace(".2.", f".{number}.")] = tensors.pop(f"{EXPERT}.weight")
    write_weights(tmp_path, tensors)
    with pytest.raises(ValueError, match=r"safetensors: the tensor .*up_proj\.weight is missing"):
        load(tmp_path)


@families(*MODELS)
def test_every_family_in_floats(family, tmp_path):
    source = tiny_model(family)
    source.save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), source.state_dict(), rtol=0, atol=0)


def test_damaged_shards(tmp_path):
    publish(model_of("qwen3_moe"), tmp_path, AWQ, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    shard = tmp_path / places["lm_head.weight"]
    edit_json(index, weight_map=places | {"extra": shard.name})
    assert packed_names(load(tmp_path))  # nothing needs that one
    edit_json(index, weight_map=places | {f"{EXPERT}.g_idx": shard.name})
    with pytest.raises(ValueError, match=rf"index.json: the tensor {EXPERT}.g_idx is missing"):
        load(tmp_path)
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=f"{shard.name}: truncated"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=f"{shard.name}: missing"):
        load(tmp_path)
    edit_json(index, weight_map={"extra": "../model.safetensors"})
    with pytest.raises(ValueError, match="not a safetensors file in the same folder"):
        load(tmp_path)
    index.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="Pickled weights are never read"):
        load(tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_hub_id_fetches_only_what_it_reads(shards, tmp_path, monkeypatch):
    import huggingface_hub

    repository, snapshot, source = tmp_path / "hub", tmp_path / "0123abcd", model_of("gpt_oss", 32)
    _, decoded = publish(source, repository, MXFP4, shards)
    needed, revisions = {path.name for path in repository.iterdir()}, []
    unneeded = ["original/model.safetensors", "consolidated.safetensors", "pytorch_model.bin"]
    snapshot.mkdir()

    def download(name, revision=None, **patterns):
        assert name == "someone/tiny"
        revisions.append(revision)
        for file in huggingface_hub.utils.filter_repo_objects([*needed, *unneeded], **patterns):
            shutil.copy(repository / file, snapshot / file)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_loads_as_decoded("someone/tiny", source, decoded)
    assert revisions == [None, snapshot.name]
    for missing in tmp_path / "nothing", "./nothing", Path("someone/tiny"):
        with pytest.raises(FileNotFoundError, match="no such folder"):
            load(missing)


MEASURE_LOADING = """
import sys, torch, onednn_ops
from onednn_ops._cli.bench.measure import extra_bytes
for folder in sys.argv[1:]:
    print(extra_bytes(lambda: onednn_ops.load(folder) and [], torch.device("cpu")))
"""


@pytest.mark.slow
def test_loading_never_holds_a_second_copy(tmp_path):
    wide = {"intermediate": 768, "hidden_size": 768}
    models = {
        "imports": ("gpt_oss", MXFP4, {"intermediate": 32}),
        "more imports": ("qwen3_moe", AWQ, {}),
        "the last imports": ("qwen3_moe", GPTQ | {"desc_act": True}, {}),
        "mxfp4": ("gpt_oss", MXFP4, wide),
        "fp8": ("qwen3_moe", FP8 | {"weight_block_size": [128, 128]}, wide),
        "gptq": ("qwen3_moe", GPTQ, wide),
        "awq": ("qwen3_moe", AWQ, wide),
        "act-order": ("qwen3_moe", GPTQ | {"desc_act": True}, wide),
        "modelopt": ("qwen3_moe", MODELOPT, wide),
        "one large tensor": ("qwen3_moe", AWQ, {"vocab_size": 10**5, "tie_word_embeddings": True}),
    }
    for name, (family, settings, sizes) in models.items():
        publish(model_of(family, **sizes).bfloat16(), tmp_path / name, settings)
        edit_json(tmp_path / name / "config.json", dtype="float32")
    command = [sys.executable, "-c", MEASURE_LOADING, *(tmp_path / name for name in models)]
    peaks = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    shares = {
        name: int(peak) / (tmp_path / name / "model.safetensors").stat().st_size
        for name, peak in zip(models, peaks, strict=True)
        if "imports" not in name
    }
    assert all(0.5 < share <= 1.3 for share in shares.values()), str(shares)
