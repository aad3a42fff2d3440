"""Find an edge list's header, and the columns that hold the source, the target and the weight."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from ...errors import InputError
from ...model.edge_fields import (
    SIGN_FIELD,
    find_field,
    find_weight_field,
    get_role,
    guess_role,
    normalize_field,
)
from ...model.labels import are_default_labels
from .cells import NUMBER, is_column_name, is_number, is_word, parse_indices
from .table import TITLE_HINT, Row, Table

INDEX_SUFFIX = "(id|idx|index|indices|ind)"
_QUANTITY = re.compile(rf"{NUMBER.pattern} ?(%|[^\W\d]{{1,2}})")  # such as 5 mV
_HEADER_HINT = "name the columns source, target and weight in a header"


@dataclass(frozen=True)
class EdgeColumns:
    """The rows that are edges, and the indices of their columns."""

    edges: Table
    source: int
    target: int
    weight: int | None
    has_header: bool  # whether the row above the edges is known to be a header
    edge_type: int | None = None
    signs: tuple[int, ...] = ()  # columns that may mark edges as inhibitory


def find_edge_columns(table: Table, known_units: Collection[str]) -> EdgeColumns:
    """Return the columns of `table`. `known_units` distinguish a first edge from a header."""
    if match := find_edge_header(table):
        return _assign_columns_by_name(table, *match)
    return _assign_columns_by_position(table, known_units)


def find_edge_header(table: Table) -> tuple[Row, int] | None:
    """Return the header that names a source and a target, and the index of the first edge."""
    for index, row in enumerate(map(_strip_index_suffixes, table.head)):
        if has_source_and_target(row) and (table.delimiter != " " or _is_header(row, table.width)):
            return row, index + 1
    comment = _strip_index_suffixes(table.header_comment)
    # Most comments are prose, so unknown words may only follow the source and the target.
    has_only_known_words = has_source_and_target(comment) and all(map(get_role, comment))
    names_columns = has_source_and_target(comment[:2]) or has_only_known_words
    return (comment, 0) if names_columns and _is_header(comment, table.width) else None


def has_source_and_target(row: Row) -> bool:
    """Return whether `row` has no numbers, and names a source and a target column."""
    return not any(map(is_number, row)) and {"source", "target"} <= set(map(get_role, row))


def check_skipped_rows(table: Table, columns: EdgeColumns, units: Collection[str]) -> None:
    """Raise `InputError` if a row skipped as a title could be an invalid edge between `units`."""
    title_count = len(table) - len(columns.edges)
    if columns.has_header:
        title_count -= 1
    for index in range(title_count):
        row = table.get_row(index)
        names_unit = any(cell in units for cell in row[:2])
        if names_unit or (len(row) == table.width and is_number(row[-1])):
            raise InputError(
                f"line {table.line_numbers[index]} looks like an edge, but is incomplete or above "
                f"the header; {TITLE_HINT}"
            )


def _strip_index_suffixes(row: Row) -> Row:
    """Return post_idx as post, unless the columns are in the default order anyway."""
    if any(map(is_number, row)) or not re.search(INDEX_SUFFIX, " ".join(row).lower()):
        return row
    stems = [re.sub(f"{INDEX_SUFFIX}$", "", normalize_field(field)) for field in row]
    roles = list(map(get_role, stems))
    if roles[:2] == ["source", "target"] or not {"source", "target"} <= set(roles):
        return row
    return tuple(
        stem if role in ("source", "target") and not get_role(field) else field
        for field, stem, role in zip(row, stems, roles, strict=True)
    )


def _is_header(row: Row, width: int) -> bool:
    """Distinguish a header from phrases like "source -> target" or "from A to B"."""
    is_phrase = re.search(r"\bfrom \S+ to \S| \W+ ", " ".join(row), re.IGNORECASE)
    return len(row) == width and not is_phrase


def _assign_columns_by_name(table: Table, header: Row, first_edge_row: int) -> EdgeColumns:
    edges = table.drop_rows(first_edge_row)
    # The first two conditions avoid splitting all rows.
    has_numeric_column = any(map(edges.is_numeric, range(len(header))))
    if not has_numeric_column and header[0] in edges.get_column(0) and header in edges.rows:
        raise InputError(f"line {edges.line_numbers[edges.rows.index(header)]} repeats the header")
    edges.check_width(len(header), allow_shorter=table.delimiter != " ")
    for endpoint in ("source", "target"):
        find_field(header, endpoint, "column")  # rejects duplicates
    roles = list(map(get_role, header))
    weight_column = find_weight_field(
        header, lambda column: edges.has_numbers(column) or _has_quantities(edges, column), "column"
    )
    lowercase_names = [name.lower() for name in header]
    return EdgeColumns(
        edges,
        source=roles.index("source"),
        target=roles.index("target"),
        weight=weight_column,
        has_header=first_edge_row > 0,
        edge_type=lowercase_names.index("type") if "type" in lowercase_names else None,
        signs=tuple(column for column in _find_sign_columns(header) if column != weight_column),
    )


def _find_sign_columns(header: Row) -> list[int]:
    return [column for column, name in enumerate(header) if SIGN_FIELD.fullmatch(name)]


def _has_quantities(edges: Table, column: int) -> bool:
    """Detect numbers with a physical unit, which must not all become the default weight."""
    return all(column < len(row) and _QUANTITY.fullmatch(row[column]) for row in edges.head)


def _assign_columns_by_position(table: Table, known_units: Collection[str]) -> EdgeColumns:
    is_weighted = table.width > 2
    if is_weighted:
        first_edge_row = table.count_heading_rows()
    else:
        _check_single_delimiter(table)
        first_edge_row = _count_unweighted_heading_rows(table, known_units)
    header = table.get_header(first_edge_row, table.header_comment)
    if _suggests_other_order(header, table.width, is_comment=not first_edge_row):
        line_number = table.line_numbers[0] - 1  # of the header comment
        if first_edge_row:
            line_number = table.line_numbers[first_edge_row - 1]
        raise InputError(f"line {line_number}: the order of the columns is unclear; {_HEADER_HINT}")
    if first_edge_row and not table.has_header:
        is_header = len(header) >= table.width and all(map(is_column_name, header[2:3]))
        is_title = len(header) == 1 and (
            " " in header[0] or is_number(table.get_row(first_edge_row)[0])
        )
        if not is_header and not is_title:
            first_edge_row -= 1  # The row is an invalid edge, and is reported as one.
    has_header = table.has_header
    if not has_header and _starts_with_pandas_header(table.drop_rows(first_edge_row)):
        has_header = True
        first_edge_row += 1
    edges = table.drop_rows(first_edge_row)
    edges.check_width(max(table.width, 2))
    if table.width > 3 and edges.has_numbers(3):
        raise InputError(f"several columns could hold the weights; {_HEADER_HINT}")
    return EdgeColumns(
        edges,
        source=0,
        target=1,
        weight=2 if is_weighted else None,
        has_header=has_header,
        signs=tuple(column for column in _find_sign_columns(header) if column > 2),
    )


def _check_single_delimiter(table: Table) -> None:
    """Reject two-column rows like ``a<tab>b 1``, in which the target cell includes the weight."""
    pairs = [row for row in table.tail if len(row) == 2]
    is_mixed = [_ends_in_number(target) and not _ends_in_number(source) for source, target in pairs]
    if pairs and all(is_mixed):
        raise InputError(
            f"line {table.line_numbers[-1]} seems to mix separators; use one throughout"
        )


def _ends_in_number(cell: str) -> bool:
    words = re.split(r"[\s,;]+", cell)
    return len(words) > 1 and is_number(words[-1])


def _suggests_other_order(header: Row, width: int, is_comment: bool) -> bool:
    """Return whether a header without exact names contradicts the order source, target, weight."""
    if is_comment:  # Most comments are prose, so both endpoints must be named.
        roles = [
            guess_role(word) if re.fullmatch(r"\w+(_|[A-Z])\w+", word) else get_role(word)
            for word in header
        ]
        is_shifted = len(header) == width and "target" in roles and "weight" in roles[:2]
        return "source" in roles[1:] and (roles[0] == "target" or is_shifted)
    roles = list(map(guess_role if len(header) == width else get_role, header))
    has_early_weight = "weight" in roles[:2] and "weight" not in roles[2:]
    is_shifted = len(header) == width and (has_early_weight or roles[0] == "label")
    return roles[:1] == ["target"] or "source" in roles[1:] or is_shifted


def _starts_with_pandas_header(table: Table) -> bool:
    """Return whether a first row 0, 1, 2 numbers the columns, and is not an edge from 0 to 1."""
    first_row, *rows = table.head
    if not rows or len(first_row) != table.width or not are_default_labels(first_row):
        return False
    if not any(is_number(cell) for row in rows for cell in row[:2]):
        return True
    if len(first_row) > 2 and table.delimiter != " " and all("." in row[-1] for row in rows):
        raise InputError(
            f"line {table.line_numbers[0]} may be an edge or the header that pandas writes by "
            f"default; {_HEADER_HINT}"
        )
    return False


def _count_unweighted_heading_rows(table: Table, known_units: Collection[str]) -> int:
    """Without weights, a header is recognised as words above numbers, or as names like node1."""
    heading_count = table.count_heading_rows()
    cells = [cell for row in table.drop_rows(heading_count).head for cell in row]
    word_pair_count = sum(len(row) == 2 for row in table.head[:heading_count])
    if table.has_header or (heading_count and word_pair_count < 2 and parse_indices(cells)):
        return heading_count
    title_count = next(
        (index for index, row in enumerate(table.head) if len(row) > 1 or " " not in row[0]), 0
    )
    first_row = table.get_row(title_count)
    is_word_pair = len(set(first_row)) == 2 and all(map(is_word, first_row))
    if title_count + 1 == len(table) or not is_word_pair:
        return title_count
    body = table.drop_rows(title_count + 1)
    if not set(first_row).isdisjoint([*known_units, *body.get_column(0), *body.get_column(1)]):
        return title_count
    roles = set(map(get_role, first_row))
    if roles == {"either end"} or roles & {"source", "target"}:
        return title_count + 1
    raise InputError(
        f"line {table.line_numbers[title_count]}: {first_row[0]!r:.40} and {first_row[1]!r:.40} "
        "occur nowhere else, so they may be a header or an edge; name the columns source and "
        "target in a header"
    )
