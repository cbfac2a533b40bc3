"""Observed time series for a simulator: a table with a column for each stream, and the time of each row."""

import calendar
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeAlias
from warnings import catch_warnings

import numpy as np
import pandas as pd
import xarray as xr
from pandas.tseries.api import guess_datetime_format

from emulators.core.types import Floats, Mask
from emulators.data.checks import fills_as_nan
from emulators.data.coordinates import decoded_times, is_time
from emulators.data.io.formats import read_table
from emulators.data.io.netcdf import observed_names
from emulators.data.io.table import MISSING, Source, Table, tidy, without_dashes, without_foot
from emulators.data.names import Names, by_name, refuse_repeats, refuse_two_spellings, select
from emulators.data.uncertainties import SD_CURE, Variables, check_units, find_uncertainties, owners, with_known_sd
from emulators.data.units import units_conflict
from emulators.errors import DataError, check_number, listing, unknown, warn

_DATES = ("date", "datetime", "timestamp", "timestamp_start", "time")
TIMES = ("year", "month", "day", "doy", "hour", "minute", *_DATES)
"""The columns that tell the time, from the coarsest."""
MOST_STEPS = 10**7
"""In one series, gaps included."""

_DAY = 86_400
_MONTH = 365.2425 / 12 * _DAY
_PACKED = {6: "%Y%m", 8: "%Y%m%d", 12: "%Y%m%d%H%M"}
"""FLUXNET writes its dates as numbers with this many digits."""
_MONTH_NAMES = {name.lower(): i for names in (calendar.month_abbr, calendar.month_name) for i, name in enumerate(names)}

SeriesSource: TypeAlias = Source | Mapping[str, Source]
Sd: TypeAlias = float | str | Mapping[str, float | str] | None
"""A number or the name of a column; or these by the name of the stream."""

SPLITS = {"train": False, "validation": True, "test": True}
"""Whether the rows of each are held out."""
_KEYS = ("site", "split", *TIMES)


class ObservedSeries(NamedTuple):
    """The observations of a simulator's streams, at one or more sites."""

    table: xr.Dataset
    """Over `row`, observed or not, with the coordinate `site`, and `time` if the rows have one."""
    steps: np.ndarray
    """Each row's place in the regular series of its site."""
    values: pd.DataFrame
    """The observed values, stream by stream: stream, row, observed, sd, discrepancy and held_out."""
    units: dict[str, str]
    """Of the streams that are fitted, in their order."""


def read_series(source: SeriesSource, outputs: Sequence[str], chosen: Names | None, sd: Sd) -> ObservedSeries:
    """Read the observations of a simulator's streams. Several sites' rows follow one another in the mapping's order.

    Args:
        source: A table, or one for each site by name.
        outputs: The streams that the simulator gives.
        chosen: Those to fit. By default, all that are observed.
        sd: The streams' errors, in place of those that the tables hold.
    """
    opened = [(site, _opened(own, outputs)) for site, own in _by_site(source)]
    tables = [table for _, table in opened]
    label = listing(dict.fromkeys(table.label for table in tables), 3)
    names = _fitted_streams(tables, outputs, chosen, label)
    sds = by_name(sd if isinstance(sd, Mapping | None) else {"*": sd}, names, "stream")
    frames, sites, stamps, steps, start = [], [], [], [], 0
    for site, table in opened:
        frame = _values(table, names, outputs, sds, warn_of_others=chosen is None)
        observed = np.isin(np.arange(len(table.frame)), frame["row"])
        sites.append(_sites(table, site))
        times, own_steps = _read_times(table, observed), np.zeros(len(observed), dtype=np.int64)
        for rows in pd.Series(sites[-1]).groupby(sites[-1]).indices.values():
            own_steps[rows] = times.steps(rows)
        frames.append(frame.assign(held_out=_held_out(table, frame["row"].to_numpy()), row=frame["row"] + start))
        stamps += [] if times.stamps is None else [times.stamps]
        steps.append(own_steps)
        start += len(observed)

    distinct = [name for own in sites for name in sorted(set(own))]
    refuse_repeats((name.casefold() for name in distinct), f"Whatever their case, the sites of {label}")
    refuse_two_spellings(distinct, "site", label)
    values = pd.concat(frames).sort_values(["stream", "row"], ignore_index=True)
    if idle := [repr(name) for i, name in enumerate(names) if i not in values["stream"][~values["held_out"]].array]:
        raise DataError(f"{label} has no value to fit for the stream {listing(idle)}.")
    coords = {"site": ("row", np.concatenate(sites))}
    if len(stamps) == len(tables) and len({own.dtype.kind for own in stamps}) == 1:
        coords["time"] = "row", np.concatenate(stamps)
    return ObservedSeries(xr.Dataset(coords=coords), np.concatenate(steps), values, _units(tables, names))


