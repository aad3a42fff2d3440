"""The schedules' formulas agree with the dense defaults, for any conditionals."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ergonet as en
from ergonet.model.conditionals import Conditionals
from ergonet.model.schedules import SCHEDULES, UpdateSchedule
from ergonet.model.states import decode_spins, encode_states

UNIT_COUNT = 4
STATES = np.arange(1 << UNIT_COUNT)
NETWORK = en.gallery.asymmetric_glass(UNIT_COUNT, beta=2, thresholds=0.1, alpha=[1, 0.4, 1, 0.9])


class TableConditionals(Conditionals):
    """Random flip probabilities for each state and unit."""

    alpha = np.ones(UNIT_COUNT)
    flip_probabilities = np.random.default_rng(0).random((STATES.size, UNIT_COUNT))

    def compute_log_flips(self, spins):
        flip = self.flip_probabilities[encode_states(np.atleast_2d(spins) > 0)].reshape(spins.shape)
        return np.log(flip), np.log1p(-flip)

    def build_dependency_matrix(self):
        return np.ones((UNIT_COUNT, UNIT_COUNT), dtype=bool)

    def estimate_rounding_error(self, log_range):
        return 1e-15 * log_range


class DenseSchedule(UpdateSchedule):
    """The matrix of another schedule, with all the default methods."""

    def __init__(self, schedule):
        self.schedule = schedule

    def build_log_transition_matrix(self, conditionals):
        return self.schedule.build_log_transition_matrix(conditionals)


@pytest.mark.parametrize("conditionals", [NETWORK.conditionals, TableConditionals()])
@pytest.mark.parametrize("update", SCHEDULES)
def test_formulas_match_the_dense_defaults(update, conditionals):
    schedule, spins = SCHEDULES[update], decode_spins(STATES, UNIT_COUNT)
    assert_allclose(np.exp(schedule.build_log_transition_matrix(conditionals)).sum(axis=1), 1)
    calls = [("build_log_submatrix", np.array([1, 3, 7, 12])), ("compute_log_stay_and_exit", spins)]
    if schedule.is_synchronous:
        calls.append(("find_dominant_transitions", STATES))
    for source in spins:
        calls += [("compute_mean_spins", source), ("compute_up_probabilities", source)]
        calls += [("compute_log_probability", source, target) for target in spins]
        calls.append(("find_most_probable_successor", source, "keep", np.random.default_rng(0)))
    for method, *arguments in calls:
        expected = getattr(DenseSchedule(schedule), method)(conditionals, *arguments)
        actual = getattr(schedule, method)(conditionals, *arguments)
        assert_allclose(actual, expected, atol=1e-14, err_msg=method)


def test_couplings_and_offsets_are_read_only_after_pickling():
    couplings = NETWORK.conditionals.couplings
    conditionals = pickle.loads(pickle.dumps(NETWORK)).conditionals
    assert_array_equal(conditionals.couplings, couplings)
    assert not conditionals.couplings.flags.writeable
    assert not conditionals.offsets.flags.writeable
