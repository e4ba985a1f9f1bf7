"""Classifying and parsing the text of a single cell."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError, format_value

NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.I | re.ASCII)

MISSING_PATTERN = re.compile(
    r"[#<]?(n/?a|nan|null|none|missing)>?|#[a-z/]+0?[!?]|-?inf|[-?.]|\\N", re.I
)
"""A marker of a missing value, such as NA or #DIV/0!."""

VALUE_PATTERN = re.compile(
    rf"{NUMBER_PATTERN.pattern}|{MISSING_PATTERN.pattern}"
    r"|[-+(<>$€£ ]*\d[-\d.,:/'’\s]*[%)€]?|[-–—?.]*|[+-]?inf(inity)?|true|false",
    re.I,
)
"""A cell that is not a name: a number, a missing value, a spreadsheet error or a date."""

VECTOR_PATTERN = re.compile(
    rf"\[? *{NUMBER_PATTERN.pattern}(,? +{NUMBER_PATTERN.pattern})+ *\]?", re.I
)
"""Several numbers in one cell."""

ID_HEADER_PATTERN = re.compile(r"(?i:id|index|name|row|task|arm|.*[\W_]id)|.*[a-z](Id|ID)")
"""The header of a column of ids."""

UNNAMED_HEADER_PATTERN = re.compile(r"#?|unnamed: \d+", re.I)
"""The header of a column that has no name, such as the index that pandas writes."""

_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_SUMMARY_PATTERN = re.compile(
    r"((grand|sub|column)\W?)?(totals?|totale|sum|summe|suma|somme|gesamt|mean|average|avg|median"
    r"|std|all|overall|σ)\W*(\(.*\))?",
    re.I,
)
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell)) or cell.lower() in _BOOLEAN_VALUES


def is_summary_label(cell: str) -> bool:
    """Return whether `cell` is a label such as "Total" or "mean"."""
    return bool(_SUMMARY_PATTERN.fullmatch(cell))


def parse_number(cell: str, decimal_marks: str = ".,") -> float:
    """Return the value of `cell`, or NaN unless it is a number that uses only `decimal_marks`."""
    cell = cell.strip().replace("−", "-")
    excluded_marks = ".,".strip(decimal_marks)
    if NUMBER_PATTERN.fullmatch(cell) and not any(mark in cell for mark in excluded_marks):
        return float(cell.replace(",", "."))
    return _BOOLEAN_VALUES.get(cell.lower(), np.nan)


def parse_numbers(cells: pd.Series, decimal_marks: str = ".,") -> NDArray[np.float64]:
    if cells.dtype.kind in "biuf":
        return cells.to_numpy(float, na_value=np.nan)
    codes, unique_cells = pd.factorize(cells)
    unique_values = [parse_number(str(cell), decimal_marks) for cell in unique_cells.tolist()]
    # A missing cell has the code −1, which indexes the trailing NaN.
    return np.array([*unique_values, np.nan])[codes]


def infer_decimal_mark(cells: Iterable[str], separator: str) -> str:
    """Return "," or ".", and reject cells whose mark may be a thousands separator."""
    numeric_cells = list(filter(NUMBER_PATTERN.fullmatch, cells))
    comma_cells = [cell for cell in numeric_cells if "," in cell]
    point_cells = [cell for cell in numeric_cells if "." in cell]
    # By convention the decimal mark is a comma if the separator is ";", and otherwise a point.
    has_semicolons = separator == ";"
    unconventional_cells = point_cells if has_semicolons else comma_cells
    may_be_thousands = all(map(_THOUSANDS_PATTERN.fullmatch, unconventional_cells))
    if unconventional_cells and may_be_thousands and not (comma_cells and has_semicolons):
        raise InputError(
            f"has {format_value(unconventional_cells[0])}, where the mark may separate decimals or "
            "thousands. Write decimal points between commas, and no thousands separators."
        )
    return "," if comma_cells and len(comma_cells) >= len(point_cells) else "."
