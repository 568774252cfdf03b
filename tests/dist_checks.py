"""What `make dist` built, installed in clean environments. Only `make test-dist` runs this."""

import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import venv
import zipfile
from contextlib import suppress
from importlib import metadata
from itertools import product
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from virtual_card import building
from virtual_card.cards import CARDS, USUAL
from virtual_card.starting import output_of

from onednn_ops import __version__
from onednn_ops._build import oneapi
from onednn_ops._runtime import library

ROOT = Path(__file__).resolve().parents[1]
WHEEL = ROOT / f"dist/onednn_ops-{__version__}-py3-none-linux_{platform.machine()}.whl"
SOURCES = {
    "sdist": ROOT / f"dist/onednn_ops-{__version__}.tar.gz",
    "git": f"git+{ROOT.as_uri()}",  # its last commit
}
SYCL_RUNTIME = "intel-sycl-rt", "intel-opencl-rt"
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("PYTHON", "LD_", "OCL_", "ONEDNN_OPS_"))
}


def with_requirements(names):
    found, wanted = {}, set(map(Requirement, names))
    while wanted - found.keys():
        for requirement in wanted - found.keys():
            found[requirement] = installed = metadata.distribution(requirement.name)
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            needs = map(Requirement, installed.requires or ())
            wanted |= {n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))}
    return found.values()


class Environment:
    """A new venv with `source`. Its dependencies are links to this one's, which saves gigabytes."""

    def __init__(self, folder, source, *more_packages):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, symlinks=True)
        for package in with_requirements(["torch", "numpy", *more_packages]):
            for file in package.files:
                original = Path(os.path.normpath(file.locate()))
                link = folder / original.relative_to(sys.prefix)
                link.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    link.symlink_to(original)
        self.output(sys.executable, "-m", "pip", "--python", self.python, "install", source)

    def run(self, *command):
        return subprocess.run(command, cwd=self.folder, env=CLEAN, capture_output=True, text=True)

    def output(self, *command):
        result = self.run(*command)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def checked_targets(self, *emulator):
        """Those that pass `check`."""
        report = self.output(*emulator, self.python, "-m", "onednn_ops", "check")
        return set(re.findall(r"^(\S+): .*\n  (?!not run)", report, re.MULTILINE))

    def assert_works(self, *targets):
        assert f"Libraries in {self.folder}" in self.output(self.python, "-m", "onednn_ops", "info")
        assert self.checked_targets() >= {"cpu-baseline", *targets}
        self.output(self.python, "-m", "onednn_ops", "demo")


@pytest.fixture(scope="module")
def wheel_files():
    with zipfile.ZipFile(WHEEL) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def test_the_wheel_holds_the_libraries_of_make_dev_and_those_for_each_libsycl(wheel_files):
    built = {path.name for path in library.FOLDER.iterdir()}
    built = {name for name in built if not re.search("sycl-|_on_avx2", name)}
    for release, engine in product(("2025.1", "2026.0"), ("portable", "xe", "xe_hpg")):
        built.add(f"libonednn_ops_sycl-{release}-{engine}.so")
    shipped = {Path(name).name for name in wheel_files if name.startswith("onednn_ops/_lib/")}
    assert shipped == built


