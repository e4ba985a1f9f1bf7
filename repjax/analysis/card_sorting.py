"""A simulated policy's card sorts, trial by trial."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr

from ..engines import select_engine
from ..engines.base import RoundResult
from ..envs.wcst import RULES, WCST
from ..errors import InputError, SimulationError
from ..protocols import Policy
from ..simulation import Options
from ..simulation.machine import require_memory
from ..simulation.trajectory import record_trajectories


def trace_sorting(
    policy: Policy, env: WCST, *, seeds: int = 256, seed: int = 0, dtype: str = "float32"
) -> xr.Dataset:
    """Record each trial of a policy's card sorting, as `simulate` plays it.

    A clinical log continues past the sixth category, under the last rule. `clinical_scores` stops
    there, as the regret does.

    Args:
        policy: A policy that can play `env`.
        env: The card sorting environment.
        seeds: The number of independent replicates.
        seed: The root random seed.
        dtype: The precision of the computation, "float32" or "float64".

    Returns:
        A Dataset over `seed` and `round`, where rounds count from 1. `clinical_scores` accepts it.

        - `shape`, `number` and `colour` are the piles, from 1 to 4, that match the card under each
          rule.
        - `choice` is the chosen pile, `rule` the name of the active rule, and `correct` the reward.

    Raises:
        InputError: If `env` is not a `WCST`, `policy` cannot play it, another argument is invalid,
            or the result would not fit in memory.
        SimulationError: If an action is not a valid choice of pile.

    Examples:
        >>> from repjax.analysis import trace_sorting
        >>> from repjax.envs import WCST
        >>> from repjax.policies import Random
        >>> log = trace_sorting(Random(), WCST(), seeds=2)
        >>> list(log)
        ['shape', 'number', 'colour', 'choice', 'rule', 'correct']
    """
    if not isinstance(env, WCST):
        raise InputError(f"env = {env!r} does not sort cards. Pass a repjax.envs.WCST().")
    select_engine(policy, env, "rounds")  # Raises if the policy cannot play the environment.
    options = Options(seeds, seed, dtype=dtype)
    round_count = int(env.total_tasks)
    require_memory(128.0 * options.seeds * round_count, "The log", "Lower seeds or rounds.")
    task_numbers = range(1, round_count + 1)
    trajectories = record_trajectories(policy, env, _measure_round, task_numbers, options)
    # Each trial is a task of one round.
    trials = {name: values[:, :, 0] for name, values in trajectories.measurements.items()}
    is_invalid = np.isnan(trials["regret"])
    if is_invalid.any():
        replicate, round_index = np.argwhere(is_invalid)[0]
        raise SimulationError(
            f"{type(policy).__name__} chose no pile in replicate {replicate}, round "
            f"{round_index + 1}. Look for a NaN in the policy, or an action that is not a basis "
            "vector."
        )
    card = trials["card"]
    correct_pile = np.take_along_axis(card, trials["rule"][..., None], axis=-1)[..., 0]
    columns = {name: card[..., rule_index] + 1 for rule_index, name in enumerate(RULES)}
    columns["choice"] = trials["choice"] + 1
    columns["rule"] = np.array(RULES)[trials["rule"]]
    columns["correct"] = correct_pile == trials["choice"]
    return xr.Dataset(
        {name: (("seed", "round"), values) for name, values in columns.items()},
        {"seed": np.arange(options.seeds), "round": np.arange(round_count) + 1},
    )


def _measure_round(
    policy: Policy, env_state: Any, previous_state: Any, outcome: RoundResult
) -> dict[str, Any]:
    return {
        "card": env_state.card,
        "choice": jnp.argmax(outcome.action).astype("int32"),
        "rule": env_state.rule,
        "regret": outcome.info.regret,
    }
