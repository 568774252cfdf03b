"""Settings of the published formats, a model whose sizes suit them, and the check of a load."""

import torch
import transformers

from onednn_ops import load
from onednn_ops.nn._packed_weight import parts_of
from support.models import MODEL_SIZES, MODELS, TOKENS, assert_agree
from support.quantized import packed_names

MXFP4 = {"quant_method": "mxfp4"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def model_of(family, intermediate=48, **sizes):
    sizes = MODEL_SIZES | MODELS[family] | {"hidden_size": 64} | sizes
    sizes |= {name: intermediate for name in sizes if name.endswith("intermediate_size")}
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def stock_of(source, decoded):
    return type(source).from_pretrained(
        None, config=source.config, state_dict=dict(decoded), experts_implementation="eager"
    )


def assert_loads_as_decoded(folder, source, decoded):
    model, stock = load(folder), stock_of(source, decoded)
    for name in packed_names(model):
        weight, want = model.get_parameter(name), stock.get_parameter(name)
        assert torch.equal(weight, want), name
        assert all(part is None or part.is_contiguous() for part in parts_of(weight))
    with torch.no_grad():
        assert_agree({"logits": model(TOKENS).logits}, {"logits": stock(TOKENS).logits})
    return model
