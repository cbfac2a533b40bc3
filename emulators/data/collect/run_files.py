"""One run's NetCDF files, whole or split in time: times, grid and variables, in WRF's form or CF's."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr

from emulators.core.types import Floats
from emulators.data.coordinates import LATITUDE, LONGITUDE, as_stamps, decoded_times, is_time, latitude_and_longitude
from emulators.data.io.netcdf import ValidRangeError, read_variable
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
        own = vars(self.dataset.variables[name]) if name in self.dataset.variables else {}
        found = {key: own[key] for key in ("units", "long_name", "calendar", "axis", "positive") if key in own}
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
    def numeric(self) -> list[str]:
        return [name for name, variable in self.dataset.variables.items() if np.dtype(variable.dtype).kind in "biuf"]

    def read(self, name: str, index: Any = ...) -> Floats:
        """Unpacked, with NaN for what is missing or was never written."""
        return read_variable(self.dataset.variables[name], index, "the runs' files")

    def at_start(self, name: str) -> xr.Variable:
        dims = self.dims(name)
        index = tuple(0 if dim == self.time_dim else slice(None) for dim in dims)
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
        dated = [n for n in self.numeric if len(self.dims(n)) == 1 and " since " in str(self.attrs(n).get("units"))]
        named = [name for name in self.numeric if name.casefold() == "time" and len(self.dims(name)) == 1]
        axes = [name for name in dated if self.dims(name) == (name,)]
        return next(iter([*named, *axes, *(n for n in dated if self.dims(n)[0].casefold() == "time")]), None)

    @cached_property
    def time_dim(self) -> str | None:
        if self._time_variable:
            return self.dims(self._time_variable)[0]
        return next((dim for dim in self.dataset.dimensions if dim.casefold() == "time"), None)

    @cached_property
    def times(self) -> TimeAxis:
        values: np.ndarray = np.arange(self.size(self.time_dim) if self.time_dim else 0)
        attrs, name, variables = {}, self._time_variable, self.dataset.variables
        if name in self.numeric:
            values, attrs = self.read(name), self.attrs(name)
            bounds = vars(variables[name]).get("bounds")
            if bounds in self.numeric and variables[bounds].shape == (len(values), 2):
                own_units = self.attrs(bounds).get("units", "")
                values = self.read(bounds).mean(axis=1)
                attrs |= {"units": own_units} if " since " in own_units else {}
        elif name:
            values, attrs = _from_stamps(variables[name][:])
        written = np.flatnonzero(np.isfinite(values))
        single = name is not None and variables[name].dtype == np.float32
        labels = tuple((key, str(value)) for key, value in attrs.items())
        return TimeAxis(written.tolist(), *_time_axis(tuple(values[written].tolist()), labels, single))

    @property
    def clock(self) -> str:
        """The calendar of dates, or the units of times that stay numbers."""
        time = self.times.values
        if not (len(time) and is_time(time)):
            return str(time.attrs.get("units", "no units"))
        return "standard" if time.dtype != object or "gregorian" in time.dt.calendar else time.dt.calendar

    @cached_property
    def _degrees(self) -> tuple[str, str] | None:
        names = (name for name in self.numeric if not re.search(r"bnds|bounds|vert|^r(lat|lon)$|^XL.*_[UV]$", name))
        return latitude_and_longitude({name: self.attrs(name) for name in names})

    @cached_property
    def plane(self) -> tuple[str, ...]:
        """The horizontal dimensions: (y, x), one of land points, or none."""
        if self._degrees:
            dims = (dim for name in self._degrees for dim in self.dims(name) if dim != self.time_dim)
            return tuple(dict.fromkeys(dims))
        have = {STAGGERED.get(dim, dim) for dim in self.dataset.dimensions}
        return next((pair for pair in _PLANES if have.issuperset(pair)), ())

    @cached_property
    def lat_lon(self) -> tuple[xr.Variable, ...]:
        """Empty if the file has none."""
        return tuple(self.at_start(name) for name in self._degrees or ())

    def others(self, name: str) -> list[str]:
        """A variable's dimensions besides time and the plane, such as levels."""
        return [dim for dim in self.dims(name) if dim not in (self.time_dim, *self.plane)]

    def grid(self, variables: Sequence[str]) -> int:
        """The same for files whose cells and levels are in the same places."""
        axes = [self.axis(dim) for name in variables for dim in self.others(name)]
        return hash(tuple(coord.to_numpy().astype(np.float32).tobytes() for coord in (*self.lat_lon, *axes)))


