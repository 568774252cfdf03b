import argparse
import json
import math

import pytest
import torch

pytest.importorskip("transformers", minversion="5.17")

import transformers
from support.models import VOCABULARY, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers

from onednn_ops import nn
from onednn_ops._cli import bench
from onednn_ops._cli.bench import model_lora, model_training


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `bench model` on a tiny model and a text of its words, and returns the rows."""
    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, "3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny_model("granitemoe").save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, range(VOCABULARY))))
    monkeypatch.chdir(tmp_path)

    def once(runs, device):
        return {name: 1.0 + i for i, name in enumerate(runs)}

    for module in model_training, model_lora:
        monkeypatch.setattr(module, "time_in_turns", once)

    def run(options):
        parser = argparse.ArgumentParser()
        bench.add_arguments(parser)
        line = f"model --device cpu --model {tmp_path} --json rows {options}"
        assert bench.main(parser.parse_args(line.split())) == 0
        return {row["model"]: row for row in json.loads((tmp_path / "rows").read_text())["rows"]}

    return run


def test_speed(run, capsys):
    rows = run("--tokens 8")
    assert list(rows) == ["transformers", "onednn_ops bfloat16", "onednn_ops int4"]
    stock, same, int4 = rows.values()
    assert int4["decode speed-up"] == int4["decode tokens/s"] / stock["decode tokens/s"]
    assert int4["weights MiB"] < same["weights MiB"] == stock["weights MiB"]
    assert 0.35 < int4["packed / float"] < 0.38  # the attention is in int8
    assert "| onednn_ops int4 " in capsys.readouterr().out


def test_accuracy(run, tmp_path):
    rows = run("--accuracy --tokens 49 --text text --formats int8 mxfp4")
    tokens = torch.arange(VOCABULARY)[None]
    loss = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens, labels=tokens).loss
    assert rows["transformers float32"]["perplexity"] == pytest.approx(math.exp(loss.item()), 1e-4)
    assert 100 >= rows["onednn_ops int8"]["top-1 %"] > rows["onednn_ops mxfp4"]["top-1 %"]
    with pytest.raises(SystemExit, match="the text has 50 tokens"):
        run("--accuracy --text text")


TRAIN = "--train --depth 1 --shrink 64 --tokens 32"


def test_training(run):
    stock, ours = run(TRAIN).values()
    assert ours["loss"] == pytest.approx(stock["loss"], 1e-2)
    assert (ours["step ms"], ours["speed-up"]) == (2000, 0.5)
    assert ours["peak MiB"] >= ours["weights and optimizer MiB"] > 0


def test_lora(run, monkeypatch):
    pytest.importorskip("peft")
    peaks = iter([9, 3, 4, 2, 5])  # a tiny model's own are within the allocator's noise
    monkeypatch.setattr(model_lora, "extra_bytes", lambda step, device: next(peaks))
    stock, floor, ours = run(TRAIN.replace("train", "lora")).values()  # the last two in int4
    assert (floor["weights"], ours["weights"]) == ("int4", "int4")
    assert ours["loss"] == pytest.approx(stock["loss"], 1e-2)
    assert [row["times the floor"] for row in (stock, floor, ours)] == [1 / 2, 1, 5 / 4]
    assert [row["times the floor's"] for row in (stock, floor, ours)] == [3, 1, 5 / 2]


@pytest.mark.parametrize("options", ["--tokens 8", TRAIN])
def test_a_wrong_model_is_not_timed(options, run, monkeypatch):
    forward = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x).roll(1, -1))
    with pytest.raises(SystemExit, match=r"by \d+%"):
        run(options)
