"""A product with a frozen weight does not keep its input alive, as torch's does not."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from onednn_ops import QTensor, gemm, grouped_gemm, grouped_mm, inner_product, linear, quantize

PRODUCTS = {
    "gemm": lambda x, w, ends: gemm(x, w(32, 32)),
    "linear": lambda x, w, ends: linear(x, w(32, 32)),
    "inner_product": lambda x, w, ends: inner_product(x, w(32, 32)),
    "grouped_gemm": lambda x, w, ends: grouped_gemm(x, w(2, 32, 32), ends),
}


def gradient_and_whether_kept(product, device):
    leaf = torch.ones(6, 32, device=device, requires_grad=True)
    x = leaf * 2
    storage = StorageWeakRef(x.untyped_storage())
    out = product(x, torch.tensor([2, 6], device=device))
    del x
    gc.collect(0)
    kept = not storage.expired()
    return torch.autograd.grad(out.sum(), leaf)[0], kept


@pytest.mark.parametrize("kind", ["frozen", "quantized", "learning"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_input_is_kept_only_for_a_weight_that_learns(main_target, name, kind):
    def weight(*shape):
        ones = torch.ones(shape, device=main_target.device, requires_grad=kind == "learning")
        return quantize(ones, "mxfp8") if kind == "quantized" else ones

    gradient, kept = gradient_and_whether_kept(
        lambda x, ends: PRODUCTS[name](x, weight, ends), main_target.device
    )
    assert (gradient == 64).all()
    assert kept == (kind == "learning")


def test_ragged_sums(main_target):
    b = torch.ones(32, 5, device=main_target.device)
    gradient, kept = gradient_and_whether_kept(
        lambda x, ends: grouped_mm(x, b, offs=ends), main_target.device
    )
    assert (gradient[:, :6] == 10).all()
    assert not gradient[:, 6:].any()
    assert not kept


def test_a_bias_learns_between_quantized_operands(main_target):
    ones = torch.ones(2, 32, 32, device=main_target.device)
    x, weight = quantize(ones[0], "mxfp4"), QTensor(ones.to(torch.int8))
    bias = ones[:, 0].clone().requires_grad_()
    ends = torch.tensor([2, 32], device=main_target.device)
    (linear(x, x, bias[0]).sum() + grouped_gemm(x, weight, ends, bias).sum()).backward()
    assert bias.grad[:, 0].tolist() == [34, 30]
