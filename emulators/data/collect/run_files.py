"""One run's NetCDF files, whole or split in time: times, grid and variables, in WRF's form or CF's."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr

from emulators.core.types import Floats
from emulators.data.areas import Geometry
from emulators.data.coordinates import (
    LATITUDE,
    LONGITUDE,
    as_stamps,
    coordinate_names,
    decoded_times,
    in_degrees,
    is_time,
    latitude_and_longitude,
    plane_axes,
    time_variables,
)
from emulators.data.io.netcdf import ValidRangeError, read_variable
from emulators.data.time_bounds import bounds_name, find_bounds
from emulators.data.units import same_units
from emulators.errors import DataError, listing

STAGGERED = {f"{dim}_stag": dim for dim in ("west_east", "south_north", "bottom_top")}
"""WRF's dimensions of cell faces. Despite its name, `soil_layers_stag` is not one."""
_PLANES = (("south_north", "west_east"), ("y", "x"), ("rlat", "rlon"), *product(LATITUDE, LONGITUDE))
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d)[_ T](\d\d)[:_](\d\d)[:_](\d\d)")


class FailedRun(Exception):
    """A file cannot give its run's outputs. The arguments are a reason and a detail."""


class Shape(NamedTuple):
    """A variable's dimensions and units, which all the runs must share."""

    dims: tuple[str, ...]
    sizes: tuple[int, ...]
    """0 for time, whose length may differ between runs."""
    units: str

    def same_as(self, other: "Shape") -> bool:
        return self[:2] == other[:2] and same_units(self.units, other.units)


class Declaration(NamedTuple):
    """A variable, as the header of its file describes it."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: dict[str, Any]


class TimeAxis(NamedTuple):
    """The steps of a file that were written. One with bounds is at its middle."""

    positions: list[int]
    values: xr.DataArray
    stamps: tuple[str, ...]
    """The times as text, by which runs are lined up."""


@contextmanager
def opened(path: Path) -> Iterator["RunFile"]:
    """Open a run's file. If it is missing or damaged, the run has failed."""
    if not path.exists():
        raise FailedRun("failed, with no file", "")
    try:
        with netCDF4.Dataset(path) as dataset:
            dataset.set_auto_chartostring(False)
            if dataset.data_model.startswith("NETCDF3") and path.stat().st_size < _classic_size(dataset):
                raise FailedRun("failed, with a damaged file", f"{path.name} is cut off")
            yield RunFile(dataset)
    except ValidRangeError as error:
        raise FailedRun("failed, outside a valid range", str(error).rstrip(".")) from error
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FailedRun("failed, with a damaged file", f"{path.name}: {cause}") from error


def _classic_size(dataset: netCDF4.Dataset) -> int:
    """The fewest bytes that a whole classic file has. Past the end of one, the library reads zeros in silence."""

    def padded(size: int) -> int:
        return size + -size % 4

    def attributes(owner: Any) -> int:
        sizes = {key: len(own) if isinstance(own, str | bytes) else own.nbytes for key, own in vars(owner).items()}
        return 8 + sum(12 + padded(len(name)) + padded(size) for name, size in sizes.items())

    size = 24 + attributes(dataset) + sum(8 + padded(len(name)) for name in dataset.dimensions)
    offset = 4 if dataset.data_model == "NETCDF3_CLASSIC" else 8
    for name, variable in dataset.variables.items():
        header = 16 + offset + padded(len(name)) + 4 * variable.ndim + attributes(variable)
        size += header + int(variable.size) * variable.dtype.itemsize
    return size


