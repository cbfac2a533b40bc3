"""`Ranges`: bounds for each element of a parameter file's arrays, and the map from coordinates on [0, 1] to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from emulators.core.files import Paths
from emulators.core.types import Floats, Mask
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source
from emulators.data.names import Names, as_list
from emulators.data.space import Space
from emulators.design.parameter_edits import owners_of
from emulators.design.parameter_files import ParameterFile, variable_of
from emulators.design.range_tables import ElementBounds, read_bounds
from emulators.errors import DataError, listing, unknown

ROUNDING = 1e-6
"""The relative error of a value that a file holds as float32, with room to spare."""


class Interpolation(NamedTuple):
    """Named physical values, each of which follows one coordinate between two bounds."""

    coordinates: list[str]
    names: list[str]
    follows: NDArray[np.intp]
    lower: Floats
    upper: Floats
    log: Mask
    base: Floats
    """The base file's values, or NaN."""

    @property
    def owners(self) -> list[str]:
        """The coordinate of each value."""
        return [self.coordinates[i] for i in self.follows]

    def physical(self, unit: Floats) -> Floats:
        """From (runs, coordinates) to (runs, names). The ends give the bounds exactly."""
        for row, column in np.argwhere(~((unit >= 0) & (unit <= 1)))[:1]:
            raise DataError(
                f"With ranges, a design holds coordinates from 0 to 1, but {self.coordinates[column]} has "
                f"{unit[row, column]:g}. Physical values need no ranges."
            )
        u, log = unit[:, self.follows], self.log
        values = (1 - u) * self.lower + u * self.upper
        values[:, log] = self.lower[log] ** (1 - u[:, log]) * self.upper[log] ** u[:, log]
        return np.where(self.lower == self.upper, self.lower, values)

    def unit(self, values: Floats) -> tuple[Floats, list[str]]:
        """The inverse, with NaN where no value tells; and the coordinates whose values disagree."""
        with np.errstate(divide="ignore", invalid="ignore"):
            lower, upper, values = (np.where(self.log, np.log(own), own) for own in (self.lower, self.upper, values))
            each = (values - lower) / (upper - lower)
            error = ROUNDING * (np.maximum(abs(lower), abs(upper)) + self.log) / abs(upper - lower)
        unit, disagree = np.full((len(values), len(self.coordinates)), np.nan), []
        for i, name in enumerate(self.coordinates):
            if len(own := np.flatnonzero((self.follows == i) & (lower != upper))):
                best = own[error[own].argmin()]
                clipped = each[:, best].clip(0, 1)
                unit[:, i] = np.where(abs(clipped - each[:, best]) <= error[best], clipped, each[:, best])
                if (abs(each[:, own] - unit[:, [i]]) > 2 * error[own]).any():
                    disagree.append(name)
        return unit, disagree


