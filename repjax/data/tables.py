"""Reading a table of vectors: selecting its coordinate columns, and parsing their values."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError, format_brief, format_value, prefix_errors
from . import row_checks
from .cells import (
    ID_HEADER_PATTERN,
    UNNAMED_HEADER_PATTERN,
    VECTOR_PATTERN,
    infer_decimal_mark,
    parse_numbers,
)
from .column_inference import Matrix, describe_ambiguity, is_id_column, is_text_column
from .columns import format_columns, get_names_or_numbers, resolve_column, resolve_columns
from .matching import NO_ROW_NAMES, RowNames
from .reader import Table, open_table
from .sources import File, Source, as_field, load_source, open_source

_ROUND_TRIP_OPTIONS = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}
"""Earlier pandas parses the last bits incorrectly without it, and later pandas deprecates it."""

_LIBSVM_ROW_PATTERN = re.compile(r"\S+( (\d+|qid):[^\s:]+)+")


class Selection(NamedTuple):
    """The user's parameters for a table. One that is None is inferred, or raises if ambiguous."""

    columns: tuple[str | int, ...] | None = None
    lines: tuple[int, ...] | None = None
    prefix: str = ""
    """The prefix of the names `columns` and `lines` in error messages, such as "arm_"."""
    label_column: str | int | None = None
    """A column that holds each row's class, and is not a coordinate."""

    @property
    def columns_parameter(self) -> str:
        return f"{self.prefix}columns"

    @property
    def lines_parameter(self) -> str:
        return f"{self.prefix}lines"


class Vectors(NamedTuple):
    values: Matrix
    """Finite, with one vector a row."""
    columns: list[str | int]
    """The name of each coordinate's column, or else its number from 1."""
    labels: Any = None
    row_names: RowNames = NO_ROW_NAMES
    omitted_columns: tuple[str | int, ...] = ()
    """The columns that were inferred to be row ids, if the user selected no `columns`."""
    has_default_header: bool = False
    """Whether the headers are 0, 1, 2, …, which pandas writes for columns without names."""

    @property
    def read(self) -> dict[str, Any]:
        """The summary of this table in an environment's `read`."""
        summary = {"rows": len(self.values), "columns": self.columns}
        if self.omitted_columns:
            summary["left_out"] = list(self.omitted_columns)
        return summary


def read_vectors(table: Any, selection: Selection = Selection()) -> Vectors:  # noqa: B008
    """Read a path, a DataFrame or an array that has one vector a row."""
    lines = selection.lines
    if lines and (len(lines) > 2 or lines[-1] < lines[0]):
        raise InputError(
            f"has {selection.lines_parameter} = {format_value(lines)}. Give [first] or "
            "[first, last]."
        )
    with open_source(as_field(table)) as source:
        return _read_source(source, selection)


