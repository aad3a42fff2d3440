"""The initial states of a batch of trajectories, distributed over the ranks."""

from numbers import Integral
from typing import Any

import numpy as np

from ..arrays import Floats
from ..model.validation import parse_integer
from ..runtime.communicator import Communicator
from ..runtime.memory import check_memory
from .network import AnalogNetwork

_MAX_BROADCAST_ENTRIES = 2**30


class InitialStates:
    """The option `starts`: a count of random states from `seed`, or explicit states. Collective.

    The trajectories are divided among `batch_comm`, and this rank owns `local_indices`. If W is
    distributed by rows, every product is collective, so each rank owns all trajectories.
    """

    def __init__(self, network: AnalogNetwork, starts: Any, seed: int) -> None:
        self.network = network
        self.seed = seed
        self.comm = network.matrix.comm
        self.explicit_states: Floats | None = None
        with self.comm.synchronize_errors():
            if isinstance(starts, Integral):
                self.trajectory_count = parse_integer(starts, "starts", 1)
            else:
                self.explicit_states = network.parse_states(starts, "a start")
                self.trajectory_count = len(self.explicit_states)
        self.comm.check_same("starts", self.trajectory_count, self.explicit_states)
        self.batch_comm = Communicator() if network.matrix.replicated is None else self.comm
        self.local_indices = self.batch_comm.get_ownership_range(self.trajectory_count)

    def check_memory(self, extra_floats: float) -> None:
        """Raise `TooLarge` unless the states and `extra_floats` per trajectory fit. Collective."""
        state_copies = 7 / self.batch_comm.size
        if self.batch_comm.size > 1:
            state_copies += 3
        floats_per_trajectory = state_copies * self.network.unit_count + extra_floats + 50
        hint = "reduce starts, steps or the number of records"
        required_bytes = 8 * self.trajectory_count * floats_per_trajectory
        check_memory(self.comm, required_bytes, "the simulation", hint)

    def create_states(self, indices: range) -> Floats:
        """Return a new array of the initial states with these `indices`."""
        if self.explicit_states is None:
            return self.network.generate_random_states(indices, self.seed)
        return self.explicit_states[indices.start : indices.stop].copy()

    def allgather_rows(self, local_rows: Any) -> Any:
        """Return one row per trajectory, from each rank's `local_rows`. Collective."""
        comm = self.batch_comm
        if comm.size == 1:
            return local_rows
        global_rows = np.empty((self.trajectory_count, *local_rows.shape[1:]), local_rows.dtype)
        for rank in range(comm.size):
            indices = comm.get_ownership_range(self.trajectory_count, rank)
            block = global_rows[indices.start : indices.stop]
            if rank == comm.rank:
                block[:] = local_rows
            message_count = block.size // _MAX_BROADCAST_ENTRIES + 1
            for message in np.array_split(block.reshape(-1), message_count):
                comm.comm.Bcast(message, rank)
        return global_rows
