"""A call that finds a kept program computes what a first call would."""

from itertools import permutations

import pytest
import torch
from support import loop, operands
from support.moe import assert_same_bits, random_ids, random_layer
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from onednn_ops import gemm, grouped_gemm, prelu
from onednn_ops._runtime import buffers, cache
from onednn_ops._runtime.program import Program

SIDE = 6
# Each has the same number of elements, which is all that the quick look-up reads in Python.
VIEWS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.T,
    "stacked": lambda t: t.view(2, -1, SIDE),
    "repeated": lambda t: t[0].expand(SIDE, SIDE),
    "negated": lambda t: t._neg_view(),
    "parameter": torch.nn.Parameter,
}


def small_integers(device):
    return torch.randint(-4, 5, (SIDE, SIDE), device=device).float()


def test_a_call_is_not_taken_for_the_one_before(main_target):
    a, b = small_integers(main_target.device), small_integers(main_target.device)
    for names in permutations(VIEWS, 2):
        for name in names:
            view = VIEWS[name](a)
            assert torch.equal(gemm(view, b), view @ b), names
    assert torch.equal(gemm(a.bfloat16(), b.bfloat16()), (a @ b).bfloat16())


def test_one_tensor_as_two_arguments(main_target):
    a, b = small_integers(main_target.device), small_integers(main_target.device)
    for first, second in (a, a), (a, a), (a, b), (b, b), (b, a):
        assert torch.equal(gemm(first, second), first @ second)


def test_a_bad_call_after_a_good_one_is_refused():
    x, weight, offsets = operands([2, 2], 4, 4, torch.float32, "cpu")
    torch.testing.assert_close(grouped_gemm(x, weight, offsets), loop(x, weight, offsets))
    with pytest.raises(ValueError, match="weight must have shape"):
        grouped_gemm(x.view(2, 8), weight, offsets)
    with pytest.raises(TypeError, match="offsets must be"):
        grouped_gemm(x, weight, offsets.float())
    with pytest.raises(ValueError, match="offsets"):
        grouped_gemm(x, weight, offsets.flip(0))
    with pytest.raises(ValueError, match="weight is on meta"):
        grouped_gemm(x, weight.to("meta"), offsets)
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        grouped_gemm(x.to_sparse(), weight, offsets)


def test_a_mode_sees_a_call_that_ran_before_without_it():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    x, weight = small_integers("cpu"), small_integers("cpu")
    before = prelu(x, weight)
    with Watch():
        after = prelu(x, weight)
    assert seen == [torch.ops.onednn_ops._prelu.default]
    assert torch.equal(before, after)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_trace_records_a_call_that_ran_before(pre_dispatch):
    a, b, c = (small_integers("cpu") for _ in range(3))
    gemm(a, b)
    traced = make_fx(lambda a, b: gemm(a, b), pre_dispatch=pre_dispatch)(a, b)
    assert torch.equal(traced(c, b), c @ b)


def test_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
    for size in range(1, 12):
        prelu(torch.ones(size), torch.ones(1))
        assert 0 < sum(map(len, cache._entries.values())) <= 4


def test_small_workspaces_share_one_allocation(main_target, monkeypatch):
    layer = random_layer(random_ids(37, 3, 5), 5, 72, 40, torch.bfloat16, main_target.device)
    want = layer.run(layer.x)
    cache.clear()
    monkeypatch.setattr(buffers, "_MAX_POOLED_BYTES", 1 << 20)
    assert_same_bits(layer.run(layer.x), want)
    programs = {id(e.run): e.run for each in cache._entries.values() for e in each}.values()
    last = [run.buffers.layouts(0)[-1][-1] for run in programs if isinstance(run, Program)]
    assert [dtype == torch.uint8 for dtype in last] == [main_target.backend != "reference"] * 2
