import itertools

import numpy as np
import pytest
from scipy import sparse
from scipy.integrate import quad, solve_ivp
from scipy.optimize import brentq

import ergonet as en
import reference_analog as reference
from ergonet.analog import kernels, network
from ergonet.analog.activation import parse_activation
from ergonet.analog.integrators import stepper

RNG = np.random.default_rng(1)
PATTERNS = RNG.choice([-1.0, 1.0], (3, 9))
HEBB = PATTERNS.T @ PATTERNS / 9 * (1 - np.eye(9))
ASYMMETRIC = RNG.standard_normal((9, 9)) * (RNG.random((9, 9)) < 0.5)
UNIT_PARAMETERS = {"gain": RNG.uniform(1, 2, 9), "bias": RNG.uniform(-0.3, 0.3, 9)}
ALPHA, STARTS = RNG.uniform(0.2, 1, 9), RNG.uniform(0, 1, (3, 9))
CONTAINERS = {
    "dense": (ASYMMETRIC, ASYMMETRIC),
    "sparse": (ASYMMETRIC, sparse.csr_array(ASYMMETRIC)),
    "low rank": (HEBB, en.low_rank_hebb(PATTERNS, diagonal=False)),
}


@pytest.fixture(params=["small", "large"])
def code_path(request, monkeypatch):
    """Run a test on the code paths for both small and large networks."""
    if request.param == "large":
        monkeypatch.setattr(stepper, "_MAX_CACHED_WEIGHTS", 0)
        monkeypatch.setattr(network, "_MIN_COMPILED_UNITS", 0)


