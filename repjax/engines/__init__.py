"""The engines, and the pure function that runs one of them for one seed."""

from .run import Rollout, rollout, run_replicate
from .selection import select_engine

__all__ = ["Rollout", "rollout", "run_replicate", "select_engine"]