@dataclass
class RunFile:
    """An open NetCDF file of one run, with its time axis and horizontal grid."""

    dataset: netCDF4.Dataset

    def attrs(self, name: str) -> dict[str, Any]:
        own = self.numeric[name].attrs if name in self.numeric else {}
        kept = ("units", "long_name", "standard_name", "calendar", "axis", "positive")
        found = {key: own[key] for key in kept if key in own}
        return ({"long_name": own["description"]} if "description" in own else {}) | found

    def dims(self, name: str) -> tuple[str, ...]:
        """With cell faces named as their cells."""
        return tuple(STAGGERED.get(dim, dim) for dim in self.dataset.variables[name].dimensions)

    def size(self, dim: str) -> int:
        sizes = self.dataset.dimensions
        return len(sizes[dim]) if dim in sizes else len(sizes[f"{dim}_stag"]) - 1

    def shape(self, name: str) -> Shape:
        variable = self.dataset.variables[name]
        sizes = (size * (dim != self.time_dim) for dim, size in zip(variable.dimensions, variable.shape, strict=True))
        return Shape(variable.dimensions, tuple(sizes), str(self.attrs(name).get("units", "")).strip())

    @cached_property
    def numeric(self) -> dict[str, Declaration]:
        sizes = {dim: len(own) for dim, own in self.dataset.dimensions.items()}
        return {
            name: Declaration(dims := own.dimensions, tuple(sizes[dim] for dim in dims), vars(own))
            for name, own in self.dataset.variables.items()
            if np.dtype(own.dtype).kind in "biuf"
        }

    def read(self, name: str, index: Any = ...) -> Floats:
        """Unpacked, with NaN for what is missing or was never written."""
        return read_variable(self.dataset.variables[name], index, "the runs' files")

    def at(self, step: int, name: str) -> xr.Variable:
        """A variable at one position on the time axis."""
        dims = self.dims(name)
        index = tuple(step if dim == self.time_dim else slice(None) for dim in dims)
        return xr.Variable([dim for dim in dims if dim != self.time_dim], self.read(name, index or ...))

    def axis(self, dim: str) -> xr.Variable:
        """A dimension's coordinate, or else positions from 0."""
        if dim in self.numeric and self.dims(dim) == (dim,):
            return xr.Variable(dim, np.ma.getdata(self.dataset.variables[dim][:]), self.attrs(dim))
        return xr.Variable(dim, np.arange(self.size(dim)))

    @cached_property
    def _time_variable(self) -> str | None:
        """The variable that holds the times."""
        if "Times" in self.dataset.variables and self.dims("Times"):
            return "Times"
        # A dimension of years keeps its name, as one of levels does.
        others = {name: own for name, own in self.numeric.items() if name.casefold() not in ("year", "years")}
        names = time_variables(others, coordinate_names(others)).values()
        return min(names, key=lambda name: (name.casefold() != "time", self.dims(name) != (name,)), default=None)

    @cached_property
    def time_dim(self) -> str | None:
        if self._time_variable:
            return self.dims(self._time_variable)[0]
        return next((dim for dim in self.dataset.dimensions if dim.casefold() == "time"), None)

    @cached_property
    def _stored_times(self) -> tuple[np.ndarray, dict[str, Any]]:
        """Over (step, 1), or (step, 2) if there are bounds; and the attributes by which to read them."""
        name = self._time_variable
        if name in self.numeric:
            attrs, bounds = self.attrs(name), find_bounds(self.numeric, name)
            if bounds and self.numeric[str(bounds)].shape == (*self.numeric[name].shape, 2):
                own_units = self.attrs(str(bounds)).get("units", "")
                return np.sort(self.read(str(bounds))), attrs | ({"units": own_units} if " since " in own_units else {})
            lost = bounds_name(self.numeric[name])
            return self.read(name)[:, None], attrs | ({"bounds": lost} if lost else {})
        if name and (stamped := _from_stamps(self.dataset.variables[name][:])):
            return stamped[0][:, None], stamped[1]
        return np.arange(self.size(self.time_dim) if self.time_dim else 0)[:, None], {}

    def _axis_of(self, values: Floats) -> tuple[xr.DataArray, tuple[str, ...]]:
        name = self._time_variable
        single = name is not None and self.dataset.variables[name].dtype == np.float32
        labels = tuple((key, str(value)) for key, value in self._stored_times[1].items())
        return _time_axis(tuple(values.tolist()), labels, single)

    @cached_property
    def times(self) -> TimeAxis:
        stored = self._stored_times[0]
        values = stored.mean(axis=1) if stored.shape[1] == 2 else stored[:, 0]
        written = np.flatnonzero(np.isfinite(values))
        return TimeAxis(written.tolist(), *self._axis_of(values[written]))

    def time_coordinates(self) -> dict[str, xr.DataArray]:
        """The times, and with bounds their starts and ends."""
        ends = self._stored_times[0][self.times.positions].T
        named = zip(("time_start", "time_end"), ends, strict=True) if len(ends) == 2 else ()
        return {"time": self.times.values} | {name: self._axis_of(values)[0] for name, values in named}

    @property
    def clock(self) -> str:
        """The calendar of dates, or the units of times that stay numbers."""
        time = self.times.values
        if not (len(time) and is_time(time)):
            return str(time.attrs.get("units", "no units"))
        return "standard" if time.dtype != object or "gregorian" in time.dt.calendar else time.dt.calendar

    @cached_property
    def _degrees(self) -> tuple[str, ...]:
        lat, lon = latitude_and_longitude(self.numeric)
        return (lat, lon) if lat and lon else ()

    @cached_property
    def plane(self) -> tuple[str, ...]:
        """The horizontal dimensions: (y, x), one of land points, or none."""
        if self._degrees:
            dims = (dim for name in self._degrees for dim in self.dims(name) if dim != self.time_dim)
            return tuple(dict.fromkeys(dims))
        have = {STAGGERED.get(dim, dim) for dim in self.dataset.dimensions}
        return next(
            (pair for pair in (*_PLANES, plane_axes(self.numeric)) if have.issuperset(pair) and len(pair) == 2), ()
        )

    def lat_lon(self, step: int = 0) -> tuple[xr.Variable, ...]:
        """In degrees. Empty if the file has none."""
        return tuple(in_degrees(self.at(step, name), self.attrs(name)) for name in self._degrees)

    def geometry(self, step: int = 0) -> Geometry:
        return Geometry(self.numeric, partial(self.at, step), self.plane, *(self._degrees or (None, None)))

    @cached_property
    def track(self) -> dict[int, tuple[float, ...]]:
        """By step, the latitude and longitude of the first cell, if they are stored for each. A nest may move."""
        if not (self.plane and self._degrees and all(self.time_dim in self.dims(name) for name in self._degrees)):
            return {}
        corner = [
            self.read(name, tuple(slice(None) if dim == self.time_dim else 0 for dim in self.dims(name)))
            for name in self._degrees
        ]
        places = np.nan_to_num(np.transpose(corner)).astype(np.float32).tolist()
        return {step: tuple(places[step]) for step in self.times.positions}

    def others(self, name: str) -> list[str]:
        """A variable's dimensions besides time and the plane, such as levels."""
        return [dim for dim in self.dims(name) if dim not in (self.time_dim, *self.plane)]

    def levels(self, variables: Sequence[str]) -> int:
        """The same for files whose levels are in the same places."""
        return _hashed(self.axis(dim) for name in variables for dim in self.others(name))


