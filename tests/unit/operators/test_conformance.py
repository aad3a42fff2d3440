"""One conformance suite for every operator. Run as a script, it uses the ranks of a launcher."""

import sys
from functools import cache
from importlib import import_module

import numpy as np
import pytest

import ergonet as en
import operator_conformance as conformance
from ergonet.arrays import compute_log
from ergonet.operators import blocked_product
from ergonet.operators.registry import OPERATORS
from ergonet.operators.sequential import stencil
from ergonet.operators.truncated.states import MIN_FLUX, RetainedStates
from ergonet.solvers.truncation.global_distribution import create_restarted_operator
from unit.operators.test_even_odd import check_reduced_chain, draw_network

SERIAL_OPERATORS = {"dense": ".dense", "toy": "toy_operator"}
MODULES = OPERATORS | SERIAL_OPERATORS
UPDATES = ("parallel", "sequential")
PATTERNS = np.array([[1, 1, 1, -1, -1, 1], [1, 1, -1, 1, 1, -1]])
# Each symmetry selects another lumping. Some operators require exchangeable units.
SYMMETRIES = {
    "none": (en.gallery.asymmetric_glass(6).weights, 0.1),
    "spin flip": (en.gallery.asymmetric_glass(6).weights, 0),
    "ring": (en.gallery.ring(6).weights, 0),
    "exchangeable": (PATTERNS.T @ [[1, 0.25], [0, 0.5]] @ PATTERNS / 8, PATTERNS[0] / 16),
    "exchangeable and spin flip": (PATTERNS.T @ [[1, 0.25], [0, 0.5]] @ PATTERNS / 8, 0),
    "exchangeable, odd state count": (np.ones((4, 4)) / 4 - np.eye(4) / 8, 0),
}
REGIMES = {
    "high noise": {"beta": 2},
    "low noise": {"beta": 20},
    "below the range of a double": {"beta": 900},
    "rare updates": {"beta": 3, "alpha": 0.01, "response": "laplace"},
}


@cache
def build_case(symmetry, regime, update):
    network = en.Network(*SYMMETRIES[symmetry], update=update, **REGIMES[regime])
    return network, conformance.build_reference_log_matrix(network)


def check_applicable_operators(method, regime, check, symmetries=SYMMETRIES):
    """Call ``check(operator, expected)`` for each update and lumping that `method` supports."""
    plan_operator = import_module(MODULES[method], "ergonet.operators").plan_operator
    checked_count = 0
    for symmetry in symmetries:
        for update in UPDATES:
            network, log_matrix = build_case(symmetry, regime, update)
            try:
                plans = [plan_operator(network, en.ranks_of(), flag) for flag in (False, True)]
            except en.InputError:
                continue
            for plan in {plan.state_count: plan for plan in plans}.values():
                operator = plan.build()
                description = f"{method}, {symmetry}, {regime}, {update}, {operator.size} states"
                with conformance.annotate_failures(description):
                    check(operator, conformance.build_expected_chain(operator, log_matrix))
                checked_count += 1
    assert checked_count, f"{method} applies to no network; add one to SYMMETRIES"


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("method", MODULES)
def test_operator(method, regime):
    def check(operator, expected):
        conformance.check_operator(operator, expected)
        if method in OPERATORS:  # −∞ is a valid bound, but causes a search for recurrent classes.
            assert np.isfinite(operator.min_log_probability)

    check_applicable_operators(method, regime, check)


@pytest.mark.parametrize("regime", ["high noise", "below the range of a double"])
@pytest.mark.parametrize("method", MODULES)
def test_derived_operators(method, regime):
    def check(inner, expected):
        conformance.check_restarted_operator(inner, expected)
        conformance.check_cyclic_product_operator(inner, expected, period=3)

    check_applicable_operators(method, regime, check, ["exchangeable"])


@pytest.mark.parametrize("block_size", [16, 32, 4096])
@pytest.mark.parametrize(("seed", "unit_count"), list(enumerate([5, 6, 7, 8])))
def test_even_odd_operator(seed, unit_count, block_size, monkeypatch):
    monkeypatch.setattr(stencil, "_HALO_BLOCK_SIZE", block_size)
    check_reduced_chain(draw_network(seed, unit_count))


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("regime", ["high noise", "low noise"])
def test_truncated_operator(regime, update):
    network, log_matrix = build_case("none", regime, update)
    comm = en.ranks_of()
    drop_tolerance = 1e-4
    states = np.random.default_rng(0).permutation(len(log_matrix))[:40]
    retained = RetainedStates(states, np.full(states.size, 1 / drop_tolerance))
    restart_states = np.sort(states[:2])
    successors = np.zeros(len(comm.get_ownership_range(states.size)), dtype=np.int64)

    rows = np.exp(log_matrix[retained.states])
    is_stored = (rows >= drop_tolerance) & np.isin(np.arange(len(log_matrix)), states)
    leakage = (rows * ~is_stored).sum(axis=1) + MIN_FLUX
    restart = np.isin(retained.states, restart_states) / restart_states.size
    matrix = (rows * is_stored)[:, retained.states] + np.outer(leakage, restart)
    disaggregation = np.eye(len(log_matrix))[retained.states]
    expected = conformance.ExpectedChain(
        compute_log(matrix), np.arange(states.size), disaggregation
    )
    with create_restarted_operator(network, retained, restart_states, successors, comm) as operator:
        conformance.check_operator(operator, expected, conformance.LINEAR_ARITHMETICS)
        conformance.check_log_arithmetic_raises(operator)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_all_operators_on_several_ranks(rank_count, launch):
    # Thousands of small collectives are slow if ranks busy-wait on shared cores.
    variables = {"OMP_NUM_THREADS": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}
    run = launch(sys.executable, __file__, ranks=rank_count, **variables)
    assert (run.returncode, run.stdout) == (0, f"passed on {rank_count} ranks\n"), run.stderr


def run_on_ranks():
    stencil._HALO_BLOCK_SIZE = 32
    for method in OPERATORS:
        symmetries = ["ring", "exchangeable, odd state count"]
        check_applicable_operators(method, "high noise", conformance.check_operator, symmetries)
        test_derived_operators(method, "high noise")
    blocked_product.OUTPUT_BYTES = 0  # Blocked products then multiply most sources twice.
    for method in OPERATORS:
        regime = "below the range of a double"
        symmetries = ["exchangeable and spin flip"]
        check_applicable_operators(method, regime, conformance.check_operator, symmetries)
    for seed, unit_count in enumerate([5, 8]):
        check_reduced_chain(draw_network(seed, unit_count))
    for update in UPDATES:
        test_truncated_operator("high noise", update)
    comm = en.ranks_of()
    if comm.rank == 0:
        print(f"passed on {comm.size} ranks")


if __name__ == "__main__":
    run_on_ranks()
