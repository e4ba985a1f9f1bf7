"""Separate the part of a log-log slope that decays along an axis from the part that persists.

Along u = ln x, the local slope of x**p is p, that of (ln x)**k is k/u, and that of a lower-order
term decays faster than 1/u. A fit of p + k/u therefore estimates the slope p that remains.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize

from . import power_laws
from .bootstrap import FloatArray

MIN_TOLERANCE = 0.01
"""An excess up to this never counts, since exponents are reported to two decimals."""
MAX_TOLERANCE = 0.05
"""An excess above this always counts, whatever the sampling error and the misfit."""
_LOG_2 = float(np.log(2))
_DAMPING = 1e-3
_MAX_STEPS = 20


def compute_separated_residuals(
    log_axes: FloatArray, terms: FloatArray, statistics: FloatArray, constants: FloatArray
) -> tuple[FloatArray, float]:
    """Refit `constants` [rows, terms] to `statistics` [rows, cells], with a free factor per axis.

    Return log(metric / refitted bound) [rows, cells], and the range of what the factors leave
    unexplained in the first row. Constants fitted without the factors absorb part of a departure
    along one axis, which then shows along the others, and bend a pure power like a logarithm.
    """
    indicators = [column[:, None] == np.unique(column) for column in log_axes.T]
    basis = linalg.orth(np.column_stack([np.ones(len(log_axes)), *indicators]), 1e-9)

    def extract_interactions(values: FloatArray) -> FloatArray:
        return values - basis @ (basis.T @ values)

    refitted = [
        _refit_constants(extract_interactions, terms, *row)
        for row in zip(statistics, constants, strict=True)
    ]
    residuals = np.log(statistics / (refitted @ terms.T))
    return residuals, float(np.ptp(extract_interactions(residuals[0])))


def _refit_constants(
    extract_interactions: Callable[[FloatArray], FloatArray],
    terms: FloatArray,
    statistics: FloatArray,
    constants: FloatArray,
) -> FloatArray:
    """Minimise the interactions of log(metric / bound) by non-negative Gauss-Newton steps.

    The damping keeps `constants` as they are in directions that no interaction determines.
    """
    damping = _DAMPING * np.eye(len(constants))
    for _ in range(_MAX_STEPS):
        bound = terms @ constants
        jacobian = terms / bound[:, None]
        scales = jacobian.mean(axis=0)
        fractions = constants * scales  # The mean fraction of the bound that each term has.
        interactions = extract_interactions(np.log(statistics / bound))
        # The interactions ignore a common factor, so the last row makes the fractions sum to 1.
        matrix = [extract_interactions(jacobian / scales), damping, np.ones(len(constants))]
        target = [interactions, damping @ fractions, np.ones(1)]
        updated = optimize.nnls(np.vstack(matrix), np.hstack(target))[0]
        constants = updated / scales
        if np.abs(updated - fractions).max() < 1e-5:
            break
    return constants


def extrapolate_slopes(
    log_axes: FloatArray,
    distances: FloatArray,
    weights: FloatArray,
    residuals: FloatArray,
    logs: float,
) -> tuple[FloatArray, float | None]:
    """Return the persistent slope p of each row of `residuals` [rows, cells] along one side.

    `distances` [cells] is |ln x|, and `weights` [cells] give a slope along it. Two values of x show
    no decay, so p is then the entire slope, and the second result is the maximum that could decay:
    the slope of `logs` logarithms, or of a lower-order term that cancels half of the leading one.
    """
    slopes = residuals @ weights
    # ln ln x diverges at x = 1, so a side that starts below 2 is rescaled to start there.
    log_log = np.log(distances + max(_LOG_2 - distances.min(), 0))
    logarithm_slope = float(log_log @ weights)
    columns = np.column_stack([log_axes, log_log])
    is_identified = power_laws.find_identified_parameters(power_laws.add_intercept(columns))
    if not is_identified[-1]:
        return slopes, max(logs * logarithm_slope, _LOG_2 / float(np.ptp(distances)))

    log_power_weights = power_laws.compute_slope_weights(columns, columns.shape[1] - 1)
    log_powers = np.maximum(residuals @ log_power_weights, 0)
    extrapolated = slopes - log_powers * logarithm_slope
    # Powers of a logarithm beyond `logs` count as persistent. A slope that extrapolates to clearly
    # below 0 decays faster than any logarithm's: it is a lower-order term, whatever `logs` is.
    capped = slopes - np.minimum(log_powers, logs) * logarithm_slope
    return np.where(extrapolated < -MAX_TOLERANCE, extrapolated, capped), None


def compute_tolerance(misfit: float, span: float) -> float:
    """Return the slope that a range `misfit` of log residuals could cause over `span` in ln x."""
    return float(np.clip(misfit / span, MIN_TOLERANCE, MAX_TOLERANCE))
