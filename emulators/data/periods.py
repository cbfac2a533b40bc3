"""Period means of time series, and changes between periods."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from emulators.core.types import Floats
from emulators.data.calendars import Timeline, timeline
from emulators.data.checks import is_fill_anywhere
from emulators.data.coordinates import counts_time, is_time, time_variables
from emulators.data.fields import Field
from emulators.data.io import reading_from
from emulators.data.io.formats import read_table
from emulators.data.io.table import Table, tidy
from emulators.data.names import refuse_repeats
from emulators.data.time_bounds import find_bounds, time_bounds
from emulators.errors import DataError, listing

Periods: TypeAlias = Mapping[str, Any]
_SPAN = r"(\d{1,6})(?:\s*(?:[-–:]|to)\s*(\d{1,6}))?"
_PERIOD = re.compile(rf"{_SPAN}(?:\s+(?:minus|-|−)\s+{_SPAN})?")

STEP_NAMES = ("t", "date", "month", "week", "day", "hour", "step", "timestep")
"""Names that make a dimension the time of a field that has no plainer one, in order of precedence."""
WINDOW = 1 / 8
"""The share of a series that is averaged at each end, so that no one step's noise decides its change."""


def period_means(series: xr.DataArray | xr.Dataset, periods: Periods, dim: str | None = None) -> xr.Dataset:
    """Average time series over periods of whole years, or take anomalies between two periods.

    Each step counts by its days within the period, as its time bounds or else the calendar give them. A run that lacks
    any step of a period has no mean for it.

    Args:
        series: The time series, with any other dimensions.
        periods: By label: a year, `"FIRST-LAST"` or `(first, last)`, with both ends included; or, for an anomaly,
            two of these joined by `minus` or in a pair.
        dim: The time dimension, where its name and coordinate do not show which it is.

    Returns:
        A Dataset with a variable `NAME_LABEL` for each time series and period, over the series' other dimensions.
        Variables without time pass through.

    Raises:
        DataError: If no variable runs along time, a period cannot be read, or the time axis lacks part of one.

    Example:
        >>> npp = xr.DataArray([50.0, 52, 60, 64], {"year": [2000, 2001, 2002, 2003]}, name="npp")
        >>> means = em.period_means(npp, {"late": "2002-2003", "anom": "2002-2003 minus 2000-2001"})
        >>> float(means["npp_late"]), float(means["npp_anom"])
        (62.0, 11.0)
    """
    if isinstance(series, xr.DataArray):
        series = series.to_dataset(name="mean" if series.name is None else series.name)
    if not isinstance(series, xr.Dataset):
        raise DataError(f"period_means takes a DataArray or a Dataset, not {type(series).__name__}.")
    along = _time_series(series, dim)
    if not along:
        raise DataError(f"No variable runs along {dim or 'time'}. Give dim= as one of {listing(series.dims)}.")
    return _averaged(series, along, _parsed(periods), "the dataset")


def with_period_means(
    tables: Sequence[Table], periods: Periods, wanted: Sequence[str], along: Sequence[str]
) -> tuple[list[Table], dict[str, list[str]]]:
    """The tables with means in place of the `wanted` time series, and the new names for each old one."""
    spans = _parsed(periods)
    changed = []
    renamed: dict[str, list[str]] = {}

    def is_wanted(name: Hashable) -> bool:
        names = [tidy(name), *(_name(name, label) for label in spans)]
        return any(":" in item or own == item or fnmatchcase(own, item) for item in wanted for own in names)

    for table in tables:
        found = _time_series(table.dataset, None) if table.dataset else {}
        found = {name: dim for name, dim in found.items() if dim in table.fields.get(tidy(name), ())[1:]}
        renamed |= {tidy(name): [_name(name, label) for label in spans] for name in found}
        if table.dataset and (found := {name: dim for name, dim in found.items() if is_wanted(name)}):
            with table.dataset if table.on_disk else nullcontext():
                means = _averaged(table.dataset, found, spans, table.label)
                means.set_close(table.dataset.close)
                table = replace(read_table(means, along=along), label=table.label, on_disk=table.on_disk)
        changed.append(table)
    if not renamed:
        raise DataError(
            f"Periods need a NetCDF variable over the runs and time, and {listing(table.label for table in tables)} "
            "has none. The time dimension needs a coordinate of dates or years."
        )
    return changed, renamed


def period_weights(time: xr.DataArray, period: Any, label: str) -> list[Floats]:
    """Each step's weight in the mean of a period; and for an anomaly, also in that of its reference period."""
    line, found = timeline(time, time_bounds(time, time.name), label), []
    for span in _parsed({"": period})[""]:
        steps, shares = _steps(line, span, label)
        found.append(np.bincount(steps, shares, time.size).astype(float))
    return found


def time_dimension(grid: xr.DataArray) -> Hashable | None:
    """The dimension of more than one step that holds dates or durations, is marked as CF time, or is named so."""
    dims = [dim for dim in grid.dims if grid.sizes[dim] > 1]
    plain = [dim for dim in dims if counts_time(dim, grid[dim]) or grid[dim].dtype.kind == "m"]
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


