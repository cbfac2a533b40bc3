"""Rows that several scenarios have in common, such as their past. Each is kept once, and remembers whose it is."""

import numpy as np
import pandas as pd

from emulators.data.calendars import Ints
from emulators.data.ensemble import row_hashes
from emulators.data.table import Floats
from emulators.errors import listing, warn

SHARED = "historical"
SEPARATOR = "\t"
"""Between the scenarios in the label `shared_by`."""


class Scenarios:
    """Numbers the scenarios, and after them each set of scenarios that share a row."""

    def __init__(self, names: list[str]):
        self.names = names
        self.owners: list[tuple[str, ...]] = [(name,) for name in names]
        self._distinct = np.zeros(len(names), dtype=bool)

    def without_copies(self, scenario: Ints, cell: Ints, year: Ints, *values: Floats) -> np.ndarray:
        """Which rows to keep. One that stands for several scenarios gets the number of their set, in place."""
        if len(self.names) < 2:
            return np.ones(len(cell), dtype=bool)
        hashes = row_hashes(np.column_stack([cell, year]).astype(float))
        for columns in values:
            hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + row_hashes(columns)
        group, distinct = pd.factorize(hashes)
        kind = np.zeros(len(distinct), dtype=np.int64)
        sets: list[tuple[str, ...]] = [()]
        for number, name in enumerate(self.names):
            has = np.zeros(len(distinct), dtype=bool)
            has[group[scenario == number]] = True
            kind, codes = pd.factorize(2 * kind + has)
            sets = [(*sets[code // 2], *[name] * (code % 2)) for code in codes.tolist()]
        sets = [tuple(sorted(one)) for one in sets]
        self.owners += sorted(set(sets) - set(self.owners))
        scenario[:] = np.array([self.owners.index(one) for one in sets], dtype=np.int64)[kind[group]]
        shared = scenario >= len(self.names)
        self._distinct[scenario[~shared]] = True
        # Groups are numbered as they are first met.
        return ~shared | (np.diff(np.maximum.accumulate(group), prepend=-1) > 0)

    def warn_of_copies(self) -> None:
        sharing = {name for owners in self.owners[len(self.names) :] for name in owners} - {SHARED}
        copies = [name for name, own in zip(self.names, self._distinct, strict=True) if name in sharing and not own]
        if copies:
            warn(f"Every row of {listing(copies)} is also in another scenario, and is kept once, as {SHARED}.")

    def labels(self) -> dict[str, np.ndarray]:
        """For each number."""
        labels = {"scenario": [owners[0] if len(owners) == 1 else SHARED for owners in self.owners]}
        if len(self.owners) > len(self.names):
            labels["shared_by"] = [SEPARATOR.join(owners) if len(owners) > 1 else "" for owners in self.owners]
        return {name: np.array(words, dtype=object) for name, words in labels.items()}

    def titles(self) -> list[str]:
        """For each number, what the names of its rows begin with."""
        everyone = set(self.names) - {SHARED}
        return [SHARED if len(one) > 1 and everyone <= set(one) else "+".join(one) for one in self.owners]

    def ranks(self) -> Ints:
        """For each number, its place in the order of the rows. The past comes first, unless it was named."""
        order = self.names if SHARED in self.names else [SHARED, *self.names]
        return np.array([order.index(name) for name in self.labels()["scenario"]])
