import torch
from torch import Tensor

from .._core import gate as _gate
from .._core.eltwise import Eltwise
from .._core.gate import Gate
from .._core.lora import Lora
from .._ops.moe.api import moe
from ._construction import check_activation, check_sizes, initialise_as_linear
from ._packed_weight import operand_of
from ._tokens import as_rows, check_routing, check_tokens

PLAIN_GATE = Gate()


class Experts(torch.nn.Module):
    """The parameters of `onednn_ops.moe`, under its names, for use with a router of your own.

    `up` is `[experts, 2 * intermediate, hidden]`, without the 2 if `gate` is None, and `down` is
    `[experts, hidden, intermediate]`. With `bias`, each has an `up_bias` or `down_bias` of its
    first two sizes. Each expert is initialised as two `torch.nn.Linear` are.
    """

    up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        *,
        bias: bool = False,
        activation: Eltwise | str | None = "silu",
        gate: Gate | None = PLAIN_GATE,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden=hidden, intermediate=intermediate, experts=experts)
        _gate.as_arguments(gate)
        check_activation(activation)
        self.hidden, self.intermediate, self.num_experts = hidden, intermediate, experts
        self.activation, self.gate = activation, gate

        def parameter(*shape: int) -> torch.nn.Parameter:
            return torch.nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype))

        width = intermediate if gate is None else 2 * intermediate
        self.up, self.down = parameter(width, hidden), parameter(hidden, intermediate)
        self.register_parameter("up_bias", parameter(width) if bias else None)
        self.register_parameter("down_bias", parameter(hidden) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialise_as_linear(self.up, self.up_bias)
        initialise_as_linear(self.down, self.down_bias)

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor,
        expert_weights: Tensor,
        *,
        up_lora: Lora | None = None,
        down_lora: Lora | None = None,
    ) -> Tensor:
        """x is `[..., hidden]`, as the result is. The ids and their weights are `[..., top_k]`."""
        check_tokens(x, self.hidden)
        check_routing(x, expert_ids, expert_weights)
        out = moe(
            as_rows(x),
            as_rows(expert_ids),
            as_rows(expert_weights),
            operand_of(self.up),
            operand_of(self.down),
            up_bias=self.up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            gate=self.gate,
            up_lora=up_lora,
            down_lora=down_lora,
        )
        return out if x.dim() == 2 else out.view(x.shape)

    def extra_repr(self) -> str:
        return (
            f"hidden={self.hidden}, intermediate={self.intermediate}, experts={self.num_experts}, "
            f"bias={self.up_bias is not None}, activation={self.activation!r}, gate={self.gate}"
        )
