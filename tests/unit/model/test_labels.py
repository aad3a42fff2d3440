"""Labelled values are matched to units by name, in every public function that takes them."""

import dataclasses
import inspect
from annotationlib import Format
from functools import cache

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import ergonet as en

NAMES = ["a", "b", "c"]
W = np.array([[0.9, 0.3, -0.2], [0.1, 1.2, 0.4], [-0.5, 0.2, 1.0]])
NETWORK = en.Network(W, [0.1, -0.2, 0.3], beta=2, names=NAMES)
NOISELESS = NETWORK.replace(response="sign")
SYMMETRIC = en.Weights(W + W.T - 3 * np.eye(3), tuple(NAMES))
STATE, NUMBERS = [1.0, -1.0, -1.0], [0.2, 0.5, 0.9]
ORDER = [1, 2, 0]  # not its own inverse


@cache
def get_distribution():
    return en.stationary(NETWORK)


def run_simulation(**options):
    return en.simulate(SYMMETRIC, steps=3, **options)


def run_scan(**options):
    return en.scan_alpha(SYMMETRIC, alphas=2, steps=3, **options)


def check_stability(values, parameter):
    """The bias makes NUMBERS a fixed point."""
    gain = np.array(NUMBERS if parameter == "gain" else 1.0)
    bias = np.arctanh(NUMBERS) / gain - SYMMETRIC.matrix @ NUMBERS
    return en.stability(SYMMETRIC, **{"bias": bias, "state": NUMBERS, parameter: values})


def check_stability_with_bias(bias):
    gain = np.arctanh(NUMBERS) / (0.1 * SYMMETRIC.matrix @ NUMBERS + NUMBERS)
    weights = en.Weights(0.1 * SYMMETRIC.matrix, SYMMETRIC.names)
    return en.stability(weights, gain, bias=bias, state=NUMBERS)


