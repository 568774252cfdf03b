"""A program that has not imported us reads our checkpoints correctly, or raises."""

import json
import subprocess
import sys

import pytest
import torch
from support.models import MODEL_SIZES, MODELS, TOKENS, tiny_model, transformers
from support.published import model_of
from support.quantized import SCHEMES, assert_same_model

from onednn_ops import load, optimize, save

pytest.importorskip("compressed_tensors")

import safetensors.torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig

IN_COMPRESSED_TENSORS = {
    **{name: SCHEMES[name] for name in ("int4", "int8", "fp8", "mxfp8", "mxfp4", "nvfp4")},
    "fp8 in blocks": ("fp8", (16, 32)),
    "int8 in groups": ("int8", (1, 32)),
}


def dense_model():
    sizes = MODEL_SIZES | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).eval()


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("scheme", IN_COMPRESSED_TENSORS)
def test_compressed_tensors_own_decompressor_gives_our_values(scheme, tmp_path):
    format, block = IN_COMPRESSED_TENSORS[scheme]
    model = optimize(dense_model(), weights=format, block=block)
    save(model, tmp_path)
    assert_same_model(load(tmp_path), model)
    (group,) = QuantizationConfig.model_validate(settings_in(tmp_path)).config_groups.values()
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert len(group.targets) == 7
    for stem in group.targets:
        own = {n.removeprefix(f"{stem}."): t for n, t in tensors.items() if n.startswith(stem)}
        theirs = BaseCompressor.get_value_from_registry(group.format).decompress(own, group)[
            "weight"
        ]
        ours = model.get_submodule(stem).weight.dequantize()
        # It rounds the scale, and then the product, to the type that it returns.
        torch.testing.assert_close(
            theirs.float(), ours, rtol=2 * torch.finfo(theirs.dtype).eps, atol=0
        )


STOCK = """
import sys, torch, transformers
results = {}
for folder in sys.argv[2:]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        results[folder] = model(torch.load(sys.argv[1])).logits.float()
    except Exception as error:
        results[folder] = repr(error)
assert "onednn_ops" not in sys.modules
torch.save(results, sys.argv[1])
"""


@pytest.mark.slow
def test_stock_transformers_reads_it_or_raises(tmp_path):
    schemes = IN_COMPRESSED_TENSORS | {"fp8_e5m2": SCHEMES["fp8_e5m2"]}
    sources = {"dense": dense_model, "qwen3_moe": lambda: model_of("qwen3_moe", 64)}
    cases = [(family, scheme) for family in sources for scheme in schemes]
    present = [family for family in MODELS if family in transformers.CONFIG_MAPPING]
    cases += [(family, scheme) for family in present for scheme in ("int4", "int8")]
    wanted = {}
    for family, scheme in dict.fromkeys(cases):
        model = sources[family]() if family in sources else tiny_model(family)
        optimize(model.bfloat16().eval(), weights=schemes[scheme][0], block=schemes[scheme][1])
        save(model, tmp_path / f"{family} {scheme}")
        wanted[f"{family} {scheme}"] = model(TOKENS).logits.float()
    torch.save(TOKENS, tmp_path / "exchange")
    subprocess.run([sys.executable, "-c", STOCK, "exchange", *wanted], cwd=tmp_path, check=True)
    results = torch.load(tmp_path / "exchange")
    read = {name: got for name, got in results.items() if isinstance(got, torch.Tensor)}
    for name, got in read.items():  # bfloat16 moves a few tokens to other experts
        assert (got - wanted[name]).norm() < 0.1 * wanted[name].norm(), name
    must_read = {f"dense {scheme}" for scheme in IN_COMPRESSED_TENSORS}
    must_read |= {f"qwen3_moe {scheme}" for scheme in ("int8", "fp8", "mxfp4")}
    assert not {name: results[name] for name in must_read - read.keys()}
    assert "dense fp8_e5m2" not in read
