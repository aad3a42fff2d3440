"""Read weights and networks: detect a file's format and call its reader. See docs/reading.md."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..model.network import Network
from ..model.responses.base import CUSTOM
from ..model.validation import parse_choice, parse_per_unit, parse_unit_names
from ..model.weights import Weights, check_dense_size, parse_weights
from ..runtime.communicator import Communicator, ranks_of
from . import binary
from .input_files import FilePath, access_input_file, convert_library_errors, read_head, read_text
from .tables import coordinates, graph_formats, matrix_formats
from .tables.edges import NO_TYPE_COLUMN_MESSAGE, parse_edge_list
from .tables.layout import detect_layout, drop_row_numbers
from .tables.matrices import parse_labelled_matrix
from .tables.parsing import parse_table, read_table
from .tables.table import Table
from .tables.values import read_values
from .tables.workbooks import is_workbook

_LAYOUTS = ("auto", "matrix", "edges", "gset")
_DEFAULT_SHEET_NAMES = ("weights", "edges", "matrix")
_SINGLE_RANK = Communicator()


@dataclass(frozen=True)
class _ReadOptions:
    """The arguments of `read_weights`, and named thresholds that order an edge list's units."""

    layout: str
    variable: str | None
    undirected: bool
    case_sensitive: bool
    edge_type: str | None = None
    thresholds: Mapping[str, float] | None = None


def read_weights(
    path: FilePath,
    *,
    layout: str = "auto",
    variable: str | None = None,
    undirected: bool = False,
    case_sensitive: bool = False,
    edge_type: str | None = None,
    comm: Any = None,
) -> Weights:
    """Read a weight matrix. Sparse formats and edge lists stay sparse.

    Parameters
    ----------
    path
        A ``.npy``, ``.npz``, ``.mat``, Octave, Matrix Market, PETSc binary, HDF5 or results file,
        or a table as text or ``.xlsx``. In a matrix, row i and column j is from unit j to unit i;
        an edge is ``source target [weight]``.
    layout
        ``"auto"``, or ``"matrix"``, ``"edges"`` or ``"gset"`` for an ambiguous table.
    variable
        The array to read from a ``.npz``, ``.mat``, Octave or HDF5 file, or a workbook's sheet.
    undirected
        Whether each weight applies in both directions. A pair listed in both counts once.
    case_sensitive
        Whether names in an edge list that differ only in letter case are distinct units. By
        default they are an error.
    edge_type
        Keep only the edges with this value in the column ``type``.
    comm
        An MPI communicator. Unless `undirected`, each rank reads only its local rows of a PETSc
        binary or HDF5 file, for an analog network on the same communicator. Does not communicate.

    Raises
    ------
    InputError, TooLarge
        With one line that names the file and the cause.
    """
    comm = _SINGLE_RANK if comm is None else ranks_of(comm)
    with access_input_file(path) as file:
        layout = parse_choice(layout, "layout", _LAYOUTS)
        options = _ReadOptions(layout, variable, undirected, case_sensitive, edge_type)
        return _load_weights(file, options, _find_stored_network(file, variable), comm)


def read_network(
    path: FilePath,
    *,
    layout: str = "auto",
    variable: str | None = None,
    undirected: bool = False,
    case_sensitive: bool = False,
    **network_keywords: Any,
) -> Network:
    """Read weights as `read_weights` does, and build a `Network` from them.

    Parameters
    ----------
    path
        As for `read_weights`. A results file supplies all parameters of its stored network.
    layout, variable, undirected, case_sensitive
        As for `read_weights`.
    **network_keywords
        Passed to `Network`; they override a stored network's parameters. `thresholds`, `beta` and
        `alpha` may be paths for `read_values`. A thresholds file with names sets the order of an
        edge list's units, and may add units that have no edges.

    Raises
    ------
    InputError, TooLarge
        With one line that names the file and the cause.
    """
    value_paths = {
        keyword: network_keywords[keyword]
        for keyword in ("thresholds", "beta", "alpha")
        if isinstance(network_keywords.get(keyword), str | os.PathLike)
    }
    file_values = {key: read_values(source, quantity=key) for key, source in value_paths.items()}
    thresholds = file_values.get("thresholds")
    named_thresholds = thresholds if isinstance(thresholds, dict) else None
    with access_input_file(path) as file:
        layout = parse_choice(layout, "layout", _LAYOUTS)
        options = _ReadOptions(
            layout, variable, undirected, case_sensitive, thresholds=named_thresholds
        )
        stored_network = _find_stored_network(file, variable)
        weights = _load_weights(file, options, stored_network, _SINGLE_RANK)
        check_dense_size(weights.size)
        has_custom_response = stored_network and stored_network.response.name == CUSTOM
        if has_custom_response and "response" not in network_keywords:
            raise InputError("the stored network's custom response was not stored; give response")

    names = weights.names
    if network_keywords.get("names") is not None:
        names = parse_unit_names(network_keywords["names"], weights.size)
        network_keywords["names"] = names
    for keyword, values in file_values.items():
        with access_input_file(value_paths[keyword]):  # so that a size mismatch names this file
            if not isinstance(values, dict) and values.size == weights.size + 1 and values[0] == 0:
                raise InputError(
                    f"there are {values.size} values for {weights.size} units; "
                    "if the first, 0, is the header that pandas writes by default, remove it"
                )
            network_keywords[keyword] = parse_per_unit(values, keyword, weights.size, names)
    if stored_network:
        return stored_network.replace(weights=weights, **network_keywords)
    return Network(weights, **network_keywords)


