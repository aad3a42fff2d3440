"""Iteration of the aggregation cycle to its fixed point, and the estimate of the error.

A small residual proves nothing by itself: a metastable set that is hidden inside an aggregate can
be wrong by any factor and hardly change. So the error is the residual times an amplification. If no
set is strongly metastable, `error_bound` proves a bound on that. Otherwise it is estimated from the
condition number ‖(I − J)⁻¹‖, where J is the cycle's Jacobian. That is sampled with independent
random right-hand sides, until the probability that a hidden set escapes them all is below 1e-8;
docs/methods.md derives the bound. Where it is large, the solution shows how to split aggregates.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from ...arrays import EPSILON, Floats
from ...errors import ConvergenceError
from ...linalg.partition import Partition
from ..checkpoint_entry import CheckpointEntry
from .cycle import AggregationCycle
from .error_bound import bound_amplification, predict_amplification
from .newton import Linearization
from .partitioning import refine_partition

SAFETY_FACTOR = 10.0  # The condition number is only sampled.
_MAX_MISS_PROBABILITY = 1e-8  # That a hidden set passes any of a solve's checks.
_MAX_TRIAL_MISS_PROBABILITY = 0.1  # A weaker trial calls for a finer partition instead.
_TRIAL_RESIDUAL = 3e-5  # Two trials then suffice, unless products with the Jacobian are inexact.
_MAX_SMALL_SIZE = 256  # Among so few states a trial may cancel the true residual.
_MAX_NEWTON_RESIDUAL = 1.0
_NEWTON_MARGIN = 0.4  # A step aims at this fraction of the target residual.
_MIN_NEWTON_RTOL = 1e-6  # Derivatives are less accurate than cycles.
# An inexact derivative caps the condition number that it can reveal. These are far below the cap.
_MAX_REDUCED_PRECISION_CONDITION, _MAX_CONDITION = 30.0, 3000.0
_MAX_STALLED_ITERATIONS = 12  # The residual must halve within this many.
_RELAXATION_COUNT = 4
_DECREASE_THRESHOLD, _MIN_LOG_UPDATE, _MAX_EXTRAPOLATION = -0.1, -2.0, 8.0
_MAX_PRODUCT_COUNT = 20_000
_MAX_REFINEMENT_COUNT = 200

# Maps a normalised, distributed log distribution to the logarithms that must be accurate.
Measure = Callable[[Floats], Floats]


@dataclass(frozen=True)
class IterationState:
    """What earlier iterations established for a partition.

    Attributes
    ----------
    condition_estimate
        The largest sample of ‖(I − J)⁻¹‖.
    is_verified
        Whether the random trials have confirmed it, or `amplification_bound` is proved.
    basis_index
        Which of the operator's `basis_sizes` the Krylov solves require.
    refinement_count
        How often the partition has been refined.
    amplification_bound
        The proved ratio of the error to the residual, if any.
    """

    condition_estimate: float = 1.0
    is_verified: bool = False
    basis_index: int = 0
    refinement_count: int = 0
    amplification_bound: float | None = None


def create_precision_error(error: float, tol: float) -> ConvergenceError:
    """Return the exception for a rounding `error` that is too large for `tol`."""
    return ConvergenceError(
        f"rounding alone may change the stationary distribution by a relative {error:.1g}, too "
        f"much for tol={tol:g}; loosen tol or lower beta, and if the response is not built in, "
        "give the logarithms of both its tails to from_tails"
    )


class Iteration:
    """Iterates `cycle` from `log_iterate`, and refines its partition on stagnation. Collective.

    Attributes
    ----------
    result
        The cycle's result for `log_iterate`.
    residual
        The largest change of a logarithm in that cycle.
    noise
        The part of it that rounding may cause.
    """

    def __init__(
        self,
        cycle: AggregationCycle,
        log_iterate: Floats,
        tol: float,
        state: IterationState,
        checkpoint_entry: CheckpointEntry | None = None,
    ) -> None:
        self.cycle, self.tol, self.checkpoint_entry = cycle, tol, checkpoint_entry
        self.comm, self.layout, self.monitor = cycle.comm, cycle.operator.layout, cycle.monitor
        self.condition_estimate, self.is_verified = state.condition_estimate, state.is_verified
        self.basis_index, self.refinement_count = state.basis_index, state.refinement_count
        self.amplification_bound = state.amplification_bound
        self._may_prove_bound = not (state.is_verified or cycle.arithmetic.is_log)
        self._predicted_bound: float | None = None
        self._extrapolation_factor: Floats | float = 0.0
        self._has_reduced_precision_stalled = False
        self._set_iterate(log_iterate)

    def converge(self) -> float:
        """Return the error, at most half the tolerance, once it is verified."""
        if self.is_verified:
            self._iterate_to_tolerance()
            if self.is_verified and self._is_tolerance_attainable():
                return self._estimate_error()
            self.is_verified, self.amplification_bound = False, None
        while not self.is_verified:
            self.monitor.stage = "stationary distribution"
            self._iterate_to_tolerance()
            self.monitor.stage = "estimating the error"
            if not self._prove_bound():
                displacement = self._estimate_condition()
                if self.condition_estimate >= _MAX_CONDITION or not self._is_tolerance_attainable():
                    self._refine_partition(displacement)
                    continue
                del displacement
            self.is_verified = True
            self._save_state()
            self._iterate_to_tolerance()
        return self._estimate_error()

    def estimate_regularization_error(self, measure: Measure) -> float:
        """Return how much `measure` changes under a larger regularisation of a random shape."""
        log_perturbation = 7 + 6 * self.layout.create_random(seed=1)
        parameters = replace(self.cycle.parameters, log_perturbation=log_perturbation)
        cycle = AggregationCycle(parameters, self.cycle.partition)
        # After a proof, no trial has sampled `condition_estimate`, so it may be far too small.
        state = IterationState(
            self.condition_estimate, is_verified=True, amplification_bound=self.amplification_bound
        )
        perturbed = Iteration(cycle, self.log_iterate, self.tol / 8, state)
        perturbed._iterate_to_tolerance()
        change = measure(self.normalize_iterate()) - measure(perturbed.normalize_iterate())
        # The change includes this iterate's own error, which is already counted.
        return max(0.0, self.comm.max_entry(np.abs(change)) - self._estimate_error())

    def normalize_iterate(self) -> Floats:
        """Return the iterate as log probabilities."""
        return self.log_iterate - self.comm.logsumexp_entries(self.log_iterate)

    @property
    def amplification(self) -> float:
        """The ratio of the error to the residual: proved, about to be proved, or estimated."""
        if self.amplification_bound:
            return self.amplification_bound
        return max(SAFETY_FACTOR * self.condition_estimate, self._predicted_bound or 0.0)

    def _estimate_error(self) -> float:
        return self.amplification * (self.residual + self.noise)

    def _compute_target_residual(self) -> float:
        """Return the residual at which the error is half the tolerance."""
        return self.tol / 2 / self.amplification - self.noise

    def _is_tolerance_attainable(self, amplification: float | None = None) -> bool:
        return self.tol / 2 / (amplification or self.amplification) > 2 * self.noise

    def _predict_bound(self) -> float | None:
        """Return the expected `amplification_bound`, or None to skip the proof."""
        if not self._may_prove_bound or self.residual >= _MAX_NEWTON_RESIDUAL:
            return None
        log_max_flux = self.layout.max(
            np.add, self.result.log_output, self.cycle.log_jump_probability
        )
        bound = predict_amplification(self.result, log_max_flux)
        return bound if self._is_tolerance_attainable(2 * bound) else None

    def _prove_bound(self) -> bool:
        """Return whether `amplification_bound` was proved. Only one attempt is made."""
        if not self._predicted_bound:
            return False
        self._may_prove_bound, self._predicted_bound = False, None
        cycle, result = self.cycle, self.result
        if cycle.partition.count > 1:
            cycle = self._relaxation
            result = replace(result, log_coarse_matrix=np.zeros((1, 1)), log_weights=np.zeros(1))
        linearization = Linearization(
            cycle, result, self._allows_reduced_precision, self.basis_index
        )
        bound = bound_amplification(linearization, self.residual + self.noise)
        if self._is_tolerance_attainable(bound):
            self.amplification_bound = bound
        return self.amplification_bound is not None

    def _iterate_to_tolerance(self) -> None:
        """Iterate until the residual is small enough for the current `amplification`."""
        best_residual, stalled_count = np.inf, 0
        while self.residual > max(self._compute_target_residual(), self.noise):
            if self.residual < best_residual / 2:
                best_residual, stalled_count = self.residual, 0
            if stalled_count >= _MAX_STALLED_ITERATIONS:
                self._refine_partition(self.result.log_output - self.log_iterate)
                best_residual, stalled_count = np.inf, 0
            elif self.residual < _MAX_NEWTON_RESIDUAL and stalled_count == 0:
                if not self._take_newton_step():
                    stalled_count += 1
            else:
                self._take_fixed_point_step()
                stalled_count += 1

    def _take_fixed_point_step(self) -> None:
        if self.monitor.product_count < 4:
            self._set_iterate(self.result.log_output)
            return
        log_iterate = self.layout.map(
            _damp, self.result.log_rescaled_input, self._extrapolate_decreasing_entries()
        )
        # Where mass moves by one unit at a time, the conditional distributions lag behind the
        # aggregates' weights, and a coarse correction in every step makes the two oscillate.
        is_diffusive = self.cycle.operator.cost_model.always_excludes_dominant
        if self.cycle.partition.count > 1 and (is_diffusive or self.refinement_count):
            for _ in range(_RELAXATION_COUNT):
                log_iterate = self.cycle.normalize_flux(log_iterate)
                log_iterate = self.layout.map(
                    _damp, log_iterate, self._relaxation(log_iterate).log_output
                )
        self._set_iterate(log_iterate)

    def _extrapolate_decreasing_entries(self) -> Floats:
        """Return the cycle's log output, over-relaxed where it decreases.

        Overestimated entries converge linearly, whereas one cycle corrects an underestimate. So
        the factor doubles wherever an entry keeps decreasing.
        """
        log_update = self.result.log_output - self.result.log_rescaled_input
        is_decreasing = log_update < _DECREASE_THRESHOLD
        if self.comm.max_entry(log_update) > self.comm.max_entry(-log_update):
            self._extrapolation_factor = 0.0  # The previous extrapolation overshot.
        factor = np.where(is_decreasing, self._extrapolation_factor, 0.0)
        next_factor = np.minimum(2 * factor + 2, _MAX_EXTRAPOLATION)
        self._extrapolation_factor = np.where(is_decreasing, next_factor, 0.0)
        return self.result.log_output + factor * np.maximum(log_update, _MIN_LOG_UPDATE)

    @cached_property
    def _relaxation(self) -> AggregationCycle:
        """The cycle without a coarse correction."""
        return AggregationCycle(self.cycle.parameters, Partition.create_trivial(self.layout))

    def _take_newton_step(self) -> bool:
        """Return whether the step halved the residual."""
        old_residual, log_origin = self.residual, self.result.log_rescaled_input
        linearization = self._linearize()
        uses_tensor_cores = linearization.uses_tensor_cores
        min_rtol = linearization.relative_error / 8 if uses_tensor_cores else _MIN_NEWTON_RTOL
        reduction = max(self._compute_target_residual(), self.noise) / old_residual
        rtol = _NEWTON_MARGIN * reduction
        if reduction <= min_rtol:
            rtol = np.sqrt(rtol)  # Divide the reduction evenly between two steps.
        rtol = max(rtol, min_rtol)
        update = linearization.solve(np.expm1(self.result.log_output - log_origin), rtol)
        self.basis_index = linearization.basis_index
        del linearization
        if update is None:
            self._has_reduced_precision_stalled |= uses_tensor_cores
            return False
        condition_sample = self.layout.max(np.abs, update) / old_residual
        self._set_iterate(self.layout.map(_apply_update, log_origin, update, out=update))
        is_linear = old_residual < 1e-2
        if not is_linear:  # A long step may overstate the condition number.
            condition_sample = min(condition_sample, SAFETY_FACTOR)
        self.condition_estimate = max(self.condition_estimate, condition_sample)
        self._save_state()
        if uses_tensor_cores and is_linear and self.residual > old_residual * max(0.1, 10 * rtol):
            self._has_reduced_precision_stalled = True
        return self.residual < old_residual / 2

    def _estimate_condition(self) -> Floats:
        """Update `condition_estimate` by random trials, and return the last trial's solution."""
        # These allowances sum to the maximum over all the partitions that a solve may check.
        index = self.refinement_count + 1
        allowance = _MAX_MISS_PROBABILITY / (index * (index + 1))
        remaining_count = 3 if self.layout.size <= _MAX_SMALL_SIZE else 2
        miss_probability = 1.0
        while True:
            displacement, trial_miss_probability = self._run_random_trial()
            miss_probability *= trial_miss_probability
            remaining_count -= 1
            has_passed = miss_probability < allowance and remaining_count <= 0
            if has_passed or self.condition_estimate >= _MAX_CONDITION:
                return displacement
            del displacement

    def _run_random_trial(self) -> tuple[Floats, float]:
        """Return the response to a random right-hand side, and a bound on the miss probability."""
        seed = self.monitor.product_count
        rhs = 2 * self.layout.create_random(seed)
        rhs += (self.result.log_output - self.log_iterate) / (self.residual + EPSILON)
        linearization = self._linearize()
        displacement, rounding = linearization.solve_accurately(rhs, _TRIAL_RESIDUAL)
        self.basis_index = linearization.basis_index
        del linearization
        if displacement is None:
            self.condition_estimate = np.inf
            return self._isolate_slow_modes(seed), 0.0
        condition_sample = self.layout.max(np.abs, displacement)
        self.condition_estimate = max(self.condition_estimate, condition_sample)
        # A unit vector's product with a uniform point of [−1, 1]ⁿ has a density below 1/√2.
        miss_probability = np.sqrt(2) * (_TRIAL_RESIDUAL + rounding)
        if miss_probability > _MAX_TRIAL_MISS_PROBABILITY:
            self.condition_estimate = np.inf
        return displacement, miss_probability

    def _isolate_slow_modes(self, seed: int) -> Floats:
        """Return the part of a random perturbation that survives some damped cycles."""
        log_iterate = self.log_iterate + 2e-4 * self.layout.create_random(seed)
        for _ in range(2 * _MAX_STALLED_ITERATIONS):
            log_iterate = 0.2 * log_iterate + 0.8 * self.cycle(log_iterate).log_output
        return log_iterate - self.log_iterate

    @property
    def _allows_reduced_precision(self) -> bool:
        is_well_conditioned = self.condition_estimate < _MAX_REDUCED_PRECISION_CONDITION
        return is_well_conditioned and not self._has_reduced_precision_stalled

    def _linearize(self) -> Linearization:
        return Linearization(
            self.cycle, self.result, self._allows_reduced_precision, self.basis_index
        )

    def _refine_partition(self, indicator: Floats) -> None:
        old_partition = self.cycle.partition
        partition = refine_partition(old_partition, indicator, self.comm)
        self.refinement_count += 1
        self.condition_estimate, self.is_verified = 1.0, False
        self.amplification_bound = self._predicted_bound = None
        if not self._is_tolerance_attainable():
            raise create_precision_error(4 * SAFETY_FACTOR * self.noise, self.tol)
        max_count = self.cycle.operator.cost_model.max_aggregate_count
        if partition.count > max_count or self.refinement_count > _MAX_REFINEMENT_COUNT:
            raise ConvergenceError(
                f"the chain has too many metastable sets: {old_partition.count} aggregates did not "
                f"bring the error within tol={self.tol:g}; lower beta, or use fewer units"
            )
        self.cycle = AggregationCycle(self.cycle.parameters, partition)
        self._set_iterate(self.log_iterate)

    def _save_state(self) -> None:
        if not self.checkpoint_entry:
            return
        state = IterationState(
            float(self.condition_estimate),
            self.is_verified,
            self.basis_index,
            self.refinement_count,
            self.amplification_bound,
        )
        self.checkpoint_entry.save_state(
            self.log_iterate,
            self.cycle.partition.labels,
            aggregate_count=self.cycle.partition.count,
            log_range=self.cycle.parameters.log_range,
            state=asdict(state),
        )

    def _set_iterate(self, log_iterate: Floats) -> None:
        """Normalise `log_iterate`, run a cycle from it, and update `residual` and `noise`."""
        if self.monitor.product_count > _MAX_PRODUCT_COUNT:
            raise ConvergenceError(
                f"the stationary distribution did not converge to tol={self.tol:g} in "
                f"{_MAX_PRODUCT_COUNT} matrix-vector products; loosen tol, or lower beta"
            )
        self.log_iterate = self.cycle.normalize_flux(log_iterate)
        self._save_state()
        self.result = result = self.cycle(self.log_iterate)
        vectors = self.log_iterate, result.log_rescaled_input, result.log_output
        self.residual = self.layout.max(_compute_changes, *vectors)
        self.noise = self.cycle.estimate_rounding_noise(result)
        self._predicted_bound = self._predict_bound()
        goal = self.tol / 100
        progress = np.log(np.clip(self.residual, goal, 1)) / np.log(goal)
        self.monitor.fraction = max(self.monitor.fraction or 0.0, 0.7 * progress)


def _compute_changes(log_input: Floats, log_rescaled: Floats, log_output: Floats) -> Floats:
    changes = np.maximum(np.abs(log_output - log_input), np.abs(log_output - log_rescaled))
    return np.where(np.isnan(changes), np.inf, changes)


def _apply_update(log_origin: Floats, relative_update: Floats) -> Floats:
    return log_origin + np.log(np.clip(1 + relative_update, 1e-3, 1e6))


def _damp(log_input: Floats, log_output: Floats) -> Floats:
    """Return the point four fifths of the way to `log_output`, which damps oscillation.

    Increases are interpolated linearly and decreases logarithmically, so that both can cross many
    orders of magnitude at once.
    """
    change = log_output - log_input
    increase_offsets = np.log(0.8 + 0.2 * np.exp(-np.abs(change)))
    return log_output + np.where(change > 0, increase_offsets, -0.2 * change)
