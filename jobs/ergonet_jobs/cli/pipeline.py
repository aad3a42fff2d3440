"""The sequence of tasks that a command runs on one network."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import ergonet as en

from ..tasks.task import (
    PartialFailures,
    Task,
    TaskContext,
    TaskOutput,
    drop_none,
    select_result_fields,
)

type PartialCallback = Callable[[list[str], en.Results], None]


class TaskPipeline:
    """Collects the output of several tasks. A part that fails is omitted, and its error recorded.

    `recorded_options` are stored in the provenance. The collective `on_partial` is called between
    parts with the names of the finished parts and their results. `inputs` are the fields of the
    `TaskContext` that all tasks share.
    """

    def __init__(
        self,
        recorded_options: dict[str, Any],
        *,
        skipped_parts: Collection[str] = (),
        on_partial: PartialCallback | None = None,
        **inputs: Any,
    ) -> None:
        self.output: TaskOutput = {}
        self.failures = PartialFailures(allow_partial=True, skipped_parts=skipped_parts)
        self._recorded_options = recorded_options
        self._on_partial = on_partial
        self._finished_parts: list[str] = []
        self._context = TaskContext(
            **inputs, get_cached_result=self.output.get, failures=self.failures
        )

    def create_context(self, task: Task, **options: Any) -> TaskContext:
        """Return the validated input of a task."""
        context = replace(self._context, options=task.options(**options))
        task.check(context)
        return context

    def prepare_task(self, task: Task, **options: Any) -> Callable[[], None]:
        """Validate a task now, and return a collective function that runs it into `output`."""
        context = self.create_context(task, **options)
        return lambda: self.output.update(task.run(context))

    def run_part(self, part: str, compute: Callable[[], object]) -> None:
        """Publish the finished parts, then compute the next unless it is skipped. Collective."""
        if part in self.failures.skipped_parts:
            return
        # Failures alone are not published, because the command may yet end in a one-line error.
        successful_parts = set(self._finished_parts) - self.failures.errors.keys()
        if self._on_partial and successful_parts:
            self._on_partial(self._finished_parts, self.get_results())
        self.failures.try_part(part, compute)
        self._finished_parts.append(part)

    def merge_fields(self, name: str, fields: TaskOutput) -> None:
        """Update the result ``output[name]`` with those `fields` that are not None."""
        if changes := drop_none(fields):
            self.output[name] = replace(self.output[name], **changes)

    def get_results(self) -> en.Results:
        """Return the results so far, with the errors under ``provenance["refused"]``."""
        provenance = {"options": self._recorded_options, "refused": self.failures.messages}
        result_fields = select_result_fields(self.output)
        return en.Results(self._context.network, provenance=provenance, **result_fields)
