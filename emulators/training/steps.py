"""The table of steps that an emulator with state learns from, and the rollouts that its trial fits hold out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from emulators.core.types import Ints
from emulators.data.ensemble import Ensemble, row_hashes
from emulators.data.folds import assign_folds
from emulators.data.grids.chains import Chains, Lagged, Steps, previous
from emulators.data.names import Names, by_name, select
from emulators.data.space import Parameter, Space
from emulators.errors import DataError, check_count, counted, listing
from emulators.models.stepped import Dynamics
from emulators.models.training_table import ENOUGH_CELLS, FOLDS, KEPT

Lags = Mapping[str, int | Sequence[int]]

PARTS, PARTS_OF_MANY = 4, 10
ENOUGH_GROUPS = 40
"""Folds are held out in turn until they hold so many cells, scenarios or the like."""
MANY_SCENARIOS = 10
FEWEST_STEPS = 4 * FOLDS
MOST_LAG = 1000


class StepTable(NamedTuple):
    """What an emulator with state learns from."""

    data: Ensemble
    """A row for each step. Its outputs are the new state and the fluxes."""
    chains: Chains
    """Whose `rows` are those of `data`."""
    origins: np.ndarray
    """(entries, outputs): the values one step before."""
    dynamics: Dynamics

    @classmethod
    def of(cls, grid: Ensemble, state: Names, lags: Lags | None, running_means: Lags | None) -> "StepTable":
        if grid.sampled_from or grid.fields:
            raise DataError("State needs every cell and year in memory, with no field. Read them with read_grid.")
        if not (names := select(state, grid.outputs, "output")):
            raise DataError("`state` matches no output. Name those that feed the next step, or leave it out.")
        chains, lagged = Chains.of(grid.labels).distinct(), _lagged(grid.space, lags, running_means)
        added = [lag.name for lag in lagged] + [previous(name) for name in names]
        if taken := set(added) & {*grid.inputs, *grid.outputs}:
            raise DataError(f"The fit makes {listing(sorted(taken))} itself, so leave it out of the rows.")
        steps = Steps.of(chains, grid.x, chains.before(grid.columns(names)), lagged)
        # A missing state is a gap.
        known = np.all(np.isfinite(steps.x), axis=1) & np.all(np.isfinite(grid.columns(names)), axis=1)[steps.rows]
        if known.sum() < FEWEST_STEPS:
            raise DataError(
                f"Only {counted(int(known.sum()), 'row')} follow one of the same cell and scenario, with "
                f"{listing(names)} in both. State needs at least {FEWEST_STEPS}."
            )
        entries = np.flatnonzero(known[steps.chains.rows])
        own, x = steps.chains.take(entries), steps.x[known]
        units = [grid.space[grid.inputs[lag.source]].units for lag in lagged] + [grid.units.get(n, "") for n in names]
        ends = zip(added, x[:, len(grid.space) :].T, units, strict=True)
        parameters = [Parameter(name, column.min(), column.max(), units=unit) for name, column, unit in ends]
        space = Space([*grid.space, *parameters], grid.space.constraints)
        data = replace(grid.take(steps.rows[known]), space=space, x=x, findings=grid.findings, filtered=grid.filtered)
        origins = grid.y[chains.rows[steps.entries[entries] - 1]]
        return cls(data, replace(own, rows=known.cumsum()[own.rows] - 1), origins, Dynamics(names, chains.step, lagged))

    @property
    def changes(self) -> Ensemble:
        """With each state's change in place of its new value."""
        y, state = self.data.y.copy(), self.dynamics.state
        y[:, self.data.layout.positions(state)] -= self.data.x[:, -len(state) :]
        return replace(self.data, y=y)