@functools.lru_cache(maxsize=4)
def _read_source(source: Source, selection: Selection) -> Vectors:
    """Cached, since every cell of a sweep reads the same table."""
    content = load_source(source)
    is_text_file = isinstance(content, File)
    table = _open_vector_table(content, selection)
    names = table.names
    label_index, requested_indices = _resolve_selection(table, selection)
    candidate_indices = [index for index in range(len(names)) if index != label_index]
    if not candidate_indices:
        raise InputError("label_column is the only column. Give a table with features beside it.")

    decimal_mark = "."
    if is_text_file:
        sampled_cells = (cell for row in table.sample for cell in row.cells)
        decimal_mark = infer_decimal_mark(sampled_cells, table.separator)
    frame = _read_frame(table, label_index, decimal_mark)
    parsed_columns = {
        index: parse_numbers(frame[index], decimal_mark) for index in candidate_indices
    }
    unrequested_columns = {
        index: column for index, column in parsed_columns.items() if index not in requested_indices
    }
    id_indices = _find_id_columns(table, frame, unrequested_columns)
    empty_indices = [
        index
        for index in candidate_indices
        if is_text_file and not names[index] and frame[index].isna().all()
    ]
    data_indices = [index for index in candidate_indices if index not in id_indices + empty_indices]
    selected_indices = requested_indices or data_indices or candidate_indices
    unselected_indices = [index for index in candidate_indices if index not in selected_indices]

    if not selection.lines:
        row_checks.check_summary_labels(
            table, frame[unselected_indices], content, selection.lines_parameter
        )
    values = np.column_stack([parsed_columns[index] for index in selected_indices])
    if not np.isfinite(values).all():
        _reject_vector_cells(table, frame, selected_indices)
        _reject_text_columns(table, frame, selected_indices, label_index, selection)
        raise _make_non_finite_error(
            table, frame, values, selected_indices, decimal_mark, selection
        )
    values.setflags(write=False)
    if is_text_file and not selection.lines:
        row_checks.check_first_row(table, selected_indices, values, selection.lines_parameter)
        row_checks.check_last_row(table, values, selection.lines_parameter)
    if table.sample and selection.columns is None:
        _reject_ambiguous_columns(table, values, selected_indices, selection)

    unused_indices = [index for index in unselected_indices if index not in id_indices]
    row_names = RowNames.from_columns(
        content,
        ids=[(names[index], frame[index]) for index in id_indices],
        unused=[(names[index], frame[index]) for index in unused_indices],
    )
    id_columns = tuple(get_names_or_numbers(id_indices, names))
    data_headers = [names[index] for index in data_indices]
    return Vectors(
        values,
        columns=get_names_or_numbers(selected_indices, names),
        labels=None if label_index is None else frame[label_index].tolist(),
        row_names=row_names,
        omitted_columns=() if selection.columns else id_columns,
        has_default_header=data_headers == [str(index) for index in range(len(data_headers))],
    )


def _open_vector_table(content: Any, selection: Selection) -> Table:
    """Open `content`, recognise a numeric header, and reject LIBSVM data and a row of units."""
    table = open_table(content, selection.lines)
    if isinstance(content, File):
        if all(_LIBSVM_ROW_PATTERN.fullmatch(" ".join(row.cells)) for row in table.sample):
            raise InputError(
                "is in the LIBSVM format. Load it with `X, y = sklearn.datasets.load_svmlight_file("
                f"{str(content.path)!r})`, and give X.toarray() as the features and y as the "
                "labels."
            )
        if not (selection.lines or table.header) and row_checks.has_numeric_header(table.sample):
            header, *sample = table.sample
            names = header.cells[: len(table.names)]
            table = table._replace(names=names, header=header, sample=sample)
    if not selection.lines:
        row_checks.check_units_row(table, f"{selection.lines_parameter} = [{{}}]")
    return table


def _resolve_selection(table: Table, selection: Selection) -> tuple[int | None, list[int]]:
    """Return the index of `label_column` and the indices of `columns`, where they are given."""
    label_index = None
    if selection.label_column is not None:
        with prefix_errors("label_column"):
            label_index = resolve_column(selection.label_column, table.names)
    with prefix_errors(selection.columns_parameter):
        requested_indices = resolve_columns(selection.columns or (), table.names)
        if label_index in requested_indices:
            raise InputError(
                f"= {format_brief(selection.columns)} holds the labels. Leave them out."
            )
    return label_index, requested_indices


def _read_frame(table: Table, label_index: int | None, decimal_mark: str) -> pd.DataFrame:
    """Read all the rows. A file's labels, ids and numbers with decimal commas remain text."""
    text_indices = [
        index
        for index, name in enumerate(table.names)
        if index == label_index or ID_HEADER_PATTERN.fullmatch(name or "")
    ]
    dtype: Any = object if decimal_mark == "," else dict.fromkeys(text_indices, object)
    frame = pd.concat(table.iter_chunks(dtype=dtype, **_ROUND_TRIP_OPTIONS))
    if isinstance(table.source, File) and frame.iloc[:, -1].isna().any():
        table.check_widths(min_width=len(table.names))
    return frame


def _find_id_columns(
    table: Table, frame: pd.DataFrame, parsed_columns: dict[int, Matrix]
) -> list[int]:
    """Return the indices of the leading unnamed columns, and of the columns of unique ids."""
    if not table.sample:  # An array has only data.
        return []
    id_indices: list[int] = []
    for index, values in parsed_columns.items():
        header = table.names[index]
        is_leading = len(id_indices) == index
        is_index = is_leading and header is not None and UNNAMED_HEADER_PATTERN.fullmatch(header)
        cells = frame[index]
        if is_index or (is_id_column(header, cells, values) and not _has_vector_cells(cells)):
            id_indices.append(index)
    return id_indices


