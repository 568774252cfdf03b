"""Settings of the published formats, and a model whose sizes suit them."""

import transformers

from support.models import MODEL_SIZES, MODELS

MXFP4 = {"quant_method": "mxfp4"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True}


def model_of(family, intermediate=48, **sizes):
    sizes = MODEL_SIZES | MODELS[family] | {"hidden_size": 64} | sizes
    sizes |= {name: intermediate for name in sizes if name.endswith("intermediate_size")}
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)
