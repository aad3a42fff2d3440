"""Time every feature in Python, on the command line, under mpiexec and in a peer library.

Usage: ./run benchmark overview [words in a feature's name]

Prints a Markdown table. The Python time excludes compilation. The commands' times include start-up,
input and output.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import peers
from scipy import sparse
from timing import run_timed, time_call

import ergonet as en
import ergonet_jobs
from ergonet_jobs.cli.memories import PARTS

sys.path += [str(Path(__file__).parents[1] / name) for name in (".", "support")]
from reference_analog import create_random_graph

SEED = 7001
THRESHOLD = 0.1
BETAS = (1.5, 10)
COLUMNS = ["Feature", "Case", "Python", "Command", "2 ranks", "Peer", "Peer / Python"]


@dataclass
class Case:
    """One table row. The peer is wrong if its result differs from Ergonet's by more than `rtol`."""

    feature: str
    label: str
    run_ergonet: Callable
    command: str
    run_peer: Callable | None = None
    rtol: float = 1e-6


def build_memories_command(part):
    """Return the template of a ``memories`` command that computes only `part`."""
    return "memories {} --skip " + ",".join(name for name in PARTS if name != part)


def compute_probabilities(network):
    return en.stationary(network).probabilities()


def compute_means(network):
    return en.stationary(network).mean


def compute_gap(network):
    return en.spectrum(network).gap


def compute_passage_time(network):
    return en.passage_time(network, 2**network.size - 1, 0)


def compute_entropy_production(network):
    return en.stationary(network).entropy_production()


def compute_largest_basin_size(network):
    return en.attractors(network)[0].basin_size


def generate_chain_cases(directory):
    glass = en.gallery.asymmetric_glass
    hebbian = partial(en.gallery.hebbian, asymmetry=0.1)
    two_patterns = partial(en.gallery.hebbian, patterns=2)

    # Each task is Ergonet's function, the command template and the peer's function.
    stationary = compute_probabilities, "solve {} -k 0", peers.solve_stationary
    means = compute_means, "solve {} -k 0", None
    spectrum = compute_gap, "solve {}", peers.compute_gap
    passage_command = build_memories_command("passage_time") + " --start {up} --target {down}"
    passage = compute_passage_time, passage_command, peers.compute_passage_time
    metastable = en.metastable_sets, build_memories_command("landscape"), None
    entropy_command = "solve {} -k 0 --observables"
    entropy = compute_entropy_production, entropy_command, peers.compute_entropy_production
    attractors_command = build_memories_command("attractors")
    attractors = compute_largest_basin_size, attractors_command, peers.compute_largest_basin_size
    features = [
        ("Stationary, dense", glass, (8, 14), stationary),
        ("Stationary, noisy Hebb", hebbian, (13,), stationary),
        ("Stationary, 3 inputs", en.gallery.diluted, (14,), stationary),
        ("Stationary, sequential", partial(glass, update="sequential"), (16,), stationary),
        ("Stationary, 2 patterns", two_patterns, (30,), means),
        ("Spectrum", glass, (8, 13), spectrum),
        ("Passage time", hebbian, (8, 13), passage),
        ("Metastable sets", hebbian, (12,), metastable),
        ("Entropy production", glass, (8, 13), entropy),
        ("Attractors", en.gallery.glass, (12, 20), attractors),
    ]
    for feature, build_network, unit_counts, (compute, template, compute_peer) in features:
        betas = BETAS[:1] if feature == "Attractors" else BETAS
        for unit_count in unit_counts:
            for beta in betas:
                network = build_network(unit_count, seed=SEED, beta=beta, thresholds=THRESHOLD)
                np.save(directory / "w.npy", network.weights)
                options = f"w.npy --beta {beta} --thresholds {THRESHOLD} --update {network.update}"
                command = template.format(options, up="1" * unit_count, down="0" * unit_count)
                run_peer = partial(compute_peer, network) if compute_peer else None
                label = f"N = {unit_count}, β = {beta:g}"
                yield Case(feature, label, partial(compute, network), command, run_peer)


def generate_analog_cases(directory):
    for unit_count, steps in ((100, 10_000), (200_000, 100)):
        weights = create_random_graph(unit_count, 10 * unit_count, SEED)
        start = np.random.default_rng(SEED).uniform(-1, 1, unit_count)
        sparse.save_npz(directory / "w.npz", weights, compressed=False)
        np.save(directory / "x.npy", start)

        def compute_lowest_eigenvalue(weights=weights):
            return en.cycle_free(weights, 0.1).lowest_weight_eigenvalue

        def compute_final_state(weights=weights, start=start, steps=steps):
            return en.simulate(weights, 0.3, 1e-3, starts=start[None], steps=steps).final[0]

        label = f"{unit_count:,} units"
        command = "cycle-free w.npz --gain 0.1"
        run_peer = partial(peers.compute_lowest_eigenvalue, weights)
        yield Case("Cycle-free check", label, compute_lowest_eigenvalue, command, run_peer, 1e-5)
        command = f"simulate w.npz --gain 0.3 --alpha 1e-3 --starts x.npy --steps {steps}"
        run_peer = partial(peers.simulate_map, weights, 0.3, 1e-3, start, steps)
        label += f", {steps:,} steps"
        yield Case("Simulation", label, compute_final_state, command, run_peer)


def generate_batch_cases(directory):
    job_path = directory / "job.toml"
    job_path.write_text(
        'tasks = ["stationary"]\n[network]\ngallery = "asymmetric_glass"\nn = 8\n'
        f"[sweep]\nseed = {{ from = {SEED}, to = {SEED + 299} }}\n"
    )

    def run_job():
        return ergonet_jobs.run(job_path, tempfile.mkdtemp(dir=directory))

    yield Case("Batch job", "300 points, N = 8", run_job, "run job.toml --out {output_directory}")


def measure_function(function):
    """Return the result and the minimum time, of 22 calls below 20 ms, 2 below 3 s, or else 1."""
    result, min_seconds = run_timed(function)
    if min_seconds < 3:
        min_seconds = min(min_seconds, time_call(function))
    if min_seconds < 0.02:
        min_seconds = min(min_seconds, *(time_call(function) for _ in range(20)))
    return result, min_seconds


def measure_row(case, directory):
    result, seconds = measure_function(case.run_ergonet)
    cells = [case.feature, case.label, f"{seconds:.2g}"]
    for launcher in ([], ["mpiexec", "-n", "2"]):
        arguments = case.command.format(output_directory=tempfile.mkdtemp(dir=directory)).split()
        command = [*launcher, "ergonet", *arguments]
        run_command = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
        cells.append(f"{time_call(run_command, command):.2g}")
    if case.run_peer is None:
        return [*cells, "", ""]
    with warnings.catch_warnings(action="ignore"):
        peer_result, peer_seconds = measure_function(case.run_peer)
    suffix = "" if np.allclose(peer_result, result, rtol=case.rtol, atol=0) else ", wrong"
    return [*cells, f"{peer_seconds:.2g}{suffix}", f"{peer_seconds / seconds:.3g}"]


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    print_row(COLUMNS)
    print("|---" * len(COLUMNS) + "|")
    filter_words = [word.lower() for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for generate_cases in (generate_chain_cases, generate_analog_cases, generate_batch_cases):
            for case in generate_cases(directory):
                if not filter_words or any(word in case.feature.lower() for word in filter_words):
                    print_row(measure_row(case, directory))


if __name__ == "__main__":
    main()
