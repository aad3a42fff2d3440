"""Parse a table as a dense matrix, with or without row and column labels."""

from dataclasses import dataclass

from ...errors import InputError
from ...model.edge_fields import guess_axis_role
from ...model.labels import are_default_labels, match_labels
from ...model.validation import parse_unit_names
from ...model.weights import Weights
from .cells import (
    is_index_range,
    is_number,
    is_word,
    normalize_names,
    parse_indices,
    validate_names,
)
from .table import TITLE_HINT, Row, Table


@dataclass(frozen=True)
class MatrixParts:
    """The header and body of a table that is assumed, but not yet checked, to be a matrix."""

    header: Row
    body: Table
    has_row_labels: bool

    @property
    def first_value_column(self) -> int:
        return 1 if self.has_row_labels else 0

    @property
    def column_count(self) -> int:
        return self.body.width - self.first_value_column

    @property
    def is_square(self) -> bool:
        return len(self.body) == self.column_count


def parse_labelled_matrix(table: Table) -> Weights:
    """Return the weights in `table`, whose rows are targets and whose columns are sources."""
    parts = split_matrix(table)
    header, body, size = parts.header, parts.body, parts.column_count
    body.check_width(body.width)
    if not parts.is_square:
        if (size > 3 or parts.has_row_labels) and not body.has_numbers(body.width - 1):
            raise InputError(
                f"column {body.column_offset + body.width} holds no numbers; a matrix may have "
                "labels on its left, and no other text"
            )
        raise InputError(
            f"a matrix must be square, but this is {len(body)} by {size} from line "
            f'{body.line_numbers[0]} on; if it is an edge list, set layout to "edges"'
        )
    values = body.parse_numbers(parts.first_value_column, size)
    row_labels = validate_names(body.get_names(0)) if parts.has_row_labels else []
    column_labels = _get_column_labels(table, parts, row_labels)
    if len(header) > size and column_labels and guess_axis_role(header[0]) == "source":
        raise InputError(
            f"the corner cell {header[0]!r} says that rows are sources, but they must be targets; "
            "transpose the matrix"
        )
    if is_index_range(row_labels) and column_labels and set(row_labels).isdisjoint(column_labels):
        row_labels = []  # row numbers, as R and pandas add them
    if row_labels and column_labels and row_labels != column_labels:
        row_labels = list(parse_unit_names(row_labels, size))
        column_labels = match_labels(column_labels, row_labels)
        indices = {name: index for index, name in enumerate(column_labels)}
        if unmatched := indices.keys() ^ set(row_labels):
            raise InputError(f"the row and column labels differ, such as {min(unmatched)!r}")
        values = values[:, [indices[name] for name in row_labels]]
    labels = row_labels or column_labels
    return Weights(values, tuple(labels) if labels else None)


def split_matrix(table: Table) -> MatrixParts:
    """Split `table` into a header and a body, and detect whether the body has row labels."""
    heading_count = table.count_heading_rows()
    body = table.drop_rows(heading_count)
    if len(body) > 1 and not table.has_header and _starts_with_numeric_header(body):
        heading_count += 1
        body = table.drop_rows(heading_count)
    header = table.get_header(heading_count)
    return MatrixParts(header, body, _has_row_labels(header, body))


def has_row_counter(body: Table) -> bool:
    """Return whether column 0 of `body` counts the rows in digits, as pandas and R write it."""
    return all(row[0].isdecimal() for row in body.head) and is_index_range(body.get_column(0))


def has_matching_labels(header: Row, body: Table) -> bool:
    """Return whether `header` and column 0 of a square `body` hold the same distinct labels."""
    size = len(body)
    if body.width != size + 1 or len(header) not in (size, size + 1):
        return False
    row_labels = normalize_names(body.get_column(0))
    column_labels = set(match_labels(normalize_names(header[-size:]), row_labels))
    return len(column_labels) == size and column_labels == set(row_labels)


def _has_row_labels(header: Row, body: Table) -> bool:
    first_cells = [row[0] for row in body.head]
    if body.width < 2:
        return False
    is_mostly_words = sum(map(is_word, first_cells)) > sum(map(is_number, first_cells))
    if is_mostly_words or header[:1] == ("",) or has_matching_labels(header, body):
        return True
    if body.width != len(body) + 1:
        return False
    if len(header) == len(body) and is_index_range(body.get_column(0)):
        return True
    return len(header) < body.width and body.width > 2 and has_row_counter(body)


def _starts_with_numeric_header(table: Table) -> bool:
    """Return whether the first row is a header although it has numbers, or names like NA."""
    first_row = table.head[0]
    body = table.drop_rows(1)
    size = len(body)
    if body.width == size + 1 and (len(first_row) == size or not is_number(first_row[0])):
        if has_matching_labels(first_row, body):
            return True
        return not first_row[0] and is_index_range(first_row[1:])
    if body.width != size or len(first_row) != size:
        return False
    if not is_index_range(first_row):
        return any(map(is_word, first_row)) and is_number(body.head[0][0])
    if size <= 3 and parse_indices([cell for row in body.head for cell in row[:2]]):
        # This is far more often an edge, unless pandas could have written it.
        return table.delimiter != " " and are_default_labels(first_row)
    return True


def _get_column_labels(table: Table, parts: MatrixParts, row_labels: list[str]) -> list[str]:
    header, size = parts.header, parts.column_count
    if not header:
        return []
    header_index = len(table) - len(parts.body) - 1
    line_number = table.line_numbers[header_index]
    if len(header) in (size, parts.body.width):
        if "" in header[-size:]:
            raise InputError(f"line {line_number}: a column's label is missing")
        return validate_names(header[-size:])
    if row_labels and any(set(row_labels) <= set(row) for row in table.head[:header_index]):
        raise InputError(
            f"line {line_number} stands between the columns' labels and the rows; remove it"
        )
    if set(header).isdisjoint(row_labels) and (len(header) == 1 or table.delimiter == " "):
        return []  # a title
    raise InputError(f"line {line_number}: {len(header)} labels for {size} columns; {TITLE_HINT}")
