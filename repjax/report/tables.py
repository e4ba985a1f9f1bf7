"""Tables that compare the policies in each cell."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from ..analysis.bootstrap import estimate_over_defined_seeds
from ..analysis.metric_selection import REGRET, SelectedMetric, select_metric
from ..analysis.parameters import get_tuned_values
from ..sweep.component_config import format_inline
from ..sweep.store.assemble import TUNING_EDGE_VARIABLE, UNFINISHED_REASON
from .cells import ensure_policy_dim, find_varied_parameters, format_parameters, get_cell_dims
from .number_format import format_mean_and_error, format_number
from .scope import RELATIVE_ROUNDING_ERROR

SIGNIFICANCE_LEVEL = 0.05


def comparison_table(results: xr.Dataset, *, metric: str = "regret") -> pd.DataFrame:
    """Tabulate each policy's mean `metric` in each setting, and mark the lowest.

    Seeds in which `metric` is NaN are omitted, and a policy that lacks it has a row of NaN. Both
    give a `RepjaxWarning`.

    Args:
        results: The results of a sweep or of `simulate`.
        metric: The name of the metric or diagnostic to compare.

    Returns:
        A row for each policy, and under "mean", "error" and "bold" a column for each setting.
        `table["mean"]` is the mean and `table["error"]` its standard error. `table["bold"]`
        marks the lowest mean, and those that a two-sided paired t-test at 5 % cannot separate
        from it.

    Raises:
        InputError: If `metric` is unknown, or no policy has it.

    Examples:
        >>> import xarray as xr
        >>> from repjax.report import comparison_table
        >>> regret = [[1.0, 2.0, 3.0], [11.0, 12.5, 12.5]]
        >>> results = xr.Dataset({"regret": (("policy", "seed"), regret)}, {"policy": ["a", "b"]})
        >>> table = comparison_table(results)
        >>> table["mean", "regret"].to_dict()
        {'a': 2.0, 'b': 12.0}
        >>> table["bold", "regret"].to_dict()
        {'a': True, 'b': False}
    """
    results = ensure_policy_dim(results)
    selected_metric = select_metric(results, metric)
    selected_metric.warn_about_undefined_values()
    setting_labels = [
        format_parameters(parameters) or metric for parameters in list_cell_parameters(results)
    ]
    rows = pd.Index(results.policy.values, name="policy")
    columns = pd.Index(setting_labels, name="setting")
    frames = {
        str(name): pd.DataFrame(flatten_cells(results, values), rows, columns)
        for name, values in compare_policies(selected_metric).items()
    }
    return pd.concat(frames, axis=1)


def compare_policies(metric: SelectedMetric) -> xr.Dataset:
    """Return "mean", "error" and "bold" as in `comparison_table`, with the dimensions of the grid.

    With one seed, only the lowest mean is bold.
    """
    values = metric.values.reset_coords(drop=True)
    mean, error = compute_mean_and_error(values)
    best_policy_index = mean.fillna(np.inf).argmin("policy")
    differences = values - values.isel(policy=best_policy_index, drop=True)
    mean_difference, difference_error = compute_mean_and_error(differences)
    degrees_of_freedom = np.maximum(differences.count("seed") - 1, 1)
    critical_value = special.stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)
    margin = critical_value * difference_error.fillna(0)
    is_bold = mean_difference <= margin + RELATIVE_ROUNDING_ERROR * abs(mean)
    return xr.Dataset({"mean": mean, "error": error, "bold": is_bold})


def compute_mean_and_error(values: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Return the mean over the seeds that are not NaN, and its standard error, which needs two."""
    count = values.count("seed")
    mean = values.sum("seed") / count.where(count > 0)
    variance = ((values - mean) ** 2).sum("seed") / (count - 1).where(count > 1)
    return mean, (variance / count) ** 0.5


def format_seed_count(defined_count: int, seed_count: int) -> str:
    """Return the suffix of an entry that omits NaN seeds, or "" if it omits none."""
    return f" ({defined_count:,} of {seed_count:,} seeds)" if defined_count < seed_count else ""


def flatten_cells(results: xr.Dataset, values: xr.DataArray) -> Any:
    """Return `values` as an array of shape [policies, cells]."""
    array = values.transpose("policy", *get_cell_dims(results)).values
    return array.reshape(len(array), -1)


def list_cell_parameters(results: xr.Dataset) -> list[dict[str, Any]]:
    """Return each cell's values of the varied parameters, in the order of `flatten_cells`."""
    grid = results.regret.isel(seed=0, policy=[0])
    values_by_name = {
        name: flatten_cells(results, results[name].broadcast_like(grid))[0].tolist()
        for name in find_varied_parameters(results)
    }
    return [
        {name: values[cell_index] for name, values in values_by_name.items()}
        for cell_index in range(grid.size)
    ]


