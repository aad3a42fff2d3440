"""``ergonet cycle-free`` and ``ergonet simulate``, the commands for analog networks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import ergonet as en

from ..tasks import anneal as anneal_task
from ..tasks import cycle_free, simulate
from ..tasks import scan as scan_task
from ..tasks.analog import SOLVER_KEYWORDS
from ..tasks.cycle_free import CycleFreeOptions
from ..tasks.serialization import (
    MAX_ARRAY_SIZE,
    Summary,
    serialize_attributes,
    serialize_value,
    summarize_parts,
)
from ..tasks.task import ProgressCallback, Task, drop_none
from .networks import AnalogFormatOptions, AnalogNetworkOptions, WeightsArgument
from .options import (
    format_flag,
    make_option,
    make_per_unit_option,
    parse_numbers_or_path,
    parse_per_unit_options,
)
from .output import OutputOptions
from .pipeline import TaskPipeline
from .progress import QuietOption, report_progress

_RANGE_SYNTAX = "a count, FIRST:LAST:COUNT, or comma-separated values"
_MAX_RANGE_LENGTH = 10**6


def run_cycle_free_command(
    weights: WeightsArgument,
    *,
    network_options: AnalogNetworkOptions,
    update: Annotated[
        str | None,
        make_option(
            "Network",
            "Update schedule: parallel (synchronous; default) or sequential (asynchronous).",
        ),
    ] = None,
    file_format: AnalogFormatOptions,
    tol: Annotated[
        float,
        make_option("Solver", "Relative error of the eigenvalues; the verdict does not use it."),
    ] = 1e-6,
    proof: Annotated[
        bool,
        make_option("Solver", "Require a proof, not a probabilistic Lanczos bound.", "--proof"),
    ] = CycleFreeOptions.proof,
    witness: Annotated[
        bool, make_option("Solver", "Search for a cycle if the condition fails.")
    ] = CycleFreeOptions.witness,
    output: OutputOptions,
) -> None:
    """Decide whether a symmetric analog network can cycle.

    For example: ergonet cycle-free weights.csv --gain 3 --alpha 0.5
    """
    from .printing.analog import print_cycle_free_summary

    if update == "flow":
        raise en.InputError("a symmetric flow never cycles; --update takes parallel or sequential")
    kwargs = drop_none({"update": update, "tol": tol, "proof": proof, "witness": witness})
    kwargs |= network_options.parse_solver_kwargs()
    output.check_paths([weights, *kwargs.values()])
    matrix, kwargs = network_options.read_network(
        weights, file_format, kwargs, cycle_free.TASK.defaults, is_distributed=True
    )
    defaults = {"gain": 1.0, "update": CycleFreeOptions.update}
    results = _run_task(cycle_free.TASK, matrix, defaults | kwargs)
    summarize = partial(
        _summarize_results, weights=matrix, cycle_free=cycle_free.summarize_cycle_check
    )
    with output.write_results(results, summarize, print_cycle_free_summary):
        output.save_plot(results)


def run_simulate_command(
    weights: WeightsArgument,
    *,
    network_options: AnalogNetworkOptions,
    update: Annotated[
        str | None,
        make_option(
            "Network",
            "Update schedule: parallel (synchronous; default), sequential (asynchronous), or flow "
            "(continuous time).",
        ),
    ] = None,
    order: Annotated[
        str | None,
        make_option("Network", "Order of sequential updates: cyclic (default) or random."),
    ] = None,
    tau: Annotated[str | None, make_per_unit_option("Time constant τ of the flow")] = None,
    file_format: AnalogFormatOptions,
    starts: Annotated[
        str | None,
        make_option(
            "Solver",
            "Initial states: a number of random states, one comma-separated state, or a file with "
            "one per row.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        make_option(
            "Solver", "Maximum number of steps; by default 10,000, 5,000 in a scan, or 50 per gain."
        ),
    ] = None,
    dt: Annotated[float | None, make_option("Solver", "Time step of the flow.")] = None,
    tol: Annotated[
        float | None,
        make_option("Solver", "Tolerance for detecting a repeated state; by default 1e-10."),
    ] = None,
    scan: Annotated[
        str | None, make_option("Scan", f"Simulate at each of these α: {_RANGE_SYNTAX}.")
    ] = None,
    unit: Annotated[str | None, make_option("Scan", "The unit whose values are recorded.")] = None,
    anneal: Annotated[
        bool, make_option("Annealing", "Search for a low-energy state.", "--anneal")
    ] = False,
    max_cut: Annotated[
        bool, make_option("Annealing", "Search for a large cut of the weighted graph.", "--max-cut")
    ] = False,
    gains: Annotated[
        str | None, make_option("Annealing", f"Gain of each stage: {_RANGE_SYNTAX}.")
    ] = None,
    stride: Annotated[
        float | None,
        make_option("Annealing", "α as a fraction of the largest cycle-free α; by default 0.9."),
    ] = None,
    every: Annotated[
        int | None, make_option("Output", "Number of steps between records of the energy.")
    ] = None,
    keep_states: Annotated[
        bool, make_option("Output", "Also record the states, for --out.", "--keep-states")
    ] = False,
    top: Annotated[int, make_option("Output", "Number of orbits to list.", min=1)] = 8,
    output: OutputOptions,
    quiet: QuietOption = False,
) -> None:
    """Simulate an analog network from many initial states, scan its step size α, or anneal it.

    For example: ergonet simulate weights.csv --gain 3 --starts 20
    """
    import numpy as np

    from .printing.analog import print_simulate_summary

    mode, task = _select_task(scan is not None, anneal, max_cut)
    kwargs = network_options.parse_solver_kwargs() | parse_per_unit_options(tau=tau)
    kwargs |= drop_none(
        {
            "update": update,
            "order": order,
            "steps": steps,
            "dt": dt,
            "tol": tol,
            "unit": unit,
            "every": every,
            "keep_states": True if keep_states else None,
            "max_cut": True if max_cut else None,
            "stride": stride,
            "alphas": None if scan is None else _parse_range("scan", scan, np.linspace),
            "gains": None if gains is None else _parse_range("gains", gains, np.geomspace),
        }
    )
    for keyword in kwargs:
        if keyword not in _map_keywords_to_options(task):
            raise en.InputError(f"{format_flag(keyword)} does not apply to {mode}")

    with en.ranks_of().synchronize_errors():
        initial_states = None if starts is None else _parse_initial_states(starts)
    output.check_paths([weights, initial_states, *kwargs.values()])
    matrix, kwargs = network_options.read_network(
        weights, file_format, kwargs, task.defaults, is_distributed=False
    )
    with en.ranks_of().synchronize_errors():
        if isinstance(initial_states, Path):
            initial_states = en.read_states(initial_states, matrix.names)
    if initial_states is not None:
        kwargs["starts"] = initial_states

    with report_progress(quiet) as progress:
        results = _run_task(task, matrix, kwargs, progress)
    summarize = partial(
        _summarize_results,
        weights=matrix,
        simulation=partial(simulate.summarize_simulation, max_entries=top),
        stability=serialize_attributes,
        scan=scan_task.summarize_scan,
        annealing=serialize_attributes,
    )
    with output.write_results(results, summarize, print_simulate_summary):
        output.save_plot(results)


def _select_task(scan: bool, anneal: bool, max_cut: bool) -> tuple[str, Task]:
    """Return the mode's name, for error messages, and its task."""
    if scan and (anneal or max_cut):
        raise en.InputError("choose one of --scan and annealing")
    if scan:
        return "--scan", scan_task.TASK
    if max_cut:
        return "--max-cut", anneal_task.TASK
    if anneal:
        return "--anneal", anneal_task.TASK
    return "a plain run", simulate.TASK


