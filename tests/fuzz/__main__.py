"""`make fuzz`."""

import argparse
import sys

from virtual_card import CARD

from . import __doc__ as description
from .runner import CHECKPOINTS, TARGETS, count_failures


def _usual_cases(target):
    """Checkpoints, the virtual card, the CPU's SYCL device and its large `auto` cases are slow."""
    if target is None or (target.device == "cpu" and target.backend != "cpu"):
        return 2000
    return 25000 if target.backend == "cpu" else 10000


def main():
    names = [name for name, target in TARGETS.items() if not target.missing]
    names += [] if CARD else [CHECKPOINTS]
    parser = argparse.ArgumentParser("fuzz", description=description)
    parser.add_argument("targets", nargs="*", help=f"by default all of: {', '.join(names)}")
    parser.add_argument("--seed", type=int, default=0, help="the first case's")
    parser.add_argument(
        "--cases", type=int, help="for each target; by default, over 100,000 in all"
    )
    arguments = parser.parse_args()
    for name in set(arguments.targets) - set(names):
        parser.error(f"{name} cannot run here; choose from {', '.join(names)}")
    for name, target in TARGETS.items():
        if target.missing:
            print(f"{name} is left out: {target.missing}")

    seed, failed = arguments.seed, False
    for name in arguments.targets or names:
        seeds = range(seed, seed + (arguments.cases or _usual_cases(TARGETS.get(name))))
        failures = count_failures(name, seeds)
        print(f"{name}: {failures} of {len(seeds)} cases failed, from seed {seed}", flush=True)
        seed, failed = seeds.stop, failed or failures > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
