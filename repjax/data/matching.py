"""Pairing the rows, or the columns, of two tables by their names."""

from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, format_brief
from .cells import UNNAMED_HEADER_PATTERN
from .ids import normalize_id

NamedColumn = tuple[str | None, Any]
"""A column's header, if the table has one, and its cells."""


class RowNames(NamedTuple):
    """A table's columns that are not data, by case-folded header. An unnamed one has ""."""

    ids: dict[str, pd.Series]
    """The columns that identify the rows."""
    unused: dict[str, pd.Series]
    """The others. They pair rows only with a column that has the same header."""

    @property
    def columns(self) -> dict[str, pd.Series]:
        return self.unused | self.ids

    @classmethod
    def from_columns(
        cls, content: Any, ids: list[NamedColumn], unused: list[NamedColumn]
    ) -> "RowNames":
        """If `content` is a DataFrame, its index is one of the ids."""
        if isinstance(content, pd.DataFrame):
            ids = [(content.index.name, content.index.to_flat_index()), *ids]
        return cls(_index_by_header(ids), _index_by_header(unused))


NO_ROW_NAMES = RowNames({}, {})


class _HeaderPair(NamedTuple):
    left: str
    right: str


def _index_by_header(columns: list[NamedColumn]) -> dict[str, pd.Series]:
    cells_by_header = {}
    for header, cells in columns:
        header = "" if header is None else str(header).strip().casefold()
        cells_by_header["" if UNNAMED_HEADER_PATTERN.fullmatch(header) else header] = pd.Series(
            cells
        )
    return cells_by_header


def match_rows(left: RowNames, right: RowNames, advice: str) -> Any:
    """Return the index in `right` of each row of `left`, or a full slice to pair by position.

    `advice` is appended to any error message.
    """
    header_pairs = _choose_header_pairs(left, right)
    orders = [
        match_names(left.columns[pair.left], right.columns[pair.right], "row", advice)
        for pair in header_pairs
    ]
    for pair, order in zip(header_pairs[1:], orders[1:], strict=True):
        if not np.array_equal(order, orders[0]):
            raise InputError(
                "have their rows in one order by the columns "
                f"{format_brief(tuple(header_pairs[0]))}, and in another by "
                f"{format_brief(tuple(pair))}. Keep one id column in each table. {advice}"
            )
    return orders[0] if orders else slice(None)


def _choose_header_pairs(left: RowNames, right: RowNames) -> list[_HeaderPair]:
    """Return the pairs of columns by which to match rows. `match_names` rejects a mismatch."""

    def filter_equal_id_sets(pairs: list[_HeaderPair]) -> list[_HeaderPair]:
        return [
            pair
            for pair in pairs
            if _to_id_set(left.columns[pair.left]) == _to_id_set(right.columns[pair.right])
        ]

    shared_pairs = [
        _HeaderPair(header, header) for header in left.columns if header and header in right.columns
    ]
    shared_id_pairs = [
        pair for pair in shared_pairs if pair.left in left.ids or pair.right in right.ids
    ]
    if shared_id_pairs:
        return shared_id_pairs
    named_id_pairs = _list_header_pairs(filter(None, left.ids), filter(None, right.ids))
    if matching_pairs := filter_equal_id_sets(named_id_pairs):
        return matching_pairs
    unique_pairs = [pair for pair in shared_pairs if left.columns[pair.left].is_unique]
    if matching_pairs := filter_equal_id_sets(unique_pairs):
        return matching_pairs

    # A default index gives only positions, so it pairs only with the other table's index.
    left_ids = _list_explicit_ids(left)
    right_ids = _list_explicit_ids(right)
    explicit_pairs = _list_header_pairs(left_ids, right_ids)
    index_pairs = [_HeaderPair("", "")] if "" in left.ids and "" in right.ids else []
    reordered_index_pairs = index_pairs if "" in left_ids + right_ids else []
    return (
        filter_equal_id_sets(explicit_pairs + reordered_index_pairs)
        or explicit_pairs
        or unique_pairs
        or index_pairs + filter_equal_id_sets(shared_pairs)
    )


def _list_header_pairs(
    left_headers: Iterable[str], right_headers: Iterable[str]
) -> list[_HeaderPair]:
    return [_HeaderPair(*headers) for headers in product(left_headers, right_headers)]


def _list_explicit_ids(names: RowNames) -> list[str]:
    """Return the ids' headers, except that of an unnamed index that counts from 0 or 1."""
    return [header for header, cells in names.ids.items() if header or not _is_counter(cells)]


def _is_counter(cells: pd.Series) -> bool:
    names = list(map(normalize_id, cells))
    return any(names == list(map(str, range(start, start + len(names)))) for start in (0, 1))


def _to_id_set(cells: pd.Series) -> set[str]:
    return set(map(normalize_id, cells.unique().tolist()))


def match_names(left_names: Any, right_names: Any, axis_name: str, advice: str) -> Any:
    """Return the index in `right_names` of each of `left_names`.

    `axis_name` is "row" or "column", and `advice` is appended to any error message.
    """
    left = pd.Index(map(normalize_id, left_names))
    right = pd.Index(map(normalize_id, right_names))
    if left.equals(right):
        return np.arange(len(right))
    unmatched_names = [*right.difference(left), *left.difference(right)]
    if unmatched_names:
        raise InputError(
            f"both name their {axis_name}s, but only one has {format_brief(unmatched_names[0])}. "
            f"{advice}"
        )
    repeated_names = [*right[right.duplicated()], *left[left.duplicated()]]
    if repeated_names:
        raise InputError(
            f"have their {axis_name}s in two orders, and {format_brief(repeated_names[0])} "
            f"repeats. {advice}"
        )
    return right.get_indexer(left)
