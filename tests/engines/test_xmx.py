"""The XMX engines: every kernel variant, the rule for what they take, and the safety net."""

import warnings

import pytest
import torch
from support import assert_matches, assert_matches_loop, each_layout, operands
from virtual_card.device import counting

from onednn_ops import grouped_gemm, grouped_mm, quantize
from onednn_ops._backends import sycl
from onednn_ops._backends.sycl import intel, tuning, xmx, xmx_samples, xmx_variants
from onednn_ops._backends.targets import Target
from onednn_ops._runtime import library

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "f16"])


@each_half
@each_layout
@pytest.mark.parametrize("shape", ["decode", "medium", "large"])
def test_any_tile_shape_serves_any_groups(sycl_target, shape, dtype, transposed):
    device, engine = sycl_target.device, sycl_target.engine
    problem = operands([1, 0, 67, 259, 32], 72, 264, dtype, device, tail=9, transposed=transposed)
    with tuning.forced(shape):
        assert_matches_loop(*problem)
    lacking = shape == "medium" and engine == "portable"
    assert sycl_target.ran[0] == f"{engine}:{'large' if lacking else shape}"
    assert all(name.startswith(f"{engine}:") for name in sycl_target.ran)


@pytest.mark.parametrize("format", [None, "int4"])
@pytest.mark.parametrize("shape", ["decode", "medium", "large"])
def test_main_loops_keep_their_sums_in_registers(xmx_engine, shape, format):
    """Twice the depth gives twice the dpas, and no more traffic to private memory."""

    def launch(depth):
        x, weight, offsets = operands([8], depth, 32, torch.bfloat16, "cpu", transposed=True)
        weight = quantize(weight.mT, format).mT if format else weight
        with Target("sycl", "cpu").forced(), tuning.forced(shape), counting() as counted:
            grouped_gemm(x, weight, offsets)
        return counted[-1]  # after the self-test's

    short, long = launch(512), launch(1024)
    assert long["dpas"] == 2 * short["dpas"] > 0
    for traffic in "scratch_messages", "bytes_written":
        assert long[traffic] == short[traffic]
    by_blocks = xmx_engine == "xe" and "LowPrecision" not in long["kernel"]
    assert (long["block_messages"] > short["block_messages"]) == by_blocks


@pytest.mark.parametrize("depth", [32, 40, 64, 96, 128, 136, 200])
def test_sums_that_end_in_either_stage_of_local_memory(sycl_target, depth):
    problem = operands([depth, depth + 1], depth, 40, torch.bfloat16, sycl_target.device)
    with tuning.forced("large"):
        assert_matches_loop(*problem)
    assert set(sycl_target.ran) == {f"{sycl_target.engine}:large"}


@pytest.mark.parametrize("shape", ["decode", "medium", "large"])
def test_tiny_operands_whose_tiles_overhang_every_edge(sycl_target, shape):
    x, weight, offsets = operands([2, 0, 9], 40, 40, torch.bfloat16, sycl_target.device)
    with tuning.forced(shape):
        assert_matches_loop(x, weight, offsets, weight[:, 0])
    assert {name.split(":")[0] for name in sycl_target.ran} == {sycl_target.engine}


