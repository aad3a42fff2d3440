"""The text output of ``ergonet solve``. ``ergonet memories`` shares some of its sections."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from rich.columns import Columns
from rich.console import Console
from rich.table import Table

from ergonet import printable

from ...formatting import format_bytes, format_count, format_duration
from ...tasks.observables import ENTROPY_NAMES
from ...tasks.serialization import Summary
from .analog import format_cycle_check
from .terminal import (
    create_table,
    format_lower_bound,
    format_upper_bound,
    print_fields,
    print_heading,
    print_indented,
    print_rows,
    truncate_list,
)

# In the order of computation.
PARTS = ("network", "stationary", "recurrence", "observables", "spectrum", "cycle_free")
_NORM_NAMES = {"relative": "relative", "l1": "L1"}
_MAX_MEANS = 64
_MAX_BASINS = 12
MAX_STATES_PER_CELL = 4
_MAX_MATRIX_UNITS = 8
_MAX_MATRIX_NAME_LENGTH = 7
_MAX_PAIRS = 5
_MAX_OVERLAPS = 16


def print_solve_summary(summary: Summary, console: Console, parts: Collection[str] = PARTS) -> None:
    errors = summary["provenance"]["refused"]
    if "network" in parts:
        print_network(summary["network"], console)
    if "stationary" in parts and summary["truncation"]:
        print_truncation(summary["truncation"], console)
    for part, (title, printer) in _SECTIONS.items():
        if part not in parts:
            continue
        if summary[part]:
            printer(title, summary, console)
        elif part == "stationary" and summary["recurrence"]:
            print_heading(console, title, "not unique: it depends on the initial state")
        elif part in errors:
            print_heading(console, title, f"not computed: {errors[part]}")


def print_plans(plans: Summary, console: Console) -> None:
    """Print the method and cost of each part."""
    for part, plan in plans.items():
        title, _ = _SECTIONS[part]
        if "refused" in plan:
            print_heading(console, title, f"too large: {plan['refused']}")
            continue
        print_heading(console, title, plan["method"])
        seconds = plan["seconds"]
        fields = {
            "states": f"{plan['states']:,.0f}",
            "device": plan["device"],
            "memory per rank": format_bytes(plan["memory"]),
            "time": f"roughly {format_duration(seconds)}" if seconds > 2 else "roughly 2 s or less",
        }
        if "skipped" in plan:
            fields["by default"] = plan["skipped"]
        print_fields(console, fields)


def print_truncation(truncation: Summary, console: Console) -> None:
    print_heading(console, "Truncation", f"by {truncation['solver']}")
    reason_label = (
        "basis of the distribution" if truncation["vouched"] else "no global distribution"
    )
    fields = {
        "retained": f"{truncation['states']:,} states, {truncation['nonzeros']:,} nonzeros",
        "leakage per step": format_upper_bound(truncation["lost"], 2),
        reason_label: truncation["reason"],
    }
    print_fields(console, fields)
    basins = truncation["basins"]
    for number, basin in enumerate(basins[:_MAX_BASINS], start=1):
        subtitle = (
            f"period {len(basin['attractor'])}, {basin['states']:,} states; "
            f"L1 error about {format_upper_bound(basin['error'], 2)}"
        )
        print_heading(console, f"Basin {number} of {len(basins)}", subtitle)
        mode = "{state} with probability {probability:.6g}".format(**basin["likeliest"][0])
        print_fields(console, {"most probable state": mode, "lifetime": _format_lifetime(basin)})


def _format_lifetime(basin: Summary) -> str:
    lower, upper = basin["lifetime_range"]
    text = f"at least {format_lower_bound(lower)} steps"
    if upper:
        text += f", at most {format_upper_bound(upper)}"
    return f"about {basin['lifetime']:.2g}; {text}" if basin["lifetime"] else text


def _print_distribution(title: str, summary: Summary, console: Console) -> None:
    distribution, names = summary["stationary"], summary["network"]["names"]
    norm, error = _NORM_NAMES[distribution["norm"]], format_upper_bound(distribution["error"], 1)
    print_heading(console, title, f"{_format_method(distribution)}; {norm} error at most {error}")
    states = _create_value_table("most probable state", "probability")
    for entry in distribution["likeliest"]:
        states.add_row(entry["state"], f"{entry['probability']:.6g}")
    if not distribution["likeliest"]:
        states.add_row("not resolved", "below 1e-280")
    means = _create_value_table("unit", "mean")
    for name, mean in zip(names[:_MAX_MEANS], distribution["mean"], strict=False):
        means.add_row(printable(name), f"{mean:z.6f}")
    if len(names) > _MAX_MEANS:
        means.add_row(f"{len(names) - _MAX_MEANS} more", "in --json")
    print_indented(console, Columns([states, means], padding=(0, 6)))


def _create_value_table(label_header: str, value_header: str) -> Table:
    table = create_table()
    table.add_column(label_header, overflow="fold")
    table.add_column(value_header, justify="right")
    return table


def _print_spectrum(title: str, summary: Summary, console: Console) -> None:
    spectrum = summary["spectrum"]
    print_heading(console, title, _format_method(spectrum))
    requested_count = summary["provenance"]["options"]["eigenvalues"]
    eigenvalues = [_format_complex(*eigenvalue) for eigenvalue in spectrum["eigenvalues"]]
    if len(eigenvalues) < min(requested_count, 2 ** summary["network"]["units"]):
        eigenvalues.append("the rest unresolved")
    fields = {
        "eigenvalues": ", ".join(eigenvalues),
        "gap": _format_value_or_bounds(spectrum, "gap", ".6g"),
        "real gap": _format_value_or_bounds(spectrum, "real_gap", ".6g"),
    }
    print_fields(console, fields)


def _print_cycle_check(title: str, summary: Summary, console: Console) -> None:
    print_heading(console, title, "of the mean dynamics")
    fields = format_cycle_check(summary["cycle_free"])
    if spectrum := summary["spectrum"]:
        fields["lowest eigenvalue of P"] = _format_value_or_bounds(spectrum, "lowest", "z.6f")
    print_fields(console, fields)


def _format_method(part: Summary) -> str:
    return part["method"] if part["solver"] == "none" else f"{part['method']}, by {part['solver']}"


def _format_complex(real: float, imaginary: float) -> str:
    return f"{real:z.6f}{imaginary:+.6f}i" if abs(imaginary) >= 5e-7 else f"{real:z.6f}"


def _format_value_or_bounds(spectrum: Summary, name: str, format_spec: str) -> str:
    if spectrum[name] is not None:
        return format(spectrum[name], format_spec)
    lower, upper = spectrum[f"{name}_range"]
    if lower == 0:
        return f"at most {format_upper_bound(upper)} (not resolved)"
    if upper == 1 and name == "lowest":
        return f"at least {format_lower_bound(lower)} (not resolved)"
    return f"between {format_lower_bound(lower)} and {format_upper_bound(upper)}"


def print_network(network: Summary, console: Console) -> None:
    """Print a stochastic network's parameters on one line."""
    unit_count = network["units"]
    state_count = f"{2**unit_count:,}" if unit_count < 31 else f"2^{unit_count}"
    console.print(
        f"{format_count(unit_count, 'unit')}, {state_count} states, "
        f"{network['response']} response, {network['update']} updates, "
        f"beta {_format_range(network['beta'])}, alpha {_format_range(network['alpha'])}"
    )


