"""The options that describe a point's network, and the task inputs built from them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from typing import Annotated, Any

import ergonet as en

from ..tasks.analog import AnalogOptions, convert_to_analog
from ..tasks.cycle_free import CycleFreeOptions
from ..tasks.task import PartialFailures, Task, TaskContext
from .inputs import InputCache
from .job import get_source
from .schema import FILE_SOURCE, InputFile, Parameters, is_input_file
from .values import File, Options, PerUnit, Response, build_options_model, create_choice_validator


class DynamicsOptions(Options):
    """The parameters of a stochastic network other than its weights."""

    thresholds: PerUnit = 0.0
    beta: PerUnit = 1.0
    alpha: PerUnit = 1.0
    response: Response = "tanh"
    update: Annotated[str, create_choice_validator("parallel", "sequential")] = "parallel"
    tie: Annotated[str, create_choice_validator("random", "up", "keep")] = "random"
    coding: Annotated[str, create_choice_validator("pm1", "01")] = "pm1"


class FileOptions(Options):
    """The parameters of a network that is read from a file."""

    weights: File
    layout: Annotated[str, create_choice_validator("auto", "matrix", "edges", "gset")] = "auto"
    variable: str | None = None
    undirected: bool = False
    case_sensitive: bool = False
    patterns: File = None


# Overrides of the defaults of `DynamicsOptions`. With None, the gallery function sets the value.
GALLERY_DEFAULTS: dict[str, Parameters] = {
    "yeast": {"thresholds": None, "tie": "keep", "coding": "01"}
}


@cache
def list_galleries() -> list[str]:
    """Return the names of the functions in `en.gallery` that return a network."""
    return [
        name
        for name in en.gallery.__all__
        if inspect.signature(getattr(en.gallery, name)).return_annotation is en.Network
    ]


def get_source_options(source: str) -> type[Options]:
    """Return the model of the options of `source`, a gallery name or `FILE_SOURCE`."""
    if source == FILE_SOURCE:
        return FileOptions
    return build_options_model(getattr(en.gallery, source))


def list_network_options(source: str) -> list[str]:
    """Return the names of all options that describe a network from `source`."""
    return ["gallery", *get_source_options(source).model_fields, *DynamicsOptions.model_fields]


def find_stored_defaults(
    weights_files: list[InputFile], source_paths: dict[str, str], defaults: dict[str, Parameters]
) -> dict[str, Parameters]:
    """Return, by the content ID of each results file, None for the parameters that it supplies.

    An explicit parameter with its usual default then differs from one that the file supplies.
    """
    supplied_names = {*DynamicsOptions.model_fields, "bias", "activation"}
    supplied_names.intersection_update(defaults.get(FILE_SOURCE, ()))
    stored_defaults: dict[str, Parameters] = {}
    for file in weights_files:
        with suppress(en.Error):  # The points that read the file report the error.
            if en.read_stored_network(source_paths[file["content"]]):
                stored_defaults[file["content"]] = dict.fromkeys(sorted(supplied_names))
    return stored_defaults


class PointInputs:
    """The task inputs for `parameters`, which include the defaults. Each is built on first use."""

    def __init__(self, parameters: Parameters, input_cache: InputCache) -> None:
        self.parameters = parameters
        self.source = get_source(parameters)
        self._input_cache = input_cache

    def create_task_context(self, task: Task, **runtime_fields: Any) -> TaskContext:
        """Build and validate the `TaskContext` of `task`. Not collective."""
        option_values = {name: self.load_parameter(name) for name in task.defaults}
        options = task.build_options(option_values)
        inputs: dict[str, Any] = {}
        is_mean_dynamics = isinstance(options, CycleFreeOptions) and options.gain is None
        if isinstance(options, AnalogOptions) and not is_mean_dynamics and self.stored_network:
            inputs["weights"], stored_options = self._convert_stored_network(option_values)
            options = task.options(**stored_options)
        required_names = task.list_inputs(options)
        if "network" in required_names and self.has_patterns:
            required_names = [*required_names, "patterns"]
        inputs |= {name: getattr(self, name) for name in required_names if name not in inputs}
        context = TaskContext(
            options, **inputs, **runtime_fields, failures=PartialFailures(task.allow_partial)
        )
        task.check(context)
        return context

    @cached_property
    def network(self) -> en.Network:
        """The stochastic network."""
        dynamics = self._get_specified_values(DynamicsOptions)
        if self.source != FILE_SOURCE:
            return self._call_gallery(**{name: self.load_parameter(name) for name in dynamics})
        if self.stored_network:
            return self._read_weights_file(en.read_network, **dynamics)
        files = {name: value for name, value in dynamics.items() if is_input_file(value)}
        literals = {name: value for name, value in dynamics.items() if name not in files}
        return self._read_weights_file(en.read_network, **files).replace(**literals)

    @property
    def cached_network(self) -> en.Network | None:
        """`network` if a task has required it, and otherwise None."""
        return vars(self).get("network")

    @cached_property
    def stored_network(self) -> Any:
        """The network in the weights file, if that is a results file, and otherwise None."""
        if self.source != FILE_SOURCE:
            return None
        return self._input_cache.read_file(
            en.read_stored_network, self.parameters["weights"], variable=self.parameters["variable"]
        )

    @cached_property
    def weights(self) -> Any:
        """The weights alone, without a size limit, and sparse if their file is."""
        if self.source != FILE_SOURCE:
            network = self._call_gallery()
        elif isinstance(self.load_parameter("thresholds"), dict):
            # Named thresholds determine the order of the units for all tasks.
            thresholds_file = self.parameters["thresholds"]
            network = self._read_weights_file(en.read_network, thresholds=thresholds_file)
        else:
            return self._read_weights_file(en.read_weights)
        return en.Weights(network.weights, network.names)

    @cached_property
    def patterns(self) -> Any:
        """The patterns that the network stores, one per row."""
        if not self.has_patterns:
            raise en.InputError('patterns come from the gallery hebbian, or patterns = "a file"')
        parameters = self.parameters
        if self.source == FILE_SOURCE:
            return self._input_cache.read_file(
                en.read_patterns, parameters["patterns"], names=self.network.names
            )
        return en.gallery.random_patterns(
            parameters["n"], parameters["patterns"], seed=parameters["seed"]
        )

    @property
    def has_patterns(self) -> bool:
        return self.parameters.get("patterns") is not None

    def load_parameter(self, name: str) -> Any:
        """Return the value of the parameter `name`, or the per-unit values in its file."""
        value = self.parameters[name]
        if is_input_file(value):
            return self._input_cache.read_file(en.read_values, value, quantity=name)
        return value

    def _convert_stored_network(self, options: Parameters) -> tuple[en.Weights, Parameters]:
        """Return the weights and options of an analog task on `stored_network`."""
        changes = {
            name: self.load_parameter(name) for name in self._get_specified_values(DynamicsOptions)
        }
        changes.pop("update", None)  # It may be "flow", which a stochastic network rejects.
        weights = self._read_weights_file(en.read_weights)
        network = self.stored_network.replace(weights=weights, **changes)
        explicit_options = {name: value for name, value in options.items() if value is not None}
        return convert_to_analog(network, explicit_options, options)

    def _get_specified_values(self, model: type[Options]) -> Parameters:
        values = {name: self.parameters[name] for name in model.model_fields}
        return {name: value for name, value in values.items() if value is not None}

    def _call_gallery(self, **dynamics: Any) -> en.Network:
        arguments = self._get_specified_values(get_source_options(self.source))
        return getattr(en.gallery, self.source)(**arguments, **dynamics)

    def _read_weights_file(self, reader: Callable[..., Any], **dynamics: Any) -> Any:
        options = self._get_specified_values(FileOptions)
        options.pop("patterns", None)
        weights_file = options.pop("weights")
        return self._input_cache.read_file(reader, weights_file, **options, **dynamics)
