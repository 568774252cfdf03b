"""Files that the release e3aa967 wrote give the results that it computed from them."""

import importlib
from pathlib import Path

import pytest
import torch

import onednn_ops
from onednn_ops import Eltwise, Gate, nn

FOLDER = Path(__file__).parents[1] / "released"
WANT = torch.load(FOLDER / "results.pt")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the file")
def test_an_exported_program_with_packed_weights():
    program = torch.export.load(FOLDER / "exported.pt2").module()
    x = WANT["x"].clone().requires_grad_()
    out = program(x, WANT["offsets"])
    torch.testing.assert_close(out, WANT["exported"])
    assert torch.autograd.grad(out.sum(), x)[0].all()


def test_pickled_modules():
    model = torch.load(FOLDER / "modules.pt", weights_only=False)
    torch.testing.assert_close(model(WANT["x"]), WANT["modules"])
    assert model[1].weight.format == "int4"


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict(assign):
    model = torch.nn.Sequential(
        nn.Linear(32, 32, activation=Eltwise("swish", 1.702)),
        nn.QuantizedLinear(32, 32, format="int4", activation="gelu"),
        onednn_ops.optimize(nn.MoE(32, 16, 2, 2, gate=Gate(True, 7.0, 1.0)), weights="nvfp4"),
    )
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"), assign=assign)
    torch.testing.assert_close(model(WANT["x"]), WANT["state_dict"])


@pytest.mark.parametrize("name", ["qwen3_moe_int4", "gpt_oss_mxfp4"])
@pytest.mark.parametrize("through_transformers", [False, True])
def test_a_checkpoint_folder(name, through_transformers):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    importlib.import_module("onednn_ops.integrations.transformers")
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    model = (from_pretrained if through_transformers else onednn_ops.load)(FOLDER / name)
    logits = model(WANT["tokens"]).logits
    # Another processor may round a bf16 value differently in each of the layer's steps.
    torch.testing.assert_close(logits, WANT[name], rtol=0, atol=2**-6 * WANT[name].abs().max())
