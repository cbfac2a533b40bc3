"""From a year's steps to one number: plain aggregates, and the climate features of Natel et al."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from emulators.data.calendars import Year
from emulators.data.table import Floats
from emulators.errors import DataError

Reducer = Callable[[Floats, Year], Floats]
"""From (steps, cells) to (cells,). A missing step makes the year missing."""

TEMPERATURE = ("tas", "temp", "tmp", "tair", "t2m", "tmean", "tavg", "temperature", "air_temperature", "tbot")
PRECIPITATION = ("pr", "prec", "precip", "pre", "prcp", "precipitation", "precipitation_flux", "precipitation_amount")
SHORTWAVE = ("rsds", "insol", "swdown", "dswrf", "fsds", "rad", "surface_downwelling_shortwave_flux_in_air")
MONTHLY_TOTALS = ("mnpp", "mgpp", "mra", "mrh", "mnee", "maet", "mpet", "mevap", "mrunoff", "mintercep", "miso", "mmon")
"""The monthly files in which LPJ-GUESS writes amounts, not states."""
COLDEST, HOTTEST = -120, 100
"""In degC. Kelvin taken for degC, or the reverse, lies far outside."""

_PER_DAY = {"s": 86400.0, "sec": 86400.0, "second": 86400.0, "h": 24.0, "hr": 24.0, "hour": 24.0, "d": 1.0, "day": 1.0}
_TIMES = "|".join([*_PER_DAY, "month", "mon", "yr", "year", "a"])
_RATE = re.compile(rf"(.*?)\s*(?:(?:/|\bper )\s*({_TIMES})|[ .*]({_TIMES})(?:\^|\*\*)?-1)", re.IGNORECASE)


def spelling(units: str) -> str:
    """One spelling for `kg m-2 s-1`, `kg/m2/s` and `kg m**-2 s**-1`, and one for degrees Celsius."""
    plain = re.sub(r"[\s^*._]", "", units.translate(str.maketrans("²⁻¹", "2-1")))
    plain = re.sub(r"/([A-Za-z]+)(\d?)", lambda part: f"{part[1]}-{part[2] or 1}", plain)
    if re.fullmatch(r"(?i)(°|deg(rees?)?)?(c|celsius|celcius)", plain):
        return "degC"
    return "K" if re.fullmatch(r"(?i)(°|deg(rees?)?)?(k|kelvin)", plain) else plain


def mean(values: Floats, year: Year) -> Floats:
    return year.days @ values / year.days.sum()


def monthly_means(values: Floats, year: Year) -> Floats:
    starts = np.flatnonzero(np.diff(year.months, prepend=-1))
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))[:, None]


def _amount(units: str) -> tuple[str, str]:
    """What is counted, and in what time if it is a rate."""
    rate = _RATE.fullmatch(units.strip())
    return (rate[1], (rate[2] or rate[3]).lower()) if rate else (units, "")


def _total(per: str) -> Reducer:
    """A rate is integrated over the year. Amounts for each step are added up."""
    if per in _PER_DAY:
        return lambda values, year: _PER_DAY[per] * (year.days @ values)
    if per.startswith("mon"):
        return lambda values, year: 12 * values.mean(axis=0)
    return mean if per else lambda values, year: values.sum(axis=0)


def aggregate(column: str, how: str, units: str) -> tuple[Reducer, str]:
    """A reducer and its units. Unless `how` is given, amounts for each month are added up, and all else averaged."""
    amount, per = _amount(units)
    if re.split(r"[\W_]", column.lower())[0] in MONTHLY_TOTALS and per in ("", "yr", "year", "a"):
        how, per = how or "sum", ""
    if how == "sum" or (not how and per.startswith("mon")):
        return _total(per), f"{amount}/yr" if per else units
    extremes: dict[str, Reducer] = {"min": lambda v, _: v.min(axis=0), "max": lambda v, _: v.max(axis=0)}
    return extremes.get(how, mean), units


AGGREGATES = ("mean", "sum", "min", "max")


class _Impossible(DataError):
    pass


def _in_celsius(reduce: Reducer) -> Callable[[str], Reducer | None]:
    def given(units: str) -> Reducer | None:
        zero = {"degC": 0.0, "K": 273.15}.get(spelling(units))
        if zero is None:
            return None

        def checked(values: Floats, year: Year) -> Floats:
            for end in (np.fmin.reduce(values, None, initial=np.nan), np.fmax.reduce(values, None, initial=np.nan)):
                if end - zero < COLDEST or end - zero > HOTTEST:
                    raise _Impossible(f"its units are {units!r}, but it holds {end:.4g}, which is no air temperature")
            return reduce(values - zero, year)

        return checked

    return given


def _rainfall(units: str) -> Reducer | None:
    amount, per = _amount(units)
    millimetres = {"mm": 1, "kgm-2": 1, "cm": 10, "m": 1000}.get(spelling(amount))
    return None if millimetres is None else lambda values, year: millimetres * _total(per)(values, year)


def _sunshine(units: str) -> Reducer | None:
    amount, per = _amount(units)
    if spelling(units) == "Wm-2":
        return mean
    joules = {"Jm-2": 1.0, "kJm-2": 1e3, "MJm-2": 1e6}.get(spelling(amount))
    if joules is None or not per:
        return None
    return lambda values, year: joules * _total(per)(values, year) / (86400 * year.days.sum())


class Feature(NamedTuple):
    sources: tuple[str, ...]
    """The usual names of the forcing that it comes from, the best first."""
    reducer: Callable[[str], Reducer | None]
    """Given the forcing's units, unless they are of the wrong kind."""
    units: str
    least_steps: int = 12
    example: str = "K or degC"

    def made_from(self, name: str, column: str, units: str, steps: int, label: str) -> Reducer:
        start = f"Cannot derive {name} from {column!r} in {label}"
        if steps < self.least_steps:
            raise DataError(f"{start}: that takes monthly or daily values.")
        if (reduce := self.reducer(units)) is None:
            fault = f"its units are {units!r}" if units else "it has no units"
            raise DataError(f"{start}: {fault}. State them with units=, as {self.example}.")

        def named(values: Floats, year: Year) -> Floats:
            try:
                return reduce(values, year)
            except _Impossible as error:
                raise DataError(f"{start}: {error}. State the right ones with units=, as {self.example}.") from None

        return named


FEATURES = {
    "temp": Feature(TEMPERATURE, _in_celsius(mean), "degC", 1),
    "prec": Feature(PRECIPITATION, _rainfall, "mm/yr", 1, "kg m-2 s-1, mm/day or mm/month"),
    "insol": Feature(SHORTWAVE, _sunshine, "W/m2", 1, "W/m2 or MJ/m2/day"),
    "temp_min": Feature(("tasmin", "tmin", "tmn", *TEMPERATURE), _in_celsius(lambda v, _: v.min(axis=0)), "degC"),
    "temp_max": Feature(("tasmax", "tmax", "tmx", *TEMPERATURE), _in_celsius(lambda v, _: v.max(axis=0)), "degC"),
    "mtemp_min": Feature(TEMPERATURE, _in_celsius(lambda v, year: monthly_means(v, year).min(axis=0)), "degC"),
    "mtemp_max": Feature(TEMPERATURE, _in_celsius(lambda v, year: monthly_means(v, year).max(axis=0)), "degC"),
    "gdd0": Feature(TEMPERATURE, _in_celsius(lambda v, year: year.days @ v.clip(min=0)), "degC day"),
    "gdd5": Feature(TEMPERATURE, _in_celsius(lambda v, year: year.days @ (v - 5).clip(min=0)), "degC day"),
}
