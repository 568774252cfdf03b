"""Trains the demo's model."""

import torch
from torch import Tensor

from ..._core.progress import progress
from . import implementations
from .implementations import Implementation
from .model import LanguageModel, Run
from .text import BATCH, windows

_PEAK_LEARNING_RATE = 4e-3
_BALANCING_WEIGHT = 0.01


def predict(model: LanguageModel, batch: Tensor, run: Run) -> tuple[Tensor, Tensor]:
    logits = model(batch[:, :-1], run)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()), logits


@torch.no_grad()
def evaluate(model: LanguageModel, batch: Tensor) -> float:
    return predict(model, batch, Run(implementations.with_onednn_ops))[0].item()


def new_optimizer(model: LanguageModel, learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.95), fused=True)


def take_step(
    model: LanguageModel,
    optimizer: torch.optim.Optimizer,
    batch: Tensor,
    implementation: Implementation,
) -> Tensor:
    run = Run(implementation)
    loss, _ = predict(model, batch, run)
    optimizer.zero_grad()
    (loss + _BALANCING_WEIGHT * sum(run.imbalances)).backward()
    optimizer.step()
    return loss.detach()


def train(model: LanguageModel, text: Tensor, steps: int) -> None:
    optimizer = new_optimizer(model, _PEAK_LEARNING_RATE)
    # The rate rises for a twentieth of the steps, and falls to zero over the last half.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 20 * (step + 1) / steps, 2 * (1 - step / steps))
    )
    losses: list[Tensor] = []

    def label(_: int) -> str:
        return f"training, loss {losses[-1]:.2f}" if losses else "training"

    for _ in progress(range(steps), label):
        losses.append(
            take_step(model, optimizer, windows(text, BATCH), implementations.with_onednn_ops)
        )
        schedule.step()
