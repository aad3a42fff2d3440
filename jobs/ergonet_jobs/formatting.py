"""Formatting of counts, durations and memory sizes, for the terminal and the HTML report."""

_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60}


def format_count(count: int, noun: str) -> str:
    """Return text such as ``"1,200 points"``. The plural of `noun` must add an s."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_duration(seconds: float) -> str:
    """Return a duration to three significant digits, in a unit from milliseconds to days."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    if 0 < seconds < 1e-3:
        return "under 1 ms"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_bytes(byte_count: float) -> str:
    """Return a memory size to three significant digits, in MB or GB."""
    if 0 < byte_count < 1e6:
        return "under 1 MB"
    return f"{byte_count / 1e9:.3g} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.3g} MB"
