"""PyTorch's own samples for linear, matmul and addmm, from the installed torch."""

import pytest
import torch
from support import assert_matches

from onednn_ops import gemm, linear

pytestmark = pytest.mark.slow


def addmm(term, a, b, beta=1):
    return gemm(a, b, residual=term, residual_scale=beta)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "ours"), [("nn.functional.linear", linear), ("matmul", gemm), ("addmm", addmm)]
)
def test_samples(main_target, operator_infos, name, ours, dtype):
    info = operator_infos[name]
    samples = list(info.sample_inputs(main_target.device, dtype))
    assert len(samples) >= 4
    for sample in samples:
        if ours is linear and sample.args[0].dim() == 1:  # newer samples have a vector for a weight
            with pytest.raises(ValueError, match=r"weight must have shape \[N, K="):
                ours(sample.input, *sample.args)
            continue
        # gemm has no factor on its product, and the error bound needs terms of one sign.
        options = {"beta": abs(sample.kwargs["beta"])} if "beta" in sample.kwargs else {}
        for variant in sample, sample.noncontiguous():
            assert_matches(
                lambda *tensors, options=options: ours(*tensors, **options),
                lambda *tensors, options=options: info.op(*tensors, **options),
                [variant.input, *variant.args],
            )
