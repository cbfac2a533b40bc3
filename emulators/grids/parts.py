"""What every kind of source comes down to: variables that share their cells, their years, or both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from emulators.data.calendars import USUAL_CALENDAR, Ints
from emulators.grids.features import Reducer
from emulators.grids.places import Places


class Origin(NamedTuple):
    label: str
    """The source, as messages name it."""
    stem: str
    """The source, as users name it in `stem.column`."""
    scenario: str = ""


class Wanted(NamedTuple):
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
    """Every cell in every year. A row's position is its cell's times the number of years, plus its year's."""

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
    axes: tuple[np.ndarray, np.ndarray] | None = None
    """Latitudes and longitudes, if the cells are all their pairs."""
    years_first: bool = False
    """Whether a year's cells lie together on disk."""
    masked: bool = True
    """Whether a cell with no values is only sea, or otherwise no part of the run."""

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
