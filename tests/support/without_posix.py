"""Run the commands with the names and file semantics of Windows, for test_portability.py."""

import os
import signal
import sys
import warnings
from pathlib import Path

# These libraries select their own platform code on import.
import matplotlib.figure  # noqa: F401
import numba  # noqa: F401
import pandas  # noqa: F401
import psutil

POSIX_NAMES = {
    os: "geteuid getuid getgid fork sched_getaffinity sysconf chown killpg getloadavg",
    signal: "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGALRM SIGPIPE SIGQUIT pthread_kill setitimer",
    psutil: "RLIMIT_AS RLIMIT_DATA RLIM_INFINITY",
    psutil.Process: "rlimit terminal",
}


def reject_open_files(event, arguments):
    if event in ("os.rename", "os.remove"):
        open_paths = {file.path for file in psutil.Process().open_files()}
        paths = arguments[:2] if event == "os.rename" else arguments[:1]
        if any(os.path.realpath(path) in open_paths for path in paths):
            raise AssertionError(f"{event} on an open file: {paths}")


def emulate_windows():
    for owner, names in POSIX_NAMES.items():
        for name in names.split():
            delattr(owner, name)
    for module in ("resource", "fcntl", "pwd", "termios", "mpi4py", "petsc4py", "slepc4py"):
        sys.modules[module] = None
    sys.addaudithook(reject_open_files)
    warnings.filterwarnings("error", category=EncodingWarning, module="ergonet")


def run_command(line):
    from ergonet_jobs.cli import app

    assert not app(line.split(), "ergonet", standalone_mode=False), line


if __name__ == "__main__":
    emulate_windows()
    import ergonet as en
    from ergonet.runtime import cache_directories

    Path("edges.csv").write_text("source,target,weight\né,b,1\nb,é,1\n", encoding="utf-8")
    Path("job.toml").write_text(
        'tasks = ["stationary", "spectrum"]\n[network]\nweights = "edges.csv"', encoding="utf-8"
    )
    checkpoint = "--method factored --checkpoint saved --checkpoint-every 0"
    for _ in range(2):
        run_command(f"solve edges.csv {checkpoint} --out result.h5")
        run_command("run job.toml --out job")
        run_command("report job")
    assert en.load("result.h5").network.names == ("é", "b")
    assert en.plan(en.gallery.glass(22)).memory > 2**26  # large enough to query the limits
    os.environ["ERGONET_KERNELS"] = "."
    os.environ.pop("NUMBA_CACHE_DIR", None)
    assert cache_directories.configure_cache_directories()
    with en.drafted("unfinished"):
        print("reached the end", flush=True)
        signal.raise_signal(signal.SIGTERM)
