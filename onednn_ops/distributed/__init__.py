"""Expert parallelism, on `torch.distributed` alone."""

from ._sharding import shard_experts

__all__ = ["shard_experts"]
