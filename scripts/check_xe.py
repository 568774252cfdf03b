"""Compile every kernel ahead of time for Intel GPUs, and check the code that comes out.

The kernels are the SPIR-V modules of the built libraries, with the options that a driver gets.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import sycl_toolchain
from xe_assembly import faults, figures, is_low_precision, read_kernel

from onednn_ops._build import sycl
from onednn_ops._build.architectures import ARCHITECTURES
from onednn_ops._build.steps import run_steps
from onednn_ops._build.tree import Tree

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/xe"
OCLOC = sycl_toolchain.CACHE / "ocloc"
ENGINES = {card.name: card.engine for card in ARCHITECTURES.values()}
USUAL, MORE = ["bmg-g21", "acm-g10"], ["lnl-m", "ptl-h", "pvc"]
SPIRV_MAGIC = b"\x03\x02\x23\x07"
ONE_KERNEL = """#include <sycl/sycl.hpp>
void launch(sycl::queue& queue, int* out) { queue.single_task([=] { *out = 1; }); }
"""


class Job(NamedTuple):
    card: str
    engine: str
    name: str
    module: bytes


def put_ocloc_on_path() -> None:
    """Debian's stable ocloc is too old for these cards, so one on PATH is not trusted."""
    if not (OCLOC / "bin/ocloc").exists():
        subprocess.run(["bash", ROOT / "scripts/install_ocloc.sh", OCLOC], check=True)
    os.environ["PATH"] = f"{OCLOC / 'bin'}:{os.environ['PATH']}"


def device_images(icpx: Path, library: Path) -> list[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        extract = icpx.parent / "compiler/clang-offload-extract"
        subprocess.run([extract, "-q", f"--stem={folder}/image", library], check=True)
        return [path.read_bytes() for path in Path(folder).iterdir()]


def short_name(module: bytes) -> str:
    mangled = re.findall(rb"_ZTS\w+", module)[0].decode()
    product = re.search(r"ShapeI((?:Li\d+E)+)E+(?:Li\d+EE+)?Li(\d)E(?:Lb(\d)E)?Lb(\d)", mangled)
    if not product:
        readable = subprocess.check_output(["c++filt", "-t", mangled[4:]], text=True)
        return re.sub(r"\w+::|\s", "", readable)
    _, rows, cols, grid_rows, grid_cols, *_ = map(int, re.findall(r"\d+", product[1]))
    dtype = {"1": "bf16", "2": "fp16", "5": "int8"}[product[2]]
    a, b = "km" if product[3] == "0" else "mk", "nk" if product[4] == "1" else "kn"
    kind = "low-precision " if is_low_precision(mangled) else ""
    return f"{kind}{rows * grid_rows}x{cols * grid_cols} {dtype} a:{a} b:{b}"


def find_jobs(icpx: Path, cards: list[str], pattern: str) -> list[Job]:
    # This is the development build's tree, so after `make dev` there is nothing to build.
    tree = Tree(ROOT / "csrc", ROOT / "build/native", ROOT / "onednn_ops/_lib")
    jobs = []
    for engine in dict.fromkeys([*map(ENGINES.__getitem__, cards), "portable"]):
        step = sycl.library(tree, icpx, engine)
        run_steps([step], tree.objects)
        modules = sorted((short_name(image), image) for image in device_images(icpx, step.output))
        jobs += [
            Job(card, engine, name, module)
            for card in cards
            for name, module in modules
            if engine in ("portable", ENGINES[card])
            and re.search(pattern, f"{card} {engine} {name}")
        ]
    return jobs


def assembly_of(job: Job) -> Path:
    """Kept under a digest of all that goes into it, so only changed kernels are compiled again."""
    options = sycl.OPTIONS if job.engine == "portable" else sycl.GPU_OPTIONS
    inputs = job.module + options.encode() + (OCLOC / "versions.txt").read_bytes()
    kept = FOLDER / job.card / f"{hashlib.sha256(inputs).hexdigest()[:16]}.asm"
    if kept.exists():
        return kept
    kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        Path(folder, "kernel.spv").write_bytes(job.module)
        dump = {"ShaderDumpEnable": "1", "ShaderDumpRegexFilter": r"\.asm$", "DumpToCustomDir": "."}
        environment = os.environ | {f"IGC_{name}": value for name, value in dump.items()}
        command = ["ocloc", "compile", "-q", "-spirv_input", "-file", "kernel.spv"]
        command += ["-device", job.card, "-options", options]
        if subprocess.run(command, cwd=folder, env=environment, check=False).returncode:
            sys.exit(f"{job.card} {job.engine} {job.name} does not compile")
        # The compiler may try a kernel again with other settings, and keeps the last attempt.
        dumps = [path for path in Path(folder).glob("*.asm") if "//.kernel _Z" in path.read_text()]
        return max(dumps, key=lambda path: path.stat().st_mtime_ns).replace(kept)


def check_native_link(icpx: Path, cards: list[str]) -> None:
    """The link that `python -m onednn_ops build` makes, with one small kernel for its source."""
    tree = Tree(FOLDER / "link", FOLDER / "link", FOLDER / "link")
    source = tree.sources / "sycl/xe/library.cpp"
    source.parent.mkdir(parents=True, exist_ok=True)
    source.write_text(ONE_KERNEL)
    step = sycl.library(tree, icpx, "xe", devices=cards)
    run_steps([step], tree.objects)
    is_spirv = {image.startswith(SPIRV_MAGIC) for image in device_images(icpx, step.output)}
    if is_spirv != {True, False}:
        sys.exit("an ahead-of-time library lacks its native code or its SPIR-V")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help=f"also for {', '.join(MORE)}")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="kernels whose 'card engine name' matches"
    )
    arguments = parser.parse_args()
    cards = USUAL + MORE * arguments.all
    icpx = sycl_toolchain.set_up().resolve()
    put_ocloc_on_path()
    jobs = find_jobs(icpx, cards, arguments.only)
    if not jobs:
        sys.exit(f"no kernel matches {arguments.only!r}")

    failures = []
    row = "{:8} {:9} {:>9} {:>6} {:>5} {:>11} {:>8} {:>10}  {:20}  {}".format
    titles = "registers", "spill", "dpas", "block loads", "per dpas", "per weight"
    print(row("card", "engine", *titles, "assembly", "kernel"))
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        for job, path in zip(jobs, pool.map(assembly_of, jobs), strict=True):
            kernel = read_kernel(path.read_text())
            counts = kernel.registers, kernel.spill_bytes, kernel.dpas, kernel.block_loads
            print(
                row(job.card, job.engine, *counts, *figures(kernel), path.name, job.name),
                flush=True,
            )
            failures += [
                f"{job.card} {job.engine} {job.name} {fault}"
                for fault in faults(kernel, job.engine, job.card)
            ]
    if failures:
        sys.exit("\n".join(failures))
    if not arguments.only:
        check_native_link(icpx, cards)


if __name__ == "__main__":
    main()