@pytest.mark.parametrize("update", ["parallel", "sequential"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_maps_match_the_reference_loop(container, update, code_path):
    dense, matrix = CONTAINERS[container]
    for activation in reference.ACTIVATIONS:
        keywords = UNIT_PARAMETERS | {"alpha": ALPHA, "activation": activation, "update": update}
        simulation = en.simulate(
            matrix, **keywords, starts=STARTS, steps=6, every=2, keep_states=True
        )
        assert simulation.times.tolist() == [0, 2, 4, 6]
        assert (simulation.energy is None) == (dense is ASYMMETRIC)
        for x, states in zip(STARTS, simulation.states, strict=True):
            for recorded in states:
                np.testing.assert_allclose(recorded, x, atol=1e-12)
                for _ in range(2):
                    x = reference.apply_step(x, dense, **keywords)
        assert (simulation.final == simulation.states[:, -1]).all()


@pytest.mark.parametrize("container", CONTAINERS)
def test_flow_matches_solve_ivp(container, code_path):
    dense, matrix = CONTAINERS[container]
    tau = 1 / ALPHA
    keywords = {"update": "flow", "tau": tau, "dt": 0.7, "steps": 10, "keep_states": True}
    simulation = en.simulate(matrix, **UNIT_PARAMETERS, **keywords, starts=STARTS, every=1)
    for start, states in zip(STARTS, simulation.states, strict=True):
        expected = solve_ivp(
            lambda t, x: (reference.apply_step(x, dense, **UNIT_PARAMETERS) - x) / tau,
            (0, 7), start, "DOP853", simulation.times, rtol=1e-12, atol=1e-12,
        )  # fmt: skip
        np.testing.assert_allclose(states, expected.y.T, atol=2e-7)


@pytest.mark.parametrize(("activation", "error"), [("tanh", 5e-8), ("laplace", 1e-7)])
def test_the_flow_stays_accurate_at_a_high_gain(activation, error, code_path):
    weights, function = en.gallery.glass(9).weights, reference.ACTIVATIONS[activation]
    simulation = en.simulate(
        weights, 20, activation=activation, update="flow", starts=STARTS, steps=3
    )
    for start, final in zip(STARTS, simulation.final, strict=True):
        expected = solve_ivp(
            lambda t, x: function(20 * weights @ x) - x, (0, 3), start, rtol=1e-11, atol=1e-11
        )
        assert abs(final - expected.y[:, -1]).max() < error


def test_threaded_steps_match_numpy_for_many_units_or_many_starts():
    for weights, start_count in [(reference.create_random_graph(50_000, 450_000), 2), (HEBB, 700)]:
        simulation = en.simulate(
            weights, 0.7, 0.6, starts=start_count, steps=20, every=20, keep_states=True
        )
        x = simulation.states[:, 0].T
        for _ in range(20):
            x = 0.4 * x + 0.6 * np.tanh(0.7 * (weights @ x))
        np.testing.assert_allclose(simulation.final, x.T, atol=1e-11)


def test_compiled_tanh_is_accurate_to_rounding():
    scaled_fields = np.concatenate([np.geomspace(1e-300, 1e300, 2000), np.linspace(0, 25, 20001)])
    values, ones = np.array([scaled_fields, -scaled_fields]), np.ones(scaled_fields.size)
    kernels.activate_batch((0, ones, 0 * ones, ones), 0, scaled_fields.size, values)
    np.testing.assert_allclose(values, np.tanh([scaled_fields, -scaled_fields]), rtol=7e-16)


@pytest.mark.parametrize("name", reference.ACTIVATIONS)
def test_the_energy_integrates_the_inverse_of_the_activation(name):
    function, activation = reference.ACTIVATIONS[name], parse_activation(name)
    for x in (0.03, 0.6, 0.97):
        expected = quad(lambda y: brentq(lambda v: function(v) - y, -1e3, 1e3, xtol=1e-14), 0, x)[0]
        simulation = en.simulate([[-3.0]], 2, bias=0.4, activation=name, starts=[x], steps=1)
        assert simulation.energy[0, 0] == pytest.approx(
            1.5 * x**2 - 0.4 * x + expected / 2, abs=1e-8
        )
    scaled_fields = np.array([-2.3, 0.2, 1.1])
    slopes = (function(scaled_fields + 1e-6) - function(scaled_fields - 1e-6)) / 2e-6
    np.testing.assert_allclose(activation.compute_slope(scaled_fields), slopes, atol=1e-8)


def test_inverse_activation_exceeds_the_identity_only_for_positive_states():
    def differentiate_integral(state):
        integrals = parse_activation("tanh").integrate_inverse(state + np.array([-1e-6, 1e-6]))
        return np.diff(integrals)[0] / 2e-6

    assert differentiate_integral(0.5) >= 0.5
    assert differentiate_integral(-0.5) == pytest.approx(-0.549, abs=1e-3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"alpha": 0.3},
        {"update": "sequential"},
        {"update": "sequential", "order": "random"},
        {"update": "flow"},
    ],
)
def test_energy_decreases_to_a_fixed_point(keywords, code_path):
    weights = en.gallery.glass(20).weights
    simulation = en.simulate(weights, 2, bias=0.05, **keywords, starts=12, every=1)
    assert set(simulation.outcomes) == {"fixed point"} and np.diff(simulation.energy).max() < 1e-12
    np.testing.assert_allclose(
        np.tanh(2 * (simulation.final @ weights + 0.05)), simulation.final, atol=1e-10
    )
    assert len(simulation.orbits) == len(np.unique(simulation.final.round(5), axis=0)) > 1
    for label, final, energy in zip(
        simulation.labels, simulation.final, simulation.energy[:, -1], strict=True
    ):
        np.testing.assert_allclose(simulation.orbits[label].states[0], final, atol=1e-8)
        assert simulation.orbits[label].energy == pytest.approx(energy)
    expected_counts = sorted(np.bincount(simulation.labels), reverse=True)
    assert [orbit.starts for orbit in simulation.orbits] == expected_counts


def test_random_update_orders_depend_on_the_start_but_not_on_compilation():
    keywords = {"update": "sequential", "order": "random", "starts": [STARTS[0]] * 2, "steps": 3}
    compiled, uncompiled = (
        en.simulate(ASYMMETRIC, activation=a, **keywords) for a in ("arctan", "scipy:cauchy")
    )
    np.testing.assert_allclose(compiled.final, uncompiled.final, atol=1e-10)
    assert abs(compiled.final[0] - compiled.final[1]).max() > 1e-3


