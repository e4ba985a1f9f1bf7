"""Fit how a metric scales over a sweep, and test it against a bound."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ..errors import InputError, as_number
from . import power_laws
from .bootstrap import (
    RESAMPLES,
    FloatArray,
    compute_statistic,
    resample_statistic,
    validate_quantile,
)
from .bounds import TERM_NAMES, Bound
from .compare import select_policy
from .estimate import Estimate, make_estimates
from .grid import Grid, format_cell, make_grid
from .metric_selection import SelectedMetric, get_statistic_name, select_metric
from .parameters import get_table_label, select_policy_table
from .scaling_fit import EstimatesByAxis, ScalingFit
from .verdict import MIN_LOG_SPAN, compute_verdict

_MAX_OMITTED_FRACTION = 0.025
"""The fraction of resamples that may have no logarithm. It is one tail of a 95 % interval."""


def fit_scaling(
    results: xr.Dataset,
    policy: str | None = None,
    *,
    metric: str = "regret",
    bound: str | None = None,
    where: str | None = None,
    logs: float = 2,
    quantile: float | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> ScalingFit:
    """Fit one policy's mean regret, or another metric, over a sweep, and test it against a bound.

    Args:
        results: The results of a sweep, from `run_sweep` or `load`.
        policy: The policy's label, which may be omitted if there is only one. With `bound` or
            `where`, it may name a `[[policy]]` table whose lists expand to several policies. The
            listed parameters are then axes of the fit.
        metric: The name of the metric or diagnostic to fit.
        bound: A formula such as "tau*d*sqrt(N) + K*log(N)" or "d/sqrt(N)", in the numeric
            parameters of the environment and the policy. Each term gets a fitted constant. For
            regret, the default is the paper's d√(τrN) + τr√N. It excludes cells outside its
            theorem's range, and any axis other than d, r, N and tau must first be narrowed to one
            value. Another metric has no default, and then gets only a power law and no verdict.
        where: A condition such as "d > 6" that selects the cells to fit.
        logs: How many powers of a logarithm the bound may hide. Fewer make the verdict stricter.
        quantile: The quantile of `metric` to fit instead of the mean. For a bound that holds with
            probability 1 − δ, it is 1 − δ. Ten seeds or more must lie beyond it.
        resamples: The number of bootstrap resamples, at least 2.
        seed: The random seed of the resampling.

    Returns:
        The verdict, and the fitted constants and exponents with their intervals.

    Raises:
        InputError: If an argument is invalid, `policy` is unknown or ambiguous, no cell can be
            fitted, a term of `bound` is not positive and finite, or `results` vary along an axis
            that the bound does not model. Also if a `metric` other than regret is NaN in a seed of
            a fitted cell, or its mean or quantile there is not positive.

    Examples:
        >>> import numpy as np
        >>> import xarray as xr
        >>> from repjax import fit_scaling
        >>> N = np.array([1e4, 1e5, 1e6])
        >>> results = xr.Dataset({"regret": ("N", 3 * np.sqrt(N))}, {"N": N})
        >>> fit = fit_scaling(results, bound="sqrt(N)")
        >>> print(fit.verdict, fit.constants["first"])
        consistent 3.000
        >>> fit_scaling(results, bound="N**0.3").verdict
        'inconsistent'
    """
    parsed_bound = Bound.from_text(bound, where, metric)
    logs = as_number("logs", logs, 0)
    policy_results, label = _select_results(results, policy, parsed_bound)
    quantile = validate_quantile(quantile, results.sizes.get("seed", 1))
    grid = make_grid(policy_results, parsed_bound, quantile, metric)

    # Row 0 of `statistics` and of each array fitted to it is observed. The others are resampled.
    observed = compute_statistic(grid.observations, quantile)
    samples = resample_statistic(grid.observations, resamples, seed, quantile)
    _require_positive_resamples(select_metric(policy_results, metric), grid, samples, quantile)
    statistics = np.vstack([observed, samples[np.all(samples > 0, axis=1)]])
    common_fields: dict[str, Any] = {
        "policy": label,
        "metric": metric,
        "power_law": _estimate_single_power_law(grid, statistics),
        "cells": len(observed),
        "cells_left_out": grid.excluded_cell_count,
        "seeds": grid.observations.shape[1],
        "bound": bound,
        "where": where,
        "logs": logs,
        "quantile": quantile,
    }
    if parsed_bound.is_absent:
        law = power_laws.fit_power_law(grid.log_axes, np.log(observed))
        law_ratios = observed / np.exp(power_laws.add_intercept(grid.log_axes) @ law)
        return ScalingFit(
            verdict=None,
            misfit=_compute_misfit(law_ratios),
            constants={},
            exponents={},
            residual_slopes={},
            regret_over_bound={},
            **common_fields,
        )

    constants = np.array([power_laws.fit_constants(grid.terms, row) for row in statistics])
    fitted_ratios = statistics / (constants @ grid.terms.T)

    is_constant_identified = power_laws.find_identified_constants(grid.terms, observed)
    constant_estimates = _estimate_identified(constants, is_constant_identified)
    bound_exponents = grid.exponents.mean(axis=0).round(6)
    verdict, sides = compute_verdict(grid, statistics, constants, logs, parsed_bound.is_custom)
    return ScalingFit(
        verdict=verdict,
        misfit=_compute_misfit(fitted_ratios[0]),
        constants=dict(zip(TERM_NAMES, constant_estimates, strict=False)),
        exponents=_estimate_free_exponents(grid, statistics, constants[0], bound_exponents),
        residual_slopes=_estimate_residual_slopes(grid, fitted_ratios),
        regret_over_bound=_compute_range(observed / grid.terms.sum(axis=1)),
        _bound_exponents=_format_bound_exponents(grid, bound_exponents),
        _fitted_constants=constants[0].tolist(),
        sides=sides,
        loose_along=list(dict.fromkeys(side.axis for side in sides if side.is_loose)),
        regret_over_fitted=_compute_range(fitted_ratios[0]),
        **common_fields,
    )


def _require_positive_resamples(
    metric: SelectedMetric, grid: Grid, samples: FloatArray, quantile: float | None
) -> None:
    """Raise if too many of `samples` [resamples, cells] have no logarithm to give intervals."""
    is_nonpositive = samples <= 0
    omitted_fraction = is_nonpositive.any(axis=1).mean()
    if metric.is_regret or omitted_fraction <= _MAX_OMITTED_FRACTION:
        return
    cell_index = grid.cell_indices[is_nonpositive.sum(axis=0).argmax()]
    raise InputError(
        f"The {get_statistic_name(metric.name, quantile)} is 0 or negative in "
        f"{omitted_fraction:.0%} of the bootstrap resamples, most often at "
        f"{format_cell(metric, cell_index)}, so its logarithm has no interval. Run more seeds, or "
        "exclude such cells with `where`."
    )


def _compute_misfit(ratios: FloatArray) -> dict[str, float]:
    """Return the median and worst relative error of a model, given observed / model [cells]."""
    relative_errors = np.abs(1 / ratios - 1)
    return {"median": float(np.median(relative_errors)), "worst": float(relative_errors.max())}


def _select_results(
    results: xr.Dataset, policy: str | None, bound: Bound
) -> tuple[xr.Dataset, str]:
    """Return the results and the label of the policy or `[[policy]]` table to fit."""
    if bound.is_custom or bound.where:
        table_results = select_policy_table(results, policy)
        if table_results is not None:
            return table_results, get_table_label(str(table_results.policy.values[0]))
    policy_results = select_policy(results, policy)
    if "policy" in policy_results.coords:
        return policy_results, str(policy_results.policy.item())
    return policy_results, policy or ""


def _estimate_free_exponents(
    grid: Grid, statistics: FloatArray, constants: FloatArray, bound_exponents: FloatArray
) -> dict[str, EstimatesByAxis]:
    """Fit a power law to each term, starting at `constants` and `bound_exponents` [terms, axes]."""
    initial_laws = power_laws.make_initial_laws(
        grid.log_axes, grid.terms, bound_exponents, statistics[0], constants
    )
    (observed_laws,) = power_laws.fit_power_law_sums(grid.log_axes, statistics[:1], initial_laws)
    is_identified = power_laws.find_identified_coefficients(grid.log_axes, observed_laws)
    max_steps = 25 if is_identified.any() else 0
    laws = power_laws.fit_power_law_sums(grid.log_axes, statistics, observed_laws, max_steps)
    return {
        TERM_NAMES[index]: _estimate_by_axis(grid.axes, laws[:, index], is_identified[index])
        for index in range(len(observed_laws))
    }


def _estimate_single_power_law(grid: Grid, statistics: FloatArray) -> EstimatesByAxis:
    laws = power_laws.fit_power_law(grid.log_axes, np.log(statistics).T).T
    is_identified = power_laws.find_identified_parameters(power_laws.add_intercept(grid.log_axes))
    return _estimate_by_axis(grid.axes, laws, is_identified)


def _estimate_residual_slopes(grid: Grid, fitted_ratios: FloatArray) -> EstimatesByAxis:
    cell_count, axis_count = grid.log_axes.shape
    axis_weights = [
        power_laws.compute_slope_weights(grid.log_axes, index) for index in range(axis_count)
    ]
    # A leading zero gives the slopes the layout of a power law's coefficients.
    weights = np.array([np.zeros(cell_count), *axis_weights])
    is_identified = np.pad(np.ptp(grid.log_axes, axis=0) >= MIN_LOG_SPAN, (1, 0))
    return _estimate_by_axis(grid.axes, np.log(fitted_ratios) @ weights.T, is_identified)


def _estimate_by_axis(
    axes: list[str], laws: FloatArray, is_identified: NDArray[np.bool_]
) -> EstimatesByAxis:
    """Return the estimated exponents of `laws` [1 + resamples, 1 + axes]."""
    _, *exponents = _estimate_identified(laws, is_identified)
    return dict(zip(axes, exponents, strict=True))


def _estimate_identified(statistics: FloatArray, mask: NDArray[np.bool_]) -> list[Estimate | None]:
    """Return an estimate for each column of `statistics`, or None where `mask` is false."""
    return [
        estimate if is_identified else None
        for estimate, is_identified in zip(make_estimates(statistics), mask, strict=True)
    ]


def _format_bound_exponents(grid: Grid, bound_exponents: FloatArray) -> list[list[str]]:
    """Format `bound_exponents` [terms, axes], with a tilde on those that vary over the cells."""
    constant_mask = np.ptp(grid.exponents, axis=0) < 1e-4
    return [
        [
            f"{exponent:z.3g}" if is_constant else f"~{exponent:z.2f}"
            for exponent, is_constant in zip(term_exponents, term_mask, strict=True)
        ]
        for term_exponents, term_mask in zip(bound_exponents, constant_mask, strict=True)
    ]


def _compute_range(values: FloatArray) -> dict[str, float]:
    return {"min": float(values.min()), "max": float(values.max())}
