"""Lower bounds on eigenvalues, from the Lanczos recurrence and from the inertia."""

import numpy as np
from scipy import sparse

import ergonet as en
from ergonet.linalg import inertia, lanczos
from ergonet.linalg.distributed_matrix import DistributedMatrix, ScaledMatrix
from reference_analog import create_ring


def create_matrix(weights):
    return ScaledMatrix(DistributedMatrix(en.Weights(weights), en.ranks_of()))


def test_lanczos_bound_respects_its_failure_probability(monkeypatch):
    monkeypatch.setattr(lanczos, "FAILURE_PROBABILITY", 0.2)
    eigenvalues = np.append(np.linspace(0.3, 1, 299), 0.0)
    matrix = create_matrix(sparse.diags_array(eigenvalues, format="csr"))

    def is_certified(threshold, seed):
        return lanczos.Lanczos(matrix, seed).certify_lower_bound(threshold, 100)

    false_certificates = [is_certified(1e-9, seed) for seed in range(300)]
    assert 0 < np.mean(false_certificates) < 0.2
    assert all(is_certified(-0.01, seed) for seed in range(20))


def test_inertia_detects_one_negative_eigenvalue(solver):
    matrix = create_matrix(create_ring(300))
    assert inertia.has_eigenvalues_above(matrix, -2 - 1e-10)
    assert not inertia.has_eigenvalues_above(matrix, -2 + 1e-10)
