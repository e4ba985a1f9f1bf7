"""Reading a long table of user, item and rating."""

import functools
import io
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from scipy.io import mmread

from ..errors import ImpossibleError, InputError, format_brief, format_value
from .adjacency_lists import infer_list_lengths, read_lists
from .cells import infer_decimal_mark, is_number, is_summary_label, parse_number, parse_numbers
from .columns import get_names_or_numbers
from .ids import Codes, IdEncoder
from .rating_advice import MIN_TIMESTAMP, make_array_error
from .rating_columns import (
    ROLES,
    Columns,
    find_role_columns,
    format_matrix_advice,
    is_rating_header,
    make_ambiguous_line_error,
)
from .reader import Table, open_table
from .row_checks import check_units_row
from .sources import File, Source, load_source

MissingValues = tuple[float | str, ...] | None

MAX_RATINGS = 4 * 10**7
_SENTINEL_RATINGS = [
    *(sign * (10**digit_count - 1) for sign in (1, -1) for digit_count in range(1, 8)),
    *(97, 98, 998),
    *(2**bit_count - 1 for bit_count in (8, 15, 16, 31, 32)),
]
"""Values that surveys use for "not rated"."""


class RatingTable(NamedTuple):
    """The ratings in CSR format, sorted by user and item, so the file's row order is irrelevant."""

    users: list[str]
    items: list[str]
    user_offsets: NDArray[np.int64]
    """The ratings of user i are at `user_offsets[i] : user_offsets[i + 1]`."""
    item_indices: Codes
    values: NDArray[np.float64]
    columns: list[str | int]
    """The name or number of the column that was read for each role."""
    row_count: int
    is_order_assumed: bool = False
    """Whether neither a header nor `columns` specified the columns' roles."""


class RatingOptions(NamedTuple):
    """The parameters of `Ratings` that decide how its table is read."""

    columns: Columns = None
    first_line: int | None = None
    repeated: str = "error"
    missing: MissingValues = None
    is_implicit: bool = False
    """Whether each pair that is kept has the rating 1."""
    min_rating: float | None = None
    layout: str = "rows"

    @property
    def has_ratings(self) -> bool:
        """Whether a column of ratings is read."""
        return not self.is_implicit or self.min_rating is not None

    @property
    def role_count(self) -> int:
        """The number of columns that are read."""
        return 3 if self.has_ratings else 2


class Entries(NamedTuple):
    """The ids in natural order, and three arrays with an element for each rating."""

    users: list[str]
    items: list[str]
    pairs: NDArray[np.int64]
    """The user's index times the number of items, plus the item's index."""
    values: NDArray[np.float64]
    row_indices: NDArray[np.int32]

    def select_rows(self, indexer: Any) -> "Entries":
        """Return the entries at a mask or at indices, with all the ids."""
        return self._replace(
            pairs=self.pairs[indexer],
            values=self.values[indexer],
            row_indices=self.row_indices[indexer],
        )


def from_sparse(matrix: Any, is_implicit: bool, first_id: int = 0) -> pd.DataFrame:
    """Return the stored entries of a matrix of users by items, with ids from `first_id`."""
    entries = sparse.coo_array(matrix)
    if entries.ndim != 2:
        raise InputError(f"has shape {entries.shape}. Give a matrix of users by items.")
    pairs = pd.DataFrame({"user": entries.row + first_id, "item": entries.col + first_id})
    return pairs[entries.data > 0] if is_implicit else pairs.assign(rating=entries.data)


def _parse_matrix_market(text: str) -> Any:
    # SciPy would silently truncate a number that does not fit the header's field type.
    header = text.partition("\n")[0]
    field_type = "real" if "real" in header.lower() else "integer"
    allowed_characters = r"-+\d \t" + (".eE" if field_type == "real" else "")
    invalid_line = re.search(rf"(?m)^(?!%)[{allowed_characters}]*+[^\n].*", text)
    if invalid_line:
        raise InputError(
            f"has the line {format_brief(invalid_line[0])}, which holds more than {field_type} "
            "numbers. Fix it."
        )
    try:
        return mmread(io.BytesIO(text.encode()), spmatrix=False)
    except (ValueError, OverflowError, MemoryError) as error:
        raise InputError(f"is not valid Matrix Market ({error}). Write it again.") from error


