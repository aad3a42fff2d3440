"""Save and load results files, which store dataclasses as HDF5 groups in the layout of `schema`."""

import dataclasses
import io
import json
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..analog.annealing import Annealing
from ..analog.cycles.check import CycleCheck
from ..analog.scan import AlphaScan
from ..analog.simulation import Simulation
from ..analog.stability import Stability
from ..analysis.records import Journey, Landscape, Memories, Recurrence
from ..errors import Error, InputError
from ..model.network import Network
from ..model.responses.parsing import get_stored_response
from ..model.weights import check_dense_size
from ..notebook import HtmlReprMixin
from ..runtime.communicator import ranks_of
from ..solvers.observables.cache import Observables
from ..solvers.spectrum.result import Spectrum
from ..solvers.stationary.result import Law
from ..solvers.truncation.solve import Truncation
from .atomic import describe_error, drafted
from .binary import check_internal_storage
from .input_files import check_declared_size
from .schema import (
    FORM_KEY,
    FORMAT,
    FORMAT_KEY,
    FORMAT_VERSION,
    FORMAT_VERSION_KEY,
    NETWORK_KEY,
    PROVENANCE_KEY,
    ROOT_FIELDS,
    SCHEMAS,
    WEIGHTS_KEY,
    Field,
    Kind,
)

_RECORDED_LIBRARIES = ("numpy", "scipy", "numba", "h5py", "mpi4py", "petsc4py", "slepc4py")
_FORMAT_ERRORS = (Error, AttributeError, KeyError, OverflowError, TypeError, ValueError)
# A network that is rebuilt on another machine may be rounded differently.
_NETWORK_RTOL = 1e-13
_get_version = cache(version)
_CLASSES_BY_FORM = {schema.form: cls for cls, schema in SCHEMAS.items() if schema.form}


@dataclass(frozen=True, eq=False)
class Results(HtmlReprMixin):
    """The results for one network. Each part is None unless it was computed.

    Attributes
    ----------
    network
        The stochastic network. An analog network is not stored.
    stationary, spectrum, truncation, observables, landscape, memories, recurrence, journey
        The results for the network's Markov chain.
    cycle_free, simulation, stability, scan, annealing
        The results for an analog network.
    provenance
        Any JSON-serialisable values, such as the options used. Saving adds the time, the library
        versions and the number of ranks.
    """

    network: Network | None = None
    stationary: Law | None = None
    spectrum: Spectrum | None = None
    cycle_free: CycleCheck | None = None
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    truncation: Truncation | None = None
    observables: Observables | None = None
    landscape: Landscape | None = None
    memories: Memories | None = None
    recurrence: Recurrence | None = None
    journey: Journey | None = None
    simulation: Simulation | None = None
    stability: Stability | None = None
    scan: AlphaScan | None = None
    annealing: Annealing | None = None


def save(path: str | os.PathLike[str], results: Results, *, comm: Any = None) -> None:
    """Write a results file atomically. Collective; rank 0 writes.

    Parameters
    ----------
    path
        The HDF5 file to create or replace.
    results
        The results. If ``results.network`` is None, it is taken from the parts that refer to one.
    comm
        The MPI communicator; by default all ranks.

    Raises
    ------
    InputError
        If the file could not be written, or could not be loaded again. `path` is then unchanged.
    """
    comm = ranks_of(comm)
    with comm.synchronize_errors():
        if comm.rank == 0:
            with drafted(path) as stream:
                data, _ = serialize_results(results, comm.size)
                stream.write(data)


def load(path: str | os.PathLike[str]) -> Results:
    """Read a results file.

    Parameters
    ----------
    path
        A file written by `save`, `save_sealed` or a command's ``--out``.

    Raises
    ------
    InputError
        If the file is unreadable, damaged, of another format or of a later format version.
    """
    try:
        with Path(path).open("rb") as stream:
            return _read_results(stream)
    except (OSError, *_FORMAT_ERRORS) as error:
        raise InputError(f"cannot load {path}: {describe_error(error)}") from None


