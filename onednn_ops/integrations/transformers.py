"""Importing this module registers `experts_implementation="onednn_ops"` with transformers.

Pass that to `from_pretrained`, or call `model.set_experts_implementation("onednn_ops")`.
"""

from . import _transformers_experts, _transformers_version

__all__: list[str] = []


def _register() -> None:
    _transformers_version.require_transformers(__name__)
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(_transformers_experts.NAME, _transformers_experts.forward)


_register()
