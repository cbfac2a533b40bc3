"""`fit`: an emulator that comes with its own held-out scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from emulators.core.devices import Device, resolve_device
from emulators.core.files import PathLike
from emulators.data.ensemble import Ensemble, first_with_same_inputs
from emulators.emulator import Emulator
from emulators.errors import DataError, check_count, check_type, listing, unknown, warn
from emulators.models import default_model
from emulators.training.pipeline import component_counts, describe_failures, fit_emulator, output_specs
from emulators.training.tuning import Tuner
from emulators.validation.cross_validation import leave_one_out, record_held_back


def fit(
    data: Ensemble,
    model: str | None = None,
    seed: int = 0,
    *,
    transforms: Mapping[str, str | None] | None = None,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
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
        components: How many principal components each field gets, or that by name. By default, held-out error decides.
        tune: Choose the settings that are not given by cross-validation: True, a number of trials, or ranges by name.
        device: `auto`, `cpu` or `cuda`.
        validation: Other rows, which are scored. On a large table, a net or forest also stops and calibrates by them.
        log_dir: Where Lightning writes its CSV log. By default nothing is written.
        resume_dir: Where a net keeps its progress, so that the same call goes on after an interruption.
        settings: The model's own, such as `kernel="rbf"`.
    """
    specs = output_specs(data, transforms, bounds)
    for key in settings.keys() & {"transform", "bound", "tuning"}:
        raise DataError(unknown("option", key, ("transforms", "bounds", "tune")))
    model = default_model(settings, tune is not None and tune is not False) if model is None else model
    seed = check_count("seed", seed, 0)
    device = resolve_device(device)
    counts = component_counts(data, components)
    if validation is not None:
        _check_apart(data, check_type("validation", validation, Ensemble))
    elif data.stream:
        validation = data.stream.validation
    tuner = Tuner.asked(tune, specs, model, settings, seed, device, counts)
    tuning = tuner.tune(data) if tuner else None
    emulator, held_out = fit_emulator(
        data,
        specs,
        model,
        tuning.settings if tuning else settings,
        seed,
        device,
        validation=validation,
        log_dir=None if log_dir is None else Path(log_dir).expanduser(),
        resume_dir=None if resume_dir is None else Path(resume_dir).expanduser(),
        components=counts,
    )
    values = (data.y[:, part] for part in data.layout.slices.values())
    if broken := [s.name for s, y in zip(specs, values, strict=True) if ((y < s.bounds[0]) | (y > s.bounds[1])).any()]:
        warn(f"Some runs lie outside the bounds given for {listing(broken)}. Predictions will not.")
    if emulator.failures:
        warn(describe_failures(emulator.failures))
    record_held_back(emulator, held_out, validation)
    leave_one_out(emulator)
    if tuner and tuning:
        tuner.record(emulator, tuning, nested=validation is None)
    return emulator


def _check_apart(data: Ensemble, validation: Ensemble) -> None:
    first = first_with_same_inputs(np.vstack([data.x, validation.columns(data.inputs)]))[len(data) :]
    # Two cells can share their inputs by chance, so a few such rows are no sign of a mistake.
    if (shared := int((first < len(data)).sum())) > len(validation) / 10:
        raise DataError(f"{shared:,} of the {len(validation):,} validation rows are also training rows.")
