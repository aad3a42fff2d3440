"""Job files: their encodings, paths, ranges, hashes and errors."""

import functools
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ergonet as en
import ergonet_jobs as jobs
from ergonet_jobs.batch.inputs import InputCache
from ergonet_jobs.batch.job_file import read_job
from ergonet_jobs.batch.networks import PointInputs, list_galleries
from job_support import (
    GLASS,
    HEBBIAN,
    get_point_keys,
    invoke_cli,
    working_directory,  # noqa: F401  (a fixture)
    write_job,
)

JOB_TEXT = (
    '# Étude\ntasks = ["stationary"]\n[network]\ngallery = "glass"\nn = 3\n[sweep]\nbeta = [1, 2]\n'
)


def test_paths_are_relative_to_the_job_file_and_per_unit_values_may_be_lists_or_files():
    Path("in").mkdir()
    np.save("in/a.npy", np.zeros((2, 2)))
    np.save("in/same.npy", np.zeros((2, 2)))
    Path("in/t.txt").write_text("0.3\n-0.1\n")
    sweep = 'weights = "*.npy"\nthresholds = ["t.txt", [0.3, -0.1], 0.1]'
    Path(write_job(sweep, "beta = [1, 2]", ["stationary"])).rename("in/job.toml")
    assert jobs.run("in/job.toml", "out").solved == 3
    expected_means = [np.tanh([-0.3, 0.2]).mean()] * 2 + [np.tanh([-0.1, -0.2]).mean()]
    np.testing.assert_allclose(jobs.collect("out").mean_activity, expected_means * 2)
    assert invoke_cli("collect", "out", "--parquet").exit_code == 0


@pytest.mark.parametrize(
    ("entry", "expected_values"),
    [
        ("{from = 0.1, to = 0.4, step = 0.1}", [0.1, 0.2, 0.3, 0.4]),
        ("{from = 1, to = 2, step = 0.4}", [1, 1.4, 1.8]),
        ("{from = 0, to = 1, count = 4}", [0, 1 / 3, 2 / 3, 1]),
        ('{from = 0.001, to = 10, count = 5, scale = "log"}', [0.001, 0.01, 0.1, 1, 10]),
        ('{from = 8, to = 1, count = 4, scale = "Log"}', [8, 4, 2, 1]),
        ("{from = 3, to = 1}", [3, 2, 1]),
        ('[1, 1.0, "2", 2]', [1, 2]),
        ("5", [5]),
    ],
)
def test_range_values_equal_their_decimal_literals(entry, expected_values):
    assert read_job(write_job(f"beta = {entry}")).sweep["beta"] == expected_values


def test_a_range_of_large_seeds_keeps_every_digit():
    first_seed = 2**127 + 1
    jobs.run(
        write_job(f"seed = {{from = {first_seed}, to = {first_seed + 2}}}", GLASS, "stationary"),
        "out",
    )
    assert list(jobs.collect("out").seed) == [first_seed, first_seed + 1, first_seed + 2]
    invoke_cli("collect", "out", "--parquet")
    assert pd.read_parquet("out/results.parquet").seed[2] == str(first_seed + 2)


def test_glob_patterns_follow_the_shell_and_sort_naturally(monkeypatch):
    monkeypatch.setenv("HOME", home := str(Path.cwd()))
    Path("a/b/n3.npy").mkdir(parents=True)
    for name in (names := ["a/b/n2.npy", "a/b/n10.npy"]):
        np.save(name, [[0.5]])
    for pattern, expected_files in {
        "**/n*.npy": names,
        "a/?/n[0-9].npy": names[:1],
        "~/a/b/*": [f"{home}/{name}" for name in names],
    }.items():
        weights_files = read_job(write_job(f'weights = "{pattern}"', "")).sweep["weights"]
        assert [file["file"] for file in weights_files] == expected_files


def test_a_non_utf_8_file_name_is_escaped_in_every_table():
    Path(os.fsdecode(b"caf\xe9.txt")).write_text("invalid")
    jobs.run(write_job('weights = ["w.npy", "caf*"]', ""), "out")
    invoke_cli("collect", "out", "--parquet")
    tables = pd.read_csv("out/results.csv"), pd.read_parquet("out/results.parquet")
    for table in (jobs.collect("out"), *tables):
        assert table.weights[1] == r"caf\udce9.txt" and table.weights[1] in table.reason[1]


def test_the_point_key_depends_only_on_normalized_values():
    expected_keys = get_point_keys(write_job("beta = [1, 2]", GLASS))
    assert expected_keys[1] == "d4e6065d1838f4a9cb803c25"  # stored jobs depend on it
    explicit_defaults = 'N = 3.0\nseed = 0\nthresholds = -0.0\nresponse = "TANH"\nGallery = "Glass"'
    assert (
        get_point_keys(write_job("beta = {from = 1.0, to = 2}\ntol = [1e-8]", explicit_defaults))
        == expected_keys
    )
    assert get_point_keys(write_job("", GLASS + "\nbeta = 2", ["cycle-free"])) == expected_keys[1:]
    changes = ["seed = 1", "tol = 1e-6", "beta = 1.0000000000000002", 'tie = "up"', ""]
    assert len({get_point_keys(write_job(change, GLASS))[0] for change in changes}) == len(changes)


