"""Optimism in the face of uncertainty."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from .._xla.eager import jit_if_eager
from ..decisions import best_arm
from ..linalg import matmul, normalize_vector
from ..linalg.ellipsoid import find_farthest_point
from ..posterior import Gaussian, compute_width
from ..priors import Isotropic
from ..protocols import param, when
from ..protocols.declarations import overrides
from .lazy import LazyPolicy
from .regression import Observation, State

_TIE_TOLERANCE = 0.03
"""An action within this tolerance of a tie counts as discontinuous. Its exact derivative has
Cauchy-like tails, and so no mean. Without those tails, the derivative with respect to β at β = 3,
d = 3 and N = 50 is 1.04 ± 0.02, where finite differences give 1.03 ± 0.01."""


class LinUCB(LazyPolicy):
    """Plays the action that maximises xᵀθ̂ + β‖x‖ in the norm of V⁻¹.

    Raises:
        InputError: If `prior` is combined with `lam`, `in_subspace` or `eps`, or `lazy` with a
            belief that has no `step_held`. From `bind`, if `eps` is set without `in_subspace`.
        ImpossibleError: From `bind`, in card sorting, or if `lazy` is set with fresh arms or an N
            that is too large for it.

    Examples:
        Before any reward, the bonus of a unit arm is β/√λ.

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import repjax
        >>> problem = repjax.protocols.Problem(d=2, r=2, N=10)
        >>> policy = repjax.policies.LinUCB(lam=4, beta=3).bind(problem)
        >>> bonus = jax.jit(lambda key: policy.bonus(policy.init(key), jnp.eye(2)))
        >>> bonus(jax.random.key(0)).tolist()
        [1.5, 1.5]
    """

    _singular_values: ClassVar = {"beta": (0,), "delta": (1,)}

    beta: float | None = param(
        None, doc="constant β (default: the self-normalised bound)", low=0, high=1e9
    )
    delta: float = param(0.05, doc="probability that the bound ever fails", low=1e-30, high=1)

    def _choose_action(
        self, state: State, arms: Observation, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        if arms is not None:
            return best_arm(key, arms, self.scores(state, arms))
        mean, root = self.posterior(state)
        ellipsoid_root = root * (self.radius(state) / self.belief.noise)
        return normalize_vector(find_farthest_point(mean, ellipsoid_root, _TIE_TOLERANCE))

    def _find_discontinuity(self, is_isotropic: bool) -> str | None:
        if not contains_tracer(self.beta) and self.beta == 0:
            return "the sign of greedy play, where beta is 0"
        has_isotropic_prior = type(self.prior) in (type(None), Isotropic) and not self.in_subspace
        if is_isotropic and has_isotropic_prior and self.belief._is_exact:
            return None  # The biases cancel.
        return "the choice between the two ends of LinUCB's ellipsoid"

    def scores(self, state: State, arms: Float[Array, "K d"]) -> Float[Array, " K"]:
        """Compute the upper confidence bounds.

        Args:
            state: The current state.
            arms: The arms [K, d].

        Returns:
            Each arm's estimated mean reward plus its `bonus` [K].
        """
        mean, _ = self.posterior(state)
        return matmul(jnp.asarray(arms, float), mean) + self.bonus(state, arms)

    def bonus(self, state: State, arms: Float[Array, "*arms d"]) -> Float[Array, "*arms"]:
        """Compute the exploration bonus.

        Args:
            state: The current state.
            arms: One or more arms [..., d].

        Returns:
            β‖x‖ in the norm of V⁻¹, for each arm x [...].
        """
        fixed_arms = self.problem.arms
        if (
            fixed_arms is None
            or state.squared_widths is None
            or jnp.shape(arms) != fixed_arms.shape
        ):
            return self.radius(state) * self._compute_width(state, arms)
        cached_widths = jnp.sqrt(state.squared_widths)
        is_cache_miss = jnp.any(arms != fixed_arms)
        widths = when(is_cache_miss, lambda _: self._compute_width(state, arms), cached_widths)
        return self.radius(state) * widths

    def radius(self, state: State) -> Float[Array, ""]:
        """Compute the radius β of the confidence set.

        Args:
            state: The current state.

        Returns:
            `beta` if it is set. Otherwise the bound of Abbasi-Yadkori, Pál and Szepesvári,
            "Improved Algorithms for Linear Stochastic Bandits".
        """
        if self.beta is not None:
            return jnp.asarray(self.beta, float)
        log_det_ratio = jnp.maximum(self.belief._get_information(state.belief, state.prior_root), 0)
        noise_term = jnp.sqrt(log_det_ratio - 2 * jnp.log(self.delta))
        sigma = self.belief.noise
        if self.lam is None:
            rank = jnp.sum(jnp.any(state.prior_root != 0, axis=0), dtype=float)
            return sigma * (noise_term + jnp.sqrt(rank))
        return self.problem.noise * noise_term + jnp.sqrt(self.lam) * self.problem.norm_max

    # Updating the squared widths of fixed arms costs O(Kd) a round, and recomputing them O(Kd²).

    def _init_task_state(self, memory: Any, key: PRNGKeyArray) -> State:
        state = super()._init_task_state(memory, key)
        arms = self.problem.arms
        is_exact = self.belief._is_exact and not overrides(self, LinUCB, "posterior")
        if arms is None or self.lazy is not None or not is_exact:
            return state
        return state._replace(squared_widths=self._compute_width(state, arms) ** 2)

    def _update_state(
        self, state: State, belief: Any, action: Array, reward: Array, pulls: Any
    ) -> State:
        next_state = super()._update_state(state, belief, action, reward, pulls)
        arms = self.problem.arms
        if arms is None or state.squared_widths is None:
            return next_state
        squared_widths = _update_squared_widths(
            state.squared_widths, state.belief.root, belief, arms, action, self.belief.noise, pulls
        )
        return next_state._replace(squared_widths=squared_widths)


@jit_if_eager()
def _update_squared_widths(
    squared_widths: Float[Array, " K"],
    previous_root: Float[Array, "d k"],
    posterior: Gaussian,
    arms: Float[Array, "K d"],
    action: Float[Array, " d"],
    sigma: Float[Array, ""],
    pulls: Any,
) -> Float[Array, " K"]:
    """Return the squared widths under `posterior`, which follows `pulls` of `action`."""
    projection = matmul(action, previous_root)
    covariances = matmul(arms, matmul(previous_root, projection)) / sigma
    reward_variance = sigma**2 / pulls + jnp.sum(projection * projection)
    squared_widths = squared_widths - covariances * (covariances / reward_variance)
    # Subtraction loses digits: a few with each step, and many where a width shrinks fast.
    should_recompute = (posterior.journal.entry_count == 0) | (posterior.recent > 1)
    return when(
        should_recompute,
        lambda _: (compute_width(posterior.root, arms) / sigma) ** 2,
        squared_widths,
    )
