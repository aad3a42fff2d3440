"""Networks, responses and results survive pickling, copying and a process pool."""

import copy
import dataclasses
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import special, stats

import ergonet as en
from ergonet.model.responses.base import BUILT_IN, SIGN
from ergonet.model.responses.parsing import get_stored_response, parse_response
from paths import TESTS_DIRECTORY

SCALED_FIELDS = np.array([-30.0, -1.05, -0.3, 0.0, 0.7, 1.0, 4.0])
COPY_FUNCTIONS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "protocol 2": lambda value: pickle.loads(pickle.dumps(value, 2)),
}
parametrize_copiers = pytest.mark.parametrize(
    "copy_value", COPY_FUNCTIONS.values(), ids=list(COPY_FUNCTIONS)
)


def compute_down_probability(scaled_fields):
    return special.expit(-scaled_fields)


def build_responses():
    noise_distributions = [
        stats.t(3),
        stats.uniform(-1, 2),
        stats.poisson(2),
        stats.Normal(mu=0, sigma=2),
    ]
    noise_distributions.append(2 * stats.Normal(mu=0.5, sigma=3) + 1)
    tails = en.from_tails(special.expit, compute_down_probability, gain=0.5)
    return [*BUILT_IN.values(), en.plateau(0.2), tails, *map(parse_response, noise_distributions)]


def describe_value(value):
    if isinstance(value, en.Response):
        return {name: describe_value(item) for name, item in vars(value).items()}
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        return type(value), {name: describe_value(getattr(value, name)) for name in fields}
    if isinstance(value, list | tuple):
        return list(map(describe_value, value))
    return value(SCALED_FIELDS) if callable(value) else value


def find_types(value):
    if isinstance(value, list | tuple):
        return set().union(*map(find_types, value))
    if dataclasses.is_dataclass(value):
        return {type(value)} | find_types(list(vars(value).values()))
    return set()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One of every result type, with caches filled."""
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(TESTS_DIRECTORY / "fixtures/format_v1.zip", directory)
    network = en.hebbian(["++-", "+-+"], beta=2)
    result = en.stationary(network)
    almost_absorbing = en.holding(network, "++-", patterns="+++")
    result.observables(2)
    assert almost_absorbing.names == ["1 from pattern 1"]
    return [
        *map(en.load, sorted(directory.glob("*.h5"))),
        result,
        almost_absorbing,
        en.plan(network),
        en.plan(en.gallery.asymmetric_glass(12)),
        en.recurrent_classes(network.replace(response="sign")),
        en.low_rank_hebb(["++-"]),
        en.ball("++-", 1),
        en.Progress("solving", 1, 0.5),
    ]


@parametrize_copiers
def test_responses_keep_their_curves_and_built_in_ones_their_identity(copy_value):
    for response in build_responses():
        assert_equal(describe_value(copy_value(response)), describe_value(response))
    for response in BUILT_IN.values():
        assert copy_value(response) is copy.copy(response) is response
    with pytest.raises(en.InputError, match="not stored"):
        copy_value(get_stored_response("custom")).log_up(SCALED_FIELDS)


@parametrize_copiers
def test_a_copied_network_is_read_only_and_keeps_its_tie_rule(copy_value):
    network = copy_value(en.Network(np.zeros((2, 2)), response="sign", tie="keep", names="ab"))
    assert network.response is SIGN
    assert en.step_probability(network, {"b": -1, "a": 1}, "+-") == 1
    for array in (network.weights, network.thresholds, network.beta, network.alpha):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1


@parametrize_copiers
def test_every_result_type_is_copied_field_by_field(results, copy_value):
    copied = copy_value(results)
    assert_equal(describe_value(copied), describe_value(results))
    stationary_index = -8
    assert (
        copied[stationary_index].entropy_production()
        == results[stationary_index].entropy_production()
    )
    assert not copied[stationary_index].probabilities().flags.writeable
    public_classes = {
        getattr(en, name) for name in en.__all__ if name[0].isupper() and name != "METHODS"
    }
    assert set(filter(dataclasses.is_dataclass, public_classes)) - find_types(copied) == {en.Crew}


@pytest.mark.launches
def test_a_process_pool_accepts_networks_and_returns_results():
    base_network = en.gallery.asymmetric_glass(3, alpha=0.5, tie="keep")
    networks = [base_network.replace(response=response) for response in build_responses()]
    networks = [network for network in networks if en.is_ergodic(network)]
    assert len(networks) > 10
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        stationary_results = list(pool.map(en.stationary, networks, timeout=120))
        response = pool.submit(getattr, base_network.replace(response="sign"), "response").result(
            120
        )
    assert response is SIGN
    for network, result in zip(networks, stationary_results, strict=True):
        assert_array_equal(result.network.weights, network.weights)
        assert_allclose(result.probabilities(), en.stationary(network).probabilities(), rtol=1e-12)
