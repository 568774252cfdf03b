"""Importing this module makes PEFT use `moe`'s adapters, and merge into float weights.

`optimize` and `load` do the same, once PEFT or transformers has been imported.
"""

from .._models import peft_layers as _peft_layers  # noqa: F401
