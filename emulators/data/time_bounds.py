"""CF time bounds: the interval that each stamp of a time axis stands for, from its bounds or else from the stamps."""

from collections.abc import Hashable
from datetime import timedelta
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.coordinates import (
    Described,
    Variables,
    as_dates,
    as_stamps,
    counts_time,
    decoded_times,
    has_date_units,
    is_time,
    shared_along,
)

Side: TypeAlias = Literal["start", "inside", "end"]

STAMPED_AT = "stamped_at"
"""An attribute of a time coordinate, a `Side`, which keeps what its bounds showed once they are left behind."""
INSTANT, DAY, MONTH, YEAR = "%Y-%m-%d %H:%M:%S", "%Y-%m-%d", "%Y-%m", "%Y"
_ENDS, _CLOCK = ("start", "end"), ("units", "calendar")


def bounds_name(variable: Described) -> Hashable:
    """The variable that its CF attribute `bounds` names, or None."""
    return variable.attrs.get("bounds", getattr(variable, "encoding", {}).get("bounds"))


def find_bounds(variables: Variables, name: Hashable) -> Hashable:
    """The variable that holds a coordinate's bounds: the one it names, or else one with a usual name; or None."""
    names = (bounds_name(variables[name]), f"{name}_bnds", f"{name}_bounds")
    return next((own for own in names if own in variables and {*variables[name].dims} < {*variables[own].dims}), None)


def time_bounds(source: xr.Dataset | xr.DataArray, name: Hashable) -> xr.DataArray | None:
    """The start and end of each step, over (step, 2), with the units and calendar that they go by.

    An array has them only as the coordinates that `with_time_bounds` gives it.
    """
    time, (dim,) = source[name], source[name].dims
    if all(f"{name}_{end}" in source.coords for end in _ENDS):
        ends = [as_dates(source[f"{name}_{end}"]) for end in _ENDS]
        bounds = xr.Variable((dim, "end"), np.stack(ends, axis=1), ends[0].attrs)
    elif isinstance(source, xr.Dataset) and (found := find_bounds(source.variables, name)):
        bounds = source.variables[found]
        pairs = [other for other, size in bounds.sizes.items() if size == 2 and other != dim]
        if not pairs:
            return None
        bounds = shared_along(bounds, {*bounds.dims} - {dim, pairs[-1]}, repr(found)).transpose(dim, ...)
    else:
        return None
    if bounds.isnull().any() or not (is_time(bounds) or bounds.dtype.kind in "iuf"):
        return None
    # Bounds usually go by the units of their axis, but xarray may give them others.
    given = time.encoding | time.attrs | (bounds.attrs if has_date_units(bounds) else {})
    attrs = {key: given[key] for key in _CLOCK if key in given and not is_time(bounds)}
    return xr.DataArray(np.sort(bounds.to_numpy(), axis=1), dims=(dim, "end"), name=name, attrs=attrs)


def with_time_bounds(array: xr.DataArray, dataset: xr.Dataset) -> xr.DataArray:
    """One of a dataset's variables, with its time bounds as the coordinates `NAME_start` and `NAME_end`."""
    for dim in array.dims:
        dated = dim in dataset.coords and counts_time(dim, dataset.variables[dim])
        if dated and (bounds := time_bounds(dataset, dim)) is not None:
            ends = {f"{dim}_{end}": (dim, bounds.to_numpy()[:, i], bounds.attrs) for i, end in enumerate(_ENDS)}
            array = array.assign_coords(ends)
    return array


def with_stamps_placed(dataset: xr.Dataset) -> xr.Dataset:
    """With `STAMPED_AT` on each time axis that has or had bounds. Some models stamp January with 1 February."""
    for name, time in dataset.coords.items():
        if time.ndim != 1 or not time.size or not counts_time(name, time):
            continue
        side: Side | None = None
        if (bounds := time_bounds(dataset, name)) is not None:
            # A few steps tell, and dates are slow to decode.
            dates = [as_dates(own[-3:]) for own in (time, *bounds.transpose())]
            if all(map(is_time, dates)):
                stamps, start, end = (as_stamps(own).tolist() for own in dates)
                side = "start" if stamps == start else "end" if stamps == end else "inside"
        elif bounds_name(time) and is_time(whole := as_dates(time)):
            side = stamped_at(whole)
        if side:
            dataset = dataset.copy()
            dataset[name].attrs[STAMPED_AT] = side
    return dataset


