"""Vector layouts. Run as a script, this checks them on the ranks of a launcher."""

import sys

import numpy as np
import pytest
from scipy.special import logsumexp

import ergonet as en
import reference
from ergonet.linalg import vector
from ergonet.linalg.vector import VectorLayout

CHUNK_SIZE = 16


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setitem(vector._CHUNK_SIZES, "cpu", CHUNK_SIZE)
    monkeypatch.setattr(vector, "_FLOPS_PER_ENTRY", 1e9)  # Use the threads.


def check_fused_operations(size, block_size=1):
    """Collective."""
    layout = VectorLayout(en.ranks_of(), size, block_size)
    assert layout.local_range.start % block_size == 0
    np.testing.assert_array_equal(layout.allgather(layout.create_indices()), np.arange(size))
    local_x, local_y = layout.create_random(1), layout.create_random(2)
    x, y = layout.allgather(local_x).copy(), layout.allgather(local_y)
    np.testing.assert_array_equal(x, VectorLayout(type(layout.comm)(), size).create_random(1))
    assert layout.dot(local_x, local_y) == pytest.approx(x @ y, abs=1e-14)
    assert layout.max(np.subtract, local_x, local_y) == (x - y).max()
    indices = layout.create_indices()
    assert layout.comm.max_entry(indices[indices == size - 1]) == size - 1
    assert layout.logsumexp(np.multiply, local_x, 4000) == pytest.approx(logsumexp(4000 * x))
    np.testing.assert_allclose(layout.reduce_scatter(x), layout.comm.size * local_x)
    result = layout.map(lambda a, b, c: a * b + c, local_x, 3.0, local_y, out=local_x)
    np.testing.assert_array_equal(layout.allgather(result), x * 3.0 + y)


def check_solve(update, beta):
    """Collective."""
    weights = en.gallery.hebbian(7, 2, asymmetry=0.3).weights
    keywords = {"weights": weights, "thresholds": 0.05, "beta": beta, "update": update}
    method = "factored" if update == "parallel" else "sequential"
    result = en.stationary(en.Network(**keywords), method=method)
    error = reference.compute_relative_error(
        result.probabilities(), reference.solve_stationary(**keywords)
    )
    assert error <= result.error <= 1e-8


@pytest.mark.parametrize("size", [1, CHUNK_SIZE, CHUNK_SIZE + 1, 1000])
def test_fused_operations_match_numpy(size, small_chunks):
    check_fused_operations(size)


def test_threads_keep_the_callers_floating_point_settings(small_chunks):
    layout = VectorLayout(en.ranks_of(), 100)
    with np.errstate(divide="ignore"):
        assert layout.max(np.log, np.zeros(100)) == -np.inf


@pytest.mark.parametrize("beta", [0.8, 6, 500])
@pytest.mark.parametrize("update", ["parallel", "sequential"])
def test_a_solve_in_chunks_matches_the_reference(update, beta, small_chunks):
    check_solve(update, beta)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_several_ranks(rank_count, launch):
    run = launch(sys.executable, __file__, ranks=rank_count, OMP_NUM_THREADS="1")
    assert run.returncode == 0, run.stderr


if __name__ == "__main__":
    vector._CHUNK_SIZES["cpu"] = CHUNK_SIZE
    for arguments in [(2,), (100,), (210, 7)]:
        check_fused_operations(*arguments)
    for arguments in [("parallel", 0.8), ("parallel", 6), ("sequential", 0.8), ("sequential", 6)]:
        check_solve(*arguments)
