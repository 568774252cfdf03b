"""A router written one token at a time, and the comparison of `route` with it."""

from itertools import pairwise

import torch

from onednn_ops import route

ERROR = 1e-6  # of a float32 score, relative to the largest


def scores_of(logits, scoring):
    return logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()


def _best(values, among, count):
    return sorted(among, key=lambda i: (-values[i], i))[:count]


def expected_ids(logits, top_k, scoring="softmax", bias=None, groups=None, top_groups=None, **_):
    """Also which tokens have a choice so close that float32 may make it otherwise."""
    experts, ids, close = logits.shape[1], [], []

    def is_close(values, among, count):
        best = [values[i] for i in _best(values, among, count + 1)]
        gaps = [a - b for a, b in pairwise(best)]
        return any(gap <= 8 * ERROR * max(map(abs, best)) for gap in gaps)

    for row in logits.detach().cpu().double():
        biased = (scores_of(row, scoring) + (0 if bias is None else bias.cpu())).tolist()
        among, doubt = range(experts), False
        if groups:
            size = experts // groups
            sums = [sum(sorted(biased[i : i + size])[-2:]) for i in range(0, experts, size)]
            kept, doubt = (
                _best(sums, range(groups), top_groups),
                is_close(sums, range(groups), top_groups),
            )
            among = [e for e in among if e // size in kept]
        ids.append(_best(row.tolist() if bias is None else biased, among, top_k))
        close.append(doubt or (bias is not None and is_close(biased, among, top_k)))
    return torch.tensor(ids, dtype=torch.int64).view(-1, top_k), torch.tensor(
        close, dtype=torch.bool
    )


def route_both_ways(logits, top_k, grad, **options):
    logits = logits.detach().requires_grad_()
    ids, weights = route(logits, top_k, **options)
    return ids, weights.detach(), *torch.autograd.grad(weights, logits, grad)


def assert_routed(got, logits, top_k, grad, **options):
    ids, weights, d_logits = (tensor.cpu() for tensor in got)
    want, close = expected_ids(logits, top_k, **options)
    assert (ids.dtype, weights.dtype, d_logits.dtype) == (want.dtype, torch.float32, logits.dtype)
    assert torch.equal(ids[~close], want[~close])
    assert (ids.sort().values.diff() > 0).all()

    wide, scale = logits.detach().cpu().double().requires_grad_(), options.get("scale", 1.0)
    chosen = scores_of(wide, options.get("scoring", "softmax")).gather(1, ids)
    exact = scale * (chosen / chosen.sum(1, True) if options.get("renormalize", True) else chosen)
    (d_exact,) = torch.autograd.grad(exact, wide, grad.cpu().double())
    # Subtracting the top logit rounds, and exp magnifies that.
    error = ERROR + 2**-23 * wide.detach().abs().amax(1, True) + 2**-24 * wide.shape[1] ** 0.5
    assert ((weights - exact).abs() <= 2 * error * exact.abs() + 1e-37).all(), "wrong weights"
    size, number = abs(scale) * grad.cpu().abs().amax(1, True), torch.finfo(logits.dtype)
    rounding = number.eps / 2 * (d_exact.abs() + number.tiny)
    assert ((d_logits - d_exact).abs() <= 4 * error * size + rounding).all(), "wrong gradient"
    return close
