"""DDP and FSDP2, with every expert on every rank."""

import importlib
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import onednn_ops
from onednn_ops._compile.rewrites import rewrite
from onednn_ops.nn import MoE
from onednn_ops.nn._packed_weight import PackedWeight

from .common import HIDDEN, Network, assert_trains_alike, packed_twins, scenario, twins


@scenario
def ddp(mesh, folder):
    model, single = twins(Network())
    assert_trains_alike(DistributedDataParallel(model), single)


class Stock(nn.Sequential):
    def forward(self, x):  # torch.compile skips a model whose code is all torch's
        for layer in self:
            x = x + layer(x).relu()
        return x


@scenario
def the_backends_rewrites_reach_each_of_ddps_buckets(mesh, folder):
    graphs = []

    def backend(module, inputs):
        rewrite(module)
        graphs.append(module.code)
        return module

    model, single = twins(Stock(*(nn.Linear(600, 600) for _ in range(2))))
    compiled = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=backend)
    assert_trains_alike(compiled, single, lambda rank: torch.randn(2, 600))
    assert [code.count("onednn_ops.linear") for code in graphs] == [1, 1]


@scenario
def fsdp2(mesh, folder):
    model, single = twins(Network())
    for module in model.grouped, model.moe.experts, model:
        fully_shard(module, mesh=mesh)
    assert_trains_alike(model, single)


@scenario
def packed_weights_under_ddp(mesh, folder):
    model, single = packed_twins("int4")
    parallel = DistributedDataParallel(model)
    with torch.profiler.profile() as profile:
        assert_trains_alike(parallel, single)
    broadcasts = [e for e in profile.events() if e.name == "gloo:broadcast"]
    assert len(broadcasts) <= 2  # of the order of its buckets, once


@scenario
def packed_weights_under_fsdp2(mesh, folder):
    for format, experts, block in ("int4", 8, None), ("nvfp4", 5, None), ("fp8", 8, (3, 8)):
        model, single = packed_twins(format, experts, block)
        for module in model.grouped, model.moe.experts, model:
            fully_shard(module, mesh=mesh)
        local = model.moe.experts.up.to_local()
        assert isinstance(local, PackedWeight)
        assert local.nbytes <= single.moe.experts.up.nbytes * -(-experts // mesh.size()) / experts
        assert_trains_alike(model, single)


@scenario
def adapters_on_packed_experts_under_ddp_and_fsdp2(mesh, folder):
    peft = pytest.importorskip("peft")
    importlib.import_module("onednn_ops.integrations.peft")
    targets = {"target_parameters": ["experts.up", "experts.down"], "init_lora_weights": False}
    for wrap in DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh):
        layer = onednn_ops.optimize(MoE(HIDDEN, 12, 8, 2), weights="int4")
        model, single = twins(peft.get_peft_model(layer, peft.LoraConfig(r=2, **targets)))
        with mock.patch.object(nn.utils.parametrize, "register_parametrization", None):
            assert_trains_alike(wrap(model), single)
