"""Randomised suite: analog networks near and far from the boundary, against dense eigenvalues.

Run it with ``./run python tests/support/analog_suite.py``, or under mpiexec. Tests run a subset.
"""

import argparse
import sys
from collections import Counter
from unittest import mock

import numpy as np
from scipy import sparse

import ergonet as en
import reference_analog as reference
from ergonet.linalg import inertia


def _create_weights(rng, unit_count):
    """Return the weights as a dense array, and in the container that the solver receives."""
    gaussian = rng.standard_normal((unit_count, unit_count))
    gaussian += gaussian.T
    kind = rng.integers(9)
    if kind < 2:
        patterns = rng.choice([-1.0, 1.0], (rng.integers(1, 6), unit_count))
        hebb = patterns.T @ patterns / unit_count * (1 - kind * np.eye(unit_count))
        return hebb, en.low_rank_hebb(patterns, diagonal=not kind)
    adjacency = np.triu(rng.random((unit_count, unit_count)) < 3 / unit_count)
    adjacency = adjacency | adjacency.T
    scales = 10 ** rng.uniform(-1, 1, unit_count)
    weights = [
        gaussian,
        gaussian * (1 - np.eye(unit_count)),
        gaussian * adjacency,
        adjacency * (1.0 - np.eye(unit_count)),
        gaussian * adjacency * np.outer(scales, scales),
        reference.create_ring(unit_count).toarray() * rng.choice([-1, 1]),
        np.eye(unit_count) - 1,
    ][kind - 2]
    return weights, sparse.csr_array(weights) if rng.random() < 0.6 else weights


def create_network(seed, large_fraction=0.1):
    """Return dense weights, the weights to pass, and the other keywords."""
    rng = np.random.default_rng(seed)
    unit_count = rng.integers(257, 520) if rng.random() < large_fraction else rng.integers(1, 13)
    dense, matrix = _create_weights(rng, unit_count)
    gain = 10 ** rng.uniform(-0.5, 0.5, rng.choice([1, unit_count])) * np.ones(unit_count)
    alpha = rng.choice([1.0, rng.uniform(0.05, 1)]) * np.ones(unit_count)
    if rng.random() < 0.3:
        alpha = rng.uniform(0.05, 1, unit_count)
    if (lowest := _compute_lowest_scaled(dense, gain, alpha)) < -1e-9:
        distance = rng.choice([0, 1.01e-4, 1e-3, 1e-2, 0.1, 0.5, 0.5, 0.9])
        gain *= (1 - distance) ** rng.choice([-1.0, 1.0]) / -lowest
    bias = rng.standard_normal(unit_count) * rng.choice([0, 0, 0, 0.01, 1]) / gain
    activation = rng.choice([*reference.ACTIVATIONS, "tanh", "tanh"])
    return dense, matrix, {"gain": gain, "alpha": alpha, "bias": bias, "activation": activation}


def _compute_lowest_scaled(weights, gain, alpha):
    scale = np.sqrt(gain * alpha / (2 - alpha))
    return np.linalg.eigvalsh(weights * np.outer(scale, scale))[0]


def check_case(seed, large_fraction=0.1):
    """Return the verdict and its basis, or a description of the failure."""
    dense, matrix, keywords = create_network(seed, large_fraction)
    gain, alpha = keywords["gain"], keywords["alpha"]
    # Every other large network is treated as too large to factorise.
    can_factorize = len(dense) < 257 or seed % 2 == 0
    is_feasible = inertia.is_factorization_feasible if can_factorize else lambda *_: False
    with mock.patch.object(inertia, "is_factorization_feasible", is_feasible):
        check = en.cycle_free(matrix, **keywords)

    margin = 1 + _compute_lowest_scaled(dense, gain, alpha)
    spectrum = np.linalg.eigvalsh(dense + np.diag((2 - alpha) / (alpha * gain)))
    if abs(check.lowest_eigenvalue - spectrum[0]) > check.error + 1e-14 * abs(spectrum).max():
        return "incorrect eigenvalue"
    # The dense eigenvalue is itself rounded relative to the norm.
    rounding = 1e-12 + 1e-14 * abs(_compute_lowest_scaled(-dense, gain, check.max_alpha))
    if _compute_lowest_scaled(dense, gain, check.max_alpha) < -1 - rounding:
        return "incorrect max_alpha"
    has_max_gain = check.max_gain < 1e9
    if has_max_gain and abs(1 + _compute_lowest_scaled(dense, check.max_gain, alpha)) > 1e-5:
        return "incorrect max_gain"
    is_odd = keywords["activation"] != "sigmoid" and not keywords["bias"].any()
    if check.verdict == "undecided":
        if margin > 1e-9 or (is_odd and margin < -1e-4):
            return "incorrect verdict: undecided"
        return f"undecided, {'singular' if margin > -1e-9 else 'no cycle found'}"
    if abs(margin) < 1e-14 or (margin > 0) != (check.verdict == "cycle-free"):
        return "incorrect verdict"
    if check.verdict == "cycles":
        if not reference.is_cycle(check.witness, dense, **keywords):
            return "incorrect witness"
        return f"cycles, {'constructed' if is_odd else 'searched for'}"
    simulation = en.simulate(
        matrix, **keywords, starts=4, steps=600 if len(dense) < 257 else 100, seed=seed
    )
    energy_increases = np.diff(simulation.energy).max() > 1e-9 * (1 + abs(simulation.energy).max())
    if simulation.periods.max() > 1 or energy_increases:
        return "incorrect dynamics"
    return f"cycle-free, {check.basis}"


def check_high_gain_case(seed, large_fraction=0.1):
    """Check the network without its bias, at up to 10^20 times its gain."""
    dense, matrix, keywords = create_network(seed, large_fraction)
    keywords["gain"] *= 10 ** np.random.default_rng(seed).uniform(1, 20)
    keywords["bias"] = 0.0
    if keywords["activation"] == "sigmoid":
        keywords["activation"] = "tanh"
    spectrum = np.linalg.eigvalsh(dense)
    margin = 1 + _compute_lowest_scaled(dense, keywords["gain"], keywords["alpha"])
    if margin > -1e-4 or spectrum[0] >= -1e-9 * abs(spectrum).max():
        return "skipped, as it may not cycle"
    witness = en.cycle_free(matrix, **keywords).witness
    if witness is None:
        return "incorrect verdict: undecided"
    if reference.is_cycle(witness, dense, **keywords):
        return "cycles"
    is_valid = reference.is_cycle_to_rounding(witness, dense, **keywords)
    return "cycles, to the rounding of the fields" if is_valid else "incorrect witness"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--large", type=float, default=0.1, help="the fraction with over 256 units")
    parser.add_argument("--scipy", action="store_true", help="run without SLEPc")
    parser.add_argument("--steep", action="store_true", help=check_high_gain_case.__doc__)
    options = parser.parse_args()
    if options.scipy:
        sys.modules["slepc4py"] = None
    is_root = en.ranks_of().rank == 0
    check_seed = check_high_gain_case if options.steep else check_case
    outcomes = Counter()
    for seed in range(options.first, options.first + options.count):
        outcome = check_seed(seed, options.large)
        outcomes[outcome] += 1
        if is_root and outcome.startswith("incorrect"):
            print(f"seed {seed}: {outcome}", flush=True)
    if is_root:
        print(dict(sorted(outcomes.items())))
    sys.exit(any(outcome.startswith("incorrect") for outcome in outcomes))


if __name__ == "__main__":
    main()
