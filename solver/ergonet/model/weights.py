"""Weight matrices from arrays, sparse matrices, pandas frames and networkx graphs.

``weights[i, j]`` is from unit j to unit i, so an edge source → target sets
``weights[target, source]``.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from ..arrays import EPSILON, Floats
from ..errors import InputError, TooLarge
from .edge_fields import (
    INHIBITORY_VALUE,
    SIGN_FIELD,
    find_weight_field,
    format_sign_conflict,
    get_role,
    guess_axis_role,
)
from .labels import (
    are_default_labels,
    find_unit_order,
    get_labels,
    is_instance,
    match_labels,
    matches_names,
)
from .validation import parse_real_array, parse_unit_names

MAX_DENSE_UNITS = 8192
MAX_SPARSE_UNITS = 10**8
_ATTRIBUTE = "edge attribute"


@dataclass(frozen=True, eq=False)
class LowRank:
    """The matrix `weight` · Σ ξξᵀ + `shift` · Id, over the rows ξ of ±1 in `patterns`."""

    patterns: Floats
    weight: float
    shift: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.patterns.shape[1], self.patterns.shape[1]

    def __matmul__(self, columns: Floats) -> Floats:
        return self.patterns.T @ (self.weight * (self.patterns @ columns)) + self.shift * columns

    def __neg__(self) -> LowRank:
        return LowRank(self.patterns, -self.weight, -self.shift)

    def diagonal(self) -> Floats:
        return np.full(self.shape[0], self.weight * len(self.patterns) + self.shift)

    def toarray(self) -> Floats:
        return self.weight * (self.patterns.T @ self.patterns) + self.shift * np.eye(self.shape[0])


@dataclass(frozen=True, eq=False)
class Weights:
    """A square, finite weight matrix.

    Attributes
    ----------
    matrix
        A NumPy array, a SciPy CSR array, or the low-rank form from `low_rank_hebb`.
    names
        The unit names, if the source had any.
    rows
        If not None, `matrix` holds only these rows, and other ranks hold the others.
    """

    matrix: Any
    names: tuple[str, ...] | None = None
    rows: range | None = None

    @property
    def size(self) -> int:
        """The number of units."""
        return int(self.matrix.shape[1])

    def dense(self) -> Floats:
        """Return the matrix as a new dense array."""
        if self.rows is not None:
            raise InputError(
                "this rank holds only some rows of the weights; read them without comm"
            )
        check_dense_size(self.size)
        return self.matrix.copy() if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()


def check_dense_size(unit_count: int) -> None:
    """Raise `TooLarge` if a dense weight matrix of this size is not allowed."""
    if unit_count > MAX_DENSE_UNITS:
        raise TooLarge(
            f"a stochastic network has at most {MAX_DENSE_UNITS} units, not {unit_count}; "
            "only analog networks can be larger"
        )


def parse_weights(source: Any) -> Weights:
    """Return validated weights from any supported container. They may share memory with it."""
    names: Any = None
    rows = None
    if isinstance(source, list | tuple) and source and is_instance(source[0], "pandas", "Series"):
        source = sys.modules["pandas"].DataFrame(list(source))
    if isinstance(source, Weights):
        source, names, rows = source.matrix, source.names, source.rows
    elif is_instance(source, "pandas", "DataFrame"):
        source, names = _convert_frame(source)
    elif is_instance(source, "networkx", "Graph"):
        source, names = _convert_graph(source)

    if isinstance(source, LowRank):
        return Weights(source, names)
    is_sparse = hasattr(source, "tocsr")
    matrix = source if is_sparse else _convert_to_doubles(source)
    if rows is None:
        _check_square(matrix.shape)
    if is_sparse:
        matrix = _convert_to_csr(matrix)
    if not np.isfinite(matrix.data if is_sparse else matrix).all():
        raise InputError(_format_non_finite_error(matrix, rows.start if rows else 0))
    if names is not None:
        names = parse_unit_names(names, matrix.shape[1])
    return Weights(matrix, names, rows)


def reorder_weights(weights: Weights, names: tuple[str, ...]) -> Weights:
    """Return labelled weights as a dense matrix with the units in the order of `names`."""
    order = find_unit_order(weights.names or (), names, "weights")
    return Weights(weights.dense()[np.ix_(order, order)], names)


def assign_names(weights: Weights, names: Iterable[Any]) -> Weights:
    """Return the weights reordered if `names` permutes their labels, and otherwise renamed."""
    names = parse_unit_names(names, weights.size)
    labels = weights.names or names
    if labels != names and matches_names(labels, names):
        return reorder_weights(weights, names)
    if labels != names and not all(map(str.isdecimal, labels)):
        name_set = set(names)
        for label, name in zip(match_labels(labels, names), names, strict=True):
            if label != name and label in name_set:
                raise InputError(
                    f"names would rename the unit {label!r} to {name!r}, and another unit to "
                    f"{label!r}; give the weights' labels in any order, or new names in their order"
                )
    return Weights(weights.matrix, names, weights.rows)


def find_asymmetric_pair(matrix: Any) -> tuple[int, int] | None:
    """Return the indices of the largest asymmetry, or None if it is within rounding error."""
    magnitudes = abs(matrix)
    excess = abs(matrix - matrix.T) - 4 * EPSILON * (magnitudes + magnitudes.T)
    if excess.max() <= 0:
        return None
    row, column = np.unravel_index(excess.argmax(), matrix.shape)
    return int(row), int(column)


def _check_square(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(f"weights must be a square matrix, but have shape {shape}")
    if shape[0] == 0:
        raise InputError("weights are empty; a network needs at least one unit")


def _convert_to_doubles(values: Any) -> Floats:
    is_usable = type(values) is np.ndarray and values.dtype == np.float64 and values.flags.carray
    return values if is_usable else parse_real_array(values, "weights")


def _convert_to_csr(source: Any) -> Any:
    from scipy import sparse

    if source.shape[0] > MAX_SPARSE_UNITS:
        raise TooLarge(f"weights have {source.shape[0]} units; the limit is {MAX_SPARSE_UNITS}")
    matrix = sparse.csr_array(source)
    matrix.data = _convert_to_doubles(matrix.data)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    index_type = np.int32 if matrix.nnz < 2**31 else np.int64
    matrix.indices = np.require(matrix.indices, index_type, ["C", "W"])
    matrix.indptr = np.require(matrix.indptr, index_type, ["C", "W"])
    return matrix


def _format_non_finite_error(matrix: Any, first_row: int) -> str:
    from scipy import sparse

    entries = sparse.coo_array(matrix)
    index = np.flatnonzero(~np.isfinite(entries.data))[0]
    row, column = first_row + entries.row[index], entries.col[index]
    return f"weights must be finite, but weights[{row}, {column}] is {entries.data[index]}"


def _convert_frame(frame: Any) -> tuple[Any, Sequence[Any] | None]:
    """Return the matrix and names. Rows are targets, unless the axes' names say otherwise."""
    rows, columns = tuple(map(str, frame.index)), get_labels(frame)
    row_role, column_role = (
        None if axis.name is None else guess_axis_role(str(axis.name)) for axis in frame.axes
    )
    if {row_role, column_role} == {"source", "target"}:
        matrix, names = _expand_pivot(parse_real_array(frame.to_numpy(), "weights"), rows, columns)
        matrix = matrix.T if row_role == "source" else matrix
        return matrix, None if are_default_labels(names) else names
    if row_role == "source" or column_role == "target":
        axis = frame.index if row_role == "source" else frame.columns
        raise InputError(
            f"the axis name {axis.name!r} says that rows are sources, but they must be targets; "
            "transpose the frame, or name its axes source and target"
        )
    if matches_names(columns, rows):
        order = find_unit_order(columns, parse_unit_names(rows, len(rows)), "weights")
        return frame.to_numpy()[:, order], None if are_default_labels(rows) else rows
    if {"source", "target"} <= set(map(get_role, columns)):
        raise InputError(
            f"the columns {', '.join(columns):.60} make weights an edge list; pass "
            "frame.pivot_table(index=<source>, columns=<target>, values=<weight>, aggfunc='sum', "
            "fill_value=0)"
        )
    if len(rows) != len(columns) or are_default_labels(rows):  # the caller checks the shape
        return frame.to_numpy(), columns
    if are_default_labels(columns):
        return frame.to_numpy(), rows
    label = min(set(rows) ^ set(columns) or rows)
    raise InputError(f"the row and column labels of the weights differ, for example at {label!r}")