# Each takes one state, whose order changes the result.
STATE_CALLS = {
    "Law.probability state": lambda x: get_distribution().probability(x),
    "Law.log_probability state": lambda x: get_distribution().log_probability(x),
    "Law.overlaps patterns": lambda x: get_distribution().overlaps(x),
    "Law.mean_overlaps patterns": lambda x: get_distribution().mean_overlaps(x),
    "Law.observables patterns": lambda x: get_distribution().observables(1, x),
    "check_observables patterns": lambda x: en.check_observables(NETWORK, 1, x),
    "step_probability source": lambda x: en.step_probability(NETWORK, x, 3),
    "step_probability target": lambda x: en.step_probability(NETWORK, 3, x),
    "log_step_probability source": lambda x: en.log_step_probability(NETWORK, x, 3),
    "log_step_probability target": lambda x: en.log_step_probability(NETWORK, 3, x),
    "mean_successor state": lambda x: en.mean_successor(NETWORK, x),
    "likeliest_successor state": lambda x: en.likeliest_successor(NETWORK, x),
    "holding states": lambda x: en.holding(NETWORK, x),
    "holding patterns": lambda x: en.holding(NETWORK, "++-", patterns=x),
    "memory_beta patterns": lambda x: en.memory_beta(NETWORK, x),
    "sufficient_beta patterns": lambda x: en.sufficient_beta(NETWORK, x),
    "absorbing_states patterns": lambda x: en.absorbing_states(NETWORK, patterns=x),
    "almost_absorbing_states patterns": lambda x: en.almost_absorbing_states(NETWORK, patterns=x),
    "spurious_states patterns": lambda x: en.spurious_states(NETWORK, x),
    "metastable_sets patterns": lambda x: en.metastable_sets(NETWORK, x),
    "metastable_sets states": lambda x: en.metastable_sets(NETWORK, states=["+++", x]),
    "retrieval pattern": lambda x: en.retrieval(NETWORK, x, 1, steps=2),
    "retrieval avoid": lambda x: en.retrieval(NETWORK, "+++", 1, radius=0, avoid=x),
    "evolve start": lambda x: en.evolve(NETWORK, x, 2),
    "ending_chances start": lambda x: en.ending_chances(NOISELESS, x),
    "passage_time start": lambda x: en.passage_time(NETWORK, x, "+++"),
    "passage_time target": lambda x: en.passage_time(NETWORK, "+++", x),
    "passage_times target": lambda x: en.passage_times(NETWORK, x),
    "committor start": lambda x: en.committor(NETWORK, x, "+++", "---"),
    "committor target": lambda x: en.committor(NETWORK, "+++", x, "---"),
    "committor avoid": lambda x: en.committor(NETWORK, "+++", "---", x),
    "committors target": lambda x: en.committors(NETWORK, x, "---"),
    "committors avoid": lambda x: en.committors(NETWORK, "---", x),
    "ball state": lambda x: en.evolve(NETWORK, en.ball(x, 1), 1),
    "sphere state": lambda x: en.evolve(NETWORK, en.sphere(x, 1), 1),
    "truncate seeds": lambda x: en.truncate(NETWORK.replace(beta=9), seeds=x).basins[0].attractor,
}
# Each takes one number in (0, 1) per unit.
NUMBER_CALLS = {
    **{
        f"{owner} {name}": lambda x, build=build, name=name: build(**{name: x})
        for name in ("thresholds", "beta", "alpha")
        for owner, build in {
            "Network": lambda **options: en.Network(W, names=NAMES, **options),
            "Network.replace": NETWORK.replace,
            "hebbian": lambda **options: en.hebbian(
                pd.DataFrame([STATE], columns=NAMES), **options
            ),
            "gallery.ring": lambda **options: en.gallery.ring(3, names=NAMES, **options),
        }.items()
    },
    "cycle_free gain": lambda x: en.cycle_free(SYMMETRIC, gain=x, witness=False),
    "cycle_free alpha": lambda x: en.cycle_free(SYMMETRIC, alpha=x, witness=False),
    "cycle_free bias": lambda x: en.cycle_free(SYMMETRIC, 3, bias=x),
    "simulate gain": lambda x: run_simulation(gain=x),
    "simulate alpha": lambda x: run_simulation(alpha=x),
    "simulate bias": lambda x: run_simulation(bias=x),
    "simulate starts": lambda x: run_simulation(starts=x),
    "simulate tau": lambda x: run_simulation(tau=x, update="flow"),
    "scan_alpha gain": lambda x: run_scan(gain=x),
    "scan_alpha bias": lambda x: run_scan(bias=x),
    "scan_alpha starts": lambda x: run_scan(starts=x, gain=0.6),
    "stability bias": check_stability_with_bias,
    **{
        f"stability {name}": lambda x, name=name: check_stability(x, name)
        for name in ("gain", "alpha", "tau", "state")
    },
    "anneal bias": lambda x: en.anneal(SYMMETRIC, 2, x, steps=2),
    "anneal starts": lambda x: en.anneal(SYMMETRIC, 2, starts=x, steps=2),
    "max_cut starts": lambda x: en.max_cut(SYMMETRIC, 2, starts=x, steps=2),
}
CALLS = STATE_CALLS | NUMBER_CALLS
CONTAINERS = {
    "mapping": lambda values, labels: dict(zip(labels, values, strict=True)),
    "series": pd.Series,
    "row": lambda values, labels: pd.DataFrame([values], columns=labels),
    "column": lambda values, labels: pd.DataFrame({"value": values}, index=labels),
}


def convert_result(result):
    if dataclasses.is_dataclass(result):
        return {f.name: convert_result(getattr(result, f.name)) for f in dataclasses.fields(result)}
    return list(map(convert_result, result)) if isinstance(result, list | tuple) else result


@pytest.mark.parametrize("call", CALLS)
def test_permuting_the_labels_changes_no_result(call):
    function, values = CALLS[call], STATE if call in STATE_CALLS else NUMBERS
    expected = convert_result(function(values))
    permuted, labels = [values[index] for index in ORDER], [NAMES[index] for index in ORDER]
    for build in CONTAINERS.values():
        assert_equal(convert_result(function(build(permuted, labels))), expected)
        with pytest.raises(en.InputError, match=r"'x', which the network lacks.* unit 'a'"):
            function(build(permuted, ["b", "c", "x"]))
    assert_equal(convert_result(function(pd.Series(permuted, ["B", "C", "A"]))), expected)
    assert_equal(convert_result(function(pd.Series(values))), expected)
    with pytest.raises((AssertionError, en.InputError)):  # the test can detect a wrong order
        assert_equal(convert_result(function(permuted)), expected)


