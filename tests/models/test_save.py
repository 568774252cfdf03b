import json
import os
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

import safetensors.torch
import transformers
from support.models import MODELS, TOKENS, families, tiny_model
from support.publisher import edit_json
from support.quantized import assert_same_model

from onednn_ops import load, optimize, save
from onednn_ops._core.formats import FORMATS


def assert_round_trip(model, folder):
    save(model, folder)
    loaded = load(folder)
    assert_same_model(loaded, model)
    assert [*map(type, loaded.modules())] == [*map(type, model.modules())]
    return loaded


@families(*MODELS)
def test_every_family(family, tmp_path):
    assert_round_trip(optimize(tiny_model(family).bfloat16(), weights="int4"), tmp_path)


@pytest.mark.parametrize("weights", [None, *FORMATS])
def test_every_format(weights, tmp_path):
    model = optimize(tiny_model("gpt_oss"), weights=weights, skip="layers.0.self_attn")
    assert_round_trip(model, tmp_path / "new" / "folder")


def test_a_stock_model_with_mixed_types_and_ties(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).half().eval()
    first, second = model.model.layers
    model.lm_head.weight = model.model.embed_tokens.weight
    first.mlp.up_proj.weight.data = first.mlp.down_proj.weight.data.T
    second.mlp.up_proj.weight.data = second.mlp.gate_proj.weight.data
    model.generation_config.temperature = 0.25
    loaded = assert_round_trip(model, tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generation_config.temperature == 0.25
    model.model.norm.float()
    save(model, tmp_path)
    assert load(tmp_path).model.norm.weight.dtype == torch.float32


def test_transformers_reads_a_float_checkpoint(tmp_path):
    model = optimize(tiny_model("mixtral"))
    save(torch.compile(model, backend="eager"), tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(stock.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("failing", ["writing", "config.json", "model.safetensors"])
def test_a_failed_save_leaves_the_earlier_checkpoint(failing, tmp_path, monkeypatch):
    save(tiny_model("mixtral"), tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    before, replace = contents(tmp_path), Path.replace
    model = optimize(tiny_model("qwen3_moe"), weights="int4")

    def write_a_part(tensors, path, metadata):
        path.write_bytes(b"a part")
        raise OSError("no space")

    def replace_all_but_one(path, target):
        if path.name == failing:
            raise OSError("no space")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_all_but_one)
        if failing == "writing":
            patch.setattr(safetensors.torch, "save_file", write_a_part)
        with pytest.raises(OSError, match="no space"):
            save(model, tmp_path)
    assert contents(tmp_path) == before
    save(model, tmp_path)
    assert contents(tmp_path).keys() == before.keys()
    assert load(tmp_path).config.model_type == "qwen3_moe"


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    model = tiny_model("mixtral")
    with pytest.raises(TypeError, match="must be a transformers model; got Linear"):
        save(model.lm_head, tmp_path)
    with pytest.raises(TypeError, match="folder must be a string or a path"):
        save(tmp_path, model)
    model.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"adapter\.bias differs from what its config describes"):
        save(model, tmp_path)
    model.adapter, model.lm_head = None, optimize(torch.nn.Linear(32, 3, False), weights="int8")
    with pytest.raises(ValueError, match=r"lm_head\.weight differs"):
        save(model, tmp_path)
    with pytest.raises(ValueError, match="on the meta device"):
        save(model.to("meta"), tmp_path)
    assert not contents(tmp_path)


WEIGHT = "model.layers.0.mlp.experts.down_proj"
NEWER = torch.tensor(list(b'{"version": 3}'), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "manifest", "cause"),
    [
        ({}, {"version": 3}, "format version 3, but this onednn_ops reads version 2"),
        ({}, {"tied": 3}, "its manifest is damaged"),
        ({f"{WEIGHT}._extra_state": NEWER}, {}, "_extra_state has format version 3"),
        ({f"{WEIGHT}.scale": None}, {}, f"{WEIGHT}.scale is missing"),
        ({f"{WEIGHT}.data": None}, {}, f"{WEIGHT}.data is missing"),
        ({"model.norm.weight": None}, {}, "model.norm.weight is missing"),
        ({"model.norm.weight": torch.ones(3)}, {}, r"model.norm.weight has shape \[3\]"),
        ({"model.norm.weight": torch.ones(32).int()}, {}, "model.norm.weight has type I32"),
        ({"model.layers.2.norm": torch.ones(3)}, {}, "no place for the tensor model.layers.2.norm"),
    ],
)
def test_damage_is_named(change, manifest, cause, tmp_path):
    save(optimize(tiny_model("mixtral"), weights="fp8_e5m2"), tmp_path)
    path = tmp_path / "model.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        metadata = {"onednn_ops": json.dumps(json.loads(file.metadata()["onednn_ops"]) | manifest)}
    tensors = safetensors.torch.load(path.read_bytes()) | change
    safetensors.torch.save_file({n: t for n, t in tensors.items() if t is not None}, path, metadata)
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", {"rms_norm_eps": "small"}, "config.json: .*rms_norm_eps"),
        ("config.json", {"rope_parameters": {"rope_type": "new"}}, "config.json: .*'new'"),
        ("config.json", {"architectures": [3]}, "config.json: .*architectures"),
        ("config.json", {"architectures": -1}, "config.json: .*architectures"),
        ("config.json", {"num_hidden_layers": 10**4}, "config.json: num_hidden_layers is 10000"),
        ("config.json", {"head_dim": 10**6}, "safetensors: it holds .* config.json's model needs"),
        ("generation_config.json", {"max_new_tokens": "many"}, "generation_config.json: "),
    ],
)
def test_bad_settings_are_named(name, change, cause, tmp_path):
    save(tiny_model("mixtral"), tmp_path)
    edit_json(tmp_path / name, **change)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_truncated_files_are_named_and_a_loaded_model_does_not_need_them(name, tmp_path):
    save(optimize(tiny_model("mixtral"), weights="int4"), tmp_path)
    model, path = load(tmp_path), tmp_path / name
    want = model(TOKENS).logits
    for size in path.stat().st_size - 3, 20, 0:
        os.truncate(path, size)
        with pytest.raises(ValueError, match=f"/{name}: truncated"):
            load(tmp_path)
    assert torch.equal(model(TOKENS).logits, want)
    with pytest.raises(NotADirectoryError, match="pass the checkpoint's folder"):
        load(path)
