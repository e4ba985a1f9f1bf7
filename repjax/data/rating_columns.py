"""Finding the columns that hold the user, the item and the rating in a table of ratings."""

import re
from typing import NamedTuple

from ..errors import InputError, format_brief, prefix_errors
from . import rating_advice
from .cells import is_number, parse_number
from .columns import ColumnNames, format_columns, resolve_columns
from .layout import Row
from .reader import Table
from .sources import File

Columns = tuple[str | int, ...] | None

ROLES = ("user", "item", "rating")
_ROLE_HEADER_PATTERNS = (
    r"(user|u|customer|cust|reviewer|visitor|member)(id|idx|index|no)?",
    r"(item|movie|film|product|book|song|anime|business|joke)(id|idx|index|no)?|iid|isbn|asin",
    r"(book|movie|user|item)?ratings?|score|stars|overall",
)
_IGNORED_HEADER_PATTERN = re.compile(r"|unnamed: \d+|(time|date)(stamp|time)?", re.I)


class _RoleCandidates(NamedTuple):
    """For each role, the indices of the columns whose header matches it."""

    user: list[int]
    item: list[int]
    rating: list[int]


def is_rating_header(row: Row, columns: Columns = None) -> bool:
    """Return whether `row` names one of `columns` or two roles, or is pandas' default header."""
    if row.width > 2 and row.cells == ["", *map(str, range(row.width - 1))]:
        return True
    requested_names = {column.casefold() for column in columns or () if isinstance(column, str)}
    has_requested_name = any(cell.casefold() in requested_names for cell in row.cells)
    has_known_names = has_requested_name or sum(map(bool, _find_role_candidates(row.cells))) > 1
    return has_known_names and row.width > 1 and not any(map(is_number, row.cells))


def find_role_columns(
    table: Table, columns: Columns, has_first_line: bool, is_implicit: bool, has_min_rating: bool
) -> list[int]:
    """Return the column indices of the user, the item and, unless `is_implicit`, the rating."""
    if not table.sample:  # An array, which has `columns`.
        return _parse_columns(table, columns or (), is_implicit, has_min_rating)
    if all(row.width < 2 for row in table.sample):
        roles = ", ".join(_get_roles(is_implicit))
        raise InputError(
            f"has one column, but each row needs these: {roles}. Separate them with commas or tabs."
        )
    if not has_first_line:
        _check_first_row(table, columns)
    if columns is not None:
        return _parse_columns(table, columns, is_implicit, has_min_rating)

    names = table.names
    candidates = _find_role_candidates(names)
    nonempty_indices = [index for index in range(len(names)) if any(table.get_sample_column(index))]
    id_indices = [matches[0] for matches in (candidates.user, candidates.item) if len(matches) == 1]
    has_both_ids = len(id_indices) == 2
    other_indices = [
        index
        for index in nonempty_indices
        if index not in id_indices and not _IGNORED_HEADER_PATTERN.fullmatch(names[index] or "")
    ]
    if not is_implicit and (len(nonempty_indices) == 2 or (has_both_ids and not other_indices)):
        if has_min_rating:
            raise InputError(
                "has users and items, but no rating to compare with min_rating. Remove min_rating, "
                'and use offer = "one_positive".'
            )
        raise InputError('has users and items, but no rating. Set offer = "one_positive".')
    if has_both_ids and other_indices and (is_implicit or not candidates.rating):
        if has_min_rating and len(other_indices) == 1:
            return [*id_indices, *other_indices]
        extra_indices = candidates.rating or other_indices
        raise _make_extra_column_error(table, id_indices, extra_indices, is_implicit)
    if table.header and (not has_first_line or is_rating_header(table.header)):
        return _select_by_header(table, candidates, is_implicit)
    return _select_by_position(table, nonempty_indices, is_implicit)


def _get_roles(is_implicit: bool) -> tuple[str, ...]:
    return ROLES[:2] if is_implicit else ROLES


def _check_first_row(table: Table, columns: Columns) -> None:
    """Reject a first row that may be either a header or data."""
    first_row = table.sample[0]
    default_header = [str(index) for index in range(len(first_row.cells))]
    if not table.header and first_row.cells == default_header[:4]:
        raise make_ambiguous_line_error(first_row.line, "may be a header or data")
    is_text_in_file = first_row.is_text and first_row.line > 0
    if is_text_in_file and table.header and not is_rating_header(table.header, columns):
        raise make_ambiguous_line_error(table.header.line, "may be a header or data")


def _select_by_header(table: Table, candidates: _RoleCandidates, is_implicit: bool) -> list[int]:
    indices = []
    for role, matches in zip(_get_roles(is_implicit), candidates, strict=False):
        if not matches:
            cause = f"the header {format_brief(table.names)} does not name the {role}"
            raise _make_unknown_roles_error(table, cause, is_implicit)
        if len(matches) > 1:
            headers = " and ".join(format_brief(table.names[index]) for index in matches[:3])
            cause = f"the header could mean {headers} for the {role}"
            raise _make_unknown_roles_error(table, cause, is_implicit)
        indices.append(matches[0])
    return indices


