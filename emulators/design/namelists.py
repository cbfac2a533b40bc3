"""Finding parameters in Fortran namelists, so that their values change and every other character stays."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from emulators.data.io.table import NUMBER, as_number
from emulators.design.templates import PLACEHOLDER, RunValues, Slot, as_switch, written
from emulators.errors import DataError, listing, warn

_GROUP = re.compile(r"(?:^|(?<=[\r/\ufeff]))[ \t]*[&$](?!end\b)([a-z]\w*)", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(
    rf"""(?P<skip>\s+|[!#][^\r\n]*)
    |(?P<end>/|[&$]end\b|\$(?!\w))
    |(?P<comma>,)
    |(?P<target>[a-z]\w*(?:\s*\([-+\d\s:,]*\)|\s*%\s*[a-z]\w*)*)\s*=
    |(?:(?P<count>\d+)\*)?(?P<value>'(?:[^']|'')*'|"(?:[^"]|"")*"|\([^()]*\)|{PLACEHOLDER}|[^\s,/!&$='"*]+)
    |(?P<nulls>\d+)\*""",
    re.IGNORECASE | re.VERBOSE,
)
_LOGICAL = re.compile(r"\.?(t|f|true|false)\.?", re.IGNORECASE)
_NAME = re.compile(r"(?:(\w+)\.)?(.*?)(?:\(([^()]*)\))?")


class _Value(NamedTuple):
    """A literal, which stands for several elements if it has a repeat count."""

    file: str
    group: str
    variable: str
    span: tuple[int, int]
    literal: str
    elements: range
    """Their indices, counted in Fortran's order."""
    subscript: str
    """One with several dimensions. Without the array's shape, it can only be matched as it is written."""


def namelist_slots(
    texts: Mapping[str, str], names: Sequence[str], multipliers: Collection[str], suspects: Collection[str]
) -> tuple[dict[str, list[Slot]], list[str]]:
    """Each file's slots for the parameters that it has, and the names of all the files' variables.

    A parameter is `variable`, `variable(3)` or `variable(1:5)`, after `group.` if several groups have it.
    `suspects` have a default of 1, so they are probably multipliers if the namelist has another value.
    """
    variables: dict[str, list[_Value]] = {}
    for value in (value for file, text in texts.items() for value in _values(file, text)):
        if "{{" not in value.literal:
            variables.setdefault(value.variable, []).append(value)
    setters: dict[_Value, dict[str, range]] = {}
    for name in names:
        for value, elements in _chosen(name, variables, name in multipliers).items():
            setters.setdefault(value, {})[name] = elements
    unlike_one = (v for v in setters if re.fullmatch(NUMBER, v.literal) and as_number(v.literal) != 1)
    if odd := dict.fromkeys(name for value in unlike_one for name in setters[value] if name in suspects):
        warn(
            f"The default of {listing(odd)} is 1, but the namelist has another value, which each run replaces. "
            "To scale that value instead, mark them as multipliers."
        )
    slots: dict[str, list[Slot]] = {file: [] for file in texts}
    for value, own in setters.items():
        slots[value.file].append(_slot(value, own, multipliers))
    return slots, list(variables)


def _values(file: str, text: str) -> Iterator[_Value]:
    position = 0
    while group := _GROUP.search(text, position):
        position = group.end()
        variable = subscript = ""
        index = stride = 1
        expected = False
        while (token := _TOKEN.match(text, position)) and not token["end"]:
            if token["target"]:
                _, variable, subscript = _split(token["target"])
                bounds = [] if "," in subscript else [int(n) if _is_whole(n) else 1 for n in subscript.split(":")]
                index = bounds[0] if bounds else 1
                stride = bounds[2] if len(bounds) > 2 and bounds[2] else 1
                expected = True
            elif token["comma"]:
                if expected:  # Two commas pass over an element.
                    index += stride
                expected = True
            elif not token["skip"]:
                if not variable:
                    break
                elements = range(index, index + stride * int(token["count"] or token["nulls"] or 1), stride)
                if token["value"]:
                    several = subscript if "," in subscript else ""
                    yield _Value(file, group[1].lower(), variable, token.span(), token["value"], elements, several)
                index, expected = elements.stop, False
            position = token.end()
        if not (token and token["end"]):
            line, rest = len(text[: position + 1].splitlines()), text[position:].split(maxsplit=1)
            fault = f"line {line} has {rest[0][:30]!r}" if rest and rest[0][0] != "&" else "it does not end with /"
            raise DataError(f"Cannot read the group &{group[1]} of {file}: {fault}.")
        position = token.end()


def _is_whole(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d+", text) is not None


def _split(name: str) -> tuple[str, str, str]:
    """The group, variable and subscript. Fortran ignores case and spaces."""
    parts = _NAME.fullmatch("".join(name.lower().split()))
    assert parts
    return parts[1] or "", parts[2], parts[3] or ""


def _chosen(name: str, variables: Mapping[str, list[_Value]], multiplies: bool) -> dict[_Value, range]:
    """The values that a parameter sets, and which of their elements."""
    group, variable, subscript = _split(name)
    values = [value for value in variables.get(variable, []) if group in ("", value.group)]
    if not values:
        return {}
    if len(places := {f"&{value.group} of {value.file}": value.group for value in values}) > 1:
        mend = f"Call the parameter {values[0].group}.{variable}, or the like."
        mend = mend if len(set(places.values())) > 1 else "Give only one of these files as a namelist."
        raise DataError(f"{variable} is in {' and '.join(places)}. {mend}")
    chosen = _subscripted(name, subscript, values) if subscript else {value: value.elements for value in values}
    literals = [value.literal for value in chosen]
    if odd := [literal for literal in literals if not (re.fullmatch(NUMBER, literal) or _LOGICAL.fullmatch(literal))]:
        raise DataError(f"{variable} in {values[0].file} is {odd[0]}, which is not a number, true or false.")
    numbers = {as_number(literal) for literal in literals if not _LOGICAL.fullmatch(literal)}
    if multiplies and numbers == {0}:
        raise DataError(f"{name} is 0 in {values[0].file}, so a multiplier would not change it. Give it bounds.")
    if not multiplies and len(numbers) > 1:
        raise DataError(
            f"{name} has several values in {values[0].file} ({listing(literals, 4)}), and one number would replace "
            f"them all. Make it a multiplier, or name one element, as in {variable}(1)."
        )
    return chosen


def _subscripted(name: str, subscript: str, values: list[_Value]) -> dict[_Value, range]:
    first, colon, last = subscript.partition(":")
    last = last if colon else first
    if _is_whole(first) and _is_whole(last):
        wanted = range(int(first), int(last) + 1)
        given = {i for value in values if not value.subscript for i in value.elements}
        if wanted and all(i in given for i in wanted):
            return {value: wanted for value in values if any(i in wanted for i in value.elements)}
    elif chosen := {value: value.elements for value in values if value.subscript == subscript}:
        return chosen
    count = sum(len(value.elements) for value in values)
    raise DataError(f"{values[0].file} gives {values[0].variable} {count} values, and {name} is not among them.")


def _slot(value: _Value, setters: Mapping[str, range], multipliers: Collection[str]) -> Slot:
    """A repeat count is split where only some of its elements change."""
    owners = (tuple(name for name, elements in setters.items() if i in elements) for i in value.elements)
    stretches = [(names, len(list(same))) for names, same in itertools.groupby(owners)]
    logical = _LOGICAL.fullmatch(value.literal)
    for names, _ in stretches:
        if len(names) > 1 and (logical or any(name not in multipliers for name in names)):
            raise DataError(f"{' and '.join(names)} set the same value in {value.file}. Only multipliers can.")

    def literal(names: tuple[str, ...], run: RunValues) -> str:
        if not names:
            return value.literal
        if logical:
            on = as_switch(names[0], run[names[0]], value.file)
            return value.literal if on == (logical[1][0] in "tT") else ".true." if on else ".false."
        standard = as_number(value.literal) if names[0] in multipliers else 1.0
        return written(standard * math.prod(run[name] for name in names), value.literal)

    def fill(run: RunValues) -> str:
        return ", ".join((f"{count}*" if count > 1 else "") + literal(names, run) for names, count in stretches)

    return Slot(*value.span, tuple(setters), fill)
