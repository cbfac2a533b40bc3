"""CF coordinates: recognising latitudes, longitudes and dates, and aligning an array with a field's grid by them."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar
from warnings import catch_warnings

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.names import named
from emulators.errors import DataError, listing, warn

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

STAMPED_AT = "stamped_at"
"""An attribute of a time coordinate, `start` or `end`, which keeps what its bounds showed once they are left behind."""
_INSTANT, _DAY, _MONTH, _YEAR = "%Y-%m-%d %H:%M:%S", "%Y-%m-%d", "%Y-%m", "%Y"

LATITUDE = ("lat", "latitude", "nav_lat", "xlat")
LONGITUDE = ("lon", "longitude", "long", "nav_lon", "xlong")
"""The usual names, in any case."""
_SHORT_NAMES = dict.fromkeys(LATITUDE, "lat") | dict.fromkeys(LONGITUDE, "lon")


def aligned(
    array: xr.DataArray, grid: xr.DataArray, what: str, other: str, *, keep: Hashable = None, whole: bool = False
) -> xr.DataArray:
    """`array` over the dimensions of `grid`, after `keep`, with NaN in the cells that it does not reach.

    It may cover less of the grid, or go on beyond it, unless it must be the `whole` grid.
    """
    array, grid = _with_dims(decoded(array), grid, what, other, keep), decoded(grid)
    takes = {}
    for dim in grid.dims:
        if dim in array.indexes and dim in grid.indexes:
            takes[dim] = _positions(array[dim], grid[dim], what, other)
        elif array.sizes[dim] != grid.sizes[dim] or (
            grid.sizes[dim] > 1 and (dim in array.indexes) != (dim in grid.indexes)
        ):
            raise DataError(
                f"{what} cannot be lined up with {other} along {dim!r}: they have {array.sizes[dim]:,} and "
                f"{grid.sizes[dim]:,} values, and do not both have a coordinate."
            )
        if whole and dim in takes and not (takes[dim] >= 0).sum() == grid.sizes[dim] == array.sizes[dim]:
            raise DataError(f"{what} has other values of {dim!r} than {other}.")
    array = array.isel({dim: np.maximum(at, 0) for dim, at in takes.items()})
    for name, coord in grid.coords.items():
        # Land points and curvilinear grids have their places in coordinates that are not dimensions.
        if coord.ndim and name in array.coords and not set(coord.dims) & set(takes):
            given, wanted = _keys(array[name].transpose(*coord.dims), coord, what, other)
            if not (_same(given, wanted, coord) | (pd.isna(given) & pd.isna(wanted))).all():
                raise DataError(f"{what} has other values of {name!r} than {other}, or has them in another order.")
    for dim, at in takes.items():
        array = array.where(xr.DataArray(at >= 0, dims=[dim])) if (at < 0).any() else array
    return xr.DataArray(array.variable.transpose(..., *grid.dims), grid.coords)


def leap_days_left_out(array: xr.DataArray, grid: xr.DataArray) -> int:
    """How many of the array's values `aligned` leaves out because they fall on a 29 February that the grid skips."""
    array, grid = decoded(array), decoded(grid)
    times = [[side[dim] for dim in side.dims if is_time(side[dim])] for side in (array, grid)]
    if not all(times):
        return 0
    given, wanted = times[0][0], times[1][0]
    return int(array.isel({given.name: _extra_leap_days(given, wanted)}).count())


def is_latitude(coord: xr.DataArray) -> bool:
    """Whether a coordinate is a latitude, by its name or its CF units."""
    return _usual(coord.name) == "lat" or coord.attrs.get("units") in ("degrees_north", "degree_north", "degrees_N")


def is_longitude(coord: xr.DataArray) -> bool:
    """Whether a coordinate is a longitude, by its name or its CF units."""
    return _usual(coord.name) == "lon" or coord.attrs.get("units") in ("degrees_east", "degree_east", "degrees_E")


