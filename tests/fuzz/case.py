"""One case: its random choices, and the watch that is kept on its calls."""

import math
import random
from itertools import combinations
from unittest import mock

import torch
from support import FLOATS
from support.quantized import MATRIX_ENGINES
from torch.utils._pytree import tree_leaves, tree_map_only

from onednn_ops._backends.sycl import prepare_operands
from onednn_ops._runtime.buffers import Buffers
from onednn_ops._runtime.program import Program

from .memory import POISONS, Guarded

# The sides of the backends' vectors, blocks and tiles.
_EDGES = 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 2048


def _bits(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


class Case(random.Random):
    def __init__(self, seed, target=None):
        super().__init__(seed)
        torch.default_generator.manual_seed(seed)
        self.target, self.notes, self.ran, self._inputs = target, [], set(), []
        # Only large products are handed to torch, and only they are shared between threads.
        hands_over = target is not None and (target.backend, target.device) == ("auto", "cpu")
        self.room = 2**19 if hands_over else self.weighted({2**11: 70, 2**14: 25, 2**17: 5})
        self._least = 255 if hands_over else 0
        self.dtype = torch.bfloat16 if hands_over else self.choice(FLOATS)
        self.threads = self.choice([1, 2, 3]) if self.room > 2**11 else 1
        self.aligned, self.has_specials = self.chance(0.5), self.chance(0.25)
        if target is not None and target.engine in MATRIX_ENGINES and self.chance(0.8):
            self.aligned, self.dtype = True, self.choice(FLOATS[1:])  # or `portable` would run
        self.repeats = self.chance(0.1)  # whether strides may be 0
        self._align_from = 0 if seed % 2 else prepare_operands._ALIGN_FROM  # no case is that large
        self._most_pooled = 1 << 20 if seed % 4 == 0 else 0  # a pool has no guards inside it

    @property
    def may_round_weights(self):
        """Matrix hardware may round a low-precision operand to the other's 16-bit type."""
        engine, device = self.target.engine, self.target.device
        return engine in MATRIX_ENGINES or (engine == "auto" and device != "cpu")

    def chance(self, probability):
        return self.random() < probability

    def weighted(self, weights):
        return self.choices(list(weights), weights.values())[0]

    def _size(self, multiple):
        if self.chance(0.02):
            return 0
        near_an_edge = self.choice(_EDGES) + self.choice([-1, 0, 0, 1])
        size = self.choice([self.randint(1, 5), self.randint(1, 80), near_an_edge, near_an_edge])
        return math.ceil((self._least + size) / multiple) * multiple

    def sizes(self, copies=1):
        """M, N and K, such that `copies` matrices of any two fit the case's room."""
        multiples = [self.choice([1, 1, 8]), self.choice([1, 8, 32]), self.choice([1, 32, 32])]
        room = max(self.room // max(copies, 1), 2 * max(self._least, 32) ** 2)
        while True:
            sizes = [self._size(multiple if self.aligned else 1) for multiple in multiples]
            if all(first * second <= room for first, second in combinations(sizes, 2)):
                return sizes

    def factors(self, size, count):
        """`count` sizes whose product is about `size`."""
        factors = []
        for _ in range(count - 1):
            factors.append(self.randint(1, min(max(size, 1), 4)))
            size //= factors[-1]
        return self.sample([*factors, size], count)

    def broadcast(self, shape):
        """A shape of the same rank that broadcasts to `shape`."""
        return [self.choice([size, size, 1]) for size in shape]

    def float_beside(self):
        return self.choice([self.dtype, self.choice(FLOATS)])

    def with_specials(self, tensor):
        if self.has_specials and tensor.numel() and self.chance(0.4):
            for _ in range(self.randint(1, 3)):
                place = tuple(map(self.randrange, tensor.shape))
                tensor[place] = self.choice([math.nan, math.inf, -math.inf, -0.0])
        return tensor

    def _strides(self, shape):
        order, step, gaps, multiple = list(range(len(shape)))[::-1], 1, [0], 1
        if self.chance(0.4):
            order[:2] = order[:2][::-1]
        if self.chance(0.15):
            self.shuffle(order)
        if self.aligned:
            multiple = self.choice([1, 8, 32, 32])
        elif self.chance(0.4):
            gaps, step = [0, 1, 3, 8], self.choice([1, 1, 2])
        strides = [0] * len(shape)
        for dim in order:
            strides[dim] = 0 if self.repeats and self.chance(0.3) else step
            step *= max(shape[dim], 1) + (self.choice(gaps) if shape[dim] > 8 else any(gaps))
            step += -step % multiple if step > 8 else 0
        return strides

    def place(self, name, value):
        """On the target's device, in any layout. Along a stride of 0, the first value repeats."""

        def placed(tensor):
            shape, strides, device = tensor.shape, self._strides(tensor.shape), self.target.device
            offset = self.choice([0] * (40 if self.aligned else 3) + [1, 3, 8, 64])
            fence = self.choice([None, None, "before", "after"]) if device == "cpu" else None
            home = Guarded(
                shape, strides, tensor.dtype, device, self.choice(POISONS), offset, fence
            )
            once = tuple(slice(None if stride else 1) for stride in strides)
            home.tensor[once] = tensor[once].to(device)
            self._inputs.append((name, home.memory, home.memory.clone()))
            self.notes.append(f"{name}: {list(shape)} {tensor.dtype}, {strides=}, {offset=}")
            return home.tensor

        return tree_map_only(torch.Tensor, placed, value)

    def _run_once(self, call, poison):
        buffers, execute = [], Program.execute

        def allocate(plan, rows):
            new = [Guarded(*layout, plan.device, poison) for layout in plan.layouts(rows)]
            buffers.extend(new)
            return [buffer.tensor for buffer in new]

        def watched(program, *arguments):
            ran = execute(program, *arguments)
            assert self.target.backend in {"auto", program.backend}
            self.ran |= {f"{backend} {name}" for backend, names in ran for name in names.split("+")}
            return ran

        with (
            mock.patch.object(Buffers, "allocate", allocate),
            mock.patch.object(Program, "execute", watched),
            mock.patch.object(prepare_operands, "_ALIGN_FROM", self._align_from),
            mock.patch("onednn_ops._runtime.buffers._MAX_POOLED_BYTES", self._most_pooled),
        ):
            results = call()
        for buffer in buffers:
            buffer.assert_guards_whole()
        for name, memory, before in self._inputs:
            assert torch.equal(memory, before), f"the input {name} was written"
        return results

    def run(self, call):
        """The call's results, on the CPU. They must not depend on what its buffers held."""
        torch.set_num_threads(self.threads)
        try:
            first, second = (self._run_once(call, poison) for poison in POISONS)
        finally:
            torch.set_num_threads(1)
        for one, other in zip(tree_leaves(first), tree_leaves(second), strict=True):
            assert one is None or torch.equal(_bits(one), _bits(other)), (
                f"a result of {list(one.shape)} differs between two calls"
            )
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, first)