class _Times(NamedTuple):
    """The time of each row of a table."""

    stamps: np.ndarray | None
    """datetime64 where there are dates; else numbers; or None where the table tells no time."""
    elapsed: Floats
    """For dates, in seconds of their own calendar. NaN for a row with no time."""

    def steps(self, rows: np.ndarray) -> np.ndarray:
        """Where these rows lie in a regular series that starts with the first of them. Absent rows leave gaps."""
        order = np.argsort(self.elapsed[rows], kind="stable")
        gaps = np.nan_to_num(np.diff(self.elapsed[rows][order]))
        # Nearly the shortest gap, so that a stray row does not set the step.
        step = np.quantile(gaps[gaps > 0], 0.1, method="lower") if gaps.any() else 1.0
        if self.stamps is not None and self.stamps.dtype.kind == "M" and step >= 27 * _DAY and (gaps % step).any():
            step = round(step / _MONTH) * _MONTH
        strides = np.rint(gaps / step).clip(min=1)
        if strides.sum() > MOST_STEPS:
            strides = strides.clip(max=max(1, MOST_STEPS // len(rows)))
        steps = np.empty(len(rows), dtype=np.int64)
        steps[order] = np.append(0, strides.cumsum())[: len(rows)]
        return steps


def _read_times(table: Table, needed: Mask) -> _Times:
    """From the columns named in `TIMES`. The rows that are `needed` must have a time, if any row has."""
    columns = {name: found for name in TIMES if name in table.names and (found := _column(table, name, needed)).size}
    numbers = {name: values for name, values in columns.items() if values.dtype.kind == "f"}
    seconds = sum(numbers.get(name, 0) * length for name, length in (("hour", 3600), ("minute", 60)))
    seconds = next((own / np.timedelta64(1, "s") for own in columns.values() if own.dtype.kind == "m"), seconds)
    dated = [values for values in columns.values() if values.dtype.kind in "MO"]
    dates = max(dated, key=lambda values: len(pd.unique(values))) if dated else _from_parts(numbers, needed)
    if dates is None:
        stamps = _combined(list(numbers.values())) if numbers else None
        return _Times(stamps, np.arange(len(needed), dtype=float) if stamps is None else stamps)
    if dates.dtype == object:
        return _in_own_calendar(dates)
    if not (dates > dates.astype("M8[D]")).any():
        dates = dates + (np.zeros(len(dates)) + seconds).round().astype("m8[s]")
    return _Times(dates, (dates - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


def _column(table: Table, name: str, needed: Mask) -> np.ndarray:
    """As numbers, dates or times of day. It is empty if it holds nothing that can be read."""
    column = table.column(name).reset_index(drop=True)
    if not pd.api.types.is_numeric_dtype(column):
        column = column.mask(column.astype("string").str.strip().str.fullmatch(MISSING).fillna(True))
    if column.isna().all():
        return np.empty(0)
    if (lacking := column.isna().to_numpy() & needed).any():
        raise DataError(
            f"Data row {lacking.argmax() + 1} of {table.label} has a value but no {name}. If it is a total or a "
            "mean, remove it."
        )
    if column.dtype.kind == "M":
        return _as_dates(column)
    if hasattr(column.iloc[0], "calendar"):
        return column.to_numpy()
    with suppress(DataError):
        return _from_numbers(table, name)
    text = column.astype("string").str.strip()
    if text.dropna().str.fullmatch(r"\d{1,2}:\d\d(:\d\d)?").all():
        return pd.to_timedelta(text.str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True)).to_numpy()
    if (months := text.str.lower().map(_MONTH_NAMES))[needed].notna().all() and name == "month":
        return months.to_numpy(dtype=float, na_value=np.nan)
    readings = _readings(text, needed)
    if len(readings) == 1:
        return readings[0]
    odd = text[needed & np.isnat(_as_dates(text, "ISO8601"))]
    fault = "could have the day or the month first" if readings else "is not a number, or a date with a four-digit year"
    warn(
        f"Ignored the column {name!r} of {table.label}, as {odd.iloc[0]!r} in data row {odd.index[0] + 1} {fault}. "
        "Write dates as 2004-07-15. With no other time, rows are taken to be in order and evenly spaced."
    )
    return np.empty(0)


def _from_numbers(table: Table, name: str) -> np.ndarray:
    """As dates, if they have units such as `days since 1850-01-01`, or are written as 20040715."""
    values = fills_as_nan(table.numbers(name))
    if name == "hour" and (values >= 100).any() and not ((values > 2400) | (values % 100 >= 60)).any():
        return values // 100 + values % 100 / 60  # A logger writes 12:30 as 1230.
    if table.dataset is not None and np.isfinite(values).all():
        attrs = next((array.attrs for key, array in table.dataset.variables.items() if str(key).casefold() == name), {})
        if is_time(dates := decoded_times(values, attrs)):
            return _as_dates(pd.Series(dates.to_numpy())) if dates.dtype.kind == "M" else dates.to_numpy()
    known = np.isfinite(values)
    digits = pd.Series([f"{value:.0f}" for value in values])
    if name in _DATES and known.any() and (form := _PACKED.get(len(digits[known].iloc[0]))):
        packed = _as_dates(digits, form)
        if not np.isnat(packed[known]).any():
            return packed
    return values


def _as_dates(column: pd.Series, form: str | None = None) -> np.ndarray:
    dates = pd.to_datetime(column, format=form, errors="coerce", utc=True)
    return dates.dt.tz_localize(None).dt.round("s").to_numpy().astype("M8[s]")


def _readings(text: pd.Series, needed: Mask) -> list[np.ndarray]:
    """The different ways in which every needed cell is a date: ISO 8601; or else with the day or the month first."""
    if not np.isnat((dates := _as_dates(text, "ISO8601"))[needed]).any():
        return [dates]
    with catch_warnings(action="ignore", category=UserWarning):
        forms = {guess_datetime_format(text[needed].iloc[0], dayfirst=first) for first in (False, True)}
    readings = [_as_dates(text, form) for form in forms if form and "%Y" in form and not form.startswith("%Y-%d")]
    return list({reading.tobytes(): reading for reading in readings if not np.isnat(reading[needed]).any()}.values())


def _from_parts(numbers: dict[str, Floats], needed: Mask) -> np.ndarray | None:
    """The dates of a year with a month, a day of the month or a day of the year, if they are real dates."""
    if "year" not in numbers or not numbers.keys() & {"month", "day", "doy"}:
        return None
    year, ones = numbers["year"], np.ones(len(needed))
    in_month = "month" in numbers and ("day" in numbers or "doy" not in numbers)
    month = numbers["month"] if in_month else ones
    day = numbers.get("day", ones) if in_month else numbers.get("doy", numbers.get("day", ones))
    sound = (abs(year) < 1e5) & (year % 1 == 0) & np.isin(month, range(1, 13)) & (day >= 1) & (day < 367)
    starts = np.where(sound, 12 * (year - 1970) + month - 1, np.nan).astype("M8[M]")
    dates = starts + np.where(sound, (day - 1) * _DAY, np.nan).round().astype("m8[s]")
    unit = "M8[M]" if in_month else "M8[Y]"
    return dates if (dates.astype(unit) == starts.astype(unit))[needed].all() else None


def _in_own_calendar(dates: np.ndarray) -> _Times:
    """A 360-day year has dates that datetime64 lacks, so its stamps are then decimal years."""
    elapsed = np.array([(date - dates[0]).total_seconds() for date in dates])
    own = xr.DataArray(dates).dt
    parts = {name: getattr(own, name).to_numpy().astype(float) for name in ("year", "month", "day")}
    if (days := _from_parts(parts, np.ones(len(dates), dtype=bool))) is None:
        return _Times(own.decimal_year.to_numpy(), elapsed)
    return _Times(days + (3600 * own.hour + 60 * own.minute + own.second).to_numpy().astype("m8[s]"), elapsed)


def _combined(columns: list[Floats]) -> Floats:
    """One number that rises with the time. Each column counts through the one before, as hours do through a day."""
    total = columns[-1]
    for coarse in reversed(columns[:-1]):
        if (np.diff(coarse[np.lexsort((coarse, total))]) < 0).any() or len(np.unique(total)) < len(np.unique(coarse)):
            within = np.unique(total[~np.isnan(total)])
            span = np.ptp(within) + (np.diff(within).min() if len(within) > 1 else 1)
            total = coarse + (total - within[0]) / span
    return total


def _by_site(source: SeriesSource) -> list[tuple[str | None, Source]]:
    """A mapping may also be a table's columns, whose values are no tables themselves."""
    if isinstance(source, list | tuple):
        raise DataError("A simulator takes one table, or one for each site by name, as in {north:north.nc}.")
    entries = list(source.items()) if isinstance(source, Mapping) and not isinstance(source, xr.Dataset) else []
    if entries and all(isinstance(own, str | os.PathLike | pd.DataFrame | Mapping) for _, own in entries):
        return [(tidy(site), own) for site, own in entries]
    return [(None, source)]


def _opened(source: Source, outputs: Sequence[str]) -> Table:
    """`GPP` and `Site` serve for `gpp` and `site`."""
    table = read_table(source, ("site", "split"), (*outputs, "time", "Time", "TIME", "date"))
    table = without_foot(without_dashes(table))
    wanted = [f"{name}{end}" for name in outputs for end in ("", "_sd", "_discrepancy")]
    usual = {name.casefold(): name for name in (*_KEYS, *wanted)}
    renamed = {name: name if name in wanted else usual.get(name.casefold(), name) for name in table.names}
    refuse_repeats(renamed.values(), f"The columns of {table.label}")
    if gridded := [name for name in outputs if name in table.fields]:
        raise DataError(
            f"{gridded[0]!r} in {table.label} has dimensions ({listing(table.fields[gridded[0]])}), but a simulator's "
            "stream is one series. Select one place, or give each site's Dataset by name."
        )
    units = {renamed.get(name, name): unit for name, unit in table.units.items()}
    return replace(table, frame=table.frame.rename(columns=renamed), units=units)


def _fitted_streams(tables: list[Table], outputs: Sequence[str], chosen: Names | None, label: str) -> list[str]:
    observed = [name for name in outputs if any(name in table.names for table in tables)]
    names = observed if chosen is None else select(chosen, outputs, "stream")
    for table in tables:
        if not set(names) & set(table.names):
            raise DataError(
                f"{table.label} has no column for any of the simulator's streams: {listing(names or outputs)}. "
                f"It has {listing(table.names)}."
            )
        if lacking := [name for name in names if name in observed and name not in table.names]:
            warn(f"{table.label} has no column for {listing(lacking)}, which is fitted only at the other sites.")
    if absent := [name for name in names if name not in observed]:
        raise DataError(f"{label}: {unknown('column', absent[0], tables[0].names)}")
    if chosen is None and (absent := [name for name in outputs if name not in names]):
        unmatched = dict.fromkeys(name for table in tables for name in _unmatched_uncertainties(table, absent))
        rest = f", so {listing(unmatched)} goes unused" if unmatched else ""
        warn(f"{label} has no column for {listing(absent)}, which is not fitted{rest}. If so meant, give streams.")
    return names


def _variables(table: Table) -> Variables:
    """The columns that may be measurements or their errors, with their attributes."""
    stored = {} if table.dataset is None else table.dataset.variables
    attributes = {tidy(name).casefold(): variable.attrs for name, variable in stored.items()}
    names = [name for name in (*table.names, *table.fields) if name not in (*_KEYS, table.counter)]
    return {name: attributes.get(name.casefold(), {}) for name in names}


def _unmatched_uncertainties(table: Table, outputs: Sequence[str]) -> list[str]:
    """The uncertainties of those outputs that the table lacks."""
    absent: Variables = {name: {} for name in outputs if name not in table.names}
    return [name for name, of in owners({**_variables(table), **absent}, outputs).items() if absent.keys() & set(of)]


def _values(
    table: Table, names: list[str], outputs: Sequence[str], sds: Mapping[str, float | str], warn_of_others: bool
) -> pd.DataFrame:
    variables = _variables(table)
    present = [name for name in names if name in table.names]
    # An output that is not fitted is no uncertainty, whatever it is called.
    odd = {name for name in outputs if name not in present and not name.endswith("_sd")} & set(owners(variables))
    passed_over = {*odd, *_unmatched_uncertainties(table, outputs)}
    variables = {name: attrs for name, attrs in variables.items() if name not in passed_over}
    uncertainties = find_uncertainties(variables, present, sds)
    if advice := uncertainties.advice(table.label, SD_CURE):
        warn(advice)
    spelt = {*outputs, *sds.values(), *(f"{name}_discrepancy" for name in table.names)}
    if misspelt := [name for name in variables if "discrep" in name.casefold() and name not in spelt]:
        warn(f"Ignored {listing(misspelt)} in {table.label}. Name a discrepancy as in {present[0]}_discrepancy.")
    if warn_of_others:
        # A text table's other columns are as often the simulator's drivers, unless they have uncertainties.
        belonging = owners(variables, present)
        measured = {name for of in belonging.values() for name in of}
        measured |= set() if table.dataset is None else set(observed_names(table.dataset)) - set(belonging)
        used = (*outputs, *uncertainties.sds.values())
        if others := [name for name in variables if name in measured and name not in used]:
            warn(
                f"Left out {listing(others)} in {table.label}, which the simulator does not give. "
                "If so meant, give streams."
            )
    return pd.concat(
        _stream(table, name, uncertainties.sds.get(name, sds.get(name)), variables).assign(stream=names.index(name))
        for name in present
    )


def _stream(table: Table, name: str, sd: float | str | None, variables: Variables) -> pd.DataFrame:
    observed = fills_as_nan(table.numbers(name))
    if np.isinf(observed).any():
        raise DataError(f"Column {name!r} of {table.label} is not finite.")

    def error(column: str) -> Floats:
        check_units(variables[name], variables.get(column, {}), f"{column!r} of {table.label}")
        return fills_as_nan(table.numbers(column))

    columns = {"discrepancy": f"{name}_discrepancy"} if f"{name}_discrepancy" in table.names else {}
    errors: dict[str, Floats | float] = {"sd": 0.0, "discrepancy": error(columns["discrepancy"]) if columns else 0.0}
    known = ~np.isnan(observed)
    if not isinstance(sd, str | None):
        check_number(f"The sd of {name!r}", sd, 0, np.finfo(float).max)
        errors["sd"] = float(sd)
    elif sd is not None and np.isnan(stated := error(sd))[known].all() and known.any():
        warn(f"Ignored {sd} in {table.label}, which is empty wherever {name!r} has a value. Fill it in, or give sd.")
    elif sd is not None:
        observed = with_known_sd(observed, stated, f"{name!r} in {table.label}")
        errors["sd"], columns["sd"] = stated, sd
    for key, column in columns.items():
        if (bad := ~np.isnan(observed) & ~(np.isfinite(errors[key]) & (errors[key] >= 0))).any():
            raise DataError(
                f"{column!r} of {table.label} is missing, negative or infinite in data row {bad.argmax() + 1}."
            )
    return pd.DataFrame({"row": np.arange(len(observed)), "observed": observed, **errors}).dropna(subset="observed")


def _sites(table: Table, site: str | None) -> np.ndarray:
    own = table.text("site") if "site" in table.names else [""] * len(table.frame)
    if site is not None and len(distinct := set(own) - {""}) > 1:
        raise DataError(f"{table.label} is given for the site {site!r}, but holds {listing(sorted(distinct))}.")
    if site is None and any(own):
        table.row_names("site")  # Refuses merged cells, which name a site in its first row alone.
    return np.array(own if site is None else [site] * len(own), dtype=str)


def _held_out(table: Table, rows: np.ndarray) -> np.ndarray:
    if "split" not in table.names:
        return np.zeros(len(rows), dtype=bool)
    splits = pd.Series(table.text("split")).str.lower().iloc[rows]
    if len(others := splits[~splits.isin(list(SPLITS))]):
        raise DataError(f"{table.label}: {unknown('split', others.iloc[0], SPLITS)}")
    return splits.map(SPLITS).to_numpy(dtype=bool)


def _units(tables: list[Table], names: list[str]) -> dict[str, str]:
    found = {}
    for name in names:
        stated = {unit: table.label for table in tables if (unit := table.units.get(name))}
        found[name] = next(iter(stated), "")
        if any(units_conflict(found[name], unit) for unit in stated):
            sides = " and ".join(f"{unit!r} in {label}" for unit, label in stated.items())
            raise DataError(f"{name!r} is in {sides}. Convert it, or spell both the same way.")
    return found
