"""The list of scenarios, their model, and its comparison with one process's."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import onednn_ops
from onednn_ops.nn import MoE
from onednn_ops.nn._packed_weight import PackedWeight

SCENARIOS = {}
HIDDEN = 16


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Network(nn.Module):
    def __init__(self, experts=8):
        super().__init__()
        self.first = onednn_ops.nn.InnerProduct(HIDDEN, HIDDEN, activation="gelu")
        self.prelu = onednn_ops.nn.PReLU(HIDDEN)
        self.grouped = onednn_ops.nn.GroupedLinear(3, HIDDEN, HIDDEN)
        self.moe = MoE(HIDDEN, 12, experts, 2, bias=True)
        self.last = onednn_ops.nn.Linear(HIDDEN, 5)

    def forward(self, x):
        x = self.grouped(self.prelu(self.first(x)), torch.tensor([len(x) // 2] * 2 + [len(x)]))
        return self.last(x + self.moe(x, self.moe.route(x)))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients(model):
    return {n: None if p.grad is None else whole(p.grad) for n, p in model.named_parameters()}


def assert_trains_alike(parallel, single, batch=lambda rank: torch.randn(5 * rank, HIDDEN)):
    """Two steps, in which the first rank has no tokens."""
    if isinstance(parallel, FSDPModule) and torch.__version__ < "2.9":
        pytest.skip("on gloo, torch 2.8's FSDP2 sums the ranks' gradients, for any module")
    ranks, rank = dist.get_world_size(), dist.get_rank()
    inner = getattr(parallel, "module", parallel)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05) for model in (parallel, single)]

    def result(model, x):
        out = model(x)
        return getattr(out, "logits", out)

    for step in range(2):
        torch.manual_seed(step)
        batches = [batch(each) for each in range(ranks)]
        want, got = [result(single, x) for x in batches], result(parallel, batches[rank])
        assert_close(got, want[rank])
        got.sin().sum().div(10).backward()
        sum(out.sin().sum() for out in want).div(10 * ranks).backward()
        assert_close(gradients(inner), gradients(single))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def twins(model):
    return model, copy.deepcopy(model)


def packed_twins(format, experts=8, block=None):
    model = onednn_ops.optimize(Network(experts), weights={"*": format}, block=block)
    assert isinstance(model.moe.experts.up, PackedWeight)
    return twins(model)
