"""Choosing columns by name or by pattern."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from emulators.errors import DataError, listing, unknown

Names = str | Sequence[str]
T = TypeVar("T")


def as_list(names: Names | None) -> list[str]:
    """One name, several or none, as a list."""
    return [names] if isinstance(names, str) else list(() if names is None else names)


def select(wanted: Names, available: Sequence[str], kind: str) -> list[str]:
    """Expand names, `*` and `?` patterns, `first:last` ranges and `!exclusions`, in the order given.

    An exact name always wins, so a column called `k[1]` or `a:b` needs no escaping.
    """
    position = {name: i for i, name in enumerate(available)}

    def expand(item: str) -> Sequence[str]:
        if item in position:
            return [item]
        first, colon, last = item.partition(":")
        if colon and first in position:
            if last not in position:
                raise DataError(unknown(kind, last, available))
            if position[first] > position[last]:
                raise DataError(f"The range {item!r} is backwards: {last!r} comes before {first!r}.")
            return available[position[first] : position[last] + 1]
        if matches := [name for name in available if fnmatchcase(name, item)]:
            return matches
        raise DataError(unknown(kind, item, available))

    chosen: dict[str, None] = {}
    for index, item in enumerate(map(str, as_list(wanted))):
        if item.startswith("!") and item not in position:
            excluded = set(expand(item[1:]))
            chosen = {name: None for name in (chosen if index else available) if name not in excluded}
        else:
            chosen.update(dict.fromkeys(expand(item)))
    return list(chosen)


def by_name(values: Mapping[str, T] | None, available: Sequence[str], kind: str) -> dict[str, T]:
    """Expand the keys of a mapping as `select` does. A later key overrides an earlier one."""
    if not isinstance(values, Mapping | None):
        raise DataError(f"Expected a mapping from {kind} names to settings, not {values!r}.")
    return {name: value for key, value in (values or {}).items() for name in select(str(key), available, kind)}


def for_netcdf(names: Sequence[str]) -> dict[str, str]:
    """A new name for each that NetCDF forbids: `GPP (g/m2)` becomes `GPP (g_m2)`."""
    renamed: dict[str, str] = {}
    for name in names:
        if (stored := re.sub(r"^\W|[/\x00-\x1f\x7f]", "_", name)) != name:
            while stored in names or stored in renamed.values():
                stored += "_"
            renamed[name] = stored
    return renamed


def observed_coordinate(name: object) -> str:
    """Where a projection keeps an output's observed values. NetCDF lists coordinates with spaces between them."""
    return re.sub(r"\W", "_", str(name)) + ".observed"


def refuse_repeats(names: Iterable[str], what: str) -> None:
    """Raise a `DataError` that lists any name that appears twice."""
    if repeated := [repr(name) for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{what} must each appear once, but these repeat: {listing(repeated)}.")


def folded(name: str) -> str:
    """A name without what differs from one typist to the next: its case, its line breaks and a comment's `#`."""
    return " ".join(str(name).casefold().lstrip("#").split())


def respellings(present: Iterable[str], wanted: Iterable[str]) -> dict[str, str]:
    """For each name that is `present` only in another case than is `wanted`, the wanted spelling.

    An exact match always wins, and a name that could be either of two is left as it is.
    """
    have, want = set(present), set(wanted)
    if want <= have:
        return {}

    def grouped(names: set[str]) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in filter(folded, names):
            groups[folded(name)].append(name)
        return groups

    spare, lacking = grouped(have - want), grouped(want - have)
    return {spare[key][0]: own[0] for key, own in lacking.items() if len(own) == len(spare[key]) == 1}


def names_in(items: Iterable[str]) -> list[str]:
    """Whatever may be a plain name in what `select` takes."""
    bare = [str(item).removeprefix("!") for item in items]
    return [*bare, *(end for item in bare if ":" in item for end in item.split(":", 1))]


def refuse_two_spellings(names: Iterable[str], what: str, label: str) -> None:
    """Raise a `DataError` if two labels differ only as a slip would make them: `Hainich` and `hainich.`."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(map(str, names)):
        spellings[folded(unicodedata.normalize("NFKC", name)).rstrip(".")].append(name)
    if alike := [name for own in spellings.values() if len(own) > 1 for name in own]:
        raise DataError(f"{label} spells a {what} in more than one way: {listing(map(repr, alike), 4)}.")


def named(names: Iterable[object], usual: Iterable[str]) -> str | None:
    """The first of the `usual` names that is among `names` in any case, as it is spelt there."""
    spelt = {str(name).casefold(): str(name) for name in names}
    return next((spelt[name] for name in usual if name in spelt), None)
