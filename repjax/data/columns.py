"""Converting between column indices and the names or numbers that a user gives."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from ..errors import InputError, format_brief, format_value, suggest_choice

ColumnNames = Sequence[str | None]
"""Each column's header, or None if the table has no header."""

_MAX_LISTED_COLUMNS = 8
_MAX_SUGGESTION_LENGTH = 300


def resolve_column(column: Any, names: ColumnNames) -> int:
    """Return the index from 0 of `column`, which is a header or a number from 1."""
    if isinstance(column, int) and not isinstance(column, bool) and 1 <= column <= len(names):
        return column - 1
    if not isinstance(column, str) or not any(names):
        suffix = ", or a header's name in quotes" if any(names) else "; the table has no header"
        raise InputError(
            f"has {format_brief(column)}. Give a number from 1 to {len(names)}{suffix}."
        )
    for normalize in (str, _normalize_header):  # An exact match takes precedence.
        matches = [
            index
            for index, name in enumerate(names)
            if name and normalize(name) == normalize(column)
        ]
        if len(matches) == 1:
            return matches[0]
    if matches:
        raise InputError(
            f"has {format_value(column)}, which matches several columns. Give its number."
        )
    suggestion = suggest_choice(column, filter(None, names))[:_MAX_SUGGESTION_LENGTH]
    raise InputError(f"has {format_value(column)}, which matches no column. {suggestion}")


def _normalize_header(header: str) -> str:
    return " ".join(header.split()).casefold()


def resolve_columns(columns: Sequence[Any], names: ColumnNames) -> list[int]:
    """Return the indices of `columns`. A range such as "2-65" includes both its bounds."""
    indices: list[int] = []
    for column in columns:
        range_match = column not in names and re.fullmatch(r"(\d+)-(\d+)", str(column))
        bounds = map(int, range_match.groups()) if range_match else [column]
        bound_indices = [resolve_column(bound, names) for bound in bounds]
        indices += range(min(bound_indices), max(bound_indices) + 1)
    if len(set(indices)) < len(indices):
        raise InputError(f"= {format_brief(columns)} repeats one. Give each once.")
    return indices


def format_columns(indices: list[int], names: ColumnNames) -> str:
    """Return the value of the parameter `columns` that selects `indices`."""
    columns: list[str | int] = []
    if len(indices) <= _MAX_LISTED_COLUMNS:
        for index in indices:
            name = names[index]
            columns.append(name if name and names.count(name) == 1 else index + 1)
        return format_value(columns)
    # Consecutive indices have the same offset from their position in the list.
    for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        numbers = [index + 1 for _, index in run]
        columns.append(f"{numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else numbers[0])
    return format_value(columns)


def get_names_or_numbers(indices: Sequence[int], names: ColumnNames) -> list[str | int]:
    """Return the header of each column, or its number from 1 if it has none."""
    return [names[index] or index + 1 for index in indices]