def latitude_and_longitude(variables: Mapping[Any, Mapping[Any, Any]]) -> tuple[str, str] | None:
    """Their names among variables with these attributes: a usual name, or else the first with such units."""
    bare = [xr.DataArray(0, name=name, attrs=attrs) for name, attrs in variables.items()]
    lat = named(variables, LATITUDE) or next((str(array.name) for array in bare if is_latitude(array)), None)
    lon = named(variables, LONGITUDE) or next((str(array.name) for array in bare if is_longitude(array)), None)
    return (lat, lon) if lat and lon else None


def is_time(coord: xr.DataArray) -> bool:
    """Whether a coordinate holds dates, in any calendar."""
    return coord.dtype.kind == "M" or (coord.dtype == object and hasattr(coord.to_numpy().flat[0], "calendar"))


def has_date_units(variable: xr.DataArray | xr.Variable) -> bool:
    """Whether it counts time as CF does, as in `days since 1850-01-01`."""
    return " since " in str(variable.attrs.get("units"))


def bounds_name(variable: xr.DataArray | xr.Variable) -> Hashable:
    """The variable that its CF attribute `bounds` names, or None."""
    return variable.attrs.get("bounds", variable.encoding.get("bounds"))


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


def as_stamps(dates: xr.DataArray, form: str = _INSTANT) -> np.ndarray:
    """Dates as text, which is the same in every calendar."""
    return dates.dt.strftime(form).to_numpy().astype(str).ravel()


def with_stamps_placed(dataset: xr.Dataset) -> xr.Dataset:
    """With `STAMPED_AT` on each time axis whose bounds show it. Some models stamp January with 1 February."""
    for name, time in dataset.coords.items():
        bounds = dataset.variables.get(bounds_name(time))
        is_dated = time.dtype.kind in "MO" or has_date_units(time)
        if bounds is None or not is_dated or bounds.shape != (time.size, 2) or time.ndim != 1:
            continue
        if (bounds.dtype.kind in "iuf") != (time.dtype.kind in "iuf"):
            continue
        at_start, at_end = (bounds.to_numpy() == time.to_numpy()[:, None]).all(axis=0)
        if at_start != at_end:
            dataset = dataset.copy()
            dataset[name].attrs[STAMPED_AT] = "start" if at_start else "end"
    return dataset


class _Steps(NamedTuple):
    """What the stamps of a time axis stand for: instants, days, months or years."""

    form: str
    """The format that names one step."""
    on_edge: bool = False
    """Whether the stamps lie where one step ends and the next starts, and so could stand for either."""


def _step_names(given: xr.DataArray, wanted: xr.DataArray, what: str, other: str) -> tuple[np.ndarray, np.ndarray]:
    """Two axes of dates as text, which is equal where they mean the same step.

    If both are daily, monthly or yearly, that is the day, month or year. Otherwise it is the very instant.
    """
    places = [axis.attrs.get(STAMPED_AT) for axis in (given, wanted)]
    axes = [axis.dt.round("s") for axis in (given, wanted)]
    instants = [as_stamps(axis, _INSTANT) for axis in axes]
    if np.array_equal(instants[0], instants[1]) and set(places) != {"start", "end"}:
        return instants[0], instants[1]
    steps = [_steps(axis) for axis in axes]
    if steps[0].form != steps[1].form or steps[0].form == _INSTANT:
        return instants[0], instants[1]
    for own, facing, (name, facing_name) in ((0, 1, (what, other)), (1, 0, (other, what))):
        if not steps[own].on_edge or places[own]:
            continue
        if places[facing] == "end":
            warn(
                f"The stamps of {facing_name} mark the end of each step, by its time bounds. {name} has no bounds, so "
                "its stamps are taken to do so too. If they mark the start, move them to the middle of each step."
            )
            return instants[0], instants[1]
        if not steps[facing].on_edge and _ends_whole_years(axes[own], steps[own].form):
            raise DataError(
                f"{name} runs from {min(instants[own])} to {max(instants[own])}, so its stamps may mark the end of "
                f"each step, and those of {facing_name} do not. Give it time bounds, or give both the same dates."
            )
    given, wanted = (
        _shifted(axis) if place == "end" and step.on_edge else axis
        for axis, place, step in zip(axes, places, steps, strict=True)
    )
    return as_stamps(given, steps[0].form), as_stamps(wanted, steps[0].form)


