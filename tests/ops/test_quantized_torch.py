"""Low-precision products under autograd, autocast, torch.ops and torch.compile."""

import pytest
import torch
import torch.nn.functional as F
from support import ends, loop, with_gradients
from support.moe import assert_same_bits, random_ids, random_layer
from support.quantized import E4M3, assert_same_qtensor, uneven
from torch.autograd import gradcheck
from torch.utils._pytree import tree_leaves

from onednn_ops import QTensor, gemm, grouped_gemm, inner_product, linear, moe, quantize

OPS = torch.ops.onednn_ops
F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
S8, S32 = torch.int8, torch.int32


def ones(dtype, scaled=None):
    data = torch.ones(4, 4).to(dtype)
    return data if scaled is None else QTensor(data, torch.ones(()) if scaled else None)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((BF16,), (S8, True), BF16),
        ((F16,), (E4M3,), F16),
        ((BF16,), (F32, False), BF16),
        ((F16, True), (BF16,), F16),
        ((S8,), (torch.uint8,), S32),
        ((S8, False), (S8,), S32),
        ((S8,), (BF16,), BF16),
        ((S8, True), (BF16,), F32),
        ((S8,), (S8, True), F32),
        ((E4M3,), (E4M3,), F32),
        ((S8, True), (F64,), F64),
    ],
    ids=str,
)
def test_the_default_result_type(a, b, dtype):
    for function in gemm, linear, inner_product:
        out = function(ones(*a), ones(*b))
        assert (out.dtype, out.unique().tolist()) == (dtype, [4])


def leaves(*shapes):
    return [torch.randn(shape, dtype=F64, requires_grad=True) for shape in shapes]


def test_gradcheck():
    weight, stack = quantize(uneven(5, 7), "mxfp4"), quantize(uneven(2, 6, 7), "int4")
    rows, offsets, ids = quantize(uneven(4, 7), "int8"), ends([1, 2]), random_ids(4, 2, 2)
    down = quantize(uneven(2, 7, 3), "nvfp4")
    fused = {"activation": "gelu", "residual_scale": -2, "out_scale": 0.3, "out_zero_point": 1}
    for function, shapes in [
        (lambda x, b, r: linear(x, weight, b, residual=r, **fused), [(2, 3, 7), (5,), (3, 5)]),
        (lambda x, w: gemm(x, w, activation="tanh", out_scale=3), [(7,), (7,)]),
        (lambda x, w: linear(x, w, out_scale=3), [(2, 2, 7), (3, 7)]),
        (lambda w, b: linear(stack, w, b, activation="silu"), [(3, 7), (3,)]),
        (lambda x, b: grouped_gemm(x, stack.mT, offsets, b, activation="elu"), [(4, 7), (2, 6)]),
        (lambda w: grouped_gemm(rows, w, offsets, activation="tanh"), [(2, 7, 3)]),
        (
            lambda x, w, b, c: moe(x, ids, w, stack, down, up_bias=b, down_bias=c),
            [(4, 7), (4, 2), (2, 6), (2, 7)],
        ),
        (lambda w, up: moe(rows, ids, w, up, down), [(4, 2), (2, 6, 7)]),
        (lambda x, w, down: moe(x, ids, w, stack, down), [(4, 7), (4, 2), (2, 7, 3)]),
    ]:
        assert gradcheck(function, leaves(*shapes), fast_mode=True)


def test_activations_gradients_on_the_kernels(main_target):
    x, bias, grad = (torch.randn(s, device=main_target.device) for s in [(9, 40), (2, 8), (9, 8)])
    stack = quantize(uneven(2, 8, 40, device=main_target.device) / 6, "mxfp8")
    single = quantize(stack.dequantize()[0], "int8")
    offsets = ends([3, 5], main_target.device)
    for ours, theirs in [
        (
            lambda x, b: grouped_gemm(x, stack.mT, offsets, b, activation="gelu"),
            lambda x, b: loop(x, stack.dequantize().mT, offsets, b, F.gelu),
        ),
        (
            lambda x, b: linear(x, single, b[0], residual=b[1], activation="silu"),
            lambda x, b: F.silu(F.linear(x, single.dequantize(), b.sum(0))),
        ),
    ]:
        got, want = (with_gradients(function, [x, bias], grad) for function in (ours, theirs))
        torch.testing.assert_close(got, want)


