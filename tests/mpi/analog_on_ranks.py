"""Checks that every rank runs under mpiexec, on input files from test_analog_files.py."""

import pickle
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from mpi4py.util import pkl5
from scipy import sparse

import analog_suite
import ergonet as en
import reference_analog as reference
from ergonet.linalg import inertia
from ergonet.runtime.communicator import Communicator

WORLD = MPI.COMM_WORLD
MAX_MESSAGE_BYTES = 4096  # instead of 2 GiB


def check_verdicts():
    for unit_count in (2, 40):
        ring = reference.create_ring(unit_count)
        for gain, verdict in [(0.4999, "cycle-free"), (0.5, "undecided"), (0.5001, "cycles")]:
            check = en.cycle_free(ring, gain)
            solver = "slepc" if unit_count > 2 and WORLD.size > 1 else "lapack"
            assert (check.verdict, check.solver) == (verdict, solver)
            assert check.lowest_eigenvalue == pytest.approx(1 / gain - 2, abs=1e-9)
    lattice, spectral_radius = reference.create_square_lattice(17), 4 * np.cos(np.pi / 18)
    checks = [en.cycle_free(lattice, (1 + excess) / spectral_radius) for excess in (-1e-9, 0)]
    assert [check.basis for check in checks] == ["inertia", None]
    outcomes = [analog_suite.check_case(seed, large_fraction=0) for seed in range(6)]
    assert not [outcome for outcome in outcomes if outcome.startswith("incorrect")], outcomes
    hebb = en.low_rank_hebb(np.random.default_rng(0).choice([-1, 1], (3, 900)), diagonal=False)
    assert en.cycle_free(hebb, 200).lowest_eigenvalue == pytest.approx(1 / 200 - 1 / 300)


def check_distributed_files():
    symmetric = sparse.load_npz("w.npz")
    asymmetric = sparse.load_npz("asymmetric.npz")
    lowest = np.linalg.eigvalsh(symmetric.toarray())[0]
    for path, variable in [
        ("w.petsc", None),
        *(("w.h5", name) for name in ("csr", "csc", "dense")),
    ]:
        weights = en.read_weights(path, variable=variable, comm=WORLD)
        assert weights.matrix.shape[0] == len(en.ranks_of().get_ownership_range(symmetric.shape[0]))
        check = en.cycle_free(weights, -0.9 / lowest)
        assert check.lowest_weight_eigenvalue == pytest.approx(lowest)
        assert check.verdict == "cycle-free"
    assert reference.is_cycle(en.cycle_free(weights, 0.3).witness, symmetric, gain=0.3)
    for path, variable in [("asymmetric.petsc", None), ("w.h5", "asymmetric")]:
        weights = en.read_weights(path, variable=variable, comm=WORLD)
        with pytest.raises(en.InputError, match="290 → 3 has the weight 7 and 3 → 290 has 0"):
            en.cycle_free(weights)
        mean = en.cycle_free(weights, 0.01, symmetrize=True).lowest_weight_eigenvalue
        assert mean == pytest.approx(
            np.linalg.eigvalsh((asymmetric + asymmetric.T).toarray() / 2)[0]
        )
        distributed, serial = (
            en.simulate(matrix, 0.2, starts=2, steps=20) for matrix in (weights, asymmetric)
        )
        np.testing.assert_allclose(distributed.final, serial.final, atol=1e-12)

    large = en.read_weights("large.petsc", comm=WORLD)
    check = en.cycle_free(large, 0.14)
    serial = en.cycle_free(en.read_weights("large.petsc"), 0.14, comm=MPI.COMM_SELF)
    assert check.basis == serial.basis == "lanczos"
    assert check.lowest_eigenvalue == pytest.approx(serial.lowest_eigenvalue, abs=1e-8)


