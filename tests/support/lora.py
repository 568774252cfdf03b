"""Small layers with adapters, and the same layers on summed weights in float64."""

import torch
import torch.nn.functional as F

from onednn_ops import Lora, moe

from .moe import random_ids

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


def sparse(name, shape):
    """Few and small integers, so that no step rounds."""
    density = {"weights": 1, "x": 0.1, "grad": 0.03}.get(name, min(0.1, 2 / shape[-1]))
    return torch.randint(-1, 2, shape) * (torch.rand(shape) < density)
