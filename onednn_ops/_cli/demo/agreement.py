"""Compares the demo model's loss, logits and gradients with stock PyTorch's."""

import torch
from torch import Tensor

from . import implementations
from .model import LanguageModel, Run
from .training import predict

# As a share of a tensor's largest value. float32 sums differ only in their order. In bfloat16,
# every layer on either side also rounds to 8 bits.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-4}


def _results(model: LanguageModel, batch: Tensor, run: Run) -> dict[str, tuple[Tensor, ...]]:
    loss, logits = predict(model, batch, run)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return {"loss": (loss.detach(),), "logits": (logits.detach(),), "gradients": gradients}


def _difference(ours: Tensor, stock: Tensor) -> Tensor:
    return (ours.float() - stock.float()).abs().max() / stock.abs().max()


def report_agreement(model: LanguageModel, batch: Tensor, dtype: torch.dtype) -> bool:
    # Both sides use one choice of experts: at a near tie, a last bit would change it.
    choices: dict[int, Tensor] = {}
    stock = _results(model, batch, Run(implementations.with_loop, choices=choices))
    ours = _results(model, batch, Run(implementations.with_onednn_ops, choices=choices))
    print("\nAgreement with stock PyTorch: the largest difference over a tensor's largest value")
    verdicts, tolerance = [], _TOLERANCES[dtype]
    for name in stock:
        worst = torch.stack(list(map(_difference, ours[name], stock[name]))).max().item()
        verdicts.append(worst <= tolerance)
        print(f"  {name:<10} {worst:.1e}  {'ok' if verdicts[-1] else 'BAD'}, limit {tolerance:.1e}")
    return all(verdicts)
