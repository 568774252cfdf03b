"""What each process of test_distributed.py runs. Each also works out one process's results."""

from . import data_parallel, exchange, expert_parallel
from .common import SCENARIOS

__all__ = ["SCENARIOS", "data_parallel", "exchange", "expert_parallel"]
