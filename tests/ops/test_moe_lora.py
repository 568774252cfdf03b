"""moe's adapters, against the same layer on summed weights in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import planned_copies
from support.moe import GATES, random_ids
from torch.utils._python_dispatch import TorchDispatchMode

from onednn_ops import Gate, Lora, moe, quantize
from onednn_ops._runtime.buffers import Buffers

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
EXPERTS, HIDDEN, WIDTH = 3, 64, 32
FACTORS = "up_a", "up_b", "down_a", "down_b"


def as_peft_stores(b):
    return b.permute(1, 2, 0).contiguous().permute(2, 0, 1)


def layer(draw, tokens, rank, gate, dtype, device="cpu", sizes=(HIDDEN, WIDTH)):
    hidden, width = sizes
    outputs = width * (2 if gate else 1)
    shapes = {
        "x": (tokens, hidden),
        "weights": (tokens, 2),
        "up": (EXPERTS, outputs, hidden),
        "down": (EXPERTS, hidden, width),
        "up_bias": (EXPERTS, outputs),
        "down_bias": (EXPERTS, hidden),
        "up_a": (EXPERTS, rank, hidden),
        "up_b": (EXPERTS, outputs, rank),
        "down_a": (EXPERTS, rank, width),
        "down_b": (EXPERTS, hidden, rank),
        "grad": (tokens, hidden),
    }
    t = {name: draw(name, shape).to(dtype).to(device) for name, shape in shapes.items()}
    t |= {name: t[name].float() for name in FACTORS if dtype != torch.float64}
    t |= {name: as_peft_stores(t[name]) for name in ("up_b", "down_b")}
    return t | {"ids": random_ids(tokens, 2, EXPERTS).to(device)}


def normal(name, shape):
    return torch.randn(shape) * (shape[-1] ** -0.5 if len(shape) == 3 else 1)


def ours(t, scale, adapted=("up", "down"), **options):
    loras = {f"{n}_lora": Lora(t[f"{n}_a"], t[f"{n}_b"], scale) for n in adapted}
    biases = {name: t[name] for name in ("up_bias", "down_bias")}
    return moe(t["x"], t["ids"], t["weights"], t["up"], t["down"], **biases, **loras, **options)


def on_summed_weights(t, scale, adapted=("up", "down"), *, gate, activation="silu"):
    up, down = (
        t[n] + scale * t[f"{n}_b"] @ t[f"{n}_a"] if n in adapted else t[n] for n in ("up", "down")
    )
    z, activate = t["x"] @ up.mT + t["up_bias"][:, None], getattr(F, activation)
    if gate is None:
        hidden = activate(z)
    else:
        g, u = (z[..., ::2], z[..., 1::2]) if gate.interleaved else z.chunk(2, -1)
        hidden = activate(g) * u
    shares = ((t["ids"] == torch.arange(EXPERTS)[:, None, None]) * t["weights"]).sum(2)
    return (shares[..., None] * (hidden @ down.mT + t["down_bias"][:, None])).sum(0)


def step(function, t, wanted, *arguments, **options):
    leaves = {name: t[name].detach().requires_grad_() for name in wanted}
    out = function(t | leaves, *arguments, **options)
    gradients = torch.autograd.grad(out, [*leaves.values()], t["grad"]) if wanted else ()
    return {"out": out.detach(), **dict(zip(wanted, gradients, strict=True))}


def exact(t, *arguments, **options):
    wide = {
        name: value.cpu()
        if name == "ids"
        else (value if torch.is_tensor(value) else value.dequantize()).cpu().double()
        for name, value in t.items()
    }
    return step(on_summed_weights, wide, *arguments, **options)


def assert_near(got, want, dtype):
    """A gradient passes through up to 9 roundings of half an eps, which add up as noise."""
    rounding = (
        3 * torch.finfo(dtype).eps / 2 if dtype in (BF16, F16) else 16 * torch.finfo(dtype).eps
    )
    for name, value in want.items():
        assert (got[name].cpu().double() - value).norm() <= rounding * value.norm(), name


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


def sparse(name, shape):
    """Few and small integers, so that no step rounds."""
    density = {"weights": 1, "x": 0.1, "grad": 0.03}.get(name, min(0.1, 2 / shape[-1]))
    return torch.randint(-1, 2, shape) * (torch.rand(shape) < density)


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
