"""A field as time series: its time dimension, the place of each cell, and each place's change."""

from collections.abc import Hashable

import numpy as np
import xarray as xr

from emulators.data.alignment import is_time
from emulators.data.fields import Field
from emulators.data.table import Floats

TIME_NAMES = ("time", "t", "date", "year", "month", "week", "day", "hour", "step", "timestep")
"""In order of precedence, for a field that has several."""
WINDOW = 1 / 8
"""The share of a series that is averaged at each end, so that no one step's noise decides its change."""


def time_dimension(grid: xr.DataArray) -> Hashable | None:
    """The dimension of more than one step that holds dates or durations, is marked as CF time, or is named so."""
    dims = [dim for dim in grid.dims if grid.sizes[dim] > 1]
    marked = [dim for dim in dims if _marked(grid[dim])]
    named = [dim for name in TIME_NAMES for dim in dims if str(dim).casefold() in (name, f"{name}s")]
    return next(iter(marked + named), None)


def _marked(coord: xr.DataArray) -> bool:
    by_attributes = coord.attrs.get("axis") == "T" or " since " in str(coord.attrs.get("units"))
    return by_attributes or coord.dtype.kind == "m" or is_time(coord)


def places(field: Field) -> np.ndarray:
    """A number from 0 for each unmasked cell. Cells that differ only in time share one, as do all if there is none."""
    if (dim := time_dimension(field.grid)) is None:
        return np.zeros(len(field), dtype=np.intp)
    at = list(np.unravel_index(field.cells, field.grid.shape))
    at[field.dims.index(dim)] = np.zeros_like(field.cells)
    return np.unique(np.ravel_multi_index(at, field.grid.shape), return_inverse=True)[1]


def changes(values: Floats, cells: np.ndarray) -> Floats:
    """From (runs, cells) to (runs, places): the mean of each series' last steps minus that of its first.

    `cells` is what `series_cells` gives. Gaps are left out of the means.
    """
    known = cells >= 0
    count, step = known.sum(axis=1, keepdims=True), known.cumsum(axis=1)
    width = np.ceil(WINDOW * count)

    def mean(window: np.ndarray) -> Floats:
        at = np.sort(np.where(window, cells, -1), axis=1)[:, -int(width.max()) :]
        chosen = np.where(at >= 0, values[:, at], np.nan)
        with np.errstate(invalid="ignore"):
            return np.nansum(chosen, axis=2) / np.count_nonzero(~np.isnan(chosen), axis=2)

    return mean(step > count - width) - mean(step <= width)


def series_cells(field: Field) -> np.ndarray:
    """(places, steps): the cells of each place that has more than one, in order of time, with -1 where masked."""
    if (dim := time_dimension(field.grid)) is None:
        return np.empty((0, 0), dtype=np.intp)
    numbers = np.full(field.grid.size, -1)
    numbers[field.cells] = np.arange(len(field))
    time = field.grid[dim]
    cells = np.moveaxis(numbers.reshape(field.grid.shape), field.dims.index(dim), -1).reshape(-1, len(time))
    # Labels, such as the names of months, are taken to be in order already.
    if time.dtype.kind in "iufm" or is_time(time):
        cells = cells[:, np.argsort(time.to_numpy(), kind="stable")]
    return cells[np.count_nonzero(cells >= 0, axis=1) > 1]
