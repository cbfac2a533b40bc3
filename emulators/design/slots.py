"""The places in a user's file that differ from run to run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eEdD][-+]?\d+)?"
Run = Mapping[str, Any]
"""A run's value of each parameter, and its `member`."""


class Slot(NamedTuple):
    start: int
    end: int
    names: tuple[str, ...]
    """The parameters that it takes."""
    fill: Callable[[Run], str]


def filled(text: str, slots: Sequence[Slot], run: Run) -> str:
    """`slots` are in order, and do not overlap."""
    pieces, position = [], 0
    for slot in slots:
        pieces += [text[position : slot.start], slot.fill(run)]
        position = slot.end
    return "".join([*pieces, text[position:]])


def as_number(literal: str) -> float:
    return float(literal.lower().replace("d", "e"))


def written(value: float, like: str = "0") -> str:
    """Every digit of `value`, in the style of the number that it replaces: whole, or with Fortran's d exponent."""
    if value.is_integer() and abs(value) < 1e15 and like.lstrip("+-").isdigit():
        return str(int(value))
    if value == as_number(like):
        return like
    digits, _, exponent = repr(value).partition("e")
    digits += "" if "." in digits else ".0"
    letter = next((letter for letter in "dD" if letter in like), "e" if exponent else "")
    return f"{digits}{letter}{exponent or '0'}" if letter else digits
