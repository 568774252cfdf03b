"""Random MoE layers, and their float64 results with error bounds that follow from the types."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from onednn_ops import Eltwise, Gate, moe

DIFFERENTIABLE = ("x", "expert_weights", "up", "down", "up_bias", "down_bias")
GATES = {"halves": Gate(), "interleaved": Gate(interleaved=True), "ungated": None}
SMOOTH = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "mish": F.mish,
    Eltwise("swish", 1.702): lambda x: x * torch.sigmoid(1.702 * x),
    None: torch.clone,
}
ACTIVATIONS = {**SMOOTH, "relu": F.relu, Eltwise("relu", 0.25): lambda x: F.leaky_relu(x, 0.25)}


@dataclass(frozen=True)
class Layer:
    """moe's arguments."""

    x: Tensor
    expert_ids: Tensor
    expert_weights: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Eltwise | str | None
    gate: Gate | None

    def but(self, **changes):
        return replace(self, **changes)

    def run(self, grad=None, function=moe, wanted=DIFFERENTIABLE):
        """The result as "out", and with `grad` the wanted gradients, by their inputs' names."""
        leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in vars(self).items()
            if name in wanted and tensor is not None and grad is not None
        }
        out = function(**vars(self) | leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), grad) if leaves else ()
        return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def has_kinks(activation, gate):
    return activation not in SMOOTH or (gate is not None and gate.limit is not None)


def random_ids(tokens, top_k, experts):
    """With repeats, and with skipped slots on both sides of the range."""
    return torch.randint(-1, experts + 1, (tokens, top_k))


def ids_for(sizes, top_k=1):
    """Shuffled ids that give each expert its size, and leave at least one slot skipped."""
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ids = F.pad(ids, (0, top_k - len(ids) % top_k), value=-1)
    return ids[torch.randperm(len(ids))].view(-1, top_k)


