"""Tiny models and experts of transformers' families."""

import copy
import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")
HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, VOCABULARY = 32, 24, 6, 3, 50
TOKENS = torch.tensor([[3, 9, 27, 31, 43, 29]])
# Errors are measured against a tensor's largest value. float32 differs only in the order of sums.
FLOAT32_TOLERANCE = 1e-5
MODEL_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": TOP_K,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXTRAL_LIKE = {
    "num_hidden_layers": 2,
    "intermediate_size": INTERMEDIATE,
    "num_local_experts": EXPERTS,
}
QWEN_LIKE = {"num_hidden_layers": 2, "moe_intermediate_size": INTERMEDIATE, "num_experts": EXPERTS}
DEEPSEEK_LIKE = {"moe_intermediate_size": INTERMEDIATE, "n_routed_experts": EXPERTS}
MODELS = {
    "granitemoe": MIXTRAL_LIKE,
    "mixtral": MIXTRAL_LIKE,
    "gpt_oss": MIXTRAL_LIKE | {"head_dim": 16},
    "qwen3_moe": QWEN_LIKE,
    "ergo": QWEN_LIKE | {"first_dense_intermediate_size": 16, "shared_intermediate_size": 16},
    "deepseek_v3": {
        **DEEPSEEK_LIKE,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "n_group": 2,
        "topk_group": 2,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
    "nemotron_h": {
        **DEEPSEEK_LIKE,
        "layers_block_type": ["attention", "moe", "moe"],
        "head_dim": 16,
        "moe_latent_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
}
OUTSIDE_THE_INTERFACE = {
    "llama4_text": MIXTRAL_LIKE | {"intermediate_size_mlp": 16, "head_dim": 16},
    "jetmoe": MIXTRAL_LIKE | {"kv_channels": 16, "num_attention_heads": 6},
}
# Every name under which an experts class reads its configuration. The limits are low, to bite.
EXPERTS_CONFIG = {
    **dict.fromkeys(["hidden_size", "moe_hidden_size", "moe_latent_size"], HIDDEN),
    **dict.fromkeys(
        ["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], INTERMEDIATE
    ),
    **dict.fromkeys(
        ["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS
    ),
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_hidden_act": "relu2",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 1.5,
    "swiglu_limits": [1.5],
    "limit_after_act": True,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.0,
    "rms_norm_eps": 1e-12,
    "post_norm_eps": 1e-8,
}
# Plain; transposed, biased and interleaved; ungated; normed for each expert; normed alike.
LAYOUTS = ["mixtral", "gpt_oss", "nemotron_h", "ergo", "muse_spark"]
FUSED, ON_GROUPED_GEMM = ["moe"], ["grouped_gemm"] * 2
UNFUSED = {
    *("ergo", "muse_spark"),  # a norm after the experts
    "nemotron_h",  # a squared ReLU
    *("bailing_hybrid", "step3p7"),  # a limit after the activation
    *("inkling2", "inkling2_loop"),  # an activation of both halves
}


def find_experts_classes():
    """Each (family, class name) that carries the decorator, read from source to spare imports."""
    found = []
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        _, *decorated = path.read_text(encoding="utf-8").split("\n@use_experts_implementation")
        for source in decorated:
            name = re.search(r"^class (\w+)", source, re.MULTILINE)[1]
            found.append((path.parent.name, name))
    return found


EXPERTS_CLASSES = find_experts_classes()


def families(*names):
    """Parametrises a test. It skips at collection, before a fixture can expect a kernel to run."""
    reason = f"transformers {transformers.__version__} lacks this family"
    present = dict(EXPERTS_CLASSES)
    cases = [
        pytest.param(name, marks=pytest.mark.skipif(name not in present, reason=reason))
        for name in names
    ]
    return pytest.mark.parametrize("family", cases)


def tiny_experts(family, name=None):
    name = name or dict(EXPERTS_CLASSES)[family]
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    experts_class = getattr(source, name)
    layer = {"layer_idx": 0} if family in ("bailing_hybrid", "step3p7") else {}
    experts = experts_class(SimpleNamespace(**EXPERTS_CONFIG), **layer)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return experts


def tiny_model(family, **settings):
    sizes = MODEL_SIZES | (MODELS | OUTSIDE_THE_INTERFACE)[family] | settings
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):  # they start at zero, which would hide a missing one
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def tiny_tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w2")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", bos_token="w1", eos_token="w2"
    )


def routed_tokens(tokens=19):
    """Hidden states, expert ids and routing weights. Expert 1 gets no token."""
    scores = torch.rand(tokens, EXPERTS).index_fill(1, torch.tensor(1), -1)
    weights, ids = scores.topk(TOP_K)
    return torch.randn(tokens, HIDDEN), ids, weights


def run_experts(experts, implementation, x, ids, weights, *, device="cpu", wrap=None):
    """The output and every gradient, by name."""
    experts = copy.deepcopy(experts).to(device)
    experts.config._experts_implementation = implementation
    x, weights = (tensor.detach().to(device).requires_grad_() for tensor in (x, weights))
    out = (wrap(experts) if wrap else experts)(x, ids.to(device), weights)
    # Small integers are exact in every type.
    out.backward((torch.arange(out.numel()) % 7 - 3).view(out.shape).to(out))
    gradients = {name: parameter.grad for name, parameter in experts.named_parameters()}
    return {"out": out.detach(), "x": x.grad, "weights": weights.grad, **gradients}


def assert_agree(actual, expected, tolerance=FLOAT32_TOLERANCE):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        torch.testing.assert_close(
            actual[name].to(wanted),
            wanted,
            rtol=0,
            atol=tolerance * wanted.abs().max().item(),
            msg=lambda message, name=name: f"{name}: {message}",
        )


def path_of(family):
    return ON_GROUPED_GEMM if family in UNFUSED else FUSED
