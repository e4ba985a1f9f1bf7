"""Encoding the ids of users, items and classes as integers, independently of the file format."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..errors import InputError, format_value
from .cells import MISSING_PATTERN, NUMBER_PATTERN

Codes = NDArray[np.int32]
MISSING_CODE = -1

_FLOAT_PATTERN = re.compile(r"-?\d+(?P<fraction>\.\d+|,\d+(?=e))(?P<exponent>e\+\d{1,2})?", re.I)


class IdEncoder:
    """Assigns each id an integer code, in order of first occurrence."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}

    def encode_column(self, column: Any) -> Codes:
        """Return each cell's code, which is MISSING_CODE for an empty cell."""
        unique_indices, unique_cells = pd.factorize(pd.Series(column))
        codes = []
        for cell in unique_cells.tolist():
            name = cell if cell in self._codes else normalize_id(cell)
            codes.append(self._codes.setdefault(name, len(self._codes)) if name else MISSING_CODE)
        # A missing cell has the index −1, which selects the trailing MISSING_CODE.
        return np.array([*codes, MISSING_CODE], np.int32)[unique_indices]

    def find_missing_codes(self) -> list[int]:
        """Return the codes that mean "no id".

        Markers such as NA are missing values among numeric ids, but valid among text ids.
        """
        text_ids = [name for name in self._codes if not NUMBER_PATTERN.fullmatch(name)]
        has_numeric_ids = len(text_ids) < len(self._codes)
        if has_numeric_ids and all(map(MISSING_PATTERN.fullmatch, text_ids)):
            return [MISSING_CODE, *(self._codes[name] for name in text_ids)]
        return [MISSING_CODE]

    def sort_ids(self) -> tuple[list[str], Codes]:
        """Return the ids in natural order (u2 before u10), and each code's index in that list."""
        names = sorted(self._codes, key=lambda name: (_make_natural_sort_key(name), name))
        index_by_code = np.empty(len(names), np.int32)
        index_by_code[[self._codes[name] for name in names]] = np.arange(len(names))
        return names, index_by_code


def normalize_id(value: Any) -> str:
    """Return the canonical text of an id.

    7, 7.0 and 7.000e+00 are the same id. 7,0 is a different one, since it may be a list.
    """
    if isinstance(value, float):
        return format_value(value)
    text = unicodedata.normalize("NFKC", str(value)).strip()
    match = _FLOAT_PATTERN.fullmatch(text)
    if not match:
        return text
    number = Decimal(text.replace(",", "."))
    exponent = int(match["exponent"][1:]) if match["exponent"] else 0
    decimal_count = len(match["fraction"]) - 1
    if exponent > decimal_count:
        raise InputError(
            f"has the id {format_value(text)}, which a spreadsheet has rounded. Save the ids as "
            "text."
        )
    return str(int(number)) if number == int(number) else text


def _make_natural_sort_key(name: str) -> list[Any]:
    sort_key: list[Any] = []
    for index, token in enumerate(re.split(r"([0-9]+)", name)):
        if index % 2:  # The tokens at odd indices are runs of digits.
            digits = token.lstrip("0")
            sort_key.append((len(digits), digits))
        else:
            sort_key.append(token)
    return sort_key
