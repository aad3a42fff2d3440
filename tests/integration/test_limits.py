"""Problems that exceed a limit are rejected before allocation, and the manual states the limits."""

import sys
from importlib import import_module

import pytest

import ergonet as en
from ergonet.runtime import cgroups
from paths import REPOSITORY_ROOT, TESTS_DIRECTORY
from unit.jobs.test_command_line import ergonet  # noqa: F401  (a fixture)


def test_oversized_problems_are_rejected_under_a_memory_limit(launch):
    # Each BLAS thread maps separate buffers, which count towards the limit.
    process = launch(
        sys.executable, TESTS_DIRECTORY / "support/oversized_problems.py", OMP_NUM_THREADS="1"
    )
    assert process.stdout == "all rejected\n", process.stderr


@pytest.mark.parametrize(
    ("membership", "directory", "limit_file", "memory_stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 700000000\nfile 90000000\nshmem 200000000"),
        (
            "3:cpu:/other\n4:memory:/job/step",
            "memory/job",
            "memory.limit_in_bytes",
            "rss 1\ntotal_rss 900000000\ntotal_cache 90000000",
        ),
    ],
)
def test_available_memory_is_the_cgroup_limit_minus_its_usage(
    tmp_path, monkeypatch, membership, directory, limit_file, memory_stat
):
    cgroup = tmp_path / directory
    (cgroup / "step").mkdir(parents=True)
    (cgroup / "step" / limit_file).write_text("max\n")
    (cgroup / limit_file).write_text("1000000000\n")
    (cgroup / "memory.stat").write_text(memory_stat)
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_POINT", tmp_path)
    with pytest.raises(en.TooLarge, match=r"but 0\.1 GB is available"):
        en.plan(en.gallery.glass(23), method="closed-form")
    assert en.plan(en.gallery.glass(21), method="closed-form").memory < 1e8


def test_a_memory_error_prints_one_line(ergonet, monkeypatch):  # noqa: F811
    monkeypatch.setattr(en, "stationary", lambda *_, **__: bytes(2**60))
    exit_code, stdout, stderr = ergonet("solve w.csv")
    assert (exit_code, stdout, stderr.count("\n")) == (1, "", 1) and "out of memory" in stderr


@pytest.mark.parametrize(
    ("row_label", "constant"),
    [
        ("Units of a stochastic network", "ergonet.model.weights.MAX_DENSE_UNITS"),
        ("Units for full state enumeration", "ergonet.operators.unit_operator.MAX_UNITS"),
        ("Units for `direct`", "ergonet.planning.MAX_DIRECT_UNITS"),
        ("Units of a truncation", "ergonet.planning.MAX_TRUNCATED_UNITS"),
        (
            "Units for `distribution.probabilities()`",
            "ergonet.model.distributions.MAX_LISTED_UNITS",
        ),
        (
            "Units in the search for almost absorbing states",
            "ergonet.analysis.absorbing.states.MAX_UNITS",
        ),
        ("Metastable sets |", "ergonet.analysis.metastability.MAX_SETS"),
        ("Points of a job", "ergonet_jobs.batch.job_file.MAX_POINTS"),
    ],
)
def test_the_limits_in_the_manual_match_the_constants(row_label, constant):
    module, _, name = constant.rpartition(".")
    lines = (REPOSITORY_ROOT / "docs/limits.md").read_text().splitlines()
    (cells,) = [line.split(" | ") for line in lines if line.startswith(f"| {row_label}")]
    assert cells[1] == f"{getattr(import_module(module), name):,}"
