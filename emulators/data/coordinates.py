"""CF coordinates: which variables are latitude, longitude and time, whatever their names; and decoding dates."""

import re
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any, Literal, Protocol, TypeAlias, TypeVar
from warnings import catch_warnings

import numpy as np
import xarray as xr

from emulators.errors import DataError

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)


class Described(Protocol):
    """A variable, as the header of its file describes it."""

    @property
    def dims(self) -> tuple[Hashable, ...]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def attrs(self) -> Mapping[Any, Any]: ...


Variables: TypeAlias = Mapping[Any, Described]

LATITUDE = ("lat", "latitude", "nav_lat", "xlat", "xlat_m", "latixy")
LONGITUDE = ("lon", "longitude", "long", "nav_lon", "xlong", "xlong_m", "longxy")
"""The usual names, in any case. They serve where there are no attributes, as in a table."""
_DEGREES = re.compile(r"deg(?:ree)?s?[ _-]?(?:(?P<lat>n|north|latitude)|(?P<lon>e|east|longitude))", re.IGNORECASE)
"""CF's spellings, and those of JULES and WPS."""
_PLANE_AXES = {
    "y": ("grid_latitude", "projection_y_coordinate"),
    "x": ("grid_longitude", "projection_x_coordinate"),
}
_NO_CENTRES = re.compile(r"bnds|bounds|vert(ices|ex)|^r(lat|lon)$|^XL(AT|ONG)_[UVC]$")
"""Corners, faces and rotated axes, which files often give the units of a true latitude or longitude."""


def axis_of(name: Hashable, attrs: Mapping[Any, Any]) -> Literal["lat", "lon"] | None:
    """Whether a variable is a latitude or a longitude, by its standard name, its units, or else its names."""
    standard = str(attrs.get("standard_name"))
    if any(standard in names for names in _PLANE_AXES.values()):
        return None
    units = _DEGREES.fullmatch(str(attrs.get("units")).strip())
    for word in (standard, units and units.lastgroup, str(name).casefold(), str(attrs.get("long_name")).casefold()):
        if word in LATITUDE or word in LONGITUDE:
            return "lat" if word in LATITUDE else "lon"
    return None


def is_latitude(coord: xr.DataArray) -> bool:
    """Whether a coordinate is a latitude."""
    return axis_of(coord.name, coord.attrs) == "lat"


def is_longitude(coord: xr.DataArray) -> bool:
    """Whether a coordinate is a longitude."""
    return axis_of(coord.name, coord.attrs) == "lon"


def latitude_and_longitude(variables: Variables) -> tuple[str | None, str | None]:
    """The variables that place the cells' centres.

    Of several, one with a usual name comes first, then one that CF makes a coordinate, then the earliest.
    """
    bounds = {str(variable.attrs.get("bounds")) for variable in variables.values()}
    coordinates, usual = coordinate_names(variables), (*LATITUDE, *LONGITUDE)

    def rank(name: str) -> tuple[int, bool]:
        return (*usual, name.casefold()).index(name.casefold()), name not in coordinates

    found: dict[str | None, list[str]] = {"lat": [], "lon": [], None: []}
    for name, variable in variables.items():
        found[axis_of(name, variable.attrs)].append(str(name))
    lat, lon = (
        [name for name in found[axis] if not (name in bounds or _NO_CENTRES.search(name))] for axis in ("lat", "lon")
    )
    return min(lat, key=rank, default=None), min(lon, key=rank, default=None)


def with_places(array: xr.DataArray, dataset: xr.Dataset, runs: Hashable = None) -> xr.DataArray:
    """One of a dataset's variables, with the latitude and longitude of its cells among its coordinates.

    JULES does not always list them as such. A pair that runs along time alone, or differs between `runs`, is a track.
    """
    along = {runs, *time_variables(dataset.variables, dataset.coords)}
    own = {name: other for name, other in dataset.variables.items() if name != array.name and {*other.dims} - along}
    lat, lon = latitude_and_longitude({name: other for name, other in own.items() if {*other.dims} <= {*array.dims}})
    if lat and lon:
        with suppress(DataError):
            return array.assign_coords({name: shared_along(own[name], [runs], name).compute() for name in (lat, lon)})
    return array


def plane_axes(variables: Variables) -> tuple[str, ...]:
    """The dimensions (y, x) of a projected or rotated grid, where their coordinates say so."""
    return tuple(
        str(name)
        for axis, standard in _PLANE_AXES.items()
        for name, own in variables.items()
        if own.dims == (name,) and (own.attrs.get("standard_name") in standard or own.attrs.get("axis") == axis.upper())
    )


