"""Training and saving whole models after `shard_experts`."""

import copy
import importlib
import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from onednn_ops.distributed import shard_experts
from onednn_ops.nn import MoE
from onednn_ops.nn._packed_weight import PackedWeight
from support.docs import run_examples

from .common import (
    HIDDEN,
    Network,
    assert_trains_alike,
    gradients,
    packed_twins,
    scenario,
    twins,
    whole,
)


@scenario
def sharded_experts_under_ddp(mesh, folder):
    model, single = twins(Network())
    if dist.get_rank():
        model.moe.reset_parameters()  # the first rank's values count
    shard_experts(model, mesh)
    assert len(model.moe.experts.up.to_local()) == 8 // mesh.size()
    assert_trains_alike(DistributedDataParallel(model), single)


@scenario
def experts_that_the_ranks_do_not_divide_under_fsdp2(mesh, folder):
    model, single = twins(Network(experts=5))  # of four ranks, the last holds none
    fully_shard(model, mesh=mesh, ignored_params=shard_experts(model, mesh))
    assert_trains_alike(model, single)


@scenario
def every_rank_keeps_a_shared_expert(mesh, folder):
    model, single = twins(MoE(HIDDEN, 12, 8, 2, shared_intermediate=6))
    assert [*map(id, shard_experts(model, mesh))] == [*map(id, model.experts.parameters())]
    assert not isinstance(model.shared.up, DTensor)
    assert_trains_alike(DistributedDataParallel(model), single)


@scenario
def two_dimensions(mesh, folder):
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("data", "experts"))
    model, single = twins(Network())
    with pytest.raises(ValueError, match="mesh must have one dimension"):
        shard_experts(model, grid)
    shard_experts(model, grid["experts"])
    fully_shard(model.moe.experts, mesh=grid["data"])
    fully_shard(model, mesh=mesh)
    assert_trains_alike(model, single)


@scenario
def packed_experts_are_sharded(mesh, folder):
    for format, experts in ("int4", 8), ("nvfp4", 5):
        model, single = packed_twins(format, experts)
        fully_shard(model, mesh=mesh, ignored_params=shard_experts(model, mesh))
        assert isinstance(model.moe.experts.up.to_local(), PackedWeight)
        assert_trains_alike(model, single)


@scenario
def the_experts_come_in_the_models_order(mesh, folder):
    model = nn.Sequential(*(MoE(HIDDEN, 12, 8, 2, bias=True) for _ in range(5)))
    experts = shard_experts(model, mesh)
    in_order = [p for name, p in model.named_parameters() if ".experts." in name]
    assert [*map(id, experts)] == [*map(id, in_order)]


def recipes(mesh):
    """Each of the manual's: the model to call, its optimizer's groups, and one process's twin."""
    model, single = twins(Network())
    experts = shard_experts(model, mesh)
    others = [p for p in model.parameters() if p not in experts]
    yield DistributedDataParallel(model), [{"params": experts}, {"params": others}], single
    if torch.__version__ < "2.9":
        return
    model, single = twins(Network())
    fully_shard(model, mesh=mesh, ignored_params=shard_experts(model, mesh))
    yield model, model.parameters(), single
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("data", "experts"))
    model, single = twins(Network())
    shard_experts(model, grid["experts"])
    fully_shard(model.moe.experts, mesh=grid["data"])
    yield fully_shard(model, mesh=mesh), model.parameters(), single


@scenario
def clipping_and_loss_scaling_in_each_recipe(mesh, folder):
    for model, groups, single in recipes(mesh):
        optimizer, scaler = torch.optim.SGD(groups, 0.1), torch.amp.GradScaler("cpu", 8.0)
        inner, x = getattr(model, "module", model), torch.randn(mesh.size(), 6, HIDDEN)
        for foreach in False, True:
            optimizer.zero_grad(), single.zero_grad()
            scaler.scale(model(x[dist.get_rank()]).square().sum()).backward()
            sum(single(each).square().sum() for each in x).div(len(x)).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
            assert_close(whole(norm), nn.utils.clip_grad_norm_(single.parameters(), 0.5))
            assert_close(gradients(inner), gradients(single))
            scaler.update()

        # One rank's experts overflow, and every rank skips the step.
        before = whole(inner.last.weight.detach()).clone()
        optimizer.zero_grad()
        scaler.scale(model(x[0]).sum()).backward()
        if dist.get_rank() == 0:
            inner.moe.experts.up.grad.to_local().fill_(torch.inf)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
        assert torch.equal(whole(inner.last.weight.detach()), before)


@scenario
def a_checkpoint_moves_between_layouts(mesh, folder):
    model, single = twins(Network(experts=5))
    shard_experts(model, mesh)
    dcp.save(model.state_dict(), checkpoint_id=folder / "sharded")
    dcp.save(single.state_dict(), checkpoint_id=folder / "plain")

    plain = Network(experts=5).state_dict()
    dcp.load(plain, checkpoint_id=folder / "sharded")
    assert_close(plain, single.state_dict(), atol=0, rtol=0)

    with torch.device("meta"):
        large = Network(experts=5)
    shard_experts(large, mesh)
    dcp.load(large.to_empty(device="cpu").state_dict(), checkpoint_id=folder / "plain")
    assert_trains_alike(DistributedDataParallel(large), single)


@scenario
def tied_weights_stay_tied_and_a_copy_is_its_own(mesh, folder):
    model = nn.Sequential(MoE(HIDDEN, 12, 8, 2), MoE(HIDDEN, 12, 8, 2))
    model[1].experts.up = model[0].experts.up
    model, single = twins(model)
    assert len(shard_experts(model, mesh)) == 3
    assert_trains_alike(DistributedDataParallel(copy.deepcopy(model)), single)


@scenario
def a_transformers_model(mesh, folder):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    importlib.import_module("onednn_ops.integrations.transformers")
    config = transformers.GptOssConfig(
        vocab_size=32,
        hidden_size=HIDDEN,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
        num_local_experts=4,
        num_experts_per_tok=2,
        initializer_range=0.2,
    )
    build = transformers.AutoModelForCausalLM.from_config
    model, single = twins(build(config, experts_implementation="eager"))
    model.set_experts_implementation("onednn_ops")
    fully_shard(model, mesh=mesh, ignored_params=shard_experts(model, mesh))
    assert_trains_alike(model, single, lambda rank: torch.randint(32, (1, 3 + rank)))


@scenario
def the_example_learns_and_resumes(mesh, folder):
    train = runpy.run_path(str(Path(__file__).parents[3] / "examples/expert_parallel.py"))["train"]
    losses = train(mesh, 8, None)
    assert losses[-1] < 0.7 * losses[0]
    assert train(mesh, 4, folder / "run") + train(mesh, 4, folder / "run") == losses


@scenario
def the_manuals_examples(mesh, folder):
    os.chdir(folder)
    assert isinstance(run_examples("distributed.md")["model"][0].experts.up, DTensor)
