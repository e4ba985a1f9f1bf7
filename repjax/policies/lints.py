"""Linear Thompson sampling."""

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from .._xla.normal import sample_normal
from ..decisions import best_arm
from ..linalg import matmul, normalize_vector
from ..protocols import param
from ..protocols.declarations import get_declared_flag
from .lazy import LazyPolicy
from .regression import Observation, State


class LinTS(LazyPolicy):
    """Plays the best action for a sample from N(θ̂, v²V⁻¹).

    Raises:
        InputError: If `prior` is combined with `lam`, `in_subspace` or `eps`, or `lazy` with a
            belief that has no `step_held`. From `bind`, if `eps` is set without `in_subspace`.
        ImpossibleError: From `bind`, in card sorting, or if `lazy` is set with fresh arms or an N
            that is too large for it.

    Examples:
        >>> import repjax
        >>> policy = repjax.policies.LinTS(lazy=0.3, prior="learned")
        >>> type(policy.prior).__name__
        'Learned'
    """

    v: float | None = param(
        None, doc="scale of the posterior sample (default: the noise level)", low=0, high=1e9
    )

    def _choose_action(
        self, state: State, arms: Observation, key: PRNGKeyArray
    ) -> Float[Array, " d"]:
        sample_key, tie_key = jax.random.split(key)
        mean, root = self.posterior(state)
        sigma = self.belief.noise
        # Without noise, a prior explores only because σ has a lower bound.
        default_v = sigma if self.lam is None else self.problem.noise
        v = default_v if self.v is None else self.v
        theta = mean + matmul(root, sample_normal(sample_key, root.shape[1:]) * (v / sigma))
        if arms is None:
            return normalize_vector(theta)
        sampled_arm = best_arm(tie_key, arms, matmul(arms, theta))
        if self.lazy is None:
            return sampled_arm
        return self._select_arm_to_hold(state, arms, sampled_arm, v)

    def _find_discontinuity(self, is_isotropic: bool) -> str | None:
        has_zero_mean = self.prior is None or get_declared_flag(self.prior, "_starts_at_zero")
        stays_on_line = has_zero_mean and not contains_tracer(self.v) and self.v == 0
        return "the sign of greedy play, which stays on a line" if stays_on_line else None

    # A suboptimal arm with a small width is rarely sampled, but would then be held the longest.
    # The next two methods limit that regret.

    def _select_arm_to_hold(
        self, state: State, arms: Array, sampled_arm: Array, v: float
    ) -> Float[Array, " d"]:
        """Return the arm most likely to be better than `sampled_arm`, per round of its hold."""
        differences = arms - sampled_arm
        stds = jnp.maximum(v * self._compute_width(state, differences), jnp.finfo(arms.dtype).tiny)
        mean, _ = self.posterior(state)
        log_probabilities = log_ndtr(matmul(differences, mean) / stds)
        hold_lengths = jax.vmap(self.hold, (None, 0))(state, arms)
        scores = log_probabilities - jnp.log(hold_lengths / self.hold(state, sampled_arm))
        return jnp.where(scores.max() > 0, arms[jnp.argmax(scores)], sampled_arm)

    def hold(self, state: State, action: Float[Array, " d"]) -> Float[Array, ""]:
        """Count the pulls of `action` that make det V grow by the factor 1 + `lazy`.

        Args:
            state: The state that `act` received.
            action: The action [d] that `act` returned.

        Returns:
            The number of rounds. On finite arms, after t rounds, it is at most ⌊lazy·t⌋ + 1.
        """
        hold_length = super().hold(state, action)
        if self.problem.K is None or self.lazy is None:
            return hold_length
        return jnp.minimum(hold_length, jnp.floor(self.lazy * state.rounds) + 1)