@functools.lru_cache(maxsize=4)
def read_ratings(source: Source, options: RatingOptions) -> RatingTable:
    content = load_source(source)
    if options.layout == "lists":
        if _is_matrix_market(content, options):
            raise InputError('is in Matrix Market format. Remove layout = "lists".')
        pairs = read_lists(content, options.first_line, options.missing, MAX_RATINGS)
        table = Table(pairs.set_axis([0, 1], axis=1), ["user", "item"], [])
        pair_options = options._replace(missing=None)
        return _to_rating_table(table, [0, 1], pair_options, is_order_assumed=False)
    if _is_matrix_market(content, options):
        matrix = _parse_matrix_market("".join(content.iter_lines()))
        content = from_sparse(matrix, is_implicit=not options.has_ratings, first_id=1)
    is_matrix = isinstance(content, np.ndarray) and content.ndim == 2 and content.shape[1] > 1
    if is_matrix and (options.columns is None or content.shape[1] < options.role_count):
        raise make_array_error(source, content, options.role_count)
    try:
        return _read_rows(content, options)
    except InputError as error:
        if isinstance(content, File):
            _raise_if_adjacency_lists(content, options, error)
        raise


def _is_matrix_market(content: Any, options: RatingOptions) -> bool:
    if not isinstance(content, File) or options.first_line:
        return False
    return next(content.iter_lines(), "").startswith("%%MatrixM")


def _raise_if_adjacency_lists(file: File, options: RatingOptions, error: InputError) -> None:
    """Raise an error that advises `layout`, if a file that raised `error` may hold lists."""
    try:
        lengths = infer_list_lengths(file, options.first_line)
    except InputError:  # It is not text, or not CSV, and `error` says so.
        return
    if not lengths:
        return
    parameters = 'layout = "lists"' + ("" if options.is_implicit else ' and offer = "one_positive"')
    advice = f"If each line has a user and then their items, set {parameters}."
    if options.columns is None and (options.is_implicit or len(lengths) > 1):
        if len(lengths) == 1:
            advice += " If it has one pair, number the user and the item with columns."
        raise InputError(f"has lines of up to {max(lengths) + 1} cells. {advice}")
    raise InputError(f"{error} {advice}")


def _read_rows(content: Any, options: RatingOptions) -> RatingTable:
    """Read a table with one pair of a user and an item in each row."""
    lines = (options.first_line,) if options.first_line else None
    is_header = functools.partial(is_rating_header, columns=options.columns)
    table = open_table(content, lines, min_width=options.role_count, is_header=is_header)
    if options.has_ratings and all(row.width < 3 for row in table.sample):
        table = open_table(content, lines, min_width=2, is_header=is_header)
    if not options.first_line:
        check_units_row(table, "first_line = {}")
    column_indices = find_role_columns(
        table,
        options.columns,
        has_first_line=bool(options.first_line),
        is_implicit=not options.has_ratings,
        has_min_rating=options.min_rating is not None,
    )
    is_order_known = options.columns or (table.header and is_rating_header(table.header))
    return _to_rating_table(table, column_indices, options, is_order_assumed=not is_order_known)


def _to_rating_table(
    table: Table, column_indices: list[int], options: RatingOptions, is_order_assumed: bool
) -> RatingTable:
    entries = _read_entries(table, column_indices, options.missing)
    if options.is_implicit and len(table.names) > 2 and all(map(_is_binary, entries.items)):
        raise InputError(
            f"has only 0 and 1 in column {column_indices[1] + 1}, which is read as the items. "
            + format_matrix_advice(table, not options.has_ratings)
        )
    if table.sample and not (options.first_line or table.header):
        _check_sizes_row(table, entries.values)
    _check_summary_labels(table, entries)
    _check_total(table, entries)
    _check_scale(entries.values, options.missing)
    row_count = len(entries.values)
    # The last or the mean rating of a pair is compared with min_rating, not an earlier one.
    if options.repeated != "error":
        entries = _merge_repeats(table, entries, options)
    if options.min_rating is not None:
        count_before = len(entries.values)
        entries = _drop_low_ratings(entries, options.min_rating)
        row_count -= count_before - len(entries.values)
    if options.repeated == "error":
        entries = _merge_repeats(table, entries, options)
    item_count = len(entries.items)
    first_pair_by_user = np.arange(len(entries.users) + 1) * item_count
    return RatingTable(
        users=entries.users,
        items=entries.items,
        user_offsets=np.searchsorted(entries.pairs, first_pair_by_user),
        item_indices=(entries.pairs % item_count).astype(np.int32),
        values=np.ones_like(entries.values) if options.is_implicit else entries.values,
        columns=get_names_or_numbers(column_indices, table.names),
        row_count=row_count,
        is_order_assumed=is_order_assumed,
    )


def _is_binary(cell: str) -> bool:
    return parse_number(cell) in (0, 1)


