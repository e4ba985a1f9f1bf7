"""The exception classes, and the validation and formatting of values for their messages."""

import difflib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, cast

PYTHON_HINT_PREFIX = "In Python,"
"""The prefix of a message's last sentence, if the command line should omit that sentence."""


class InputError(ValueError):
    """An argument, a spec or a data file is invalid. The message names the value and the fix.

    Examples:
        >>> import repjax
        >>> try:
        ...     repjax.envs.Subspace(d=0)
        ... except repjax.InputError as error:
        ...     print(error)
        d = 0 is too small. Use 1 or more.
    """


class ImpossibleError(InputError):
    """Values are valid individually but not in combination, such as r > d.

    A sweep skips such a cell with a `RepjaxWarning`, and runs the others.
    """


class SimulationError(RuntimeError):
    """A run produced no usable result, for example because its regret is NaN."""


class RepjaxWarning(UserWarning):
    """The category of repjax's warnings, which report what the caller may not have intended.

    To make them errors, call `warnings.simplefilter("error", repjax.RepjaxWarning)`.
    """


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of any InputError raised in this context."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{prefix} {error}") from error.__cause__


def format_value(value: Any) -> str:
    """Format `value` in the syntax of a spec."""
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    return str(value)


def format_duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 90 else f"{seconds:.2g} seconds"


def format_brief(value: object) -> str:
    """Return `format_value(value)`, truncated to fit on one line."""
    text = format_value(value)
    return text if len(text) <= 90 else f"{text[:80]} …"


def suggest_choice(value: Any, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice closest to `value`, or else lists all `choices`."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    if not choices_by_lowercase:
        return "It takes none."
    matches = difflib.get_close_matches(str(value).lower(), choices_by_lowercase, n=1)
    if matches:
        return f'Did you mean "{choices_by_lowercase[matches[0]]}"?'
    return f"Choose from: {', '.join(choices_by_lowercase.values())}."


def check_keys(table: Iterable[str], valid_keys: Iterable[str]) -> None:
    """Raise InputError for the first key of `table` that is not in `valid_keys`."""
    valid_keys = list(valid_keys)
    for key in table:
        if key not in valid_keys:
            raise InputError(f"has no key {format_value(key)}. {suggest_choice(key, valid_keys)}")


def as_choice(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise InputError(
            f"{name} = {format_value(value)} is not known. {suggest_choice(value, choices)}"
        )
    return value


def as_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        hint = " Write it without quotes." if isinstance(value, str) else ""
        raise InputError(f"{name} = {format_value(value)} must be a number.{hint}")
    if not -1e308 < cast(float, value) < 1e308:
        raise InputError(f"{name} = {format_value(value)} must be a finite number.")
    if float(value) < low:
        raise InputError(
            f"{name} = {format_value(value)} is too small. Use {format_value(low)} or more."
        )
    if float(value) > high:
        raise InputError(
            f"{name} = {format_value(value)} is too large. Use {format_value(high)} or less."
        )
    return float(value)


def as_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Validate and convert `value`, accepting 1e4 and 10000.0 as well as 10000."""
    number = as_number(name, value, low, high)
    if not number.is_integer():
        raise InputError(
            f"{name} = {format_value(value)} must be an integer, such as {math.ceil(number)}."
        )
    return int(value) if isinstance(value, Integral) else int(number)
