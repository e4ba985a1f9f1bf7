"""Selection and naming of the variable that an analysis describes: regret, or another metric."""

import difflib
import json
import warnings
from typing import NamedTuple

import numpy as np
import xarray as xr

from .._config import registry
from ..errors import InputError, RepjaxWarning, format_value

REGRET = "regret"


class UndefinedMetricWarning(RepjaxWarning):
    """A metric is NaN in some seeds of a cell that has results."""


class SelectedMetric(NamedTuple):
    name: str
    values: xr.DataArray
    """The final value [policy, *axes, seed]. It is NaN in a seed where the metric is undefined."""
    has_result: xr.DataArray
    """False [policy, *axes] for a cell that was skipped, failed or is unfinished."""

    @property
    def is_regret(self) -> bool:
        return self.name == REGRET

    def describe_undefined_values(self) -> list[str]:
        """Return a sentence for each policy that has NaN seeds in a cell with results."""
        is_undefined = self.values.isnull() & self.has_result
        sentences = []
        for label, selector in _list_policy_selectors(self.values):
            undefined_count = int(is_undefined.isel(selector).sum())
            defined_count = int(self.values.isel(selector).count())
            subject = f"{self.name} of {label}" if label else self.name
            if undefined_count and defined_count:
                run_count = undefined_count + defined_count
                sentences.append(
                    f"{subject} is NaN in {undefined_count:,} of {run_count:,} runs. Its "
                    "statistics use only the seeds in which it is defined."
                )
            elif undefined_count:
                sentences.append(f"{subject} is NaN in every seed, so it has no statistics.")
        return sentences

    def warn_about_undefined_values(self, stacklevel: int = 2) -> None:
        for sentence in self.describe_undefined_values():
            warnings.warn(sentence, UndefinedMetricWarning, stacklevel=stacklevel + 1)


def select_metric(results: xr.Dataset, metric: str) -> SelectedMetric:
    """Return the metric or diagnostic called `metric`, which some policy of `results` must have."""
    if REGRET not in results:
        raise InputError(f'The results have no "{REGRET}". Pass those of a sweep, with it.')
    stored_names = list_stored_metrics(results)
    if not isinstance(metric, str) or metric not in stored_names:
        raise InputError(_describe_unknown_metric(metric, stored_names))
    has_result = results[REGRET].notnull()
    if "seed" in has_result.dims:
        has_result = has_result.all("seed")
    values = results[metric].transpose(*results[REGRET].dims).where(has_result)
    if has_result.any() and values.isnull().all():
        labels = ", ".join(label for label, _ in _list_policy_selectors(values))
        raise InputError(
            f"metric = {format_value(metric)} is NaN in every seed of {labels or 'the results'}: "
            "the policy does not record it, or it is never defined. Choose another policy, or a "
            f"metric from: {', '.join(name for name in stored_names if results[name].count())}."
        )
    return SelectedMetric(metric, values, has_result)


def list_stored_metrics(results: xr.Dataset) -> list[str]:
    """Return "regret", then the names of the metrics and diagnostics that have its dimensions."""
    dims = set(results[REGRET].dims)
    names = [
        str(name)
        for name, values in results.data_vars.items()
        if set(values.dims) == dims and values.dtype.kind in "iuf"
    ]
    return list(dict.fromkeys([REGRET, *names]))


def list_requested_metrics(results: xr.Dataset) -> list[str]:
    """Return the names in the spec's `metrics` that have a value in `results`."""
    names = json.loads(results.attrs.get("metrics", "[]"))
    return [name for name in names if name in results and results[name].count()]


def get_statistic_name(metric: str, quantile: float | None = None) -> str:
    """Return the label of the mean or the `quantile` of `metric`, as plain text."""
    return f"mean {metric}" if quantile is None else f"{quantile:g} quantile of {metric}"


def _describe_unknown_metric(metric: object, stored_names: list[str]) -> str:
    message = (
        f"metric = {format_value(metric)} is not in the results, which store: "
        f"{', '.join(stored_names)}."
    )
    candidates = dict.fromkeys([*stored_names, *registry.METRICS])
    (nearest_name,) = difflib.get_close_matches(str(metric).lower(), candidates, n=1) or [None]
    if nearest_name not in (None, metric):
        message += f' Did you mean "{nearest_name}"?'
    is_missing_builtin = nearest_name is not None and nearest_name not in stored_names
    example = f', as in metrics = ["{nearest_name}"]' if is_missing_builtin else ""
    return f"{message} A built-in metric is stored only if it is in the spec's `metrics`{example}."


def _list_policy_selectors(values: xr.DataArray) -> list[tuple[str, dict[str, int]]]:
    """Return each policy's label, and its argument for `isel`. A run of `simulate` has no label."""
    labels = list(map(str, np.ravel(values.coords.get("policy", ""))))
    if "policy" not in values.dims:
        return [(labels[0], {})]
    return [(label, {"policy": index}) for index, label in enumerate(labels)]