def _hashed(coordinates: Iterable[xr.Variable]) -> int:
    return hash(tuple(coord.to_numpy().astype(np.float32).tobytes() for coord in coordinates))


@lru_cache(maxsize=64)
def _time_axis(
    values: tuple[float, ...], attrs: tuple[tuple[str, str], ...], single: bool
) -> tuple[xr.DataArray, tuple[str, ...]]:
    """Times, and the same as text. Runs mostly share them, and decoding takes far longer than opening a file."""
    time = decoded_times(np.array(values), dict(attrs) if values else {})
    if len(time) and is_time(time):
        rounded = time["time"].variable.copy(data=time.dt.round("s").to_numpy())
        time = time.assign_coords(time=rounded)["time"]
        return time, tuple(as_stamps(time).tolist())
    # No more digits than were stored, but enough to tell 20010101.5 from the next day.
    return time, tuple(format(value, ".7g" if single else ".12g") for value in values)


def _from_stamps(raw: np.ndarray) -> tuple[Floats, dict[str, Any]] | None:
    """WRF's text, such as 2015-03-20_18:00:00, as seconds. Idealised runs are in the year 1; geogrid has no date."""
    rows = [row.tobytes().decode("ascii", "replace") if raw.ndim > 1 else str(row) for row in np.ma.getdata(raw)]
    if rows and all(row.startswith("0000-00-00") for row in rows):
        return None
    texts = ["{}T{}:{}:{}".format(*found.groups()) if (found := _STAMP.search(row)) else "NaT" for row in rows]
    try:
        seconds = (np.array(texts, dtype="M8[s]") - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")
    except ValueError as error:
        raise FailedRun("failed, with a damaged file", f"Times: {error}") from error
    return seconds, {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}


class Footprint(NamedTuple):
    """Where a file's cells are."""

    at_start: int
    """The same for files whose cells start in the same places."""
    track: tuple[tuple[float, ...], ...]
    """The places that the first cell takes, in order. Empty if the coordinates have no time."""
    reach: float
    """The grid's extent in degrees."""

    @property
    def moves(self) -> bool:
        return len(set(self.track)) > 1

    def leads_to(self, later: "Footprint") -> bool:
        """A nest that has moved between two files still covers some of the same ground."""
        if not (self.track and later.track):
            return self.at_start == later.at_start
        north, east = np.subtract(later.track[0], self.track[-1])
        step = max(abs(north), abs((east + 180) % 360 - 180))
        return bool(step < self.reach) if step or self.moves else self.at_start == later.at_start


class Header(NamedTuple):
    """What is compared between files before their values are read."""

    shapes: tuple[Shape, ...]
    levels: int
    cells: Footprint
    stamps: tuple[str, ...]
    clock: str

    @classmethod
    def of(cls, file: RunFile, variables: Sequence[str], where: str) -> "Header":
        if lacking := [name for name in variables if name not in file.numeric]:
            raise FailedRun("failed, with a variable missing", listing(lacking) + where)
        lat_lon = file.lat_lon()
        reach = max((float(np.ptp(coord.to_numpy())) for coord in lat_lon), default=0.0)
        cells = Footprint(_hashed(lat_lon), tuple(file.track.values()), reach)
        return cls(tuple(map(file.shape, variables)), file.levels(variables), cells, file.times.stamps, file.clock)

    def has_form_of(self, other: "Header") -> bool:
        """The same dimensions, units and levels."""
        return self.levels == other.levels and all(map(Shape.same_as, self.shapes, other.shapes))


class RunFiles(NamedTuple):
    """The files of one run."""

    header: Header
    """With the times and the track of all the files."""
    parts: dict[Path, int]
    """The files in the order of time, and how many of each one's times count, from its first."""

    def time_coordinates(self) -> dict[str, xr.Variable]:
        """Those that all the files have."""
        each = []
        for path, kept in self.parts.items():
            with opened(path) as file:
                each.append({name: axis[:kept] for name, axis in file.time_coordinates().items()})
        return {
            name: _joined_times([own[name] for own in each]) for name in each[0] if all(name in own for own in each)
        }


def _joined_times(axes: list[xr.DataArray]) -> xr.Variable:
    first = axes[0]
    # A run to 2300 passes the last date that NumPy holds.
    if calendar := next((axis.dt.calendar for axis in axes if axis.dtype == object), None):
        axes = [axis.convert_calendar(calendar, use_cftime=True) if axis.dtype != object else axis for axis in axes]
    # Where bounds were lost, the origin of the units helps to tell which edge the stamps are on.
    encoding = first.encoding | {"dtype": "f8"} if bounds_name(first) else {}
    return xr.Variable("time", np.concatenate([axis["time"].to_numpy() for axis in axes]), first.attrs, encoding)


def joined(member: str, headers: dict[Path, Header]) -> RunFiles:
    """One run's files as one series.

    After a restart, a file may begin with the last times of the one before. The later file then counts.
    """

    def refuse(first: Path, other: Path, fault: str) -> DataError:
        return DataError(
            f"Member {member} has more than one file, but {first} and {other} {fault}, so they are not parts of one "
            "series. Narrow the pattern to one domain or output profile."
        )

    paths = sorted(headers, key=lambda path: [_moment(stamp) for stamp in headers[path].stamps[:1]])
    parts = {path: len(headers[path].stamps) for path in paths}
    for first, other in pairwise(paths):
        earlier, later = headers[first], headers[other]
        if not earlier.stamps:
            raise refuse(first, other, "do not both have times")
        if not (earlier.has_form_of(later) and earlier.cells.leads_to(later.cells)):
            raise refuse(first, other, "differ in their grids or units")
        if earlier.clock != later.clock:
            raise refuse(first, other, f"count time differently ({earlier.clock}; {later.clock})")
        start = _moment(later.stamps[0])
        parts[first] = kept = sum(_moment(stamp) < start for stamp in earlier.stamps)
        if not kept or earlier.stamps[kept:] != later.stamps[: len(earlier.stamps) - kept]:
            raise refuse(first, other, "overlap in time")
    stamps = tuple(stamp for path, kept in parts.items() for stamp in headers[path].stamps[:kept])
    header, track = headers[paths[0]], tuple(place for path in paths for place in headers[path].cells.track)
    return RunFiles(header._replace(stamps=stamps, cells=header.cells._replace(track=track)), parts)


def _moment(stamp: str) -> tuple[float, ...]:
    """Dates of any calendar, or plain numbers, in a form that sorts."""
    return tuple(map(float, re.split(r"(?<=\d)[- T:]", stamp)))
