"""``ergonet solve``: its options, its sequence of tasks and its JSON document."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

import ergonet as en

from ..tasks import cycle_free, observables, recurrence, spectrum, stationary
from ..tasks.observables import ObservablesOptions
from ..tasks.option_types import Method, resolve_tolerance
from ..tasks.serialization import (
    Summary,
    serialize_attributes,
    summarize_distribution,
    summarize_network,
    summarize_parts,
    summarize_truncation,
)
from ..tasks.spectrum import SpectrumOptions
from ..tasks.task import ProgressCallback, Task, TaskContext, drop_none
from .costs import check_duration, estimate_truncated_spectrum_seconds
from .networks import FormatOptions, NetworkOptions, WeightsArgument
from .options import make_option
from .output import IncrementalOutput, OutputOptions, print_document
from .pipeline import PartialCallback, TaskPipeline
from .progress import RuntimeOptions

_MAX_ENTRIES = 8
# For more units, the cycle-free check would delay an error message by seconds.
_MAX_FAST_CYCLE_CHECK_UNITS = 1000
# Up to this size no method takes minutes for the spectrum, so it is not planned twice.
_MAX_FAST_SPECTRUM_UNITS = 12
_SPECTRUM_OPTION = f"-k {SpectrumOptions.eigenvalues}"


def run_solve_command(
    weights: WeightsArgument,
    *,
    network_options: NetworkOptions,
    file_format: FormatOptions,
    method: Annotated[
        str, make_option("Solver", f"One of {', '.join(get_args(Method))}.")
    ] = SpectrumOptions.method,
    tol: Annotated[
        float | None,
        make_option(
            "Solver",
            "Relative error of each probability, by default 1e-8; truncated: L1 error, 1e-6.",
        ),
    ] = None,
    eigenvalues: Annotated[
        int | None,
        make_option(
            "Solver",
            "Number of eigenvalues; 0 skips the spectrum. "
            f"By default {SpectrumOptions.eigenvalues}, unless that would take minutes.",
            "-k",
            "--eigenvalues",
            min=0,
        ),
    ] = None,
    ends: Annotated[
        bool,
        make_option("Solver", "Also compute the real gap and the lowest eigenvalue; can be slow."),
    ] = SpectrumOptions.ends,
    plan: Annotated[
        bool, make_option("Solver", "Print the method and its cost; do not solve.", "--plan")
    ] = False,
    seeds: Annotated[
        str | None,
        make_option("Truncation", "States whose basins are retained: ++-+,-+-- or 1101,0100."),
    ] = None,
    memory: Annotated[
        float | None,
        make_option("Truncation", "Memory budget in GB, summed over ranks; by default 2.", min=0),
    ] = None,
    export: Annotated[
        Path | None,
        make_option("Truncation", "Write the truncated matrix: .npz for SciPy, else PETSc binary."),
    ] = None,
    with_observables: Annotated[
        bool,
        make_option(
            "Observables", "Add correlations, entropies and entropy production.", "--observables"
        ),
    ] = False,
    lag: Annotated[
        int | None,
        make_option(
            "Observables",
            f"Lag of the lagged correlations, in steps; by default {ObservablesOptions.lag}.",
            min=0,
        ),
    ] = None,
    patterns: Annotated[
        Path | None, make_option("Observables", "Patterns for the mean overlaps, one per row.")
    ] = None,
    top: Annotated[int, make_option("Output", "Number of states to list.", min=1)] = _MAX_ENTRIES,
    output: OutputOptions,
    runtime: RuntimeOptions,
) -> None:
    """Compute a network's stationary distribution, spectrum and cycle-free verdict.

    For example: ergonet solve weights.csv --beta 3 --out result.h5
    """
    from .printing.solve import PARTS, print_plans, print_solve_summary

    method = method.strip().lower()
    if method != "truncated" and (seeds or memory is not None or export):
        raise en.InputError("--seeds, --memory and --export need --method truncated")
    if (lag is not None or patterns) and not with_observables:
        raise en.InputError("--lag and --patterns need --observables")
    if with_observables and lag is None:
        lag = ObservablesOptions.lag
    inputs = weights, patterns, *network_options.parse_per_unit_values().values()
    output.check_paths(inputs, export=export, checkpoint=runtime.checkpoint)
    network, stored_patterns = network_options.read_network(weights, file_format, patterns)

    if plan:
        plans = _plan_parts(
            network, eigenvalues, method=method, tol=tol, memory=memory, device=runtime.device
        )
        print_document(plans, output.as_json, print_plans)
        if message := plans["stationary"].get("refused"):
            raise en.TooLarge(message)
        return
    writer = IncrementalOutput(
        output, partial(summarize_results, max_entries=top), print_solve_summary, PARTS
    )
    with runtime.monitor_progress() as progress:
        results = solve_network(
            network,
            method=method,
            tol=tol,
            device=runtime.device,
            seeds=seeds,
            memory=memory,
            eigenvalues=eigenvalues,
            ends=ends,
            lag=lag,
            patterns=stored_patterns,
            progress=progress,
            on_partial=writer.write_partial,
        )
    with writer.write_final(results):
        if export and results.truncation:
            en.export_matrix(export, results.truncation)
        # For a non-ergodic chain, the recurrent classes' distributions are the complete result.
        message = results.provenance["refused"].get("stationary")
        if message and not results.recurrence:
            raise en.Error(message)
        output.save_plot(results)
    runtime.remove_checkpoint()


def solve_network(
    network: en.Network,
    *,
    method: str = SpectrumOptions.method,
    tol: float | None = None,
    device: str = SpectrumOptions.device,
    seeds: str | None = None,
    memory: float | None = None,
    eigenvalues: int | None = None,
    ends: bool = SpectrumOptions.ends,
    lag: int | None = None,
    patterns: Any = None,
    comm: Any = None,
    progress: ProgressCallback | None = None,
    on_partial: PartialCallback | None = None,
) -> en.Results:
    """Compute the stationary distribution, the spectrum and the cycle-free verdict. Collective.

    For a non-ergodic chain, computes the distribution of each recurrent class. The error of a part
    that fails is stored under ``provenance["refused"]``, and raised only if no part succeeds.
    `eigenvalues` = 0 skips the spectrum, and so does None if it would take minutes. The observables
    are computed only if `lag` is not None.
    """
    stationary_options = {
        "method": method,
        "tol": resolve_tolerance(tol, method),
        "seeds": seeds,
        "memory": memory,
        "device": device,
    }
    eigenvalue_count = SpectrumOptions.eigenvalues if eigenvalues is None else eigenvalues
    spectrum_options = stationary_options | {"eigenvalues": eigenvalue_count, "ends": ends}
    pipeline = TaskPipeline(
        spectrum_options,
        on_partial=on_partial,
        network=network,
        patterns=patterns,
        comm=comm,
        progress=progress,
    )
    output, errors = pipeline.output, pipeline.failures.errors
    compute_stationary = pipeline.prepare_task(stationary.TASK, **stationary_options)
    if lag is not None:
        run_observables = pipeline.prepare_task(observables.TASK, **stationary_options, lag=lag)

    def compute_observables() -> None:
        if not output.get("stationary"):
            raise en.ConvergenceError(observables.NO_DISTRIBUTION_MESSAGE)
        run_observables()

    def compute_spectrum() -> None:
        context = pipeline.create_context(spectrum.TASK, **spectrum_options)
        if eigenvalues is None:
            check_duration(_estimate_spectrum_seconds(context), _SPECTRUM_OPTION)
        output.update(spectrum.TASK.run(context))

    pipeline.run_part("stationary", compute_stationary)
    if method == "truncated" and errors:  # The other parts would fail with the same error.
        raise errors["stationary"]
    if isinstance(errors.get("stationary"), en.NotErgodic):
        pipeline.run_part("recurrence", pipeline.prepare_task(recurrence.TASK, device=device))
    if lag is not None:
        pipeline.run_part("observables", compute_observables)
    if eigenvalues != 0:
        pipeline.run_part("spectrum", compute_spectrum)

    has_no_results = not any(output.values())
    if has_no_results and network.size > _MAX_FAST_CYCLE_CHECK_UNITS:
        error = errors["stationary"]
        raise type(error)(f"{error}; for the cycle-free verdict alone, use ergonet cycle-free")
    pipeline.run_part("cycle_free", pipeline.prepare_task(cycle_free.TASK))
    has_verdict = "cycle_free" not in errors and output["cycle_free"].verdict != "not applicable"
    if has_no_results and not has_verdict:
        raise errors["stationary"]
    return pipeline.get_results()


def _estimate_spectrum_seconds(context: TaskContext) -> float:
    if truncation := context.get_cached_result("truncation"):
        return estimate_truncated_spectrum_seconds(truncation, context.comm)
    if context.network.size <= _MAX_FAST_SPECTRUM_UNITS:
        return 0.0
    return spectrum.TASK.plan(context).seconds


def _plan_parts(network: en.Network, eigenvalues: int | None, **options: Any) -> Summary:
    """Return the plan of each part of `solve_network`, or the reason why it would not run."""
    plans = {"stationary": _plan_task(stationary.TASK, network, **options)}
    if eigenvalues != 0:
        options |= drop_none({"eigenvalues": eigenvalues})
        plans["spectrum"] = _plan_task(spectrum.TASK, network, **options)
    if eigenvalues is None and options["method"] != "truncated":
        try:
            check_duration(plans["spectrum"].get("seconds", 0), _SPECTRUM_OPTION)
        except en.TimeLimitExceeded as error:
            plans["spectrum"]["skipped"] = str(error)
    return plans


def _plan_task(task: Task, network: en.Network, **options: Any) -> Summary:
    try:
        plan = task.plan(TaskContext(task.options(**options), network))
    except en.TooLarge as error:
        return {"refused": str(error)}
    return serialize_attributes(plan, "method", "device", "states", "memory", "seconds")


def summarize_results(results: en.Results, max_entries: int = _MAX_ENTRIES) -> Summary:
    """Return the document that ``--json`` prints."""
    assert results.network is not None
    parts = summarize_parts(
        results,
        stationary=partial(summarize_distribution, max_entries=max_entries),
        recurrence=partial(recurrence.summarize_recurrence, max_entries=max_entries),
        spectrum=spectrum.summarize_spectrum,
        cycle_free=cycle_free.summarize_cycle_check,
        truncation=partial(summarize_truncation, max_entries=max_entries),
        observables=observables.summarize_observables,
    )
    return {"network": summarize_network(results.network), **parts}
