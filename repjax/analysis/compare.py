"""Compare a policy's regret with the paper's bound, or any metric with another policy's."""

import xarray as xr

from ..errors import InputError, as_choice
from .bootstrap import RESAMPLES, estimate_over_defined_seeds, mean_interval
from .metric_selection import select_metric
from .theory import AXES, bound


def select_policy(results: xr.Dataset, policy: str | None) -> xr.Dataset:
    """Return the results with the label `policy`, which may be None if there is only one."""
    if "policy" not in results.dims:
        return results
    labels = [str(label) for label in results.policy.values]
    if policy is None and len(labels) > 1:
        raise InputError(f"The results contain several policies. Pass one of: {', '.join(labels)}.")
    label = labels[0] if policy is None else as_choice("policy", policy, labels)
    return results.sel(policy=label)


def get_scaling_axes(results: xr.Dataset) -> list[xr.DataArray]:
    """Return the coordinates d, r, N and tau, or raise `InputError` if one is missing."""
    for axis in AXES:
        if axis not in results.coords:
            raise InputError(f'The results have no coordinate "{axis}". Pass those of a sweep.')
    return [results[axis] for axis in AXES]


def regret_over_bound(
    results: xr.Dataset, *, resamples: int = RESAMPLES, seed: int = 0
) -> xr.Dataset:
    """Return each cell's mean regret divided by d√(τrN) + τr√N.

    Args:
        results: The results of a sweep, with the coordinates `d`, `r`, `N` and `tau`.
        resamples: The number of bootstrap resamples, at least 2.
        seed: The random seed of the resampling.

    Returns:
        The ratio as `value` and its 95 % bootstrap interval as `low` and `high`, over the
        dimensions of `results.regret` other than `seed`.

    Raises:
        InputError: If a coordinate or the `seed` dimension is missing, or `resamples` or `seed` is
            invalid.
    """
    d, r, N, tau = get_scaling_axes(results)
    return mean_interval(results.regret / bound(d, r, N, tau), resamples=resamples, seed=seed)


def paired_difference(
    results: xr.Dataset,
    policy: str,
    baseline: str,
    *,
    metric: str = "regret",
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> xr.Dataset:
    """Return each cell's mean `metric` of `policy` minus that of `baseline`.

    Both policies played the same tasks, so the difference is taken for each seed. A seed in which
    either value is NaN is omitted, with a `RepjaxWarning`.

    Args:
        results: The results of a sweep, with a `policy` dimension.
        policy: The label of the policy to compare.
        baseline: The label of the policy whose value is subtracted.
        metric: The name of the metric or diagnostic to compare.
        resamples: The number of bootstrap resamples, at least 2.
        seed: The random seed of the resampling.

    Returns:
        The difference as `value` and its 95 % bootstrap interval as `low` and `high`, over the
        dimensions of `results.regret` other than `policy` and `seed`.

    Raises:
        InputError: If the `policy` or `seed` dimension is missing, a label or `metric` is unknown,
            either policy lacks `metric`, or `resamples` or `seed` is invalid.

    Examples:
        >>> import xarray as xr
        >>> from repjax.analysis import paired_difference
        >>> regret = (("policy", "seed"), [[12.0, 52.0], [10.0, 50.0]])
        >>> results = xr.Dataset({"regret": regret}, {"policy": ["a", "b"]})
        >>> difference = paired_difference(results, "a", "b")
        >>> difference.value.item(), difference.low.item(), difference.high.item()
        (2.0, 2.0, 2.0)
    """
    for dim in ("policy", "seed"):
        if dim not in results.dims:
            raise InputError(f'The results have no dimension "{dim}". Pass those of a sweep.')
    policy_metric = select_metric(select_policy(results, policy), metric)
    baseline_metric = select_metric(select_policy(results, baseline), metric)
    policy_metric.warn_about_undefined_values()
    baseline_metric.warn_about_undefined_values()
    differences = policy_metric.values - baseline_metric.values
    return estimate_over_defined_seeds(differences, None, resamples, seed)
