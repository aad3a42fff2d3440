"""The plots of the report, as SVG: the assignment of parameters to axes, and seed statistics.

Arrays have the dimensions of `Layout.reshape_column`.
"""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import colors, ticker
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import ergonet as en

from .job import Job, to_scalar

MAX_CURVES = 8
_MIN_LOG_SCALE_RATIO = 30.0
MISSING_CATEGORY = "no result"
_MIXED_CATEGORY = "varies with seed"
# Okabe and Ito's colours, which colour-blind readers can distinguish.
_PALETTE = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #444444 #b8ad00".split()  # noqa: SIM905
_CATEGORY_COLORS = {
    "cycle-free": "#4a9fd4",
    "cycles": "#d55e00",
    "undecided": "#f0d264",
    "not applicable": "#9aa3ad",
    _MIXED_CATEGORY: "#cc79a7",
    MISSING_CATEGORY: "#eceef1",
}
_STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#6b7480",
    "axes.titlesize": 9.5,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "svg.hashsalt": "ergonet",
}


@dataclass(frozen=True)
class Axis:
    """A swept parameter `name` and its `values`, which are sorted if they are numbers."""

    name: str
    values: list[Any]

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)

    @property
    def is_logarithmic(self) -> bool:
        """Whether the values span decades, and are more evenly spaced on a logarithmic scale."""
        if not self.is_numeric or not _spans_decades(np.array(self.values)):
            return False
        steps = np.diff(self.values)
        log_steps = np.diff(np.log(self.values))
        return bool(log_steps.max() / log_steps.sum() <= steps.max() / steps.sum())

    @property
    def coordinates(self) -> Any:
        return np.array(self.values, float) if self.is_numeric else np.arange(len(self.values))

    @property
    def cell_edges(self) -> Any:
        """The coordinates of the boundaries between the cells of a heat map."""
        centers = np.log(self.coordinates) if self.is_logarithmic else self.coordinates
        half_widths = np.diff(centers) / 2 if centers.size > 1 else np.array([0.5])
        upper_edges = centers + np.append(half_widths, half_widths[-1])[: centers.size]
        edges = np.append(centers[0] - half_widths[0], upper_edges)
        return np.exp(edges) if self.is_logarithmic else edges


NO_AXIS = Axis("", [""])


class Layout:
    """The plot layout of the grid of `job`.

    `x_axis` is the numeric parameter with the most values, if there is one. `y_axis`, the next,
    selects the curve or the row of a heat map, and further parameters select the panel.
    `seed_count` seeds are averaged; it is 1 if only the seed is swept.
    """

    def __init__(self, job: Job) -> None:
        axes = []
        self._sort_orders = []
        for name, values in job.sweep.items():
            if len(values) > 1:
                axis = Axis(name, list(map(to_scalar, values)))
                order = np.argsort(axis.values) if axis.is_numeric else np.arange(len(values))
                axes.append(Axis(name, [axis.values[index] for index in order]))
                self._sort_orders.append(order)
        self._grid_shape = [len(axis.values) for axis in axes]
        seed_axes = [axis for axis in axes if axis.name == "seed" and len(axes) > 1]
        plotted_axes = sorted(
            (axis for axis in axes if axis not in seed_axes),
            key=lambda axis: (not axis.is_numeric, -len(axis.values)),
        )
        self.x_axis, self.y_axis = (*plotted_axes, NO_AXIS, NO_AXIS)[:2]
        self.seed_count = len(seed_axes[0].values) if seed_axes else 1
        self._panel_axes = plotted_axes[2:]
        output_axes = [*self._panel_axes, *reversed(plotted_axes[:2]), *seed_axes]
        self._permutation = [axes.index(axis) for axis in output_axes]

    def format_panel_title(self, panel_index: int) -> str:
        """Return the parameter values that select the panel `panel_index`."""
        if not self._panel_axes:
            return ""
        indices = np.unravel_index(panel_index, [len(axis.values) for axis in self._panel_axes])
        return ", ".join(
            f"{axis.name} = {format_value(axis.values[index])}"
            for axis, index in zip(self._panel_axes, indices, strict=True)
        )

    def reshape_column(self, column: Any) -> Any:
        """Return the table `column` as an array with the dimensions (panel, y, x, seed)."""
        grid = np.reshape(column, self._grid_shape)[np.ix_(*self._sort_orders)]
        shape = -1, len(self.y_axis.values), len(self.x_axis.values), self.seed_count
        return np.transpose(grid, self._permutation).reshape(shape)


