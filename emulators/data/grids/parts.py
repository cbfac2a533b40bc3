"""Gridded variables that share cells and years, and the yearly features made from their steps."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from emulators.core.types import Floats, Ints
from emulators.data.calendars import USUAL_CALENDAR, YearSteps
from emulators.data.grids.lattice import Axis
from emulators.data.grids.places import Places
from emulators.data.units import same_units
from emulators.errors import DataError

Reducer = Callable[[Floats, YearSteps], Floats]
"""From (steps, cells) to (cells,). A missing step makes the year missing."""

TEMPERATURE = ("tas", "temp", "tmp", "tair", "t2m", "tmean", "tavg", "temperature", "air_temperature", "tbot")
PRECIPITATION = ("pr", "prec", "precip", "pre", "prcp", "precipitation", "precipitation_flux", "precipitation_amount")
SHORTWAVE = ("rsds", "insol", "swdown", "dswrf", "fsds", "rad", "surface_downwelling_shortwave_flux_in_air")
MONTHLY_TOTALS = ("mnpp", "mgpp", "mra", "mrh", "mnee", "maet", "mpet", "mevap", "mrunoff", "mintercep", "miso", "mmon")
MONTHLY_STATES = ("mlai", "mfpar", "mwcont", "msoiltempdepth", "mtemp")
"""LPJ-GUESS's names for its monthly amounts, and for its monthly states."""
INTENSIVE = ("K", "degC", "W/m2", "Pa", "hPa", "kPa", "m2/m2", "m3/m3", "kg/kg", "%", "ppm", "1")
"""Units that no amount for a month has."""
COLDEST, HOTTEST = -120, 100
"""In degC. Kelvin taken for degC, or the reverse, lies far outside."""

_FREEZING = {"degC": 0.0, "K": 273.15}
_PER_DAY = {"s": 86400.0, "sec": 86400.0, "second": 86400.0, "h": 24.0, "hr": 24.0, "hour": 24.0, "d": 1.0, "day": 1.0}
_TIMES = "|".join([*_PER_DAY, "month", "mon", "yr", "year", "a"])
_RATE = re.compile(rf"(.*?)\s*(?:(?:/|\bper )\s*({_TIMES})|[ .*]({_TIMES})(?:\^|\*\*)?-1)", re.IGNORECASE)

AGGREGATES = ("mean", "sum", "min", "max")


class Origin(NamedTuple):
    """Where some gridded variables came from."""

    label: str
    """The source, as messages name it."""
    stem: str
    """The source, as users name it in `stem.column`."""
    scenario: str = ""


class Wanted(NamedTuple):
    """A column to read, and how its steps are reduced to one value a year."""

    column: str
    reduce: Reducer | None = None
    as_text: bool = False


class Keys(NamedTuple):
    """Rows, by their positions among `places` and by their years."""

    places: Places
    cell: Ints
    year: Ints | None

    def take(self, rows: np.ndarray) -> "Keys":
        return Keys(self.places, self.cell[rows], None if self.year is None else self.year[rows])


