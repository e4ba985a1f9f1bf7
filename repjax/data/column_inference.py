"""Inferring whether a column holds data, text or ids.

Every column is data unless it identifies the rows. The caller rejects an ambiguous column, with
the parameter that resolves the ambiguity.
"""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .cells import (
    ID_HEADER_PATTERN,
    UNNAMED_HEADER_PATTERN,
    VALUE_PATTERN,
    is_number,
    is_summary_label,
)

Matrix = NDArray[np.float64]

_POSSIBLE_ID_HEADER_PATTERN = re.compile(
    r"id[\W_].*|.*[\W_](idx|nr|key)|idx|no\.?|nr\.?|label|key|user|subject", re.I
)


def is_text_column(cells: pd.Series) -> bool:
    if cells.dtype.kind in "biufc":
        return False
    unique_cells = [str(cell).strip() for cell in cells.dropna().unique()]
    has_number = any(map(is_number, unique_cells))
    return not has_number and not all(map(VALUE_PATTERN.fullmatch, unique_cells))


def is_id_column(header: str | None, cells: pd.Series, values: Matrix) -> bool:
    """Return whether the cells are unique, and are either text or under an id header."""
    has_id_header = header is not None and ID_HEADER_PATTERN.fullmatch(header)
    is_declared_id = has_id_header and not np.any(values % 1 > 0)
    return bool(is_declared_id or is_text_column(cells)) and cells.is_unique and not cells.hasnans


def describe_ambiguity(header: str | None, index: int, values: Matrix) -> str | None:
    """Return what column `index` of `values` may be other than data, or None if it is data."""
    row_count, column_count = values.shape
    if header is not None and is_index_header(header):
        return "an index"
    if header and is_summary_label(header) and index == column_count - 1 > 1:
        return "a total"
    if column_count == 1 or row_count < 2:
        return None
    steps = np.diff(values[:, index])
    is_evenly_spaced = row_count > 2 and np.ptp(steps) <= 1e-6 * steps[0]
    if steps.min() > 0 and (is_evenly_spaced or (index == 0 and row_count > 5)):
        return "a time, an index"
    return "an index" if _is_possible_index(header, index, values) else None


def is_index_header(header: str) -> bool:
    """Return whether `header` is that of an id column or of an unnamed index."""
    return bool(ID_HEADER_PATTERN.fullmatch(header) or UNNAMED_HEADER_PATTERN.fullmatch(header))


def _is_possible_index(header: str | None, index: int, values: Matrix) -> bool:
    column = values[:, index]
    if np.any(column % 1) or column.min() < 0:
        return False
    row_count = len(column)
    is_first = index == 0
    is_unnamed_first = is_first and (not header or header.isdecimal())
    needs_other_columns = is_unnamed_first or column.min() > 1000
    reference = np.delete(values, index, axis=1) if needs_other_columns else column

    is_unique = np.unique(column).size == row_count and (
        row_count > 2 or (is_first and column[1] > column[0])
    )
    is_dense = np.ptp(column) < 2 * row_count and (is_first or row_count > 4 or column.min() > 100)
    reference_scale = max(np.abs(reference).max(), 1 if is_unnamed_first else 100)
    is_out_of_scale = column.min() > 10 * reference_scale
    is_integer_among_floats = (
        is_unnamed_first and column.max() > 1 and row_count > 2 and np.any(reference % 1)
    )
    return bool(
        (is_unique and (is_unnamed_first or is_dense))
        or is_out_of_scale
        or is_integer_among_floats
        or _POSSIBLE_ID_HEADER_PATTERN.fullmatch(header or "")
    )