def check_dynamics():
    weights = en.gallery.glass(12).weights
    for keywords in ({}, {"update": "sequential", "order": "random"}, {"update": "flow"}):
        distributed, serial = (
            en.simulate(
                weights, 3, starts=5 if keywords else 2, keep_states=True, **keywords, comm=comm
            )
            for comm in (WORLD, MPI.COMM_SELF)
        )
        assert (distributed.labels == serial.labels).all()
        assert (distributed.periods == serial.periods).all()
        for name in ("final", "energy", "states"):
            np.testing.assert_allclose(getattr(distributed, name), getattr(serial, name), atol=1e-8)
    scan = en.scan_alpha([[-12]], alphas=[0.2, 0.25, 0.32, 0.5], bias=8)
    assert scan.periods[:, 0].tolist() == [1, 2, 4, 3]
    distributed, serial = (
        en.max_cut(weights, starts=2, comm=comm) for comm in (WORLD, MPI.COMM_SELF)
    )
    np.testing.assert_allclose(distributed.energy, serial.energy)
    uniform = en.low_rank_hebb(np.ones(1200))
    assert en.stability(uniform, 1.2, state=np.zeros(1200)).map_radius == pytest.approx(1.2)


def check_proofs_without_mumps():
    lattice, spectral_radius = reference.create_square_lattice(17), 4 * np.cos(np.pi / 18)
    with (
        mock.patch.object(inertia, "_has_mumps", return_value=False),
        mock.patch.object(inertia, "_is_definite_by_mumps", side_effect=AssertionError),
    ):
        checks = [en.cycle_free(lattice, (1 + excess) / spectral_radius) for excess in (-1e-9, 0)]
    assert [check.basis for check in checks] == ["inertia", None]


def allgather_small_object(comm, value, original=Communicator.allgather_object):
    assert comm.size == 1 or len(pickle.dumps(value)) < MAX_MESSAGE_BYTES
    return original(comm, value)


def check_gathers_above_the_message_limit():
    weights = -2 * sparse.eye_array(1500, format="csr")  # each start reaches a distinct 2-cycle

    def run_all(comm):
        simulation = en.simulate(weights, 3, starts=4, comm=comm)
        assert simulation.periods.tolist() == [2] * 4
        return (
            np.stack([orbit.states for orbit in simulation.orbits]),
            en.scan_alpha([[-2]], alphas=9, starts=8, steps=20, comm=comm).samples,
            en.anneal(weights, gains=[1.0], bias=1.0, starts=3, steps=2, comm=comm).best,
        )

    with (
        mock.patch.object(pkl5._bigmpi, "blocksize", MAX_MESSAGE_BYTES),
        mock.patch.object(Communicator, "allgather_object", allgather_small_object),
    ):
        actual = run_all(WORLD)
    for gathered, expected in zip(actual, run_all(MPI.COMM_SELF), strict=True):
        np.testing.assert_allclose(gathered, expected, atol=1e-12)


def check_annealing_with_self_couplings():
    comm = en.ranks_of()
    for unit_count in (2, 20):
        weights = -np.ones((unit_count, unit_count))
        local_rows = comm.get_ownership_range(unit_count)
        for matrix in (weights, sparse.csr_array(weights)):
            for argument in (matrix, en.Weights(comm.get_local_rows(matrix), rows=local_rows)):
                for activation in ("tanh", "sigmoid"):
                    result = en.anneal(
                        argument, 2, bias=2, activation=activation, starts=2, steps=2
                    )
                    assert result.best_energy == -2


def check_mismatched_arguments():
    with pytest.raises(en.LaunchError, match="different networks"):
        en.cycle_free([[float(WORLD.rank)]])
    with pytest.raises(en.LaunchError, match="different options"):
        en.simulate([[1.0]], seed=WORLD.rank)
    with pytest.raises(en.InputError, match="between"):
        en.simulate([[1.0]], starts=[2.0 * WORLD.rank])
    with pytest.raises(en.LaunchError, match="other ranks"):
        en.cycle_free(en.read_weights("w.petsc", comm=WORLD), comm=MPI.COMM_SELF)


if __name__ == "__main__":
    check_verdicts()
    check_distributed_files()
    check_dynamics()
    check_proofs_without_mumps()
    check_gathers_above_the_message_limit()
    check_annealing_with_self_couplings()
    if WORLD.size > 1:
        check_mismatched_arguments()
    if WORLD.rank == 0:
        print(f"passed on {WORLD.size} ranks")