def across_4_gb(tensor, share):
    """A copy whose addresses pass a multiple of 4 GB after that share of its bytes."""
    memory = torch.empty(2**32 + 2 * tensor.nbytes, dtype=torch.uint8)  # the rest is never touched
    start = -(memory.data_ptr() + int(tensor.nbytes * share) // 64 * 64) % 2**32
    flat = memory[start : start + tensor.nbytes].view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@each_layout
@pytest.mark.parametrize("shape", ["decode", "large"])
@pytest.mark.parametrize("share", [0.01, 0.3, 0.7, 0.999])
def test_operands_that_lie_across_a_multiple_of_4_gb(
    xmx_engine, share, shape, transposed, monkeypatch, capsys
):
    x, weight, offsets = operands([3, 150], 200, 136, torch.bfloat16, "cpu", transposed=transposed)
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    with Target("sycl", "cpu", xmx_engine).forced(), tuning.forced(shape):
        assert_matches_loop(across_4_gb(x, share), weight, offsets)
        assert_matches_loop(x, across_4_gb(weight, share), offsets)
    log = capsys.readouterr().err
    assert f"{xmx_engine}:{shape}" in log
    assert "portable" not in log


@each_half
def test_both_operands_transposed(sycl_target, dtype):
    a, b = (
        torch.randn(2, *size, device=sycl_target.device).to(dtype).mT
        for size in [(40, 264), (48, 40)]
    )
    assert_matches(grouped_mm, torch.bmm, [a, b])
    assert sycl_target.ran[0] == f"{sycl_target.engine}:large"


def view(rows, cols, *, pitch=None, start=0, groups=None, group_gap=0):
    pitch = cols if pitch is None else pitch
    strides = (rows * pitch + group_gap, pitch, 1)
    memory = torch.randn(start + (groups or 1) * strides[0] + cols).bfloat16()
    stack = memory.as_strided((groups or 1, rows, cols), strides, start)
    return stack if groups else stack[0]


# x, weight, and the engines that take them.
RULE = {
    "aligned": (lambda: (view(8, 32), view(32, 32, groups=2)), "xe xe_hpg"),
    "padded": (lambda: (view(8, 32, pitch=40), view(32, 32, pitch=48, groups=2)), "xe xe_hpg"),
    "shared_weight": (lambda: (view(8, 32), view(32, 32).expand(2, -1, -1)), "xe xe_hpg"),
    "even_width": (lambda: (view(8, 34, pitch=40), view(34, 34, pitch=48, groups=2)), "xe"),
    "odd_width": (lambda: (view(8, 33, pitch=40), view(33, 32, groups=2)), ""),
    "narrow": (lambda: (view(8, 24), view(24, 32, groups=2)), "xe_hpg"),
    "start_at_4_bytes": (lambda: (view(8, 32, start=2), view(32, 32, groups=2)), "xe xe_hpg"),
    "start_at_2_bytes": (lambda: (view(8, 32), view(32, 32, start=1, groups=2)), ""),
    "groups_at_16_bytes": (lambda: (view(8, 40), view(40, 32, groups=2, group_gap=8)), "xe_hpg"),
    "pitch_of_8_bytes": (lambda: (view(8, 32, pitch=36), view(32, 32, groups=2)), "xe xe_hpg"),
    "overlapping_rows": (lambda: (view(8, 32, pitch=16), view(32, 32, groups=2)), "xe xe_hpg"),
    "repeated_row": (lambda: (view(8, 32, pitch=0), view(32, 32, groups=2)), "xe xe_hpg"),
    # With a k that is no multiple of 32, the low-precision kernel cannot stand in.
    "start_at_16_bytes": (lambda: (view(8, 40, start=8), view(40, 32, groups=2)), "xe_hpg"),
    "pitch_of_2_to_the_24": (lambda: (view(1, 40, pitch=2**23), view(40, 32, groups=2)), "xe_hpg"),
    "groups_divide_a_line": (lambda: (view(32, 32).T, view(32, 32, groups=2)), ""),
    "float32": (lambda: (view(8, 32).float(), view(32, 32, groups=2).float()), ""),
}


@pytest.mark.parametrize("case", RULE)
def test_what_breaks_an_engines_rules_goes_to_the_portable_one(
    xmx_engine, case, monkeypatch, capsys
):
    make, takers = RULE[case]
    x, weight = make()
    offsets = torch.tensor([min(3, len(x)), len(x)])
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    with Target("sycl", "cpu", xmx_engine).forced():
        assert_matches_loop(x, weight, offsets)
    ran = capsys.readouterr().err.split(",")[3].split(":")[0]
    assert ran == (xmx_engine if xmx_engine in takers.split() else "portable")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_every_variant_passes_its_self_test_and_does_not_spill(xmx_engine, dtype):
    cpu = torch.device("cpu")
    engine, refused = sycl._xmx_engine(cpu, xmx_engine), xmx_variants.refused(xmx_engine, cpu)
    kernels = []
    for bit, variant in enumerate(xmx_variants.variants(xmx_engine)):
        if variant.dtype != dtype or refused >> bit & 1:
            continue
        with counting() as launches:
            assert engine._passes(bit, sycl.cpu_queue()), variant
        own = [launch for launch in launches if launch["dpas"]]
        assert len(own) == len(list(xmx_samples.samples_for(variant, cpu))), variant
        assert not any(launch["spill_bytes"] for launch in own), variant
        (kernel,) = {launch["kernel"] for launch in own}
        kernels.append(kernel)
    assert len(set(kernels)) == len(kernels) > 0


def test_a_refused_family_gives_way_to_the_general_kernel(xmx_engine, first_use, monkeypatch):
    monkeypatch.setattr(intel, "refused_families", lambda card: ("fused", "packed"))
    problem = operands([3, 40], 64, 64, torch.bfloat16, "cpu", transposed=True)
    with counting() as launches:
        assert_matches_loop(*problem)
    kernels = [launch["kernel"] for launch in launches if launch["dpas"]]
    assert kernels
    assert all("General" in kernel for kernel in kernels)


class Watched:
    """An engine's library at its first use, whose launches are counted and can be spoiled."""

    def __init__(self, monkeypatch):
        self.launches, self.fault = 0, None
        run, solve = library.Library.run, xmx.Engine._solve

        def counted(*arguments):
            ran = run(*arguments)
            self.launches += ran.startswith("xe")
            return ran

        def spoiled(engine, sample, shape, trusted, stream):
            out = solve(engine, sample, shape, trusted, stream)
            if trusted and self.fault:
                self.fault(sample._replace(out=out))
            return out

        monkeypatch.setattr(library.Library, "run", counted)
        monkeypatch.setattr(xmx.Engine, "_solve", spoiled)


@pytest.fixture
def first_use(xmx_engine, monkeypatch):
    sycl._xmx_engine.cache_clear()
    with Target("sycl", "cpu", xmx_engine).forced():
        yield Watched(monkeypatch)
    sycl._xmx_engine.cache_clear()


def test_each_variant_is_tested_once_and_leaves_the_random_state(first_use):
    problem = operands([3, 4], 32, 32, torch.bfloat16, "cpu")
    state = torch.get_rng_state()
    grouped_gemm(*problem)
    assert first_use.launches == 4 + 1
    grouped_gemm(*problem)
    assert first_use.launches == 4 + 2
    grouped_gemm(problem[0], problem[1].mT, problem[2])
    assert first_use.launches == 4 + 2 + 4 + 1
    assert torch.equal(torch.get_rng_state(), state)


def one_wrong_element(problem):
    problem.out.view(-1)[1234 % problem.out.numel()] += 64


def wrong_only_in_the_epilogue(problem):
    if problem.bias is not None:
        one_wrong_element(problem)


def fails_to_build(problem):
    raise RuntimeError("the program was built for 1 devices, with errors")


@pytest.mark.parametrize("fault", [one_wrong_element, wrong_only_in_the_epilogue, fails_to_build])
def test_a_faulty_kernel_warns_once_and_never_serves(first_use, fault):
    first_use.fault = fault
    problem = operands([3, 4], 32, 32, torch.bfloat16, "cpu")
    with pytest.warns(xmx.SelfTestWarning, match="Please report this") as caught:
        assert_matches_loop(*problem, problem[1][:, 0])
    assert len(caught) == 1
    launches = first_use.launches
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_matches_loop(*problem)
    assert first_use.launches == launches


def test_a_kernel_that_is_wrong_only_with_the_default_gate_never_serves(first_use):
    first_use.fault = lambda p: p.gate == ("halves", torch.inf, 0) and p.out.mul_(1.0001)
    problem = operands([3, 4], 32, 32, torch.bfloat16, "cpu")
    with pytest.warns(xmx.SelfTestWarning, match="gave a wrong result"):
        grouped_gemm(*problem)
    first_use.launches = 0
    grouped_gemm(*problem)
    assert first_use.launches == 0


def test_a_self_test_that_runs_out_of_memory_raises_and_is_tried_again(first_use):
    def out_of_memory(problem):
        raise torch.OutOfMemoryError

    first_use.fault = out_of_memory
    problem = operands([3, 4], 32, 32, torch.bfloat16, "cpu")
    with pytest.raises(torch.OutOfMemoryError):
        grouped_gemm(*problem)
    first_use.fault, first_use.launches = None, 0
    grouped_gemm(*problem)
    assert first_use.launches == 4 + 1


def test_nothing_is_tested_during_graph_capture(first_use, monkeypatch):
    problem = operands([3, 4], 32, 32, torch.bfloat16, "cpu")
    with monkeypatch.context() as capture:
        capture.setattr(xmx, "_is_capturing", lambda device: True)
        assert_matches_loop(*problem)
    assert first_use.launches == 0
    grouped_gemm(*problem)
    assert first_use.launches == 4 + 1
