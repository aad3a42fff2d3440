"""Timing helpers. Timings are noisy, so alternatives run interleaved and ratios are reported."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numba
import numpy as np

# The label and the `run_in_new_process` options of each way to use two cores.
TWO_CORE_CONFIGURATIONS = {"2 threads": {"threads": 2}, "2 ranks": {"ranks": 2, "threads": 1}}
_OPENMP_SPIN_SECONDS = 0.3


def run_timed(function, *arguments, **keywords):
    """Return the result of a call and its duration in seconds."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start


def time_call(function, *arguments, **keywords):
    """Return the duration of a call in seconds."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def measure_min_seconds(round_count, **functions):
    """Return each function's minimum duration over `round_count` interleaved rounds, by name."""
    times = {name: [] for name in functions}
    for _ in range(round_count):
        for name, function in functions.items():
            times[name].append(time_call(function))
            time.sleep(_OPENMP_SPIN_SECONDS)  # Idle OpenMP threads busy-wait after a call.
    return {name: min(values) for name, values in times.items()}


def run_in_new_process(module_name, function_name, *arguments, ranks=None, threads=None):
    """Call a function in a new interpreter, and return its result on rank 0 through JSON."""
    code = (
        f"import json, ergonet, {module_name}\n"
        f"result = {module_name}.{function_name}(*{arguments!r})\n"
        "if ergonet.ranks_of().rank == 0: print(json.dumps(result))"
    )
    launcher = ["mpiexec", "-n", str(ranks)] if ranks else []
    import_paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)}
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    command = [*launcher, sys.executable, "-c", code]
    return json.loads(subprocess.check_output(command, env=environment))


def print_result(label, value, target=None, is_lower_bound=True):
    """Print a measurement, and whether it meets `target`, which is a lower or an upper bound."""
    line = f"{label}: {value:.3g}"
    if target is not None:
        is_met = value >= target if is_lower_bound else value <= target
        relation = "at least" if is_lower_bound else "at most"
        line += f" ({relation} {target:g}: {'met' if is_met else 'MISSED'})"
    print(line, flush=True)


def run_benchmarks(benchmarks):
    """Run the functions in `benchmarks` that the command line names, or all of them."""
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()


def get_peak_gigabytes():
    """Return this process's peak memory; ``ru_maxrss`` would include its parent's."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


@numba.njit(parallel=True, cache=True)
def _fill_transition_matrix(matrix, weights, thresholds, beta):
    unit_count = len(weights)
    for state in numba.prange(len(matrix)):
        row = matrix[state]
        row[0] = 1.0
        for unit in range(unit_count):
            field = -thresholds[unit]
            for source in range(unit_count):
                field += weights[unit, source] * (2 * ((state >> source) & 1) - 1)
            up, down = 1 / (1 + np.exp(-2 * beta * field)), 1 / (1 + np.exp(2 * beta * field))
            lower, upper = row[: 1 << unit], row[1 << unit : 2 << unit]
            for index in range(lower.size):
                upper[index] = lower[index] * up
            for index in range(lower.size):
                lower[index] *= down


def build_dense_matrix(network):
    """Return P for a tanh network, built on all cores with one or two multiplications per entry."""
    matrix = np.empty((2**network.size, 2**network.size))
    _fill_transition_matrix(matrix, network.weights, network.thresholds, network.beta[0])
    return matrix
