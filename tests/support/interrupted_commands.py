"""Commands that test_interrupts.py runs, each in a child process that a signal terminates."""

import os
import signal
import sys
from collections import deque
from itertools import chain, repeat, starmap
from pathlib import Path

import ergonet as en
from ergonet_jobs.cli import main


def make_blocking_call(signal_number):
    """Return a function that receives the signal inside an infinite loop of compiled code."""
    send_signal = starmap(os.kill, [(os.getpid(), signal_number)])
    return lambda *_, **__: deque(chain(send_signal, repeat(0)), maxlen=0)


def run_in_child(command_line, inject_fault=lambda: None):
    """Return the exit code of a child that calls `inject_fault` and then runs the command."""
    child_pid = os.fork()
    if child_pid == 0:
        sys.argv = ["ergonet", *command_line.split()]
        inject_fault()
        main()
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def check_interrupt_in_solver(command_line, solver_name):
    def inject_fault():
        setattr(en, solver_name, make_blocking_call(signal.SIGINT))

    assert run_in_child(command_line, inject_fault) == -signal.SIGINT, command_line
    assert not list(Path().rglob("*.part")) and not Path("new.h5").exists(), command_line


def check_signal_during_write(command_line, signal_number):
    def inject_fault():
        Path.replace = lambda *_: signal.raise_signal(signal_number)

    original_files = read_files()
    assert run_in_child(command_line, inject_fault) == -signal_number, command_line
    assert read_files() == original_files, command_line


if __name__ == "__main__":
    # A shell's background jobs ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    Path("w.txt").write_text("0 1\n1 0\n")
    Path("job.toml").write_text('tasks = ["stationary"]\n[network]\nweights = "w.txt"')
    # Import these once, before forking.
    import h5py  # noqa: F401

    import ergonet_jobs.batch.report
    import ergonet_jobs.batch.runner  # noqa: F401

    en.save("old.h5", en.Results(en.Network([[1]])))
    check_interrupt_in_solver("solve w.txt --out new.h5", "stationary")
    check_interrupt_in_solver("memories w.txt --out new.h5", "almost_absorbing_states")
    check_interrupt_in_solver("cycle-free w.txt --out new.h5", "cycle_free")
    check_interrupt_in_solver("simulate w.txt --out new.h5", "simulate")
    check_interrupt_in_solver("run job.toml --out out", "stationary")
    assert run_in_child("run job.toml --out out") == 0
    check_signal_during_write("cycle-free w.txt --out old.h5", signal.SIGINT)
    check_signal_during_write("collect out", signal.SIGTERM)
    check_signal_during_write("report out", signal.SIGINT)
    print("all terminated")
