"""The entropy, the entropy rate and the entropy production, each with its absolute error.

The first two are sums of non-negative terms. The logarithm of a probability near 1 is computed from
its complement, because at low noise that term is as large as the others.

The entropy production is σ = Σ π(y) P(y, y') ln(P(y, y')/P(y', y)). If the fluxes a = π(y) P(y, y')
and b = π(y') P(y', y) can be enumerated, it is the sum over pairs of (a − b) ln(a/b) ≥ 0. Otherwise
its terms cancel, and the error estimate includes that.
"""

import math
from functools import partial

import numpy as np

from ...arrays import EPSILON, Floats, compute_log, move_like
from ...linalg.arithmetic import DOUBLE_PRECISION
from ...linalg.partition import Partition
from ...model.closed_form import find_closed_form_obstacle
from ...model.states import decode_spins, iterate_batches
from ...model.transitions import build_log_submatrix, compute_log_flips
from ...operators.base import Operator
from ...runtime.communicator import Communicator
from ..monitor import ProgressMonitor
from .expectations import (
    UNRESOLVED_MASS,
    Estimate,
    ExpectationEvaluator,
    StateBatch,
    StateEvaluator,
)
from .tagged_unit import (
    SparseTransitionMatrix,
    TaggedUnitChain,
    iterate_tagged_chains,
    requires_sparse_matrix,
)

_LOG_ZERO = -1e300  # A finite substitute for ln 0, whose product with 0 is 0.
_MIN_FLUX = UNRESOLVED_MASS / 1e20
_SUFFICIENT_RELATIVE_ERROR = 1e-9  # No second formula for σ is tried below this.
_ENTROPY_BATCH_SIZE, _GPU_ENTROPY_BATCH_SIZE = 2**16, 2**24

# The trapezoidal rule for ∫ dt/t in t = exp(u − e^−u): within 1e-15 for decay rates in [1e-17, 1].
_GRID_SPACING = 0.25
_GRID = np.arange(-3.75, 43, _GRID_SPACING)
_QUADRATURE_NODES = np.exp(_GRID - np.exp(-_GRID))
_QUADRATURE_WEIGHTS = _GRID_SPACING * (1 + np.exp(-_GRID))


def compute_entropy(evaluator: ExpectationEvaluator) -> Estimate:
    """Return −Σ π ln π."""
    probabilities = evaluator.device_probabilities
    mode = int(probabilities.argmax())
    batch_size = _ENTROPY_BATCH_SIZE if evaluator.xp is np else _GPU_ENTROPY_BATCH_SIZE
    entropy = 0.0
    for offset in range(0, probabilities.size, batch_size):
        indices = offset + np.flatnonzero(probabilities[offset : offset + batch_size])
        indices = indices[indices != mode]
        entropy -= float(probabilities[indices] @ evaluator.get_log_state_probabilities(indices))
    log_mode = evaluator.get_log_state_probabilities(np.array([mode]))[0]
    if log_mode > -0.5:  # The mode is then a single unlumped state.
        log_mode = np.log1p(-float(probabilities[:mode].sum() + probabilities[mode + 1 :].sum()))
    entropy -= evaluator.probabilities[mode] * log_mode
    # Fannes's inequality, for an error in L1.
    max_magnitude = evaluator.network.size + 1 + abs(math.log(evaluator.error + 1e-300))
    error = evaluator.estimate_error(entropy, max_magnitude)
    return float(entropy) + 0.0, error  # Adding 0 removes −0.


def compute_entropy_rate(evaluators: list[ExpectationEvaluator]) -> Estimate:
    """Return −Σ π(y) P(y, y') ln P(y, y'), given the evaluators of all independent components."""
    unit_count = sum(evaluator.network.size for evaluator in evaluators)
    if evaluators[0].network.schedule.is_synchronous or unit_count == 1:
        rate = sum(evaluator.sum_over_batches(_sum_synchronous_entropy) for evaluator in evaluators)
    elif len(evaluators) == 1:
        rate = evaluators[0].sum_over_batches(partial(_sum_sequential_entropy, evaluators[0]))
    else:
        rate = sum(e.sum_over_batches(partial(_sum_flip_entropy, e)) for e in evaluators)
        rate += _compute_self_transition_entropy(evaluators, unit_count)
    error = max(evaluator.estimate_error(rate, unit_count) for evaluator in evaluators)
    return float(rate) + 0.0, error


