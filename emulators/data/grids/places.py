"""Grid cells: which a source has, which are the same cell, and each one's biome and side of the split."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from emulators.core.types import Floats, Ints
from emulators.errors import DataError

CELL = ("cell", "cell_id", "gridcell", "grid_cell", "site", "site_id")
NEAR = 0.00505
"""Degrees. LPJ-GUESS prints two decimals."""
_PER_DEGREE = 10_000

UNKNOWN = "unknown"


def degrees(values: np.ndarray) -> Floats:
    """As float64, where a float32 359.95 is 359.95 and not 359.950012."""
    if values.dtype != np.float32:
        return values.astype(float)
    codes, distinct = pd.factorize(values.ravel(), use_na_sentinel=False)
    return distinct.astype(str).astype(float)[codes].reshape(values.shape)


def place_ids(lon: Floats, lat: Floats) -> Ints:
    """One integer for each place, whichever way longitude is counted. It is -1 where a coordinate is missing."""
    turn = 360 * _PER_DEGREE
    with np.errstate(invalid="ignore"):
        east, north = (np.rint(angle * _PER_DEGREE).astype(np.int64) for angle in (lon, lat + 90))
    return np.where((np.abs(lat) <= 90) & (np.abs(lon) <= 720), north * turn + east % turn, -1)


@dataclass(frozen=True, eq=False)
class Places:
    """Cells, known by their coordinates, by their names, or by both."""

    label: str
    lon: Floats | None = None
    lat: Floats | None = None
    names: np.ndarray | None = None

    @cached_property
    def ids(self) -> Ints:
        """The same for a cell in every file and every session."""
        if self.lon is not None and self.lat is not None:
            return place_ids(self.lon, self.lat)
        assert self.names is not None
        if all(name.isdecimal() and len(name) < 18 and str(int(name)) == name for name in self.names):
            return self.names.astype(np.int64)
        return (pd.util.hash_array(self.names) >> np.uint64(1)).astype(np.int64)

    def __len__(self) -> int:
        return len(self.names if self.lon is None else self.lon)  # type: ignore[arg-type]

    def find(self, other: "Places", *, near: bool = True) -> Ints:
        """Where each of the other's cells is among these, or -1. With `near`, allow for rounded coordinates."""
        if other is self:
            return np.arange(len(self))
        if self.lon is None or other.lon is None:
            if self.names is None or other.names is None:
                bare, placed = (self, other) if self.lon is None else (other, self)
                raise DataError(
                    f"{bare.label} names its cells, but {placed.label} only gives their lon and lat. Add lon and lat "
                    "to the first, or a column `cell` to the second."
                )
            return _positions(self.names, other.names)
        found = np.where(other.ids < 0, -1, _positions(self.ids, other.ids))
        missed = np.flatnonzero((found < 0) & (other.ids >= 0))
        if near and len(missed) and len(self) > len(other) - len(missed):
            distance, nearest = self.nearest(other.take(missed), 5 * NEAR)
            # On a fine grid, the next cell along is near too.
            close = (distance[:, 0] <= NEAR) & (5 * distance[:, 0] < distance[:, 1]) & ~np.isin(nearest, found)
            close[close] = ~pd.Index(nearest[close]).duplicated(keep=False)
            found[missed[close]] = nearest[close]
        return found

    def nearest(self, other: "Places", within: float = np.inf) -> tuple[Floats, Ints]:
        """For each of the other's cells, the degrees to the two nearest of these, and which is the nearest."""
        from scipy.spatial import KDTree

        def points(places: Places) -> Floats:
            assert places.lon is not None and places.lat is not None
            return np.column_stack([places.lon % 360 % 360, places.lat + 90])[places.ids >= 0]

        tree = KDTree(points(self), boxsize=360, balanced_tree=False, compact_nodes=False)
        distance, at = tree.query(points(other), k=2, p=np.inf, distance_upper_bound=within)
        return distance, np.append(np.flatnonzero(self.ids >= 0), -1)[at[:, 0]]

    def take(self, cells: np.ndarray) -> "Places":
        return Places(self.label, *(None if own is None else own[cells] for own in (self.lon, self.lat, self.names)))

    def plus(self, other: "Places") -> "Places":
        pairs = (self.lon, other.lon), (self.lat, other.lat), (self.names, other.names)
        return Places(self.label, *(None if a is None or b is None else np.concatenate([a, b]) for a, b in pairs))

    def labels(self) -> dict[str, np.ndarray]:
        """`cell`, and where known `lat` and `lon`, from -180 to 180."""
        if self.lon is None or self.lat is None:
            return {"cell": self.ids}
        lon = np.where(self.lon > 180, (self.lon - 360).round(10), self.lon)
        return {"cell": self.ids, "lon": lon, "lat": self.lat}

    def words(self) -> np.ndarray:
        """Each cell as messages name it."""
        if self.lon is None:
            assert self.names is not None
            return self.names
        labels = self.labels()
        pairs = zip(labels["lon"].tolist(), labels["lat"].tolist(), strict=True)
        return np.array([f"({lon:.7g}, {lat:.7g})" for lon, lat in pairs], dtype=object)


