"""Bad input to moe is refused by name, before any kernel runs."""

import math
import re

import pytest
import torch
from support.moe import random_ids, random_layer
from torch._subclasses import FakeTensorMode

from onednn_ops import Gate, moe
from onednn_ops._runtime.program import Program


def good_layer(device="cpu"):
    return random_layer(random_ids(5, 2, 3), 3, 8, 6, device=device)


# The argument, what is done to it, and the error.
BAD = [
    ("x", lambda t: t[None], ValueError, "x must have shape [T, H]; got [1, 5, 8]"),
    ("x", lambda t: t.int(), TypeError, "x must be torch.float32 or"),
    ("x", lambda t: [1.0], TypeError, "x must be a tensor; got list"),
    ("expert_ids", lambda t: t[1:], ValueError, "expert_ids must have shape [T=5, top_k]"),
    ("expert_ids", lambda t: t[:, 0], ValueError, "expert_ids must have shape"),
    ("expert_ids", lambda t: t.float(), TypeError, "expert_ids must be torch.int32 or torch.int64"),
    ("expert_ids", lambda t: t.to("meta"), ValueError, "expert_ids is on meta, but x is on cpu"),
    (
        "expert_weights",
        lambda t: t[:, :1],
        ValueError,
        "expert_weights must have shape [T=5, top_k=2]",
    ),
    ("expert_weights", lambda t: t.double(), TypeError, "expert_weights must be"),
    ("expert_weights", lambda t: None, TypeError, "expert_weights must be a tensor"),
    ("up", lambda t: t.mT, ValueError, "up must have shape [E=3, 2I=12, H=8]; got [3, 8, 12]"),
    ("up", lambda t: t[:, :11], ValueError, "up must have shape"),
    ("up", lambda t: t[:2], ValueError, "up must have shape"),
    (
        "up",
        lambda t: t.half(),
        TypeError,
        "up must have x's type, torch.float32; got torch.float16",
    ),
    ("down", lambda t: t.mT, ValueError, "down must have shape [E, H=8, I]; got [3, 6, 8]"),
    ("down", lambda t: t[0], ValueError, "down must have shape"),
    ("down", lambda t: t.bfloat16(), TypeError, "down must have x's type"),
    ("up_bias", lambda t: t[:, :6], ValueError, "up_bias must have shape [E=3, N=12]"),
    ("up_bias", lambda t: t.long(), TypeError, "up_bias must be"),
    ("down_bias", lambda t: t[0], ValueError, "down_bias must have shape [E=3, N=8]"),
    ("down_bias", lambda t: 0.5, TypeError, "down_bias must be a tensor; got float"),
    ("down_bias", lambda t: t.to("meta"), ValueError, "down_bias is on meta"),
    ("activation", lambda _: "swiglu", ValueError, "activation must be one of"),
    ("activation", lambda _: torch.relu, TypeError, "activation must be an Eltwise"),
    ("gate", lambda _: None, ValueError, "up must have shape [E=3, I=6, H=8]"),
    ("gate", lambda _: True, TypeError, "gate must be a Gate, or None"),
]


@pytest.fixture
def _no_kernel(monkeypatch):
    monkeypatch.setattr(Program, "execute", lambda *_: pytest.fail("a kernel ran"))


@pytest.mark.usefixtures("_no_kernel")
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD, ids=[b[0] for b in BAD])
def test_real_and_fake_tensors_get_the_same_error(name, spoil, error, message):
    def refused():
        layer = good_layer()
        with pytest.raises(error, match=re.escape(message)):
            layer.but(**{name: spoil(getattr(layer, name))}).run()

    refused()
    with FakeTensorMode():
        refused()


@pytest.mark.usefixtures("_no_kernel")
def test_a_sparse_tensor_is_refused():
    layer = good_layer()
    with pytest.raises(TypeError, match="expert_weights must be a dense tensor"):
        layer.but(expert_weights=layer.expert_weights.to_sparse()).run()


@pytest.mark.usefixtures("_no_kernel")
def test_more_slots_than_rows_can_be_numbered():
    layer = good_layer()
    wide = {k: getattr(layer, k)[:, :1].expand(5, 2**29) for k in ("expert_ids", "expert_weights")}
    with pytest.raises(ValueError, match=r"expert_ids has \d+ elements"):
        layer.but(**wide).run()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"interleaved": 1}, TypeError),
        ({"limit": "7"}, TypeError),
        ({"limit": 0}, ValueError),
        ({"limit": -7.0}, ValueError),
        ({"limit": math.nan}, ValueError),
        ({"linear_offset": None}, TypeError),
        ({"linear_offset": 1e39}, ValueError),
        ({"linear_offset": math.nan}, ValueError),
    ],
    ids=str,
)
def test_a_bad_gate(options, error):
    with pytest.raises(error, match=f"Gate's {next(iter(options))} must"):
        Gate(**options)


@pytest.mark.parametrize("limit", [math.inf, 1e300])
def test_a_limit_past_float32_clamps_nothing(main_target, limit):
    layer = good_layer(main_target.device)
    assert torch.equal(layer.but(gate=Gate(limit=limit)).run()["out"], layer.run()["out"])


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gate": "swiglu"}, "gate must be one of"), ({"gate": "none", "limit": 7.0}, "limit and")],
    ids=str,
)
def test_the_registered_operator_checks_its_gate(options, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.onednn_ops.moe(*list(vars(good_layer()).values())[:5], **options)


@pytest.mark.parametrize("id", [-2, 4])
def test_the_check_variable_refuses_ids_but_the_two_usual_marks(main_target, id, monkeypatch):
    layer = good_layer(main_target.device)
    layer.expert_ids[0] = torch.tensor([-1, 3])
    want = layer.run()["out"]
    monkeypatch.setenv("ONEDNN_OPS_CHECK", "1")
    assert torch.equal(layer.run()["out"], want)

    layer.expert_ids[0, 0] = id
    with pytest.raises(ValueError, match=rf"expert_ids must be in \[0, 3\).* got {id} "):
        moe(**vars(layer))
    monkeypatch.setenv("ONEDNN_OPS_CHECK", "0")
    assert torch.equal(layer.run()["out"], want)
