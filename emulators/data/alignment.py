"""Aligning an array with a field's grid by their coordinates. Nothing is interpolated."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.coordinates import as_stamps, axis_of, decoded, is_latitude, is_longitude, is_time
from emulators.data.time_bounds import (
    DAY,
    INSTANT,
    STAMPED_AT,
    bounds_name,
    inside_steps,
    stamped_at,
    step_of,
    whole_years_if,
)
from emulators.data.units import same_units
from emulators.errors import DataError, listing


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
        elif array.sizes[dim] != grid.sizes[dim] or not (
            _goes_by_position(array, dim) and _goes_by_position(grid, dim)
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


def _goes_by_position(array: xr.DataArray, dim: Hashable) -> bool:
    """Whether a dimension has no coordinate, or one that says no more than each value's position does."""
    index = array.get_index(dim)
    return len(index) == 1 or (index.dtype.kind == "i" and index.equals(pd.RangeIndex(len(index))))


def leap_days_left_out(array: xr.DataArray, grid: xr.DataArray) -> int:
    """How many of the array's values `aligned` leaves out because they fall on a 29 February that the grid skips."""
    array, grid = decoded(array), decoded(grid)
    times = [[side[dim] for dim in side.dims if is_time(side[dim])] for side in (array, grid)]
    if not all(times):
        return 0
    given, wanted = times[0][0], times[1][0]
    return int(array.isel({given.name: _extra_leap_days(given, wanted)}).count())


def _step_names(given: xr.DataArray, wanted: xr.DataArray, what: str, other: str) -> tuple[np.ndarray, np.ndarray]:
    """Two axes of dates as text, which is equal where they mean the same step.

    If both are daily, monthly or yearly, that is the day, month or year. Otherwise it is the very instant.
    """
    axes = given, wanted
    instants = [as_stamps(axis.dt.round("s")) for axis in axes]
    if np.array_equal(instants[0], instants[1]) and {axis.attrs.get(STAMPED_AT) for axis in axes} != {"start", "end"}:
        return instants[0], instants[1]
    sides, forms = [stamped_at(axis) for axis in axes], [step_of(axis).form for axis in axes]
    if forms[0] != forms[1] or forms[0] == INSTANT:
        return instants[0], instants[1]
    one_model = bounds_name(given) and len({(bounds_name(axis), axis.dt.calendar) for axis in axes}) == 1
    for own, facing, name, facing_name in ((0, 1, what, other), (1, 0, other, what)):
        if sides[own] is not None:
            continue
        fits = whole_years_if(axes[own])
        if (sides[facing] == "end" and (one_model or fits == "end")) or (one_model and sides[facing] is None):
            return instants[0], instants[1]
        dropped = bounds_name(axes[own]) and (forms[own] != DAY or sides[facing] == "end")
        if dropped or fits == "end" != whole_years_if(axes[facing]) or (sides[facing] == "end" and fits != "start"):
            raise DataError(
                f"{name} runs from {min(instants[own])} to {max(instants[own])}, so its stamps may mark the end of "
                f"each step or its start, and cannot be matched with those of {facing_name}. Give it time bounds, move "
                "its stamps to the middle of each step, or give both the same dates."
            )
    return as_stamps(inside_steps(given), forms[0]), as_stamps(inside_steps(wanted), forms[0])


def _extra_leap_days(given: xr.DataArray, wanted: xr.DataArray) -> np.ndarray:
    """Which of the given dates are a 29 February within a wanted period that has no such day."""
    have, want = as_stamps(given, DAY), as_stamps(wanted, DAY)
    if given.dt.calendar == "360_day" or np.char.endswith(want, "02-29").any():
        return np.zeros(len(have), dtype=bool)
    return np.char.endswith(have, "02-29") & (have > min(want)) & (have < max(want))


def _roles(array: xr.DataArray) -> dict[str, Hashable]:
    """The names of its coordinates and dimensions, by what they are: `lat`, `lon`, `time`, or else their own name."""
    roles = {str(name).casefold(): name for name in (*array.coords, *array.dims)}
    for name in sorted(roles.values(), key=lambda name: name not in array.dims, reverse=True):
        coord = array[name]
        if role := axis_of(name, coord.attrs) or ("time" if name in array.dims and is_time(coord) else None):
            roles[role] = name
    return roles


def _with_dims(array: xr.DataArray, grid: xr.DataArray, what: str, other: str, keep: Hashable) -> xr.DataArray:
    """Allow for `latitude` against `lat`, `valid_time` against `time`, and dimensions of one value."""
    names, own = _roles(grid), {*array.coords, *array.dims}
    renamed = {
        names[role]: name for role, name in _roles(array).items() if role in names and name not in names.values()
    }
    array = array.rename({name: new for new, name in renamed.items() if new not in own and name != keep})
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
    if kinds[0] == kinds[1] == "numbers" and all(units) and not angle and not same_units(*units):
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
