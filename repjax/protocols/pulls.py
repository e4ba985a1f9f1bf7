"""Which arms a phase pulls, and how often.

Counts are floats in traced code, because JAX's 32-bit integers overflow silently.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._xla.branching import when
from .._xla.eager import jit_if_eager
from .._xla.gradient_guards import (
    ROUNDING_DISCONTINUITY,
    guard_gradient,
    guard_line_gradient,
    round_length,
)
from ..linalg import get_machine_epsilon, least_squares, matmul, matvec
from ..linalg.pivoting import find_span, project_rows, solve_least_squares, solve_with_gains
from ..linalg.shapes import check_shapes
from .problem import Problem


class Pulls(NamedTuple):
    """Arms that are played in a round robin, until each has had its count.

    Args:
        counts: The number of pulls [k] of each arm. A count of 0 omits the arm.
        arms: One arm in each row [k, d], in the unit ball. None means the standard basis, which
            needs no matrix product.
        orthonormal: Declares that the rows are orthonormal, which makes `estimate` faster.
        span: Set by the engine on a finite set of arms: the planned rows that `arms` replace.
        on_ball: Set by the engine on the unit ball, where all coordinates have the same units.
    """

    counts: Float[Array, " k"]
    arms: Float[Array, "k d"] | None = None
    orthonormal: bool = False
    span: Float[Array, "k d"] | None = None
    on_ball: bool = False

    def estimate(self, sums: Float[Array, " k"]) -> Float[Array, " d"]:
        """Estimate θ by least squares.

        Args:
            sums: Each arm's reward sum [k].

        Returns:
            The θ̂ [d] in the span of the planned arms. Where the pulls do not determine it, it has
            the least norm, so it is 0 along an arm that was never pulled.

        Raises:
            InputError: If the shapes of `sums`, `counts` and `arms` do not agree.
        """
        check_shapes(
            "Pulls.estimate", counts=(self.counts, "k"), arms=(self.arms, "k d"), sums=(sums, "k")
        )
        sums = guard_line_gradient(sums, self.counts.size)
        means = sums / jnp.maximum(self.counts, 1)
        arms = self.arms
        if arms is None:
            return means
        if self.span is not None:
            axes = self.span if self.orthonormal else find_span(self.span)
            coordinates, axes, gains = project_rows(arms, axes)
            return matvec(axes.T, solve_with_gains(coordinates, sums, self.counts, gains))
        orthonormal_estimate = matvec(arms.T, means)
        if self.orthonormal:
            return orthonormal_estimate
        gram_error = jnp.abs(matmul(arms, arms.T) - jnp.eye(len(arms))).max()
        is_orthonormal = gram_error <= 8 * arms.shape[1] ** 0.5 * get_machine_epsilon()
        solve = solve_least_squares if self.on_ball else least_squares
        return when(~is_orthonormal, lambda _: solve(arms, sums, self.counts), orthonormal_estimate)


def exploration(problem: Problem, arms: int, length: Any = None, scale: Any = 1.0) -> Any:
    """Split the exploration of RE and RT evenly among arms.

    Args:
        problem: The problem, which gives N.
        arms: The number of arms, which is static.
        length: The number of rounds before scaling. By default it is arms·√N.
        scale: A factor on that number. The product is rounded up, exactly for Python numbers.

    Returns:
        The counts [arms] for `Pulls`. The first arms get any remainder.

    Examples:
        >>> exploration(Problem(d=3, r=1, N=10), arms=3)
        array([4., 3., 3.])
    """
    if length is None:
        return split_evenly(round_up_product(scale, arms, root=problem.N), arms)
    return split_evenly(round_up_product(scale, length), arms)


def round_up_product(*factors: Any, root: Any = 1) -> Any:
    """Return ⌈Π factors · √root⌉. It is exact for Python numbers, read as printed decimals."""
    if not all(isinstance(value, int | float) for value in (*factors, root)):
        return round_length(math.prod(factors) * jnp.sqrt(root))
    square = math.prod(Fraction(str(factor)) for factor in factors) ** 2 * Fraction(root)
    return math.isqrt(math.ceil(square) - 1) + 1 if square else 0


def split_evenly(round_count: Any, k: int) -> Any:
    """Return the counts [k] of a round robin over k arms for `round_count` rounds."""
    quotient, remainder = divmod(round_count, k)
    if isinstance(round_count, int):
        return float(quotient) + (np.arange(k) < remainder)
    counts = jnp.where(jnp.arange(k, dtype=float) < remainder, quotient + 1.0, quotient)
    return guard_gradient(counts, round_count, ROUNDING_DISCONTINUITY)


@jit_if_eager()
def truncate_counts(
    counts: Float[Array, " k"], remaining_rounds: Float[Array, ""]
) -> Float[Array, " k"]:
    """Return the pulls that a round robin over `counts` makes in `remaining_rounds`."""
    arguments = counts, remaining_rounds
    counts, remaining_rounds = lax.stop_gradient(arguments)

    def redistribute_rounds(counts: Float[Array, " k"]) -> Float[Array, " k"]:
        """Give each saturated arm its count, and split the other rounds among the other arms."""
        rounds_until_saturated = jnp.minimum(counts, counts[:, None]).sum(axis=1)
        is_active = rounds_until_saturated > remaining_rounds
        spare_rounds = jnp.maximum(remaining_rounds - jnp.where(is_active, 0, counts).sum(), 0)
        active_count = jnp.maximum(is_active.sum(dtype=counts.dtype), 1)
        remainder = lax.rem(spare_rounds, active_count)
        cycle_count = (spare_rounds - remainder) / active_count
        indices = jnp.where(is_active, jnp.arange(counts.size, dtype="int32"), counts.size)
        ranks = jnp.sum(indices <= indices[:, None], axis=1, dtype=counts.dtype)
        shares = cycle_count + (ranks <= remainder).astype(counts.dtype)
        return jnp.where(is_active, jnp.minimum(counts, shares), counts)

    truncated = when(counts.sum() > remaining_rounds, redistribute_rounds, counts)
    return guard_gradient(truncated, arguments, ROUNDING_DISCONTINUITY)
