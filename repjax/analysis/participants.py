"""Split one table of card sorting trials into the tests of its participants."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import InputError, as_choice, format_value, prefix_errors

_TRIAL_COLUMN = re.compile(r"(trial|round)s?[\W_]?(n|no|nr|num|number|id|index)?|t", re.I)
_PARTICIPANT_COLUMN = re.compile(
    r"(person|participant|subject|subj|sub|patient|user|session|visit|seed)[\W_]?"
    r"(id|no|nr|num|number|code|name)?|p?id|name",
    re.I,
)


def score_participants(
    log: Any, by: str | Sequence[str] | None, score_fn: Callable[[pd.DataFrame], xr.Dataset]
) -> xr.Dataset:
    """Return each test's scores along the columns `by`. Without `by`, `log` must be one test."""
    table = _as_table(log)
    if by is None:
        _require_one_participant(table)
        _require_trial_order(table, log.index if isinstance(log, pd.DataFrame) else None)
        return score_fn(table)

    requested_columns = [by] if isinstance(by, str) else by
    columns = [as_choice("by", name, table.columns) for name in requested_columns]
    if not columns or table[columns].isna().any(axis=None):
        raise InputError(
            f"by = {format_value(by)} must name a column that has a value in every trial."
        )
    scores = {}
    for participant, trials in table.groupby(columns, sort=False, observed=True):
        label = ", ".join(
            f"{name} = {format_value(value)}"
            for name, value in zip(columns, participant, strict=True)
        )
        with prefix_errors(f"{label}:"):
            _require_trial_order(trials, None)
            scores[participant] = {name: score.item() for name, score in score_fn(trials).items()}
    multi_index = pd.MultiIndex.from_tuples(list(scores), names=columns)
    index = multi_index if len(columns) > 1 else multi_index.get_level_values(0)
    return pd.DataFrame(scores.values(), index).to_xarray()


def _as_table(log: Any) -> pd.DataFrame:
    """Return `log` with string column names, and with its named index levels as columns."""
    if isinstance(log, pd.DataFrame):
        levels = [name for name in log.index.names if name is not None and name not in log]
        table = log.reset_index(levels) if levels else log
        return table.rename(columns=str)
    valid_shapes = (np.shape(log["choice"]), ())
    columns = {str(name): np.asarray(values, object) for name, values in log.items()}
    return pd.DataFrame(
        {name: column for name, column in columns.items() if column.shape in valid_shapes}
    )


def _require_one_participant(table: pd.DataFrame) -> None:
    for name in filter(_PARTICIPANT_COLUMN.fullmatch, table.columns):
        participant_count = table[name].nunique()
        if 1 < participant_count < len(table):
            raise InputError(
                f'log has {participant_count} values of "{name}". Score each with by="{name}".'
            )


def _require_trial_order(table: pd.DataFrame, index: pd.Index | None) -> None:
    """Raise if a trial column fails to increase or, if there is none, if `index` restarts."""
    trial_columns = list(filter(_TRIAL_COLUMN.fullmatch, table.columns))
    counters = [(format_value(name), table[name]) for name in trial_columns]
    if not trial_columns and index is not None:
        counters = [("the index", index)]
    for name, values in counters:
        if isinstance(values, pd.MultiIndex):
            values = values.get_level_values(-1)
        numbers = pd.to_numeric(pd.Series(list(values)), errors="coerce").to_numpy(float)
        non_increasing_rows = np.flatnonzero(np.diff(numbers) <= 0)
        if not non_increasing_rows.size:
            continue
        row = non_increasing_rows[0]
        # An index that only repeats or is shuffled is no evidence of several tests.
        is_restart = numbers[row + 1] == numbers[0] < numbers[row]
        if trial_columns or is_restart:
            raise InputError(
                f"log goes from {numbers[row]:g} to {numbers[row + 1]:g} in {name}, at "
                f"row {row + 2}. For several tests, name the columns that identify each, as in "
                'by="person"; within one, sort the trials.'
            )
