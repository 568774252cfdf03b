"""`bench model --decode`: one token at a time through Qwen3-30B-A3B, with random weights."""

import statistics
from typing import Any

import torch

from ..._core.progress import progress
from .model_inference import DECODED, Row, check_logits, size_of, time_generation, variants

_ROUNDS = 6  # the first compiles


def _modes() -> dict[str, dict[str, Any]]:
    from transformers import CompileConfig

    compiling = CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True  # or else `generate` would not compile for a CPU
    return {
        "eager": {},
        "compiled": {"cache_implementation": "static", "compile_config": compiling},
    }


@torch.no_grad()
def measure(stock: Any, formats: list[str], count: int) -> list[Row]:
    models, modes = {"transformers": stock, **dict(variants(stock, formats))}, _modes()
    tokens = torch.randint(stock.config.vocab_size, (1, count + DECODED), device=stock.device)
    want = time_generation(stock, tokens)[2]
    rows = {name: {"model": name, **size_of(model)} for name, model in models.items()}
    steps: dict[tuple[str, str], list[float]] = {(n, m): [] for m in modes for n in models}
    for name, mode in progress([*steps] * _ROUNDS, " ".join):
        _, step, logits = time_generation(models[name], tokens, **modes[mode])
        check_logits(name, logits, want, bool(rows[name]["packed / float"]))
        steps[name, mode].append(step)
    rates = {key: 1 / statistics.median(seconds[1:]) for key, seconds in steps.items()}
    for (name, mode), rate in rates.items():
        speed_up = rate / rates["transformers", mode]
        rows[name] |= {f"{mode} tokens/s": rate, f"{mode} speed-up": speed_up}
    return list(rows.values())
