"""oneDNN's GEMM against float64. test_on_card.py runs this under oneDNN's own runtime.

Small integers make every sum exact, so the results must be equal.
"""

from itertools import product

import torch

from . import CARD, device, onednn


def integers(rows, cols, dtype, transposed=False):
    values = torch.randint(-5, 6, (rows, cols)).to(dtype)
    return values.T.contiguous().T if transposed else values


def check_plain(dtype):
    out_dtype = torch.int32 if dtype == torch.int8 else dtype
    sizes, layouts = [(512, 512, 256), (200, 136, 104), (1, 256, 512)], (False, True)
    for (m, n, k), a_transposed, b_transposed in product(sizes, layouts, layouts):
        if (CARD, dtype, a_transposed, b_transposed) == ("a770", torch.int8, True, True):
            continue  # it scatters through Xe-HPG's older data port, which is not modelled
        a, b = integers(m, k, dtype, a_transposed), integers(k, n, dtype, b_transposed)
        want = (a.double() @ b.double()).to(out_dtype)
        assert torch.equal(onednn.gemm(a, b, out_dtype), want), (dtype, a.stride(), b.stride())


def check_int4(dtype, n=256, k=512):
    for m, group in product((1, 32, 300), (32, 128)):
        a, codes = integers(m, k, dtype), torch.randint(16, (n, k), dtype=torch.uint8)
        points = torch.randint(16, (k // group, n), dtype=torch.uint8)
        scales = (2.0 ** torch.randint(-2, 2, points.shape)).to(dtype)
        weight = (codes.T.reshape(-1, group, n).double() - points[:, None]) * scales[:, None]
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).T
        got = onednn.gemm(a, packed, dtype, scales=scales, zero_points=points)
        assert torch.equal(got, (a.double() @ weight.flatten(0, 1)).to(dtype)), (dtype, m, group)


def check_silu(dtype):
    a, b = integers(100, 64, dtype) / 8, integers(64, 96, dtype)
    want = torch.nn.functional.silu(a.double() @ b.double()).to(dtype)
    torch.testing.assert_close(onednn.gemm(a, b, dtype, silu=True), want)


if __name__ == "__main__":
    torch.manual_seed(0)
    with device.counting() as launches:
        check_plain(torch.int8)
        for half in torch.bfloat16, torch.float16:
            check_plain(half)
            check_int4(half)
            check_silu(half)
    print(sum(launch["dpas"] > 0 for launch in launches), "launches used dpas")
