"""The decision rule for whether a metric grows faster than a bound.

It uses only the ratio of the two, so a metric that falls more slowly than its bound fails too.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import persistence, power_laws
from .bootstrap import FloatArray
from .estimate import Estimate, make_estimates
from .grid import Grid

Verdict = Literal["consistent", "inconsistent", "inconclusive"]

MAX_SLOPE_LIMIT = 0.15
"""The largest log-log slope of metric / fitted bound that any grid allows."""
MIN_LOG_SPAN = np.log(2) - 1e-9
"""A slope is measured only over a factor of two or more."""
_EPSILON = 1e-6
"""The margin for rounding error in comparisons of slopes."""
_NO_TRANSFER_EXPONENTS = np.array([1.0, 0.0, 0.5, 1.0])
"""The exponents of d, r, N and τ in τd√N, the regret of a policy that transfers nothing."""


class Side(NamedTuple):
    """The part of an axis above 1, or the part below 1, directed away from 1."""

    axis: str
    start: float
    end: float
    limit: float
    """The largest `slope` that logarithmic factors could explain."""
    slope: Estimate
    """Of log(metric / fitted bound). It is positive if that ratio grows from `start` to `end`."""
    growth: float
    """The same slope for the metric itself."""
    persistent_slope: Estimate
    """What remains of `slope` without the part that is measured to decay along the side."""
    tolerance: float
    """The largest `persistent_slope` that the misfit of the bound could explain."""
    max_decay: float | None
    """The largest transient part of `slope`, if the side has too few values to measure it."""

    @property
    def is_across_one(self) -> bool:
        """Whether `start` is on the other side of 1, so that `slope` may belong to that side."""
        return min(self.start, self.end) < 1 < max(self.start, self.end)

    @property
    def excess(self) -> float:
        return self.slope.value - self.limit

    @property
    def may_exceed_limit(self) -> bool:
        return bool(np.nanmax(self.slope) > self.limit + _EPSILON)

    @property
    def is_above_limit(self) -> bool:
        return bool(np.nanmin(self.slope) > self.limit + _EPSILON)

    @property
    def is_persistent(self) -> bool:
        return bool(np.nanmin(self.persistent_slope) > self.tolerance + _EPSILON)

    @property
    def may_persist(self) -> bool:
        upper_end = np.nanmax(self.persistent_slope)
        return self.is_persistent or bool(upper_end > persistence.MAX_TOLERANCE + _EPSILON)

    @property
    def may_violate_bound(self) -> bool:
        """Whether this side rules out the verdict "consistent"."""
        return self.may_exceed_limit or self.may_persist

    @property
    def is_violation(self) -> bool:
        """Whether the metric outgrows the bound: `slope` is above `limit`, and persists."""
        if self.max_decay is not None and np.nanmin(self.slope) <= self.max_decay + _EPSILON:
            return False
        is_power = np.nanmin(self.persistent_slope) > persistence.MAX_TOLERANCE + _EPSILON
        return not self.is_across_one and self.is_above_limit and bool(is_power)

    @property
    def is_loose(self) -> bool:
        return not self.is_across_one and bool(np.nanmax(self.slope) < -self.limit - _EPSILON)


def compute_verdict(
    grid: Grid, statistics: FloatArray, constants: FloatArray, logs: float, is_custom_bound: bool
) -> tuple[Verdict, list[Side]]:
    """Test `statistics` [1 + resamples, cells], given their `constants` [1 + resamples, terms]."""
    residuals = np.log(statistics / (constants @ grid.terms.T))
    separated_residuals, misfit = persistence.compute_separated_residuals(
        grid.log_axes, grid.terms, statistics, constants
    )
    sides = []
    weights_by_side = []
    distances_by_side = []
    for axis_index, sign, cell_mask in _iter_sides(grid.log_axes):
        side_log_axes = grid.log_axes[cell_mask]
        weights = np.zeros(len(cell_mask))
        weights[cell_mask] = sign * power_laws.compute_slope_weights(side_log_axes, axis_index)
        distances = sign * grid.log_axes[:, axis_index]
        min_distance = distances[cell_mask].min()
        max_distance = distances[cell_mask].max()

        slopes = residuals @ weights
        extrapolated_slopes, max_decay = persistence.extrapolate_slopes(
            side_log_axes,
            distances[cell_mask],
            weights[cell_mask],
            separated_residuals[:, cell_mask],
            logs,
        )
        # Either set of constants may show that the bound holds.
        persistent_slopes = np.minimum(extrapolated_slopes, slopes)
        slope, persistent_slope = make_estimates(np.column_stack([slopes, persistent_slopes]))
        side = Side(
            axis=grid.axes[axis_index],
            start=_to_axis_value(sign * min_distance),
            end=_to_axis_value(sign * max_distance),
            limit=_compute_slope_limit(min_distance, max_distance, logs),
            slope=slope,
            growth=float(np.log(statistics[0]) @ weights),
            persistent_slope=persistent_slope,
            tolerance=persistence.compute_tolerance(misfit, max_distance - min_distance),
            max_decay=max_decay,
        )
        sides.append(side)
        weights_by_side.append(weights)
        distances_by_side.append(distances)

    if len(grid.log_axes) < 3 or not sides:
        return "inconclusive", sides
    if any(side.is_violation for side in sides):
        return "inconsistent", sides

    # "consistent" is informative only on a grid where a metric that violates the bound would fail.
    if is_custom_bound:
        fitted_bound = grid.terms @ constants[0]
        counterexamples = [fitted_bound * np.exp(distance / 2) for distance in distances_by_side]
    else:
        counterexamples = [np.exp(grid.log_axes @ _NO_TRANSFER_EXPONENTS)]
    can_reject = _can_reject_any(np.array(counterexamples), grid.terms, sides, weights_by_side)
    if can_reject and not any(side.may_violate_bound for side in sides):
        return "consistent", sides
    return "inconclusive", sides


def _can_reject_any(
    statistics: FloatArray, terms: FloatArray, sides: list[Side], weights_by_side: list[FloatArray]
) -> bool:
    """Return whether a row of `statistics` [rows, cells] has a slope above some side's limit."""
    fitted_bounds = [terms @ power_laws.fit_constants(terms, row) for row in statistics]
    slopes = np.log(statistics / fitted_bounds) @ np.transpose(weights_by_side)
    return bool(np.any(slopes > [side.limit + _EPSILON for side in sides]))


