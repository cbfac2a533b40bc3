"""Fitting a small table in parts, so that no output's fit owes anything to the others' values or gaps."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emulators.models.base import Fit, HeldOut, Predictor
from emulators.models.table import Table, TableModel
from emulators.progress import progress


@dataclass(frozen=True)
class InParts(TableModel):
    """Gives each part of a small table a `Table` of its own, and joins their predictors into one of the same kind."""

    @abstractmethod
    def parts(self, table: Table) -> list[np.ndarray]:
        """The table's columns that are fitted together."""

    @abstractmethod
    def joined(self, predictors: Sequence[Any], placed: Callable[[Tensor], Tensor]) -> Predictor:
        """`placed` takes values (..., the predictors' outputs side by side) to (..., fitted outputs)."""

    def fit_varying(self, table: Table) -> Fit:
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


def with_same_gaps(known: np.ndarray) -> list[np.ndarray]:
    """The columns of `known` (rows, outputs), in sets that have values in the very same rows."""
    sets: dict[bytes, list[int]] = {}
    for column, rows in enumerate(known.T):
        sets.setdefault(rows.tobytes(), []).append(column)
    return [np.array(columns) for columns in sets.values()]


def _at(rows: Tensor, held_out: HeldOut, predictor: Predictor, x: Tensor) -> Tensor:
    """(2, rows, outputs): held-out means and variances. The final fit has not seen a row that has no value either."""
    gaps = ~torch.isin(rows, held_out.rows)
    moments = x.new_empty(2, len(rows), held_out.mean.shape[1])
    moments[:, ~gaps] = torch.stack([held_out.mean, held_out.variance])
    if gaps.any():
        moments[:, gaps] = torch.stack(predictor.in_chunks(x[rows[gaps]]))
    return moments
