"""moe's results and gradients, against float64 on every backend."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from support import FLOATS, each_float, pretend_bf16_hardware
from support.moe import (
    ACTIVATIONS,
    DIFFERENTIABLE,
    GATES,
    assert_right,
    assert_same_bits,
    assert_within,
    expected,
    ids_for,
    random_ids,
    random_layer,
)

from onednn_ops import Eltwise, Gate, moe
from onednn_ops._ops.moe import plan
from onednn_ops._runtime.buffers import Buffers

each_gate = pytest.mark.parametrize("gate", GATES.values(), ids=GATES)


def small_layer(device, dtype=torch.bfloat16, **options):
    return random_layer(ids_for([9, 0, 1, 20], 3), 4, 40, 24, dtype, device, **options)


@each_float
@each_gate
@pytest.mark.parametrize(("hidden", "intermediate"), [(10, 5), (131, 77)])
def test_odd_sizes(target, hidden, intermediate, gate, dtype):
    ids = ids_for([0, 70, 1, 5, 0], 3)
    assert_right(random_layer(ids, 5, hidden, intermediate, dtype, target.device, gate=gate))


@each_gate
@pytest.mark.parametrize("biased", [False, True], ids=["unbiased", "biased"])
@pytest.mark.parametrize("transposed", [False, True], ids=["out_in", "in_out"])
@pytest.mark.parametrize("tokens", [1, 90])
def test_each_layout(main_target, tokens, transposed, biased, gate):
    ids, options = torch.randint(3, (tokens, 2)), {"biased": biased, "transposed": transposed}
    layer = random_layer(ids, 3, 72, 136, torch.bfloat16, main_target.device, gate=gate, **options)
    got = assert_right(layer)
    assert (got["up"].stride(), got["down"].stride()) == (layer.up.stride(), layer.down.stride())


@pytest.mark.parametrize("transposed", [False, True], ids=["out_in", "in_out"])
def test_a_backward_pass_borrows_its_workspaces(main_target, transposed, monkeypatch):
    monkeypatch.setattr(plan, "_HALVE_FROM", 0)
    options = {"biased": False, "transposed": transposed}
    layer = random_layer(ids_for([30, 0, 9], 2), 3, 512, 64, torch.bfloat16, "cpu", **options)
    moved = {
        name: t.to(main_target.device) for name, t in vars(layer).items() if torch.is_tensor(t)
    }
    sizes, allocate = [], Buffers.allocate

    def watched(*arguments):
        new = allocate(*arguments)
        sizes.append([tensor.numel() for tensor in new])
        return new

    monkeypatch.setattr(Buffers, "allocate", watched)
    assert_right(layer.but(**moved))
    backward = next(each for each in sizes if layer.up.numel() in each)
    assert 40 * 256 in backward  # half of the gathered x
    assert not {40 * 512, 40 * 128, 40 * 64} & {*backward}


@pytest.mark.parametrize("gate", [Gate(), None], ids=["gated", "ungated"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations(main_target, activation, gate):
    assert_right(small_layer(main_target.device, torch.float32, activation=activation, gate=gate))


@each_float
@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
def test_a_limit_that_is_met_and_passed(target, interleaved, dtype):
    options = {"gate": Gate(interleaved, 0.75, 1.0), "activation": Eltwise("swish", 1.702)}
    layer = small_layer(target.device, dtype, transposed=interleaved, **options)
    z = layer.x @ layer.up[3].T + layer.up_bias[3]
    assert all(found.any() for found in (z == 0.75, z == -0.75, z > 0.75, z < -0.75))
    assert_right(layer)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_float32_routing_weights_and_biases_beside_16_bit_data(main_target, dtype):
    layer = small_layer(main_target.device, torch.float32)
    assert_right(layer.but(x=layer.x.to(dtype), up=layer.up.to(dtype), down=layer.down.to(dtype)))


def test_float32_routing_weights_are_not_rounded(target):
    layer = random_layer(torch.zeros(5, 2).long(), 1, 32, 32, torch.bfloat16, target.device)
    weights = torch.tensor([1 + 2**-12, -1], device=target.device).expand(5, 2)
    alone = layer.but(expert_weights=torch.full_like(weights, 2**-13)).run()["out"]
    # The difference of two products that float32 holds exactly.
    assert torch.equal(layer.but(expert_weights=weights).run()["out"], alone)
    assert alone.any()


@pytest.mark.parametrize("missing", ["up_bias", "down_bias"])
def test_one_bias_alone(main_target, missing):
    assert_right(small_layer(main_target.device).but(**{missing: None}))


def test_every_subset_of_gradients(main_target):
    layer = small_layer(main_target.device)
    grad = torch.randn_like(layer.x)
    everything = assert_right(layer, grad)
    for subset in range(1, 64):
        wanted = [name for bit, name in enumerate(DIFFERENTIABLE) if subset >> bit & 1]
        got = layer.run(grad, wanted=wanted)
        assert_same_bits(got, {name: everything[name] for name in ["out", *wanted]})


def test_a_tensor_of_any_strides(target):
    def scattered(tensor):
        memory = tensor.new_full([2 * size + 1 for size in reversed(tensor.shape)], -1)
        view = memory[(slice(1, None, 2),) * tensor.dim()].permute(*reversed(range(tensor.dim())))
        return view.copy_(tensor)

    layer = small_layer(target.device)
    tensors = {name: scattered(getattr(layer, name)) for name in ("expert_ids", *DIFFERENTIABLE)}
    assert_right(layer.but(**tensors), scattered(torch.randn_like(layer.x)))


def test_tensors_that_start_at_odd_addresses(target):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    layer = random_layer(ids_for([9, 20], 2), 2, 32, 32, torch.bfloat16, target.device)
    assert_right(layer)  # so that a plan for these shapes is cached
    tensors = {name: shifted(getattr(layer, name)) for name in ("expert_ids", *DIFFERENTIABLE)}
    assert_right(layer.but(**tensors), shifted(torch.randn_like(layer.x)))


def test_tensors_that_repeat_one_row(main_target):
    layer = small_layer(main_target.device)
    tensors = {name: getattr(layer, name) for name in DIFFERENTIABLE}
    assert_right(layer.but(**{name: t[:1].expand_as(t) for name, t in tensors.items()}))


def test_the_gradient_of_a_sum_has_no_strides(target):
    layer = random_layer(ids_for([9, 20], 2), 2, 32, 32, torch.bfloat16, target.device)
    ones = layer.x.new_ones(()).expand_as(layer.x)
    assert_same_bits(assert_right(layer, ones), layer.run(ones.contiguous()))


def test_inputs_are_never_written(target):
    layer = small_layer(target.device)
    grad = torch.randn_like(layer.x)
    inputs = {"grad": grad} | {k: t for k, t in vars(layer).items() if torch.is_tensor(t)}
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    layer.run(grad)
    assert_same_bits(inputs, before)


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "hidden", "intermediate"])
def test_a_size_of_zero(target, empty):
    random_layer(random_ids(1, 1, 1), 1, 8, 8, device=target.device).run()  # some cases run nothing
    sizes = {"tokens": 5, "top_k": 2, "experts": 3, "hidden": 32, "intermediate": 32, empty: 0}
    tokens, top_k, experts, *widths = sizes.values()
    ids = random_ids(tokens, top_k, experts)
    assert_right(random_layer(ids, experts, *widths, torch.bfloat16, target.device))


def test_long_sums_are_not_kept_in_16_bits(main_target):
    ids = torch.zeros(4096, 1, dtype=torch.int32)
    layer = random_layer(
        ids, 1, 8, 8, torch.bfloat16, main_target.device, gate=None, activation=None
    )
    ones = {name: torch.ones_like(getattr(layer, name)) for name in ("x", "expert_weights", "down")}
    got = layer.but(**ones).run(ones["x"])
    assert (got["down_bias"] == 4096).all()
    assert (got["up_bias"] == 8 * 4096).all()
    assert (got["up"] == 8 * 4096).all()


def test_the_same_call_gives_the_same_bits(main_target):
    ids = torch.rand(512, 16).topk(8).indices
    layer = random_layer(ids, 16, 32, 32, torch.bfloat16, main_target.device)
    grad = torch.randn_like(layer.x)
    first = assert_right(layer, grad)
    for _ in range(3 if (main_target.backend, main_target.device) == ("sycl", "cpu") else 20):
        assert_same_bits(layer.run(grad), first)


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("tokens", [1, 200])
def test_any_thread_count(tokens, threads):
    layer, before = random_layer(torch.randint(3, (tokens, 2)), 3, 72, 600), torch.get_num_threads()
    grad = torch.randn_like(layer.x)
    torch.set_num_threads(threads)
    try:
        got = layer.run(grad)
    finally:
        torch.set_num_threads(before)
    assert_within(got, expected(layer, grad))


@each_gate
def test_groups_that_a_cpu_with_matrix_hardware_hands_to_torch(gate, monkeypatch, capsys):
    pretend_bf16_hardware(monkeypatch)
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    layer = random_layer(ids_for([260, 0, 130], 2), 3, 256, 256, torch.bfloat16, gate=gate)
    assert_right(layer)
    assert {line.split(",")[2] for line in capsys.readouterr().err.splitlines()} == {"vendor"}


@pytest.mark.slow
def test_weights_past_2_to_the_31_elements(main_target):
    ids = torch.zeros(4, 1, dtype=torch.int64)
    options = {"gate": None, "biased": False}
    small = random_layer(ids, 1, 2048, 2048, torch.bfloat16, main_target.device, **options)
    stack = small.up.new_empty(513, 2048, 2048)  # only the last expert is ever read
    stack[-1] = small.up[0]
    large = small.but(expert_ids=small.expert_ids + 512, up=stack, down=stack)
    got = large.run(small.x, wanted=["x", "expert_weights"])
    assert_within(got, expected(small.but(down=small.up), small.x))


@each_gate
def test_float64_is_exact(gate):
    layer = small_layer("cpu", torch.float64, gate=gate)
    got, want = layer.run(layer.x), expected(layer, layer.x)
    for name, tensor in got.items():
        torch.testing.assert_close(tensor, want[name].value, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("gate", [*GATES.values(), Gate(True, 0.7, 1.0)], ids=str)
def test_gradcheck(gate):
    layer = random_layer(ids_for([3, 0, 2], 2), 3, 3, 2, torch.float64, gate=gate)

    def function(*tensors):
        return moe(**vars(layer) | dict(zip(DIFFERENTIABLE, tensors, strict=True)))

    tensors = [getattr(layer, name).requires_grad_() for name in DIFFERENTIABLE]
    assert torch.autograd.gradcheck(function, tensors)


def test_the_bounds_notice_one_lost_term():
    layer = random_layer(ids_for([300, 200], 2), 2, 264, 200, torch.bfloat16)
    down = layer.down.clone()
    down[:, :, -1] = 0
    got, want = layer.but(down=down).run(layer.x), expected(layer, layer.x)
    for name in "out", "x", "expert_weights", "up", "up_bias":
        with pytest.raises(AssertionError, match="wrong"):
            assert_within({name: got[name]}, want)


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    routing=st.tuples(st.integers(1, 40), st.integers(1, 10), st.integers(1, 6)),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    dtype=st.sampled_from(FLOATS),
    gate=st.none() | st.builds(Gate, st.booleans(), st.sampled_from([None, 1]), st.integers(-1, 1)),
    activation=st.sampled_from(list(ACTIVATIONS)),
    biased=st.booleans(),
    transposed=st.booleans(),
)
def test_any_layer(main_target, routing, widths, dtype, gate, activation, biased, transposed):
    torch.manual_seed(0)
    options = {"gate": gate, "activation": activation, "biased": biased, "transposed": transposed}
    ids = random_ids(*routing)
    assert_right(random_layer(ids, routing[2], *widths, dtype, main_target.device, **options))
