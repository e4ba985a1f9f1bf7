"""Error messages for a table of ratings whose columns have no clear roles."""

from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, format_value
from .cells import VALUE_PATTERN, parse_number, parse_numbers
from .columns import format_columns
from .reader import Table
from .sources import File, Source

MIN_TIMESTAMP = 1e8


def format_matrix_advice(frame_expression: str, is_implicit: bool) -> str:
    """Return the advice that converts a matrix of users by items to one pair a row."""
    advice = f"If this is a matrix of users by items, give `{frame_expression}.stack()"
    if is_implicit:
        return (
            f"{advice}.loc[lambda x: x > 0].index.to_frame(index=False, name=['user', 'item'])` "
            "instead, which lists its positive entries."
        )
    return (
        f"{advice}.dropna().rename_axis(['user', 'item']).reset_index(name='rating')` instead, "
        'and if a number means "not rated" name it, as in missing = [0].'
    )


def format_matrix_expression(table: Table, has_user_column: bool) -> str:
    """Return an expression for the table as a DataFrame that is indexed by user and by item."""

    if not table.sample:
        return "pd.DataFrame(table)"
    first_row, *body = table.sample
    has_index = _is_id_list([row.cells[0] for row in body])
    if not isinstance(table.source, File):
        return "table.set_index(table.columns[0])" if has_user_column or has_index else "table"
    item_cells = first_row.cells[1:]
    has_header = table.header or (_is_id_list(item_cells) and not _is_binary_list(item_cells))
    return table.format_frame_expression(
        header=0 if has_header else None, index_col=0 if has_index else None
    )


def make_array_error(source: Source, array: Any, role_count: int) -> InputError:
    """Return the error for a dense array that was given without `columns`."""
    roles = "a user and an item" if role_count == 2 else "a user, an item and a rating"
    parameters = f"columns = {format_value(list(range(1, role_count + 1)))}"
    advice = f"If each row has {roles}, number them, as in {parameters}."
    if array.shape[1] == 2:
        advice = (
            "If each row has a user and an item, set columns = [1, 2] under "
            'offer = "one_positive", without min_rating.'
        )
    else:
        if np.isin(array[:, 1], (0, 1)).all():
            advice = ""
        elif role_count == 2:
            advice = (
                "If each row has a user, an item and a rating, set columns = [1, 2, 3] and the "
                "lowest positive rating, as in min_rating = 1. If it has a user and then their "
                'items, set layout = "lists".'
            )
        array_expression = f"np.load({str(source.path)!r})" if isinstance(source, File) else "table"
        advice += " " + format_matrix_advice(f"pd.DataFrame({array_expression})", role_count == 2)
    return InputError(f"is a dense array of shape {array.shape}. {advice.strip()}")


def is_numeric_matrix(table: Table) -> bool:
    """Return whether all but the first sampled row and column are numbers or missing values."""
    return all(VALUE_PATTERN.fullmatch(cell) for row in table.sample[1:] for cell in row.cells[1:])


def is_binary_matrix(table: Table) -> bool:
    """Return whether all but the first row and column, which may hold ids, are 0, 1 or empty."""
    if not _is_binary_list([cell for row in table.sample[1:] for cell in row.cells[1:]]):
        return False
    # The first rows of a user, an item and a click look the same if they are sorted by item.
    if len(table.names) > 3:
        return True
    return set(_read_distinct_values(table, 1, skipped_rows=1)) <= {0, 1}


def format_min_rating_advice(table: Table, indices: list[int], needs_columns: bool) -> str:
    """Return the advice under offer = "one_positive" for a user, an item and a third column."""
    values = _read_distinct_values(table, indices[2])
    all_rows_advice = (
        f"If every row counts, set columns = {format_columns(indices[:2], table.names)}."
    )
    if values.size < 2 or values[0] > MIN_TIMESTAMP:
        return all_rows_advice
    has_negatives = values[0] <= 0 < values[-1]
    threshold = values[values > 0][0] if has_negatives else values[3 * values.size // 4]
    parameters = f"min_rating = {format_value(threshold.item())}"
    if needs_columns:
        parameters += f" and columns = {format_columns(indices, table.names)}"
    advice = (
        f"If column {indices[2] + 1} is a rating or a click, set {parameters}: rows below it are "
        "dropped."
    )
    return advice if has_negatives else f"{all_rows_advice} {advice}"


def _is_id_list(cells: list[str]) -> bool:
    """Return whether the cells are unique, and none is empty or a fractional number."""
    is_unique = len(set(cells)) == len(cells)
    return is_unique and all(cell and not parse_number(cell) % 1 > 0 for cell in cells)


def _is_binary_list(cells: list[str]) -> bool:
    return all(not cell or cell == "nan" or parse_number(cell) in (0, 1) for cell in set(cells))


def _read_distinct_values(table: Table, index: int, skipped_rows: int = 0) -> Any:
    """Return the finite values in a column after the first `skipped_rows`, in ascending order."""
    chunk_values = [parse_numbers(chunk[index]) for chunk in table.iter_chunks()]
    values = np.concatenate(chunk_values)[skipped_rows:]
    return np.sort(pd.unique(values[np.isfinite(values)]))
