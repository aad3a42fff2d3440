"""The options and functions shared by the tasks for analog networks."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import ergonet as en

from .option_types import NonNegativeInt, PerUnit, PositiveInt, normalize_response_name
from .task import TaskContext, drop_none

# The solver's keyword for each option that is named differently. In a job file, `seed` belongs to
# the gallery and `tol` to the stationary distribution.
SOLVER_KEYWORDS = {"start_seed": "seed", "eigenvalue_tol": "tol", "orbit_tol": "tol"}
_BYTES_PER_ENTRY = 24.0
_SECONDS_PER_ENTRY = 2e-9


def _normalize_activation_name(name: str) -> str:
    return "sigmoid" if name.strip().lower() == "sigmoid" else normalize_response_name(name)


@dataclass(frozen=True)
class AnalogOptions:
    """The options of every analog task."""

    bias: PerUnit = 0.0
    activation: Annotated[str, _normalize_activation_name] = "tanh"
    symmetrize: bool = False
    start_seed: NonNegativeInt = 0


@dataclass(frozen=True)
class TrajectoryOptions(AnalogOptions):
    """The number and length of trajectories. A command may pass initial states as `starts`."""

    starts: PositiveInt | None = None
    steps: PositiveInt | None = None


@dataclass(frozen=True)
class UpdateOptions:
    """The gain, step size and update schedule."""

    gain: PerUnit = None
    alpha: PerUnit = 1.0
    update: Literal["parallel", "sequential", "flow"] = "parallel"


def list_inputs_requiring_gain(options: Any) -> list[str]:
    """Implement `Task.list_inputs` for a task whose gain has no default."""
    if options.gain is None:
        raise en.InputError("an analog network needs a gain")
    return ["weights"]


def find_nondefault_option(options: Any, names: Iterable[str]) -> str | None:
    """Return the name of the first option that differs from its default, or None."""
    import numpy as np

    for name in names:
        if np.any(getattr(options, name) != getattr(type(options), name)):
            return name
    return None


def get_solver_kwargs(options: AnalogOptions) -> dict[str, Any]:
    """Return the options that are not None, under the solver's keywords."""
    values = drop_none(vars(options))
    return {SOLVER_KEYWORDS.get(name, name): value for name, value in values.items()}


def plan_matvecs(
    context: TaskContext, method: str, matvec_count: int, vector_count: int
) -> en.Plan:
    """Return the estimated cost of products with W, of which every rank holds a copy."""
    matrix = context.network.weights if context.network else context.weights.matrix
    unit_count, entry_count = matrix.shape[0], matrix.size
    memory_bytes = _BYTES_PER_ENTRY * entry_count + 8.0 * vector_count * unit_count
    seconds = _SECONDS_PER_ENTRY * matvec_count * entry_count
    return en.Plan(method, unit_count, memory_bytes, seconds)


def convert_to_analog(
    network: en.Network, explicit_options: dict[str, Any], option_names: Collection[str]
) -> tuple[en.Weights, dict[str, Any]]:
    """Return the weights, in the ±1 coding, and the options of a network's mean dynamics.

    Only `option_names` are added from `network`. `explicit_options` take precedence, and no option
    that they make inapplicable is added.
    """
    if explicit_options.get("max_cut"):
        return en.Weights(network.weights, network.names), explicit_options
    is_flow = explicit_options.get("update") == "flow"
    stored_options = {
        "gain": _simplify_values(network.beta * (network.response.gain or 1.0)),
        "bias": _simplify_values(0.0 - network.spin_thresholds),
        "alpha": 1.0 if is_flow else _simplify_values(network.alpha),
        "activation": network.response.name,
        "update": network.update,
    }
    options = {name: value for name, value in stored_options.items() if name in option_names}
    return en.Weights(network.spin_weights, network.names), options | explicit_options


def _simplify_values(values: Any) -> Any:
    """Return one float if all `values` are equal, and otherwise a list."""
    import numpy as np

    return values.tolist() if np.ptp(values) else float(values[0])
