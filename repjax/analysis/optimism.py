"""The terms of LinUCB's regret analysis, measured in each round."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array

from ..engines.base import RoundResult
from ..errors import InputError, SimulationError
from ..linalg import least_squares
from ..policies import LinUCB
from ..policies.regression import State
from ..protocols import LinearEnvironment, LinearState
from ..simulation import Options
from ..simulation.machine import require_memory
from ..simulation.trajectory import record_trajectories


def trace_linucb(
    policy: LinUCB,
    env: LinearEnvironment,
    *,
    seeds: int = 256,
    seed: int = 0,
    dtype: str = "float32",
) -> xr.Dataset:
    """Record the terms of LinUCB's regret analysis in each round of the first task.

    The rounds are those that `simulate` plays with the same `seed` and `dtype`.

    Args:
        policy: A `LinUCB` with the default `prior`, `belief` and `lazy`.
        env: A linear environment.
        seeds: The number of independent replicates.
        seed: The root random seed.
        dtype: The precision of the computation, "float32" or "float64".

    Returns:
        A Dataset over `seed` and `round`, where rounds count from 1.

        - `regret` and `bonus` are not cumulative. While θ is `covered`, regret ≤ 2·bonus.
        - `covered` is whether θ lay in the confidence set when the action was chosen.
        - `potential` is Σ‖x_t‖² in the norm of V_t⁻¹, with V_t including x_t. It is at most
          `log_det`, which is ln(det V_t / det V_0).

    Raises:
        InputError: If `policy` or `env` is not as described, another argument is invalid, or the
            result would not fit in memory.
        SimulationError: If the regret is NaN.
    """
    if not (isinstance(policy, LinUCB) and isinstance(env, LinearEnvironment)):
        raise InputError("trace_linucb takes a LinUCB and then a linear environment.")
    if policy.prior is not None or policy.lazy is not None or not policy.belief._is_exact:
        raise InputError(
            "trace_linucb follows the plain algorithm. Leave prior and lazy out, and belief too."
        )
    if policy._get_capabilities().can_stop:
        raise InputError("trace_linucb follows all N rounds. Pass a policy without should_stop.")
    options = Options(seeds, seed, dtype=dtype)
    round_count = int(env.N)
    require_memory(64.0 * options.seeds * round_count, "The result", "Lower seeds or N.")
    trajectories = record_trajectories(policy, env, _measure_round, [1], options).measurements
    series = {name: values[:, 0] for name, values in trajectories.items()}
    series["potential"] = series["potential"].cumsum(axis=1)
    variables = {name: (("seed", "round"), values) for name, values in series.items()}
    coords = {"seed": np.arange(options.seeds), "round": np.arange(round_count) + 1}
    trajectory = xr.Dataset(variables, coords)
    if trajectory.regret.isnull().any():
        raise SimulationError("LinUCB has regret NaN. Look for a NaN in the environment.")
    return trajectory


def _measure_round(
    policy: Any, env_state: LinearState, previous_state: State, outcome: RoundResult
) -> dict[str, Array]:
    mean, covariance_root = policy.posterior(previous_state)
    whitened_error = least_squares(covariance_root, env_state.theta - mean)
    distance = jnp.linalg.norm(whitened_error) * policy.belief.noise
    return {
        "regret": outcome.info.regret,
        "bonus": policy.bonus(previous_state, outcome.action),
        "covered": distance <= policy.radius(previous_state),
        "potential": policy._compute_width(outcome.policy_state, outcome.action) ** 2,
        "log_det": outcome.policy_state.belief.information,
    }
