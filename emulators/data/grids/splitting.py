"""Train, validation and test splits by whole cells and scenarios, with no shared row on two sides."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from emulators.core.types import Floats, Ints
from emulators.data.ensemble import Ensemble, row_hashes
from emulators.data.names import Names, select
from emulators.data.space import Space
from emulators.errors import DataError, EmulatorError, check_count, check_type, counted, listing, warn

SHARE = 0.1
"""The usual one, for validation and for the test."""
SHARED = "historical"
SEPARATOR = "\t"
"""Between the scenarios in the label `shared_by`."""

TRAIN, VALIDATION, TEST, UNUSED = range(4)
_SIDES = {
    **dict.fromkeys(("train", "training", "calibration"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


class Split(NamedTuple):
    """A train, validation and test split by whole cells, as `split_cells` returns it.

    No cell is on two sides, unless the test is of scenarios alone. A side that was given nothing has no rows.

    Attributes:
        train: The rows to fit to.
        validation: The rows for choosing a model, or for stopping its training.
        test: The rows for the final score.

    Example:
        >>> cells = pd.DataFrame({"lon": np.arange(10) + 0.25, "lat": 50.25, "clay": np.arange(10) / 10})
        >>> rows = cells.merge(pd.DataFrame({"year": [2000, 2001], "co2": [370, 372]}), how="cross")
        >>> rows["VegC"] = rows["clay"] * rows["co2"]
        >>> train, validation, test = em.split_cells(em.read_grid(rows, ["clay", "co2"], ["VegC"]))
        >>> set(train.labels["cell"]) & set(test.labels["cell"])
        set()
    """

    train: Ensemble
    validation: Ensemble
    test: Ensemble


def split_cells(
    data: Ensemble,
    *,
    validation: float = SHARE,
    test: float = SHARE,
    held_out_scenarios: Names = (),
    seed: int = 0,
) -> Split:
    """Split gridded rows into training, validation and test sets by whole cells, stratified by biome.

    A split column in the source overrides the shares.

    Args:
        data: Rows from `read_grid` or `stream`.
        validation: The share of the cells for validation.
        test: The share of the cells for the test.
        held_out_scenarios: Names or patterns of scenarios that training and validation have no row of.
            The test cells have every scenario. With `test=0` there are none, and the test is these scenarios' rows.
        seed: For the choice of cells.

    Returns:
        The three sides, each an `Ensemble`. Input ranges that came from the rows are those of the training rows.

    Raises:
        EmulatorError: If the shares are negative, or add up to 1 or more.
        DataError: If the rows have no cells or too few, or nothing is left to train on.

    Example:
        >>> cells = pd.DataFrame({"lon": np.arange(10) + 0.25, "lat": 50.25, "clay": np.arange(10) / 10})
        >>> rows = cells.merge(pd.DataFrame({"year": [2000, 2001], "co2": [370, 372]}), how="cross")
        >>> rows["VegC"] = rows["clay"] * rows["co2"]
        >>> split = em.split_cells(em.read_grid(rows, ["clay", "co2"], ["VegC"]), validation=0.1, test=0.2)
        >>> [len(side) for side in split]
        [14, 2, 4]
    """
    rule = SplitRule.checked(validation, test, held_out_scenarios, seed)
    check_type("data", data, Ensemble)
    if data.stream and isinstance(data.stream.chunks, OnDisk):
        return data.stream.chunks.split(rule)
    if "cell" not in data.labels:
        raise DataError("These rows have no cells. Read them with read_grid.")
    if data.sampled_from:
        raise DataError(f"These rows are only a sample of {data.sampled_from:,}. Read them again to split them.")
    first = np.flatnonzero(~pd.Index(data.labels["cell"]).duplicated())
    side = rule.sides({name: values[first] for name, values in data.labels.items()})[data.groups]
    if rule.held_out_scenarios:
        labels = {"scenario": np.full(len(data), "", dtype=object), **data.labels}
        side = with_held_out(side, rule.held_out(labels), bool((side == TEST).any()))
    train, *others = (data.take(np.flatnonzero(side == which)) for which in (TRAIN, VALIDATION, TEST))
    if not len(train):
        raise DataError("The training cells have rows only in the scenarios that are held out.")
    units = {parameter.name: parameter.units for parameter in data.space}
    # Ranges that came from the rows must come from the training rows alone, as they scale the inputs.
    spanned = data.space == Space.spanning(data.inputs, np.array(data.extent), units, data.space.categories)
    space = Space.spanning(data.inputs, train.x, units, data.space.categories) if spanned else data.space
    train = replace(train, space=space, findings=data.findings, filtered=data.filtered)
    return Split(train, *others)


class SplitRule(NamedTuple):
    """The shares of cells for validation and test, and the scenarios that are held out."""

    validation: float
    test: float
    held_out_scenarios: Names
    seed: int

    @classmethod
    def checked(cls, validation: float, test: float, held_out_scenarios: Names | None, seed: int) -> "SplitRule":
        if not all(isinstance(share, Real) and share >= 0 for share in (validation, test)) or not validation + test < 1:
            raise EmulatorError(
                f"validation and test are shares of the cells, and must add up to less than 1, not {validation!r} "
                f"and {test!r}."
            )
        return cls(validation, test, held_out_scenarios or (), check_count("seed", seed, 0))

    def held_out(self, labels: Mapping[str, np.ndarray]) -> np.ndarray:
        """Which rows only the test may have. A shared row is one of them if no scenario that is trained on has it."""
        codes, own = pd.factorize(labels["scenario"])
        if self.held_out_scenarios and not any(own):
            raise DataError("These rows have no scenarios to hold out. Read them as a mapping from scenario names.")
        sharing, words = pd.factorize(labels.get("shared_by", np.array([""], dtype=object)))
        owners = [set(word.split(SEPARATOR)) - {""} for word in words]
        scenarios = list(dict.fromkeys([*own, *sorted(set().union(*owners))]))
        chosen = select(self.held_out_scenarios, scenarios, "scenario")
        if chosen and len(chosen) == len(scenarios):
            raise DataError(f"Holding out {listing(chosen)} leaves no scenario to train on.")
        trained = set(scenarios) - set(chosen)
        # To hold out every future is to ask for training on the past.
        orphans = [bool(names) and not names & trained and trained != {SHARED} for names in owners]
        return np.isin(own, chosen)[codes] | np.array(orphans)[sharing]

    def sides(self, cells: Mapping[str, np.ndarray]) -> Ints:
        """Each cell's side, given its labels. It does not depend on the order of the cells."""
        side = _given(cells) if "split" in cells else np.full(len(cells["cell"]), TRAIN)
        random = np.random.default_rng(self.seed)
        biome = pd.factorize(cells["biome"], sort=True)[0] if "biome" in cells else np.zeros_like(side)
        draws = np.empty(len(side))
        draws[np.argsort(cells["cell"])] = random.random(len(side))
        total = int((side < UNUSED).sum())
        for which, share in ((TEST, self.test), (VALIDATION, self.validation)):
            if share and not (side == which).any() and not (which == TEST and "split" in cells):
                free = np.flatnonzero(side == TRAIN)
                if len(free) < 2:
                    raise DataError(f"{counted(total, 'cell')} cannot be split so. Each side needs one at least.")
                count = min(max(1, round(share * total)), len(free) - 1)
                side[free[_stratified(biome[free], draws[free], count, random)]] = which
        if not (side == TRAIN).any():
            raise DataError("The split column puts no cell in training.")
        return side


