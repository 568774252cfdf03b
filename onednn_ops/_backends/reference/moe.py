"""An MoE layer's steps around its products."""

import torch

from ..._runtime.problems import Combine, GateBackward, Permute, SortSlots
from .base import solve, wide
from .eltwise import activate_gated, gated_gradient


@solve.register
def _sort_slots(p: SortSlots) -> None:
    offsets, row_of_slot, token_of_row = p.parts()
    experts, ids = len(offsets), p.ids.flatten().long()
    skipped = (ids < 0) | (ids >= experts)
    ids = ids.masked_fill(skipped, experts)
    slot_of_row = ids.argsort(stable=True)
    offsets.copy_(ids.bincount(minlength=experts)[:experts].cumsum(0))
    row_of_slot.copy_(slot_of_row.argsort().masked_fill(skipped, -1))
    tokens = slot_of_row // max(p.ids.shape[1], 1)
    token_of_row.copy_(tokens.masked_fill(skipped[slot_of_row], 0))


@solve.register
def _permute(p: Permute) -> None:
    tokens, choices = (p.row_of_slot >= 0).nonzero(as_tuple=True)
    p.out[p.row_of_slot[tokens, choices]] = p.tokens[tokens]


@solve.register
def _combine(p: Combine) -> None:
    total = wide(torch.zeros_like(p.out))
    for choice, rows in enumerate(p.row_of_slot.T):
        terms = wide(p.rows[rows])
        if p.weights is not None:
            terms = terms * p.weights[:, choice, None]
        total += torch.where(rows[:, None] >= 0, terms, 0)
    p.out.copy_(total)


@solve.register
def _gate_backward(p: GateBackward) -> None:
    row_of_slot = p.row_of_slot.view(p.weights.shape)
    tokens, choices = (row_of_slot >= 0).nonzero(as_tuple=True)
    rows, weights = row_of_slot[tokens, choices], wide(p.weights[tokens, choices])[:, None]
    z = wide(p.pre_activation[rows])
    hidden = activate_gated(z, p.activation, p.gate, p.pre_activation)
    grad = torch.zeros_like(hidden) if p.grad is None else wide(p.grad[rows])

    p.out[rows] = weights[:, 0].to(p.out.dtype)
    if p.weighted is not None:
        p.weighted[rows] = (weights * hidden).to(p.weighted.dtype)
    if p.grad_pre_activation is not None:
        grad_z = gated_gradient(z, weights * grad, p.activation, p.gate, p.pre_activation)
        p.grad_pre_activation[rows] = grad_z.to(p.grad_pre_activation.dtype)
    if p.grad_weights is not None:
        sums = (grad * hidden).sum(1)
        if p.down_bias is not None:
            experts = torch.searchsorted(p.offsets, rows, right=True)
            sums += (wide(p.grad_out[tokens]) * p.down_bias[experts]).sum(1)
        p.grad_weights.zero_()[tokens, choices] = sums.to(p.grad_weights.dtype)
