"""Parse an edge list as sparse weights: ``source target w`` adds w to weights[target, source]."""

import unicodedata
from collections.abc import Mapping

import numpy as np

from ...arrays import Integers
from ...errors import InputError
from ...model.edge_fields import INHIBITORY_VALUE, format_sign_conflict
from ...model.labels import TentativeMapping, are_unit_labels, match_labels
from ...model.weights import Weights
from .cells import check_case_variants, parse_indices, validate_names
from .coordinates import symmetrize
from .edge_columns import EdgeColumns, check_skipped_rows, find_edge_columns
from .table import Table

NO_TYPE_COLUMN_MESSAGE = "edge_type needs an edge list with a column named type"
_MAX_LISTED_TYPES = 8


def parse_edge_list(
    table: Table,
    thresholds: Mapping[str, float] | None,
    edge_type: str | None,
    case_sensitive: bool,
) -> Weights:
    """Return the weights of the edges in `table`.

    The keys of `thresholds`, if any, are the units, in order. Edges that are not of `edge_type`
    define units, but no weights.
    """
    from scipy import sparse

    columns = find_edge_columns(table, thresholds or ())
    edges = columns.edges
    names, endpoints, units = _encode_endpoints(columns)
    check_skipped_rows(table, columns, units)
    if columns.weight is None:
        values = np.ones(len(edges))
    else:
        values = edges.parse_numbers(columns.weight).ravel()
    units = _order_units(units, thresholds, case_sensitive)
    if units != names:
        endpoints = _reindex_endpoints(edges, endpoints, names, units)

    def build_matrix(mask: np.ndarray) -> sparse.csr_array:
        indices = endpoints[1::2][mask], endpoints[::2][mask]
        return sparse.csr_array((values[mask], indices), shape=(len(units), len(units)))

    types = [] if columns.edge_type is None else edges.get_column(columns.edge_type)
    is_undirected = np.zeros(len(edges), dtype=bool)
    if types:  # Gephi marks undirected edges in the column Type.
        is_undirected[:] = [cell.lower() == "undirected" for cell in types]
    is_selected = np.ones(len(edges), dtype=bool)
    if edge_type is not None:
        is_selected = _match_edge_type(types, edge_type)
    for column in columns.signs:
        if edge_type is None or column != columns.edge_type:
            _check_signs(edges, column, is_selected & (values > 0))
    matrix = build_matrix(is_selected & ~is_undirected)
    is_undirected &= is_selected
    if is_undirected.any():
        matrix = matrix + symmetrize(build_matrix(is_undirected), units)
    return Weights(matrix, tuple(units))


def _encode_endpoints(columns: EdgeColumns) -> tuple[list[str], Integers, list[str]]:
    """Return names, interleaved sources and targets as indices into them, and the ordered units.

    The names may repeat a unit that the file spells in several ways, such as 1 and 01.
    """
    edges = columns.edges
    endpoint_columns = columns.source, columns.target
    sample = [row[column] for row in edges.head for column in endpoint_columns if column < len(row)]
    if all(map(edges.is_numeric, endpoint_columns)) and parse_indices(sample):
        numbers = np.hstack([edges.parse_numbers(column) for column in endpoint_columns]).ravel()
        if numbers.min() >= 0 and numbers.max() < 2**53 and (numbers.round() == numbers).all():
            unit_numbers, endpoints = _find_unique_with_inverse(numbers.astype(np.int64))
            names = list(map(str, unit_numbers.tolist()))
            return names, endpoints, names
    codes, categories = edges.encode_names(endpoint_columns)
    used_codes, endpoints = _find_unique_with_inverse(codes)
    first_occurrences = np.full(used_codes.size, endpoints.size)
    np.minimum.at(first_occurrences, endpoints, np.arange(endpoints.size))
    order = first_occurrences.argsort()
    names = validate_names(categories[used_codes[order]].tolist())
    units = list(dict.fromkeys(names))
    if parse_indices(units):
        units.sort(key=int)
    return names, order.argsort()[endpoints], units


def _find_unique_with_inverse(numbers: Integers) -> tuple[Integers, Integers]:
    """As ``np.unique`` with its inverse, but without sorting if a lookup table is small."""
    if numbers.max() > 4 * numbers.size:
        return np.unique(numbers, return_inverse=True)
    is_present = np.bincount(numbers) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[numbers]


def _order_units(
    edge_units: list[str], thresholds: Mapping[str, float] | None, case_sensitive: bool
) -> list[str]:
    """Return the units that `thresholds` names, or else `edge_units`."""
    is_tentative = isinstance(thresholds, TentativeMapping)
    if thresholds is None or (is_tentative and not are_unit_labels(list(thresholds), edge_units)):
        units, confirmed_units = edge_units, set()
    else:
        units = match_labels(list(thresholds), edge_units)
        confirmed_units = set(units)
    if not case_sensitive:
        check_case_variants(edge_units, distinct=confirmed_units)
    return units


def _reindex_endpoints(
    edges: Table, endpoints: Integers, names: list[str], units: list[str]
) -> Integers:
    """Convert `endpoints` from indices into `names` to indices into `units`."""
    unit_indices = {name: index for index, name in enumerate(units)}
    reindexed = np.array([unit_indices.get(name, -1) for name in names])[endpoints]
    first_missing = reindexed.argmin()
    if reindexed[first_missing] < 0:
        raise InputError(
            f"line {edges.line_numbers[first_missing // 2]}: the thresholds have no value for the "
            f"unit {names[endpoints[first_missing]]!r}"
        )
    return reindexed


def _check_signs(edges: Table, column: int, is_positive: np.ndarray) -> None:
    """Reject an edge with a positive weight that `column` marks as inhibitory."""
    cells = edges.get_column(column)
    inhibitory_values = set(filter(INHIBITORY_VALUE.fullmatch, set(cells)))
    if not inhibitory_values:
        return
    for row in np.flatnonzero(is_positive).tolist():
        if cells[row] in inhibitory_values:
            conflict = format_sign_conflict(cells[row], "column")
            raise InputError(f"line {edges.line_numbers[row]}: {conflict}")


def _match_edge_type(types: list[str], edge_type: str) -> np.ndarray:
    if not types:
        raise InputError(NO_TYPE_COLUMN_MESSAGE)
    expected = _normalize_type(str(edge_type))
    matching_types = {cell for cell in set(types) if _normalize_type(cell) == expected}
    if not matching_types:
        available = ", ".join(sorted(set(types))[:_MAX_LISTED_TYPES])
        raise InputError(f"no edge has the type {edge_type!r}; the types include {available}")
    return np.array([cell in matching_types for cell in types])


def _normalize_type(text: str) -> str:
    """Ignore case and surrounding punctuation, so that a typing error does not drop an edge."""
    return unicodedata.normalize("NFKC", text).casefold().strip(" .,;:*_")