def compute_seed_statistics(values: Any) -> tuple[Any, Any, Any]:
    """Return the mean, standard error and count of the finite `values` along the last axis."""
    is_finite = np.isfinite(values)
    sample_count = is_finite.sum(axis=-1)
    values = np.where(is_finite, values, 0.0)
    scale = np.abs(values).max(axis=-1, keepdims=True)  # The square of a gap of 1e-200 underflows.
    values = values / np.where(scale > 0, scale, 1.0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = values.sum(axis=-1) / sample_count
        deviations = np.where(is_finite, values - mean[..., None], 0.0)
        standard_error = np.sqrt(
            (deviations**2).sum(axis=-1) / (sample_count * (sample_count - 1.0))
        )
    return mean * scale[..., 0], standard_error * scale[..., 0], sample_count


def _spans_decades(values: Any) -> bool:
    """Return whether the finite `values` are positive, and span enough for a logarithmic scale."""
    values = values[np.isfinite(values)]
    if values.size == 0:
        return False
    return bool(0 < values.min() <= values.max() / _MIN_LOG_SCALE_RATIO)


def format_value(value: Any, max_length: int = 28) -> str:
    """Return `value` in at most `max_length` characters. A long name keeps its distinctive end."""
    text = f"{value:.6g}" if isinstance(value, float) else en.printable(str(value))
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"


def plot_quantity(layout: Layout, titles: list[str], name: str, values: Any) -> bytes:
    """Plot curves with error bars or, if they would exceed `MAX_CURVES`, a heat map of the means.

    A missing entry of `values` is NaN.
    """
    means, errors, sample_counts = compute_seed_statistics(values)
    with _create_figure(titles) as (figure, panels):
        if len(layout.y_axis.values) > MAX_CURVES:
            _draw_heat_map(layout, name, means, figure, panels)
            return _render_svg(figure)
        for panel, *statistics in zip(panels, means, errors, sample_counts, strict=True):
            _draw_curves(layout, panel, *statistics)
            panel.set_ylabel(name)
        _set_value_scale(panels[0], means)
        if layout.y_axis is not NO_AXIS:
            handles = panels[0].get_legend_handles_labels()[0]
            labels = [_escape_mathtext(format_value(value)) for value in layout.y_axis.values]
            figure.legend(handles, labels, loc="outside right upper", title=layout.y_axis.name)
        return _render_svg(figure)


def plot_categories(layout: Layout, titles: list[str], values: Any) -> bytes:
    """Plot a map of a categorical column. A missing entry of `values` is `MISSING_CATEGORY`."""
    is_present = values != MISSING_CATEGORY
    first_values = np.take_along_axis(values, is_present.argmax(axis=-1)[..., None], axis=-1)
    is_same_for_all_seeds = ((values == first_values) | ~is_present).all(axis=-1)
    categories = np.where(is_same_for_all_seeds, first_values[..., 0], _MIXED_CATEGORY)
    names, codes = np.unique(categories, return_inverse=True)
    category_colors = [
        _CATEGORY_COLORS.get(name, _PALETTE[index % len(_PALETTE)])
        for index, name in enumerate(names)
    ]
    with _create_figure(titles, is_half_height=layout.y_axis is NO_AXIS) as (figure, panels):
        norm = colors.Normalize(-0.5, len(names) - 0.5)
        for panel, cells in zip(panels, codes.reshape(categories.shape), strict=True):
            _draw_mesh(layout, panel, cells, cmap=colors.ListedColormap(category_colors), norm=norm)
        patches = [Patch(facecolor=color) for color in category_colors]
        figure.legend(patches, list(map(_escape_mathtext, names)), loc="outside right upper")
        return _render_svg(figure)


def _set_value_scale(panel: Any, means: Any) -> None:
    positive_means = means[means > 0]
    if _spans_decades(means):
        panel.set_yscale("log")
    elif np.nanmin(means) == 0 and _spans_decades(positive_means):
        # A logarithmic scale, with a linear segment that shows zero.
        log_min, log_max = np.log10([positive_means.min(), positive_means.max()])
        decade_count = log_max - log_min
        linear_threshold = 10 ** np.floor(log_min)
        panel.set_yscale("symlog", linthresh=linear_threshold, linscale=decade_count / 8)
        panel.set_ylim(-0.3 * linear_threshold, 10 ** (log_max + decade_count / 20))
        panel.yaxis.get_major_locator().set_params(numticks=8)


def _draw_curves(layout: Layout, panel: Any, means: Any, errors: Any, sample_counts: Any) -> None:
    x_axis, y_axis = layout.x_axis, layout.y_axis
    curve_colors: Any = _PALETTE
    if y_axis.is_numeric and len(y_axis.values) > 3:
        curve_colors = mpl.colormaps["viridis"](np.linspace(0, 0.88, len(y_axis.values)))
    line_format = "o-" if x_axis.is_numeric and x_axis.name != "seed" else "o"
    marker_size = 4.5 if len(x_axis.values) <= 40 else 2
    for index, (mean, error, sample_count) in enumerate(
        zip(means, errors, sample_counts, strict=True)
    ):
        x_offset = 0 if x_axis.is_numeric else 0.08 * (index - (len(means) - 1) / 2)
        x = x_axis.coordinates + x_offset
        style = {"color": curve_colors[index], "markersize": marker_size, "linewidth": 1.4}
        panel.plot(x, mean, line_format, label=str(index), **style)
        if layout.seed_count > 1:
            panel.errorbar(x, mean, error, fmt="none", capsize=2, **style | {"linewidth": 1})
            incomplete_mean = np.where(sample_count < layout.seed_count, mean, np.nan)
            panel.plot(x, incomplete_mean, "o", markerfacecolor="white", zorder=3, **style)
    panel.grid(True)
    panel.set_axisbelow(True)
    _configure_axis(panel, "x", x_axis)
    # Keep the points without a result within the limits, so that they show as a gap.
    x_range = x_axis.coordinates if x_axis.is_numeric else x_axis.cell_edges
    panel.update_datalim([(x_range[0], 1.0), (x_range[-1], 1.0)], updatey=False)


def _draw_heat_map(layout: Layout, name: str, means: Any, figure: Figure, panels: Any) -> None:
    min_value, max_value = np.nanmin(means), np.nanmax(means)
    colormap_name = "viridis"
    norm = (colors.LogNorm if _spans_decades(means) else colors.Normalize)(min_value, max_value)
    if min_value < 0 < max_value:  # Both signs must stay visible, whatever their magnitudes.
        colormap_name = "RdBu"
        limit = max(-min_value, max_value)
        lower_decile = np.nanquantile(np.abs(means), 0.1)
        norm = colors.Normalize(-limit, limit)
        if _spans_decades(np.array([lower_decile, limit])):
            norm = colors.SymLogNorm(10 ** np.ceil(np.log10(lower_decile)), vmin=-limit, vmax=limit)
    colormap = mpl.colormaps[colormap_name].with_extremes(bad="#c9ced4")
    for panel, cells in zip(panels, means, strict=True):
        mesh = _draw_mesh(layout, panel, cells, cmap=colormap, norm=norm)
    figure.colorbar(mesh, ax=panels, label=name)


def _draw_mesh(layout: Layout, panel: Any, cells: Any, **style: Any) -> Any:
    _configure_axis(panel, "x", layout.x_axis)
    _configure_axis(panel, "y", layout.y_axis)
    edges = layout.x_axis.cell_edges, layout.y_axis.cell_edges
    return panel.pcolormesh(*edges, cells, rasterized=True, **style)


def _configure_axis(panel: Any, direction: str, axis: Axis) -> None:
    panel_axis = getattr(panel, f"{direction}axis")
    panel_axis.set_label_text(axis.name)
    if axis is NO_AXIS:
        panel_axis.set_ticks([])
    elif axis.is_logarithmic:
        panel.set(**{f"{direction}scale": "log"})
    elif not axis.is_numeric:
        stride = 1 + len(axis.values) // 25
        labels = [_escape_mathtext(format_value(value)) for value in axis.values[::stride]]
        label_style = {}
        if direction == "x" and sum(map(len, labels)) > 40:
            label_style = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"}
        panel_axis.set_ticks(axis.coordinates[::stride], labels, **label_style)
    elif all(isinstance(value, int) for value in axis.values):
        panel_axis.set_major_locator(ticker.MaxNLocator(integer=True))


@contextmanager
def _create_figure(titles: list[str], is_half_height: bool = False) -> Iterator[tuple[Figure, Any]]:
    panel_count = len(titles)
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    row_count = math.ceil(panel_count / column_count)
    width, height = (5.6, 3.6) if panel_count == 1 else (11.4, 3.0 * row_count)
    if is_half_height:
        height /= 2
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # File names may use any script.
        figure = Figure((width, height), layout="constrained")
        grid = figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False)
        panels = grid.ravel()
        for panel, title in zip(panels, titles, strict=False):
            panel.set_title(_escape_mathtext(title))
            panel.tick_params(labelbottom=True)
        for panel in panels[panel_count:]:
            panel.remove()
        yield figure, panels[:panel_count]


def _render_svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", dpi=200, metadata={"Date": None})
    return stream.getvalue()


def _escape_mathtext(text: str) -> str:
    """Matplotlib parses the text between two dollar signs as a formula."""
    return text.replace("$", r"\$")
