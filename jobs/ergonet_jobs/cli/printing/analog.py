"""The text output of ``ergonet cycle-free`` and ``ergonet simulate``."""

from rich.console import Console

from ergonet import printable

from ...formatting import format_count
from ...tasks.serialization import Summary
from ...tasks.states import format_state
from .terminal import (
    format_lower_bound,
    format_upper_bound,
    print_fields,
    print_heading,
    truncate_list,
)

_MAX_VALUES_PER_STATE = 6
_MAX_STATES_PER_ORBIT = 8
_MAX_SIGNS = 200
_TOO_LONG_MESSAGE = "too long to print; --out stores it"


def print_cycle_free_summary(summary: Summary, console: Console) -> None:
    check, update = summary["cycle_free"], summary["provenance"]["options"]["update"]
    console.print(_format_network(summary))
    solver = "" if check["solver"] == "none" else f", by {check['solver']}"
    print_heading(console, "Cycles", f"{printable(update)} updates{solver}")
    fields = format_cycle_check(check)
    if check["corollary"] is not None:
        fields |= {
            "lowest eigenvalue of W": f"{check['lowest_weight_eigenvalue']:z.10g}",
            "Corollary 1": "holds" if check["corollary"] else "does not hold",
            "sequential updates": "cycle-free" if check["sequential"] else "the condition fails",
            "sign units": "cycle-free" if check["sign_units"] else "the condition is not met",
        }
    if check["period"]:
        fields["witness"] = _format_orbit(check["witness"])
    print_fields(console, fields)


def format_cycle_check(check: Summary) -> dict[str, str]:
    """Return the verdict and the main values of a cycle-free check, by label."""
    if check["verdict"] == "not applicable":
        return {"verdict": f"the condition does not apply, as {printable(check['reason'])}"}
    fields = {"verdict": f"{check['verdict']}: {check['reason']}"}
    if check["lowest_eigenvalue"] is None:
        fields["lowest diagonal entry of Q"] = f"{check['lowest_diagonal']:z.6g}"
    else:
        error = format_upper_bound(check["error"], 1)
        fields["lowest eigenvalue of Q"] = f"{check['lowest_eigenvalue']:z.6g} ± {error}"
    # On the boundary, α = 1 itself does not meet the condition.
    is_any_alpha_safe = check["max_alpha"] == 1 and check["verdict"] == "cycle-free"
    fields["safe alpha"] = "any" if is_any_alpha_safe else _format_limit(check["max_alpha"])
    fields["safe gain"] = "any" if check["max_gain"] is None else _format_limit(check["max_gain"])
    return fields


def print_simulate_summary(summary: Summary, console: Console) -> None:
    console.print(_format_network(summary))
    printers = {
        "simulation": _print_simulation,
        "stability": _print_stability,
        "scan": _print_scan,
        "annealing": _print_annealing,
    }
    for part, printer in printers.items():
        if summary[part]:
            printer(summary[part], console)


def _print_simulation(simulation: Summary, console: Console) -> None:
    outcomes, orbits = simulation["outcomes"], simulation["orbits"]
    starts = format_count(sum(outcomes.values()), "start")
    subtitle = f"{simulation['update']}; {starts}, up to {simulation['most_steps']:,} steps"
    print_heading(console, "Simulation", subtitle)
    print_fields(console, {name: format_count(count, "start") for name, count in outcomes.items()})
    if not orbits:
        return
    subtitle = f"the {len(orbits)} most frequent of {simulation['distinct_orbits']:,}"
    print_heading(console, "Orbits", subtitle)
    fields = {}
    for number, orbit in enumerate(orbits, start=1):
        energy = "" if orbit["energy"] is None else f", energy {orbit['energy']:z.8g}"
        text = f"{format_count(orbit['starts'], 'start')}{energy}\n{_format_orbit(orbit['states'])}"
        fields[f"{number}. {_format_outcome(orbit['period'])}"] = text
    print_fields(console, fields)


def _print_stability(stability: Summary, console: Console) -> None:
    subtitle = f"of the most frequent fixed point, by {stability['solver']}"
    print_heading(console, "Stability", subtitle)
    fields = {
        "parallel map": f"{stability['in_map']}: spectral radius {stability['map_radius']:.6g}",
        "flow": f"{stability['in_flow']}: largest real part {stability['flow_rate']:z.6g}",
    }
    print_fields(console, fields)


def _print_scan(scan: Summary, console: Console) -> None:
    if scan["max_alpha"] is None:
        subtitle = "the weights are not symmetric"
    else:
        subtitle = f"cycle-free {_format_limit(scan['max_alpha'])}"
    print_heading(console, "Scan of alpha", subtitle)
    fields = {}
    for alpha_range in scan["ranges"]:
        first, last = f"{alpha_range['first']:.6g}", f"{alpha_range['last']:.6g}"
        label = first if first == last else f"{first} to {last}"
        fields[label] = ", ".join(map(_format_outcome, alpha_range["periods"]))
    print_fields(console, fields)


def _print_annealing(annealing: Summary, console: Console) -> None:
    subtitle = f"the best state found, not necessarily optimal; by {annealing['solver']}"
    print_heading(console, "Annealing", subtitle)
    is_cut = annealing["cut"] is not None
    fields = {"cut": f"{annealing['cut']:z.12g}"} if is_cut else {}
    fields["energy"] = f"{annealing['best_energy']:z.12g}"
    for name in ("gains", "alphas"):
        if values := annealing[name]:
            fields[name] = f"{values[0]:.4g} to {values[-1]:.4g}, in {len(values)} stages"
    matrix_name = "−W" if is_cut else "W"
    fields[f"lowest eigenvalue of {matrix_name}"] = f"{annealing['lowest_weight_eigenvalue']:z.4g}"
    if annealing["best"] and len(annealing["best"]) <= _MAX_SIGNS:
        fields["state"] = format_state(annealing["best"])
    else:
        fields["state"] = _TOO_LONG_MESSAGE
    print_fields(console, fields)


def _format_network(summary: Summary) -> str:
    options = summary["provenance"]["options"]
    items = [
        format_count(summary["network"]["units"], "unit"),
        f"{options.get('activation', 'tanh')} activation",
    ]
    for name in ("gain", "alpha", "bias"):
        if name in options:
            value = options[name]
            items.append(f"{name} {value:g}" if isinstance(value, float) else f"{name} per unit")
    if options["symmetrize"]:
        items.append("symmetrized")
    return printable(", ".join(items))


def _format_orbit(states: list[list[float]] | None) -> str:
    """Return the first values of each state, one state per line."""
    if states is None:
        return _TOO_LONG_MESSAGE
    lines = []
    for state in states[: _MAX_STATES_PER_ORBIT + 1]:
        values = [f"{value:z.6f}" for value in state[: _MAX_VALUES_PER_STATE + 1]]
        lines.append(" ".join(truncate_list(values, _MAX_VALUES_PER_STATE)))
    return "\n".join(truncate_list(lines, _MAX_STATES_PER_ORBIT))


def _format_outcome(period: int) -> str:
    """Return the same text as `Simulation.outcomes`."""
    return {0: "did not settle", 1: "fixed point"}.get(period, f"{period}-cycle")


def _format_limit(limit: float) -> str:
    return f"below {format_lower_bound(limit, 6)}"
