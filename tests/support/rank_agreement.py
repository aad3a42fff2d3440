"""Compare what a test module's function returns on several ranks with its serial result."""

import inspect
import sys
from pathlib import Path

import numpy as np

from paths import TESTS_DIRECTORY


def assert_ranks_agree(launch, function, rank_count, rtol):
    path = Path(inspect.getfile(function)).relative_to(TESTS_DIRECTORY)
    module_name = ".".join(path.with_suffix("").parts)
    code = (
        f"import ergonet, {module_name} as module\n"
        f"values = module.{function.__name__}()\n"
        "if ergonet.ranks_of().rank == 0: print(*values)"
    )
    process = launch(sys.executable, "-c", code, ranks=rank_count)
    assert process.returncode == 0, process.stderr
    np.testing.assert_allclose(list(map(float, process.stdout.split())), function(), rtol=rtol)
