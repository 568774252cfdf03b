"""Reads what matters from the assembly that Intel's GPU compiler dumps for a kernel."""

import re
from dataclasses import dataclass
from itertools import pairwise

_LABEL = re.compile(r"(\w+):\s*(//.*)?$")
# On Xe-HPG the compiler starts each chain with a dummy, whose sums operand is null.
_DPAS = re.compile(r"\bdpas\.\S+ \(\S+\)\s+r\S+\s+r")
# For Xe3 the name is in the comment after a send. A prefetch is a load into the null register.
_BLOCK_LOAD = re.compile(r"\bload_block2d\.")
_LOCAL_BLOCK_LOAD = re.compile(r"\bload\.slm\.d\d+x\d+t\b")
_JUMP = re.compile(r"\b(jmpi|goto\S*|while|brc|brd)\s")
_ROUNDS = re.compile(r"\)\s+r\S+:[bh]f\s")
_PREFETCH = re.compile(r"\)\s+null\b")
_FP64 = re.compile(r":df\b")
# A buffer reached by 32-bit offsets, not by addresses. Surface 255 holds the kernel's arguments.
_SURFACE_ACCESS = re.compile(r"\bbss\[|\bbti\[(?!255\])")
UNIT = 32  # the elements that a low-precision kernel expands in one stretch


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    spill_bytes: int
    uses_fp64: bool
    ends_at_4_gb: bool
    # Of the main loop. All are zero where no loop has a dpas.
    instructions: int
    dpas: int
    block_loads: int
    private_accesses: int
    # A low-precision kernel's loop branches on the operands' types, so it is counted in stretches
    # without a jump: the instructions of all that hold a dpas, and of each that expands a unit.
    multiplying: int
    expanding: tuple[int, ...]


def is_low_precision(mangled_name: str) -> bool:
    return "LowPrecisionKernel" in mangled_name


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text, re.MULTILINE)
    return int(found[1]) if found else 0


def _main_loop(lines: list[str]) -> list[str]:
    """The shortest run from a label to a jump back to it that holds a dpas."""
    labels: dict[str, int] = {}
    instructions: list[str] = []
    loops = []
    for line in lines:
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
            continue
        instructions.append(line)
        code = line.partition("//")[0]
        if _JUMP.search(code):
            loops += [instructions[labels[word] :] for word in code.split() if word in labels]
    return min((loop for loop in loops if any(map(_DPAS.search, loop))), key=len, default=[])


def _stretches(loop: list[str]) -> list[list[str]]:
    ends = [at + 1 for at, line in enumerate(loop) if _JUMP.search(line.partition("//")[0])]
    return [loop[start:end] for start, end in pairwise([0, *ends])]


def _count(pattern: re.Pattern[str], lines: list[str]) -> int:
    return sum(bool(pattern.search(line)) for line in lines)


def read_kernel(assembly: str) -> Kernel:
    lines = [line for line in map(str.strip, assembly.splitlines()) if line and line[:2] != "//"]
    loop = _main_loop(lines)
    name = re.findall(r"^//\.kernel (\S+)", assembly, re.MULTILINE)[0]
    # A low-precision kernel takes its fragments from local memory.
    block_load = _LOCAL_BLOCK_LOAD if is_low_precision(name) else _BLOCK_LOAD
    loads, stretches = [line for line in loop if block_load.search(line)], _stretches(loop)
    return Kernel(
        name=name,
        registers=_number(r"numGRF=(\d+)", assembly),
        spill_bytes=_number(r"^//\.spill size (\d+)", assembly),
        uses_fp64=any(_FP64.search(line.partition("//")[0]) for line in lines),
        ends_at_4_gb=any(map(_SURFACE_ACCESS.search, lines)),
        instructions=len(loop),
        dpas=_count(_DPAS, loop),
        block_loads=sum(not _PREFETCH.search(line) for line in loads),
        private_accesses=sum("address space: private" in line for line in loop),
        multiplying=sum(len(part) for part in stretches if _count(_DPAS, part)),
        expanding=tuple(len(part) for part in stretches if _count(_ROUNDS, part) >= UNIT),
    )


def figures(kernel: Kernel) -> tuple[str, str]:
    """Instructions for each dpas, and their range over the types for each element expanded."""
    if not kernel.dpas:
        return "-", "-"
    if not is_low_precision(kernel.name):
        return f"{kernel.instructions / kernel.dpas:.2f}", "-"
    each = [count / UNIT for count in kernel.expanding]
    per_weight = f"{min(each):.1f}-{max(each):.1f}" if each else "-"
    return f"{kernel.multiplying / kernel.dpas:.2f}", per_weight


def faults(kernel: Kernel, engine: str, card: str = "") -> list[str]:
    xmx = engine != "portable"
    found = {
        # For pvc, whose fp64 is fast, the compiler builds even 32-bit division from it.
        "uses fp64": kernel.uses_fp64 and card != "pvc",
        "addresses global memory in 32 bits": kernel.ends_at_4_gb,
        "has no dpas in a loop": xmx and not kernel.dpas,
        "has no block load in its main loop": engine == "xe" and not kernel.block_loads,
        "spills registers": xmx and kernel.spill_bytes > 0,
        "uses private memory in its main loop": xmx and kernel.private_accesses > 0,
    }
    return [fault for fault, present in found.items() if present]
