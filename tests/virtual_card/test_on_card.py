"""scripts/on-card: every card computes, and oneDNN's kernels come out right."""

import json
import re

import pytest

from .building import ONEDNN_RUNTIME
from .cards import CARDS, USUAL
from .starting import output_of, start

pytestmark = pytest.mark.slow

PRODUCT = """
import torch, warnings, onednn_ops
warnings.simplefilter("error")
x, weight = torch.randint(-5, 6, (2, 40, 64)).bfloat16()
assert torch.equal(onednn_ops.linear(x, weight), (x.double() @ weight.double().T).bfloat16())
print(*{line.split("/")[-1] for line in open("/proc/self/maps") if "/libsycl.so" in line})
"""


def last_launch(counts):
    return json.loads(counts.read_text().splitlines()[-1])


@pytest.mark.parametrize("name", CARDS)
def test_every_card_multiplies_on_its_own_engine(name, tmp_path):
    output_of("--counts", tmp_path / "counts", name, "-c", PRODUCT)
    launch, engine = last_launch(tmp_path / "counts"), CARDS[name].engine
    assert f"::{engine}::" in launch["kernel"]
    assert launch["instructions"] > launch["dpas"]
    assert (launch["dpas"] > 0) == (engine != "portable")


def test_the_libraries_for_libsycl_9(tmp_path):
    loaded = output_of("--oneapi", "2026.0", "--counts", tmp_path / "counts", "b580", "-c", PRODUCT)
    assert loaded.startswith("libsycl.so.9")
    assert last_launch(tmp_path / "counts")["dpas"] > 0


@pytest.mark.parametrize("name", USUAL)
def test_onednns_gemm_is_right(name):
    report = output_of("--oneapi", ONEDNN_RUNTIME, name, "-m", "virtual_card.onednn_cases")
    assert int(re.search(r"(\d+) launches used dpas", report)[1]) >= 30


def test_a_worker_has_the_card_and_the_status_is_pythons():
    script = (
        "import subprocess, sys; sys.exit(3 + subprocess.call([sys.executable, *sys.argv[1:]]))"
    )
    assert start("b580", "-c", script, "-c", PRODUCT).returncode == 3


def test_a_fault_that_nobody_asks_for_fails_the_process():
    script = (
        "import ctypes; from virtual_card import building, device; "
        "ctypes.CDLL(building.probes()).poll(ctypes.c_void_p(device.queue()), ctypes.c_void_p(64))"
    )
    result = start("b580", "-c", script)
    assert result.returncode == 1
    assert "at 0x40 is outside the call's tensors" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a580"], "invalid choice: 'a580'"),
        (["--oneapi", "new", "b580"], "expected a release such as 2026.1"),
        (["--counts", "no/such/folder/x", "b580"], "--counts cannot be written"),
    ],
)
def test_bad_options_are_named(arguments, message):
    result = start(*arguments, "-c", "")
    assert result.returncode == 2
    assert message in result.stderr
