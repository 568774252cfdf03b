"""`bench model --offload`: Qwen3-30B-A3B on a card that is held to less memory than it needs."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ... import offload
from ..._models.offloading.tensors import parts_in
from ..hardware import synchronize
from . import model_training
from .measure import OURS, WrongResultError
from .model_inference import DECODED, Row, check_logits, time_generation, twin
from .model_lora import adapted

# The weights' share of the limit, and a step that fits beside them in 10 GiB.
_FOR_INFERENCE, _FOR_TRAINING, _RANK, _PROMPTS_TO_A_BATCH = 0.8, 0.55, 4, 8


@contextmanager
def _held_to(limit: int, device: torch.device) -> Iterator[None]:
    """Past the limit, torch raises."""
    gpu = torch.get_device_module(device)
    gc.collect()
    gpu.empty_cache()
    gpu.set_per_process_memory_fraction(limit / gpu.get_device_properties(device).total_memory)
    try:
        yield
    finally:
        gpu.set_per_process_memory_fraction(1.0)


def _seconds(run: Callable[[], object], device: torch.device) -> float:
    """The median of three, after a warm-up. No run overlaps the next one's copies."""
    times = []
    for _ in range(4):
        run()
        synchronize(device)
        times.append(time.perf_counter())
    return statistics.median(end - start for start, end in pairwise(times))


def _decode(model: Any, tokens: Tensor, rounds: int = 3) -> tuple[float, Tensor]:
    _, steps, logits = zip(*(time_generation(model, tokens) for _ in range(rounds)), strict=True)
    return statistics.median(steps), logits[0]


def _prompt(model: Any, tokens: Tensor) -> tuple[float, Tensor]:
    run = torch.no_grad()(lambda: model(tokens, logits_to_keep=1).logits[0].float())
    return _seconds(run, tokens.device), run()


def _step(model: Any, tokens: Tensor) -> tuple[float, Tensor]:
    """With the gradient of the first layer's adapter, which has come through all the others."""
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    gradient = next(p.grad for name, p in model.named_parameters() if "experts.lora_B" in name)
    model.zero_grad()
    optimizer = model_training.idle_optimizer(model)
    run = functools.partial(model_training.step, model, optimizer, tokens)
    return _seconds(run, tokens.device), gradient


def _transfer_seconds(model: Any, device: torch.device) -> float:
    """For all that is in host memory, with nothing else to do."""
    parts = parts_in(parameter for parameter in model.parameters() if parameter.is_cpu)
    return _seconds(lambda: all(p.to(device, non_blocking=True).dim() for p in parts), device)


def _by_accelerate(model: Any, on_host: list[str], device: torch.device) -> Any:
    """With our placement, since accelerate would take packed weights for floats and keep fewer."""
    from accelerate import dispatch_model

    owners = {name.rpartition(".")[0] for name in model.state_dict()}
    owners |= {name.rpartition(".")[0] for name, _ in model.named_buffers()}
    places = {name: "cpu" if name in on_host else device.index for name in owners}
    return dispatch_model(twin(model), places, main_device=device.index)


def _row(work: str, name: str, ours: Any, resident: Any, transfer: float | None = None) -> Row:
    if work == "LoRA step":
        error = (ours[1] - resident[1]).norm() / resident[1].norm()
        if not error < 0.1:  # attention's backward pass sums in no fixed order
            raise WrongResultError(f"the gradient differs from the resident one by {error:.0%}")
    else:
        check_logits(name, ours[1], resident[1], is_quantized=False)
    return {
        "work": work,
        "offloaded by": name,
        "ms": 1e3 * ours[0],
        "resident ms": 1e3 * resident[0],
        "transfer ms": transfer and 1e3 * transfer,
        "times the longer": transfer and ours[0] / max(resident[0], transfer),
    }


def measure(model: Any, count: int, limit: int) -> list[Row]:
    """`model` is on the card. The contenders cannot take turns, as only one fits."""
    device, words = model.eval().device, model.config.vocab_size
    text, prompt = (torch.randint(words, (1, n), device=device) for n in (2 * DECODED, count))
    batch = model_training.random_tokens(model, -(-count // _PROMPTS_TO_A_BATCH))
    trained = adapted(twin(model), rank=_RANK)
    trained.gradient_checkpointing_enable()
    decoded, prompted, stepped = _decode(model, text), _prompt(model, prompt), _step(trained, batch)
    trained.cpu()
    model.cpu()

    with _held_to(limit, device):
        offload(model, device, memory=int(_FOR_INFERENCE * limit))
        on_host = [name.rpartition(".")[0] for name, p in model.named_parameters() if p.is_cpu]
        rows = [_row("a token", OURS, _decode(model, text), decoded)]
        transfer = _transfer_seconds(model, device)
        rows.append(_row("prompt", OURS, _prompt(model, prompt), prompted, transfer))
        model.cpu()
    with _held_to(limit, device):
        offload(trained, device, memory=int(_FOR_TRAINING * limit))
        transfer = 2 * _transfer_seconds(trained, device)
        rows.append(_row("LoRA step", OURS, _step(trained, batch), stepped, transfer))
        trained.cpu()
    with _held_to(limit, device):
        for parameter in model.parameters():  # accelerate does not pin
            parameter.data = parameter.data.clone()
        theirs = _decode(_by_accelerate(model, on_host, device), text, rounds=1)
    return [_row("a token", "accelerate", theirs, decoded), *rows]
