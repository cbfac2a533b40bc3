"""Three ways to hold runs out. Each result names its method, since they are not equally strict."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.data.splits import assign_folds
from emulators.data.table import Floats
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_type, counted, warn
from emulators.fitting import fit_emulator
from emulators.models import MODELS
from emulators.models.base import HeldOut
from emulators.models.scaling import InputScaler
from emulators.progress import progress
from emulators.validation.scores import score


def leave_one_out(emulator: Emulator) -> xr.Dataset:
    """Predict each run from the others, in closed form, and record it in `emulator.validation`.

    The hyperparameters were fitted on all runs, so these scores flatter a little. `k_fold` does not.
    A model with no closed form gives the scores of the rows that it held back while it trained, labelled as such.
    """
    data = check_type("emulator", emulator, Emulator).training_data()
    if not MODELS[emulator.model].closed_form:
        return emulator.validation["held_back"]
    mean, variance = (moment.cpu().numpy() for moment in emulator.predictor.leave_one_out())
    label = "leave-one-out, with hyperparameters from all runs"
    emulator.validation["leave_one_out"] = _scored(
        emulator, data, emulator.outputs, mean, np.sqrt(variance), "leave_one_out", label
    )
    return emulator.validation["leave_one_out"]


def record_held_back(emulator: Emulator, held_out: HeldOut | None, validation: Ensemble | None) -> None:
    """Score the caller's validation rows, or else those that the model held back."""
    if validation is not None:
        with torch.no_grad():
            mean, variance = emulator.moments(emulator.tensor(validation.columns(emulator.inputs)))
        label = "validation rows, which may have guided the fit"
    elif held_out:
        rows, mean, variance, label = held_out
        validation = emulator.training_data().take(rows.cpu().numpy())
    else:
        return
    emulator.validation["held_back"] = _scored(
        emulator, validation, emulator.outputs, mean.cpu().numpy(), variance.sqrt().cpu().numpy(), "held_back", label
    )


def k_fold(emulator: Emulator, folds: int = 5, *, shuffle: bool = True, seed: int = 0) -> xr.Dataset:
    """Refit everything without each fold in turn, and record the result in `emulator.validation`.

    With `shuffle=False`, a run's fold is its position modulo `folds`.
    """
    data = check_type("emulator", emulator, Emulator).training_data()
    if data.sampled_from:
        raise EmulatorError(
            f"This emulator holds only {len(data):,} of its {data.sampled_from:,} training rows, so it cannot be "
            "refitted. Test it on other rows with holdout."
        )
    fold = assign_folds(data.groups, folds, shuffle=shuffle, seed=seed)
    mean, sd = np.full((2, len(data), len(emulator.specs)), np.nan)
    with progress("Cross-validating", int(folds)) as update:
        for i in range(int(folds)):
            update(i)
            try:
                refit, _ = fit_emulator(
                    data.take(fold != i),
                    emulator.specs,
                    emulator.model,
                    emulator.settings,
                    emulator.seed,
                    emulator.device,
                )
            except EmulatorError as error:
                raise EmulatorError(f"Too few runs are left without fold {i + 1} of {folds}. {error}") from error
            with torch.no_grad():
                moments = refit.moments(refit.tensor(data.x[fold == i]))
            cells = np.ix_(fold == i, emulator.positions(refit.outputs))
            mean[cells], sd[cells] = moments[0].cpu().numpy(), moments[1].sqrt().cpu().numpy()
    result = _scored(emulator, data, emulator.outputs, mean, sd, "k_fold", f"{int(folds)}-fold, refitted for each fold")
    emulator.validation["k_fold"] = result.assign(fold=("member", fold))
    return emulator.validation["k_fold"]


def holdout(emulator: Emulator, data: Ensemble) -> xr.Dataset:
    """Score on other runs. Any that the emulator was trained on are left out."""
    unseen = is_unseen(check_type("emulator", emulator, Emulator), check_type("data", data, Ensemble))
    if not unseen.any():
        raise DataError("The emulator was trained on all of these runs, so they cannot test it.")
    if not unseen.all():
        warn(f"Left {counted(int((~unseen).sum()), 'run')} out of the test, since the emulator was trained on them.")
    data = data.take(unseen)
    emulator.positions(data.outputs, [data.units.get(name, "") for name in data.outputs])
    mean, sd = (np.column_stack([part[name] for name in data.outputs]) for part in emulator.predict(data))
    return _scored(emulator, data, data.outputs, mean, sd, "holdout", "separate test runs")


def is_unseen(emulator: Emulator, data: Ensemble) -> np.ndarray:
    """Which runs have inputs that no training run has, even if one file was saved with fewer digits."""
    from scipy.spatial import KDTree

    if emulator.data is None:
        return np.ones(len(data), dtype=bool)
    scaler = InputScaler(emulator.space)
    seen, x = (scaler(torch.tensor(one.columns(emulator.inputs))).nan_to_num(1e9) for one in (emulator.data, data))
    # So close that a truly new run falls there about once in a thousand times.
    tolerance = min(1e-3, (1e-3 / len(seen)) ** (1 / seen.shape[1]) / 2)
    return KDTree(seen).query(x, p=np.inf, distance_upper_bound=tolerance)[0] > tolerance


def _scored(
    emulator: Emulator, data: Ensemble, outputs: Sequence[str], mean: Floats, sd: Floats, method: str, label: str
) -> xr.Dataset:
    units = [emulator.specs[i].units for i in emulator.positions(outputs)]
    result = score(data.columns(outputs), mean, sd, data.members, outputs, units)
    labels = {name: ("member", values) for name, values in data.labels.items()}
    return result.assign_coords(labels).assign_attrs(method=method, label=label)
