"""The update of `Learned()`, which has no step size. It is original to repjax, with no theorem.

The axes are fitted to all tasks. The variances are fitted to each new task's components along the
axes from before that task, so an axis that was fitted to noise gets no variance. All quantities
are in the coordinates of the axes, where float32 can represent a small variance beside a large
one, and in units of the isotropic prior's standard deviation.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._xla.gradient_guards import guard_gradient
from ..linalg import get_machine_epsilon, matmul, normalize_signs

Vector = Float[Array, " d"]
SquareMatrix = Float[Array, "d d"]

_FORGETTING_EXPONENT = 4
"""In the variances, task s of t has a weight of about (s/t) to this power."""
_VARIANCE_MARGIN = 0.5
"""The number of standard errors that are added to each variance."""


class Calibration(NamedTuple):
    """The proposed Gaussian, and the statistics from which it is fitted."""

    task_count: Float[Array, ""]
    mean: Vector
    axes: SquareMatrix
    variances: Vector
    variance_sums: Vector
    """For each axis, by rank: the weighted sum of the tasks' estimates of its variance."""
    variance_weights: Vector
    """The total weight in each of `variance_sums`."""
    eigenvalues: Vector
    """The eigenvalues of the covariance that is fitted to all tasks."""
    fisher: SquareMatrix
    """The Fisher information on each entry of that covariance."""
    mean_precision: SquareMatrix
    """The precision of the least-squares estimate of the mean."""
    weighted_mean: Vector
    """`mean_precision` times that estimate."""

    @classmethod
    def create_isotropic(cls, d: int) -> "Calibration":
        zeros = jnp.zeros(d)
        ones = jnp.ones(d)
        zero_matrix = jnp.zeros((d, d))
        return cls(
            task_count=jnp.zeros(()),
            mean=zeros,
            axes=jnp.eye(d),
            variances=ones,
            variance_sums=zeros,
            variance_weights=zeros,
            eigenvalues=ones,
            fisher=zero_matrix,
            mean_precision=zero_matrix,
            weighted_mean=zeros,
        )

    @property
    def root(self) -> SquareMatrix:
        return self.axes * jnp.sqrt(self.variances)

    def record_task(self, mean: Vector, root: Float[Array, "d k"], centred: bool) -> "Calibration":
        """Learn from a task whose prior was this Gaussian, and posterior N(mean, root·rootᵀ)."""
        d = len(mean)
        epsilon = get_machine_epsilon()
        identity = jnp.eye(d)

        # The gradient and the negative Hessian of the task's log-likelihood in the prior's mean.
        whitened_root = matmul(self.axes.T, root) / jnp.sqrt(self.variances)[:, None]
        # A posterior may be wider than its prior, which must not count as negative information.
        max_variance_ratio = jnp.sum(whitened_root**2, axis=1).max()
        whitened_root = whitened_root * lax.rsqrt(jnp.maximum(max_variance_ratio, 1))
        mean_score = matmul(mean - self.mean, self.axes) / self.variances
        variance_reduction = identity - matmul(whitened_root, whitened_root.T)
        std_products = jnp.outer(jnp.sqrt(self.variances), jnp.sqrt(self.variances))
        information = variance_reduction / std_products

        covariance_score = jnp.outer(mean_score, mean_score) - information
        axis_information = jnp.maximum(_get_diagonal(information), 8 * epsilon / self.variances)
        # The isotropic prior counts as one task.
        initial_weight = jnp.where(self.task_count == 0, axis_information.mean() ** 2, 0)

        decay = (1 - 1 / (self.task_count + 3)) ** _FORGETTING_EXPONENT
        variance_sums = (
            decay * (self.variance_sums + initial_weight)
            + _get_diagonal(covariance_score)
            + axis_information * axis_information * self.variances
        )
        variance_weights = (
            decay * (self.variance_weights + initial_weight) + axis_information * axis_information
        )
        variances = _estimate_variances(variance_sums, variance_weights)

        # One step of Fisher scoring on the covariance, entry by entry.
        fisher = self.fisher + initial_weight + jnp.outer(axis_information, axis_information)
        covariance = self.eigenvalues * identity
        # The score was evaluated at the proposed variances, and is needed at the eigenvalues.
        score_shift = axis_information * axis_information * (self.variances - self.eigenvalues)
        covariance = covariance + (covariance_score + score_shift * identity) / fisher
        eigenvalues, rotation = jnp.linalg.eigh(covariance)
        eigenvalues = eigenvalues[::-1]
        rotation = normalize_signs(rotation[:, ::-1])
        fisher = 1 / matmul(matmul(rotation.T**2, 1 / fisher), rotation**2)
        axes = matmul(self.axes, rotation)
        # A Newton–Schulz step toward orthonormality, so that rounding errors do not accumulate.
        axes = matmul(axes, 1.5 * identity - 0.5 * matmul(axes.T, axes))

        mean_precision = matmul(matmul(rotation.T, self.mean_precision + information), rotation)
        weighted_mean = (
            self.weighted_mean + mean_score + matmul(information, matmul(self.mean, self.axes))
        )
        weighted_mean = matmul(weighted_mean, rotation)
        next_mean = self.mean
        if centred:
            next_mean = matmul(axes, _estimate_shrunk_mean(mean_precision, weighted_mean))
        return Calibration(
            task_count=self.task_count + 1,
            mean=next_mean,
            axes=axes,
            variances=variances,
            variance_sums=variance_sums,
            variance_weights=variance_weights,
            eigenvalues=eigenvalues,
            fisher=fisher,
            mean_precision=mean_precision,
            weighted_mean=weighted_mean,
        )