def _merge_repeats(table: Table, entries: Entries, options: RatingOptions) -> Entries:
    """Return one entry for each pair, sorted by pair."""
    repeat_indices = np.flatnonzero(np.diff(np.sort(entries.pairs)) == 0)
    has_repeats = bool(repeat_indices.size)
    order = np.argsort(entries.pairs, stable=has_repeats)  # A stable sort is slower.
    entries = entries.select_rows(order)
    if not has_repeats:
        return entries
    if options.repeated == "error" and not options.is_implicit:
        index = repeat_indices[np.argmin(order[repeat_indices + 1])]  # The first in the file.
        user_index, item_index = divmod(int(entries.pairs[index]), len(entries.items))
        raise InputError(
            f"{table.format_location(entries.row_indices[index + 1])} repeats user "
            f"{format_brief(entries.users[user_index])} and item "
            f"{format_brief(entries.items[item_index])} from "
            f"{table.format_location(entries.row_indices[index])}. "
            'Delete one, or set repeated = "last" or "mean".'
        )
    _, offsets, counts = np.unique(entries.pairs, return_index=True, return_counts=True)
    last_entries = entries.select_rows(offsets + counts - 1)
    if options.repeated == "last":
        return last_entries
    return last_entries._replace(values=np.add.reduceat(entries.values, offsets) / counts)


def _drop_low_ratings(entries: Entries, min_rating: float) -> Entries:
    """Drop the entries below `min_rating`, and the users and items that have no others."""
    # A float32 rating such as 0.7 is a little below the float64 that the user writes.
    is_kept = (entries.values >= min_rating) | (entries.values == np.float32(min_rating))
    if not is_kept.any():
        raise ImpossibleError(
            f"has no rating of min_rating = {format_value(min_rating)} or more. Lower it to "
            f"{format_value(entries.values.max().item())} or less."
        )
    kept_entries = entries.select_rows(is_kept)
    old_users, old_items = np.divmod(kept_entries.pairs, len(entries.items))
    user_indices, new_users = np.unique(old_users, return_inverse=True)
    item_indices, new_items = np.unique(old_items, return_inverse=True)
    return kept_entries._replace(
        users=[entries.users[index] for index in user_indices],
        items=[entries.items[index] for index in item_indices],
        pairs=new_users * len(item_indices) + new_items,
    )


def _read_entries(table: Table, column_indices: list[int], missing: MissingValues) -> Entries:
    """Return the entries in the order of the table's rows."""
    user_column, item_column = column_indices[:2]
    user_encoder = IdEncoder()
    item_encoder = IdEncoder()
    missing_numbers = [parse_number(str(value)) for value in missing or ()]
    chunk_arrays = []
    for chunk in table.iter_chunks(dtype={user_column: object, item_column: object}):
        if chunk.index.max() >= MAX_RATINGS:
            raise InputError(f"has over {MAX_RATINGS:,} rows, the limit. Keep fewer users.")
        if len(column_indices) > 2:
            rating_cells = chunk[column_indices[2]]
        else:
            rating_cells = pd.Series(True, index=chunk.index)
        ratings = parse_numbers(rating_cells)
        if rating_cells.dtype.kind not in "biuf":  # Rejects an ambiguous number such as 1,000.
            unique_cells = (str(cell).strip() for cell in rating_cells.unique())
            infer_decimal_mark(unique_cells, table.separator)
        is_finite = np.isfinite(ratings)
        is_kept = is_finite & ~np.isin(ratings, missing_numbers)
        user_codes = user_encoder.encode_column(chunk[user_column][is_kept])
        item_codes = item_encoder.encode_column(chunk[item_column][is_kept])
        _check_non_finite_ratings(table, chunk, column_indices, rating_cells[~is_finite], missing)
        row_indices = chunk.index.to_numpy(np.int32)[is_kept]
        chunk_arrays.append((user_codes, item_codes, ratings[is_kept], row_indices))
    user_codes, item_codes, ratings, row_indices = map(
        np.concatenate, zip(*chunk_arrays, strict=True)
    )
    del chunk_arrays  # Lowers the peak memory.
    if not len(row_indices):
        raise InputError("has no ratings. Write a user, an item and a rating in each row.")
    for role, encoder, codes in (
        ("user", user_encoder, user_codes),
        ("item", item_encoder, item_codes),
    ):
        rows_without_id = row_indices[np.isin(codes, encoder.find_missing_codes())]
        if rows_without_id.size:
            location = table.format_location(rows_without_id[0])
            raise InputError(f"{location} has no {role}. Fill it in, or delete the row.")
    users, user_index_by_code = user_encoder.sort_ids()
    items, item_index_by_code = item_encoder.sort_ids()
    pairs = user_index_by_code[user_codes].astype(np.int64) * len(items)
    pairs += item_index_by_code[item_codes]
    return Entries(users, items, pairs, ratings, row_indices)


