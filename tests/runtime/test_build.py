"""The C ABI, the build's steps, and the PTX that it embeds."""

import ctypes
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from onednn_ops._build import ptx, sycl, toolchain
from onednn_ops._build.libraries import find_cxx
from onednn_ops._build.steps import BuildError, Step, run_steps
from onednn_ops._build.tree import Tree
from onednn_ops._core.formats import E2M1, E4M3, E5M2, E8M0, NAMES
from onednn_ops._core.gate import LAYOUTS
from onednn_ops._runtime import abi
from onednn_ops._runtime.problems import Ragged

ROOT = Path(__file__).parents[2]


def constant(name):
    return "k" + name.title().replace("_", "").replace("Bfloat", "BFloat").replace("Uint", "UInt")


def type_constant(dtype):
    small = {E4M3: "kFloat8E4M3", E5M2: "kFloat8E5M2", E8M0: "kE8M0", E2M1: "kFloat4E2M1"}
    return small.get(dtype, constant(str(dtype).removeprefix("torch.")))


def format_constant(name):
    return constant(f"format_{name}").replace("fp", "Fp")


def test_ctypes_structs_and_constants_equal_the_headers():
    facts = {"ONEDNN_OPS_ABI_VERSION": abi.VERSION}
    structs = [s for s in vars(abi).values() if getattr(s, "_fields_", None)]
    for struct in structs:
        name = f"OnednnOps{struct.__name__}"
        facts[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            facts[f"offsetof({name}, {field})"] = getattr(struct, field).offset
            facts[f"sizeof({name}::{field})"] = getattr(struct, field).size
    facts |= {type_constant(dtype): n for dtype, n in abi.TYPES.items()}
    facts |= {format_constant(name): n for n, name in enumerate(NAMES)}
    facts |= {constant(name or "identity"): n for name, n in abi.ALGORITHM_CODES.items()}
    facts |= {constant(f"engine_{name}"): n for name, n in abi.ENGINES.items()}
    facts |= {constant(f"gate_{name}"): n for n, name in enumerate(LAYOUTS)}
    facts |= {constant(f"kind_{name}"): n for n, name in enumerate(abi.PROBLEMS)}
    facts |= {constant(f"ragged_{ragged.name}"): ragged.value for ragged in Ragged}

    header = (ROOT / "csrc/onednn_ops.h").read_text()
    assert len(structs) == header.count("typedef ") - 1  # Python never sees OnednnOpsXmxCall
    checks = "".join(f'static_assert({what} == {n}, "{what}");\n' for what, n in facts.items())
    command = [*find_cxx(), "-fsyntax-only", "-xc++", "-"]
    subprocess.run(command, input=f"#include <cstddef>\n{header}{checks}", text=True, check=True)


def test_only_stale_steps_run(tmp_path, capfd):
    folder = tmp_path / "with space"
    folder.mkdir()
    (folder / "value.h").write_text("#define VALUE 1\n")
    (folder / "a.cpp").write_text('#include "value.h"\nextern "C" int a() { return VALUE; }\n')
    (folder / "b.cpp").write_text("int b;\n")

    def build(*flags):
        command = [*find_cxx(), "-c", "-fPIC", *flags]
        objects = [
            Step(folder / f"{name}.o", [*command, folder / f"{name}.cpp"], compiles=True)
            for name in "ab"
        ]
        link = [*find_cxx(), "-shared", *(step.output for step in objects)]
        run_steps([Step(folder / "ab.so", link, objects)], folder / "records")
        return sorted(line.split()[-1] for line in capfd.readouterr().err.splitlines())

    assert build() == ["a.o", "ab.so", "b.o"]
    assert build() == []
    (folder / "value.h").write_text("#define VALUE 2\n")
    assert build() == ["a.o", "ab.so"]
    assert build("-O2") == ["a.o", "ab.so", "b.o"]
    assert ctypes.CDLL(str(folder / "ab.so")).a() == 2
    (folder / "b.cpp").write_text("not C++")
    with pytest.raises(BuildError, match="the build failed"):
        build("-O2")
    assert re.search(r"b\.cpp:1:\d+: error", capfd.readouterr().err)


def test_a_library_is_linked_again_after_one_of_its_name_was_linked_elsewhere(tmp_path):
    def build(folder):
        tree = Tree(tmp_path, tmp_path / "objects", tmp_path / folder)
        compiled = tree.compile("a.o", [*find_cxx(), "-c", "-fPIC"], "a.cpp")
        linked = tree.link("a", find_cxx(), [compiled], [])
        run_steps([linked], tree.objects)
        return linked.output

    (tmp_path / "a.cpp").write_text('extern "C" int a() { return 1; }\n')
    build("in_place")
    (tmp_path / "a.cpp").write_text('extern "C" int a() { return 2; }\n')
    build("wheel")
    assert ctypes.CDLL(str(build("in_place"))).a() == 2


def test_a_wheel_holds_the_libraries_that_its_build_made(tmp_path):
    """From one line of C++, as the kernels take minutes. `make test-dist` has the real wheel."""
    for name in "setup.py", "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(
        ROOT / "onednn_ops", tmp_path / "onednn_ops", ignore=shutil.ignore_patterns("_lib")
    )
    (tmp_path / "csrc/cpu").mkdir(parents=True)
    (tmp_path / "csrc/cpu/a.cpp").write_text("int a;\n")
    with open(tmp_path / "onednn_ops/_build/toolchain.py", "a") as file:
        file.write("present_compilers = list\n")  # no SYCL compiler, wherever this host has one
    subprocess.run(
        [sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('.')"],
        cwd=tmp_path,
        check=True,
    )
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert "onednn_ops/_lib/libonednn_ops_cpu_baseline.so" in wheel.namelist()


@pytest.mark.parametrize("relocatable", [False, True], ids=["in_place", "wheel"])
def test_only_a_local_build_names_the_folders_of_its_runtime(relocatable, tmp_path):
    icpx = tmp_path / "bin/icpx"
    with mock.patch.object(toolchain, "release_of", return_value=(2025, 3)):
        steps = sycl.for_gpus(
            Tree(tmp_path, tmp_path, tmp_path, relocatable), toolchain.Toolchain(icpx)
        )
    local = "" if relocatable else f":{sys.prefix}/lib:{tmp_path}/lib"
    rpaths = [word for step in steps for word in step.command if "-rpath" in word]
    assert rpaths == [f"-Wl,-rpath,$ORIGIN/../../../..{local}"] * 3


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(BuildError, match="install g"):
        find_cxx()


def test_the_process_has_one_openmp_runtime():
    """In a new process, because scikit-learn brings its own."""
    script = "from onednn_ops._runtime import library; library.load('cpu_baseline'); "
    script += "print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert len(set(re.findall(r"\S*/libgomp\S*", maps))) == 1


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("ptxas") and (ROOT / "build/native/kernels.ptx").exists()),
    reason="needs NVIDIA's ptxas and the CUDA library's build",
)
def test_every_cuda_kernel_assembles_and_keeps_wgmma_asynchronous(tmp_path):
    modules = ptx.split_kernels((ROOT / "build/native/kernels.ptx").read_text())
    assert any("wgmma" in module for module in modules.values())
    for name, module in modules.items():
        assert "griddepcontrol.wait" in module, name
        if "hopper" not in name:  # as the library has it before Hopper
            module = module.replace("sm_90", "sm_80").replace("griddepcontrol", "//", 1)
        (tmp_path / "kernel.ptx").write_text(module)
        architecture = "sm_90a" if "hopper" in name else "sm_80"
        command = ["ptxas", "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        if "wgmma" in module:
            assert "Performance Loss" not in log.stderr, name
            # A few addresses are spilled between tiles; the sums would be 512 bytes.
            assert int(re.search(r"(\d+) bytes spill stores", log.stderr)[1]) < 256, name