@pytest.mark.parametrize("name", list_galleries())
def test_job_defaults_match_the_gallery_defaults(name):
    arguments = {"yeast": {"persistence": 0.5}, "torus": {"rows": 2}}.get(name, {"n": 5})
    lines = [f'gallery = "{name}"', *(f"{key} = {value}" for key, value in arguments.items())]
    network = PointInputs(
        read_job(write_job("", "\n".join(lines))).get_point(0).parameters, InputCache(Path)
    ).network
    np.testing.assert_equal(
        network.fingerprint(), getattr(en.gallery, name)(**arguments).fingerprint()
    )


def test_an_option_that_some_points_read_is_accepted():
    assert read_job(write_job('method = ["auto", "truncated"]\nmemory = 1')).point_count == 2
    assert read_job(write_job("n = 4\nprobability = 0.5", HEBBIAN, "memories")).point_count == 1


def test_every_method_is_accepted():
    assert read_job(write_job(f"method = {list(en.METHODS)}")).point_count == len(en.METHODS)


@pytest.mark.parametrize(
    ("job_arguments", "message"),
    [
        ({"sweep": "betta = [1]"}, "did you mean 'beta'"),
        ({"sweep": "[swep]"}, "did you mean 'sweep'"),
        ({"tasks": ["spectrun"]}, "did you mean 'spectrum'"),
        ({"network": 'gallery = "hebian"'}, "did you mean 'hebbian'"),
        ({"network": 'weights = "W.npy"'}, "did you mean 'w.npy'"),
        ({"network": 'gallery = "glass"'}, "needs n"),
        ({"network": ""}, "either weights"),
        ({"network": 'weights = "job.toml"'}, "job.toml: job.toml: "),
        ({"network": GLASS + "\nalpha = [0.5, 1]"}, r"length 2.*under \[sweep\]"),
        ({"network": GLASS + "\nalpha = 2"}, r"in \(0, 1\]"),
        ({"network": GLASS + "\nalpha = {from = 1, to = 2}"}, r"belongs under \[sweep\]"),
        ({"network": GLASS + "\nseed = [1, 2]"}, r"put it under \[sweep\]"),
        ({"network": 'weights = "*.npy"'}, r"put it under \[sweep\]"),
        ({"network": r'weights = "a\u0000/*"'}, "there is no file"),
        ({"sweep": "eigenvalues = 0"}, "eigenvalues: should be greater than or equal to 1"),
        ({"sweep": "tasks = []"}, "above the first table"),
        ({"sweep": "seed = [1, 2]"}, "seed does not apply to a weights file"),
        ({"sweep": "seeds = [1, 2]"}, "a random seed is called seed"),
        ({"sweep": 'target = "up"', "tasks": "passage"}, "names no state"),
        ({"sweep": "beta = [1, 2]\ntol = 5"}, "tol must be between 1e-12 and 0.01"),
        ({"sweep": 'tol = 0.5\nmethod = "truncated"'}, "tol must be between 1e-100 and 0.1"),
        ({"sweep": 'seeds = "++"\nmethod = "truncated"'}, "has 2 units"),
        ({"sweep": 'start = "++"\ntarget = "-"', "tasks": "passage"}, "has 2 units"),
        (
            {"sweep": "n = [3, 4]\nflips = 5", "network": HEBBIAN, "tasks": "passage"},
            "5 units cannot",
        ),
        ({"sweep": "n = 3\ncue_flips = 4", "network": HEBBIAN, "tasks": "retrieval"}, "be flipped"),
        ({"sweep": "start = [[1, 0, -1]]", "tasks": "passage"}, "names no state"),
        ({"sweep": 'method = "truncated"', "tasks": "metastable"}, "truncated does not support"),
        ({"sweep": "epsilon = 1", "tasks": "memories"}, "epsilon must be"),
        ({"sweep": "gain = 1\norbit_tol = 1", "tasks": "simulate"}, "orbit_tol: should be in"),
        ({"sweep": "gain = 1\ntau = 2", "tasks": "simulate"}, "tau does not apply"),
        ({"sweep": 'gain = 1\nupdate = "flow"', "tasks": ["spectrum", "simulate"]}, "not 'flow'"),
        ({"sweep": "gain = [1]"}, "task cycle-free, which is not listed"),
        ({"sweep": "gain = 1\nbeta = 2", "tasks": "cycle-free"}, "beta would have no effect"),
        ({"sweep": "memory = 1"}, "memory would have no effect.*only with method = truncated"),
        ({"sweep": 'seeds = "+"\nmethod = ["auto", "direct"]'}, "seeds would have no effect"),
        ({"sweep": "memory = 1", "tasks": "observables"}, "memory would have no effect"),
        ({"sweep": "tol = 1e-6", "tasks": "spectrum"}, "tol would have no effect"),
        ({"sweep": "probability = 0.5", "tasks": "memories"}, "only with patterns"),
        (
            {"sweep": 'gain = 1\nupdate = "flow"\nproof = true', "tasks": "cycle-free"},
            "proof would have no effect",
        ),
        ({"sweep": "bias = 1", "tasks": "cycle-free"}, "needs a gain"),
        ({"sweep": 'response = ["tanh", "gausian"]'}, "response: .*gaussian"),
        ({"sweep": "beta = [1, nan]"}, "beta: should be a finite"),
        ({"sweep": "beta = [true]"}, "not true"),
        ({"sweep": "beta = []"}, "empty"),
        ({"sweep": "beta = [1 2]"}, "line 5"),
        ({"sweep": "beta = {start = 1, stop = 2}"}, "a range is"),
        ({"sweep": "beta = {from = 1, to = 2, step = -1}"}, "step = -1 cannot reach 2 from 1"),
        ({"sweep": "beta = {from = 0.1, to = 2}"}, "needs a step or a count"),
        ({"sweep": 'beta = {from = 0, to = 1, count = 3, scale = "log"}'}, "zero"),
        ({"sweep": "beta = {from = 1, to = 1e9}"}, r"1.00e\+9 points"),
        ({"sweep": "beta = {from = 0, to = 1e300, step = 1e-300}"}, "limit is 1,000,000"),
    ],
)
def test_an_invalid_job_is_rejected_before_anything_is_written(job_arguments, message):
    with pytest.raises(en.Error, match=message):
        jobs.run(write_job(**job_arguments), "out")
    assert not Path("out").exists()