def _check_non_finite_ratings(
    table: Table,
    chunk: pd.DataFrame,
    column_indices: list[int],
    non_finite_cells: pd.Series,
    missing: MissingValues,
) -> None:
    """Reject any of `non_finite_cells` that `missing` does not list, unless its row is empty."""
    texts = non_finite_cells.astype(object).fillna("").map(lambda cell: str(cell).strip())
    for row_index, text in texts[~texts.isin(missing or ())].items():
        if not chunk.loc[row_index, column_indices].notna().any():
            continue
        description = "no rating"
        if text:
            description = f"the rating {format_brief(text)}, which is not a finite number"
        raise InputError(
            f"{table.format_location(row_index)} has {description}. Fix or delete the row, or set "
            f"missing = {format_brief([*(missing or ()), text])}."
        )


def _check_sizes_row(table: Table, values: NDArray[np.float64]) -> None:
    """Reject a first row that may give the numbers of users, items and ratings."""
    rows_below = len(values) - 1
    if values[0] == rows_below > min(10, values[1:].max(initial=0)):
        cause = f"ends in {rows_below}, the number of rows below it, so it may be the table's size"
        raise make_ambiguous_line_error(table.sample[0].line, cause)


def _check_summary_labels(table: Table, entries: Entries) -> None:
    """Reject an id such as "Total" among numeric ids, or in the first or the last row."""
    for role_index, ids in enumerate((entries.users, entries.items)):
        label_indices = [index for index, name in enumerate(ids) if is_summary_label(name)]
        if not label_indices:
            continue
        id_indices = np.divmod(entries.pairs, len(entries.items))[role_index]
        matches = np.flatnonzero(np.isin(id_indices, label_indices))
        has_text_ids = sum(map(is_number, ids)) + len(label_indices) < len(ids)
        if has_text_ids:
            matches = matches[(matches == 0) | (matches == len(id_indices) - 1)]
        if matches.size:
            role = ROLES[role_index]
            location = table.format_location(entries.row_indices[matches[0]])
            label = ids[id_indices[matches[0]]]
            raise InputError(
                f"{location} has the {role} {format_brief(label)}, so it may summarise other rows. "
                f"Delete the row, or rename that {role}."
            )


def _check_total(table: Table, entries: Entries) -> None:
    """Reject a largest rating that is the sum of those above it, or of all the others."""
    values = entries.values
    index = np.abs(values).argmax()
    for others in (values[:index], np.delete(values, index)):
        # A few small ratings often add up to another.
        is_larger = np.count_nonzero(others) >= 10 and abs(values[index]) > 2 * np.abs(others).max()
        if is_larger and np.isclose(values[index], others.sum(), rtol=1e-4, atol=0):
            raise InputError(
                f"{table.format_location(entries.row_indices[index])} has the rating "
                f"{format_value(values[index].item())}, which is the sum of the others. Delete the "
                "row."
            )


def _check_scale(values: NDArray[np.float64], missing: MissingValues) -> None:
    """Reject timestamps, −1 among star ratings, and an outlier that is a sentinel or recurs."""
    unique_values = pd.unique(values)
    if np.abs(unique_values).min() > MIN_TIMESTAMP:
        raise InputError(
            f"has the rating {format_value(unique_values[0].item())}, which looks like a "
            "timestamp. Name or number the user, the item and the rating with `columns`, or "
            "rescale the ratings."
        )
    regular_values = unique_values[~np.isin(unique_values, _SENTINEL_RATINGS)]
    if missing == () or regular_values.size < 2:
        return
    distances = np.maximum(
        unique_values - regular_values.max(), regular_values.min() - unique_values
    )
    is_outlier = distances >= np.ptp(regular_values)
    for extreme in (unique_values.min(), unique_values.max()):
        if unique_values.size > 4 and np.sum(values == extreme) > 2:
            other_range = np.ptp(unique_values[unique_values != extreme])
            is_outlier |= (unique_values == extreme) & (np.ptp(unique_values) >= 2 * other_range)
    is_star_scale = regular_values.size > 3 and np.sum(regular_values < 0.5) == 1
    if is_star_scale:
        is_outlier |= unique_values == -1
    outliers = sorted(unique_values[is_outlier].tolist())
    if outliers:
        raise InputError(
            f"has the rating {' and '.join(map(format_value, outliers))}, far from the others. If "
            f'that means "not rated", set missing = {format_brief([*(missing or ()), *outliers])}. '
            "If it is a rating, set missing = []."
        )
