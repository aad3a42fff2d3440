"""The tasks that a job may list. To add one, write a module with a `TASK` and add its name here."""

from importlib import import_module

from .task import Task

_TASK_NAMES = (
    "stationary",
    "spectrum",
    "cycle-free",
    "passage",
    "observables",
    "memories",
    "metastable",
    "retrieval",
    "recurrence",
    "simulate",
    "scan",
    "anneal",
)

TASKS: dict[str, Task] = {
    name: import_module(f".{name.replace('-', '_')}", __package__).TASK for name in _TASK_NAMES
}
