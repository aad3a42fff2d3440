"""Networks with dense weights, against DGEMM, a dense P with ARPACK, and QuantEcon.

Usage: ./run benchmark dense_weights [step] [eigs] [gth] [tiny] [start] [solves] [ranks] [memory]

The last three take about ten minutes together.
"""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import peers
from timing import (
    TWO_CORE_CONFIGURATIONS,
    build_dense_matrix,
    get_peak_gigabytes,
    measure_min_seconds,
    print_result,
    run_benchmarks,
    run_in_new_process,
    run_timed,
    time_call,
)

import ergonet as en

SEEDS = (101, 102, 103)
DGEMM_SIZE = 2048
DGEMM_FLOPS = 2 * DGEMM_SIZE**3


def build_glass(unit_count, seed, thresholds=0.0):
    return en.gallery.asymmetric_glass(unit_count, beta=1.5, seed=seed, thresholds=thresholds)


def measure_product_rates():
    """Return the flop rates of x·P and P·v as fractions of DGEMM's, and DGEMM's. Collective."""
    world = en.ranks_of()
    operator = en.transition_operator(build_glass(16, 0))
    vector = np.full(2**16, 2.0**-16)
    matrix = np.random.default_rng(0).random((DGEMM_SIZE, DGEMM_SIZE))
    output = np.empty_like(matrix)

    def run_and_synchronize(function):
        function()
        world.allgather_object(None)

    times = measure_min_seconds(
        15,
        rmatvec=partial(run_and_synchronize, lambda: vector @ operator),
        matvec=partial(run_and_synchronize, lambda: operator @ vector),
        dgemm=partial(run_and_synchronize, lambda: np.matmul(matrix, matrix, out=output)),
    )
    dgemm_rate = world.size * DGEMM_FLOPS / times["dgemm"]
    return [2 * 4**16 / times[name] / dgemm_rate for name in ("rmatvec", "matvec")], dgemm_rate


def benchmark_products():
    for label, options in TWO_CORE_CONFIGURATIONS.items():
        ratios, rate = run_in_new_process("dense_weights", "measure_product_rates", **options)
        print_result(f"N = 16, {label}: x·P over DGEMM's {rate / 1e9:.0f} GFLOP/s", ratios[0], 0.8)
        print_result(f"N = 16, {label}: P·v over the same", ratios[1], 0.8)


def measure_speedup(network, solve_baseline, round_count):
    distribution = en.stationary(network).probabilities()
    baseline_results = []
    times = measure_min_seconds(
        round_count,
        ergonet=lambda: en.stationary(network),
        peer=lambda: baseline_results.append(solve_baseline(network)),
    )
    assert abs(baseline_results[0] / distribution - 1).max() < 1e-6
    print(f"  ergonet {times['ergonet']:.3f} s, peer {times['peer']:.2f} s")
    return times["peer"] / times["ergonet"]


def benchmark_against_eigs():
    peers.solve_stationary(build_glass(10, 0))
    # Without thresholds, y and −y are lumped. The second row shows the speed without lumping.
    for thresholds, target in ((0.0, 20), (0.1, None)):
        networks = [build_glass(14, seed, thresholds) for seed in range(201, 208)]
        speedups = [measure_speedup(network, peers.solve_stationary, 3) for network in networks]
        label = f"N = 14, θ = {thresholds}: times faster than dense P + eigs"
        print_result(label, np.median(speedups), target)


def benchmark_against_gth():
    from quantecon import gth_solve

    def solve_baseline(network):
        return gth_solve(build_dense_matrix(network), overwrite=True)

    solve_baseline(build_glass(4, 0))
    speedup = measure_speedup(build_glass(12, SEEDS[0], thresholds=0.1), solve_baseline, 2)
    print_result("N = 12: times faster than QuantEcon's gth_solve", speedup, 100)


