"""Templates: the slots in a user's file that differ from run to run, such as `{{ k }}` and `{{ k:.3f }}`."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from emulators.data.io.table import NUMBER, as_number, tidy
from emulators.errors import DataError, unknown

RunValues = Mapping[str, Any]
"""A run's value of each parameter, which is a number or a word, and its `member`."""

PLACEHOLDER = r"\{\{(?!\{)([^{}\r\n]*)\}\}"
_PARTS = re.compile(rf"(.*?)(?:\s*\*\s*({NUMBER}(?:[\s,]+{NUMBER})*))?(?:\s*:([^:()]+))?")


class Unmoved(float):
    """A run's value that leaves the user's own in place. Only a placeholder, which has none, takes the number."""


class Slot(NamedTuple):
    """A span of a file's text that each run fills in."""

    start: int
    end: int
    names: tuple[str, ...]
    """The parameters that it takes."""
    fill: Callable[[RunValues], str]


def template_slots(text: str, label: str, names: Collection[str], ignore: Sequence[str]) -> list[Slot]:
    """A slot for each placeholder. Those that match a pattern of `ignore` belong to another program, and stay."""
    slots = []
    line, counted_to = 1, 0
    for found in re.finditer(PLACEHOLDER, text):
        inside = tidy(found[1])
        parts = _PARTS.fullmatch(inside)
        name, standard, style = (inside, None, None) if inside in names or not parts else parts.groups()
        line += text.count("\n", counted_to, found.start())
        counted_to = found.start()
        if name in names or (name == "member" and not standard):
            slots.append(_slot(found, name, standard, style, f"Line {line} of {label}"))
        elif not any(fnmatchcase(inside, pattern) for pattern in ignore):
            raise DataError(
                f"Line {line} of {label} has {found[0]}. {unknown('parameter', name, [*names, 'member'])} "
                "If it is meant for another program, list it in `ignore`."
            )
    return slots


def filled(text: str, slots: Sequence[Slot], run: RunValues) -> str:
    """The text with a run's values in its `slots`, which are in order and do not overlap."""
    pieces, position = [], 0
    for slot in slots:
        pieces += [text[position : slot.start], slot.fill(run)]
        position = slot.end
    return "".join([*pieces, text[position:]])


def count_numbers(literal: str) -> int:
    """How many values a literal becomes: one, unless it is a placeholder such as `{{ k * 0.08, 0.04 }}`."""
    placeholder = re.fullmatch(PLACEHOLDER, literal)
    parts = placeholder and _PARTS.fullmatch(tidy(placeholder[1]))
    return len(re.findall(NUMBER, parts[2])) if parts and parts[2] else 1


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


def quoted(word: str, like: str = "'") -> str:
    """As a Fortran string, in the quotation marks of the one that it replaces."""
    mark = '"' if like.startswith('"') else "'"
    return mark + word.replace(mark, 2 * mark) + mark


def _slot(found: re.Match[str], name: str, standard: str | None, style: str | None, place: str) -> Slot:
    def shown(value: float, like: str = "0") -> str:
        if style in ("logical", "bool"):
            word = "true" if as_switch(name, value, place) else "false"
            return f".{word}." if style == "logical" else word
        if style and style.endswith("d"):
            return format(round(value), style)
        return format(value, style) if style else written(value, like)

    def fill(run: RunValues) -> str:
        try:
            if isinstance(run[name], str):
                if standard:
                    raise DataError(f"{place}: {name} is a word, so it cannot scale {standard}.")
                return format(run[name], style or "")
            if standard:
                return re.sub(NUMBER, lambda number: shown(run[name] * as_number(number[0]), number[0]), standard)
            return shown(run[name])
        except ValueError as error:
            raise DataError(f"{place}: {style!r} is not a format. Try .6f, .4e, d, logical or bool.") from error

    return Slot(*found.span(), (name,), fill)


def as_switch(name: str, value: float, place: str) -> bool:
    """A value from 0 to 1 is rounded, as in designs that draw their switches from that range."""
    if not 0 <= value <= 1:
        raise DataError(f"{place}: {name} is true or false, so it must lie from 0 to 1, but a run has {value:g}.")
    return value >= 0.5
