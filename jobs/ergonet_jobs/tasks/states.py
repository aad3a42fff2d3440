"""Parsing of states and state sets, as written on the command line and in job files."""

import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import ergonet as en

_TERM_REGEX = re.compile(
    r"(?:(within|exactly) *(\d{1,9}|\d{1,3}(?:\.\d{1,9})? *%) *(?:of|from) *)?(.*)", re.DOTALL
)
_PATTERN_REGEX = re.compile(r"(-|−|reversed)? *pattern *([1-9]\d{0,8})")
STATE_SET_SYNTAX = (
    "+-+, 101, pattern 1, reversed pattern 1, within 2 (or 25%) of ... or exactly 2 from ..."
)


class _Term(NamedTuple):
    """One comma-separated term of a state set: a state, a Hamming ball or a Hamming sphere."""

    relation: str | None  # "within", "exactly", or None for a single state
    distance: Decimal
    is_percentage: bool
    center: str


def normalize_state_set(text: Any) -> str:
    """Return the canonical form of a state set, or raise `InputError` for invalid syntax.

    `text` has comma-separated terms in `STATE_SET_SYNTAX`, or is one state as a list of ±1 or 0/1.
    """
    if isinstance(text, list) and _is_state_vector(text):
        return format_state(text)
    if not isinstance(text, str):
        raise en.InputError(f"{text!r:.60} names no state; write, in quotes, {STATE_SET_SYNTAX}")
    return ", ".join(map(_format_term, _parse_terms(text)))


StateSet = Annotated[Any, normalize_state_set]


def parse_state_set(text: str, unit_count: int, patterns: Any = None) -> list[Any]:
    """Return a state set as a list of Hamming balls and spheres."""
    shells = []
    for term in _parse_terms(text):
        radius = term.distance * unit_count / 100 if term.is_percentage else term.distance
        if term.relation == "exactly" and radius % 1:
            raise en.InputError(f"{term.distance:f}% of {unit_count} units is not an integer")
        create_shell = en.sphere if term.relation == "exactly" else en.ball
        shell = create_shell(parse_state(term.center, unit_count, patterns), int(radius))
        check_flip_count(shell.min_distance, unit_count)
        shells.append(shell)
    return shells


def parse_state(text: str, unit_count: int, patterns: Any = None) -> str:
    """Return a state such as ``"101"`` or ``"-pattern 2"`` as a string of + and - signs."""
    text = text.strip().lower()
    if match := _PATTERN_REGEX.fullmatch(text):
        is_reversed, number = bool(match[1]), int(match[2])
        pattern_count = 0 if patterns is None else len(patterns)
        if number > pattern_count:
            raise en.InputError(f"there is no pattern {number} among the {pattern_count} given")
        state = format_state(patterns[number - 1])
        return reverse_state(state) if is_reversed else state
    if not re.fullmatch(r"[-+−]+|[01]+", text):
        raise en.InputError(f"{text!r:.60} names no state; write {STATE_SET_SYNTAX}")
    if len(text) != unit_count:
        raise en.InputError(f"{text:.60} has {len(text)} units, but the network has {unit_count}")
    return text.translate(str.maketrans("10−", "+--"))


def format_state(values: Iterable[float]) -> str:
    return "".join("+" if value > 0 else "-" for value in values)


def reverse_state(state: str) -> str:
    """Flip every unit of `state`, a string of + and - signs."""
    return state.translate(str.maketrans("+-", "-+"))


def check_flip_count(flip_count: int, unit_count: int) -> None:
    """Raise `InputError` unless 0 ≤ `flip_count` ≤ `unit_count`."""
    if not 0 <= flip_count <= unit_count:
        raise en.InputError(f"{flip_count} units cannot be flipped among {unit_count}")


def _is_state_vector(values: list[Any]) -> bool:
    is_spin_vector = all(value in (-1, 1) for value in values)
    is_bit_vector = all(value in (0, 1) for value in values)
    return bool(values) and (is_spin_vector or is_bit_vector)


def _parse_terms(text: str) -> Iterator[_Term]:
    for term_text in text.lower().split(","):
        match = _TERM_REGEX.fullmatch(term_text.strip())
        assert match is not None  # The last group matches any text.
        relation, distance, center = match.groups()
        number, percent_sign, _ = (distance or "0").partition("%")
        yield _Term(relation, Decimal(number).normalize(), bool(percent_sign), center)


def _format_term(term: _Term) -> str:
    if match := _PATTERN_REGEX.fullmatch(term.center):
        center = f"reversed pattern {match[2]}" if match[1] else f"pattern {match[2]}"
    else:
        center = parse_state(term.center, len(term.center))
    if term.relation is None:
        return center
    percent_sign = "%" if term.is_percentage else ""
    preposition = "from" if term.relation == "exactly" else "of"
    return f"{term.relation} {term.distance:f}{percent_sign} {preposition} {center}"
