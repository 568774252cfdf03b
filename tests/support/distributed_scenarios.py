"""What each process of test_distributed.py runs. Every rank also works out one process's results.

PYTHONPATH=tests python -m support.distributed_scenarios RANKS FOLDER
"""

import contextlib
import copy
import datetime
import importlib
import os
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import onednn_ops
from onednn_ops import Gate
from onednn_ops._compile.rewrites import rewrite
from onednn_ops.distributed import shard_experts
from onednn_ops.nn import Experts, MoE
from onednn_ops.nn._packed_weight import PackedWeight
from support.docs import run_examples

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
def two_dimensions(mesh, folder):
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("data", "experts"))
    model, single = twins(Network())
    with pytest.raises(ValueError, match="mesh must have one dimension"):
        shard_experts(model, grid)
    shard_experts(model, grid["experts"])
    fully_shard(model.moe.experts, mesh=grid["data"])
    fully_shard(model, mesh=mesh)
    assert_trains_alike(model, single)


def packed_twins(format, experts=8, block=None):
    model = onednn_ops.optimize(Network(experts), weights={"*": format}, block=block)
    assert isinstance(model.moe.experts.up, PackedWeight)
    return twins(model)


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
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/expert_parallel.py"))["train"]
    losses = train(mesh, 8, None)
    assert losses[-1] < 0.7 * losses[0]
    assert train(mesh, 4, folder / "run") + train(mesh, 4, folder / "run") == losses


@scenario
def the_manuals_examples(mesh, folder):
    os.chdir(folder)
    assert isinstance(run_examples("distributed.md")["model"][0].experts.up, DTensor)


def run_rank(rank, ranks, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    mesh = init_device_mesh("cpu", (ranks,))
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        report = folder / f"{name}.{rank}"
        try:
            function(mesh, folder)
        except pytest.skip.Exception as reason:
            report.write_text(f"skipped: {reason}")
        except BaseException:
            report.write_text(traceback.format_exc())
            raise  # the ranks are out of step from here on
        else:
            report.write_text("passed")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking before any thread has started lets the ranks share these slow imports.
    with contextlib.suppress(ImportError):
        import transformers.models.gpt_oss.modeling_gpt_oss  # noqa: F401
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(
        run_rank, (count, Path(sys.argv[2])), count, start_method="fork"
    )
