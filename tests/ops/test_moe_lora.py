"""moe's adapters, against the same layer on summed weights in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import planned_copies
from support.lora import (
    BF16,
    F16,
    F32,
    FACTORS,
    assert_near,
    exact,
    layer,
    normal,
    ours,
    sparse,
    step,
)
from support.moe import GATES
from torch.utils._python_dispatch import TorchDispatchMode

from onednn_ops import Gate, Lora, moe, quantize
from onednn_ops._runtime.buffers import Buffers

EVERY = ("x", "weights", "up", "down", "up_bias", "down_bias", *FACTORS)
TRAINED = ("x", "weights", *FACTORS)


@pytest.mark.parametrize("gate", GATES.values(), ids=GATES)
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_every_gradient(target, dtype, gate):
    t = layer(normal, 70, 5, gate, dtype, target.device)
    got = step(ours, t, EVERY, 0.75, gate=gate)
    assert_near(got, exact(t, EVERY, 0.75, gate=gate), dtype)
    assert all((got[n].dtype, got[n].stride()) == (F32, t[n].stride()) for n in FACTORS)
    assert torch.equal(step(ours, t, (), 0.75, gate=gate)["out"], got["out"])


def test_float64():
    t = layer(normal, 9, 3, Gate(), torch.float64)
    assert_near(step(ours, t, EVERY, -2), exact(t, EVERY, -2, gate=Gate()), torch.float64)


@settings(max_examples=15)
@given(
    tokens=st.sampled_from([1, 7, 150]),
    rank=st.sampled_from([1, 16, 33, 64, 256]),
    sizes=st.sampled_from([(64, 32), (96, 160), (37, 19)]),
    gate=st.sampled_from(list(GATES.values())),
    adapted=st.sampled_from([("up",), ("down",), ("up", "down")]),
    data=st.data(),
)
def test_integers_give_exact_results(target, tokens, rank, sizes, gate, adapted, data):
    present = [n for n in EVERY if n not in FACTORS or n[:-2] in adapted]
    wanted = data.draw(st.lists(st.sampled_from(present), unique=True))
    torch.manual_seed(0)
    t = layer(sparse, tokens, rank, gate, BF16, target.device, sizes)
    arguments, options = (t, wanted, 2, adapted), {"gate": gate, "activation": "relu"}
    got, want = step(ours, *arguments, **options), exact(*arguments, **options)
    for name, value in want.items():
        assert torch.equal(got[name].cpu().double(), value.to(BF16).double()), name


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize("format", ["int4", "mxfp4", "int8"])
def test_over_packed_weights(target, format, tokens):
    t = layer(normal, tokens, 16, Gate(), BF16, target.device, (64, 64))
    t["ids"][0, 0] = 1
    t |= {name: quantize(t[name], format) for name in ("up", "down")}
    assert_near(step(ours, t, TRAINED, 2), exact(t, TRAINED, 2, gate=Gate()), BF16)


def test_nothing_as_large_as_a_weight_is_made(monkeypatch):
    t, sizes = layer(normal, 4, 2, Gate(), BF16, sizes=(128, 128)), []
    allocate = Buffers.allocate

    def watched(buffers, rows):
        made = allocate(buffers, rows)
        sizes.extend(tensor.numel() for tensor in made)
        return made

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            sizes.extend([result.numel()] if torch.is_tensor(result) else [])
            return result

    monkeypatch.setattr(Buffers, "allocate", watched)
    with Watch():
        step(ours, t, TRAINED, 2)
    assert 0 < max(sizes) < t["down"][0].numel()


def test_factors_that_suit_are_read_in_place():
    t = layer(normal, 4, 8, Gate(), F32)
    t |= {name: t[name].contiguous() for name in FACTORS}
    with planned_copies() as copies:
        ours(t, 1)
    assert not copies


def test_autocast_leaves_float32_gradients():
    t = layer(normal, 20, 4, Gate(), F32)
    narrow = {n: v if n in ("ids", "weights") else v.to(BF16) for n, v in t.items()}
    with torch.autocast("cpu", BF16):
        got = step(ours, t | {"grad": narrow["grad"]}, FACTORS, 1)
    assert [value.dtype for value in got.values()] == [BF16, *[F32] * 4]
    assert_near(got, exact(narrow, FACTORS, 1, gate=Gate()), BF16)


def test_the_registered_operator():
    t = layer(normal, 9, 3, Gate(), F32)
    arguments = [t[name] for name in ("x", "ids", "weights", "up", "down")]
    factors = {"down_lora_a": t["down_a"].requires_grad_(), "down_lora_b": t["down_b"]}
    got = torch.ops.onednn_ops.moe(*arguments, **factors, down_lora_scale=3.0)
    assert torch.equal(got, moe(*arguments, down_lora=Lora(*factors.values(), 3)))
    torch.library.opcheck(torch.ops.onednn_ops.moe, tuple(arguments), factors)
    with pytest.raises(ValueError, match="up_lora_a and up_lora_b must be given together"):
        torch.ops.onednn_ops.moe(*arguments, up_lora_b=t["up_b"])


REFUSED = {
    "up_lora must be a Lora or None; got tuple": lambda a, b: (a, b),
    "up_lora_b must be a .*ensor": lambda a, b: Lora(a, None),
    "up_lora_scale must be a number; got Tensor": lambda a, b: Lora(a, b, torch.tensor(1.0)),
    "up_lora_scale must be finite": lambda a, b: Lora(a, b, torch.nan),
    "up_lora_a must .*K": lambda a, b: Lora(a.mT, b),
    "up_lora_a must .*E": lambda a, b: Lora(a[:2], b),
    "up_lora_b must .*r": lambda a, b: Lora(a, b[..., :2]),
    "up_lora_a must .*got torch.float64": lambda a, b: Lora(a.double(), b),
    "up_lora_b is on meta": lambda a, b: Lora(a, b.to("meta")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_adapter_is_refused(message):
    t = layer(normal, 9, 3, Gate(), F32)
    arguments = [t[name] for name in ("x", "ids", "weights", "up", "down")]
    with pytest.raises((TypeError, ValueError), match=message):
        moe(*arguments, up_lora=REFUSED[message](t["up_a"], t["up_b"]))
