"""Train a small mixture-of-experts language model, then compare it with stock PyTorch."""

import argparse
import copy
import textwrap

import torch

from ..hardware import default_device, make_current
from ..options import parse_device, positive
from . import implementations
from .agreement import report_agreement
from .model import EXPERTS, LAYERS, TOP_K, LanguageModel
from .speed import report_speed
from .text import BATCH, PROMPT, load_texts, windows
from .training import evaluate, train

_SAMPLE_BYTES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--steps", type=positive, default=300, help="training steps (default: %(default)s)"
    )
    parser.add_argument(
        "--device",
        type=parse_device,
        help="cpu, xpu or cuda (default: the accelerator if there is one, else cpu)",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        help="the model's type (default: float32 on the CPU, else bfloat16)",
    )


def main(arguments: argparse.Namespace) -> int:
    device = arguments.device or default_device()
    make_current(device)
    dtype_name = arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    dtype = getattr(torch, dtype_name)

    # With a masking bias, torch 2.11's default attention on an H100 gives NaN gradients.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    model = LanguageModel().to(device, dtype)
    training, held_out = (text.to(device) for text in load_texts())
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"Model: {parameters / 1e6:.1f}M parameters, {LAYERS} layers of "
        f"{EXPERTS} experts, top {TOP_K}, in {dtype_name} on {device}\n"
        f"Text: {len(training) // 1000} kB of Python's documentation, "
        f"and {len(held_out) // 1000} kB held out",
        flush=True,
    )

    probes = windows(training, 4 * BATCH), windows(held_out, 4 * BATCH)
    before = [evaluate(model, probe) for probe in probes]
    train(model, training, arguments.steps)
    after = [evaluate(model, probe) for probe in probes]
    print(f"\nLoss in nats a byte, before and after {arguments.steps} steps")
    for name, start, end in zip(("training", "held-out"), before, after, strict=True):
        print(f"  {name:<10} {start:.2f} -> {end:.2f}")

    batch = windows(held_out, BATCH)
    if not report_agreement(model, batch, dtype):
        print("FAILED: onednn_ops disagrees with stock PyTorch")
        return 1

    sample = model.generate(PROMPT, _SAMPLE_BYTES, implementations.with_onednn_ops)
    printable = "".join(chr(byte) if 32 <= byte < 127 else "?" for byte in sample)
    print("\nSample\n" + textwrap.indent(textwrap.fill(printable, 76), "  "), flush=True)

    report_speed(model, batch, dtype_name)
    if dtype == torch.float32:  # real models come in bfloat16
        report_speed(copy.deepcopy(model).bfloat16(), batch, "bfloat16")
    return 0
