"""A field as time series: its time dimension, the place of each cell, and each place's change."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from emulators.data.alignment import is_time
from emulators.data.fields import Field
from emulators.data.periods import counts_time
from emulators.data.table import Floats

STEP_NAMES = ("t", "date", "month", "week", "day", "hour", "step", "timestep")
"""Names that make a dimension the time of a field that has no plainer one, in order of precedence."""
WINDOW = 1 / 8
"""The share of a series that is averaged at each end, so that no one step's noise decides its change."""


def time_dimension(grid: xr.DataArray) -> Hashable | None:
    """The dimension of more than one step that holds dates or durations, is marked as CF time, or is named so."""
    dims = [dim for dim in grid.dims if grid.sizes[dim] > 1]
    plain = [dim for dim in dims if counts_time(grid[dim]) or grid[dim].dtype.kind == "m"]
    named = [dim for name in STEP_NAMES for dim in dims if str(dim).casefold() in (name, f"{name}s")]
    return next(iter(plain + named), None)


def places(field: Field) -> np.ndarray:
    """A number from 0 for each unmasked cell. Cells that differ only in time share one, as do all if there is none."""
    if (dim := time_dimension(field.grid)) is None:
        return np.zeros(len(field), dtype=np.intp)
    at = list(np.unravel_index(field.cells, field.grid.shape))
    at[field.dims.index(dim)] = np.zeros_like(field.cells)
    return np.unique(np.ravel_multi_index(at, field.grid.shape), return_inverse=True)[1]


def changes(field: Field, values: Floats, used: np.ndarray | None = None) -> Floats | None:
    """From (runs, cells) to (runs, places): the mean of each series' last steps minus that of its first.

    Gaps, and values that are not `used`, are left out of the means. A place with one step has no change, and
    the result is None if no place has one.
    """
    if (dim := time_dimension(field.grid)) is None or not len(cells := _series_cells(field, dim)):
        return None
    values, known = values if used is None else np.where(used, values, np.nan), cells >= 0
    count, step = known.sum(axis=1, keepdims=True), known.cumsum(axis=1)
    width, year = np.ceil(WINDOW * count), _steps_a_year(field.grid[dim])
    # Windows of whole years keep the seasonal cycle out of the change.
    width = np.where(count >= 2 * year, np.maximum(1, np.round(width / year)) * year, width)

    def mean(window: np.ndarray) -> Floats:
        at = np.sort(np.where(window, cells, -1), axis=1)[:, -int(width.max()) :]
        chosen = np.where(at >= 0, values[:, at], np.nan)
        with np.errstate(invalid="ignore"):
            return np.nansum(chosen, axis=2) / np.count_nonzero(~np.isnan(chosen), axis=2)

    return mean(step > count - width) - mean(step <= width)


def _series_cells(field: Field, dim: Hashable) -> np.ndarray:
    """(places, steps): the cells of each place that has more than one, in order of time, with -1 where masked."""
    numbers = np.full(field.grid.size, -1)
    numbers[field.cells] = np.arange(len(field))
    time = field.grid[dim]
    cells = np.moveaxis(numbers.reshape(field.grid.shape), field.dims.index(dim), -1).reshape(-1, len(time))
    # Labels, such as the names of months, are taken to be in order already.
    if time.dtype.kind in "iufm" or is_time(time):
        cells = cells[:, np.argsort(time.to_numpy(), kind="stable")]
    return cells[np.count_nonzero(cells >= 0, axis=1) > 1]


def _steps_a_year(time: xr.DataArray) -> int:
    """Counted in the first year of dates, so that it suits any calendar. 1 for other steps, or under a year of them."""
    if not is_time(time):
        return 1
    dates = xr.DataArray(np.sort(time.to_numpy()), dims="step").dt
    hours = (((dates.year * 12 + dates.month) * 31 + dates.day) * 24 + dates.hour).to_numpy()
    # The stamp of February's mean moves by up to a day in a leap year, so the year ends half a step early.
    within = hours - hours[0] < 12 * 31 * 24 - (hours[1] - hours[0]) / 2
    return 1 if within.all() else max(1, int(within.sum()))