def test_validation_probes_few_points_and_rejects_only_if_all_are_invalid(monkeypatch):
    def create_glass(*arguments, **options):
        calls.append(options)
        if options["seed"] == 1000:
            raise MemoryError
        return glass(*arguments, **options)

    calls = []
    glass = en.gallery.glass
    monkeypatch.setattr(en.gallery, "glass", functools.wraps(glass)(create_glass))
    with pytest.raises(en.InputError, match="alpha must be"):
        read_job(
            write_job("seed = {from = 1, to = 200}\nbeta = {from = 1, to = 200}\nalpha = 2", GLASS)
        )
    assert len(calls) < 400
    assert jobs.run(write_job("alpha = [2, 1]\nbeta = [-1, 1]", GLASS), "out").status.done == 1
    assert jobs.run(write_job("seed = [1000, 1]", GLASS), "out").status.done == 1


def write_and_read_job(directory, text, encoding="utf-8"):
    (directory / "job.toml").write_bytes(text.encode(encoding))
    return read_job(directory / "job.toml")


@pytest.mark.parametrize("line_ending", ["\r\n", "\r", " \n\n"])
def test_byte_order_marks_line_endings_and_letter_case_are_ignored(tmp_path, line_ending):
    job = write_and_read_job(tmp_path, JOB_TEXT.title().replace("\n", line_ending), "utf-8-sig")
    assert (job.tasks, job.sweep) == (["stationary"], {"beta": [1, 2]})
    assert job.fixed == {"gallery": "glass", "n": 3}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("# É", "É", "line 1.*start a title"),
        ('"glass"', "“glass”", "straight quotation"),
        ("= 3", "=\xa03", "no-break space"),
        ("[1, 2]", "0,5", "decimal points"),
        ("[1, 2]", "[0,5; 1,5]", "decimal points"),
        ("[1, 2]", "{from = 1, From = 2, to = 3}", "twice"),
        ('gallery = "glass"\nn = 3', r'weights = "nets\w.csv"', "paths with /"),
        ('gallery = "glass"\nn = 3', r'weights = "nets\new.csv"', "paths with /"),
    ],
)
def test_common_syntax_errors_are_rejected_with_a_hint(tmp_path, old, new, message):
    with pytest.raises(en.InputError, match=message):
        write_and_read_job(tmp_path, JOB_TEXT.replace(old, new))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_rejected(tmp_path, encoding):
    with pytest.raises(en.InputError, match="UTF-8"):
        write_and_read_job(tmp_path, JOB_TEXT, encoding)


def test_named_thresholds_order_the_units_for_analog_tasks_too(tmp_path):
    (tmp_path / "edges.csv").write_text("source,target,weight\na,a,-4\nb,b,1\n")
    (tmp_path / "theta.txt").write_text("b 0\na 0\n")
    (tmp_path / "job.toml").write_text(
        'tasks = ["stationary", "cycle-free"]\n[network]\nweights = "edges.csv"\n'
        'thresholds = "theta.txt"\nalpha = [1, 0.25]\ngain = 1\n'
    )
    jobs.run(tmp_path / "job.toml", tmp_path / "out")

    # Unit a has alpha = 0.25, so Q is diag(1 + 1, −4 + 7).
    assert jobs.collect(tmp_path / "out").lowest_eigenvalue[0] == pytest.approx(2)
