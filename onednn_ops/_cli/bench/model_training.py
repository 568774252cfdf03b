"""`bench model --train`: a whole training step of Qwen3-30B-A3B's layers, with random weights."""

import argparse
import functools
from typing import Any

import torch
from torch import Tensor

from .layers import LAYERS
from .measure import OURS, WrongResultError, extra_bytes, time_in_turns

_VOCABULARY, _HEADS, _KEY_HEADS, _HEAD_SIZE = 151936, 32, 4, 128
_SEQUENCE = 2048
_FEW_WORDS = 2048  # the whole vocabulary's logits would hide what adapters cost


def random_model(arguments: argparse.Namespace, device: torch.device, depth: int) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    def shrunk(size: int, least: int = 8) -> int:
        return max(1, size // arguments.shrink // least) * least

    layer = LAYERS["qwen3"]
    config = Qwen3MoeConfig(
        vocab_size=shrunk(_FEW_WORDS if arguments.lora else _VOCABULARY),
        hidden_size=shrunk(layer.hidden),
        num_hidden_layers=depth,
        num_attention_heads=shrunk(_HEADS, _KEY_HEADS),
        num_key_value_heads=_KEY_HEADS,
        head_dim=_HEAD_SIZE,
        moe_intermediate_size=shrunk(layer.intermediate),
        num_experts=shrunk(layer.experts, 2 * layer.top_k),
        num_experts_per_tok=layer.top_k,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, arguments.dtype))
    return model.train()


def _backward(model: Any, tokens: Tensor) -> Tensor:
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach()


def verify(stock: Any, ours: Any, tokens: Tensor) -> None:
    gradients = []
    for model in stock, ours:
        _backward(model, tokens)
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
        model.zero_grad()
    for name, want in gradients[0].items():
        # Rounding moves a few tokens to other experts. Unrelated gradients differ by more than 1.
        error = (gradients[1][name] - want).float().norm() / want.float().norm()
        if not error < 0.5:
            raise WrongResultError(f"{name}'s gradient differs from stock's by {error:.0%}")


def random_tokens(model: Any, count: int) -> Tensor:
    sequences = next(n for n in range(-(-count // _SEQUENCE), count + 1) if count % n == 0)
    shape = sequences, count // sequences
    return torch.randint(model.config.vocab_size, shape, device=model.device)


def idle_optimizer(model: Any) -> torch.optim.Optimizer:
    """It does all of its work at a rate of 0, and the routing stays the same for every step."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.0, fused=True)


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor) -> list[Tensor]:
    loss = _backward(model, tokens)
    optimizer.step()
    optimizer.zero_grad()
    return [loss]


def measure(stock: Any, ours: Any, count: int) -> list[dict[str, Any]]:
    """The two models share their parameters, and so one optimizer."""
    device, tokens, optimizer = stock.device, random_tokens(stock, count), idle_optimizer(stock)
    verify(stock, ours, tokens)
    models = {"transformers": stock, OURS: ours}
    steps = {name: functools.partial(step, m, optimizer, tokens) for name, m in models.items()}
    losses = {name: run()[0].item() for name, run in steps.items()}
    seconds = time_in_turns({**steps}, device)
    moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
    held = sum(tensor.nbytes for tensor in (*stock.parameters(), *moments))
    return [
        {
            "model": name,
            "loss": losses[name],
            "step ms": 1e3 * seconds[name],
            "speed-up": seconds["transformers"] / seconds[name],
            "peak MiB": (held + extra_bytes(run, device)) / 2**20,
            "weights and optimizer MiB": held / 2**20,
        }
        for name, run in steps.items()
    ]
