"""Randomised accuracy suite: iterative stationary solves against reference GTH elimination.

Run it with ``./run python tests/support/accuracy_suite.py``, optionally under mpiexec.
The unit tests run a subset of its seeds.
"""

import argparse
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import cupy_emulator
import ergonet as en
import reference

RESPONSES = list(reference.UP_PROBABILITY_FUNCTIONS)
FULL_SUPPORT_RESPONSES = [name for name in RESPONSES if name not in ("linear", "sign", "plateau")]
TOL = 1e-8


def _choose_item(rng, items):
    return items[rng.integers(len(items))]


def _generate_beta(rng):
    """Draw β from 0.01 to 60. Half of the draws exceed 3, because solvers fail at low noise."""
    return np.exp(rng.uniform(np.log(rng.choice([0.01, 3.0])), np.log(60)))


def _generate_mask(rng, n, in_degree):
    return (rng.random((n, n)) < in_degree / n).astype(float)


def _generate_threshold_candidates(rng, n):
    return [np.zeros(n), 0.1 * rng.standard_normal(n), rng.integers(-1, 2, n).astype(float)]


def _generate_alpha_candidates(rng, labels, class_count):
    scalar = 10 ** rng.uniform(-2, 0)
    per_class = 10 ** rng.uniform(-2, 0, class_count)
    return [1.0, 1.0, 1.0, 0.01, scalar, per_class[labels]]


def _generate_weights(rng, n):
    gaussian = rng.standard_normal((n, n)) / np.sqrt(n)
    patterns = rng.choice([-1.0, 1.0], (rng.integers(1, 5), n))
    hebbian = patterns.T @ patterns / n
    shift = np.roll(np.eye(n), 1, axis=0)
    candidates = [
        gaussian,
        (gaussian + gaussian.T) / np.sqrt(2) * (1 - np.eye(n)),
        hebbian,
        hebbian * (1 - np.eye(n)),
        hebbian + 0.2 * gaussian,
        rng.integers(-2, 3, (n, n)).astype(float),
        rng.integers(-2, 3, (n, n)) * _generate_mask(rng, n, in_degree=2.5),
        gaussian * _generate_mask(rng, n, in_degree=3) * np.sqrt(n / 3),
        shift + rng.integers(2) * shift.T + 0.1 * rng.integers(2) * gaussian,
        rng.choice([-1, 1]) * np.eye(n) + 0.7 * gaussian,
    ]
    return _choose_item(rng, candidates)


def generate_network_options(seed, max_units=11):
    """Return keywords of `Network` with any response, tie rule and coding, and α down to 0.01."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, max_units + 1))
    weights = _generate_weights(rng, n)
    threshold_candidates = _generate_threshold_candidates(rng, n)
    beta = _generate_beta(rng)
    alpha_candidates = _generate_alpha_candidates(rng, np.arange(n), n)
    return {
        "weights": weights,
        "thresholds": _choose_item(rng, threshold_candidates),
        "beta": beta * rng.uniform(0.3, 1, n) if rng.random() < 0.15 else beta,
        "response": str(rng.choice(["tanh", "tanh", *RESPONSES])),
        "alpha": _choose_item(rng, alpha_candidates),
        "tie": str(rng.choice(["random", "up", "keep"])),
        "coding": "01" if rng.random() < 0.15 else "pm1",
    }


def generate_spin_flip_options(seed):
    """Return keywords of a high-noise network just large enough for spin-flip lumped products."""
    rng = np.random.default_rng(seed)
    return {
        "weights": _generate_weights(rng, 12) + 0.1 * rng.standard_normal((12, 12)),
        "beta": np.exp(rng.uniform(np.log(0.3), np.log(3))),
        "response": str(rng.choice(["tanh", "tanh", "laplace", "gaussian", "arctan"])),
    }


def solve_spin_flip_reference(**network_options):
    """Solve the lumped chain in double precision, which is faster and does not underflow here."""
    from quantecon import gth_solve

    matrix = reference.build_transition_matrix(**network_options)
    upper_left, upper_right = np.hsplit(np.vsplit(matrix, 2)[0], 2)
    first_half = gth_solve(upper_left + upper_right[:, ::-1]) / 2
    return np.append(first_half, first_half[::-1])


def generate_exchangeable_options(seed, max_units=9):
    """Return keywords of a network with exchangeable units, permuted and partly sign-flipped."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, max_units + 1))
    class_count = int(rng.integers(1, min(n, 6)))
    extra_labels = rng.integers(0, class_count, n - class_count)
    labels = rng.permutation(np.append(np.arange(class_count), extra_labels))
    response = str(rng.choice(["tanh", *FULL_SUPPORT_RESPONSES]))
    signs = np.ones(n) if "scipy" in response else rng.choice([-1.0, 1.0], n)
    patterns = rng.choice([-1.0, 1.0], (rng.integers(1, 5), class_count))
    gaussian = rng.standard_normal((class_count, class_count)) / np.sqrt(n)
    candidates = [patterns.T @ patterns / n, gaussian, gaussian + gaussian.T, np.rint(3 * gaussian)]
    weights = _choose_item(rng, candidates)[np.ix_(labels, labels)] * np.outer(signs, signs)
    diagonals = [weights.diagonal().copy(), 0.0, rng.standard_normal(class_count)[labels]]
    np.fill_diagonal(weights, _choose_item(rng, diagonals))
    thresholds = _choose_item(rng, _generate_threshold_candidates(rng, class_count))[labels] * signs
    beta = _generate_beta(rng)
    alpha_candidates = _generate_alpha_candidates(rng, labels, class_count)
    coding = "01" if rng.random() < 0.2 else "pm1"
    return {
        "weights": weights,
        "thresholds": thresholds + (weights.sum(axis=1) / 2 if coding == "01" else 0),
        "beta": beta * rng.uniform(0.3, 1, class_count)[labels] if rng.random() < 0.15 else beta,
        "response": response,
        "alpha": _choose_item(rng, alpha_candidates),
        "coding": coding,
        "update": "sequential" if seed % 4 == 3 else "parallel",
    }