@lru_cache(maxsize=64)
def _time_axis(
    values: tuple[float, ...], attrs: tuple[tuple[str, str], ...], single: bool
) -> tuple[xr.DataArray, tuple[str, ...]]:
    """Times, and the same as text. Runs mostly share them, and decoding takes far longer than opening a file."""
    time = decoded_times(np.array(values), dict(attrs) if values else {})
    if len(time) and is_time(time):
        time = time.assign_coords(time=time.dt.round("s"))["time"]
        return time, tuple(as_stamps(time).tolist())
    # No more digits than were stored, but enough to tell 20010101.5 from the next day.
    return time, tuple(format(value, ".7g" if single else ".12g") for value in values)


def _from_stamps(raw: np.ndarray) -> tuple[Floats, dict[str, Any]]:
    """WRF's text, such as 2015-03-20_18:00:00, as seconds. Idealised runs are in the year 1."""
    rows = [row.tobytes().decode("ascii", "replace") if raw.ndim > 1 else str(row) for row in np.ma.getdata(raw)]
    texts = ["{}T{}:{}:{}".format(*found.groups()) if (found := _STAMP.search(row)) else "NaT" for row in rows]
    try:
        seconds = (np.array(texts, dtype="M8[s]") - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")
    except ValueError as error:
        raise FailedRun("failed, with a damaged file", f"Times: {error}") from error
    return seconds, {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}


class Header(NamedTuple):
    """What is compared between files before their values are read."""

    shapes: tuple[Shape, ...]
    grid: int
    stamps: tuple[str, ...]
    clock: str

    @classmethod
    def of(cls, file: RunFile, variables: Sequence[str], where: str) -> "Header":
        if lacking := [name for name in variables if name not in file.numeric]:
            raise FailedRun("failed, with a variable missing", listing(lacking) + where)
        return cls(tuple(map(file.shape, variables)), file.grid(variables), file.times.stamps, file.clock)


class RunFiles(NamedTuple):
    """The files of one run."""

    header: Header
    """With the times of all the files."""
    parts: dict[Path, int]
    """The files in the order of time, and how many of each one's times count, from its first."""

    def time_axis(self) -> xr.Variable:
        axes = []
        for path, kept in self.parts.items():
            with opened(path) as file:
                axes.append(file.times.values[:kept])
        # A run to 2300 passes the last date that NumPy holds.
        if calendar := next((axis.dt.calendar for axis in axes if axis.dtype == object), None):
            axes = [axis.convert_calendar(calendar, use_cftime=True) if axis.dtype != object else axis for axis in axes]
        return xr.Variable.concat([axis["time"].variable.to_base_variable() for axis in axes], "time")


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
        if earlier[:2] != later[:2]:
            raise refuse(first, other, "differ in their grids or units")
        if earlier.clock != later.clock:
            raise refuse(first, other, f"count time differently ({earlier.clock}; {later.clock})")
        start = _moment(later.stamps[0])
        parts[first] = kept = sum(_moment(stamp) < start for stamp in earlier.stamps)
        if not kept or earlier.stamps[kept:] != later.stamps[: len(earlier.stamps) - kept]:
            raise refuse(first, other, "overlap in time")
    stamps = tuple(stamp for path, kept in parts.items() for stamp in headers[path].stamps[:kept])
    return RunFiles(headers[paths[0]]._replace(stamps=stamps), parts)


def _moment(stamp: str) -> tuple[float, ...]:
    """Dates of any calendar, or plain numbers, in a form that sorts."""
    return tuple(map(float, re.split(r"(?<=\d)[- T:]", stamp)))