def _parse_initial_states(text: str) -> Any:
    return int(text) if text.isdecimal() else parse_numbers_or_path("starts", text)


def _parse_range(name: str, text: str, create_grid: Callable[[float, float, int], Any]) -> Any:
    import numpy as np

    try:
        if ":" not in text:
            return int(text) if text.isdecimal() else [float(token) for token in text.split(",")]
        first, last, value_count = text.split(":")
        has_valid_bounds = all(0 < float(bound) < np.inf for bound in (first, last))
        if not has_valid_bounds or not 0 < int(value_count) <= _MAX_RANGE_LENGTH:
            raise ValueError
        return create_grid(float(first), float(last), int(value_count))
    except ValueError:
        raise en.InputError(
            f"--{name} must be a count, FIRST:LAST:COUNT or positive numbers, not {text!r}"
        ) from None


def _map_keywords_to_options(task: Task) -> dict[str, str]:
    """Return the task's option name for each solver keyword; the commands use the keywords."""
    return {SOLVER_KEYWORDS.get(name, name): name for name in task.defaults}


def _run_task(
    task: Task,
    weights: en.Weights,
    kwargs: dict[str, Any],
    progress: ProgressCallback | None = None,
) -> en.Results:
    """Run one task, with `kwargs` named by the solver's keywords. Collective."""
    recorded_options = {keyword: serialize_value(value) for keyword, value in kwargs.items()}
    pipeline = TaskPipeline(recorded_options, weights=weights, progress=progress)
    option_names = _map_keywords_to_options(task)
    options = {option_names[keyword]: value for keyword, value in kwargs.items()}
    compute = pipeline.prepare_task(task, **options)
    compute()
    return pipeline.get_results()


def _summarize_results(
    results: en.Results, weights: en.Weights, **summarizers: Callable[[Any], Summary]
) -> Summary:
    """Return the document that ``--json`` prints."""
    names = list(weights.names) if weights.size <= MAX_ARRAY_SIZE and weights.names else None
    network = {"units": weights.size, "names": names}
    header = {"network": network, "provenance": results.provenance}
    return header | summarize_parts(results, **summarizers)
