"""offload: a model whose experts do not all fit on the card."""

import torch
from torch.nn import Module

from .. import swap
from ..optimize import LOG, Model, check_model, join_peft
from . import budget, pinning


def _check_placement(model: Module) -> None:
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError("model is already placed by accelerate: load it without a device_map")
    for name, parameter in model.named_parameters():
        if parameter.is_meta or hasattr(parameter, "device_mesh"):
            state = "on the meta device" if parameter.is_meta else "sharded"
            raise ValueError(f"model's weights must be loaded and whole, but {name} is {state}")


def offload(
    model: Model, device: torch.device | str | int, *, memory: int | str | None = None
) -> Model:
    """Moves a model to a card, in place, and keeps the experts that do not fit in host memory.

    For a few tokens, the CPU computes those where they lie. For more, and for training, they are
    copied to the card a layer ahead of their use.

    Args:
        memory: What the weights may take on the card: bytes, or text such as "10GiB". Activations,
            the KV cache and adapters that are added later come on top. By default it is what is
            free, less 2 GiB for those.
    """
    check_model(model)
    card, limit = budget.check_device(device), budget.parse(memory)
    _check_placement(model)
    return place(model, card, budget.choose_streamed(model, card, limit))


def place(model: Model, card: torch.device, streamed: list[Module]) -> Model:
    from . import experts  # it imports Dynamo, which takes a second

    for module in model.modules():
        experts.detach(module)
    if streamed:
        layers = budget.movable_experts(model)
        for module, kind in layers.items():
            if not isinstance(module, kind.ours):
                swap.swap(module, kind)
        pinning.pin([module.cpu() for module in streamed])
        experts.attach(streamed, card)
        join_peft()
        LOG.info("%d of %d layers of experts stay in host memory", len(streamed), len(layers))
    return model.to(card)