def in_degrees(angle: xr.Variable, attrs: Mapping[Any, Any]) -> xr.Variable:
    """A latitude or longitude with these attributes. The meshes of ICON and MPAS are in radians."""
    in_radians = str(attrs.get("units")).lower().startswith("rad")
    return xr.Variable(angle.dims, np.rad2deg(angle.to_numpy().astype(float))) if in_radians else angle


def coordinate_names(variables: Variables) -> set[Hashable]:
    """CF's coordinates: variables named as their dimension, and those that another lists among its `coordinates`."""
    listed = {word for own in variables.values() for word in str(own.attrs.get("coordinates", "")).split()}
    return {name for name, own in variables.items() if own.dims == (name,) or name in listed}


def time_variables(variables: Variables, coordinates: Collection[Hashable]) -> dict[Hashable, str]:
    """For each dimension that is time, the variable that dates it.

    That is a coordinate which CF marks as time, or any variable with such a name or along a dimension so named.
    """
    found: dict[Hashable, str] = {}
    axes = {name: own for name, own in variables.items() if len(own.dims) == 1}
    for name, own in sorted(axes.items(), key=lambda item: (item[1].dims != item[:1], not _is_named_time(item[0]))):
        may_be = name in coordinates or _is_named_time(name) or str(own.dims[0]).casefold() == "time"
        if may_be and counts_time(name, own):
            found.setdefault(own.dims[0], str(name))
    return found


def counts_time(name: Hashable, variable: Described) -> bool:
    """Whether a variable is time, by its CF attributes, its dates or its name."""
    attrs = variable.attrs
    marked = attrs.get("axis") == "T" or attrs.get("standard_name") == "time" or has_date_units(variable)
    return marked or _is_named_time(name) or (isinstance(variable, xr.Variable | xr.DataArray) and is_time(variable))


def _is_named_time(name: Hashable) -> bool:
    return str(name).casefold() in ("time", "year", "years")


def shared_along(variable: xr.Variable, dims: Collection[Hashable], what: str) -> xr.Variable:
    """Without those dimensions, along which it only repeats, as coordinates do once files have been concatenated."""
    if not (dims := [dim for dim in variable.dims if dim in dims]):
        return variable
    rest = [dim for dim in variable.dims if dim not in dims]
    copies = variable.transpose(*dims, *rest).to_numpy().reshape(-1, *(variable.sizes[dim] for dim in rest))
    known = copies == copies
    first = np.take_along_axis(copies, known.argmax(axis=0)[None], axis=0)
    if (known & (copies != first)).any():
        raise DataError(f"{what} changes along {dims[0]!r}. Select a part over which it stays the same.")
    return xr.Variable(rest, first[0], variable.attrs, variable.encoding)


def is_time(coord: xr.DataArray | xr.Variable) -> bool:
    """Whether a coordinate holds dates, in any calendar."""
    if coord.dtype != object:
        return coord.dtype.kind == "M"
    return coord.size > 0 and hasattr(coord.to_numpy().flat[0], "calendar")


def has_date_units(variable: Described) -> bool:
    """Whether it counts time as CF does, as in `days since 1850-01-01`."""
    return " since " in str(variable.attrs.get("units"))


def decoded(array: Labelled) -> Labelled:
    """With coordinates as dates, where their units and calendar allow. `months since` stays a number."""
    for name, coord in array.coords.items():
        if has_date_units(coord):
            # Dates that NumPy cannot hold, such as an idealised run's, serve as well in cftime.
            with suppress(ValueError, OverflowError), catch_warnings(action="ignore", category=xr.SerializationWarning):
                array = array.assign_coords({name: xr.coders.CFDatetimeCoder().decode(coord.variable).load()})
    return array


def decoded_times(values: np.ndarray, attrs: Mapping[Any, Any]) -> xr.DataArray:
    """A coordinate `time` with these CF attributes, as dates where they allow."""
    return decoded(xr.DataArray(values, {"time": ("time", values, attrs)}, "time"))["time"]


def as_dates(time: xr.DataArray) -> xr.DataArray:
    """Any variable of times as `decoded_times`, remembering how it was stored."""
    dates = decoded_times(time.to_numpy(), time.attrs)
    dates.encoding = {"dtype": time.dtype} | time.encoding | dates.encoding
    return dates


def as_stamps(dates: xr.DataArray, form: str = "%Y-%m-%d %H:%M:%S") -> np.ndarray:
    """Dates as text, which is the same in every calendar."""
    return dates.dt.strftime(form).to_numpy().astype(str).ravel()
