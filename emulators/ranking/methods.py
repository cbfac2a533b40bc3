"""Each method's own measure of importance, for some outputs of some runs."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from emulators.data.ensemble import Ensemble
from emulators.errors import EmulatorError, EmulatorWarning, counted, listing, warn
from emulators.fitting import NothingFitted, fit_emulator
from emulators.models import make_model
from emulators.models.forest import RandomForest
from emulators.models.mars import Mars
from emulators.models.scaling import InputScaler, standardise
from emulators.models.separate import Learned, Separate
from emulators.models.table import STEPS
from emulators.models.transforms import Output
from emulators.ranking.shuffling import rise_in_error
from emulators.sensitivity.sobol import not_converged, sobol_indices

PAPER = ("random_forest", "lasso", "svm", "bayesian_ridge", "gp", "xgboost", "cart")
"""The seven methods of Di Santo et al."""
BY_COEFFICIENTS = ("lasso", "svm")
"""Their measures go as a standard deviation, and all the others' as a variance."""
SETTINGS: dict[str, dict[str, Any]] = {
    "random_forest": {"trees": 100, "max_features": 1.0, "min_samples_split": 2, "extra_trees": 0, "trend": "constant"}
}
"""Breiman's forest. A trend would take away the very variance that impurity measures."""
FEWEST_TRAINING = 5
FIRST_SAMPLES = 2048
"""Base rows. Second-order indices, which are the default here, sharpen the others."""


class Measured(NamedTuple):
    """Columns come last. Each is NaN where it could not be fitted."""

    importance: np.ndarray
    """(inputs, columns), in any units."""
    predicted: np.ndarray
    """(test rows, columns)."""
    rises: np.ndarray
    """(inputs, columns): in the test rows' summed squared errors, as each input is shuffled."""
    indices: Mapping[str, np.ndarray]
    """Sobol indices by kind, where the measure is the total index of an emulator."""
    warnings: list[str]
    base_rows: int
    """The most that any Sobol index took."""


class _Tests(NamedTuple):
    """The test rows, with outputs that are standardised as the training rows' are; and how often to shuffle them."""

    x: np.ndarray
    y: np.ndarray
    repeats: int


