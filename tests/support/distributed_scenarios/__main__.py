"""Runs every scenario on some ranks, and writes a report for each.

PYTHONPATH=tests python -m support.distributed_scenarios RANKS FOLDER
"""

import contextlib
import datetime
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from . import SCENARIOS


def run_rank(rank, ranks, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
    mesh = init_device_mesh("cpu", (ranks,))
    for name, function in SCENARIOS.items():
        torch.manual_seed(0)
        report = folder / f"{name}.{rank}"
        try:
            function(mesh, folder)
        except pytest.skip.Exception as reason:
            report.write_text(f"skipped: {reason}")
        except BaseException:
            report.write_text(traceback.format_exc())
            raise  # the ranks are out of step from here on
        else:
            report.write_text("passed")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking before any thread has started lets the ranks share these slow imports.
    with contextlib.suppress(ImportError):
        import transformers.models.gpt_oss.modeling_gpt_oss  # noqa: F401
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(
        run_rank, (count, Path(sys.argv[2])), count, start_method="fork"
    )
