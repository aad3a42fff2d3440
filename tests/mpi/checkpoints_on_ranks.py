"""Calculations that test_checkpoints.py interrupts, and resumes here on any number of ranks."""

import os
import resource
import shutil
import signal

import numpy as np
import pytest

import ergonet as en

HEBBIAN_OPTIONS = {"seed": 1, "asymmetry": 0.2, "thresholds": 0.05}


def build_hebbian_network(beta):
    return en.gallery.hebbian(10, 2, beta=beta, **HEBBIAN_OPTIONS)


def solve_stationary(progress, beta=4, comm=None):
    return en.stationary(build_hebbian_network(beta), progress=progress, comm=comm).probabilities()


def solve_spectrum(progress, comm=None):
    """Identical components give repeated eigenvalues, found only from new start vectors."""
    weights = np.kron(np.eye(3), en.gallery.asymmetric_glass(3, seed=2).weights)
    result = en.spectrum(
        en.Network(weights, 0.1), 4, method="factored", progress=progress, comm=comm
    )
    return np.abs(result.eigenvalues)


def solve_tiny_gap(progress, comm=None):
    return en.spectrum(build_hebbian_network(20), 2, progress=progress, comm=comm).gap


def solve_lifetimes(progress, comm=None):
    landscape = en.metastable_sets(build_hebbian_network(5), count=3, progress=progress, comm=comm)
    return [metastable_set.lifetime for metastable_set in landscape.sets]


SOLVE_FUNCTIONS = solve_stationary, solve_spectrum, solve_tiny_gap, solve_lifetimes


class StepCounter:
    """Counts matrix-vector products, and at `stop_step` sends SIGUSR1 to the last rank."""

    def __init__(self, stop_step=None, comm=None):
        self.steps = 0
        self.stop_step = stop_step
        self.comm = comm

    def __call__(self, progress):
        self.steps += 1
        if self.steps != self.stop_step:
            return
        communicator = en.ranks_of(self.comm)
        if communicator.rank == communicator.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)


def stop_solve(solve, path, stop_step, comm=None):
    checkpoints = en.Checkpoints(path, progress=StepCounter(stop_step, comm), comm=comm)
    with pytest.raises(en.Stopped), checkpoints:
        solve(checkpoints, comm=comm)


def resume_solve(solve, path, comm=None, **options):
    counter = StepCounter()
    with en.Checkpoints(path, progress=counter, comm=comm, **options) as checkpoints:
        return solve(checkpoints, comm=comm), counter.steps


def resume_and_stop(comm):
    """Finish copies of the checkpoints in `from`, and on two ranks leave new ones in `to`."""
    # Solving on more ranks than cores is slow.
    solve_functions = SOLVE_FUNCTIONS if comm.size == 2 else SOLVE_FUNCTIONS[:2]
    for solve in solve_functions:
        name = solve.__name__
        if comm.rank == 0:
            shutil.copy(f"from/{name}", f"copies{comm.size}")
        expected = np.load(f"{name}.npz")
        actual, steps = resume_solve(solve, f"copies{comm.size}/{name}", comm)
        rtol = 1e-6 if solve is solve_tiny_gap else 2e-8
        np.testing.assert_allclose(actual, expected["result"], rtol=rtol)
        assert steps < 0.8 * expected["steps"], (name, steps)
        if comm.size == 2:
            stop_solve(solve, f"to/{name}", int(0.7 * expected["steps"]), comm)

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:  # The write fails on rank 0, between two gathers.
        actual = solve_stationary(en.Checkpoints("full", every=0, comm=comm), comm=comm)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_allclose(actual, np.load("solve_stationary.npz")["result"], rtol=2e-8)


if __name__ == "__main__":
    world = en.ranks_of().comm
    resume_and_stop(world)
    pair = world.Split(world.rank // 2)  # Avoids a second mpiexec launch.
    if pair.size == 2:
        resume_and_stop(pair)
