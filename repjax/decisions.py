"""Action selection from estimates, for one seed. Every kernel works inside `jit` and `vmap`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ._xla.branching import when
from ._xla.eager import jit_if_eager
from ._xla.gradient_guards import ARGMAX_DISCONTINUITY, guard_gradient
from .linalg import matvec, normalize_vector
from .linalg.directional_design import search_directional_design
from .linalg.ellipsoid import farthest_in_ellipsoid
from .linalg.g_optimal import search_design
from .linalg.shapes import check_key, check_shapes

__all__ = ["best_arm", "farthest_in_ellipsoid", "inverse_gap_weights", "optimal_design"]


def best_arm(
    key: PRNGKeyArray, arms: Float[Array, "K d"], scores: Float[Array, " K"]
) -> Float[Array, " d"]:
    """Return the arm with the highest score.

    Scores that are equal up to rounding are tied, and one of their arms is sampled uniformly. It
    has no gradient in `scores`: differentiating through them raises `InputError`.

    Args:
        key: One PRNG key, for breaking ties.
        arms: One arm in each row, shape [K, d].
        scores: The score of each arm, shape [K].

    Returns:
        A row of `arms`, shape [d]. It is NaN if any score is NaN or the highest is infinite.

    Raises:
        InputError: If `key` is not one PRNG key, or an array has another shape.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from repjax.decisions import best_arm
        >>> best_arm(jax.random.key(0), jnp.eye(3), jnp.array([0.1, 0.7, 0.2])).tolist()
        [0.0, 1.0, 0.0]
    """
    check_key("best_arm", key)
    check_shapes("best_arm", arms=(arms, "K d"), scores=(scores, "K"))
    max_score = scores.max()
    is_tied = scores >= max_score - 4 * jnp.finfo(scores.dtype).eps * jnp.abs(max_score)

    def break_tie(_: Array) -> Array:
        return jnp.argmax(jnp.where(is_tied, jax.random.uniform(key, scores.shape), -1))

    index = when(is_tied.sum() > 1, break_tie, jnp.argmax(is_tied))
    # On a CPU, the maximum of a large array may ignore NaN.
    is_valid = jnp.isfinite(max_score) & ~jnp.isnan(scores).any()
    arm = jnp.where(is_valid, arms[index], jnp.nan)
    return guard_gradient(arm, scores, ARGMAX_DISCONTINUITY)


@jit_if_eager()
def inverse_gap_weights(means: Float[Array, " K"], gamma: ArrayLike) -> Float[Array, " K"]:
    """Return the probabilities 1/(ν + γ·gap), where ν makes them sum to 1.

    They minimise the worst case, over true means, of regret − (γ/4)·squared estimation error.
    Differentiable in `means` and `gamma`.

    Args:
        means: The estimated mean reward of each arm, shape [K]. Gaps are from the largest.
        gamma: The scalar γ, in units of 1/reward. A larger one explores less.

    Returns:
        The probability of each arm, shape [K].

    Raises:
        InputError: If an argument has another shape.
    """
    check_shapes("inverse_gap_weights", means=(means, "K"), gamma=(gamma, ""))
    gaps = gamma * (means.max() - means)

    def take_newton_step(_: int, nu: Float[Array, ""]) -> Float[Array, ""]:
        p = 1 / (nu + gaps)
        return nu + (p.sum() - 1) * p.sum() / jnp.sum(p * p)

    nu = lax.fori_loop(0, 10, take_newton_step, jnp.ones((), gaps.dtype))
    p = 1 / (nu + gaps)
    return p / p.sum()


def select_greedy_action(
    estimate: Float[Array, " d"], arms: Float[Array, "K d"] | None
) -> Float[Array, " d"]:
    """Return the first best arm for θ = `estimate`, or its direction if `arms` is None."""
    if arms is None:
        return normalize_vector(estimate)
    scores = matvec(arms, estimate)
    arm = jnp.where(jnp.isnan(scores).any(), jnp.nan, arms[jnp.argmax(scores)])
    return guard_gradient(arm, scores, ARGMAX_DISCONTINUITY)


def is_same_action(first: Float[Array, "*rows d"], second: Array) -> Bool[Array, "*rows"]:
    """Return whether two actions are equal, up to rounding between a policy and an environment."""
    return jnp.sum((first - second) ** 2 - 1e-10 * first**2, axis=-1) <= 0


def optimal_design(
    arms: Float[Array, "K d"], directions: Float[Array, "n d"] | None = None
) -> Float[Array, " K"]:
    """Return weights π that minimise the largest yᵀV⁺y, where V = Σπₓxxᵀ.

    By default y is each arm. The result is then within 1 % of the minimum, which by Kiefer and
    Wolfowitz's theorem is the rank of `arms`. With `directions` it is within 2 %, unless that takes
    over 4096 steps, where 20 to 100 are typical. It does not depend on the columns' units. It has
    no gradient: differentiating it raises `InputError`.

    Args:
        arms: One arm in each row, shape [K, d].
        directions: One y in each row, shape [n, d], such as the differences between arms. Rows of
            zeros are ignored, and take almost no time.

    Returns:
        The weights, shape [K], in which a row of zeros has 0. By default few are positive. With
        `directions` the others are about 0.001/K or more, and all are NaN if a direction is outside
        the span of `arms`, where no design can measure it.

    Raises:
        InputError: If an argument has another shape.

    Examples:
        To compare two of three axes, pull only those.

        >>> import numpy as np
        >>> from repjax.decisions import optimal_design
        >>> weights = optimal_design(np.eye(3), directions=np.array([[1.0, -1.0, 0.0]]))
        >>> np.allclose(weights, [0.5, 0.5, 0], atol=0.02)
        True
    """
    check_shapes("optimal_design", arms=(arms, "K d"), directions=(directions, "n d"))
    arms = jnp.asarray(arms, float)
    if directions is not None:
        return search_directional_design(arms, jnp.asarray(directions, float))
    scales = lax.stop_gradient(jnp.abs(arms).max(axis=0))
    weights, _ = search_design(arms / jnp.where(scales == 0, 1, scales))
    return weights
