"""The analog network x' = (1 − α) x + α σ(W x + bias), and its energy."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import InputError
from ..linalg.distributed_matrix import DistributedMatrix
from ..model.labels import align_units
from ..model.validation import parse_per_unit, parse_real_array, parse_update_probabilities
from ..model.weights import parse_weights
from ..runtime.communicator import Communicator
from .activation import Activation, parse_activation
from .validation import MAX_MAGNITUDE, MIN_MAGNITUDE, parse_positive_per_unit

_MIN_COMPILED_UNITS = 20_000  # below this, NumPy finishes before numba has been imported
_CACHE_BLOCK_ENTRIES = 2**14


@dataclass(frozen=True, eq=False)
class AnalogNetwork:
    """The weight matrix and the per-unit parameters, which are replicated on every rank.

    A batch of states has the shape (state count, unit count).
    """

    matrix: DistributedMatrix
    gain: Floats
    alpha: Floats
    bias: Floats
    activation: Activation

    @classmethod
    def from_arguments(
        cls,
        weights: Any,
        gain: Any,
        alpha: Any,
        bias: Any,
        activation: Any,
        symmetrize: bool,
        comm: Communicator,
    ) -> AnalogNetwork:
        """Validate the arguments that `cycle_free` documents, and build the network. Collective."""
        with comm.synchronize_errors():
            weights = parse_weights(weights)
            activation = parse_activation(activation)
            gain = parse_positive_per_unit(gain, "gain", weights.size, weights.names)
            alpha = parse_update_probabilities(alpha, weights.size, weights.names)
            bias = parse_per_unit(bias, "bias", weights.size, weights.names)
            if (gain * alpha).min() < MIN_MAGNITUDE or gain.max() > MAX_MAGNITUDE:
                raise InputError(
                    f"gain times alpha must be between {MIN_MAGNITUDE:g} and {MAX_MAGNITUDE:g}"
                )
        matrix = DistributedMatrix(weights, comm)
        comm.check_same(
            "networks", *matrix.get_fingerprint(), gain, alpha, bias, activation.name, symmetrize
        )
        with np.errstate(over="ignore", invalid="ignore"):
            if max(comm.max_entry(matrix.statistics.row_norms), np.abs(bias).max()) > MAX_MAGNITUDE:
                raise InputError(
                    f"the absolute row sums of weights, and bias, must be at most {MAX_MAGNITUDE:g}"
                )
        return cls(matrix.symmetrize() if symmetrize else matrix, gain, alpha, bias, activation)

    @property
    def unit_count(self) -> int:
        return self.matrix.size

    @property
    def damping(self) -> Floats:
        """c = α/(2 − α), in terms of which Q = W + diag(1/(c · gain))."""
        return self.alpha / (2 - self.alpha)

    @cached_property
    def asymmetry(self) -> str | None:
        """A description of the most asymmetric pair of weights, or None. Collective."""
        return self.matrix.describe_asymmetry()

    @cached_property
    def thread_ranges(self) -> list[tuple[int, int]]:
        """One half-open range of unit indices per thread, all of equal length."""
        bounds = np.linspace(0, self.unit_count, self.matrix.thread_pool.size + 1, dtype=int)
        return list(pairwise(bounds.tolist()))

    def check_symmetric(self, operation: str) -> None:
        """Raise an `InputError` that names `operation` unless W is symmetric. Collective."""
        if self.asymmetry:
            raise InputError(
                f"{operation} requires symmetric weights, but {self.asymmetry}; "
                "symmetrize (--symmetrize) takes the mean of each pair"
            )

    def to_local(self) -> AnalogNetwork:
        """Return a network whose products do not communicate, if this rank stores all of W."""
        return replace(self, matrix=self.matrix.to_local())

    def replace_parameters(self, **scalars: float) -> AnalogNetwork:
        """Return a copy in which all units share the gain, alpha or bias given in `scalars`."""
        arrays: dict[str, Any] = {
            name: parse_per_unit(value, name, self.unit_count) for name, value in scalars.items()
        }
        return replace(self, **arrays)

    def parse_states(self, states: Any, name: str) -> Floats:
        """Return one or several `states` as a batch. Error messages call them `name`."""
        states = align_units(states, name, self.matrix.names or self.unit_count)
        batch = np.atleast_2d(parse_real_array(states, name))
        if batch.ndim != 2 or batch.shape[1] != self.unit_count or not batch.size:
            raise InputError(
                f"{name} must have one value for each of the {self.unit_count} units, "
                f"not the shape {np.shape(states)}"
            )
        is_in_range = (batch >= self.activation.lower_bound) & (batch <= 1)
        if not is_in_range.all():
            raise InputError(
                f"{name} must lie between {self.activation.lower_bound:g} and 1, "
                f"but contains {batch.flat[is_in_range.argmin()]:g}"
            )
        return batch

    def generate_random_states(self, indices: range, seed: int) -> Floats:
        """Return the uniform random states `indices` of `seed`, independently of the rank count."""
        rng = np.random.Generator(np.random.PCG64(seed).advance(indices.start * self.unit_count))
        return rng.uniform(self.activation.lower_bound, 1, (len(indices), self.unit_count))

    def compute_response(self, states: Floats) -> Floats:
        """Return σ(W x + bias) for each row x of `states`."""
        if self.activation.kernel_code is None or self.unit_count < _MIN_COMPILED_UNITS:
            scaled_fields = self.gain * (self.matrix.multiply_batch(states) + self.bias)
            return self.activation.function(scaled_fields)
        from .kernels import activate_batch

        fields = np.ascontiguousarray(self.matrix.multiply_batch(states))
        parameters = self.activation.kernel_code, self.gain, self.bias, self.alpha
        self.matrix.thread_pool.map(
            lambda unit_range, _: activate_batch(parameters, *unit_range, fields),
            self.thread_ranges,
        )
        return fields

    def compute_energy(self, states: Floats) -> Floats:
        """Return L = −½ xᵀWx − bias·x + Σ G(x_i)/gain_i for each row x of `states`.

        L is a Lyapunov function only if W is symmetric.
        """
        fields = self.matrix.multiply_batch(states)
        energies = np.zeros(len(states))
        block_size = self.unit_count
        if block_size > _CACHE_BLOCK_ENTRIES:
            block_size = max(1, _CACHE_BLOCK_ENTRIES // max(len(states), 1))
        for offset in range(0, self.unit_count, block_size):
            block = slice(offset, offset + block_size)
            terms = self.activation.integrate_inverse(states[:, block]) / self.gain[block]
            terms -= states[:, block] * (fields[:, block] / 2 + self.bias[block])
            energies += terms.sum(axis=1)
        return energies
