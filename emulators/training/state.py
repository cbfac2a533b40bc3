"""Fitting an emulator with state: the table of steps, the rollouts that are held out, and their scores."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core import distributed
from emulators.core.types import Floats, Ints
from emulators.data.ensemble import Ensemble, row_hashes
from emulators.data.folds import assign_folds, spread_sample
from emulators.data.grids.chains import Chains, Lagged, Steps, previous
from emulators.data.held_out import HeldOutErrors
from emulators.data.names import Names, by_name, select
from emulators.data.space import Parameter, Space
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, counted, listing
from emulators.models import MODELS, make_model
from emulators.models.base import HeldOut, Problem
from emulators.models.budgets import Projection
from emulators.models.nets import MLP
from emulators.models.scaling import InputEncoder, Output, Scaled, standardise, to_latent
from emulators.models.stepped import Dynamics, Stepped, as_changes
from emulators.models.training_table import ENOUGH_CELLS, FOLDS, KEPT, MOST_TESTED, TrainingTable
from emulators.training.conservation import conserving
from emulators.training.pipeline import Pipeline
from emulators.validation.bands import band_sd, fit_bands
from emulators.validation.cross_validation import scored
from emulators.validation.rollout import Rolled, by_lead, outside_range, roll, rollout_scores

Lags = Mapping[str, int | Sequence[int]]

PARTS = 4
ENOUGH_GROUPS = 40
"""Folds are held out in turn until they hold so many cells, scenarios or the like."""
MANY_SCENARIOS = 10
FEWEST_STEPS = 4 * FOLDS
MOST_ROLLOUTS, FEW_ROLLOUTS = 1000, 200
"""Held out. Where they are few, each is also started again from later years."""
MOST_LAG = 1000
HORIZON = 100
NET_SETTINGS = {"depth": 2, "warp": False}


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
        known = np.isfinite(steps.x).all(axis=1) & np.isfinite(grid.columns(names)).all(axis=1)[steps.rows]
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
        parts = min(count, PARTS if count < 10 * ENOUGH_GROUPS else 10)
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
        return cls(unseen[useful], tested[useful], f"rollouts of held-out {label}; they also set the bands")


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


def fit_state(pipeline: Pipeline, table: StepTable, horizon: int | None, validation: Ensemble | None) -> Emulator:
    """Fit the steps, set the bands by held-out rollouts, and record their scores."""
    state = table.dynamics.state
    if transformed := [spec.name for spec in pipeline.specs if spec.transform and spec.name in state]:
        raise DataError(f"The change in a state is learned, so {listing(transformed)} takes bounds but no transform.")
    folds = RolloutFolds.of(table, pipeline.seed)
    own = replace(pipeline, specs=as_changes(pipeline.specs, state), budgets=())
    if issubclass(MODELS[pipeline.model], MLP):
        fits = fit_nets(pipeline, table, folds, check_count("horizon", HORIZON if horizon is None else horizon, 1))
    elif horizon is not None:
        raise EmulatorError(
            f"{pipeline.model} learns from single steps, so it has no horizon. Use mlp or deep_ensemble."
        )
    else:
        fits = _fit_single_steps(own, table, folds)
    final, *trials = (_stepped(fitted, pipeline, table) for fitted in fits)
    final, held_out = conserving(final, pipeline.budgets, _single_steps(final, trials, folds), None)
    assert held_out is not None
    rows, mean, sd = (part.cpu().numpy() for part in (held_out.rows, held_out.mean, held_out.variance.sqrt()))
    final.held_out = HeldOutErrors.of(table.data.take(rows), final.layout, mean, sd, held_out.label)
    if closing := final.budgeted:
        trials = [
            t.with_budgets(closing.projection, closing.factor) if t.outputs == final.outputs else t for t in trials
        ]
    _validate(final, trials, table, folds)
    if validation is not None:
        with warnings.catch_warnings(action="ignore", category=EmulatorWarning):
            final.validation["rollout"] = rollout_scores(final, validation).assign_attrs(label="validation rollouts")
    return final


def _fit_single_steps(pipeline: Pipeline, table: StepTable, folds: RolloutFolds) -> list[Emulator]:
    """The final emulator of the changes, and then the trials."""
    # Single steps are many, even where cells are few.
    changes = (
        table.changes
        if len(np.unique(table.data.labels["cell"])) >= ENOUGH_CELLS
        else replace(table.changes, labels={})
    )
    final = pipeline.fit(changes)[0]
    quiet = replace(pipeline, specs=final.specs, log_dir=None, resume_dir=None)
    return [final, *(quiet.fit(changes.take(~unseen))[0] for unseen in folds.unseen)]


def fit_nets(pipeline: Pipeline, table: StepTable, folds: RolloutFolds, horizon: int) -> list[Emulator]:
    """As `_fit_single_steps`, but on rollouts."""
    from emulators.models.nets.rollouts import Sequences, train_on_rollouts

    members = {"members": 4} if pipeline.model == "deep_ensemble" else {}
    net = make_model(pipeline.model, NET_SETTINGS | members | dict(pipeline.settings))
    assert isinstance(net, MLP)
    changes, chains, names = table.changes, table.chains, table.dynamics.state
    specs, tensor = as_changes(pipeline.specs, names), partial(torch.tensor, device=pipeline.device)
    distributed.agree("runs or settings", lambda: (changes.hash, specs, net, pipeline.seed, horizon))
    y, centre, scale = standardise(to_latent(tensor(changes.y), specs))
    encode, folders = InputEncoder(changes.space).to(pipeline.device), (pipeline.log_dir, pipeline.resume_dir)
    problem = Problem(encode(tensor(changes.x)), y, tensor(np.arange(len(y))), pipeline.seed)
    rows = TrainingTable(problem if distributed.rank() else replace(problem, log_dir=folders[0], resume_dir=folders[1]))
    if not len(rows.outputs):
        return _fit_single_steps(replace(pipeline, specs=specs, budgets=()), table, folds)

    state, before = changes.layout.positions(names), slice(len(changes.space) - len(names), None)
    unit = torch.where(scale > 0, scale, 1)
    nudges = y.new_zeros(len(state), len(changes.space))
    nudges[:, before] = unit[state].diag()
    x, true = tensor(changes.x[:1]), tensor(table.data.y[:, state])
    room = (tensor([pipeline.specs[i].bounds for i in state], dtype=y.dtype).T[:, None] - true) / unit[state]
    room = torch.stack([room[0].clamp_max(0), room[1].clamp_min(0)])
    budgets = [budget for budget in pipeline.budgets if not any(specs[i].name in budget.names for i in rows.failures)]

    def closing(typical: Tensor) -> Tensor:
        errors = torch.cat([unit.diag(), unit.diag()[state]])
        if not budgets:
            return errors / unit
        inputs = torch.cat([nudges.new_zeros(len(specs), len(changes.space)), nudges])
        free = [Output(spec.name) for spec in specs]
        project = Projection(budgets, changes.inputs, free, (typical * unit).tolist()).to(pipeline.device)
        return (project(inputs, errors) - project(0 * inputs, 0 * errors)) / unit

    sequences = Sequences(
        *map(tensor, (chains.rows, chains.first, chains.last, folds.unseen, folds.tested)),
        state,
        encode(x + nudges) - encode(x),
        room,
        closing,
        min(horizon, int(chains.lead.max()) + 1),
    )
    kept, failures = rows.fitted.tolist(), {specs[i].name: why for i, why in rows.failures.items()}
    specs = [specs[i] for i in kept]
    return [
        Emulator(
            Scaled(inner, changes.space, specs, centre[kept], scale[kept]),
            *(changes.space, specs, pipeline.device, pipeline.model, asdict(net), pipeline.seed, changes, failures),
        )
        for inner in train_on_rollouts(net, rows, sequences)
    ]


def _stepped(changes: Emulator, pipeline: Pipeline, table: StepTable) -> Emulator:
    if lost := [f"{name} ({why})" for name, why in changes.failures.items() if name in table.dynamics.state]:
        raise EmulatorError(f"The state could not be fitted: {listing(lost)}.")
    assert isinstance(changes.predictor, Scaled)
    specs = [spec for spec in pipeline.specs if spec.name in changes.outputs]
    predictor = Stepped(changes.predictor, specs, table.dynamics.state)
    return replace(changes, predictor=predictor, specs=specs, data=table.data, dynamics=table.dynamics)


def _held_out_chains(chains: Chains, tested: np.ndarray, most: int) -> tuple[Ints, Chains, np.ndarray]:
    """The entries to roll out, as chains end to end; and which are of a chain that starts as early as it can."""
    entries = np.flatnonzero(tested[chains.rows])
    own = chains.take(entries)
    # Scenarios that share their past and their future are one rollout.
    firsts = np.flatnonzero(~own.follows)
    firsts = firsts[~pd.Index(own.past[own.last[firsts]]).duplicated()]
    firsts = firsts[spread_sample(len(firsts), most)]
    chosen = np.isin(own.first, firsts)
    later = (0.25, 0.5, 0.75) if len(firsts) < most * FEW_ROLLOUTS / MOST_ROLLOUTS else ()
    parts = [entries[chosen & (own.lead >= np.ceil(share * (own.last - own.first)))] for share in (0, *later)]
    joined = np.concatenate(parts)
    return joined, chains.take(joined), np.arange(len(joined)) < len(parts[0])


def _on_outputs(values: Floats, trial: Emulator, final: Emulator) -> Floats:
    """A trial lacks any flux that only its held-out rows have."""
    return pd.DataFrame(values, columns=trial.outputs).reindex(columns=final.outputs).to_numpy()


@torch.no_grad()
def _single_steps(final: Emulator, trials: Sequence[Emulator], folds: RolloutFolds) -> HeldOut:
    """Each trial's predictions of some of its held-out steps, from the true state."""
    x, found = final.training_data().x, []
    for trial, tested in zip(trials, folds.tested, strict=True):
        rows = np.flatnonzero(tested)[spread_sample(int(tested.sum()), MOST_TESTED // len(trials))]
        moments = trial.moments(trial.tensor(x[rows]))
        found.append((rows, *(_on_outputs(part.cpu().numpy(), trial, final) for part in moments)))
    rows, mean, variance = (
        torch.tensor(np.concatenate(part), device=final.device) for part in zip(*found, strict=True)
    )
    return HeldOut(rows, mean, variance, "single steps of held-out rollouts")


def _validate(final: Emulator, trials: Sequence[Emulator], table: StepTable, folds: RolloutFolds) -> None:
    """Set the bands, and record the scores."""
    data, found = table.data, []
    for trial, tested in zip(trials, folds.tested, strict=True):
        entries, chains, whole = _held_out_chains(table.chains, tested, MOST_ROLLOUTS // len(trials))
        moments = (_on_outputs(part, trial, final) for part in roll(trial, data.x, chains, exact=False).at())
        found.append((entries, chains.follows, whole, *moments))
    entries, follows, whole, mean, variance = map(np.concatenate, zip(*found, strict=True))
    chains, columns = replace(table.chains.take(entries), follows=follows), data.layout.positions(final.outputs)
    true = data.y[chains.rows][:, columns]
    final.dynamics = table.dynamics._replace(bands=fit_bands(final.outputs, chains, true - mean, variance, whole))

    once = np.flatnonzero(whole)[~pd.Index(chains.rows[whole]).duplicated()]
    lead, origins = chains.lead[once] + 1, table.origins[entries[chains.first[once]]][:, columns]
    mean, sd, rows = (
        mean[once],
        band_sd(final, lead, torch.tensor(variance[once])).numpy(),
        data.take(chains.rows[once]),
    )
    rolled = Rolled(mean, sd, lead, chains.first[once], outside_range(final, mean))
    final.validation["rollout"] = by_lead(final, rolled, true[once], origins, folds.label)
    final.validation["held_back"] = scored(final, rows, final.outputs, mean, sd, "held_back", folds.label)
