"""Fitting an emulator with state: the final fit and its trials, the bands, and the scores of held-out rollouts."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core import distributed
from emulators.core.types import Floats, Ints
from emulators.data.ensemble import Ensemble
from emulators.data.folds import spread_sample
from emulators.data.grids.chains import Chains
from emulators.data.held_out import HeldOutErrors
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, listing
from emulators.models import make_model
from emulators.models.base import HeldOut, Problem
from emulators.models.budgets import Projection
from emulators.models.nets import MLP
from emulators.models.scaling import InputEncoder, Output, Scaled, standardise, to_latent
from emulators.models.stepped import Stepped, as_changes
from emulators.models.training_table import ENOUGH_CELLS, MOST_TESTED, TrainingTable
from emulators.training.conservation import conserving
from emulators.training.pipeline import Pipeline
from emulators.training.steps import RolloutFolds, StepTable
from emulators.validation.bands import band_sd, fit_bands
from emulators.validation.cross_validation import scored
from emulators.validation.rollout import Rolled, outside_range, roll
from emulators.validation.rollout_scores import by_lead, rollout_scores

if TYPE_CHECKING:
    from emulators.models.nets.rollouts import Sequences

HORIZON = 100
NET_SETTINGS = {"mlp": {"depth": 2, "warp": False}, "deep_ensemble": {"depth": 2, "warp": False, "members": 4}}
"""Lighter than without state, since a rollout runs the net for every step."""
MOST_ROLLOUTS, FEW_ROLLOUTS = 1000, 200
"""Held out. Where they are few, each is also started again from later years."""


def fit_state(pipeline: Pipeline, table: StepTable, horizon: int | None, validation: Ensemble | None) -> Emulator:
    """Fit the steps, set the bands by held-out rollouts, and record their scores."""
    state = table.dynamics.state
    if transformed := [spec.name for spec in pipeline.specs if spec.transform and spec.name in state]:
        raise DataError(f"The change in a state is learned, so {listing(transformed)} takes bounds but no transform.")
    folds = RolloutFolds.of(table, pipeline.seed)
    if pipeline.model in NET_SETTINGS:
        fits = _fit_nets(pipeline, table, folds, check_count("horizon", HORIZON if horizon is None else horizon, 1))
    elif horizon is not None:
        raise EmulatorError(
            f"{pipeline.model} learns from single steps, so it has no horizon. Use mlp or deep_ensemble."
        )
    else:
        fits = _fit_single_steps(pipeline, table, folds)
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
    pipeline = replace(pipeline, specs=as_changes(pipeline.specs, table.dynamics.state), budgets=())
    final = pipeline.fit(changes)[0]
    quiet = replace(pipeline, specs=final.specs, log_dir=None, resume_dir=None)
    return [final, *(quiet.fit(changes.take(~unseen))[0] for unseen in folds.unseen)]


def _fit_nets(pipeline: Pipeline, table: StepTable, folds: RolloutFolds, horizon: int) -> list[Emulator]:
    """As `_fit_single_steps`, but on rollouts."""
    from emulators.models.nets.rollouts import train_on_rollouts

    net = make_model(pipeline.model, NET_SETTINGS[pipeline.model] | dict(pipeline.settings))
    assert isinstance(net, MLP)
    changes, specs = table.changes, as_changes(pipeline.specs, table.dynamics.state)
    distributed.agree("runs or settings", lambda: (changes.hash, pipeline.specs, net, pipeline.seed, horizon))
    x, y = (torch.tensor(values, device=pipeline.device) for values in (changes.x, changes.y))
    y, centre, scale = standardise(to_latent(y, specs))
    problem = Problem(
        InputEncoder(changes.space).to(x.device)(x), y, torch.arange(len(y), device=x.device), pipeline.seed
    )
    if not distributed.rank():
        problem = replace(problem, log_dir=pipeline.log_dir, resume_dir=pipeline.resume_dir)
    if not len((rows := TrainingTable(problem)).outputs):
        return _fit_single_steps(pipeline, table, folds)
    kept, failures = rows.fitted.tolist(), {specs[i].name: why for i, why in rows.failures.items()}
    budgets = [budget for budget in pipeline.budgets if not failures.keys() & budget.names]
    sequences = _sequences(replace(pipeline, budgets=budgets), table, folds, torch.where(scale > 0, scale, 1), horizon)
    specs, space = [specs[i] for i in kept], changes.space
    fitted = partial(Emulator, model=pipeline.model, settings=asdict(net), seed=pipeline.seed, failures=failures)
    return [
        fitted(Scaled(inner, space, specs, centre[kept], scale[kept]), space, specs, pipeline.device)
        for inner in train_on_rollouts(net, rows, sequences)
    ]


def _sequences(pipeline: Pipeline, table: StepTable, folds: RolloutFolds, unit: Tensor, horizon: int) -> "Sequences":
    """The chains, bounds and budgets as the nets see them, whose outputs have this `unit`."""
    from emulators.models.nets.rollouts import Sequences

    data, chains, tensor = table.data, table.chains, partial(torch.tensor, device=pipeline.device)
    state, encode = data.layout.positions(table.dynamics.state), InputEncoder(data.space).to(pipeline.device)
    # A unit of error in each output, and then in each previous state, as changes of the outputs and of the inputs.
    outputs = torch.cat([unit.diag(), unit.diag()[state]])
    inputs = unit.new_zeros(len(outputs), len(data.space))
    inputs[-len(state) :, -len(state) :] = unit[state].diag()

    def closing(typical: Tensor) -> Tensor:
        if not pipeline.budgets:
            return outputs / unit
        unbounded = [Output(name) for name in data.outputs]
        project = Projection(pipeline.budgets, data.inputs, unbounded, (typical * unit).tolist()).to(pipeline.device)
        return (project(inputs, outputs) - project(0 * inputs, 0 * outputs)) / unit

    bounds, x = unit.new_tensor([pipeline.specs[i].bounds for i in state]), tensor(data.x[:1])
    least, most = (bounds.T[:, None] - tensor(data.y[:, state])) / unit[state]
    return Sequences(
        rows=tensor(chains.rows),
        first=tensor(chains.first),
        last=tensor(chains.last),
        unseen=tensor(folds.unseen),
        tested=tensor(folds.tested),
        state=state,
        feedback=encode(x + inputs[-len(state) :]) - encode(x),
        room=torch.stack([least.clamp_max(0), most.clamp_min(0)]),
        closing=closing,
        horizon=min(horizon, int(chains.lead.max()) + 1),
    )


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
    tested_rows, mean, variance = (
        torch.tensor(np.concatenate(part), device=final.device) for part in zip(*found, strict=True)
    )
    return HeldOut(tested_rows, mean, variance, "single steps of held-out rollouts")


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
    gain = _gain_from_all_forcing(final, chains, true, mean, folds.missed)
    bands = fit_bands(final.outputs, chains, (true - mean) * gain, variance, whole)
    final.dynamics = table.dynamics._replace(bands=bands)

    once = np.flatnonzero(whole)[~pd.Index(chains.rows[whole]).duplicated()]
    lead, origins = chains.lead[once] + 1, table.origins[entries[chains.first[once]]][:, columns]
    mean, sd, rows = (
        mean[once],
        band_sd(final, lead, torch.tensor(variance[once])).numpy() / gain,
        data.take(chains.rows[once]),
    )
    rolled = Rolled(mean, sd, lead, chains.first[once], outside_range(final, mean))
    final.validation["rollout"] = by_lead(final, rolled, true[once], origins, folds.label)
    final.validation["held_back"] = scored(final, rows, final.outputs, mean, sd, "held_back", folds.label)


def _gain_from_all_forcing(final: Emulator, chains: Chains, true: Floats, held_out: Floats, missed: float) -> Floats:
    """The final fit's sd over the trials', which `missed` a share of each cell's forcing.

    A variance falls in proportion to what is learned from, but for noise: the part that is left in the training rows.
    """
    if not missed:
        return np.ones(true.shape[1])
    rolled = roll(final, final.training_data().x, chains, exact=False).at()[0]
    own, unseen = (np.nansum(np.abs(true - mean), axis=0) for mean in (rolled, held_out))
    noise = np.divide(own, unseen, out=np.ones_like(own), where=unseen > own) ** 2
    return np.sqrt(1 - missed * (1 - noise))
