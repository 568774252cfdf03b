"""Reads what matters from the assembly that Intel's GPU compiler dumps for a kernel."""

import re
from dataclasses import dataclass

_LABEL = re.compile(r"(\w+):\s*(//.*)?$")
# On Xe-HPG the compiler starts each chain with a dummy, whose sums operand is null.
_DPAS = re.compile(r"\bdpas\.\S+ \(\S+\)\s+r\S+\s+r")
# For Xe3 the name is in the comment after a send. A prefetch is a load into the null register.
_BLOCK_LOAD = re.compile(r"\bload_block2d\.")
_PREFETCH = re.compile(r"\)\s+null\b")
_FP64 = re.compile(r":df\b")
# A buffer reached by 32-bit offsets, not by addresses. Surface 255 holds the kernel's arguments.
_SURFACE_ACCESS = re.compile(r"\bbss\[|\bbti\[(?!255\])")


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
        if re.search(r"\b(jmpi|goto\S*|while|brc|brd)\s", code):
            loops += [instructions[labels[word] :] for word in code.split() if word in labels]
    return min((loop for loop in loops if any(map(_DPAS.search, loop))), key=len, default=[])


def read_kernel(assembly: str) -> Kernel:
    lines = [line for line in map(str.strip, assembly.splitlines()) if line and line[:2] != "//"]
    loop = _main_loop(lines)
    loads = [line for line in loop if _BLOCK_LOAD.search(line)]
    return Kernel(
        name=re.findall(r"^//\.kernel (\S+)", assembly, re.MULTILINE)[0],
        registers=_number(r"numGRF=(\d+)", assembly),
        spill_bytes=_number(r"^//\.spill size (\d+)", assembly),
        uses_fp64=any(_FP64.search(line.partition("//")[0]) for line in lines),
        ends_at_4_gb=any(map(_SURFACE_ACCESS.search, lines)),
        instructions=len(loop),
        dpas=sum(bool(_DPAS.search(line)) for line in loop),
        block_loads=sum(not _PREFETCH.search(line) for line in loads),
        private_accesses=sum("address space: private" in line for line in loop),
    )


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