def compare_with_reference(network_options, expected, method="factored", device="cpu"):
    """Solve, and return the outcome and the result, which is None if the solver raised.

    `expected` is the reference distribution, or None if that is not unique. The outcome is
    "correct", "not unique", "rejected" (`ConvergenceError`), "incorrect" (an error above `TOL`) or
    "invalid estimate" (an error estimate below the error or above `TOL`).
    """
    try:
        result = en.stationary(en.Network(**network_options), method=method, device=device)
    except en.NotErgodic:
        return "not unique" if expected is None else "incorrect", None
    except en.ConvergenceError:
        return "rejected", None
    if expected is None:
        return "incorrect", result
    error = reference.compute_relative_error(result.probabilities(), expected)
    if not error <= TOL:  # This includes NaN.
        return "incorrect", result
    return "correct" if error <= result.error <= TOL else "invalid estimate", result


def load_or_compute(cache_path, compute, *arguments):
    """Return ``compute(*arguments)``, cached in the file `cache_path` unless that is None."""
    if cache_path and cache_path.exists():
        value = np.load(cache_path)[()]
        return value if value.size else None
    value = compute(*arguments)
    if cache_path:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache_path, [] if value is None else value)
    return value


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="first seed")
    parser.add_argument("--count", type=int, default=1000, help="number of seeds")
    parser.add_argument("--units", type=int, default=11, help="maximum number of units")
    parser.add_argument("--method", default="factored")
    parser.add_argument("--keep", type=Path, help="cache directory for reference distributions")
    parser.add_argument("--scipy", action="store_true", help="disable SLEPc")
    parser.add_argument("--mirrored", action="store_true", help="12 units, high noise and θ = 0")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--emulate", action="store_true", help="replace CuPy by its emulator")
    return parser.parse_args()


def generate_case(seed, arguments):
    """Return the network's keywords and its reference distribution, from rank 0. Collective."""
    solve_reference = reference.solve_stationary
    if arguments.mirrored:
        family = "mirrored"
        network_options = generate_spin_flip_options(seed)
        solve_reference = solve_spin_flip_reference
    elif arguments.method == "populations":
        family = "populations"
        network_options = generate_exchangeable_options(seed, arguments.units)
    else:
        family = "sequential" if arguments.method == "sequential" else "parallel"
        network_options = generate_network_options(seed, arguments.units) | {"update": family}
    expected = None
    if en.ranks_of().rank == 0:
        file_name = f"{family}-{arguments.units}-{seed}.npy"
        cache_path = arguments.keep / file_name if arguments.keep else None
        expected = load_or_compute(cache_path, partial(solve_reference, **network_options))
    return network_options, en.ranks_of().allgather_object(expected)[0]


def main():
    arguments = parse_arguments()
    if arguments.emulate:
        cupy_emulator.install()
    if arguments.scipy:
        sys.modules["slepc4py"] = None

    is_root = en.ranks_of().rank == 0
    outcome_counts = Counter()
    product_counts = []
    max_error = max_error_ratio = 0.0
    for seed in range(arguments.first, arguments.first + arguments.count):
        network_options, expected = generate_case(seed, arguments)
        outcome, result = compare_with_reference(
            network_options, expected, arguments.method, arguments.device
        )
        outcome_counts[outcome] += 1
        if outcome == "correct":
            error = reference.compute_relative_error(result.probabilities(), expected)
            max_error = max(max_error, error)
            max_error_ratio = max(max_error_ratio, error / result.error)
            product_counts.append(result.steps)
        elif outcome != "not unique" and is_root:
            print(f"seed {seed}: {outcome}", en.Network(**network_options), flush=True)
    if not is_root:
        return
    print(dict(outcome_counts))
    print(f"largest error {max_error:.1e}; largest ratio to its estimate {max_error_ratio:.2f}")
    percentiles = np.percentile(product_counts, [50, 99, 100])
    print("matrix-vector products: median {:.0f}, 99% {:.0f}, maximum {:.0f}".format(*percentiles))
    incorrect_count = outcome_counts["incorrect"] + outcome_counts["invalid estimate"]
    if incorrect_count or outcome_counts["rejected"] > arguments.count / 100:
        sys.exit(1)


if __name__ == "__main__":
    main()