@dataclass(frozen=True, eq=False, repr=False)
class Ranges:
    """Parameter ranges by plant type: what 0 and 1 mean for each element of a parameter file's arrays.

    `Ranges.read` makes one. A design's column `slatop` moves every PFT between its own bounds, and `slatop[pft=3]`
    moves one. A PFT with no column of its own follows the tied column, or keeps the base file's value if there is none.

    Attributes:
        bounds: For each parameter, those of each variable that it stands for.
        files: The base files.
        lacking: The parameters that should be in a base file, and are not.
        in_namelist: The parameters that the table places in the namelist.

    Example:
        >>> xr.Dataset({"slatop": ("pft", [0.01, 0.02]), "fff": 0.5}).to_netcdf("params.nc")
        >>> table = {"name": ["slatop", "fff"], "min": ["50percent", 1], "max": ["50percent", 5]}
        >>> ranges = em.Ranges.read(table, netcdf="params.nc")
        >>> ranges.to_physical({"slatop": [1.0], "fff": [0.5]})
           slatop[pft=0]  slatop[pft=1]  fff
        0          0.015           0.03  3.0
    """

    bounds: dict[str, list[ElementBounds]]
    files: list[ParameterFile]
    lacking: list[str]
    in_namelist: list[str]

    @classmethod
    def read(
        cls,
        table: Source | None = None,
        netcdf: Paths = None,
        *,
        json: Paths = None,
        lower: Source | None = None,
        upper: Source | None = None,
        variables: Mapping[str, Names] | None = None,
    ) -> "Ranges":
        """Read ranges as land modellers give them.

        Args:
            table: A row for each parameter, with `name` (or `param`), `min` and `max` (or `lower` and `upper`). A
                bound is a number; `20percent` or `20%`, of the base file's value, taken off for `min` and added for
                `max`; a list with a number for each PFT or layer; or `pft`, with that list in `pft_mins` or
                `pft_maxs`. 0 means `min`, even if that is the greater. `loc` may be P for the parameter file or N for
                the namelist, and `scale` may be `log`.
            netcdf: The base NetCDF files.
            json: FATES's base JSON file.
            lower: A table with a row for each parameter, and a column for each of some PFTs, by name or number. It
                replaces those bounds of `table`, but not the direction in which they run.
            upper: The same for the other bound.
            variables: For a parameter that stands for several of the file's variables, their names.

        Returns:
            The ranges. One warning names any parameters that the base files lack, and another any bounds on which the
            tables disagree.

        Raises:
            DataError: If a bound cannot be read, or does not fit its variable.
        """
        return cls(*read_bounds(table, netcdf, json, lower, upper, variables or {}))

    @property
    def space(self) -> Space:
        """The tied coordinates, each on [0, 1]. The default is where the base file lies, if that is one point."""
        return Space({name: {"lower": 0, "upper": 1, "default": default} for name, default in self._defaults.items()})

    def to_physical(self, design: Source) -> pd.DataFrame:
        """Map coordinates on [0, 1] to physical values.

        Args:
            design: Tied and freed columns, and perhaps `member`.

        Returns:
            A column for each value that the design sets, named as `write_runs` takes it.

        Raises:
            DataError: If a column has no range or no place in the base files, or a value is outside [0, 1].
        """
        members, given = _split(design)
        line = self.interpolation(list(given))
        return members.join(pd.DataFrame(line.physical(given.to_numpy()), columns=line.names)).set_axis(given.index)

    def to_unit(self, table: Source, names: Names | None = None) -> pd.DataFrame:
        """Map physical values to coordinates on [0, 1].

        Args:
            table: Columns as `to_physical` gives them, and perhaps `member`.
            names: The coordinates wanted. By default a parameter is tied if all its values are given and agree, and
                otherwise freed for each column.

        Returns:
            A column for each coordinate. One whose bounds are equal changes no value, so it is NaN.

        Raises:
            DataError: If a value that is needed is not given, or those of one coordinate disagree.
        """
        members, given = _split(table)
        line = self.interpolation(self._coordinates(given) if names is None else as_list(names))
        if absent := [name for name in line.names if _column(given, name) is None]:
            raise DataError(f"The table has no column {listing(absent)}.")
        unit, disagree = line.unit(given[[_column(given, name) for name in line.names]].to_numpy())
        if disagree:
            raise DataError(f"The values of {listing(disagree)} are not at one point of their ranges. Free them.")
        return members.join(pd.DataFrame(unit, columns=line.coordinates)).set_axis(given.index)

    def interpolation(self, coordinates: Sequence[str]) -> Interpolation:
        """The values that these coordinates set."""
        rows = {name: self.row_of(name) for name in coordinates}
        if strange := [name for name, row in rows.items() if row not in self.bounds]:
            raise DataError(f"There are no ranges for {listing(strange)}. {unknown('range', strange[0], self.bounds)}")
        if lacking := [row for row in self.lacking if row in rows.values()]:
            raise DataError(
                f"The base file lacks {listing(lacking, len(lacking))}. Give the ranges the `variables` that each "
                "stands for, or its `loc` as N for the namelist; or list it in `leave_out`."
            )
        grouped: dict[str, dict[str, ElementBounds]] = {}
        for name, row in rows.items():
            for bounds in self.bounds[row]:
                chosen = bounds if name == row else bounds.within(name)
                grouped.setdefault(chosen.variable.name, {})[name] = chosen
        columns = [column for own in grouped.values() for column in _columns(own)]
        names, owners, *numbers = zip(*columns, strict=True) if columns else [()] * 6
        position = {name: i for i, name in enumerate(coordinates)}
        follows = np.array([position[name] for name in owners], dtype=np.intp)
        lower, upper, log, base = np.array(numbers, dtype=float)
        return Interpolation([*coordinates], [*names], follows, lower, upper, log.astype(bool), base)

    def row_of(self, name: str) -> str:
        """The parameter whose ranges a coordinate would have: itself, or the one that it was freed from."""
        wider = (name, f"{name.rpartition(',')[0]}]")
        return next((own for own in wider if own in self.bounds), variable_of(name))

    def resting(self, name: str) -> float:
        """Where a one-at-a-time design has a coordinate that it does not move: its default, or else the middle."""
        return 0.5 if (default := self._defaults.get(name)) is None else default

    @cached_property
    def _defaults(self) -> dict[str, float | None]:
        return {name: self._default(name) for name in self.bounds}

    def _coordinates(self, given: pd.DataFrame) -> list[str]:
        names, known = [], set()
        for row, bounds in self.bounds.items():
            variables = [own.variable.name for own in bounds]
            if not (columns := [name for name in given if variable_of(name) in variables]):
                continue
            line = self.interpolation([row])
            found = [_column(given, name) for name in line.names]
            if None not in found and not line.unit(given[found].to_numpy())[1]:
                names.append(row)
                known.update(found)
            elif row == variable_of(row):
                names += [row + name.removeprefix(variable_of(name)) for name in columns]
                known.update(columns)
        if strange := [name for name in given if name not in known]:
            raise DataError(f"There are no ranges for {listing(strange)}.")
        return list(dict.fromkeys(names))

    def _default(self, name: str) -> float | None:
        if name in self.lacking:
            return None
        parts = [
            (own.variable.values, own.lower, own.upper, np.full(own.lower.shape, own.log)) for own in self.bounds[name]
        ]
        base, lower, upper, log = (np.concatenate([part.ravel() for part in own]) for own in zip(*parts, strict=True))
        line = Interpolation([name], [], np.where(np.isnan(lower), -1, 0), lower, upper, log, base)
        unit, disagree = line.unit(base[None])
        return unit.item() if not disagree and 0 <= unit.item() <= 1 else None

    def __repr__(self) -> str:
        return f"Ranges of {listing(self.bounds)}"


