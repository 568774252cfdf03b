"""Makes a kernel commit one fault, which scripts/sanitize.py expects to see reported."""

import os
import sys
from pathlib import Path

import torch

from onednn_ops import grouped_gemm
from onednn_ops._runtime import library


def cpu_overrun(x, weight, offsets):
    run = library.Library.run

    def with_a_column_too_many(kernels, encoded, *arguments):
        encoded.steps[0].problem.gemm.n += 1
        return run(kernels, encoded, *arguments)

    library.Library.run = with_a_column_too_many
    # Whole vectors on every processor: ASan has another name for a load that straddles the end.
    grouped_gemm(x, weight.repeat(1, 1, 16), offsets)


def cpu_misaligned(x, weight, offsets):
    odd = torch.frombuffer(bytearray(9), dtype=torch.int64, offset=1)
    grouped_gemm(x, weight, odd.copy_(offsets))


if __name__ == "__main__":
    library.FOLDER = Path(os.environ["ONEDNN_OPS_TEST_SANITIZED_LIBRARIES"])
    globals()[sys.argv[1]](torch.ones(3, 5), torch.ones(1, 5, 7), torch.tensor([3]))
