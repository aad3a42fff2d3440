"""Read states, one per row: a network's stored patterns, or an analog network's initial states."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...arrays import Floats
from ...errors import InputError
from ...model.labels import are_unit_labels, find_unit_order, match_labels, matches_names
from ...model.patterns import low_rank_hebb
from ...model.validation import parse_real_array
from ...model.weights import Weights
from ..binary import read_array_if_npy
from ..input_files import FilePath, access_input_file
from .cells import is_index_range, is_word, may_be_unit_names, parse_floats, validate_names
from .layout import drop_row_numbers
from .parsing import read_table
from .table import Row, Table

_SIGNS = re.compile(r"[-+−–]+")
_BITS = re.compile(r"[01]+")
_CHARACTER_VALUES = {"+": 1.0, "-": -1.0, "−": -1.0, "–": -1.0, "1": 1.0, "0": 0.0}
_BOOLEAN_LITERALS = {"true": "1", "false": "0"}


def read_patterns(
    path: FilePath, names: Sequence[str] | None = None, *, variable: str | None = None
) -> Floats:
    """Read binary patterns, and return one row of ±1 for each.

    Parameters
    ----------
    path
        A ``.npy`` file, a text table or a workbook. Each row is a pattern: ``+--+``, ``1001``, or
        cells that are signs, ±1 or 0/1. A first column of labels is skipped.
    names
        The unit names. If the header holds them, the columns are put in this order. Any other
        header is skipped.
    variable
        The sheet of a workbook.
    """
    with access_input_file(path) as file:
        patterns, _ = _read_pattern_rows(file, variable, names or ())
        return patterns


def read_hebb(path: FilePath, *, diagonal: bool = True, variable: str | None = None) -> Weights:
    """Read patterns, and return their Hebbian weights as `low_rank_hebb` does.

    Parameters
    ----------
    path, variable
        As for `read_patterns`. A header names the units.
    diagonal
        Whether to keep the self-couplings.

    Returns
    -------
    Weights
        The patterns are in ``.matrix.patterns``.
    """
    with access_input_file(path) as file:
        patterns, header = _read_pattern_rows(file, variable, ())
        has_names = len(set(header) - {""}) == len(header) == patterns.shape[1]
        names = tuple(validate_names(header)) if has_names else None
        return replace(low_rank_hebb(patterns, diagonal=diagonal), names=names)


def read_states(
    path: FilePath, names: Sequence[str] | None = None, *, variable: str | None = None
) -> Floats:
    """Read the real-valued states of an analog network, one per row.

    Parameters
    ----------
    path
        A ``.npy`` file, a text table or a workbook. A first column of labels is skipped.
    names, variable
        As for `read_patterns`.
    """
    with access_input_file(path) as file:
        states, _, _ = _read_rows(file, "start", variable, names or (), Table.parse_matrix)
        return states


def _read_pattern_rows(
    file: Path, sheet_name: str | None, names: Sequence[str]
) -> tuple[Floats, Row]:
    values, locations, header = _read_rows(file, "pattern", sheet_name, names, _parse_pattern_rows)
    for low_value in (-1, 0):
        if np.isin(values, (low_value, 1)).all():
            return np.where(values > 0, 1.0, -1.0), header
    low_value = -1 if (values == -1).sum() >= (values == 0).sum() else 0
    row, unit = np.argwhere(~np.isin(values, (low_value, 1)))[0]
    raise InputError(
        f"{locations[row]}, value {unit + 1}: patterns are all ±1 or all 0/1, but this is "
        f"{values[row, unit]:g}"
    )


def _read_rows(
    file: Path,
    noun: str,
    sheet_name: str | None,
    names: Sequence[str],
    parse_rows: Callable[[Table], Floats],
) -> tuple[Floats, list[str], Row]:
    """Return the values, each row's location in the file, and the header.

    `noun` names a row in error messages, and its plural is the default sheet name.
    """
    array = read_array_if_npy(file, f"{noun}s")
    if array is not None:
        values = np.atleast_2d(parse_real_array(array, f"{noun}s"))
        if values.ndim > 2:
            raise InputError(f"expected one {noun} per row, but the shape is {values.shape}")
        return values, [f"row {row + 1}" for row in range(len(values))], ()
    table = drop_row_numbers(read_table(file, sheet_name, (f"{noun}s",)))
    header, labelled_body = _split_header(table, names)
    header, body = _drop_label_columns(header, labelled_body, names)
    values = parse_rows(body)
    body.check_no_total_row(labelled_body.tail[-1][0], values)
    locations = [f"line {line_number}" for line_number in body.line_numbers]
    return _reorder_columns(values, header, names), locations, header


def _is_name(cell: str) -> bool:
    """Reject a mistyped pattern such as ``+-x+`` or ``1O01``, which must not be skipped."""
    resembles_pattern = re.search(r"[-+−–]{2}|[01]{4}", cell)
    return is_word(cell) and any(map(str.isalnum, cell)) and not resembles_pattern


def _is_label(cell: str) -> bool:
    return _is_name(cell) and cell[0].isalpha()


def _is_heading(row: Row, width: int, names: Sequence[str]) -> bool:
    """Return whether `row` is a title or a header."""
    has_corner = row[0] == ""
    cells = row[1:] if has_corner else row
    if (is_index_range(cells) and (len(cells) > 2 or has_corner)) or all(map(_is_label, cells)):
        return True
    if len(cells) > 2 and all(map(_is_name, cells)) and any(map(_is_label, cells)):
        return True
    is_title = len(row) != width and _is_label(row[0]) and 2 * sum(map(_is_label, row)) > len(row)
    names_resemble_values = set(names) <= {"0", "1", "-1", "+", "-"}
    has_names = not names_resemble_values and set(names) <= set(match_labels(row, names))
    return is_title or has_names or (len(row) > 3 and is_index_range(row[1:]))


def _is_header_comment(words: Row, names: Sequence[str]) -> bool:
    """Accept near matches too, so that a header with a misspelt name is not skipped as prose."""
    is_near_match = may_be_unit_names(words, len(names)) and are_unit_labels(words, names)
    return is_near_match or matches_names(words, names)


def _split_header(table: Table, names: Sequence[str]) -> tuple[Row, Table]:
    """Return the last heading row, or else a ``numpy.savetxt`` header comment, and the body."""
    comments = table.leading_comments
    header = next((words for words in comments if _is_header_comment(words, names)), ())
    while table.has_header or _is_heading(table.head[0], table.width, names):
        header = table.head[0]
        table = table.drop_rows(1)
    return header, table


def _drop_label_columns(header: Row, body: Table, names: Sequence[str]) -> tuple[Row, Table]:
    """Drop leading columns of labels, and of row numbers that cannot be a unit's values."""
    while body.width > 1:
        first_cells = body.get_column(0)
        has_full_header = len(header) == body.width and len(names) > 0
        is_extra_column = has_full_header and set(names) <= set(match_labels(header[1:], names))
        is_counter = is_index_range(first_cells)
        is_numbered = is_counter and (is_extra_column or float(first_cells[-1]) > 1)
        if not (header[:1] == ("",) or is_numbered or all(map(_is_label, first_cells))):
            break
        if len(header) >= body.width:
            header = header[1:]
        body = body.drop_first_column()
    if body.delimiter != " " and len(header) > body.width > 1:
        body.check_width(len(header))
    return header, body


