"""`bench model --lora`: a step that trains adapters on Qwen3-30B-A3B's attention and experts."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ... import optimize
from . import model_training
from .measure import OURS, extra_bytes, time_in_turns
from .model_inference import Row, twin
from .moe_lora import RANK

_STOCK, _FLOOR = "stock PEFT", "experts not adapted"


def adapted(model: Any, experts: bool = True, rank: int = RANK) -> Any:
    import peft

    config = peft.LoraConfig(
        r=rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"] if experts else None,
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, A would get no gradient to check
            torch.nn.init.normal_(parameter, std=1e-3)
    return model


def measure(stock: Any, formats: Sequence[str], count: int) -> list[Row]:
    """Each row is held against the floor that has the same weights."""
    tokens, device = model_training.random_tokens(stock, count), stock.device
    models: dict[tuple[str | None, str], Any] = {(None, _STOCK): adapted(twin(stock))}
    for format in None, *formats:
        base = optimize(twin(stock), weights=format)
        models[format, _FLOOR] = adapted(twin(base), experts=False)
        models[format, OURS] = adapted(base)
    model_training.verify(models[None, _STOCK], models[None, OURS], tokens)

    steps, losses = {}, {}
    for key, model in models.items():
        optimizer = model_training.idle_optimizer(model)
        steps[str(key)] = functools.partial(model_training.step, model, optimizer, tokens)
        losses[key] = steps[str(key)]()[0].item()
    seconds = time_in_turns({**steps}, device)
    memory = {name: extra_bytes(run, device) for name, run in steps.items()}
    return [
        {
            "model": name,
            "weights": format or str(stock.dtype).removeprefix("torch."),
            "loss": losses[format, name],
            "step ms": 1e3 * seconds[own],
            "times the floor": seconds[own] / seconds[floor],
            "MiB beyond weights and optimizer": memory[own] / 2**20,
            "times the floor's": memory[own] / memory[floor],
        }
        for format, name in models
        for own, floor in [(str((format, name)), str((format, _FLOOR)))]
    ]
