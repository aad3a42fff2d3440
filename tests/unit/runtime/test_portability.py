"""Other operating systems, launchers and container limits."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest
import threadpoolctl

import ergonet as en
from ergonet.runtime import cgroups, launcher
from ergonet.runtime.communicator import Communicator
from ergonet.runtime.threads import get_threads_per_rank
from paths import TESTS_DIRECTORY

SRUN_SHELL = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 0, "SLURM_PTY_PORT": 1}


def test_the_commands_run_without_posix_names_and_never_replace_an_open_file(launch, tmp_path):
    script = TESTS_DIRECTORY / "support/without_posix.py"
    process = launch(sys.executable, "-X", "warn_default_encoding", script, TMPDIR=str(tmp_path))
    assert process.stdout.endswith("reached the end\n"), process.stderr
    assert "Traceback" not in process.stderr
    assert not list(tmp_path.glob(".ergonet-*")) and not (tmp_path / "saved").exists()


@pytest.fixture
def set_environment(monkeypatch):
    def set_variables(variables):
        monkeypatch.setattr(os, "environ", {name: str(v) for name, v in variables.items()})

    return set_variables


@pytest.mark.parametrize(
    ("variables", "expected_size", "expected_rank"),
    [
        ({}, None, 0),
        ({"SLURM_PROCID": 0}, None, 0),  # a batch script
        ({"PMI_PORT": "host:1", "PMI_ID": 0}, 1, 0),
        ({"PMI_PORT": "host:1", "PMI_ID": 1, "MPI_LOCALNRANKS": 3}, 3, 1),
        ({"PALS_RANKID": 5}, 1, 5),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 2}, 2, 0),
        ({"PALS_RANKID": 1, "PALS_LOCAL_SIZE": 2, "PMI_SIZE": 8}, 8, 1),
        ({"PMIX_RANK": 0}, 1, 0),
        (SRUN_SHELL, None, 0),
        (SRUN_SHELL | {"PMIX_RANK": 0, "PMI_SIZE": 4}, None, 0),
        (SRUN_SHELL | {"SLURM_PROCID": 2}, 4, 2),
        (SRUN_SHELL | {"SLURM_TASK_PID": os.getpid()}, 4, 0),
        (SRUN_SHELL | {"OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_RANK": 0}, 2, 0),
        (SRUN_SHELL | {"PMI_ID": 0, "MPI_LOCALNRANKS": 2}, 2, 0),
    ],
)
def test_launcher_variables_give_the_size_and_rank(
    set_environment, variables, expected_size, expected_rank
):
    set_environment(variables)
    assert (en.launched_size(), en.launched_rank()) == (expected_size, expected_rank)


@pytest.mark.parametrize(("terminal", "expected_size"), [("/dev/pts/0", None), (None, 4)])
def test_a_nested_srun_is_distinguished_from_its_shell(
    set_environment, monkeypatch, terminal, expected_size
):
    set_environment(SRUN_SHELL | {"SLURM_TASK_PID": os.getppid()})
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: terminal)
    assert en.launched_size() == expected_size


def test_an_srun_shell_unsets_only_the_variables_of_its_step(set_environment):
    set_environment({"PMIX_RANK": 0, "PMI_FD": 5, "PMIX_MCA_gds": "hash"})
    launcher._detach_from_srun_step()
    assert list(os.environ) == ["PMIX_MCA_gds"]


def test_an_unconnected_rank_of_a_launcher_without_a_size_variable_reports_it(launch):
    code = "from ergonet_jobs import cli; cli._ROOT_PRINT_DELAY_SECONDS = 0; cli.main()"
    process = launch(sys.executable, "-c", code, "solve", "w.npy", PALS_RANKID="1")
    assert process.returncode == 1 and "MPI sees each alone" in process.stderr


def test_ranks_of_a_launcher_without_a_size_variable_solve_together(launch):
    code = (
        "import os; os.environ['PALS_RANKID'] = os.environ.pop('OMPI_COMM_WORLD_RANK'); "
        "del os.environ['OMPI_COMM_WORLD_SIZE']; import ergonet as en; "
        "assert en.ranks_of().size == 2"
    )
    process = launch(sys.executable, "-c", code, ranks=2)
    assert process.returncode == 0, process.stderr


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Give the process 16 cores and the control group files in `contents`."""

    def clear_caches():
        cgroups.read_cpu_quotas.cache_clear()
        cgroups.limit_blas_to_cpu_quota.cache_clear()

    def write_files(membership, contents):
        for name, text in (contents | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        clear_caches()

    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT_POINT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    for name in cgroups._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    yield write_files
    clear_caches()


@pytest.mark.parametrize(
    ("membership", "contents", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        (
            "3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "2000\n", "cpu,cpuacct/cpu.cfs_period_us": "1000\n"},
            2,
        ),
    ],
)
def test_the_thread_count_follows_the_cpu_quota(write_cgroups, membership, contents, expected):
    write_cgroups(membership, contents)
    assert get_threads_per_rank(Communicator()) == expected


def test_ranks_share_a_quota_unless_the_thread_count_is_given(write_cgroups, monkeypatch):
    write_cgroups("0::/", {"cpu.max": "6 1"})
    one_group = SimpleNamespace(allgather_object=lambda value: [value] * 2)
    two_groups = SimpleNamespace(allgather_object=lambda value: [value, (*value[:2], {-1: 6})])
    assert (get_threads_per_rank(one_group), get_threads_per_rank(two_groups)) == (3, 6)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert get_threads_per_rank(one_group) == 8


def test_blas_threads_follow_the_cpu_quota(write_cgroups):
    en.stationary(en.gallery.ring(3))  # loads the libraries
    write_cgroups("0::/", {"cpu.max": "1 1"})
    with threadpoolctl.threadpool_limits(2):
        en.stationary(en.gallery.ring(3))
        libraries = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    assert {library["num_threads"] for library in libraries} == {1}
