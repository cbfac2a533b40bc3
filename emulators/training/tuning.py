"""Hyperparameter tuning by cross-validation, and nested cross-validation of the result."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.devices import Device
from emulators.core.progress import progress
from emulators.data.ensemble import Ensemble, first_with_same_inputs
from emulators.data.folds import assign_folds, check_folds
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, EmulatorWarning, check_choice, check_count, check_type, counted, listing
from emulators.models import MODELS, make_model
from emulators.models.training_table import FOLDS, KEPT, SMALL
from emulators.training.pipeline import Pipeline
from emulators.validation.cross_validation import cross_val_predict, fold_fits, record_held_back, scored

TRIALS, MOST_TRIALS = 20, 1000


class Tuning(NamedTuple):
    """The result of `tune`."""

    settings: dict[str, Any]
    """The best, with those that were given. They are ready for `fit`."""
    trials: pd.DataFrame
    """What was tried, from the model's defaults on, with each one's `error`. The least error flatters the winner."""


def tune(
    data: Ensemble,
    model: str = "gp",
    seed: int = 0,
    *,
    trials: int = TRIALS,
    ranges: Mapping[str, Any] | None = None,
    transforms: Mapping[str, str | None] | None = None,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    components: int | Mapping[str, int | None] | None = None,
    device: Device = "auto",
    **settings: Any,
) -> Tuning:
    """Find the settings with the least cross-validated error. `fit(tune=True)` also fits and scores them.

    Args:
        data: What `read` returned. Of a stream, the sample in memory is used.
        model: The model's name.
        seed: For the search and the fits.
        trials: The most settings to try, from 2 to 1,000.
        ranges: By setting, a list of choices, (low, high), (low, high, "log"), or None for the model's own range.
            By default, all the model's own.
        transforms, bounds, components, device: As in `fit`.
        settings: Those to hold fixed.

    Returns:
        A named pair. `settings` has the best, with those that were given, ready for `fit`. `trials` is a DataFrame
        of what was tried, with each trial's `error`: held-out RMSE over the standard deviation, averaged over outputs.

    Raises:
        EmulatorError: If a setting is unknown, or both given and tuned; a range is not one that the model takes;
            nothing is left to tune; or `fit` would refuse the other arguments.

    Example:
        >>> runs = pd.DataFrame(np.random.default_rng(0).random((80, 3)) - 0.5, columns=["a", "b", "c"])
        >>> data = em.read(runs.eval("y = a + a * b + 4 * a * b * c"), ["a", "b", "c"], ["y"])
        >>> em.tune(data, "mars", ranges={"degree": [1, 3]}, max_terms=20).settings
        {'max_terms': 20, 'degree': 3}
    """
    data = replace(data, stream=None) if isinstance(data, Ensemble) else data
    pipeline = Pipeline.checked(data, model, settings, seed, device, transforms, bounds, components)
    return Tuner.checked(pipeline, {**check_type("ranges", ranges or {}, dict), "trials": trials}).tune(data)


@dataclass(frozen=True)
class Tuner:
    """A search over `ranges` of a pipeline's settings. Those that the pipeline has are held."""

    pipeline: Pipeline
    ranges: Mapping[str, Any]
    trials: int

    @classmethod
    def checked(cls, pipeline: Pipeline, option: object) -> "Tuner":
        """From the `tune` of `fit`. Every range is checked before the first trial."""
        from emulators.optimisation.strategy import extremes

        model, held = pipeline.model, pipeline.settings
        given = dict(option) if isinstance(option, Mapping) else {"trials": TRIALS if option is True else option}
        trials = check_count("The number of trials", given.pop("trials", TRIALS), 2, MOST_TRIALS)
        own, types = MODELS[model].ranges, {field.name: str(field.type) for field in fields(MODELS[model])}
        fixed = [name for name, value in held.items() if value is not None]
        if both := [name for name in given if name in fixed]:
            raise EmulatorError(f"{listing(both)} cannot be both given and tuned.")
        for name in given:
            check_choice(f"{model} setting", name, types)
        ranges = {name: own.get(name) if span is None else span for name, span in given.items()}
        if not (ranges := ranges or {name: span for name, span in own.items() if name not in fixed}):
            raise EmulatorError(f"Nothing is left to tune, as {listing(own)} is given. Name a setting and its range.")
        ranges = {name: _real(span) if "float" in types[name] else span for name, span in ranges.items()}
        for name, span in ranges.items():
            for value in extremes(name, span):
                make_model(model, {**held, name: value})
        return cls(pipeline, ranges, trials)

    def tune(self, data: Ensemble) -> Tuning:
        """Of a stream, it uses the sample that is in memory."""
        from emulators.optimisation.strategy import minimise

        data, held, count = data.take(np.arange(len(data))), self.pipeline.settings, itertools.count()

        def error(settings: dict[str, Any]) -> float:
            update(next(count))
            return _relative_rmse(replace(self.pipeline, settings={**held, **settings}), data)

        with (
            progress("Tuning", self.trials) as update,
            warnings.catch_warnings(action="ignore", category=EmulatorWarning),
        ):
            found = minimise(error, self.ranges, self.trials, self.pipeline.seed, start={})
        defaults = make_model(self.pipeline.model, held)
        rows = [{name: getattr(defaults, name) for name in self.ranges} | tried for tried in found.settings]
        return Tuning({**held, **found.best}, pd.DataFrame(rows, dtype=object).assign(error=found.losses))

    def record(self, emulator: Emulator, tuning: Tuning, nested: bool) -> None:
        """Replace the scores that chose the settings. The caller's own validation rows chose nothing, and stay."""
        key = "k_fold" if nested and MODELS[self.pipeline.model].closed_form else "held_back"
        result = self._nested(emulator, key) if nested else emulator.validation[key]
        chosen = [f"{name}={tuning.settings[name]}" for name in self.ranges if name in tuning.settings]
        choice = ", ".join(chosen) or "the default settings"
        words = f"Tuning chose {choice}, in {counted(len(tuning.trials), 'trial')}."
        emulator.validation[key] = result.assign_attrs(tuned=words)

    def _nested(self, emulator: Emulator, method: str) -> xr.Dataset:
        """Tune and fit afresh without each fold. On a large table, one fold is enough."""
        data = emulator.training_data()
        groups = data.groups
        if len(np.unique(groups)) == 1:  # Runs that are all of one cell can only be divided row by row.
            groups = first_with_same_inputs(data.x)
        folds = min(FOLDS, len(np.unique(groups)))
        fold = assign_folds(groups, check_folds(folds, groups), seed=self.pipeline.seed)
        label = f"{folds}-fold, tuned again without each fold"
        if len(data) > SMALL:
            fold, label = np.where(fold == 0, 0, KEPT), "rows that had no part in the tuning"
        mean, sd, _ = cross_val_predict(emulator, fold_fits(data, fold, self._tuned, "Scoring the tuning"))
        test = fold != KEPT
        result = scored(emulator, data.take(test), emulator.outputs, mean[test], sd[test], method, label)
        return result.assign(fold=("member", fold[test]))

    def _tuned(self, data: Ensemble) -> Emulator:
        return replace(self.pipeline, settings=self.tune(data).settings).fit(data)[0]


def _relative_rmse(pipeline: Pipeline, data: Ensemble) -> float:
    """Held-out RMSE over the standard deviation, averaged. An output with no score counts as 1."""
    emulator, held_out = pipeline.fit(data)
    record_held_back(emulator, held_out, None)
    (result,) = emulator.validation.values()
    errors = np.sqrt(1 - result["r2"].fillna(0).to_numpy()[~result["constant"].to_numpy()])
    return float((errors.sum() + len(emulator.failures)) / max(1, len(errors) + len(emulator.failures)))


def _real(given: Any) -> Any:
    """For a setting that need not be whole, (1, 100) means (1.0, 100.0)."""
    if isinstance(given, Mapping):
        return dict(zip(given, _real(tuple(given.values())), strict=True))
    return tuple(float(end) if isinstance(end, int) else end for end in given) if isinstance(given, tuple) else given
