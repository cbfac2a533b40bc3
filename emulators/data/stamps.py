"""Which day, month or year a time stamp stands for, wherever in that step it was put."""

from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.errors import DataError, warn

STAMPED_AT = "stamped_at"
"""An attribute of a time coordinate, `start` or `end`, which keeps what its bounds showed once they are left behind."""
_INSTANT, _DAY, _MONTH, _YEAR = "%Y-%m-%d %H:%M:%S", "%Y-%m-%d", "%Y-%m", "%Y"


class Steps(NamedTuple):
    form: str
    """The format that names one step."""
    on_edge: bool = False
    """Whether the stamps lie where one step ends and the next starts, and so could stand for either."""


def with_stamps_placed(dataset: xr.Dataset) -> xr.Dataset:
    """With `STAMPED_AT` on each time axis whose bounds show it. Some models stamp January with 1 February."""
    for name, time in dataset.coords.items():
        bounds = dataset.variables.get(time.attrs.get("bounds", time.encoding.get("bounds")))
        is_dated = time.dtype.kind in "MO" or " since " in str(time.attrs.get("units"))
        if bounds is None or not is_dated or bounds.shape != (time.size, 2) or time.ndim != 1:
            continue
        if (bounds.dtype.kind in "iuf") != (time.dtype.kind in "iuf"):
            continue
        at_start, at_end = (bounds.to_numpy() == time.to_numpy()[:, None]).all(axis=0)
        if at_start != at_end:
            dataset = dataset.copy()
            dataset[name].attrs[STAMPED_AT] = "start" if at_start else "end"
    return dataset


def step_names(given: xr.DataArray, wanted: xr.DataArray, what: str, other: str) -> tuple[np.ndarray, np.ndarray]:
    """Two axes of dates as text, which is equal where they mean the same step.

    If both are daily, monthly or yearly, that is the day, month or year. Otherwise it is the very instant.
    """
    places = [one.attrs.get(STAMPED_AT) for one in (given, wanted)]
    axes = [one.dt.round("s") for one in (given, wanted)]
    instants = [_text(one, _INSTANT) for one in axes]
    if np.array_equal(instants[0], instants[1]) and set(places) != {"start", "end"}:
        return instants[0], instants[1]
    steps = [_steps(one) for one in axes]
    if steps[0].form != steps[1].form or steps[0].form == _INSTANT:
        return instants[0], instants[1]
    for own, facing, (name, facing_name) in ((0, 1, (what, other)), (1, 0, (other, what))):
        if not steps[own].on_edge or places[own]:
            continue
        if places[facing] == "end":
            warn(
                f"The stamps of {facing_name} mark the end of each step, by its time bounds. {name} has no bounds, so "
                "its stamps are taken to do so too. If they mark the start, move them to the middle of each step."
            )
            return instants[0], instants[1]
        if not steps[facing].on_edge and _ends_whole_years(axes[own], steps[own].form):
            raise DataError(
                f"{name} runs from {min(instants[own])} to {max(instants[own])}, so its stamps may mark the end of "
                f"each step, and those of {facing_name} do not. Give it time bounds, or give both the same dates."
            )
    given, wanted = (
        _shifted(one) if place == "end" and step.on_edge else one
        for one, place, step in zip(axes, places, steps, strict=True)
    )
    return _text(given, steps[0].form), _text(wanted, steps[0].form)


def extra_leap_days(given: xr.DataArray, wanted: xr.DataArray) -> np.ndarray:
    """Which of the given dates are a 29 February within a wanted period that has no such day."""
    have, want = _text(given, _DAY), _text(wanted, _DAY)
    if given.dt.calendar == "360_day" or np.char.endswith(want, "02-29").any():
        return np.zeros(len(have), dtype=bool)
    return np.char.endswith(have, "02-29") & (have > min(want)) & (have < max(want))


def _text(dates: xr.DataArray, form: str) -> np.ndarray:
    return dates.dt.strftime(form).to_numpy().astype(str).ravel()


def _shifted(dates: xr.DataArray) -> xr.DataArray:
    """Back into the steps that they end."""
    second = np.timedelta64(1, "s") if dates.dtype.kind == "M" else timedelta(seconds=1)
    return xr.DataArray(dates.to_numpy() - second, dims=dates.dims)


def _steps(dates: xr.DataArray) -> Steps:
    """Only stamps at the start, middle or last day of a step count. One on 15 July is no year's."""
    if dates.ndim != 1 or dates.isnull().any():
        return Steps(_INSTANT)
    shortest = pd.to_timedelta(np.diff(np.sort(dates.to_numpy()))).min() / pd.Timedelta(days=1) if len(dates) > 1 else 1
    month, day, last = (part.to_numpy() for part in (dates.dt.month, dates.dt.day, dates.dt.days_in_month))
    hour = (dates.dt.hour + dates.dt.minute / 60 + dates.dt.second / 3600).to_numpy()
    midnight = bool((hour == 0).all())
    if 359 <= shortest <= 367:
        date = 100 * month + day
        if (date == 101).all() or ((date >= 630) & (date <= 703)).all() or (date >= 1230).all():
            return Steps(_YEAR, midnight and date[0] == 101)
    if 27 <= shortest <= 32 and ((day == 1).all() or ((day >= 14) & (day <= 17)).all() or (day == last).all()):
        return Steps(_MONTH, midnight and day[0] == 1)
    # The mean of a day's half-hourly stamps is 11:45 or 12:15. Late evening may be the next day in another time zone.
    if shortest >= 1 and (midnight or (abs(hour - 12) <= 1).all()):
        return Steps(_DAY, midnight)
    return Steps(_INSTANT)


def _ends_whole_years(dates: xr.DataArray, form: str) -> bool:
    """From 1 February or 2 January to 1 January: whole years, if each stamp ends its step."""
    days = sorted(_text(dates, _DAY))
    return days[-1].endswith("01-01") and days[0].endswith({_MONTH: "02-01", _DAY: "01-02"}.get(form, "never"))
