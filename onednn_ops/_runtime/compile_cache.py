"""Keeps torch.compile's cache on disk from serving the graphs of another release."""

import functools
import hashlib
from pathlib import Path

from torch.compiler import config


@functools.cache
def _digest_of_sources() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]


def tag_compile_cache() -> None:
    """The cache's key has a graph's public operators, and its entry the private ones they called.

    Call this while tracing, since the tag belongs to a thread, and users may set it too.
    """
    tag = f"onednn_ops-{_digest_of_sources()}"
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag
