"""Which libraries serve which torch, and how `build` and `make demo` find their compiler."""

import argparse
import subprocess
from pathlib import Path

import pytest
import torch

from onednn_ops._backends.sycl import runtime
from onednn_ops._build import BuildError, oneapi, sycl, toolchain
from onednn_ops._build.architectures import ARCHITECTURES, is_recent_driver
from onednn_ops._build.toolchain import Toolchain
from onednn_ops._build.tree import Tree
from onednn_ops._cli import build
from onednn_ops._runtime import library

ROOT = Path(__file__).parents[2]


@pytest.fixture
def built(monkeypatch, tmp_path):
    """Makes libraries for the releases that it is given."""
    monkeypatch.setattr(library, "FOLDER", tmp_path)
    runtime.chosen_release.cache_clear()
    yield lambda *names: [library.path_of(f"sycl-{name}-portable").touch() for name in names]
    runtime.chosen_release.cache_clear()


@pytest.mark.parametrize(
    ("torch_xpu", "release"),
    [
        *[(text, "2025.1") for text in ("20250101", "20250201", "20250302")],
        *[(text, "2026.0") for text in ("20260000", "20260100", "20260201")],
    ],
)
def test_the_wheels_libraries_serve_every_torch(built, torch_xpu, release, monkeypatch):
    built(*map(oneapi.spell, oneapi.WHEEL_RELEASES))
    monkeypatch.setattr(torch.version, "xpu", torch_xpu)
    assert runtime.name_of("xe") == f"sycl-{release}-xe"


@pytest.mark.parametrize(("torch_xpu", "release"), [("20250302", "2025.3"), ("20260300", "2026.3")])
def test_a_build_for_torchs_own_release_comes_first(built, torch_xpu, release, monkeypatch):
    built("2025.1", "2025.3", "2026.0", "2026.3")
    monkeypatch.setattr(torch.version, "xpu", torch_xpu)
    assert runtime.name_of("xe") == f"sycl-{release}-xe"


@pytest.mark.parametrize(
    ("torch_xpu", "remedy"),
    [
        ("20250101", "run `python -m onednn_ops build`"),
        ("20250004", "upgrade onednn_ops, .* compiler of oneAPI 2025.0 and run `python"),
        ("20260300", "upgrade onednn_ops, .* compiler of oneAPI 2026.3 and run `python"),
    ],
)
def test_a_mismatch_names_what_fits_and_what_to_run(built, torch_xpu, remedy, monkeypatch):
    built("2025.3", "2026.1")
    monkeypatch.setattr(torch.version, "xpu", torch_xpu)
    with pytest.raises(RuntimeError, match=f"fit oneAPI 2025.3, 2026.1, 2026.2: {remedy}"):
        runtime.name_of("xe")


@pytest.mark.parametrize(
    ("version", "is_recent"),
    [
        *[(text, True) for text in ("1.6.35096+9", "1.15.39122", "25.35.35096.9", "26.27.039122")],
        *[
            (text, False)
            for text in ("1.6.34666+3", "1.3.27642", "24.39.31294", "1.6", "", "a.b.c")
        ],
    ],
)
def test_the_least_driver(version, is_recent):
    assert is_recent_driver(version) == is_recent


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def fake_icpx(path, version):
    return program(path, f"echo 'Intel(R) oneAPI DPC++/C++ Compiler {version}'")


