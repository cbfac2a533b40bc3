"""The time of each row of a table, from its dates or its year, month and day; and its step in a regular series."""

import calendar
from contextlib import suppress
from typing import NamedTuple
from warnings import catch_warnings

import numpy as np
import pandas as pd
import xarray as xr
from pandas.tseries.api import guess_datetime_format

from emulators.data.alignment import decoded, is_time
from emulators.data.checks import fills_as_nan
from emulators.data.table import MISSING, Floats, Mask, Table
from emulators.errors import DataError, warn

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


class Times(NamedTuple):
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


def read_times(table: Table, needed: Mask) -> Times:
    """From the columns named in `TIMES`. The rows that are `needed` must have a time, if any row has."""
    columns = {name: found for name in TIMES if name in table.names and (found := _column(table, name, needed)).size}
    numbers = {name: values for name, values in columns.items() if values.dtype.kind == "f"}
    seconds = sum(numbers.get(name, 0) * length for name, length in (("hour", 3600), ("minute", 60)))
    seconds = next((one / np.timedelta64(1, "s") for one in columns.values() if one.dtype.kind == "m"), seconds)
    dated = [values for values in columns.values() if values.dtype.kind in "MO"]
    dates = max(dated, key=lambda values: len(pd.unique(values))) if dated else _from_parts(numbers, needed)
    if dates is None:
        stamps = _combined(list(numbers.values())) if numbers else None
        return Times(stamps, np.arange(len(needed), dtype=float) if stamps is None else stamps)
    if dates.dtype == object:
        return _in_own_calendar(dates)
    if not (dates > dates.astype("M8[D]")).any():
        dates = dates + (np.zeros(len(dates)) + seconds).round().astype("m8[s]")
    return Times(dates, (dates - np.datetime64(0, "s")) / np.timedelta64(1, "s"))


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
        attrs = next((one.attrs for key, one in table.dataset.variables.items() if str(key).casefold() == name), {})
        if is_time(dates := decoded(xr.DataArray(values, {"time": ("time", values, attrs)}))["time"]):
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
    return list({one.tobytes(): one for one in readings if not np.isnat(one[needed]).any()}.values())


def _from_parts(numbers: dict[str, Floats], needed: Mask) -> np.ndarray | None:
    """The dates of a year with a month, a day of the month or a day of the year, if they are real dates."""
    if "year" not in numbers or not numbers.keys() & {"month", "day", "doy"}:
        return None
    year, one = numbers["year"], np.ones(len(needed))
    in_month = "month" in numbers and ("day" in numbers or "doy" not in numbers)
    month = numbers["month"] if in_month else one
    day = numbers.get("day", one) if in_month else numbers.get("doy", numbers.get("day", one))
    sound = (abs(year) < 1e5) & (year % 1 == 0) & np.isin(month, range(1, 13)) & (day >= 1) & (day < 367)
    starts = np.where(sound, 12 * (year - 1970) + month - 1, np.nan).astype("M8[M]")
    dates = starts + np.where(sound, (day - 1) * _DAY, np.nan).round().astype("m8[s]")
    unit = "M8[M]" if in_month else "M8[Y]"
    return dates if (dates.astype(unit) == starts.astype(unit))[needed].all() else None


def _in_own_calendar(dates: np.ndarray) -> Times:
    """A 360-day year has dates that datetime64 lacks, so its stamps are then decimal years."""
    elapsed = np.array([(date - dates[0]).total_seconds() for date in dates])
    own = xr.DataArray(dates).dt
    parts = {name: getattr(own, name).to_numpy().astype(float) for name in ("year", "month", "day")}
    if (days := _from_parts(parts, np.ones(len(dates), dtype=bool))) is None:
        return Times(own.decimal_year.to_numpy(), elapsed)
    return Times(days + (3600 * own.hour + 60 * own.minute + own.second).to_numpy().astype("m8[s]"), elapsed)


def _combined(columns: list[Floats]) -> Floats:
    """One number that rises with the time. Each column counts through the one before, as hours do through a day."""
    total = columns[-1]
    for coarse in reversed(columns[:-1]):
        if (np.diff(coarse[np.lexsort((coarse, total))]) < 0).any() or len(np.unique(total)) < len(np.unique(coarse)):
            within = np.unique(total[~np.isnan(total)])
            span = np.ptp(within) + (np.diff(within).min() if len(within) > 1 else 1)
            total = coarse + (total - within[0]) / span
    return total
