"""Gridded variables from NetCDF, Zarr and Datasets, read a slab at a time."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Ints
from emulators.data.calendars import (
    WHOLE_YEAR,
    Timeline,
    YearSteps,
    by_month,
    check_covers_years,
    check_months,
    timeline,
    whole_years,
)
from emulators.data.categories import as_words, holds_words
from emulators.data.checks import is_fill_anywhere
from emulators.data.coordinates import in_degrees, latitude_and_longitude, shared_along, time_variables
from emulators.data.grids.lattice import Axis
from emulators.data.grids.parts import Origin, Part, Wanted
from emulators.data.grids.places import CELL, Places, degrees
from emulators.data.io import reading_from
from emulators.data.io.table import tidy
from emulators.data.names import named
from emulators.data.time_bounds import bounds_name, time_bounds
from emulators.errors import DataError, listing

SLAB = 2**22
"""The most values read or held at once, for one variable."""
CACHED = 2**17
"""Few enough values for the processor's cache."""

Dims = tuple[Hashable, ...]


def dataset_parts(dataset: xr.Dataset, origin: Origin) -> list[Part]:
    """One part for each scenario and each combination of dimensions."""
    if empty := [dim for dim, size in dataset.sizes.items() if not size]:
        raise DataError(f"{origin.label} has nothing along {listing(empty)}. Does a slice run the wrong way?")
    if (name := named(dataset.variables, ["scenario"])) and dataset[name].ndim <= 1:
        words, dims = as_words(np.atleast_1d(dataset[name].to_numpy())), dataset[name].dims
        each = (dataset.drop_vars(name).isel(dict.fromkeys(dims, i)) for i in range(len(words)))
        origins = (origin._replace(scenario=word if len(words) > 1 else origin.scenario or word) for word in words)
        return [part for pair in zip(each, origins, strict=True) for part in dataset_parts(*pair)]
    if (name := named(dataset.coords, ["time", "year"])) and not dataset[name].ndim and not time_dims(dataset):
        dataset = dataset.expand_dims(name)
    places, space, axes = _places(dataset, origin.label)
    times = {dim: name for dim, name in time_dims(dataset).items() if dim not in space}
    if places is None and not times:
        raise DataError(
            f"{origin.label} has no longitude and latitude, cell, time or year. Its dimensions are "
            f"({listing(dataset.dims)})."
        )
    month = named([dim for dim, size in dataset.sizes.items() if size == 12 and dim not in times], ["month"])
    bounds = map(bounds_name, dataset.variables.values())
    keys = {*place_variables(dataset), *times.values(), *dataset.dims, *bounds}
    groups: dict[tuple[Dims, bool], dict[str, xr.Variable]] = {}
    refused = {}
    for key, variable in dataset.variables.items():
        of_only_cell = key in dataset.data_vars and places is not None and not space
        if key in keys or not (variable.ndim or of_only_cell):
            continue
        time: Dims = tuple(dim for dim in variable.dims if dim in times)[:1]
        time += (month,) if time and month in variable.dims else ()
        placed = places is not None and set(space) <= set(variable.dims)
        others = [dim for dim in variable.dims if dim not in time and not (placed and dim in space)]
        if extra := [dim for dim in others if variable.sizes[dim] != 1]:
            refused[tidy(key)] = (
                f"{key!r} in {origin.label} has dimensions ({listing(variable.dims)}), but must be one number for "
                f"each cell and time. Select from or add up over {listing(extra)} first."
            )
        elif time or placed:
            groups.setdefault((time, placed), {})[tidy(key)] = variable.isel(dict.fromkeys(others, 0))
    if not groups:
        raise DataError(next(iter(refused.values()), f"{origin.label} has no variables."))
    parts: list[Part] = []
    for (time, placed), variables in groups.items():
        part = ArrayPart(
            origin,
            places if placed else None,
            None,
            {name: str(array.attrs.get("units", "")) for name, array in variables.items()},
            {name: str(array.attrs.get("standard_name", "")) for name, array in variables.items()},
            refused,
            axes=axes,
            variables=variables,
            time_dims=time,
            space_dims=space if placed else (),
        )
        if time:
            line = _timeline(dataset, times[time[0]], len(time) > 1, origin.label)
            part = replace(part, years=np.array(list(line.years)), steps=list(line.years.values()))
            part.steps_a_year, part.partial_years, part.calendar = line.steps_a_year, line.partial, line.calendar
            part.years_first = next(iter(variables.values())).dims[0] == time[0]
        parts.append(part)
    return parts


def place_variables(dataset: xr.Dataset) -> tuple[str | None, str | None, str | None]:
    """The names of the longitude, the latitude and the cells' own names, where there are such."""
    lat, lon = latitude_and_longitude(dataset.variables)
    lat, lon = (lat, lon) if lat and lon else (None, None)
    return lon, lat, named([*dataset.variables, *dataset.dims], CELL)


