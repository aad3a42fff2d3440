"""Progress reports of a long computation, and the interface to its checkpoints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..linalg.vector import VectorLayout


@dataclass(frozen=True)
class Progress:
    """The argument of a `progress` callback.

    Attributes
    ----------
    stage
        What is being computed.
    steps
        The number of products with P so far.
    fraction
        An estimate of the completed fraction of the stage, or None.
    """

    stage: str
    steps: int
    fraction: float | None


ProgressCallback = Callable[[Progress], None] | None


@dataclass(frozen=True)
class CheckpointProblem:
    """One iterative solve: a hash of its problem, its vectors' layout and a hash of its network."""

    key: str
    layout: VectorLayout
    network_key: str


@dataclass(frozen=True, eq=False)
class SolverState:
    """What a solve resumes from: values that JSON can hold, and real distributed vectors."""

    numbers: dict[str, Any]
    vectors: Sequence[Any]


class CheckpointStore(ABC):
    """A progress callback that stores the states of solves. Its other methods are collective."""

    @abstractmethod
    def __call__(self, progress: Progress) -> None: ...

    @abstractmethod
    def poll(self) -> None:
        """Write the states if that is due, or raise `Stopped`. Called after each product."""

    @abstractmethod
    def load_state(self, problem: CheckpointProblem) -> SolverState | None:
        """Return the state of `problem` that an earlier run saved, if any."""

    @abstractmethod
    def save_state(self, problem: CheckpointProblem, state: SolverState) -> None:
        """Record the latest `state` of `problem`. Its vectors are not copied."""


class ProgressMonitor:
    """Counts the products with P, and reports each to `callback`."""

    def __init__(self, callback: ProgressCallback, stage: str) -> None:
        self.callback = callback
        self.stage = stage
        self.checkpoint_store = callback if isinstance(callback, CheckpointStore) else None
        self.product_count = 0
        self.fraction: float | None = None

    def create_child_monitor(self) -> ProgressMonitor:
        """Return a monitor for one part of this stage, whose products count here too."""
        child = ProgressMonitor(lambda _: self.record_product(), self.stage)
        child.checkpoint_store = self.checkpoint_store
        return child

    def record_product(self) -> None:
        """Count one product. Collective if there is a checkpoint store."""
        self.product_count += 1
        if self.callback:
            self.callback(Progress(self.stage, self.product_count, self.fraction))
        if self.checkpoint_store and self.checkpoint_store is self.callback:
            self.checkpoint_store.poll()
