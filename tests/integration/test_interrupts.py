"""SIGINT handling. Code that ignores the signal blocks forever here, so no test measures time."""

import ctypes
import signal
import subprocess
import sys
import threading

import numba
import numpy as np
import psutil
import pytest

import ergonet as en
from ergonet.runtime.signals import run_interruptibly
from paths import TESTS_DIRECTORY

pytestmark = pytest.mark.usefixtures("default_sigint_handler")

# The command line, with a progress line on standard error at the start of the solve.
LOGGING_CLI_SCRIPT = """
from ergonet_jobs.cli import progress
progress._FIRST_LOG_DELAY_SECONDS = 0
import ergonet as en

def log_and_solve(network, progress, solve=en.stationary, **options):
    if progress:
        progress(en.Progress("started", 0, None))
    return solve(network, **options)

en.stationary = log_and_solve
from ergonet_jobs.cli import main
main()
"""


@pytest.fixture
def default_sigint_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous_handler) is signal.default_int_handler


def raise_sigint(*_):
    signal.raise_signal(signal.SIGINT)


def test_each_command_terminates_inside_compiled_code_and_leaves_its_files_intact(launch):
    process = launch(sys.executable, TESTS_DIRECTORY / "support/interrupted_commands.py")
    assert (
        process.stdout.endswith("all terminated\n") and "KeyboardInterrupt" not in process.stderr
    ), process.stderr


@pytest.mark.launches
def test_interrupting_the_launcher_terminates_all_ranks(tmp_path):
    np.save(tmp_path / "w.npy", en.gallery.asymmetric_glass(20).weights)  # Takes minutes to solve.
    command = ["mpiexec", "--oversubscribe", "-n", "2", sys.executable, "-c", LOGGING_CLI_SCRIPT]
    command += ["solve", "w.npy", "--out", "r.h5"]
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(command, cwd=tmp_path, **streams) as process:
        assert any(line.startswith("started") for line in process.stderr)
        rank_processes = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        survivors = psutil.wait_procs([process, *rank_processes], timeout=60)[1]
        for survivor in survivors:
            survivor.kill()
    assert len(rank_processes) >= 2 and not survivors
    assert [path.name for path in tmp_path.iterdir()] == ["w.npy"]


@pytest.mark.parametrize("callback", ["monitor_progress", "test_convergence", "mult", "progress"])
def test_an_interrupt_propagates_from_each_slepc_callback_and_later_solves_work(
    monkeypatch, callback
):
    from ergonet.linalg.slepc import _Callbacks

    def interrupt_callback(*arguments):
        raise_sigint()
        return original_callback(*arguments)

    def interrupt_product(state):
        if state.steps == 40:
            raise_sigint()

    network = en.gallery.asymmetric_glass(10)
    progress = None
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if callback == "progress":
            progress = interrupt_product
        else:
            original_callback = getattr(_Callbacks, callback)
            patch.setattr(_Callbacks, callback, interrupt_callback)
        en.spectrum(network, 2, ends=False, method="factored", progress=progress)
    assert en.stationary(network, method="factored").error < 1e-8


@pytest.mark.parametrize("result_kind", ["array", "optional array", "scalars"])
def test_an_interrupt_during_a_kernel_does_not_raise_system_error(result_kind):
    """These are the return types that test_numba_cache.py allows."""
    raise_signal = getattr(ctypes.CDLL(None), "raise")
    raise_signal.argtypes = [ctypes.c_int]
    raise_signal.restype = ctypes.c_int
    signal_number = int(signal.SIGINT)
    get_result = numba.njit(
        {
            "array": lambda values: values[1:],
            "optional array": lambda values: values[1:] if values.size else None,
            "scalars": lambda values: (values.size, values[0]),
        }[result_kind]
    )

    @numba.njit
    def run_kernel(values):
        raise_signal(signal_number)
        return get_result(values)

    for _ in range(2):  # numba unpickles the array's type on the first call only
        with pytest.raises(KeyboardInterrupt):
            run_kernel(np.zeros(3))


def test_an_interrupt_does_not_join_the_thread_of_a_running_kernel():
    def run_kernel():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release_event.wait()

    release_event = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        run_interruptibly(run_kernel)
    release_event.set()
    with pytest.raises(ZeroDivisionError):
        run_interruptibly(divmod, 1, 0)


def test_an_interrupt_while_writing_preserves_the_existing_file(tmp_path):
    path = tmp_path / "r.h5"
    path.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt), en.drafted(path) as stream:
        stream.write(b"half")
        raise_sigint()
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"earlier"]
