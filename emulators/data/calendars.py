"""CF calendars: sorting the steps of a time axis into whole years, each step with its length in days."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats, Ints
from emulators.data.coordinates import decoded_times, has_date_units, is_time
from emulators.errors import DataError, listing, warn

USUAL_CALENDAR = "proleptic_gregorian"
MODEL_CALENDARS = ("noleap", "365_day", "all_leap", "366_day", "360_day")
"""Those in which every year is as long as the next."""
_DAYS = {"s": 1 / 86400, "min": 1 / 1440, "h": 1 / 24, "d": 1.0, "mon": 365 / 12}


class YearSteps(NamedTuple):
    """One year's steps: their positions on the axis, their lengths in days, and their months from 0."""

    steps: Ints
    days: Floats
    months: Ints


WHOLE_YEAR = YearSteps(np.zeros(1, dtype=np.int64), np.array([365.0]), np.zeros(1, dtype=np.int64))


@dataclass(frozen=True)
class Timeline:
    """A time axis, sorted into years."""

    years: dict[int, YearSteps]
    """The whole years, in order."""
    partial: list[int]
    calendar: str = USUAL_CALENDAR

    @property
    def steps_a_year(self) -> int:
        return max(len(year.steps) for year in self.years.values())


def whole_years(values: Floats, what: str) -> Ints:
    """Years as integers. A year may be stamped at its middle, as 1901.5."""
    if (odd := ~(np.abs(values) < 1e6)).any():
        raise DataError(f"{what} holds {values[odd][0]:g}, which is not a year.")
    return np.floor(values).astype(np.int64)


def by_month(years: Ints, label: str) -> Timeline:
    """The timeline of an axis of years, each with twelve months of a 365-day year."""
    return _timeline(np.repeat(years, 12), np.tile(np.arange(12), len(years)), None, "noleap", label)


