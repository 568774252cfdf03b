"""`torch.compile(backend="onednn_ops")`, which torch finds through the package's entry point.

It rewrites Dynamo's graph, in which autograd has not yet run, so one rewrite serves inference and
training.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .._core import torch_private
from .._runtime.compile_cache import tag_compile_cache
from .rewrites import rewrite


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    inductor = torch_private.inductor(mode, options)
    rewrite(module)
    tag_compile_cache()
    return inductor(module, example_inputs)
