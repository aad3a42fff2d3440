from .batch.report import report as report
from .batch.runner import run as run
from .batch.status import status as status
from .batch.table import collect as collect