def _name(variable: Hashable, label: str) -> str:
    return f"{tidy(variable)}_{label}" if label else tidy(variable)


def _parsed(periods: Periods) -> dict[str, list[range]]:
    if not isinstance(periods, Mapping) or not periods:
        raise DataError(f"Give the periods by name, as in {{'modern': '1995-2014'}}, not {periods!r}.")

    def as_text(period: object) -> str:
        if not isinstance(period, list | tuple) or len(period) != 2:
            return str(period).strip()
        first, last = map(as_text, period)
        return f"{first}-{last}" if first.isdigit() and last.isdigit() else f"{first} minus {last}"

    parsed = {}
    for label, period in periods.items():
        ends = found.groups() if (found := _PERIOD.fullmatch(as_text(period))) else ()
        pairs = zip(ends[::2], ends[1::2], strict=True)
        parsed[tidy(label)] = spans = [range(int(first), int(last or first) + 1) for first, last in pairs if first]
        if not (spans and all(spans)):
            raise DataError(
                f"Cannot read the period {period!r}. Write its first and last years in full, as in 1995-2014, "
                "or for an anomaly, 1995-2014 minus 1850-1869."
            )
    return parsed


def _time_series(dataset: xr.Dataset, dim: str | None) -> dict[Hashable, Hashable]:
    """The time dimension of each numeric variable that has one."""
    dated = time_variables(dataset.variables, dataset.coords)
    times = [dim] if dim else [name for name in dataset.dims if name in dated or counts_time(name, dataset[name])]
    bounds = {
        *dated.values(),
        *(find_bounds(dataset.variables, name) for name in dataset.variables if name in (*times, *dated.values())),
    }
    return {
        name: own[0]
        for name, variable in dataset.items()
        if name not in bounds and variable.dtype.kind in "biuf" and (own := [d for d in variable.dims if d in times])
    }


def _averaged(
    dataset: xr.Dataset, along: Mapping[Hashable, Hashable], periods: Mapping[str, list[range]], label: str
) -> xr.Dataset:
    lines, dated = {}, time_variables(dataset.variables, dataset.coords)
    for dim in set(along.values()):
        if (time := dated.get(dim, dim)) not in dataset.variables:
            raise DataError(f"{dim!r} in {label} has no coordinate, so its years are unknown. Give it dates or years.")
        lines[dim] = timeline(dataset[time], time_bounds(dataset, time), label)
    means = []
    for name, dim in along.items():
        distinct = {span for spans in periods.values() for span in spans}
        each = {span: _mean(dataset[name], dim, lines[dim], span, label) for span in distinct}
        units = {key: value for key, value in dataset[name].attrs.items() if key == "units"}
        for period, spans in periods.items():
            mean = each[spans[0]] - each[spans[1]] if len(spans) > 1 else each[spans[0]]
            years = " minus ".join(f"{span[0]}-{span[-1]}" for span in spans)
            means.append((_name(name, period), mean.assign_attrs(units, long_name=f"{name}, mean of {years}")))
    rest = dataset.drop_dims(list(lines))
    refuse_repeats([*map(str, rest.variables), *(name for name, _ in means)], f"With its periods, the names in {label}")
    return rest.assign(dict(means))


def _steps(line: Timeline, span: range, label: str) -> tuple[np.ndarray, Floats]:
    """A period's positions on the time axis, and their shares of it."""
    if lacking := [year for year in span if year not in line.years]:
        raise DataError(
            f"The period {span[0]}-{span[-1]} needs all of {listing(lacking, 3)}, which {label} lacks. "
            f"Its whole years run from {min(line.years)} to {max(line.years)}."
        )
    steps, days = (np.concatenate([getattr(line.years[year], part) for year in span]) for part in ("steps", "days"))
    if line.spans is not None:
        start, end = line.spans[steps].T
        if (cut := (end - start > 1.01) & ((start < span.start) | (end > span.stop))).any():
            raise DataError(
                f"The period {span[0]}-{span[-1]} takes only part of a step of {label}, which by its time bounds runs "
                f"from {start[cut][0]:.6g} to {end[cut][0]:.6g}. Choose a period of whole steps."
            )
    if len(set(steps.tolist())) == len(steps) == len(span):
        days = np.ones(len(span))  # Plain years have no calendar, and dated ones must give the same mean.
    return steps, days / days.sum()


def _mean(series: xr.DataArray, dim: Hashable, line: Timeline, span: range, label: str) -> xr.DataArray:
    steps, shares = _steps(line, span, label)
    chosen = series.isel({dim: steps}).transpose(..., dim)
    with reading_from(f"{series.name!r} from {label}"):
        values = chosen.to_numpy().astype(float)
    values[is_fill_anywhere(values)] = np.nan
    coords = {name: coord for name, coord in chosen.coords.items() if dim not in coord.dims}
    with np.errstate(invalid="ignore", over="ignore"):
        return xr.DataArray(values @ shares, coords, chosen.dims[:-1])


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