def test_every_public_parameter_with_a_value_per_unit_is_covered():
    parameters = {"state", "states", "pattern", "patterns", "source", "target", "avoid", "start"}
    parameters |= {"starts", "seeds", "thresholds", "beta", "alpha", "gain", "bias", "tau"}
    functions = {name: getattr(en, name) for name in en.__all__}
    for owner in ("Law", "Network", "HeldStates", "Weights"):
        functions |= {f"{owner}.{name}": item for name, item in vars(functions[owner]).items()}
    actual = {
        f"{name} {parameter}"
        for name, function in functions.items()
        if inspect.isfunction(function) and "._" not in name
        for parameter in inspect.signature(function, annotation_format=Format.STRING).parameters
        if parameter in parameters
    }
    # The first two take their names from the patterns, and the third is a scalar.
    assert actual - CALLS.keys() == {
        "hebbian patterns",
        "low_rank_hebb patterns",
        "from_tails gain",
    }


def test_a_labelled_state_has_the_closed_form_probability():
    distribution = en.stationary(en.Network(np.zeros((2, 2)), [-1, 1], names=["a", "b"]))
    expected = ((1 + np.tanh(1)) / 2) ** 2
    assert distribution.probability(pd.Series({"b": -1, "a": 1})) == pytest.approx(
        expected, rel=1e-12
    )


ROWS = np.array([[1, -1, -1], [1, 1, -1], [-1, 1, -1]])
FRAME = pd.DataFrame(ROWS, columns=NAMES, index=["p", "q", "r"]).iloc[:, ORDER]
COLLECTIONS = {
    "frame": lambda: FRAME,
    "frame of booleans": lambda: FRAME > 0,
    "transposed frame": lambda: FRAME.T,
    "records": lambda: FRAME.to_dict("records"),
    "series": lambda: [row for _, row in FRAME.iterrows()],
    "iterator": lambda: (row for _, row in FRAME.iterrows()),
    "dictionary values": lambda: dict(FRAME.iterrows()).values(),
    "mixed": lambda: ["+--", FRAME.loc["q"], {"c": -1, "a": -1, "b": 1}],
    "series of texts": lambda: pd.Series(["+--", "++-", "-+-"], index=["c", "a", "b"]),
}


@pytest.mark.parametrize("build", COLLECTIONS.values(), ids=list(COLLECTIONS))
def test_collections_of_labelled_states(build):
    assert_array_equal(en.holding(NETWORK, build()).spins, ROWS)
    assert_allclose(en.evolve(NETWORK, build(), 0).probabilities()[[1, 3, 2]], 1 / 3)
    sets = en.metastable_sets(NETWORK, states=build()).sets
    assert {metastable_set.state for metastable_set in sets} == {"+--", "++-", "-+-"}


@pytest.mark.parametrize("name", ["frame", "transposed frame", "records", "series"])
def test_several_labelled_analog_starts(name):
    assert_array_equal(
        run_simulation(starts=COLLECTIONS[name]()).final, run_simulation(starts=ROWS).final
    )


@pytest.mark.parametrize("name", ["frame", "records", "series", "iterator"])
def test_labelled_patterns_name_the_units(name):
    expected = (ROWS.T @ ROWS / 3)[np.ix_(ORDER, ORDER)]
    network, weights = en.hebbian(COLLECTIONS[name]()), en.low_rank_hebb(COLLECTIONS[name]())
    assert network.names == weights.names == ("b", "c", "a")
    assert_allclose(network.weights, expected)
    assert_allclose(weights.dense(), expected)
    assert_allclose(en.hebbian(COLLECTIONS[name](), names=NAMES).weights, ROWS.T @ ROWS / 3)


def test_patterns_with_different_labels():
    network = en.hebbian([{"x": 1, "y": -1, "z": 1}, {"z": -1, "x": 1, "y": 1}])
    assert_allclose(network.weights, en.hebbian(["+-+", "++-"]).weights)
    assert en.hebbian(pd.DataFrame(ROWS)).names == ("0", "1", "2")
    assert en.hebbian(pd.Series({"y": 1, "x": -1})).names == ("y", "x")
    with pytest.raises(en.InputError, match=r"'w'.*'y'"):
        en.hebbian([{"x": 1, "y": -1}, {"x": 1, "w": 1}])
    with pytest.raises(en.InputError, match="'b' maps to"):
        en.holding(NETWORK, FRAME.to_dict("list"))
    with pytest.raises(en.InputError, match="'a' twice"):
        en.holding(NETWORK, pd.Series([1, 1, -1, 1], list("abca")))


