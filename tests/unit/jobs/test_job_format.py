"""The stored format of a job directory, which existing directories depend on. Never edit a literal.

The point keys were computed with version 0.1.0 (commit 52a7e87), except where stated.
"""

import json
from pathlib import Path

import pytest

import ergonet as en
import ergonet_jobs as jobs
from ergonet_jobs.batch import job_file
from ergonet_jobs.batch.schema import compute_point_key
from ergonet_jobs.tasks.registry import TASKS
from job_support import (
    get_point_keys,
    spy_on_task,
    working_directory,  # noqa: F401  (a fixture)
    write_job,
)

INPUT_FILES = {
    "w.txt": b"0 1\n1 0\n",
    "v.txt": b"0.5\n0.25\n",
    "p.txt": b"+-\n",
    "e.CSV": b"a,b,1\nb,c,2\n",
}
DEFAULT_POINT_KEY = "74447ad8612c32f436a1c7b7"
UNHASHED_OPTIONS = {"case_sensitive": "true", "device": '"cuda"'}
# By point key: a task and its options. The weights are w.txt unless the options replace them.
# fmt: off
CASES = {
    "29864a4eacdbc405fc517ea0": (
        "stationary", 'weights = "e.CSV"; layout = "edges"; undirected = true'
    ),
    "610ea19e1b4fab110300c385": ("stationary", 'variable = "W"; beta = [1, 2]'),
    "229837d91bd3c6671c45fdcf": ("memories", 'patterns = "p.txt"; probability = 0.5'),
    "93cdef593f0c0a9ed6157cf5": ("stationary", 'beta = 2; thresholds = "v.txt"; alpha = [1, 0.5]'),
    "858ed1f4e20b73fad8bae1eb": ("stationary", 'response = "Logistic"; update = "sequential"'),
    "e96ef94a9beb5d9e317fa215": ("stationary", 'tie = "up"; coding = "01"'),
    "becea9b51b1bcded13f8498e": ("stationary", 'gallery = "asymmetric_glass"; n = 3; seed = 1'),
    "1a1ffac99f100769a923093e": ("stationary", 'gallery = "diluted"; n = 4; inputs = 2; seed = 1'),
    "098697dedac60a3000c62404": (
        "stationary", 'gallery = "glass"; n = 3; symmetry = 0.5; seed = 1'
    ),
    "d5eef6c70aa86728efa149a3": (
        "stationary", 'gallery = "hebbian"; n = 4; patterns = 2; seed = 1'
    ),
    "54e9d960433d0c3aa0a8f2a7": (
        "stationary", 'gallery = "hebbian"; n = 4; asymmetry = 0.5; diagonal = false'
    ),
    "36a40f26cd82d272eb55675f": (
        "stationary", 'gallery = "ring"; n = 3; coupling = 2; directed = true'
    ),
    "f393302d1c6aedf0d93c88cc": (
        "stationary", 'gallery = "torus"; rows = 2; columns = 3; coupling = 2'
    ),
    "3e9eb1761bd7ae5b69a4ba2d": ("stationary", 'gallery = "yeast"; persistence = 0.5'),
    "cae95dc0176a6ca1b6a68886": (
        "stationary", 'gallery = "yeast"; thresholds = 0; tie = "random"; coding = "pm1"'
    ),
    "ddf01b8f800fb6a343308609": ("stationary", 'method = "factored"; tol = 1e-6'),
    "c744236d265806ad3e4ff287": ("stationary", 'method = "truncated"; tol = 1e-8'),
    "2aa64f0339a5fc33fb20e219": (
        "stationary", 'method = "truncated"; tol = 1e-6; seeds = "10"; memory = 1'
    ),
    "2328400792bfbeb8770f9f6b": ("spectrum", 'eigenvalues = 3; ends = false'),
    "c29ad1a92580ada5ebc72cae": ("observables", 'lag = 2'),
    "67eb93aa711f3c5571817a37": (
        "passage", 'start = [1, -1]; target = "Within 50% of 01"; avoid = "++"'
    ),
    "4ec5cd53f7eb56eaa1789a65": ("passage", 'start = "++"; flips = 1; steps = 5'),
    "eaa20711cba779a8ec7b8175": (
        "memories", 'epsilon = 0.2; limit = 5; effort = 100; kept_attractors = 9'
    ),
    "8d5186b8f331c28964aea573": ("metastable", 'sets = 2'),
    "0d3b74eba40d9817a572d046": ("retrieval", 'patterns = "p.txt"; cue_flips = 0'),
    "636c468f02f899ba0ae3ee58": ("recurrence", 'ending_from = "+-"'),
    "a98e301f456c9ba693b62328": ("cycle-free", 'gain = 2; bias = "v.txt"; activation = "logistic"'),
    "200b0a63521461e63751dbfe": (
        "cycle-free", 'gain = 2; symmetrize = true; start_seed = 1; proof = true'
    ),
    "a873bd903925505dcfab0029": ("cycle-free", 'gain = 2; witness = false; eigenvalue_tol = 1e-3'),
    "8db48ccc9b7027f9be6389b7": (
        "simulate", 'gain = 2; update = "sequential"; order = "random"; starts = 3'
    ),
    "46c84614e81b657f4db110f2": ("simulate", 'gain = 2; update = "flow"; tau = 2; dt = 0.1'),
    "36107c3b5c671e675a207ea6": (
        "simulate", 'gain = 2; orbit_tol = 1e-6; every = 2; keep_states = true'
    ),
    "8ab72b6fad38771efbc2219c": ("scan", 'gain = 2; alphas = 5; unit = 1'),
    "dd5e8647463651a6866750c4": ("anneal", 'gains = 5; stride = 0.5; max_cut = true'),
}
# fmt: on
# A default is omitted from the key, so changing one would reuse results for another value.
DEFAULTS = {
    "layout": "auto",
    "undirected": False,
    "thresholds": 0,
    "beta": 1,
    "alpha": 1,
    "response": "tanh",
    "update": "parallel",
    "tie": "random",
    "coding": "pm1",
    "method": "auto",
    "tol": 1e-8,
    "eigenvalues": 6,
    "ends": True,
    "lag": 1,
    "start": "pattern 1",
    "epsilon": 0.1,
    "probability": 0.9,
    "kept_attractors": 1000,
    "sets": 12,
    "cue_flips": 1,
    "bias": 0,
    "activation": "tanh",
    "symmetrize": False,
    "start_seed": 0,
    "proof": False,
    "witness": True,
    "order": "cyclic",
    "keep_states": False,
    "alphas": 100,
    "gains": 40,
    "max_cut": False,
}  # fmt: skip


