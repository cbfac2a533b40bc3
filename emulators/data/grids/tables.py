"""Gridded variables from tables with a row for each cell, year or both, such as those that LPJ-GUESS writes."""

import calendar
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats, Ints
from emulators.data.calendars import WHOLE_YEAR, check_months, whole_years
from emulators.data.categories import as_words, holds_words
from emulators.data.checks import fills_as_nan
from emulators.data.coordinates import LATITUDE, LONGITUDE
from emulators.data.grids.arrays import dataset_parts
from emulators.data.grids.parts import Keys, Origin, Part, Wanted
from emulators.data.grids.places import CELL, Places, degrees, place_ids, row_names
from emulators.data.io.table import ROW_NAMES, Table
from emulators.data.names import named
from emulators.errors import DataError, listing

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
YEAR = ("year", "years", "yr")
DATE = ("date", "time")
WITHIN_YEAR = ("month", "day", "doy")
MOST_DENSE = 10**9


def table_parts(table: Table, origin: Origin) -> list[Part]:
    """One part for each scenario, and another for the twelve months of a monthly table."""
    table.refuse_short_lines()
    if not len(table.frame):
        raise DataError(f"{origin.label} has no rows.")
    table = _without_repeated_headers(table)
    if name := named(table.names, ["scenario"]):
        codes, words = pd.factorize(as_words(table.column(name).to_numpy()))
        if "" in words:
            raise DataError(f"Column {name!r} of {origin.label} is empty in some rows.")
        table = replace(table, frame=table.frame.drop(columns=name))
        origins = [origin._replace(scenario=word if len(words) > 1 else origin.scenario or word) for word in words]
        return [part for i, own in enumerate(origins) for part in table_parts(table.take(codes == i), own)]
    places, cell = _places(table)
    year, date = named(table.names, YEAR), named(table.names, DATE)
    if not year and date and pd.api.types.is_numeric_dtype(table.column(date)) and table.numbers(date).min() >= 800:
        year, date = date, None
    if places is None and not year and not date and not (origin.scenario and len(table.frame) == 1):
        raise DataError(
            f"{origin.label} has no columns lon and lat, cell, or year to join by. It has {listing(table.names)}."
        )
    keys = {named(table.names, usual) for usual in (LONGITUDE, LATITUDE, CELL)} | {year, date, ROW_NAMES, table.counter}
    units = {name: table.units.get(name, "") for name in table.names if name not in keys}
    if date or (year and named(table.names, WITHIN_YEAR)):
        return _long_parts(table, origin, places, cell, units, *_times(table, year, date))
    years, position = None, 0
    if year:
        position, years = pd.factorize(whole_years(table.numbers(year), f"{year!r} in {origin.label}"), sort=True)
    slots = cell * (1 if years is None else len(years)) + position
    part = TablePart(origin, places, years, units, table=table, slots=slots)
    return [part, *_monthly_parts(part)]


def has_cells(names: Sequence[str]) -> bool:
    """Whether these columns name a cell, or give its longitude and latitude."""
    return bool(named(names, CELL) or (named(names, LONGITUDE) and named(names, LATITUDE)))


