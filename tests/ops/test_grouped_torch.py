"""The grouped GEMMs under autocast, opcheck and torch.compile."""

import pytest
import torch
from support import ends, operands, with_gradients

from onednn_ops import Eltwise, grouped_gemm, grouped_mm


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def layer(x, weight, bias, offsets):
    hidden = grouped_gemm(x, weight, offsets, bias, activation=Eltwise("swish", 1.5))
    return grouped_mm(hidden, weight.mT, offs=offsets)


def layer_gradients(function, sizes, device, dtype=torch.float32):
    torch.manual_seed(1)
    x, weight, offsets = operands(sizes, 16, 24, dtype, device, transposed=True)
    inputs = [x, weight, weight[:, 0].clone()]
    return with_gradients(lambda *tensors: function(*tensors, offsets), inputs, x)


@pytest.mark.parametrize(
    "options", [{}, {"activation": "gelu", "out_dtype": torch.float32}], ids=str
)
def test_opcheck_grouped_gemm(main_target, options):
    x, weight, offsets = operands([3, 0, 6], 16, 8, torch.bfloat16, main_target.device, tail=2)
    x, weight, bias = (t.clone().requires_grad_() for t in (x, weight, weight[:, 0]))
    torch.library.opcheck(torch.ops.onednn_ops.grouped_gemm, (x, weight, offsets, bias), options)


@pytest.mark.parametrize("ranks", [(2, 3), (2, 2), (3, 2), (3, 3)], ids=str)
def test_opcheck_grouped_mm(main_target, ranks):
    device = main_target.device
    a, b = (torch.randn((2, 8, 8)[-rank:], device=device, requires_grad=True) for rank in ranks)
    offs = None if ranks == (3, 3) else ends([3, 4], device)
    torch.library.opcheck(torch.ops.onednn_ops.grouped_mm, (a, b), {"offs": offs})


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_routing(main_target, backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sizes in [3, 0, 5], [0, 13, 0], [20, 19, 1]:
        with torch._dynamo.config.patch(error_on_recompile=True):
            got = layer_gradients(compiled, sizes, main_target.device)
        torch.testing.assert_close(got, layer_gradients(layer, sizes, main_target.device))
    _, _, grad_weight, _ = layer_gradients(compiled, [0, 0, 0], main_target.device)
    assert not grad_weight.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(main_target, dtype, compiled):
    x, weight, offsets = operands([2, 2], 64, 128, torch.float32, main_target.device)
    inputs = [x, weight.bfloat16(), weight[:, 0].clone()]
    function = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    with torch.autocast(main_target.device, dtype):
        out, *grads = with_gradients(lambda *t: function(*t, offsets), inputs, x.to(dtype))
    assert [g.dtype for g in grads] == [t.dtype for t in inputs]
    assert torch.equal(out, layer(x.to(dtype), inputs[1].to(dtype), inputs[2], offsets))
