"""Reading a design back from its run folders."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emulators.core.files import PathLike, Paths, reporting
from emulators.data.io.table import NUMBER, as_number
from emulators.data.names import Names, as_list
from emulators.data.space import Space
from emulators.design.namelist_elements import LOGICAL, Item
from emulators.design.namelist_syntax import assignments
from emulators.design.namelists import located
from emulators.design.one_at_a_time import left_alone
from emulators.design.placement import CODEC, Placement
from emulators.design.ranges import ROUNDING
from emulators.design.run_sources import RangesLike, RunSettings
from emulators.errors import DataError, listing


def read_design(
    folder: PathLike,
    parameters: Names | Space,
    namelist: Paths = None,
    *,
    netcdf: Paths = None,
    json: Paths = None,
    ranges: RangesLike | None = None,
    multipliers: Names | None = None,
    append: Names | None = None,
) -> pd.DataFrame:
    """Read the design that run folders hold, from their parameter files and namelists.

    Args:
        folder: Has a folder for each run.
        parameters: Their names, such as the columns of the design; or a `Space`.
        namelist, netcdf, json, ranges, multipliers, append: As they were given to `write_runs`.

    Returns:
        A row for each member, in the order of their names. With `ranges` it holds coordinates on [0, 1], and NaN for
        one whose bounds are equal, since that leaves no trace in the files.

    Raises:
        DataError: If a file is missing, a parameter is only in a placeholder, or its elements disagree.

    Example:
        >>> xr.Dataset({"slatop": ("pft", [0.01, 0.02])}).to_netcdf("params.nc")
        >>> _ = em.write_runs({"slatop[pft=1]": [0.03, 0.04]}, "runs", netcdf="params.nc")
        >>> em.read_design("runs", ["slatop[pft=1]"], netcdf="params.nc")["slatop[pft=1]"].to_dict()
        {'run0001': 0.03, 'run0002': 0.04}
    """
    folder = Path(folder).expanduser()
    space = parameters if isinstance(parameters, Space) else None
    names = (
        parameters.names
        if isinstance(parameters, Space)
        else [name for name in as_list(parameters) if name != "member"]
    )
    files = RunSettings(
        namelist=namelist, netcdf=netcdf, json=json, ranges=ranges, multipliers=multipliers, append=append
    )
    with reporting("read"):
        runs = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        if not runs:
            raise DataError(f"There are no run folders in {folder}.")
        ranges = files.read_ranges()
        # Beside ranges, only a category holds its own value.
        trial = {name: "" if ranges and ranges.row_of(name) not in ranges.bounds else 0.0 for name in names}
        places = Placement.in_parameter_files(replace(files, ranges=ranges), trial, space)
        base = _in_namelists(places, places.sources.paths)
        for edit in (edit for edits in places.edits.values() for edit in edits):
            base |= edit.taken(edit.variable.values)
        rows = [_read(places, run, base) for run in runs]
    table = pd.DataFrame(rows, pd.Index([run.name for run in runs], name="member"), places.names)
    if ranges and (line := places.line):
        table = table.drop(columns=line.names).join(ranges.to_unit(table[line.names], line.coordinates))
    return table[names]


def _read(places: Placement, run: Path, base: dict[str, list[Any]]) -> dict[str, Any]:
    found = _in_namelists(places, {name: run / name for name in places.sources.namelists})
    for file, edits in places.edits.items():
        variables = type(places.bases[file]).read(run / file, [edit.variable.name for edit in edits]).variables
        for edit in edits:
            if (own := variables.get(edit.variable.name)) is None or own.values.shape != edit.variable.values.shape:
                raise DataError(f"{run / file} has no {edit.variable.name} like that of the base file.")
            found |= edit.taken(own.values)
            if (sum(chosen.astype(int) for chosen in edit.multipliers.values()) > np.array(1)).any():
                raise _entangled(list(edit.multipliers))
    found |= _at_rest(places, run.name, found, base)
    if absent := [name for name in places.names if not found.get(name)]:
        raise DataError(f"{run} has no value of {listing(absent)} in a parameter file or a namelist.")
    for name in places.scaling & {*places.names}:
        if len(base.get(name, [])) != len(found[name]):
            raise DataError(f"{name} has other elements in {run} than in the base file.")
        found[name] = [new / old for new, old in zip(found[name], base[name], strict=True) if old]
    for name, values in found.items():
        if len({*values}) > 1 and (str in map(type, values) or not np.allclose(values, values[0], ROUNDING, 0)):
            raise DataError(f"The elements of {name} in {run} do not come from one value. Name them separately.")
    return {name: found[name][0] for name in places.names}


def _at_rest(
    places: Placement, member: str, found: dict[str, list[Any]], base: dict[str, list[Any]]
) -> dict[str, list[float]]:
    """For the coordinates that a one-at-a-time run left as in the base files, the values at their place of rest."""
    line, ranges = places.line, places.sources.ranges
    if not (line and ranges and line.coordinates):
        return {}
    others = {*left_alone(member, [*line.coordinates, *({*places.names} - {*line.names})])}
    owners = dict(zip(line.names, line.owners, strict=True))
    others -= {owner for name, owner in owners.items() if found.get(name) != base.get(name)}
    values = line.physical(np.array([[*map(ranges.resting, line.coordinates)]]))[0].tolist()
    return {name: [value] for name, value in zip(line.names, values, strict=True) if owners[name] in others}


def _in_namelists(places: Placement, paths: Mapping[Path, Path]) -> dict[str, list[Any]]:
    """The values of each parameter's elements, in the order of the text."""
    texts = {str(name): paths[name].read_bytes().decode(*CODEC) for name in sorted(places.sources.namelists)}
    given = [assignment for file, text in texts.items() for assignment in assignments(file, text)]
    items = located(given, places.names, (), places.names)
    for first, second in combinations(places.scaling & {*items}, 2):
        if items[first] & items[second]:
            raise _entangled([first, second])
    return {name: [_value(value.literal) for value, _ in sorted(own, key=_place)] for name, own in items.items()}


def _place(item: Item) -> tuple[object, ...]:
    return item[0].span, item[1]


def _value(literal: str) -> float | str:
    if logical := LOGICAL.fullmatch(literal):
        return float(logical[1][0] in "tT")
    if literal[0] in "'\"":
        return literal[1:-1].replace(2 * literal[0], literal[0])
    return as_number(literal) if re.fullmatch(NUMBER, literal) else literal


def _entangled(names: list[str]) -> DataError:
    return DataError(f"{listing(names)} scale the same values, so the files hold only their product.")