def _extra_leap_days(given: xr.DataArray, wanted: xr.DataArray) -> np.ndarray:
    """Which of the given dates are a 29 February within a wanted period that has no such day."""
    have, want = as_stamps(given, _DAY), as_stamps(wanted, _DAY)
    if given.dt.calendar == "360_day" or np.char.endswith(want, "02-29").any():
        return np.zeros(len(have), dtype=bool)
    return np.char.endswith(have, "02-29") & (have > min(want)) & (have < max(want))


def _shifted(dates: xr.DataArray) -> xr.DataArray:
    """Back into the steps that they end."""
    second = np.timedelta64(1, "s") if dates.dtype.kind == "M" else timedelta(seconds=1)
    return xr.DataArray(dates.to_numpy() - second, dims=dates.dims)


def _steps(dates: xr.DataArray) -> _Steps:
    """Only stamps at the start, middle or last day of a step count. One on 15 July is no year's."""
    if dates.ndim != 1 or dates.isnull().any():
        return _Steps(_INSTANT)
    shortest = pd.to_timedelta(np.diff(np.sort(dates.to_numpy()))).min() / pd.Timedelta(days=1) if len(dates) > 1 else 1
    month, day, last = (part.to_numpy() for part in (dates.dt.month, dates.dt.day, dates.dt.days_in_month))
    hour = (dates.dt.hour + dates.dt.minute / 60 + dates.dt.second / 3600).to_numpy()
    midnight = bool((hour == 0).all())
    if 359 <= shortest <= 367:
        date = 100 * month + day
        if (date == 101).all() or ((date >= 630) & (date <= 703)).all() or (date >= 1230).all():
            return _Steps(_YEAR, midnight and date[0] == 101)
    if 27 <= shortest <= 32 and ((day == 1).all() or ((day >= 14) & (day <= 17)).all() or (day == last).all()):
        return _Steps(_MONTH, midnight and day[0] == 1)
    # The mean of a day's half-hourly stamps is 11:45 or 12:15. Late evening may be the next day in another time zone.
    if shortest >= 1 and (midnight or (abs(hour - 12) <= 1).all()):
        return _Steps(_DAY, midnight)
    return _Steps(_INSTANT)


def _ends_whole_years(dates: xr.DataArray, form: str) -> bool:
    """From 1 February or 2 January to 1 January: whole years, if each stamp ends its step."""
    days = sorted(as_stamps(dates, _DAY))
    return days[-1].endswith("01-01") and days[0].endswith({_MONTH: "02-01", _DAY: "01-02"}.get(form, "never"))


def _usual(name: Hashable) -> str:
    return _SHORT_NAMES.get(str(name).casefold(), str(name).casefold())


def _with_dims(array: xr.DataArray, grid: xr.DataArray, what: str, other: str, keep: Hashable) -> xr.DataArray:
    """Allow for `latitude` against `lat`, and for dimensions of one value."""
    names = {_usual(name): name for name in (*grid.coords, *grid.dims)}
    own = {*array.coords, *array.dims}
    array = array.rename({name: new for name in own if (new := names.get(_usual(name), name)) not in own})
    array = array.squeeze([dim for dim, size in array.sizes.items() if size == 1 and dim not in (*grid.dims, keep)])
    for dim, size in grid.sizes.items():
        if dim not in array.dims and (size == 1 or (dim in array.coords and not array[dim].ndim)):
            array = array.expand_dims([dim])
    if (dims := [dim for dim in array.dims if dim != keep]) and set(dims) == set(grid.dims):
        return array
    if dims or grid.dims:
        raise DataError(f"{what} has dimensions ({listing(dims)}), but {other} has ({listing(grid.dims)}).")
    return array


def _kind(coord: xr.DataArray) -> str:
    return "dates" if is_time(coord) else "text" if coord.dtype.kind in "OSUT" else "numbers"


