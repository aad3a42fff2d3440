"""Plots for analog networks: the cycle-free region, energies, bifurcations and annealing."""

from typing import Any

import numpy as np

from ..analog.annealing import Annealing
from ..analog.cycles.check import CycleCheck
from ..analog.scan import AlphaScan
from ..analog.simulation import Simulation
from ..errors import InputError
from .formatting import (
    ACCENT_COLOR,
    MUTED_COLOR,
    PLAIN_TEXT,
    PRIMARY_COLOR,
    finish_axes,
    format_label,
    prepare_axes,
)

_MAX_LINES = 100
_MAX_VECTOR_MARKERS = 5000


def safe_steps(check: CycleCheck, *, ax: Any = None) -> Any:
    """Draw the cycle-free region of uniform gains and steps α, and the network's parameters.

    Parameters
    ----------
    check
        The result of `cycle_free`.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    ax = prepare_axes(check, CycleCheck, ax)
    is_synchronous = check.lowest_weight_eigenvalue is not None
    lowest = check.lowest_weight_eigenvalue if is_synchronous else check.lowest_self_coupling
    if lowest is None or check.gain_range is None or check.alpha_range is None:
        raise InputError(f"there is nothing to draw, as {check.reason}")
    negative_part = -lowest if check.max_gain != np.inf and lowest < 0 else 0.0
    visible_gains = list(check.gain_range)
    if negative_part:
        visible_gains.append(1 / negative_part)
    gains = np.geomspace(min(visible_gains) / 8, max(visible_gains) * 8, 300)
    max_alphas = np.minimum(2 / (1 + gains * negative_part), 1)
    ax.fill_between(gains, max_alphas, color=PRIMARY_COLOR, alpha=0.15, lw=0, label="cycle-free")
    ax.plot(gains, max_alphas, color=PRIMARY_COLOR)
    is_uniform = np.ptp(check.gain_range) == np.ptp(check.alpha_range) == 0
    corners = (
        np.take(check.gain_range, [0, 1, 1, 0, 0]),
        np.take(check.alpha_range, [0, 0, 1, 1, 0]),
    )
    label = "this network" if is_uniform else "range of this network's units"
    ax.plot(*corners, "o" if is_uniform else "-", color=ACCENT_COLOR, label=label, clip_on=False)
    ax.set(xscale="log", xlim=gains[[0, -1]], ylim=(0, 1.04), xlabel="gain", ylabel="step α")
    ax.xaxis.set_minor_formatter("")  # minor labels overlap if the range is under two decades
    ax.xaxis.set_major_formatter("{x:g}")
    if gains[-1] < 1000 * gains[0]:
        from matplotlib.ticker import LogLocator

        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.legend(loc="lower left", frameon=False)
    schedule = "synchronous" if is_synchronous else "asynchronous"
    subtitle = f"uniform gain and step, {schedule} updates; {check.verdict}"
    return finish_axes(ax, "Safe steps", subtitle)


def energy(run: Simulation, *, ax: Any = None) -> Any:
    """Draw the energy of each trajectory, or for asymmetric weights a bar chart of the outcomes.

    Parameters
    ----------
    run
        The result of `simulate`.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    ax = prepare_axes(run, Simulation, ax)
    if run.energy is None:
        outcomes, counts = np.unique(run.outcomes, return_counts=True)
        ax.barh(outcomes, counts, 0.6, color=PRIMARY_COLOR)
        ax.set_xlabel("starts")
        return finish_axes(ax, "Outcomes", f"{run.update}; asymmetric weights have no energy")
    for outcome, mask, color in [
        ("fixed point", run.periods == 1, PRIMARY_COLOR),
        ("cycle", run.periods > 1, ACCENT_COLOR),
        ("did not settle", run.periods == 0, MUTED_COLOR),
    ]:
        if mask.any():
            energies = run.energy[np.flatnonzero(mask)[:_MAX_LINES]].T
            lines = ax.plot(run.times, energies, color=color, linewidth=0.9, alpha=0.7)
            lines[0].set_label(f"{outcome} ({mask.sum():,})")
    ax.set_xscale("symlog", linthresh=run.times[1], linscale=0.3)
    ax.set(xlim=run.times[[0, -1]], xlabel="time" if run.update == "flow" else "step")
    ax.set_ylabel("energy L")
    ax.legend(loc="upper right", framealpha=0.9)
    subtitle = f"{run.update}; at most {_MAX_LINES} trajectories per outcome"
    return finish_axes(ax, "Energy", subtitle)


def alpha_scan(scan: AlphaScan, *, ax: Any = None) -> Any:
    """Draw the bifurcation diagram: the long-run values of one unit against α.

    Parameters
    ----------
    scan
        The result of `scan_alpha`.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    ax = prepare_axes(scan, AlphaScan, ax)
    alphas = np.broadcast_to(scan.alphas[:, None, None], scan.samples.shape)
    for outcome, mask, color, marker_size in [
        ("did not settle", scan.periods == 0, "0.45", 0.8),
        ("cycle", scan.periods > 1, ACCENT_COLOR, 2.2),
        ("fixed point", scan.periods == 1, PRIMARY_COLOR, 2.2),
    ]:
        if mask.any():
            points = np.unique((alphas[mask] + 1j * scan.samples[mask]).round(7))
            style = {"ms": marker_size, "mew": 0, "rasterized": points.size > _MAX_VECTOR_MARKERS}
            ax.plot(points.real, points.imag, "o", color=color, label=outcome, **style)
    subtitle = "the weights are not symmetric"
    if scan.max_alpha is not None:
        subtitle = f"cycle-free below α = {scan.max_alpha:.4g} (shaded)"
        x_limits = ax.get_xlim()
        ax.axvspan(0, scan.max_alpha, color=PRIMARY_COLOR, alpha=0.1, linewidth=0)
        ax.set_xlim(x_limits)
    ax.set_xlabel("step α")
    ax.set_ylabel(f"unit {format_label(scan.unit)}", **PLAIN_TEXT)
    ax.legend(loc="center left", framealpha=0.9, markerscale=3)
    return finish_axes(ax, "Scan of α", subtitle)


def annealing(found: Annealing, *, ax: Any = None) -> Any:
    """Draw the energy or cut of each trajectory's rounded state against the gain.

    Parameters
    ----------
    found
        The result of `anneal` or `max_cut`.
    ax
        The axes to draw on and return. By default, those of a new pyplot figure.
    """
    ax = prepare_axes(found, Annealing, ax)
    values, best_value, quantity = found.energy, found.best_energy, "energy"
    if found.cut is not None and found.cuts is not None:
        values, best_value, quantity = found.cuts, found.cut, "cut"
    ax.plot(found.gains, values[:_MAX_LINES].T, ".-", color=PRIMARY_COLOR, lw=0.9, ms=2, alpha=0.6)
    ax.axhline(best_value, color=ACCENT_COLOR, linewidth=0.9, linestyle="--")
    ax.set(xscale="log", xlabel="gain", ylabel=f"{quantity} of the rounded state")
    ax.tick_params(axis="x", which="minor", labelbottom=False)
    ticks = np.geomspace(found.gains.min(), found.gains.max(), 5)
    ax.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    alpha_range = f"α from {found.alphas[0]:.3g} to {found.alphas[-1]:.3g}"
    return finish_axes(ax, "Annealing", f"best {quantity} {best_value:.8g}; {alpha_range}")
