"""Runs a range of seeds on a target, in a process of its own, which may crash or hang."""

import faulthandler
import multiprocessing
import sys
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from conftest import TARGETS as ALL_TARGETS
from virtual_card import CARD

from onednn_ops._backends.sycl.xmx import SelfTestWarning
from onednn_ops._backends.targets import Target
from onednn_ops._ops.dense import plan as dense_plan
from onednn_ops._ops.grouped import plan as grouped_plan

from .case import Case
from .operators import OPERATORS

# Under `auto`, some products are handed to torch.
_AUTOMATIC = [Target("auto", t.device) for t in ALL_TARGETS if not t.missing and not CARD]
TARGETS = {
    str(t) if t.backend != "auto" else f"auto-{t.device}": t for t in ALL_TARGETS + _AUTOMATIC
}
CHECKPOINTS = "checkpoints"  # a target without kernels
_HANG_SECONDS = 900  # a case may wait minutes for its kernels to compile


def command(name, seed):
    if CARD:
        return f"scripts/on-card {CARD} -m fuzz {name} --seed {seed} --cases 1"
    return f'make fuzz FUZZ_ARGS="{name} --seed {seed} --cases 1"'


@contextmanager
def _backward_as_on_gpus():
    """A virtual card gets CPU tensors, whose gradient would keep a type that no GPU multiplies."""

    def on_gpu(backward):
        return lambda *arguments: backward(*arguments[:-2], True, arguments[-1])

    with ExitStack() as stack:
        for plan in (dense_plan, grouped_plan) if CARD else ():
            stack.enter_context(mock.patch.object(plan, "backward", on_gpu(plan.backward)))
        yield


def _check(case):
    if case.target is None:
        from .checkpoints import load_damaged

        load_damaged(case)
        return
    operator = case.choice(list(OPERATORS))
    case.notes.append(f"{operator}, with {case.threads} threads")
    with case.target.forced(), _backward_as_on_gpus(), warnings.catch_warnings():
        warnings.simplefilter("error", SelfTestWarning)
        OPERATORS[operator](case)


def run_seeds(name, seeds, starting=lambda seed: None):
    """Yields a report of each failure, and prints how many cases each kernel had a part in."""
    threads, ran = torch.get_num_threads(), Counter()
    torch.set_num_threads(1)
    # torch lets cuBLAS round partial sums, and a product that is handed over follows that setting.
    matmul = torch.backends.cuda.matmul
    matmul.allow_bf16_reduced_precision_reduction = False
    matmul.allow_fp16_reduced_precision_reduction = False
    try:
        for seed in seeds:
            starting(seed)
            case = Case(seed, TARGETS.get(name))
            try:
                _check(case)
            except Exception:
                lines = [*case.notes, f"ran: {sorted(case.ran)}", traceback.format_exc(-3)]
                yield "\n  ".join([f"FAILED: {command(name, seed)}", *lines])
            ran.update(case.ran)
    finally:
        torch.set_num_threads(threads)
    print(f"{name}:", ", ".join(f"{kernel} ({count})" for kernel, count in sorted(ran.items())))


def _work(name, seeds, current, failures):
    faulthandler.enable()
    for report in run_seeds(name, seeds, lambda seed: setattr(current, "value", seed)):
        failures.value += 1
        print(report, file=sys.stderr, flush=True)


def count_failures(name, seeds, work=_work):
    """After a crash or a hang, a new process goes on with the next seed."""
    context = multiprocessing.get_context("spawn")
    current, failures = context.RawValue("q", seeds.start), context.RawValue("q")
    while seeds:
        current.value = seeds.start
        worker = context.Process(target=work, args=(name, seeds, current, failures), daemon=True)
        worker.start()
        waited = 0
        while worker.is_alive() and waited < _HANG_SECONDS:
            before = current.value
            worker.join(1)
            waited = waited + 1 if current.value == before else 0
        if worker.exitcode == 0:
            break
        fate = "HUNG" if worker.is_alive() else f"CRASHED with status {worker.exitcode}"
        worker.kill()
        worker.join()
        failures.value += 1
        print(f"{fate}: {command(name, current.value)}", file=sys.stderr, flush=True)
        seeds = range(current.value + 1, seeds.stop)
    return failures.value