def test_every_start_reaches_the_three_cycle_on_which_the_papers_energy_rises():
    starts = np.linspace(-1, 1, 2001)[:, None]
    simulation = en.simulate([[-12]], alpha=0.5, bias=8, starts=starts)
    (orbit,) = simulation.orbits
    assert (orbit.period, orbit.starts) == (3, 2001)
    x, integral = orbit.states[:, 0], parse_activation("tanh").integrate_inverse
    successors = np.roll(x, -1)
    energy = 12 * x * successors - 8 * (x + successors) + 1.5 * integral(x)
    energy += 0.5 * integral(np.tanh(8 - 12 * x))
    np.testing.assert_allclose(np.sort(energy), [-5.256, -4.952, -3.888], atol=1e-3)


def test_a_trajectory_that_converged_early_is_extended_periodically():
    keywords = {"alpha": 0.5, "bias": 8, "every": 1, "keep_states": True}
    simulation = en.simulate([[-12]], starts=[[0.040952], [0.65]], **keywords)
    assert simulation.steps[0] < simulation.steps[1] == simulation.times[-1]
    x = simulation.states[..., 0]
    np.testing.assert_allclose(x[:, 1:], (x + np.tanh(8 - 12 * x))[:, :-1] / 2, atol=1e-9)


def test_a_cycle_of_a_long_period():
    start = np.where(np.arange(97) < 5, 1.0, -1.0)
    simulation = en.simulate(np.roll(np.eye(97), 1, axis=0), 4, starts=start)
    assert simulation.outcomes == ["97-cycle"] and simulation.energy is None


@pytest.mark.parametrize(
    ("weight", "keywords"),
    [
        (-9, {"alpha": 0.5, "bias": 6}),  # chaos
        (-1, {"starts": [1.0]}),  # the boundary
        (-1, {"starts": [1e-4]}),
        (1, {"starts": [1e-4]}),  # a drift of 3e-13 per step
        (1, {"starts": [1e-4], "update": "flow"}),
        (0, {"starts": [0.5], "alpha": 1e-18}),  # the update is lost to rounding
    ],
)
def test_chaos_and_slow_drift_do_not_converge(weight, keywords):
    simulation = en.simulate([[weight]], **keywords)
    assert (simulation.outcomes, simulation.orbits) == (["did not settle"], ())
    assert (simulation.labels[0], simulation.steps[0]) == (-1, 10_000)
    if keywords == {"starts": [1.0]}:
        assert simulation.final[0, 0] == pytest.approx(0.01225, abs=1e-5)


@pytest.mark.parametrize("weight", [-0.5, -0.9, -0.99, -0.999])
def test_a_decaying_oscillation_converges_to_a_fixed_point(weight):
    simulation = en.simulate([[weight]], starts=20, steps=60_000)
    assert set(simulation.outcomes) == {"fixed point"} and abs(simulation.final).max() < 1e-10


def test_the_largest_alpha_does_not_converge_fastest():
    for alpha, steps in [(0.25, 4), (0.499, 3717)]:
        simulation = en.simulate([[-3]], alpha=alpha, starts=[0.5], every=1, keep_states=True)
        assert (abs(simulation.states[0, :, 0]) < 1e-8).argmax() == steps


@pytest.mark.parametrize("weights", [HEBB, ASYMMETRIC / 3])
def test_stability_is_that_of_the_jacobians(weights):
    state = en.simulate(weights, **UNIT_PARAMETERS, alpha=0.1).orbits[0].states[0]
    result = en.stability(weights, **UNIT_PARAMETERS, alpha=ALPHA, state=state, tau=2 * ALPHA)
    coupling = (UNIT_PARAMETERS["gain"] * (1 - state**2))[:, None] * weights - np.eye(9)
    in_map = np.linalg.eigvals(np.eye(9) + ALPHA[:, None] * coupling)
    in_flow = np.linalg.eigvals(coupling / (2 * ALPHA[:, None]))
    np.testing.assert_allclose(result.map_eigenvalues, np.sort_complex(in_map)[::-1], atol=1e-8)
    assert (result.map_radius, result.flow_rate) == pytest.approx(
        (abs(in_map).max(), in_flow.real.max())
    )


