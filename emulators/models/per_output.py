"""Multi-output regression by one regressor for each output, as in scikit-learn's `MultiOutputRegressor`.

On a small table each output also gets its own row order and folds, so no output's values or gaps affect another's fit.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.core.progress import progress
from emulators.data.folds import spread_sample
from emulators.models.base import Fit, HeldOut, Predictor
from emulators.models.training_table import TableModel, TrainingTable, variance_factors

Placed = Callable[[Tensor], Tensor]
"""Takes values (..., the outputs of some predictors side by side) to (..., fitted outputs)."""


@dataclass(frozen=True)
class PerOutput(TableModel):
    """Fits one regressor for each output, and joins their predictors into one of the same kind."""

    def batches(self, table: TrainingTable) -> list[np.ndarray]:
        """The table's columns that `fit_table` is given together. By default, each alone."""
        return list(np.arange(len(table.outputs))[:, None])

    @abstractmethod
    def joined(self, predictors: Sequence[Any], placed: Placed) -> Predictor:
        """One predictor from those of the batches."""

    def fit_varying(self, table: TrainingTable) -> Fit:
        if len(batches := self.batches(table)) == 1:
            return self.fit_table(table)
        fits = []
        with progress("Fitting outputs", len(batches)) as update:
            for columns in batches:
                fits.append(self.fit_table(table.of(columns.tolist())))
                update(len(fits))
        placed = partial(table.placed, outputs=table.outputs[np.concatenate(batches)])
        predictor = self.joined([fit.predictor for fit in fits], placed)
        if (last := fits[-1].held_out) is None:
            return Fit(predictor, table.failures)
        rows = table.rows[table.tested].sort().values
        mean, variance = placed(torch.cat([_held_out_at(rows, fit, table.problem.x) for fit in fits], dim=2))
        return Fit(predictor, table.failures, HeldOut(rows, mean, variance, last.label))


def joined_buffers(predictors: Sequence[Predictor], names: Sequence[str], placed: Placed) -> dict[str, Tensor]:
    """For `joined`: the named buffers, whose last dimension is the outputs."""
    return {name: placed(torch.cat([part.get_buffer(name) for part in predictors], dim=-1)) for name in names}


def _held_out_at(rows: Tensor, fit: Fit, x: Tensor) -> Tensor:
    """(2, rows, outputs): held-out means and variances. The final fit has not seen a row that has no value either."""
    assert fit.held_out
    gaps = ~torch.isin(rows, fit.held_out.rows)
    moments = x.new_empty(2, len(rows), fit.held_out.mean.shape[1])
    moments[:, ~gaps] = torch.stack([fit.held_out.mean, fit.held_out.variance])
    if gaps.any():
        moments[:, gaps] = torch.stack(fit.predictor.in_chunks(x[rows[gaps]]))
    return moments


class Learned(NamedTuple):
    """A library's regressor, fitted to one standardised output."""

    predict: Callable[[np.ndarray], np.ndarray]
    importance: np.ndarray
    """The model's own measure for each input, in any units."""
    state: Any = None
    """Whatever `freeze` needs."""


@dataclass(frozen=True)
class Regressor(PerOutput):
    """A single-output regressor on NumPy arrays. Its variance is that of its held-out errors."""

    threaded_from: ClassVar[float] = math.inf
    """From this many input values, the folds are learned side by side. That takes a library that frees the GIL."""

    @abstractmethod
    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        """Fit float32 inputs (rows, inputs) to a standardised output (rows,) with no gaps."""

    @abstractmethod
    def freeze(self, learned: Learned, table: TrainingTable, variance: Tensor) -> Predictor:
        """The predictor of a table of one output. It and `variance` (1,) are in the problem's units."""

    def fit_table(self, table: TrainingTable) -> Fit:
        if len(table.outputs) > 1:
            return self.fit_varying(table)
        test_x, test_y, test_fold = table.unscaled_tests()
        x, tested = (rows.float()[:, table.inputs].cpu().numpy() for rows in (table.problem.x[table.rows], test_x))
        y, own_fold, fold = (part.cpu().numpy() for part in (table.y[:, 0].double(), table.fold, test_fold))

        def learn(rows: np.ndarray) -> Learned:
            return self.learn(x[rows], y[rows], table.problem.seed)

        *without_each, every = (np.flatnonzero(~np.isnan(y) & rows) for rows in table.training_sets(own_fold))
        sets = [rows[spread_sample(len(rows), table.trial_rows(len(every)))] for rows in without_each]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            mapper = pool.map if table.small and x.size >= self.threaded_from else map
            *trials, final = mapper(learn, [*sets, every])
        predicted = np.empty((len(tested), 1))
        for i, trial in enumerate(trials or [final]):
            predicted[fold == i, 0] = trial.predict(tested[fold == i])
        mean = test_y.new_tensor(predicted)
        error = mean * table.y_scale + table.y_centre - test_y[:, table.outputs]
        variance = variance_factors(error, torch.ones_like(error)[None])[0]
        held_out = table.held_out(mean, (variance / table.y_scale**2).expand_as(mean), sets="the variance")
        return Fit(self.freeze(final, table, variance), table.failures, held_out)
