"""Cross-validation: k-fold, leave-one-out and a holdout set. Each result names its method, as some are stricter."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.progress import progress
from emulators.core.types import Floats
from emulators.data.ensemble import LARGE_TABLE, Ensemble
from emulators.data.folds import assign_folds, check_folds, order_by_inputs
from emulators.data.held_out import HeldOutErrors
from emulators.data.sums import with_sums
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, EmulatorWarning, check_count, check_type, counted, warn
from emulators.models import MODELS
from emulators.models.base import LEAVE_ONE_OUT, HeldOut
from emulators.models.scaling import InputScaler
from emulators.models.training_table import FOLDS
from emulators.training.pipeline import Pipeline
from emulators.validation.rollout import needs_rollout, predict_rows
from emulators.validation.scores import score

MOST_OVERLAP = 0.01
"""The share of test rows that may be training rows in disguise, where they cannot all be found."""

FoldFits = Iterator[tuple[Emulator, np.ndarray]]
"""For each fold, an emulator that has not seen it, and a mask of its runs."""


def k_fold(emulator: Emulator, folds: int = 5, *, shuffle: bool = True, seed: int = 0) -> xr.Dataset:
    """K-fold cross-validation: refit everything without each fold in turn, and score its predictions of that fold.

    The result is recorded in `emulator.validation`, unless the emulator was tuned: that keeps its stricter scores.

    Args:
        emulator: One that holds all its training runs.
        folds: How many. Repeats of a run share a fold, as do the rows of a cell.
        shuffle: If not, distinct runs or cells are dealt to the folds in turn.
        seed: For the shuffle.

    Returns:
        Over output: `runs`, `r2`, `rmse`, `nrmse`, `mae`, `pmae`, `relative_bias`, `crps`, `coverage` (of the 95 %
        interval), `standardised_mean`, `standardised_rms` and `constant`. Over (member, output): `true`, `predicted`,
        `sd` and `standardised_error`. Also `interval_coverage` over (output, level), `rank_histogram` over
        (output, rank), and `fold` over member. A field adds the maps `NAME.rmse`, `.bias`, `.spread` and `.coverage`,
        and a time series `change_r2` and `change_rmse`. `attrs["label"]` says how the runs were held out.

    Raises:
        EmulatorError: If the emulator wraps a function or holds only a sample of its rows; `folds` is below 2 or
            above the number of distinct runs; or too few runs are left without a fold.

    Example:
        >>> runs = pd.DataFrame({"a": np.linspace(0, 1, 20)}).eval("y = 2 * a")
        >>> emulator = em.fit(em.read(runs, ["a"], ["y"]), "bayesian_ridge")
        >>> scores = em.k_fold(emulator, 4)
        >>> round(scores["r2"].item(), 3), np.bincount(scores["fold"]).tolist()
        (1.0, [5, 5, 5, 5])
    """
    data = check_type("emulator", emulator, Emulator).training_data()
    mean, sd, fold = cross_val_predict(emulator, refits(emulator, folds, shuffle=shuffle, seed=seed))
    result = scored(emulator, data, emulator.outputs, mean, sd, "k_fold", f"{int(folds)}-fold, refitted for each fold")
    result = result.assign(fold=("member", fold))
    if any("tuned" in recorded.attrs for recorded in emulator.validation.values()):
        warn("The settings were tuned on these runs, so these scores flatter. Those in emulator.validation do not.")
        return result.assign_attrs(label=f"{result.attrs['label']}, but flattered by settings tuned on all runs")
    emulator.validation["k_fold"] = result
    return result


def leave_one_out(emulator: Emulator) -> xr.Dataset:
    """Leave-one-out cross-validation in closed form, recorded in `emulator.validation`.

    The hyperparameters were fitted on all runs, so these scores flatter. `k_fold` does not. Only a GP of scalars has
    a closed form. Any other emulator gives the fit's own held-out scores, and `attrs["label"]` says what they are.

    Args:
        emulator: From `fit` or `load`.

    Returns:
        The variables of `k_fold`, but for `fold`.

    Raises:
        EmulatorError: If the emulator wraps a function.

    Example:
        >>> runs = pd.DataFrame({"a": np.linspace(0, 1, 20)}).eval("y = 2 * a")
        >>> emulator = em.fit(em.read(runs, ["a"], ["y"]), "bayesian_ridge")
        >>> scores = em.leave_one_out(emulator)
        >>> round(scores["r2"].item(), 3), scores.attrs["label"]
        (1.0, '5-fold, within the fit; they also set the variance')
    """
    data = check_type("emulator", emulator, Emulator).training_data()
    plain = not (emulator.parts or emulator.fields or emulator.state or data.sampled_from)
    if plain and MODELS[emulator.chosen_model].closed_form:
        label = LEAVE_ONE_OUT.replace("run", data.noun)
        _record(emulator, data, *_on_host(*emulator.predictor.leave_one_out()), "leave_one_out", label)
    return emulator.validation["leave_one_out"]


def holdout(emulator: Emulator, data: Ensemble) -> xr.Dataset:
    """Score an emulator on a holdout set of other runs.

    Args:
        emulator: Any, even a wrapped function.
        data: The test runs, with all its inputs and any of its outputs. Those that it was trained on are left out,
            with a warning.

    Returns:
        The variables of `k_fold`, but for `fold`.

    Raises:
        DataError: If an input is missing; an output is not emulated, or has other units; or the emulator was trained
            on all these runs, or on many that it cannot tell from the rest.

    Example:
        >>> emulator = em.from_function(lambda x: 2 * x, {"a": (0, 1)})
        >>> runs = pd.DataFrame({"a": [0.1, 0.5, 0.9]}).eval("y = 2 * a + 0.25")
        >>> round(em.holdout(emulator, em.read(runs, ["a"], ["y"]))["rmse"].item(), 3)
        0.25
    """
    return score_unseen(emulator, unseen_runs(emulator, data))


def fold_fits(data: Ensemble, fold: np.ndarray, fit: Callable[[Ensemble], Emulator], description: str) -> FoldFits:
    """The cross-validation loop: `fit` without each fold in turn. Rows of a negative fold are in every fit."""
    with progress(description, folds := int(fold.max()) + 1) as update:
        for i in range(folds):
            update(i)
            try:
                without = fit(data.take(fold != i))
            except EmulatorError as error:
                raise EmulatorError(f"Too few {data.noun}s are left without fold {i + 1}. {error}") from error
            yield without, fold == i


def refits(emulator: Emulator, folds: int, *, shuffle: bool, seed: int, refit: bool = True) -> FoldFits:
    """For each fold, the emulator as it would be without it. `refit` is the pipeline's."""
    own, sums = emulator.underived, emulator.derived
    if own.parts:
        raise EmulatorError("A combined or freed emulator cannot be refitted. Cross-validate its parts.")
    if own.state:
        raise EmulatorError(
            "An emulator with state is cross-validated as it is fitted: see emulator.validation['rollout']. "
            "Test it on other rows with rollout_scores."
        )
    data = own.training_data()
    if data.sampled_from:
        raise EmulatorError(
            f"This emulator holds only {len(data):,} of its {data.sampled_from:,} training rows, so it cannot be "
            "refitted. Test it on other rows with holdout."
        )
    order, shuffling = (order_by_inputs(data.x, data.space), check_count("seed", seed, 0)) if shuffle else (None, None)
    fold = assign_folds(data.groups, check_folds(folds, data.groups), order=order, seed=shuffling)
    pipeline = Pipeline(own.specs, own.model, own.settings, own.seed, own.device, own.given_components, refit)
    pipeline = replace(pipeline, budgets=own.budgeted.projection.budgets if own.budgeted else ())
    return fold_fits(data, fold, lambda rest: pipeline.fit(rest)[0].with_sums(sums), "Cross-validating")