@pytest.fixture
def bare(monkeypatch, tmp_path):
    """A machine with no compiler, on which packages install as empty folders."""

    def install_packages(name, *requirements):
        (tmp_path / name / "lib/python/site-packages").mkdir(parents=True, exist_ok=True)
        return tmp_path / name

    for name in "PATH", "HOME", "ONEAPI_ROOT":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(toolchain, "SYSTEM_ONEAPI", tmp_path / "none")
    monkeypatch.setattr(toolchain, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(toolchain, "install_packages", install_packages)
    return tmp_path


def test_the_matching_compiler_is_found_without_being_on_path(bare):
    usual = fake_icpx(bare / "icpx", "2025.3.2")
    matching = fake_icpx(bare / "compiler/2027.0/bin/icpx", "2027.0.1")
    fake_icpx(bare / "compiler/2024.2/bin/icpx", "2024.2.1")  # older than any torch that we serve
    assert toolchain.for_release((2027, 0)) == Toolchain(matching)
    assert toolchain.for_release((2025, 3)) == Toolchain(usual)
    assert toolchain.for_source_install() == [Toolchain(matching), Toolchain(usual)]


@pytest.mark.parametrize(("release", "headers"), [((2025, 1), (2025, 1)), ((2026, 2), (2026, 0))])
def test_the_usual_compiler_is_installed_and_gets_tested_headers(
    bare, release, headers, monkeypatch
):
    fake_icpx(bare / "icpx", "2025.1.0")  # it has no XMX
    made = fake_icpx(bare / "made/icpx", "2025.3.2").parent
    monkeypatch.setattr(
        toolchain, "_CONDA_INSTALL", f"import os, sys; os.symlink('{made}', sys.argv[2] + '/bin')"
    )
    tools = toolchain.for_release(release)
    assert (tools.icpx, tools.release) == (bare / "cache/dpcpp-2025.3.2/bin/icpx", headers)
    steps = sycl.for_gpus(Tree(bare, bare, bare), tools)
    assert len(steps) == 3
    for step in steps:
        assert str(tools.runtime.prefix / "include") in step.after[0].command
        assert any("--wrap" in word for word in step.command) == (release >= (2026, 0))


def test_a_failed_installation_is_named_and_tried_again(bare, monkeypatch):
    monkeypatch.setattr(toolchain, "_CONDA_INSTALL", "raise SystemExit(1)")
    for _ in range(2):
        with pytest.raises(BuildError, match=r"dpcpp-2025\.3\.2 could not be installed"):
            toolchain.for_release((2025, 3))


def test_build_never_guesses_at_an_untested_runtime(bare, monkeypatch):
    fake_icpx(bare / "icpx", "2025.3.2")
    monkeypatch.setattr(torch.version, "xpu", "20260300")
    with pytest.raises(BuildError, match=r"2026\.3 is not among .*2026\.2\), so only its own"):
        build.main(argparse.Namespace(cards=None))


def test_native_code_that_is_asked_for_needs_a_recent_ocloc(bare):
    program(bare / "ocloc", "echo 24.39.31294")
    with pytest.raises(BuildError, match=r"ocloc 25\.35 or later"):
        build.main(argparse.Namespace(cards=["bmg-g21"]))


def test_each_card_gets_native_code_for_its_own_engines_alone(tmp_path):
    cards = [ARCHITECTURES[12, 56], ARCHITECTURES[20, 1], ARCHITECTURES[20, 2]]
    cards += [ARCHITECTURES[20, 4]]
    tools = Toolchain(fake_icpx(tmp_path / "icpx", "2026.0.0"))
    steps = sycl.for_gpus(Tree(tmp_path, tmp_path, tmp_path), tools, cards)
    assert {step.output.stem: step.command[-1].split()[1] for step in steps} == {
        "libonednn_ops_sycl-2026.0-portable": "bmg,dg2,lnl-m",
        "libonednn_ops_sycl-2026.0-xe": "bmg,lnl-m",
        "libonednn_ops_sycl-2026.0-xe_hpg": "dg2",
    }
    assert all("-fsycl-targets=spir64_gen,spir64" in step.command for step in steps)


@pytest.mark.parametrize("torch_xpu", [None, "'20260100'"], ids=["cpu_torch", "xpu_torch"])
def test_make_demo_for_a_card_installs_builds_and_trains(torch_xpu, tmp_path):
    """With a Python that only notes its arguments, but for the question of which torch it has."""
    for name in "Makefile", "pyproject.toml":
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    log = tmp_path / "log"
    program(
        tmp_path / ".venv/bin/python",
        f'[ "$1" = -c ] && exit {int(not torch_xpu)}\necho "$@" >>{log}',
    )
    subprocess.run(["make", "demo", "DEVICE=xpu"], cwd=tmp_path, capture_output=True, check=True)
    calls = log.read_text().splitlines()
    assert ("download.pytorch.org/whl/xpu" in calls[0]) == (torch_xpu is None)
    assert not any("torch==" in call for call in calls)
    assert calls[-2:] == ["-m onednn_ops build", "-m onednn_ops demo --device xpu"]
