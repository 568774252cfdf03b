"""`bench model`: a whole transformers model after `optimize`, beside the stock one."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

import torch

from ... import optimize
from ..._models.offloading import budget
from ..._models.transformers_version import require_transformers
from ..hardware import device_name
from ..info import versions
from ..options import positive
from . import model_decode, model_inference, model_lora, model_offload, model_training
from .measure import WrongResultError
from .report import markdown

_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _text_file(name: str) -> str:
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {name!r} as UTF-8: {error}") from error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = (
        "Its --tokens are a prompt's (16 512), the text's (2048) or a training batch's (8192). "
        "Its --formats are int4, or all for --accuracy."
    )
    group = parser.add_argument_group("bench model", about)
    add, mode = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--model", default=_GRANITE, help="a hub id or a folder; default: %(default)s")
    mode("--accuracy", action="store_true", help="instead, perplexity and agreement with float32")
    add("--text", type=_text_file, metavar="FILE", help="default: Python's language reference")
    mode("--train", action="store_true", help="instead, a training step of a random Qwen3-MoE")
    mode("--lora", action="store_true", help="instead, such a step for its adapters; needs PEFT")
    mode("--decode", action="store_true", help="instead, decoding with one, eager and compiled")
    mode("--offload", action="store_true", help="instead, that model in too little of a card")
    add("--memory", type=budget.parse, default="10GiB", help="that little; default: %(default)s")
    add(
        "--depth",
        type=positive,
        help="that model's layers; default: 4, 6 for --lora, 48 for --decode and --offload",
    )
    add("--shrink", type=positive, default=1, help="divides that model's sizes")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
    return "-" if value is None else str(value)


def _measure(
    arguments: argparse.Namespace, device: torch.device, count: int
) -> tuple[str, list[model_inference.Row]]:
    if not (arguments.train or arguments.lora or arguments.decode or arguments.offload):
        return arguments.model, model_inference.measure(arguments, device, count)
    depth = arguments.depth or (4 if arguments.train else 6 if arguments.lora else 48)
    name = f"Qwen3-30B-A3B, {depth} layers, shrunk by {arguments.shrink}"
    stock = model_training.random_model(arguments, device, depth)
    if arguments.lora:
        return name, model_lora.measure(stock, arguments.formats or ["int4"], count)
    if arguments.offload:
        packed = optimize(stock, weights=(arguments.formats or ["int4"])[0])
        return name, model_offload.measure(packed, count, arguments.memory)
    if arguments.decode:
        return name, model_decode.measure(stock.eval(), arguments.formats or ["int4"], count)
    return name, model_training.measure(stock, optimize(model_inference.twin(stock)), count)


def main(arguments: argparse.Namespace, device: torch.device) -> int:
    try:
        require_transformers("bench model")
    except ImportError as error:
        sys.exit(f"error: {error}")
    if (arguments.lora or arguments.offload) and not importlib.util.find_spec("peft"):
        sys.exit("error: --lora and --offload need `pip install peft`")
    if arguments.offload and device.type == "cpu":
        sys.exit("error: --offload needs a GPU")
    title = f"{device_name(device)}, {arguments.dtype}"
    print(f"{versions()}\n{title}", flush=True)
    everything = []
    default = [2048] if arguments.accuracy else [16, 512]
    default = [8192] if arguments.train or arguments.offload else default
    default = [16] if arguments.decode else [1024, 8192] if arguments.lora else default
    for count in arguments.tokens or default:
        try:
            name, rows = _measure(arguments, device, count)
        except (budget.BudgetError, OSError, WrongResultError) as error:  # OSError: no such model
            sys.exit(f"error: {error}")
        cells = [[_cell(value) for value in row.values()] for row in rows]
        print(f"\n{name}, {count} tokens\n\n{markdown(list(rows[0]), cells)}", flush=True)
        everything += [{"of": name, "tokens": count, **row} for row in rows]
    if arguments.json:
        figures = {"versions": versions(), "machine": title, "rows": everything}
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")
    return 0
