"""The demo's byte-level mixture-of-experts language model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from ...nn import MoE, Routing
from .implementations import Implementation

BYTES = 256
# The MoE layer is Granite 3.1 1B-A400M's, at a quarter of its width.
WIDTH = 256
HEADS = 4
LAYERS = 2
EXPERTS = 32
EXPERT_WIDTH = 128
TOP_K = 8
LONGEST_TEXT = 256


@dataclass
class Run:
    """What a pass through the model needs besides the text. The tables are keyed by layer."""

    implementation: Implementation
    # Given a table, attention continues from the keys and values in it, and adds to them.
    cache: dict[int, Tensor] | None = None
    # Given a table, the routers repeat the choices in it, or else record theirs.
    choices: dict[int, Tensor] | None = None
    imbalances: list[Tensor] = field(default_factory=list)


class Layer(torch.nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.attention_norm = torch.nn.LayerNorm(WIDTH)
        self.attention_in = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.experts_norm = torch.nn.LayerNorm(WIDTH)
        self.moe = MoE(WIDTH, EXPERT_WIDTH, EXPERTS, TOP_K)

    def forward(self, x: Tensor, attention_bias: Tensor, run: Run) -> Tensor:
        x = x + self._attend(self.attention_norm(x), attention_bias, run)
        return x + self._mix_experts(self.experts_norm(x).flatten(0, 1), run).view_as(x)

    def _attend(self, x: Tensor, bias: Tensor, run: Run) -> Tensor:
        projected = self.attention_in(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        queries, remembered = projected.split([1, 2])
        if run.cache is not None:
            if self.index in run.cache:
                remembered = torch.cat([run.cache[self.index], remembered], dim=-2)
            run.cache[self.index] = remembered
        keys, values = remembered.unbind()
        bias = bias[:, :, keys.shape[-2] - x.shape[1] : keys.shape[-2], : keys.shape[-2]]
        heads = functional.scaled_dot_product_attention(queries.squeeze(0), keys, values, bias)
        return self.attention_out(heads.transpose(1, 2).flatten(2))

    def _mix_experts(self, x: Tensor, run: Run) -> Tensor:
        routing = self.moe.route(x)
        if run.choices is not None:
            ids = run.choices.setdefault(self.index, routing.expert_ids)
            routing = Routing(ids, routing.logits.gather(1, ids).softmax(1), routing.logits)
        if torch.is_grad_enabled():
            run.imbalances.append(self.moe.balancing_loss(routing))
        return run.implementation(self.moe.experts, x, routing.expert_ids, routing.expert_weights)


def _causal_distance_bias() -> Tensor:
    """ALiBi: each head prefers near bytes at a rate of its own, so positions need no training."""
    positions = torch.arange(LONGEST_TEXT)
    distances = positions[:, None] - positions
    slopes = 2.0 ** (1 - torch.arange(HEADS)).view(1, HEADS, 1, 1)
    return (-slopes * distances).masked_fill(distances < 0, -torch.inf)


class LanguageModel(torch.nn.Module):
    attention_bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(BYTES, WIDTH)
        self.layers = torch.nn.ModuleList(Layer(index) for index in range(LAYERS))
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.head = torch.nn.Linear(WIDTH, BYTES, bias=False)
        self.register_buffer("attention_bias", _causal_distance_bias(), persistent=False)

    def forward(self, text: Tensor, run: Run) -> Tensor:
        """`[batch, length]` bytes -> `[batch, length, 256]` float32 logits of each next byte."""
        x = self.embedding(text)
        for layer in self.layers:
            x = layer(x, self.attention_bias, run)
        return self.head(self.norm(x)).float()

    @torch.no_grad()
    def generate(
        self, prompt: bytes, length: int, implementation: Implementation, temperature: float = 0.6
    ) -> bytes:
        """The prompt and `length` bytes more. The random draws are the same on every call."""
        device = self.attention_bias.device
        generator = torch.Generator(device).manual_seed(0)
        run = Run(implementation, cache={})
        pieces = [torch.tensor([list(prompt)], device=device)]
        for _ in range(length):
            odds = (self(pieces[-1], run)[:, -1] / temperature).softmax(-1)
            pieces.append(odds.multinomial(1, generator=generator))
        return bytes(torch.cat(pieces, dim=1)[0].tolist())