def serialize_results(
    results: Results, rank_count: int, *, verify: bool = True
) -> tuple[bytes, str]:
    """Return the bytes of the file for `results`, and its provenance as JSON.

    The file is built in memory, because HDF5 may crash on a full disk. `rank_count` is recorded in
    the provenance. If `verify`, the bytes are loaded again, and a failure raises `InputError`.
    """
    import h5py

    if not isinstance(results, Results):
        raise InputError(f"results must be an ergonet.Results, not {type(results).__name__}")
    buffer = io.BytesIO()
    try:
        _check_part_types(results)
        results = replace(results, network=_find_common_network(results))
        provenance = json.dumps(_describe_environment(rank_count) | results.provenance, default=str)
        with h5py.File(buffer, "w") as file:
            file.attrs[FORMAT_KEY] = FORMAT
            file.attrs[FORMAT_VERSION_KEY] = FORMAT_VERSION
            file[PROVENANCE_KEY] = provenance
            for part in ROOT_FIELDS:
                _write_field(file, part, getattr(results, part.attribute))
        if verify:
            _read_results(buffer)
    except _FORMAT_ERRORS as error:
        raise InputError(f"cannot save these results: {describe_error(error)}") from error
    return buffer.getvalue(), provenance


def read_network_group(file: Any, variable: str | None) -> Network | None:
    """As `read_stored_network`, for an open HDF5 `file`."""
    weights_path = f"{NETWORK_KEY}/{WEIGHTS_KEY}"
    selects_other_array = variable and variable.strip("/") != weights_path
    if selects_other_array or str(file.attrs.get(FORMAT_KEY)) != FORMAT:
        return None
    _check_format_version(file)
    if NETWORK_KEY not in file:
        raise InputError(
            "this results file holds no network, as analog networks are not stored; "
            "give the original weights file"
        )
    check_dense_size(max(file[weights_path].shape))
    for dataset in file[NETWORK_KEY].values():
        check_internal_storage(dataset)
        check_declared_size(dataset.size)
    return read_record(file[NETWORK_KEY], Network)


def _check_format_version(file: Any) -> None:
    file_version = file.attrs[FORMAT_VERSION_KEY]
    if file_version > FORMAT_VERSION:
        raise InputError(
            f"it has format version {file_version}, and this Ergonet reads up to "
            f"{FORMAT_VERSION}; upgrade Ergonet"
        )


def _read_results(stream: BinaryIO) -> Results:
    import h5py

    with h5py.File(stream, "r") as file:
        if file.attrs.get(FORMAT_KEY) != FORMAT:
            raise InputError("it is not an Ergonet results file")
        _check_format_version(file)
        parts: dict[str, Any] = {}
        for part in ROOT_FIELDS:
            parts[part.attribute] = _read_field(file, part, parts.get("network"))
        return Results(provenance=json.loads(file[PROVENANCE_KEY][()]), **parts)


def _describe_environment(rank_count: int) -> dict[str, Any]:
    versions = {"ergonet": _get_version("ergonet"), "python": platform.python_version()}
    for name in _RECORDED_LIBRARIES:
        if module := sys.modules.get(name):
            versions[name] = module.__version__
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return {"created": created, "ranks": rank_count, "versions": versions}


def _check_part_types(results: Results) -> None:
    for part in ROOT_FIELDS:
        value = getattr(results, part.attribute)
        if value is not None and not isinstance(value, part.record_class):
            raise InputError(
                f"{part.attribute} must be an ergonet.{part.record_class.__name__} or None, "
                f"not {type(value).__name__}"
            )


def _find_common_network(results: Results) -> Network | None:
    """Return the network that all parts of `results` refer to, or raise `InputError`."""
    references = list(_iterate_networks(results, ""))
    if not references:
        return None
    first_path, first = references[0]
    for path, network in references[1:]:
        if network is not first and (parameter := _find_differing_parameter(first, network)):
            raise InputError(
                f"{path} and {first_path} differ in {parameter}, but a file holds one network; "
                "save them to separate files"
            )
    return first


def _iterate_networks(value: Any, path: str) -> Iterator[tuple[str, Network]]:
    if isinstance(value, Network):
        yield path.removeprefix("."), value
    elif is_dataclass(value):
        for member in fields(value):
            yield from _iterate_networks(getattr(value, member.name), f"{path}.{member.name}")
    elif isinstance(value, tuple) and value and is_dataclass(value[0]):
        for index, item in enumerate(value):
            yield from _iterate_networks(item, f"{path}[{index}]")


