"""The Matrix Market format, and Octave's text format, which its ``save`` uses for any suffix.

``scipy.io.mmread`` stops at the first unexpected character, and so reads 1,5 as 1 and 1.5D+02 as
1.5. It also doubles a symmetric file that lists both triangles. It therefore receives only entries
in canonical syntax, as a general matrix. Other files are parsed as a `Table`, which locates errors.
"""

import math
import re
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np

from ...errors import InputError
from ...model.validation import parse_choice
from ..input_files import Shape, check_declared_size, is_square_shape, select_variable
from .cells import parse_indices
from .coordinates import check_entry_count, parse_counted_entries, parse_entries, symmetrize
from .parsing import parse_table
from .table import Table

MATRIX_MARKET_BANNER = re.compile(r"\s*%+ ?MatrixMarket\s+matrix\b([^\r\n]*)", re.IGNORECASE)
_SIZE_LINE = r" *+([0-9]{1,30}) ++([0-9]{1,30}) ++([0-9]{1,30}) *+\n"
_INDEX_PAIR = r" *+[0-9]++ ++[0-9]++"
_VALUE = r" ++-?+[0-9]*+\.?+[0-9]*+(?:[eE][-+]?+[0-9]++|)"
_SYMMETRY_SIGNS = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
OCTAVE_SIGNATURE = re.compile(
    r"\s*+(?:[#%].*\n\s*+)*?"
    r"# (Created by Octave.*\n# name|type: .*matrix\n# (rows|ndims|nnz)): "
)
_OCTAVE_VARIABLE = re.compile(
    r"^# name: (.*)\n# type: (?:global )?(.*)\n((?:# \w+: .*\n)*)([^#]*)", re.M
)
_OCTAVE_REAL_TYPE = re.compile(r"(sparse )?(float |bool |u?int\d+ )?(diagonal )?(matrix|scalar)")


def parse_matrix_market(text: str) -> Any:
    """Return the matrix in `text`: sparse for the coordinate format, dense for the array format."""
    banner = MATRIX_MARKET_BANNER.match(text)
    if not banner or len(words := banner[1].split()) != 3:
        raise InputError(
            "the first line must be like '%%MatrixMarket matrix coordinate real general'"
        )
    is_sparse = parse_choice(words[0], "the format", ("coordinate", "array")) == "coordinate"
    field = parse_choice(words[1], "the field", ("real", "double", "integer", "pattern"))
    is_weighted = field != "pattern"
    sign = _SYMMETRY_SIGNS[parse_choice(words[2], "the symmetry", _SYMMETRY_SIGNS)]

    matrix = _parse_with_scipy(text[banner.end() :], is_weighted) if is_sparse else None
    if matrix is None:
        table = parse_table(text, delimiter=" ")
        size, entry_count = _parse_size_line(table, is_sparse, sign)
        if is_sparse:
            matrix = parse_counted_entries(table, size, entry_count, is_weighted)
        else:
            matrix = _parse_dense(table, size, entry_count, sign)
    return symmetrize(matrix, range(1, matrix.shape[0] + 1), sign) if sign else matrix


def _parse_with_scipy(body: str, is_weighted: bool) -> Any:
    """Return the listed entries if `body` has canonical syntax, and otherwise None."""
    from scipy import io

    entry = _INDEX_PAIR + _VALUE if is_weighted else _INDEX_PAIR
    match = re.fullmatch(rf"(?:%.*+\n|\n)*+{_SIZE_LINE}(?:{entry} *+\n)*+", body)
    if not match:
        return None
    size, column_count, entry_count = map(int, match.groups())
    check_declared_size(entry_count, size)
    if size == 0 or size != column_count or body.count("\n", match.end(3)) != entry_count + 1:
        return None
    field = "real" if is_weighted else "pattern"
    text = f"%%MatrixMarket matrix coordinate {field} general\n{body[match.start(1) :]}"
    try:
        entries = io.mmread(BytesIO(text.encode()), spmatrix=False)
    except ValueError, OverflowError:
        return None
    return entries.tocsr() if np.isfinite(entries.data).all() else None


