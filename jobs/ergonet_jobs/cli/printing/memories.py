"""The text output of ``ergonet memories``."""

from collections.abc import Collection

from rich.console import Console

from ...tasks import passage
from ...tasks.serialization import Summary
from .solve import MAX_STATES_PER_CELL, print_network, print_recurrence
from .terminal import (
    format_power_of_ten,
    format_upper_bound,
    print_fields,
    print_heading,
    print_rows,
    truncate_list,
)

_PROPERTY_LABELS = {
    "ergodic": "ergodic",
    "reversible": "detailed balance",
    "condition_six": "condition (6)",
}
# In the order of computation.
PRINTED_PARTS = (
    "network",
    *passage.PARTS,
    "patterns",
    "held",
    *_PROPERTY_LABELS,
    "attractors",
    "recurrence",
    "landscape",
    "retrieval",
)
_COMMITTOR_LABEL = "probability of target first"
_BETA_HEADERS = {"least_beta": "minimum beta", "sufficient_beta": "sufficient beta"}
_MAX_STATE_LENGTH = 24  # A longer state is printed only by its name, if it has one.


def print_memories_summary(
    summary: Summary, console: Console, parts: Collection[str] = PRINTED_PARTS
) -> None:
    errors = summary["provenance"]["refused"]
    for part in PRINTED_PARTS:
        if part not in parts:
            continue
        if part == "network":
            print_network(summary["network"], console)
        elif part in passage.PARTS:
            _print_passage_part(part, summary, console)
        elif part in _PROPERTY_LABELS:
            _print_property(part, summary, console)
        else:
            title, printer = _SECTIONS[part]
            if summary[part]:
                printer(title, summary, console)
            elif part in errors:
                print_heading(console, title, f"not computed: {errors[part]}")


def _print_passage_part(part: str, summary: Summary, console: Console) -> None:
    """Print one of `passage.PARTS`, preceded by the heading if it is the first."""
    result, errors = summary["journey"], summary["provenance"]["refused"]
    if result is None:
        return
    attempted_parts = [name for name in passage.PARTS if name in result or name in errors]
    if part not in attempted_parts:
        return
    fields = {}
    if part == attempted_parts[0]:
        print_heading(console, "From the start", result["start"])
        fields = {name: result[name] for name in ("target", "avoid") if result[name]}
    if part in errors:
        fields[part.replace("_", " ")] = f"not computed: {errors[part]}"
    elif part == "passage_time":
        fields["passage time"] = _format_passage_time(result)
    elif part == "committor":
        fields[_COMMITTOR_LABEL] = _format_probability(result["log10_committor"], 7)
    else:
        most_probable = result["later"]["likeliest"][:MAX_STATES_PER_CELL]
        lines = [f"{entry['state']} at {entry['probability']:.6g}" for entry in most_probable]
        fields[f"after {result['later']['time']:,.0f} steps"] = "\n".join(lines)
    print_fields(console, fields, label_width=len(_COMMITTOR_LABEL))


def _format_passage_time(result: Summary) -> str:
    if result["log10_passage_time"] is not None:
        return f"{format_power_of_ten(result['log10_passage_time'], 7)} steps"
    if result["passage_time"] is None:
        return "infinite: the target may never be reached"
    return "0 steps"


def _format_probability(log10_probability: float | None, digits: int) -> str:
    return "0" if log10_probability is None else format_power_of_ten(log10_probability, digits)


def _print_property(part: str, summary: Summary, console: Console) -> None:
    """Print one of `_PROPERTY_LABELS`, preceded by the heading if it is the first."""
    errors = summary["provenance"]["refused"]
    attempted_parts = [
        name for name in _PROPERTY_LABELS if summary[name] is not None or name in errors
    ]
    if part not in attempted_parts:
        return
    if part == attempted_parts[0]:
        print_heading(console, "Properties", "of the Markov chain")
    text = "yes" if summary[part] else "no"
    if part in errors:
        text = f"not computed: {errors[part]}"
    label_width = max(map(len, _PROPERTY_LABELS.values()))
    print_fields(console, {_PROPERTY_LABELS[part]: text}, label_width)


def _print_patterns(title: str, summary: Summary, console: Console) -> None:
    provenance = summary["provenance"]
    if message := provenance["refused"].get("least_beta"):
        subtitle = f"minimum beta not computed: {message}"
    else:
        subtitle = f"beta is for P(stay) = {provenance['options']['probability']!r}"
    print_heading(console, title, subtitle)
    rows = []
    for number, entry in enumerate(summary["patterns"], start=1):
        row = {"pattern": str(number)} | _format_transition_probabilities(entry)
        for key, header in _BETA_HEADERS.items():
            if key in entry:
                row[header] = "none" if entry[key] is None else format_upper_bound(entry[key], 6)
        rows.append(row)
    print_rows(console, rows)


