"""For tests that start a process with a card of its own."""

import os
import subprocess

import pytest

from . import UNAVAILABLE
from .building import ROOT


def start(*arguments, **options):
    command = [ROOT / "scripts/on-card", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    if result.returncode == UNAVAILABLE:
        refuse = pytest.fail if os.environ.get("ONEDNN_OPS_TEST_REQUIRE_SYCL") else pytest.skip
        refuse(result.stderr.splitlines()[-1])
    return result


def output_of(*arguments, **options):
    result = start(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
