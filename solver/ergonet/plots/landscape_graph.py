"""The transition graph of the metastable sets.

Lifetimes and rates span hundreds of orders of magnitude, so both are shown as times on one
logarithmic colour scale. An arrow's width shows its fraction of the exit rate of its source.
"""

import math
import textwrap
from typing import Any

import numpy as np

from ..analysis.records import Landscape
from ..arrays import Floats
from .formatting import (
    PLAIN_TEXT,
    finish_axes,
    format_label,
    format_number,
    format_power_of_ten,
    prepare_axes,
)

_MAX_UPRIGHT_SETS = 8  # with more sets, the labels are rotated radially
_MAX_COMPLETE_SETS = 4  # up to this many sets, every transition is drawn with its rate
_MAX_ARROWS_PER_SET = 3
_MIN_EXIT_FRACTION = 0.01
_LARGE_EXIT_FRACTION = 0.1


def landscape(found: Landscape, *, ax: Any = None) -> Any:
    """Draw the metastable sets on a circle, in order of weight, with their dominant transitions.

    Parameters
    ----------
    found
        The metastable sets and the rates between them.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    from matplotlib.patches import Circle

    ax = prepare_axes(found, Landscape, ax, figure_size=(6.8, 6.2))
    set_count = len(found.sets)
    centers = _compute_centers(set_count)
    weights = np.array([metastable_set.weight for metastable_set in found.sets])
    max_radius = min(0.26, 2.9 / set_count)
    radii = np.maximum(max_radius * np.sqrt(weights / weights.max()), min(0.045, max_radius / 3))
    transitions = _select_transitions(found.rates)
    log_lifetimes = [math.log10(metastable_set.lifetime) for metastable_set in found.sets]
    log_waiting_times = [-math.log10(found.rates[i, j]) for i, j, _ in transitions]
    get_color = _draw_colorbar(ax, log_lifetimes + log_waiting_times)

    discs = []
    for index, log_lifetime in enumerate(log_lifetimes):
        style: dict[str, Any] = {"facecolor": "white", "linewidth": 1.8}
        if log_lifetime < math.inf:
            style = {"facecolor": get_color(log_lifetime), "linewidth": 0.6}
        disc = Circle(centers[index], radii[index], edgecolor="0.15", zorder=3, **style)
        discs.append(ax.add_patch(disc))
        label_radius = radii[index] if set_count <= _MAX_UPRIGHT_SETS else max_radius
        _draw_set_label(ax, found.sets[index], index, centers[index], label_radius, set_count)
    for source, target, fraction in transitions:
        rate = found.rates[source, target]
        endpoints = centers[[source, target]]
        color = get_color(-math.log10(rate))
        _draw_arrow(ax, endpoints, (discs[source], discs[target]), fraction, color, set_count)
        if set_count <= _MAX_COMPLETE_SETS:
            _draw_rate_label(ax, endpoints, rate, set_count)

    extent = 2.05 if set_count <= _MAX_UPRIGHT_SETS else 2.3
    y_limits = (-1.3 if set_count == 3 else -extent, extent)
    if set_count <= 2:
        y_limits = (-0.8, 1.2)
    ax.set(xlim=(-extent, extent), ylim=y_limits, aspect="equal")
    ax.set_axis_off()
    return finish_axes(ax, "Metastable sets", _format_legend(found, len(transitions)))


def _compute_centers(set_count: int) -> Floats:
    """Return points on the unit circle, clockwise from the top; two sets are side by side."""
    if set_count == 1:
        return np.zeros((1, 2))
    first_angle = np.pi if set_count == 2 else np.pi / 2
    angles = first_angle - 2 * np.pi * np.arange(set_count) / set_count
    return np.column_stack([np.cos(angles), np.sin(angles)])


def _select_transitions(rates: Floats) -> list[tuple[int, int, float]]:
    """Return the source, target and exit fraction of the arrows, by increasing fraction."""
    set_count = len(rates)
    transitions = []
    for source, row in enumerate(rates * (1 - np.eye(set_count))):
        for index, target in enumerate(np.argsort(-row, kind="stable")[: np.count_nonzero(row)]):
            fraction = row[target] / row.sum()
            is_leading = index < _MAX_ARROWS_PER_SET and fraction >= _MIN_EXIT_FRACTION
            is_large = set_count <= _MAX_UPRIGHT_SETS and fraction > _LARGE_EXIT_FRACTION
            if set_count <= _MAX_COMPLETE_SETS or is_leading or is_large:
                transitions.append((source, int(target), float(fraction)))
    return sorted(transitions, key=lambda transition: transition[2])


def _format_legend(result: Landscape, arrow_count: int) -> str:
    set_count = len(result.sets)
    legend = "area: weight w;  τ: lifetime"
    notes = []
    if arrow_count:
        legend += ";  arrow width: fraction of exits"
        if set_count <= _MAX_COMPLETE_SETS:
            notes.append("numbers on arrows: rates per step")
    if any(metastable_set.period > 1 for metastable_set in result.sets):
        notes.append("↻: period")
    hidden_count = np.count_nonzero(result.rates * (1 - np.eye(set_count))) - arrow_count
    if hidden_count:
        notes.append(f"{hidden_count} minor transitions hidden")
    if result.omitted:
        notes.append(f"{result.omitted:,} attractors omitted")
    return "\n".join([legend, ";  ".join(notes)]).strip()


def _draw_colorbar(ax: Any, log_times: list[float]) -> Any:
    """Draw a colour bar that spans `log_times`, and return its map from log10(time) to RGBA."""
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import ListedColormap, Normalize
    from matplotlib.ticker import MaxNLocator

    finite_values = [value for value in log_times if value < math.inf]
    min_exponent = math.floor(min(finite_values, default=0))
    max_exponent = math.ceil(max(finite_values, default=0))
    colormap = ListedColormap(colormaps["viridis"](np.linspace(0.88, 0, 256)))  # omits pale yellow
    norm = Normalize(min_exponent, max(max_exponent, min_exponent + 1))
    mappable = ScalarMappable(norm, colormap)
    if finite_values:
        colorbar = ax.figure.colorbar(
            mappable,
            cax=ax.inset_axes((1.03, 0.15, 0.03, 0.7)),
            ticks=MaxNLocator(6, integer=True),
            label="lifetime, or 1/rate (steps)",
        )
        colorbar.ax.yaxis.set_major_formatter(lambda exponent, _: format_power_of_ten(exponent))
        colorbar.outline.set_visible(False)
    return mappable.to_rgba


def _draw_set_label(
    ax: Any, metastable_set: Any, index: int, center: Floats, radius: float, set_count: int
) -> None:
    is_upright = set_count <= _MAX_UPRIGHT_SETS
    normal = center if set_count > 2 else np.array([0.0, 1.0])
    x, y = normal
    position = center + (radius + 0.06) * normal
    weight = f"w {format_number(metastable_set.weight)}"
    lifetime = f"τ {format_number(metastable_set.lifetime)}"
    name = format_label(metastable_set.name, 30 if is_upright else 20)
    is_state = not metastable_set.name.strip("+-01")
    if is_state and len(metastable_set.name) > (30 if is_upright else 12):
        name = f"set {index}: {format_label(metastable_set.name[:8])}…"
    elif "…" in name:  # elided names may coincide
        name = f"{index}: {name}"
    if metastable_set.period > 1:
        name += f" ↻{metastable_set.period}"
    if is_upright:
        lines = textwrap.wrap(name, 10 if "+" in name or "−" in name else 14)
        horizontal = "left" if x > 0 else "right"
        vertical = "bottom" if y > 0 else "top"
        style: dict[str, Any] = {
            "ha": "center" if abs(x) < 0.3 else horizontal,
            "va": "center" if abs(y) < 0.5 else vertical,
        }
        ax.text(*position, "\n".join([*lines, weight, lifetime]), size=8.5, **style, **PLAIN_TEXT)
        return
    angle = math.degrees(math.atan2(y, x))
    style = {"ha": "right", "rotation": angle + 180} if x < -0.01 else {"rotation": angle}
    text = f"{name}\n{weight}, {lifetime}"
    ax.text(*position, text, va="center", size=6.5, rotation_mode="anchor", **style, **PLAIN_TEXT)


def _compute_curvature(endpoints: Floats, set_count: int) -> float:
    """Return an arc's curvature: opposite arrows separate, and short ones bend inwards."""
    if set_count <= _MAX_UPRIGHT_SETS:
        return 0.12
    is_clockwise = endpoints[0, 0] * endpoints[1, 1] < endpoints[0, 1] * endpoints[1, 0]
    proximity = (2 - float(np.linalg.norm(endpoints[1] - endpoints[0]))) / 2
    return 0.06 + (1 if is_clockwise else -1) * 1.1 * proximity**2


