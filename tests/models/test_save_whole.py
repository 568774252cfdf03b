"""A save is all or nothing, and destroys nothing but the checkpoint that it replaces."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support.models import tiny_model
from support.published import GPTQ, model_of
from support.publisher import edit_json, publish
from support.quantized import assert_same_model

from onednn_ops import load, optimize, save
from onednn_ops._models.checkpoints import files


def two_models(weights):
    """Either's tensors fit the other's configuration."""
    first, second = (optimize(tiny_model("mixtral"), weights=weights) for _ in range(2))
    first.generation_config.max_new_tokens, second.generation_config.max_new_tokens = 1, 2
    return first, second


def assert_is_one_of(loaded, candidates):
    assert_same_model(loaded, candidates[loaded.generation_config.max_new_tokens - 1])


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_kill_at_any_moment(weights, tmp_path, monkeypatch):
    """A copy of the folder before each move is what a kill would leave."""
    both, replace, count = two_models(weights), Path.replace, itertools.count()
    both[0].save_pretrained(tmp_path / "live", max_shard_size="60KB")

    def copy_and_replace(source, target):
        shutil.copytree(tmp_path / "live", tmp_path / f"killed {next(count)}")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        save(both[1], tmp_path / "live")
    first, *others = sorted(tmp_path.glob("killed *"))
    assert_same_model(load(first), both[0])
    assert len(others) > 4
    for folder in others:
        with pytest.raises(ValueError, match="was killed"):
            load(folder)
    for folder in first, *others:
        save(both[1], folder)
        names = sorted(path.name for path in folder.iterdir())
        assert names == ["config.json", "generation_config.json", "model.safetensors"]


def test_two_savers_and_a_reader(tmp_path):
    both = two_models("int4")
    save(both[0], tmp_path)
    with ThreadPoolExecutor(2) as pool:
        savers = [pool.submit(lambda m=m: [save(m, tmp_path) for _ in range(4)]) for m in both]
        while not all(saver.done() for saver in savers):
            try:
                loaded = load(tmp_path)
            except (ValueError, FileNotFoundError):
                continue
            assert_is_one_of(loaded, both)
        assert all(saver.result() for saver in savers)
    assert_is_one_of(load(tmp_path), both)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_save_during_a_load(weights, tmp_path, monkeypatch):
    (first, second), weight_files = two_models(weights), files.weight_files
    save(first, tmp_path)

    def save_first(folder):
        monkeypatch.undo()
        save(second, tmp_path)
        return weight_files(folder)

    monkeypatch.setattr(files, "weight_files", save_first)
    with pytest.raises(ValueError, match="a save replaced it while it was being read"):
        load(tmp_path)


def test_files_of_two_saves_do_not_make_a_model(tmp_path):
    for name, model in zip("ab", two_models("int4"), strict=True):
        save(model, tmp_path / name)
    shutil.copy(tmp_path / "a/config.json", tmp_path / "b")
    with pytest.raises(ValueError, match="come from different saves"):
        load(tmp_path / "b")


def test_no_stale_settings_outlive_their_checkpoint(tmp_path):
    publish(model_of("qwen3_moe"), tmp_path, GPTQ, shards=2)
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    model = optimize(tiny_model("mixtral"))
    save(model, tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert_same_model(load(tmp_path), model)


def test_tensors_that_the_model_lacks_are_not_deleted(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path, max_shard_size="60KB")
    index, extra = tmp_path / files.INDEX, {"mtp.head.weight": torch.ones(3)}
    safetensors.torch.save_file(extra, tmp_path / "mtp.safetensors")
    listed = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=listed | dict.fromkeys(extra, "mtp.safetensors"))
    model = load(tmp_path, weights="int8")
    save(model, tmp_path)
    assert (tmp_path / "mtp.safetensors").exists()
    assert_same_model(load(tmp_path), model)

    tiny_model("mixtral").save_pretrained(tmp_path / "one")
    path = tmp_path / "one" / files.WEIGHTS
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()) | extra, path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"holds mtp\.head\.weight, which the model lacks"):
        save(model, tmp_path / "one")
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3_moe", "num_labels": 10**9},
        {"model_type": "qwen3_moe", "num_hidden_layers": 4000},
        {"model_type": "switch_transformers", "num_experts": 10**6}
        | {"architectures": ["SwitchTransformersModel"]},
        {"model_type": "qwen2_vl", "vision_config": {"depth": 10**8}},
    ],
)
def test_a_tiny_file_cannot_ask_for_a_huge_model(settings, tmp_path):
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / files.WEIGHTS)
    (tmp_path / files.CONFIG).write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=r"the limit is|needs far more"):
        load(tmp_path)