@dataclass(eq=False, kw_only=True)
class TablePart(Part):
    """A table's variables, in only some of the cells and years. A row's position is its place in the table."""

    table: Table
    slots: Ints
    """The position that each row would have if every cell had every year."""
    masked: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._seen = np.zeros(len(self), dtype=bool)
        self._numbers: dict[str, Floats] = {}
        self._in_order = len(self) == super().__len__() and bool((np.diff(self.slots) == 1).all())
        if not self._in_order and self._index.has_duplicates:
            at = np.flatnonzero(self._index.duplicated())
            what = row_names(*self.keys(at[:1]))[0] if self.places else self.years[self.slots[at[0]]]  # type: ignore[index]
            raise DataError(
                f"{self.origin.label} has more than one row for {what}, and {len(at):,} such rows in all. "
                "Remove the repeats, or tell them apart with a column `scenario`."
            )

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def pieces(self, most: int) -> Iterator[Ints]:
        return (np.arange(start, min(start + most, len(self))) for start in range(0, len(self), most))

    def split(self, at: Ints) -> tuple[Ints, Ints]:
        return super().split(self.slots[at])

    def locate(self, keys: Keys) -> Ints:
        slots = super().locate(keys)
        return slots if self._in_order else self._index.get_indexer(slots)

    def read(self, wanted: Sequence[Wanted], at: Ints) -> list[np.ndarray]:
        return [self._column(want, at) for want in wanted]

    def _column(self, wanted: Wanted, at: Ints) -> np.ndarray:
        if wanted.as_text:
            return as_words(self.table.column(wanted.column).iloc[at].to_numpy())
        if wanted.column not in self._numbers:
            self._numbers[wanted.column] = self.table.numbers(wanted.column)
        values = self._numbers[wanted.column][at]
        if wanted.reduce is None:
            return values
        return wanted.reduce(fills_as_nan(values)[None], WHOLE_YEAR)

    def holds_words(self, column: str) -> bool:
        return holds_words(self.table.column(column))

    def mark_used(self, at: Ints) -> None:
        self._seen[at] = True

    def unused(self, column: str, *, or_sea: bool) -> tuple[int, Ints]:
        return int((~self._seen).sum()), np.flatnonzero(~self._seen)


def _without_repeated_headers(table: Table) -> Table:
    """The outputs of a parallel run are often joined end to end, each with its header."""
    name = named(table.names, (*LONGITUDE, *YEAR))
    if name is None or pd.api.types.is_numeric_dtype(table.column(name)):
        return table
    return table.take((table.column(name) != name).to_numpy(dtype=bool, na_value=True))


def _places(table: Table) -> tuple[Places | None, Ints]:
    """The distinct cells, and which one each row has."""
    lon, lat, name = (named(table.names, usual) for usual in (LONGITUDE, LATITUDE, CELL))
    if lon and lat:
        east, north = (
            degrees(table.column(key).to_numpy()) if table.column(key).dtype == np.float32 else table.numbers(key)
            for key in (lon, lat)
        )
        ids = place_ids(east, north)
        if (ids < 0).any():
            row = int(ids.argmin())
            raise DataError(
                f"Data row {row + 1} of {table.label} has {lon} = {east[row]:g} and {lat} = {north[row]:g}, which is "
                "no place. Every row needs both, in degrees and the right way round."
            )
    elif name:
        ids = as_words(table.column(name).to_numpy())
        if (ids == "").any():
            raise DataError(f"Data row {int((ids == '').argmax()) + 1} of {table.label} has no {name}.")
    else:
        return None, np.zeros(len(table.frame), dtype=np.int64)
    cell, distinct = pd.factorize(ids)
    first = np.empty(len(distinct), dtype=np.int64)
    first[cell[::-1]] = np.arange(len(cell))[::-1]
    names = as_words(table.column(name).iloc[first].to_numpy()) if name else None
    if lon and lat:
        return Places(table.label, east[first], north[first], names), cell
    return Places(table.label, names=names), cell


def _monthly_parts(part: TablePart) -> list[Part]:
    """Columns Jan to Dec are also one variable, which has the name of the file."""
    spellings = zip(MONTHS, calendar.month_name[1:], strict=True)
    columns = [name for short, full in spellings if (name := named(part.units, (short, full.lower())))]
    if len(columns) < 12 or part.years is None:
        return []
    values = _dense(part.shape, part.slots, part.table.matrix(columns), part.origin.label)
    dataset = xr.Dataset({part.origin.stem: (("cell", "year", "month"), values)}, {"year": part.years})
    return [replace(monthly, unnamed=True) for monthly in _over(part.places, dataset, part.origin)]


