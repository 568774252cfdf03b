"""Run the CPU kernels' tests under ASan and UBSan, after those have caught planted faults."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from onednn_ops._build import libraries
from onednn_ops._build.steps import run_steps
from onednn_ops._build.tree import Tree

ROOT = Path(__file__).resolve().parents[1]
TESTS = ["grouped_gemm", "grouped_mm", "eltwise", "devices", "xmx", "overhangs"]
TESTS += ["gemm", "prelu", "quantize", "moe", "moe_routing", "moe_engines", "cpu_kernels"]
SUBSET = (
    "test_tiny or any_size or any_shape or (odd_sizes and bf16) or odd_addresses or huge_ids"
    " or clamp or (GNK and bf16) or (GKN and f32) or (fused and bf16)"
    " or ends_of_steps or other_blocks or fast_paths or (integer_sums and few_rows)"
)


def expect_report(fault: str, report: str, environment: dict[str, str]) -> None:
    command = [sys.executable, str(ROOT / "tests/support/planted_faults.py"), fault]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if report not in result.stderr or result.returncode == 0:
        sys.exit(f"the planted fault {fault} was not caught:\n{result.stderr}")
    print(f"caught the planted fault {fault}: {report}", flush=True)


def run_tests(selection: str, environment: dict[str, str]) -> None:
    files = [str(next(ROOT.glob(f"tests/*/test_{name}.py"))) for name in TESTS]
    # A sanitizer ends the process, so its report must not wait in pytest's capture.
    command = [sys.executable, "-m", "pytest", "--capture=sys", "-m", "not slow", "--durations=5"]
    if subprocess.run([*command, "-k", selection, *files], env=environment, check=False).returncode:
        sys.exit("the sanitized tests failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="every operator test, not a subset")
    selection = "test" if parser.parse_args().all else SUBSET

    folder = ROOT / "build/sanitize"
    tree = Tree(ROOT / "csrc", folder, folder / "lib")
    run_steps(libraries.cpu_libraries(tree, False, libraries.SANITIZE_CPU), tree.objects)
    # ASan must come first in the process, and needs libstdc++ there to follow exceptions.
    preload = [
        subprocess.check_output([*libraries.find_cxx(), f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "ONEDNN_OPS_TEST_SANITIZED_LIBRARIES": str(tree.libraries),
        "LD_PRELOAD": " ".join(map(str.strip, preload)),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees all that it has
    }
    expect_report("cpu_overrun", "AddressSanitizer: heap-buffer-overflow", environment)
    expect_report("cpu_misaligned", "runtime error: load of misaligned address", environment)
    run_tests(f"(baseline or avx) and ({selection})", environment)


if __name__ == "__main__":
    main()