def _columns(coordinates: Mapping[str, ElementBounds]) -> list[tuple[str, str, float, float, bool, float]]:
    """One variable's physical columns, each with its coordinate, its bounds, its scale and its base value.

    A name leaves out each dimension along which nothing differs.
    """
    names, bounds = list(coordinates), list(coordinates.values())
    file, variable = bounds[0].file, bounds[0].variable
    owners = owners_of({name: ~np.isnan(own.lower) for name, own in coordinates.items()}, variable.values.shape)
    lower, upper = np.zeros(owners.shape), np.zeros(owners.shape)
    for i, own in enumerate(bounds):
        lower, upper = np.where(owners == i, own.lower, lower), np.where(owners == i, own.upper, upper)
    arrays = (owners, lower, upper, np.nan_to_num(variable.values))
    axes = [axis for axis in range(owners.ndim) if any(np.ptp(array, axis).any() for array in arrays)]
    labels = {axis: file.labels(variable, variable.dims[axis]) for axis in axes if file}
    columns, present = [], variable.present
    for index in np.ndindex(*(size if axis in axes else 1 for axis, size in enumerate(owners.shape))):
        if (owner := owners[index]) >= 0:
            place = ",".join(f"{variable.dims[axis]}={labels[axis][index[axis]]}" for axis in axes)
            name = f"{variable.name}[{place}]" if place else variable.name
            base = variable.values.item(index) if present[index] else np.nan
            columns.append((name, names[owner], lower.item(index), upper.item(index), bounds[owner].log, base))
    return columns


def _column(given: pd.DataFrame, name: str) -> str | None:
    """The column that holds a value: its own, or that of its whole variable."""
    return next((own for own in (name, variable_of(name)) if own in given), None)


def _split(source: Source) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A table's column of members, if it has one that is not its index, and its numbers."""
    table = read_table(source)
    key = table.member_key()
    names = [name for name in table.names if name not in (key, table.counter)]
    members = table.frame[[key] if key and key not in table.frame.index.names else []].reset_index(drop=True)
    return members, pd.DataFrame(table.matrix(names), index=table.frame.index, columns=names)
