"""The example scripts, under a one-node Slurm on loopback."""

import os
import shlex
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

import ergonet_jobs as jobs
from support import (
    HOST_TMP_VOLUME,
    PYTEST_MARKERS,
    REPOSITORY_ROOT,
    assert_table_matches_serial_run,
    get_task_rank_counts,
    require_tools,
    run_command,
    wait_until,
)

pytestmark = PYTEST_MARKERS
EXAMPLES_DIRECTORY = REPOSITORY_ROOT / "jobs/examples"
SLURM_CONF_TEMPLATE = """ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.sock,cred_expire=10
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=test Nodes=ALL Default=YES State=UP
"""


def find_free_ports():
    with (
        socket.create_server(("127.0.0.1", 0)) as controller_socket,
        socket.create_server(("127.0.0.1", 0)) as node_socket,
    ):
        return controller_socket.getsockname()[1], node_socket.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def slurm():
    require_tools("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        directory.chmod(0o755)  # munged requires a socket that all users can access.
        host = socket.gethostname().partition(".")[0]
        configuration = SLURM_CONF_TEMPLATE.format(
            directory=directory, host=host, ports=find_free_ports()
        )
        (directory / "slurm.conf").write_text(configuration)
        monkeypatch = stack.enter_context(pytest.MonkeyPatch.context())
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(*command):
            daemon = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(daemon.terminate)

        run_command("mungekey", "--create", f"--keyfile={directory}/key")
        munge_files = {
            "key-file": "key",
            "socket": "munge.sock",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        start_daemon(
            "munged",
            "--foreground",
            *(f"--{key}={directory / name}" for key, name in munge_files.items()),
        )
        wait_until((directory / "munge.sock").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        wait_until(
            lambda: run_command("sinfo", "--noheader", "--format=%t", exit_code=None) == "idle"
        )
        if "pmix" not in run_command("srun", "--mpi=list"):
            pytest.skip("Slurm has no PMIx plugin; install libpmix-dev")
        yield


@pytest.fixture(autouse=True)
def cancel_jobs_after_test(slurm):
    yield
    run_command("scancel", "--partition=test")
    wait_until(lambda: not get_queue_states())


def get_queue_states():
    return sorted(run_command("squeue", "--noheader", "--array", "--format=%t").split())


def submit_job(script, *arguments, options=("--ntasks=2",)):
    return run_command(
        "sbatch", "--parsable", *options, EXAMPLES_DIRECTORY / script, *arguments, "job.toml", "out"
    )


def get_job_field_values(job_id, name):
    entries = run_command("scontrol", "show", "job", job_id).split()
    return [entry.partition("=")[2] for entry in entries if entry.startswith(f"{name}=")]


def write_sweep_job(point_count):
    Path("job.toml").write_text(
        'tasks = ["stationary"]\n[network]\ngallery = "asymmetric_glass"\nn = 10\nbeta = 2\n'
        f"[sweep]\nseed = {{ from = 1, to = {point_count} }}"
    )


def get_point_mtimes():
    return {path.name: path.stat().st_mtime_ns for path in Path("out/points").glob("*.h5")}


def read_logs():
    return "".join(path.read_text() for path in Path().glob("slurm-*.out"))


def check_resumption(job_id, task_count=1):
    """Wait until the job is requeued, shorten its sweep, and check that it resumes and finishes."""
    wait_until(lambda: get_job_field_values(job_id, "Restarts") == ["1"] * task_count)
    run_command("scontrol", "hold", job_id)
    assert read_logs().count("Stopped with points left") == task_count, read_logs()
    previous_mtimes = get_point_mtimes()
    status = jobs.status("out")
    assert status.done == len(previous_mtimes) and status.pending > 0 == status.damaged
    table = jobs.collect("out")
    write_sweep_job(table.seed[table.status == "done"].max() + 20)
    run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")
    run_command("scontrol", "release", job_id)

    wait_until(lambda: not get_queue_states())
    assert get_job_field_values(job_id, "ExitCode") == ["0:0"] * task_count, read_logs()
    assert previous_mtimes.items() < get_point_mtimes().items()
    status = jobs.status("out")
    assert status.done == len(get_point_mtimes()) and status.pending == 0


@pytest.mark.parametrize("script", ["slurm.sbatch", "slurm_mpiexec.sbatch"])
def test_a_job_stops_before_its_time_limit_is_requeued_and_resumes(script):
    write_sweep_job(20_000)
    job_id = submit_job(script)
    wait_until(get_point_mtimes)
    # The script requests a signal five minutes before the time limit.
    run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=4")
    check_resumption(job_id)


def test_array_tasks_share_a_directory_and_are_each_requeued():
    write_sweep_job(20_000)
    job_id = submit_job("slurm_array.sbatch", options=["--array=1-2", "--ntasks=1"])
    wait_until(get_point_mtimes)
    wait_until(lambda: len(set(jobs.collect("out").query("status == 'done'").seed % 2)) == 2)
    run_command("scancel", "--signal=USR1", job_id)
    check_resumption(job_id, task_count=2)


@pytest.mark.parametrize("launcher", [["srun", "--mpi=pmix"], ["mpiexec"]])
def test_the_ranks_of_an_allocation_form_one_communicator(launcher):
    command = " ".join([*launcher, "ergonet run job.toml --out out --group-size 2"])
    run_command("sbatch", "--wait", "--ntasks=2", f"--wrap={command}")
    assert get_task_rank_counts("out") == {2}
    assert_table_matches_serial_run("job.toml", "out")


def test_an_invalid_job_fails_and_is_not_requeued():
    Path("job.toml").write_text('tasks = ["stationery"]')
    job_id = submit_job("slurm.sbatch")
    wait_until(lambda: not get_queue_states())
    assert (get_job_field_values(job_id, "ExitCode"), get_job_field_values(job_id, "Restarts")) == (
        ["1:0"],
        ["0"],
    )


def test_srun_without_an_mpi_plugin_is_rejected():
    output = run_command(
        "srun", "--ntasks=2", "ergonet", "run", "job.toml", "--out", "out", exit_code=1
    )
    assert "started 2 processes" in output and not Path("out").exists()


@pytest.mark.parametrize("plugin", ["none", "pmix"])
def test_a_command_in_an_interactive_shell_does_not_join_the_slurm_step(plugin):
    require_tools("script")
    Path("solve.py").write_text(
        "import ergonet as en\n"
        "spectrum = en.spectrum(en.gallery.asymmetric_glass(9), method='factored')\n"
        "print(f'size {en.ranks_of().size} by {spectrum.solver}')"
    )
    Path("shell.sh").write_text(
        "[[ $SLURM_PROCID == 0 ]] || exit 0\n"  # An interactive shell without input exits too.
        "python solve.py > serial.log\n"
        "srun --overlap --mpi=pmix --ntasks=2 python solve.py > nested.log\n"
    )
    srun = shlex.join(["srun", f"--mpi={plugin}", "--ntasks=2", "--pty", "bash", "shell.sh"])
    output = run_command("script", "--quiet", "--return", "--command", srun, os.devnull)
    assert Path("serial.log").read_text().count("size 1 by slepc") == 1, output
    assert Path("nested.log").read_text().count("size 2 by slepc") == 2, output


def test_the_container_script_runs_the_image_with_buildah_for_apptainer(container, monkeypatch):
    """This tests the script, and the image's MPI with Slurm's PMIx. It does not test Apptainer."""
    Path("apptainer").write_text(
        "#!/bin/bash\n[[ $1 == exec && $2 == ergonet.sif ]] || exit 2\n"
        f"exec {container} --user=0 {HOST_TMP_VOLUME} --env=TMPDIR={Path.cwd()} "
        '-- "${@:3}" --group-size 2\n'
    )
    Path("apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    job_id = submit_job("slurm_container.sbatch", "ergonet.sif")
    wait_until(lambda: not get_queue_states())
    assert get_job_field_values(job_id, "ExitCode") == ["0:0"], read_logs()
    assert get_task_rank_counts("out") == {2}
    assert_table_matches_serial_run("job.toml", "out")
