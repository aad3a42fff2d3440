"""The layout of results files: every HDF5 key, and the attribute that it stores.

Keys and `form` strings are the file format, which docs/results.md describes. They never change.

- To rename an attribute, change only the second argument of its `Field`.
- To add an attribute, add a `Field` with ``is_optional=True`` and the `default` for older files,
  or list it in `unstored_attributes`.
- To store a new class, add it to `SCHEMAS`, and refer to it from a `Field`.
"""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import Any

from ..analog.annealing import Annealing
from ..analog.cycles.check import CycleCheck
from ..analog.scan import AlphaScan
from ..analog.simulation import Orbit, Simulation
from ..analog.stability import Stability
from ..analysis.records import Ending, Journey, Landscape, Memories, MetastableSet, Recurrence
from ..model.distributions import (
    CountDistribution,
    DenseDistribution,
    Distribution,
    ProductDistribution,
    SparseDistribution,
)
from ..model.network import Network
from ..model.self_transitions import HeldStates
from ..solvers.observables.cache import Observables
from ..solvers.recurrence import Attractor
from ..solvers.spectrum.result import Spectrum
from ..solvers.stationary.result import Law
from ..solvers.truncation.basin import Basin
from ..solvers.truncation.solve import Truncation

# Attributes of the root group and their values.
FORMAT_KEY, FORMAT = "format", "ergonet-results"
FORMAT_VERSION_KEY, FORMAT_VERSION = "format_version", 1
PROVENANCE_KEY = "provenance"  # a dataset of JSON text in the root group
NETWORK_KEY = "network"  # the group of the file's only network
WEIGHTS_KEY = "weights"  # a dataset in that group
FORM_KEY = "form"  # the attribute that identifies a subclass of Distribution


class Kind(Enum):
    """The representation of a value in HDF5."""

    SCALAR = auto()  # an attribute: a number, a boolean or a string
    RESPONSE = auto()  # an attribute: the name of a Response
    ARRAY = auto()  # a dataset with a checksum
    DERIVED_ARRAY = auto()  # a dataset for other programs; it is written but never read
    NUMBER_TUPLE = auto()  # a dataset with a checksum, loaded as a tuple
    STRING_TUPLE = auto()  # a dataset of strings
    RECORD = auto()  # a group
    RECORD_TUPLE = auto()  # a group of the groups 0, 1, ...


@dataclass(frozen=True)
class Field:
    """One stored value.

    Attributes
    ----------
    key
        The name of the HDF5 attribute, dataset or group.
    attribute
        The name of the Python attribute, and of the constructor's parameter.
    kind
        The representation in HDF5.
    record_class
        The class of a `Kind.RECORD`, or of the items of a `Kind.RECORD_TUPLE`.
    is_optional
        Whether a file may lack `key`.
    default
        The value of an optional field in a file that lacks `key`. None is stored by omitting the
        key, so the attribute may be None only if `default` is.
    """

    key: str
    attribute: str
    kind: Kind
    record_class: Any = None
    _: KW_ONLY
    is_optional: bool = False
    default: Any = None


@dataclass(frozen=True)
class Schema:
    """The layout of the HDF5 group that stores one dataclass, called a record.

    Attributes
    ----------
    fields
        The stored values.
    network_attribute
        The attribute that refers to the file's network, which is stored only once.
    unstored_attributes
        The attributes that take the constructor's default after loading.
    form
        For a subclass of `Distribution`, the value of the group's attribute `FORM_KEY`.
    """

    fields: tuple[Field, ...]
    _: KW_ONLY
    network_attribute: str | None = None
    unstored_attributes: tuple[str, ...] = ()
    form: str | None = None


# The root group, which stores a Results. The network is first, because later parts refer to it.
ROOT_FIELDS = (
    Field(NETWORK_KEY, "network", Kind.RECORD, Network, is_optional=True),
    Field("stationary", "stationary", Kind.RECORD, Law, is_optional=True),
    Field("spectrum", "spectrum", Kind.RECORD, Spectrum, is_optional=True),
    Field("cycle_free", "cycle_free", Kind.RECORD, CycleCheck, is_optional=True),
    Field("truncation", "truncation", Kind.RECORD, Truncation, is_optional=True),
    Field("observables", "observables", Kind.RECORD, Observables, is_optional=True),
    Field("landscape", "landscape", Kind.RECORD, Landscape, is_optional=True),
    Field("memories", "memories", Kind.RECORD, Memories, is_optional=True),
    Field("recurrence", "recurrence", Kind.RECORD, Recurrence, is_optional=True),
    Field("journey", "journey", Kind.RECORD, Journey, is_optional=True),
    Field("simulation", "simulation", Kind.RECORD, Simulation, is_optional=True),
    Field("stability", "stability", Kind.RECORD, Stability, is_optional=True),
    Field("scan", "scan", Kind.RECORD, AlphaScan, is_optional=True),
    Field("annealing", "annealing", Kind.RECORD, Annealing, is_optional=True),
)

