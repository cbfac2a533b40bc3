"""Choosing columns by name or by pattern."""

import re
from collections import Counter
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


def named(names: Iterable[object], usual: Iterable[str]) -> str | None:
    """The first of the `usual` names that is among `names` in any case, as it is spelt there."""
    folded = {str(name).casefold(): str(name) for name in names}
    return next((folded[name] for name in usual if name in folded), None)
