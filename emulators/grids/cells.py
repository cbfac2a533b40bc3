"""Every cell met while reading, with its biome and its side of a given split."""

import numpy as np
import pandas as pd

from emulators.data.calendars import Ints
from emulators.errors import DataError
from emulators.grids.places import Places

UNKNOWN = "unknown"


class Cells:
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
            for one in pd.unique(cell[codes == code]).tolist() if word else ():
                words[one] = " and ".join(sorted({*filter(None, words[one].split(" and ")), word}))

    def labels(self) -> dict[str, np.ndarray]:
        """For each cell."""
        labels = self.places.labels() | {name: self.known(name) for name in self.words}
        if "biome" in labels:
            labels["biome"] = np.where(labels["biome"] == "", UNKNOWN, labels["biome"])
        return labels