def test_moe_takes_quantized_tokens_and_one_float_weight(main_target):
    layer = random_layer(random_ids(9, 2, 3), 3, 32, 16, BF16, main_target.device)
    x, down = quantize(layer.x, "mxfp8"), quantize(layer.down, "int8")
    want = layer.but(x=x.dequantize(), up=layer.up.float(), down=down.dequantize())
    got = layer.but(x=x, down=down).run(layer.x.float(), wanted=["up", "expert_weights"])
    assert [tensor.dtype for tensor in got.values()] == [F32, BF16, BF16]
    for name, tensor in want.run(layer.x.float(), wanted=["up", "expert_weights"]).items():
        torch.testing.assert_close(got[name], tensor.to(got[name].dtype))


def test_an_adapter_trains_over_a_frozen_weight():
    x, weight = torch.randn(64, 32), quantize(torch.randn(16, 32) / 6, "nvfp4")
    want = F.linear(x, weight.dequantize() + torch.randn(16, 1) @ torch.randn(1, 32) / 6)
    first, second = (torch.randn(s).div(6).requires_grad_() for s in [(2, 32), (16, 2)])
    optimizer = torch.optim.Adam([first, second], 0.03)
    for _ in range(150):
        loss = F.mse_loss(linear(x, weight, residual=linear(linear(x, first), second)), want)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 1e-3


def small_calls():
    """For each operator, a function of x [4,32]."""
    weight, stack = quantize(uneven(8, 32), "mxfp4"), quantize(uneven(2, 16, 32), "int4")
    down, ids = quantize(uneven(2, 32, 8), "fp8"), torch.tensor([[0], [1], [1], [0]])
    return [
        lambda x: linear(x, weight, activation="gelu"),
        lambda x: grouped_gemm(x, stack.mT, ends([1, 3]), activation="gelu"),
        lambda x: moe(x, ids, torch.ones(4, 1), stack, down),
    ]


def test_a_scale_that_changes_before_the_backward_pass_is_noticed():
    weight = quantize(uneven(8, 32), "int8")
    out = linear(torch.randn(4, 32, requires_grad=True), weight)
    weight.scale.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_autocast_casts_only_float_tensors():
    x, fp8 = torch.randn(4, 32), (torch.randn(8, 32) * 100).to(E4M3)
    wide = QTensor(torch.randn(8, 32), torch.rand(8, 1))
    calls = [*small_calls(), lambda x: linear(x, wide), lambda x: linear(x, fp8)]
    want = [function(x.half()) for function in calls]
    both = linear(wide, wide), linear(fp8, fp8)
    with torch.autocast("cpu", F16):
        assert all(map(torch.equal, [function(x) for function in calls], want))
        assert all(map(torch.equal, (linear(wide, wide), linear(fp8, fp8)), both))


def keywords(name, operand):
    parts = "scale", "zero_point", "format", "block", "tensor_scale", "shape"
    return {f"{name}_{part}": getattr(operand, part) for part in parts}


def test_the_released_schemas_take_integers():
    a, b = torch.randint(-9, 9, (2, 6, 6)).to(S8)
    want = a.int() @ b.int()
    assert torch.equal(OPS.gemm(a, b), want)
    assert torch.equal(OPS.linear(a, b.T), want)
    assert torch.equal(OPS.inner_product(a, b.T), want)
    assert torch.equal(OPS.grouped_gemm(a, b[None], ends([6])), want)
    routing = torch.zeros(6, 1).long(), torch.ones(6, 1)
    got = OPS.moe(a.float(), *routing, b[None], b[None], activation="relu", gate="none")
    assert torch.equal(got, (a.float() @ b.float().T).relu() @ b.float().T)
    torch.library.opcheck(OPS.gemm, (a, b))


