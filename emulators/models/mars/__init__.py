"""Multivariate adaptive regression splines (MARS; Friedman 1991): the model, and its predictor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from emulators.core.types import Floats, Ints
from emulators.data.folds import spread_sample, with_same_gaps
from emulators.errors import DataError, check_count, check_number, check_type
from emulators.models.base import Fit, Moments, Predictor
from emulators.models.mars.forward import Rules
from emulators.models.mars.splines import Splines, fit_splines
from emulators.models.per_output import PerOutput, Placed
from emulators.models.training_table import STEPS, TrainingTable, setting, variance_factors

MOST_ROWS = 20_000
"""A longer table is sampled. So few terms would learn no more from the rest."""


@dataclass(frozen=True)
class Mars(PerOutput):
    """Sums of products of hinges, added in pairs and then pruned by generalised cross-validation (GCV)."""

    degree: int = setting(2, check_count, 1, 6, tuned=(1, 3))
    """The most factors in a term."""
    max_terms: int = setting(60, check_count, 3, 500, tuned=(10, 150, "log"))
    penalty: float | None = setting(None, check_number, 0, 100, tuned=(1.0, 12.0, "log"))
    """The degrees of freedom that GCV charges for the knot of a pair of hinges; by default 1 + ln(2 × inputs)."""
    tolerance: float = setting(1e-4, check_number, 0, 1)
    """The forward pass stops when a step would add less than this to R²."""
    knots: int = setting(20, check_count, 1, 200)
    """How many places are tried on each input."""
    squares: bool = setting(True, check_type, bool, tuned=[True, False])
    """Whether a term may use an input twice, so that the pieces can curve. Friedman's may not."""

    def splines(
        self, x: Floats, y: Floats, subsets: NDArray[np.bool_] | None = None, precedence: Ints | None = None
    ) -> Splines:
        """Fit `y` (rows, outputs), which is NaN where missing, to `x` (rows, inputs). Any units will do.

        With `subsets` (subsets, rows), every output is fitted on each in turn: all outputs on the first, and so on.
        Each output may have its own (subsets, rows, outputs), and its own `precedence` (outputs, inputs) in a tie.
        """
        sample = spread_sample(len(x), MOST_ROWS)
        subsets = np.ones((1, len(x)), bool) if subsets is None else subsets
        x, y, subsets = x[sample], y.reshape(len(y), -1)[sample].T, subsets[:, sample]
        if not np.isfinite(x).all():
            raise DataError("MARS needs a finite value of every input in every run.")
        subsets = np.broadcast_to(np.atleast_3d(subsets).mT, (len(subsets), *y.shape))
        precedence = np.broadcast_to(np.arange(x.shape[1]) if precedence is None else precedence, (len(y), x.shape[1]))
        parts = []
        for outputs in with_same_gaps(np.isfinite(y).T):
            rows, values = np.isfinite(y[outputs[0]]), y[outputs]
            if not rows.any():
                rows, values = ~rows, np.zeros(values.shape)
            used = subsets[:, outputs][..., rows].reshape(-1, rows.sum())
            used = used | ~used.any(axis=1, keepdims=True)
            values, first = (np.tile(part, (len(subsets), 1)) for part in (values[:, rows], precedence[outputs]))
            found = fit_splines(x[rows], values, used, first, self._rules(x[rows]), self.knots)
            parts.append(((np.arange(len(subsets))[:, None] * len(y) + outputs).ravel(), found))
        return Splines.joined(parts)

    def _rules(self, x: Floats) -> Rules:
        inputs = max(1, int(np.count_nonzero(np.ptp(x, axis=0))))
        # The best of many useless candidates gains about the logarithm of their number.
        penalty = 1 + math.log(2 * inputs) if self.penalty is None else self.penalty
        # Friedman's equation 45, but small enough that a few runs can still bend.
        span = min(round(3 + math.log2(20 * inputs)), max(2, len(x) // 16))
        return Rules(self.degree, self.max_terms, penalty / 4, self.tolerance, self.squares, span)

    def cross_fit(
        self, table: TrainingTable, folds: Tensor | None = None, precedence: Ints | None = None
    ) -> tuple[list[Splines], Splines]:
        """A fit without each fold, and the final one, all in the table's columns and units.

        `folds` (rows, outputs) takes the place of the table's own.
        """
        arrays = table.x.double(), table.y.double(), table.fold if folds is None else folds
        x, y, fold = (array.cpu().numpy() for array in arrays)
        subsets = np.stack(table.training_sets(fold))

        def fits(rows: Ints | slice, masks: NDArray[np.bool_]) -> list[Splines]:
            found = self.splines(x[rows], y[rows], masks[:, rows], precedence)
            return [found.take(at) for at in np.arange(len(found.gcv)).reshape(len(masks), -1)]

        if table.refits and not table.small:
            rows = min(len(x), MOST_ROWS)
            some = spread_sample(len(x), table.trial_rows(rows))
            # Leverage falls in proportion to the rows, and the trials' must be on the scale of the final fit's.
            trials = [fit._replace(root=fit.root * math.sqrt(len(some) / rows)) for fit in fits(some, subsets[:-1])]
            return trials, fits(slice(None), subsets[-1:])[0]
        *trials, final = fits(slice(None), subsets)
        return trials or [final], final

    def fit_table(self, table: TrainingTable) -> Fit:
        test_x, test_y, test_fold = table.tests
        folds, precedence = _as_if_alone(table) if table.small else (None, None)
        trials, final = self.cross_fit(table, folds, precedence)
        moments = test_y.new_zeros(2, *test_y.shape, dtype=torch.float64)
        for i, trial in enumerate(trials):
            found = torch.stack(MarsPredictor(**_state(trial, test_x.device)).in_chunks(test_x.double()))
            moments = found.where((test_fold[:, None] if folds is None else folds) == i, moments)
        mean, leverage = moments
        terms = torch.stack([torch.ones_like(leverage), leverage])
        factors = variance_factors(mean - test_y, terms, pooled=False)
        factors[0] += STEPS**-2  # The table's rounding, which its own errors cannot show.
        predictor = _frozen(_state(final, test_x.device), factors, table)
        return Fit(predictor, table.failures, table.held_out(mean, (factors[:, None] * terms).sum(dim=0)))

    def batches(self, table: TrainingTable) -> list[np.ndarray]:
        """Outputs with the same rows have the same knots, and are several times quicker to fit in a batch."""
        return with_same_gaps(~table.y.isnan().cpu().numpy()) if table.small else [np.arange(len(table.outputs))]

    def joined(self, predictors: Sequence["MarsPredictor"], placed: Placed) -> Predictor:
        size = max(predictor.weights.shape[1] for predictor in predictors)
        states = [_widened(predictor, size) for predictor in predictors]
        return _placed({name: torch.cat([state[name] for state in states]) for name in states[0]}, placed)

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return MarsPredictor(**state)


class MarsPredictor(Predictor):
    """For each output, a weighted sum of terms, each a product of factors of one input.

    A factor is `slope * x[input] + offset`, or its positive part where it is `hinged`. A factor with slope 0 and
    offset 1 fills a spare place, and a term with weight 0 does. The variance is `floor + |terms @ root|²`, which
    grows with a row's leverage.
    """

    inputs: Tensor
    """(outputs, terms, degree), as are `slopes`, `offsets` and `hinged`."""
    slopes: Tensor
    offsets: Tensor
    hinged: Tensor
    weights: Tensor
    """(outputs, terms)"""
    root: Tensor
    """(outputs, terms, terms)"""
    floor: Tensor
    """(outputs,)"""

    def __init__(self, **state: Tensor):
        super().__init__(**state)
        self.row_bytes = 8 * 5 * self.weights.numel()

    def terms(self, x: Tensor) -> Tensor:
        """(outputs, terms, rows)"""
        columns = x.T.contiguous()
        terms = self._factor(columns, 0)
        for place in range(1, self.inputs.shape[2]):
            terms = terms * self._factor(columns, place)
        return terms

    def _factor(self, columns: Tensor, place: int) -> Tensor:
        line = columns[self.inputs[:, :, place]] * self.slopes[:, :, place, None] + self.offsets[:, :, place, None]
        return torch.where(self.hinged[:, :, place, None], line.relu(), line)

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._mean(self.terms(x))

    def _mean(self, terms: Tensor) -> Tensor:
        return (self.weights[:, None] @ terms)[:, 0].T

    def forward(self, x: Tensor) -> Moments:
        terms = self.terms(x)
        return self._mean(terms), self.floor + (self.root.transpose(1, 2) @ terms).square().sum(dim=1).T


def _state(splines: Splines, device: torch.device) -> dict[str, Tensor]:
    """For a predictor whose variance is the leverage."""
    arrays = splines.terms._asdict() | {"weights": splines.weights, "root": splines.root, "floor": 0 * splines.gcv}
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def _frozen(state: dict[str, Tensor], factors: Tensor, table: TrainingTable) -> MarsPredictor:
    """From the table's columns and units to the problem's."""
    inputs = state["inputs"]
    state["slopes"] /= table.x_scale[inputs]
    state["offsets"] -= state["slopes"] * table.x_centre[inputs]
    state["inputs"] = table.inputs[inputs]
    state["weights"] *= table.y_scale[:, None]
    state["weights"][:, 0] += table.y_centre
    state["floor"] = factors[0] * table.y_scale**2
    state["root"] *= (factors[1].sqrt() * table.y_scale)[:, None, None]
    return _placed(state, table.placed)


def _placed(state: Mapping[str, Tensor], placed: Placed) -> MarsPredictor:
    """An output that is constant gets spare terms alone."""
    moved = {name: placed(values.movedim(0, -1)).movedim(-1, 0).contiguous() for name, values in state.items()}
    return MarsPredictor(**moved)


def _widened(predictor: MarsPredictor, size: int) -> dict[str, Tensor]:
    """Its state, with spare terms to make up `size`."""
    more = size - predictor.weights.shape[1]
    widths = {"floor": (0, 0), "weights": (0, more), "root": (0, more, 0, more)}
    return {name: pad(values, widths.get(name, (0, 0, 0, more))) for name, values in predictor.state_dict().items()}


def _as_if_alone(table: TrainingTable) -> tuple[Tensor, Ints]:
    """Each output's folds (rows, outputs) and the inputs' places (outputs, inputs), as a table of its own has them."""
    rows, inputs = table.problem.x.shape
    folds, places = table.fold.new_zeros(rows, len(table.outputs)), table.fold.new_zeros(len(table.outputs), inputs)
    for column in range(len(table.outputs)):
        own = table if len(table.outputs) == 1 else table.of([column])
        folds[own.rows, column] = own.fold
        places[column, own.inputs] = torch.arange(len(own.inputs), device=places.device)
    return folds[table.rows], places[:, table.inputs].cpu().numpy()
