"""Models that fit one regressor for each output, so that no output's gaps affect another."""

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
from emulators.models.base import Fit, HeldOut, Predictor
from emulators.models.table import KEPT, TableModel, TrainingTable, calibrate


@dataclass(frozen=True)
class InParts(TableModel):
    """Gives each part of a small table a table of its own, and joins their predictors into one of the same kind."""

    @abstractmethod
    def parts(self, table: TrainingTable) -> list[np.ndarray]:
        """The table's columns that are fitted together."""

    @abstractmethod
    def joined(self, predictors: Sequence[Any], placed: Callable[[Tensor], Tensor]) -> Predictor:
        """`placed` takes values (..., the predictors' outputs side by side) to (..., fitted outputs)."""

    def fit_varying(self, table: TrainingTable) -> Fit:
        if not table.small or len(parts := self.parts(table)) == 1:
            return self.fit_table(table)
        rows = table.rows.sort().values
        predictors, tests = [], []
        with progress("Fitting outputs", len(parts)) as update:
            for columns in parts:
                predictor, _, held_out, _ = self.fit_table(table.of(table.outputs[columns]))
                assert held_out
                predictors.append(predictor)
                tests.append(_at(rows, held_out, predictor, table.problem.x))
                update(len(predictors))
        assert held_out
        placed = partial(table.placed, outputs=table.outputs[np.concatenate(parts)])
        mean, variance = placed(torch.cat(tests, dim=2))
        return Fit(self.joined(predictors, placed), table.failures, HeldOut(rows, mean, variance, held_out.label))


def _at(rows: Tensor, held_out: HeldOut, predictor: Predictor, x: Tensor) -> Tensor:
    """(2, rows, outputs): held-out means and variances. The final fit has not seen a row that has no value either."""
    gaps = ~torch.isin(rows, held_out.rows)
    moments = x.new_empty(2, len(rows), held_out.mean.shape[1])
    moments[:, ~gaps] = torch.stack([held_out.mean, held_out.variance])
    if gaps.any():
        moments[:, gaps] = torch.stack(predictor.in_chunks(x[rows[gaps]]))
    return moments


class Learned(NamedTuple):
    """What a model made of one standardised output."""

    predict: Callable[[np.ndarray], np.ndarray]
    importance: np.ndarray
    """The model's own measure for each input, in any units."""
    state: Any = None


class OutputFit(NamedTuple):
    """One output's fit. It predicts from the problem's columns `inputs`, in units of `scale` about `centre`."""

    learned: Learned
    inputs: np.ndarray
    centre: float
    scale: float


@dataclass(frozen=True)
class Separate(TableModel):
    threaded_from: ClassVar[float] = math.inf
    """From this many input values, the folds are learned side by side. That takes a library that frees the GIL."""

    @abstractmethod
    def learn(self, x: np.ndarray, y: np.ndarray, seed: int) -> Learned:
        """From float32 inputs (rows, inputs) and a standardised output (rows,) with no gaps."""

    @abstractmethod
    def freeze(self, parts: Sequence[OutputFit], table: TrainingTable, variance: Tensor) -> Predictor:
        """A predictor of the table's fitted outputs. `parts` and `variance` are for `table.outputs`."""

    def fit_table(self, table: TrainingTable) -> Fit:
        problem = table.problem
        test_y = (problem.validation[1] if table.given and problem.validation else problem.y)[:, table.outputs]
        mean = torch.full_like(test_y, torch.nan)
        parts = []
        with progress("Fitting outputs", len(table.outputs)) as update:
            for column, output in enumerate(table.outputs.tolist()):
                if table.small:  # In a table of its own, an output's folds owe nothing to the others' values or gaps.
                    parts.append(self._fit_output(table.of([output]), 0, mean[:, column]))
                else:
                    parts.append(self._fit_output(table, column, mean[:, column]))
                update(len(parts))
        variance = torch.cat([_constant_variance(error) for error in (mean - test_y).split(1, dim=1)])
        predictor = self.freeze(parts, table, variance)
        if table.given:
            return Fit(predictor, table.failures)
        rows = table.rows[table.fold != KEPT].sort().values
        mean = torch.where(mean[rows].isnan(), 0, mean[rows])
        label = f"{table.label}; they also set the variance"
        held_out = HeldOut(rows, table.placed(mean), table.placed(variance.expand_as(mean)), label)
        return Fit(predictor, table.failures, held_out)

    def _fit_output(self, table: TrainingTable, column: int, held_out: Tensor) -> OutputFit:
        """The fit to all the training rows. Predictions of rows that a fit has not seen go into `held_out`."""
        problem = table.problem
        inputs, fold = table.inputs.cpu().numpy(), table.fold.cpu().numpy()
        x = _array(problem.x[table.rows])[:, inputs]
        y = table.y[:, column].double().cpu().numpy()
        centre, scale = float(table.y_centre[column]), float(table.y_scale[column])

        def learn(rows: np.ndarray) -> Learned:
            rows = rows & ~np.isnan(y)
            return self.learn(x[rows], y[rows], problem.seed)

        jobs = [table.small | (fold == KEPT), *(fold != i for i in range(table.folds) if table.small)]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            final, *trials = (pool.map if table.small and x.size >= self.threaded_from else map)(learn, jobs)
        if table.given and problem.validation:
            tested = final.predict(_array(problem.validation[0])[:, inputs])
            held_out.copy_(held_out.new_tensor(tested) * scale + centre)
        else:
            for i in range(table.folds):
                tested = (trials[i] if table.small else final).predict(x[fold == i])
                held_out[table.rows[table.fold == i]] = held_out.new_tensor(tested) * scale + centre
        return OutputFit(final, inputs, centre, scale)


def _constant_variance(error: Tensor) -> Tensor:
    """(1,), from one output's errors (rows, 1)."""
    return calibrate(error, torch.ones_like(error)[None])[0]


def _array(x: Tensor) -> np.ndarray:
    return x.float().cpu().numpy()
