"""``ergonet memories``: its options, its sequence of tasks and its JSON document."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import ergonet as en

from ..tasks import memories, metastable, passage, recurrence, retrieval
from ..tasks.memories import MemoriesOptions
from ..tasks.metastable import MetastableOptions
from ..tasks.serialization import Summary, summarize_network, summarize_parts
from ..tasks.states import STATE_SET_SYNTAX
from ..tasks.task import ProgressCallback, TaskContext
from . import costs
from .networks import WEIGHTS_HELP, FormatOptions, NetworkOptions, NoDiagonalOption
from .options import make_option
from .output import IncrementalOutput, OutputOptions
from .pipeline import PartialCallback, TaskPipeline
from .progress import RuntimeOptions

PARTS = (*passage.PARTS, *memories.PARTS, "recurrence", "landscape", "retrieval")
_MAX_ENTRIES = 20


def run_memories_command(
    weights: Annotated[
        Path | None,
        typer.Argument(help=f"{WEIGHTS_HELP} By default the Hebbian weights of --patterns."),
    ] = None,
    *,
    patterns: Annotated[
        Path | None,
        make_option("Memories", "Stored patterns, one per row: +--+, ±1 or 0/1, or .npy."),
    ] = None,
    epsilon: Annotated[
        float,
        make_option("Memories", "List the states with an exit probability below ε; 0: absorbing."),
    ] = MemoriesOptions.epsilon,
    probability: Annotated[
        float,
        make_option(
            "Memories", "Compute each pattern's minimum β for this self-transition probability."
        ),
    ] = MemoriesOptions.probability,
    limit: Annotated[
        int | None,
        make_option("Memories", "Maximum number of states to find; by default 100000.", min=1),
    ] = None,
    effort: Annotated[
        float | None,
        make_option("Memories", "Operation limit of the search; by default 3e10, about a minute."),
    ] = None,
    skip: Annotated[
        str,
        make_option(
            "Memories",
            "Comma-separated parts to skip: held, attractors, landscape, reversible, ...",
        ),
    ] = "",
    include: Annotated[
        str, make_option("Memories", "Comma-separated parts to compute even if they take minutes.")
    ] = "",
    sets: Annotated[
        int | None,
        make_option(
            "Dynamics",
            f"Number of metastable sets; by default {MetastableOptions.sets}, unless that would "
            "take minutes.",
            min=1,
        ),
    ] = None,
    flips: Annotated[
        str,
        make_option(
            "Dynamics", "Compute retrieval probabilities from cues at these Hamming distances: 1,2."
        ),
    ] = "",
    start: Annotated[
        str | None, make_option("Dynamics", f"Comma-separated initial states: {STATE_SET_SYNTAX}")
    ] = None,
    target: Annotated[
        str | None, make_option("Dynamics", "Compute the mean first-passage time to these states.")
    ] = None,
    avoid: Annotated[
        str | None,
        make_option(
            "Dynamics", "Compute the probability of reaching --target before these states."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        make_option("Dynamics", "Compute the distribution this many steps after --start.", min=0),
    ] = None,
    network_options: NetworkOptions,
    file_format: FormatOptions,
    no_diagonal: NoDiagonalOption = False,
    top: Annotated[
        int, make_option("Output", "Number of states and attractors to list.", min=1)
    ] = _MAX_ENTRIES,
    output: OutputOptions,
    runtime: RuntimeOptions,
) -> None:
    """Compute a network's stable states, attractors, lifetimes and first-passage times.

    For example: ergonet memories --patterns patterns.txt --beta 4 --flips 1,2
    """
    from .printing.memories import PRINTED_PARTS, print_memories_summary

    if not re.fullmatch(r"( *\d{1,9} *(,|$))*", flips):
        raise en.InputError(f"--flips takes comma-separated integers, not {flips!r}")
    inputs = weights, patterns, *network_options.parse_per_unit_values().values()
    output.check_paths(inputs, checkpoint=runtime.checkpoint)
    if weights and no_diagonal:
        raise en.InputError("--no-diagonal is for Hebbian weights, so give no weights file with it")
    if weights:
        network, stored_patterns = network_options.read_network(weights, file_format, patterns)
    elif patterns:
        file_format.check_unused()
        network, stored_patterns = network_options.build_hebbian_network(patterns, not no_diagonal)
    else:
        raise en.InputError("give a weights file, or --patterns to store by the Hebb rule")

    writer = IncrementalOutput(
        output, partial(summarize_results, max_entries=top), print_memories_summary, PRINTED_PARTS
    )
    with runtime.monitor_progress() as progress:
        results = analyze_memories(
            network,
            stored_patterns,
            epsilon=epsilon,
            probability=probability,
            limit=limit,
            effort=effort,
            skip=skip.split(",") if skip else (),
            include=include.split(",") if include else (),
            kept_attractors=max(top, MemoriesOptions.kept_attractors),
            sets=sets,
            flips=[int(token) for token in re.findall(r"\d+", flips)],
            start=start,
            target=target,
            avoid=avoid,
            steps=steps,
            device=runtime.device,
            progress=progress,
            on_partial=writer.write_partial,
        )
    with writer.write_final(results):
        if output.plot and not results.landscape:
            raise en.Error("nothing was plotted, because the metastable sets were not computed")
        output.save_plot(results)
    runtime.remove_checkpoint()


def analyze_memories(
    network: en.Network,
    patterns: Any = None,
    *,
    skip: Iterable[str] = (),
    include: Iterable[str] = (),
    sets: int | None = None,
    flips: Sequence[int] = (),
    start: str | None = None,
    target: str | None = None,
    avoid: str | None = None,
    steps: int | None = None,
    device: str = MetastableOptions.device,
    comm: Any = None,
    progress: ProgressCallback | None = None,
    on_partial: PartialCallback | None = None,
    **options: Any,
) -> en.Results:
    """Compute the `PARTS`. Collective.

    The error of a part that fails is stored under ``provenance["refused"]``. A part that would take
    minutes fails too, unless `include` names it or another argument requests it. With `sets` None,
    the default number of metastable sets has that time limit. `flips` are the Hamming distances of
    the retrieval cues, and `options` are the `MemoriesOptions`.
    """
    skipped_parts = _parse_part_names("skip", skip)
    included_parts = _parse_part_names("include", include)
    if conflicts := set(skipped_parts) & set(included_parts):
        raise en.InputError(f"{min(conflicts)} is named in both skip and include")
    is_start_missing = start is None and (target is not None or steps is not None)
    is_target_missing = avoid is not None and target is None
    if is_start_missing or is_target_missing:
        raise en.InputError("a target or steps need a start, and a set to avoid needs a target")
    if sets is None and "landscape" in included_parts:
        sets = MetastableOptions.sets

    pipeline = TaskPipeline(
        memories.TASK.defaults | options | {"skip": skipped_parts, "sets": sets},
        skipped_parts=skipped_parts,
        on_partial=on_partial,
        network=network,
        patterns=patterns,
        comm=comm,
        progress=progress,
    )
    memories_context = pipeline.create_context(memories.TASK, **options)
    if flips:
        retrieval_context = pipeline.create_context(retrieval.TASK, cue_flips=flips, device=device)
    recurrence_context = pipeline.create_context(recurrence.TASK, ending_from=start, device=device)
    pipeline.output["memories"] = en.Memories(memories_context.options.probability)

    if start is not None:  # The passage comes first, because its state sets may be invalid.
        _run_passage_parts(
            pipeline, start=start, target=target, avoid=avoid, steps=steps, device=device
        )
    for part in memories.PARTS:
        is_included = part in included_parts
        compute = partial(_compute_memory_part, pipeline, memories_context, part, is_included)
        if part == "least_beta":  # Printed in the patterns' table, so not published separately.
            pipeline.failures.try_part(part, compute)
        elif part != "patterns" or patterns is not None:
            pipeline.run_part(part, compute)
    is_requested = start is not None or "recurrence" in included_parts
    pipeline.run_part(
        "recurrence", partial(_compute_recurrence, pipeline, recurrence_context, is_requested)
    )
    pipeline.run_part("landscape", partial(_compute_landscape, pipeline, sets, device))
    if flips:
        pipeline.run_part(
            "retrieval",
            lambda: pipeline.merge_fields("memories", retrieval.TASK.run(retrieval_context)),
        )
    return pipeline.get_results()


def _parse_part_names(option: str, names: Iterable[str]) -> list[str]:
    parts = sorted({name.strip().lower().replace("-", "_") for name in names})
    if unknown_parts := [name for name in parts if name not in PARTS]:
        raise en.InputError(f"{option} takes {', '.join(PARTS)}, not {unknown_parts[0]!r}")
    return parts


def _run_passage_parts(pipeline: TaskPipeline, **options: Any) -> None:
    """Run the task passage once per part, so that each part is published when it finishes."""
    context = pipeline.create_context(passage.TASK, **options)
    pipeline.output["journey"] = en.Journey(options["start"], options["target"], options["avoid"])

    def compute_part(part: str) -> None:
        failures = replace(context.failures, skipped_parts=set(passage.PARTS) - {part})
        result = passage.TASK.run(replace(context, failures=failures))["journey"]
        pipeline.merge_fields("journey", dict(vars(result)))

    requesting_options = {"committor": "avoid", "passage_time": "target", "later": "steps"}
    for part in passage.PARTS:
        if options[requesting_options[part]] is not None:
            pipeline.run_part(part, partial(compute_part, part))


@contextmanager
def _limit_time(is_requested: bool, option: str) -> Iterator[float]:
    """Yield a solver's `max_seconds`. If it is exceeded, name the `option` that removes it."""
    try:
        yield math.inf if is_requested else costs.MAX_UNREQUESTED_SECONDS
    except en.TimeLimitExceeded as error:
        raise en.TimeLimitExceeded(f"{error}; request it with {option}") from None


