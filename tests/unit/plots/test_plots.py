"""Plots, notebook displays, and the options of ``ergonet solve`` for observables and plots."""

import io
import json
import math
import sys
from dataclasses import dataclass
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

import ergonet as en
from ergonet.notebook import HtmlReprMixin
from reference_observables import SCALARS, compute_observables
from unit.jobs.test_command_line import WEIGHTS, ergonet  # noqa: F401

SPECIAL_CHARACTERS = "$\\frac{a$ <b>&\x1b"


def create_landscape(set_count):
    rng = np.random.default_rng(set_count)
    rates = 10 ** -rng.uniform(1, 300, (set_count, set_count)) * (1 - np.eye(set_count))
    rates[0] = 0
    weights = 4.0 ** -np.arange(set_count) * 0.75
    states = ["".join(rng.choice(list("+-"), 300)) for _ in range(set_count)]
    lifetimes = [1 / row.sum() if row.any() else math.inf for row in rates]
    sets = map(
        en.MetastableSet,
        [SPECIAL_CHARACTERS, *states[1:]],
        states,
        [2] * set_count,
        weights,
        lifetimes,
        strict=False,
    )
    return en.Landscape(tuple(sets), rates, 1e-9, 0, "factored", "gth")


def render_plot(draw, result):
    """Return the axes and all text in their SVG rendering."""
    ax, stream = Figure().add_subplot(), io.BytesIO()
    assert draw(result, ax=ax) is ax
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(stream, format="svg")
    return ax, " ".join(ElementTree.fromstring(stream.getvalue()).itertext())


def test_the_spectrum_shows_each_eigenvalue_and_counts_repeats():
    ax, text = render_plot(en.plots.spectrum, en.spectrum(en.Network(np.eye(6), beta=2), 7))
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 0], [1, *[np.tanh(2)] * 6])
    assert "×6" in text and "gap 0.036" in text


def test_short_states_are_text_and_long_ones_are_cells():
    distribution = en.stationary(en.gallery.glass(4, thresholds=0.2, beta=0.5))
    ax, text = render_plot(en.plots.likeliest, distribution)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(
        [*distribution.likeliest(12).values()]
    )
    assert next(iter(distribution.likeliest(1))).replace("-", "−") in text
    ax, _ = render_plot(en.plots.likeliest, en.stationary(en.gallery.ring(4, beta=60)))
    assert ax.get_xscale() == "log"

    ax, text = render_plot(en.plots.likeliest, en.stationary(en.hebbian(np.ones(1200), beta=0)))
    assert ax.images[0].get_array().shape == (12, 1200) and "5.81×10⁻³⁶²" in text  # 2^−1200


@pytest.mark.parametrize("set_count", [1, 2, 4, 30])
def test_a_landscape_of_any_range_is_drawn(set_count):
    result = create_landscape(set_count)
    ax, text = render_plot(en.plots.landscape, result)
    radii = [patch.radius for patch in ax.patches if isinstance(patch, Circle)]
    arrow_count = sum(isinstance(patch, FancyArrowPatch) for patch in ax.patches)
    assert len(radii) == set_count and radii[1:2] == pytest.approx([radii[0] / 2][: set_count - 1])
    assert set_count - 1 <= arrow_count <= 3 * set_count and (
        arrow_count == (set_count - 1) ** 2 or "hidden" in text
    )
    assert "$\\frac{a$" in text and "τ ∞" in text and max(map(len, text.split())) < 200


def test_a_figure_is_written_atomically(tmp_path, monkeypatch):
    results = en.Results(landscape=create_landscape(2))
    for suffix, magic in {"png": b"\x89PNG", "PDF": b"%PDF", "svg": b"<?xml"}.items():
        en.plots.save(tmp_path / f"a.{suffix}", results)
        assert (tmp_path / f"a.{suffix}").read_bytes().startswith(magic)
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, argument, message in [
        ("a.jpg", results, ".png, .pdf or .svg"),
        ("a.png", en.Results(), "nothing to draw"),
        ("a.png", results.landscape, "Results"),
        ("absent/a.png", results, "cannot write"),
    ]:
        with pytest.raises(en.InputError, match=message):
            en.plots.save(tmp_path / name, argument)
    monkeypatch.setitem(en.plots.PANELS, "provenance", lambda part, ax: ax.set_title(r"$\bad$"))
    with pytest.raises(ValueError, match="bad"):
        en.plots.save(tmp_path / "a.png", results)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def test_matplotlib_is_imported_only_for_drawing(launch):
    script = (
        "import sys, ergonet as en; result = en.stationary(en.Network([[1]])); "
        "result._repr_html_(); result.observables(2); en.plots.check_format('a.png'); "
        "assert 'matplotlib' not in sys.modules; en.plots.save('a.svg', en.Results(None, result)); "
        "assert 'matplotlib.pyplot' not in sys.modules; assert en.plots.likeliest(result).patches"
    )
    run = launch(sys.executable, "-c", script, MPLBACKEND="agg")
    assert run.returncode == 0, run.stderr


