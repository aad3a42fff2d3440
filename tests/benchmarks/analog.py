"""The cycle-free check against eigsh, and simulation against plain loops.

./run python tests/benchmarks/analog.py [NAME ...], with the names in `BENCHMARKS`
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import eigsh
from timing import (
    get_peak_gigabytes,
    measure_min_seconds,
    print_result,
    run_benchmarks,
    run_in_new_process,
    run_timed,
)

import ergonet as en

sys.path += [str(Path(__file__).parents[1] / name) for name in (".", "support")]
from reference_analog import create_random_graph, create_square_lattice, write_petsc

TOL = 1e-6


def warm_up():
    en.cycle_free(create_random_graph(30_000, 300_000), 0.3)


def compare_with_eigsh(name, weights, gains, round_count):
    warm_up()
    results = {}

    def run_baseline():
        start = np.random.default_rng(0).uniform(-1, 1, weights.shape[0])
        results["eigsh"] = eigsh(weights, 1, which="SA", tol=TOL, v0=start)[0][0]

    def run_check(gain):
        results[gain] = en.cycle_free(weights, gain, tol=TOL)

    baseline = measure_min_seconds(round_count, baseline=run_baseline)["baseline"]
    print_result(f"{name}: eigsh, s", baseline)
    for gain in gains:
        seconds = measure_min_seconds(2, check=lambda gain=gain: run_check(gain))["check"]
        assert abs(results[gain].lowest_weight_eigenvalue - results["eigsh"]) < 1e-5
        description = (
            f"{name}, gain {gain} ({results[gain].verdict}, {results[gain].basis}, {seconds:.2f} s)"
        )
        print_result(f"{description}: times faster", baseline / seconds, 2)


def benchmark_graph():
    compare_with_eigsh("random graph", create_random_graph(10**6, 10**7), [0.1, 0.14], 2)


def benchmark_lattice():
    compare_with_eigsh("lattice", create_square_lattice(500), [0.2, 0.250002, 0.3], 1)


def benchmark_witness():
    warm_up()
    weights = create_random_graph(10**5, 10**6)
    for gain in (0.15, 0.3):
        result, seconds = run_timed(en.cycle_free, weights, gain)
        print_result(f"random graph, gain {gain} ({result.verdict}), s", seconds)


def check_file(path, gain):
    world = en.ranks_of()
    result, seconds = run_timed(lambda: en.cycle_free(en.read_weights(path, comm=world.comm), gain))
    return result.verdict, seconds, max(world.allgather_object(get_peak_gigabytes()))


def measure_file_check(unit_count, nonzero_count, rank_counts):
    weights = create_random_graph(unit_count, nonzero_count)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "w.petsc")
        write_petsc(path, weights)
        for ranks in rank_counts:
            verdict, seconds, peak_gigabytes = run_in_new_process(
                "analog", "check_file", str(path), 0.1, ranks=ranks
            )
            description = (
                f"{unit_count:.0e} units on {ranks or 1} ranks ({verdict}, {seconds:.1f} s)"
            )
            print_result(
                f"{description}: GB per rank",
                peak_gigabytes,
                8 / (ranks or 1),
                is_lower_bound=False,
            )


def benchmark_ranks():
    measure_file_check(10**6, 10**7, [None, 2])


def benchmark_memory():
    measure_file_check(10**7, 6 * 10**7, [None])


def compare_with_numpy_loop(name, weights, gain, alpha, start_count, steps, round_count):
    """The trajectories must not converge, or the NumPy loop would take more steps."""
    starts = np.random.default_rng(0).uniform(-1, 1, (start_count, weights.shape[0]))
    initial_state = starts[0] if start_count == 1 else starts.T.copy()
    results = {}

    def run_baseline():
        x = initial_state
        for _ in range(steps):
            x = (1 - alpha) * x + alpha * np.tanh(gain * (weights @ x))
        results["baseline"] = x.T

    def run_ergonet():
        results["ergonet"] = en.simulate(weights, gain, alpha, starts=starts, steps=steps)

    en.simulate(create_random_graph(30_000, 500_000), steps=1)
    times = measure_min_seconds(round_count, baseline=run_baseline, ergonet=run_ergonet)
    assert (results["ergonet"].steps == steps).all()
    assert np.abs(results["ergonet"].final - results["baseline"]).max() < 1e-8
    description = f"{name}, {start_count} starts, {steps} steps ({times['ergonet']:.3g} s)"
    print_result(f"{description}: times faster", times["baseline"] / times["ergonet"], 2)


def compare_with_solve_ivp(name, weights, gain, start_count, end_time, round_count, tolerances):
    """Compare with the fastest method. At these `tolerances` each is less accurate than Ergonet."""
    starts = np.random.default_rng(0).uniform(-1, 1, (start_count, weights.shape[0]))
    results = {}

    def compute_rhs(t, x):
        return np.tanh(gain * (weights @ x)) - x

    def run_baseline(method, tol):
        options = {"t_eval": [end_time], "rtol": tol, "atol": tol}
        runs = (solve_ivp(compute_rhs, (0, end_time), start, method, **options) for start in starts)
        results[method] = np.array([run.y[:, 0] for run in runs])
        return results[method]

    def run_ergonet():
        results["ergonet"] = en.simulate(
            weights, gain, update="flow", starts=starts, steps=end_time
        ).final

    expected = run_baseline("DOP853", 1e-13)
    en.simulate(create_random_graph(30_000, 500_000), update="flow", steps=1)
    baselines = {method: partial(run_baseline, method, tol) for method, tol in tolerances.items()}
    times = measure_min_seconds(round_count, ergonet=run_ergonet, **baselines)
    errors = {solver: np.abs(results[solver] - expected).max() for solver in times}
    summary = ", ".join(
        f"{solver} {times[solver]:.3g} s and {errors[solver]:.1e}" for solver in times
    )
    baseline = min(times[method] for method in tolerances)
    print_result(
        f"{name}, flow, {start_count} starts ({summary}): times faster",
        baseline / times["ergonet"],
        2,
    )
    assert errors["ergonet"] == min(errors.values())


def benchmark_small():
    weights = np.array(en.gallery.glass(100).weights)
    compare_with_numpy_loop("100 units", weights, 2, 0.002, 1, 10_000, 5)
    compare_with_numpy_loop("100 units", weights, 2, 0.02, 1, 1000, 5)
    compare_with_numpy_loop("100 units", weights, 2, 0.05, 1000, 300, 3)

    def run_sequential_loop():
        x = np.random.default_rng(0).uniform(-1, 1, 100)
        for _ in range(300):
            for unit in range(100):
                x[unit] = 0.95 * x[unit] + 0.05 * np.tanh(2 * (weights[unit] @ x))

    times = measure_min_seconds(
        3,
        baseline=run_sequential_loop,
        ergonet=lambda: en.simulate(weights, 2, 0.05, update="sequential", steps=300),
    )
    print_result("100 units, sequential: times faster", times["baseline"] / times["ergonet"], 2)
    for start_count in (1, 100):
        compare_with_solve_ivp(
            "100 units", weights, 2, start_count, 30, 3, {"RK45": 2e-9, "DOP853": 2e-9}
        )


def benchmark_large():
    weights = create_random_graph(10**6, 10**7)
    compare_with_numpy_loop("10^6 units", weights, 0.5, 0.3, 1, 200, 2)
    compare_with_numpy_loop("10^6 units", weights, 0.5, 0.3, 8, 30, 1)


def benchmark_large_flow():
    tolerances = {"DOP853": 1e-11}
    compare_with_solve_ivp(
        "10^6 units", create_random_graph(10**6, 10**7), 0.5, 1, 3, 1, tolerances
    )


BENCHMARKS = {
    "graph": benchmark_graph,
    "lattice": benchmark_lattice,
    "witness": benchmark_witness,
    "ranks": benchmark_ranks,
    "memory": benchmark_memory,
    "small": benchmark_small,
    "large": benchmark_large,
    "large_flow": benchmark_large_flow,
}

if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