def _positions(have: np.ndarray, want: np.ndarray) -> Ints:
    first = np.flatnonzero(~pd.Index(have).duplicated())
    return np.append(first, -1)[pd.Index(have[first]).get_indexer(want)]


def row_names(places: Places, cell: Ints, year: Ints | None, scenario: str = "") -> np.ndarray:
    """Such as `rcp26 (-70.25, 47.75) 1901`."""
    codes, distinct = pd.factorize(cell)
    names = ((f"{scenario} " if scenario else "") + places.take(distinct).words())[codes]
    if year is None:
        return names
    codes, distinct = pd.factorize(year)
    return names + np.array([f" {number}" for number in distinct.tolist()], dtype=object)[codes]


class Cells:
    """All the cells that a join has met, with the biome and the side of the split of each."""

    def __init__(self) -> None:
        self._places: Places | None = None
        self._last: tuple[Places, Ints] | None = None
        self.words: dict[str, np.ndarray] = {}

    @property
    def places(self) -> Places:
        assert self._places is not None
        return self._places

    def positions(self, places: Places) -> Ints:
        """Where these cells are among all, once the new ones are added."""
        if self._places is None:
            self._places = places
        if self._last is None or self._last[0] is not places:
            if (places.lon is None) != (self._places.lon is None):
                raise DataError(f"Only one of {places.label} and {self._places.label} has lon and lat. Add them.")
            found = self._places.find(places, near=places.label != self._places.label)
            if (new := (found < 0) & (places.ids >= 0)).any():
                found[new] = len(self._places) + np.arange(new.sum())
                self._places = self._places.plus(places.take(new))
            self._last = places, found
        return self._last[1]

    def known(self, name: str) -> np.ndarray:
        """Each cell's word, which is empty until it is noted."""
        words = self.words.get(name, np.empty(0, dtype=object))
        if len(words) < len(self.places):
            words = self.words[name] = np.append(words, np.full(len(self.places) - len(words), "", dtype=object))
        return words

    def note_first(self, name: str, cell: Ints, values: np.ndarray) -> None:
        """A cell keeps the first word that it is given."""
        words = self.known(name)
        new = (words == "")[cell] & (values != "")
        words[cell[new][::-1]] = values[new][::-1]

    def note_all(self, name: str, cell: Ints, values: np.ndarray) -> None:
        """A cell that is given several words has them all, joined by `and`."""
        words, (codes, distinct) = self.known(name), pd.factorize(values)
        for code, word in enumerate(distinct):
            for at in pd.unique(cell[codes == code]).tolist() if word else ():
                words[at] = " and ".join(sorted({*filter(None, words[at].split(" and ")), word}))

    def labels(self) -> dict[str, np.ndarray]:
        """For each cell."""
        labels = self.places.labels() | {name: self.known(name) for name in self.words}
        if "biome" in labels:
            labels["biome"] = np.where(labels["biome"] == "", UNKNOWN, labels["biome"])
        return labels
