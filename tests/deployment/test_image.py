"""The container image: standalone, under the host's mpirun, and converted for Apptainer."""

import json
from pathlib import Path

import numpy as np
import pytest

import ergonet as en
from support import (
    HOST_TMP_VOLUME,
    PYTEST_MARKERS,
    REPOSITORY_ROOT,
    assert_table_matches_serial_run,
    get_task_rank_counts,
    require_tools,
    run_command,
)

pytestmark = PYTEST_MARKERS
RUN_JOB_COMMAND = ["ergonet", "run", "job.toml", "--out", "out", "--group-size", "2"]
CACHE_LOG_OPTION = "--env=NUMBA_DEBUG_CACHE=1"


@pytest.fixture
def tmp_volume(tmp_path):
    """The option that mounts an empty /tmp in the container."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp").chmod(0o1777)
    return f"--volume={tmp_path / 'tmp'}:/tmp"


def assert_nothing_compiled(log):
    assert "data loaded" in log
    assert not [line for line in log.splitlines() if "data saved" in line]


def test_the_image_contains_no_test_packages(container):
    packages = run_command(container, "--", "ls", "/opt/ergonet/conda-meta").split()
    names = {package.rsplit("-", 2)[0] for package in packages}
    assert "slepc4py" in names and not names & {"pytest", "hypothesis", "mypy", "ruff", "quantecon"}


@pytest.mark.parametrize("user", [None, 54321])
def test_two_ranks_run_a_job_on_a_read_only_root_without_compiling(container, tmp_volume, user):
    user_options = [f"--user={user}:{user}", "--env=HOME=/nonexistent"] if user else []
    prefix = [container, tmp_volume, CACHE_LOG_OPTION, *user_options, "--"]
    assert run_command(*prefix, "id", "-u") == str(user or 10001)
    assert "Read-only file system" in run_command(*prefix, "touch", "/var/tmp/file", exit_code=1)

    assert_nothing_compiled(run_command(*prefix, "mpiexec", "-n", "2", *RUN_JOB_COMMAND))
    assert get_task_rank_counts("out") == {2}
    assert_table_matches_serial_run("job.toml", "out")
    assert "matplotlib" not in run_command(*prefix, "ergonet", "report", "out").lower()
    assert "data:image/" in Path("out/report.html").read_text()
    run_command(*prefix, "ergonet", "collect", "out", "--parquet")


def test_the_commands_and_example_jobs_compile_nothing(container, tmp_volume):
    prefix = [
        container,
        tmp_volume,
        CACHE_LOG_OPTION,
        f"--volume={REPOSITORY_ROOT / 'jobs/examples'}:/mnt:ro",
        "--",
    ]
    np.save("w.npy", en.gallery.hebbian(12, 3, asymmetry=0.2).weights)
    log = run_command(*prefix, "ergonet", "solve", "w.npy", "--beta", "3")
    log += run_command(*prefix, "ergonet", "memories", "w.npy", "--beta", "3")
    for job in ("memory_lifetime", "disorder_average"):
        log += run_command(*prefix, "ergonet", "run", f"/mnt/{job}.toml", "--out", job)
    assert_nothing_compiled(log)


def test_mpirun_on_the_host_connects_two_containers(container, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # As under Apptainer, the ranks keep the launcher's user and see its temporary directory.
    prefix = [container, "--user=0", HOST_TMP_VOLUME, f"--env=TMPDIR={tmp_path}"]
    assert_nothing_compiled(
        run_command("mpirun", "-n", "2", *prefix, CACHE_LOG_OPTION, "--", *RUN_JOB_COMMAND)
    )
    assert get_task_rank_counts("out") == {2}
    assert_table_matches_serial_run("job.toml", "out")


def test_the_definition_converts_the_image_for_apptainer(buildah, image, tmp_path, monkeypatch):
    require_tools("apptainer")
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "cache"))
    try:
        run_command(*buildah, "push", image, "docker-archive:ergonet.tar", timeout=600)
        build_command = ["apptainer", "build", "--disable-cache", "--mksquashfs-args=-comp lz4"]
        run_command(
            *build_command, "ergonet.sif", REPOSITORY_ROOT / "docker/ergonet.def", timeout=600
        )
        assert "Squashfs" in run_command("apptainer", "sif", "list", "ergonet.sif")
        inspection = json.loads(
            run_command("apptainer", "--silent", "inspect", "--all", "ergonet.sif")
        )
        attributes = inspection["data"]["attributes"]
        assert 'exec ergonet "$@"' in attributes["runscript"]
        assert "ERGONET_KERNELS" in "".join(attributes["environment"].values())
    finally:
        for image_file in tmp_path.glob("ergonet.*"):
            image_file.unlink()
