"""The analog network in plain NumPy, independent of the package."""

import numpy as np
from scipy import sparse, special

# Each has a maximum slope of 1.
ACTIVATIONS = {
    "tanh": np.tanh,
    "logistic": np.tanh,
    "arctan": lambda v: 2 / np.pi * np.arctan(np.pi / 2 * v),
    "laplace": lambda v: -np.sign(v) * np.expm1(-np.abs(v)),
    "gaussian": lambda v: special.erf(np.sqrt(np.pi) / 2 * v),
    "sigmoid": lambda v: special.expit(4 * v),
    "scipy:cauchy": lambda v: 2 / np.pi * np.arctan(np.pi / 2 * v),
}


def apply_step(x, weights, gain=1.0, alpha=1.0, bias=0.0, activation="tanh", update="parallel"):
    """Return the next state; for sequential updates, after one sweep in index order."""
    function, x = ACTIVATIONS[activation], np.array(x, dtype=float)
    gain, alpha, bias = (np.broadcast_to(value, x.shape) for value in (gain, alpha, bias))
    if update == "parallel":
        return (1 - alpha) * x + alpha * function(gain * (weights @ x + bias))
    for i, row in enumerate(np.asarray(weights)):
        x[i] = (1 - alpha[i]) * x[i] + alpha[i] * function(gain[i] * (row @ x + bias[i]))
    return x


def is_cycle(orbit, weights, **network):
    """Return whether the rows of `orbit` are distinct, consecutive states of a cycle."""
    width = abs(orbit[1:] - orbit[0]).max(axis=1).min()
    successors = np.array([apply_step(x, weights, **network) for x in orbit])
    return width > 0 and abs(successors - np.roll(orbit, -1, axis=0)).max() < 2e-10 * width


def is_cycle_to_rounding(orbit, weights, **network):
    """Return whether x → −x holds for fields perturbed by at most their rounding error."""
    x, opposite = orbit
    rounding = 2.5e-15 * abs(weights).sum(axis=1) * abs(x).max()
    atol = 4e-10 * abs(x).max()
    low, high = (apply_step(x, weights, **network | {"bias": sign * rounding}) for sign in (-1, 1))
    return (opposite == -x).all() and ((low - atol < -x) & (-x < high + atol)).all()


def create_ring(unit_count):
    shift = sparse.eye_array(unit_count, k=1) + sparse.eye_array(unit_count, k=1 - unit_count)
    return sparse.csr_array(shift + shift.T)


def create_square_lattice(side):
    path = sparse.diags_array([np.ones(side - 1)] * 2, offsets=[-1, 1])
    return sparse.csr_array(sparse.kronsum(path, path))


def create_random_graph(unit_count, nonzero_count, seed=0):
    rng = np.random.default_rng(seed)
    endpoints = rng.integers(0, unit_count, (2, nonzero_count // 2), dtype=np.int32)
    half = sparse.csr_array(
        (rng.choice([-1.0, 1.0], nonzero_count // 2), tuple(endpoints)), (unit_count, unit_count)
    )
    return half + half.T


def write_petsc(path, matrix, index_dtype=">i4"):
    with path.open("wb") as stream:
        for array in ([1211216, *matrix.shape, matrix.nnz], np.diff(matrix.indptr), matrix.indices):
            stream.write(np.asarray(array, index_dtype))
        stream.write(matrix.data.astype(">f8"))
