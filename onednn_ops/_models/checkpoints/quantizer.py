"""Our quantizer for transformers' loader. Importing this registers it."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._runtime.buffers import aligned
from ...nn._packed_weight import PackedWeight
from .. import pretrained, swap
from ..offloading.tensors import room_for
from ..optimize import join_peft, report
from ..policy import Decision, Policy, Weights
from . import compressed_tensors, files, manifest, models, schemes
from .places import Places
from .reading import Reading

_SKIPPED, _READ = "onednn_ops skips this", "onednn_ops reads "


@auto.register_quantization_config(manifest.NAME)
class OnednnOpsConfig(QuantizationConfigMixin):
    """`from_pretrained`'s `quantization_config`, with `onednn_ops.optimize`'s arguments.

    Each weight is quantized as it is read, on its device.
    """

    files: list[str]  # from `load`, which opens them itself
    # From `load` too. Given each tensor's size, the card, and the modules that stay off it.
    choose_placement: Callable[[Any, Callable[[Tensor], int]], tuple[torch.device, list[str]]]

    def __init__(
        self, weights: Weights, *, block: Sequence[int] | None = None, skip: Sequence[str] = ()
    ) -> None:
        policy = Policy(weights, block, skip)
        self.quant_method = manifest.NAME
        self.weights, self.block, self.skip = policy.weights, policy.block, policy.skip
        self.stored: dict[str, Any] | None = None  # the checkpoint's own settings

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """From `to_dict`, or from a checkpoint's settings."""
        if "weights" in config_dict:
            config = cls(
                config_dict["weights"],
                block=config_dict.get("block"),
                skip=config_dict.get("skip", ()),
            )
            config.stored = config_dict.get("stored")
        else:
            config = cls(None)
            config.stored = config_dict
        return (config, kwargs) if return_unused_kwargs else config


def _claim_our_compressed_tensors() -> None:
    """Ours have that quant_method for others' sake. The rest stay with transformers' quantizer."""
    stock = auto.AUTO_QUANTIZATION_CONFIG_MAPPING[compressed_tensors.METHOD]

    class Either(stock):  # type: ignore[misc, valid-type]
        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            reader = OnednnOpsConfig if manifest.NAME in config_dict else stock
            return reader.from_dict(config_dict, *args, **kwargs)

    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[compressed_tensors.METHOD] = Either


class _Hide(loading.WeightRenaming):
    """Takes the tensors that we read out of the reach of the family's own conversions."""

    def __init__(self, names: dict[str, str]) -> None:
        super().__init__(_SKIPPED, _SKIPPED)
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.names.get(source_key, source_key), None


class _Read(loading.WeightConverter):
    """Gives transformers a parameter from our reader, in place of its tensors."""

    def __init__(self, targets: list[str], quantizer: "OnednnOpsQuantizer") -> None:
        super().__init__(_READ, _READ, [_Quantize(quantizer)])
        self.targets, self.quantizer = targets, quantizer

    def __deepcopy__(self, memo: Any) -> "_Read":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        found = re.search(rf"{_READ}(\d+)", source_key)
        return (
            (self.targets[int(found[1])], self.source_patterns[0]) if found else (source_key, None)
        )

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        return self.quantizer.read(layer_name)


