"""Reading a table from a text file, an NPY file, a DataFrame or an array."""

import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import pandas as pd

from ..errors import InputError
from .columns import ColumnNames
from .layout import SAMPLE_SIZE, Row, find_header, find_separator, split_lines
from .sources import File

_CELLS_PER_CHUNK = 4 * 10**6
_LINES_PER_READ = 10**4

_PANDAS_SEPARATORS = {" ": r"\s+", "::": "\t"}
_VERBATIM_CSV_OPTIONS: dict[str, Any] = {
    "index_col": False,
    "keep_default_na": False,
    "skip_blank_lines": False,
    "low_memory": False,
    "na_values": [""],
    "skipinitialspace": True,
}


class Table(NamedTuple):
    """A table whose layout is known, and whose values are read on demand."""

    source: Any
    """A text file, or a DataFrame whose rows and columns are indexed from 0."""
    names: ColumnNames
    sample: list[Row]
    """The first data rows. It is empty for an array, for which nothing is inferred."""
    header: Row | None = None
    separator: str = ","
    last_line: int | None = None

    def get_sample_column(self, index: int) -> list[str]:
        """Return the sampled cells of a column, with "" for a row that is too short."""
        return [row.cells[index] if index < len(row.cells) else "" for row in self.sample]

    def iter_rows(self) -> Iterator[Row]:
        """Yield a file's rows as text. This is slow, so it is used only to locate errors."""
        first_line = self.sample[0].line
        lines = self.source.iter_lines(first_line, self.last_line)
        return split_lines(lines, self.separator, first_line)

    def format_location(self, row_index: int) -> str:
        if isinstance(self.source, File):
            return f"line {self.find_line_number(row_index)}"
        return f"row {row_index + 1}"

    def find_line_number(self, row_index: int) -> int:
        return next(islice(self.iter_rows(), row_index, None)).line

    def iter_chunks(self, **csv_options: Any) -> Iterator[pd.DataFrame]:
        """Yield the non-empty rows in chunks, with the index that `format_location` takes."""
        if not isinstance(self.source, File):
            yield self.source
            return
        self.check_widths(SAMPLE_SIZE)
        width = len(self.names)
        lines = self.source.iter_lines(self.sample[0].line, self.last_line)
        max_width = max(width, *(len(row.cells) for row in islice(self.iter_rows(), SAMPLE_SIZE)))
        csv_options |= {
            # One spare column, since pandas may silently truncate a row that is too long.
            "names": range(max_width + 1),
            "chunksize": _CELLS_PER_CHUNK // max_width + 1,
            "sep": _PANDAS_SEPARATORS.get(self.separator, self.separator),
        }
        stream = _PreprocessedStream(lines, self.separator)
        try:
            for chunk in pd.read_csv(stream, **_VERBATIM_CSV_OPTIONS, **csv_options):
                if chunk.iloc[:, width:].notna().any(axis=None):
                    self.check_widths()
                chunk = chunk.iloc[:, :width]
                may_have_empty_rows = chunk[width - 1].hasnans  # Faster than testing all columns.
                yield chunk.dropna(how="all") if may_have_empty_rows else chunk
        except pd.errors.ParserError as error:
            self.check_widths()
            raise InputError(f"is not CSV ({str(error).strip()}). Check its quotes.") from error

    def check_widths(self, max_rows: int | None = None, min_width: int = 0) -> None:
        """Reject a row that is too long, or has fewer than `min_width` cells."""
        column_count = len(self.names)
        for row in islice(self.iter_rows(), max_rows):
            if not row.width or row.is_comment:
                continue
            if row.width > column_count or len(row.cells) < min_width:
                raise InputError(
                    f"line {row.line}, column {min(row.width, column_count) + 1}: the row has "
                    f"{row.width} cells, and the others have {column_count}. Fix or delete it. "
                    "Quote text that holds a separator, and write decimal points between commas."
                )

    def format_frame_expression(self, **csv_options: object) -> str:
        """Return, for error messages, a Python expression that gives the table as a DataFrame."""
        if not isinstance(self.source, File):
            return "table" if self.header else "pd.DataFrame(table)"
        options = {"header": 0 if self.header else None, "sep": self.separator} | csv_options
        options["skiprows"] = (self.header or self.sample[0]).line - 1
        if self.separator == " ":
            options["sep"] = r"\s+"
        if any(re.fullmatch(r"-?\d+,\d+", cell) for row in self.sample for cell in row.cells):
            options["decimal"] = ","
        arguments = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"pd.read_csv({str(self.source.path)!r}{arguments})"


def open_table(
    content: Any,
    lines: tuple[int, ...] | None = None,
    min_width: int = 1,
    is_header: Callable[[Row], bool] = lambda row: False,
) -> Table:
    """Infer the layout of `content`, which is a result of `load_source`.

    Its data rows have `min_width` cells or more, and lie within `lines`: (first,) or (first, last).
    """
    if not isinstance(content, File):
        if lines:
            raise InputError("is not a text file, so it has no lines. Slice the table instead.")
        return _open_in_memory_table(content)
    first_line = lines[0] if lines else None
    last_line = lines[1] if lines and len(lines) > 1 else None
    separator = find_separator(content, first_line or 1, min_width)
    rows = (row for row in split_lines(content.iter_lines(1, last_line), separator) if row.width)
    head = list(islice(rows, (first_line or 1) + SAMPLE_SIZE))
    header, sample, width = find_header(head, first_line, min_width, is_header)
    if not header:
        return Table(content, [None] * max(width, min_width), sample, None, separator, last_line)
    # NumPy writes a header as a comment.
    names = [re.sub(r"^#\s+", "", name) for name in header.cells[: header.width]]
    column_count = max(width, len(sample[0].cells))  # A named column may be empty.
    return Table(content, names[:column_count], sample, header, separator, last_line)


def _open_in_memory_table(content: Any) -> Table:
    if content.ndim != 2 or not content.size:
        raise InputError(f"has shape {content.shape}. Give a table with rows and columns.")
    column_count = content.shape[1]
    frame = pd.DataFrame(content).reset_index(drop=True).set_axis(range(column_count), axis=1)
    if not isinstance(content, pd.DataFrame):
        return Table(frame, [None] * column_count, [])
    names = list(map(str, content))
    sample = [Row(0, list(map(str, cells))) for cells in frame[:SAMPLE_SIZE].to_numpy(object)]
    return Table(frame, names, sample, Row(0, names))


class _PreprocessedStream(io.TextIOBase):
    """Passes complete lines to pandas, with one-character separators and with comments emptied."""

    def __init__(self, lines: Iterator[str], separator: str) -> None:
        self._lines = lines
        self._separator = separator

    def read(self, size: int | None = None) -> str:
        text = "".join(islice(self._lines, _LINES_PER_READ))
        if "#" in text:
            text = re.sub(r'(?m)^[ \t]*"?#.*', self._strip_comment, text)
        return text.replace("::", "\t") if self._separator == "::" else text

    def _strip_comment(self, match: re.Match[str]) -> str:
        line = match[0]
        is_inside_quotes = line.count('"') % 2 == 1
        if is_inside_quotes:
            return line
        row = next(split_lines([line], self._separator))
        return "" if row.is_comment else line
