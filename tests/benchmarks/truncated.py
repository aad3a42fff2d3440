"""Truncations against exact results, and the size and speed of their assembly.

Usage: ./run python tests/benchmarks/truncated.py [bounds] [counts] [large]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import get_peak_gigabytes, print_result, run_in_new_process, time_call

import ergonet as en
from ergonet.linalg.sparse_matrix import assemble_sparse_matrix
from ergonet.model.noiseless import find_successors
from ergonet.operators.truncated.operator import assemble_truncated_matrix
from ergonet.operators.truncated.states import RetainedStates

sys.path += [str(Path(__file__).parents[1] / name) for name in (".", "support")]
from unit.solvers.test_truncation import (
    CountChain,
    assert_bounds_hold,
    build_driven_chain,
    compute_basin_mask,
)


def _solve_exact_basin(network, basin):
    """Return the quasi-stationary distribution and the lifetime, by power iteration with P."""
    mask = compute_basin_mask(find_successors(network, np.arange(2**network.size)), basin.attractor)
    operator = en.transition_operator(network)
    distribution = basin.distribution.to_dense()
    previous_rate = 0.0
    for _ in range(1000):
        product = distribution @ operator
        exit_rate = product[~mask].sum()
        product = np.where(mask, product, 0) / product[mask].sum()
        if max(np.abs(product - distribution).sum(), abs(previous_rate / exit_rate - 1)) < 1e-11:
            return product, 1 / exit_rate
        distribution = product if basin.attractor.size == 1 else 0.8 * product + 0.2 * distribution
        previous_rate = exit_rate
    raise RuntimeError("the power iteration did not converge within 1000 steps")


def benchmark_bounds():
    basin_ratios, global_ratios = [], []
    for seed, unit_count in enumerate([14] * 10 + [15, 16]):
        network = en.gallery.hebbian(
            unit_count,
            1 + seed % 3,
            asymmetry=0.2,
            seed=seed,
            beta=(3, 5, 8, 4)[seed % 4] * (1, 1, 2)[seed % 3],
            thresholds=0.05 * (seed % 2),
            response=("tanh", "tanh", "laplace")[seed % 3],
            alpha=0.8 if seed % 5 == 4 else 1,
        )
        truncation = en.truncate(network, tol=1e-4, memory=2e8)
        for basin in truncation.basins[:: max(len(truncation.basins) - 1, 1)]:
            expected, lifetime = _solve_exact_basin(network, basin)
            l1_error = np.abs(basin.distribution.to_dense() - expected).sum()
            assert_bounds_hold(basin, l1_error, lifetime)
            basin_ratios.append(l1_error / basin.error)
        if truncation.law:
            expected = en.stationary(network).probabilities()
            l1_error = np.abs(truncation.law.probabilities() - expected).sum()
            global_ratios.append(l1_error / truncation.law.error)
    for name, ratios in {"basins": basin_ratios, "global distributions": global_ratios}.items():
        print_result(f"N = 14 to 16, {len(ratios)} {name}: error / estimate", max(ratios), 1, False)


def benchmark_counts():
    # Two orthogonal Hebb patterns give two uncoupled classes.
    chain = CountChain((20, 20), np.eye(2), [0.02, 0.0], 4.5)
    truncation = en.truncate(chain.network, seeds=["+" * 40, "+" * 20 + "-" * 20, "-" * 40])
    l1_errors = []
    for basin in truncation.basins:
        l1_error, lifetime = chain.evaluate_basin(basin)
        assert_bounds_hold(basin, l1_error, lifetime)
        l1_errors.append(l1_error)
    print_result("N = 40, two patterns: L1 error of the basins", max(l1_errors), 1e-6, False)

    for bias, beta in ((0.87, 30.0), (0.82, 25.0)):
        chain = CountChain((40,), [[1.0]], [bias], beta)
        (basin,) = en.truncate(chain.network, seeds="+" * 40, memory=4e8).basins
        l1_error, lifetime = chain.evaluate_basin(basin)
        assert_bounds_hold(basin, l1_error, lifetime)
        print(f"  {basin}, estimate {basin.lifetime:.4g}, exact {lifetime:.4g}")
        factor = np.exp(abs(np.log(basin.lifetime / lifetime)))
        print_result(f"N = 40, θ = {bias}: error factor of the lifetime", factor, 2, False)

    chains = {"paths": build_driven_chain(), "symmetry": CountChain((40,), [[1]], [0], 4.0)}
    for name, chain in chains.items():
        result = en.truncate(chain.network).law
        l1_error = chain.compute_l1_error(result.distribution, chain.solve_stationary())
        print_result(f"N = 40, weights from {name}: global L1 error", l1_error, result.error, False)


def _build_large_network():
    return en.gallery.hebbian(40, 2, asymmetry=0.1, beta=3.6)


def solve_large_network(path):
    start_time = time.perf_counter()
    seeds = en.gallery.random_patterns(40, 2)[0]
    truncation = en.truncate(_build_large_network(), seeds=seeds, tol=7e-8, memory=3e9)
    if en.ranks_of().rank == 0:
        np.savez(path, states=truncation.kept, inverse_tolerances=truncation.reach)
    elapsed_seconds = time.perf_counter() - start_time
    summary = f"{truncation.solver}, {truncation.basins[0]}, {elapsed_seconds:.0f} s"
    return (
        truncation.states,
        truncation.nonzeros,
        f"{summary}, {get_peak_gigabytes():.1f} GB per rank",
    )


def time_assembly(path):
    comm = en.ranks_of()
    stored = np.load(path)
    states, inverse_tolerances = stored["states"], stored["inverse_tolerances"]

    def assemble_matrix(retained):
        rows = assemble_truncated_matrix(_build_large_network(), retained, comm).rows
        with assemble_sparse_matrix(rows, comm):
            comm.allgather_object(None)  # A barrier.

    assemble_matrix(RetainedStates(states[:9], inverse_tolerances[:9]))  # Loads the kernels.
    retained = RetainedStates(states, inverse_tolerances)
    comm.allgather_object(None)
    return time_call(lambda: assemble_matrix(retained))


def benchmark_large():
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/retained.npz"
        state_count, nonzero_count, summary = run_in_new_process(
            "truncated", "solve_large_network", path, ranks=2, threads=1
        )
        print(f"  2 ranks: {summary}")
        print_result("N = 40, Hebb with asymmetric noise: states", state_count, 1e5)
        print_result("N = 40, Hebb with asymmetric noise: nonzeros", nonzero_count, 5e7)
        times = [
            run_in_new_process("truncated", "time_assembly", path, ranks=rank_count, threads=1)
            for rank_count in (1, 2, 1, 2)
        ]
    serial_time, parallel_time = min(times[::2]), min(times[1::2])
    speedup = serial_time / parallel_time
    print_result(f"assembly, {serial_time:.1f} s on 1 rank: speedup on 2", speedup, 1.7)


BENCHMARKS = {"bounds": benchmark_bounds, "counts": benchmark_counts, "large": benchmark_large}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
