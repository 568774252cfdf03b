"""check-xe's reading of assembly can find each fault that it looks for."""

import runpy
from pathlib import Path

import pytest

script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/xe_assembly.py"))

DPAS = "        dpas.8x8 (16|M0)  r10:f  r10:f  r20:bf  r30.0:bf {Atomic}\n"
LOAD = "        load_block2d.ugm.d16.a64 (1|M0)  r30:32 [r4:1] {$1}\n"
GOOD = f"""//.kernel _ZTS6Kernel
//.thread_config numGRF=256, numAcc=8
(W)     load.ugm.d32x16t.a32.ca.cc (1|M0)  r1:1 bti[255][r127:1]
_0_001:
        mov (16|M0)  r10.0<1>:f  0x0:f
_0_002:
        load_block2d.ugm.d16.a64.ca.ca (1|M0)  null:0 [r5:1] {{$0}}
{LOAD}        dpas.8x8 (8|M0)  r10:f  null:f  r10:bf  r10.0:bf {{Atomic}}
{DPAS}(W&f0.0) jmpi  _0_002  // back to _0_001 comes later
(W)     jmpi  _0_001
"""


def test_reads_the_innermost_loop_without_prefetches_or_dummies():
    kernel = script["read_kernel"](GOOD)
    assert (kernel.registers, kernel.instructions, kernel.dpas, kernel.block_loads) == (
        256,
        5,
        1,
        1,
    )
    assert script["faults"](kernel, "xe") == []


@pytest.mark.parametrize(
    ("assembly", "engine", "fault"),
    [
        (GOOD.replace(DPAS, "") + DPAS, "xe_hpg", "has no dpas in a loop"),
        (GOOD.replace(LOAD, ""), "xe", "has no block load in its main loop"),
        (GOOD + "//.spill size 64\n", "xe_hpg", "spills registers"),
        (GOOD + "  mov (1|M0)  r3.0<1>:df  r4.0<0;1,0>:uq\n", "portable", "uses fp64"),
        (
            GOOD.replace(DPAS, DPAS + "  load.ugm r9 // address space: private\n"),
            "xe",
            "uses private memory in its main loop",
        ),
        *[
            (
                GOOD + f"  load.ugm.d32.a32 (16|M0)  r14:2  {surface}[r10:2]\n",
                "portable",
                "addresses global memory in 32 bits",
            )
            for surface in ("bss[a0.0]", "bti[1]")
        ],
    ],
    ids=["dpas", "block_load", "spill", "fp64", "private", "bindless", "bound"],
)
def test_finds_each_fault(assembly, engine, fault):
    assert script["faults"](script["read_kernel"](assembly), engine) == [fault]


def test_fp64_is_allowed_on_pvc_alone():
    kernel = script["read_kernel"](GOOD + "  mov (1|M0)  r3.0<1>:df  r4.0<0;1,0>:ud\n")
    assert script["faults"](kernel, "xe", "pvc") == []
    assert script["faults"](kernel, "xe", "lnl-m") == ["uses fp64"]


def test_a_low_precision_loop_is_counted_in_stretches():
    rounds = "        mov (16|M0)  r8.0<2>:bf  r9.0<1;1,0>:f\n"
    widens = "        mov (16|M0)  r9.0<1>:f  r7.0<1;1,0>:hf\n"
    jump, local = "(W)  jmpi  _0_009\n", "(W)  load.slm.d32x64t.a32 (1|M0)  r30:4 [r4:1]\n"
    stretches = [rounds * 32 + widens * 31, rounds * 32 + widens * 63, widens * 40, local]
    assembly = GOOD.replace("6Kernel", "18LowPrecisionKernel")
    kernel = script["read_kernel"](assembly.replace(LOAD, jump.join(["", *stretches])))
    assert script["figures"](kernel) == ("4.00", "2.0-3.0")
    assert script["faults"](kernel, "xe") == []
    lacking = script["read_kernel"](assembly)
    assert script["faults"](lacking, "xe") == ["has no block load in its main loop"]
