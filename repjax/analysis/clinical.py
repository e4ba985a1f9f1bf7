"""The clinical scores of a card sorting test."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from ..envs.wcst import (
    CLINICAL_CARD_COUNT,
    CLINICAL_RULES,
    CLINICAL_STREAK_LENGTH,
    PILE_COUNT,
    RULES,
)
from ..errors import InputError, format_value
from .participants import score_participants

_REQUIRED_COLUMNS = (*RULES, "choice")
_PILE_NUMBERS = tuple(range(1, PILE_COUNT + 1))
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_REQUIRED_COLUMNS, _PILE_NUMBERS),
    "rule": RULES,
    "correct": (False, True),
}


def clinical_scores(
    log: xr.Dataset | pd.DataFrame | Mapping[str, Any], by: str | Sequence[str] | None = None
) -> xr.Dataset:
    """Score a log of the Wisconsin Card Sorting Test.

    As in the clinical test, scoring ends after 6 categories or 128 cards.

    Args:
        log: A DataFrame or a dict of columns with a row for each trial, in order, or the result of
            `trace_sorting`. In a Dataset the trials lie along `round`, and other dimensions are
            kept. A trial has `shape`, `number` and `colour`, the piles from 1 to 4 that match the
            card under each rule, and the `choice` of pile. An optional column `rule` has "shape",
            "number" or "colour"; without it, the rules follow the clinical schedule. An optional
            column `correct` is checked against the rules.
        by: For a table with several tests, the column or columns that identify a test. They become
            dimensions of the result. By default the table is one test.

    Returns:
        A Dataset with these variables.

        - `categories`: the number of rules under which 10 consecutive sorts were correct.
        - `perseverative_errors`: the number of incorrect sorts that the previous rule would have
          rewarded. This is not Heaton's count, so his norms do not apply.
        - `trials_to_first_category`, including its last 10; NaN if none was completed.
        - `errors` and `trials`: the numbers of incorrect sorts, and of sorts that were scored.

    Raises:
        InputError: If `log` is empty, a column is missing or has an invalid value, `correct`
            contradicts the rules, or `by` is given with a Dataset. Without `by`, also if a table
            appears to contain several tests: its `trial` column or its index restarts, or a column
            such as `subject` has several values.

    Examples:
        Twelve sorts by colour complete the first category, and then perseverate twice.

        >>> import pandas as pd
        >>> from repjax.analysis import clinical_scores
        >>> log = pd.DataFrame({"shape": 1, "number": 2, "colour": 3, "choice": [3] * 12})
        >>> scores = clinical_scores(log)
        >>> scores.categories.item(), scores.perseverative_errors.item()
        (1, 2)
    """
    if isinstance(log, xr.Dataset) and by is not None:
        raise InputError(
            f"by = {format_value(by)} applies only to tables. Omit it: the dimensions of a Dataset "
            "are kept."
        )
    if isinstance(log, xr.Dataset):
        return _score_trials(_as_dataset(log))
    _as_dataset(log)  # Validates the columns before the table is split.
    return score_participants(log, by, lambda table: _score_trials(_as_dataset(table)))


def _score_trials(trials: xr.Dataset) -> xr.Dataset:
    """Score all tests at once. Every array in the loop has one element for each test."""
    codes = {str(name): _encode_column(str(name), column) for name, column in trials.items()}
    matching_piles = np.stack([codes[name] for name in RULES])
    template = trials["choice"].isel(round=0, drop=True)

    category_count = np.zeros(template.shape, int)
    trial_count = np.zeros(template.shape, int)
    error_count = np.zeros(template.shape, int)
    perseverative_error_count = np.zeros(template.shape, int)
    trials_to_first_category = np.full(template.shape, np.nan)
    run_length = np.zeros(template.shape, int)
    rule = np.full(template.shape, -1)
    previous_rule = np.full(template.shape, -1)
    is_rule_completed = np.zeros(template.shape, bool)

    for trial_index in range(min(trials.sizes["round"], CLINICAL_CARD_COUNT)):
        is_scored = category_count < len(CLINICAL_RULES)
        scheduled_rule = np.take(CLINICAL_RULES, category_count, mode="clip")
        next_rule = codes["rule"][..., trial_index] if "rule" in codes else scheduled_rule
        is_same_rule = next_rule == rule
        previous_rule = np.where(is_same_rule, previous_rule, rule)
        rule = next_rule

        matches_by_rule = matching_piles[..., trial_index] == codes["choice"][..., trial_index]
        is_correct = np.choose(rule, matches_by_rule)
        if "correct" in codes:
            is_mismatch = is_scored & (is_correct != codes["correct"][..., trial_index])
            _check_feedback(is_mismatch, is_correct, rule, trial_index)

        run_length = np.where(is_correct, run_length * is_same_rule + 1, 0)
        was_completed = is_rule_completed & is_same_rule
        completes_category = is_scored & (run_length == CLINICAL_STREAK_LENGTH) & ~was_completed
        is_rule_completed = completes_category | was_completed
        trials_to_first_category = np.where(
            completes_category & (category_count == 0), trial_index + 1, trials_to_first_category
        )

        is_error = is_scored & ~is_correct
        matches_previous_rule = np.choose(previous_rule, matches_by_rule, mode="clip")
        is_perseverative = is_error & (previous_rule >= 0) & matches_previous_rule
        category_count += completes_category
        perseverative_error_count += is_perseverative
        error_count += is_error
        trial_count += is_scored

    scores = {
        "categories": category_count,
        "perseverative_errors": perseverative_error_count,
        "trials_to_first_category": trials_to_first_category,
        "errors": error_count,
        "trials": trial_count,
    }
    variables = {name: (template.dims, score) for name, score in scores.items()}
    return xr.Dataset(variables, template.coords)


def _as_dataset(log: Any) -> xr.Dataset:
    """Validate `log`, and return its scored columns with the same dimensions and `round` last."""
    if not isinstance(log, Mapping | pd.DataFrame):
        raise InputError(
            f"log is a {type(log).__name__}. Pass a table of trials: a pandas DataFrame, a dict "
            "of columns, or the result of trace_sorting."
        )
    for name in _REQUIRED_COLUMNS:
        if name not in log:
            raise InputError(
                f'log has no column "{name}", only {format_value(list(log))}. '
                f"Give it {', '.join(_REQUIRED_COLUMNS)}, each a pile from 1 to {PILE_COUNT}."
            )
    names = [name for name in _ALLOWED_VALUES if name in log]
    if isinstance(log, xr.Dataset):
        if "round" not in log["choice"].dims:
            raise InputError('log has no dimension "round". Rename the trials\' dimension to that.')
        arrays = xr.broadcast(*(log[name].reset_coords(drop=True) for name in names))
        trials = xr.Dataset(dict(zip(names, arrays, strict=True))).transpose(..., "round")
    else:
        columns = {name: np.asarray(log[name], object) for name in names}
        trial_count = columns["choice"].size
        for name, column in columns.items():
            if column.ndim != 1 or column.size != trial_count:
                raise InputError(
                    f'log\'s column "{name}" has shape {column.shape}. Give every column one '
                    f'value for each of the {trial_count} trials in "choice".'
                )
        trials = xr.Dataset({name: ("round", column) for name, column in columns.items()})
    if not trials.sizes["round"]:
        raise InputError("log has no trials. Give it one or more.")
    return trials


def _encode_column(name: str, column: xr.DataArray) -> NDArray[np.intp]:
    """Return the index of each value in `_ALLOWED_VALUES[name]`."""
    allowed_values = _ALLOWED_VALUES[name]
    values = column.values
    # A comparison with pd.NA has no truth value, so missing values become NaN.
    comparable = np.where(pd.isna(values), np.nan, values) if values.dtype == object else values
    matches = np.stack([comparable == value for value in allowed_values])
    is_valid = matches.any(axis=0)
    if not is_valid.all():
        index = tuple(np.argwhere(~is_valid)[0])
        location = _format_location(index[:-1], index[-1])
        raise InputError(
            f"log has {name} = {format_value(values[index])} in {location}. "
            f"Use one of {format_value(allowed_values)}."
        )
    return matches.argmax(axis=0)


def _check_feedback(is_mismatch: Any, is_correct: Any, rule: Any, trial_index: int) -> None:
    """Raise for the first test whose `correct` column disagrees with `rule` in this trial."""
    if not is_mismatch.any():
        return
    log_index = np.unravel_index(is_mismatch.argmax(), is_mismatch.shape)
    recorded = format_value(not is_correct[log_index])
    rule_name = format_value(RULES[rule[log_index]])
    outcome = "right" if is_correct[log_index] else "wrong"
    raise InputError(
        f"log has correct = {recorded} in {_format_location(log_index, trial_index)}, but under "
        f"the rule {rule_name} that sort is {outcome}. Check the piles' numbers, and give a column "
        '"rule" if the rules ran in another order.'
    )


def _format_location(log_index: tuple[Any, ...], trial_index: Any) -> str:
    suffix = f" of log {format_value(log_index)}" if log_index else ""
    return f"trial {trial_index + 1}{suffix}"