def _select_by_position(table: Table, nonempty_indices: list[int], is_implicit: bool) -> list[int]:
    """Assume the conventional order: user, item, rating, and an optional timestamp."""
    role_count = len(_get_roles(is_implicit))
    max_column_count = 2 if is_implicit else 4
    if len(nonempty_indices) > max_column_count or (
        len(nonempty_indices) == 4 and _is_possible_rating_column(table, nonempty_indices[3])
    ):
        cause = "there is no header to say which column is which"
        raise _make_unknown_roles_error(table, cause, is_implicit)
    if len(nonempty_indices) < role_count:
        return list(range(role_count))
    return nonempty_indices[:role_count]


def _is_possible_rating_column(table: Table, index: int) -> bool:
    """Return whether the column at `index`, which should be a timestamp, may hold ratings."""
    rows = table.sample
    unique_cells = {cell for cell in table.get_sample_column(index)[1:] if cell}
    if not unique_cells or not all(abs(parse_number(cell)) <= 100 for cell in unique_cells):
        return False
    has_row_numbers = any(
        all(row.cells[0] == str(row.line - rows[0].line + start) for row in rows)
        for start in (0, 1)
    )
    has_few_values = 1 < len(unique_cells) < 0.5 * len(rows)
    return has_row_numbers or has_few_values or any(row.width == 3 for row in rows)


def _parse_columns(
    table: Table, columns: tuple[str | int, ...], is_implicit: bool, has_min_rating: bool
) -> list[int]:
    expected_roles = _get_roles(is_implicit)
    with prefix_errors("columns"):
        indices = resolve_columns(columns, table.names)
        if len(indices) == len(expected_roles):
            return indices
        if is_implicit:
            advice = "To use a rating too, set min_rating: rows below it are dropped."
        elif has_min_rating:
            advice = "min_rating needs the rating."
        else:
            advice = 'Without a rating, set offer = "one_positive".'
        raise InputError(
            f"= {format_brief(columns)} must be the {' and the '.join(expected_roles)}. {advice}"
        )


def _find_role_candidates(names: ColumnNames) -> _RoleCandidates:
    normalized_names = [
        re.sub(r":(token|float)$|[\W_]", "", (name or "").lower()) for name in names
    ]
    matches_by_role = (
        [index for index, name in enumerate(normalized_names) if re.fullmatch(pattern, name)]
        for pattern in _ROLE_HEADER_PATTERNS
    )
    return _RoleCandidates(*matches_by_role)


def format_matrix_advice(table: Table, is_implicit: bool) -> str:
    has_user_column = 0 in _find_role_candidates(table.names).user
    expression = rating_advice.format_matrix_expression(table, has_user_column)
    return rating_advice.format_matrix_advice(expression, is_implicit)


def make_ambiguous_line_error(line: int, cause: str) -> InputError:
    return InputError(
        f"line {line} {cause}. first_line = {line + 1} leaves it out, and first_line = {line} "
        "keeps it."
    )


def _make_extra_column_error(
    table: Table, id_indices: list[int], extra_indices: list[int], is_implicit: bool
) -> InputError:
    indices = [*id_indices, extra_indices[0]]
    if is_implicit:
        needs_columns = len(extra_indices) > 1
        advice = rating_advice.format_min_rating_advice(table, indices, needs_columns)
    else:
        advice = f"If it is the rating, set columns = {format_columns(indices, table.names)}."
    header = format_brief(table.names[extra_indices[0]])
    return InputError(f"has a column {header} beside the user and the item. {advice}")


def _make_unknown_roles_error(table: Table, cause: str, is_implicit: bool) -> InputError:
    first_row = table.sample[0]
    if first_row.line:
        cause = f"line {(table.header or first_row).line}: {cause}"
    has_rating_header = bool(_find_role_candidates(table.names).rating)
    may_be_matrix = not has_rating_header and rating_advice.is_numeric_matrix(table)
    matrix_advice = format_matrix_advice(table, is_implicit)
    if not is_implicit:
        roles = "the user, the item and the rating, as in columns = [1, 2, 3]."
        if not may_be_matrix:
            return InputError(f"{cause}. Name or number {roles}")
        return InputError(
            f"{cause}. {matrix_advice} Only if it has one rating a row, name or number {roles}"
        )
    if len(table.names) == 2:
        return InputError(f"{cause}. Name or number the user and the item: columns = [1, 2].")
    if rating_advice.is_binary_matrix(table):
        return InputError(f"{cause}. {matrix_advice}")
    if may_be_matrix and len(table.names) > 4:
        return InputError(
            f"{cause}. {matrix_advice} Only if it has one pair a row, name or number the user and "
            "the item with columns; or those and the rating, with min_rating."
        )
    needs_columns = table.header is not None or len(table.names) > 3
    advice = rating_advice.format_min_rating_advice(table, [0, 1, 2], needs_columns)
    if not isinstance(table.source, File):
        advice += ' If each row has a user and then their items, set layout = "lists".'
    return InputError(f"{cause}. {advice}")
