"""Bootstrap intervals that resample seeds, whose values correlate across τ and policies."""

import math

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ..errors import InputError, as_integer, as_number, format_value

FloatArray = NDArray[np.float64]

RESAMPLES = 500
_MIN_TAIL_SEEDS = 10
_MAX_BATCH_WEIGHTS = 2**22
"""The maximum number of resampling weights in memory at once."""


def validate_quantile(quantile: float | None, seed_count: int) -> float | None:
    """Return `quantile` if it is in (0, 1) and has enough seeds beyond it to be estimated."""
    if quantile is None:
        return None
    quantile = as_number("quantile", quantile)
    if not 0 < quantile < 1:
        raise InputError(
            f"quantile = {format_value(quantile)} must lie between 0 and 1, such as 0.99."
        )
    tail_probability = min(quantile, 1 - quantile)
    min_seed_count = math.ceil(_MIN_TAIL_SEEDS / tail_probability - 1e-6)
    if seed_count < min_seed_count:
        raise InputError(
            f"quantile = {format_value(quantile)} has fewer than {_MIN_TAIL_SEEDS} of the "
            f"{seed_count:,} seeds beyond it. Run {min_seed_count:,} seeds or more, or choose one "
            "nearer 0.5."
        )
    return quantile


def compute_statistic(values: FloatArray, quantile: float | None) -> FloatArray:
    """Return `quantile` of `values` [..., seeds] over the seeds, or the mean if it is None."""
    return values.mean(axis=-1) if quantile is None else np.quantile(values, quantile, axis=-1)


def resample_statistic(
    values: FloatArray, resamples: int, seed: int, quantile: float | None = None
) -> FloatArray:
    """Return the statistic [resamples, ...] of each resample of `values` [..., seeds].

    All cells use the same resamples. With fewer than two seeds the result is NaN.
    """
    resamples = as_integer("resamples", resamples, 2)
    seed_count = values.shape[-1]
    if seed_count < 2:
        return np.full((resamples, *values.shape[:-1]), np.nan)
    rng = np.random.default_rng(as_integer("seed", seed, 0))
    max_batch_size = max(_MAX_BATCH_WEIGHTS // seed_count, 1)
    batches = []
    for start in range(0, resamples, max_batch_size):
        batch_size = min(max_batch_size, resamples - start)
        seed_indices = rng.integers(seed_count, size=(batch_size, seed_count))
        if quantile is None:
            counts = np.stack([np.bincount(row, minlength=seed_count) for row in seed_indices])
            batches.append(np.tensordot(counts / seed_count, values, axes=(1, -1)))
        else:
            quantiles = [compute_statistic(values[..., row], quantile) for row in seed_indices]
            batches.append(np.stack(quantiles))
    return np.concatenate(batches)


def compute_percentile_interval(samples: FloatArray) -> FloatArray:
    """Return the endpoints [2, ...] of the central 95 % of `samples` along the first axis."""
    return np.quantile(samples, [0.025, 0.975], axis=0)


def mean_interval(values: xr.DataArray, *, resamples: int = RESAMPLES, seed: int = 0) -> xr.Dataset:
    """Return the mean over seeds, with its 95 % bootstrap interval.

    Args:
        values: An array with a `seed` dimension, such as a sweep's `regret`.
        resamples: The number of bootstrap resamples, at least 2.
        seed: The random seed of the resampling.

    Returns:
        The mean as `value` and the interval as `low` and `high`, over the other dimensions of
        `values`. With one seed, `low` and `high` are NaN.

    Raises:
        InputError: If `values` has no `seed` dimension, or `resamples` or `seed` is invalid.

    Examples:
        >>> import xarray as xr
        >>> from repjax.analysis import mean_interval
        >>> mean = mean_interval(xr.DataArray([1.0, 2.0, 3.0, 4.0], dims="seed"))
        >>> mean.value.item()
        2.5
        >>> bool(mean.low < mean.value < mean.high)
        True
    """
    if "seed" not in values.dims:
        raise InputError('values has no dimension "seed". Pass every seed, not their mean.')
    return estimate_statistic(values, None, resamples, seed)


def estimate_statistic(
    values: xr.DataArray, quantile: float | None, resamples: int = RESAMPLES, seed: int = 0
) -> xr.Dataset:
    """Return `quantile` over seeds, or the mean if it is None, in the form of `mean_interval`."""
    seeds_last = values.transpose(..., "seed").values
    template = values.mean("seed", skipna=False)
    value = template.copy(data=compute_statistic(seeds_last, quantile))
    low, high = compute_percentile_interval(
        resample_statistic(seeds_last, resamples, seed, quantile)
    )
    return xr.Dataset({"value": value, "low": value.copy(data=low), "high": value.copy(data=high)})


def estimate_over_defined_seeds(
    values: xr.DataArray, quantile: float | None = None, resamples: int = RESAMPLES, seed: int = 0
) -> xr.Dataset:
    """Return `estimate_statistic`, computed in each cell from the seeds that are not NaN."""
    values = values.transpose(..., "seed")
    estimate = estimate_statistic(values, quantile, resamples, seed)
    is_defined = values.notnull().values
    is_partly_defined = is_defined.any(axis=-1) & ~is_defined.all(axis=-1)
    for cell_index in map(tuple, np.argwhere(is_partly_defined)):
        defined_values = values[cell_index].dropna("seed")
        for name, scalar in estimate_statistic(defined_values, quantile, resamples, seed).items():
            estimate[name][cell_index] = scalar.item()
    return estimate
