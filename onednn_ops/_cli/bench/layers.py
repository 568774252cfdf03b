"""The MoE layers that are measured, and how tokens are routed to their experts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import Gate

DECODE_TOKENS = 16
ROTATED_BYTES = 400 << 20  # several times any cache
_ROTATED_TOKENS = 1 << 18


def rotated_copies(size: int) -> int:
    """How many inputs of `size` bytes must take turns, for each to come from memory."""
    return math.ceil(ROTATED_BYTES / size)


def mean_experts(routings: Sequence[Tensor]) -> float:
    return sum(len(ids.unique()) for ids in routings) / len(routings)


@dataclass(frozen=True)
class Layer:
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    output_major: bool = True  # weights are stored [E, out, in], as transformers has most
    biased: bool = False
    swish_alpha: float = 1.0
    gate: Gate = Gate()  # noqa: RUF009 (it is frozen)

    @property
    def expert_size(self) -> int:
        return 3 * self.hidden * self.intermediate

    def projection(self, name: str) -> tuple[int, int]:
        """K and N."""
        return (
            (self.hidden, 2 * self.intermediate)
            if name == "up"
            else (self.intermediate, self.hidden)
        )

    def random_weight(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """[E,K,N], stored as the model stores it."""
        k, n = self.projection(name)
        shape = (self.experts, n, k) if self.output_major else (self.experts, k, n)
        weight = torch.empty(shape, device=device, dtype=dtype).normal_(std=k**-0.5)
        return weight.mT if self.output_major else weight

    def choose(self, tokens: int, routing: str) -> Tensor:
        """Each token's experts. Skewed routing draws them by Zipf's law."""
        if routing == "single":
            return torch.randint(self.experts, ()).repeat(tokens, self.top_k)
        popularity = torch.ones(self.experts)
        if routing == "skewed":
            popularity /= torch.randperm(self.experts) + 1
        return torch.multinomial(popularity.expand(tokens, -1), self.top_k)

    def rotation(
        self, tokens: int, routing: str, expert_bytes: int, device: torch.device
    ) -> list[Tensor]:
        """Routings that between them read more weights than a cache holds."""
        # Many tokens keep a CPU so long that two must do. On a GPU they clear the cache themselves.
        most = 2 if device.type == "cpu" and tokens > DECODE_TOKENS else _ROTATED_TOKENS / tokens
        routings: list[Tensor] = []
        read = 0
        while len(routings) < most and read < ROTATED_BYTES:
            routings.append(self.choose(tokens, routing))
            read += len(routings[-1].unique()) * expert_bytes
        return routings


LAYERS = {
    "granite": Layer(1024, 512, 32, 8),
    "qwen3": Layer(2048, 768, 128, 8),
    "gpt-oss": Layer(
        2880,
        2880,
        32,
        4,
        output_major=False,
        biased=True,
        swish_alpha=1.702,
        gate=Gate(interleaved=True, limit=7.0, linear_offset=1.0),
    ),
    "mixtral": Layer(4096, 14336, 8, 2),
    "256-experts": Layer(2048, 512, 256, 8),
    "1024-experts": Layer(1024, 256, 1024, 8),
    "odd": Layer(1001, 503, 31, 3),
}
ROUTINGS = ("uniform", "skewed", "single")


def default_sets(device: torch.device) -> list[tuple[list[str], list[str]]]:
    """Layers with their routings: those of real models, and then the hard cases."""
    real = ["granite"] if device.type == "cpu" else ["granite", "qwen3", "gpt-oss", "mixtral"]
    return [
        (real, ["uniform", "skewed"]),
        (real[:2], ["single"]),
        (["256-experts", "1024-experts", "odd"], ["uniform"]),
    ]
