"""Which stored results of earlier versions are outdated, because their method was corrected."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import ergonet as en

from ..tasks.registry import TASKS
from .networks import PointInputs
from .schema import Parameters, is_input_file

_MAX_UNAFFECTED_UNITS = 22


@dataclass(frozen=True)
class StoredTask:
    """A completed task in a point's file.

    Attributes
    ----------
    name, parameters
        The task's name, and the point's parameters.
    scalars
        Its columns in the job's table.
    inputs
        The point's network, as its parameters and input files give it now.
    is_network_unchanged
        Returns whether the point's file holds that network, or None if it holds no network.
    """

    name: str
    parameters: Parameters
    scalars: dict[str, Any]
    inputs: PointInputs
    is_network_unchanged: Callable[[], bool | None]


def _has_changed_network(task: StoredTask) -> bool:
    return task.is_network_unchanged() is False


def _has_unverifiable_weights(task: StoredTask) -> bool:
    """A point with only analog tasks stores no network. NumPy files are read as before."""
    file = task.parameters.get("weights")
    is_text = file is not None and not file["content"].endswith((".npy", ".npz"))
    return is_text and task.is_network_unchanged() is None


def _is_spectrum_of_counts(task: StoredTask) -> bool:
    return task.name == "spectrum" and task.scalars.get("spectrum_method") == "populations"


def _may_mishandle_attractors(task: StoredTask) -> bool:
    """In a small network, only cycles, recurrent classes and omitted attractors were mishandled."""
    if task.name not in ("metastable", "retrieval"):
        return False
    network = task.inputs.network
    has_omitted_sets = task.scalars.get("metastable_sets", 0) >= task.parameters.get("sets", np.inf)
    is_large = network.size > _MAX_UNAFFECTED_UNITS
    return is_large or has_omitted_sets or not _has_only_fixed_points(network)


def _has_only_fixed_points(network: en.Network) -> bool:
    """A sufficient condition: every flip then lowers the Hopfield energy."""
    weights = network.weights
    if not np.array_equal(weights, weights.T) or weights.diagonal().min() <= 0:
        return False
    eigenvalues = np.linalg.eigvalsh(weights)
    return network.update == "sequential" or eigenvalues[0] > -1e-12 * eigenvalues[-1]


def _reads_named_values(task: StoredTask) -> bool:
    """No stored network shows how the files of an analog task's own options were read."""
    option_names = TASKS[task.name].defaults
    names = [name for name in option_names if is_input_file(task.parameters.get(name))]
    return any(isinstance(task.inputs.load_parameter(name), dict) for name in names)


def _is_truncated(task: StoredTask) -> bool:
    return "method" in TASKS[task.name].defaults and task.parameters.get("method") == "truncated"


def _anneals_with_diagonal(task: StoredTask) -> bool:
    return task.name == "anneal" and bool(np.any(task.inputs.weights.matrix.diagonal()))


# By the version that computed the task: each reason, and the predicate for the tasks it affects.
CORRECTIONS: dict[str, dict[str, Callable[[StoredTask], bool]]] = {
    "0.1.0": {
        "the input files are now read differently": _has_changed_network,
        "the weights file may now be read differently": _has_unverifiable_weights,
        "a file of named values may now be read differently": _reads_named_values,
        "the counts of populations could hide the slowest modes": _is_spectrum_of_counts,
        "cycles could be ignored or mishandled": _may_mishandle_attractors,
        "a truncation could miss a basin": _is_truncated,
        "annealing mishandled a non-zero diagonal": _anneals_with_diagonal,
    }
}


def find_outdated_reason(task: StoredTask, version: str) -> str | None:
    """Return why `task`, which `version` of Ergonet computed, must be recomputed, or None."""
    try:
        for reason, is_affected in CORRECTIONS[version].items():
            if is_affected(task):
                return reason
    except en.Error as error:
        return f"its inputs cannot be verified: {error}"
    return None
