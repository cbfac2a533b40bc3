"""Dividing gridded rows by whole cells and whole scenarios."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from emulators.data.calendars import Ints
from emulators.data.ensemble import Ensemble
from emulators.data.names import Names, select
from emulators.data.space import Space
from emulators.errors import DataError, EmulatorError, check_count, check_type, counted, listing, warn
from emulators.grids.sharing import SEPARATOR, SHARED

TRAIN, VALIDATION, TEST, UNUSED = range(4)
_SIDES = {
    **dict.fromkeys(("train", "training", "calibration"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


class Split(NamedTuple):
    """No cell is on two sides. A side that was given no share has no rows."""

    train: Ensemble
    validation: Ensemble
    test: Ensemble


class Rule(NamedTuple):
    validation: float
    test: float
    held_out_scenarios: Names
    seed: int

    @classmethod
    def checked(cls, validation: float, test: float, held_out_scenarios: Names | None, seed: int) -> "Rule":
        if not all(isinstance(one, Real) and one >= 0 for one in (validation, test)) or not validation + test < 1:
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
        orphans = [bool(one) and not one & trained and trained != {SHARED} for one in owners]
        return np.isin(own, chosen)[codes] | np.array(orphans)[sharing]

    def sides(self, cells: Mapping[str, np.ndarray]) -> Ints:
        """Each cell's side, given its labels. It does not depend on the order of the cells."""
        side = _given(cells) if "split" in cells else np.full(len(cells["cell"]), TRAIN)
        random = np.random.default_rng(self.seed)
        biome = pd.factorize(cells["biome"], sort=True)[0] if "biome" in cells else np.zeros_like(side)
        luck = np.empty(len(side))
        luck[np.argsort(cells["cell"])] = random.random(len(side))
        total = int((side < UNUSED).sum())
        for which, share in ((TEST, self.test), (VALIDATION, self.validation)):
            if share and not (side == which).any() and not (which == TEST and "split" in cells):
                free = np.flatnonzero(side == TRAIN)
                if len(free) < 2:
                    raise DataError(f"{counted(total, 'cell')} cannot be split so. Each side needs one at least.")
                count = min(max(1, round(share * total)), len(free) - 1)
                side[free[_stratified(biome[free], luck[free], count, random)]] = which
        if not (side == TRAIN).any():
            raise DataError("The split column puts no cell in training.")
        return side


@runtime_checkable
class OnDisk(Protocol):
    def split(self, rule: Rule) -> Split: ...


def split_cells(
    data: Ensemble,
    *,
    validation: float = 0.1,
    test: float = 0.1,
    held_out_scenarios: Names = (),
    seed: int = 0,
) -> Split:
    """Give shares of each biome's cells to validation and test. A split column in the source overrides the shares.

    Training and validation have no row of the `held_out_scenarios`. The test cells have every scenario.
    """
    rule = Rule.checked(validation, test, held_out_scenarios, seed)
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
        side[rule.held_out(labels) & (side != TEST)] = UNUSED
        check_tested(rule, side == TEST)
    train, *others = (data.take(np.flatnonzero(side == which)) for which in (TRAIN, VALIDATION, TEST))
    if not len(train):
        raise DataError("The training cells have rows only in the scenarios that are held out.")
    units = {one.name: one.units for one in data.space}
    # Ranges that came from the rows must come from the training rows alone, as they scale the inputs.
    spanned = data.space == Space.spanning(data.inputs, np.array(data.extent), units)
    space = Space.spanning(data.inputs, train.x, units) if spanned else data.space
    train = replace(train, space=space, findings=data.findings, filtered=data.filtered)
    return Split(train, *others)


def check_tested(rule: Rule, tested: np.ndarray) -> None:
    if rule.held_out_scenarios and not tested.any():
        warn("There are no test cells, so the scenarios that are held out go unused.")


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


def _stratified(biome: Ints, luck: np.ndarray, count: int, random: np.random.Generator) -> Ints:
    """Each biome gets its share to within one cell. Its last cell is taken only if there is no other way."""
    order, sizes = np.lexsort((luck, biome)), np.bincount(biome)
    rank = np.arange(len(order)) - (np.cumsum(sizes) - sizes)[biome[order]]
    size = sizes[biome[order]]
    # The largest remainders win, with ties drawn by lot.
    need = count * size / len(order) - rank + 1e-6 * random.random(len(sizes))[biome[order]]
    return order[np.argsort(-np.where(rank == size - 1, need - count - 1, need), kind="stable")[:count]]
