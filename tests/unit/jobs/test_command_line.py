"""``ergonet solve``, and the behaviour that all commands share."""

import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import sparse
from typer.main import get_command

import ergonet as en
import reference
from ergonet_jobs.cli import app, main
from ergonet_jobs.cli.solve import summarize_results

WEIGHTS = np.array([[0, -1.5, 0.2, 0], [-1.5, 0, 1, 0], [0.2, 1, 0, 0.5], [0, 0, 0.5, 0]])


@pytest.fixture
def ergonet(tmp_path, monkeypatch, capsys):
    """Run the command in this process, next to w.csv; return its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    np.savetxt("w.csv", WEIGHTS, delimiter=",")

    def run_command(command_line):
        monkeypatch.setattr(sys, "argv", ["ergonet", *command_line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


def test_json_and_results_file_match_the_reference(ergonet, tmp_path):
    (tmp_path / "theta.txt").write_text("0.1\n0\n-0.2\n0\n")
    status, stdout, _ = ergonet(
        "solve w.csv --beta 3 --alpha 1,.5,.5,1 --thresholds theta.txt --response laplace "
        "--json --out r.h5"
    )
    kwargs = {"beta": 3, "alpha": [1, 0.5, 0.5, 1], "thresholds": [0.1, 0, -0.2, 0]}
    kwargs |= {"weights": WEIGHTS, "response": "laplace"}
    expected = reference.solve_stationary(**kwargs)
    document = json.loads(stdout)
    spins = 2 * ((np.arange(16)[:, None] >> np.arange(4)) & 1) - 1
    second_modulus = np.sort(abs(np.linalg.eigvals(reference.build_transition_matrix(**kwargs))))[
        -2
    ]
    assert status == 0
    np.testing.assert_allclose(document["stationary"]["mean"], expected @ spins, atol=1e-12)
    assert document["stationary"]["error"] < 1e-8
    assert document["spectrum"]["gap"] == pytest.approx(1 - second_modulus)
    assert document["cycle_free"]["verdict"] == "cycles"
    np.testing.assert_allclose(en.load("r.h5").stationary.probabilities(), expected, rtol=1e-11)


def test_the_report_shows_a_gap_below_double_range_as_a_bound(ergonet):
    status, stdout, _ = ergonet("solve w.csv --beta 300")
    assert status == 0
    for text in ("most probable state", "closed-form", "at most", "cycles:"):
        assert text in stdout
    assert "lowest eigenvalue of P" in stdout
    assert json.loads(ergonet("solve w.csv --beta 300 --json")[1])["spectrum"]["gap"] is None


def test_no_ends_skips_the_extremal_eigenvalues(ergonet):
    np.save("w.npy", en.gallery.asymmetric_glass(11).weights)
    without_ends, with_ends = (
        json.loads(ergonet(f"solve w.npy -k 2 --json {option}")[1])["spectrum"]
        for option in ("--no-ends", "")
    )
    assert without_ends["gap"] == pytest.approx(with_ends["gap"])
    assert without_ends["steps"] < with_ends["steps"]
    assert without_ends["lowest_range"][0] <= with_ends["lowest"] <= without_ends["lowest_range"][1]


def test_special_characters_in_names_are_escaped_in_every_output(ergonet, tmp_path):
    names = ["=1+1", "<b>", "[red]x", "$x^$", "a\x1b[2J\x07\u202eb"]
    edges = "".join(f"{a},{b},-1\n" for a, b in zip(names, [*names[1:], names[0]], strict=True))
    (tmp_path / "e.csv").write_text(f"source,target,weight\n{edges}")
    escaped_names = [*names[:-1], r"a\x1b[2J\x07\u202eb"]
    stdout = ergonet("solve e.csv --observables --out r.h5")[1]
    assert all(name in stdout for name in escaped_names) and stdout.replace("\n", "").isprintable()
    stored = en.load("r.h5")
    assert list(stored.network.names) == names
    html = stored._repr_html_()
    assert "&lt;b&gt;" in html and "$x" not in html and html.replace("\n", "").isprintable()

    status, _, stderr = ergonet("cycle-free e.csv")
    assert status == 1 and stderr[:-1].isprintable()
    for unit in (3, 4):
        command_line = f"simulate e.csv --scan 2 --steps 9 --unit {names[unit]} --plot p.svg"
        assert ergonet(command_line)[0] == 0
        ElementTree.parse("p.svg")
        assert escaped_names[unit] in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize("name", get_command(app).commands)
def test_every_option_has_its_help(ergonet, name):
    assert all(option.help for option in get_command(app).commands[name].params)
    assert ergonet(f"{name} -h")[0] == 0


def test_unit_names_are_not_interpreted_as_markup(ergonet, tmp_path):
    (tmp_path / "e.csv").write_text(
        "source,target,weight\n[bold]a,:smile:,1\n:smile:,b\x1b[2J,-2\n"
    )
    status, stdout, _ = ergonet("solve e.csv -k 0")
    assert status == 0
    assert all(text in stdout for text in ("[bold]a", ":smile:", "b\\x1b[2J", "does not apply"))
    assert "\x1b" not in stdout and "Spectrum" not in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("missing.csv", "missing.csv"),
        ("wide.npy", "square"),
        ("nan.npy", "nan"),
        ("huge.npy", "2^64"),
        ("w.csv --beta -1", "beta"),
        ("w.csv --beta hot", "--beta"),
        ("w.csv --alpha 1.5", "alpha"),
        ("w.csv --thresholds 1,2", "length 2"),
        ("w.csv --out nowhere/r.h5", "cannot write"),
        ("w.csv --out w.csv", "overwrite"),
        ("w.csv --thresholds " + "1," * 200 + "x", "--thresholds"),
        ("w.csv --out " + "x" * 300, "cannot write"),
        ("w.csv --export p.npz", "truncated"),
        ("w.csv --top 0", "--top"),
        ("w.csv --bta 1", "--beta"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_nonzero(ergonet, arguments, expected_message):
    np.save("wide.npy", np.ones((2, 3)))
    np.save("nan.npy", [[np.nan]])
    np.save("huge.npy", en.gallery.asymmetric_glass(64).weights)
    status, stdout, stderr = ergonet(f"solve {arguments}")
    assert status != 0 and stdout == ""
    assert stderr.count("\n") == 1 and expected_message in stderr


def test_a_plan_is_printed_without_solving(ergonet):
    np.save("big.npy", en.gallery.asymmetric_glass(20).weights)
    status, stdout, _ = ergonet("solve big.npy --thresholds 0.1 --plan -k 0")
    assert status == 0
    assert all(text in stdout for text in ("factored", "1,048,576", "memory", "minutes"))
    plan = json.loads(ergonet("solve big.npy --plan --json -k 0")[1])["stationary"]
    assert (plan["method"], plan["states"]) == ("factored", 2**19)


@pytest.mark.parametrize(("tol", "expected_method"), [(1e-8, "direct"), (1e-10, "factored")])
def test_the_plan_has_the_method_of_the_solve_at_each_tolerance(ergonet, tol, expected_method):
    np.save("glass.npy", en.gallery.asymmetric_glass(4).weights)
    command_line = f"solve glass.npy --beta 1000 --thresholds 5 --tol {tol} -k 0 --json"
    for options in ("--plan", ""):
        document = json.loads(ergonet(f"{command_line} {options}")[1])
        assert document["stationary"]["method"] == expected_method


def test_a_network_too_large_for_its_chain_still_has_a_verdict(ergonet):
    np.save("big.npy", en.gallery.glass(70).weights)
    status, stdout, stderr = ergonet("solve big.npy --beta 0.3 --json")
    document = json.loads(stdout)
    assert status == 1 and stderr.count("\n") == 1
    assert document["stationary"] is None and document["cycle_free"]["verdict"] == "cycle-free"
    assert set(document["provenance"]["refused"]) == {"stationary", "spectrum"}


def test_truncation_from_the_command_line(ergonet):
    network = en.gallery.hebbian(11, 1, asymmetry=0.1, beta=5)
    np.save("memory.npy", network.weights)
    command_line = "solve memory.npy --beta 5 --method truncated"
    status, stdout, _ = ergonet(f"{command_line} --json --out r.h5 --export p.npz --memory 0.1")
    document = json.loads(stdout)
    stored = en.load("r.h5")
    exact = en.stationary(network)
    assert status == 0 and document["stationary"]["norm"] == "l1"
    distribution = stored.stationary
    assert (
        abs(distribution.probabilities() - exact.probabilities()).sum()
        <= distribution.error
        <= 1e-6
    )
    assert summarize_results(stored)["truncation"] == document["truncation"]
    assert sparse.load_npz("p.npz").nnz == document["truncation"]["nonzeros"]
    exact_spectrum = en.spectrum(network)
    for name in ("gap_range", "real_gap_range", "lowest_range"):
        lower, upper = document["spectrum"][name]
        exact_lower, exact_upper = getattr(exact_spectrum, name)
        assert lower <= exact_upper and exact_lower <= upper

    seed = next(iter(exact.likeliest(1)))
    status, stdout, _ = ergonet(f"{command_line} --seeds={seed} -k 0")
    assert status == 0 and "Basin 1 of 1" in stdout and "lifetime" in stdout
    assert "truncated" in ergonet(f"{command_line} --plan")[1]


def test_a_spectrum_that_would_take_days_is_skipped_by_default(ergonet):
    np.save("big.npy", en.gallery.glass(21).weights)
    status, stdout, _ = ergonet("solve big.npy --json")
    document = json.loads(stdout)
    assert status == 0 and document["stationary"]["method"] == "closed-form"
    assert document["spectrum"] is None and "spectrum" in document["provenance"]["refused"]


def test_progress_is_reported_on_stderr(ergonet, monkeypatch):
    monkeypatch.setattr("ergonet_jobs.cli.progress._FIRST_LOG_DELAY_SECONDS", 0)
    _, stdout, stderr = ergonet("solve w.csv --method factored --json")
    assert "stationary distribution: " in stderr
    assert json.loads(stdout)["stationary"]["method"] == "factored"
    assert ergonet("solve w.csv --method factored --quiet")[2] == ""


def test_ascii_stdout_escapes_other_characters(launch, tmp_path):
    (tmp_path / "e.csv").write_text("source,target\né,b\n", encoding="utf-8")
    process = launch("ergonet", "solve", "e.csv", PYTHONIOENCODING="ascii")
    assert process.returncode == 0 and "\\xe9" in process.stdout


def test_a_run_under_nohup_ignores_sighup(launch):
    code = (
        "import signal, ergonet as en; en.stationary(en.gallery.asymmetric_glass(10)); "
        "signal.raise_signal(signal.SIGHUP); print('alive')"
    )
    assert launch("nohup", sys.executable, "-c", code).stdout == "alive\n"


def test_a_small_solve_does_not_import_mpi(launch):
    code = (
        "import sys, ergonet as en; from ergonet_jobs.cli.solve import solve_network; "
        "solve_network(en.gallery.glass(8, response='laplace')); "
        "print([name for name in ('mpi4py', 'petsc4py', 'pydantic') if name in sys.modules])"
    )
    assert launch(sys.executable, "-c", code).stdout == "[]\n"


def test_help_does_not_import_the_solvers(launch):
    code = (
        "import sys; from ergonet_jobs.cli import app; app(['--help'], standalone_mode=False); "
        "print([name for name in ('numba', 'scipy', 'h5py', 'pydantic') if name in sys.modules])"
    )
    assert launch(sys.executable, "-c", code).stdout.endswith("\n[]\n")
