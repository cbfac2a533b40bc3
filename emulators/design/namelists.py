"""Setting parameters in Fortran namelists, so that their values change and every other character stays."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from emulators.data.io.table import NUMBER, as_number
from emulators.design.namelist_elements import LOGICAL, Item, Selection, ValueLookup
from emulators.design.namelist_syntax import Assignment, Designator, Value, assignments
from emulators.design.templates import RunValues, Slot, Unmoved, as_switch, quoted, written
from emulators.errors import DataError, listing, warn


def namelist_slots(
    texts: Mapping[str, str],
    names: Sequence[str],
    multipliers: Collection[str],
    suspects: Collection[str],
    words: Collection[str],
) -> tuple[dict[str, list[Slot]], list[str]]:
    """Each file's slots for the parameters that it has, and the names of all the files' variables.

    A parameter is a designator, such as `k`, `depth(1:3)` or `pft(2)%lai`, after `group.` if several groups have it.
    `suspects` have a default of 1, so they are probably multipliers if the namelist has another value. `words` are the
    parameters whose values are not numbers.
    """
    given = [assignment for file, text in texts.items() for assignment in assignments(file, text)]
    setters: dict[Value, dict[str, set[int]]] = {}
    for name, items in located(given, names, multipliers, words).items():
        if name in words and len(literals := {value.literal for value, _ in items}) > 1:
            raise DataError(f"{name} has several values ({listing(sorted(literals), 4)}). Name one, as in a(1).")
        for value, offset in items:
            setters.setdefault(value, {}).setdefault(name, set()).add(offset)
    unlike_one = (v for v in sorted(setters) if re.fullmatch(NUMBER, v.literal) and as_number(v.literal) != 1)
    if odd := dict.fromkeys(name for value in unlike_one for name in setters[value] if name in suspects):
        warn(
            f"The default of {listing(odd)} is 1, but the namelist has another value, which each run replaces. "
            "To scale that value instead, mark them as multipliers."
        )
    slots: dict[str, list[Slot]] = {file: [] for file in texts}
    for value, own in setters.items():
        slots[value.file].append(_slot(value, own, multipliers))
    return slots, list(dict.fromkeys("%".join(assignment.designator.path) for assignment in given))


def located(
    given: list[Assignment], names: Sequence[str], multipliers: Collection[str], words: Collection[str]
) -> dict[str, set[Item]]:
    """The values that each parameter sets, for those that the assignments have."""
    designators = {name: found for name in names if (found := _designator(name))}
    lookups = {name: _lookup(name, wanted, given, list(designators.values())) for name, wanted in designators.items()}
    return {
        name: _chosen(lookup, "word" if name in words else "multiplier" if name in multipliers else "value")
        for name, lookup in lookups.items()
        if lookup
    }


def _designator(name: str) -> Designator | None:
    """What a parameter names in a namelist. The freed input `knl_io[pft=2]` is `knl_io(2)`."""
    return Designator.of(re.sub(r"\[[^=,\]]+=\s*(\d+)\s*\]$", r"(\1)", name.split(".", 1)[-1]))


def appended(text: str, fills: Mapping[str, Callable[[RunValues], str]]) -> Slot:
    """A slot at the end of a `user_nl_clm`, with a line for each variable that it does not yet list."""
    newline = "\r\n" if "\r\n" in text else "\n"
    start = newline if text and not text.endswith("\n") else ""

    def fill(run: RunValues) -> str:
        moved = [name for name in fills if not isinstance(run.get(name), Unmoved)]
        return start + "".join(f"{name} = {fills[name](run)}{newline}" for name in moved)

    return Slot(len(text), len(text), tuple(fills), fill)


def new_literal(name: str, run: RunValues) -> str:
    """A value where no old one shows its type. A word is a string, unless it is a number, `.true.` or `.false.`."""
    if not isinstance(value := run[name], str):
        return written(value)
    return value if re.fullmatch(rf"{NUMBER}|\.(true|false)\.", value, re.IGNORECASE) else quoted(value)


def _lookup(name: str, wanted: Designator, given: list[Assignment], named: list[Designator]) -> ValueLookup | None:
    """In the one group that gives the parameter's variable a value, if any does."""
    group = name.rpartition(".")[0].strip().lower()
    places = {
        (assignment.group, assignment.file): None
        for assignment in given
        if assignment.designator.path == wanted.path and group in ("", assignment.group)
        if not all(value.is_placeholder for value in assignment.values)
    }
    if len(places) > 1:
        groups = [group for group, _ in places]
        mend = f"Call the parameter {groups[0]}.{name}, or the like."
        mend = mend if len(set(groups)) > 1 else "Give only one of these files as a namelist."
        where = " and ".join(f"&{group} of {file}" for group, file in places)
        raise DataError(f"{'%'.join(wanted.path)} is in {where}. {mend}")
    own = [
        assignment
        for assignment in given
        if (assignment.group, assignment.file) in places and assignment.designator.path[0] == wanted.path[0]
    ]
    return (
        ValueLookup(name, wanted, own, [other for other in named if other.path[0] == wanted.path[0]]) if own else None
    )


