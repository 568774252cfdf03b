"""Queues, graphs, clamped offsets, thread counts, and sizes past 32 bits."""

import pytest
import torch
from support import assert_matches_loop, each_layout, ends, loop, operands, with_gradients

from onednn_ops import grouped_gemm
from onednn_ops._ops.grouped import plan


def step(x, weight, offsets):
    inputs = [x, weight, weight[:, 0]]
    return with_gradients(lambda x, w, b: grouped_gemm(x, w, offsets, b), inputs, x)


@pytest.mark.parametrize(
    ("bad", "clamped"),
    [
        ([50, 30, 70], [50, 50, 70]),
        ([-1, -(2**40), 80], [0, 0, 80]),
        ([30, 2**32 + 40, 60], [30, 80, 80]),
        ([60] + [5] * 68 + [70], [60] * 69 + [70]),
    ],
    ids=["decreasing", "negative", "too_large", "across_sub_groups"],
)
def test_kernels_clamp_bad_offsets(target, bad, clamped, monkeypatch):
    if target.device == "cpu":  # as on a GPU, nothing reads them before the kernel does
        monkeypatch.setattr(plan, "check_offsets", lambda *_: None)
    x, weight, _ = operands([0] * len(bad), 32, 32, torch.bfloat16, target.device, tail=80)
    got, want = (step(x, weight, torch.tensor(ends, device=x.device)) for ends in (bad, clamped))
    assert all(map(torch.equal, got, want))


@pytest.mark.parametrize("rows", [8, 1000, 70_000])
def test_a_captured_graph_follows_new_routing(gpu_target, rows):
    gpu = torch.get_device_module(gpu_target.device)
    x, weight, offsets = operands([3, rows - 3], 64, 64, torch.bfloat16, gpu_target.device)
    graph = gpu.CUDAGraph() if gpu_target.device == "cuda" else gpu.XPUGraph()
    step(x, weight, offsets)
    with gpu.graph(graph):
        captured = step(x, weight, offsets)
    for sizes in [rows, 0], [0, 5], [rows // 2, rows // 2]:
        offsets.copy_(ends(sizes))
        graph.replay()
        assert all(map(torch.equal, captured, step(x, weight, offsets)))


def test_work_follows_the_current_stream(gpu_target):
    gpu = torch.get_device_module(gpu_target.device)
    x, weight, offsets = operands([300, 200], 64, 64, torch.bfloat16, gpu_target.device)
    want, late, slow = grouped_gemm(x, weight, offsets), torch.zeros_like(x), x.new_ones(8192, 8192)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        slow @ slow
        got = grouped_gemm(late.copy_(x), weight, offsets)
    gpu.synchronize()
    assert torch.equal(got, want)


@each_layout
def test_many_more_tiles_than_work_groups(gpu_target, transposed):
    sizes = torch.randint(0, 900, (40,)).tolist()
    assert_matches_loop(
        *operands(sizes, 1096, 1352, torch.bfloat16, gpu_target.device, transposed=transposed)
    )


@pytest.mark.slow
def test_weights_past_2_to_the_31_elements(main_target):
    options = {"dtype": torch.bfloat16, "device": main_target.device}
    weight = torch.empty(513, 2048, 2048, **options)  # only the last expert is ever read
    weight[-1] = torch.eye(2048, **options)
    x, offsets = torch.randn(4, 2048, **options), ends([0] * 512 + [4], main_target.device)
    if (main_target.backend, main_target.device) == ("sycl", "cpu"):
        assert torch.equal(grouped_gemm(x, weight, offsets), x)
        return  # this device would take minutes to write the gradient's zeros
    out, grad_x, grad_weight = with_gradients(
        lambda x, w: grouped_gemm(x, w, offsets), [x, weight], x
    )
    assert torch.equal(out, x)
    assert torch.equal(grad_x, x)
    assert not any(matrix.view(torch.int64).count_nonzero() for matrix in grad_weight[:-1])
    torch.testing.assert_close(grad_weight[-1], (x.double().T @ x.double()).bfloat16())


def test_rows_past_2_to_the_31_elements(gpu_target):
    rows = 2**25 + 8
    x, weight, offsets = operands([rows - 4, 4], 64, 64, torch.bfloat16, gpu_target.device)
    for got, want in zip(
        step(x, weight, offsets), step(x[-8:], weight, offsets - rows + 8), strict=True
    ):
        last = slice(-8 if len(got) == rows else -1, None)
        assert torch.equal(got[last], want[last])


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_thread_count(threads):
    x, weight, offsets = operands([400, 1, 0, 30], 40, 1100, torch.float32, "cpu")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        got = grouped_gemm(x, weight, offsets)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(got, loop(x, weight, offsets))