SCHEMAS: dict[type, Schema] = {
    Network: Schema(
        (
            Field(WEIGHTS_KEY, "weights", Kind.ARRAY),
            Field("thresholds", "thresholds", Kind.ARRAY),
            Field("beta", "beta", Kind.ARRAY),
            Field("response", "response", Kind.RESPONSE),
            Field("update", "update", Kind.SCALAR),
            Field("alpha", "alpha", Kind.ARRAY),
            Field("tie", "tie", Kind.SCALAR),
            Field("coding", "coding", Kind.SCALAR),
            Field("names", "names", Kind.STRING_TUPLE),
        )
    ),
    Law: Schema(
        (
            Field("distribution", "distribution", Kind.RECORD, Distribution),
            Field("error", "error", Kind.SCALAR),
            Field("method", "method", Kind.SCALAR),
            Field("solver", "solver", Kind.SCALAR),
            Field("steps", "steps", Kind.SCALAR),
            Field("norm", "norm", Kind.SCALAR),
            Field("time", "time", Kind.SCALAR, is_optional=True),
            Field("mean", "mean", Kind.DERIVED_ARRAY),
        ),
        network_attribute="network",
        unstored_attributes=("device",),
    ),
    DenseDistribution: Schema((Field("probabilities", "probabilities", Kind.ARRAY),), form="table"),
    ProductDistribution: Schema(
        (
            Field("labels", "labels", Kind.ARRAY),
            Field("parts", "parts", Kind.RECORD_TUPLE, Distribution),
        ),
        form="product",
    ),
    CountDistribution: Schema(
        (
            Field("labels", "labels", Kind.ARRAY),
            Field("signs", "signs", Kind.ARRAY),
            Field("log_law", "log_distribution", Kind.ARRAY),
        ),
        form="counts",
    ),
    SparseDistribution: Schema(
        (
            Field("size", "size", Kind.SCALAR),
            Field("states", "states", Kind.ARRAY),
            Field("probabilities", "probabilities", Kind.ARRAY),
        ),
        form="listed",
    ),
    Spectrum: Schema(
        (
            Field("eigenvalues", "eigenvalues", Kind.ARRAY),
            Field("errors", "errors", Kind.ARRAY),
            Field("gap_range", "gap_range", Kind.NUMBER_TUPLE),
            Field("real_gap_range", "real_gap_range", Kind.NUMBER_TUPLE),
            Field("lowest_range", "lowest_range", Kind.NUMBER_TUPLE),
            Field("method", "method", Kind.SCALAR),
            Field("solver", "solver", Kind.SCALAR),
            Field("steps", "steps", Kind.SCALAR),
            Field("lumped", "lumped", Kind.SCALAR),
        )
    ),
    CycleCheck: Schema(
        (
            Field("verdict", "verdict", Kind.SCALAR),
            Field("reason", "reason", Kind.SCALAR),
            Field("lowest_eigenvalue", "lowest_eigenvalue", Kind.SCALAR, is_optional=True),
            Field("max_alpha", "max_alpha", Kind.SCALAR, is_optional=True),
            Field("witness", "witness", Kind.ARRAY, is_optional=True),
            Field("solver", "solver", Kind.SCALAR),
            Field("basis", "basis", Kind.SCALAR, is_optional=True),
            Field("failure_probability", "failure_probability", Kind.SCALAR, is_optional=True),
            Field("error", "error", Kind.SCALAR, is_optional=True),
            Field("max_gain", "max_gain", Kind.SCALAR, is_optional=True),
            Field(
                "lowest_weight_eigenvalue",
                "lowest_weight_eigenvalue",
                Kind.SCALAR,
                is_optional=True,
            ),
            Field("corollary", "corollary", Kind.SCALAR, is_optional=True),
            Field("sign_units", "sign_units", Kind.SCALAR, is_optional=True),
            Field("lowest_self_coupling", "lowest_self_coupling", Kind.SCALAR, is_optional=True),
            Field("lowest_diagonal", "lowest_diagonal", Kind.SCALAR, is_optional=True),
            Field("sequential", "sequential", Kind.SCALAR, is_optional=True),
            Field("gain_range", "gain_range", Kind.NUMBER_TUPLE, is_optional=True),
            Field("alpha_range", "alpha_range", Kind.NUMBER_TUPLE, is_optional=True),
        )
    ),
    Truncation: Schema(
        (
            Field("basins", "basins", Kind.RECORD_TUPLE, Basin),
            Field("law", "law", Kind.RECORD, Law, is_optional=True),
            Field("reason", "reason", Kind.SCALAR),
            Field("lost", "lost", Kind.SCALAR),
            Field("kept", "kept", Kind.ARRAY),
            Field("reach", "reach", Kind.ARRAY),
            Field("nonzeros", "nonzeros", Kind.SCALAR),
            Field("tol", "tol", Kind.SCALAR),
            Field("memory", "memory", Kind.SCALAR),
            Field("solver", "solver", Kind.SCALAR),
            Field("steps", "steps", Kind.SCALAR),
        ),
        network_attribute="network",
    ),
    Basin: Schema(
        (
            Field("attractor", "attractor", Kind.ARRAY),
            Field("distribution", "distribution", Kind.RECORD, SparseDistribution),
            Field("error", "error", Kind.SCALAR),
            Field("lost", "lost", Kind.SCALAR),
            Field("lifetime_range", "lifetime_range", Kind.NUMBER_TUPLE),
            Field("lifetime", "lifetime", Kind.SCALAR, is_optional=True),
        ),
        network_attribute="network",
    ),
    Observables: Schema(
        (
            Field("entropy", "entropy", Kind.SCALAR),
            Field("entropy_error", "entropy_error", Kind.SCALAR),
            Field("entropy_rate", "entropy_rate", Kind.SCALAR),
            Field("entropy_rate_error", "entropy_rate_error", Kind.SCALAR),
            Field("mutual_information", "mutual_information", Kind.SCALAR),
            Field("mutual_information_error", "mutual_information_error", Kind.SCALAR),
            Field("entropy_production", "entropy_production", Kind.SCALAR),
            Field("entropy_production_error", "entropy_production_error", Kind.SCALAR),
            Field("correlation", "correlation", Kind.ARRAY),
            Field("covariance", "covariance", Kind.ARRAY),
            Field("lag", "lag", Kind.SCALAR),
            Field("lagged_correlation", "lagged_correlation", Kind.ARRAY),
            Field("lagged_covariance", "lagged_covariance", Kind.ARRAY),
            Field("correlation_error", "correlation_error", Kind.SCALAR),
            Field("patterns", "patterns", Kind.ARRAY, is_optional=True),
            Field("mean_overlaps", "mean_overlaps", Kind.ARRAY, is_optional=True),
        )
    ),
    Landscape: Schema(
        (
            Field("sets", "sets", Kind.RECORD_TUPLE, MetastableSet),
            Field("rates", "rates", Kind.ARRAY),
            Field("error", "error", Kind.SCALAR),
            Field("omitted", "omitted", Kind.SCALAR, is_optional=True),
            Field("method", "method", Kind.SCALAR),
            Field("solver", "solver", Kind.SCALAR),
            Field("steps", "steps", Kind.SCALAR),
            Field("core_mass", "core_mass", Kind.SCALAR, is_optional=True),
        )
    ),
    MetastableSet: Schema(
        (
            Field("name", "name", Kind.SCALAR),
            Field("state", "state", Kind.SCALAR),
            Field("period", "period", Kind.SCALAR),
            Field("weight", "weight", Kind.SCALAR),
            Field("lifetime", "lifetime", Kind.SCALAR),
            Field("radius", "radius", Kind.SCALAR),
        )
    ),
    Memories: Schema(
        (
            Field("probability", "probability", Kind.SCALAR),
            Field("ergodic", "ergodic", Kind.SCALAR, is_optional=True),
            Field("reversible", "reversible", Kind.SCALAR, is_optional=True),
            Field("condition_six", "condition_six", Kind.SCALAR, is_optional=True),
            Field("stored", "stored", Kind.RECORD, HeldStates, is_optional=True),
            Field("least_beta", "least_beta", Kind.ARRAY, is_optional=True),
            Field("sufficient_beta", "sufficient_beta", Kind.ARRAY, is_optional=True),
            Field("held", "held", Kind.RECORD, HeldStates, is_optional=True),
            Field("attractors", "attractors", Kind.RECORD_TUPLE, Attractor, is_optional=True),
            Field("attractor_count", "attractor_count", Kind.SCALAR, is_optional=True),
            Field("flips", "flips", Kind.ARRAY, is_optional=True),
            Field("retrieval", "retrieval", Kind.ARRAY, is_optional=True),
        )
    ),
    HeldStates: Schema(
        (
            Field("spins", "spins", Kind.ARRAY),
            Field("log_holding", "log_holding", Kind.ARRAY),
            Field("log_leaving", "log_leaving", Kind.ARRAY),
            Field("patterns", "patterns", Kind.ARRAY, is_optional=True),
            Field("epsilon", "epsilon", Kind.SCALAR, is_optional=True),
        ),
        network_attribute="network",
    ),
    Attractor: Schema(
        (
            Field("states", "states", Kind.ARRAY),
            Field("period", "period", Kind.SCALAR),
            Field("basin_size", "basin_size", Kind.SCALAR),
        )
    ),
    Recurrence: Schema(
        (
            Field("count", "count", Kind.SCALAR),
            Field("classes", "classes", Kind.RECORD_TUPLE, Ending),
        )
    ),
    Ending: Schema(
        (
            Field("law", "law", Kind.RECORD, Law),
            Field("period", "period", Kind.SCALAR),
            Field("size", "size", Kind.SCALAR),
            Field("chance", "chance", Kind.SCALAR, is_optional=True),
        )
    ),
    Journey: Schema(
        (
            Field("start", "start", Kind.SCALAR),
            Field("target", "target", Kind.SCALAR, is_optional=True),
            Field("avoid", "avoid", Kind.SCALAR, is_optional=True),
            Field("log_passage_time", "log_passage_time", Kind.SCALAR, is_optional=True),
            Field("log_committor", "log_committor", Kind.SCALAR, is_optional=True),
            Field("later", "later", Kind.RECORD, Law, is_optional=True),
        )
    ),
    Simulation: Schema(
        (
            Field("update", "update", Kind.SCALAR),
            Field("periods", "periods", Kind.ARRAY),
            Field("final", "final", Kind.ARRAY),
            Field("steps", "steps", Kind.ARRAY),
            Field("orbits", "orbits", Kind.RECORD_TUPLE, Orbit),
            Field("labels", "labels", Kind.ARRAY),
            Field("times", "times", Kind.ARRAY),
            Field("energy", "energy", Kind.ARRAY, is_optional=True),
            Field("states", "states", Kind.ARRAY, is_optional=True),
        )
    ),
    Orbit: Schema(
        (
            Field("states", "states", Kind.ARRAY),
            Field("starts", "starts", Kind.SCALAR),
            Field("energy", "energy", Kind.SCALAR, is_optional=True),
        )
    ),
    Stability: Schema(
        (
            Field("in_map", "in_map", Kind.SCALAR),
            Field("in_flow", "in_flow", Kind.SCALAR),
            Field("map_radius", "map_radius", Kind.SCALAR),
            Field("flow_rate", "flow_rate", Kind.SCALAR),
            Field("map_eigenvalues", "map_eigenvalues", Kind.ARRAY),
            Field("flow_eigenvalues", "flow_eigenvalues", Kind.ARRAY),
            Field("solver", "solver", Kind.SCALAR),
            Field("map_unstable", "map_unstable", Kind.SCALAR, is_optional=True),
            Field("flow_unstable", "flow_unstable", Kind.SCALAR, is_optional=True),
        )
    ),
    AlphaScan: Schema(
        (
            Field("alphas", "alphas", Kind.ARRAY),
            Field("periods", "periods", Kind.ARRAY),
            Field("samples", "samples", Kind.ARRAY),
            Field("unit", "unit", Kind.SCALAR),
            Field("max_alpha", "max_alpha", Kind.SCALAR, is_optional=True),
        )
    ),
    Annealing: Schema(
        (
            Field("best", "best", Kind.ARRAY),
            Field("best_energy", "best_energy", Kind.SCALAR),
            Field("gains", "gains", Kind.ARRAY),
            Field("alphas", "alphas", Kind.ARRAY),
            Field("energy", "energy", Kind.ARRAY),
            Field("final", "final", Kind.ARRAY),
            Field("lowest_weight_eigenvalue", "lowest_weight_eigenvalue", Kind.SCALAR),
            Field("solver", "solver", Kind.SCALAR),
            Field("cut", "cut", Kind.SCALAR, is_optional=True),
        )
    ),
}