class Step(NamedTuple):
    """What the stamps of a time axis stand for: instants, days, months or years."""

    form: str
    """The format that names one step."""
    on_edge: bool = False
    """Whether the stamps lie where one step ends and the next starts, and so could stand for either."""


def step_of(dates: xr.DataArray) -> Step:
    """Only stamps at the start, middle or last day of a step count. One on 15 July is no year's."""
    if dates.ndim != 1 or dates.isnull().any():
        return Step(INSTANT)
    dates = _rounded(dates)
    shortest = pd.to_timedelta(np.diff(np.sort(dates.to_numpy()))).min() / pd.Timedelta(days=1) if len(dates) > 1 else 1
    month, day, last = (part.to_numpy() for part in (dates.dt.month, dates.dt.day, dates.dt.days_in_month))
    hour = (dates.dt.hour + dates.dt.minute / 60 + dates.dt.second / 3600).to_numpy()
    midnight = bool((hour == 0).all())
    if 359 <= shortest <= 367:
        date = 100 * month + day
        if (date == 101).all() or ((date >= 630) & (date <= 703)).all() or (date >= 1230).all():
            return Step(YEAR, midnight and date[0] == 101)
    if 27 <= shortest <= 32 and ((day == 1).all() or ((day >= 14) & (day <= 17)).all() or (day == last).all()):
        return Step(MONTH, midnight and day[0] == 1)
    # The mean of a day's half-hourly stamps is 11:45 or 12:15. Late evening may be the next day in another time zone.
    if shortest >= 1 and (midnight or (abs(hour - 12) <= 1).all()):
        return Step(DAY, midnight)
    return Step(INSTANT)


def stamped_at(dates: xr.DataArray) -> Side | None:
    """Where in their steps the stamps lie, or None if they are on edges and nothing shows which.

    Bounds that an axis names may have been dropped, as they are when one variable is taken from a file. Its stamps
    then end their steps if that alone makes whole years, and start them if the first is 1 January and its origin.
    """
    if not step_of(dates).on_edge:
        return "inside"
    if STAMPED_AT in dates.attrs or not bounds_name(dates):
        return dates.attrs.get(STAMPED_AT)
    if whole_years_if(dates) == "end":
        return "end"
    origin = decoded_times(np.zeros(1), {key: dates.encoding[key] for key in _CLOCK if key in dates.encoding})
    first = min(as_stamps(dates))
    return "start" if is_time(origin) and as_stamps(origin)[0] == first and "-01-01 " in first else None


def whole_years_if(dates: xr.DataArray) -> Side | None:
    """Which edge of its day or month each stamp must mark, for the axis to be whole years."""
    days, form = sorted(as_stamps(_rounded(dates), DAY)), step_of(dates).form
    sides: dict[tuple[str, str, str], Side] = {
        (MONTH, "02-01", "01-01"): "end",
        (DAY, "01-02", "01-01"): "end",
        (MONTH, "01-01", "12-01"): "start",
        (DAY, "01-01", "12-30" if dates.dt.calendar == "360_day" else "12-31"): "start",
    }
    return sides.get((form, days[0][-5:], days[-1][-5:]))


def inside_steps(dates: xr.DataArray) -> xr.DataArray:
    """The dates of days, months or years, with any that end their steps moved back into them."""
    second = np.timedelta64(1, "s") if dates.dtype.kind == "M" else timedelta(seconds=1)
    back = int(stamped_at(dates) == "end") * second
    return xr.DataArray(_rounded(dates).to_numpy() - back, dims=dates.dims)


def _rounded(dates: xr.DataArray) -> xr.DataArray:
    """JULES counts seconds in float32, so its midnights are minutes out after a century."""
    return dates.dt.round("15min" if dates.encoding.get("dtype") == np.float32 else "s")
