"""A validated job as plain data: a grid of points."""

import json
import math
from dataclasses import dataclass
from typing import Any

from ..tasks.option_types import resolve_tolerance
from .schema import FILE_SOURCE, Parameters, compute_point_key, is_input_file


@dataclass(frozen=True)
class Point:
    """One set of `parameters`, including the defaults, and their hash `key`."""

    key: str
    parameters: Parameters


@dataclass(frozen=True)
class Job:
    """The contents of a job file, with every value normalised.

    `defaults` maps a gallery name or `FILE_SOURCE` to the default of every parameter, and the
    content ID of a results file to None for each parameter that its network supplies.
    """

    name: str
    text: str
    tasks: list[str]
    fixed: Parameters
    sweep: dict[str, list[Any]]
    defaults: dict[str, Parameters]
    columns: dict[str, list[str]]
    source_paths: dict[str, str]

    @property
    def point_count(self) -> int:
        return math.prod(map(len, self.sweep.values()))

    @property
    def explicit_names(self) -> list[str]:
        """The names of the parameters that the job file sets, the swept ones first."""
        return [*self.sweep, *self.fixed]

    def get_point(self, index: int) -> Point:
        """Return the grid point `index`. The last swept parameter varies fastest."""
        explicit_parameters = dict(self.fixed)
        for name, values in reversed(self.sweep.items()):
            index, value_index = divmod(index, len(values))
            explicit_parameters[name] = values[value_index]
        parameters = self._get_defaults(explicit_parameters) | explicit_parameters
        return Point(self.compute_key(parameters), parameters)

    def list_distinct_indices(self) -> list[int]:
        """Return the first grid index of each key. Input files of equal content repeat a key."""
        first_indices: dict[str, int] = {}
        for index in range(self.point_count):
            first_indices.setdefault(self.get_point(index).key, index)
        return list(first_indices.values())

    def compute_key(self, parameters: Parameters) -> str:
        """Return the key of the point with these `parameters`."""
        defaults = self._get_defaults(parameters)
        if "method" in parameters and parameters.get("tol") is not None:
            defaults["tol"] = resolve_tolerance(None, parameters["method"])
        return compute_point_key(parameters, defaults, self.uses_stored_network(parameters))

    def uses_stored_network(self, parameters: Parameters) -> bool:
        """Return whether the ``weights`` in `parameters` is a results file."""
        return "weights" in parameters and parameters["weights"]["content"] in self.defaults

    def format_label(self, point: Point) -> str:
        """Return the swept values of `point`, such as ``beta = 2.0, seed = 1``."""
        return ", ".join(f"{name} = {to_scalar(point.parameters[name])}" for name in self.sweep)

    def _get_defaults(self, parameters: Parameters) -> Parameters:
        defaults = dict(self.defaults[get_source(parameters)])
        if self.uses_stored_network(parameters):
            defaults |= self.defaults[parameters["weights"]["content"]]
        return defaults


def get_source(parameters: Parameters) -> str:
    """Return the source of the weights in `parameters`: a gallery name, or `FILE_SOURCE`."""
    return parameters.get("gallery", FILE_SOURCE)


def to_value_lists(parameters: Parameters) -> dict[str, list[Any]]:
    """Return `parameters` in the form of `Job.sweep`, with one value in each list."""
    return {name: [value] for name, value in parameters.items()}


def to_scalar(value: Any) -> Any:
    """Return the parameter `value` as a number or a string, for display."""
    if is_input_file(value):
        return value["file"]
    return json.dumps(value) if isinstance(value, list) else value
