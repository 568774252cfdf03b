"""Times the demo's model on each implementation of its experts."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..._core.progress import progress
from ..bench.measure import OURS, time_in_turns
from . import implementations
from .implementations import Implementation
from .model import LanguageModel
from .text import BATCH, CONTEXT, PROMPT
from .training import new_optimizer, take_step

_TIMED_BYTES = 32


def report_speed(model: LanguageModel, batch: Tensor, dtype_name: str) -> None:
    # At a rate of zero the optimizer does all its work, and each turn still sees the same weights.
    step = partial(take_step, model, new_optimizer(model, 0.0), batch)
    generate = partial(model.generate, PROMPT, _TIMED_BYTES)

    usable: dict[str, Implementation] = {
        OURS: implementations.with_onednn_ops,
        "loop": implementations.with_loop,
    }
    try:
        step(implementations.with_grouped_mm)
    except RuntimeError as error:  # its devices and types vary with torch's version
        print(f"\ntorch's grouped_mm is left out, as it cannot run here: {error!s:.100}")
    else:
        usable["grouped_mm"] = implementations.with_grouped_mm

    tasks: list[tuple[str, Callable[[Implementation], object], dict[str, Implementation]]] = [
        (f"a training step on {BATCH * CONTEXT} bytes", step, usable),
        (f"generating {_TIMED_BYTES} bytes", generate, usable | {"bmm": implementations.with_bmm}),
    ]
    medians = {
        title: time_in_turns(
            {name: partial(work, implementation) for name, implementation in named.items()},
            batch.device,
        )
        for title, work, named in progress(tasks, lambda task: f"timing {task[0]}")
    }
    print(f"\nSpeed of the whole model in {dtype_name}, eager, as medians of turns")
    for title, times in medians.items():
        fastest = min(times.keys() - {OURS}, key=times.__getitem__)
        ratio = times[fastest] / times[OURS]
        print(f"  {title}: {ratio:.2f}x the speed of the fastest stock implementation ({fastest})")
        print("    " + ", ".join(f"{name} {1e3 * median:.1f} ms" for name, median in times.items()))
