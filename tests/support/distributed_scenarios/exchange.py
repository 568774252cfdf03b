"""Sending tokens to the ranks that hold their experts, and back."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from onednn_ops import Gate
from onednn_ops.distributed import shard_experts
from onednn_ops.nn import Experts, MoE

from .common import HIDDEN, gradients, scenario, twins


def assert_exchange_is_right(mesh, layer, ids, run=Experts.__call__, needs_x=lambda rank: True):
    """`ids` holds each rank's."""
    ranks, rank, dtype = mesh.size(), mesh.get_local_rank(), layer.up.dtype
    sharded = copy.deepcopy(layer)
    shard_experts(sharded, mesh)
    inputs, grads = [], []
    for owner, chosen in enumerate(ids):
        x = torch.randn(*chosen.shape[:-1], HIDDEN, dtype=dtype).requires_grad_(needs_x(owner))
        unused = (chosen < 0) | (chosen >= layer.num_experts)
        weights = torch.rand(chosen.shape, dtype=dtype).masked_fill(unused, torch.nan)
        inputs.append((x, chosen, weights.requires_grad_()))
        grads.append(torch.randn_like(x))
    mine = copy.deepcopy(inputs[rank])
    want, got = [layer(*each) for each in inputs], run(sharded, *mine)
    assert_close(got, want[rank])
    got.backward(grads[rank])
    torch.autograd.backward(want, grads)
    assert_close([t.grad for t in mine], [t.grad for t in inputs[rank]])
    means = {n: None if g is None else g / ranks for n, g in gradients(layer).items()}
    assert_close(gradients(sharded), means)
    return sharded


@scenario
def a_rank_that_receives_nothing(mesh, folder):
    ids = [torch.randint(8 // mesh.size(), 8, (7, 2)) for _ in range(mesh.size())]
    layer = assert_exchange_is_right(mesh, Experts(HIDDEN, 12, 8), ids)
    assert layer.up.grad.to_local().any() == (mesh.get_local_rank() > 0)


@scenario
def a_rank_without_tokens_that_wants_no_gradient(mesh, folder):
    ids = [torch.randint(8, (6 * rank, 2)) for rank in range(mesh.size())]
    for frozen in False, True:
        layer = Experts(HIDDEN, 12, 8).requires_grad_(not frozen)
        assert_exchange_is_right(mesh, layer, ids, needs_x=bool)


@scenario
def no_rank_has_tokens(mesh, folder):
    assert_exchange_is_right(mesh, Experts(HIDDEN, 12, 8), [torch.zeros(0, 2).int()] * mesh.size())


@scenario
def random_layers_and_routings(mesh, folder):
    def draw(high):
        return int(torch.randint(high, ()))

    for seed in range(12):
        torch.manual_seed(seed)
        experts, top_k = 1 + draw(9), 1 + draw(4)
        gate = [None, Gate(), Gate(True, 0.5, 1.0)][draw(3)]
        dtype = [torch.float32, torch.float64][seed % 4 == 3]
        layer = Experts(HIDDEN, 1 + draw(20), experts, bias=bool(draw(2)), gate=gate, dtype=dtype)
        shapes = [[draw(5) for _ in range(draw(3))] for _ in range(mesh.size())]
        ids = [torch.randint(-2, experts + 2, (*shape, top_k)) for shape in shapes]
        assert_exchange_is_right(mesh, layer, ids)


@scenario
def recomputed_and_compiled(mesh, folder):
    ids = [torch.randint(8, (6 * rank + 2, 2)) for rank in range(mesh.size())]
    for run in (
        lambda *arguments: checkpoint(*arguments, use_reentrant=False),
        lambda *arguments: checkpoint(*arguments, use_reentrant=True),
        torch.compile(lambda layer, x, *routing: layer(x * 1, *routing), backend="eager"),
    ):
        assert_exchange_is_right(mesh, Experts(HIDDEN, 12, 8), ids, run)


@scenario
def autocast_and_mixed_precision(mesh, folder):
    layer, single = twins(MoE(HIDDEN, 12, 8, 2))
    cast = copy.deepcopy(layer)
    shard_experts(layer, mesh)
    fully_shard(cast, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = torch.randn(mesh.size(), 9, HIDDEN)[mesh.get_local_rank()]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(layer(x), single(x))
    assert_close(cast(x), single.bfloat16()(x.bfloat16()))


@scenario
def the_host_is_read_once(mesh, folder):
    layer = MoE(HIDDEN, 12, 8, 2)
    shard_experts(layer, mesh)
    x = torch.randn(9, HIDDEN, requires_grad=True)
    reads = mock.Mock(wraps=torch.Tensor.tolist)
    with (
        mock.patch.object(torch.Tensor, "tolist", lambda t: reads(t)),
        torch.profiler.profile() as profile,
    ):
        layer(x).sum().backward()
    names = [event.name for event in profile.events()]
    assert reads.call_count == 1
    assert not {"aten::item", "aten::nonzero"} & set(names)
    assert names.count("gloo:all_to_all") == 5
    assert names.count("onednn_ops::_moe") == names.count("onednn_ops::_moe_backward") == 1


@scenario
def bad_input_is_named_before_any_exchange(mesh, folder):
    layer, broken = MoE(HIDDEN, 12, 8, 2), MoE(HIDDEN, 12, 8, 2)
    broken.experts.norm = nn.LayerNorm(HIDDEN)
    with pytest.raises(ValueError, match=r"1\.experts cannot be sharded"):
        shard_experts(nn.Sequential(layer, broken), mesh)
    assert not isinstance(layer.experts.up, DTensor)
    with pytest.raises(ValueError, match=r"model has no onednn_ops\.nn\.Experts"):
        shard_experts(nn.Linear(2, 2), mesh)
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh; got ProcessGroup"):
        shard_experts(layer, mesh.get_group())
    shard_experts(layer, mesh)
    with pytest.raises(ValueError, match="experts is sharded already"):
        shard_experts(layer, mesh)
    if dist.get_rank() == 0:  # alone, so an exchange would never end
        x, ids = torch.ones(2, 3, HIDDEN), torch.zeros(2, 3, 1).long()
        with pytest.raises(ValueError, match="x must have shape"):
            layer.experts(x[..., 1:], ids, ids.float())
        with pytest.raises(ValueError, match="expert_weights must have shape"):
            layer.experts(x, ids, torch.ones(3, 2, 1))
        with pytest.raises(TypeError, match="expert_ids must be"):
            layer.experts(x, ids.float(), ids.float())
