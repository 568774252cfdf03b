"""nn.MoE with the weights of transformers' own blocks, forward and backward."""

import pytest
import torch
from support.models import EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, assert_agree, tiny_model

from onednn_ops import Eltwise, Gate, nn


def qwen3(block):
    named = {"router.weight": block.gate.weight, "experts.up": block.experts.gate_up_proj}
    named |= {"experts.down": block.experts.down_proj}
    return {"renormalize": block.gate.norm_topk_prob}, named


def deepseek(block):
    (options, named), shared = qwen3(block), block.shared_experts
    named["router.balancing_bias"] = block.gate.e_score_correction_bias.normal_(std=0.1)
    named["shared.up"] = torch.cat([shared.gate_proj.weight, shared.up_proj.weight])[None]
    named["shared.down"] = shared.down_proj.weight[None]
    options |= {"scoring": "sigmoid", "groups": 3, "top_groups": 2, "scale": 2.5}
    return options | {"balancing_bias": True, "shared_intermediate": INTERMEDIATE}, named


def gpt_oss(block):
    experts = block.experts
    named = {"router.weight": block.router.weight, "router.bias": block.router.bias}
    named |= {"experts.up": experts.gate_up_proj.mT, "experts.down": experts.down_proj.mT}
    named |= {"experts.up_bias": experts.gate_up_proj_bias}
    named |= {"experts.down_bias": experts.down_proj_bias}
    options = {"activation": Eltwise("swish", 1.702), "gate": Gate(True, 7.0, 1.0)}
    return options | {"bias": True, "router_bias": True}, named


@pytest.mark.parametrize(
    ("family", "settings", "translate"),
    [
        ("qwen3_moe", {"norm_topk_prob": True}, qwen3),
        ("qwen3_moe", {"norm_topk_prob": False}, qwen3),
        ("deepseek_v3", {"n_group": 3, "routed_scaling_factor": 2.5}, deepseek),
        ("gpt_oss", {}, gpt_oss),
    ],
    ids=["qwen3", "qwen3_unnormalized", "deepseek_v3", "gpt_oss"],
)
def test_the_result_and_every_gradient_agree(main_target, family, settings, translate):
    block = tiny_model(family, **settings).model.layers[0].mlp.to(main_target.device)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    options, named = translate(block)
    layer = nn.MoE(HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, device="meta", **options)
    x, grad = torch.randn(2, 3, 11, HIDDEN, device=main_target.device)
    leaves = {"x": x.requires_grad_(), **dict(block.named_parameters())}

    def step(out):
        out = out[0] if isinstance(out, tuple) else out
        gradients = torch.autograd.grad(out, list(leaves.values()), grad)
        return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}

    assert_agree(step(torch.func.functional_call(layer, named, x, strict=True)), step(block(x)))