def test_the_wheel_holds_types_licence_and_sources(wheel_files):
    info = f"onednn_ops-{__version__}.dist-info"
    assert {name.split("/")[0] for name in wheel_files} == {"onednn_ops", info}
    assert wheel_files[f"{info}/licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    sources = [path.relative_to(ROOT / "csrc") for path in (ROOT / "csrc").rglob("*.*")]
    assert wheel_files.keys() >= {
        "onednn_ops/py.typed",
        *(f"onednn_ops/_csrc/{s}" for s in sources),
    }


def test_the_wheel_names_no_folder_of_this_machine(wheel_files):
    folders = {ROOT, sys.prefix, Path.home(), tempfile.gettempdir()}
    for name, content in wheel_files.items():
        assert not [folder for folder in folders if f"{folder}/".encode() in content], name


def test_the_wheels_libraries_search_by_relative_paths_alone(wheel_files, tmp_path):
    for name in filter(lambda name: name.endswith(".so"), wheel_files):
        (tmp_path / "library").write_bytes(wheel_files[name])
        dynamic = subprocess.check_output(["readelf", "-d", tmp_path / "library"], text=True)
        expected = ["$ORIGIN/../../../.."] if "sycl-" in name else []
        assert re.findall(r"\[(.*/.*)\]", dynamic) == expected, name


def test_the_wheel_works_without_a_sycl_runtime(tmp_path):
    Environment(tmp_path, WHEEL).assert_works()


def test_the_wheel_finds_its_environments_sycl_runtime(sycl_cpu, tmp_path):
    environment = Environment(tmp_path, WHEEL, *SYCL_RUNTIME)
    assert "sycl-cpu-portable" in environment.checked_targets()
    for path in tmp_path.glob("lib/*/site-packages/onednn_ops/_lib/*.so"):
        needs = environment.output("ldd", path)
        is_for_this_runtime = f"sycl-{oneapi.find_runtime().release[0]}" in path.name
        assert is_for_this_runtime == bool(re.search(rf"libsycl\S* => {tmp_path}/", needs))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("wheel"), WHEEL, "safetensors")


def first_step(environment, card, version, folder, *arguments):
    """On a card whose driver has never compiled. Returns whether it had to."""
    options = "--python", environment.python, "--oneapi", version, "--xpu", card
    report = output_of(
        *(*options, "-m", "virtual_card.moe_step", *arguments),
        cwd=folder,
        env=CLEAN | {"NEO_CACHE_DIR": str(folder)},
    )
    print(card, version, report, end="")
    results = json.loads(report)
    assert results.pop("package").startswith(str(environment.folder))
    for result in results.values():
        assert result["engines"] == [CARDS[card].engine]
        assert result["error"] <= 2**-6  # four roundings to bf16, on either side
    return any(folder.rglob("*.l0_cache"))


@pytest.mark.parametrize("version", oneapi.TESTED.values())
@pytest.mark.parametrize("name", USUAL)
def test_every_runtime_runs_the_wheels_native_code(installed, name, version, tmp_path):
    assert not first_step(installed, name, version, tmp_path)


@pytest.mark.parametrize("name", [card for card in CARDS if card not in USUAL])
def test_every_card_runs_the_wheels_native_code(installed, name, tmp_path):
    assert not first_step(installed, name, "2026.2", tmp_path)


@pytest.mark.parametrize("name", USUAL)
def test_a_layer_of_granite_agrees_with_the_cpu(installed, name, tmp_path):
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download("ibm-granite/granite-3.1-1b-a400m-instruct", "model.safetensors")
    assert not first_step(installed, name, "2026.1", tmp_path, weights)


def test_build_makes_native_code_for_one_card_and_spirv_for_the_rest(tmp_path_factory, monkeypatch):
    environment = Environment(tmp_path_factory.mktemp("built"), WHEEL)
    for shipped in environment.folder.glob("lib/*/site-packages/onednn_ops/_lib/*sycl-*"):
        shipped.unlink()
    monkeypatch.setitem(CLEAN, "PATH", f"{building.driver() / 'bin'}:{CLEAN['PATH']}")
    environment.output(environment.python, "-m", "onednn_ops", "build", "--for", "bmg-g21")
    for card, compiles in ("b580", False), ("ptl", True):
        assert first_step(environment, card, "2025.3", tmp_path_factory.mktemp(card)) == compiles


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
def test_the_wheel_works_without_avx(tmp_path):
    environment, emulator = Environment(tmp_path, WHEEL), ("qemu-x86_64", "-cpu", "Nehalem")
    assert environment.checked_targets(*emulator) == {"cpu-baseline"}
    # The emulator does refuse AVX2.
    script = "import onednn_ops, torch; onednn_ops._backends.cpu.variants = lambda: ['avx2']; "
    script += "onednn_ops.linear(torch.ones(9, 9), torch.ones(9, 9))"
    assert environment.run(*emulator, environment.python, "-c", script).returncode == -signal.SIGILL


@pytest.mark.parametrize("source", SOURCES)
def test_an_install_from_source_works(source, tmp_path):
    Environment(tmp_path, SOURCES[source]).assert_works()
