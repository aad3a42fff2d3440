import errno
import os
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy import stats

import ergonet as en
from ergonet_jobs.cli.solve import solve_network, summarize_results


def compute_results(response="tanh"):
    weights = [[0, -2, 1], [-2, 0, 0], [1, 0, 0]]
    return solve_network(
        en.Network(weights, 0, [1, 2, 3], response, alpha=0.9, names=["=1+1", "<b>", "é"])
    )


@pytest.mark.parametrize("response", ["tanh", en.plateau(0.25), stats.t(3, scale=2)])
def test_a_round_trip_preserves_results(response, tmp_path):
    results = compute_results(response)
    en.save(tmp_path / "r.h5", results)
    loaded = en.load(tmp_path / "r.h5")
    ignored = {"provenance": 0}
    assert summarize_results(loaded) | ignored == summarize_results(results) | ignored
    assert loaded.provenance["options"]["tol"] == 1e-8
    assert {"ergonet", "numpy"} <= set(loaded.provenance["versions"])
    recomputed = en.stationary(loaded.network).probabilities()
    np.testing.assert_array_equal(recomputed, loaded.stationary.probabilities())


def test_names_that_hdf5_cannot_store_are_escaped(tmp_path):
    network = en.Network(np.eye(3), names=["a\0b", "caf\udce9", "c\td"])
    en.save(tmp_path / "r.h5", en.Results(network))
    assert en.load(tmp_path / "r.h5").network.names == (r"a\x00b", r"caf\udce9", "c\td")


def test_format_version_1_is_still_loaded(tmp_path):
    """Built from docs/results.md. Never edit this; add a test for each new version."""
    with h5py.File(tmp_path / "r.h5", "w") as file:
        file.attrs.update(format="ergonet-results", format_version=1)
        file["provenance"] = '{"ranks": 2}'
        network = file.create_group("network")
        network.update(weights=[[-2.0]], thresholds=[0.5], beta=[3.0], alpha=[1.0], names=["a"])
        network.attrs.update(response="plateau:0.2", update="parallel", tie="up", coding="01")
        stationary = file.create_group("stationary")
        stationary.update({"distribution/probabilities": [0.25, 0.75], "mean": [0.75]})
        stationary["distribution"].attrs["form"] = "table"
        stationary.attrs.update(
            error=1e-13, method="direct", solver="gth", steps=0, norm="relative"
        )
        spectrum = file.create_group("spectrum")
        spectrum.update(eigenvalues=[1 + 0j, -0.5], errors=[0, 1e-15], gap_range=[0.5, 0.5])
        spectrum.update(real_gap_range=[1.5, 1.5], lowest_range=[-0.6, -0.4])
        spectrum.attrs.update(method="direct", solver="lapack", steps=0, lumped=False)
        cycle_check = file.create_group("cycle_free")
        cycle_check.update(witness=[[0.5], [-0.5]])
        cycle_check.attrs.update(verdict="cycles", reason="r", solver="lapack")
        cycle_check.attrs.update(lowest_eigenvalue=-1.0, max_alpha=0.5)
    loaded = en.load(tmp_path / "r.h5")
    assert (loaded.network.names, loaded.network.response.name) == (("a",), "plateau:0.2")
    assert loaded.stationary.probability("1") == loaded.stationary.mean[0] == 0.75
    assert (loaded.spectrum.gap, loaded.spectrum.lowest) == (0.5, None)
    assert loaded.cycle_free.witness.tolist() == [[0.5], [-0.5]]
    assert loaded.provenance == {"ranks": 2}


def test_a_custom_response_is_not_stored_but_its_results_are(tmp_path):
    results = compute_results((stats.norm.cdf, stats.norm.sf))
    en.save(tmp_path / "r.h5", results)
    loaded = en.load(tmp_path / "r.h5")
    assert loaded.stationary.likeliest() == results.stationary.likeliest()
    with pytest.raises(en.InputError, match="not stored"):
        en.stationary(loaded.network)


def test_a_failed_write_preserves_the_old_file_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "r.h5"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", raise_no_space)
    with pytest.raises(en.Error, match="No space left"):
        en.save(path, compute_results())
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


def test_corrupt_files_other_formats_and_newer_versions_are_rejected(tmp_path):
    path, results = tmp_path / "r.h5", compute_results()
    en.save(path, results)
    original = path.read_bytes()
    array_bytes = results.stationary.probabilities().tobytes()
    corrupted = original.replace(array_bytes, array_bytes[::-1])
    for contents in (b"", b"text", original[:3000], corrupted):
        path.write_bytes(contents)
        with pytest.raises(en.InputError, match="cannot load"):
            en.load(path)
    for attributes, cause in [({"format_version": 99}, "upgrade"), ({"format": "x"}, "not an Erg")]:
        path.write_bytes(original)
        with h5py.File(path, "r+") as file:
            file.attrs.update(attributes)
        with pytest.raises(en.InputError, match=cause):
            en.load(path)


def test_the_network_is_taken_from_the_parts_that_refer_to_it(tmp_path):
    network = en.gallery.hebbian(6, 1, beta=6, coding="01")
    stationary = en.stationary(network)
    parts = {
        "stationary": stationary,
        "truncation": en.truncate(network),
        "memories": en.Memories(0.9, held=en.almost_absorbing_states(network)),
        "journey": en.Journey("++++++", later=en.evolve(network, "++++++", 1)),
        "recurrence": en.Recurrence(1, (en.Ending(stationary, 1, 64, None),)),
    }
    for name, part in parts.items():
        en.save(tmp_path / "r.h5", en.Results(**{name: part}))
        loaded = en.load(tmp_path / "r.h5")
        np.testing.assert_equal(loaded.network.fingerprint(), network.fingerprint())
        assert type(getattr(loaded, name)) is type(part)


@pytest.mark.parametrize("save", [en.save, en.save_sealed])
def test_results_that_would_not_round_trip_are_rejected_before_writing(tmp_path, save):
    path, network = tmp_path / "r.h5", en.gallery.ring(3)
    stationary = en.stationary(network)
    path.write_bytes(b"earlier")
    for results, message in [
        (stationary, "must be an ergonet.Results, not Law"),
        (en.Results(stationary), "network must be an ergonet.Network or None, not Law"),
        (en.Results(network, en.spectrum(network)), "stationary must be an ergonet.Law"),
        (
            en.Results(network.replace(beta=2), stationary),
            "stationary.network and network differ in beta",
        ),
        (en.Results(network.replace(coding="01"), stationary), "differ in coding"),
        (en.Results(en.gallery.ring(4), stationary), "differ in size"),
        (en.Results(network, replace(stationary, error=None)), "stationary/error is missing"),
        (en.Results(network, provenance={(1, 2): 3}), "keys must be"),
        (en.Results(en.Network(np.eye(2), names=["\0", r"\x00"])), "cannot save"),
    ]:
        with pytest.raises(en.InputError, match=message):
            save(path, results)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")