def _reorder_columns(values: Floats, header: Row, names: Sequence[str]) -> Floats:
    if len(header) != values.shape[1] or set(match_labels(header, names)).isdisjoint(names):
        return values
    if is_index_range(header) and not matches_names(header, names):
        return values
    return values[:, find_unit_order(header, names, "the header")]


def _parse_pattern_rows(table: Table) -> Floats:
    if table.width > 1 and table.is_numeric(0, table.width):
        return table.parse_matrix()
    uses_signs = bool(_SIGNS.fullmatch("".join(table.rows[0])))
    patterns: list[Floats] = []
    for cells, line_number in zip(table.rows, table.line_numbers, strict=True):
        pattern = _parse_pattern(cells, line_number, table.delimiter, uses_signs)
        if patterns and pattern.size != patterns[0].size:
            raise InputError(
                f"line {line_number}: the pattern has {pattern.size} units, "
                f"but the first has {patterns[0].size}"
            )
        patterns.append(pattern)
    return np.array(patterns)


def _parse_pattern(cells: Row, line_number: int, delimiter: str, uses_signs: bool) -> Floats:
    text = "".join(cells)
    is_signs = bool(_SIGNS.fullmatch(text))
    if is_signs != uses_signs and not text.strip("+-−–01.,e"):
        raise InputError(
            f"line {line_number}: some patterns are signs and some numbers; use one form"
        )
    is_bit_string = len(cells) == 1 and _BITS.fullmatch(text)
    if all(cells) and (is_signs or is_bit_string):
        return np.array([_CHARACTER_VALUES[character] for character in text])
    literals = [_BOOLEAN_LITERALS.get(cell.lower(), cell) for cell in cells]
    return parse_floats(literals, delimiter, lambda unit: f"line {line_number}, value {unit + 1}")
