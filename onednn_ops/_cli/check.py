"""Test every operator on every backend and engine of this machine, against the reference."""

import argparse
from collections.abc import Callable, Iterator
from itertools import accumulate, product

import torch
from torch import Tensor

from .. import grouped_gemm, grouped_mm
from .._backends.targets import Target, find_targets
from .hardware import device_name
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
# Group sizes, K and N: decoding, tile edges, and sizes that no matrix engine takes.
_SHAPES = [([1, 0, 2, 5], 264, 136), ([130, 0, 65, 1], 200, 328), ([5, 20, 0], 37, 19)]


def _problems(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for (sizes, k, n), transposed in product(_SHAPES, (False, True)):
        x = torch.randn(sum(sizes) + 2, k, generator=generator)
        weight = torch.randn(len(sizes), k, n, generator=generator) / k**0.5
        weight = weight.mT.contiguous().mT if transposed else weight
        yield x.to(dtype), weight.to(dtype), torch.tensor(list(accumulate(sizes)))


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
    for x, weight, offsets in _problems(dtype):
        wanted = _results(
            Target("reference", "cpu"), operator, x.double(), weight.double(), offsets
        )
        for got, want in zip(_results(target, operator, x, weight, offsets), wanted, strict=True):
            scale = want.abs() + want.abs().max() / 2 + 1e-30
            errors.append(((got - want).abs() / (allowed * scale)).max())
    return float(torch.stack(errors).max())


def main(arguments: argparse.Namespace) -> int:
    print(versions())
    passed = failed = 0
    for target in find_targets():
        if target.backend == "reference":
            continue
        print(f"\n{target}: {device_name(torch.device(target.device))}")
        if target.missing:
            print(f"  not run: {target.missing}")
            failed += target.backend == "cpu"
            continue
        for name, operator in _OPERATORS.items():
            verdicts = []
            for dtype in torch.float32, torch.bfloat16, torch.float16:
                try:
                    error = worst_error(target, operator, dtype)
                    verdict = "ok" if error <= 1 else f"WRONG ({error:.3g} times the bound)"
                except RuntimeError as failure:
                    verdict = f"FAILED ({failure})"
                passed += verdict == "ok"
                failed += verdict != "ok"
                verdicts.append(f"{str(dtype).removeprefix('torch.')} {verdict}")
            print(f"  {name:30} {', '.join(verdicts)}", flush=True)
    print(f"\n{passed} passed, {failed} failed")
    return int(failed > 0)
