"""Test every operator on every device, backend and engine here, against the reference."""

import argparse
import contextlib
import io
import re
import warnings
from typing import Any

import torch
from torch import Tensor

from .._backends.choice import variables_set
from .._backends.sycl import tuning
from .._backends.sycl.intel import SlowCardWarning
from .._backends.sycl.xmx import SelfTestWarning
from .._backends.targets import Target, find_targets
from .check_cases import CHECKS, Call, Check
from .hardware import describe
from .info import versions

_REFERENCE = Target("reference", "cpu")


def _placed(value: Any, target: Target) -> Any:
    """The reference works in float64."""
    if target is _REFERENCE and isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    return value.to(target.device)


def _results(target: Target, call: Call) -> list[Tensor]:
    trained = [_placed(tensor, target).detach().requires_grad_() for tensor in call.trained]
    with target.forced(), tuning.forced(call.tile_shape):
        out = call.function(*trained, *(_placed(value, target) for value in call.fixed))
        results = [out] if isinstance(out, Tensor) else list(out)
        if trained:
            (out,) = results
            # A regular pattern would cancel in a bias's gradient, and leave only its roundings.
            grad = torch.randint(-3, 4, out.shape, generator=torch.Generator().manual_seed(1))
            results += torch.autograd.grad(out, trained, grad.to(out), materialize_grads=True)
    return [result.detach().cpu().double() for result in results]


def worst_error(target: Target, check: Check, dtype: torch.dtype) -> float:
    """The largest error of any element, as a share of what rounding can explain."""
    # A few roundings of 16-bit values, or a float32 sum of some hundred terms.
    allowed = 0.0 if check.exact else max(2 * torch.finfo(dtype).eps, 1e-5)
    errors = []
    torch.manual_seed(0)
    for call in check.calls(dtype):
        for got, want in zip(_results(target, call), _results(_REFERENCE, call), strict=True):
            bound = allowed * (want.abs() + want.abs().max() / 2)
            errors.append(torch.where(got == want, 0, (got - want).abs() / bound).max())
    return float(torch.stack(errors).max())


def _verdict(target: Target, check: Check, dtype: torch.dtype) -> str:
    with (
        contextlib.redirect_stderr(io.StringIO()) as log,
        variables_set(ONEDNN_OPS_VERBOSE="1"),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", SelfTestWarning)
        try:
            error = worst_error(target, check, dtype)
        except RuntimeError as failure:
            return f"FAILED ({failure})"
    if refused := [str(w.message) for w in caught if w.category is SelfTestWarning]:
        return f"FAILED ({refused[0]})"
    if not error <= 1:
        return "WRONG (other bits)" if check.exact else f"WRONG ({error:.3g} times the bound)"
    # Matrix engines leave float32 to the portable one.
    expected = check.multiplies and target.engine != "auto" and dtype != torch.float32
    if expected and not re.search(rf",{target.backend},[^,]*\b{target.engine}\b", log.getvalue()):
        return f"FAILED ({target.engine} never ran)"
    return "ok"


def main(arguments: argparse.Namespace) -> int:
    print(versions())
    passed = failed = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SlowCardWarning)
        targets = find_targets()
    for warning in caught:  # a report that is pasted must have them
        print(warning.message)
    for target in targets:
        if target.backend == "reference":
            continue
        print(f"\n{target}: {describe(torch.device(target.device))}")
        if target.missing:
            print(f"  not run: {target.missing}")
            # SYCL's CPU device is for developers. Any other device is one that a user has.
            failed += (target.backend, target.device) != ("sycl", "cpu")
            continue
        for name, check in CHECKS.items():
            verdicts = []
            for dtype in torch.float32, torch.bfloat16, torch.float16:
                verdict = _verdict(target, check, dtype)
                passed += verdict == "ok"
                failed += verdict != "ok"
                verdicts.append(f"{str(dtype).removeprefix('torch.')} {verdict}")
            print(f"  {name:30} {', '.join(verdicts)}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
