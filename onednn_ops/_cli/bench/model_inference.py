"""A pretrained model's speed of generation, and its accuracy, in each format."""

import argparse
import copy
import math
import statistics
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import optimize
from ..._core.formats import FORMATS
from ..._core.progress import progress
from ...nn._packed_weight import PackedWeight
from ..hardware import synchronize
from .measure import OURS, WrongResultError

_ROUNDS, DECODED = 3, 16
_WINDOW = 512  # tokens of context for the perplexity
Row = dict[str, Any]


def twin(model: Any) -> Any:
    """A copy that has the very same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def variants(stock: Any, formats: list[str]) -> Iterator[tuple[str, Any]]:
    yield f"{OURS} {str(stock.dtype).removeprefix('torch.')}", optimize(twin(stock))
    for name in formats:
        yield f"{OURS} {name}", optimize(twin(stock), weights=name)


def size_of(model: Any) -> Row:
    packed = [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]
    stored = sum(weight.nbytes for weight in packed)
    as_floats = sum(weight.shape.numel() * weight.dtype.itemsize for weight in packed)
    return {
        "weights MiB": sum(p.nbytes for p in model.parameters()) / 2**20,
        "packed / float": stored / as_floats if packed else None,
    }


def time_generation(model: Any, tokens: Tensor, **options: Any) -> tuple[float, float, Tensor]:
    """Seconds for the prompt and for each later token, and the logits of every step."""
    prompt, logits = tokens[:, :-DECODED], list[Tensor]()

    def follow_the_text(so_far: Tensor, scores: Tensor) -> Tensor:
        """Every model then routes the same tokens, and their logits can be compared."""
        synchronize(tokens.device)
        times.append(time.perf_counter())
        logits.append(scores)
        return torch.zeros_like(scores).scatter_(1, tokens[:, so_far.shape[1], None], 1)

    times = [time.perf_counter()]
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=DECODED,
        do_sample=False,
        eos_token_id=None,
        logits_processor=[follow_the_text],
        **options,
    )
    first, *steps = [end - start for start, end in pairwise(times)]
    return first, statistics.median(steps), torch.cat(logits)


def check_logits(name: str, got: Tensor, want: Tensor, is_quantized: bool) -> None:
    # Rounding moves a few tokens to other experts. Unrelated logits differ by more than 1.
    error = (got - want).norm() / (want - want.mean()).norm()
    if not error < (0.7 if is_quantized else 0.2):
        raise WrongResultError(f"{name}'s logits differ from stock's by {error:.0%}")


def _speed(stock: Any, tokens: Tensor, formats: list[str]) -> list[Row]:
    models = {"transformers": stock, **dict(variants(stock, formats))}
    samples: dict[str, list[tuple[float, float, Tensor]]] = {name: [] for name in models}
    for name in progress([*models] * _ROUNDS, str):
        samples[name].append(time_generation(models[name], tokens))

    rows: list[Row] = []
    want = samples["transformers"][0][2]
    for name, model in models.items():
        prompts, steps, logits = zip(*samples[name], strict=True)
        size = size_of(model)
        check_logits(name, logits[0], want, bool(size["packed / float"]))
        prompt, rate = statistics.median(prompts), 1 / statistics.median(steps)
        base = rows[0] if rows else {"prompt s": prompt, "decode tokens/s": rate}
        decode = {"decode tokens/s": rate, "decode speed-up": rate / base["decode tokens/s"]}
        prefill = {"prompt s": prompt, "prompt speed-up": base["prompt s"] / prompt}
        rows.append({"model": name, **decode, **prefill, **size})
    return rows


def _predict(model: Any, tokens: Tensor) -> Tensor:
    """The log-probabilities of each next token."""
    windows = tokens[:, :-1].split(_WINDOW, 1)
    return torch.cat([model(w, use_cache=False).logits[0].float().log_softmax(-1) for w in windows])


def _accuracy(exact: Any, tokens: Tensor, formats: list[str], dtype: torch.dtype) -> list[Row]:
    wanted = _predict(exact, tokens)

    def row(name: str, model: Any, got: Tensor) -> Row:
        return {
            "model": name,
            "perplexity": math.exp(F.nll_loss(got, tokens[0, 1:])),
            "KL divergence": F.kl_div(got, wanted, reduction="batchmean", log_target=True).item(),
            "top-1 %": 100 * (got.argmax(-1) == wanted.argmax(-1)).float().mean().item(),
            **size_of(model),
        }

    rows = [row("transformers float32", exact, wanted)]
    for parameter in exact.parameters():  # `to` would round the rotary frequencies too
        parameter.data = parameter.data.to(dtype)
    rows += [row(name, model, _predict(model, tokens)) for name, model in variants(exact, formats)]
    return rows


def measure(arguments: argparse.Namespace, device: torch.device, count: int) -> list[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = arguments.text
    if text is None:
        text = "\n".join(topics[name] for name in ("objects", "naming", "exceptions", "types"))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    needed = count + (1 if arguments.accuracy else DECODED)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=needed).input_ids
    if tokens.shape[1] < needed:
        sys.exit(f"error: the text has {tokens.shape[1]} tokens, and --tokens needs {needed}")

    dtype, formats = getattr(torch, arguments.dtype), arguments.formats
    stock = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32 if arguments.accuracy else dtype, use_safetensors=True
    ).to(device)
    with torch.no_grad():
        if arguments.accuracy:
            return _accuracy(stock, tokens.to(device), formats or [*FORMATS], dtype)
        return _speed(stock, tokens.to(device), formats or ["int4"])
