"""Implicit feedback as adjacency lists: each line has a user and then that user's items."""

import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, format_brief, format_value
from .cells import MISSING_PATTERN, is_number, parse_number
from .ids import normalize_id
from .layout import SAMPLE_SIZE, SEPARATORS, Row, read_head, split_lines
from .rating_columns import is_rating_header, make_ambiguous_line_error
from .sources import File

_SEVERAL_IDS_PATTERN = re.compile(r"\d+([\s,;|:]+\d+)+|\[\d+[\d\s,]*\]?|\d+\]")


def read_lists(
    source: Any, first_line: int | None, missing: tuple[float | str, ...] | None, max_pairs: int
) -> pd.DataFrame:
    """Return a user and an item in each row, indexed by their source line or row, from 0."""
    if isinstance(source, File):
        rows = _collect_rows(_iter_file_rows(source, first_line or 1), max_pairs)
        if first_line is None:
            rows = _skip_header(rows)
    else:
        rows = _collect_rows(_iter_frame_rows(source, first_line), max_pairs)
    item_counts = [len(row.cells) - 1 for row in rows]
    pairs = pd.DataFrame(
        {
            "user": np.repeat(np.array([row.cells[0] for row in rows], object), item_counts),
            "item": np.array([cell for row in rows for cell in row.cells[1:]], object),
        },
        index=np.repeat([row.line - 1 for row in rows], item_counts),
        dtype=object,
    )
    if missing:
        missing_ids = set(map(normalize_id, missing))
        padding_items = [item for item in pairs.item.unique() if normalize_id(item) in missing_ids]
        pairs = pairs[~pairs.item.isin(padding_items)]
    if pairs.empty:
        raise InputError("has no items. Write a user and then their items on each line.")
    _check_cells(rows, pairs, missing)
    return pairs


def pad_lists(lists: Sequence[Any]) -> pd.DataFrame:
    """Return a table with one list in each row, and None after the end of the shorter ones."""
    for row_number, cells in enumerate(lists, start=1):
        if not pd.api.types.is_list_like(cells):
            raise InputError(
                f"row {row_number} is {format_brief(cells)}. Give a list: [user, *items]."
            )
    return pd.DataFrame(list(zip_longest(*lists)), dtype=object).T


def infer_list_lengths(file: File, first_line: int | None) -> set[int]:
    """Return the lines' item counts if the file may hold lists, and otherwise an empty set.

    Each user then has one line, without empty cells or fractions, and most lines repeat no item.
    This only chooses the advice in an error message.
    """
    users: set[str] = set()
    lengths: set[int] = set()
    last_items: set[str] = set()
    lines_with_repeats = 0
    header_width = 0
    for row in _iter_file_rows(file, first_line or 1):
        user, *items = row.cells[: row.width]
        if user in users or (users and "" in items):
            return set()
        if len(users) < SAMPLE_SIZE and any(parse_number(item) % 1 > 0 for item in items):
            return set()
        lines_with_repeats += len(set(items)) < len(items)
        if len(users) < SAMPLE_SIZE and is_rating_header(row):
            header_width = row.width
        elif not row.is_text:
            last_items.update(items[-1:])
        if users:  # The first line may be a header.
            lengths.add(len(items))
        users.add(user)
    if header_width > max(lengths, default=0):  # The header names every column.
        return set()
    is_binary = bool(last_items) and last_items <= {"0", "1"}
    has_many_repeats = 2 * lines_with_repeats >= len(users)
    if is_binary or has_many_repeats or max(lengths, default=0) < 2:
        return set()
    return lengths


def _iter_file_rows(file: File, first_line: int) -> Iterator[Row]:
    """Split the lines at the first of SEPARATORS that at least half of them contain."""
    head = [line.strip() for line in read_head(file, first_line)]
    head = [line for line in head if not line.isalnum() and line[:1] not in ("", "#")]
    frequent_separators = (
        separator
        for separator in SEPARATORS
        if 2 * sum(separator in line for line in head) >= max(len(head), 1)
    )
    rows = split_lines(file.iter_lines(first_line), next(frequent_separators, " "), first_line)
    return (row for row in rows if row.width and not row.is_comment)


