"""What our kernels and oneDNN's execute on this process's card. `make count-xe` runs it."""

import argparse
import re
from functools import partial

import torch

from onednn_ops import Lora, gemm, moe, quantize
from onednn_ops._cli.bench.layers import LAYERS
from onednn_ops._cli.bench.report import markdown
from onednn_ops._core.formats import FORMATS

from . import CARD, device, onednn

BF16 = torch.bfloat16
COUNTS = "instructions", "dpas", "messages", "bytes_read", "lines_read"


def count(call, want):
    """Of the second call, since the first runs the self-test."""
    call()
    with device.counting() as launches:
        got = call()
    for result, exact in zip(*([t] if torch.is_tensor(t) else t for t in (got, want)), strict=True):
        error = (result.float() - exact).norm() / exact.norm()
        assert error < 0.01, f"the result is wrong by {error:.1%}"
    return {key: sum(launch[key] for launch in launches) for key in COUNTS}, launches


def product(m, n, k, format=None, group=None, silu=False, form="forward"):
    """`form` says which of a layer's three products it is, and so how its operands lie."""
    a = torch.randn(k, m, dtype=BF16).T if form == "dW" else torch.randn(m, k, dtype=BF16)
    weight = torch.randn((n, k) if form == "forward" else (k, n), dtype=BF16) / 16
    weight = quantize(weight, format, block=group and (1, group)) if format else weight
    b = weight.mT if form == "forward" else weight
    want = a.float() @ (b.dequantize() if format else b.float())
    want = torch.nn.functional.silu(want) if silu else want
    ours = partial(gemm, a, b, activation="silu" if silu else None)
    theirs = None if format else partial(onednn.gemm, a, b, BF16, silu=silu)
    if format == "int4" and form == "forward":
        parts = {
            "scales": weight.scale.T.contiguous(),
            "zero_points": weight.zero_point.T.contiguous(),
        }
        theirs = partial(onednn.gemm, a, weight.data.T, BF16, **parts)
    return ours, theirs, want, weight.data.nbytes


def layer(name, tokens, experts, format=None, backward=False, rank=0):
    """Each token goes to all of these few experts, or to as many as the layer's top-k."""
    sizes = LAYERS[name]
    hidden, width, top_k = sizes.hidden, sizes.intermediate, min(sizes.top_k, experts)
    x, grad = torch.randn(2, tokens, hidden, dtype=BF16)
    ids, weights = torch.arange(top_k).repeat(tokens, 1), torch.rand(tokens, top_k)
    pair = [
        torch.randn(experts, *s, dtype=BF16) / 40 for s in ((2 * width, hidden), (hidden, width))
    ]
    pair = [quantize(weight, format) for weight in pair] if format else pair

    sizes = (rank, hidden), (2 * width, rank), (rank, width), (hidden, rank)
    factors = [torch.randn(experts, *size) / 20 for size in sizes if rank]

    def with_adapters(x, *rest):
        *factors, up, down = rest
        loras = {"up_lora": Lora(*factors[:2]), "down_lora": Lora(*factors[2:])} if rank else {}
        return moe(x, ids, weights, up, down, **loras)

    def exact(x, *rest):
        *factors, up, down = rest
        if rank:
            up, down = up + factors[1] @ factors[0], down + factors[3] @ factors[2]
        gate, linear = torch.einsum("th,eih->eti", x, up[:top_k]).chunk(2, -1)
        rows = torch.nn.functional.silu(gate) * linear @ down[:top_k].mT
        return torch.einsum("eth,te->th", rows, weights)

    def results(function, *inputs):
        trained = [
            t.detach().requires_grad_()
            for t in inputs[: backward * (len(inputs) - 2 * bool(format))]
        ]
        out = function(*trained, *inputs[len(trained) :])
        return [out, *(torch.autograd.grad(out, trained, grad.to(out.dtype)) if backward else ())]

    want = results(
        exact, x.float(), *factors, *(w.dequantize() if format else w.float() for w in pair)
    )
    ours = partial(results, with_adapters, x, *factors, *pair)
    return ours, None, want, sum(weight.data.nbytes for weight in pair) * top_k // experts