def _times(table: Table, year: str | None, date: str | None) -> tuple[Ints, xr.Variable]:
    """The distinct times of a table with several rows a year, and which one each row has."""
    month, day = named(table.names, ["month"]), named(table.names, ["day", "doy"])
    try:
        if year and month:
            number = _counts(table, month, 1, 12)
            check_months(number, f"Column {month!r} of {table.label}")
            stamps = 12 * whole_years(table.numbers(year), f"{year!r} in {table.label}") + number - 1
            if not day:
                codes, distinct = pd.factorize(stamps, sort=True)
                return codes, xr.Variable("time", distinct, {"units": "months since 0-01-01"})
            dates = (stamps - 12 * 1970).astype("M8[M]").astype("M8[D]") + (_counts(table, day, 1, 31) - 1)
        elif year and day:
            number = _counts(table, day, 0, 366)
            starts = (whole_years(table.numbers(year), f"{year!r} in {table.label}") - 1970).astype("M8[Y]")
            # LPJ-GUESS counts days from 0.
            dates = starts.astype("M8[D]") + (number - min(1, number.min()))
        else:
            assert date
            column = table.column(date)
            dates = pd.to_datetime(column if column.dtype.kind == "M" else column.astype(str), format="ISO8601")
            dates = dates.dt.tz_localize(None).to_numpy()
    except ValueError as error:
        raise DataError(f"Column {date!r} of {table.label} must hold dates such as 2001-01-31.") from error
    codes, distinct = pd.factorize(dates.astype("M8[s]"), sort=True, use_na_sentinel=False)
    return codes, xr.Variable("time", distinct)


def _counts(table: Table, name: str, least: int, most: int) -> Ints:
    values = table.numbers(name)
    if (odd := ~((values >= least) & (values <= most) & (values % 1 == 0))).any():
        raise DataError(f"Column {name!r} of {table.label} holds {values[odd][0]:g}. It must count from 1 to {most}.")
    return values.astype(np.int64)


def _long_parts(
    table: Table,
    origin: Origin,
    places: Places | None,
    cell: Ints,
    units: dict[str, str],
    step: Ints,
    time: xr.Variable,
) -> list[Part]:
    shape = (1 if places is None else len(places), time.size)
    slots = cell * time.size + step
    if (repeats := pd.Index(slots).duplicated()).any():
        raise DataError(f"Data row {int(repeats.argmax()) + 1} of {origin.label} repeats an earlier cell and time.")
    variables, refused = {}, {}
    for name in (name for name in units if name.casefold() not in WITHIN_YEAR):
        try:
            values = _dense(shape, slots, table.numbers(name), origin.label)
            variables[name] = xr.Variable(("cell", "time"), values, {"units": units[name]})
        except DataError as error:
            words = pd.Series(as_words(table.column(name).to_numpy())).groupby(cell)
            if places is not None and (words.nunique() == 1).all():
                variables[name] = xr.Variable("cell", words.first().to_numpy(dtype=object))
            else:
                refused[name] = str(error)
    parts = _over(places, xr.Dataset(variables, {"time": time}), origin)
    parts[0].refused |= refused
    return parts


def _dense(shape: tuple[int, int], slots: Ints, values: Floats, label: str) -> Floats:
    if shape[0] * shape[1] * values[0].size > MOST_DENSE:
        raise DataError(
            f"{label} has {shape[0]:,} cells at {shape[1]:,} times, too many for a table. Save it as NetCDF."
        )
    dense = np.full((shape[0] * shape[1], *values.shape[1:]), np.nan)
    dense[slots] = values
    return dense.reshape(*shape, *values.shape[1:])


def _over(places: Places | None, dataset: xr.Dataset, origin: Origin) -> list[Part]:
    """The parts of a dataset whose dimension `cell` counts these places."""
    if places is None:
        return dataset_parts(dataset.isel(cell=0), origin)
    return [replace(part, places=places) for part in dataset_parts(dataset, origin)]
