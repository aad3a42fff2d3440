"""Read one value per unit: thresholds, β, α, gains or biases."""

import re
from dataclasses import replace

from ...arrays import Floats
from ...errors import InputError
from ...model.labels import TentativeMapping
from ...model.validation import parse_per_unit, parse_unit_names
from ..binary import read_array_if_npy
from ..input_files import FilePath, access_input_file
from .cells import (
    is_column_name,
    is_index_range,
    is_word,
    may_be_unit_names,
    normalize_names,
    parse_indices,
    validate_names,
)
from .layout import drop_row_numbers
from .parsing import read_table
from .table import Row, Table

Values = Floats | dict[str, float]

# Any other single word above named values is a unit whose value is missing.
_VECTOR_HEADER = re.compile(r'"[^"]+"|x|(threshold|value|gain)s?|bias(es)?|theta|θ', re.IGNORECASE)
_DECIMAL_COMMA_NUMBER = re.compile(r"[-−–]?\d+(,\d+)?([eE][-+]?\d+)?")


def read_values(
    path: FilePath, *, variable: str | None = None, quantity: str | None = None
) -> Values:
    """Read one value per unit.

    Parameters
    ----------
    path
        A ``.npy`` file, a text table or a workbook.
    variable
        The sheet of a workbook.
    quantity
        The sheet to prefer if there are several, such as ``"bias"``. Unlike `variable`, it is
        ignored for other files.

    Returns
    -------
    ndarray or dict
        An array for a row or a column. A dict in the file's order for ``name value`` lines, for a
        row under a header of names, or under a comment with one name per value, as from
        ``numpy.savetxt``. A network with other names takes the last kind by position.

    Raises
    ------
    InputError, TooLarge
        With one line that names the file and the cause.
    """
    with access_input_file(path) as file:
        array = read_array_if_npy(file, "values")
        if array is not None:
            return parse_per_unit(array, "the array", array.size).copy()
        table = read_table(file, variable, (quantity,) if quantity else ())
        values = _parse_values(drop_row_numbers(table))
        if isinstance(values, dict):
            return values
        for words in table.leading_comments:
            if may_be_unit_names(words, values.size):
                return TentativeMapping(zip(normalize_names(words), values.tolist(), strict=True))
        return values


def _parse_values(table: Table) -> Values:
    heading_count = table.count_heading_rows()
    body = table.drop_rows(heading_count)
    if not table.has_header and len(body) > 1 and _starts_with_pandas_header(body):
        table = replace(body, has_header=True)
        heading_count = 1
        body = table.drop_rows(1)
    header = table.get_header(heading_count)
    may_be_data = bool(header) and not table.has_header
    width = body.width

    is_split = len(header) != 2 and _may_be_split_at_decimal_commas(body)
    if width == 1 or is_split:
        if may_be_data and not all(map(_may_be_column_header, header)):
            body = table.drop_rows(heading_count - 1)  # an invalid value, reported as one
        if is_split:
            body = _join_decimal_commas(body)
        return body.parse_matrix(1).ravel()

    if len(body) == 1 and not is_word(body.head[0][0]):
        values = body.parse_matrix(width).ravel()
        has_names = len(header) == width and not is_index_range(header)
        return _map_names_to_values(list(header), values) if has_names else values

    if may_be_data and not _ends_with_heading(table, heading_count, width):
        body = table.drop_rows(heading_count - 1)
    body.check_width(max(width, len(header)), allow_shorter=True)
    name_column, value_column = _find_name_and_value_columns(header, body)
    names = body.get_names(name_column)
    values = body.parse_numbers(value_column).ravel()
    body.check_no_total_row(names[-1], values)
    return _map_names_to_values(names, values)


def _find_name_and_value_columns(header: Row, body: Table) -> tuple[int, int]:
    """Names precede values, unless there is a header and exactly one column has numbers."""
    has_index_column = body.width > 2 and header[:1] == ("",)
    first_column = 1 if has_index_column else 0
    if len(header) >= body.width:
        numeric_columns = list(filter(body.has_numbers, range(first_column, body.width)))
        if len(numeric_columns) == 1:
            (value_column,) = numeric_columns
            name_column = first_column + 1 if value_column == first_column else first_column
            return name_column, value_column
    if body.width != first_column + 2:
        raise InputError(
            "expected one row, one column or 'name value' lines, but the table from line "
            f"{body.line_numbers[0]} on is {len(body)} by {body.width}"
        )
    body.check_width(body.width)
    return first_column, first_column + 1


def _starts_with_pandas_header(table: Table) -> bool:
    """Return whether the first row is pandas' default header for a series or a single row."""
    first_row = table.head[0]
    if first_row == ("", "0"):
        return True
    return len(table) == 2 and table.width > 2 and is_index_range(first_row)


def _may_be_column_header(cell: str) -> bool:
    """Accept "Values of run 1", but not the invalid value "about 1"."""
    return is_column_name(cell) or len(cell.split()) > 2


def _ends_with_heading(table: Table, row_count: int, width: int) -> bool:
    """Return whether row `row_count` - 1 is a header or title, not a unit with an invalid value."""
    if _VECTOR_HEADER.fullmatch(table.lines[row_count - 1].strip()):
        return True
    *earlier_rows, last_row = table.head[:row_count]
    if len(last_row) == 1:
        return " " in last_row[0]
    is_below_header = any(len(row) == width for row in earlier_rows)
    return is_column_name(last_row[-1]) and not is_below_header


def _may_be_split_at_decimal_commas(table: Table) -> bool:
    """Return whether the table may be one column whose decimal commas were taken as delimiters."""
    if table.delimiter != "," or len(table) < 2 or all(len(row) != 2 for row in table.head):
        return False
    return all(_DECIMAL_COMMA_NUMBER.fullmatch(",".join(row)) for row in table.rows)


def _join_decimal_commas(table: Table) -> Table:
    """Return a table with one cell per line, unless the first column could number the units."""
    units = parse_indices(table.get_column(0))
    if units and len(set(units)) >= len(units) - 1:  # One duplicate could be a typing error.
        index = next(index for index, row in enumerate(table.rows) if len(row) > 1)
        raise InputError(
            f"line {table.line_numbers[index]}: {','.join(table.rows[index])!r} may be one number "
            "or a unit and its value; use decimal points, or add the header name,value"
        )
    return Table([",".join(row) for row in table.rows], table.line_numbers, ";")


def _map_names_to_values(names: list[str], values: Floats) -> dict[str, float]:
    unit_names = parse_unit_names(validate_names(names), values.size)
    return dict(zip(unit_names, values.tolist(), strict=True))
