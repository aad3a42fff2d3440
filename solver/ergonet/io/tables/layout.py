"""Detect whether a table is a matrix, an edge list or a Gset graph. See docs/reading.md.

The column of row numbers that pandas and R add to saved tables is dropped first.
"""

import re
from dataclasses import replace
from itertools import pairwise

from ...errors import InputError
from ...model.edge_fields import get_role, guess_role
from ...model.labels import are_default_labels
from .cells import is_index_range, is_number, is_word, parse_indices
from .coordinates import find_index_columns
from .edge_columns import find_edge_header, has_source_and_target
from .matrices import MatrixParts, has_matching_labels, has_row_counter, split_matrix
from .table import Row, Table

_INDEX_COLUMN_NAME = re.compile(r"|index|unnamed: ?0(\.\d)?", re.IGNORECASE)


def detect_layout(table: Table) -> str:
    """Return "matrix", "edges" or "gset", or raise `InputError` if `table` is ambiguous."""
    parts = split_matrix(table)
    body = parts.body
    if parts.is_square and parts.column_count > 1 and has_matching_labels(parts.header, body):
        return "matrix"
    if find_edge_header(table):
        return "edges"
    data_rows = table.drop_rows(table.count_heading_rows())
    if _is_gset(data_rows):
        return "gset"
    pairs = [row[:2] for row in table.tail if len(row) >= max(table.width, 2)]
    numeric_target_count = sum(is_number(target) for _, target in pairs)
    if sum(is_word(target) for _, target in pairs) > numeric_target_count:
        return "edges"
    if numeric_target_count == 0:  # Every target has a name such as NA.
        return "edges" if any(is_word(source) for source, _ in pairs) else "matrix"
    if parts.is_square and parts.column_count == 1 and table.width == 2 and len(table) > 2:
        return "edges"  # not titles above a single number
    if body.width in (2, 3) and _has_endpoint_header(parts):
        return "edges"
    if _may_be_edges_or_numbered_rows(parts):
        if body.width == 3:
            return "edges"
        raise InputError(
            "this could be a matrix, or an edge list with row numbers; "
            'set layout to "matrix", or name the columns source, target and weight in a header'
        )
    if parts.has_row_labels or body.width not in (2, 3) or not _parse_endpoints(body.tail):
        return "matrix"
    if parts.is_square:
        return _classify_small_square(parts)
    _check_no_size_line(data_rows)
    return "edges"


def _parse_endpoints(rows: list[Row]) -> list[int] | None:
    """Return the first two cells of each row as indices, or None if any is not one."""
    return parse_indices([cell for row in rows for cell in row[:2]])


def _is_gset(table: Table) -> bool:
    """Detect two integers above rows of three. An invalid file is best reported as Gset too."""
    if len(table) < 2 or len(table.head[0]) != 2 or not parse_indices(table.head[0]):
        return False
    edges = table.drop_rows(1)
    return edges.width == 3 and any(parse_indices(row[:2]) for row in edges.head)


def _has_endpoint_header(parts: MatrixParts) -> bool:
    """Return whether adjacent columns of indices have names like pre_idx and post_idx."""
    body = parts.body
    header = parts.header or body.header_comment
    if len(header) != body.width or not all(map(str.isidentifier, header)):
        return False
    roles = map(guess_role, header)
    has_endpoints = any(set(pair) == {"source", "target"} for pair in pairwise(roles))
    return has_endpoints and bool(_parse_endpoints(body.head))


def _may_be_edges_or_numbered_rows(parts: MatrixParts) -> bool:
    """Return whether a small square table whose first column counts rows also parses as edges."""
    header, body = parts.header, parts.body
    if not parts.is_square or body.width not in (3, 4) or len(header) >= body.width:
        return False
    if any(len(row) != body.width for row in body.rows) or not has_row_counter(body):
        return False
    if not all(cell.isdecimal() for row in body.rows for cell in row[:-1]):
        return False
    values = body.parse_matrix()
    if parts.has_row_labels:
        return len(header) != parts.column_count and bool(values[:, 1:].diagonal().any())
    if body.width != 4 or not values[:, -1].all():
        return False
    return len(header) == 3 or all("." in row[-1] for row in body.rows)


def _classify_small_square(parts: MatrixParts) -> str:
    """Return the layout of a 2 × 2 or 3 × 3 table whose first two columns could be indices."""
    size = parts.column_count
    roles = list(map(get_role, parts.header))
    if roles[:2] == ["either end"] * 2 and roles[2:] in (["weight"], ["amount"]):
        return "edges"
    values = parts.body.parse_matrix(size)
    repeats_pair = len(set(map(tuple, values[:, :2]))) < size
    has_zero_weight = not values[:, 2:].all()
    # Under the header 0,1 the zeros could also be two more edges of unit 0.
    has_zero_diagonal = not values.diagonal().any() and not parse_indices(parts.header)
    if has_zero_diagonal or repeats_pair or has_zero_weight:
        return "matrix"
    raise InputError(
        f"this could be a {size} by {size} matrix or an edge list; "
        'set layout to "matrix" or "edges"'
    )


