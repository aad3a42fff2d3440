"""Plots for Markov chains: the spectrum, the most probable states and the covariance matrix."""

import math
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import TooLarge
from ..model.states import parse_spins
from ..model.validation import parse_integer
from ..solvers.observables.cache import Observables
from ..solvers.spectrum.result import Spectrum
from ..solvers.stationary.result import Law
from .formatting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PLAIN_TEXT,
    PRIMARY_COLOR,
    finish_axes,
    format_label,
    format_number,
    format_power_of_ten,
    prepare_axes,
)

_MAX_TEXT_UNITS = 24
_MAX_STATES = 200
_MAX_HIGHLIGHTED_UNITS = 4
_MAX_ANNOTATED_EIGENVALUES = 64
_OVERLAP_DISTANCE = 0.02  # the markers of closer eigenvalues overlap


def spectrum(spec: Spectrum, *, ax: Any = None) -> Any:
    """Draw the eigenvalues in the unit disc, with a count where several overlap.

    Parameters
    ----------
    spec
        The result of `ergonet.spectrum`.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    ax = prepare_axes(spec, Spectrum, ax)
    values = spec.eigenvalues
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 361))
    ax.axhline(0, color="0.88", linewidth=0.6, zorder=0)
    ax.axvline(0, color="0.88", linewidth=0.6, zorder=0)
    ax.plot(circle.real, circle.imag, color="0.4", linewidth=0.8)
    is_annotated = values.size <= _MAX_ANNOTATED_EIGENVALUES
    style = {"edgecolors": "white", "linewidths": 0.5, "zorder": 3}
    ax.scatter(values.real, values.imag, 42 if is_annotated else 10, PRIMARY_COLOR, **style)
    if is_annotated:
        _annotate_overlaps(ax, values)
    ticks = np.linspace(-1, 1, 5)
    ax.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15), xticks=ticks, yticks=ticks, aspect="equal")
    ax.set(xlabel="Re λ", ylabel="Im λ")
    if spec.gap is None:
        gap = f"≤ {format_number(min(spec.gap_bound * 1.05, 1))}"  # rounds the two digits up
    else:
        gap = format_number(spec.gap, 3)
    qualifier = " of the lumped chain" if spec.lumped else ""
    return finish_axes(ax, "Spectrum", f"{values.size} leading eigenvalues{qualifier}; gap {gap}")


def _annotate_overlaps(ax: Any, eigenvalues: Any) -> None:
    position = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
    background = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    while eigenvalues.size:
        is_close = np.abs(eigenvalues - eigenvalues[0]) < _OVERLAP_DISTANCE
        if is_close.sum() > 1:
            point = eigenvalues[0].real, eigenvalues[0].imag
            text = f"×{is_close.sum()}"
            ax.annotate(text, point, color=ACCENT_COLOR, bbox=background, zorder=2.5, **position)
        eigenvalues = eigenvalues[~is_close]


def likeliest(law: Law, count: int = 12, *, ax: Any = None) -> Any:
    """Draw the most probable states: as labelled bars up to 24 units, and as a raster above.

    Parameters
    ----------
    law
        The stationary distribution.
    count
        The number of states, at most 200.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    if parse_integer(count, "count", 1) > _MAX_STATES:
        raise TooLarge(f"count must be at most {_MAX_STATES}, not {count}")
    ax = prepare_axes(law, Law, ax, figure_size=(5.6, max(4.8, 0.2 * count)))
    states = list(law.likeliest(count))
    if not states:
        ax.set_axis_off()
        return finish_axes(ax, "Most probable states", "not resolved: all are below 10⁻²⁸⁰")
    exponents = np.array([law.log_probability(state) for state in states]) / math.log(10)
    total_exponent = exponents[0] + math.log10((10 ** (exponents - exponents[0])).sum())
    total = format_power_of_ten(total_exponent, 3)
    subtitle = f"{len(states)} shown, with a total probability of {total}"
    if law.network.size <= _MAX_TEXT_UNITS:
        _draw_state_bars(ax, states, exponents)
    else:
        subtitle += "\n" + _draw_state_raster(ax, states, exponents, law.network.coding)
    ax.set_ylim(len(states) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    return finish_axes(ax, "Most probable states", subtitle)


def _draw_state_bars(ax: Any, states: list[str], exponents: Floats) -> None:
    """Draw the probabilities 10^`exponents`, which are in decreasing order."""
    rows = np.arange(len(states))
    probabilities = 10**exponents
    decades = exponents[0] - exponents[-1]
    if decades > 2:  # markers, because a bar has no natural origin on a logarithmic axis
        x_min = 10 ** max(exponents[-1] - 0.08 * decades, -323)
        ax.set(xscale="log", xlim=(x_min, 10 ** (exponents[0] + 0.28 * decades)))
        ax.hlines(rows, x_min, probabilities, color=MUTED_COLOR, linewidth=0.8)
        ax.plot(probabilities, rows, "o", color=PRIMARY_COLOR)
        ax.set_xticks([tick for tick in ax.get_xticks() if x_min <= tick <= 1])
        ax.minorticks_off()
    else:
        ax.barh(rows, probabilities, 0.7, color=PRIMARY_COLOR)
        ax.set_xlim(0, 1.25 * probabilities[0])
    position = {"xytext": (6, 0), "textcoords": "offset points", "va": "center"}
    for row, probability, exponent in zip(rows, probabilities, exponents, strict=True):
        text = format_power_of_ten(exponent, 3)
        ax.annotate(text, (probability, row), fontsize="small", **position)
    ax.set_yticks(rows, [format_label(state) for state in states], family="monospace", **PLAIN_TEXT)
    ax.set_xlabel("probability")


def _draw_state_raster(ax: Any, states: list[str], exponents: Floats, coding: str) -> str:
    """Draw one row of cells per state, and return the caption.

    One unit among hundreds is hard to see, so small differences from a row above are highlighted.
    """
    from matplotlib.colors import ListedColormap

    spins = np.array([parse_spins(state) for state in states])
    rows = np.arange(len(states))
    colormap = ListedColormap(["#e4e9ef", PRIMARY_COLOR])
    ax.imshow(spins, colormap, vmin=-1, vmax=1, aspect="auto", interpolation="nearest")
    ax.hlines(rows[1:] - 0.5, -0.5, spins.shape[1] - 0.5, color="white", linewidth=3)
    style = {"markersize": 5, "markeredgecolor": "white", "markeredgewidth": 0.6, "clip_on": False}
    prototypes: list[Any] = []
    for row, state in enumerate(spins):
        differences = (np.flatnonzero(state != prototype) for prototype in prototypes)
        units = min(differences, key=len, default=None)
        if units is None or units.size > _MAX_HIGHLIGHTED_UNITS:
            prototypes.append(state)
        else:
            ax.plot(units, np.full(units.size, row), "o", color=ACCENT_COLOR, **style)
    ax.set_yticks(rows, [format_power_of_ten(exponent, 3) for exponent in exponents])
    ax.tick_params(axis="y", pad=7)
    ax.set(xlabel="unit", ylabel="probability")
    ax.spines[:].set_visible(False)
    caption = f"dark units are {'1' if coding == '01' else '+1'}"
    if len(prototypes) < len(states):
        caption += "; dots mark differences from a state above"
    return caption


def covariance(observables: Observables, *, ax: Any = None) -> Any:
    """Draw the equal-time covariance matrix of the units.

    Parameters
    ----------
    observables
        The observables of a stationary distribution.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    from matplotlib.ticker import MaxNLocator

    ax = prepare_axes(observables, Observables, ax)
    color_limit = np.abs(observables.covariance).max() or 1.0
    image = ax.imshow(observables.covariance, "RdBu_r", vmin=-color_limit, vmax=color_limit)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.04, 0, 0.04, 1)))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    ax.set(xlabel="unit", ylabel="unit")
    return finish_axes(ax, "Covariance", "at equal times", has_frame=True)
