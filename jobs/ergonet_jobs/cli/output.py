"""Saving, plotting and printing of a command's results. Every function here is collective."""

import json
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import ergonet as en

from ..overwriting import check_overwrite
from ..tasks.serialization import Summary
from .options import make_option
from .progress import hide_progress_bar

JsonOption = Annotated[bool, make_option("Output", "Print one JSON document.", "--json")]
type Printer = Callable[[Summary, Any], None]
type Summarizer = Callable[[en.Results], Summary]
# The kind of file that each option writes. `Checkpoints` recognises its own files.
_FILE_KINDS = {"out": "results file", "plot": "plot", "export": "matrix file"}


@dataclass(frozen=True)
class OutputOptions:
    """The destinations of a command's results."""

    as_json: JsonOption = False
    out: Annotated[Path | None, make_option("Output", "Save all results in this HDF5 file.")] = None
    plot: Annotated[
        Path | None, make_option("Output", "Plot the results in this file: .png, .pdf or .svg.")
    ] = None

    def check_paths(self, inputs: Iterable[Any], **other_outputs: Path | None) -> None:
        """Raise `InputError` for an output file that cannot or must not be written.

        The paths among `inputs` must not be overwritten. `other_outputs` are keyed by option name.
        """
        world = en.ranks_of()
        input_paths = [path for path in inputs if isinstance(path, Path) and path.exists()]
        option_by_path: dict[Path, str] = {}
        with world.synchronize_errors():
            if self.plot:
                en.plots.check_format(self.plot)
            for name, path in ({"out": self.out, "plot": self.plot} | other_outputs).items():
                if path is None or world.rank > 0:
                    continue
                en.check_writable(path)
                if path.exists() and any(map(path.samefile, input_paths)):
                    raise en.InputError(f"writing {path} would overwrite an input file")
                first_name = option_by_path.setdefault(path.resolve(), name)
                if first_name != name:
                    raise en.InputError(f"--{first_name} and --{name} name the same file")
                if name in _FILE_KINDS:
                    check_overwrite(path, _FILE_KINDS[name])

    @contextmanager
    def write_results(
        self, results: en.Results, summarize: Summarizer, printer: Printer
    ) -> Iterator[None]:
        """Save the results, run the body, and print the results even if either step raises."""
        _record_command(results)
        try:
            if self.out:
                en.save(self.out, results)
            yield
        finally:  # A full disk must not prevent printing, nor a closed pipe prevent saving.
            print_document(summarize(results), self.as_json, printer)

    def save_plot(self, results: en.Results) -> None:
        if self.plot:
            en.plots.save(self.plot, results)


class IncrementalOutput:
    """Saves and prints a command's parts as they finish, so that an interruption loses none.

    `printer` prints those of `all_parts` that its keyword argument ``parts`` names.
    """

    def __init__(
        self,
        options: OutputOptions,
        summarize: Summarizer,
        printer: Callable[..., None],
        all_parts: Collection[str],
    ) -> None:
        self._options = options
        self._summarize = summarize
        self._printer = printer
        self._unprinted_parts = set(all_parts)
        self._saved_results: en.Results | None = None
        self._print_error: en.InputError | None = None

    def write_partial(self, finished_parts: list[str], results: en.Results) -> None:
        """Save and print new parts. Errors are left to `write_final`, so that solving continues."""
        if self._options.out and self._has_unsaved_parts(results):
            _record_command(results)
            results.provenance["partial"] = True
            with suppress(en.InputError):
                en.save(self._options.out, results)
                self._saved_results = results
        parts = self._unprinted_parts & {"network", *finished_parts}
        if parts and not self._options.as_json:
            self._unprinted_parts -= parts
            printer = partial(self._printer, parts=parts)
            try:
                with hide_progress_bar():
                    print_document(self._summarize(results), as_json=False, printer=printer)
            except en.InputError as error:
                self._print_error = error

    @contextmanager
    def write_final(self, results: en.Results) -> Iterator[None]:
        """Like `OutputOptions.write_results`, but print only the remaining parts."""
        printer = partial(self._printer, parts=self._unprinted_parts)
        with self._options.write_results(results, self._summarize, printer):
            yield
        if self._print_error:
            raise self._print_error

    def _has_unsaved_parts(self, results: en.Results) -> bool:
        return any(
            getattr(results, field.name) is not getattr(self._saved_results, field.name, None)
            for field in fields(results)
            if field.name != "provenance"
        )


def _record_command(results: en.Results) -> None:
    results.provenance.update(command=["ergonet", *sys.argv[1:]], ranks=en.ranks_of().size)


def print_document(document: Summary, as_json: bool, printer: Printer) -> None:
    """Print `document` on rank 0, as JSON or with `printer`."""
    from .printing.terminal import create_console

    world = en.ranks_of()
    with world.synchronize_errors():
        try:
            if world.rank == 0 and as_json:
                print(json.dumps(document, allow_nan=False), flush=True)
            elif world.rank == 0:
                printer(document, create_console())
        except OSError as error:
            # Python would fail again when it flushes stdout at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise en.InputError(f"cannot write the output: {error.strerror}") from None
