"""Finds a publisher's quantized matrices in a checkpoint, and reads a model's weight from them."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from ...nn._packed_weight import from_qtensor
from ..optimize import LOG
from . import forms, pieces
from .decoders import Stored
from .files import FLOATS, Tensors
from .layouts import UNUSED, Layout, with_suffix
from .places import Piece, Places
from .schemes import Scheme


class Published:
    """A matrix goes by its stem: the name that the file would give the float weight."""

    def __init__(self, tensors: Tensors, places: Places, scheme: Scheme) -> None:
        self._tensors, self._places = tensors, places
        self._layouts = self._find_layouts(scheme)
        self._stored = {
            stem: Stored(tensors, layout.names(tensors, stem), scheme.hints)
            for stem, layout in self._layouts.items()
        }
        self._check_scale_types()
        self.pieces: dict[str, list[Piece]] = defaultdict(list)  # by the model's names
        self.unused: set[str] = set()
        for stem in self._stored:
            target, piece = places.find(stem)
            if target not in places.state:
                self.unused |= set(self._names_of(stem)[1:])  # one warning is enough
            elif piece is None:
                raise tensors.error(f"{stem} is quantized, but transformers would rearrange it")
            else:
                self.pieces[target].append(piece)
        self._place_the_rest()

    def _find_layouts(self, scheme: Scheme) -> dict[str, Layout]:
        tensors, found = self._tensors, defaultdict[str, list[Layout]](list)
        for name in (name for name in tensors if not name.endswith(UNUSED)):
            candidates = [(stem, each) for each in scheme.layouts for stem in each.weights_of(name)]
            is_narrow = tensors.describe(name)[0] not in FLOATS
            like = (
                self._places.state.get(self._places.find(name).target)
                if candidates or is_narrow
                else None
            )
            if like is not None:  # codes in a float's place, or a parameter named like a scale
                in_place = [(name, each) for each in scheme.layouts if each.parts["codes"] == ("",)]
                candidates = in_place if is_narrow and like.is_floating_point() else []
            for stem, layout in candidates:
                found[stem].append(layout)

        def has_codes(stem: str, layout: Layout) -> bool:
            return layout.names(tensors, stem)["codes"] in tensors

        return {
            stem: next((each for each in scheme.layouts if has_codes(stem, each)), candidates[0])
            for stem, candidates in sorted(found.items())
        }

    def _check_scale_types(self) -> None:
        """Bytes that scale fp8 are read as e8m0, which only the company of bytes makes likely."""
        tensors, by_type = self._tensors, {}
        for matrix in self._stored.values():
            codes, scale = matrix.names["codes"], matrix.names["scale"]
            is_whole = scale.endswith("_inv") and scale in tensors and codes in tensors
            if is_whole and tensors.describe(codes)[0] == "F8_E4M3":
                by_type[tensors.describe(scale)[0]] = matrix
        if "U8" in by_type and by_type.keys() - {"U8", "F8_E8M0"}:
            raise by_type["U8"].error("scale", "holds bytes, among float scales")

    def _place_the_rest(self) -> None:
        parts = {name for stem in self._stored for name in self._names_of(stem)}
        for name in (name for name in self._tensors if name not in parts):
            target, piece = self._places.find(name)
            if target in self.pieces and piece is not None:
                if name in self._stored or piece.expert is None:
                    raise self._tensors.error(
                        f"{name} is there twice: quantized, and in floats", name
                    )
                if self._tensors.describe(name)[0] not in FLOATS:
                    raise self._tensors.mistyped(name)
                self.pieces[target].append(piece)  # a float expert among packed ones
            elif target not in self._places.state and name.endswith(UNUSED):
                self.unused.add(name)

    def _names_of(self, stem: str) -> list[str]:
        names = self._stored[stem].names.values() if stem in self._stored else [stem]
        return [name for name in names if name in self._tensors]

    def is_quantized(self, piece: Piece) -> bool:
        return piece.stem in self._stored

    def names(self, target: str) -> list[str]:
        """Of the file's tensors that stand for this weight of the model."""
        return [name for piece in self.pieces[target] for name in self._names_of(piece.stem)]

    def read(
        self, target: str, transposed: bool, stays_packed: bool, device: Any, dtype: Any
    ) -> Tensor:
        """`transposed` says that the model holds the weight as `[..., in, out]`."""
        like, own = self._places.state[target], self.pieces[target]
        dtype, shape = dtype or like.dtype, (like.mT if transposed else like).shape

        def outputs_by_inputs(piece: Piece) -> forms.Matrix:
            if not self.is_quantized(piece):
                return self._tensors[piece.stem].to(dtype)
            layout = self._layouts[piece.stem]
            matrix = layout.decode(self._stored[piece.stem])
            if layout.is_as_in_module and piece.expert is None:
                is_misshapen = piece.flips == "if misshapen" and matrix.shape != like.shape
                if (piece.flips == "always" or is_misshapen) != transposed:
                    matrix = forms.flipped(matrix)
            return (
                forms.dense_along_inputs(matrix) if stays_packed else forms.as_floats(matrix, dtype)
            )

        def name_of(stem: str) -> str:
            codes = self._layouts[own[0].stem].parts["codes"][0]
            return stem if stem in self._tensors else with_suffix(stem, codes)

        matrix = pieces.join(self._tensors, own, shape, outputs_by_inputs, dtype, name_of)
        if not isinstance(matrix, Tensor):
            return from_qtensor(matrix.to(device), dtype, like.shape, transposed)
        if stays_packed:
            LOG.warning("expanded %s to floats, as no one format holds all its parts", target)
        return (matrix.mT if transposed else matrix).contiguous().to(device)
