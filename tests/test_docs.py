"""The manual's examples and links. Three pages are run beside the tests of their topics."""

import logging
import re

import pytest
import torch
from support.docs import DOCS, run_examples

from onednn_ops import nn

PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.fixture
def _small_granite(tmp_path, monkeypatch):
    """A folder of the hub id's name is opened in its place."""
    pytest.importorskip("transformers", minversion="5.17")
    from support.models import tiny_model, tiny_tokenizer

    monkeypatch.chdir(tmp_path)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    for part in tiny_model("granitemoe"), tokenizer:
        part.save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    with monkeypatch.context() as logs:
        logs.setattr("logging.basicConfig", lambda: None)
        yield
    logging.getLogger("onednn_ops").setLevel(logging.NOTSET)  # an example sets it


@pytest.mark.usefixtures("_small_granite")
def test_the_readme():
    pytest.importorskip("peft")
    trained = run_examples("../README.md")["model"].named_parameters()
    assert any(p.grad.any() for name, p in trained if "experts.lora_B" in name)


@pytest.mark.usefixtures("_small_granite")
def test_running():
    names = run_examples("running.md")
    assert names["reply"].shape[1] == names["inputs"].input_ids.shape[1] + 32


def test_own_moe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples("own-moe.md")
    assert names["losses"][-1] < names["losses"][0] / 2
    assert names["block"].moe.experts.up.format == "int4"


def test_operators():
    assert run_examples("operators.md")["y"].shape == (10, 128)


def test_quantization():
    assert run_examples("quantization.md")["lora_b"].grad.any()


@pytest.mark.usefixtures("_small_granite")
def test_models():
    model = run_examples("models.md")["model"]
    assert model.config._experts_implementation == "onednn_ops"
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()


@pytest.mark.usefixtures("_small_granite")
def test_checkpoints():
    attention = run_examples("checkpoints.md")["model"].model.layers[0].self_attn
    assert isinstance(attention.q_proj, nn.QuantizedLinear)


@pytest.mark.usefixtures("_small_granite")
def test_fine_tuning():
    pytest.importorskip("peft")
    merged = run_examples("fine-tuning.md")["merged"]
    assert type(merged.model.layers[0].self_attn.q_proj.weight) is torch.nn.Parameter


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        linked = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).replace(" ", "-").lower() for text in headings]
        assert anchor in ["", *anchors], linked
