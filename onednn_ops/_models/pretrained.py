"""A transformers model that has packed weights. It does not import transformers."""

import os
import sys
from typing import Any

from torch.nn import Module

from ..nn._packed_weight import PackedWeight
from . import swap


def has_packed_weights(model: Module) -> bool:
    local = (getattr(parameter, "_local_tensor", parameter) for parameter in model.parameters())
    return any(isinstance(tensor, PackedWeight) for tensor in local)


class WithPackedWeights(Module):
    """Replaces the methods of a model's class that would take its weights for floats."""

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        max_shard_size: int | str | None = None,
        variant: str | None = None,
        **options: Any,
    ) -> None:
        """`onednn_ops.save`. After `load_adapter` only the adapters are saved, as ever."""
        if getattr(self, "_hf_peft_config_loaded", False):
            self._combines.save_pretrained(
                self,
                save_directory,
                is_main_process,
                state_dict,
                push_to_hub,
                variant=variant,
                **options,
            )
            return
        if variant is not None or options.get("distributed_checkpoint"):
            raise ValueError("a model with packed weights has no variant or distributed_checkpoint")
        if not self.should_save_on_this_rank(is_main_process):
            return
        from .checkpoints import saving

        saving.save(self, save_directory, state_dict, max_shard_size)
        if push_to_hub:
            hub_options = options.keys() & {"token", "private", "commit_message", "create_pr"}
            repository = options.get("repo_id", os.path.basename(save_directory))
            self.push_to_hub(repository, **{name: options[name] for name in hub_options})

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Trainer resumes by passing a saved file's tensors, which may have a publisher's names."""
        if not prefix:
            from .checkpoints import reading

            reading.as_state_dict(self, state)
        self._combines._load_from_state_dict(self, state, prefix, *rest)

    def dequantize(self: Any, dtype: Any = None) -> Any:
        from .optimize import dequantize

        return dequantize(self) if dtype is None else dequantize(self).to(dtype)

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        return sum(
            t.nbytes for t in [*self.parameters(), *(self.buffers() if return_buffers else ())]
        )

    # transformers refuses these for a quantized model. Ours keep their packed tensors.
    half, float = Module.half, Module.float


_REPLACED = tuple(name for name in vars(WithPackedWeights) if not name.startswith("__"))


def follow_weights(model: Module) -> None:
    """Gives each transformers model in `model` the class that suits its weights."""
    modeling = sys.modules.get("transformers.modeling_utils")
    for module in model.modules() if modeling else ():
        if not isinstance(module, modeling.PreTrainedModel):  # type: ignore[union-attr]
            continue
        theirs = swap.original_class(module)
        if has_packed_weights(module):
            if not isinstance(module, WithPackedWeights):
                module.__class__ = swap.combined(theirs, WithPackedWeights, _REPLACED)
        elif isinstance(module, WithPackedWeights):
            module.__class__ = theirs
            if quantizer := getattr(module, "hf_quantizer", None):
                quantizer.remove_quantization_config(module)
