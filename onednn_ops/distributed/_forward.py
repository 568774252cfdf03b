"""The forward pass of an experts module whose parameters are divided among ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module

from .._core.checks import INDICES, check_dtype, check_placement
from .._ops.moe.unfused import Groups, routed_experts
from .._ops.registry import autocast
from ..nn._experts import Experts
from ..nn._tokens import as_rows, check_routing, check_tokens
from ._exchange import on_owning_ranks


def _local_view(module: Module, ranks: int) -> Module:
    """The module as it would be if it had this rank's experts alone."""
    parameters: dict[str, Tensor | None] = dict(module._parameters)
    for name, parameter in parameters.items():
        if isinstance(parameter, DTensor):
            parameters[name] = share = parameter.to_local()
            if share.grad_fn is not None:  # DDP and FSDP average over the ranks too
                share.register_hook(lambda grad: grad / ranks)
    local = object.__new__(type(module))
    vars(local).update(vars(module), _parameters=parameters, num_experts=len(share))
    return local


@torch.compiler.disable  # type: ignore[untyped-decorator]
def sharded_forward(module: Any, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    weight = next(module.parameters())
    mesh = weight.device_mesh
    if isinstance(module, Experts):
        check_tokens(x, module.hidden)
        (x,) = autocast(x)
    check_routing(x, expert_ids, expert_weights)
    check_dtype("expert_ids", expert_ids.dtype, INDICES)
    check_placement(x=x, expert_ids=expert_ids, expert_weights=expert_weights)

    def local_experts(rows: Tensor, ids: Tensor) -> Tensor:
        local, ones = _local_view(module, mesh.size()), rows.new_ones(len(rows), 1)
        return type(module).forward(local, rows, ids.unsqueeze(1), ones)

    def every_expert(rows: Tensor, groups: Groups) -> Tensor:
        return on_owning_ranks(rows, groups.offsets, mesh.get_group(), local_experts)

    rows, ids, weights = map(as_rows, (x, expert_ids, expert_weights))
    out = routed_experts(rows, ids, weights, len(weight), every_expert)
    return out if x.dim() == 2 else out.view(x.shape)
