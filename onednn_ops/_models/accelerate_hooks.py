"""Modules that accelerate has wrapped, to move their inputs or to fetch their weights."""

from types import MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module

OFFLOADED = "_offloaded"  # marks `offload`'s wrapper, which calls the class's forward


def has_own_forward(module: Module) -> bool:
    """accelerate's wrapper does not count. It calls `_old_forward`."""
    if OFFLOADED in vars(module):
        return False
    forward = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
    own = getattr(forward, "__func__", None) is type(module).forward
    return forward is not None and not (own and getattr(forward, "__self__", None) is module)


def follow_class(module: Module) -> None:
    """After a change of class. Removing a hook leaves the old method behind as `forward`."""
    name = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    if name in vars(module) and OFFLOADED not in vars(module):
        setattr(module, name, MethodType(type(module).forward, module))


def offloaded_weights(
    model: Module,
) -> dict[tuple[Module, str], tuple[dict[str, Tensor], str] | None]:
    """Where each offloaded parameter lies: a dict and its key there, or None for a disk."""
    found = {}
    for owner in model.modules():
        outer: Any = getattr(owner, "_hf_hook", None)
        for hook in getattr(outer, "hooks", [outer]):
            if not getattr(hook, "offload", False):
                continue
            store, prefix = hook.weights_map, ""
            while hasattr(store, "dataset"):
                store, prefix = store.dataset, store.prefix + prefix
            in_memory = store if isinstance(store, dict) else store.state_dict
            for name, _ in owner.named_parameters(recurse=hook.place_submodules):
                path, _, attribute = name.rpartition(".")
                place = (in_memory, prefix + name) if prefix + name in in_memory else None
                found[owner.get_submodule(path), attribute] = place
    return found
