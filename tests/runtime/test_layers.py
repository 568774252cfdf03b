"""The package's parts import one another in one direction."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import onednn_ops

PACKAGE = Path(onednn_ops.__file__).parent


def test_imports_point_down():
    needs = defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                names = [node.module] if node.module else [alias.name for alias in node.names]
                needs[parts[0]] |= {name.split(".")[0] for name in names} - {parts[0]}
    order = list(TopologicalSorter(needs).static_order())  # raises on a cycle
    layers = ["_build", "_backends", "_ops", "nn", "integrations", "_cli"]
    assert [part for part in order if part in layers] == layers