def fit_nonincreasing(sums: Vector, weights: Vector) -> tuple[Vector, Vector]:
    """Fit a weighted isotonic regression to sums/weights, by the min-max formula.

    Returns:
        The non-increasing values, and for each the total weight of its block of tied values.
    """
    upper = jnp.tri(len(sums)).T
    interval_sums = matmul(upper * sums, upper)
    interval_weights = jnp.where(upper, matmul(upper * weights, upper), 1)
    interval_means = interval_sums / interval_weights
    max_means = lax.associative_scan(jnp.maximum, interval_means, reverse=True, axis=1)
    values = jnp.where(upper, max_means, jnp.inf).min(axis=0)
    is_tied = jnp.abs(values[:, None] - values) <= 16 * get_machine_epsilon() * jnp.abs(values)
    return values, jnp.sum(jnp.where(is_tied, weights, 0), axis=1)


def _estimate_variances(sums: Vector, weights: Vector) -> Vector:
    d = len(sums)
    values, block_weights = fit_nonincreasing(sums, weights)
    block_weights = guard_gradient(
        block_weights, values, "the pooling of variances in Learned() without a pace"
    )
    variances = jnp.maximum(values, 0) + _VARIANCE_MARGIN * lax.rsqrt(block_weights)
    # An axis is accurate only to rounding error, and no task's norm is much above norm_max.
    return jnp.clip(variances, d * (8 * get_machine_epsilon()) ** 2, 4 * d)


def _estimate_shrunk_mean(precision: SquareMatrix, weighted_mean: Vector) -> Vector:
    """Return the weighted least-squares mean, shrunk to 0 if it is not significant."""
    d = len(weighted_mean)
    identity = jnp.eye(d)
    axis_scales = lax.rsqrt(jnp.abs(_get_diagonal(precision)) + 1)
    scales = jnp.outer(axis_scales, axis_scales)
    scaled_precision = (precision + identity) * scales + 16 * get_machine_epsilon() * identity
    covariance = jnp.linalg.inv(scaled_precision) * scales
    estimate = matmul(covariance, weighted_mean)
    degrees_of_freedom = jnp.maximum(d - _get_diagonal(covariance).sum(), 0)
    # The mean of a χ² statistic plus its standard deviation.
    threshold = degrees_of_freedom + jnp.sqrt(2 * degrees_of_freedom)
    statistic = jnp.sum(estimate * weighted_mean)
    return estimate * jnp.where(statistic <= threshold, 0, 1 - threshold / statistic)


def _get_diagonal(matrix: SquareMatrix) -> Vector:
    return jnp.sum(matrix * jnp.eye(len(matrix)), axis=0)