def timeline(time: xr.DataArray, bounds: xr.DataArray | None, label: str) -> Timeline:
    """The years of a time axis.

    A step with bounds belongs where its middle lies, since some models stamp January with 1 February.
    """
    what, units = f"{time.name!r} in {label}", str(time.attrs.get("units", ""))
    stamps, calendar = time.to_numpy(), str(time.attrs.get("calendar", USUAL_CALENDAR)).lower()
    if not len(stamps) or pd.isna(stamps).any():
        raise DataError(f"{what} has missing values.")
    if bounds is not None and bounds.shape == (len(time), 2) and bounds.dtype.kind in {time.dtype.kind, "i", "f"}:
        low, high = bounds.to_numpy().T
        if is_time(bounds) == is_time(time):
            stamps, units = low + (high - low) / 2, _own_units(bounds) or units
    if counted := re.match(r"\s*(year|month)s? since (-?\d+)(?:-(\d+))?", units, re.IGNORECASE):
        months = stamps.astype(float) * (12 if counted[1].lower() == "year" else 1)
        months = np.floor(months + 1e-3).astype(np.int64) + 12 * int(counted[2]) + int(counted[3] or 1) - 1
        return _timeline(months // 12, months % 12, None, calendar, label)
    dates = decoded_times(stamps, time.attrs | ({"units": units} if units else {}))
    if is_time(dates):
        elapsed = pd.to_timedelta(dates.to_numpy() - dates.to_numpy()[0]) / pd.Timedelta(days=1)
        year, month = dates.dt.year.to_numpy(), dates.dt.month.to_numpy() - 1
        return _timeline(year, month, elapsed.to_numpy(), dates.dt.calendar, label)
    in_years = re.fullmatch(r"(?i)(calendar[ _])?(years?|yr|a)( (ad|ce))?", units) or str(time.name).lower() == "year"
    if stamps.dtype.kind in "iuf" and (in_years or (not units and 800 <= stamps.min() <= stamps.max() <= 3000)):
        year = whole_years(stamps.astype(float), what)
        return _timeline(year, np.floor((stamps - year) * 12 + 0.02).astype(np.int64) % 12, None, calendar, label)
    given = f"has the units {units!r}" if units else "has no units"
    raise DataError(f"Cannot tell the years from {what}, which {given}. Give it units such as 'days since 1850-01-01'.")


def check_months(months: np.ndarray, what: str) -> None:
    """Refuse a user's own column of months if it lacks any of the twelve."""
    if len(distinct := np.unique(months)) < 12:
        raise DataError(
            f"{what} holds only {listing(f'{month:g}' for month in distinct)}, so the steps do not cover the year. "
            "Give all twelve months, or drop it if the values stand for whole years."
        )


def check_covers_years(line: Timeline, time: xr.DataArray, bounds: xr.DataArray | None, label: str) -> None:
    """Refuse steps that are only a sample of each year. One date a year, with no bounds, is taken for the whole."""
    steps, width = line.steps_a_year, _width(time, bounds)
    months, span = next(iter(line.years.values())).months, 365 / steps
    start = f"The steps of {label} do not cover the year"
    mend = "Give all twelve months, or one value for each whole year."
    # Bounds often run only from the first month's middle to the last one's.
    if steps <= 12 and 0 < width < max(0.6 * span, span - 35):
        raise DataError(
            f"{start}: there are {steps} a year, and by its time bounds each lasts {width:.3g} days. {mend}"
        )
    seasons = steps == 4 and (np.diff(months) == 3).all()
    if 1 < steps < 12 and not width and not seasons:
        raise DataError(f"{start}: it has only the months {listing(months + 1)}. {mend}")
    if steps == 1 and not width and (date := _date_within_year(time)):
        warn(
            f"{label} has one date a year, such as {date}, and no time bounds. Each value is taken for its whole "
            "year. If it is for one month or season, give all twelve months. If not, add bounds or give plain years."
        )


def _date_within_year(time: xr.DataArray) -> str | None:
    """The first date, unless it is the start, the very middle or the end of its year, as annual values have."""
    if re.match(r"(?i)\s*years? since", str(time.attrs.get("units", ""))):
        return None
    if not is_time(dates := decoded_times(time[:1].to_numpy(), time.attrs)):
        return None
    ends = ("01-01", "07-01", "12-30") if dates.dt.calendar == "360_day" else ("01-01", "07-02", "12-31")
    date = str(dates.dt.strftime("%Y-%m-%d").item())
    return None if date.endswith(ends) else date


def _own_units(bounds: xr.DataArray) -> str:
    """Bounds usually go by the units of their axis, but xarray may give them others."""
    return str(bounds.attrs["units"]) if has_date_units(bounds) else ""


def _width(time: xr.DataArray, bounds: xr.DataArray | None) -> float:
    """The usual length of a step in days, or 0 if that is not known."""
    if bounds is None or bounds.shape != (len(time), 2):
        return 0.0
    low, high = bounds.to_numpy().T
    if is_time(bounds):
        return abs(float(np.median(pd.to_timedelta(high - low) / pd.Timedelta(days=1))))
    units = (_own_units(bounds) or str(time.attrs.get("units", time.encoding.get("units", "")))).lower()
    days = next((days for unit, days in _DAYS.items() if units.strip().startswith(unit)), 365.0)
    return days * abs(float(np.median(high - low))) if bounds.dtype.kind in "iuf" else 0.0


def _timeline(year: Ints, month: Ints, elapsed: Floats | None, calendar: str, label: str) -> Timeline:
    """`elapsed` is in days. Without it, the steps are months or years."""
    moment = 12 * year + month if elapsed is None else elapsed
    order = np.argsort(moment, kind="stable")
    gaps = np.diff(moment[order]) * (30.4 if elapsed is None else 1)
    if (gaps == 0).any():
        raise DataError(f"{label} has the same time more than once, in {year[order][1:][gaps == 0][0]}.")
    step = float(np.median(gaps)) if len(gaps) else 365.0
    whole, partial = {}, []
    for steps in np.split(order, np.flatnonzero(np.diff(year[order])) + 1):
        number, months = int(year[steps[0]]), month[steps]
        lengths = _month_lengths(number, calendar)
        if step >= 27:
            complete = len(steps) == max(1, round(365 / step)) == len(set(months.tolist()))
            days = lengths[months] if len(steps) == 12 else np.full(len(steps), lengths.sum() / len(steps))
        else:
            # Forcing often leaves out 29 February, whatever its calendar says.
            complete = len(steps) * step > min(365, lengths.sum()) - 0.99 * step
            days = np.full(len(steps), step if step <= 1 else lengths.sum() / len(steps))
        if complete:
            whole[number] = YearSteps(steps, days, months)
        else:
            partial.append(number)
    if not whole:
        raise DataError(f"{label} has no whole year: {len(order):,} steps, about {step:.3g} days apart.")
    return Timeline(whole, partial, calendar)


@cache
def _month_lengths(year: int, calendar: str) -> Floats:
    """In days. Any calendar that is not a model's own, or Julian, is taken for the Gregorian."""
    import cftime

    # Leap years repeat every 400, and cftime refuses the year 0 in some calendars.
    year, calendar = 2000 + year % 400, calendar if calendar in (*MODEL_CALENDARS, "julian") else USUAL_CALENDAR
    return np.array([cftime.datetime(year, month, 1, calendar=calendar).daysinmonth for month in range(1, 13)], float)
