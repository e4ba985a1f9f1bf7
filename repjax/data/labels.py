"""Reading one class label for each row of a table."""

import re
import warnings
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from ..errors import InputError, RepjaxWarning, format_brief, format_value, prefix_errors
from .cells import NUMBER_PATTERN, UNNAMED_HEADER_PATTERN, is_number, parse_numbers
from .column_inference import Matrix, is_id_column
from .columns import ColumnNames, resolve_column
from .ids import Codes, IdEncoder
from .layout import find_separator, split_lines
from .matching import RowNames
from .sources import File, Source, load_source

_LABEL_HEADER_PATTERN = re.compile(
    r"(.*[\W_])?(labels?|class(es)?|target|category|digit|species)|y", re.I
)


def read_labels(
    source: Source, row_count: int, label_column: str | int | None
) -> tuple[Any, RowNames]:
    """Return `row_count` labels and their row names. A file's extra leading rows are its header."""
    content = load_source(source)
    header_rows = None
    if isinstance(content, File):
        file_cells = _read_cells(content, row_count, label_column)
        header_rows = file_cells[:-row_count]
        frame = file_cells[-row_count:]
        names = list(header_rows.iloc[-1]) if len(header_rows) else [None] * frame.shape[1]
    elif content.ndim in (1, 2):
        frame = pd.DataFrame(content)
        names = [str(name) if isinstance(content, pd.DataFrame) else None for name in frame]
    else:
        raise InputError(f"has shape {content.shape}. Give one label for each row of features.")
    if len(frame) != row_count:
        raise InputError(
            f"has {len(frame):,} labels, and features has {row_count:,} rows. Give one for each "
            "row."
        )

    columns = [cells for _, cells in frame.items()]
    values = np.column_stack([parse_numbers(cells) for cells in columns])
    id_indices = []
    if len(names) > 1 and not isinstance(content, np.ndarray):
        id_indices = [
            index
            for index, name in enumerate(names)
            if _is_index_or_id_column(name, columns[index], values[:, index])
        ]
    if label_column is None:
        label_indices = _find_label_columns(names, values, id_indices)
    else:
        with prefix_errors("label_column"):
            label_indices = [resolve_column(label_column, names)]

    other_indices = [index for index in range(len(names)) if index not in label_indices]
    named_columns = list(zip(names, columns, strict=True))
    row_names = RowNames.from_columns(
        content,
        ids=[named_columns[index] for index in other_indices if index in id_indices],
        unused=[named_columns[index] for index in other_indices if index not in id_indices],
    )
    is_one_hot = len(label_indices) > 1
    if is_one_hot:
        return values[:, label_indices].argmax(axis=1), row_names
    (label_index,) = label_indices
    if header_rows is not None:
        header_cells = list(header_rows.iloc[:, label_index])
        _check_header(header_cells, columns[label_index], has_index=names[0] == "")
    return columns[label_index], row_names


def _is_index_or_id_column(header: str | None, cells: pd.Series, values: Matrix) -> bool:
    """Return whether a column identifies the rows, by the rule for a table of features."""
    is_index = header is not None and UNNAMED_HEADER_PATTERN.fullmatch(header) and cells.is_unique
    return bool(is_index) or is_id_column(header, cells, values)


def _find_label_columns(names: ColumnNames, values: Matrix, id_indices: list[int]) -> list[int]:
    """Return the index of the column of classes, or the indices of all one-hot columns."""
    has_counter = len(names) > 1 and values[0, 0] in (0, 1) and (np.diff(values[:, 0]) == 1).all()
    candidates = [index for index in range(int(has_counter), len(names)) if index not in id_indices]
    if len(candidates) == 1:
        return candidates
    is_binary = np.isin(values[:, candidates], (0, 1)).all()
    ones_per_row = values[:, candidates].sum(axis=1) if is_binary else 0
    if np.all(ones_per_row == 1):
        return candidates
    header_matches = [
        index for index, name in enumerate(names) if _LABEL_HEADER_PATTERN.fullmatch(name or "")
    ]
    if len(header_matches) != 1 or np.max(ones_per_row) == 1:
        raise InputError(
            f"has {len(names)} columns. Name or number one with label_column; or, for one-hot "
            "labels, give every class a column and every row one 1."
        )
    return header_matches


