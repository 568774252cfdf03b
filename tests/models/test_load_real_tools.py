"""The checkpoints of tests/checkpoints, which the quantizers themselves wrote."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

from safetensors.torch import load_file
from support.models import assert_agree
from support.publisher import edit_json, write_weights
from support.quantized import packed_names

from onednn_ops import load, save

FOLDER = Path(__file__).parents[1] / "checkpoints"
# The formats of the experts and of the attention.
FORMATS = {
    **dict.fromkeys(["autoround_w4", "autoround_w4_asym", "awq_w4", "gptq_w4"], "int4 int4"),
    **dict.fromkeys(["ct_w4a16", "ct_w4a16_asym", "ct_w4a16_actorder_weight"], "int4 int4"),
    **dict.fromkeys(["autoround_w8", "gptq_w8", "ct_w8a16"], "int8 int8"),
    **dict.fromkeys(["ct_fp8_block", "ct_fp8_dynamic", "ct_fp8_tensor"], "fp8 fp8"),
    "ct_mixed": "int4 fp8",
    "ct_mxfp4a16": "mxfp4 mxfp4",
    **dict.fromkeys(["ct_nvfp4a16", "modelopt_nvfp4"], "nvfp4 nvfp4"),
}


def assert_expected(model, name):
    want = load_file(FOLDER / name / "expected.safetensors")
    logits = model(want["input_ids"].to(model.device)).logits.detach()
    assert_agree({"logits": logits}, {"logits": want["logits"]})
    return logits


@pytest.mark.parametrize("name", FORMATS)
def test_it_stays_packed_gives_its_logits_and_is_saved_whole(name, tmp_path, caplog):
    model = load(FOLDER / name, dtype=torch.float32)
    assert not re.search("expanded|UNEXPECTED", caplog.text)
    layer = model.model.layers[0]
    assert (
        f"{layer.mlp.experts.gate_up_proj.format} {layer.self_attn.k_proj.weight.format}"
        == FORMATS[name]
    )
    assert len(packed_names(model)) == 6
    logits = assert_expected(model, name)
    save(model, tmp_path)
    assert torch.equal(assert_expected(load(tmp_path), name), logits)


@pytest.mark.parametrize("name", ["autoround_w4_asym", "ct_fp8_tensor", "ct_nvfp4a16", "gptq_w8"])
def test_it_runs_on_each_backend(main_target, name):
    assert_expected(load(FOLDER / name, dtype=torch.float32, device=main_target.device), name)


def test_stock_pefts_adapter_gives_its_logits():
    peft = pytest.importorskip("peft")
    base = load(FOLDER / "float", dtype=torch.float32)
    assert_expected(base, "float")
    assert_expected(peft.PeftModel.from_pretrained(base, FOLDER / "adapter"), "adapter")


def shouted(value):
    if isinstance(value, dict):
        return {key.upper(): shouted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(shouted, value))
    return None if value is None else str(value).upper()


@pytest.mark.parametrize("name", ["autoround_w4_asym", "awq_w4", "gptq_w4", "ct_mixed"])
def test_settings_in_capitals_and_as_strings(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=shouted(settings))
    assert_expected(load(folder, dtype=torch.float32), name)


def test_auto_rounds_name_for_awqs_packing(tmp_path):
    folder = shutil.copytree(FOLDER / "awq_w4", tmp_path / "awq")
    settings = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4}
    edit_json(folder / "config.json", quantization_config=settings)
    assert_expected(load(folder, dtype=torch.float32), "awq_w4")


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("ct_w4a16_asym", "weight_zero_point"),
        ("ct_w4a16", "weight_shape"),
        ("ct_nvfp4a16", "weight_global_scale"),
        ("ct_fp8_dynamic", "weight_scale"),
        ("autoround_w4", "qzeros"),
    ],
)
def test_a_lost_part_is_named(name, lost, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    del tensors[f"model.layers.0.mlp.experts.1.up_proj.{lost}"]
    write_weights(folder, tensors)
    with pytest.raises(ValueError, match=rf"experts\.1\.up_proj\.{lost} is missing"):
        load(folder)
