"""How a module loads its packed weights, from a state dict or from a pickle."""

from typing import Any

import torch

from . import _packed_operators, _stored_weight
from ._packed_weight import PackedWeight, describe


class HoldsPackedWeights(torch.nn.Module):
    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        for name, weight in self._parameters.items():
            if isinstance(weight, PackedWeight):
                try:
                    _gather(state, prefix + name, weight)
                except ValueError as error:
                    rest[-1].append(str(error))
                    return
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, child in list(self._modules.items()):
            if isinstance(child, _stored_weight.PickledAsModule):
                weight = child.as_tensor(getattr(self, "is_transposed", False))
                setattr(self, name, torch.nn.Parameter(weight, False))


def _gather(state: dict[str, Any], key: str, weight: PackedWeight) -> None:
    """Joins a weight that is stored as several tensors, and refuses one of another format."""
    if names := _stored_weight.keys_in(state, key):
        stored = _stored_weight.read(state, key, weight.shape, weight.encoding.transposed)
        for name in names:
            del state[name]
        state[key] = stored
    value = state.get(key)
    stored_as = _packed_operators.stored_as
    if isinstance(value, PackedWeight) and stored_as(value) != stored_as(weight):
        raise ValueError(
            f"{key} has {describe(value)} in the state dict, but {describe(weight)} in the module"
        )
