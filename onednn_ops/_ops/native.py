"""Makes a plan a private operator, whose schema follows from the plan's annotations.

A plan takes tensors and operands first, and then options. An eager call on plain tensors goes
straight to its program. Any other passes through the dispatcher, to one of the kernels here.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import _backends
from .._backends.choice import is_set
from .._core import checks, torch_private
from .._core.qtensor import PARTS, flatten, schema, unflatten
from .._runtime import cache
from .._runtime.compile_cache import tag_compile_cache
from .._runtime.problems import Operand, Plan
from . import limits
from .autograd import gradients_of, needs_autograd
from .operands import Structure, check_parts, join, split
from .registry import LIBRARY, WIDTH, define
from .shortcut import learn, record

Wanted = tuple[bool, ...]  # for each input of the forward pass, whether it gets a gradient
Gemms = list[tuple[int, int, int]]  # the m, n and k of each GEMM in a call
_TENSORS = {Tensor: "Tensor", Tensor | None: "Tensor?", Operand: ""}
_OPTIONS: dict[Any, str] = {str: "str", float: "float", int: "int", bool: "bool", Wanted: "bool[]"}
_OPTIONS |= {str | None: "str?", torch.dtype | None: "ScalarType?"}
# AOTInductor cannot load a package in which an argument is infinite.
_INTO_GRAPHS = {math.inf: sys.float_info.max, -math.inf: -sys.float_info.max}
_FROM_GRAPHS = {finite: infinite for infinite, finite in _INTO_GRAPHS.items()}


def _fields(name: str, kind: Any) -> dict[str, Any]:
    """A NamedTuple of options becomes its fields."""
    return {name: kind} if kind in _OPTIONS else kind.__annotations__


class Native:
    """Calls return a list of results. They pass every argument by position.

    Args:
        keyed_by: The tensor whose size is part of the cache's key. Its size is not a row count.
        public_names: From the first option, the operator's name in the verbose log, and the
            names that users know for the tensors.
        gemms: From the plan's arguments, what the FLOP counters count.
        check_values: Sees the real arguments of each call under ONEDNN_OPS_CHECK, and with
            `checks_on_cpu` of every call on the CPU.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Plan],
        keyed_by: str | None = None,
        public_names: Callable[[Any], tuple[str, Mapping[str, str]]] | None = None,
        gemms: Callable[..., Gemms] | None = None,
        check_values: Callable[..., None] | None = None,
        checks_on_cpu: bool = False,
    ) -> None:
        self.plan, self._gemms = plan, gemms
        self._public_names = public_names or (lambda _: (name, {}))
        self._check_values, self._checks_on_cpu = check_values, checks_on_cpu
        # Takes this one's place in a graph from make_fx that needs a gradient, unless it is None.
        self.differentiable: Any = self._without_second_derivative

        # A parameter with a default is left out of the schema, so only direct calls can set it.
        parameters = inspect.signature(plan).parameters.values()
        kinds = {p.name: p.annotation for p in parameters if p.default is p.empty}
        self._tensors = {n: kind for n, kind in kinds.items() if kind in _TENSORS}
        self._options = [(n, kind) for n, kind in kinds.items() if kind not in _TENSORS]
        self._are_operands = [kind == Operand for kind in self._tensors.values()]
        self._count = len(self._tensors)
        self._keyed_by = list(kinds).index(keyed_by) if keyed_by else None
        before = self._are_operands[: self._keyed_by]
        self._keyed_at = sum(WIDTH if wide else 1 for wide in before) if keyed_by else None
        options = [field for option in self._options for field in _fields(*option).items()]
        self._floats = [i - len(options) for i, (_, kind) in enumerate(options) if kind is float]
        self._widths = [0 if k in _OPTIONS else len(k._fields) for _, k in self._options]
        declared = [
            f"{_TENSORS[k]} {n}" if _TENSORS[k] else schema(n) for n, k in self._tensors.items()
        ]
        declared += [f"{_OPTIONS[kind]} {n}" for n, kind in options]

        name_in_library, self._operator = define(f"_{name}({', '.join(declared)}) -> Tensor[]")
        LIBRARY.impl(name_in_library, self._autograd_kernel, "Autograd", with_keyset=True)
        LIBRARY.impl(name_in_library, self._real_kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self._operator, self._fake_kernel, lib=LIBRARY)
        torch.library.register_vmap(self._operator, self._vmap_kernel, lib=LIBRARY)
        if gemms:
            register_flop_formula(self._operator.overloadpacket, get_raw=True)(self._flops)

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        # Dynamo gets here when it traces a backward pass.
        if torch.compiler.is_dynamo_compiling():
            return self._operator(*self._to_schema(args))
        return self.call(*split(args[: self._count]), args[self._count :])

    def call(
        self, structure: Structure, tensors: list[Tensor], options: tuple[Any, ...]
    ) -> Sequence[Tensor]:
        """For a caller that has split the operands."""
        if not torch_private.may_be_profiling():
            results = self._run_if_plain(structure, tensors, options)
            if results is not None:
                return results
        return self._operator(*self._to_schema((*join(structure, tensors), *options)))

    # Running

    def _key(self, structure: Structure, tensors: list[Tensor], options: tuple[Any, ...]) -> Any:
        weight = 0 if self._keyed_by is None else tensors[structure[self._keyed_by][0]].numel()
        return self, structure, options, weight, _backends.state()

    def _run_if_plain(
        self, structure: Structure, tensors: list[Tensor], options: tuple[Any, ...]
    ) -> Sequence[Tensor] | None:
        if torch_private.has_dispatch_mode():
            return None
        key = self._key(structure, tensors, options)
        found = cache.find(key, tensors)
        if found is None:
            if not torch_private.dispatch_is_plain(tensors):
                return None
            found = self._find_or_plan(key, structure, tensors, options)
        entry, rows = found
        results = entry.run(tensors, rows)
        record(entry, tensors, results)
        return results

    def _find_or_plan(
        self, key: Any, structure: Structure, tensors: list[Tensor], options: tuple[Any, ...]
    ) -> tuple[cache.Entry, int]:
        operator, names = self._names(structure, tensors, options)
        checks.check_placement(**dict(zip(names, tensors, strict=True)))
        device, check = tensors[0].device, self._check_values
        checks_values = is_set("ONEDNN_OPS_CHECK") or (self._checks_on_cpu and tensors[0].is_cpu)

        def plan(stand_ins: list[Tensor]) -> cache.Run:
            named = dict(zip(names, stand_ins, strict=True))
            for name, tensor in named.items():
                limits.check_size(name, tensor)
            operands = join(structure, stand_ins)
            renamed = self._public_names(options[0] if options else None)[1]
            for name, operand in zip(self._tensors, operands, strict=True):
                check_parts(renamed.get(name, name), operand)
            steps = self.plan(*operands, *options)
            program = _backends.program_for(operator, steps, named, device)
            if not (check and checks_values):
                return program

            def checked(tensors: list[Tensor], rows: int) -> list[Tensor]:
                check(*join(structure, tensors), *options)
                return program(tensors, rows)

            return checked

        return cache.find_or_plan(key, tensors, plan)

    def _names(
        self, structure: Structure, tensors: list[Tensor], options: tuple[Any, ...]
    ) -> tuple[str, list[str]]:
        """The operator's, and each tensor's."""
        operator, renamed = self._public_names(options[0] if options else None)
        return operator, [
            renamed.get(name, name) + ("" if part == "data" else f"_{part}")
            for name, operand in zip(self._tensors, join(structure, tensors), strict=True)
            for part, tensor in zip(PARTS, flatten(operand), strict=False)
            if tensor is not None
        ]

    # The dispatcher's side

    def _to_schema(self, args: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for index, is_operand in enumerate(self._are_operands):
            flat += flatten(args[index]) if is_operand else [args[index]]
        for index, width in enumerate(self._widths, self._count):
            flat += args[index] if width else [args[index]]
        for place in self._floats:
            if abs(flat[place]) == math.inf:
                flat[place] = _INTO_GRAPHS[flat[place]]
        return flat

    def _from_schema(self, *given: Any) -> tuple[list[Any], tuple[Any, ...]]:
        """The operands, and the options."""
        flat, operands, options, at = list(given), [], [], 0
        for place in self._floats:
            flat[place] = _FROM_GRAPHS.get(flat[place], flat[place])
        for is_operand in self._are_operands:
            operands.append(unflatten(*flat[at : at + WIDTH]) if is_operand else flat[at])
            at += WIDTH if is_operand else 1
        for width, (_, kind) in zip(self._widths, self._options, strict=True):
            value = kind._make(flat[at : at + width]) if width else flat[at]
            options.append(tuple(value) if type(value) is list else value)
            at += width or 1
        return operands, tuple(options)

    def _autograd_kernel(self, keys: Any, *flat: Any) -> Sequence[Tensor]:
        """A compiled decode step comes here for each GEMM, so a repeated call skips the parsing."""
        if torch.is_grad_enabled() or not torch_private.is_plain_eager():
            return self._parse_and_run(keys, *flat)
        tensors = [value for value in flat if isinstance(value, Tensor)]
        rest = [... if isinstance(v, Tensor) else tuple(v) if type(v) is list else v for v in flat]
        weight = None if self._keyed_at is None else flat[self._keyed_at].numel()
        key = self, *rest, weight, _backends.state()
        if found := cache.find(key, tensors):
            return found[0].run(tensors, found[1])
        return learn(lambda: self._parse_and_run(keys, *flat), key, tensors)

    def _parse_and_run(self, keys: Any, *flat: Any) -> Sequence[Tensor]:
        operands, options = self._from_schema(*flat)
        structure, tensors = split(operands)
        if self.differentiable and needs_autograd(tensors):
            return list(self.differentiable(*operands, *options))
        results = self._run_if_plain(structure, tensors, options)
        if results is None:
            return self._operator.redispatch(keys.remove(keys.highestPriorityTypeId()), *flat)
        self._tell_profiler(operands, options)
        return results

    def _real_kernel(self, *flat: Any) -> Sequence[Tensor]:
        operands, options = self._from_schema(*flat)
        structure, tensors = split(operands)
        # A key of its own: what `_run_if_plain` finds, it runs without the dispatcher.
        key = (self._key(structure, tensors, options),)
        found = cache.find(key, tensors) or self._find_or_plan(key, structure, tensors, options)
        results = found[0].run(tensors, found[1])
        self._tell_profiler(operands, options)
        return results

    def _fake_kernel(self, *flat: Any) -> Any:
        tag_compile_cache()
        operands, options = self._from_schema(*flat)
        structure, tensors = split(operands)
        checks.check_placement(
            **dict(zip(self._names(structure, tensors, options)[1], tensors, strict=True))
        )
        return next(self.plan(*operands, *options))

    def _vmap_kernel(self, info: Any, dims: Sequence[Any], *flat: Any) -> Any:
        """One call for each sample."""

        def sample(index: int) -> Iterator[Any]:
            for value, dim in zip(flat, dims, strict=True):
                if not isinstance(dim, int):
                    yield value
                elif info.batch_size:
                    yield value.select(dim, index)
                else:  # a made-up sample gives the results' shapes
                    yield value.new_zeros(value.movedim(dim, 0).shape[1:])

        calls = [self._operator(*sample(index)) for index in range(info.batch_size or 1)]
        results = [torch.stack(each)[: info.batch_size] for each in zip(*calls, strict=True)]
        return results, [0] * len(results)

    def _without_second_derivative(self, *args: Any) -> Sequence[Tensor]:
        """For a backward operator, whose first argument is the incoming gradient."""
        structure, tensors = split(args[: self._count])
        options = args[self._count :]
        return gradients_of(lambda *given: self.call(structure, list(given), options), *tensors)

    def _flops(self, *flat: Any, out_val: object = None) -> int:
        assert self._gemms
        operands, options = self._from_schema(*flat)
        return sum(2 * m * n * k for m, n, k in self._gemms(*operands, *options))

    def _tell_profiler(self, operands: Sequence[Any], options: Sequence[Any]) -> None:
        if self._gemms and torch_private.may_be_profiling():
            for sizes in self._gemms(*operands, *options):
                torch_private.record_mm(*sizes)
