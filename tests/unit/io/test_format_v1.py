"""Files of format version 1, as commit 52a7e87 wrote them, load with every field."""

import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

import ergonet as en
import ergonet_jobs
from ergonet.io.checkpoints import open_checkpoint
from paths import TESTS_DIRECTORY

ARCHIVE = TESTS_DIRECTORY / "fixtures/format_v1.zip"
RENAMED_ATTRIBUTES = {"log_law": "log_distribution"}  # of internal classes
EXPECTED = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())


@pytest.fixture(autouse=True)
def unpack_archive(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_fields_equal(actual, expected, path):
    if isinstance(actual, en.Response):
        assert actual.name == expected, path
    elif isinstance(actual, np.ndarray):
        if np.iscomplexobj(actual):
            actual = np.stack([actual.real, actual.imag], axis=-1)
        np.testing.assert_equal(actual.tolist(), expected, err_msg=path)
    elif isinstance(actual, dict):
        assert actual == expected, path
    elif isinstance(expected, dict):
        for name, value in expected.items():
            assert_fields_equal(
                getattr(actual, RENAMED_ATTRIBUTES.get(name, name)), value, f"{path}.{name}"
            )
    elif isinstance(expected, list):
        for index, (item, value) in enumerate(zip(actual, expected, strict=True)):
            assert_fields_equal(item, value, f"{path}[{index}]")
    else:
        assert type(actual) is type(expected), path
        np.testing.assert_equal(actual, expected, err_msg=path)


def read_stored_values(path):
    """Return every dataset and attribute of an HDF5 file by its path."""
    values = {}

    def add_member(name, member):
        values.update({f"{name}@{key}": value for key, value in member.attrs.items()})
        if isinstance(member, h5py.Dataset) and name != "provenance":
            values[name] = member[()]

    with h5py.File(path) as file:
        file.visititems(add_member)
    return values


def test_the_archive_has_every_part_of_results_and_every_form_of_distribution():
    parts = {name for fields in EXPECTED.values() for name, part in fields.items() if part}
    assert parts == {
        "network", "stationary", "spectrum", "cycle_free", "provenance", "truncation",
        "observables", "landscape", "memories", "recurrence", "journey", "simulation",
        "stability", "scan", "annealing",
    }  # fmt: skip
    forms = {read_stored_values(name).get("stationary/distribution@form") for name in EXPECTED}
    assert forms >= {"table", "counts", "listed", "product"}


@pytest.mark.parametrize("name", EXPECTED)
def test_every_field_loads_as_it_did_in_the_release(name):
    assert_fields_equal(en.load(name), EXPECTED[name], name)


@pytest.mark.parametrize("name", EXPECTED)
def test_saving_loaded_results_keeps_every_stored_key(name):
    en.save("copy.h5", en.load(name))
    copied = read_stored_values("copy.h5")
    for key, expected in read_stored_values(name).items():
        if key.endswith("/mean"):  # recomputed from the distribution
            np.testing.assert_allclose(copied[key], expected, rtol=1e-12, atol=1e-15)
        else:
            np.testing.assert_array_equal(copied[key], expected, err_msg=key)


def test_the_checksum_footer_is_verified():
    assert en.read_seal("analog.h5") == EXPECTED["analog.h5"]["provenance"]


def test_the_job_directory_reproduces_its_table_and_recomputes_only_the_corrected_task():
    def read_task_records():
        return {path: en.read_seal(path)["tasks"] for path in Path("job/points").glob("*.h5")}

    corrected_task = "anneal"  # the weights have a diagonal
    expected = pd.read_csv("job/results.csv")
    expected = expected.drop(columns=["status", "reason", "best_energy"])
    actual = ergonet_jobs.collect("job")[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_exact=True, check_dtype=False)
    ergonet_jobs.report("job")
    assert "data:image/svg+xml" in Path("job/report.html").read_text()
    original_records = read_task_records()
    assert ergonet_jobs.run("job.toml", "job").status.done == 2
    for path, tasks in read_task_records().items():
        changed = [name for name in tasks if tasks[name] != original_records[path][name]]
        assert changed == [corrected_task]
        fields = EXPECTED[path.as_posix()]
        unchanged_fields = {
            name: fields[name] for name in fields.keys() - {"provenance", "annealing"}
        }
        assert_fields_equal(en.load(path), unchanged_fields, str(path))


def test_the_checkpoint_is_recognised_and_its_solve_completes():
    with open_checkpoint(Path("checkpoint")) as reader:
        contents = {name.partition("/")[2]: reader.read(name) for name in reader.names}
    assert json.loads(contents["about"])["ergonet"] == "0.1.0"
    assert len(contents["0"]) == len(contents["1"]) == 8 * 2**7
    network = en.gallery.asymmetric_glass(7, beta=2, thresholds=0.1)
    with en.Checkpoints("checkpoint") as checkpoints:
        actual = en.stationary(network, method="factored", progress=checkpoints)
    expected = en.stationary(network, method="direct")
    np.testing.assert_allclose(actual.probabilities(), expected.probabilities(), rtol=1e-8)
    assert not Path("checkpoint").exists()


def test_the_checkpoint_is_unchanged_by_the_solve_of_another_network():
    def read_members():
        with open_checkpoint(Path("checkpoint")) as reader:
            return {name: reader.read(name) for name in reader.names}

    expected = read_members()
    with en.Checkpoints("checkpoint", every=0) as checkpoints:
        en.stationary(en.gallery.asymmetric_glass(7), method="factored", progress=checkpoints)
    assert read_members() == expected
