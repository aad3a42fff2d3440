"""Two network namespaces as hosts, whose ranks can communicate only by TCP."""

import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import ergonet as en
from support import (
    PYTEST_MARKERS,
    assert_table_matches_serial_run,
    get_task_rank_counts,
    require_tools,
    run_command,
)

pytestmark = PYTEST_MARKERS
HOST_PREFIX = f"ergonet{os.getpid()}-"
SSH_STUB = f"""#!/bin/sh
host={HOST_PREFIX}${{1##*.}}
shift
exec ip netns exec "$host" unshare --uts sh -c "hostname $host; $*"
"""


@pytest.fixture
def run_on_two_hosts():
    """A function that runs one rank per host, and returns the output and the bytes received."""
    require_tools("ip", "unshare", "hostname")
    Path("ssh_stub").write_text(SSH_STUB)
    Path("ssh_stub").chmod(0o755)

    def get_received_bytes():
        (link,) = json.loads(
            run_command("ip", "-n", f"{HOST_PREFIX}1", "-json", "-s", "link", "show", "veth0")
        )
        return link["stats64"]["rx"]["bytes"]

    def run_with_mpirun(*command):
        initial_bytes = get_received_bytes()
        ssh_stub = Path("ssh_stub").absolute()
        output = run_command(
            ssh_stub, "1", "mpirun", "--prtemca plm_ssh_agent", ssh_stub,
            "--mca pml ob1 --mca btl self,tcp", "--bind-to none -H 10.77.0.1,10.77.0.2 -n 2",
            *command,
        )  # fmt: skip
        return output, get_received_bytes() - initial_bytes

    with ExitStack() as stack:
        for host in (f"{HOST_PREFIX}1", f"{HOST_PREFIX}2"):
            run_command("ip", "netns", "add", host)
            stack.callback(run_command, "ip", "netns", "delete", host)
        link_command = f"link add veth0 type veth peer name veth0 netns {HOST_PREFIX}2"
        run_command("ip", "-n", f"{HOST_PREFIX}1", *link_command.split())
        for host_number in (1, 2):
            for ip_command in (
                f"addr add 10.77.0.{host_number}/24 dev veth0",
                "link set veth0 up",
                "link set lo up",
            ):
                run_command("ip", "-n", f"{HOST_PREFIX}{host_number}", *ip_command.split())
        yield run_with_mpirun


def test_one_solve_spans_two_hosts(run_on_two_hosts):
    Path("hostnames.py").write_text(
        "import socket, ergonet\n"
        "print(' '.join(ergonet.ranks_of().allgather_object(socket.gethostname())))"
    )
    output, _ = run_on_two_hosts(sys.executable, "hostnames.py")
    assert output.count(f"{HOST_PREFIX}1 {HOST_PREFIX}2") == 2

    network = en.gallery.glass(13, beta=1.5, thresholds=0.1)
    np.save("w.npy", network.weights)
    options = "--beta 1.5 --thresholds 0.1 --method factored --out results.h5"
    _, traffic_bytes = run_on_two_hosts("ergonet solve w.npy", options)
    results = en.load("results.h5")
    assert results.provenance["ranks"] == 2 and traffic_bytes > 10 * 8 * 2**13
    expected = en.stationary(network, method="closed-form").probabilities()
    np.testing.assert_allclose(results.stationary.probabilities(), expected, rtol=1e-8)


@pytest.mark.parametrize("group_size", [1, 2])
def test_a_job_spans_two_hosts(run_on_two_hosts, group_size):
    run_on_two_hosts(f"ergonet run job.toml --out out --group-size {group_size}")
    assert get_task_rank_counts("out") == {group_size}
    assert_table_matches_serial_run("job.toml", "out")
