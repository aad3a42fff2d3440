"""Reference observables from the dense matrix. As a script, it runs the checks on several ranks."""

import math
import sys
from pathlib import Path

import mpmath as mp
import numpy as np

import accuracy_suite
import ergonet as en
import reference
from ergonet import planning
from ergonet_jobs.cli.solve import solve_network

SCALARS = "entropy", "entropy_rate", "mutual_information", "entropy_production"
LAGS = 0, 1, 2, 4


def compute_observables(parameters, distribution=None):
    """Return the four scalars and the correlations at `LAGS`, in extended precision."""
    mantissas, exponents = reference.build_extended_matrix(**parameters)
    if distribution is None:
        distribution = reference.solve_stationary(**parameters)
    distribution = distribution.astype(np.longdouble)
    with np.errstate(divide="ignore"):
        log_matrix = np.log(mantissas.astype(np.longdouble)) + exponents * np.log(np.longdouble(2))
    matrix = np.exp(log_matrix)
    mask = (distribution[:, None] > 0) & (mantissas > 0)
    fluxes = (distribution[:, None] * matrix)[mask]
    log_forward, log_reverse = log_matrix[mask], log_matrix.T[mask]
    positive = distribution[distribution > 0]
    entropy, rate = -positive @ np.log(positive), -fluxes @ log_forward
    production = math.inf if np.isinf(log_reverse).any() else fluxes @ (log_forward - log_reverse)
    results = dict(zip(SCALARS, (entropy, rate, entropy - rate, production), strict=True))
    bits = (np.arange(distribution.size)[:, None] >> np.arange(len(parameters["weights"]))) & 1
    values = means = bits if parameters.get("coding") == "01" else 2 * bits - 1
    for lag in range(LAGS[-1] + 1):
        results[lag] = ((means.T * distribution) @ values).astype(float)
        means = matrix @ means
    return results


def compute_multiprecision_scalars(parameters):
    """Return the four scalars with a small relative error at any magnitude. For a few units."""
    with mp.workdps(500):
        n, beta = len(parameters["weights"]), parameters["beta"]
        states = [[2 * (state >> unit & 1) - 1 for unit in range(n)] for state in range(2**n)]
        response = reference.UP_PROBABILITY_FUNCTIONS[parameters.get("response", "tanh")]
        alpha = mp.mpf(parameters.get("alpha", 1))

        def compute_transition(source, target):
            fields = mp.matrix(parameters["weights"]) * mp.matrix(source) - parameters["thresholds"]
            factors = [
                alpha * response(beta * field * new) + (1 - alpha if old == new else 0)
                for field, old, new in zip(fields, source, target, strict=True)
            ]
            if parameters.get("update") != "sequential":
                return mp.fprod(factors)
            flipped = [unit for unit in range(n) if source[unit] != target[unit]]
            if len(flipped) > 1:
                return 0
            return (factors[flipped[0]] if flipped else mp.fsum(factors)) / n

        matrix = mp.matrix([[compute_transition(x, y) for y in states] for x in states])
        system = matrix.T - mp.eye(2**n)
        system[0, :] = mp.ones(1, 2**n)
        pi = mp.lu_solve(system, mp.eye(2**n)[:, 0])
        edges = [(i, j) for i, j in np.ndindex(2**n, 2**n) if matrix[i, j]]
        terms = [(pi[i] * matrix[i, j], matrix[i, j], matrix[j, i]) for i, j in edges]
        entropy = -mp.fsum(p * mp.log(p) for p in pi)
        rate = -mp.fsum(flux * mp.log(forward) for flux, forward, _ in terms)
        production = mp.fsum(flux * mp.log(forward / reverse) for flux, forward, reverse in terms)
        values = map(float, (entropy, rate, entropy - rate, production))
        return dict(zip(SCALARS, values, strict=True))


def assert_observables_match(result, expected, max_error=1e-6, comm=None):
    """Assert that each value is within its stated error, and that this is below `max_error`."""
    for name in SCALARS:
        options = {"comm": comm} if name == "entropy_production" else {}
        value, error = getattr(result, name)(**options), result.error_of(name, comm=comm)
        assert type(value) is float and value >= 0, name
        if math.isinf(expected[name]):
            assert value == math.inf
            continue
        tolerance = error + 1e-13 * (1 + value)  # The second term is the reference's error.
        assert abs(value - expected[name]) <= tolerance, (name, value, expected[name], error)
        assert error <= max_error * (1 + value + expected["entropy_rate"]), (name, error)
    for lag in LAGS:
        error = result.error_of("correlation", lag, comm=comm)
        deviation = np.abs(result.correlation(lag, comm=comm) - expected[lag]).max()
        assert deviation <= error <= max_error, lag


def create_disconnected_parameters(update, **overrides):
    """Return the parameters of 9 units in three components, which are solved separately."""
    rng = np.random.default_rng(3)
    labels = np.array([0, 1, 0, 2, 1, 1, 0, 1, 0])
    weights = rng.standard_normal((9, 9)) * (labels[:, None] == labels)
    parameters = {"weights": weights, "thresholds": rng.standard_normal(9) / 3, "beta": 1.5}
    return parameters | {"update": update} | overrides


def create_low_noise_parameters(update, **overrides):
    """Return the parameters of a network whose truncation has an error bound."""
    pattern = np.array([1, -1, 1, 1, -1, 1, -1, -1])
    noise = np.random.default_rng(1).standard_normal((8, 8))
    weights = np.outer(pattern, pattern) / 8 + 0.08 * noise
    return {"weights": weights, "thresholds": -pattern, "beta": 2.0, "update": update} | overrides


def check_on_ranks():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    planning.MAX_DENSE_OBSERVABLE_STATES = 0
    dense = accuracy_suite.generate_network_options(5, 6) | {
        "response": "laplace",
        "alpha": 0.6,
        "beta": 2.0,
    }
    cases = [(dense, "auto", 1e-6), (dense | {"update": "sequential"}, "auto", 1e-6)]
    cases += [
        (accuracy_suite.generate_exchangeable_options(seed, 7), "populations", 1e-6)
        for seed in (1, 3)
    ]
    cases += [(create_disconnected_parameters("parallel", alpha=0.5), "auto", 1e-6)]
    cases += [(create_low_noise_parameters("parallel", alpha=0.8), "truncated", 1e-3)]
    for parameters, method, max_error in cases:
        result = en.stationary(en.Network(**parameters), method=method)
        expected = compute_observables(parameters)
        if world.rank == 0:  # A result cached on one rank must not deadlock the others.
            assert_observables_match(result, expected, max_error, comm=MPI.COMM_SELF)
        assert_observables_match(result, expected, max_error)

    # Each rank runs the task on a different network.
    parameters = dense | {"beta": 1.0 + world.rank}
    results = solve_network(en.Network(**parameters), lag=2, comm=MPI.COMM_SELF)
    expected = compute_observables(parameters)[2]
    np.testing.assert_allclose(results.observables.lagged_correlation, expected, atol=1e-10)
    en.plots.save("all.svg", en.Results(spectrum=results.spectrum))
    assert [path.name for path in Path().iterdir()] == ["all.svg"]
    if world.rank == 0:
        print(f"passed on {world.size} ranks")


if __name__ == "__main__":
    sys.exit(check_on_ranks())