def _expand_pivot(values: Any, rows: Sequence[str], columns: Sequence[str]) -> tuple[Any, Any]:
    """Return a square matrix: a pivot table omits a unit from an axis on which it has no edge."""
    for labels in filter(None, (rows, columns)):
        parse_unit_names(labels, len(labels))
    if (missing := np.argwhere(np.isnan(values))).size:
        row, column = missing[0]
        raise InputError(
            f"weights has NaN in row {rows[row]!r} and column {columns[column]!r}; "
            "if that pair has no edge, use frame.fillna(0)"
        )
    names = list(dict.fromkeys([*rows, *columns]))
    if len(names) > len(rows) and all(map(str.isdecimal, names)):
        names.sort(key=int)
    indices = {name: index for index, name in enumerate(names)}
    matrix = np.zeros((len(names), len(names)))
    matrix[np.ix_([indices[name] for name in rows], [indices[name] for name in columns])] = values
    return matrix, names


def _convert_graph(graph: Any) -> tuple[Any, Sequence[Any] | None]:
    """Return the matrix and names. Edge attributes are read like an edge list's columns."""
    nodes = list(graph)
    if not nodes:
        return np.zeros((0, 0)), None
    if set(nodes) == set(range(len(nodes))):
        nodes.sort()  # node 3 is unit 3, in whatever order the edges were added
    keys = list({key: None for *_, attributes in graph.edges(data=True) for key in attributes})
    index = find_weight_field(
        list(map(str, keys)), lambda index: _has_numbers(graph, keys[index]), _ATTRIBUTE
    )
    weight_key = None if index is None else keys[index]
    if weight_key not in (None, "weight"):  # networkx defines a missing "weight" as 1
        _check_complete(graph, weight_key)
    try:
        adjacency = sys.modules["networkx"].to_scipy_sparse_array(
            graph, nodes, dtype=float, weight=weight_key
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"the {_ATTRIBUTE} {weight_key!r} must be real numbers: {error}") from None
    for key in keys:
        if key != weight_key and SIGN_FIELD.fullmatch(str(key)):
            _check_signs(graph, key, weight_key)
    return adjacency.T, nodes


def _has_numbers(graph: Any, key: Any) -> bool:
    return any(_is_number(value) for *_, value in graph.edges(data=key))


def _is_number(value: Any) -> bool:
    """Graph files often give numbers as text."""
    if not isinstance(value, str):
        return isinstance(value, Real) and not isinstance(value, bool)
    try:
        return bool(np.isfinite(float(value)))
    except ValueError:
        return False


def _check_complete(graph: Any, key: Any) -> None:
    for source, target, value in graph.edges(data=key):
        if value is None:
            raise InputError(f"the edge {source!r} → {target!r} lacks the attribute {key!r}")


def _check_signs(graph: Any, sign_key: Any, weight_key: Any) -> None:
    for source, target, attributes in graph.edges(data=True):
        sign = attributes.get(sign_key)
        if INHIBITORY_VALUE.fullmatch(str(sign)) and float(attributes.get(weight_key, 1)) > 0:
            conflict = format_sign_conflict(sign, _ATTRIBUTE)
            raise InputError(f"the edge {source!r} → {target!r}: {sign_key} = {conflict}")
