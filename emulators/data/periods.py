"""Means of time series over periods of whole years, and their changes from one period to another."""

import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from emulators.data.alignment import is_time
from emulators.data.calendars import Timeline, timeline
from emulators.data.checks import is_fill_anywhere
from emulators.data.names import refuse_repeats
from emulators.data.sources import read_table
from emulators.data.table import Floats, Table, tidy
from emulators.errors import DataError, listing

Periods: TypeAlias = Mapping[str, Any]
_SPAN = r"(\d{1,6})(?:\s*(?:[-–:]|to)\s*(\d{1,6}))?"
_PERIOD = re.compile(rf"{_SPAN}(?:\s+(?:minus|-|−)\s+{_SPAN})?")


def period_means(series: xr.DataArray | xr.Dataset, periods: Periods, dim: str | None = None) -> xr.Dataset:
    """A variable `NAME_LABEL` for each time series and period. Variables without time pass through.

    >>> period_means(runs, {"modern": "1995-2014", "anom": "1995-2014 minus 1850-1869"})  # doctest: +SKIP

    Each step counts by its length in the calendar. A run that lacks any step of a period has no mean for it.

    Args:
        periods: By label: a year, `"FIRST-LAST"` or `(first, last)`, with both ends included; or, for an anomaly,
            two of these joined by `minus` or in a pair.
        dim: The time dimension, where its name and coordinate do not show which it is.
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
        return any(":" in item or one == item or fnmatchcase(one, item) for item in wanted for one in names)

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
            f"Periods need a NetCDF variable over the runs and time, and {listing(one.label for one in tables)} "
            "has none. The time dimension needs a coordinate of dates or years."
        )
    return changed, renamed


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


def period_weights(time: xr.DataArray, period: Any, label: str) -> list[Floats]:
    """Each step's weight in the mean of a period; and for an anomaly, also in that of its reference period."""
    line, found = timeline(time, None, label), []
    for span in _parsed({"": period})[""]:
        steps, shares = _steps(line, span, label)
        found.append(np.bincount(steps, shares, time.size).astype(float))
    return found


def counts_time(axis: xr.DataArray) -> bool:
    named = str(axis.name).lower() in ("time", "year", "years") or axis.attrs.get("axis") == "T"
    return named or " since " in str(axis.attrs.get("units")) or (axis.size > 0 and is_time(axis))


def _time_series(dataset: xr.Dataset, dim: str | None) -> dict[Hashable, Hashable]:
    """The time dimension of each numeric variable that has one."""
    times = [dim] if dim else [name for name in dataset.dims if counts_time(dataset[name])]
    bounds = {_bounds_name(dataset, name) for name in times if name in dataset.dims}
    return {
        name: own[0]
        for name, variable in dataset.items()
        if name not in bounds and variable.dtype.kind in "biuf" and (own := [d for d in variable.dims if d in times])
    }


def _bounds_name(dataset: xr.Dataset, dim: Hashable) -> Hashable | None:
    time = dataset[dim]
    names = (time.attrs.get("bounds"), time.encoding.get("bounds"), f"{dim}_bnds", f"{dim}_bounds")
    return next((name for name in names if name in dataset.variables), None)


def _averaged(
    dataset: xr.Dataset, along: Mapping[Hashable, Hashable], periods: Mapping[str, list[range]], label: str
) -> xr.Dataset:
    lines = {}
    for dim in set(along.values()):
        if dim not in dataset.coords:
            raise DataError(f"{dim!r} in {label} has no coordinate, so its years are unknown. Give it dates or years.")
        bounds = _bounds_name(dataset, dim)
        lines[dim] = timeline(dataset[dim], None if bounds is None else dataset[bounds], label)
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
    if len(steps) == len(span):
        days = np.ones(len(span))  # Plain years have no calendar, and dated ones must give the same mean.
    return steps, days / days.sum()


def _mean(series: xr.DataArray, dim: Hashable, line: Timeline, span: range, label: str) -> xr.DataArray:
    steps, shares = _steps(line, span, label)
    chosen = series.isel({dim: steps}).transpose(..., dim)
    try:
        values = chosen.to_numpy().astype(float)
    except (OSError, RuntimeError) as error:
        raise DataError(f"Cannot read {series.name!r} from {label}: {error}.") from error
    values[is_fill_anywhere(values)] = np.nan
    coords = {name: coord for name, coord in chosen.coords.items() if dim not in coord.dims}
    with np.errstate(invalid="ignore", over="ignore"):
        return xr.DataArray(values @ shares, coords, chosen.dims[:-1])
