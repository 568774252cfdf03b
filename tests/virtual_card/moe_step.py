"""A process's first `moe` forward and backward, in bf16 and in int4, against the CPU's kernels.

    scripts/on-card --xpu b580 -m virtual_card.moe_step [GRANITE_SAFETENSORS]

It prints JSON. The layer is a small random one, or the first of Granite 3.1 1B.
"""

import io
import json
import os
import re
import sys
import warnings
from contextlib import redirect_stderr
from unittest import mock

import torch

import onednn_ops

from . import device

BF16 = torch.bfloat16


def random_layer():
    x, router = torch.randn(24, 64), torch.randn(4, 64)
    return x, router, torch.randn(4, 128, 64) / 8, torch.randn(4, 64, 64) / 8, 2


def granite_layer(path):
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        tokens = file.get_slice("model.embed_tokens.weight")[1000:1048].float()
        names = "post_attention_layernorm", "block_sparse_moe.router.layer"
        names += "block_sparse_moe.input_linear", "block_sparse_moe.output_linear"
        norm, router, up, down = (file.get_tensor(f"model.layers.0.{n}.weight") for n in names)
    return (
        torch.nn.functional.rms_norm(tokens, norm.shape, norm.float()),
        router.float(),
        up,
        down,
        8,
    )


def step(where, format, x, ids, weights, up, down):
    """The result and every gradient."""
    trained = [tensor.to(where, BF16, copy=True) for tensor in (x, weights, up, down)]
    x, weights, *experts = trained
    if format:
        experts, trained = [onednn_ops.quantize(w, format) for w in experts], trained[:2]
    for tensor in trained:
        tensor.requires_grad_()
    out = onednn_ops.moe(x, ids.to(where), weights, *experts)
    return [t.cpu().float() for t in (out.detach(), *torch.autograd.grad(out, trained, x.detach()))]


def main(path=None):
    torch.manual_seed(0)
    # torch aborts if Python exits while a device's thread is still freeing the last backward pass.
    torch.autograd.set_multithreading_enabled(False)
    warnings.filterwarnings("error", module="onednn_ops")
    x, router, up, down, top_k = granite_layer(path) if path else random_layer()
    logits, ids = (x @ router.T).topk(top_k)
    inputs, report = (x, ids, logits.softmax(1), up, down), {"package": onednn_ops.__path__[0]}
    for format in None, "int4":
        want, before = step("cpu", format, *inputs), device.driver_seconds()
        with (
            mock.patch.dict(os.environ, ONEDNN_OPS_VERBOSE="1"),
            redirect_stderr(log := io.StringIO()),
        ):
            got = step("xpu", format, *inputs)
        errors = [(a - b).abs().max() / b.abs().max() for a, b in zip(got, want, strict=True)]
        kernels = re.findall(r"(\w+):(?:decode|medium|large)", log.getvalue())
        report[format or "bf16"] = {
            "engines": sorted(set(kernels)),
            "error": torch.stack(errors).max().item(),  # as a share of a tensor's largest value
            "driver_seconds": device.driver_seconds() - before,
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