@pytest.mark.parametrize(
    ("weight", "expected_classes"),
    [
        (0.5, "stable stable"),
        (-3, "unstable stable"),
        (3, "unstable unstable"),
        (-1, "marginal stable"),
    ],
)
def test_a_fixed_point_can_be_unstable_in_the_map_and_stable_in_the_flow(weight, expected_classes):
    result = en.stability([[weight]], state=[0])
    assert [result.in_map, result.in_flow] == expected_classes.split()


def test_under_the_condition_map_and_flow_have_as_many_unstable_directions():
    weights = en.gallery.glass(30).weights
    alpha = np.linspace(0.1, 0.9, 30) * en.cycle_free(weights, 2).max_alpha
    result = en.stability(weights, 2, alpha, state=np.zeros(30))
    assert result.map_unstable == result.flow_unstable == (np.linalg.eigvalsh(weights) > 0.5).sum()


def test_stability_of_a_large_network(solver):
    spectral_radius = 4 * np.cos(np.pi / 41)
    result = en.stability(
        reference.create_square_lattice(40), 0.2, 0.5, state=np.zeros(1600), tau=2
    )
    assert (result.in_map, result.in_flow, result.solver) == ("stable", "stable", solver)
    np.testing.assert_allclose(
        result.map_eigenvalues, [0.5 + 0.1 * spectral_radius, 0.5 - 0.1 * spectral_radius]
    )
    assert result.flow_rate == pytest.approx((0.2 * spectral_radius - 1) / 2)


def test_a_scan_shows_the_period_doubling_where_the_condition_ends():
    scan = en.scan_alpha([[-3]], alphas=np.linspace(0.32, 1, 18))
    assert (scan.max_alpha, scan.onset) == pytest.approx((0.5, 0.52))
    assert (scan.periods == np.where(scan.alphas < 0.5, 1, 2)[:, None]).all()
    np.testing.assert_allclose(abs(scan.samples[-1]), brentq(lambda x: np.tanh(3 * x) - x, 0.5, 1))
    cascade = en.scan_alpha([[-12]], alphas=[0.2, 0.25, 0.32, 0.34, 0.36, 0.5], bias=8)
    assert cascade.periods[:, 0].tolist() == [1, 2, 4, 8, 0, 3]


def test_annealing_computes_each_alpha_from_the_gain():
    result = en.anneal([[0, -3], [-3, 0]], gains=[0.1, 1, 2], steps=400)
    # From a first step capped at 1, the paper's recursion would give 0.18 for the second.
    np.testing.assert_allclose(result.alphas, [1, 0.9 * 0.5, 0.9 * 0.2857], rtol=1e-4)
    np.testing.assert_allclose(result.final, np.tanh(-6 * result.final[:, ::-1]), atol=1e-10)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_annealing_finds_a_small_ground_state_and_never_cycles(activation):
    weights, bias = en.gallery.glass(12).weights, np.linspace(-0.2, 0.2, 12)
    result = en.anneal(weights, bias=bias, activation=activation)
    states = np.array(list(itertools.product([-1 if activation == "tanh" else 0, 1], repeat=12)))
    energies = -((states @ weights / 2 + bias) * states).sum(axis=1)
    assert result.best_energy == pytest.approx(energies.min()) == result.energy.min()
    assert (result.best == states[energies.argmin()]).all()
    for gain, alpha in zip(result.gains, result.alphas, strict=True):
        assert en.cycle_free(weights, gain, alpha).verdict == "cycle-free"


def test_known_cuts_are_found():
    pairs = [set(pair) for pair in itertools.combinations(range(5), 2)]
    assert en.max_cut([[float(not a & b) for a in pairs] for b in pairs]).cut == 12  # Petersen's
    ring = reference.create_ring(30)
    assert en.max_cut(sparse.kronsum(ring, ring)).cut == 1800


