"""Chains: a grid's rows in unbroken sequences by cell, scenario and year; and the forcing's lags and running means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from emulators.core.types import Floats, Ints
from emulators.data.ensemble import row_hashes
from emulators.data.grids.splitting import SEPARATOR, SHARED
from emulators.errors import DataError

HISTORIES = (SHARED, "history", "hist")
"""The names, in any case, of a scenario that the others go on from."""


def previous(name: str) -> str:
    """The input that holds a state output's value one step before."""
    return f"previous({name})"


@dataclass(frozen=True)
class Chains:
    """Each chain is one cell in one scenario, with no step missing. They lie end to end, as entries.

    A row that scenarios share has an entry in the chain of each.

    Attributes:
        rows: Each entry's row of the grid.
        follows: Whether it is one step after the entry before it, in the same chain.
        run: A number for its cell and scenario. A gap divides a run into several chains.
        scenario: The position of its scenario among `scenarios`.
        scenarios: Their names, in alphabetical order.
        step: The years from one entry to the next.
    """

    rows: Ints
    follows: np.ndarray
    run: Ints
    scenario: Ints
    scenarios: list[str]
    step: int

    @classmethod
    def of(cls, labels: Mapping[str, np.ndarray], step: int | None = None) -> "Chains":
        """From an ensemble's labels. By default, the step is the commonest."""
        cls.check(labels)
        rows, scenario, names = _owned(labels)
        history = next((i for i, name in enumerate(names) if name.casefold() in HISTORIES), None)
        year, (cell, cells) = np.asarray(labels["year"], dtype=np.int64), pd.factorize(labels["cell"], sort=True)
        rows, run = _sorted(rows, scenario * len(cells) + cell[rows], year)
        if step is None:
            differences = pd.Series(np.diff(year[rows])[np.diff(run) == 0])
            step = int(differences.mode().iloc[0]) if len(differences) else 1
        if history is not None:
            rows, run = _sorted(*_with_history(rows, run, year, history * len(cells), len(cells), step), year)
        follows = np.append(False, (np.diff(run) == 0) & (np.diff(year[rows]) == step))[: len(rows)]
        return cls(rows, follows, run, run // len(cells), names, step)

    @staticmethod
    def check(labels: Mapping[str, np.ndarray]) -> None:
        if "year" not in labels or "cell" not in labels:
            raise DataError("State needs rows of cells and years. Read them with read_grid, from a source with years.")

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def first(self) -> Ints:
        """For each entry, the first of its chain."""
        return np.maximum.accumulate(np.where(self.follows, 0, np.arange(len(self))))

    @cached_property
    def last(self) -> Ints:
        """For each entry, the last of its chain."""
        return (np.append(np.flatnonzero(~self.follows)[1:], len(self)) - 1)[np.cumsum(~self.follows) - 1]

    @cached_property
    def lead(self) -> Ints:
        """For each entry, the steps since the first of its chain."""
        return np.arange(len(self)) - self.first

    @cached_property
    def past(self) -> np.ndarray:
        """A hash that entries share if they have the same row, and the same rows before it."""
        marks = np.random.default_rng(0).integers(0, 2**64, self.rows.max(initial=0) + 1, dtype=np.uint64)
        return self.cumulative(marks[self.rows])

    def cumulative(self, values: np.ndarray) -> np.ndarray:
        """The sums of (entries, ...) along each chain."""
        total = values.cumsum(axis=0)
        return total - (total - values)[self.first]

    def before(self, values: Floats) -> Floats:
        """(entries, columns): the grid's values (rows, columns) one step earlier, or NaN at the first of a chain."""
        return np.where(self.follows[:, None], values[np.roll(self.rows, 1)], np.nan)

    def take(self, entries: Ints) -> "Chains":
        """These entries, in this order. A chain is broken wherever one is left out."""
        follows = self.follows[entries] & (np.diff(entries, prepend=-2) == 1)
        return replace(
            self, rows=self.rows[entries], follows=follows, run=self.run[entries], scenario=self.scenario[entries]
        )

    def distinct(self) -> "Chains":
        """Without the chains that are only a copy of another, or of its beginning."""
        ends = np.unique(self.last)
        copies = pd.Index(self.past[ends]).duplicated() | np.isin(self.past[ends], self.past[:-1][self.follows[1:]])
        return self.take(np.flatnonzero(~copies[np.cumsum(~self.follows) - 1]))


def _owned(labels: Mapping[str, np.ndarray]) -> tuple[Ints, Ints, list[str]]:
    """Each row once for each scenario that has it, with that scenario's number; and the scenarios' names."""
    words = labels.get("scenario", np.full(len(labels["cell"]), "", dtype=object))
    if "shared_by" in labels:
        words = np.where(labels["shared_by"] == "", words, labels["shared_by"])
    codes, words = pd.factorize(words)
    owners = [word.split(SEPARATOR) for word in words]
    names = sorted({name for own in owners for name in own})
    numbers = pd.Index(names).get_indexer([name for own in owners for name in own])
    sizes = np.array([len(own) for own in owners], dtype=np.int64)
    rows = np.repeat(np.arange(len(codes)), sizes[codes])
    places = np.arange(len(rows)) + (sizes.cumsum()[codes] - sizes[codes].cumsum())[rows]
    return rows, numbers[places], names


def _sorted(rows: Ints, run: Ints, year: Ints) -> tuple[Ints, Ints]:
    order = np.argsort(run * (np.ptp(year) + 1) + year[rows], kind="stable")
    return rows[order], run[order]


def _with_history(rows: Ints, run: Ints, year: Ints, history: int, cells: int, step: int) -> tuple[Ints, Ints]:
    """Give each run its cell's history, if that has the year before the run's first. `history` is its first run."""
    begins = np.flatnonzero(np.diff(run, prepend=-1))
    span = np.ptp(year) + step + 1
    keys = pd.Index(run * span + year[rows])
    wanted = (history + run[begins] % cells) * span + year[rows[begins]] - step
    ends = np.searchsorted(keys, wanted).clip(max=len(rows) - 1)
    found = keys[ends] == wanted
    ends, begins = ends[found] + 1, begins[found]
    sizes = ends - np.searchsorted(run, run[ends - 1])
    added = np.arange(sizes.sum()) + np.repeat(ends - sizes.cumsum(), sizes)
    return np.append(rows, rows[added]), np.append(run, np.repeat(run[begins], sizes))


class Lagged(NamedTuple):
    """An input that is the mean of another over some earlier steps: from `nearest` steps ago to `furthest`."""

    name: str
    source: int
    """The other's position among the inputs."""
    nearest: int
    furthest: int

    def along(self, chains: Chains, values: Floats) -> Floats:
        """From the source's value in each entry. Steps before a chain's first have that one's value."""
        entries, total = np.arange(len(chains)), np.zeros(len(chains))
        for back in range(self.nearest, self.furthest + 1):
            total += values[np.maximum(entries - back, chains.first)]
        return total / (self.furthest - self.nearest + 1)


class Steps(NamedTuple):
    """The steps of some chains, as the rows of a table. A step that chains share is there once."""

    x: Floats
    """(steps, inputs): the forcing, its lagged values, and the previous state."""
    rows: Ints
    """Each step's row of the grid."""
    chains: Chains
    """Whose `rows` are steps."""
    entries: Ints
    """The position of each of their entries in the grid's chains."""

    @classmethod
    def of(cls, chains: Chains, forcing: Floats, before: Floats, lagged: Sequence[Lagged]) -> "Steps":
        """From the first entry of each chain whose state `before` (entries, states) is known, to its last."""
        known = np.all(np.isfinite(before), axis=1)
        entries = np.flatnonzero(chains.cumulative(known) > 0)
        own = chains.take(entries)
        start = row_hashes(before[entries[~own.follows]])[np.cumsum(~own.follows) - 1]
        number = pd.factorize(chains.past[entries] + start)[0]
        each = entries[first_of_each(number)]
        columns = [lag.along(chains, forcing[chains.rows, lag.source])[each] for lag in lagged]
        x = np.column_stack([forcing[chains.rows[each]], *columns, before[each]])
        return cls(x, chains.rows[each], replace(own, rows=number), entries)


def first_of_each(number: Ints) -> Ints:
    """Where each number first comes, given that they first come in ascending order."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(number), prepend=-1))