@dataclass(frozen=True)
class Method:
    name: str
    settings: Mapping[str, Any]
    seed: int
    device: torch.device
    samples: int | None = 0
    """For Sobol indices. With 0, an emulator only predicts, and with None they grow until they converge."""
    second_order: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.model, RandomForest) and self.model.trend != "constant":
            raise EmulatorError("A forest's importance needs trend=constant: impurity sees only what a trend leaves.")

    @cached_property
    def model(self) -> Any:
        return make_model(self.name, SETTINGS.get(self.name, {}) | dict(self.settings))

    @property
    def on_arrays(self) -> bool:
        return isinstance(self.model, Separate | RandomForest | Mars)

    def __call__(self, data: Ensemble, train: np.ndarray, test: np.ndarray, repeats: int = 0) -> Measured:
        """Fit the columns of `data`, all scalars, on the rows `train`. Predict `test`, also in `repeats` shuffles."""
        y, centre, scale = (one.numpy() for one in standardise(torch.tensor(data.y[train])))
        enough = (~np.isnan(y)).sum(axis=0) >= FEWEST_TRAINING
        base = np.where(enough, 0.0, np.nan)
        inputs = len(data.inputs)
        importance, predicted = np.tile(base, (inputs, 1)), np.tile(base, (len(test), 1))
        rises = np.zeros(importance.shape)
        # The total index is the importance, so one array serves as both.
        indices = {} if self.on_arrays or self.samples == 0 else {"first": importance.copy(), "total": importance}
        if indices and self.second_order:
            indices["second"] = np.where(np.eye(inputs, dtype=bool)[..., None], np.nan, importance)
        if self.on_arrays:  # Rounded values are the same in any units, so that a tree breaks its ties in the same way.
            y = np.round(y * STEPS) / STEPS
        base_rows = 0
        live = np.flatnonzero(enough & (scale > 0))
        tests = _Tests(data.x[test], (data.y[test][:, live] - centre[live]) / scale[live], repeats)
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always", EmulatorWarning)
            if len(live) and self.on_arrays:
                importance[:, live], predicted[:, live], rises[:, live] = self._of_arrays(
                    data, train, y[:, live], tests
                )
            elif len(live):
                for values in (importance, predicted, *indices.values()):
                    values[..., live] = np.nan
                fitted, tested, found, base_rows = self._of_emulator(data, train, y[:, live], tests)
                predicted[:, live[fitted]], rises[:, live[fitted]] = tested
                for kind, values in found.items():
                    indices[kind][..., live[fitted]] = values
        said = [str(one.message) for one in caught if one.category is EmulatorWarning]
        return Measured(importance, predicted * scale + centre, rises * scale**2, indices, said, base_rows)

    def _of_arrays(
        self, data: Ensemble, train: np.ndarray, y: np.ndarray, tests: _Tests
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scaler = InputScaler(data.space)
        # In the order of their names, so that the order of the user's columns changes nothing.
        order = np.argsort(data.inputs)
        x, at = (np.ascontiguousarray(scaler(torch.tensor(one)).float()[:, order]) for one in (data.x[train], tests.x))
        if isinstance(self.model, Mars):
            splines = self.model.splines(x, y)
            predicted, rises = rise_in_error(splines.predict, at, tests.y, tests.repeats, self.seed)
            return splines.importance[np.argsort(order)], predicted, rises[np.argsort(order)]
        learn: Callable[..., Learned] = self.model.learn
        (importance, rises), predicted = np.empty((2, len(order), y.shape[1])), np.empty(tests.y.shape)
        for i, column in enumerate(y.T):
            known = ~np.isnan(column)
            learned = learn(x[known], column[known], self.seed)
            means, rise = rise_in_error(learned.predict, at, tests.y[:, [i]], tests.repeats, self.seed)
            importance[order, i], predicted[:, i], rises[order, i] = learned.importance, means[:, 0], rise[:, 0]
            if self.name == "bayesian_ridge":  # The Sobol indices of a plane need no samples.
                slopes, _ = learned.state
                importance[order, i] = slopes**2 * _uniform_variances(data)[order]
        return importance, predicted, rises

    def _of_emulator(
        self, data: Ensemble, train: np.ndarray, y: np.ndarray, tests: _Tests
    ) -> tuple[list[int], tuple[np.ndarray, np.ndarray], dict[str, np.ndarray], int]:
        table = replace(data.take(train), outputs=[str(i) for i in range(y.shape[1])], y=y)
        specs = [Output(name) for name in table.outputs]
        try:
            emulator, _ = fit_emulator(table, specs, self.name, self.settings, self.seed, self.device, refit=False)
        except EmulatorError as error:
            reasons = dict.fromkeys(error.failures.values()) if isinstance(error, NothingFitted) else [error]
            warn(f"{self.name} fitted nothing: {listing(reasons, 2)}")
            return [], (np.empty((len(tests.x), 0)), np.empty((len(data.inputs), 0))), {}, 0

        def predict(rows: np.ndarray) -> np.ndarray:
            return emulator.means(emulator.tensor(rows)).cpu().numpy()

        fitted = [int(name) for name in emulator.outputs]
        tested = rise_in_error(predict, tests.x, tests.y[:, fitted], tests.repeats, self.seed)
        indices, base_rows = {}, 0
        if self.samples != 0:
            # Only ranges beyond all the runs deserve a warning, not those beyond this share of them.
            with_all_runs = replace(emulator, data=data)
            found = sobol_indices(with_all_runs, self.samples, FIRST_SAMPLES, self.second_order, seed=self.seed)
            base_rows = found.attrs["samples"]
            if self.samples is None and (loose := int((~found["converged"]).sum())):
                warn(not_converged(f"{counted(loose, 'output')} by {self.name}", found, "samples"))
            found = found.transpose(..., "output")
            indices = {kind: found[kind].to_numpy() for kind in ("first", "total", "second") if kind in found}
        return fitted, tested, indices, base_rows


def _uniform_variances(data: Ensemble) -> np.ndarray:
    """Of the scaled inputs, each uniform over its range."""
    return np.array([(p.lower < p.upper) / (4 if p.scale == "switch" else 12) for p in data.space])
