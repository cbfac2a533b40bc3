"""Choosing a model's settings by cross-validation, and scoring the result on runs that had no part in the choice."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.core.devices import Device, resolve_device
from emulators.core.progress import progress
from emulators.data.ensemble import Ensemble, first_with_same_inputs
from emulators.data.folds import assign_folds, check_folds
from emulators.emulator import Emulator
from emulators.errors import EmulatorError, EmulatorWarning, check_choice, check_count, check_type, counted, listing
from emulators.models import MODELS, make_model
from emulators.models.scaling import Output
from emulators.models.table import FOLDS, SMALL
from emulators.training.pipeline import Fitted, check_stream, component_counts, fit_emulator, output_specs
from emulators.validation.cross_validation import record_held_back, scored

TRIALS, MOST_TRIALS = 20, 1000


class Tuning(NamedTuple):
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
        trials: The most settings to try.
        ranges: By setting, a list of choices, (low, high), (low, high, "log"), or None for the model's own range.
            By default, all the model's own.
        settings: Those to hold fixed. The other arguments are as in `fit`.
    """
    specs = output_specs(data, transforms, bounds)
    options = {**check_type("ranges", ranges or {}, dict), "trials": trials}
    counts = component_counts(data, components)
    tuner = Tuner.asked(options, specs, model, settings, check_count("seed", seed, 0), resolve_device(device), counts)
    assert tuner
    return tuner.tune(replace(data, stream=None))


@dataclass(frozen=True)
class Tuner:
    specs: Sequence[Output]
    model: str
    held: Mapping[str, Any]
    ranges: Mapping[str, Any]
    trials: int
    seed: int
    device: torch.device
    components: Mapping[str, int]

    @classmethod
    def asked(
        cls,
        option: object,
        specs: Sequence[Output],
        model: str,
        held: Mapping[str, Any],
        seed: int,
        device: torch.device,
        components: Mapping[str, int],
    ) -> "Tuner | None":
        """From the `tune` of `fit`. Every range is checked before the first trial."""
        if option is None or (np.isscalar(option) and option == 0):
            return None
        from emulators.optimisation.strategy import extremes

        make_model(model, held)
        given = dict(option) if isinstance(option, Mapping) else {"trials": TRIALS if option is True else option}
        trials = check_count("The number of trials", given.pop("trials", TRIALS), 2, MOST_TRIALS)
        own = MODELS[model].ranges
        fixed = [name for name, value in held.items() if value is not None]
        if both := [name for name in given if name in fixed]:
            raise EmulatorError(f"{listing(both)} cannot be both given and tuned.")
        for name in given:
            check_choice(f"{model} setting", name, (field.name for field in fields(MODELS[model])))
        ranges = {name: own.get(name) if one is None else one for name, one in given.items()}
        if not (ranges := ranges or {name: one for name, one in own.items() if name not in fixed}):
            raise EmulatorError(f"Nothing is left to tune, as {listing(own)} is given. Name a setting and its range.")
        real = [field.name for field in fields(MODELS[model]) if "float" in str(field.type)]
        ranges = {name: _real(one) if name in real else one for name, one in ranges.items()}
        for name, one in ranges.items():
            for value in extremes(name, one):
                make_model(model, {**held, name: value})
        return cls(specs, model, held, ranges, trials, seed, device, components)

    def tune(self, data: Ensemble) -> Tuning:
        """Of a stream, it uses the sample that is in memory."""
        from emulators.optimisation.strategy import minimise

        check_stream(data, self.model)
        data = data.take(np.arange(len(data)))
        count = itertools.count()

        def error(settings: dict[str, Any]) -> float:
            update(next(count))
            return self._error(data, settings)

        with (
            progress("Tuning", self.trials) as update,
            warnings.catch_warnings(action="ignore", category=EmulatorWarning),
        ):
            found = minimise(error, self.ranges, self.trials, self.seed, start={})
        defaults = make_model(self.model, self.held)
        rows = [{name: getattr(defaults, name) for name in self.ranges} | one for one in found.settings]
        return Tuning({**self.held, **found.best}, pd.DataFrame(rows, dtype=object).assign(error=found.losses))

    def _fit(self, data: Ensemble, settings: Mapping[str, Any]) -> Fitted:
        return fit_emulator(data, self.specs, self.model, settings, self.seed, self.device, components=self.components)

    def _error(self, data: Ensemble, settings: Mapping[str, Any]) -> float:
        """Held-out RMSE over the standard deviation, averaged. An output with no score counts as 1."""
        emulator, held_out = self._fit(data, {**self.held, **settings})
        record_held_back(emulator, held_out, None)
        (result,) = emulator.validation.values()
        errors = np.sqrt(1 - result["r2"].fillna(0).to_numpy()[~result["constant"].to_numpy()])
        return float((errors.sum() + len(emulator.failures)) / max(1, len(errors) + len(emulator.failures)))

    def record(self, emulator: Emulator, tuning: Tuning, nested: bool) -> None:
        """Replace the scores that chose the settings. The caller's own validation rows chose nothing, and stay."""
        key = "k_fold" if nested and MODELS[self.model].closed_form else "held_back"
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
        fold = assign_folds(groups, check_folds(folds, groups), seed=self.seed)
        used = folds if len(data) <= SMALL else 1
        mean, variance = np.full((2, len(data), emulator.layout.size), np.nan)
        with progress("Scoring the tuning", used) as update:
            for i in range(used):
                update(i)
                rest = data.take(fold != i)
                try:
                    refit, _ = self._fit(rest, self.tune(rest).settings)
                except EmulatorError as error:
                    raise EmulatorError(f"Too few runs are left to tune without fold {i + 1}. {error}") from error
                with torch.no_grad():
                    moments = refit.moments(refit.tensor(data.x[fold == i]))
                names = [name for name in refit.outputs if name in emulator.layout.slices]
                cells = np.ix_(fold == i, emulator.positions(names))
                mean[cells], variance[cells] = (one[:, refit.positions(names)].cpu().numpy() for one in moments)
        test = fold < used
        label = f"{folds}-fold, tuned again without each fold" if used > 1 else "rows that had no part in the tuning"
        result = scored(emulator, data.take(test), emulator.outputs, mean[test], variance[test] ** 0.5, method, label)
        return result.assign(fold=("member", fold[test]))


def _real(given: Any) -> Any:
    """For a setting that need not be whole, (1, 100) means (1.0, 100.0)."""
    if isinstance(given, Mapping):
        return dict(zip(given, _real(tuple(given.values())), strict=True))
    return tuple(float(end) if isinstance(end, int) else end for end in given) if isinstance(given, tuple) else given
