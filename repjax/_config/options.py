"""The options of a run that are independent of the policy and the environment."""

import dataclasses
from typing import Any

import jax

from ..errors import as_choice, as_integer

ENGINES = ("auto", "tasks", "rounds")
MAX_SEEDS = 10**7
MAX_SEED = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class Options:
    seeds: int = 1024
    seed: int = 0
    engine: str = "auto"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", as_integer("seeds", self.seeds, 1, MAX_SEEDS))
        object.__setattr__(self, "seed", as_integer("seed", self.seed, 0, MAX_SEED))
        as_choice("engine", self.engine, ENGINES)
        as_choice("dtype", self.dtype, ("float32", "float64"))

    def use_precision(self) -> Any:
        """Return a context manager that sets the precision to `dtype`, for this thread only."""
        return jax.enable_x64(self.dtype == "float64")
