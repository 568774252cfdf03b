"""Compile every kernel ahead of time for Intel GPUs, and check the code that comes out."""

import argparse
import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import sycl_toolchain
from xe_assembly import Kernel, faults, read_kernel

from onednn_ops._build import sycl
from onednn_ops._build.architectures import ARCHITECTURES
from onednn_ops._build.steps import Step, run_steps
from onednn_ops._build.tree import Tree

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/xe"
ENGINES = {card.name: card.engine for card in ARCHITECTURES.values()}
USUAL, MORE = ["bmg-g21", "acm-g10"], ["lnl-m", "ptl-h", "pvc"]


def put_ocloc_on_path() -> None:
    """Debian's stable ocloc is too old for these cards, so one on PATH is not trusted."""
    prefix = sycl_toolchain.CACHE / "ocloc"
    if not (prefix / "bin/ocloc").exists():
        subprocess.run(["bash", ROOT / "scripts/install_ocloc.sh", prefix], check=True)
    os.environ["PATH"] = f"{prefix / 'bin'}:{os.environ['PATH']}"


def dumping_step(icpx: Path, card: str, engine: str) -> Step:
    """The link that `python -m onednn_ops build` makes, with the compiler's dumps beside it."""
    folder = FOLDER / card / engine
    shutil.rmtree(folder, ignore_errors=True)
    step = sycl.library(Tree(ROOT / "csrc", FOLDER, folder), icpx, engine, devices=[card])
    assert not callable(step.action)
    dump = ["env", "IGC_ShaderDumpEnable=1", f"IGC_DumpToCustomDir={folder}"]
    return dataclasses.replace(
        step, output=folder / f"{card}-{engine}.so", action=[*dump, *step.action]
    )


def kernels_in(folder: Path) -> list[Kernel]:
    # The compiler may try a kernel again with other settings, and keeps the last attempt.
    dumps = sorted(folder.glob("*.asm"), key=lambda path: path.stat().st_mtime_ns)
    found = {kernel.name: kernel for kernel in (read_kernel(path.read_text()) for path in dumps)}
    return [found[name] for name in sorted(found) if name.startswith("_Z")]


def short_name(mangled: str) -> str:
    product = re.search(r"ShapeI((?:Li\d+E)+)EELi(\d)ELb(\d)ELb(\d)", mangled)
    if not product:
        return re.findall(r"[A-Za-z]+Kernel", mangled)[0]
    _, rows, cols, grid_rows, grid_cols, *_ = map(int, re.findall(r"\d+", product[1]))
    dtype = "bf16" if product[2] == "1" else "fp16"
    a, b = "mk" if product[3] == "1" else "km", "nk" if product[4] == "1" else "kn"
    return f"{rows * grid_rows}x{cols * grid_cols} {dtype} a:{a} b:{b}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help=f"also for {', '.join(MORE)}")
    cards = USUAL + MORE * parser.parse_args().all
    icpx = sycl_toolchain.set_up().resolve()
    put_ocloc_on_path()
    pairs = [(card, engine) for card in cards for engine in (ENGINES[card], "portable")]
    run_steps([dumping_step(icpx, *pair) for pair in pairs], FOLDER)

    failures = []
    row = "{:8} {:9} {:24} {:>9} {:>6} {:>5} {:>11} {:>8}".format
    print(row("card", "engine", "kernel", "registers", "spill", "dpas", "block loads", "per dpas"))
    for card, engine in pairs:
        kernels = kernels_in(FOLDER / card / engine)
        if not kernels:
            failures.append(f"{card} {engine}: the compiler dumped no kernel")
        for kernel in kernels:
            name = short_name(kernel.name)
            ratio = f"{kernel.instructions / kernel.dpas:.2f}" if kernel.dpas else "-"
            figures = kernel.registers, kernel.spill_bytes, kernel.dpas, kernel.block_loads, ratio
            print(row(card, engine, name, *figures))
            failures += [f"{card} {engine} {name} {fault}" for fault in faults(kernel, engine)]
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
