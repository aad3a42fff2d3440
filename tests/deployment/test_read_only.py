"""A plain installation, on file systems that are mounted read-only in a private mount namespace."""

import sys

import pytest

from support import PYTEST_MARKERS, REPOSITORY_ROOT, require_tools, run_command

pytestmark = PYTEST_MARKERS
SOLVE_SCRIPT = """{preamble}
import ergonet as en
network = en.gallery.glass(4, thresholds=0.1)
actual = en.stationary(network, method="direct").probabilities()
expected = en.stationary(network, method="closed-form").probabilities()
print("correct:", abs(actual / expected - 1).max() < 1e-10)
"""


def run_twice_read_only(script, is_shm_writable):
    """Return the outputs of two runs without a home directory. At most /dev/shm is writable."""
    shell_script = f"""set -e
        for directory in / {REPOSITORY_ROOT} {sys.prefix} /tmp; do
            mountpoint -q $directory || mount --bind $directory $directory
            mount -o remount,bind,ro $directory
        done
        mount -t tmpfs -o {"rw" if is_shm_writable else "ro"} none /dev/shm
        cd /
        for run_index in 1 2; do
            env -i HOME=/nonexistent NUMBA_DEBUG_CACHE=1 {sys.executable} -c "$0"
            echo ----
        done"""
    return run_command("unshare", "--mount", "sh", "-c", shell_script, script).split("----")[:2]


@pytest.mark.parametrize("preamble", ["", "import numba"])
def test_kernels_are_compiled_once_if_a_temporary_directory_is_writable(preamble):
    require_tools("unshare")
    first_output, second_output = run_twice_read_only(
        SOLVE_SCRIPT.format(preamble=preamble), is_shm_writable=True
    )
    assert (
        "correct: True" in first_output
        and "data saved to '/dev/shm/ergonet-cache-0/" in first_output
    )
    assert "correct: True" in second_output and "data saved" not in second_output


def test_a_solve_requires_no_writable_directory():
    require_tools("unshare")
    for output in run_twice_read_only(SOLVE_SCRIPT.format(preamble=""), is_shm_writable=False):
        assert "correct: True" in output and "[cache]" not in output
