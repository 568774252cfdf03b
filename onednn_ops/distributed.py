"""Expert parallelism, on `torch.distributed` alone."""

from ._distributed.sharding import shard_experts

__all__ = ["shard_experts"]
