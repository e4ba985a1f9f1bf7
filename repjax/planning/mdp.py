"""The tabular MDP, and its Bellman backup."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from .._config.parameters import contains_tracer
from ..errors import InputError
from .inputs import (
    PROBABILITY_SUM_TOLERANCE,
    as_count,
    as_distributions,
    as_floats,
    compute_probability_sums,
)
from .precision import round_to_current_precision


class TabularMDP(eqx.Module):
    """A Markov decision process with S states and A actions.

    Steps, states and actions count from 0. P, R or both may have a leading axis h, for the steps of
    a finite horizon H. That axis is never a batch: use `vmap` for many MDPs. Floats take JAX's
    current precision, and probabilities whose sum is within 10⁻⁵ of 1 are rescaled. It is a pytree,
    and construction is differentiable in all three arrays.

    Args:
        P: The transition probabilities P[s, a, s'], shape [S, A, S] or [H, S, A, S].
        R: The rewards R[s, a], shape [S, A] or [H, S, A]. A reward of −inf forbids an action, and
            each state needs an allowed one. For rewards R[s, a, s'], pass `(P * R).sum(-1)`: three
            axes always mean R[h, s, a].
        start: The distribution of the initial state, shape [S]. Uniform by default.

    Raises:
        InputError: If the shapes are inconsistent, or if concrete input has an invalid
            distribution, a reward of NaN or +inf, or a state without an allowed action.

    Examples:
        >>> from repjax.planning import TabularMDP
        >>> mdp = TabularMDP(P=[[[1, 0], [0.5, 0.5]], [[0, 1], [1, 0]]], R=[[1, 0], [2, 0]])
        >>> mdp.start.tolist(), mdp.horizon
        ([0.5, 0.5], None)
    """

    P: Float[Array, "*H S A S"]
    R: Float[Array, "*H S A"]
    start: Float[Array, " S"]

    def __init__(self, P: Any, R: Any, start: Any = None) -> None:
        P = as_floats("P", P)
        R = as_floats("R", R, allow_negative_infinity=True)
        start = None if start is None else as_floats("start", start)
        _check_shapes(P, R, start)
        S = P.shape[-1]
        self.P = as_distributions("P", P, ("step", "state", "action"))
        if not contains_tracer(R):
            for *_, state in np.argwhere(np.isinf(R).all(axis=-1))[:1]:
                raise InputError(f"R is -inf for every action of state {state}. Allow one.")
        self.R = round_to_current_precision(R)
        self.start = as_distributions("start", np.full(S, 1 / S) if start is None else start, ())

    @property
    def horizon(self) -> int | None:
        """The length of the axis h, or None if nothing depends on the step."""
        if self.P.ndim == 4:
            return len(self.P)
        return len(self.R) if self.R.ndim == 3 else None


class PreparedMDP(NamedTuple):
    """An MDP's arrays, with the row sums and the validity flag that the solvers need."""

    P: Float[Array, "*H S A S"]
    R: Float[Array, "*H S A"]
    row_sums: Float[Array, "*H S A"]
    """The sums of P's rows. Dividing by them keeps rounding error from acting as a discount."""
    start: Float[Array, " S"]
    is_valid: Bool[Array, ""]

    @classmethod
    def from_mdp(cls, mdp: TabularMDP) -> "PreparedMDP":
        P = jnp.asarray(mdp.P, float)
        R = jnp.asarray(mdp.R, float)
        start = jnp.asarray(mdp.start, float)
        row_sums = _compute_expectation(P, jnp.ones_like(start))
        start = start / compute_probability_sums(start)
        is_nonnegative = P.ravel().min() >= 0
        is_normalized = (jnp.abs(row_sums - 1) <= PROBABILITY_SUM_TOLERANCE).all()
        has_valid_transitions = is_nonnegative & is_normalized
        has_valid_rewards = (jnp.inf > R).all() & jnp.isfinite(R).any(axis=-1).all()
        is_valid = has_valid_transitions & (has_valid_rewards & jnp.isfinite(start).all())
        return cls(P, R, row_sums, start, is_valid)

    def select_step(self, h: ArrayLike) -> "PreparedMDP":
        """Return the MDP of step `h`, without the axis h."""
        step_model = self
        if self.P.ndim == 4:
            step_model = step_model._replace(P=self.P[h], row_sums=self.row_sums[h])
        if self.R.ndim == 3:
            step_model = step_model._replace(R=self.R[h])
        return step_model

    def compute_q(self, values: Float[Array, " S"], gamma: Float[Array, ""]) -> Float[Array, "S A"]:
        """Return the Bellman backup Q = R + γPV."""
        return self.R + gamma * _compute_expectation(self.P, values) / self.row_sums


def average_over_actions(policy: Float[Array, "S A"], q: Float[Array, "S A"]) -> Float[Array, " S"]:
    """Return the mean of `q` under `policy`, or NaN where it may take a forbidden action."""
    is_forbidden = q == -jnp.inf
    mean = jnp.sum(policy * jnp.where(is_forbidden, 0, q), axis=1)
    return jnp.where((is_forbidden & (policy > 0)).any(axis=1), jnp.nan, mean)


def compute_greedy_values(q: Float[Array, "*states A"]) -> Float[Array, "*states"]:
    # On a large array, `max` may ignore NaN on the CPU.
    return jnp.where(jnp.isnan(q).any(axis=-1), jnp.nan, q.max(axis=-1))


def select_greedy_actions(q: Float[Array, "*states A"]) -> Int[Array, "*states"]:
    """Return the first maximising action, or −1 where the maximum is not finite."""
    is_finite = jnp.isfinite(compute_greedy_values(q))
    return jnp.where(is_finite, jnp.argmax(q, axis=-1), -1).astype("int32")


def check_mdp(mdp: Any) -> None:
    if not isinstance(mdp, TabularMDP):
        raise InputError(f"mdp is a {type(mdp).__name__}. Pass repjax.planning.TabularMDP(P, R).")
    _check_shapes(mdp.P, mdp.R, mdp.start)  # A stack of MDPs bypasses the constructor.


def resolve_horizon(horizon: Any, **lengths: int | None) -> int | None:
    """Return the common value of `horizon` and `lengths`, or None if all are None."""
    source = None
    if horizon is not None:
        horizon = as_count("horizon", horizon)
        source = f"horizon = {horizon}"
    for name, length in lengths.items():
        if length is not None and horizon is None:
            horizon = length
            source = f"{name} has {length}"
        elif length not in (None, horizon):
            raise InputError(f"{name} has {length} steps, but {source}. Make them equal.")
    return horizon


def _compute_expectation(
    P: Float[Array, "*rows S"], values: Float[Array, " S"]
) -> Float[Array, "*rows"]:
    # Not linalg.matvec: on a batch of MDPs, XLA stores its elementwise product, as large as P.
    rows = P.reshape(-1, len(values))
    return jnp.matmul(rows, values, precision="highest").reshape(P.shape[:-1])


def _check_shapes(P: Any, R: Any, start: Any) -> None:
    if P.ndim not in (3, 4) or P.shape[-3] != P.shape[-1]:
        raise InputError(
            f"P has shape {P.shape}. Give P[s, a, s'] of shape (S, A, S), or (H, S, A, S) if it "
            "depends on the step."
        )
    S, A, _ = P.shape[-3:]
    if R.ndim not in (2, 3) or R.shape[-2:] != (S, A):
        raise InputError(
            f"R has shape {R.shape}, but P has {S} states and {A} actions. Give R[s, a] of shape "
            f"({S}, {A}), or (H, {S}, {A}) if it depends on the step."
        )
    if P.ndim == 4 and R.ndim == 3 and len(P) != len(R):
        raise InputError(f"P has {len(P)} steps, but R has {len(R)}. Make them equal.")
    if start is not None and start.shape != (S,):
        raise InputError(
            f"start has shape {start.shape}. Give one probability for each of the {S} states, "
            "and vmap over many MDPs."
        )
