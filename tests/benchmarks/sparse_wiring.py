"""Sparse weights by the contracted method, against dense weights by the factored one.

Usage: ./run benchmark sparse_wiring [step] [ring]
"""

from functools import partial

import numpy as np
from dense_weights import SEEDS, build_glass
from timing import (
    TWO_CORE_CONFIGURATIONS,
    get_peak_gigabytes,
    measure_min_seconds,
    print_result,
    run_benchmarks,
    run_in_new_process,
    run_timed,
    time_call,
)

import ergonet as en

run_measurement = partial(run_in_new_process, "sparse_wiring")


def measure_product_speedup(seed):
    """Return the speed-up over a factored product extrapolated to 22 units, and the seconds."""
    dense_operator = en.transition_operator(build_glass(16, seed))
    sparse_operator = en.transition_operator(en.gallery.diluted(22, seed=seed))
    short_vector = np.full(2**16, 2.0**-16)
    long_vector = np.full(2**22, 2.0**-22)
    times = measure_min_seconds(
        5, dense=lambda: short_vector @ dense_operator, sparse=lambda: long_vector @ sparse_operator
    )
    return 4 ** (22 - 16) * times["dense"] / times["sparse"], times["sparse"]


def benchmark_products():
    for configuration, options in TWO_CORE_CONFIGURATIONS.items():
        for seed in SEEDS:
            speedup, seconds = run_measurement("measure_product_speedup", seed, **options)
            label = f"N = 22, seed {seed}, {configuration} ({seconds:.2f} s)"
            print_result(f"{label}: times faster than a factored product", speedup, 500)


def build_rotated_ring(unit_count, beta, shift):
    weights = np.eye(unit_count) + en.gallery.ring(unit_count).weights
    return en.Network(np.roll(weights, shift, axis=0), beta=beta)


def time_dense_solve():
    en.stationary(build_glass(10, 0))
    return time_call(en.stationary, build_glass(18, SEEDS[0]))


def measure_ring_solve(beta):
    en.stationary(build_rotated_ring(12, beta, 3), method="contracted")
    result, seconds = run_timed(en.stationary, build_rotated_ring(24, beta, 3))
    gigabytes = get_peak_gigabytes()
    expected = en.stationary(build_rotated_ring(24, beta, 0), method="closed-form")
    assert result.method == "contracted"
    error = abs(result.probabilities() / expected.probabilities() - 1).max()
    return seconds, result.steps, gigabytes, error


def benchmark_ring():
    dense_seconds = run_measurement("time_dense_solve")
    print(f"  dense N = 18: {dense_seconds:.0f} s")
    for beta in (1, 4):
        seconds, product_count, gigabytes, error = run_measurement("measure_ring_solve", beta)
        print(f"  rotated ring of 24, β = {beta}: {seconds:.0f} s, {product_count} products")
        for label, value, max_value in (
            ("time over that of a dense N = 18 solve", seconds / dense_seconds, 5),
            ("peak memory in GB", gigabytes, 12),
            ("largest relative error against the closed form", error, 1e-8),
        ):
            print_result(label, value, max_value, is_lower_bound=False)


if __name__ == "__main__":
    run_benchmarks({"step": benchmark_products, "ring": benchmark_ring})
