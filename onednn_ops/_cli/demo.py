"""Train a small mixture-of-experts language model, then compare it with stock PyTorch."""

import argparse
import copy
import functools
import re
import statistics
import textwrap
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor

from .._progress import progress
from . import demo_model
from .demo_model import LanguageModel, Run, Way
from .hardware import default_device, synchronize
from .options import parse_device, positive

_OURS = "onednn_ops"
_BATCH = 8
_CONTEXT = 64
_PEAK_LEARNING_RATE = 4e-3
_BALANCING_WEIGHT = 0.01
_PROMPT = b"The "
_SAMPLE_BYTES = 200
_TIMED_BYTES = 32
_MOST_TURNS = 15
_TIMING_SECONDS = 8
# As a share of a tensor's largest value. float32 sums differ only in their order. In bfloat16,
# every layer on either side also rounds to 8 bits.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-4}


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
    dtype_name = arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16")
    dtype = getattr(torch, dtype_name)

    # With a masking bias, torch 2.11's default attention on an H100 gives NaN gradients.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    model = LanguageModel().to(device, dtype)
    training, held_out = (text.to(device) for text in _texts())
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(
        f"Model: {parameters / 1e6:.1f}M parameters, {demo_model.LAYERS} layers of "
        f"{demo_model.EXPERTS} experts, top {demo_model.TOP_K}, in {dtype_name} on {device}\n"
        f"Text: {len(training) // 1000} kB of Python's documentation, "
        f"and {len(held_out) // 1000} kB held out",
        flush=True,
    )

    probes = _windows(training, 4 * _BATCH), _windows(held_out, 4 * _BATCH)
    before = [_evaluate(model, probe) for probe in probes]
    _train(model, training, arguments.steps)
    after = [_evaluate(model, probe) for probe in probes]
    print(f"\nLoss in nats a byte, before and after {arguments.steps} steps")
    for name, start, end in zip(("training", "held-out"), before, after, strict=True):
        print(f"  {name:<10} {start:.2f} -> {end:.2f}")

    batch = _windows(held_out, _BATCH)
    if not _report_agreement(model, batch, _TOLERANCES[dtype]):
        print("FAILED: onednn_ops disagrees with stock PyTorch")
        return 1

    sample = model.generate(_PROMPT, _SAMPLE_BYTES, demo_model.with_onednn_ops)
    printable = "".join(chr(byte) if 32 <= byte < 127 else "?" for byte in sample)
    print("\nSample\n" + textwrap.indent(textwrap.fill(printable, 76), "  "), flush=True)

    _report_speed(model, batch, dtype_name)
    if dtype == torch.float32:  # real models come in bfloat16
        _report_speed(copy.deepcopy(model).bfloat16(), batch, "bfloat16")
    return 0


def _texts() -> tuple[Tensor, Tensor]:
    """Python's help topics, nine tenths for training and the rest held out."""
    # Long rules of dashes are so easy to predict that one table would sway a loss.
    texts = (re.sub(r"[-=*~+]{4,}", "", text) for text in topics.values())
    # Topics quote one another whole, which would leak training text into the held-out part.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n")
    )
    training, held_out = bytearray(), bytearray()
    for index, paragraph in enumerate(paragraphs):
        (training if index % 10 else held_out).extend(f"{paragraph} ".encode("ascii", "ignore"))
    return torch.tensor(list(training)), torch.tensor(list(held_out))


def _windows(text: Tensor, count: int) -> Tensor:
    """Random pieces of the text, one byte longer than the context."""
    every_window = text.unfold(0, _CONTEXT + 1, 1)
    return every_window[torch.randint(len(every_window), (count,))]


def _predict(model: LanguageModel, batch: Tensor, run: Run) -> tuple[Tensor, Tensor]:
    logits = model(batch[:, :-1], run)
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()), logits


@torch.no_grad()
def _evaluate(model: LanguageModel, batch: Tensor) -> float:
    return _predict(model, batch, Run(demo_model.with_onednn_ops))[0].item()


def _optimizer(model: LanguageModel, learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.95), fused=True)


def _step(
    model: LanguageModel, optimizer: torch.optim.Optimizer, batch: Tensor, way: Way
) -> Tensor:
    run = Run(way)
    loss, _ = _predict(model, batch, run)
    optimizer.zero_grad()
    (loss + _BALANCING_WEIGHT * sum(run.imbalances)).backward()
    optimizer.step()
    return loss.detach()