def time_dims(dataset: xr.Dataset) -> dict[Hashable, str]:
    """For each dimension that is time, the variable that dates it."""
    return time_variables(dataset.variables, dataset.coords)


@dataclass(eq=False, kw_only=True)
class ArrayPart(Part):
    """Variables of a Dataset that share their dimensions of space and time."""

    variables: dict[str, xr.Variable] = field(default_factory=dict)
    time_dims: Dims = ()
    space_dims: Dims = ()
    steps: Sequence[YearSteps] = (WHOLE_YEAR,)

    def read(self, wanted: Sequence[Wanted], at: Ints) -> list[np.ndarray]:
        results = [np.empty(len(at), dtype=object if want.as_text else float) for want in wanted]
        for rows, cells, years, place in self._tiles(at):
            steps = np.concatenate([year.steps for year in years])
            for column in dict.fromkeys(want.column for want in wanted):
                slab = self._slab(column, steps, cells)
                asked = [(want, result) for want, result in zip(wanted, results, strict=True) if want.column == column]
                reduced = self._reduced(column, slab, years, [want for want, _ in asked])
                for (_, result), yearly in zip(asked, reduced, strict=True):
                    result[rows] = yearly.ravel()[place]
        return results

    def holds_words(self, column: str) -> bool:
        variable = self.variables[column]
        return variable.dtype.kind in "OUS" and holds_words(variable.to_numpy().ravel())

    def filled(self, column: str) -> np.ndarray:
        values = self._slab(column, self.steps[0].steps[:1], np.arange(self.shape[0]))[0]
        return pd.notna(values) & (self.places is None or self.places.ids >= 0)

    def _tiles(self, at: Ints) -> Iterator[tuple[slice | Ints, Ints, list[YearSteps], Ints]]:
        """Some of the rows, their distinct cells and years, and each row's place in an array over (years, cells)."""
        if not len(at):
            return
        (cells, cell), (years, year) = map(_distinct, self.split(at), self.shape)
        across = min(len(cells), max(1, 4 * SLAB // self.steps_a_year))
        along = max(1, SLAB // (across * self.steps_a_year))
        if across == len(cells) and along >= len(years):
            yield slice(None), cells, [self.steps[i] for i in years], year * across + cell
            return
        tile = year // along * len(cells) + cell // across
        order = np.argsort(tile, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(tile[order])) + 1):
            top, left = year[rows[0]] // along * along, cell[rows[0]] // across * across
            some = cells[left : left + across]
            place = (year[rows] - top) * len(some) + cell[rows] - left
            yield rows, some, [self.steps[i] for i in years[top : top + along]], place

    def _slab(self, column: str, steps: Ints, cells: Ints) -> np.ndarray:
        """(steps, cells), cut from the smallest boxes that hold them."""
        variable = self.variables[column]
        where = np.unravel_index(cells, [variable.sizes[dim] for dim in self.space_dims]) if self.space_dims else ()
        box = {dim: slice(index.min(), index.max() + 1) for dim, index in zip(self.space_dims, where, strict=True)}
        sides = [side.stop - side.start for side in box.values()]
        picks = np.ravel_multi_index([index - index.min() for index in where], sides) if where else cells
        inner = math.prod(variable.sizes[dim] for dim in self.time_dims[1:])
        at_once = inner * max(1, SLAB // (inner * math.prod(sides)))
        slabs = []
        for some in np.split(steps, np.flatnonzero(np.diff((steps - steps.min()) // at_once)) + 1):
            first = some.min() // inner
            span = dict.fromkeys(self.time_dims[:1], slice(first, some.max() // inner + 1))
            with reading_from(f"{column!r} from {self.origin.label}"):
                loaded = variable.isel(box | span).load()
            values = loaded.transpose(*self.time_dims, *self.space_dims).to_numpy().reshape(-1, math.prod(sides))
            slabs.append(_picked(_picked(values, picks, 1), some - first * inner, 0))
        return slabs[0] if len(slabs) == 1 else np.concatenate(slabs)

    def _reduced(self, column: str, slab: np.ndarray, years: list[YearSteps], wanted: list[Wanted]) -> list[np.ndarray]:
        """(years, cells) for each way in which one column is wanted."""
        if slab.dtype.kind not in "biuf" and not all(want.as_text for want in wanted):
            raise DataError(f"{column!r} in {self.origin.label} holds {slab.flat[0]!r}, which is not a number.")
        ends = np.cumsum([len(year.steps) for year in years])
        reducers = {i: want.reduce for i, want in enumerate(wanted) if want.reduce}
        reduced = {i: np.empty((len(years), slab.shape[1])) for i in reducers}
        strip = max(64, CACHED // self.steps_a_year)
        for j, start in product(range(len(years)), range(0, slab.shape[1], strip)) if reducers else ():
            values = slab[ends[j] - len(years[j].steps) : ends[j], start : start + strip].astype(float)
            # Once averaged or converted, an undeclared fill value could not be told from data.
            values[is_fill_anywhere(values)] = np.nan
            for i, reduce in reducers.items():
                reduced[i][j, start : start + strip] = reduce(values, years[j])
        last = _picked(slab, ends - 1, 0)
        return [
            reduced[i] if want.reduce else self._words(column, last) if want.as_text else last
            for i, want in enumerate(wanted)
        ]

    def _words(self, column: str, values: np.ndarray) -> np.ndarray:
        attrs, words = self.variables[column].attrs, as_words(values.ravel())
        codes = as_words(np.atleast_1d(attrs.get("flag_values", ())))
        if meanings := dict(zip(codes, str(attrs.get("flag_meanings", "")).split(), strict=False)):
            return pd.Series(words).replace(meanings).to_numpy(dtype=object)
        return words


def _distinct(positions: Ints, size: int) -> tuple[Ints, Ints]:
    """As `numpy.unique` with the inverse, but with no sort."""
    present = np.zeros(size, dtype=bool)
    present[positions] = True
    return np.flatnonzero(present), positions if present.all() else (np.cumsum(present) - 1)[positions]


def _picked(values: np.ndarray, positions: Ints, axis: int) -> np.ndarray:
    return values if np.array_equal(positions, np.arange(values.shape[axis])) else values.take(positions, axis)


def _timeline(dataset: xr.Dataset, name: str, with_months: bool, label: str) -> Timeline:
    time = dataset[name]
    if with_months:
        return by_month(whole_years(time.to_numpy().astype(float), f"{name!r} in {label}"), label)
    month = named(dataset.coords, ["month"])
    if month and set(dataset[month].dims) <= set(time.dims) and dataset[month].dtype.kind in "iuf":
        check_months(dataset[month].to_numpy(), f"{month!r} in {label}")
    bounds = time_bounds(dataset, name)
    line = timeline(time, bounds, label)
    check_covers_years(line, time, bounds, label)
    return line


def _axis(dataset: xr.Dataset, name: str) -> Axis:
    centres, bounds = dataset[name], dataset.variables.get(bounds_name(dataset[name]))
    if bounds is None or bounds.shape != (centres.size, 2):
        return Axis(degrees(centres.to_numpy()))
    return Axis(degrees(centres.to_numpy()), degrees(bounds.to_numpy()))


def _at_rest(dataset: xr.Dataset, name: str, label: str) -> xr.Variable:
    """A latitude or longitude in degrees. WRF, and files that were concatenated, repeat them at every time."""
    variable = dataset.variables[name]
    times = time_dims(dataset) if variable.ndim > 1 else {}
    angle = in_degrees(shared_along(variable, times, f"{name!r} in {label}"), variable.attrs)
    return xr.Variable(angle.dims, degrees(angle.to_numpy()))


def _places(dataset: xr.Dataset, label: str) -> tuple[Places | None, Dims, tuple[Axis, Axis] | None]:
    """The cells, the dimensions that they lie over, and the axes if those are latitude and longitude."""
    lon, lat, cell = place_variables(dataset)
    if lon is None or lat is None:
        if cell is None:
            return None, (), None
        places, dims = Places(label, names=as_words(dataset[cell].to_numpy().ravel())), dataset[cell].dims
        repeats, axes = pd.Index(places.names).duplicated(), None
    else:
        own = [_at_rest(dataset, name, label) for name in (lat, lon)]
        sizes = {dim: size for axis in own for dim, size in axis.sizes.items()}
        north, east = (axis.set_dims(sizes).to_numpy().ravel() for axis in own)
        dims = tuple(sizes)
        has_names = cell in dataset.variables and dataset[cell].dims == dims
        places = Places(label, east, north, as_words(dataset[cell].to_numpy().ravel()) if has_names else None)
        if (places.ids < 0).all() or (len(dims) == 2 and own[0].ndim == 1 and (places.ids < 0).any()):
            raise DataError(f"{lat!r} in {label} runs from {north.min():g} to {north.max():g}. Is it in degrees?")
        regular = len(dims) == 2 and own[0].ndim == own[1].ndim == 1
        axes = (_axis(dataset, lat), _axis(dataset, lon)) if regular else None
        repeats = pd.Index(places.ids).duplicated() & (places.ids >= 0)
        # A global grid may end with its first meridian again.
        closing = repeats & (east >= np.nanmin(east) + 360)
        places.ids[closing] = -1
        repeats = repeats & ~closing
    if repeats.any():
        raise DataError(f"{label} has the cell {places.take(repeats).words()[0]} more than once.")
    return places, dims, axes