def rows():
    """1280 by 1024 is one large tile for each of a B580's 20 cores."""
    for m, n, k in (
        (1280, 1024, 2048),
        (1280, 1024, 768),
        (128, 2048, 2048),
        (32, 5120, 2048),
        (1, 6144, 2048),
    ):
        yield f"{m}x{n}x{k} bf16", partial(product, m, n, k)
    yield "1280x1024x2048 bf16 SiLU", partial(product, 1280, 1024, 2048, silu=True)
    for form in "dX", "dW":
        yield f"1280x1024x2048 bf16 {form}", partial(product, 1280, 1024, 2048, form=form)
    for m, n in (32, 5120), (128, 2048), (1280, 1024):
        yield f"{m}x{n}x2048 int4/128", partial(product, m, n, 2048, "int4", 128)
    yield "1x8192x768 int4", partial(product, 1, 8192, 768, "int4")
    for format in FORMATS:
        yield f"1x6144x2048 {format}", partial(product, 1, 6144, 2048, format)
        yield f"256x1024x2048 {format}", partial(product, 256, 1024, 2048, format)
        yield f"256x1024x2048 {format} dX", partial(product, 256, 1024, 2048, format, form="dX")
        yield f"moe qwen3 1 token {format}", partial(layer, "qwen3", 1, 8, format)
    for name in "granite", "qwen3", "gpt-oss", "mixtral":
        sizes = LAYERS[name]
        experts = 2 if sizes.hidden * sizes.intermediate < 2**23 else 1
        yield f"moe {name} 1 token bf16", partial(layer, name, 1, experts)
        yield f"moe {name} 256 rows bf16", partial(layer, name, 256, experts)
    yield "moe gpt-oss 1 token mxfp4", partial(layer, "gpt-oss", 1, 2, "mxfp4")
    yield "moe odd 256 rows bf16", partial(layer, "odd", 256, 2)
    yield "moe qwen3 256 rows int4 with backward", partial(layer, "qwen3", 256, 2, "int4", True)
    for rank in 0, 16:
        name = f"moe granite 128 rows int4 with backward, rank {rank}"
        yield name, partial(layer, "granite", 128, 8, "int4", True, rank)
    yield "moe qwen3 256 rows bf16 with backward", partial(layer, "qwen3", 256, 2, backward=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="a pattern for the rows' names")
    parser.add_argument("--launches", action="store_true", help="also print each of ours")
    parser.add_argument("--alone", action="store_true", help="without oneDNN, on any runtime")
    arguments, table = parser.parse_args(), []
    for name, make in (row for row in rows() if re.search(arguments.only, row[0])):
        torch.manual_seed(0)
        ours, theirs, want, weight_bytes = make()
        mine, launches = count(ours, want)
        assert mine["dpas"], f"{name}: no matrix engine ran"
        for launch in launches if arguments.launches else ():
            print(name, launch["instructions"], launch["dpas"], launch["kernel"], flush=True)
        try:
            peer = count(theirs, want)[0] if theirs and not arguments.alone else None
        except device.CardFault as fault:
            print(f"{name}: the card cannot run oneDNN's kernel: {fault}")
            peer = None
        cells = [
            f"{mine[c] / 1e6:.3g}" + (f" / {peer[c] / 1e6:.3g}" if peer else "") for c in COUNTS
        ]
        shares = [mine["instructions"] / unit for unit in (mine["dpas"], weight_bytes)]
        ratio = f"{mine['instructions'] / peer['instructions']:.2f}" if peer else "-"
        table.append([name, ratio, *(f"{share:.2f}" for share in shares), *cells])
    print(f"\n{CARD}: counts, not speeds. Totals are in millions, ours / oneDNN's.\n")
    print(markdown(["row", "times oneDNN's", "a dpas", "a weight byte", *COUNTS], table))


if __name__ == "__main__":
    main()