def _parse_size_line(table: Table, is_sparse: bool, sign: int) -> tuple[int, int]:
    """Return the number of rows and the number of listed entries."""
    line_number = table.line_numbers[0]
    numbers = parse_indices(table.get_row(0))
    if numbers is None or len(numbers) != (3 if is_sparse else 2):
        expected = "rows, columns and entries" if is_sparse else "rows and columns"
        raise InputError(f"line {line_number} must give the numbers of {expected}")
    size, column_count = numbers[:2]
    if is_sparse:
        entry_count = numbers[2]
    elif sign:  # the lower triangle, with its diagonal unless skew-symmetric
        entry_count = size * (size + sign) // 2
    else:
        entry_count = size * column_count
    check_declared_size(entry_count, size)
    if size != column_count or size == 0:
        raise InputError(
            f"line {line_number}: weights must be a square matrix, not {size} by {column_count}"
        )
    return size, entry_count


def _parse_dense(table: Table, size: int, entry_count: int, sign: int) -> Any:
    check_entry_count(table, entry_count)
    entries = table.drop_rows(1).parse_matrix(1).ravel() if entry_count else np.zeros(0)
    if not sign:
        return entries.reshape(size, size).T
    matrix = np.zeros((size, size))
    first_diagonal = 1 if sign < 0 else 0
    matrix.T[np.triu_indices(size, first_diagonal)] = entries
    return matrix


@dataclass(frozen=True)
class _OctaveVariable:
    """A variable's header fields and unparsed data, which start after `line_offset` lines."""

    type_name: str
    fields: dict[str, str]
    data: str
    line_offset: int

    @property
    def shape(self) -> Shape:
        sizes = [self.fields.get(axis, "1") for axis in ("rows", "columns")]
        if "ndims" in self.fields:
            sizes = self.data.partition("\n")[0].split()
        return tuple(map(_parse_octave_size, sizes))


def parse_octave_matrix(text: str, variable: str | None) -> Any:
    """Return the variable named `variable`, or else the only square matrix."""
    variables = {}
    line_offset = 0
    offset = 0
    for match in _OCTAVE_VARIABLE.finditer(text):
        line_offset += text.count("\n", offset, match.start(4))
        offset = match.start(4)
        type_name = match[2].strip()
        if type_name.endswith(("matrix", "scalar")):
            fields = dict(re.findall(r"# (\w+): (.*)", match[3]))
            variables[match[1].strip()] = _OctaveVariable(type_name, fields, match[4], line_offset)
    name = select_variable({name: item.shape for name, item in variables.items()}, variable)
    return _parse_octave_variable(name, variables[name])


def _parse_octave_variable(name: str, variable: _OctaveVariable) -> Any:
    from scipy import sparse

    type_name, shape = variable.type_name, variable.shape
    if not _OCTAVE_REAL_TYPE.fullmatch(type_name):
        raise InputError(f"{name} is an Octave {type_name}; save full(real({name})) instead")
    if not is_square_shape(shape) or not shape[0]:
        raise InputError(f"weights must be a square matrix, but {name} has shape {shape}")
    size = shape[0]
    is_sparse = type_name.startswith("sparse")
    line_count = _parse_octave_size(variable.fields.get("nnz", "")) if is_sparse else size
    if "ndims" in variable.fields:  # the shape, then one entry per line in column-major order
        line_count = 1 + math.prod(shape)
    check_declared_size(line_count, size)
    if not line_count:
        return sparse.csr_array(shape)
    table = parse_table("\n" * variable.line_offset + variable.data, delimiter=" ")
    if len(table) != line_count:
        raise InputError(f"{name} should have {line_count} lines of data, but has {len(table)}")
    if is_sparse:
        return parse_entries(table, size, is_weighted=True)
    if "diagonal" in type_name:
        return sparse.diags_array(table.parse_matrix(1).ravel())
    if "ndims" in variable.fields:
        return table.drop_rows(1).parse_matrix(1).reshape(shape).T
    return table.parse_matrix(size)


def _parse_octave_size(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        raise InputError(
            f"a size in the Octave header must be a non-negative integer, not {text!r:.40}"
        )
    return int(text)
