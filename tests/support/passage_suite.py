"""Passage times, committors and gaps of seeded networks, against high-precision references.

Run the full suite with ``./run python tests/support/passage_suite.py``, optionally under mpiexec.
The unit tests run a subset.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.special import logsumexp

import accuracy_suite
import ergonet as en
import reference_passage

QUANTITIES = ("passage", "committor", "gap")
ACCEPTED_OUTCOMES = ("correct", "not applicable")


def create_network_parameters(seed, max_units, method):
    if method == "populations":
        return accuracy_suite.generate_exchangeable_options(seed, max_units)
    is_sequential = method == "sequential" or (method in ("auto", "direct") and seed % 4 == 3)
    update = "sequential" if is_sequential else "parallel"
    return accuracy_suite.generate_network_options(seed, max_units) | {"update": update}


def create_state_sets(seed, unit_count):
    """Return a start, a target and a set to avoid: as arguments for Ergonet, and as indices."""
    rng, states = np.random.default_rng([seed, 1]), np.arange(1 << unit_count)
    while True:
        arguments, index_sets = [], []
        for _ in range(3):
            centre = int(rng.choice([0, states[-1], rng.choice(states)]))
            radius = int(rng.integers(unit_count // 2 + 1))
            if rng.random() >= 0.3:
                radius = 0
            arguments.append(en.ball(centre, radius) if radius else centre)
            index_sets.append(states[np.bitwise_count(states ^ centre) <= radius])
        if not np.intersect1d(*index_sets[1:]).size:
            return arguments, index_sets


def compute_reference(quantity, seed, parameters):
    """Return the two gaps, or the logarithm of the passage time or the committor."""
    if quantity == "gap":
        return reference_passage.compute_gaps(**parameters)
    start, target, avoid = create_state_sets(seed, len(parameters["weights"]))[1]
    if quantity == "passage":
        logs = reference_passage.compute_log_passages(target, **parameters)[0][start]
    else:
        logs = reference_passage.compute_log_passages(target, avoid, **parameters)[1][start]
    return logs.max() if np.isinf(logs.max()) else logsumexp(logs) - np.log(start.size)


def compare_with_reference(quantity, seed, parameters, expected, method):
    """Return one of `ACCEPTED_OUTCOMES`, "unconverged" or "incorrect", and the relative error."""
    try:
        network = en.Network(**parameters)
        if quantity == "gap":
            return _compare_gaps(en.spectrum(network, 2, method=method), expected)
        return _compare_passage(quantity, seed, network, expected, method)
    except en.InputError as error:
        if "does not apply" not in str(error):
            raise
        return "not applicable", 0.0


def _compare_passage(quantity, seed, network, log_expected, method):
    sets = create_state_sets(seed, network.size)[0]
    uses_log = bool(700 < abs(log_expected) < 2000)
    options = {"weights": "uniform", "method": method, "log": uses_log}
    try:
        if quantity == "passage":
            actual = en.passage_time(network, *sets[:2], **options)
        else:
            actual = en.committor(network, *sets, **options)
    except en.TooLarge:
        return "correct" if 2000 <= log_expected < np.inf else "incorrect", 0.0
    except en.ConvergenceError:
        return "unconverged", 0.0
    log_actual = actual
    if not uses_log:
        log_actual = np.log(actual) if actual else -np.inf
        log_expected = log_expected if log_expected > -2000 else -np.inf
    error = 0.0 if log_actual == log_expected else abs(log_actual - log_expected)
    return "correct" if error <= 1e-8 else "incorrect", error


def _compare_gaps(spectrum, expected_gaps):
    outcome, max_error = "correct", 0.0
    for name, expected in zip(("gap", "real_gap"), expected_gaps, strict=True):
        actual, (low, high) = getattr(spectrum, name), getattr(spectrum, f"{name}_range")
        if not low * (1 - 1e-9) <= expected <= high * (1 + 1e-9):
            return "incorrect", np.inf
        if actual is not None:
            max_error = max(max_error, abs(actual - expected) / (expected or 1))
        elif high > 1e-308:
            outcome = "unconverged"
    return "incorrect" if max_error > 1e-6 else outcome, max_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("quantities", nargs="*", default=QUANTITIES, help=" ".join(QUANTITIES))
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300, help="the number of seeds")
    parser.add_argument("--units", type=int, help="the largest N: by default 9, and 5 for gaps")
    parser.add_argument("--method", default="factored")
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the references")
    parser.add_argument("--scipy", action="store_true", help="use SciPy instead of SLEPc")
    options = parser.parse_args()
    if options.scipy:
        sys.modules["slepc4py"] = None

    comm, has_failed = en.ranks_of(), False
    for quantity in options.quantities:
        outcomes, max_error = Counter(), 0.0
        max_units = options.units or (5 if quantity == "gap" else 9)
        for seed in range(options.first, options.first + options.count):
            parameters = create_network_parameters(seed, max_units, options.method)
            family = "classes" if options.method == "populations" else parameters["update"]
            file_name = f"{quantity}-{family}-{max_units}-{seed}.npy"
            path = options.keep / file_name if options.keep else None
            expected = None
            if comm.rank == 0:
                expected = accuracy_suite.load_or_compute(
                    path, compute_reference, quantity, seed, parameters
                )
            expected = comm.allgather_object(expected)[0]
            case = quantity, seed, parameters
            outcome, error = compare_with_reference(*case, expected, options.method)
            outcomes[outcome] += 1
            max_error = max(max_error, error)
            if outcome not in ACCEPTED_OUTCOMES and comm.rank == 0:
                print(f"seed {seed}: {outcome}", en.Network(**parameters), expected, flush=True)
        if comm.rank == 0:
            print(f"{quantity}: {dict(outcomes)}; largest error {max_error:.1e}", flush=True)
        has_failed |= outcomes["incorrect"] > 0 or outcomes["unconverged"] > options.count / 100
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