def cross_val_predict(emulator: Emulator, fits: FoldFits) -> tuple[Floats, Floats, np.ndarray]:
    """Each training run's mean and sd (runs, columns) from the fit without its fold, or else NaN; and that fold."""
    data = emulator.training_data()
    mean, sd = np.full((2, len(data), emulator.layout.size), np.nan)
    fold = np.zeros(len(data), dtype=np.intp)
    for i, (refit, held) in enumerate(fits):
        names = [name for name in refit.outputs if name in emulator.layout.slices]
        cells, columns = np.ix_(held, np.array(emulator.positions(names))), refit.positions(names)
        mean[cells], sd[cells] = (values[:, columns] for values in _predicted(refit, data.x[held]))
        fold[held] = i
    return mean, sd, fold


def record_held_back(emulator: Emulator, held_out: HeldOut | None, validation: Ensemble | None) -> None:
    """Keep the fit's held-out errors. Score the caller's validation rows, or else those that the model held back."""
    method = "leave_one_out" if MODELS[emulator.model].closed_form else "held_back"
    if held_out:
        rows = emulator.training_data().take(held_out.rows.cpu().numpy())
        moments = _on_host(held_out.mean, held_out.variance)
        emulator.held_out = HeldOutErrors.of(rows, emulator.layout, *moments, held_out.label)
        if validation is None or method == "leave_one_out":
            _record(emulator, rows, *moments, method, held_out.label)
    if validation is not None:
        label, x = "validation rows, which may have guided the fit", validation.inputs_in(emulator.space)
        moments = _predicted(emulator, x)
        _record(emulator, validation, *moments, "held_back", label)
        if not held_out:
            rows = replace(validation, space=emulator.space, x=x)
            emulator.held_out = HeldOutErrors.of(rows, emulator.layout, *moments, label)


