"""Axes, colours and text formatting that all plots share."""

import math
from typing import Any

from ..errors import InputError
from ..text import printable

PRIMARY_COLOR, ACCENT_COLOR, MUTED_COLOR = "#1f4e79", "#d95f02", "#b0b0b0"
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for user-supplied text
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def prepare_axes(
    result: Any, expected_type: type, ax: Any, figure_size: tuple[float, float] = (5.6, 4.8)
) -> Any:
    """Check the type of `result`, and return `ax`, or new pyplot axes if `ax` is None."""
    if not isinstance(result, expected_type):
        raise InputError(
            f"expected an ergonet.{expected_type.__name__}, not {type(result).__name__}"
        )
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=figure_size, layout="constrained")[1]


def finish_axes(ax: Any, title: str, subtitle: str, *, has_frame: bool = False) -> Any:
    """Add the titles and return `ax`. Unless `has_frame`, hide its top and right spines."""
    if not has_frame:
        ax.spines[["top", "right"]].set_visible(False)
    ax.set_title(title, loc="left", pad=18 + 10 * subtitle.count("\n"), fontweight="bold")
    position = {"xycoords": "axes fraction", "textcoords": "offset points", "xytext": (0, 4)}
    ax.annotate(subtitle, (0, 1), fontsize="small", color="0.35", **position, **PLAIN_TEXT)
    return ax


def format_label(text: str, max_length: int = 24) -> str:
    """Escape the control characters in `text`, and elide its middle to fit `max_length`."""
    text = printable(text)
    if not text.strip("+-"):  # in a state, a hyphen is hard to distinguish from a space
        text = text.replace("-", "−")
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def format_number(value: float, digits: int = 2) -> str:
    """Format a non-negative `value` with this many significant `digits`."""
    if value == 0:
        return "0"
    return "∞" if value == math.inf else format_power_of_ten(math.log10(value), digits)


def format_power_of_ten(exponent: float, digits: int = 2) -> str:
    """Format 10^`exponent` like `format_number`, even outside the range of doubles."""
    if -3 <= exponent < 4:
        rounded = float(f"{10**exponent:.{digits}g}")
        return f"{rounded:g}"
    mantissa, carry = f"{10 ** (exponent % 1):.{digits - 1}e}".split("e")
    power = "10" + str(math.floor(exponent) + int(carry)).translate(_SUPERSCRIPTS)
    return power if float(mantissa) == 1 else f"{mantissa}×{power}"
