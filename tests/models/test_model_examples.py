"""examples/finetune.py and generate.py, on a tiny random model."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")
tokenizers = pytest.importorskip("tokenizers")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    letters = {chr(code): code for code in range(128)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    config = transformers.GraniteMoeConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.1,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    def run(script, *options):
        monkeypatch.setattr(sys, "argv", [script, "--model", str(tmp_path), *options])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run


def test_the_held_out_loss_falls_as_stock_pefts_does(example, monkeypatch, capsys):
    pytest.importorskip("peft")
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    losses = []
    for stock in [], ["--stock"]:
        example("finetune.py", "--steps", "8", "--learning-rate", "1e-2", *stock)
        out, log = capsys.readouterr()
        losses.append(torch.tensor([*map(float, re.findall(r"held-out loss \w+: (\S+)", out))]))
        assert log.count("onednn_ops,moe_backward,") == (0 if stock else 8 * 3)
    before, after, reloaded, merged = losses[0]
    assert after == reloaded < before - 0.3
    close = {"rtol": torch.finfo(torch.bfloat16).eps / 2, "atol": 0}
    torch.testing.assert_close(merged, after, **close)
    torch.testing.assert_close(*losses, **close)


def test_a_text_that_is_too_short_is_refused(example, tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "short.txt").write_text("short")
    with pytest.raises(SystemExit, match="the text's 5 tokens must fill --length 9 times"):
        example("finetune.py", "--text", str(tmp_path / "short.txt"))


def test_the_reply_is_stock_pytorchs(example, monkeypatch, capsys):
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    replies = []
    for name, options, calls in ("onednn_ops", [], 4 * 3), ("eager", ["--experts", "eager"], 0):
        example("generate.py", "--max-new-tokens", "4", *options)
        out, log = capsys.readouterr()
        reply, _, speed = out.partition(f"{name} experts on")
        assert "decode: 3 tokens" in speed
        assert log.count("onednn_ops,moe,") == calls
        replies.append(reply)
    assert replies[0].strip()
    assert replies[0] == replies[1]


def test_a_wrong_format_is_refused_before_the_model_is_read(example, tmp_path, capsys):
    with pytest.raises(SystemExit):
        example("generate.py", "--model", str(tmp_path / "missing"), "--weights", "int3")
    assert "--weights: format must be one of" in capsys.readouterr().err