def _keys(given: xr.DataArray, wanted: xr.DataArray, what: str, other: str) -> tuple[np.ndarray, np.ndarray]:
    """Both coordinates as numbers or as text. Dates go by the step that they stand for, in any calendar."""
    kinds = [_kind(given), _kind(wanted)]
    units = [str(coord.attrs.get("units", "")) for coord in (given, wanted)]
    angle = is_latitude(wanted) or is_longitude(wanted)
    if kinds[0] == kinds[1] == "numbers" and all(units) and not angle and len({u.replace(" ", "") for u in units}) > 1:
        kinds = units
    if kinds[0] != kinds[1]:
        raise DataError(f"{what} gives {wanted.name!r} in {kinds[0]}, but {other} gives it in {kinds[1]}.")
    if kinds[0] == "dates":
        return _step_names(given, wanted, what, other)

    def key(coord: xr.DataArray) -> np.ndarray:
        values = coord.to_numpy().ravel()
        if coord.dtype.kind == "m":
            return values / np.timedelta64(1, "s")
        return values.astype(str if kinds[0] == "text" else float)

    return key(given), key(wanted)


def _same(given: np.ndarray, wanted: np.ndarray, coord: xr.DataArray) -> np.ndarray:
    """Equal, but for float32 storage or a few decimals fewer."""
    if wanted.dtype.kind != "f":
        return given == wanted
    gap = (given - wanted + 180) % 360 - 180 if is_longitude(coord) else given - wanted
    steps = np.diff(np.unique(coord.to_numpy().astype(float))) if coord.dtype.kind != "m" else np.zeros(1)
    step = np.nanmin(steps, initial=np.inf)
    rounding = 2e-7 * (360 if is_longitude(coord) else np.abs(wanted))
    return np.abs(gap) <= np.minimum(np.maximum(rounding, 0.01 * step if np.isfinite(step) else 0), 0.25 * step)


def _positions(given: xr.DataArray, wanted: xr.DataArray, what: str, other: str) -> np.ndarray:
    """Where each wanted value is among the given ones, or -1."""
    have, want = _keys(given, wanted, what, other)
    if np.array_equal(have, want):
        return np.arange(len(want))
    if is_longitude(wanted) and want.dtype.kind == "f":
        # Into the grid's own turn of the circle, from just below its first value.
        start = want.min() - 0.25 * np.diff(np.unique(want)).min(initial=1.0)
        have = (have - start) % 360 + start
    order = np.argsort(want)
    right = np.searchsorted(want[order], have).clip(max=len(want) - 1)
    found = np.full(len(have), -1)
    for near in (order[right], order[np.maximum(right - 1, 0)]):
        found = np.where(_same(have, want[near], wanted), near, found)
    between = (found < 0) & (have > want[order[0]]) & (have < want[order[-1]])
    if is_time(wanted):
        between &= ~_extra_leap_days(given, wanted)
    if want.dtype.kind == "f" and is_longitude(wanted) and len(want) > 2:
        # A region across the meridian leaves a wide gap between its two halves, which is outside it.
        steps = np.diff(want[order])
        between &= steps[np.maximum(right - 1, 0)] < 3 * np.median(steps)
    if (found < 0).all() or (between.any() and (is_time(wanted) or want.dtype.kind == "f")):
        odd = have[between] if between.any() else have
        mend = "Regrid it, or select the values that both have"
        if is_time(wanted):
            mend = "Give both the same dates, with NaN where one has no value"
            if given.dt.calendar != wanted.dt.calendar:
                mend = f"Their calendars are {given.dt.calendar} and {wanted.dt.calendar}. {mend}"
        raise DataError(
            f"{what} has {wanted.name} = {listing(odd, 3)}, and {other} does not: it has {listing(want, 3)}. {mend}."
        )
    if (repeated := pd.Index(found).duplicated() & (found >= 0)).any():
        raise DataError(f"{what} has {wanted.name} = {want[found[repeated][0]]} more than once.")
    positions = np.full(len(want), -1)
    positions[found[found >= 0]] = np.flatnonzero(found >= 0)
    return positions
