"""Finding a text file's separator, its header, and the line on which its data begin."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ..errors import InputError
from .cells import ID_HEADER_PATTERN, VALUE_PATTERN, VECTOR_PATTERN, is_number
from .sources import File

SAMPLE_SIZE = 200
"""The number of rows from which the layout is inferred."""

SEPARATORS = ("::", "\t", ";", "|", ",", " ")
"""In order of precedence."""

_COMMENTED_OUT_PATTERN = re.compile(r"#(\xa0.*|\s+[-+\d.,e]+|[-+]?\d*[.,][-+\de]+)", re.I)


class Row(NamedTuple):
    line: int
    """The line on which the row begins, from 1. It is 0 for a row of a DataFrame's sample."""
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without trailing empty ones."""
        return max((number for number, cell in enumerate(self.cells, start=1) if cell), default=0)

    @property
    def is_text(self) -> bool:
        """Whether it has names and no number. A label followed only by missing values is data."""
        cells = self.cells[: self.width]
        if any(map(is_number, cells)):
            return False
        return not all(map(VALUE_PATTERN.fullmatch, cells[1:] or cells))

    @property
    def is_comment(self) -> bool:
        """Before numbers, "#2b" is a label and "#N/A" an invalid cell, but "# 0.5" is a comment."""
        first_cell = self.cells[0]
        if not first_cell.startswith("#") or VALUE_PATTERN.fullmatch(first_cell):
            return False
        return bool(_COMMENTED_OUT_PATTERN.fullmatch(first_cell) or self.is_text)


def split_lines(lines: Iterable[str], separator: str, first_line: int = 1) -> Iterator[Row]:
    """Yield each row with the line on which it begins, since a quoted cell may span lines."""
    if separator == "::":
        lines = (line.replace("::", "\t") for line in lines)
        separator = "\t"
    elif separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
        # A no-break space keeps a comment's "#" in one cell with its first word.
        lines = (re.sub('^# +("?)', "\\1#\xa0", line) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = first_line
    try:
        for cells in reader:
            yield Row(line_number, [cell.strip().replace("−", "-") for cell in cells])
            line_number = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"line {line_number} is not CSV ({error}). Check its quotes.") from error


def read_head(file: File, first_line: int) -> list[str]:
    """Return SAMPLE_SIZE lines, starting at `first_line`."""
    head = list(islice(file.iter_lines(first_line), SAMPLE_SIZE))
    if any("\0" in line for line in head):
        raise InputError(
            "is not UTF-8 text. Save it as CSV in UTF-8. Decompress it if it is compressed."
        )
    return head


def find_separator(
    file: File, first_line: int = 1, min_width: int = 1, require_numbers: bool = True
) -> str:
    """Return the separator that splits the most lines into the same number of cells.

    A line counts if it has `min_width` cells or more and, under `require_numbers`, a number.
    """
    head = read_head(file, first_line)
    head_text = "".join(head)
    may_be_one_column = all(len(line) < csv.field_size_limit() for line in head)
    row_counts: Counter[tuple[str, int]] = Counter()
    for separator in SEPARATORS:
        is_comma = separator == ","  # Also the separator of a table with one column.
        if separator not in head_text and not (is_comma and may_be_one_column):
            continue
        min_cell_count = max(min_width, 1 if is_comma else 2)
        for row in split_lines(head, separator, first_line):
            if len(row.cells) >= min_cell_count and (not require_numbers or _has_numbers(row)):
                row_counts[separator, len(row.cells)] += 1
    max_count = max(row_counts.values(), default=0)
    min_count = min(0.8 * max_count, max(max_count - 1, 2))  # A title may add one to `max_count`.
    candidates = [candidate for candidate, count in row_counts.items() if count >= min_count]
    if require_numbers and not candidates:
        return find_separator(file, first_line, require_numbers=False)
    return next((separator for separator, width in candidates if width > 1), ",")


def _has_numbers(row: Row) -> bool:
    return any(is_number(cell) or VECTOR_PATTERN.fullmatch(cell) for cell in row.cells)


def find_header(
    head: list[Row], first_line: int | None, min_width: int, is_header: Callable[[Row], bool]
) -> tuple[Row | None, list[Row], int]:
    """Return the header, the data rows below it, and their most common width.

    Unless `is_header` accepts a row, the header is the last row above the data that is as wide; or
    the first of several such rows on adjacent lines, since units come below a header.
    """
    eligible_rows = (row for row in head if not first_line or row.line < first_line)
    header = next(filter(is_header, eligible_rows), None)
    rows = [row for row in head if not row.is_comment]
    if header and not first_line:
        _reject_data_above_header(rows, header)
        first_line = header.line + 1
    rows = [row for row in rows if row.line >= (first_line or 1)]
    numeric_rows = [row for row in rows if not row.is_text]
    if not numeric_rows:  # A table of categories has none, and its first row is its header.
        numeric_rows = rows if first_line else rows[1:]
    if not numeric_rows:
        raise InputError(f"has no rows of numbers from line {first_line or 1} on. Check the file.")
    width = Counter(row.width for row in reversed(numeric_rows)).most_common(1)[0][0]
    if not first_line:
        rows = _skip_leading_text(rows, numeric_rows, width, min_width)

    # R writes no header above its column of row numbers.
    has_row_numbers = width > 2 and all(
        row.cells[0] == str(number) for number, row in enumerate(rows, start=1)
    )
    if not header:
        min_header_width = width - 1 if has_row_numbers else width
        candidates = [
            row
            for row in head
            if row.line < rows[0].line
            and (row.width == width or (row.width >= min_header_width and not row.is_comment))
        ]
        header = _choose_header(candidates)
        if header and not first_line:  # The caller rejects units until it is given `first_line`.
            unit_rows = [row for row in candidates if row.line > header.line and not row.is_comment]
            rows = unit_rows + rows
    if header and has_row_numbers and header.width == width - 1:
        header = Row(header.line, ["", *header.cells])
    return header, rows, width


def _reject_data_above_header(rows: list[Row], header: Row) -> None:
    for row in rows:
        if row.line < header.line and sum(map(is_number, row.cells)) > 1:
            raise InputError(f"line {row.line} holds data above the header. Move it below.")


def _skip_leading_text(
    rows: list[Row], numeric_rows: list[Row], width: int, min_width: int
) -> list[Row]:
    """Return `rows` from the first one that may be data, without titles and headers."""
    # A title may contain a number, but begins with a word and is narrower than the data.
    first_data_row = next(
        row for row in numeric_rows if row.width >= width or VALUE_PATTERN.fullmatch(row.cells[0])
    )
    first_data_index = rows.index(first_data_row)
    leading_rows = rows[:first_data_index]
    header_line = max((row.line for row in leading_rows if row.width >= width), default=0)
    has_row_labels = not VALUE_PATTERN.fullmatch(first_data_row.cells[0])
    for index, row in enumerate(leading_rows):
        if header_line:
            may_be_data = row.line > header_line
        else:
            may_be_data = has_row_labels and not row.is_text and len(row.cells) >= min_width
        if may_be_data:
            return rows[index:]
    return rows[first_data_index:]


def _choose_header(candidates: list[Row]) -> Row | None:
    """Return the header among the rows above the data, which may include skipped data."""
    headers = [
        row for row in candidates if row.is_text or ID_HEADER_PATTERN.fullmatch(row.cells[0])
    ]
    if not headers:
        return next(iter(candidates), None)
    header = headers.pop()
    while headers and _is_header_above_units(headers[-1], header):
        header = headers.pop()
    return header


def _is_header_above_units(upper_row: Row, lower_row: Row) -> bool:
    is_adjacent = upper_row.line + 1 == lower_row.line
    return is_adjacent and upper_row.width == lower_row.width > 1 and not upper_row.is_comment
