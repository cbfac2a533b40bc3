"""Models that learn each output alone, from arrays, and take their variance from held-out errors."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.models.base import Fit, HeldOut, Predictor
from emulators.models.table import KEPT, Table, TableModel
from emulators.models.variance import calibrate
from emulators.progress import progress


class Learned(NamedTuple):
    """What a model made of one standardised output."""

    predict: Callable[[np.ndarray], np.ndarray]
    importance: np.ndarray
    """The model's own measure for each input, in any units."""
    state: Any = None


class Part(NamedTuple):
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
    def freeze(self, parts: Sequence[Part], table: Table, variance: Tensor) -> Predictor:
        """A predictor of the table's fitted outputs. `parts` and `variance` are for `table.outputs`."""

    def fit_table(self, table: Table) -> Fit:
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

    def _fit_output(self, table: Table, column: int, held_out: Tensor) -> Part:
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
        return Part(final, inputs, centre, scale)


def _constant_variance(error: Tensor) -> Tensor:
    """(1,), from one output's errors (rows, 1)."""
    return calibrate(error, torch.ones_like(error)[None])[0]


def _array(x: Tensor) -> np.ndarray:
    return x.float().cpu().numpy()
