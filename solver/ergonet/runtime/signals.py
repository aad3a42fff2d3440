"""Signal handling. This module imports nothing heavy, so a command can install handlers at once.

SIGUSR1, which Windows lacks, requests a clean stop. Python runs a handler only in the main thread
and between bytecodes, so Ctrl-C waits for compiled code unless SIGINT has its default action.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

stop_requested = threading.Event()


def listen_for_stop() -> object:
    """Treat SIGUSR1 as a stop request from now on; see `stop_requests`. Call in the main thread.

    Returns
    -------
    object
        The previous signal handler, or None on a system without SIGUSR1.
    """
    if not hasattr(signal, "SIGUSR1"):
        return None
    return signal.signal(signal.SIGUSR1, lambda *_: stop_requested.set())


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Treat SIGUSR1 as a stop request within the context. Only the main thread installs a handler.

    Yields
    ------
    threading.Event
        The event that SIGUSR1 sets and `Checkpoints` polls. It is cleared on exit.
    """
    previous_handler: Any = listen_for_stop() if _is_main_thread() else None
    try:
        yield stop_requested
    finally:
        stop_requested.clear()
        if previous_handler is not None:
            signal.signal(signal.SIGUSR1, previous_handler)


def fatal_interrupts() -> AbstractContextManager[None]:
    """Return a context in which Ctrl-C terminates the process at once, even in compiled code.

    It is for programs, not notebooks. No ``finally`` clause runs, but files are still written
    atomically.
    """
    return redirect_interrupts(signal.SIG_DFL)


def redirect_interrupts(handler: Any) -> AbstractContextManager[None]:
    """Pass SIGINT to `handler` if it would otherwise raise `KeyboardInterrupt`."""
    return _replace_handler(signal.default_int_handler, handler, signal.SIGINT)


def run_interruptibly(kernel: Callable[..., Any], *arguments: Any, is_inline: bool = False) -> Any:
    """Run a ``nogil`` kernel in a daemon thread, so that Ctrl-C interrupts the wait for it.

    The kernel itself runs to completion. If `is_inline`, it runs in the calling thread instead.
    """
    if is_inline:
        return kernel(*arguments)
    from concurrent.futures import Future

    future: Future[Any] = Future()

    def run_kernel() -> None:
        try:
            future.set_result(kernel(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_kernel, daemon=True).start()
    return future.result()


def register_signal_cleanup(cleanup: Callable[[], object]) -> AbstractContextManager[None]:
    """Call `cleanup` before a signal, such as a launcher's SIGTERM, terminates the process."""

    def clean_up_and_terminate(signal_number: int, _: Any) -> None:
        try:
            cleanup()
        finally:
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)

    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
    signals = [getattr(signal, name) for name in names if hasattr(signal, name)]
    return _replace_handler(signal.SIG_DFL, clean_up_and_terminate, *signals)


@contextmanager
def _replace_handler(old_handler: Any, new_handler: Any, *signals: int) -> Iterator[None]:
    """Signals that the program ignores, or has another handler for, are not changed."""
    replaced_signals = []
    if _is_main_thread():
        replaced_signals = [number for number in signals if signal.getsignal(number) is old_handler]
    try:
        for number in replaced_signals:
            signal.signal(number, new_handler)
        yield
    finally:
        for number in replaced_signals:
            signal.signal(number, old_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
