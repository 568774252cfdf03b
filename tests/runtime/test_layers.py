"""The package's parts import one another in one direction, and no test imports another."""

import ast
import re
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
    layers = ["_core", "_runtime", "_backends", "_ops", "nn", "_models", "integrations", "_cli"]
    assert [part for part in order if part in layers] == layers


def test_torchs_private_names_are_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._(?!_)|^from torch\S* import _", re.MULTILINE)
    # The commands time torch's own operators, under the names that its older releases have.
    sources = [path for path in PACKAGE.rglob("*.py") if "_cli" not in path.parts]
    assert [p.name for p in sources if private.search(p.read_text())] == ["torch_private.py"]


def test_no_test_imports_another():
    sources = list(Path(__file__).parents[1].rglob("*.py"))
    assert len(sources) > 50
    assert not [p for p in sources if re.search(r"^\s*(from|import) test_", p.read_text(), re.M)]