def held_out_errors(emulator: Emulator) -> HeldOutErrors | None:
    """Those that the fit kept. A wrapped function has none. For a checkpoint of format 1, they are made now."""
    if emulator.held_out or (data := emulator.data) is None:
        return emulator.held_out
    recorded = emulator.strictest_validation(emulator.outputs)
    if recorded is not None and recorded.attrs["method"] != "leave_one_out" and not emulator.fields:
        rows = pd.Index(data.members).get_indexer_for(recorded["member"].to_numpy())
        if len(rows) == recorded.sizes["member"] and rows.min() >= 0:
            mean, sd = (recorded[key].sel(output=emulator.outputs).to_numpy() for key in ("predicted", "sd"))
            emulator.held_out = HeldOutErrors.of(data.take(rows), emulator.layout, mean, sd, recorded.attrs["label"])
            return emulator.held_out
    # Such a GP's variance was not calibrated, so nor is that of its refits.
    runs, folds = data.take(np.arange(len(data))), min(FOLDS, len(np.unique(data.groups)))
    with warnings.catch_warnings(action="ignore", category=EmulatorWarning):
        whole = replace(emulator, data=runs)
        mean, sd, _ = cross_val_predict(whole, refits(whole, folds, shuffle=True, seed=0, refit=False))
    emulator.held_out = HeldOutErrors.of(runs, emulator.layout, mean, sd, f"{folds}-fold, refitted for each fold")
    return emulator.held_out


def _record(emulator: Emulator, data: Ensemble, mean: Floats, sd: Floats, method: str, label: str) -> None:
    emulator.validation[method] = scored(emulator, data, emulator.outputs, mean, sd, method, label)


def unseen_runs(emulator: Emulator, data: Ensemble) -> Ensemble:
    """The runs of `data` that the emulator was not trained on, with a warning if any are left out."""
    unseen = is_unseen(check_type("emulator", emulator, Emulator), check_type("data", data, Ensemble))
    unseen |= in_other_scenarios(emulator, data)
    if not unseen.any():
        raise DataError(f"The emulator was trained on all of these {data.noun}s, so they cannot test it.")
    if seen := int((~unseen).sum()):
        _report_overlap(emulator.data or data, seen, len(data))
        data = data.take(unseen)
    return data


