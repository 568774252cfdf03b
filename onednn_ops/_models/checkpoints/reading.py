"""Works out how each of a model's tensors is read from a checkpoint.

A tensor is read only when transformers asks for it, into memory of its own, and is packed or
quantized at once. What transformers must rearrange, or the model lacks, is left to transformers.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ops.quantize.api import quantize
from ...nn import _stored_weight
from ...nn._packed_weight import contents_of, from_qtensor
from .. import swap
from ..optimize import LOG
from ..policy import Decision, weight_users
from . import models, pieces
from .compressed_tensors import METHOD
from .files import FLOATS, InMemory, Tensors
from .layouts import with_suffix
from .places import Piece, Places
from .published import Published
from .schemes import Scheme, scheme_for


class Reader(NamedTuple):
    names: list[str]  # of the file's tensors that it stands for
    # From the device, and the float type or None for the stored one.
    read: Callable[[Any, torch.dtype | None], Tensor]
    bytes_each: float | None = None  # for each element, if the result is packed


@dataclass
class Reading:
    model: Any
    tensors: Tensors
    places: Places
    readers: dict[str, Reader] = field(default_factory=dict)  # by the model's names
    ignored: set[str] = field(default_factory=set)

    def unread(self) -> list[str]:
        taken = {name for reader in self.readers.values() for name in reader.names} | self.ignored
        return [name for name in self.tensors if name not in taken]

    def check_shapes(self) -> None:
        """After loading. Beside a quantizer, transformers 5.17 takes a tensor of any shape."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if (like := self.places.state.get(name)) is not None and tensor.shape != like.shape:
                raise self.tensors.misshapen(name, tensor.shape, like.shape)

    def _kind(self, target: str) -> swap.Kind | None:
        module, attribute = models.owner_of(self.model, target)
        kind = swap.kind_of(module)
        return kind if kind and kind.quantized and attribute in kind.weights else None

    def _add_packed(self, target: str, names: list[str], read: Callable[..., Tensor]) -> None:
        stored = sum(map(self.tensors.size_of, names))
        self.readers[target] = Reader(
            names, read, stored / max(self.places.state[target].numel(), 1)
        )

    def add_own_layout(self) -> None:
        """Weights in the form of _stored_weight.py."""

        def read(key: str, target: str, transposed: bool, device: Any, dtype: Any) -> Tensor:
            wanted = self.places.state[target].shape
            try:
                weight = _stored_weight.read(self.tensors, key, wanted, transposed)
            except ValueError as error:
                raise self.tensors.error(str(error), f"{key}.data") from error
            if weight.shape != wanted:
                raise self.tensors.misshapen(key, weight.shape, wanted)
            return from_qtensor(
                contents_of(weight).to(device), dtype or weight.dtype, wanted, transposed
            )

        for key in dict.fromkeys(name.rpartition(".")[0] for name in self.tensors):
            target = self.places.find(key).target
            names = _stored_weight.keys_in(self.tensors, key)
            if names and target in self.places.state and (kind := self._kind(target)):
                names += [key] * (key in self.tensors)
                self._add_packed(target, names, partial(read, key, target, kind.transposed))

    def add_scheme(self, scheme: Scheme) -> None:
        """A publisher's quantized matrices."""
        tensors, needs_floats = self.tensors, weight_users(self.model)
        published = Published(tensors, self.places, scheme)
        self.ignored |= published.unused
        for target, own in published.pieces.items():
            module, kind = models.owner_of(self.model, target)[0], self._kind(target)
            if kind is None:
                reason = f"{type(module).__name__} has no quantized form"
            elif not all(map(published.is_quantized, own)):
                reason = "the file has part of it in floats"
            else:
                reason = swap.why_it_stays(module, kind) or needs_floats(module, kind)
            names = published.names(target)
            read = partial(published.read, target, self._is_transposed(target), not reason)
            if reason:
                LOG.warning("expanded %s to floats, as %s", target, reason)
                self.readers[target] = Reader(names, read)
            else:
                self._add_packed(target, names, read)
            for bias in (with_suffix(piece.stem, ".bias") for piece in own):
                # AutoGPTQ writes zeros for a layer that has no bias.
                lacks_bias = getattr(module, "bias", None) is None
                if lacks_bias and bias in tensors and not tensors[bias].any():
                    self.ignored.add(bias)

    def _is_transposed(self, target: str) -> bool:
        """Whether the model holds this weight as `[..., in, out]`."""
        module, kind = models.owner_of(self.model, target)[0], self._kind(target)
        return kind.transposed if kind else type(module).__name__ == "Conv1D"

    def add_floats(self, decisions: Mapping[str, Decision]) -> None:
        """All that is left. `decisions` says, by the model's names, which of it to quantize."""
        tensors = self.tensors
        found: dict[str, list[Any]] = defaultdict(list)
        for name in self.unread():
            target, piece = self.places.find(name)
            dtype, like = tensors.describe(name)[0], self.places.state.get(target)
            if dtype.startswith("F8_"):
                raise tensors.error(
                    f"{name} is fp8, but the checkpoint names no scheme for it", name
                )
            if like is not None and like.is_floating_point() and dtype not in FLOATS:
                raise tensors.mistyped(name)
            if like is not None and target in self.readers:
                raise tensors.error(f"{name} is float, but other parts of {target} are not", name)
            if like is not None and piece is not None and piece.flips == "never":
                found[target].append(piece)
        for target, own in found.items():
            read = partial(self._read_floats, target, own, decisions.get(target))
            self.readers[target] = Reader([piece.stem for piece in own], read)

    def _read_floats(
        self, target: str, own: list[Piece], decision: Decision | None, device: Any, dtype: Any
    ) -> Tensor:
        like, is_whole = self.places.state[target], own[0].expert is None
        transposed = self._is_transposed(target)
        flips = transposed and not is_whole  # one expert's own matrix is always [out, in]

        def read(piece: Piece) -> Tensor:
            tensor = self.tensors[piece.stem]
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        shape = like.mT.shape if flips else like.shape
        join = partial(pieces.join, self.tensors, own, shape, read, dtype or like.dtype)
        if decision is None or decision.format is None:
            # transformers deals with a wrong shape, as `ignore_mismatched_sizes` says.
            return read(own[0]) if is_whole else join().mT.contiguous() if flips else join()
        format, block = decision.format, decision.block
        quantized = join(
            finish=lambda m: quantize(m.mT if transposed != flips else m, format, block=block)
        )
        return from_qtensor(quantized, dtype or like.dtype, like.shape, transposed)


def as_state_dict(model: Any, state: dict[str, Any]) -> None:
    """Gives the tensors of a file that `save` wrote the names of the model's own state dict."""
    own = model.state_dict(keep_vars=True)
    foreign = {
        name: t
        for name, t in state.items()
        if name not in own and name.rpartition(".")[0] not in own
    }
    if not foreign:
        return
    reading = Reading(model, InMemory(state), Places(model))
    reading.add_scheme(scheme_for(METHOD))
    reading.ignored |= state.keys() - foreign.keys()
    reading.add_floats({})
    for target, reader in reading.readers.items():
        value = reader.read("cpu", None)
        for name in reader.names:
            del state[name]
        state[target] = value
