"""Apply the table in `corrections` to the records of a job's points.

`corrections`, `inputs` and `networks` are imported lazily, because they load NumPy, pydantic and
the tasks, which the records of the current version do not require.
"""

import json
from collections.abc import Callable
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from .job import get_source
from .schema import FIRST_VERSION, Parameters, PointRecord, is_input_file

if TYPE_CHECKING:
    from .inputs import InputCache
    from .networks import PointInputs

# The fields of a network that a job can read from files, besides the names.
_NETWORK_ARRAYS = ("weights", "thresholds", "beta", "alpha")


@cache
def get_current_version() -> str:
    """Return the installed version of Ergonet."""
    return version("ergonet")


class VersionChecker:
    """Finds outdated tasks. `locate_input` maps an input file's content ID to its path."""

    def __init__(self, locate_input: Callable[[str], Path]) -> None:
        self._locate_input = locate_input
        self._comparisons: dict[str, bool | None] = {}

    def mark_outdated_tasks(self, record: PointRecord, path: Path) -> None:
        """Give the outdated tasks of the point file `path` the status ``outdated`` in `record`."""
        task_versions = {
            name: task_record.get("version", FIRST_VERSION)
            for name, task_record in record["tasks"].items()
            if task_record["status"] == "done"
        }
        if set(task_versions.values()) <= {get_current_version()}:
            return
        from .corrections import CORRECTIONS, StoredTask, find_outdated_reason

        parameters = record["parameters"]
        inputs = self._create_point_inputs(parameters)
        compare_network = partial(self._compare_network, inputs, path, sorted(task_versions))
        for name, task_version in task_versions.items():
            if task_version not in CORRECTIONS:
                continue
            task_record = record["tasks"][name]
            task = StoredTask(name, parameters, task_record["scalars"], inputs, compare_network)
            if reason := find_outdated_reason(task, task_version):
                record["tasks"][name] = {
                    "status": "outdated",
                    "reason": f"the result of version {task_version} is outdated: {reason}",
                    "seconds": task_record["seconds"],
                    "ranks": task_record["ranks"],
                }

    def _create_point_inputs(self, parameters: Parameters) -> PointInputs:
        """An earlier version's record lacks the parameters that were added since."""
        from .networks import DynamicsOptions, PointInputs, get_source_options

        fields = get_source_options(get_source(parameters)).model_fields
        fields = fields | DynamicsOptions.model_fields
        defaults = {name: field.default for name, field in fields.items()}
        return PointInputs(defaults | parameters, self._input_cache)

    @cached_property
    def _input_cache(self) -> InputCache:
        from .inputs import InputCache

        return InputCache(self._locate_input)

    def _compare_network(
        self, inputs: PointInputs, path: Path, task_names: list[str]
    ) -> bool | None:
        """Points that read the same files with the same options share one comparison."""
        from .networks import get_source_options

        parameters = inputs.parameters
        content_ids = {
            name: parameters[name]["content"]
            for name in _NETWORK_ARRAYS
            if is_input_file(parameters.get(name))
        }
        if not content_ids:
            return True
        read_options = [parameters[name] for name in get_source_options(inputs.source).model_fields]
        # The tasks and the gain determine whether a network is stored.
        has_gain = parameters.get("gain") is not None
        key = json.dumps([content_ids, inputs.source, read_options, task_names, has_gain])
        if key not in self._comparisons:
            self._comparisons[key] = _compare_stored_network(path, inputs)
        return self._comparisons[key]


def _compare_stored_network(path: Path, inputs: PointInputs) -> bool | None:
    """Read only the network's group, since the results may take gigabytes."""
    import h5py
    import numpy as np

    try:
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            if "network" not in file:
                return None
            names = tuple(file["network/names"].asstr()[()])
            arrays = {name: file["network"][name][()] for name in _NETWORK_ARRAYS}
    except OSError, KeyError:  # Damage that only the full checksum detects.
        return False
    network = inputs.network
    return names == network.names and all(
        stored.shape == getattr(network, name).shape
        and np.allclose(stored, getattr(network, name), rtol=1e-13, atol=0)
        for name, stored in arrays.items()
    )
