"""Runs build steps in parallel, and only those whose command or inputs have changed."""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# icpx does not know that the GPU driver defines OpenCL's built-ins, and no flag quiets it.
_FALSE_ALARM = re.compile(r"warning: Undefined function _Z\d+intel_sub_group_.*\n")


class BuildError(RuntimeError):
    pass


@dataclass(frozen=True)
class Step:
    """Makes `output`, by a command that takes `-o` or by a function that is given the path."""

    output: Path
    action: Sequence[str | Path] | Callable[[Path], None]
    after: Sequence["Step"] = ()
    # A compiler names the files that it read, and they decide when the step is stale.
    compiles: bool = False


def _fingerprint(step: Step, dependencies: Path) -> str:
    inputs = [earlier.output for earlier in step.after]
    if step.compiles and dependencies.exists():
        rule = dependencies.read_text().replace("\\\n", " ").split(": ", 1)[1]
        inputs += [Path(word.replace("\\ ", " ")) for word in re.findall(r"(?:\\ |\S)+", rule)]
    if not step.compiles:  # a wheel's library and the one in place share their objects and record
        inputs.append(step.output)
    if callable(step.action):
        inputs += Path(__file__).parent.glob("*.py")
    command = [] if callable(step.action) else [str(word) for word in step.action]
    times = [(str(path), path.stat().st_mtime_ns) for path in inputs if path.exists()]
    return hashlib.sha256(repr((command, sorted(times))).encode()).hexdigest()


def _run(step: Step, records: Path) -> None:
    record = records / f"{step.output.name}.done"
    dependencies = records / f"{step.output.name}.d"
    fresh = step.output.exists() and record.exists()
    if fresh and record.read_text() == _fingerprint(step, dependencies):
        return

    sys.stderr.write(f"building {step.output.name}\n")  # print would mix two threads' lines
    step.output.parent.mkdir(parents=True, exist_ok=True)
    # A process that has the old library loaded must keep seeing the old file.
    partial = step.output.with_stem(step.output.stem + ".partial")
    if callable(step.action):
        step.action(partial)
    else:
        command = [*map(str, step.action), "-o", str(partial)]
        if step.compiles:
            command += ["-MMD", "-MF", str(dependencies)]
        result = subprocess.run(command, stderr=subprocess.PIPE, errors="replace", check=False)
        sys.stderr.write(_FALSE_ALARM.sub("", result.stderr))
        if result.returncode:
            raise BuildError(f"this command failed: {shlex.join(command)}")
    partial.replace(step.output)
    record.write_text(_fingerprint(step, dependencies))


def max_jobs() -> int:
    return int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))


def run_steps(goals: Sequence[Step], records: Path) -> None:
    records.mkdir(parents=True, exist_ok=True)

    def height(step: Step) -> int:
        return 1 + max(map(height, step.after), default=0)

    def with_earlier(steps: Sequence[Step]) -> list[Step]:
        return [found for step in steps for found in (*with_earlier(step.after), step)]

    def run_in_turn(step: Step) -> None:
        for earlier in step.after:
            started[earlier.output].result()
        _run(step, records)

    started: dict[Path, Future[None]] = {}
    with ThreadPoolExecutor(max_jobs()) as pool:
        # In this order a step waits only for steps that have started.
        for step in sorted(with_earlier(goals), key=height):
            if step.output not in started:
                started[step.output] = pool.submit(run_in_turn, step)
    for future in started.values():
        future.result()