def _lagged(space: Space, lags: Lags | None, running_means: Lags | None) -> list[Lagged]:
    found = []
    for option, kind, given in (("lags", "lag", lags), ("running_means", "mean", running_means)):
        for name, counts in by_name(given, space.names, "input").items():
            if space[name].scale == "switch":
                raise DataError(f"{name!r} is a switch or a category, so it cannot be in {option}.")
            for count in (
                counts if isinstance(counts, Sequence | np.ndarray) and not isinstance(counts, str) else [counts]
            ):
                count = check_count(f"{option} of {name}", count, 1 if kind == "lag" else 2, MOST_LAG)
                steps = (count, count) if kind == "lag" else (0, count - 1)
                found.append(Lagged(f"{name}_{kind}{count}", space.names.index(name), *steps))
    return list(dict.fromkeys(found))


class RolloutFolds(NamedTuple):
    """For each trial fit, masks (trials, steps) of the steps that it must not learn from, and of those that test it."""

    unseen: np.ndarray
    tested: np.ndarray
    label: str
    missed: float
    """The share of a cell's forcing that a trial lacks, where forcing is what is held out."""

    @classmethod
    def of(cls, table: StepTable, seed: int) -> "RolloutFolds":
        """Hold out whatever a new rollout will have that is new, as far as the rows can show it.

        With many cells, those; and with many scenarios, those too. With few cells, a new cell's errors would say
        nothing of new forcing. Runs with the same forcing are then held out together, as a net can learn it by heart.
        """
        data, chains = table.data, table.chains
        cell = pd.factorize(data.labels["cell"], sort=True)[0][chains.rows]
        cells, scenarios = cell.max() + 1, len(np.unique(chains.scenario))
        forcing = _forcing_groups(table, cell)
        if cells >= ENOUGH_CELLS and scenarios >= MANY_SCENARIOS:
            groups, label = [cell, chains.scenario], "cells and scenarios"
        elif cells >= ENOUGH_CELLS or (scenarios == 1 and cells > 1):
            groups, label = [cell], "cells"
        elif forcing.max() + 1 >= 2 * cells:
            groups, label = [forcing], "forcing, in cells that were trained on"
        elif scenarios > 1:
            groups, label = [chains.scenario], "scenarios, in cells that were trained on"
        else:
            groups, label = [np.arange(len(chains)) * PARTS // len(chains)], "periods of the one run"
        count = min(len(np.unique(own)) for own in groups)
        parts = min(count, PARTS if count < PARTS_OF_MANY * ENOUGH_GROUPS else PARTS_OF_MANY)
        # In turn, so that each cell keeps most of its forcing.
        order = None if groups[0] is forcing else seed
        folds = [_of_steps(assign_folds(own, parts, seed=order), chains.rows) for own in groups]
        trials = np.arange(min(parts, math.ceil(ENOUGH_GROUPS * parts / count)))[:, None]
        unseen, tested = (
            np.any([own == trials for own in folds], axis=0),
            np.all([own == trials for own in folds], axis=0),
        )
        if not (useful := tested.any(axis=1) & ((~unseen).sum(axis=1) >= FOLDS)).any():
            raise DataError("The runs share too many of their rows for any to be held out. Train on more of them.")
        missed = max(cells / count, 1 / parts) if groups[0] is forcing else 0.0
        return cls(unseen[useful], tested[useful], f"rollouts of held-out {label}; they also set the bands", missed)


def _forcing_groups(table: StepTable, cell: Ints) -> Ints:
    """A number for each entry, which the runs of a cell share if their inputs that change with time are the same."""
    chains, x = table.chains, table.data.x[:, : -len(table.dynamics.state)]
    changing = [i for i, column in enumerate(x.T) if np.diff(column[chains.rows])[chains.follows[1:]].any()]
    hashes = pd.Series(row_hashes(x[:, changing])[chains.rows]).groupby(chains.run).transform("sum")
    return pd.MultiIndex.from_arrays([cell, hashes]).factorize(sort=True)[0]


def _of_steps(fold: Ints, rows: Ints) -> Ints:
    """From the folds of the entries. A step that runs of different folds share is never held out."""
    each = pd.Series(fold).groupby(rows)
    return np.where(each.min() == each.max(), each.min(), KEPT)