def compute_production_locally(evaluator: ExpectationEvaluator) -> Estimate | None:
    """Return σ for one component, or None if that requires an operator. Not collective."""
    network = evaluator.network
    if find_closed_form_obstacle(network) is None:
        return 0.0, 0.0
    if not network.response.positive and _has_one_way_transition(evaluator):
        return math.inf, 0.0
    if network.schedule.is_single_unit:
        return _compute_sequential_production(evaluator)
    estimates = []
    if network.response.tanh_rate and (network.alpha == 1).all():
        value, error = _compute_tanh_production(evaluator, network.response.tanh_rate)
        if error < _SUFFICIENT_RELATIVE_ERROR * value:
            return value, error
        estimates.append((value, error))
    if isinstance(evaluator, StateEvaluator) and evaluator.has_small_closed_support:
        estimates.append(_compute_dense_production(evaluator))
    return min(estimates, key=lambda estimate: estimate[1], default=None)


def compute_production_by_products(
    evaluator: ExpectationEvaluator, comm: Communicator, monitor: ProgressMonitor
) -> Estimate:
    """Return σ for one component with synchronous updates. Collective.

    ln P(y', y) is a sum over the units of a term in y_i and y'. So each unit requires only the
    products of P with the restrictions of π to y_i = −1 and to y_i = +1.
    """
    if isinstance(evaluator, StateEvaluator) and requires_sparse_matrix(evaluator):
        return _compute_sparse_production(evaluator, comm)
    forward_rate = reverse_rate = 0.0
    for label, chain in enumerate(iterate_tagged_chains(evaluator, comm)):
        class_size = evaluator.class_sizes[label]
        log_flip, log_stay = _refine_complement(chain.log_flip, chain.log_stay)
        entropies = _compute_entropy_terms(log_flip) + _compute_entropy_terms(log_stay)
        forward_rate += class_size * float(chain.distribution @ entropies[chain.configurations])
        for spin, inflows in zip((-1, 1), _advance_restrictions(chain), strict=True):
            log_reverse = np.where(chain.spins == spin, log_stay, log_flip)
            # An impossible reverse has no inflow, or σ would have been found to be infinite.
            log_reverse = np.where(log_reverse > -np.inf, log_reverse, 0)
            reverse_rate -= class_size * float(inflows @ log_reverse[chain.configurations])
        monitor.fraction = (label + 1) / evaluator.class_sizes.size
        monitor.record_product()
    forward_rate, reverse_rate = comm.sum(np.array([forward_rate, reverse_rate]))
    error = evaluator.estimate_error(reverse_rate + forward_rate, evaluator.log_range)
    return float(reverse_rate - forward_rate), error


def _compute_entropy_terms(log_probabilities: Floats) -> Floats:
    """Return −p ln p."""
    return -np.exp(log_probabilities) * np.maximum(log_probabilities, _LOG_ZERO)


def _sum_synchronous_entropy(batch: StateBatch) -> Floats:
    log_minority = np.minimum(*batch.compute_log_flips())
    minority = np.exp(log_minority)
    majority_terms = (1 - minority) * np.log1p(-minority)
    entropies = -minority * np.maximum(log_minority, _LOG_ZERO) - majority_terms
    return batch.probabilities @ batch.sum_over_units(entropies)


def _sum_sequential_entropy(evaluator: ExpectationEvaluator, batch: StateBatch) -> Floats:
    selection_probability = evaluator.selection_probability
    log_flip, log_stay = batch.compute_log_flips()
    exits = selection_probability * batch.sum_over_units(np.exp(log_flip))
    stays = selection_probability * batch.sum_over_units(np.exp(log_stay))
    log_stays = np.where(exits < 0.5, np.log1p(-np.minimum(exits, 0.5)), compute_log(stays))
    flip_entropies = batch.sum_over_units(
        _compute_entropy_terms(log_flip + np.log(selection_probability))
    )
    return batch.probabilities @ (flip_entropies + _compute_entropy_terms(log_stays))


def _sum_flip_entropy(evaluator: ExpectationEvaluator, batch: StateBatch) -> Floats:
    log_transitions = batch.compute_log_flips()[0] + np.log(evaluator.selection_probability)
    return batch.probabilities @ batch.sum_over_units(_compute_entropy_terms(log_transitions))