def _compute_memory_part(
    pipeline: TaskPipeline, context: TaskContext, part: str, is_requested: bool
) -> None:
    network, option = context.network, f"--include {part}"
    if not is_requested and part in ("ergodic", "reversible", "attractors"):
        seconds = costs.estimate_enumeration_seconds(network, noiseless=part == "attractors")
        costs.check_duration(seconds, option)
    if part == "condition_six":
        with _limit_time(is_requested, option) as max_seconds:
            is_met = en.meets_condition_six(network, max_seconds=max_seconds, comm=context.comm)
        pipeline.merge_fields("memories", {part: is_met})
    else:
        pipeline.merge_fields("memories", memories.PARTS[part](context))


def _compute_recurrence(pipeline: TaskPipeline, context: TaskContext, is_requested: bool) -> None:
    """Compute the recurrent classes' distributions, if the chain is not ergodic."""
    network, option = context.network, "--include recurrence"
    is_ergodic = pipeline.output["memories"].ergodic
    if is_ergodic:
        return
    if not is_requested:
        costs.check_duration(costs.estimate_enumeration_seconds(network), option)
    if is_ergodic is None and en.is_ergodic(network, comm=context.comm):
        return
    if not is_requested:
        classes = en.recurrent_classes(network, comm=context.comm)
        seconds = costs.estimate_class_solve_seconds(network, classes, context.comm)
        costs.check_duration(seconds, option)
    pipeline.output.update(recurrence.TASK.run(context))


def _compute_landscape(pipeline: TaskPipeline, requested_count: int | None, device: str) -> None:
    set_count = MetastableOptions.sets if requested_count is None else requested_count
    context = pipeline.create_context(metastable.TASK, sets=set_count, device=device)
    with _limit_time(requested_count is not None, f"--sets {set_count}") as max_seconds:
        pipeline.output.update(metastable.find_metastable_sets(context, max_seconds))


def summarize_results(results: en.Results, max_entries: int = _MAX_ENTRIES) -> Summary:
    """Return the document that ``--json`` prints."""
    assert results.network is not None and results.memories is not None
    return {
        "network": summarize_network(results.network),
        **memories.summarize_memories(results.network, results.memories, max_entries),
        **summarize_parts(
            results,
            recurrence=partial(recurrence.summarize_recurrence, max_entries=max_entries),
            landscape=metastable.summarize_landscape,
            journey=partial(passage.summarize_passage, max_entries=max_entries),
        ),
    }