def test_keys_that_are_states_are_parsed_as_states():
    likeliest = get_distribution().likeliest(2)
    assert en.holding(NETWORK, likeliest).states == list(likeliest)
    indices = pd.Series([5, 6, 7], index=[10, 4, 2])
    assert_allclose(en.evolve(NETWORK, indices, 0).probabilities()[5:], 1 / 3)


def test_a_series_with_an_entry_per_state_is_read_by_its_index():
    weights = np.arange(1, 9) / 36
    texts = [en.state_text(index, 3) for index in range(8)]
    states = pd.DataFrame([[index >> unit & 1 for unit in range(3)] for index in range(8)])
    raster = states.set_axis(NAMES, axis=1).loc[np.repeat(range(8), range(1, 9))]
    starts = [pd.Series(weights)[::-1], pd.Series(weights, texts)[::-1]]
    for start in [*starts, raster.iloc[:, ORDER].value_counts()]:
        assert_allclose(en.evolve(NETWORK, start, 0).probabilities(), weights)
    for start in starts:
        assert_allclose(en.evolve(NETWORK, start > 0.18, 0).probabilities()[6:], 0.5)


def test_numbered_units_are_matched_by_number():
    network = en.Network(W)
    for state in ({2: -1, 0: 1, 1: -1}, {"2": 0, "0": 1, "1": 0}, pd.Series([0, 0, 1], ORDER)):
        assert en.evolve(network, state, 0).probability("+--") == 1
        assert en.holding(network, state).states == ["+--"]
    assert en.evolve(network, {2: 0.5, 0: 0.25, 1: 0.25}, 0).probability(2) == 0.5
    with pytest.raises(en.InputError, match="by unit or weights by state index"):
        en.evolve(network, {0: 1, 1: 1, 2: 0}, 0)
    with pytest.raises(en.InputError, match="'b', 'c', 'a', which the network lacks"):
        en.holding(network, FRAME)


def test_self_transition_results_of_a_reordered_network_are_matched_by_name():
    reordered = en.Network(W[np.ix_(ORDER, ORDER)], NETWORK.thresholds[ORDER], 2, names="bca")
    assert en.evolve(NETWORK, en.holding(reordered, "--+"), 0).probability("+--") == 1
    with pytest.raises(en.InputError, match="'x'"):
        en.evolve(NETWORK, en.holding(NETWORK.replace(names="xbc"), "+++"), 0)


WEIGHTS_FRAME = pd.DataFrame(2 * W, NAMES, NAMES).iloc[ORDER, ::-1]


def test_replaced_weights_follow_the_names():
    graph = nx.from_pandas_adjacency(WEIGHTS_FRAME.T, create_using=nx.DiGraph)
    rows = [row for _, row in WEIGHTS_FRAME.iterrows()]
    for weights in (WEIGHTS_FRAME, graph, rows, pd.DataFrame(2 * W)):
        network = NETWORK.replace(weights=weights)
        assert_array_equal(network.weights, 2 * W)
        assert network.names == NETWORK.names
    network = NETWORK.replace(weights=WEIGHTS_FRAME, names=WEIGHTS_FRAME.index)
    assert_array_equal(network.weights, 2 * W[np.ix_(ORDER, ORDER)])
    assert_array_equal(network.thresholds, NETWORK.thresholds[ORDER])
    with pytest.raises(en.InputError, match=r"weights names the unit 'x'.* unit 'a'"):
        NETWORK.replace(weights=pd.DataFrame(W, list("xbc"), list("xbc")))


def test_names_reorder_or_rename_labelled_weights():
    assert_array_equal(en.Network(WEIGHTS_FRAME, names=NAMES).weights, 2 * W)
    renamed = en.Network(WEIGHTS_FRAME, names="bcz")
    assert_array_equal(renamed.weights, 2 * W[np.ix_(ORDER, ORDER)])
    assert_array_equal(NETWORK.replace(names="cab").weights, W)
    with pytest.raises(en.InputError, match="would rename the unit 'b' to 'z'"):
        en.Network(WEIGHTS_FRAME, names="zbc")


def test_a_labelled_mask_of_units():
    network, mask = NETWORK.replace(weights=np.eye(3)), {"c": True, "a": False, "b": True}
    assert (
        network.extract_subnetwork(mask).names
        == network.extract_subnetwork(pd.Series(mask)).names
        == ("b", "c")
    )