def _compute_self_transition_entropy(
    evaluators: list[ExpectationEvaluator], unit_count: int
) -> float:
    """Return the mean of −h ln h, where h is the probability that no unit of any component flips.

    h is a sum of independent terms, and −h ln h = ∫ h (e^−th − e^−t) dt/t. So the means of the
    Laplace transform e^−th, of its excess over e^−t, and of h times each, follow by a recurrence
    over the components. Names with the prefix h are those of the products with h.
    """
    transform = np.ones(_QUADRATURE_NODES.size)
    h_transform, excess, h_excess = np.zeros((3, _QUADRATURE_NODES.size))
    for evaluator in evaluators:
        unit_fraction = evaluator.network.size / unit_count
        means = evaluator.sum_over_batches(partial(_sum_transforms, evaluator, unit_fraction))
        new_transform, new_h_transform, new_excess, new_h_excess, new_h = means
        baseline = np.exp(-_QUADRATURE_NODES * unit_fraction)
        carried_h_excess = baseline * (h_excess + excess * new_h)
        h_excess = h_transform * new_excess + transform * new_h_excess + carried_h_excess
        excess = transform * new_excess + baseline * excess
        h_transform = h_transform * new_transform + transform * new_h_transform
        transform = transform * new_transform
    return float(_QUADRATURE_WEIGHTS @ h_excess)


def _sum_transforms(
    evaluator: ExpectationEvaluator, unit_fraction: float, batch: StateBatch
) -> Floats:
    """Return one component's terms of the recurrence in `_compute_self_transition_entropy`."""
    flips = np.exp(batch.compute_log_flips()[0])
    exits = evaluator.selection_probability * batch.sum_over_units(flips)
    stays = np.maximum(unit_fraction - exits, 0)
    nodes = move_like(_QUADRATURE_NODES, stays)
    transform = np.exp(-stays[:, None] * nodes)
    excess = -transform * np.expm1(-exits[:, None] * nodes)
    weights = np.vstack([batch.probabilities, batch.probabilities * stays])
    mean_stays = np.ones_like(nodes) * weights[1].sum()
    return np.vstack([weights @ transform, weights @ excess, mean_stays])


def _has_one_way_transition(evaluator: ExpectationEvaluator) -> bool:
    """Test which transitions are possible, because the probability of one may underflow."""
    if not isinstance(evaluator, StateEvaluator):  # Counts are used only with full support.
        return False
    from ...model.recurrence import has_one_way_transition

    states = evaluator.get_states(np.flatnonzero(evaluator.probabilities))
    return has_one_way_transition(evaluator.network, states, is_closed=not evaluator.is_truncated)


def _advance_restrictions(chain: TaggedUnitChain) -> list[Floats]:
    """Return x·P for the restriction x of π to each tagged spin, without subtraction."""
    operator, up_mask = chain.operator, (chain.spins > 0)[chain.configurations]
    assert isinstance(operator, Operator)
    if operator.cost_model.has_cheap_coarse_matrix:
        return [operator.rmatvec(chain.distribution * mask) for mask in (~up_mask, up_mask)]
    # Other operators compute both for the cost of one product.
    partition = Partition(up_mask.astype(np.int64), 2)
    result = operator.prepare_partitioned_product(partition, DOUBLE_PRECISION)(chain.distribution)
    return [result.combine_blocks(weights) for weights in np.eye(2)]


def _refine_complement(log_flip: Floats, log_stay: Floats) -> tuple[Floats, Floats]:
    """Recompute the larger logarithm, which has only a small absolute error if α < 1."""
    log_majority = np.log1p(-np.exp(np.minimum(log_flip, log_stay)))
    flip_mask = log_flip > log_stay
    return np.where(flip_mask, log_majority, log_flip), np.where(flip_mask, log_stay, log_majority)


def _compute_tanh_production(evaluator: ExpectationEvaluator, tanh_rate: float) -> Estimate:
    """Return σ = Σ (J_ij − J_ji) ⟨(y'_i − y_i) y_j⟩ for tanh and α = 1; J = `tanh_rate`·βW."""

    def compute_terms(batch: StateBatch) -> Floats:
        magnitudes = 2 * np.exp(batch.compute_log_flips()[0])  # The means of |y'_i − y_i|.
        changes = batch.sum_by_class(-magnitudes * batch.spins).T * batch.probabilities
        moments = changes @ batch.sum_by_class(batch.spins)
        return np.vstack([moments, batch.probabilities @ batch.sum_by_class(magnitudes)])

    sums, class_sizes = evaluator.sum_over_batches(compute_terms), evaluator.class_sizes
    moments, mean_magnitudes = sums[:-1], sums[-1]
    couplings = tanh_rate * evaluator.couplings
    asymmetry, currents = couplings - couplings.T, moments - moments.T
    row_norms = np.abs(asymmetry) @ class_sizes
    coupling_errors = 2 * EPSILON * np.abs(couplings) + evaluator.perturbation_bound / class_sizes
    max_magnitude = 2 * float(row_norms @ class_sizes)
    error = evaluator.estimate_error(row_norms @ mean_magnitudes, max_magnitude)
    error += (coupling_errors * np.abs(currents)).sum()
    return float((asymmetry * currents).sum() / 2), float(error)


