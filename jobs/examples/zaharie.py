"""Table 1 and the two figures of D. Zaharie's *A Markovian Study of Recurrent Neural Networks
with Stochastic Dynamics*. Run ``python jobs/examples/zaharie.py [DIRECTORY]``.

The paper's patterns are not known, so these are random; each set adds one to the set before.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import ergonet as en

UNIT_COUNT = 9
PROBABILITIES = (0.5, 0.6, 0.7, 0.8, 0.9, 0.99, 0.999)
RESPONSES = {"1": "logistic", "2": "laplace"}
PATTERNS = en.gallery.random_patterns(UNIT_COUNT, 6, seed=0)
LINE_STYLES = ("-", "--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)))


def print_table() -> None:
    print(f"Table 1: the minimum beta for stable orthogonal patterns, N = {UNIT_COUNT}")
    print("1 - eps", *(f"{probability:9}" for probability in PROBABILITIES))
    for number, response in RESPONSES.items():
        bounds = (en.beta_bound(UNIT_COUNT, probability, response) for probability in PROBABILITIES)
        print(f"K{number}     ", *(f"{bound:9.6f}" for bound in bounds))
    print("The paper truncates these, and misprints K2 at 0.9 as 3.7062.")


def plot_figure(number: str, response: str) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    betas = np.linspace(0, 20, 101)
    for pattern_count, line_style in enumerate(LINE_STYLES, start=2):
        patterns = PATTERNS[:pattern_count]
        networks = (en.hebbian(patterns, beta=beta, response=response) for beta in betas)
        min_probabilities = [en.holding(network, patterns).holding.min() for network in networks]
        axes.plot(betas, min_probabilities, linestyle=line_style, label=f"p = {pattern_count}")
    axes.set(
        xlabel="β", ylabel="minimum P(ξ, ξ) of the stored patterns", xlim=(0, 20), ylim=(0, 1.02)
    )
    axes.set_title(f"N = {UNIT_COUNT}, response $g_{number}$ ({response})")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def main(output_directory: Path) -> None:
    print_table()
    output_directory.mkdir(parents=True, exist_ok=True)
    for number, response in RESPONSES.items():
        path = output_directory / f"zaharie-g{number}.png"
        plot_figure(number, response).savefig(path, dpi=150)
        print(f"Wrote {path}")


if __name__ == "__main__" and en.ranks_of().rank == 0:
    main(Path(*sys.argv[1:2]))
