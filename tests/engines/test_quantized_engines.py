"""Low-precision products in aligned shapes, which each target's own engine must take."""

import pytest
import torch
import torch.nn.functional as F
from support import ends, loop
from support.moe import GATES, assert_same_bits, assert_within, expected, ids_for, random_layer
from support.quantized import (
    MATRIX_ENGINES,
    OUT_FORMATS,
    assert_its_engine_ran,
    assert_product,
    assert_same_qtensor,
    each_scheme,
    on_a_grid,
    quantized,
    uneven,
)

from onednn_ops import Eltwise, Gate, QTensor, grouped_gemm, linear, moe, quantize

BF16, F16 = torch.bfloat16, torch.float16
FEW, MANY = [1, 0, 5], [300, 0, 7]
TRAINED = ("x", "expert_weights", "up_bias", "down_bias")
each_half = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "f16"])
each_size = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few_rows", "many_rows"])


def assert_grouped(target, x, weight, sizes):
    offsets = ends(sizes, target.device)
    inputs = [x, weight]
    if isinstance(x, torch.Tensor):
        inputs.append(torch.randn(len(sizes), weight.shape[2], device=target.device).to(x.dtype))
    pair = [lambda x, w, b=None, f=f: f(x, w, offsets, b) for f in (grouped_gemm, loop)]
    assert_product(target, *pair, inputs)


def grouped_operands(target, sizes, k, n, draw=uneven):
    shapes = (sum(sizes) + 2, k), (len(sizes), n, k)
    return (draw(*shape, device=target.device) for shape in shapes)


def assert_moe(target, layer, up, down):
    exact = layer.but(up=up.dequantize(torch.float64), down=down.dequantize(torch.float64))
    grad, layer = torch.randn_like(layer.x), layer.but(up=up, down=down)
    want = expected(exact, grad, rounded_weights=target.engine in MATRIX_ENGINES)
    assert_within(layer.run(grad, wanted=TRAINED), want)
    assert_within(layer.run(), want)


@each_scheme
@each_size
def test_grouped_gemm(target, scheme, sizes):
    x, weight = grouped_operands(target, sizes, *((256, 256) if sizes is FEW else (128, 128)))
    weight = quantized(weight, scheme).mT
    target.ran.clear()
    assert_grouped(target, x.to(BF16), weight, sizes)
    assert_its_engine_ran(target)


@each_scheme
def test_linear_in_float16(target, scheme):
    x, weight = uneven(2, 3, 256, device=target.device), uneven(128, 256, device=target.device)
    inputs = x.to(F16), quantized(weight, scheme), weight[:, 0].to(F16)
    target.ran.clear()
    assert_product(target, linear, F.linear, inputs)
    assert_its_engine_ran(target)


@each_size
@pytest.mark.parametrize("format", ["fp8", "fp8_e5m2", "mxfp8", "mxfp4", "nvfp4", "int8"])
def test_both_operands_quantized(target, format, sizes):
    x, weight = (quantize(t, format) for t in grouped_operands(target, sizes, 128, 128))
    target.ran.clear()
    assert_grouped(target, x, weight.mT, sizes)
    if (target.engine, format) != ("hopper", "int8"):
        assert_its_engine_ran(target)


@each_size
@pytest.mark.parametrize("out_format", OUT_FORMATS)
def test_out_format(target, out_format, sizes):
    x, weight = (t.to(BF16) for t in grouped_operands(target, sizes, 128, 128, on_a_grid))
    for stack in weight.mT, quantize(weight, "mxfp8").mT:
        inputs = x, stack, ends(sizes, target.device), weight[:, :, 0]
        wide = grouped_gemm(*inputs, activation="silu", out_dtype=torch.float32)
        want = quantize(wide, out_format, tensor_scale=False)
        target.ran.clear()
        assert_same_qtensor(
            grouped_gemm(*inputs, activation="silu", out_format=out_format, tensor_scale=False),
            want,
        )
        assert_its_engine_ran(target)


@each_scheme
def test_gated_moe_with_biases(target, scheme):
    gate = GATES["interleaved" if "fp4" in scheme else "halves"]
    sizes = [70, 0, 3] if scheme in ("mxfp4", "int8") else FEW
    layer = random_layer(ids_for(sizes, 2), 3, 128, 128, BF16, target.device, gate=gate)
    up, down = quantized(layer.up, scheme), quantized(layer.down, scheme)
    target.ran.clear()
    assert_moe(target, layer, up, down)
    assert_its_engine_ran(target)


@pytest.mark.parametrize("gate", [*GATES.values(), Gate(True, 1.5, 1.0)], ids=[*GATES, "clamped"])
@pytest.mark.parametrize("dtype", [torch.float32, F16], ids=str)
def test_moe_in_odd_sizes(target, gate, dtype):
    options = {"gate": gate, "activation": Eltwise("swish", 1.702)}
    layer = random_layer(ids_for([19, 0, 2], 3), 3, 37, 21, dtype, target.device, **options)
    assert_moe(target, layer, quantize(layer.up, "mxfp4"), quantize(layer.down.mT, "int4").mT)