def _has_vector_cells(cells: pd.Series) -> bool:
    return bool(VECTOR_PATTERN.fullmatch(str(cells.iloc[0])))


def _reject_vector_cells(table: Table, frame: pd.DataFrame, selected_indices: list[int]) -> None:
    for index in selected_indices:
        if not _has_vector_cells(frame[index]):
            continue
        advice = "Give each number a column."
        if selected_indices == [index]:
            advice = (
                f"Give `{table.format_frame_expression()}.iloc[:, {index}].str.strip('[] ')"
                ".str.split(',? +', expand=True).astype(float)` instead."
            )
        raise InputError(f"has several numbers in each cell of column {index + 1}. {advice}")


def _reject_text_columns(
    table: Table,
    frame: pd.DataFrame,
    selected_indices: list[int],
    label_index: int | None,
    selection: Selection,
) -> None:
    text_indices = [index for index in selected_indices if is_text_column(frame[index])]
    if not text_indices:
        return
    advice = _format_one_hot_advice(table, selected_indices, label_index)
    numeric_indices = [index for index in selected_indices if index not in text_indices]
    if numeric_indices:
        numeric_columns = format_columns(numeric_indices, table.names)
        advice += f" Or {selection.columns_parameter} = {numeric_columns} leaves them out."
    example_cell = max(map(str, frame[text_indices[0]].dropna()))
    text_columns = get_names_or_numbers(text_indices, table.names)
    raise InputError(
        f"has text such as {format_brief(example_cell)} in the columns "
        f"{format_brief(text_columns)}. {advice}"
    )


def _format_one_hot_advice(
    table: Table, selected_indices: list[int], label_index: int | None
) -> str:
    expression = table.format_frame_expression()
    used_indices = (*selected_indices, label_index)
    unused_indices = [index for index in range(len(table.names)) if index not in used_indices]
    if unused_indices:
        expression += f".pipe(lambda t: t.drop(columns=t.columns[{unused_indices}]))"
    if label_index is None:
        return f"To encode categories, give `pd.get_dummies({expression})` instead."
    index_after_drop = label_index - sum(index < label_index for index in unused_indices)
    expression += f".pipe(lambda t: t.set_index(t.columns[{index_after_drop}]))"
    return (
        f"To encode categories, give `pd.get_dummies({expression}).reset_index()` instead, with "
        "label_column = 1."
    )


def _make_non_finite_error(
    table: Table,
    frame: pd.DataFrame,
    values: Matrix,
    selected_indices: list[int],
    decimal_mark: str,
    selection: Selection,
) -> InputError:
    """Return the error for the first entry of `values` that is not finite."""
    row_position, column_position = np.argwhere(~np.isfinite(values))[0]
    column_index = selected_indices[column_position]
    is_text_file = isinstance(table.source, File)
    cell = frame[column_index].iloc[row_position]
    cell_text = "" if is_text_file and pd.isna(cell) else str(cell)
    description = format_brief(cell_text) if cell_text else "the empty cell"
    parameters = selection.columns_parameter
    if is_text_file:
        parameters += f" or {selection.lines_parameter}"
    return InputError(
        f"{table.format_location(frame.index[row_position])}, column {column_index + 1}: "
        f"{description} is not a finite number. Write one such as 1{decimal_mark}5, or leave it "
        f"out with {parameters}."
    )


def _reject_ambiguous_columns(
    table: Table, values: Matrix, selected_indices: list[int], selection: Selection
) -> None:
    for position, index in enumerate(selected_indices):
        header = table.names[index]
        alternative = describe_ambiguity(header, position, values)
        if not alternative:
            continue
        column = f"column {index + 1}"
        if header:
            column += f", {format_brief(header)},"
        other_indices = selected_indices[:position] + selected_indices[position + 1 :]
        parameter = selection.columns_parameter
        raise InputError(
            f"{column} may be {alternative} or data. {parameter} = "
            f"{format_columns(other_indices, table.names)} leaves it out, and {parameter} = "
            f"{format_columns(selected_indices, table.names)} keeps it."
        )
