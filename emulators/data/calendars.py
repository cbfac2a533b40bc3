"""CF calendars: sorting the steps of a time axis into whole years, each step with its length in days."""

import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats, Ints
from emulators.data.coordinates import as_dates, as_stamps, decoded_times, is_time
from emulators.data.time_bounds import DAY, bounds_name, inside_steps, stamped_at, step_of, whole_years_if
from emulators.errors import DataError, listing, warn

USUAL_CALENDAR = "proleptic_gregorian"
MODEL_CALENDARS = ("noleap", "365_day", "all_leap", "366_day", "360_day")
"""Those in which every year is as long as the next."""
_ONE_DAY = 1 / 360
"""In years, and a little more in most calendars."""


class YearSteps(NamedTuple):
    """One year's steps: their positions on the axis, their days within the year, and their months from 0."""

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
    spans: Floats | None = None
    """Each step's start and end in decimal years, if time bounds decided them."""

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
    """The years of a time axis, given any `time_bounds`.

    Where each step starts as the last one ends, it counts in each year by the days that it spends there. Other bounds
    only show where a step's middle lies.
    """
    what = f"{time.name!r} in {label}"
    if not time.size or time.isnull().any():
        raise DataError(f"{what} has missing values.")
    calendar = time.dt.calendar if is_time(time) else str(time.attrs.get("calendar", USUAL_CALENDAR)).lower()
    if bounds is not None:
        if (spans := _unbroken(_decimal_years(bounds, calendar, what))) is not None:
            return _by_overlap(spans, calendar, label)
        low, high = bounds.to_numpy().T
        time = xr.DataArray(low + (high - low) / 2, dims="step", name=time.name, attrs=bounds.attrs)
    if (months := _months(time)) is not None:
        whole = np.floor(months + 1e-3).astype(np.int64)
        return _timeline(whole // 12, whole % 12, None, calendar, label)
    if is_time(dates := as_dates(time)):
        dates = dates if bounds is not None else _within_steps(dates, what)
        elapsed = pd.to_timedelta(dates.to_numpy() - dates.to_numpy()[0]) / pd.Timedelta(days=1)
        year, month = dates.dt.year.to_numpy(), dates.dt.month.to_numpy() - 1
        return _timeline(year, month, elapsed.to_numpy(), dates.dt.calendar, label)
    years = _plain_years(time, what)
    year = whole_years(years, what)
    return _timeline(year, np.floor((years - year) * 12 + 0.02).astype(np.int64) % 12, None, calendar, label)


def _months(time: xr.DataArray) -> Floats | None:
    """Months since the year 0, if the units count months or years from a date."""
    counted = re.match(r"\s*(year|month)s? since (-?\d+)(?:-(\d+))?", str(time.attrs.get("units")), re.IGNORECASE)
    if not counted:
        return None
    months = time.to_numpy().astype(float) * (12 if counted[1].lower() == "year" else 1)
    return months + 12 * int(counted[2]) + int(counted[3] or 1) - 1


def _plain_years(time: xr.DataArray, what: str) -> Floats:
    values, units = time.to_numpy(), str(time.attrs.get("units", ""))
    in_years = re.fullmatch(r"(?i)(calendar[ _])?(years?|yr|a)( (ad|ce))?", units) or str(time.name).lower() == "year"
    if values.dtype.kind in "iuf" and (in_years or (not units and 800 <= values.min() <= values.max() <= 3000)):
        return values.astype(float)
    given = f"has the units {units!r}" if units else "has no units"
    raise DataError(f"Cannot tell the years from {what}, which {given}. Give it units such as 'days since 1850-01-01'.")


def _within_steps(dates: xr.DataArray, what: str) -> xr.DataArray:
    """Stamps with no bounds. One on an edge starts its step, unless there is reason to think that it ends it."""
    form, on_edge = step_of(dates)
    if not on_edge:
        return dates
    if form != DAY and stamped_at(dates) is None and (bounds_name(dates) or whole_years_if(dates) == "end"):
        days = as_stamps(dates, DAY)
        lost = f"lacks its bounds, {bounds_name(dates)!r}" if bounds_name(dates) else "has no time bounds"
        raise DataError(
            f"{what} runs from {min(days)} to {max(days)} and {lost}, so each stamp may end its step, as in CLM and "
            "JULES, or start it. Give the dataset with its bounds, or move the stamps to the middle of each step."
        )
    return inside_steps(dates)


def _decimal_years(bounds: xr.DataArray, calendar: str, what: str) -> Floats:
    """2001.5 is halfway through the days of 2001."""
    if (months := _months(bounds)) is not None:
        years, within = np.divmod(months.ravel(), 12)
        starts = (np.cumsum([0, *_month_lengths(int(year), calendar)]) for year in years)
        shares = [np.interp(month, range(13), days / days[-1]) for month, days in zip(within, starts, strict=True)]
        return (years + shares).reshape(-1, 2)
    # Most steps end where another starts, and dates are slow to decode.
    distinct, at = np.unique(bounds.to_numpy(), return_inverse=True)
    if is_time(dates := decoded_times(distinct, bounds.attrs)):
        return dates.dt.decimal_year.to_numpy()[at].reshape(-1, 2)
    return _plain_years(bounds, what)


def _unbroken(spans: Floats) -> Floats | None:
    """The spans with their ends made to meet, or None if most lie apart or overlap.

    Bounds may stop at 23:59:59, or run from the first day's noon to the last one's; and CLM's start a time step early.
    """
    widths = spans[:, 1] - spans[:, 0]
    start, end = spans[widths > 0][np.argsort(spans[widths > 0, 0])].T
    if len(start) < 2:
        return spans if widths.max() > 1 + 2 * _ONE_DAY else None
    gap = float(np.median(start[1:] - end[:-1]))
    if abs(gap) > min(1.01 * _ONE_DAY, 0.5 * float(np.median(widths))):
        return None
    spans = spans + np.outer(widths > 0, [0, gap if abs(gap) > 1e-9 else 0])
    near = np.abs(spans - spans.round()) < np.minimum(0.6 * _ONE_DAY, 0.45 * widths[:, None])
    return np.where(near, spans.round(), spans)


def _by_overlap(spans: Floats, calendar: str, label: str) -> Timeline:
    order = np.argsort(spans[:, 0], kind="stable")
    order = order[spans[order, 1] > spans[order, 0]]
    start, end = spans[order].T
    widths = end - start
    if (twice := end[:-1] - start[1:] > np.minimum(0.6 * _ONE_DAY, 0.45 * widths[1:])).any():
        raise DataError(f"{label} has the same time more than once, in {int(start[1:][twice][0])}, by its time bounds.")
    whole, partial = {}, []
    for year in range(*whole_years(np.array([start[0], np.ceil(end[-1])]), f"The time bounds of {label}")):
        own = slice(np.searchsorted(end, year, "right"), np.searchsorted(start, year + 1))
        lengths = _month_lengths(year, calendar)
        first, last = ((edge[own] - year).clip(0, 1) * lengths.sum() for edge in (start, end))
        days = np.round((last - first) * 86400) / 86400
        # Forcing often leaves out 29 February, whatever its calendar says.
        if len(days) and days.sum() > min(365, lengths.sum()) - 0.5 * min(1, np.median(days)):
            whole[year] = YearSteps(order[own], days, np.searchsorted(lengths.cumsum(), (first + last) / 2).clip(0, 11))
        elif len(days):
            partial.append(year)
    if not whole:
        raise DataError(
            f"{label} has no whole year: by their time bounds, its steps do not cover the year {partial[0]}."
        )
    return Timeline(whole, partial, calendar, spans)


def check_months(months: np.ndarray, what: str) -> None:
    """Refuse a user's own column of months if it lacks any of the twelve."""
    if len(distinct := np.unique(months)) < 12:
        raise DataError(
            f"{what} holds only {listing(f'{month:g}' for month in distinct)}, so the steps do not cover the year. "
            "Give all twelve months, or drop it if the values stand for whole years."
        )


def check_covers_years(line: Timeline, time: xr.DataArray, bounds: xr.DataArray | None, label: str) -> None:
    """Refuse steps that are only a sample of each year, or no one year's.

    One date a year, with no bounds, is taken for the whole.
    """
    if line.spans is not None:
        start, end = line.spans.T
        if (long := (end - start > 1 - 6 * _ONE_DAY) & (np.ceil(end) - np.floor(start) > 1)).any():
            raise DataError(
                f"By its time bounds, a step of {label} runs from {start[long][0]:.6g} to {end[long][0]:.6g}, which is "
                "not one calendar year. If each value is to stand for one, give plain years in place of its dates."
            )
        return
    steps, width = line.steps_a_year, 0.0
    if bounds is not None:
        width = 365 * float(np.median(np.diff(_decimal_years(bounds, line.calendar, label))))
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
    if re.match(r"(?i)\s*years? since", str(time.attrs.get("units", ""))) or not is_time(dates := as_dates(time[:1])):
        return None
    ends = ("01-01", "07-01", "12-30") if dates.dt.calendar == "360_day" else ("01-01", "07-02", "12-31")
    date = str(dates.dt.strftime("%Y-%m-%d").item())
    return None if date.endswith(ends) else date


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