@each_scheme
@each_half
@pytest.mark.parametrize("sizes", [FEW, [40, 17, 0, 64], [300, 300, 0, 7]], ids=str)
def test_many_tiles(gpu_target, scheme, dtype, sizes):
    x, weight = grouped_operands(gpu_target, sizes, 1152, 640)
    weight = quantized(weight / 8, scheme).mT
    gpu_target.ran.clear()
    assert_grouped(gpu_target, x.to(dtype), weight, sizes)
    assert_its_engine_ran(gpu_target)


@each_scheme
@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
@pytest.mark.parametrize("sizes", [FEW, [300, 300, 0, 7]], ids=str)
def test_moe_with_many_tiles(gpu_target, scheme, gate, sizes):
    ids = ids_for(sizes, 2)
    layer = random_layer(ids, len(sizes), 512, 384, BF16, gpu_target.device, gate=gate)
    up, down = quantized(layer.up, scheme), quantized(layer.down, scheme)
    gpu_target.ran.clear()
    assert_moe(gpu_target, layer, up, down)
    assert_its_engine_ran(gpu_target)


@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_moe_decodes_with_many_small_experts(gpu_target, format):
    layer = random_layer(torch.randint(40, (128, 1)), 40, 1280, 1280, BF16, gpu_target.device)
    up, down = quantize(layer.up, format), quantize(layer.down, format)
    gpu_target.ran.clear()
    assert_moe(gpu_target, layer, up, down)
    assert_its_engine_ran(gpu_target)


@each_half
@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
@pytest.mark.parametrize("activation", ["silu", "tanh"], ids=["fused", "unfused"])
@pytest.mark.parametrize("intermediate", [8, 24, 96])
def test_moe_decodes_around_a_tiles_edges(gpu_target, intermediate, activation, gate, dtype):
    options = {"gate": gate, "activation": activation}
    ids = torch.tensor([[0, 2], [2, -1], *[[2, 2]] * 5])
    layer = random_layer(ids, 3, 96, intermediate, dtype, gpu_target.device, **options)
    up = quantize(layer.up, "int8")
    for scale in up.scale, up.scale.bfloat16():
        assert_moe(gpu_target, layer, QTensor(up.data, scale), quantize(layer.down, "fp8"))


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
@pytest.mark.parametrize("transposed", [False, True], ids=["out_in", "in_out"])
def test_moe_around_the_heights_of_packed_tiles(hopper_target, transposed, gate):
    sizes = [64, 65, 0, 128, 129, 257, 1]
    layer = random_layer(ids_for(sizes, 2), len(sizes), 160, 96, BF16, "cuda", gate=gate)
    up, down = (
        quantize(w.mT.contiguous(), "mxfp8").mT if transposed else quantize(w, "fp8")
        for w in (layer.up, layer.down)
    )
    hopper_target.ran.clear()
    assert_moe(hopper_target, layer, up, down)
    assert set(hopper_target.ran) == {"hopper:packed"}


@pytest.mark.parametrize("tokens", [2, 300])
def test_a_captured_graph_follows_new_routing_and_scales(gpu_target, tokens):
    device = gpu_target.device
    layer = random_layer(torch.randint(4, (tokens, 2)), 4, 128, 128, BF16, device)
    layer = layer.but(up=quantize(layer.up, "mxfp4"), down=quantize(layer.down, "fp8"))
    offsets, out_scale = ends([1, 0, 0, 1], device), torch.tensor(0.1, device=device)
    single = QTensor(layer.down.data[0], layer.down.scale[0])

    def step():
        blocks = grouped_gemm(layer.x, layer.up.mT, offsets, out_format="nvfp4", tensor_scale=False)
        narrow = {"out_dtype": torch.int8, "out_zero_point": 3}
        return layer.run(layer.x, moe, TRAINED) | {
            "blocks": blocks.data,
            "by a tensor": linear(layer.x, single, out_scale=out_scale, **narrow),
            "by a number": linear(layer.x, single, out_scale=0.25, **narrow),
        }

    gpu = torch.get_device_module(device)
    graph = gpu.CUDAGraph() if device == "cuda" else gpu.XPUGraph()
    step()
    with gpu.graph(graph):
        captured = step()
    for sizes in [0, tokens, 0, 0], [1, 0, tokens - 1, 0]:
        layer.expert_ids.random_(-1, 4)
        offsets.copy_(ends(sizes))
        out_scale.mul_(2)
        layer.down.scale.mul_(0.5)
        graph.replay()
        assert_same_bits(captured, step())