@runtime_checkable
class OnDisk(Protocol):
    """The chunks of a stream, which splits itself."""

    def split(self, rule: SplitRule) -> Split: ...


def with_held_out(side: Ints, held_out: np.ndarray, has_test_cells: bool) -> Ints:
    """Each row's side, from its cell's. Held-out scenarios are tested in the test cells, or else in all the cells."""
    return np.where(held_out & (side < TEST), UNUSED if has_test_cells else TEST, side)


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
        sets = [tuple(sorted(names)) for names in sets]
        self.owners += sorted(set(sets) - set(self.owners))
        scenario[:] = np.array([self.owners.index(names) for names in sets], dtype=np.int64)[kind[group]]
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
        return [SHARED if len(names) > 1 and everyone <= set(names) else "+".join(names) for names in self.owners]

    def ranks(self) -> Ints:
        """For each number, its place in the order of the rows. The past comes first, unless it was named."""
        order = self.names if SHARED in self.names else [SHARED, *self.names]
        return np.array([order.index(name) for name in self.labels()["scenario"]])


def _given(cells: Mapping[str, np.ndarray]) -> Ints:
    codes, words = pd.factorize(cells["split"])
    for word in words:
        if word and word.casefold() not in _SIDES:
            fault = f"puts a cell in {word}" if " and " in word else f"holds {word!r}"
            raise DataError(
                f"The split column {fault}, but must give each cell one of train, validation and test. "
                "To ignore the column, read with split=''."
            )
    side = np.array([_SIDES.get(word.casefold(), UNUSED) for word in words])[codes]
    if unused := int((side == UNUSED).sum()):
        warn(f"Left out {counted(unused, 'cell')} that the split column does not place.")
    return side


def _stratified(biome: Ints, draws: np.ndarray, count: int, random: np.random.Generator) -> Ints:
    """Stratified sampling: each biome gets its share to within one cell, and gives its last only if it must."""
    order, sizes = np.lexsort((draws, biome)), np.bincount(biome)
    rank = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[biome[order]]
    size = sizes[biome[order]]
    # The largest remainders win, with ties drawn by lot.
    need = count * size / len(order) - rank + 1e-6 * random.random(len(sizes))[biome[order]]
    return order[np.argsort(-np.where(rank == size - 1, need - count - 1, need), kind="stable")[:count]]