@pytest.fixture(autouse=True)
def write_input_files(working_directory):  # noqa: F811
    for name, data in INPUT_FILES.items():
        Path(name).write_bytes(data)


@pytest.fixture
def skip_consistency_checks(monkeypatch):
    """A key is also defined for options that the network or the other options would reject."""
    for name in ("_check_options_are_read", "_check_any_point_is_valid"):
        monkeypatch.setattr(job_file, name, lambda job: None)


def read_case(tasks, options):
    lines = options.split("; ")
    if not options.startswith(("weights", "gallery")):
        lines.append('weights = "w.txt"')
    return job_file.read_job(write_job("", "\n".join(lines), tasks))


@pytest.mark.parametrize("expected_key", CASES)
def test_point_keys_match_the_first_release(expected_key, skip_consistency_checks):
    assert read_case(*CASES[expected_key]).get_point(0).key == expected_key


def test_every_option_affects_a_pinned_key(skip_consistency_checks):
    hashed_names = set()
    for key, case in CASES.items():
        job = read_case(*case)
        parameters = job.get_point(0).parameters
        hashed_names |= job.fixed.keys() & {"weights", "gallery"}
        for name in job.fixed.keys() - {"weights", "gallery"}:
            other_parameters = {other: parameters[other] for other in parameters.keys() - {name}}
            if job.compute_key(other_parameters) != key:
                hashed_names.add(name)
    assert hashed_names == set(job_file.list_option_names()) - UNHASHED_OPTIONS.keys()


def test_defaults_and_unhashed_options_do_not_affect_the_key(skip_consistency_checks):
    values = {name: json.dumps(value) for name, value in DEFAULTS.items()} | UNHASHED_OPTIONS
    options = "; ".join(f"{name} = {value}" for name, value in values.items())
    assert read_case(list(TASKS), options).get_point(0).key == DEFAULT_POINT_KEY
    assert read_case("stationary", "").get_point(0).key == DEFAULT_POINT_KEY


def test_the_key_of_a_stored_network_is_unchanged():
    """Version 0.1.0 had no such key: it read only the weights of a results file."""
    parameters = {"weights": {"file": "result.h5", "content": "abc.h5"}}
    assert compute_point_key(parameters, {}, is_stored_network=True) == "a8342161895def231fde5192"


def test_file_names_and_stored_keys_are_unchanged(monkeypatch):
    spy_on_task(monkeypatch, "spectrum", lambda context: 1 / 0)
    path = write_job("beta = [1]", 'weights = "w.txt"')
    jobs.run(path, "out")
    assert get_point_keys(path) == [DEFAULT_POINT_KEY]
    content_id = "19d8e8cf6b93224d3388548d5f8bdee4cd4e033d416d8631b8c44db208da788d.txt"
    assert {file.relative_to("out").as_posix() for file in Path("out").rglob("*")} == {
        "ergonet-job.json", "results.csv", "unfinished", "inputs", f"inputs/{content_id}",
        "points", f"points/{DEFAULT_POINT_KEY}.h5",
    }  # fmt: skip

    manifest = json.loads(Path("out/ergonet-job.json").read_text())
    assert list(manifest) == ["format", "format_version", "job", "check"]
    assert (manifest["format"], manifest["format_version"]) == ("ergonet-job", 1)
    assert list(manifest["job"]) == [
        "name", "text", "tasks", "fixed", "sweep", "defaults", "columns", "originals",
    ]  # fmt: skip
    assert list(manifest["job"]["defaults"]) == ["file"]

    record = en.read_seal(f"out/points/{DEFAULT_POINT_KEY}.h5")
    assert record.keys() >= {"point", "parameters", "given", "tasks", "host", "created", "versions"}
    assert record["parameters"]["weights"] == {"file": "w.txt", "content": content_id}
    common_keys = {"status", "seconds", "ranks", "version"}
    assert record["tasks"]["stationary"].keys() == common_keys | {"parts", "scalars"}
    assert record["tasks"]["spectrum"].keys() == common_keys | {"reason", "traceback"}
