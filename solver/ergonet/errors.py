"""The package's exceptions. Each message is one line that names the cause."""


class Error(Exception):
    """The base class of Ergonet's exceptions."""


class InputError(Error, ValueError):
    """An invalid network, option or file."""


class TooLarge(Error):
    """A problem exceeds a documented limit or the available memory. Nothing was allocated."""


class TimeLimitExceeded(TooLarge):
    """The estimated run time exceeds `max_seconds`, so the computation was not started."""


class NotErgodic(Error):
    """The chain has several recurrent classes, so its stationary distribution is not unique."""


class ConvergenceError(Error):
    """The requested accuracy was not reached, so no result is returned."""


class LaunchError(Error):
    """The processes of a parallel job are not connected, or do not hold the same problem."""


class Stopped(Error):
    """A stop was requested. All ranks raise it at the same matrix-vector product."""