def _read_cells(file: File, row_count: int, label_column: str | int | None) -> pd.DataFrame:
    """Return the cells of `file` as text, including any header.

    A label may contain spaces or bars, so these separate columns only if that is unambiguous.
    """
    separator = find_separator(file, require_numbers=False)
    split_cells = _split_file(file, separator)
    if separator in ",;\t":
        return split_cells

    csv_cells = _split_file(file, ",")
    header_and_body = split_cells[-row_count - 1 :]
    first_row = list(header_and_body.iloc[0])
    body = header_and_body[-row_count:]
    has_commas = csv_cells.shape[1] > 1
    if has_commas or (body == "").any(axis=None) or label_column == csv_cells.iloc[:, 0].iloc[0]:
        return csv_cells

    label_header_count = sum(bool(_LABEL_HEADER_PATTERN.fullmatch(cell)) for cell in first_row)
    has_header = (
        len(header_and_body) > row_count
        and all(first_row)
        and first_row[-1].lower() != "name"
        and (separator != " " or label_header_count == 1)
    )
    if label_column or has_header:
        return split_cells
    if body.iloc[:, 0].is_unique or body.map(is_number).all(axis=None):
        return split_cells
    if len(body.drop_duplicates()) > body.nunique().max():
        warnings.warn(
            f'labels "{file.path}" has lines such as {format_brief(csv_cells.iat[-1, 0])}, and '
            "each is read as one label. If they are columns, set label_column to the number of "
            "the column of classes.",
            RepjaxWarning,
            stacklevel=2,
        )
    return csv_cells


def _split_file(file: File, separator: str) -> pd.DataFrame:
    """Return the cells of `file`, without comments, empty rows and empty columns."""
    rows = [
        row.cells
        for row in split_lines(file.iter_lines(), separator)
        if row.width and not re.match(r"#\s", row.cells[0])
    ]
    columns = list(zip_longest(*rows, fillvalue="")) if len(rows) > 1 else rows
    frame = pd.DataFrame(columns, dtype=object).T
    return frame.loc[:, (frame != "").any().to_numpy()]


def _check_header(header_cells: list[str], labels: pd.Series, has_index: bool) -> None:
    """Reject a file whose length fits only if a header is read as a label, or the reverse."""
    class_counts = labels.value_counts()
    first_label = labels.iloc[0]
    row_count = len(labels)
    is_unique_text = class_counts[first_label] == 1 and not NUMBER_PATTERN.fullmatch(first_label)
    if is_unique_text and (
        _LABEL_HEADER_PATTERN.fullmatch(first_label)
        or (not header_cells and class_counts.drop(first_label).min() > 1)
    ):
        raise InputError(
            f"has {row_count - 1:,} labels below {format_brief(first_label)}, and features has "
            f'{row_count:,} rows. Give one for each row; or if that is a class, write "label" '
            "above it."
        )
    # pandas writes the header 0 for an unnamed Series, beside an unnamed index.
    is_default_header = has_index and header_cells == ["0"]
    may_be_label = any(
        cell in class_counts or NUMBER_PATTERN.fullmatch(cell) for cell in header_cells
    )
    if may_be_label and not is_default_header:
        raise InputError(
            f"has {row_count + len(header_cells):,} lines, and features has {row_count:,} rows. If "
            f'{format_brief(header_cells[-1])} is a header, rename it to "label". Otherwise give '
            "one label for each row."
        )


def encode_labels(labels: Any) -> tuple[list[str], Codes]:
    """Return the class names in natural order, and each row's index in that list."""
    encoder = IdEncoder()
    codes = encoder.encode_column(labels)
    unlabelled_rows = np.flatnonzero(np.isin(codes, encoder.find_missing_codes()))
    if unlabelled_rows.size:
        raise InputError(
            f"has no label in row {unlabelled_rows[0] + 1}. Fill it in, or delete the row."
        )
    class_names, index_by_code = encoder.sort_ids()
    _check_class_spellings(class_names)
    return class_names, index_by_code[codes]


def _check_class_spellings(class_names: list[str]) -> None:
    """Reject two classes that differ only in case or in a trailing period."""
    first_spellings: dict[str, str] = {}
    for name in class_names:
        if len(name) == 1:  # A and a may be two classes.
            continue
        first_spelling = first_spellings.setdefault(name.casefold().rstrip("."), name)
        if first_spelling != name:
            raise InputError(
                f"has the classes {format_value(first_spelling)} and {format_value(name)}. Use one "
                "spelling if they are the same class, and otherwise rename one."
            )
