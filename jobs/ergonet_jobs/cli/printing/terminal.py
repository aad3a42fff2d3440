"""The console, tables and number formats. User text is never interpreted as markup."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table

import ergonet as en

_LEFT_ALIGNED_COLUMNS = ("state", "states", "name")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output instead of exiting, since results may remain to be saved."""
        with suppress(SystemExit):
            super().on_broken_pipe()


def create_console() -> Console:
    """Return a console on standard output that prints all text literally."""
    # A rank's stdout appears to be a terminal even if the launcher's is redirected to a file.
    force_terminal = False if en.launched_size() else None
    return _Console(markup=False, emoji=False, highlight=False, force_terminal=force_terminal)


def create_table(*headers: str, **settings: Any) -> Table:
    """Return an empty table without borders."""
    return Table(*headers, box=None, pad_edge=False, header_style="dim", **settings)


def print_heading(console: Console, title: str, subtitle: str) -> None:
    console.print()
    console.print(title, style="bold", end="")
    console.print(f"  ({subtitle})", soft_wrap=True)


def print_indented(console: Console, content: RenderableType) -> None:
    console.print(Padding(content, (0, 2), expand=False))


def print_fields(console: Console, fields: dict[str, str], label_width: int | None = None) -> None:
    """Print one labelled value per line. `label_width` aligns the output of several calls."""
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True, min_width=label_width)
    table.add_column(overflow="fold")
    for label, value in fields.items():
        table.add_row(label, value)
    print_indented(console, table)


def print_rows(console: Console, rows: list[dict[str, str]], total_count: int = 0) -> None:
    """Print `rows`, keyed by column header, and how many of `total_count` ``--top`` omitted."""
    if not rows:
        return
    table = create_table()
    for header in rows[0]:
        is_text = header in _LEFT_ALIGNED_COLUMNS
        table.add_column(header, overflow="fold", justify="left" if is_text else "right")
    for row in rows:
        table.add_row(*row.values())
    print_indented(console, table)
    if total_count > len(rows):
        console.print(f"  and {total_count - len(rows):,} more; see --top", style="dim")


def truncate_list(items: Sequence[str], max_count: int, marker: str = "…") -> list[str]:
    """Return the first `max_count` items, followed by `marker` if any are omitted."""
    return [*items[:max_count], marker] if len(items) > max_count else list(items)


def format_upper_bound(bound: float, digits: int = 3) -> str:
    """Round `bound` up to `digits` significant digits, so that it still holds."""
    return _format_rounded(bound, digits, ROUND_CEILING)


def format_lower_bound(bound: float, digits: int = 3) -> str:
    """Round `bound` down to `digits` significant digits, so that it still holds."""
    return _format_rounded(bound, digits, ROUND_FLOOR)


def _format_rounded(value: float, digits: int, rounding: str) -> str:
    return f"{float(Context(digits, rounding).create_decimal_from_float(float(value))):g}"


def format_power_of_ten(exponent: float, digits: int) -> str:
    """Return 10^`exponent`, which may be outside the range of a double."""
    if abs(exponent) < 300:
        return f"{10**exponent:.{digits}g}"
    if abs(exponent) < 1e8:
        context = Context(digits, Emin=-(10**9), Emax=10**9)
        return f"{context.power(10, Decimal(exponent)):g}"
    return f"10^{exponent:.6g}"