def _iter_frame_rows(source: Any, first_line: int | None) -> Iterator[Row]:
    if first_line is not None:
        raise InputError("is not a text file, so first_line has no effect. Slice the table.")
    if source.ndim != 2:
        raise InputError(f"has shape {source.shape}. Give a user and then their items in each row.")
    frame = pd.DataFrame(source)
    if frame.index.name is not None:
        raise InputError(
            f"has the index {format_brief(frame.index.name)}, but the users must be the first "
            "column. Pass `table.reset_index()` if it holds the users, and otherwise drop the "
            "index."
        )
    for row_number, cells in enumerate(frame.to_numpy(object, na_value=""), start=1):
        row = Row(row_number, list(map(normalize_id, cells)))
        if row.width:
            yield row


def _collect_rows(rows: Iterator[Row], max_pairs: int) -> list[Row]:
    """Return the rows without empty cells among the items."""
    collected_rows = []
    pair_count = 0
    for row in rows:
        items = [sys.intern(cell) for cell in row.cells[1:] if cell]
        pair_count += len(items)
        if pair_count > max_pairs:
            raise InputError(f"has over {max_pairs:,} pairs, the limit. Keep fewer users.")
        collected_rows.append(Row(row.line, [row.cells[0], *items]))
    return collected_rows


def _skip_header(rows: list[Row]) -> list[Row]:
    """Skip the text above lines of numbers, and reject a first line that may not be data."""
    if len(rows) < 2:
        return rows
    has_numeric_users = 2 * sum(is_number(row.cells[0]) for row in rows) > len(rows)
    while has_numeric_users and not any(map(is_number, rows[0].cells)):
        rows = rows[1:]
    user, *items = rows[0].cells
    remaining_rows = rows[1:]
    if not (has_numeric_users and all(map(is_number, rows[0].cells))):
        # Among ids that are text, only a shared item shows that the line is data.
        item_set = set(items)
        has_shared_item = any(not item_set.isdisjoint(row.cells[1:]) for row in remaining_rows)
        is_data = has_shared_item and (is_number(user) or not has_numeric_users)
    elif rows[0].cells == list(map(str, range(len(items) + 1))):  # pandas' default header
        is_data = not any(parse_number(row.cells[0]) == 0 for row in remaining_rows)
    else:
        may_be_table_size = len(items) <= 2 and user == str(len(remaining_rows))
        is_data = not may_be_table_size
    if not is_data:
        raise make_ambiguous_line_error(rows[0].line, "may be a title, a header or a user's list")
    return rows


def _check_cells(
    rows: list[Row], pairs: pd.DataFrame, missing: tuple[float | str, ...] | None
) -> None:
    """Reject a cell with several ids, a code for padding, and a matrix of zeros and ones."""
    users = [row.cells[0] for row in rows]
    items = pairs.item.unique().tolist()
    unsplit_cells = list(islice(filter(_SEVERAL_IDS_PATTERN.fullmatch, users + items), 1))
    if len(set(users)) == len(users) and all(len(row.cells) <= 2 for row in rows):
        unsplit_cells += [
            item for item in items if any(separator in item for separator in SEPARATORS)
        ]
    if unsplit_cells:
        line = next(row.line for row in rows if unsplit_cells[0] in row.cells)
        raise InputError(
            f"row {line} has several ids in the cell {format_brief(unsplit_cells[0])}. Write the "
            "same separator after the user and between the items, and no brackets."
        )
    if missing is None and (padding_items := [item for item in items if parse_number(item) == -1]):
        raise InputError(
            f"has the item {format_value(padding_items[0])}. If it pads the lists, set missing = "
            "[-1]. If it is an item, set missing = []."
        )
    if all(parse_number(item) in (0, 1) or MISSING_PATTERN.fullmatch(item) for item in items):
        raise InputError(
            'has only the items 0 and 1, as in a matrix of users by items. Remove layout = "lists".'
        )
