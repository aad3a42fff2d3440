"""Solve three networks, and compare the first solution with that of a standard eigensolver."""

import time

import numpy as np
from rich.console import Console
from scipy.sparse.linalg import eigs

import ergonet as en

from .cli.printing.solve import print_solve_summary
from .cli.printing.terminal import create_console
from .cli.progress import report_progress
from .cli.solve import solve_network, summarize_results


def _solve_with_arpack(network: en.Network) -> tuple[np.ndarray, float]:
    """Return the normalised leading left eigenvector of P from ARPACK, and its L1 residual."""
    transpose = en.transition_operator(network).T
    initial_vector = np.ones(transpose.shape[0])
    _, eigenvectors = eigs(transpose, k=1, which="LR", v0=initial_vector, tol=1e-13)
    eigenvector = eigenvectors[:, 0].real
    distribution = eigenvector / eigenvector.sum()
    return distribution, float(np.abs(transpose @ distribution - distribution).sum())


def _solve_and_print(console: Console, title: str, network: en.Network) -> en.Results:
    console.rule(title)
    start_time = time.perf_counter()
    with report_progress() as progress:
        results = solve_network(network, progress=progress)
    print_solve_summary(summarize_results(results), console)
    seconds = time.perf_counter() - start_time
    console.print(f"\nSolved in {seconds:.1f} s on {en.ranks_of().size} ranks.\n")
    return results


def main() -> None:
    """Run the demonstration. Collective."""
    console = create_console()
    console.quiet = en.ranks_of().rank > 0

    network = en.gallery.hebbian(14, patterns=3, asymmetry=0.1, thresholds=0.02, beta=12, seed=1)
    title = "A Hebbian memory of three patterns, with asymmetric noise"
    distribution = _solve_and_print(console, title, network).stationary
    assert distribution is not None
    exact = distribution.probabilities()
    estimate, residual = _solve_with_arpack(network)
    state, probability = next(iter(distribution.likeliest(1).items()))
    console.print(
        f"A standard eigensolver (SciPy's eigs) reports success, with a residual of "
        f"{residual:.0e}, but gives {state} the probability {estimate[exact.argmax()]:.4f} instead "
        f"of {probability:.4f}. Its L1 error is {np.abs(estimate - exact).sum():.2f}.\n"
    )

    title = "The budding-yeast cell cycle (Li, Long, Lu, Ouyang and Tang 2004)"
    _solve_and_print(console, title, en.gallery.yeast(persistence=0.5, beta=6))
    console.print(
        "The most probable state, with only Cdh1 and Sic1 active, is the cell's resting G1 phase.\n"
    )

    title = "A ring of mutually inhibiting units, which oscillates with period 2"
    _solve_and_print(console, title, en.gallery.ring(10, coupling=-1, beta=1.5))


if __name__ == "__main__":
    main()
