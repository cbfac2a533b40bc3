"""Path templates, such as `runs/{management}_{rcp}/*.out`: a scenario for each set of values that the files have."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from emulators.data.coordinates import LATITUDE, LONGITUDE
from emulators.data.grids.places import CELL
from emulators.data.grids.tables import DATE, WITHIN_YEAR, YEAR
from emulators.data.io.table import tidy
from emulators.data.names import named
from emulators.errors import DataError, listing

_FIELD = re.compile(r"\{([^\W\d]\w*)\}")
_WILDCARD = re.compile(r"(\*|\?|\[!?[^]]+\])")


def is_template(source: object) -> bool:
    """A path with a name in braces, unless a file has that very name."""
    if not isinstance(source, str | os.PathLike):
        return False
    return bool(_FIELD.search(text := str(Path(source).expanduser()))) and not (os.path.lexists(text) or _glob(text))


def as_pattern(path: str) -> str:
    """With a wildcard for each field, if it is a template."""
    return _FIELD.sub("*", path) if is_template(path) else path


def expand(templates: Sequence[str | os.PathLike]) -> Iterator[tuple[str, Path | pd.DataFrame]]:
    """Each scenario's name with each of its files, and with a table of one row that holds its fields.

    A template with only some of the fields gives its files to every scenario that has those values.
    """
    found = {str(template): _matches(str(Path(template).expanduser())) for template in templates}
    each = [list(next(iter(files.values()))) for files in found.values()]
    fields = max(each, key=len)
    if others := set().union(*each) - set(fields):
        raise DataError(f"One of the paths must have every field, and none has {listing([*fields, *sorted(others)])}.")
    if key := named(fields, (*LONGITUDE, *LATITUDE, *CELL, *YEAR, *DATE, *WITHIN_YEAR)):
        raise DataError(f"A field of a path tells scenarios apart, so it cannot be {{{key}}}. Write * in its place.")
    whole = [values for files in found.values() for values in files.values() if len(values) == len(fields)]
    table = pd.DataFrame(whole, columns=fields).drop_duplicates()
    table.index = pd.Index(["_".join(row) for row in table.to_numpy()])
    if table.index.has_duplicates:
        raise DataError(f"Two sets of fields give the scenario {table.index[table.index.duplicated()][0]!r}.")
    columns = table.drop(columns=named(fields, ["scenario"]) or []).apply(_as_numbers)
    for scenario, own in table.to_dict("index").items():
        for template, files in found.items():
            if not (paths := [path for path, values in files.items() if values.items() <= own.items()]):
                raise DataError(f"The scenario {scenario} has no file {template}.")
            yield from ((str(scenario), path) for path in paths)
        if len(columns.columns):
            yield str(scenario), columns.loc[[scenario]].reset_index(drop=True)


def _matches(template: str) -> dict[Path, dict[str, str]]:
    """Each file, with the values of its fields. Where they could be cut in two ways, the first takes all it can."""
    pieces, seen = _FIELD.split(template), set()
    expression = _as_expression(pieces[0])
    for name, after in zip(pieces[1::2], pieces[2::2], strict=True):
        expression += (f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+)") + _as_expression(after)
        seen.add(name)
    matches = filter(None, (re.fullmatch(expression, path) for path in _glob(_FIELD.sub("*", template))))
    if not (files := {Path(own[0]): {name: tidy(text) for name, text in own.groupdict().items()} for own in matches}):
        raise DataError(f"No file matches {template}.")
    return files


def _glob(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern))  # noqa: PTH207


def _as_expression(pattern: str) -> str:
    """The glob has already judged which character a `?` or a `[...]` stands for."""
    pieces = enumerate(_WILDCARD.split(pattern))
    return "".join(("[^/]*" if piece == "*" else "[^/]") if i % 2 else re.escape(piece) for i, piece in pieces)


def _as_numbers(words: pd.Series) -> pd.Series:
    with suppress(ValueError):
        return pd.to_numeric(words)
    return words