def score_unseen(emulator: Emulator, data: Ensemble) -> xr.Dataset:
    """As `holdout`, for rows that a split has already set apart."""
    data = with_sums(data, emulator.derived, emulator.layout)
    columns = emulator.positions(data.outputs, [data.units.get(name, "") for name in data.outputs])
    mean, sd = predict_rows(emulator, data)
    if data.outputs != emulator.outputs:
        mean, sd = mean[:, columns], sd[:, columns]
    other_cells = "cell" in data.labels and not shared_cells(emulator, data).any()
    label = "separate test cells" if other_cells else f"separate test {data.noun}s"
    if not other_cells and in_other_scenarios(emulator, data).all():
        label = "separate test scenarios"
    label = f"rollouts of {label}" if needs_rollout(emulator, data) else label
    return scored(emulator, data, data.outputs, mean, sd, "holdout", label)


def _report_overlap(trained: Ensemble, seen: int, total: int) -> None:
    """Where only a sample of the training rows is held, each one found stands for many that cannot be."""
    if not trained.sampled_from:
        warn(f"Left {counted(seen, trained.noun)} out of the test, since the emulator was trained on them.")
        return
    likely = min(total, seen * trained.sampled_from // len(trained))
    found = (
        f"The emulator holds {len(trained):,} of its {trained.sampled_from:,} training rows, and the test rows "
        f"include {seen:,} of those. So it was trained on about {likely:,} of the {total:,}"
    )
    if likely > MOST_OVERLAP * total:
        raise DataError(f"{found}, and cannot tell which. Test it on other cells, or on years that it has not seen.")
    warn(f"{found}. Only those that were found are left out.")


def is_unseen(emulator: Emulator, data: Ensemble) -> np.ndarray:
    """Which runs have inputs that no training run has, even if one file was saved with fewer digits.

    Gridded rows often share their drivers, so one is also unseen if its cell, its year or its outputs are others.
    """
    if emulator.parts:
        x = data.inputs_in(emulator.space)
        each = ((part.emulator, x[:, part.inputs]) for part in emulator.parts)
        return np.all([is_unseen(own, replace(data, space=own.space, x=x)) for own, x in each], axis=0)
    unseen = ~shared_cells(emulator, data)
    if not unseen.all():
        unseen[~unseen] = _are_new(*_coordinates(emulator, data, ~unseen), emulator.training_data().sampled_from)
    return unseen


def in_other_scenarios(emulator: Emulator, data: Ensemble) -> np.ndarray:
    """Which rows are of a scenario that the emulator was not trained on, under that name or any other."""
    if emulator.data is None or not all("scenario" in rows.labels for rows in (data, emulator.data)):
        return np.zeros(len(data), dtype=bool)
    # The shared past of two scenarios need not be that of two others.
    own, trained = (rows.labels["scenario"] + rows.labels.get("shared_by", "") for rows in (data, emulator.data))
    other = ~pd.Index(own).isin(trained)
    if other.any():
        unseen = is_unseen(emulator, data)
        # Where only a sample is held, a copy of a training scenario shows in no more than that share of its rows.
        held = len(emulator.data) / (emulator.data.sampled_from or len(emulator.data))
        other &= pd.Series(~unseen).groupby(own).transform("mean").to_numpy() < held / 2
    return other


def shared_cells(emulator: Emulator, data: Ensemble) -> np.ndarray:
    """Which rows lie in a cell of the training rows that it holds. Where cells cannot be compared, any row may."""
    if emulator.data is None:
        return np.zeros(len(data), dtype=bool)
    own, other = emulator.data.labels, data.labels
    if "cell" in own and "cell" in other and ("lon" in own) == ("lon" in other):
        return np.isin(other["cell"], own["cell"])
    return np.ones(len(data), dtype=bool)


def _coordinates(emulator: Emulator, data: Ensemble, rows: np.ndarray) -> tuple[Floats, Floats]:
    """What tells rows apart, scaled to a range of about 1: for the training rows, and for these `rows` of `data`."""
    space = emulator.space.select(emulator.forcing) if emulator.state else emulator.space
    scaler, trained = InputScaler(space), emulator.training_data()
    inputs = trained.inputs_in(space), data.inputs_in(space)[rows]
    known, points = (scaler(torch.tensor(x)).numpy() for x in inputs)
    if "cell" in trained.labels and "cell" in data.labels:
        outputs = [name for name in data.outputs if name in trained.outputs]
        own, other = trained.columns(outputs), data.columns(outputs)[rows]
        span = np.fmax.reduce(own, axis=0) - np.fmin.reduce(own, axis=0)
        span = np.where(span > 0, span, 1)
        known, points = np.hstack([known, own / span]), np.hstack([points, other / span])
        if "year" in trained.labels and "year" in data.labels:
            known, points = np.c_[known, trained.labels["year"]], np.c_[points, data.labels["year"][rows]]
    return np.nan_to_num(known, nan=1e3), np.nan_to_num(points, nan=1e3)


def _are_new(known: Floats, points: Floats, sampled_from: int) -> np.ndarray:
    if (sampled_from or len(known)) > LARGE_TABLE:
        boxes, others = _boxes(known), _boxes(points)
        return ~np.any([pd.Index(own).isin(seen) for own, seen in zip(others, boxes, strict=True)], axis=0)
    from scipy.spatial import KDTree

    # So close that a truly new run falls there about once in a thousand times.
    tolerance = min(1e-3, (1e-3 / len(known)) ** (1 / known.shape[1]) / 2)
    return KDTree(known).query(points, p=np.inf, distance_upper_bound=tolerance)[0] > tolerance


def _boxes(x: Floats) -> np.ndarray:
    """(3, rows): a hash of the small box that holds each row, on three staggered grids.

    A row and its rounded copy share a box on at least one. The boxes are far smaller than the tolerance for
    a design, as a cell's years lie close together; and smaller still with few inputs, where rows are crowded.
    """
    boxes = max(2e4, 1e11 ** (1 / x.shape[1]))
    factors = np.random.default_rng(0).integers(0, 2**62, x.shape[1]) * 2 + 1
    hashes = np.empty((3, len(x)), dtype=np.int64)
    for start in range(0, len(x), 4096):
        # Thirds of a box, from an origin that no round number falls on.
        thirds = x[start : start + 4096] * (3 * boxes) + 0.4142
        for shift in range(3):
            hashes[shift, start : start + 4096] = np.floor((thirds + shift) * (1 / 3)).astype(np.int64) @ factors
    return hashes


def scored(
    emulator: Emulator, data: Ensemble, outputs: Sequence[str], mean: Floats, sd: Floats, method: str, label: str
) -> xr.Dataset:
    """A validation result, from predictions (runs, columns) of these outputs of `data`."""
    layout = emulator.layout.select(outputs)
    result = score(data.on(layout), mean, sd, data.members, outputs, emulator.units_of(outputs), layout)
    labels = {name: ("member", values) for name, values in data.labels.items()}
    choice = {"choice": emulator.choice.reason} if emulator.choice else {}
    return result.assign_coords(labels).assign_attrs(method=method, label=label, **choice)


@torch.no_grad()
def _predicted(emulator: Emulator, x: Floats) -> tuple[Floats, Floats]:
    """The mean and sd, with no warning of extrapolation."""
    return _on_host(*emulator.moments(emulator.tensor(x)))


def _on_host(mean: Tensor, variance: Tensor) -> tuple[Floats, Floats]:
    return mean.cpu().numpy(), variance.sqrt().cpu().numpy()