def read_stored_network(path: FilePath, *, variable: str | None = None) -> Network | None:
    """Return the network in a results file, without loading the results.

    Parameters
    ----------
    path
        Any file that `read_weights` takes.
    variable
        As for `read_weights`.

    Returns
    -------
    Network or None
        None if this is not a results file, or if `variable` selects another array in it.

    Raises
    ------
    InputError
        If the file is damaged, or is a results file without a network.
    """
    with access_input_file(path) as file:
        return _find_stored_network(file, variable)


def _find_stored_network(file: Path, variable: str | None) -> Network | None:
    head = read_head(file)
    if not binary.is_hdf5(head) or head.startswith(b"MATLAB"):
        return None
    import h5py

    with convert_library_errors("HDF5"), file.open("rb") as stream, h5py.File(stream, "r") as root:
        # Importing `results` imports every solver, so other HDF5 files are excluded first.
        if "provenance" not in root or "format_version" not in root.attrs:
            return None
        from .results import read_network_group

        return read_network_group(root, variable)


def _load_weights(
    file: Path, options: _ReadOptions, stored_network: Network | None, comm: Communicator
) -> Weights:
    contents: Any
    if stored_network:
        contents = Weights(stored_network.weights.copy(), stored_network.names)
    else:
        reader_comm = _SINGLE_RANK if options.undirected else comm
        contents = _read_binary_matrix(file, options.variable, reader_comm)
    if contents is None:
        contents = _read_text_or_sheet(file, options)
    else:
        _check_matrix_options(options, f"a {file.suffix.lower()} file")
    weights = parse_weights(contents)
    if options.undirected:
        matrix = coordinates.symmetrize(weights.matrix, weights.names or range(weights.size))
        return parse_weights(Weights(matrix, weights.names))
    return weights


def _check_matrix_options(options: _ReadOptions, description: str) -> None:
    if options.layout not in ("auto", "matrix") or options.edge_type is not None:
        option = f'layout "{options.layout}"' if options.edge_type is None else "edge_type"
        raise InputError(f"{description} is read as a matrix; {option} is for tables")


def _read_binary_matrix(file: Path, variable: str | None, comm: Communicator) -> Any:
    """Return the matrix in a binary file, or None for text and workbooks."""
    suffix = file.suffix.lower()
    head = read_head(file)
    if matrix_formats.OCTAVE_SIGNATURE.match(b"\n".join(head.splitlines()).decode("latin-1")):
        return None
    if binary.is_hdf5(head) or suffix in (".h5", ".hdf5"):
        with convert_library_errors("MATLAB" if suffix == ".mat" else "HDF5"):
            return binary.read_hdf5(file, variable, comm, is_matlab=head.startswith(b"MATLAB"))
    petsc_index_dtype = binary.detect_petsc_index_dtype(head)
    if petsc_index_dtype is not None:
        _check_no_variable(variable)
        with convert_library_errors("PETSc binary"):
            return binary.read_petsc(file, petsc_index_dtype, comm)
    match suffix:
        case ".npz":
            return binary.read_npz(file, variable)
        case ".mat":
            return binary.read_mat(file, variable)
        case ".npy":
            _check_no_variable(variable)
            return binary.read_npy(file)
    return None


def _check_no_variable(variable: str | None) -> None:
    if variable is not None:
        raise InputError("variable applies only to .npz, .mat, HDF5, Octave and .xlsx files")


def _read_text_or_sheet(file: Path, options: _ReadOptions) -> Any:
    if is_workbook(file):
        return _convert_table(read_table(file, options.variable, _DEFAULT_SHEET_NAMES), options)
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    graph_formats.check_supported_suffix(suffix)
    text = read_text(file)
    if matrix_formats.OCTAVE_SIGNATURE.match(text):
        _check_matrix_options(options, "an Octave file")
        return matrix_formats.parse_octave_matrix(text, options.variable)
    _check_no_variable(options.variable)
    # In a .mtx file without its banner, the size line would be parsed as an edge.
    if matrix_formats.MATRIX_MARKET_BANNER.match(text) or suffix == ".mtx":
        if options.edge_type is not None:
            raise InputError(NO_TYPE_COLUMN_MESSAGE)
        return matrix_formats.parse_matrix_market(text)
    if options.layout == "auto":
        graph_formats.check_no_boolean_rules(text)
    table = graph_formats.parse_networkx(text, suffix)
    return _convert_table(parse_table(text) if table is None else table, options)


def _convert_table(table: Table, options: _ReadOptions) -> Any:
    table = coordinates.select_header_comment(drop_row_numbers(table))
    matrix = coordinates.parse_coordinate_table(table)
    layout = options.layout
    if layout == "auto" and matrix is None:
        layout = detect_layout(table)
    if layout == "edges" and matrix is None:
        weights = parse_edge_list(
            table, options.thresholds, options.edge_type, options.case_sensitive
        )
        if options.layout == "auto" and not options.undirected:
            coordinates.check_edge_direction(table, weights)
        return weights
    if options.edge_type is not None:
        raise InputError(NO_TYPE_COLUMN_MESSAGE)
    if matrix is not None:
        return matrix
    return coordinates.parse_gset(table) if layout == "gset" else parse_labelled_matrix(table)
