"""Test every operator on every backend and engine of this machine, against the reference."""

import argparse
import contextlib
import io
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import accumulate, product
from unittest import mock

import torch
from torch import Tensor

from .. import grouped_gemm, grouped_mm
from .._backends import tuning
from .._backends.targets import Target, find_targets
from .._backends.xmx import SelfTestWarning
from .hardware import describe
from .info import versions

_Operator = Callable[[Tensor, Tensor, Tensor], Tensor]
_OPERATORS: dict[str, _Operator] = {
    "grouped_gemm": grouped_gemm,
    "grouped_gemm, bias and silu": lambda x, w, o: grouped_gemm(
        x, w, o, w[:, 0].detach(), activation="silu"
    ),
    "grouped_mm, 2-D by 2-D": lambda x, w, o: grouped_mm(x.mT, x.detach(), offs=o),
    "grouped_mm, 3-D by 3-D": lambda x, w, o: grouped_mm(x.expand(len(w), -1, -1), w),
}
# A tile shape to force, group sizes, K and N. No matrix engine takes the last.
_CASES = [
    ("decode", [1, 0, 2, 11], 264, 136),
    ("medium", [70, 0, 33], 72, 136),
    ("large", [260, 0, 65, 1], 200, 328),
    ("auto", [5, 20, 0], 37, 19),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--emulated",
        action="store_true",
        help="also test a development build's emulated XMX engines, which takes minutes",
    )


def _problems(dtype: torch.dtype) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for (shape, sizes, k, n), transposed in product(_CASES, (False, True)):
        x = torch.randn(sum(sizes) + 2, k, generator=generator)
        weight = torch.randn(len(sizes), k, n, generator=generator) / k**0.5
        weight = weight.mT.contiguous().mT if transposed else weight
        yield shape, x.to(dtype), weight.to(dtype), torch.tensor(list(accumulate(sizes)))


def _results(
    target: Target, operator: _Operator, x: Tensor, weight: Tensor, offsets: Tensor
) -> list[Tensor]:
    inputs = [t.detach().to(target.device).requires_grad_() for t in (x, weight)]
    with target.forced():
        out = operator(inputs[0], inputs[1], offsets.to(target.device))
        grad = (torch.arange(out.numel(), device=out.device) % 7 - 3).view(out.shape).to(out.dtype)
        grads = torch.autograd.grad(out, inputs, grad, materialize_grads=True)
    return [t.detach().cpu().double() for t in (out, *grads)]


def worst_error(target: Target, operator: _Operator, dtype: torch.dtype) -> float:
    """The largest error of any element, as a share of what rounding can explain."""
    # A few roundings of 16-bit values, or a float32 sum of some hundred terms.
    allowed = max(2 * torch.finfo(dtype).eps, 1e-5)
    errors = []
    for shape, x, weight, offsets in _problems(dtype):
        wanted = _results(
            Target("reference", "cpu"), operator, x.double(), weight.double(), offsets
        )
        with tuning.forced(shape):
            results = _results(target, operator, x, weight, offsets)
        for got, want in zip(results, wanted, strict=True):
            scale = want.abs() + want.abs().max() / 2 + 1e-30
            errors.append(((got - want).abs() / (allowed * scale)).max())
    return float(torch.stack(errors).max())


def _verdict(target: Target, operator: _Operator, dtype: torch.dtype) -> str:
    with (
        contextlib.redirect_stderr(io.StringIO()) as log,
        mock.patch.dict(os.environ, ONEDNN_OPS_VERBOSE="1"),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", SelfTestWarning)
        try:
            error = worst_error(target, operator, dtype)
        except RuntimeError as failure:
            return f"FAILED ({failure})"
    if refused := [str(w.message) for w in caught if w.category is SelfTestWarning]:
        return f"FAILED ({refused[0]})"
    if not error <= 1:
        return f"WRONG ({error:.3g} times the bound)"
    # Matrix engines leave float32 to the portable one.
    expected = target.engine != "auto" and dtype != torch.float32
    if expected and f",{target.backend},{target.engine}" not in log.getvalue():
        return f"FAILED ({target.engine} never ran)"
    return "ok"


def main(arguments: argparse.Namespace) -> int:
    print(versions())
    passed = failed = 0
    for target in find_targets():
        if target.backend == "reference" or (target.emulated and not arguments.emulated):
            continue
        print(f"\n{target}: {describe(torch.device(target.device))}")
        if target.missing:
            print(f"  not run: {target.missing}")
            failed += target.backend == "cpu"
            continue
        for name, operator in _OPERATORS.items():
            verdicts = []
            for dtype in torch.float32, torch.bfloat16, torch.float16:
                verdict = _verdict(target, operator, dtype)
                passed += verdict == "ok"
                failed += verdict != "ok"
                verdicts.append(f"{str(dtype).removeprefix('torch.')} {verdict}")
            print(f"  {name:30} {', '.join(verdicts)}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
