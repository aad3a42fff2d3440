"""Oversized problems, which test_limits.py runs in a process with 2 GB of address space."""

import io
import resource
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9,) * 2)

import numpy as np  # noqa: E402
import pytest  # noqa: E402

import ergonet as en  # noqa: E402
from ergonet_jobs.cli import main  # noqa: E402

JOB_TEMPLATE = 'tasks = {}\n[network]\nweights = "w.npy"\n[sweep]\n{}'


def run_command(command_line):
    """Return the exit code of ``ergonet command_line`` and its output, as one line."""
    sys.argv = ["ergonet", *command_line.split()]
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output), pytest.raises(SystemExit) as exit_info:
        main()
    return exit_info.value.code or 0, " ".join(output.getvalue().split())


def check_solvers_raise_too_large(network):
    all_up, all_down = "+" * network.size, "-" * network.size
    arguments_by_function = {
        en.stationary: (),
        en.spectrum: (),
        en.plan: (),
        en.truncate: (),
        en.transition_operator: (),
        en.recurrent_classes: (),
        en.class_laws: (),
        en.attractors: (),
        en.metastable_sets: (),
        en.evolve: (all_up, 2),
        en.passage_time: (all_up, all_down),
        en.passage_times: (all_down,),
        en.committor: ("+" + all_down[1:], all_up, all_down),
        en.committors: (all_up, all_down),
        en.retrieval: (all_up, 1),
    }
    for function, arguments in arguments_by_function.items():
        # Only a limit that is checked before allocation names the number of units.
        with pytest.raises(en.TooLarge, match=f"{network.size} units|not {network.size}"):
            function(network, *arguments)


def check_commands_report_the_limit(unit_count):
    for command_line in ("solve w.npy", "solve w.npy --plan", "solve w.npy --method truncated"):
        exit_code, output = run_command(command_line)
        assert exit_code == 1 and f"{unit_count}" in output, output
    exit_code, output = run_command(
        f"memories w.npy --start {'1' * unit_count} --target {'0' * unit_count}"
    )
    assert exit_code == 0 and output.count("not computed") >= 3, output
    tasks = ["stationary", "spectrum", "observables", "metastable", "recurrence"]
    Path("job.toml").write_text(JOB_TEMPLATE.format(tasks, ""))
    exit_code, output = run_command("run job.toml --out out")
    assert exit_code == 1 and "1 failed" in output and "unexpected" not in output, output


network = en.gallery.asymmetric_glass(64)
np.save("w.npy", network.weights)
check_solvers_raise_too_large(network)
check_commands_report_the_limit(64)

values = np.linspace(-1, 2, 5000, dtype=np.float32)
np.save("w.npy", np.add.outer(values, values))
en.mean_cycle_free = None  # The size check must precede this call, which takes ten seconds.
exit_code, output = run_command("solve w.npy")
assert exit_code == 1 and "2^5000 states" in output, output

with pytest.raises(en.TooLarge, match=r"requires [\d.]+ GB of memory, but [01]\.\d+ GB is"):
    en.stationary(en.gallery.glass(26))

sweep = "".join(f"{name} = {{from = 1, to = 1000}}\n" for name in ("beta", "thresholds", "alpha"))
Path("job.toml").write_text(JOB_TEMPLATE.format(["stationary"], sweep))
exit_code, output = run_command("run job.toml --out grid")
assert exit_code == 1 and "1.00e+9 points" in output and not Path("grid").exists(), output
print("all rejected")