def _iter_sides(log_axes: FloatArray) -> Iterator[tuple[int, int, NDArray[np.bool_]]]:
    """Yield the axis index, the sign of ln x and the cell mask of each side that is wide enough."""
    for axis_index, column in enumerate(log_axes.T):
        for sign in (1, -1):
            distances = sign * column
            if distances.max() < MIN_LOG_SPAN:
                continue
            cell_mask = distances > -1e-9
            if np.ptp(distances[cell_mask]) < MIN_LOG_SPAN and not cell_mask.all():
                # An isolated value far from 1 must be tested too: add the nearest value across 1.
                cell_mask = distances >= distances[~cell_mask].max()
            if np.ptp(distances[cell_mask]) >= MIN_LOG_SPAN:
                yield axis_index, sign, cell_mask


def _to_axis_value(log_value: float) -> float:
    """Invert the logarithm, and remove the rounding error of the round trip."""
    return float(f"{np.exp(log_value):.8g}")


def _compute_slope_limit(min_distance: float, max_distance: float, logs: float) -> float:
    """Return the slope of (ln x)**logs between two values of ln x, capped at `MAX_SLOPE_LIMIT`."""
    if min_distance < 1e-9:
        return MAX_SLOPE_LIMIT
    slope = logs * np.log(max_distance / min_distance) / (max_distance - min_distance)
    return min(MAX_SLOPE_LIMIT, float(slope))
