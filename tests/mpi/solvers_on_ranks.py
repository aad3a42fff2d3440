"""Checks that every rank runs under mpiexec: ``solvers_on_ranks.py FUNCTION [ARGUMENT]``."""

import sys

import numpy as np
import pytest
from mpi4py import MPI
from scipy import sparse

import accuracy_suite
import ergonet as en
import passage_suite
import reference
from ergonet.operators import blocked_product
from hard_cases import CASES

WORLD = MPI.COMM_WORLD


def assert_matches_closed_form(network, method):
    result = en.stationary(network, method=method)
    expected = en.stationary(network).probabilities()
    assert reference.compute_relative_error(result.probabilities(), expected) <= result.error
    return result


def check_stationary():
    cases = [*CASES.values(), {"weights": [[1.0]], "thresholds": 0.1}]
    cases += [
        accuracy_suite.generate_network_options(seed, max_units=7) for seed in range(200, 215)
    ]
    for index, network_options in enumerate(cases):
        blocked_product.OUTPUT_BYTES = 2**27 if index % 3 else 0
        expected = reference.solve_stationary(**network_options)
        for method in ("auto", "factored"):
            outcome, result = accuracy_suite.compare_with_reference(
                network_options, expected, method
            )
            assert outcome in ("correct", "not unique"), (network_options, method, outcome)
        assert result is None or result.solver == "slepc"
    network = en.gallery.hebbian(12, beta=8, thresholds=0.02)
    result = assert_matches_closed_form(network, "factored")
    assert len(set(WORLD.allgather(result.probabilities().tobytes()))) == 1
    # This network uses spin-flip lumped products.
    assert_matches_closed_form(en.gallery.glass(12, beta=0.8), "factored")


def check_sequential_updates():
    for seed in range(300, 306):
        network_options = accuracy_suite.generate_network_options(seed, max_units=5) | {
            "update": "sequential"
        }
        expected = reference.solve_stationary(**network_options)
        outcome, _ = accuracy_suite.compare_with_reference(network_options, expected, "sequential")
        assert outcome in ("correct", "not unique"), (seed, outcome)
    for thresholds in (0, 0.05):  # At this size each rank fetches only some blocks.
        network = en.gallery.glass(14, beta=4, thresholds=thresholds, update="sequential")
        assert_matches_closed_form(network, "sequential")
    torus = en.gallery.torus(4, beta=np.log(1 + np.sqrt(2)) / 2, update="sequential")
    assert en.spectrum(torus, 2).eigenvalues[1] == pytest.approx(0.999245567376454, abs=1e-13)


def check_spectra():
    for network in (en.Network(**CASES["asym8_beta1"]), en.gallery.ring(8), en.Network(np.eye(6))):
        actual, dense = en.spectrum(network, 7, method="factored"), en.spectrum(network, 7)
        assert (actual.solver, dense.solver) == ("slepc", "lapack")
        np.testing.assert_allclose(abs(actual.eigenvalues), abs(dense.eigenvalues), atol=1e-10)
        for name in ("gap", "real_gap", "lowest"):
            assert getattr(actual, name) == pytest.approx(getattr(dense, name), abs=1e-8)


def check_rare_events():
    network = en.Network(**CASES["one8_beta8"])
    options = {"method": "factored"}
    assert en.passage_time(network, 255, 0, **options) == pytest.approx(8.24477318823e21, rel=1e-9)
    assert en.spectrum(network, **options).gap == pytest.approx(1.221483e-17, rel=1e-7, abs=0)
    ring = en.Network(np.roll(np.eye(5), 1, axis=0), beta=20)
    assert en.spectrum(ring, 2, **options).gap == pytest.approx(2 * np.exp(-40), rel=1e-7, abs=0)
    for update, method in (("parallel", "contracted"), ("sequential", "sequential")):
        network = network.replace(update=update)
        actual, expected = en.metastable_sets(network, method=method), en.metastable_sets(network)
        np.testing.assert_allclose(actual.rates, expected.rates, rtol=1e-8)
        actual, expected = en.evolve(network, 9, 5, method=method), en.evolve(network, 9, 5)
        np.testing.assert_allclose(actual.probabilities(), expected.probabilities(), rtol=1e-8)
    for method in ("factored", "sequential", "populations"):
        for seed in range(2):
            for quantity in ("passage", "committor"):
                network_options = passage_suite.create_network_parameters(seed, 6, method)
                expected = passage_suite.compute_reference(quantity, seed, network_options)
                outcome = passage_suite.compare_with_reference(
                    quantity, seed, network_options, expected, method
                )[0]
                assert outcome == "correct"


def check_cycle_free():
    ring = sparse.csr_array(en.gallery.ring(300).weights)
    for gain, verdict in [(0.4, "cycle-free"), (0.5, "undecided"), (0.6, "cycles")]:
        result = en.cycle_free(ring, gain)
        assert (result.verdict, result.solver) == (verdict, "slepc")
        assert result.lowest_eigenvalue == pytest.approx(1 / gain - 2, abs=1e-10)
    assert en.cycle_free([[-3.0]]).max_alpha == pytest.approx(0.5)


def check_solvers():
    check_stationary()
    check_sequential_updates()
    check_spectra()
    check_rare_events()
    check_cycle_free()
    if WORLD.rank == 0:
        print(f"passed on {WORLD.size} ranks")


def check_communicators():
    local_network = en.gallery.hebbian(10, seed=WORLD.rank, beta=3)
    with pytest.raises(en.LaunchError, match="different networks"):
        en.stationary(local_network)
    with pytest.raises(en.InputError, match="gain"):
        en.cycle_free([[1.0]], gain=1 - WORLD.rank)
    # Rank 0 is outside these communicators, so no collective call may include it.
    pair = WORLD.Split(WORLD.rank > 0)
    if WORLD.rank > 0:
        for network, comm in [
            (local_network, MPI.COMM_SELF),
            (en.gallery.hebbian(10, beta=3), pair),
        ]:
            result = en.stationary(network, method="factored", comm=comm)
            expected = en.stationary(network, comm=comm)
            np.testing.assert_allclose(result.probabilities(), expected.probabilities(), rtol=1e-8)
    assert en.stationary(en.gallery.asymmetric_glass(10)).solver == "slepc"
    if WORLD.rank == 0:
        print("passed on all communicators")


def raise_at_stage(stage):
    def raise_on_rank_1(progress):
        if WORLD.rank == 1 and progress.stage.startswith(stage):
            raise RuntimeError("only on rank 1")

    en.stationary(en.gallery.asymmetric_glass(10), progress=raise_on_rank_1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