def _chosen(lookup: ValueLookup, kind: str) -> set[Item]:
    """The values that a parameter sets.

    `a(1) = 1., 2.` either fills the components of `a(1)` or runs on into `a(2)`, so both readings are tried.
    """
    name, lists = lookup.name, lookup.ambiguous()
    running_on = _checked(name, lookup.select(), kind)
    if not lists:
        return running_on.items
    try:
        filling = _checked(name, replace(lookup, runs_on=False).select(), kind)
    except DataError:
        filling = None
    if filling and filling.effective == running_on.effective:
        return filling.items & running_on.items
    touched = {value for value, _ in running_on.effective | (filling.effective if filling else set())}
    culprit = next((assignment for assignment in lists if touched & {*assignment.values}), None)
    if not (culprit or filling):
        return running_on.items
    culprit = culprit or lists[0]
    place = f"The values after `{culprit.target} =` in {culprit.file}"
    mend = "Give a range there, as in a(1:3) = 1., 2., 3., or each component by name, as in a(1)%b = 1."
    if filling or any(_starts_within(*pair) for pair in itertools.permutations(lists, 2)):
        raise DataError(
            f"{place} may be the components of that element, or run on into the next elements. Only the declaration "
            f"says which, so {name} could mean either. {mend}"
        )
    warn(f"{place} are taken to run on into the next elements, as they do unless it has a derived type. {mend}")
    return running_on.items


def _starts_within(first: Assignment, second: Assignment) -> bool:
    """Lists that would overwrite one another if they ran on are more likely the rows of a table of records."""
    (*parents, (start, *rest)), (*others, (other, *other_rest)) = (a.designator.subscripts for a in (first, second))
    assert isinstance(start, int) and isinstance(other, int)
    return (parents, rest) == (others, other_rest) and start < other < start + first.length


def _checked(name: str, selection: Selection, kind: str) -> Selection:
    """Without the placeholders, and only if the parameter can set the rest."""
    effective = {item for item in selection.effective if not item[0].is_placeholder}
    if not effective:
        return Selection(set(), set())
    values = sorted({value for value, _ in effective})
    file, literals = values[0].file, [value.literal for value in values]
    if kind == "word":
        return Selection({item for item in selection.items if not item[0].is_placeholder}, effective)
    multiplies = kind == "multiplier"
    if odd := [literal for literal in literals if not _can_be_set(literal)]:
        raise DataError(f"{name} in {file} is {odd[0]}, which is not a number, true or false.")
    numbers = [as_number(literal) for literal in literals if not LOGICAL.fullmatch(literal)]
    if 0 < len(numbers) < len(literals):
        raise DataError(f"{name} in {file} has both numbers and logicals. Name one component, as in a(1)%b.")
    if multiplies and set(numbers) == {0}:
        raise DataError(f"{name} is 0 in {file}, so a multiplier would not change it. Give it bounds.")
    if not multiplies and len(set(numbers)) > 1:
        raise DataError(
            f"{name} has several values in {file} ({listing(literals, 4)}), and one number would replace them all. "
            "Make it a multiplier, or name one element or component, as in a(1) or a(1)%b."
        )
    return Selection({item for item in selection.items if _can_be_set(item[0].literal)}, effective)


def _can_be_set(literal: str) -> bool:
    return bool(re.fullmatch(NUMBER, literal) or LOGICAL.fullmatch(literal))


def _slot(value: Value, setters: Mapping[str, Collection[int]], multipliers: Collection[str]) -> Slot:
    """A repeat count is split where only some of its elements change."""
    owners = (tuple(name for name, offsets in setters.items() if i in offsets) for i in value.offsets)
    stretches = [(names, len(list(same))) for names, same in itertools.groupby(owners)]
    logical = LOGICAL.fullmatch(value.literal)
    for names, _ in stretches:
        if len(names) > 1 and (logical or any(name not in multipliers for name in names)):
            raise DataError(f"{' and '.join(names)} set the same value in {value.file}. Only multipliers can.")

    def literal(names: tuple[str, ...], run: RunValues) -> str:
        if not names or isinstance(run[names[0]], Unmoved):
            return value.literal
        if isinstance(word := run[names[0]], str):
            if not _can_be_set(value.literal):
                return quoted(word, value.literal)
            if not (LOGICAL.fullmatch(word) if logical else re.fullmatch(NUMBER, word)):
                raise DataError(f"{names[0]} in {value.file} is {value.literal}, so it cannot take the word {word!r}.")
            return word
        if logical:
            on = as_switch(names[0], run[names[0]], value.file)
            return value.literal if on == (logical[1][0] in "tT") else ".true." if on else ".false."
        standard = as_number(value.literal) if names[0] in multipliers else 1.0
        return written(standard * math.prod(run[name] for name in names), value.literal)

    def fill(run: RunValues) -> str:
        return ", ".join((f"{count}*" if count > 1 else "") + literal(names, run) for names, count in stretches)

    return Slot(*value.span, tuple(setters), fill)
