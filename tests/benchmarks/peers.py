"""A baseline for each feature, written with NumPy, SciPy, numba and QuantEcon."""

import numpy as np
from quantecon import gth_solve
from scipy import sparse
from scipy.linalg import solve
from scipy.sparse.linalg import ArpackNoConvergence, eigs, eigsh
from timing import build_dense_matrix


def enumerate_spins(unit_count):
    return ((np.arange(1 << unit_count)[:, None] >> np.arange(unit_count)) & 1) * 2.0 - 1


def compute_scaled_fields(network):
    return network.beta * (enumerate_spins(network.size) @ network.weights.T - network.thresholds)


def solve_stationary_gth(network):
    """Build P in NumPy, by one matrix product and one exponential, and solve by GTH elimination."""
    states = enumerate_spins(network.size)
    scaled_fields = network.beta * (states @ network.weights.T - network.thresholds)
    log_normalizers = np.logaddexp(scaled_fields, -scaled_fields).sum(axis=1, keepdims=True)
    matrix = np.exp(scaled_fields @ states.T - log_normalizers)
    return gth_solve(matrix, overwrite=True)


def _solve_dominant_eigenvector(transposed):
    start = np.ones(transposed.shape[0])
    try:
        # The tolerance is no tighter than a relative error of 1e-8 in every entry requires.
        vector = eigs(transposed, k=1, v0=start, tol=1e-10, maxiter=60)[1][:, 0].real
    except ArpackNoConvergence:
        return np.nan
    return vector / vector.sum()


def solve_stationary(network):
    if network.update == "parallel":
        if network.size <= 9:
            return solve_stationary_gth(network)
        return _solve_dominant_eigenvector(build_dense_matrix(network).T)
    unit_count = network.size
    states = np.arange(1 << unit_count)
    aligned_fields = enumerate_spins(unit_count) * compute_scaled_fields(network)
    flip_probabilities = np.exp(-np.logaddexp(0, 2 * aligned_fields)) / unit_count
    targets = states[:, None] ^ np.append(1 << np.arange(unit_count), 0)
    entries = np.c_[flip_probabilities, 1 - flip_probabilities.sum(axis=1)].ravel()
    row_offsets = np.arange(states.size + 1) * (unit_count + 1)
    return _solve_dominant_eigenvector(sparse.csr_array((entries, targets.ravel(), row_offsets)).T)


def compute_gap(network):
    matrix = build_dense_matrix(network)
    try:
        if network.size < 7:
            eigenvalues = np.linalg.eigvals(matrix)
        else:
            eigenvalues = eigs(matrix, 6, tol=1e-10, maxiter=60)[0]
    except ArpackNoConvergence:
        return np.nan
    return 1 - np.sort(np.abs(eigenvalues))[-2]


def compute_passage_time(network):
    matrix = -build_dense_matrix(network)[1:, 1:]
    matrix.flat[:: len(matrix) + 1] += 1
    options = {
        "overwrite_a": True,
        "check_finite": False,
        "assume_a": "general",
        "transposed": True,
    }
    return solve(matrix.T, np.ones(len(matrix)), **options)[-1]


def compute_entropy_production(network):
    matrix = build_dense_matrix(network)
    distribution = solve_stationary(network)
    log_matrix = np.log(matrix)
    return np.dot(distribution, np.einsum("ij,ij->i", matrix, log_matrix - log_matrix.T))


def compute_largest_basin_size(network):
    successors = (compute_scaled_fields(network) > 0) @ (1 << np.arange(network.size))
    min_states = np.arange(successors.size)
    for _ in range(10):  # Pointer doubling, to 1,024 transitions.
        min_states = np.minimum(min_states, min_states[successors])
        successors = successors[successors]
    return np.bincount(min_states[successors]).max()


def compute_lowest_eigenvalue(weights):
    if weights.shape[0] < 300:
        return np.linalg.eigvalsh(weights.toarray())[0]
    start = np.random.default_rng(0).uniform(-1, 1, weights.shape[0])
    return eigsh(weights, 1, which="SA", tol=1e-6, v0=start)[0][0]


def simulate_map(weights, gain, alpha, state, steps):
    for _ in range(steps):
        state = (1 - alpha) * state + alpha * np.tanh(gain * (weights @ state))
    return state