def _format_range(values: list[float]) -> str:
    return f"{values[0]:g}" if min(values) == max(values) else f"{min(values):g} to {max(values):g}"


def print_recurrence(title: str, summary: Summary, console: Console) -> None:
    class_count = summary["recurrence"]["count"]
    print_heading(console, title, f"{class_count:,}, each with its own stationary distribution")
    rows = []
    for recurrent_class in summary["recurrence"]["classes"]:
        most_probable = recurrent_class["likeliest"][:MAX_STATES_PER_CELL]
        row = {
            "states": "\n".join(entry["state"] for entry in most_probable),
            "probability": "\n".join(f"{entry['probability']:.6g}" for entry in most_probable),
            "size": f"{recurrent_class['size']:,}",
            "period": str(recurrent_class["period"]),
        }
        if recurrent_class["chance"] is not None:
            row["absorption probability"] = f"{recurrent_class['chance']:.6g}"
        rows.append(row)
    print_rows(console, rows, class_count)


def _print_observables(title: str, summary: Summary, console: Console) -> None:
    """Print the entropies, the mean overlaps and the correlations."""
    observables = summary["observables"]
    print_heading(console, title, "entropies in nats")
    fields = {
        name.replace("_", " "): _format_entropy(observables[name], observables[f"{name}_error"])
        for name in ENTROPY_NAMES
    }
    if observables["mean_overlaps"]:
        overlaps = [f"{overlap:z.6f}" for overlap in observables["mean_overlaps"]]
        overlaps = truncate_list(overlaps, _MAX_OVERLAPS, "more in --json")
        fields["mean overlaps"] = ", ".join(overlaps)
    print_fields(console, fields)

    if observables["correlation"] is None:
        print_heading(console, "Correlations", "too many to print; --out stores them")
        return
    names = [printable(name) for name in summary["network"]["names"]]
    is_matrix_printable = (
        len(names) <= _MAX_MATRIX_UNITS and max(map(len, names)) <= _MAX_MATRIX_NAME_LENGTH
    )
    decimals = int(np.clip(-math.log10(2 * observables["correlation_error"]), 1, 4))
    for lag, key in {0: "correlation", observables["lag"]: "lagged_correlation"}.items():
        matrix = np.array(observables[key])
        subtitle = f"row {format_count(lag, 'step')} after column" if lag else "at equal times"
        if is_matrix_printable:
            table = _tabulate_matrix(matrix, names, decimals)
        else:
            subtitle += "; the strongest, and all in --json"
            table = _tabulate_largest_entries(
                matrix if lag else np.triu(matrix, 1), names, decimals
            )
        print_heading(console, "Correlations", subtitle)
        print_indented(console, table)