def random_layer(
    ids,
    experts,
    hidden,
    intermediate,
    dtype=torch.float32,
    device="cpu",
    *,
    activation="silu",
    gate=GATES["halves"],
    biased=True,
    transposed=False,
):
    """`transposed` weights are stored [E,in,out]. Pre-activations have a variance of about 1."""
    normal = partial(torch.randn, device=device)
    width = intermediate * (1 if gate is None else 2)
    draw, scale = normal, max(hidden, 1) ** -0.5
    if has_kinks(activation, gate):
        # A rounding could move a value across a kink, so all are made exact, in any type.
        draw = partial(torch.randint, -1, 2, device=device)
        scale = 2.0 ** -max(hidden.bit_length() // 2 - 1, 0)
    x, up, up_bias = (
        draw(size) for size in [(len(ids), hidden), (experts, width, hidden), (experts, width)]
    )
    up, down = up * scale, normal(experts, hidden, intermediate) * max(intermediate, 1) ** -0.5
    if transposed:
        up, down = (weight.mT.contiguous().mT for weight in (up, down))
    biases = [up_bias / 2, normal(experts, hidden) / 2]
    return Layer(
        x.to(dtype),
        ids.to(device),
        *(tensor.to(dtype) for tensor in (normal(ids.shape), up, down)),
        *(bias.to(dtype) if biased else None for bias in biases),
        activation,
        gate,
    )


class Noisy:
    """Exact values, each with the sum of the squares of the largest errors that reach it.

    Up to 16 errors cannot add up to more than REACH times the root of that sum. More of them add
    up as noise, for which it is at least 6.9 standard deviations. Adding their sizes instead would
    let a long sum lose whole terms unnoticed.
    """

    REACH = 4

    def __init__(self, value, squares=None):
        self.value = value.double()
        self.squares = torch.zeros_like(self.value) if squares is None else squares

    def moved(self, move):
        return Noisy(move(self.value), move(self.squares))

    def off_by(self, error):
        return Noisy(self.value, self.squares + error**2)

    def rounded(self, dtype):
        info = torch.finfo(dtype)
        return self.off_by(info.eps / 2 * (self.value.abs() + info.tiny))

    def __add__(self, other):
        total = Noisy(self.value + other.value, self.squares + other.squares)
        return total.off_by(2**-24 * (self.value.abs() + other.value.abs()))

    def _times(self, other, multiply, terms):
        squares = multiply(self.squares, other.value**2 + other.squares)
        squares += multiply(self.value**2, other.squares)
        summing = (terms**0.5 + 1) * 2**-24 * multiply(self.value.abs(), other.value.abs())
        return Noisy(multiply(self.value, other.value), squares).off_by(summing)

    def __mul__(self, other):
        return self._times(other, torch.mul, 0)

    def __matmul__(self, other):
        return self._times(other, torch.matmul, len(other.value))

    def sum(self, dim):
        rows = self.moved(lambda t: t.movedim(dim, -1))
        return rows @ Noisy(self.value.new_ones(self.value.shape[dim]))

    def through(self, function):
        """A function that is computed to a few float32 steps."""
        value, reach = function(self.value), self.REACH * self.squares.sqrt()
        low, high = ((function(self.value + step) - value).abs() for step in (-reach, reach))
        squares = (torch.maximum(low, high) / self.REACH) ** 2
        return Noisy(value, squares).off_by(2**-21 * (1 + value.abs()))

    def add_at(self, index, part):
        self.value.index_put_((index,), part.value, accumulate=True)
        self.squares.index_put_((index,), part.squares, accumulate=True)

    def assert_holds(self, got, name):
        assert got.shape == self.value.shape, name
        info, error = torch.finfo(got.dtype), (got.double() - self.value).abs()
        bound = self.REACH * self.squares.sqrt()
        bound += info.eps / 2 * (self.value.abs() + bound + info.tiny)
        wrong = ~(error <= bound)
        if wrong.any():
            first, last = (tuple(at.tolist()) for at in wrong.nonzero()[[0, -1]])
            raise AssertionError(
                f"{name} {list(got.shape)}: {wrong.sum()} wrong, from {first} to {last}. The first "
                f"is {got[first]:.6g}, not {self.value[first]:.6g} ± {bound[first]:.2g}"
            )


def _slope(function):
    def slope(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    return slope


def _gated(layer, z):
    """The hidden values, and a function from their gradient to z's."""
    activate, gate = ACTIVATIONS[layer.activation], layer.gate
    if gate is None:
        return z.through(activate), lambda grad: grad * z.through(_slope(activate))
    limit, half = gate.limit or torch.inf, z.value.shape[1] // 2
    columns = torch.arange(2 * half, device=z.value.device)
    of_g, of_u = columns.view(half, 2).T if gate.interleaved else columns.view(2, half)
    g, u = z.moved(lambda t: t[:, of_g]), z.moved(lambda t: t[:, of_u])

    def of_gate(g):
        return activate(torch.where(g > limit, limit, g))

    def of_linear(u):
        return torch.where(u.abs() > limit, u.detach().sign() * min(limit, 1e30), u) + (
            gate.linear_offset
        )

    def backward(grad):
        d_z = Noisy(torch.zeros_like(z.value.T))
        d_z.add_at(of_g, (grad * factor * g.through(_slope(of_gate))).moved(torch.t))
        d_z.add_at(of_u, (grad * value * u.through(_slope(of_linear))).moved(torch.t))
        return d_z.moved(torch.t)

    value, factor = g.through(of_gate), u.through(of_linear)
    return value * factor, backward


def expected(layer, grad=None, rounded_weights=False):
    """As `Layer.run`. What passes between two products may be rounded to x's type."""
    dtype, top_k = layer.x.dtype, layer.expert_ids.shape[1]
    ids, all_weights = layer.expert_ids.flatten(), layer.expert_weights.flatten()
    like = {"out": layer.x, **vars(layer), "expert_weights": all_weights}
    names = ["out", *(DIFFERENTIABLE if grad is not None else ())]
    want = {
        name: Noisy(like[name].new_zeros(like[name].shape))
        for name in names
        if like[name] is not None
    }

    for expert in ids[(ids >= 0) & (ids < len(layer.up))].unique().long():
        slots = (ids == expert).nonzero()[:, 0]
        tokens = slots // top_k
        x, weights = Noisy(layer.x[tokens]), Noisy(all_weights[slots, None])
        up, down = Noisy(layer.up[expert]), Noisy(layer.down[expert])
        if rounded_weights:
            up, down = up.rounded(dtype), down.rounded(dtype)
        up_bias, down_bias = (
            Noisy(x.value.new_zeros(1) if bias is None else bias[expert])
            for bias in (layer.up_bias, layer.down_bias)
        )
        z = x @ up.moved(torch.t) + up_bias
        if has_kinks(layer.activation, layer.gate):
            assert torch.equal(z.value.to(dtype).double(), z.value)
            hidden, backward = _gated(layer, Noisy(z.value))
        else:
            hidden, backward = _gated(layer, z.rounded(dtype))
        results = (hidden.rounded(dtype) @ down.moved(torch.t) + down_bias).rounded(dtype)
        want["out"].add_at(tokens, weights * results)
        if grad is None:
            continue

        d_results = Noisy(grad[tokens])
        d_hidden = (d_results @ down).rounded(dtype)
        d_z = backward(weights * d_hidden).rounded(dtype)
        want["x"].add_at(tokens, (d_z @ up).rounded(dtype))
        d_weights = (d_hidden * hidden).sum(1) + (d_results * down_bias).sum(1)
        want["expert_weights"].add_at(slots, d_weights)
        for name, part in [
            ("up", d_z.moved(torch.t) @ x),
            ("down", d_results.moved(torch.t) @ (weights * hidden).rounded(dtype)),
            ("up_bias", d_z.sum(0)),
            ("down_bias", (weights * d_results).sum(0)),
        ]:
            if name in want:
                want[name].value[expert], want[name].squares[expert] = part.value, part.squares

    if grad is not None:
        shape = layer.expert_ids.shape
        want["expert_weights"] = want["expert_weights"].moved(lambda t: t.view(shape))
    return want


def assert_within(got, want):
    for name, tensor in got.items():
        want[name].assert_holds(tensor, name if name == "out" else f"the gradient of {name}")


def assert_right(layer, grad=None):
    """Checks training, and then inference, element by element. Returns what training gave."""
    grad = torch.randn_like(layer.x) if grad is None else grad
    got, want = layer.run(grad), expected(layer, grad)
    assert got.keys() == want.keys()
    assert all(t.dtype == getattr(layer, name, layer.x).dtype for name, t in got.items())
    assert_within(got, want)
    assert_within(layer.run(), want)
    return got


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    assert not [name for name in got if not torch.equal(got[name], want[name])]
