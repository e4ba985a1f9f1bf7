"""Functions of mean results, with 95 % intervals from a bootstrap over seeds."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

import repjax
from repjax.analysis import Estimate
from repjax.analysis.bootstrap import RESAMPLES, compute_percentile_interval, resample_statistic


def sweep_policies(
    env: dict[str, Any], *policies: str | dict[str, Any], **options: Any
) -> xr.Dataset:
    """Run a sweep, on `subspace` unless `env` has a name. `options` are top-level spec keys."""
    tables = [{"name": policy} if isinstance(policy, str) else policy for policy in policies]
    return repjax.run_sweep({"env": {"name": "subspace"} | env, "policy": tables, **options})


def bootstrap_statistic(statistic: Callable[[np.ndarray], float], values: xr.DataArray) -> Estimate:
    """Estimate `statistic` of the mean of `values` over seeds."""
    samples = values.transpose(..., "seed").values
    resampled_statistics = [
        statistic(means) for means in resample_statistic(samples, RESAMPLES, seed=0)
    ]
    low, high = compute_percentile_interval(np.array(resampled_statistics))
    return Estimate(statistic(samples.mean(axis=-1)), low, high)


def estimate_exponent(values: xr.DataArray, dim: str, x: Any = None) -> Estimate:
    """Estimate the exponent along `dim`, averaged over other dims; `x` overrides its labels."""
    log_x = np.log(np.asarray(values[dim] if x is None else x, float))

    def fit_mean_slope(means: np.ndarray) -> float:
        log_means = np.log(means).reshape(log_x.size, -1)
        slopes, _ = np.polyfit(log_x, log_means, 1)
        return slopes.mean()

    return bootstrap_statistic(fit_mean_slope, values.transpose(dim, ...))


def estimate_ratio(numerator: xr.DataArray, denominator: xr.DataArray) -> Estimate:
    """Estimate the ratio of two means, resampling the same seeds in both."""
    pair = xr.DataArray([numerator.values, denominator.values], dims=("side", "seed"))
    return bootstrap_statistic(lambda means: means[0] / means[1], pair)