def _format_entropy(value: float | None, error: float) -> str:
    """Return only the digits that are significant, given `error`."""
    if value is None:
        return "infinite: a possible transition has an impossible reverse"
    if error <= 1e-6 * value or not error:
        return f"{value:.6g}"
    if value <= error:
        return f"at most {format_upper_bound(value + error, 2)} (not resolved)"
    digits = math.floor(math.log10(value)) - math.floor(math.log10(error)) + 1
    return f"{value:.{min(digits, 6)}g} ± {format_upper_bound(error, 1)}"


def _tabulate_matrix(matrix: Any, names: list[str], decimals: int) -> Table:
    table = create_table("", padding=(0, 0, 0, 1))
    for name in names:
        table.add_column(name, justify="right")
    for name, row in zip(names, matrix, strict=True):
        table.add_row(name, *(f"{value: z.{decimals}f}" for value in row))
    return table


def _tabulate_largest_entries(matrix: Any, names: list[str], decimals: int) -> Table:
    table = create_table("row", "column", "correlation")
    order = np.argsort(-np.abs(matrix).round(9), axis=None, kind="stable")[:_MAX_PAIRS]
    for row, column in zip(*np.unravel_index(order, matrix.shape), strict=True):
        if matrix[row, column]:
            table.add_row(names[row], names[column], f"{matrix[row, column]: z.{decimals}f}")
    return table


_SECTIONS = {
    "stationary": ("Stationary distribution", _print_distribution),
    "recurrence": ("Recurrent classes", print_recurrence),
    "observables": ("Observables", _print_observables),
    "spectrum": ("Spectrum", _print_spectrum),
    "cycle_free": ("Cycles", _print_cycle_check),
}