class _Quantize(loading.ConversionOps):
    """For a weight that transformers has read itself."""

    def __init__(self, quantizer: "OnednnOpsQuantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, Tensor]:
        tensors = {name: t[0] if isinstance(t, list) else t for name, t in input_dict.items()}
        return {name: self.quantizer.packed(name, tensor) for name, tensor in tensors.items()}


@auto.register_quantizer(manifest.NAME)
class OnednnOpsQuantizer(HfQuantizer):
    # Biases and norms train. As this is also true, Trainer does not insist on adapters.
    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, quantization_config: OnednnOpsConfig, **options: Any) -> None:
        # So transformers reads nothing ahead of need, and nothing at all of what we read.
        super().__init__(quantization_config, **options | {"pre_quantized": False})
        self._device_map: Any = None
        self._reading: Reading | None = None
        self._manifest: manifest.Manifest | None = None
        self._to_quantize: dict[str, Decision] = {}
        self._open_files = ExitStack()

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        self._device_map = device_map  # transformers calls this again once it has resolved "auto"

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        config: Any = self.quantization_config
        paths = config.__dict__.pop("files", checkpoint_files)
        self._choose_placement = config.__dict__.pop("choose_placement", None)
        self._model, self._paths = model, [Path(path) for path in paths or ()]

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        config, model = self.quantization_config, self._model
        self._policy = Policy(config.weights, config.block, config.skip)
        self._decisions = self._policy.decide(model)
        for name, decision in self._decisions.items():
            for weight in decision.kind.weights if decision.format else ():
                self._to_quantize[f"{name}.{weight}"] = decision
        if self._paths and all(path.suffix == ".safetensors" for path in self._paths):
            self._reading = self._plan(weight_conversions)
        elif config.stored is not None:
            raise ValueError(
                "quantized weights can be read only from a checkpoint's safetensors files"
            )
        self._swap_modules()
        if self._choose_placement:
            self._place()
        if self._reading is None:
            return weight_conversions

        readers, hidden = self._reading.readers, dict.fromkeys(self._reading.ignored, _SKIPPED)
        for index, reader in enumerate(readers.values()):
            hidden |= dict.fromkeys(reader.names, f"{_READ}{index}")
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _SKIPPED}
        self._conversions = weight_conversions
        return [_Hide(hidden), _Read(list(readers), self), *weight_conversions]

    def _plan(self, conversions: list[Any]) -> Reading:
        stored = self.quantization_config.stored
        tensors = files.Tensors(self._paths, self._open_files)
        self._manifest = own = manifest.read(tensors)
        if stored and stored.get(manifest.NAME) != (own and own.id):
            raise tensors.error(f"it and {files.CONFIG} come from different saves")
        is_compressed = bool(
            own and stored and stored.get("quant_method") == compressed_tensors.METHOD
        )
        # Our other checkpoints have the modules' own names, which a publisher's rule may change.
        reading = Reading(
            self._model,
            tensors,
            Places(self._model, [] if own and not is_compressed else conversions),
        )
        if own and is_compressed:
            scheme = schemes.scheme_for(stored)
            reading.add_scheme(
                scheme._replace(hints=scheme.hints._replace(tensor_scales=own.tensor_scales))
            )
        elif own:
            reading.add_own_layout()
        elif stored:
            reading.add_scheme(schemes.scheme_for(stored))
        for target, reader in reading.readers.items():
            if reader.bytes_each is not None:
                self._to_quantize.pop(target, None)
        reading.add_floats(self._to_quantize)
        # Unless another type was asked for, each tensor of ours comes back in its own.
        saved_as = own and files.read_json(tensors.folder / files.CONFIG).get("dtype")
        self._keeps_types = bool(own) and f"torch.{saved_as}" == str(self._model.config.dtype)
        return reading

    def _stays_packed(self, name: str) -> bool:
        reader = self._reading and self._reading.readers.get(name)
        return bool(reader and reader.bytes_each is not None)

    def _swap_modules(self) -> None:
        """Before accelerate wraps their forward methods."""
        prefix, listed = f"{self._model.base_model_prefix}.", None  # it may be another task's model
        if self._manifest and self._manifest.optimized is not None and self._policy.weights is None:
            listed = {name.removeprefix(prefix) for name in self._manifest.optimized}
        for name, decision in self._decisions.items():
            weights = [f"{name}.{weight}" for weight in decision.kind.weights]
            if any(map(self._stays_packed, weights)):
                self._decisions[name] = Decision(decision.kind, reason="it is stored packed")
                swap.swap(self._model.get_submodule(name), decision.kind, quantized=True)
            elif decision.swaps and (listed is None or name.removeprefix(prefix) in listed):
                swap.swap(self._model.get_submodule(name), decision.kind, bool(decision.format))

    def _place(self) -> None:
        """transformers is not told, since it would hand two devices to accelerate's hooks."""
        model = self._model
        sizes = {
            id(p): 0 if name in model.all_tied_weights_keys else self._room_for(name, p)
            for name, p in model.named_parameters()
        }
        card, streamed = self._choose_placement(model, lambda t: sizes.get(id(t), room_for(t)))
        self._device_map = {"": card} | dict.fromkeys(streamed, "cpu")

    def _room_for(self, name: str, like: Tensor) -> int:
        size = self.param_element_size(self._model, name, like) * like.numel()
        return aligned(math.ceil(size))

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._reading and self._stays_packed(param_name):
            return self._reading.readers[param_name].bytes_each or 0
        if (decision := self._to_quantize.get(param_name)) and decision.format and param.numel():
            meta = torch.empty(param.shape, device="meta")
            return decision.kind.pack(meta, decision.format, decision.block).nbytes / param.numel()
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Quantize(self)

    def _device_of(self, name: str) -> Any:
        return get_device(self._device_map or {"": "cpu"}, name)

    def _as_parameter(self, name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, PackedWeight):
            return tensor
        if hasattr(self._model.get_parameter(name), "device_mesh"):
            raise ValueError(
                f"{name} cannot be packed while it is loaded in shards: shard it afterwards"
            )
        # accelerate writes only plain tensors to a disk.
        return (
            tensor.plain() if self._device_of(name) == "disk" else torch.nn.Parameter(tensor, False)
        )

    def packed(self, name: str, tensor: Tensor) -> Tensor:
        if (decision := self._to_quantize.get(name)) and decision.format:
            wanted = self._model.get_parameter(name).shape
            if tensor.shape != wanted:
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}, but the model needs {list(wanted)}"
                )
            return self._as_parameter(
                name, decision.kind.pack(tensor, decision.format, decision.block)
            )
        return tensor

    def read(self, name: str) -> dict[str, Tensor]:
        assert self._reading
        state, device = self._reading.places.state, self._device_of(name)
        dtype = None if self._keeps_types else models.dtype_for(self._model, name, state[name])
        tensor = self._as_parameter(
            name, self._reading.readers[name].read("cpu" if device == "disk" else device, dtype)
        )
        own_ties = self._manifest.tied.items() if self._manifest else ()
        ties = [tied for tied, source in own_ties if source == name and tied in state]
        ties = [tied for tied in ties if tied not in self._model.all_tied_weights_keys]
        if ties and not isinstance(tensor, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor)
        return dict.fromkeys([name, *ties], tensor)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._open_files.close()
        if self._reading:
            self._reading.check_shapes()
            self._reading.readers.clear()  # their cycle would keep a deleted model's memory
            model._weight_conversions = (
                None if self._manifest else [c for c in self._conversions if c.was_used()]
            )
            model._keys_to_ignore_on_load_unexpected.discard(_SKIPPED)
        types = self._manifest.buffers if self._manifest and self._keeps_types else {}
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if name in types:
                setattr(*models.owner_of(model, name), buffer.to(types[name]))
        report(model, self._policy, self._decisions)
        pretrained.follow_weights(model)
        join_peft()
        if not pretrained.has_packed_weights(model):
            self.remove_quantization_config(model)
        # The model keeps its quantizer, and may be copied or pickled.
        self.__dict__ = {"quantization_config": self.quantization_config, "pre_quantized": True}
        self._reading, self._to_quantize = None, {}
        return model


_claim_our_compressed_tensors()
