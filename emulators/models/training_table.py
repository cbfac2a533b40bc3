"""The training table of every model but the GP: rows in a canonical order and in folds, and variance calibration.

These models draw random numbers by position, and a net magnifies rounding. So rows and columns are sorted
by their contents, and values are rounded. Other units or another order then give the very same fit.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import Field, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from emulators.data.folds import assign_folds, spread_sample
from emulators.models.base import Fit, HeldOut, Model, Moments, Predictor, Problem

FOLDS = 5
SMALL = 5_000
"""Up to this many rows, every row is held out in turn. With more, as few folds as will do."""
HELD_BACK = 0.1
ENOUGH_CELLS = 20
"""The errors in one cell go together, so it takes this many held-out cells to set a variance or to stop a net."""
TRIAL_SHARE, FEWEST_TRIAL_ROWS = 0.5, 2_000
"""A large table's trials together take about this share of the final fit's work, but each has at least these rows."""
MOST_TESTED = 20_000
"""Of the rows of a large table's several folds, unless a tenth of the table is more."""
FEWEST_VALIDATION = 100
"""Fewer rows than this could not set a variance, so they are only scored."""
KEPT = -1
"""The fold of rows that are never held out."""
STEPS = 2.0**16
"""To a standard deviation."""
PRIOR_ROWS = 20
"""How strongly the terms of a variance are drawn to equal shares, so that none vanishes by chance."""
ENOUGH_ERRORS = 10
_TILE = 32_768

_Array = TypeVar("_Array", np.ndarray, Tensor)


