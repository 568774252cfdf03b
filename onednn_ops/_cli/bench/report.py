"""Prints and draws the results."""

from collections.abc import Sequence
from pathlib import Path

from .measure import OURS, Result


def _time(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _saved(result: Result) -> str:
    """Ours, and the least of any peer."""
    if not result.saved_mib:
        return "-"
    peers = [mib for name, mib in result.saved_mib.items() if not name.startswith(OURS)]
    return f"{result.saved_mib[OURS]:.0f}" + (f" ({min(peers):.0f})" if peers else "")


def markdown(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"
        for row in (header, ["-" * width for width in widths], *body)
    )


def table(results: Sequence[Result]) -> str:
    """A Markdown table, and the peers that could not run."""
    contenders = list(dict.fromkeys(name for result in results for name in result.seconds))
    header = [*results[0].labels, *contenders, "speed-up", "TFLOP/s", "of limit", "extra MiB"]
    body = [
        [
            *result.labels.values(),
            *(_time(result.seconds.get(name)) for name in contenders),
            f"{result.speedup:.2f}x" if result.fastest_peer else "-",
            f"{result.tflops:.3g}",
            f"{result.share_of_limit:.0%}",
            f"{result.extra_mib:.0f}",
        ]
        for result in results
    ]
    if any(result.saved_mib for result in results):
        header.append("saved MiB (best peer)")
        body = [[*row, _saved(result)] for row, result in zip(body, results, strict=True)]
    reasons = {name: why for result in results for name, why in result.not_run.items()}
    return "\n".join(
        [markdown(header, body), *(f"\n{name} did not run: {why}" for name, why in reasons.items())]
    )


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in results if result.fastest_peer]
    figure = Figure(figsize=(9, 1.5 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    names = [" ".join(result.labels.values()) for result in results]
    axes.bar_label(axes.barh(names, [result.speedup for result in results]), fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel=f"{OURS}'s speed over the fastest peer's", ylim=(len(results), -1))
    figure.suptitle(title, parse_math=False)
    figure.savefig(path)