def _compute_dense_production(evaluator: StateEvaluator) -> Estimate:
    indices = np.flatnonzero(evaluator.probabilities)
    log_matrix = build_log_submatrix(evaluator.network, evaluator.get_states(indices))
    log_fluxes = evaluator.get_log_state_probabilities(indices)[:, None] + log_matrix
    np.fill_diagonal(log_fluxes, -np.inf)
    value, error = _sum_flux_imbalances(evaluator, np.exp(log_fluxes), log_fluxes, log_fluxes.T)
    return float(value), float(error) + evaluator.estimate_error(value, evaluator.log_range)


def _compute_sequential_production(evaluator: ExpectationEvaluator) -> Estimate:
    selection_probability = evaluator.selection_probability

    def sum_log_ratios(batch: StateBatch) -> Floats:
        log_flip = batch.compute_log_flips()[0]
        log_reverse = evaluator.compute_log_reverse_flips(batch)
        log_ratios = np.maximum(log_flip, _LOG_ZERO) - np.maximum(log_reverse, _LOG_ZERO)
        terms = selection_probability * np.exp(log_flip) * log_ratios
        terms[(log_flip > -np.inf) & (log_reverse == -np.inf)] = np.inf
        state_sums = [batch.sum_over_units(terms), batch.sum_over_units(abs(terms))]
        return np.array(state_sums) @ batch.probabilities

    def sum_imbalances(batch: StateBatch) -> Floats:
        log_flip = batch.compute_log_flips()[0]
        fluxes = (
            selection_probability
            * batch.probabilities[:, None]
            * batch.group_sizes
            * np.exp(log_flip)
        )
        log_forward = evaluator.get_log_state_probabilities(batch.indices)[:, None] + log_flip
        log_targets = evaluator.get_log_flipped_probabilities(batch)
        log_reverse = log_targets + evaluator.compute_log_reverse_flips(batch)
        return _sum_flux_imbalances(evaluator, fluxes, log_forward, log_reverse)

    if evaluator.is_truncated:  # The logarithms of small probabilities are not accurate.
        value, magnitude = evaluator.sum_over_batches(sum_log_ratios)
        return float(value), evaluator.estimate_error(magnitude, evaluator.log_range)
    value, error = evaluator.sum_over_batches(sum_imbalances)
    return float(value), float(error) + evaluator.estimate_error(value, evaluator.log_range)


def _sum_flux_imbalances(
    evaluator: ExpectationEvaluator, fluxes: Floats, log_forward: Floats, log_reverse: Floats
) -> Floats:
    """Return Σ (a − b) ln(a/b) and its error. Each pair is counted at its larger flux, a.

    `log_forward` and `log_reverse` are ln a and ln b up to a common term. A b of 0 has underflowed.
    """
    mask = (log_forward >= log_reverse) & (log_reverse > -np.inf) & (fluxes > _MIN_FLUX)
    log_forward = log_forward[mask]
    log_ratios = log_forward - log_reverse[mask]
    log_ratio_errors = 2 * evaluator.relative_error + 8 * EPSILON * np.abs(log_forward)
    errors = log_ratio_errors * (2 * np.minimum(log_ratios, 1) + log_ratio_errors)
    return np.vstack([-np.expm1(-log_ratios) * log_ratios, errors]) @ fluxes[mask]


def _compute_sparse_production(evaluator: StateEvaluator, comm: Communicator) -> Estimate:
    network, matrix = evaluator.network, SparseTransitionMatrix(evaluator, comm)
    entries = matrix.rows.tocsc().tocoo()  # In column order, a batch has few distinct targets.
    sources = matrix.layout.get_local_entries(matrix.states)
    sums = np.zeros(2)
    with comm.synchronize_errors():
        for batch_slice, _ in iterate_batches(range(entries.nnz)):
            rows, probabilities = entries.row[batch_slice], entries.data[batch_slice]
            columns = entries.col[batch_slice]
            targets, inverse = np.unique(matrix.states[columns], return_inverse=True)
            log_flip, log_stay = compute_log_flips(network, targets)
            is_flipped = decode_spins(sources[rows] ^ targets[inverse], network.size) > 0
            log_reverse = np.where(is_flipped, log_flip[inverse], log_stay[inverse]).sum(axis=1)
            mask = is_flipped.any(axis=1) & (probabilities > 0)
            fluxes = matrix.distribution[rows] * probabilities
            terms = fluxes[mask] * (np.log(probabilities[mask]) - log_reverse[mask])
            sums += terms.sum(), np.abs(terms).sum()
    value, magnitude = comm.sum(sums)
    error = evaluator.estimate_error(magnitude, evaluator.log_range)
    return float(value), error + matrix.leakage * evaluator.log_range