def build_mean_table(
    results: xr.Dataset, uses_paper_bound: bool, metric: str = REGRET
) -> pd.DataFrame:
    """Return the mean ± standard error, with a row for each cell and a column for each policy.

    If `uses_paper_bound`, an asterisk marks the cells outside the range of the paper's theorem.
    """
    selected_metric = select_metric(results, metric)

    def format_entry(
        mean: float,
        error: float,
        defined_count: int,
        has_result: bool,
        is_outside_theorem: bool,
        is_skipped: bool,
        reason: str,
    ) -> str:
        if defined_count:
            seed_count = format_seed_count(defined_count, results.sizes["seed"])
            suffix = "*" if is_outside_theorem and uses_paper_bound else " "
            return format_mean_and_error(mean, error) + seed_count + suffix
        if has_result:
            return "undefined"
        if is_skipped:
            return "skipped"
        return "unfinished" if reason == UNFINISHED_REASON else "failed"

    return build_cell_table(
        results,
        format_entry,
        *compute_mean_and_error(selected_metric.values),
        selected_metric.values.count("seed"),
        selected_metric.has_result,
        results.outside_theorem,
        results.skipped,
        results.reason,
    )


def build_seed_statistics_table(results: xr.Dataset, metric: str = REGRET) -> pd.DataFrame | None:
    """Return the median, mean and maximum over the seeds, or None with only one seed."""
    if results.sizes["seed"] <= 1:
        return None

    def format_entry(median: float, mean: float, maximum: float, defined_count: int) -> str:
        if not defined_count:
            return "–"
        magnitude = abs(mean) or abs(maximum)
        texts = (format_number(x, abs(mean) / 10, magnitude) for x in (median, mean, maximum))
        return " / ".join(texts) + format_seed_count(defined_count, results.sizes["seed"])

    values = select_metric(results, metric).values
    counts = values.count("seed")
    values = values.where(counts > 0, 0)  # NumPy warns about a cell that is entirely NaN.
    statistics = values.median("seed"), values.mean("seed"), values.max("seed")
    return build_cell_table(results, format_entry, *statistics, counts)


def compute_differences(results: xr.Dataset, metric: str) -> tuple[xr.DataArray, xr.DataArray]:
    """Return each seed's `metric` minus the first policy's, for each of the other policies.

    The second result is the rounding error of their mean, in each cell.
    """
    values = select_metric(results, metric).values
    magnitudes = abs(compute_mean_and_error(values)[0])
    others = {"policy": slice(1, None)}
    differences = values.isel(others) - values.isel(policy=0, drop=True)
    max_magnitudes = np.maximum(magnitudes.isel(others), magnitudes.isel(policy=0, drop=True))
    return differences, RELATIVE_ROUNDING_ERROR * xr.DataArray(max_magnitudes)


def build_difference_table(results: xr.Dataset, metric: str = REGRET) -> pd.DataFrame | None:
    """Return each policy's `metric` minus the first's, with its paired interval.

    The result is None if there is only one policy.
    """
    if results.sizes["policy"] == 1:
        return None

    def format_estimate(difference: float, low: float, high: float, tolerance: float) -> str:
        magnitude = np.nanmax(np.abs([difference, low, high]))
        if not magnitude > tolerance:
            return "0"
        if high - low < tolerance:
            return format_number(difference, 10 * tolerance, magnitude, "+")
        resolution = (high - low) / 2
        ends = ", ".join(format_number(end, resolution, magnitude) for end in (low, high))
        interval = f" [{ends}]" if np.isfinite(low) else ""
        return format_number(difference, resolution, magnitude, "+") + interval

    def format_entry(pair_count: int, *estimate: float) -> str:
        if not pair_count:
            return "–"
        return format_estimate(*estimate) + format_seed_count(pair_count, results.sizes["seed"])

    differences, tolerances = compute_differences(results, metric)
    estimate = estimate_over_defined_seeds(differences)
    return build_cell_table(
        results, format_entry, differences.count("seed"), *estimate.values(), tolerances
    )


def build_tuning_table(results: xr.Dataset) -> pd.DataFrame | None:
    """Return the values that tuning selected, or None if nothing was tuned.

    A dagger marks a value on the edge of its list of candidates.
    """
    values_by_name = get_tuned_values(results)
    if not values_by_name:
        return None

    def format_entry(edge_names: Any, *values: Any) -> str:
        assignments = []
        for name, value in zip(values_by_name, values, strict=True):
            if value != "" and not pd.isna(value):
                is_on_edge = name.removeprefix("policy_") in str(edge_names).split(", ")
                assignments.append(f"{name} = {format_inline(value)}" + ("†" if is_on_edge else ""))
        return ", ".join(assignments)

    table = build_cell_table(
        results, format_entry, results[TUNING_EDGE_VARIABLE], *values_by_name.values()
    )
    is_nonempty_column = (table != "").any().to_numpy()
    return table.loc[:, is_nonempty_column]


def build_cell_table(
    results: xr.Dataset, format_entry: Callable[..., str], *arrays: Any
) -> pd.DataFrame:
    """Return a row for each cell: its varied parameters, then an entry for each policy.

    `format_entry` is applied elementwise to `arrays`, each of shape [policy, *cell_dims].
    """
    flat_arrays = [flatten_cells(results, array) for array in arrays]
    with np.errstate(invalid="ignore"):
        entries = np.frompyfunc(format_entry, len(arrays), 1)(*flat_arrays)
    rows = [
        [*map(format_inline, parameters.values()), *cell_entries]
        for parameters, cell_entries in zip(list_cell_parameters(results), entries.T, strict=True)
    ]
    return pd.DataFrame(rows, columns=[*find_varied_parameters(results), *arrays[0].policy.values])