def test_a_stride_above_the_limit_makes_all_units_oscillate():
    graph = abs(reference.create_random_graph(200, 4000)).toarray()
    safe, unsafe = (en.max_cut(graph, stride=stride) for stride in (0.9, 4))
    assert safe.cut == safe.cuts.max() == graph[safe.best > 0][:, safe.best < 0].sum()
    assert safe.cuts.min() > graph.sum() / 4 and not unsafe.cuts[:, -1].any()
    limit = 2 / (1 + safe.gains * np.linalg.eigvalsh(graph - np.diag(graph.diagonal()))[-1])
    np.testing.assert_allclose(unsafe.alphas, np.minimum(4 * limit, 1))


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (en.simulate, {"starts": 0}, "starts"),
        (en.simulate, {"starts": [0, 0, 0]}, "2 units"),
        (en.simulate, {"starts": [0, np.nan]}, "between -1 and 1"),
        (en.simulate, {"starts": [0, -0.5], "activation": "sigmoid"}, "between 0 and 1"),
        (en.simulate, {"starts": 10**13}, "memory"),
        (en.simulate, {"steps": 10**9, "every": 1, "starts": 10**4}, "memory"),
        (en.simulate, {"steps": 10**30}, "steps"),
        (en.simulate, {"tau": 2}, "only to the update flow"),
        (en.simulate, {"order": "random"}, "only to the update sequential"),
        (en.simulate, {"update": "flow", "alpha": 0.5}, "no alpha"),
        (en.simulate, {"update": "flow", "tau": [1e-9, 1]}, "too stiff"),
        (en.stability, {"state": [0.5, 0.5]}, "not a fixed point"),
        (en.scan_alpha, {"alphas": [0.5, 2]}, "alphas"),
        (en.scan_alpha, {"alphas": 10**12}, "memory"),
        (en.scan_alpha, {"unit": 2}, "no unit"),
        (en.anneal, {"gains": [1, -1]}, "gains"),
        (en.anneal, {"stride": 0}, "stride"),
        (en.anneal, {"weights": [[0, 1], [2, 0]]}, "symmetric"),
    ],
)
def test_invalid_input_raises(function, keywords, message):
    with pytest.raises(en.Error, match=message):
        function(**({"weights": [[0, 1], [1, 0]]} | keywords))


@pytest.mark.parametrize("diagonal", [(1, 0.5), (-1, 0.5), (1, 0.9)])
def test_a_fast_unit_does_not_mask_a_slow_drift(diagonal):
    starts = np.c_[np.full(50, 1e-4), np.geomspace(1e-5, 1, 50)]
    assert not en.simulate(np.diag(diagonal), starts=starts, steps=1000).periods.any()


@pytest.mark.parametrize(
    ("diagonal", "alpha", "start"),
    [((-1, 0), 1, (1e-8, 0)), ((-1, 2), 1, (2e-6, 0.5)), ((-3, 0), (1, 1e-18), (0.5, 0.5))],
)
def test_recurrence_due_to_rounding_is_not_a_cycle(diagonal, alpha, start):
    simulation = en.simulate(np.diag(diagonal), alpha=alpha, starts=start, steps=200)
    assert simulation.outcomes == ["did not settle"]


def test_many_fixed_points_are_distinguished_at_a_loose_tolerance():
    simulation = en.simulate(5 * np.eye(12), starts=3000, tol=5e-3)
    assert len(simulation.orbits) == len(np.unique(np.sign(simulation.final), axis=0))


def test_flow_accepts_an_uncompiled_activation():
    keywords = {"update": "flow", "starts": STARTS, "steps": 3}
    compiled, uncompiled = (
        en.simulate(ASYMMETRIC, activation=a, **keywords) for a in ("arctan", "scipy:cauchy")
    )
    np.testing.assert_allclose(compiled.final, uncompiled.final, atol=1e-8)