class ParsedHtml(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.text, self.source = set(), "", result._repr_html_()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_results_render_as_html_with_escaped_names():
    network = en.Network(WEIGHTS, beta=2, names=[SPECIAL_CHARACTERS, "<script>", "c", "d"])
    distribution, spectrum = en.stationary(network), en.spectrum(network)
    check, sets = en.mean_cycle_free(network), create_landscape(30)
    results = en.Results(network, distribution, spectrum, check, {"<i>": "<i>"}, landscape=sets)
    expected = [
        (network, "<script>"),
        (distribution, f"{distribution.probability('+---'):.6g}"),
        (spectrum, f"{spectrum.gap:.6g}"),
        (check, check.verdict),
        (sets, SPECIAL_CHARACTERS.replace("\x1b", r"\x1b")),
        (results, "<i>"),
        (en.truncate(en.hebbian("++-+", beta=9)), "lifetime range"),
    ]
    for result, text in expected:
        page = ParsedHtml(result)
        assert text in page.text and not page.tags & {"script", "b", "i"}
        assert len(page.source) < 30_000 and "$\\" not in page.source
    assert "_cache" not in vars(distribution)


def test_any_dataclass_renders_and_large_arrays_are_truncated():
    @dataclass
    class CustomResult(HtmlReprMixin):
        row: np.ndarray
        block: np.ndarray
        absent: float | None = None

        @property
        def count(self):
            return self.row.size + 1

    page = ParsedHtml(CustomResult(np.arange(10**6), np.zeros((900, 900))))
    assert "1000001" in page.text and "1,000,000 in all" in page.text and "900 × 900" in page.text
    assert "absent" not in page.text and len(page.source) < 4000


def test_the_command_reports_stores_and_draws_observables(ergonet, tmp_path):  # noqa: F811
    command = "solve w.csv --alpha 0.5 --observables --lag 2"
    status, stdout, _ = ergonet(f"{command} --json --out r.h5 --plot r.svg")
    result, stored = json.loads(stdout)["observables"], en.load("r.h5").observables
    expected = compute_observables({"weights": WEIGHTS, "alpha": 0.5})
    _, report, _ = ergonet(command)
    assert status == 0 and (tmp_path / "r.svg").read_text().count("Covariance") == 1
    for name in SCALARS:
        assert result[name] == getattr(stored, name) == pytest.approx(float(expected[name]))
        assert 0 < result[f"{name}_error"] < 1e-10 and f"{result[name]:.6g}" in report
    np.testing.assert_allclose(result["lagged_correlation"], expected[2], atol=1e-12)
    np.testing.assert_allclose(stored.correlation, expected[0], atol=1e-12)
    assert "2 steps after" in report and f"{expected[2][0, 1]:.4f}" in report


def test_infinite_and_unresolved_values_are_named(ergonet, tmp_path):  # noqa: F811
    (tmp_path / "rotation.csv").write_text("0,1\n-1,0\n")
    command = "solve rotation.csv --observables"
    result = json.loads(ergonet(f"{command} --response sign --json --out r.h5")[1])["observables"]
    assert (result["entropy_production"], result["entropy_production_infinite"]) == (None, True)
    assert en.load("r.h5").observables.entropy_production == math.inf
    assert "infinite" in ergonet(f"{command} --response sign")[1]
    assert "(not resolved)" in ergonet(f"{command} --beta 1e-9 -k 0")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--plot r.gif", ".png, .pdf or .svg"),
        ("--plot absent/r.png", "cannot write"),
        ("--plot r.png --out r.png", "the same file"),
        ("--lag 2", "--observables"),
        ("--observables --lag 10000000000", "at most"),
    ],
)
def test_invalid_options_fail_before_solving(ergonet, monkeypatch, options, message):  # noqa: F811
    monkeypatch.setattr(en, "stationary", None)
    status, stdout, stderr = ergonet(f"solve w.csv {options}")
    assert (status, stdout) == (1, "") and message in stderr
