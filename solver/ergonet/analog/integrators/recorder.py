"""Recording of the energies and states along a batch of trajectories."""

from typing import Any

import numpy as np

from ...arrays import Floats, Integers
from ..network import AnalogNetwork
from .convergence import ConvergenceResult

_MAX_PENDING_ENTRIES = 12_000  # energies are computed in batches, to amortise the call overhead


class TrajectoryRecorder:
    """Fills `energies` if `has_energy`, and `states` if `keep_states`, by row and record."""

    def __init__(
        self,
        network: AnalogNetwork,
        record_steps: Integers,
        initial_states: Floats,
        has_energy: bool,
        keep_states: bool,
    ) -> None:
        self.network = network
        self.record_steps = record_steps
        self.has_energy = has_energy
        self.keep_states = keep_states
        row_count = len(initial_states)
        self.energies = np.empty((row_count, record_steps.size))
        self.states = np.empty((*self.energies.shape, network.unit_count if keep_states else 0))
        self._pending: list[tuple[Any, Floats]] = []
        self._pending_entries = 0
        if row_count:
            first_states = initial_states[:, None].copy()
            self.record_states(np.arange(row_count), record_steps[:1], first_states)

    def record_states(self, rows: Integers, steps: Integers, states: Floats) -> None:
        """Record the `states` of the trajectories `rows` at consecutive record `steps`."""
        offset = self.record_steps.searchsorted(steps[0])
        index = rows, slice(offset, offset + steps.size)
        if self.keep_states:
            self.states[index] = states
        if self.has_energy:
            self._pending.append((index, states))
            self._pending_entries += states.size
            if self._pending_entries > _MAX_PENDING_ENTRIES:
                self._flush_energies()

    def compute_orbit_energies(self, orbits: list[Floats | None]) -> list[Floats | None]:
        """Return the energies of the states of each of `orbits`, or None where there are none."""
        converged = [orbit for orbit in orbits if orbit is not None]
        if not (self.has_energy and converged):
            return [None] * len(orbits)
        offsets = np.cumsum([len(orbit) for orbit in converged])[:-1]
        energies = iter(np.split(self.network.compute_energy(np.vstack(converged)), offsets))
        return [None if orbit is None else next(energies) for orbit in orbits]

    def finalize_records(
        self, result: ConvergenceResult, last_step: int, orbit_energies: list[Floats | None]
    ) -> None:
        """Truncate the records at `last_step`, and extend converged trajectories periodically."""
        if self._pending:
            self._flush_energies()
        record_count = np.searchsorted(self.record_steps, last_step) + 1
        self.record_steps = np.append(self.record_steps[: record_count - 1], last_step)
        self.energies = self.energies[:, :record_count]
        self.states = self.states[:, :record_count]
        for row, (orbit, energies) in enumerate(zip(result.orbits, orbit_energies, strict=True)):
            if orbit is None:
                continue
            offset = np.searchsorted(self.record_steps, result.step_counts[row])
            phases = (self.record_steps[offset:] - result.step_counts[row]) % len(orbit)
            if energies is not None:
                self.energies[row, offset:] = energies[phases]
            if self.keep_states:
                self.states[row, offset:] = orbit[phases]

    def _flush_energies(self) -> None:
        batches = [states.reshape(-1, self.network.unit_count) for _, states in self._pending]
        all_states = batches[0] if len(batches) == 1 else np.vstack(batches)
        energies = self.network.compute_energy(all_states)
        offset = 0
        for (index, states), batch in zip(self._pending, batches, strict=True):
            self.energies[index] = energies[offset : offset + len(batch)].reshape(states.shape[:2])
            offset += len(batch)
        self._pending.clear()
        self._pending_entries = 0
