"""linear's numbers, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, assert_matches, each_float, planned_copies, strided, with_gradients

from onednn_ops import linear


def layer(rows, k, n, dtype, device):
    return [torch.randn(shape, device=device).to(dtype) for shape in ((*rows, k), (n, k), (n,))]


@each_float
@pytest.mark.parametrize("rows", [(), (2, 3), (2, 70)], ids=str)
def test_matches_torch_without_a_copy(target, dtype, rows):
    with planned_copies() as copies:
        assert_matches(linear, F.linear, layer(rows, 72, 136, dtype, target.device))
    assert copies == []


@settings(max_examples=30)
@given(data=st.data())
def test_any_size_and_stride(target, data):
    rows = data.draw(st.lists(st.sampled_from([2, 7, 16, 1, 0]), max_size=2))
    k, n = (data.draw(st.sampled_from([32, 72, 13, 1, 0])) for _ in range(2))
    dtype = data.draw(st.sampled_from(FLOATS))
    shapes = (*rows, k), (n, k), (n,), (*rows, n)
    *inputs, grad = (data.draw(strided(shape, dtype, target.device)) for shape in shapes)
    assert_matches(linear, lambda x, weight, bias: x @ weight.T + bias, inputs, grad)


@pytest.mark.parametrize("residual", [(5, 24), (24,)], ids=str)
def test_gelu_and_its_gradients(target, residual):
    inputs = [*layer([5], 16, 24, torch.float32, target.device)]
    inputs.append(torch.randn(residual, device=target.device))
    grad = torch.randn(5, 24, device=target.device)
    got = with_gradients(lambda *t: linear(*t[:3], residual=t[3], activation="gelu"), inputs, grad)
    want = with_gradients(lambda *t: F.gelu(F.linear(*t[:3]) + t[3]), inputs, grad)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("rows", "n"), [(3, 72), (150, 328), (2100, 4040)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_residual_in_each_tile_shape(gpu_target, rows, n, transposed, dtype):
    inputs = layer([rows], 16, n, dtype, gpu_target.device)
    residual = torch.randn(n, rows).T if transposed else torch.randn(rows, n)
    assert_matches(
        lambda *t: linear(*t[:3], residual=t[3], residual_scale=0.5),
        lambda *t: F.linear(*t[:3]) + 0.5 * t[3],
        [*inputs, residual.to(inputs[0])],
    )


@pytest.mark.parametrize("rows", [2048, 2049, 8500])
def test_a_small_weights_gradient_over_many_rows(sycl_target, rows):
    x, weight, _ = layer([rows], 64, 32, torch.bfloat16, sycl_target.device)
    assert_matches(linear, F.linear, [x, weight])


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_a_gradient_whose_strides_are_all_zero(target, activation):
    inputs = layer([2, 20], 32, 40, torch.bfloat16, target.device)
    ones = inputs[0].new_ones(()).expand(2, 20, 40)
    got, want = (
        with_gradients(lambda *t: linear(*t, activation=activation), inputs, grad)
        for grad in (ones, ones.contiguous())
    )
    torch.testing.assert_close(got, want)


def test_the_same_bits_every_time(main_target):
    inputs = layer([65], 1024, 1024, torch.float32, main_target.device)
    first = with_gradients(linear, inputs, inputs[0])
    for _ in range(3 if main_target.device == "cpu" else 20):
        assert all(map(torch.equal, with_gradients(linear, inputs, inputs[0]), first))


@pytest.mark.parametrize("rows", [1, 300])
def test_a_captured_step_follows_new_values(gpu_target, rows):
    gpu = torch.get_device_module(gpu_target.device)
    inputs = layer([rows], 64, 64, torch.bfloat16, gpu_target.device)

    def step():
        return with_gradients(lambda *t: linear(*t, activation="gelu"), inputs, inputs[0])

    graph = gpu.CUDAGraph() if gpu_target.device == "cuda" else gpu.XPUGraph()
    step()
    with gpu.graph(graph):
        captured = step()
    for tensor in inputs:
        tensor.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))
