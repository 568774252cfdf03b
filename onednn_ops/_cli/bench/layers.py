"""The MoE layers that are measured, and how tokens are routed to their experts."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layer:
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    output_major: bool = True  # weights are stored [E, out, in], as transformers has most

    def projection(self, name: str) -> tuple[int, int]:
        """K and N."""
        return (
            (self.hidden, 2 * self.intermediate)
            if name == "up"
            else (self.intermediate, self.hidden)
        )

    def route(self, tokens: int, routing: str) -> Tensor:
        """Rows for each expert. Skewed routing draws experts by Zipf's law."""
        popularity = torch.ones(self.experts)
        if routing == "skewed":
            popularity /= torch.randperm(self.experts) + 1
        chosen = torch.multinomial(popularity.expand(tokens, -1), self.top_k)
        return chosen.flatten().bincount(minlength=self.experts)


LAYERS = {
    "granite": Layer(1024, 512, 32, 8),
    "qwen3": Layer(2048, 768, 128, 8),
    "gpt-oss": Layer(2880, 2880, 32, 4, output_major=False),
    "mixtral": Layer(4096, 14336, 8, 2),
}
ROUTINGS = ("uniform", "skewed")
