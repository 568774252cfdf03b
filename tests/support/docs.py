"""Runs a page's Python examples, one after another in one namespace."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    path = DOCS / page
    namespace = {"__name__": path.stem}
    for block in re.findall(r"^```python\n(.*?)^```", path.read_text(), re.M | re.S):
        exec(compile(block, str(path), "exec"), namespace)
    return namespace
