"""Sparse matrices in coordinate format: lines ``row column [value]``, and Gset graphs.

A table is recognised by the header ``row col value``, or R's ``i j x``. The first index is the
row, and so the target: an edge list has the opposite order.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ...arrays import EPSILON, Floats
from ...errors import InputError
from ...model.edge_fields import find_weight_field, guess_role, normalize_field
from ...model.weights import Weights, find_asymmetric_pair
from ..input_files import check_declared_size
from .cells import parse_indices
from .edge_columns import INDEX_SUFFIX, find_edge_header
from .table import Row, Table

_SYMMETRY_RTOL = 8 * EPSILON
_AXIS_PATTERNS = {
    "row": re.compile(f"(r|i?rows?){INDEX_SUFFIX}?"),
    "column": re.compile(f"(c|[ij]?col(umn)?s?){INDEX_SUFFIX}?"),
    "i": re.compile(f"ii?{INDEX_SUFFIX}?"),
    "j": re.compile(f"jj?{INDEX_SUFFIX}?"),
}
_FIELD_PAIRS = {"row", "column"}, {"i", "j"}, {"source", "target"}
_IJ_VALUE_FIELDS = {"x", "v", "s"}  # of R's summary and MATLAB's find and sparse
_VALUE_FIELDS = _IJ_VALUE_FIELDS | {"data", "val", "vals", "values"}


def parse_gset(table: Table) -> Any:
    """Return the symmetric matrix of a Gset graph: ``units edges``, then ``i j weight`` lines."""
    table = table.drop_rows(table.count_heading_rows())
    size_line = table.line_numbers[0]
    counts = parse_indices(table.get_row(0))
    if counts is None or len(counts) != 2:
        raise InputError(f"line {size_line} must give the numbers of units and edges")
    size, edge_count = counts
    check_declared_size(edge_count, size)
    is_weighted = len(table) == 1 or table.drop_rows(1).width != 2
    try:
        matrix = parse_counted_entries(table, size, edge_count, is_weighted, "edges")
        return symmetrize(matrix, range(1, size + 1))
    except InputError as error:
        raise InputError(
            f"{error} (read as a Gset graph, whose line {size_line} counts units and edges)"
        ) from None


def check_entry_count(table: Table, declared_count: int, noun: str = "entries") -> None:
    """Raise `InputError` unless `declared_count` rows follow the first row of `table`."""
    actual_count = len(table) - 1
    if actual_count != declared_count:
        raise InputError(
            f"line {table.line_numbers[0]} declares {declared_count} {noun}, "
            f"but there are {actual_count}"
        )


def parse_counted_entries(
    table: Table, size: int, entry_count: int, is_weighted: bool, noun: str = "entries"
) -> Any:
    """As `parse_entries`, for a `table` whose first row declares `entry_count`."""
    check_entry_count(table, entry_count, noun)
    if not entry_count:
        return assemble_entries(np.zeros(0), np.zeros((0, 2)), size)
    return parse_entries(table.drop_rows(1), size, is_weighted)


def parse_entries(entries: Table, size: int, is_weighted: bool) -> Any:
    """Return the `size` × `size` CSR array of `entries`. Unless `is_weighted`, each value is 1."""
    entries.check_width(3 if is_weighted else 2)
    indices = entries.parse_numbers(0, 2)
    is_valid = (indices >= 1) & (indices <= size) & (indices.round() == indices)
    if not is_valid.all():
        line_number = entries.line_numbers[is_valid.all(axis=1).argmin()]
        raise InputError(f"line {line_number}: units are numbered from 1 to {size}")
    values = entries.parse_numbers(2).ravel() if is_weighted else np.ones(len(entries))
    return assemble_entries(values, indices - 1, size)


def assemble_entries(values: Floats, indices: Floats, size: int) -> Any:
    """Return a CSR array from `values` and their zero-based `indices`. Duplicates are summed."""
    from scipy import sparse

    return sparse.csr_array((values, tuple(indices.T.astype(np.int32))), shape=(size, size))


def symmetrize(matrix: Any, names: Sequence[object], sign: int = 1) -> Any:
    """Return the dense or sparse `matrix` with each zero set to `sign` times its transposed entry.

    Adding the transpose would instead double the diagonal and every pair listed in both directions.
    If such a pair disagrees, the `InputError` identifies its units by `names`.
    """
    paired = matrix * (matrix.T != 0)
    is_mismatched = abs(paired - sign * paired.T) > _SYMMETRY_RTOL * abs(paired)
    rows, columns = is_mismatched.nonzero()
    if rows.size:
        row, column = rows[0], columns[0]
        raise InputError(
            f"the weights should be {'symmetric' if sign > 0 else 'skew-symmetric'}, but from "
            f"{names[column]} to {names[row]} is {matrix[row, column]} "
            f"and back is {matrix[column, row]}"
        )
    return matrix + sign * (matrix - paired).T


def select_header_comment(table: Table) -> Table:
    """Return `table` with the comment that names its columns, which need not be the last."""
    for words in table.leading_comments:
        if len(words) == table.width and all(map(str.isidentifier, words)):
            fields = set(map(_get_axis, words)) | set(map(guess_role, words))
            if any(pair <= fields for pair in _FIELD_PAIRS):
                return replace(table, header_comment=words)
    return table


def find_index_columns(header: Row) -> tuple[int, int] | None:
    """Return the columns that hold the row and column indices, if `header` is unambiguous."""
    axes = list(map(_get_axis, header))
    if axes.count("row") == axes.count("column") == 1:
        return axes.index("row"), axes.index("column")
    has_values = not _IJ_VALUE_FIELDS.isdisjoint(map(normalize_field, header))
    if has_values and axes.count("i") == axes.count("j") == 1:
        return axes.index("i"), axes.index("j")
    return None


def parse_coordinate_table(table: Table) -> Any:
    """Return `table` as a CSR array with duplicates summed, or None if it has another layout.

    Indices count from 0 if one of them is 0, and otherwise from 1. The largest gives the size.
    """
    header, entries = _split_header(table)
    if len(header) != entries.width:
        return None
    index_columns = find_index_columns(header)
    if index_columns is None or find_edge_header(table):
        return None
    sample = [row[column] for row in entries.head for column in index_columns if column < len(row)]
    index_count = sum(parse_indices([cell]) is not None for cell in sample)
    if 2 * index_count <= len(sample):
        return None
    entries.check_width(len(header))
    indices = np.hstack([entries.parse_numbers(column) for column in index_columns])
    is_valid = ((indices >= 0) & (indices.round() == indices)).all(axis=1)
    if not is_valid.all():
        line_number = entries.line_numbers[is_valid.argmin()]
        raise InputError(f"line {line_number}: row and column indices must be integers from 0 or 1")
    indices -= min(indices.min(), 1)
    size = int(indices.max()) + 1
    check_declared_size(len(entries), size)
    column = _find_value_column(header, entries, index_columns)
    values = np.ones(len(entries)) if column is None else entries.parse_numbers(column).ravel()
    return assemble_entries(values, indices, size)


def check_edge_direction(table: Table, weights: Weights) -> None:
    """Reject asymmetric `weights` from an edge `table` whose header suggests matrix indices."""
    header, _ = _split_header(table)
    for first, second in pairwise(re.findall(r"\w+", " ".join(header))):
        axes = {_get_axis(first), _get_axis(second)}
        is_numbered = axes == {"i", "j"} and all(map(str.isdecimal, weights.names or ()))
        is_ambiguous = is_numbered or axes == {"row", "column"}
        if is_ambiguous and not find_edge_header(table) and find_asymmetric_pair(weights.matrix):
            raise InputError(
                f"{first!r} and {second!r} above the data may index a matrix's row (the target) "
                "and column, or an edge's source and target; name the columns row and col, or "
                'source and target, in a header, or set layout to "edges"'
            )


def _split_header(table: Table) -> tuple[Row, Table]:
    heading_count = table.count_heading_rows()
    return table.get_header(heading_count, table.header_comment), table.drop_rows(heading_count)


def _get_axis(field: str) -> str | None:
    key = normalize_field(field)
    return next((axis for axis, pattern in _AXIS_PATTERNS.items() if pattern.fullmatch(key)), None)


def _find_value_column(header: Row, entries: Table, index_columns: tuple[int, int]) -> int | None:
    columns = [column for column in range(len(header)) if column not in index_columns]
    for column in columns:
        if len(columns) == 1 or normalize_field(header[column]) in _VALUE_FIELDS:
            return column
    fields = [header[column] for column in columns]
    field_index = find_weight_field(
        fields, lambda index: entries.has_numbers(columns[index]), "column"
    )
    return None if field_index is None else columns[field_index]
