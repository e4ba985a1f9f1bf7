"""Monte Carlo rollouts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer
from ..errors import InputError
from ..linalg import add_compensated
from .inputs import as_array, as_count, as_discount
from .mdp import PreparedMDP, TabularMDP, check_mdp, resolve_horizon
from .policy_tables import (
    as_policy_table,
    get_table_horizon,
    is_stochastic,
    reject_forbidden_actions,
    to_action_probabilities,
)


class History(NamedTuple):
    """An episode up to the current step. Future states and actions are −1, and future rewards 0."""

    step: Int[Array, ""]
    state: Int[Array, ""]
    """The current state, `states[step]`."""
    states: Int[Array, " H+1"]
    actions: Int[Array, " H"]
    rewards: Float[Array, " H"]


class Episodes(NamedTuple):
    """The result of `sample_episodes`."""

    states: Int[Array, "episodes H+1"]
    actions: Int[Array, "episodes H"]
    rewards: Float[Array, "episodes H"]
    returns: Float[Array, " episodes"]
    """Σ γʰ rₕ, with h from 0."""


class _EpisodeCarry(NamedTuple):
    history: History
    discounted_return: Float[Array, ""]
    compensation: Float[Array, ""]


def sample_episodes(
    mdp: TabularMDP,
    policy: Any,
    key: PRNGKeyArray,
    episodes: int,
    *,
    horizon: int | None = None,
    discount: ArrayLike = 1.0,
) -> Episodes:
    """Sample episodes of a policy, from the start distribution.

    Episode i depends only on `key` and i. Not differentiable.

    Args:
        mdp: An MDP with S states and A actions.
        policy: A table, as for `evaluate_policy`, or a JAX function from a History to an integer
            action or float probabilities [A]. The history has `step`, `state`, `states` [H + 1],
            `actions` [H] and `rewards` [H]; future entries are −1, or 0 for a reward. A function
            is compiled on every call, so put repeated calls inside your own `jit`.
        key: One PRNG key.
        episodes: The number of episodes. Static.
        horizon: The number of steps H. Static. Required unless `mdp` or `policy` depends on the
            step. Truncating a discounted episode at H steps omits the fraction γᴴ of the weight.
        discount: The scalar γ, from 0 to 1.

    Returns:
        A named tuple of `states` [episodes, H + 1], `actions` [episodes, H], `rewards`
        [episodes, H] and the discounted `returns` [episodes].

    Raises:
        InputError: If the horizon is missing or inconsistent, a concrete argument is invalid, or
            `policy` takes an invalid or forbidden action on concrete input.
    """
    check_mdp(mdp)
    _check_key(key)
    episode_count = as_count("episodes", episodes)
    gamma = as_discount(discount, is_infinite_horizon=False).gamma
    table = None if callable(policy) else as_policy_table(policy, mdp)
    policy_horizon = None if table is None else get_table_horizon(table)
    horizon = resolve_horizon(horizon, mdp=mdp.horizon, policy=policy_horizon)
    if horizon is None:
        raise InputError(
            "horizon is missing, and an episode must end. Pass one; with a discount, 10/(1 − γ) "
            "steps omit less than 0.005 % of the weight."
        )
    if table is not None:
        reject_forbidden_actions(table, mdp)
        return _sample_with_table(mdp, table, key, gamma, episode_count, horizon)
    # Retrace on each call, since a cache would miss a change in what `policy` closes over.
    sample_fn = jax.jit(partial(_sample_with_function, policy, episode_count, horizon))
    samples = sample_fn(mdp, key, gamma)
    if not contains_tracer(samples):
        for episode, step in np.argwhere(np.asarray(samples.actions) < 0)[:1]:
            raise InputError(
                f"policy returned an invalid value at step {step} of episode {episode}, in state "
                f"{samples.states[episode, step]}. Return an allowed action from 0 to "
                f"{mdp.R.shape[-1] - 1}, or probabilities that sum to 1."
            )
    return samples


def compute_interval_starts(probabilities: Float[Array, "*rows n"]) -> Float[Array, "*rows n"]:
    """Return the start of each outcome's subinterval of [0, 1).

    An outcome of probability 0 gets inf, so that rounding cannot select it.
    """
    zeros = jnp.zeros_like(probabilities[..., :1])
    starts = jnp.concatenate([zeros, jnp.cumsum(probabilities[..., :-1], axis=-1)], -1)
    return jnp.where(probabilities > 0, starts, jnp.inf)


def select_outcome(
    interval_starts: Float[Array, " n"], uniform_sample: Float[Array, ""]
) -> Int[Array, ""]:
    """Return the outcome whose interval contains `uniform_sample`, or −1 for NaN probabilities."""
    is_candidate = interval_starts <= uniform_sample
    return jnp.where(is_candidate, jnp.arange(interval_starts.size, dtype="int32"), -1).max()


@partial(jax.jit, static_argnames=("episode_count", "horizon"))
def _sample_with_table(
    mdp: TabularMDP, table: Array, key: PRNGKeyArray, gamma: Array, episode_count: int, horizon: int
) -> Episodes:
    probabilities = to_action_probabilities(table, mdp.R.shape[-1])
    probabilities = jnp.where(jnp.isfinite(probabilities).all(), probabilities, jnp.nan)

    def get_probabilities(history: History) -> Array:
        if probabilities.ndim == 3:
            return probabilities[history.step, history.state]
        return probabilities[history.state]

    return _sample_with_function(get_probabilities, episode_count, horizon, mdp, key, gamma)


def _sample_with_function(
    policy: Callable[[History], Any],
    episode_count: int,
    horizon: int,
    mdp: TabularMDP,
    key: PRNGKeyArray,
    gamma: Float[Array, ""],
) -> Episodes:
    model = PreparedMDP.from_mdp(mdp)
    A = model.R.shape[-1]
    # From here on, `model.P` holds interval starts and not probabilities.
    model = model._replace(P=compute_interval_starts(model.P / model.row_sums[..., None]))

    def sample_step(
        carry: _EpisodeCarry, inputs: tuple[Array, Array]
    ) -> tuple[_EpisodeCarry, None]:
        h, uniform_samples = inputs
        history = carry.history
        state = history.state
        step_model = model.select_step(h)
        policy_output = _as_policy_output(policy(history._replace(step=h)), A)
        action_starts = compute_interval_starts(to_action_probabilities(policy_output, A))
        action = select_outcome(action_starts, uniform_samples[0])
        is_valid = (state >= 0) & (action >= 0) & (step_model.R[state, action] > -jnp.inf)
        reward = jnp.where(is_valid, step_model.R[state, action], jnp.nan)
        next_state = select_outcome(step_model.P[state, action], uniform_samples[1])
        next_state = jnp.where(is_valid, next_state, -1)
        history = history._replace(
            state=next_state,
            states=history.states.at[h + 1].set(next_state),
            actions=history.actions.at[h].set(jnp.where(is_valid, action, -1)),
            rewards=history.rewards.at[h].set(reward),
        )
        discounted_return, compensation = add_compensated(
            carry.discounted_return, carry.compensation, gamma**h * reward
        )
        return _EpisodeCarry(history, discounted_return, compensation), None

    def sample_episode(episode_index: Int[Array, ""]) -> Episodes:
        episode_key = jax.random.fold_in(key, episode_index)
        uniform_samples = jax.random.uniform(episode_key, (horizon + 1, 2))
        initial_state = select_outcome(compute_interval_starts(model.start), uniform_samples[0, 0])
        initial_state = jnp.where(model.is_valid & jnp.isfinite(gamma), initial_state, -1)
        padding = jnp.full(horizon, -1, "int32")
        initial_history = History(
            step=jnp.int32(0),
            state=initial_state,
            states=jnp.append(initial_state, padding),
            actions=padding,
            rewards=jnp.zeros(horizon),
        )
        inputs = (jnp.arange(horizon, dtype="int32"), uniform_samples[1:])
        initial_carry = _EpisodeCarry(initial_history, jnp.zeros(()), jnp.zeros(()))
        carry, _ = lax.scan(sample_step, initial_carry, inputs)
        history = carry.history
        return Episodes(history.states, history.actions, history.rewards, carry.discounted_return)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(sample_episode)(jnp.arange(episode_count, dtype="uint32"))


def _check_key(key: Any) -> None:
    is_typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    is_raw = getattr(key, "dtype", None) == "uint32"
    if not (is_typed or is_raw) or key.shape != (() if is_typed else (2,)):
        raise InputError("key must be one PRNG key, such as jax.random.key(0).")


def _as_policy_output(value: Any, A: int) -> Array:
    output = jnp.asarray(as_array("The return value of policy", value))
    expected_shape = (A,) if is_stochastic(output) else ()
    if output.shape != expected_shape:
        raise InputError(
            f"policy returned shape {output.shape} and type {output.dtype}. Return one integer "
            f"action, or float probabilities of shape ({A},)."
        )
    return output