def benchmark_small_networks():
    def repeat_solve(solve, network, call_count):
        return [solve(network) for _ in range(call_count)]

    for unit_count in range(6, 11):
        call_count = 4 ** (11 - unit_count)
        for thresholds in (0.0, 0.1):
            network = build_glass(unit_count, SEEDS[0], thresholds)
            times = measure_min_seconds(
                3,
                ergonet=partial(repeat_solve, en.stationary, network, call_count),
                peer=partial(repeat_solve, peers.solve_stationary_gth, network, call_count),
            )
            milliseconds = times["ergonet"] / call_count * 1e3
            label = f"N = {unit_count}, θ = {thresholds}: {milliseconds:.2g} ms"
            speedup = times["peer"] / times["ergonet"]
            print_result(f"{label}, times faster than NumPy + gth_solve", speedup, 1)


def benchmark_startup():
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/w.npy", build_glass(8, SEEDS[0]).weights)
        run_command = partial(subprocess.run, cwd=directory, check=True, stdout=subprocess.DEVNULL)
        times = measure_min_seconds(
            5,
            numpy=lambda: run_command([sys.executable, "-c", "import numpy"]),
            help=lambda: run_command(["ergonet", "--help"]),
            solve=lambda: run_command(["ergonet", "solve", "w.npy"]),
        )
    for name, max_ratio in (("help", 3), ("solve", 12)):
        label = f"ergonet {name}, {times[name]:.2f} s, over importing NumPy"
        print_result(label, times[name] / times["numpy"], max_ratio, is_lower_bound=False)


def measure_dgemm_rate():
    matrix, output = np.random.default_rng(0).random((2, DGEMM_SIZE, DGEMM_SIZE))
    times = measure_min_seconds(4, dgemm=lambda: np.matmul(matrix, matrix, out=output))
    return DGEMM_FLOPS / times["dgemm"]


def benchmark_solves(thresholds=0.0):
    families = {
        "asymmetric": en.gallery.asymmetric_glass,
        "noisy Hebb": partial(en.gallery.hebbian, asymmetry=0.1),
        "glassy": en.gallery.glass,
    }
    for beta in (1.5, 10):  # Compile the high-noise and the low-noise kernels.
        en.stationary(build_glass(12, 0).replace(beta=beta))
    dgemm_rate = measure_dgemm_rate()
    costs = []
    for name, build_network in families.items():
        for beta in (1, 3, 10):
            network = build_network(18, beta=beta, seed=SEEDS[1], thresholds=thresholds)
            # The default method for a symmetric glass is its closed form, not the iteration.
            seconds = time_call(en.stationary, network, method="factored")
            costs.append(seconds * dgemm_rate / (2 * 4**18))
            label = f"N = 18, {name}, β = {beta}: {seconds:.0f} s, in products at DGEMM's rate"
            print_result(label, costs[-1])
    print_result("median", np.median(costs), 30, is_lower_bound=False)
    print_result("maximum", max(costs), 100, is_lower_bound=False)


def measure_solve(unit_count):
    """Return the peak memory in GB, the seconds and the matrix-vector products of a solve."""
    en.stationary(build_glass(12, 0))
    result, seconds = run_timed(lambda: en.stationary(build_glass(unit_count, SEEDS[0])))
    return get_peak_gigabytes(), seconds, result.steps


def benchmark_ranks():
    one_rank_seconds, two_rank_seconds = (
        run_in_new_process("dense_weights", "measure_solve", 18, ranks=rank_count, threads=1)[1]
        for rank_count in (1, 2)
    )
    label = f"N = 18: {one_rank_seconds:.1f} s on one rank, times faster on two"
    print_result(label, one_rank_seconds / two_rank_seconds, 1.8)


def benchmark_memory():
    gigabytes, seconds, product_count = run_in_new_process("dense_weights", "measure_solve", 20)
    label = f"N = 20 ({seconds:.0f} s, {product_count} products): peak memory in GB"
    print_result(label, gigabytes, 2, is_lower_bound=False)


BENCHMARKS = {
    "step": benchmark_products,
    "eigs": benchmark_against_eigs,
    "gth": benchmark_against_gth,
    "tiny": benchmark_small_networks,
    "start": benchmark_startup,
    "solves": benchmark_solves,
    "ranks": benchmark_ranks,
    "memory": benchmark_memory,
}

if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
