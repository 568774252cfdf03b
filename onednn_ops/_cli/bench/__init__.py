"""Time the operators beside their peers, after checking each result."""

import argparse
import importlib.util
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..._core.formats import FORMATS
from ..._core.progress import progress
from ..hardware import default_device, device_name, make_current
from ..info import versions
from ..options import output_file, parse_device, positive
from . import (
    calls,
    dense,
    grouped_gemm,
    model,
    moe,
    moe_lora,
    moe_quantized,
    moe_routed,
    prelu,
    quantize,
    report,
    tune,
)
from .layers import LAYERS, ROUTINGS, default_sets
from .measure import WrongResultError, measure_case, measure_limits

# Each lists its rows for a device, the layers, the tokens and the routings.
_OPERATORS: dict[str, Callable[..., Sequence[Any]]] = {
    "grouped_gemm": grouped_gemm.rows,
    "gemm": dense.gemm_rows,
    "linear": dense.linear_rows,
    "prelu": prelu.rows,
    "moe": moe.rows,
    "moe_quantized": moe_quantized.rows,
    "moe_routed": moe_routed.rows,
    "moe_lora": moe_lora.rows,
    "quantize": quantize.rows,
    "call": calls.rows,
}


def _default_tokens(operator: str, device: torch.device) -> list[int]:
    if device.type == "cpu":
        return [1, 16, 512]
    return [1, 16, 128, 512, 1024, 4096] if operator == "linear" else [1, 16, 512, 8192]


def _rows(operator: str, arguments: argparse.Namespace, device: torch.device) -> list[Any]:
    sets = default_sets(device)
    if arguments.layers or arguments.routing or operator.startswith("moe_"):
        layers, routings = sets[0]
        sets = [(arguments.layers or layers, arguments.routing or routings)]
    tokens = arguments.tokens or _default_tokens(operator, device)
    options = {
        "moe": [arguments.liger],
        "moe_quantized": [arguments.formats or moe_quantized.DEFAULT_FORMATS],
    }.get(operator, [])
    rows = (
        row
        for layers, routings in sets
        for row in _OPERATORS[operator](device, layers, tokens, routings, *options)
    )
    return list(dict.fromkeys(rows))  # some operators have the same rows for every layer


def _title(row: Any) -> str:
    return " ".join(row.labels().values())


def _plot_file(text: str) -> Path:
    if not importlib.util.find_spec("matplotlib"):
        raise argparse.ArgumentTypeError("plotting needs `pip install matplotlib`")
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .png, .svg or .pdf")
    return output_file(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("op", nargs="?", choices=[*_OPERATORS, "model"], help="default: every operator")
    add("--device", type=parse_device, help="default: the GPU, if there is one")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--layers", nargs="+", choices=list(LAYERS), help="default: real and hard ones")
    add("--tokens", nargs="+", type=positive, help="the rows; default: 1 16 512, and more on a GPU")
    add("--routing", nargs="+", choices=ROUTINGS, help="single: every token on one expert")
    add("--formats", nargs="+", choices=list(FORMATS), help="the weights of moe_quantized, model")
    add("--no-compile", action="store_true", help="leave out the torch.compile contenders")
    add("--liger", action="store_true", help="add Liger-Kernel's moe, which tunes for minutes")
    add("--tune", action="store_true", help="instead, find and store this GPU's best tile shapes")
    add("--json", type=output_file, metavar="FILE", help="also write every figure here")
    add("--plot", type=_plot_file, metavar="FILE", help="also draw the speed-ups here")
    model.add_arguments(parser)


def _check_combination(arguments: argparse.Namespace) -> None:
    if arguments.op == "model":
        if arguments.plot or arguments.tune:
            sys.exit("error: --plot and --tune are for operators, not for bench model")
    elif any(vars(arguments)[mode] for mode in ("train", "accuracy", "lora", "decode", "offload")):
        sys.exit("error: --lora, --decode, --offload, --train and --accuracy are for bench model")
    if arguments.tune and (arguments.op or arguments.json or arguments.plot):
        sys.exit("error: --tune stores its own file, and takes no operator, --json or --plot")


def main(arguments: argparse.Namespace) -> int:
    device, dtype = arguments.device or default_device(), getattr(torch, arguments.dtype)
    _check_combination(arguments)
    make_current(device)

    if arguments.op == "model":
        return model.main(arguments, device)
    if arguments.tune:
        return tune.main(device, dtype, arguments.layers or ["granite", "qwen3"])

    limits = measure_limits(device, dtype)
    title = f"{device_name(device)}, {arguments.dtype}"
    print(f"{versions()}\n{title}")
    print(
        f"Limits: copy {limits.bytes_per_second / 1e9:.0f} GB/s, "
        f"dense product {limits.flops_per_second / 1e12:.3g} TFLOP/s",
        flush=True,
    )

    everything, wrong = [], False
    for name in [arguments.op] if arguments.op else _OPERATORS:
        rows = _rows(name, arguments, device)
        results = []
        for row in progress(rows, _title):
            try:
                case = row.prepare(device, dtype, compiled=not arguments.no_compile)
                results.append(measure_case(case, device, limits))
                del case
            except torch.OutOfMemoryError:
                print(f"{_title(row)}: out of memory", file=sys.stderr)
            except WrongResultError as error:
                print(f"error: {name}, {_title(row)}: {error}", file=sys.stderr)
                wrong = True
        if results:
            print(f"\n{name}\n\n{report.table(results)}")
        everything += results

    if arguments.json:
        figures = {"versions": versions(), "machine": title, "limits": asdict(limits)}
        rows_json = {"rows": [asdict(result) for result in everything]}
        arguments.json.write_text(json.dumps(figures | rows_json, indent=1) + "\n")
    if arguments.plot:
        report.plot(everything, title, arguments.plot)
    return int(wrong or not everything)