class TrainingTable:
    """A problem's rows in a canonical order and in folds, with only the inputs and outputs that vary.

    Attributes:
        rows, inputs, outputs: The problem's positions of this table's rows and columns.
        fitted: The problem's outputs that have enough runs, constant ones included. `failures` has the others.
        x, y: (rows, inputs) and (rows, outputs), standardised on the training rows, as float32.
        fold: (rows,). Trial fits leave out each of the `folds` in turn. Rows that none leaves out are `KEPT`.
        refits: Whether the final fit learns from every row, after the trials. If not, there are no trials: it leaves
            out fold 0, a tenth of a large table of runs; or no row, if validation rows are `given`.
        tested: The positions of the held-out rows that are scored.
        watched: (rows,), where cells are few: the rows, of every cell, by which a net stops. Otherwise None.
    """

    def __init__(self, problem: Problem):
        self.problem = problem
        x, y, groups = problem.x, problem.y, problem.groups
        cells = int(groups.max()) + 1
        few_cells = cells < FOLDS and len(x.unique(dim=0)) >= FOLDS
        # Each of a few cells is a fold. One cell alone can only be divided row by row.
        self.one_cell = few_cells and cells == 1
        needed = cells if few_cells and not self.one_cell else FOLDS
        if self.one_cell:
            groups = x.unique(dim=0, return_inverse=True)[1]
        self.groups = groups
        present = ~y.isnan()
        runs = y.new_zeros(int(groups.max()) + 1, y.shape[1]).index_add_(0, groups, present.to(y)).count_nonzero(dim=0)
        kind = "cells" if problem.gridded and not self.one_cell else f"{problem.noun}s"
        self.failures = {
            i: f"this model needs at least {needed} distinct {kind}, and it has {runs[i]}"
            for i in (runs < needed).nonzero()[:, 0].tolist()
        }
        self.fitted = (runs >= needed).nonzero()[:, 0]
        self.outputs = self.fitted[y.nan_to_num().ne(0).any(dim=0)[self.fitted]]
        self.rows = present[:, self.outputs if len(self.outputs) else self.fitted].any(dim=1).nonzero()[:, 0]
        self.small = len(self.rows) <= SMALL and problem.stream is None
        self.folds = needed
        if len(self.outputs):
            x = x if len(self.rows) == len(x) else x[self.rows]
            self.inputs = (x.amax(dim=0) > x.amin(dim=0)).nonzero()[:, 0]
            self._sort()
            self._divide(groups[self.rows])

    def _sort(self) -> None:
        self._measure(self.rows)
        x, y = (part.index_select(0, self.rows).nan_to_num_() for part in self.scaled(self.problem.x, self.problem.y))
        # Sums of rounded values are exact, so they do not depend on the order of their terms.
        key = x.sum(dim=1, dtype=torch.float64) + y.sum(dim=1, dtype=torch.float64) * 0.7
        key, order = key.sort(stable=True)
        some = slice(None, None, 1 + len(order) // SMALL)
        mark = (key[some] * 1000).sin().mul_(1000).round()
        columns = (mark @ x[order[some]].double()).argsort()
        self.inputs = self.inputs[columns]
        self.outputs = self.outputs[(mark @ y[order[some]].double()).argsort()]
        if len(order) <= SMALL:  # In a symmetric design, different rows can have the same sum.
            finer = x.double() @ (columns.argsort().double() ** 3 * 7 + 1).sin().mul_(1000).round()
            first = finer[order].argsort(stable=True)
            order = order[first[key[first].argsort(stable=True)]]
        self.rows = self.rows[order]

    def _divide(self, groups: Tensor) -> None:
        problem, labels = self.problem, groups.cpu().numpy()
        rows, cells = len(labels), np.count_nonzero(np.bincount(labels))
        gridded = problem.gridded and not self.one_cell
        given = 0 if problem.validation is None else len(problem.validation[0])
        self.given = not self.small and given >= (1 if problem.stream and not gridded else FEWEST_VALIDATION)
        # A tenth of many runs is not missed. A cell, or a run with all its repeats, may be like no other.
        self.refits = self.small or (not self.given and (gridded or cells < rows / 2))
        parts = self.folds if self.small or cells * HELD_BACK < ENOUGH_CELLS else round(1 / HELD_BACK)
        if not self.small:
            self.folds = min(parts, math.ceil(ENOUGH_CELLS * parts / cells)) if self.refits else 1
        fold = groups.new_tensor(assign_folds(labels, parts, order=np.arange(rows), seed=problem.seed))
        self.fold = torch.where((fold < self.folds) & (not self.given), fold, KEPT)
        self.tested = (self.fold != KEPT).nonzero()[:, 0]
        if self.folds > 1:
            most = max(MOST_TESTED, round(HELD_BACK * rows))
            self.tested = self.tested[groups.new_tensor(spread_sample(len(self.tested), most))]
        self.watched = None
        if gridded and self.refits and cells < min(ENOUGH_CELLS, rows / FOLDS):
            some = spread_sample(rows, round(HELD_BACK * rows) if rows > SMALL else rows // FOLDS)
            self.watched = torch.zeros_like(groups, dtype=torch.bool).index_fill_(0, groups.new_tensor(some), True)
        self._measure(self.rows if self.refits else self.rows[self.fold == KEPT])
        self.x, self.y = (part.index_select(0, self.rows) for part in self.scaled(problem.x, problem.y))

    def _measure(self, rows: Tensor) -> None:
        rows = torch.zeros_like(self.groups, dtype=torch.bool).index_fill_(0, rows, True)
        self.x_centre, self.x_scale = _moments(self.problem.x, rows)[:, self.inputs]
        self.y_centre, self.y_scale = _moments(self.problem.y, rows)[:, self.outputs]

    def scaled(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return (
            _rounded(x, self.inputs, self.x_centre, self.x_scale),
            _rounded(y, self.outputs, self.y_centre, self.y_scale),
        )

    @cached_property
    def tests(self) -> tuple[Tensor, Tensor, Tensor]:
        """The held-out rows that are scored: x, y and fold."""
        x, y, fold = self.unscaled_tests()
        return *self.scaled(x, y), fold

    def unscaled_tests(self) -> tuple[Tensor, Tensor, Tensor]:
        """As `tests`, but in the problem's columns and units."""
        if self.given and self.problem.validation:
            return *self.problem.validation, self.fold.new_zeros(len(self.problem.validation[0]))
        rows = self.rows[self.tested]
        return self.problem.x[rows], self.problem.y[rows], self.fold[self.tested]

    def training_sets(self, fold: _Array) -> list[_Array]:
        """Masks of the rows for each fit: any trials, one without each fold; and then the final fit."""
        return [fold != i for i in range(self.folds + 1)] if self.refits else [fold == KEPT]

    def trial_rows(self, final: int) -> int:
        """The most rows for each trial, of a model whose time goes with its rows and whose `final` fit has so many."""
        return final if self.small else max(FEWEST_TRIAL_ROWS, round(TRIAL_SHARE * final / self.folds))

    def chunks(self, seed: int, *, watched: bool = True) -> Iterator[tuple[Tensor, ...]]:
        """One pass over the training rows: x, y and fold. Those in memory may be without the `watched` ones."""
        if self.problem.stream is None:
            yield self._training if watched or self.watched is None else self._unwatched
            return
        # The last place is for the cells that the sample lacks.
        folds = self.fold.new_full((int(self.groups.max()) + 2,), KEPT)
        folds[self.groups[self.rows]] = self.fold
        for x, y, groups in self.problem.stream(seed):
            yield *self.scaled(x, y), folds[groups]

    @cached_property
    def _training(self) -> tuple[Tensor, ...]:
        used = slice(None) if self.refits or self.given else self.fold == KEPT
        return self.x[used], self.y[used], self.fold[used]

    @cached_property
    def _unwatched(self) -> tuple[Tensor, ...]:
        assert self.watched is not None
        return tuple(part[~self.watched] for part in self._training)

    @property
    def training_rows(self) -> int:
        return self.problem.streamed_rows or len(self._training[0])

    def of(self, columns: list[int]) -> "TrainingTable":
        """A table of only these columns. A small one is sorted and divided afresh; a large one keeps its rows."""
        if self.small:
            return TrainingTable(replace(self.problem, y=self.problem.y[:, self.outputs[columns]], validation=None))
        part = copy(self)
        part.outputs = part.fitted = self.outputs[columns]
        part.y, part.y_centre, part.y_scale = self.y[:, columns], self.y_centre[columns], self.y_scale[columns]
        for cached in ("tests", "_training", "_unwatched"):
            vars(part).pop(cached, None)
        return part

    def placed(self, values: Tensor, outputs: Tensor | None = None) -> Tensor:
        """From (..., this table's outputs) to (..., fitted outputs), with 0 for those that are constant.

        `outputs` has the problem's column for each value, if they come in another order than the table's.
        """
        places = torch.searchsorted(self.fitted, self.outputs if outputs is None else outputs)
        return values.new_zeros(*values.shape[:-1], len(self.fitted)).index_copy_(-1, places, values)

    @property
    def label(self) -> str:
        kind = f"rows held back from {'trial fits' if self.refits else 'the fit'}"
        kind = kind if (self.fold == KEPT).any() else f"{self.folds}-fold, within the fit"
        return kind + (", all from the one cell" if self.one_cell else "")

    def held_out(self, mean: Tensor, variance: Tensor, sets: str = "the stopping and the variance") -> HeldOut | None:
        """Predictions of `tests`, in the problem's order and units. The caller scores its own validation rows."""
        if self.given:
            return None
        rows, order = self.rows[self.tested].sort()
        mean, variance = self.placed(mean * self.y_scale + self.y_centre), self.placed(variance * self.y_scale**2)
        return HeldOut(rows, mean[order], variance[order], f"{self.label}; they also set {sets}")


class Constant(Predictor):
    """For a table in which no output varies."""

    constant: Tensor

    def forward(self, x: Tensor) -> Moments:
        zeros = 0 * x[:, :1] * self.constant
        return zeros, zeros


def setting(default: object, check: Callable[..., object], *limits: object, tuned: tuple | list = ()) -> Any:
    """A field of a `TableModel` that must pass `check(name, value, *limits)`. It may be None if its default is.

    `tuned` is its entry in the model's `ranges`.
    """
    return field(default=default, metadata={"check": check, "limits": limits, "tuned": tuned})


@dataclass(frozen=True)
class TableModel(Model):
    """A model that learns from a `TrainingTable`."""

    def __init_subclass__(cls) -> None:
        specs = {name: spec.metadata for name, spec in vars(cls).items() if isinstance(spec, Field)}
        cls.ranges = {**cls.ranges, **{name: spec["tuned"] for name, spec in specs.items() if spec.get("tuned")}}

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, check = getattr(self, spec.name), spec.metadata.get("check")
            if check and not (value is None and spec.default is None):
                checked = check(spec.name, value, *spec.metadata["limits"])  # A count comes back as an int.
                object.__setattr__(self, spec.name, value if checked is None else checked)

    def fit(self, problem: Problem) -> Fit:
        table = TrainingTable(problem)
        if len(table.outputs):
            return self.fit_varying(table)
        predictor = Constant(constant=problem.y.new_zeros(len(table.fitted)))
        zeros = predictor.mean(problem.x[table.rows])
        return Fit(predictor, table.failures, HeldOut(table.rows, zeros, zeros, "no output varies"))

    def fit_varying(self, table: TrainingTable) -> Fit:
        """As the whole model. As a candidate of `auto`, which sets the folds, it is given `fit_table` directly."""
        return self.fit_table(table)

    def restore(self, state: Mapping[str, Tensor]) -> Predictor:
        return Constant(**state) if "constant" in state else self.rebuild(state)

    @abstractmethod
    def fit_table(self, table: TrainingTable) -> Fit:
        """At least one output varies."""

    @abstractmethod
    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        """The predictor that `fit_table` gave, from its `state_dict`."""


def _moments(values: Tensor, rows: Tensor) -> Tensor:
    """(2, columns): the mean and standard deviation over the marked rows. A flat column's is given as 1."""
    origin, sums = values[rows.byte().argmax()].nan_to_num(), values.new_zeros(3, values.shape[1])
    for part, marked in zip(values.split(_TILE), rows.to(values).split(_TILE), strict=True):
        known, part = (part == part).to(part), (part - origin).nan_to_num_()
        sums += torch.stack([marked @ known, marked @ part, marked @ part.square_()])
    mean, square = sums[1:] / sums[0].clamp_min(1)
    scale = (square - mean**2).sqrt()
    return torch.stack([origin + mean, torch.where(scale > 1e-9, scale, 1)])


def _rounded(values: Tensor, columns: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    result = values.new_empty(len(values), len(columns), dtype=torch.float32)
    for part, out in zip(values.split(_TILE), result.split(_TILE), strict=True):
        out.copy_(part.T[columns].T.sub_(centre).mul_(STEPS / scale).round_().div_(STEPS))
    return result


def variance_factors(error: Tensor, terms: Tensor, *, pooled: bool = True) -> Tensor:
    """Variance calibration: the factors (terms, outputs) of `terms` (terms, rows, outputs) in the variance of `error`.

    The terms' shares maximise the Gaussian likelihood, and if `pooled` are common to all outputs. Each output's
    own factor then makes its standardised errors' mean square 1. An error is NaN where there is none.
    """
    known = ~error.isnan()
    count, squares = known.sum(dim=0), error.nan_to_num().square()
    typical = ((terms * known).sum(dim=1) / count).nan_to_num()
    unit = torch.where(typical > 0, 1 / typical, 0)
    terms = terms * unit[:, None]
    shares = error.new_full((len(terms), 1, 1), 1 / len(terms))
    for _ in range(25 if len(terms) > 1 else 0):
        variance = (shares * terms).sum(dim=0).clamp_min(1e-12)
        size = (squares / variance).sum(dim=0) / count.clamp_min(1)
        found = shares * terms / variance * known
        wanted = shares * terms / variance**2 * squares / size.clamp_min(1e-300)
        if pooled:
            found, wanted = found.mean(dim=2, keepdim=True), wanted.mean(dim=2, keepdim=True)
        step = (wanted.sum(dim=1) + PRIOR_ROWS / len(terms)) / (found.sum(dim=1) + PRIOR_ROWS * shares[:, 0])
        shares = shares * step[:, None]
        shares = shares / shares.sum(dim=0)
    size = (squares / (shares * terms).sum(dim=0).clamp_min(1e-12)).sum(dim=0) / (count - 2).clamp_min(1)
    factors = shares[:, 0] * unit * size
    # A few errors can all be small by chance. Until there are enough, the output's whole spread, 1, has a share.
    factors[0] = torch.where(size > 0, factors[0], 1 / (1 + count)) + (1 - count / ENOUGH_ERRORS).clamp_min(0) ** 2
    return factors
