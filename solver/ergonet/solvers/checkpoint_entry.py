"""The entry of one solve in a checkpoint, keyed by its problem and not by the ranks or device."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..operators.base import AggregableOperator
from .monitor import CheckpointProblem, ProgressMonitor, SolverState


class CheckpointEntry:
    """Loads and saves the state of a solve with `operator` and `options`. Collective.

    It does nothing unless `monitor` has a checkpoint store and `operator` has a fingerprint. The
    key is part of the stored format, so the values and order of `options` must not change.

    Attributes
    ----------
    saved_state
        The state that an earlier run saved, with its vectors on the device, or None.
    """

    def __init__(
        self, monitor: ProgressMonitor, operator: AggregableOperator, *options: Any
    ) -> None:
        self.saved_state: SolverState | None = None
        store = monitor.checkpoint_store
        fingerprint = operator.compute_fingerprint() if store else None
        self._store = None if fingerprint is None else store
        if self._store is None or fingerprint is None:
            return
        key = _compute_key(repr(options), fingerprint)
        network_key = _compute_key("", operator.network.fingerprint())
        self._problem = CheckpointProblem(key, operator.layout, network_key)
        if state := self._store.load_state(self._problem):
            vectors = [operator.layout.xp.asarray(vector) for vector in state.vectors]
            self.saved_state = SolverState(state.numbers, vectors)

    def save_state(self, *vectors: Any, **numbers: Any) -> None:
        """Record the latest state. The vectors are not copied, and must not change."""
        if self._store:
            self._store.save_state(self._problem, SolverState(numbers, vectors))


def _compute_key(prefix: str, values: Iterable[Any]) -> str:
    digest = hashlib.sha256(prefix.encode())
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else f"{value};".encode())
    return digest.hexdigest()