@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_opcheck(format):
    # opcheck cannot compare fp8 tensors, so bytes stand in for e8m0 scales.
    def parts(name, operand):
        scale = operand.scale.view(torch.uint8) if format == "mxfp4" else operand.scale
        return keywords(name, operand) | {f"{name}_scale": scale}

    x, bias = torch.randn(5, 33, requires_grad=True), torch.randn(2, 6, requires_grad=True)
    single, stack, down = (quantize(uneven(*s), format) for s in [(6, 33), (2, 6, 33), (2, 33, 3)])
    offsets, ids, weights = ends([1, 3]), random_ids(5, 2, 2), torch.rand(5, 2, requires_grad=True)
    fused = {"activation": "gelu", "out_scale": torch.tensor(3.0)}
    for operator, arguments, options, want in [
        (
            OPS.linear_quantized,
            (x, single.data),
            parts("weight", single) | fused,
            [linear(x, single, **fused)],
        ),
        (OPS.gemm_quantized, (x, stack.mT.data), parts("b", stack.mT), [gemm(x, stack.mT)]),
        (
            OPS.inner_product_quantized,
            (single.data, x),
            parts("x", single),
            [inner_product(single, x)],
        ),
        (
            OPS.grouped_gemm_quantized,
            (x, stack.mT.data, offsets, bias),
            parts("weight", stack.mT),
            [grouped_gemm(x, stack.mT, offsets, bias)],
        ),
        (
            OPS.grouped_gemm_quantized,
            (x.detach(), stack.mT.data, offsets),
            parts("weight", stack.mT) | {"out_format": "mxfp4"},
            tree_leaves(grouped_gemm(x.detach(), stack.mT, offsets, out_format="mxfp4")),
        ),
        (
            OPS.moe_quantized,
            (x, ids, weights, stack.data, down.data),
            parts("up", stack) | parts("down", down) | {"up_bias": bias},
            moe(x, ids, weights, stack, down, up_bias=bias),
        ),
    ]:
        torch.testing.assert_close(operator(*arguments, **options), want, rtol=0, atol=0)
        torch.library.opcheck(operator, arguments, options)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_trains_every_size(backend):
    up, down = quantize(uneven(3, 40, 48), "mxfp4"), quantize(uneven(3, 48, 20), "mxfp8")
    stack, single = quantize(uneven(3, 48, 48), "int4"), quantize(uneven(9, 4, 12), "nvfp4")
    last = quantize(uneven(7, 9), "fp8")

    def model(x, weights, ids, offsets, up, down):
        x = grouped_gemm(moe(x, ids, weights, up, down), stack.mT, offsets, activation="tanh")
        x = inner_product(x.unflatten(1, (4, 12)), single)
        return linear(x[None], last, activation="gelu", out_scale=2.0)

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for tokens in 8, 13, 41:
        fixed = random_ids(tokens, 2, 3), ends([2, 0, tokens - 3]), up, down
        trained, grad = [torch.randn(tokens, 48), torch.rand(tokens, 2)], torch.randn(1, tokens, 7)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, want = (
                with_gradients(lambda *floats, f=f, fixed=fixed: f(*floats, *fixed), trained, grad)
                for f in (compiled, model)
            )
        assert_same_bits(dict(enumerate(got)), dict(enumerate(want)))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_makes_and_passes_qtensors(backend):
    first, second = quantize(uneven(35, 64), "mxfp8"), quantize(uneven(2, 21, 35), "mxfp4")

    def model(x, offsets, scale):
        hidden = linear(quantize(x, "mxfp8"), first, activation="relu", out_format="mxfp4")
        codes = QTensor(x.to(S8), scale, tensor_scale=scale.sum())
        bytes_ = gemm(codes, x.T, out_dtype=S8, out_scale=0.5, out_zero_point=3)
        return grouped_gemm(hidden, second.mT, offsets, out_format="nvfp4"), bytes_

    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for rows in 5, 12:
        inputs = torch.randn(rows, 64) * 3, ends([1, rows - 2]), torch.rand(rows, 1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            got, want = compiled(*inputs), model(*inputs)
        assert_same_qtensor(got[0], want[0])
        assert torch.equal(got[1], want[1])
