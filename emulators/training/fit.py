"""Fitting an emulator, which comes with its own held-out scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emulators.core.devices import Device
from emulators.core.files import PathLike
from emulators.data.budgets import read_budgets
from emulators.data.ensemble import Ensemble, first_with_same_inputs
from emulators.data.names import Names
from emulators.emulator import Emulator
from emulators.errors import DataError, check_type, listing, unknown, warn
from emulators.models import STATE_MODEL, default_model
from emulators.training.pipeline import Pipeline, describe_failures
from emulators.training.state import fit_state
from emulators.training.steps import Lags, StepTable
from emulators.training.tuning import Tuner
from emulators.validation.cross_validation import leave_one_out, record_held_back


def fit(
    data: Ensemble,
    model: str | None = None,
    seed: int = 0,
    *,
    transforms: Mapping[str, str | None] | None = None,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    budgets: str | Sequence[str] | None = None,
    state: Names | None = None,
    lags: Lags | None = None,
    running_means: Lags | None = None,
    horizon: int | None = None,
    components: int | Mapping[str, int | None] | None = None,
    tune: bool | int | Mapping[str, Any] | None = None,
    device: Device = "auto",
    validation: Ensemble | None = None,
    log_dir: PathLike | None = None,
    resume_dir: PathLike | None = None,
    **settings: Any,
) -> Emulator:
    """Fit an emulator of every output, and record held-out scores in `emulator.validation`.

    Args:
        data: What `read` returned.
        model: `auto`, `gp`, `deep_ensemble`, `random_forest`, or another of docs/models.md. By default `auto`,
            whose `emulator.choice` says what it chose and why; but `gp` if its settings or `tune` are given.
        seed: For models that draw random numbers. The GPs draw none.
        transforms: `log`, `sqrt` or `logit`, by output name or pattern.
        bounds: (lower, upper) by output name or pattern, with None for an open end.
        budgets: Linear equations in the outputs and inputs, such as `"Total = VegC + LitterC + SoilC"`. Every
            prediction and export closes them exactly, within the bounds. docs/budgets.md has the forms.
        state: Outputs of gridded rows that feed the next step. The emulator then takes one step, from inputs such as
            `previous(VegC)`, and `rollout` takes many. Its default model is `deep_ensemble`. See docs/state.md.
        lags: With `state`, further inputs: those of so many steps before, as in `{"temp": [1, 2]}`.
        running_means: With `state`, further inputs: means over so many steps, as in `{"prec": 10}`.
        horizon: With `state`, the steps in the longest rollout that a net trains on. By default 100.
        components: How many principal components each field gets, or that by name. By default, held-out error decides.
        tune: Choose the settings that are not given by cross-validation: True, a number of trials, or ranges by name.
        device: `auto`, `cpu` or `cuda`.
        validation: Other rows, which are scored. On a large table, a net or forest also stops and calibrates by them,
            unless they are only a few other cells.
        log_dir: Where Lightning writes its CSV log. By default nothing is written.
        resume_dir: Where a net keeps its progress, so that the same call goes on after an interruption.
        settings: The model's own, such as `kernel="rbf"`.

    Returns:
        An `Emulator`. An output that cannot be fitted is left out, and named in a warning and in `emulator.failures`.

    Raises:
        DataError: If `data` is no `Ensemble`; a transform, bound or number of components does not suit its output;
            the training data break a budget; or the validation rows are training rows.
        EmulatorError: If the model, a setting or the device is unknown or out of range; the table is too large for
            the model; or no output can be fitted.

    Example:
        >>> runs = pd.DataFrame({"a": np.linspace(0, 1, 20)}).eval("y = a ** 2")
        >>> emulator = em.fit(em.read(runs, ["a"], ["y"]), "mars")
        >>> round(emulator.predict({"a": [0.5]}).mean["y"].item(), 2)
        0.25
    """
    for key in settings.keys() & {"transform", "bound", "budget", "tuning"}:
        raise DataError(unknown("option", key, ("transforms", "bounds", "budgets", "tune")))
    if state is not None:
        model = STATE_MODEL if model in (None, "auto") else model
    elif lags or running_means or horizon is not None:
        raise DataError("Lags, running means and a horizon are for an emulator with state. Name that in `state`.")
    model = default_model(settings, tune is not None and tune is not False) if model is None else model
    pipeline = Pipeline.checked(data, model, settings, seed, device, transforms, bounds, components)
    _refuse_untried(data)
    steps = None if state is None else StepTable.of(data, state, lags, running_means)
    pipeline = replace(pipeline, budgets=read_budgets(budgets, steps.data if steps else data))
    if validation is not None:
        _check_apart(data, check_type("validation", validation, Ensemble))
    elif data.stream:
        validation = data.stream.validation
    tuner = None if tune is None or (np.isscalar(tune) and tune == 0) else Tuner.checked(pipeline, tune)
    if tuner and steps:
        raise DataError("An emulator with state cannot be tuned. Fit it with each setting, and compare the rollouts.")
    tuning = tuner.tune(data) if tuner else None
    logs, progress = (None if folder is None else Path(folder).expanduser() for folder in (log_dir, resume_dir))
    pipeline = replace(pipeline, settings=tuning.settings if tuning else settings, log_dir=logs, resume_dir=progress)
    emulator, held_out = (
        (fit_state(pipeline, steps, horizon, validation), None) if steps else pipeline.fit(data, validation)
    )
    values = zip(pipeline.specs, (data.y[:, part] for part in data.layout.slices.values()), strict=True)
    if broken := [spec.name for spec, y in values if ((y < spec.bounds[0]) | (y > spec.bounds[1])).any()]:
        warn(f"Some {data.noun}s lie outside the bounds given for {listing(broken)}. Predictions will not.")
    if emulator.failures:
        warn(describe_failures(emulator.failures))
    if not steps:
        record_held_back(emulator, held_out, validation)
        leave_one_out(emulator)
    if tuner and tuning:
        tuner.record(emulator, tuning, nested=validation is None)
    return emulator


def _refuse_untried(data: Ensemble) -> None:
    """No model can tell what a category does from the others."""
    for name in data.space.categories:
        column, parameter = data.inputs.index(name), data.space[name]
        tried = np.union1d(data.x[:, column], data.others.x[:, column] if data.others else [])
        if len(untried := np.setdiff1d(np.arange(parameter.lower, parameter.upper + 1), tried)):
            raise DataError(
                f"No training {data.noun} has {listing(parameter.shown(untried))} as its {name}, so the emulator could "
                "not predict it. Train on some, or leave it out with `where`, and out of the space."
            )


def _check_apart(data: Ensemble, validation: Ensemble) -> None:
    rows = np.vstack([data.x, validation.inputs_in(data.space)])
    if "cell" in data.labels and "cell" in validation.labels:
        # Cell-years that share their drivers are still other rows.
        keys = [name for name in ("cell", "year") if name in data.labels and name in validation.labels]
        codes = [pd.factorize(np.append(data.labels[name], validation.labels[name]))[0] for name in keys]
        rows = np.column_stack([rows, *codes, np.nan_to_num(np.vstack([data.y, validation.columns(data.outputs)]))])
    first = first_with_same_inputs(rows)[len(data) :]
    # Two runs can share their inputs by chance, so a few such rows are no sign of a mistake.
    if (shared := int((first < len(data)).sum())) > len(validation) / 10:
        raise DataError(f"{shared:,} of the {len(validation):,} validation rows are also training rows.")
