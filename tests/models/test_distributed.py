"""DDP, FSDP2 and expert parallelism, on 2 and 4 gloo processes that talk over loopback."""

import os
import subprocess
import sys

import pytest
from support import distributed_scenarios

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[2, 4])
def run(request, tmp_path_factory):
    """Starts the processes once, for all the scenarios."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", distributed_scenarios.__name__, str(request.param), folder]
    # No GPU, which a forked process could not use.
    only_here = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    only_here["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(command, env=os.environ | only_here, capture_output=True, text=True)
    return request.param, folder, done


@pytest.mark.parametrize("name", distributed_scenarios.SCENARIOS)
def test_scenario(run, name):
    ranks, folder, done = run
    reports = [path.read_text() for path in folder.glob(f"{name}.[0-9]")]
    assert reports, f"the processes ended before it:\n{done.stderr[-2000:]}"
    if all(report.startswith("skipped") for report in reports):
        pytest.skip(reports[0])
    assert reports == ["passed"] * ranks, "\n".join(reports)


def test_the_processes_end_cleanly(run):
    *_, done = run
    assert done.returncode == 0, done.stderr[-2000:]
