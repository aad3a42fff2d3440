"""The definition of a task: its options, its input, its output and its table columns.

A condition on a job's parameters is written ``"name"``, which holds if that parameter has any
value, or ``"name=value"``.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import ergonet as en

TaskOutput = dict[str, Any]
# `type` aliases are lazy. A dataclass would evaluate these annotations, and so import the solvers.
type ProgressCallback = Callable[[en.Progress], None]
type _Planner = Callable[[TaskContext], en.Plan]


@dataclass(frozen=True)
class NoOptions:
    """The options of a task that has none."""


@dataclass(frozen=True)
class Column:
    """A scalar column of a job's table.

    Attributes
    ----------
    description
        The caption in the report.
    kind
        The report plots a quantity, draws a map of a category, and omits a detail.
    zero_tolerance
        Smaller absolute values are zero within the solver's error, and are plotted as zero.
    conditions
        If not empty, only a job that meets one of these conditions has the column.
    log_column
        The column with the logarithm of this one. It is plotted instead if it has more values.
    """

    description: str
    kind: Literal["quantity", "category", "detail"] = "quantity"
    zero_tolerance: float = 0.0
    conditions: tuple[str, ...] = ()
    log_column: str | None = None

    def is_applicable(self, parameter_values: dict[str, list[Any]]) -> bool:
        """Return whether a job with all these values of each parameter has this column."""
        return not self.conditions or _meets_any_condition(parameter_values, self.conditions)


def _meets_any_condition(
    parameter_values: dict[str, list[Any]], conditions: tuple[str, ...]
) -> bool:
    return any(
        name in parameter_values and (not value or value in parameter_values[name])
        for name, _, value in (condition.partition("=") for condition in conditions)
    )


@dataclass(frozen=True)
class PartialFailures:
    """Computes the named parts of a result, and collects the errors of those that fail.

    With `allow_partial`, `TooLarge`, `ConvergenceError` and `NotErgodic` are recorded in `errors`
    instead of raised. `skipped_parts` are not computed.
    """

    allow_partial: bool = False
    skipped_parts: Collection[str] = ()
    errors: dict[str, en.Error] = field(default_factory=dict)

    def try_part(self, part: str, compute: Callable[[], Any]) -> Any:
        """Return ``compute()``, or None if `part` is skipped or its error is recorded."""
        if part in self.skipped_parts:
            return None
        try:
            return compute()
        except (en.TooLarge, en.ConvergenceError, en.NotErgodic) as error:
            if not self.allow_partial:
                raise
            self.errors[part] = error
            return None

    @property
    def messages(self) -> dict[str, str]:
        """The error message of each failed part."""
        return {part: str(error) for part, error in self.errors.items()}


@dataclass(frozen=True)
class TaskContext:
    """The input of one task on one network, with all files already read.

    Attributes
    ----------
    options
        An instance of `Task.options`.
    network, weights, patterns
        The stochastic network, the weights of an analog network and the stored patterns, or None.
    comm
        The MPI communicator, or None for the default.
    progress
        The progress callback, which may be a `Checkpoints`.
    get_cached_result
        Returns a field of `Results` that another task computed for this input, or None. Collective.
    failures
        Collects the errors of the parts that fail.
    """

    options: Any = None
    network: Any = None
    weights: Any = None
    patterns: Any = None
    comm: Any = None
    progress: ProgressCallback | None = None
    get_cached_result: Callable[[str], Any] = lambda name: None
    failures: PartialFailures = PartialFailures()

    @property
    def runtime_kwargs(self) -> dict[str, Any]:
        """The keyword arguments that every long-running solver takes."""
        return {"comm": self.comm, "progress": self.progress}


@dataclass(frozen=True)
class Task:
    """A computation on one network.

    `run` and `plan` are collective over ``context.comm``; the other functions must not communicate.

    Attributes
    ----------
    run
        Returns the results by name. Those that are fields of `Results` are stored.
    columns
        The task's columns in a job's table.
    options
        A dataclass with defaults, annotated with the types of `option_types`. Tasks that have an
        option of the same name share its value and its default.
    compute_scalars
        Returns the value of each column from the output of `run`; by default, that output itself.
        An additional ``"reason"`` explains why some values are None.
    list_inputs
        Returns which of ``"network"``, ``"weights"`` and ``"patterns"`` the options require.
    check
        Raises `InputError` for options that conflict with each other or with the network. It must
        be fast, because it validates a command or a job file before anything is solved.
    plan
        Returns the estimated cost, or raises `TooLarge`.
    allow_partial
        Whether a point counts as done although ``context.failures`` holds errors.
    option_conditions
        For each option that is not always read, the conditions of which one must hold.
    """

    run: Callable[[TaskContext], TaskOutput]
    columns: dict[str, Column]
    options: type = NoOptions
    compute_scalars: Callable[[TaskContext, TaskOutput], TaskOutput] = lambda _, output: output
    list_inputs: Callable[[Any], list[str]] = lambda options: ["network"]
    check: Callable[[TaskContext], object] = lambda context: None
    plan: _Planner = lambda context: en.Plan("not estimated", 0, 0, 0)
    allow_partial: bool = False
    option_conditions: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The default value of each option."""
        return {option.name: option.default for option in fields(self.options)}

    def list_read_options(self, parameter_values: dict[str, list[Any]]) -> list[str]:
        """Return the options that the task reads at one or more points of a job."""
        all_values = {name: [value] for name, value in self.defaults.items()} | parameter_values
        specified_values = {name: values for name, values in all_values.items() if values != [None]}
        return [
            name
            for name in self.defaults
            if name not in self.option_conditions
            or _meets_any_condition(specified_values, self.option_conditions[name])
        ]

    def build_options(self, parameters: dict[str, Any]) -> Any:
        """Return `options` from `parameters`. Other names are ignored; None selects the default."""
        return self.options(**drop_none({name: parameters.get(name) for name in self.defaults}))


def select_result_fields(output: TaskOutput) -> TaskOutput:
    """Return the entries that are fields of `Results` and are not None."""
    field_names = {result_field.name for result_field in fields(en.Results)}
    return {name: value for name, value in drop_none(output).items() if name in field_names}


def drop_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