def _draw_arrow(
    ax: Any, endpoints: Floats, discs: Any, exit_fraction: float, color: Any, set_count: int
) -> None:
    from matplotlib.patches import FancyArrowPatch

    scale = 1.0 if set_count <= _MAX_UPRIGHT_SETS else 0.55
    arrow = FancyArrowPatch(
        *map(tuple, endpoints),
        patchA=discs[0],
        patchB=discs[1],
        shrinkB=3,
        arrowstyle="-|>",
        connectionstyle=f"arc3,rad={_compute_curvature(endpoints, set_count)}",
        mutation_scale=scale * (11 + 4 * exit_fraction),
        linewidth=scale * (0.6 + 2.2 * exit_fraction),
        joinstyle="miter",
        color=color,
    )
    ax.add_patch(arrow)


def _draw_rate_label(ax: Any, endpoints: Floats, rate: float, set_count: int) -> None:
    """Write `rate` on the Bézier arc; off-centre on a diagonal, which another arrow crosses."""
    dx, dy = endpoints[1] - endpoints[0]
    curvature = _compute_curvature(endpoints, set_count)
    control = endpoints.mean(axis=0) + curvature * np.array([dy, -dx])
    t = 0.32 if set_count == 4 and math.hypot(dx, dy) > 1.9 else 0.5
    position = (1 - t) ** 2 * endpoints[0] + 2 * t * (1 - t) * control + t**2 * endpoints[1]
    angle = (math.degrees(math.atan2(dy, dx)) + 90) % 180 - 90
    background = {"facecolor": "white", "edgecolor": "none", "pad": 0.8}
    text = format_number(rate)
    ax.text(*position, text, ha="center", va="center", rotation=angle, size=7.5, bbox=background)
