"""The covariance of the ±1 units y_i(t + lag) and y_j(t), within one connected component.

Spins are centred before they are multiplied, using the probability of the opposite spin instead of
1 − p. So the variance of an almost constant unit has a small relative error.
"""

import numpy as np

from ...arrays import EPSILON, Floats
from ...model.states import decode_spins
from ...model.transitions import build_log_submatrix, compute_log_flips
from ...runtime.communicator import Communicator
from ..monitor import ProgressMonitor
from .expectations import ExpectationEvaluator, StateBatch, StateEvaluator
from .tagged_unit import iterate_tagged_chains


def compute_covariance_locally(
    evaluator: ExpectationEvaluator, lag: int
) -> tuple[Floats, float] | None:
    """Return the matrix and its absolute error, or None if they require an operator."""
    if lag < 2:
        return _compute_by_expectation(evaluator, lag), _estimate_error(evaluator, lag)
    if isinstance(evaluator, StateEvaluator) and evaluator.has_small_closed_support:
        return _compute_by_dense_powers(evaluator, lag), _estimate_error(evaluator, lag)
    return None


def compute_covariance_by_products(
    evaluator: ExpectationEvaluator, lag: int, comm: Communicator, monitor: ProgressMonitor
) -> tuple[Floats, float]:
    """Return the matrix and its absolute error, by `lag` − 1 products per class. Collective."""
    centred_down, centred_up = _compute_centred_spins(evaluator)
    class_count = centred_up.size
    rows = np.empty((class_count, class_count + 1))
    leakage = 0.0
    for label, chain in enumerate(iterate_tagged_chains(evaluator, comm)):
        centred = np.where(chain.spins > 0, centred_up[label], centred_down[label])
        means = _advance_means(evaluator, centred, chain.spins, chain.log_flip)
        means = means[chain.configurations]
        for step in range(lag - 1):
            means = chain.operator.matvec(means)
            monitor.fraction = (label + (step + 1) / (lag - 1)) / class_count
            monitor.record_product()
        down_sums, up_sums = chain.compute_marginals(chain.distribution * means)
        columns = [*range(class_count), label]
        rows[label] = down_sums * centred_down[columns] + up_sums * centred_up[columns]
        leakage = chain.leakage
    matrix = _expand_to_units(evaluator, rows[:, :-1], rows[:, -1])
    return matrix, _estimate_error(evaluator, lag) + 4 * lag * leakage


def _compute_by_expectation(evaluator: ExpectationEvaluator, lag: int) -> Floats:
    """Return the matrix at `lag` 0 or 1, which requires no matrix-vector product."""
    centred_down, centred_up = map(evaluator.xp.asarray, _compute_centred_spins(evaluator))

    def compute_terms(batch: StateBatch) -> Floats:
        lagged = centred = np.where(batch.spins > 0, centred_up, centred_down)
        if lag:
            lagged = _advance_means(evaluator, centred, batch.spins, batch.compute_log_flips()[0])
        pairs = (batch.sum_by_class(lagged).T * batch.probabilities) @ batch.sum_by_class(centred)
        return np.vstack([pairs, batch.probabilities @ batch.sum_by_class(lagged * centred)])

    sums, class_sizes = evaluator.sum_over_batches(compute_terms), evaluator.class_sizes
    pair_sums, diagonal_sums = sums[:-1], sums[-1]
    pair_counts = np.maximum(np.outer(class_sizes, class_sizes) - np.diag(class_sizes), 1)
    off_diagonal = (pair_sums - np.diag(diagonal_sums)) / pair_counts
    if not lag:
        off_diagonal = (off_diagonal + off_diagonal.T) / 2
    return _expand_to_units(evaluator, off_diagonal, diagonal_sums / class_sizes)


def _compute_by_dense_powers(evaluator: StateEvaluator, lag: int) -> Floats:
    network, indices = evaluator.network, np.flatnonzero(evaluator.probabilities)
    states = evaluator.get_states(indices)
    spins = decode_spins(states, network.size)
    centred_down, centred_up = _compute_centred_spins(evaluator)
    centred = np.where(spins > 0, centred_up, centred_down)
    means = _advance_means(evaluator, centred, spins, compute_log_flips(network, states)[0])
    power, exponent = np.exp(build_log_submatrix(network, states)), lag - 1
    while exponent * network.size > 2 * states.size:  # Squaring is then cheaper than products.
        if exponent % 2:
            means = power @ means
        power = power @ power
        power /= power.sum(axis=1, keepdims=True)  # Squaring would amplify errors in the row sums.
        exponent //= 2
    for _ in range(exponent):
        means = power @ means
    return (means.T * evaluator.probabilities[indices]) @ centred


def _compute_centred_spins(evaluator: ExpectationEvaluator) -> tuple[Floats, Floats]:
    """Return −1 and +1 minus the mean, for the representative of each class."""
    down, up = evaluator.distribution.compute_marginals()[:, evaluator.representatives]
    return -2 * up, 2 * down


def _advance_means(
    evaluator: ExpectationEvaluator, centred: Floats, spins: Floats, log_flip: Floats
) -> Floats:
    """Return the conditional means of the `centred` spins after one step."""
    return centred - 2 * evaluator.selection_probability * spins * np.exp(log_flip)


def _expand_to_units(
    evaluator: ExpectationEvaluator, off_diagonal: Floats, diagonal: Floats
) -> Floats:
    """Return the N × N matrix, given its entries for each pair of classes and for each class."""
    labels, signs = evaluator.labels, evaluator.signs
    matrix = off_diagonal[np.ix_(labels, labels)] * np.outer(signs, signs)
    np.fill_diagonal(matrix, diagonal[labels])
    return matrix


def _estimate_error(evaluator: ExpectationEvaluator, lag: int) -> float:
    expectation_error = evaluator.estimate_error(mean_magnitude=2.0, max_magnitude=4.0)
    return expectation_error + 4 * EPSILON * lag * evaluator.network.size
