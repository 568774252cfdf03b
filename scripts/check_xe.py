"""Compile the kernels for every listed Intel architecture. An XMX kernel must not spill.

The kernels are the SPIR-V modules of the built libraries, with the options that a driver gets.
"""

import argparse
import hashlib
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from onednn_ops._backends.sycl import runtime
from onednn_ops._build import sycl, toolchain
from onednn_ops._build.architectures import ARCHITECTURES, Architecture
from onednn_ops._build.steps import max_jobs, run_steps
from onednn_ops._build.tree import Tree

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/xe"
# Between them these use each kind of instruction: the weight gradient's tile, which stages a
# through local memory; the quantized decode tiles; and the routing kernel, with its atomics.
SAMPLE = r"GemmKernel<.*,1,false,false,(General|Fused)>|PackedKernel<InParts<Shape<\d+,8,.*,1,Io>|"
SAMPLE += r"LowPrecisionKernel<.*,8>,1,true,Io>|PlaceKernel"


class Job(NamedTuple):
    architecture: str
    engine: str
    kernel: str
    module: bytes

    def __str__(self) -> str:
        return " ".join(self[:3])


def modules_of(icpx: Path, library: Path) -> dict[str, bytes]:
    """Each kernel's SPIR-V, by its name without namespaces."""
    with tempfile.TemporaryDirectory() as folder:
        extract = icpx.parent / "compiler/clang-offload-extract"
        subprocess.run([extract, "-q", f"--stem={folder}/image", library], check=True)
        modules = [path.read_bytes() for path in Path(folder).iterdir()]
    mangled = [re.findall(rb"_ZTS(\w+)", module)[0] for module in modules]
    names = subprocess.check_output(["c++filt", "-t", *mangled], text=True).splitlines()
    return {re.sub(r"\w+::|\s", "", name): m for name, m in zip(names, modules, strict=True)}


def is_refused(kernel: str, card: Architecture) -> bool:
    return any(family.title().replace("_", "") in kernel for family in card.refuses)


def find_jobs(pattern: str) -> list[Job]:
    # This is the development build's tree, so after `make dev` there is nothing to build.
    tree = Tree(ROOT / "csrc", ROOT / "build/native", ROOT / "onednn_ops/_lib")
    tools = toolchain.for_release(runtime.current_release() or toolchain.default_release())
    jobs = []
    for engine in *sycl.XMX_ENGINES, "portable":
        step = sycl.library(tree, tools, engine)
        run_steps([step], tree.objects)
        jobs += [
            Job(card.name, engine, name, module)
            for name, module in sorted(modules_of(tools.icpx, step.output).items())
            for card in ARCHITECTURES.values()
            if engine in ("portable", card.engine) and not is_refused(name, card)
        ]
    return [job for job in jobs if re.search(pattern, str(job))]


def native_code(job: Job, driver: Path) -> bytes:
    """Kept under a digest of all that goes into it, so only changed kernels are compiled again."""
    options = sycl.OPTIONS if job.engine == "portable" else sycl.GPU_OPTIONS
    inputs = job.module + options.encode() + (driver / "versions.txt").read_bytes()
    kept = FOLDER / job.architecture / f"{hashlib.sha256(inputs).hexdigest()[:16]}.bin"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            Path(folder, "kernel.spv").write_bytes(job.module)
            command = [str(driver / "bin/ocloc"), "compile", "-q", "-spirv_input", "-o", "out.bin"]
            command += ["-file", "kernel.spv", "-device", job.architecture, "-options", options]
            if subprocess.run(command, cwd=folder, check=False).returncode:
                sys.exit(f"{job} does not compile")
            Path(folder, "out.bin").replace(kept)
    return kept.read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        default=SAMPLE,
        metavar="REGEX",
        help="of 'architecture engine kernel'; by default, one kernel of each kind",
    )
    pattern = parser.parse_args().only
    jobs = find_jobs(pattern)
    every = {(card.name, e) for card in ARCHITECTURES.values() for e in (card.engine, "portable")}
    if not jobs or (pattern == SAMPLE and {job[:2] for job in jobs} != every):
        sys.exit(f"{pattern!r} matches too few kernels")
    driver, spilling = toolchain.install_driver(ROOT / "scripts/install_driver.sh"), []
    with ThreadPoolExecutor(max_jobs()) as pool:
        for job, code in zip(jobs, pool.map(native_code, jobs, [driver] * len(jobs)), strict=True):
            # The binary describes its kernel in YAML.
            spill = max(map(int, re.findall(rb"spill_size: +(\d+)", code)), default=0)
            print(f"{job}: {len(code) // 1024} KiB, spills {spill} bytes", flush=True)
            if spill and job.engine != "portable":
                spilling.append(f"{job} spills registers")
    sys.exit("\n".join(spilling) or None)


if __name__ == "__main__":
    main()