def _check_no_size_line(table: Table) -> None:
    """Reject a first edge that also parses as ``units edges`` or ``rows columns entries``."""
    sizes = parse_indices(table.head[0])
    if not sizes or len(sizes) < 2 or sizes[0] != sizes[-2] or sizes[-1] != len(table) - 1:
        return
    endpoints = _parse_endpoints(table.head[1:])
    if endpoints and min(endpoints) >= 1 and max(endpoints) <= sizes[0]:
        hint = 'to "gset"' if len(sizes) == 2 else "add the first line of a Matrix Market file"
        raise InputError(
            f"line {table.line_numbers[0]} may be an edge or count the units and the edges; "
            f'set layout to "edges", or {hint}'
        )


def drop_row_numbers(table: Table) -> Table:
    """Return `table` without its row numbers and titles, or unchanged if it has no row numbers."""
    heading_count = table.count_heading_rows()
    # The header is the last heading row, or the next row if the column names are numbers.
    for header_index in range(max(heading_count - 1, 0), min(heading_count + 1, len(table) - 1)):
        candidate = _insert_corner_cell(table.drop_rows(header_index))
        if _has_row_numbers(candidate) and all(map(_is_title, table.head[:header_index])):
            # A frame that was saved, loaded and saved again has two such columns.
            return drop_row_numbers(replace(candidate.drop_first_column(), has_header=True))
    return table.drop_first_column() if _has_numbered_edges(table) else table


def _has_numbered_edges(table: Table) -> bool:
    """Return whether the table has no header and rows like ``0,a,b,0.5``."""
    rows = table.head
    has_names = all(len(row) in (3, 4) and is_word(row[1]) and is_word(row[2]) for row in rows)
    return has_names and len(rows) > 1 and is_index_range(table.get_column(0))


def _is_title(row: Row) -> bool:
    return not is_number(row[0]) and not any(map(is_number, row[2:]))


def _insert_corner_cell(table: Table) -> Table:
    """Add the cell that R's write.table omits above its row numbers, which may have gaps."""
    header_line, first_line = table.lines[:2]
    if len(table.head[0]) + 1 != table.width:
        return table
    is_quoted = header_line[0] == '"' and re.match(r'"[1-9]\d*"', first_line)
    if is_quoted or _has_unquoted_row_numbers(table):
        return replace(table, lines=[f'""{table.delimiter}{header_line}', *table.lines[1:]])
    return table


def _has_unquoted_row_numbers(table: Table) -> bool:
    """Accept only known headers, because a title may also be one word shorter than a row."""
    header = table.head[0]
    body = table.drop_rows(1)
    if header == ("x",):  # R's name for a vector
        return table.delimiter != "," and is_index_range(body.get_column(0))
    if not has_source_and_target(header) and not find_index_columns(header):
        return False
    row_numbers = parse_indices(body.get_column(0))
    if not row_numbers or 0 in row_numbers or len(set(row_numbers)) < len(row_numbers):
        return False
    endpoints = [cell for row in body.head for cell in row[1:3]]
    if not any(map(is_number, endpoints)):
        return True
    if len(header) == 2 and parse_indices(endpoints):
        raise InputError(
            f"line {table.line_numbers[0]} names 2 of 3 columns, so the first may hold row numbers "
            "or the last weights; name all columns, and call row numbers index"
        )
    return len(header) > 2 and table.delimiter != ","  # Decimal commas also add a cell.


def _has_row_numbers(table: Table) -> bool:
    corner, *names = table.head[0]
    body = table.drop_rows(1)
    if not names or len(names) + 1 < body.width or not _INDEX_COLUMN_NAME.fullmatch(corner):
        return False
    if not parse_indices([row[0] for row in body.head]):
        return False
    # Numbers other than pandas' defaults are a matrix's labels, or an edge without its source.
    if all(map(is_number, names)):
        return are_default_labels(names) and are_default_labels(body.get_column(0))
    if any(map(is_number, names)):
        is_all_numbers = all(is_number(cell) for row in body.head for cell in row)
        return is_index_range(body.get_column(0)) and is_all_numbers
    # Next to a single column of values, numbers in another order are the units' names.
    return len(names) > 1 or is_index_range(body.get_column(0))
