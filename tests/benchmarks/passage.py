"""A first-passage time and six eigenvalues, against deeptime on a numba-built dense P.

Usage: ./run pip install deeptime; ./run benchmark passage [time] [values] [memory]
"""

import multiprocessing

import numpy as np
from scipy.sparse.linalg import eigs
from timing import (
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

TIMEOUT_FACTOR = 20  # The timeout of deeptime's dense eigensolver, in multiples of Ergonet's time.


def build_glass(unit_count):
    return en.gallery.asymmetric_glass(unit_count, beta=1.5, seed=104, thresholds=0.1)


def compute_passage_time(network):
    return en.passage_time(network, "+" * network.size, "-" * network.size)


def compute_eigenvalues(network):
    return en.spectrum(network, ends=False).eigenvalues


TASKS = {"a passage time": compute_passage_time, "six eigenvalues": compute_eigenvalues}


def benchmark_passage_time():
    from deeptime.markov.tools.analysis import mfpt

    network = build_glass(14)
    result = compute_passage_time(network)
    # Without an origin set, mfpt does not compute the stationary distribution.
    peer_result, peer_seconds = run_timed(lambda: mfpt(build_dense_matrix(network), 0)[-1])
    seconds = measure_min_seconds(3, ergonet=lambda: compute_passage_time(network))["ergonet"]
    assert abs(peer_result / result - 1) < 1e-6
    label = f"N = 14: a passage time in {seconds:.2f} s, times faster than deeptime"
    print_result(label, peer_seconds / seconds, 5)


def _compute_deeptime_eigenvalues(start_event):
    from deeptime.markov.tools.analysis import eigenvalues

    build_dense_matrix(build_glass(4))
    start_event.set()
    eigenvalues(build_dense_matrix(build_glass(14)), k=6)


def benchmark_eigenvalues():
    network = build_glass(14)
    eigenvalues = compute_eigenvalues(network)
    arpack_results = []
    times = measure_min_seconds(
        1,
        leading=lambda: compute_eigenvalues(network),
        extremal=lambda: en.spectrum(network),
        arpack=lambda: arpack_results.append(eigs(build_dense_matrix(network), 6, tol=1e-10)[0]),
    )
    assert np.allclose(np.sort(abs(arpack_results[0])), np.sort(abs(eigenvalues)), atol=1e-8)
    label = f"N = 14: six eigenvalues in {times['leading']:.2f} s, times faster than eigs"
    print_result(label, times["arpack"] / times["leading"])
    label = f"N = 14: with the real gap and the lowest eigenvalue in {times['extremal']:.2f} s"
    print_result(f"{label}, times faster than eigs", times["arpack"] / times["extremal"], 2)

    context = multiprocessing.get_context("spawn")
    start_event = context.Event()
    process = context.Process(target=_compute_deeptime_eigenvalues, args=[start_event])
    process.start()
    start_event.wait()
    peer_seconds = time_call(process.join, TIMEOUT_FACTOR * times["leading"])
    assert process.exitcode in (None, 0)
    suffix = " (timed out)" if process.is_alive() else ""
    process.kill()
    print_result(f"N = 14: times faster than deeptime{suffix}", peer_seconds / times["leading"], 5)


def measure_task(name):
    return time_call(TASKS[name], build_glass(18)), get_peak_gigabytes()


def benchmark_memory():
    for name in TASKS:
        seconds, gigabytes = run_in_new_process("passage", "measure_task", name)
        print_result(f"N = 18: {name} in {seconds:.0f} s, GB", gigabytes, 2, is_lower_bound=False)


BENCHMARKS = {
    "time": benchmark_passage_time,
    "values": benchmark_eigenvalues,
    "memory": benchmark_memory,
}

if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
