"""Importing this module registers our experts and our quantizer with transformers.

Pass `experts_implementation="onednn_ops"` or `quantization_config=OnednnOpsConfig("int4")` to
`from_pretrained`, which then also reads the packed weights that we save.
"""

from .._models import transformers_experts
from .._models.transformers_version import require_transformers

require_transformers(__name__)

from transformers.integrations.moe import ExpertsInterface  # noqa: E402

from .._models.checkpoints.quantizer import OnednnOpsConfig  # noqa: E402

__all__ = ["OnednnOpsConfig"]

ExpertsInterface.register(transformers_experts.NAME, transformers_experts.forward)