@dataclass(eq=False)
class Part:
    """Gridded variables that share their cells and years.

    A row's position is its cell's times the number of years, plus its year's.
    """

    origin: Origin
    places: Places | None
    years: Ints | None
    """In rising order."""
    units: dict[str, str] = field(default_factory=dict)
    """Of every column, though they may be empty."""
    standard_names: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """The source's other variables, and why they cannot be used."""
    steps_a_year: int = 1
    partial_years: Sequence[int] = ()
    calendar: str = USUAL_CALENDAR
    axes: tuple[Axis, Axis] | None = None
    """Latitudes and longitudes, if the cells are all their pairs."""
    years_first: bool = False
    """Whether a year's cells lie together on disk."""
    masked: bool = True
    """Whether a cell with no values is only sea, or otherwise no part of the run."""
    unnamed: bool = False
    """Whether its one variable is the columns Jan to Dec, and has only the name of its file."""

    def __post_init__(self) -> None:
        self._found: WeakKeyDictionary[Places, Ints] = WeakKeyDictionary()
        self._used = [np.zeros(size, dtype=bool) for size in self.shape]
        self._uses = 0

    @property
    def shape(self) -> tuple[int, int]:
        return 1 if self.places is None else len(self.places), 1 if self.years is None else len(self.years)

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def pieces(self, most: int) -> Iterator[Ints]:
        """The positions of all the rows, in pieces that are quick to read."""
        cells, years = self.shape
        across = min(cells, most) if self.years_first else max(1, most // years)
        along = max(1, most // across) if self.years_first else years
        for year in range(0, years, along):
            for cell in range(0, cells, across):
                some = np.arange(cell, min(cell + across, cells))
                some = some if self.places is None else some[self.places.ids[some] >= 0]
                yield (some[:, None] * years + np.arange(year, min(year + along, years))).ravel()

    def split(self, at: Ints) -> tuple[Ints, Ints]:
        """Rows' positions among the cells and among the years."""
        cell = at // self.shape[1]
        return cell, at - cell * self.shape[1]

    def keys(self, at: Ints) -> Keys:
        assert self.places is not None
        cell, year = self.split(at)
        return Keys(self.places, cell, None if self.years is None else self.years[year])

    def cells_of(self, places: Places) -> Ints:
        assert self.places is not None
        if places not in self._found:
            self._found[places] = self.places.find(places)
        return self._found[places]

    def locate(self, keys: Keys) -> Ints:
        """Each row's position here, or -1."""
        cell = np.zeros_like(keys.cell) if self.places is None else self.cells_of(keys.places)[keys.cell]
        if self.years is None:
            return cell
        assert keys.year is not None
        first, last = self.years[[0, -1]]
        lookup = np.full(last - first + 3, -1)
        lookup[self.years - first + 1] = np.arange(len(self.years))
        year = lookup.take(keys.year - (first - 1), mode="clip")
        return np.where((cell | year) < 0, -1, cell * len(self.years) + year)

    def read(self, wanted: Sequence[Wanted], at: Ints) -> list[np.ndarray]:
        """The values in these rows."""
        return []

    def holds_words(self, column: str) -> bool:
        return False

    def filled(self, column: str) -> np.ndarray:
        """Which cells have values."""
        return np.ones(self.shape[0], dtype=bool)

    def mark_used(self, at: Ints) -> None:
        for used, positions in zip(self._used, self.split(at), strict=True):
            used[positions] = True
        self._uses += len(at)

    def unused(self, column: str, *, or_sea: bool) -> tuple[int, Ints]:
        """How many rows were never used, and the positions of some. With `or_sea`, a cell never used is no loss."""
        cells, years = self._used
        present = cells if or_sea or cells.all() else cells | self.filled(column)
        count = int(present.sum()) * len(years) - min(self._uses, int(cells.sum()) * int(years.sum()))
        examples = np.flatnonzero(present & ~cells) * len(years), cells.argmax() * len(years) + np.flatnonzero(~years)
        return count, np.concatenate(examples)

    def overlaps(self, other: "Part") -> bool:
        if self.years is not None and other.years is not None and not np.isin(self.years, other.years).any():
            return False
        return self.places is None or other.places is None or bool((self.cells_of(other.places) >= 0).any())


def aggregate(how: str, units: str, names: Sequence[str], unnamed_in: str = "") -> tuple[str, Reducer, str]:
    """Temporal aggregation to years: which of `AGGREGATES` it is, its reducer, and the units of the result.

    Args:
        how: If it is empty, amounts for each month are summed, and all else is averaged.
        units: The variable's.
        names: The variable's own, and the user's for it. Where the units do not tell, an LPJ-GUESS name in these does.
        unnamed_in: The source, if the variable has only the name of its file. Then nothing is assumed.
    """
    amount, per = _amount(units)
    words = {word for name in names for word in re.findall("[a-z]+", name.lower())}
    total, state = (not words.isdisjoint(known) for known in (MONTHLY_TOTALS, MONTHLY_STATES))
    # Yearly units may be those of a rate, or those that the user wants for the sum.
    told = per not in ("", "yr", "year", "a") or any(same_units(units, known) for known in INTENSIVE)
    if not told and total and not state:
        how, per = how or "sum", ""
    elif not told and unnamed_in and total == state and (not how or (how == "sum" and per)):
        raise DataError(
            f"Nothing tells whether the columns Jan to Dec of {unnamed_in} are amounts, to be summed over the year, or "
            f"states or rates, to be averaged. Ask for {names[-1]}_sum or {names[-1]}_mean, or state the units of "
            "one month's value with units=, such as kgC/m2/month or m2/m2."
        )
    how = how or ("sum" if per.startswith("mon") else "mean")
    if how == "sum":
        return how, _total(per), f"{amount}/yr" if per else units
    extremes: dict[str, Reducer] = {"min": lambda v, _: v.min(axis=0), "max": lambda v, _: v.max(axis=0)}
    return how, extremes.get(how, _annual_mean), units


def canonical_units(units: str) -> str:
    """One spelling for `kg m-2 s-1`, `kg/m2/s` and `kg m**-2 s**-1`, and one for degrees Celsius."""
    plain = re.sub(r"[\s^*._]", "", units.translate(str.maketrans("²⁻¹", "2-1")))
    plain = re.sub(r"/([A-Za-z]+)(\d?)", lambda part: f"{part[1]}-{part[2] or 1}", plain)
    if re.fullmatch(r"(?i)(°|deg(rees?)?)?(c|celsius|celcius)", plain):
        return "degC"
    return "K" if re.fullmatch(r"(?i)(°|deg(rees?)?)?(k|kelvin)", plain) else plain


def _annual_mean(values: Floats, year: YearSteps) -> Floats:
    return year.days @ values / year.days.sum()


def _monthly_means(values: Floats, year: YearSteps) -> Floats:
    starts = np.flatnonzero(np.diff(year.months, prepend=-1))
    return np.add.reduceat(values * year.days[:, None], starts) / np.add.reduceat(year.days, starts)[:, None]


def _growing_degree_days(celsius: Floats, year: YearSteps, base: float) -> Floats:
    return year.days @ (celsius - base).clip(min=0)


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
    return _annual_mean if per else lambda values, year: values.sum(axis=0)


def _in_celsius(reduce: Reducer) -> Callable[[str], Reducer | None]:
    def given(units: str) -> Reducer | None:
        zero = _FREEZING.get(canonical_units(units))
        return None if zero is None else lambda values, year: reduce(values - zero, year)

    return given


def _rainfall(units: str) -> Reducer | None:
    amount, per = _amount(units)
    millimetres = {"mm": 1, "kgm-2": 1, "cm": 10, "m": 1000}.get(canonical_units(amount))
    return None if millimetres is None else lambda values, year: millimetres * _total(per)(values, year)


def _sunshine(units: str) -> Reducer | None:
    amount, per = _amount(units)
    if canonical_units(units) == "Wm-2":
        return _annual_mean
    joules = {"Jm-2": 1.0, "kJm-2": 1e3, "MJm-2": 1e6}.get(canonical_units(amount))
    if joules is None or not per:
        return None
    return lambda values, year: joules * _total(per)(values, year) / (86400 * year.days.sum())


class Feature(NamedTuple):
    """A yearly climate feature, such as growing degree days, and the forcing that it is derived from."""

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
        if (zero := _FREEZING.get(canonical_units(units))) is None:
            return reduce

        def checked(values: Floats, year: YearSteps) -> Floats:
            for end in (np.fmin.reduce(values, None, initial=np.nan), np.fmax.reduce(values, None, initial=np.nan)):
                if end - zero < COLDEST or end - zero > HOTTEST:
                    raise DataError(
                        f"{start}: its units are {units!r}, but it holds {end:.4g}, which is no air temperature. "
                        f"State the right ones with units=, as {self.example}."
                    )
            return reduce(values, year)

        return checked


FEATURES = {
    "temp": Feature(TEMPERATURE, _in_celsius(_annual_mean), "degC", 1),
    "prec": Feature(PRECIPITATION, _rainfall, "mm/yr", 1, "kg m-2 s-1, mm/day or mm/month"),
    "insol": Feature(SHORTWAVE, _sunshine, "W/m2", 1, "W/m2 or MJ/m2/day"),
    "temp_min": Feature(("tasmin", "tmin", "tmn", *TEMPERATURE), _in_celsius(lambda v, _: v.min(axis=0)), "degC"),
    "temp_max": Feature(("tasmax", "tmax", "tmx", *TEMPERATURE), _in_celsius(lambda v, _: v.max(axis=0)), "degC"),
    "mtemp_min": Feature(TEMPERATURE, _in_celsius(lambda v, year: _monthly_means(v, year).min(axis=0)), "degC"),
    "mtemp_max": Feature(TEMPERATURE, _in_celsius(lambda v, year: _monthly_means(v, year).max(axis=0)), "degC"),
    "gdd0": Feature(TEMPERATURE, _in_celsius(partial(_growing_degree_days, base=0)), "degC day"),
    "gdd5": Feature(TEMPERATURE, _in_celsius(partial(_growing_degree_days, base=5)), "degC day"),
}
