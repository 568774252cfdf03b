"""Cuts the compiler's PTX into a module for each kernel, and embeds them in a C++ source.

python ptx.py PTX -o SOURCE
"""

import re
import sys
from pathlib import Path

_ENTRY = re.compile(r"^(?:\.\w+ )?\.entry (\w+)\(.*?^}$", re.MULTILINE | re.DOTALL)
# The name by which csrc/sycl/gemm/hopper/ptx.hpp finds the kernel's parameters.
_PARAMETERS = "onednn_ops_parameters"
# Lets launches overlap. csrc/sycl/launch/cuda/library.cpp takes it out again for GPUs before Hopper.
_FOLLOW = "griddepcontrol.launch_dependents; griddepcontrol.wait;"


def split_kernels(ptx: str) -> dict[str, str]:
    if undefined := re.findall(r"^\.extern \.func.*", ptx, re.MULTILINE):
        raise RuntimeError(f"the CUDA kernels call functions that nothing defines: {undefined}")
    shared = _ENTRY.sub("", ptx)
    modules = {}
    for entry in _ENTRY.finditer(ptx):
        name, body = entry[1], entry[0]
        if name.endswith("_with_offset"):
            continue
        # Without Hopper's own instructions, a kernel also runs on other GPUs.
        target = "sm_90a" if "wgmma" in body else "sm_90"
        if "griddepcontrol" not in body:
            body = body.replace("\n{\n", f"\n{{\n{_FOLLOW}\n", 1)
        module = shared.replace("sm_90a", target) + body.replace(f"{name}_param_0", _PARAMETERS)
        modules[name] = re.sub(r"\s*//.*", "", module) + "\n"
    return modules


def embed(ptx_file: Path, source: Path) -> None:
    modules = split_kernels(ptx_file.read_text())
    pairs = "".join(f'"{name}", R"ptx({module})ptx",\n' for name, module in modules.items())
    source.write_text(f"extern const char* const onednn_ops_ptx[] = {{\n{pairs}nullptr}};\n")


if __name__ == "__main__":
    embed(Path(sys.argv[1]), Path(sys.argv[3]))
