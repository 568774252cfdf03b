"""moe on the matrix engines: each tile shape, and on a GPU many tiles, graphs and streams."""

import pytest
import torch
from support.moe import (
    GATES,
    assert_right,
    assert_same_bits,
    assert_within,
    expected,
    ids_for,
    random_ids,
    random_layer,
)

from onednn_ops import Eltwise, Gate
from onednn_ops._backends.sycl import tuning

HALVES = [torch.bfloat16, torch.float16]
SHAPES = ["decode", "medium", "large"]
each_half = pytest.mark.parametrize("dtype", HALVES, ids=["bf16", "f16"])
each_gate = pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
each_layout = pytest.mark.parametrize("transposed", [False, True], ids=["out_in", "in_out"])
GPT_OSS = {"gate": Gate(True, 1.5, 1.0), "activation": Eltwise("swish", 1.702), "transposed": True}


def assert_its_engine_ran(target):
    assert {name.split(":")[0] for name in target.ran} == {target.engine}


@each_gate
@pytest.mark.parametrize("shape", SHAPES)
def test_any_tile_shape_serves_any_gate(sycl_target, shape, gate):
    options = GPT_OSS if gate == GATES["interleaved"] else {"gate": gate}
    ids = ids_for([1, 0, 67, 9], 2)
    layer = random_layer(ids, 4, 96, 160, torch.bfloat16, sycl_target.device, **options)
    with tuning.forced(shape):
        assert_right(layer)
    assert_its_engine_ran(sycl_target)
    lacking = (sycl_target.engine, shape) == ("portable", "medium")
    assert sycl_target.ran[0] == f"{sycl_target.engine}:{'large' if lacking else shape}"


@each_half
@pytest.mark.parametrize("hidden", [40, 1096])
def test_many_tokens_with_skipped_slots(sycl_target, hidden, dtype):
    """Intel's GPUs combine these with a kernel of their own, 1024 columns at a time."""
    ids = random_ids(130, 3, 2)
    assert_right(random_layer(ids, 2, hidden, 32, dtype, sycl_target.device, biased=False))


@pytest.mark.parametrize("wanted", ["x", "expert_weights", "up", "down"])
def test_a_lone_gradient_stays_on_the_engine(sycl_target, wanted):
    layer = random_layer(ids_for([40, 0, 9], 2), 3, 64, 32, torch.bfloat16, sycl_target.device)
    assert_within(layer.run(layer.x, wanted=[wanted]), expected(layer, layer.x))
    assert_its_engine_ran(sycl_target)


@each_half
@each_gate
@each_layout
@pytest.mark.parametrize("biased", [False, True], ids=["unbiased", "biased"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "tanh"])
def test_every_epilogue_with_every_tile_shape(
    gpu_target, activation, biased, transposed, gate, dtype
):
    options = {"activation": activation, "gate": gate, "biased": biased, "transposed": transposed}
    layer = random_layer(
        ids_for([1, 0, 259, 128], 2), 4, 328, 424, dtype, gpu_target.device, **options
    )
    grad = torch.randn_like(layer.x)
    want = expected(layer, grad)
    for shape in SHAPES:
        with tuning.forced(shape):
            assert_within(layer.run(grad), want)
            assert_within(layer.run(), want)
    if gpu_target.engine != "xe":  # whose block loads ask for more alignment
        assert_its_engine_ran(gpu_target)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"biased": False}),
        (torch.bfloat16, GPT_OSS),
        (torch.float16, {"transposed": True, "activation": "gelu_tanh", "gate": Gate(limit=1.0)}),
        (torch.float16, {"gate": None, "activation": "relu"}),
    ],
    ids=["swiglu", "gpt_oss", "clamped_halves", "ungated"],
)
@pytest.mark.parametrize("shape", ["auto", "medium"])
def test_many_more_tiles_than_work_groups(gpu_target, shape, dtype, options):
    ids = ids_for([0, 3000, 1, 128, 256, *torch.randint(0, 2000, (10,)).tolist(), 0], 4)
    layer = random_layer(ids, 16, 1120, 736, dtype, gpu_target.device, **options)
    grad = torch.randn_like(layer.x)
    with tuning.forced(shape):
        first = assert_right(layer, grad)
        for _ in range(5):
            assert_same_bits(layer.run(grad), first)
        assert_same_bits(layer.run(grad, wanted=["x"]), {"out": first["out"], "x": first["x"]})
    assert_its_engine_ran(gpu_target)


@each_gate
@pytest.mark.parametrize("intermediate", [8, 36, 64, 72, 128, 132, 264])
def test_widths_around_a_tiles_edges(gpu_target, intermediate, gate):
    ids = ids_for([130, 0, 17], 2)
    layer = random_layer(ids, 3, 72, intermediate, torch.bfloat16, gpu_target.device, gate=gate)
    for shape in SHAPES:
        with tuning.forced(shape):
            assert_right(layer)


def test_float32_biases_and_weights_with_many_tiles(gpu_target):
    layer = random_layer(ids_for([300, 0, 170], 2), 3, 320, 416, device=gpu_target.device)
    assert_right(layer.but(**{k: getattr(layer, k).bfloat16() for k in ("x", "up", "down")}))
    assert_its_engine_ran(gpu_target)


@pytest.mark.parametrize("options", [{"biased": False}, GPT_OSS], ids=["swiglu", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_decoding_at_a_models_width(gpu_target, tokens, options):
    ids = torch.rand(tokens, 24).topk(8).indices
    assert_right(random_layer(ids, 24, 2048, 768, torch.bfloat16, gpu_target.device, **options))
    assert_its_engine_ran(gpu_target)


@pytest.mark.parametrize("tokens", [1, 16, 20_000])
def test_a_captured_graph_follows_new_routing(gpu_target, tokens):
    gpu = torch.get_device_module(gpu_target.device)
    layer = random_layer(random_ids(tokens, 4, 8), 8, 64, 64, torch.bfloat16, gpu_target.device)

    def step():
        return layer.run(layer.x) | {"inference": layer.run()["out"]}

    graph = gpu.CUDAGraph() if gpu_target.device == "cuda" else gpu.XPUGraph()
    step()
    with gpu.graph(graph):
        captured = step()
    for ids in random_ids(tokens, 4, 8), torch.tensor(7), torch.tensor(-1), random_ids(1, 4, 8):
        layer.expert_ids.copy_(ids)
        graph.replay()
        assert_same_bits(captured, step())


def test_work_follows_the_current_stream(gpu_target):
    gpu = torch.get_device_module(gpu_target.device)
    layer = random_layer(random_ids(600, 2, 4), 4, 64, 64, torch.bfloat16, gpu_target.device)
    want, late = layer.run(layer.x), torch.zeros_like(layer.expert_ids)
    slow = layer.x.new_ones(8192, 8192)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        slow @ slow
        got = layer.but(expert_ids=late.copy_(layer.expert_ids)).run(layer.x)
    gpu.synchronize()
    assert_same_bits(got, want)


def test_rows_past_2_to_the_31_elements(gpu_target):
    last = random_layer(torch.ones(8, 2).long(), 2, 1024, 32, torch.bfloat16, gpu_target.device)
    before = (0, 0, 2**20, 0)
    padded = {
        k: torch.nn.functional.pad(getattr(last, k), before)
        for k in ("x", "expert_ids", "expert_weights")
    }
    got = last.but(**padded).run(padded["x"])
    want = expected(last, last.x)
    assert_within({k: t[-8:] if len(t) > 2 else t for k, t in got.items()}, want)