def _print_almost_absorbing_states(title: str, summary: Summary, console: Console) -> None:
    states = summary["held"]
    criterion = f"with P(exit) below {states['epsilon']:g}" if states["epsilon"] else "absorbing"
    subtitle = f"{states['count']:,} {criterion}"
    if "stored" in states and states["count"]:
        subtitle += "; {stored} stored, {reversed} reversed, {spurious:,} spurious".format(**states)
    if outranking_count := states.get("outranking_stored"):
        subtitle += (
            f", of which {outranking_count:,}, marked *, are more stable than a stored pattern"
        )
    print_heading(console, title, subtitle)
    rows = []
    for entry in states["surest"]:
        row = {}
        if "name" not in entry or len(entry["state"]) <= _MAX_STATE_LENGTH:
            row["state"] = entry["state"]
        if "name" in entry:
            row["name"] = f"{entry['name']} *" if entry["outranks_stored"] else entry["name"]
        rows.append(row | _format_transition_probabilities(entry))
    print_rows(console, rows, states["count"])


def _format_transition_probabilities(entry: Summary) -> dict[str, str]:
    return {
        "P(stay)": f"{entry['holding']:.6g}",
        "P(exit)": _format_probability(entry["log10_leaving"], 3),
    }


def _print_attractors(title: str, summary: Summary, console: Console) -> None:
    attractors = summary["attractors"]
    is_deterministic = isinstance(attractors["largest"][0]["basin_size"], int)
    dynamics = "noiseless map" if is_deterministic else "noiseless chain, with expected basin sizes"
    print_heading(console, title, f"{attractors['count']:,} of the {dynamics}")
    rows = []
    for entry in attractors["largest"]:
        marker = f"and {entry['size'] - MAX_STATES_PER_CELL:,} more"
        row = {"states": "\n".join(truncate_list(entry["states"], MAX_STATES_PER_CELL, marker))}
        if "names" in entry:
            row["name"] = "\n".join(entry["names"][:MAX_STATES_PER_CELL])
        row["period"] = str(entry["period"])
        row["basin"] = format(entry["basin_size"], "d" if is_deterministic else ".9g")
        rows.append(row)
    print_rows(console, rows, attractors["count"])


def _print_landscape(title: str, summary: Summary, console: Console) -> None:
    landscape = summary["landscape"]
    sets = landscape["sets"]
    subtitle = f"{len(sets)}, with lifetimes in steps"
    if landscape["omitted"]:
        subtitle += f"; {landscape['omitted']:,} more attractors have no set"
    print_heading(console, title, subtitle)
    infinite_text = "no other set" if len(sets) == 1 else "above 1e+308"
    rows = []
    for number, (entry, rates) in enumerate(zip(sets, landscape["rates"], strict=True), start=1):
        lifetime = entry["lifetime"]
        row = {
            "set": str(number),
            "name": entry["name"],
            "weight": f"{entry['weight']:.6g}",
            "lifetime": infinite_text if lifetime is None else f"{lifetime:.6g}",
            "next": _format_next_set(rates),
        }
        rows.append(row)
    print_rows(console, rows)


def _format_next_set(rates: list[float]) -> str:
    """Return the number of the most probable next set, and its probability."""
    if not any(rates):
        return ""
    rounded_rates = [float(f"{rate:.6g}") for rate in rates]  # Rounding errors must not break ties.
    index = rounded_rates.index(max(rounded_rates))
    return f"{index + 1} ({rates[index] / sum(rates):.0%})"


def _print_retrieval(title: str, summary: Summary, console: Console) -> None:
    retrieval = summary["retrieval"]
    subtitle = "the probability of reaching each pattern before any other attractor"
    print_heading(console, title, subtitle)
    rows = []
    for flip_count, *probabilities in zip(retrieval["flips"], *retrieval["chances"], strict=True):
        row = {"flips": str(flip_count)}
        for number, probability in enumerate(probabilities, start=1):
            row[f"pattern {number}"] = f"{probability:.6g}"
        rows.append(row)
    print_rows(console, rows)


_SECTIONS = {
    "patterns": ("Stored patterns", _print_patterns),
    "held": ("Almost absorbing states", _print_almost_absorbing_states),
    "attractors": ("Attractors", _print_attractors),
    "recurrence": ("Recurrent classes", print_recurrence),
    "landscape": ("Metastable sets", _print_landscape),
    "retrieval": ("Retrieval", _print_retrieval),
}
