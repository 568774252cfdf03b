"""Describes the build's steps, and has ninja run those that are stale."""

import fcntl
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ninja

# icpx does not know that the GPU driver defines OpenCL's built-ins, and no flag quiets it.
_NOISE = re.compile(r"warning: Undefined function _Z\d+intel_sub_group_|ninja: no work to do")


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Step:
    """Makes `output` by a command that takes `-o`."""

    output: Path
    command: Sequence[str | Path]
    after: Sequence["Step"] = ()
    compiles: bool = False  # the compiler lists the files that it read
    reads: Sequence[Path] = ()  # otherwise these, besides the outputs of `after`


def max_jobs() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def _with_earlier(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from _with_earlier(step.after)
        yield step


def _write(writer: ninja.Writer, step: Step) -> None:
    command, output = list(map(str, step.command)), str(step.output)
    if step.compiles:
        shell = shlex.join([*command, "-o", output, "-MMD", "-MF", f"{output}.d"])
    else:  # a process that has the old library loaded must keep seeing the old file
        partial = str(step.output.with_stem(step.output.stem + ".partial"))
        shell = f"{shlex.join([*command, '-o', partial])} && {shlex.join(['mv', partial, output])}"
    variables = {"shell": shell, "name": step.output.name, "depfile": f"{output}.d" * step.compiles}
    inputs = [*(earlier.output for earlier in step.after), *step.reads]
    escaped = {name: ninja.escape(value) for name, value in variables.items()}
    writer.build([output], "run", list(map(str, inputs)), variables=escaped)


def run_steps(goals: Sequence[Step], folder: Path) -> None:
    """`folder` keeps ninja's records. One build at a time uses it."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(folder / "build.ninja", "w") as file:
            writer = ninja.Writer(file)  # type: ignore[arg-type]
            writer.rule("run", "$shell", description="building $name")
            for step in {step.output: step for step in _with_earlier(goals)}.values():
                _write(writer, step)
        command = [sys.executable, "-m", "ninja", f"-j{max_jobs()}"]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, errors="replace") as run:
            sys.stderr.writelines(line for line in run.stdout or () if not _NOISE.search(line))
    if run.returncode:
        raise BuildError("the build failed; the command and its errors are above")
