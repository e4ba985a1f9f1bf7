"""What a policy knows before the first task."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._config.parameters import contains_tracer
from .play_order import PlayOrder

Number = Any
"""A Python float in `prepare`, and a scalar array in the other methods."""

_SCALAR_TYPES = (bool, int, float, type(None))


class Problem(eqx.Module):
    """All that a policy may know in advance.

    `d`, `r`, `K`, `fresh`, `cards`, `tau`, `arrivals` and `clusters` are static. The other fields
    are Python numbers in `prepare`, and traced scalars in every other method.

    Args:
        d: The dimension of actions and tasks.
        r: The dimension of the shared subspace.
        N: The number of rounds in a task. With `arrivals`, its mean.
        noise: The standard deviation of a reward.
        norm_min: The smallest ‖θ‖.
        norm_max: The largest ‖θ‖.
        K: The number of arms, or None for the unit ball.
        fresh: Whether the arms change from round to round.
        arms: The fixed arms [K, d]. The engines fill in each seed's arms after `prepare`.
        arm_norm: The root mean square norm of the arms. Fixed `arms` set it.
        task_scales: If tasks scatter around a random mean, the standard deviations of the mean's
            coordinates and of the tasks' coordinates around it.
        cards: Whether this is card sorting, where the observation is a card [4, 3] and the arms
            are the coordinate axes.
        tau: The number of tasks, if they are played in parallel or arrive at random.
        arrivals: Whether the tasks arrive at random.
        clusters: The number of distinct θ, if the tasks fall into clusters.
    """

    d: int = eqx.field(static=True)
    r: int = eqx.field(static=True)
    N: Number = eqx.field(converter=lambda N: float(N) if isinstance(N, int) else N)
    noise: Number = 1.0
    norm_min: Number = 1.0
    norm_max: Number = 1.0
    K: int | None = eqx.field(default=None, static=True, kw_only=True)
    fresh: bool = eqx.field(default=False, static=True, kw_only=True)
    arms: Float[Array, "K d"] | None = eqx.field(default=None, kw_only=True)
    arm_norm: Number = eqx.field(default=1.0, kw_only=True)
    task_scales: tuple[Number, Number] | None = eqx.field(default=None, kw_only=True)
    cards: bool = eqx.field(default=False, static=True, kw_only=True)
    tau: int | None = eqx.field(default=None, static=True, kw_only=True)
    arrivals: bool = eqx.field(default=False, static=True, kw_only=True)
    clusters: int | None = eqx.field(default=None, static=True, kw_only=True)

    def __post_init__(self) -> None:
        if self.arms is not None:
            object.__setattr__(self, "K", len(self.arms))
            object.__setattr__(self, "arm_norm", compute_rms_norm(self.arms))

    @property
    def _play_order(self) -> PlayOrder:
        if self.arrivals:
            return PlayOrder.ARRIVALS
        return PlayOrder.SEQUENCE if self.tau is None else PlayOrder.PARALLEL

    @property
    def _round_count(self) -> Number:
        """The number of rounds that an engine plays between `begin_task` and `end_task`."""
        return self.N * self.tau if self.arrivals else self.N

    @property
    def _reward_scale(self) -> Number:
        """The magnitude of a mean reward, in the units of the arms and of θ."""
        return self.norm_max * self.arm_norm


def get_problem(**fields: Any) -> Problem:
    """Return `Problem(**fields)`. A sweep asks for each cell's a dozen times, so it is cached."""
    is_concrete = all(type(value) in _SCALAR_TYPES for value in fields.values())
    return _get_cached_problem(**fields) if is_concrete else Problem(**fields)


@functools.lru_cache(maxsize=4096, typed=True)
def _get_cached_problem(**fields: Any) -> Problem:
    return Problem(**fields)


def compute_rms_norm(arms: Any) -> Number:
    """Return the root mean square norm of the rows of `arms`, or 1 if all are zero."""
    if contains_tracer(arms):
        frobenius_norm = jnp.linalg.norm(jnp.asarray(arms, float))
    else:
        frobenius_norm = np.linalg.norm(arms).item()
    return frobenius_norm / len(arms) ** 0.5 + (frobenius_norm == 0)