def _train(model: LanguageModel, text: Tensor, steps: int) -> None:
    optimizer = _optimizer(model, _PEAK_LEARNING_RATE)
    # The rate rises for a twentieth of the steps, and falls to zero over the last half.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, 20 * (step + 1) / steps, 2 * (1 - step / steps))
    )
    losses: list[Tensor] = []

    def label(_: int) -> str:
        return f"training, loss {losses[-1]:.2f}" if losses else "training"

    for _ in progress(range(steps), label):
        losses.append(_step(model, optimizer, _windows(text, _BATCH), demo_model.with_onednn_ops))
        schedule.step()


def _results(model: LanguageModel, batch: Tensor, run: Run) -> dict[str, tuple[Tensor, ...]]:
    loss, logits = _predict(model, batch, run)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return {"loss": (loss.detach(),), "logits": (logits.detach(),), "gradients": gradients}


def _difference(ours: Tensor, stock: Tensor) -> Tensor:
    return (ours.float() - stock.float()).abs().max() / stock.abs().max()


def _report_agreement(model: LanguageModel, batch: Tensor, tolerance: float) -> bool:
    # Both sides use one choice of experts: at a near tie, a last bit would change it.
    choices: dict[int, Tensor] = {}
    stock = _results(model, batch, Run(demo_model.with_loop, choices=choices))
    ours = _results(model, batch, Run(demo_model.with_onednn_ops, choices=choices))
    print("\nAgreement with stock PyTorch: the largest difference over a tensor's largest value")
    verdicts = []
    for name in stock:
        worst = torch.stack(list(map(_difference, ours[name], stock[name]))).max().item()
        verdicts.append(worst <= tolerance)
        print(f"  {name:<10} {worst:.1e}  {'ok' if verdicts[-1] else 'BAD'}, limit {tolerance:.1e}")
    return all(verdicts)


def _median_seconds(
    title: str, work: Callable[[Way], object], ways: dict[str, Way], device: torch.device
) -> dict[str, float]:
    """Times the ways in turns, so that a change in the machine's load falls on all of them."""

    def seconds(way: Way) -> float:
        start = time.perf_counter()
        work(way)
        synchronize(device)
        return time.perf_counter() - start

    warm_up = sum(map(seconds, ways.values()))
    turns = max(3, min(_MOST_TURNS, int(_TIMING_SECONDS / warm_up)))
    rounds = [
        {name: seconds(way) for name, way in ways.items()}
        for _ in progress(range(turns), f"timing {title}")
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in ways}


def _report_speed(model: LanguageModel, batch: Tensor, dtype_name: str) -> None:
    # At a rate of zero the optimizer does all its work, and each turn still sees the same weights.
    step = functools.partial(_step, model, _optimizer(model, 0.0), batch)
    generate = functools.partial(model.generate, _PROMPT, _TIMED_BYTES)

    ways: dict[str, Way] = {_OURS: demo_model.with_onednn_ops, "loop": demo_model.with_loop}
    try:
        step(demo_model.with_grouped_mm)
    except RuntimeError as error:  # its devices and types vary with torch's version
        print(f"\ntorch's grouped_mm is left out, as it cannot run here: {error!s:.100}")
    else:
        ways["grouped_mm"] = demo_model.with_grouped_mm

    tasks: dict[str, tuple[Callable[[Way], object], dict[str, Way]]] = {
        f"a training step on {_BATCH * _CONTEXT} bytes": (step, ways),
        f"generating {_TIMED_BYTES} bytes": (generate, ways | {"bmm": demo_model.with_bmm}),
    }
    medians = {title: _median_seconds(title, *task, batch.device) for title, task in tasks.items()}
    print(f"\nSpeed of the whole model in {dtype_name}, eager, as medians of turns")
    for title, times in medians.items():
        fastest = min(times.keys() - {_OURS}, key=times.__getitem__)
        ratio = times[fastest] / times[_OURS]
        print(f"  {title}: {ratio:.2f}x the speed of the fastest stock way ({fastest})")
        print("    " + ", ".join(f"{name} {1e3 * median:.1f} ms" for name, median in times.items()))