def _find_differing_parameter(first: Network, second: Network) -> str | None:
    """Return the name of a parameter that differs. No stored number depends on the unit names."""
    if first.size != second.size:
        return "size"
    if first.response.name != second.response.name:
        return "response"
    for member in fields(Network):
        first_value = getattr(first, member.name)
        second_value = getattr(second, member.name)
        if isinstance(first_value, str) and first_value != second_value:
            return member.name
        if isinstance(first_value, np.ndarray):
            tolerance = _NETWORK_RTOL * np.abs(first_value).max()
            if np.abs(first_value - second_value).max() > tolerance:
                return member.name
    return None


def write_record(group: Any, record: Any) -> None:
    """Store the dataclass `record` in the empty `group`, as its nearest class in `SCHEMAS`."""
    schema = next((SCHEMAS[cls] for cls in record.__class__.__mro__ if cls in SCHEMAS), None)
    if schema is None:
        raise InputError(f"{type(record).__name__} has no storage schema")
    if schema.form is not None:
        group.attrs[FORM_KEY] = schema.form
    for field in schema.fields:
        _write_field(group, field, getattr(record, field.attribute))


def _write_field(group: Any, field: Field, value: Any) -> None:
    """Store `value` in `group` under the key of `field`. None is stored by omitting the key."""
    if value is None:
        if not field.is_optional or field.default is not None:
            raise KeyError(f"{group.name}/{field.key} is missing")
        return
    match field.kind:
        case Kind.SCALAR:
            group.attrs[field.key] = _escape_string(value) if isinstance(value, str) else value
        case Kind.RESPONSE:
            group.attrs[field.key] = value.name
        case Kind.ARRAY | Kind.NUMBER_TUPLE:
            group.create_dataset(field.key, data=value, fletcher32=True)
        case Kind.DERIVED_ARRAY:
            group[field.key] = value
        case Kind.STRING_TUPLE:
            group[field.key] = np.array(list(map(_escape_string, value)), dtype="T")
        case Kind.RECORD:
            write_record(group.create_group(field.key), value)
        case Kind.RECORD_TUPLE:
            parent = group.create_group(field.key)
            for index, item in enumerate(value):
                write_record(parent.create_group(str(index)), item)


def _escape_string(text: str) -> str:
    """Escape surrogates and nulls, because HDF5 strings are null-terminated UTF-8."""
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


def read_record(group: Any, record_class: type, network: Network | None = None) -> Any:
    """Return the `record_class` instance stored in `group`, with `network` as its network.

    Raises `KeyError` if a required key is missing.
    """
    if FORM_KEY in group.attrs:
        record_class = _CLASSES_BY_FORM[group.attrs[FORM_KEY]]
    schema = SCHEMAS[record_class]
    arguments = {
        field.attribute: _read_field(group, field, network)
        for field in schema.fields
        if field.kind is not Kind.DERIVED_ARRAY
    }
    if schema.network_attribute is not None:
        if network is None:
            raise KeyError(f"{group.name}/network is missing")
        arguments[schema.network_attribute] = network
    return record_class(**arguments)


def _read_field(group: Any, field: Field, network: Network | None) -> Any:
    """Return the value of `field` in `group`, or its default. Records refer to `network`."""
    if field.key in group.attrs:
        value = np.asarray(group.attrs[field.key]).item()
        return get_stored_response(value) if field.kind is Kind.RESPONSE else value
    member = group.get(field.key)
    if member is None:
        if not field.is_optional:
            raise KeyError(f"{group.name}/{field.key} is missing")
        return field.default
    match field.kind:
        case Kind.RECORD:
            return read_record(member, field.record_class, network)
        case Kind.RECORD_TUPLE:
            items = (member[str(index)] for index in range(len(member)))
            return tuple(read_record(item, field.record_class, network) for item in items)
        case Kind.STRING_TUPLE:
            return tuple(member.asstr()[()].tolist())
        case Kind.NUMBER_TUPLE:
            return tuple(member[()].tolist())
    return member[()]
