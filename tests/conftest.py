import os
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import hypothesis
import pytest
import torch
from virtual_card import CARD, HAS_XPU
from virtual_card.cards import CARDS

from onednn_ops._backends.sycl import tuning, xmx
from onednn_ops._backends.targets import find_targets
from onednn_ops._runtime import buffers, cache, library
from onednn_ops._runtime.buffers import Buffers
from onednn_ops._runtime.program import Program

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# SYCL's CPU device spends longer compiling our kernels than running them. This halves that.
os.environ.setdefault("CL_CONFIG_LLVM_OPTIONS", "-optimize-regalloc=false -fast-isel")
# scripts/sanitize.py runs the suite on libraries of its own.
SANITIZED = os.environ.get("ONEDNN_OPS_TEST_SANITIZED_LIBRARIES")
if SANITIZED:
    library.FOLDER = Path(SANITIZED)
else:
    # The CPU device takes minutes to compile the kernels, which subprocesses would do again.
    os.environ.setdefault("SYCL_CACHE_PERSISTENT", "1")
    os.environ.setdefault("SYCL_CACHE_DIR", str(Path(__file__).parents[1] / "build/sycl-cache"))

TARGETS = [found for found in find_targets() if ":" not in found.device]  # each kind's first
if CARD:
    TARGETS = [found for found in TARGETS if found.backend == "sycl"][:1]
    os.environ.pop("ONEDNN_OPS_BACKEND", None)
# One for each backend and device, for tests of the Python above the kernels.
MAIN_TARGETS = list({(t.backend, t.device): t for t in reversed(TARGETS)}.values())


@dataclass
class Running:
    backend: str
    device: str
    engine: str
    ran: list = field(default_factory=list)


# A virtual card runs the tests that take one of these: those of the kernels.
_ON_A_CARD = {"target", "sycl_target", "kernels", "card"}


def pytest_collection_modifyitems(config, items):
    """scripts/on-card makes three kinds of process: without a card, with one, and with --xpu."""

    def runs_here(item):
        fixtures = set(item.fixturenames)
        if HAS_XPU:
            return "xpu" in fixtures
        return "xpu" not in fixtures and (fixtures & _ON_A_CARD if CARD else "card" not in fixtures)

    config.hook.pytest_deselected(items=[item for item in items if not runs_here(item)])
    items[:] = filter(runs_here, items)


def require(found):
    if not found.missing:
        return
    if found.backend == "cpu" or os.environ.get("ONEDNN_OPS_TEST_REQUIRE_SYCL"):
        pytest.fail(found.missing)
    pytest.skip(found.missing)


def run_on(found, monkeypatch):
    """Forces a target, poisons its buffers first, and fails the test unless it alone ran."""
    require(found)
    running = Running(found.backend, found.device, found.engine)
    allocate, execute = Buffers.allocate, Program.execute

    def poisoned(planned, rows):
        # As an index this is far out of range, and as two 4-bit elements it is not zeros.
        return [
            t.fill_(torch.nan if t.is_floating_point() else torch.iinfo(t.dtype).max // 3 * 2)
            for t in allocate(planned, rows)
        ]

    def watched(program, *arguments):
        ran = execute(program, *arguments)
        assert {backend for backend, _ in ran} <= {found.backend}
        running.ran += [name for _, names in ran for name in names.split("+")]
        return ran

    monkeypatch.setattr(Buffers, "allocate", poisoned)
    monkeypatch.setattr(buffers, "_MAX_POOLED_BYTES", 0)  # each type has its own poison
    monkeypatch.setattr(Program, "execute", watched)
    with found.forced(), warnings.catch_warnings():
        warnings.simplefilter("error", xmx.SelfTestWarning)
        yield running
    assert running.ran, f"{found} never ran"
    # The matrix engines leave float32 and odd alignments to the portable one.
    allowed = {found.engine, {"sycl": "portable", "reference": "torch"}.get(found.backend)}
    assert {name.split(":")[0] for name in running.ran} <= allowed


@pytest.fixture(params=TARGETS, ids=str)
def target(request, monkeypatch):
    yield from run_on(request.param, monkeypatch)


@pytest.fixture(params=MAIN_TARGETS, ids=str)
def main_target(request, monkeypatch):
    yield from run_on(request.param, monkeypatch)


@pytest.fixture(params=[t for t in TARGETS if t.backend == "sycl"], ids=str)
def sycl_target(request, monkeypatch):
    yield from run_on(request.param, monkeypatch)


@pytest.fixture(params=[t for t in TARGETS if t.backend == "cpu"], ids=str)
def cpu_target(request, monkeypatch):
    yield from run_on(request.param, monkeypatch)


@pytest.fixture
def sycl_cpu():
    """For tests that need the SYCL libraries and the CPU device, and drive them themselves."""
    require(next(t for t in TARGETS if (t.backend, t.device) == ("sycl", "cpu")))


@pytest.fixture
def card():
    """The process's virtual card. A test that takes this runs nowhere else."""
    (found,) = TARGETS
    require(found)
    assert found.engine == CARDS[CARD].engine
    return CARDS[CARD]


@pytest.fixture
def xmx_engine(card):
    if card.engine == "portable":
        pytest.skip("this card has no XMX")
    return card.engine


@pytest.fixture(params=[t for t in TARGETS if t.device != "cpu"], ids=str)
def gpu_target(request, monkeypatch):
    yield from run_on(request.param, monkeypatch)


@pytest.fixture(params=[t for t in TARGETS if t.engine == "hopper"], ids=str)
def hopper_target(request, monkeypatch):
    yield from run_on(request.param, monkeypatch)


@pytest.fixture(scope="session")
def operator_infos():
    pytest.importorskip("expecttest", reason="torch's samples need expecttest")
    # Importing them forbids setting torch.backends' flags, which other tests do.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if not info.variant_test_name}


@pytest.fixture(autouse=True)
def _clean_state(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "FOLDER", tmp_path / "tuning")
    tuning._load.cache_clear()
    cache.clear()
    for variable in "BACKEND", "ENGINE", "VERBOSE", "CHECK":
        monkeypatch.delenv(f"ONEDNN_OPS_{variable}", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch, capfd):
    """The operators whose forward pass our CPU kernels have run since it was last called."""
    monkeypatch.setenv("ONEDNN_OPS_VERBOSE", "1")
    return lambda: re.findall(r"onednn_ops,(moe|grouped_gemm),cpu,", capfd.readouterr().err)
