"""Replaces torch's linear, prelu and grouped_mm with our operators, where they mean the same."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._core import torch_private
from .epilogue import find_epilogue
from .nodes import arguments_of, is_written, name_of, suit_our_kernels, value_of

_OURS = torch.ops.onednn_ops
# The start of a torch.func transform or of forward mode, which our gradients do not serve.
_TRANSFORMS = ("_increment_nesting", "_enter_dual_level")


def _replace(chain: Sequence[Node], operator: Any, *args: Node, **kwargs: Any) -> Node:
    last = chain[-1]
    with last.graph.inserting_before(last):
        node = last.graph.call_function(operator.default, args, kwargs)
    last.replace_all_uses_with(node, propagate_meta=True)
    for replaced in reversed(chain):
        last.graph.erase_node(replaced)
    return node


def _fuse_linear(node: Node, x: Node, weight: Node, bias: Node | None) -> None:
    biases = [] if bias is None else [bias]
    if not suit_our_kernels(node, x, weight, *biases) or value_of(weight).dim() != 2:
        return
    # Our backward pass holds every operand. torch's holds one only for the other's gradient.
    pairs = (x, weight), (weight, x)
    free = [*biases, *(one for one, other in pairs if not value_of(other).requires_grad)]
    if value_of(node).requires_grad and any(map(is_written, free)):
        return
    chain, options = find_epilogue(node, bias is not None)
    options = {"bias": bias, **options, "out_dtype": value_of(chain[-1]).dtype}
    _replace(chain, _OURS.linear, x, weight, **options)


def _stock_linear(node: Node) -> None:
    if arguments := arguments_of(node, "input", "weight", bias=None):
        _fuse_linear(node, arguments["input"], arguments["weight"], arguments["bias"])


def _our_linear(node: Node) -> None:
    """One without an epilogue, as `nn.Linear` calls it, can take that which follows."""
    defaults = dict.fromkeys(["residual", "activation", "alpha", "beta", "out_dtype"])
    defaults |= {"residual_scale": 1.0}
    arguments = arguments_of(node, "x", "weight", bias=None, **defaults)
    if arguments and all(arguments[name] == default for name, default in defaults.items()):
        _fuse_linear(node, arguments["x"], arguments["weight"], arguments["bias"])


def _prelu(node: Node) -> None:
    arguments = arguments_of(node, "input", "weight")
    if arguments and suit_our_kernels(node, *arguments.values()):
        _replace([node], _OURS.prelu, arguments["input"], arguments["weight"])


def _grouped_mm(node: Node) -> None:
    arguments = arguments_of(node, "input", "weight", offs=None, bias=None, out_dtype=None)
    if arguments is None:
        return
    a, b = arguments.pop("input"), arguments.pop("weight")
    autocast = torch_private.autocast_nodes()
    if not (autocast and suit_our_kernels(node, a, b)):
        return
    node, graph = _replace([node], _OURS.grouped_mm, a, b, **arguments), node.graph
    # Ours follows autocast, and torch's does not.
    with graph.inserting_before(node):
        device = value_of(node).device.type
        mode = graph.call_function(autocast[0], (device, None, False, None))
    with graph.inserting_after(node):
        graph.call_function(autocast[1], (mode,))


_REWRITES: dict[str, Callable[[Node], None]] = {
    "linear": _stock_linear,
    "onednn_ops::linear": _our_linear,
    "prelu": _prelu,
    "_grouped_mm": _grouped_mm,
    # What transformers calls in its place, for the types that torch cannot trace.
    "transformers::grouped_mm_fallback": _grouped_mm,
}


def _with_checkpointed(module: GraphModule) -> Iterator[GraphModule]:
    """Other subgraphs, such as flex_attention's, may hold only what their operator can lower."""
    yield module
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            yield from _with_checkpointed(getattr(module, node.args[0].target))


def rewrite(module: GraphModule) -> None:
    parts = list(_with_checkpointed(module))
    targets = (node.target for part in parts for node in part.graph.nodes)
    if any(getattr(target, "__name__", "").endswith(_TRANSFORMS) for target in targets):
        return
    for part in parts:
        # Last first: of two products that are added, the later takes the sum, so neither moves.
        for node in reversed(list(part.graph.nodes)):
            if change := _REWRITES.get(name_of(node)):
                change(node)
        part.graph.lint()
        part.recompile()
