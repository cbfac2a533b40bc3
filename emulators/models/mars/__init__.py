"""Multivariate adaptive regression splines (Friedman 1991)."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from emulators.core.types import Floats, Ints
from emulators.data.folds import spread_sample, with_same_gaps
from emulators.errors import DataError, check_count, check_number, check_type
from emulators.models.base import Fit, Predictor
from emulators.models.mars.forward import Rules
from emulators.models.mars.predictor import MarsPredictor
from emulators.models.mars.splines import Splines, fit_splines
from emulators.models.per_output import InParts
from emulators.models.table import KEPT, STEPS, TrainingTable, calibrate

MOST_ROWS = 20_000
"""A longer table is sampled. So few terms would learn no more from the rest."""


@dataclass(frozen=True)
class Mars(InParts):
    """Sums of products of hinges, added in pairs and then pruned by generalised cross-validation (GCV)."""

    degree: int = 2
    """The most factors in a term."""
    max_terms: int = 60
    penalty: float | None = None
    """The degrees of freedom that GCV charges for the knot of a pair of hinges; by default 1 + ln(2 × inputs)."""
    tolerance: float = 1e-4
    """The forward pass stops when a step would add less than this to R²."""
    knots: int = 20
    """How many places are tried on each input."""
    squares: bool = True
    """Whether a term may use an input twice, so that the pieces can curve. Friedman's may not."""

    ranges: ClassVar[Mapping[str, tuple | list]] = {
        "degree": (1, 3),
        "max_terms": (10, 150, "log"),
        "penalty": (1.0, 12.0, "log"),
        "squares": [True, False],
    }

    def __post_init__(self) -> None:
        for name, least, most in (("degree", 1, 6), ("max_terms", 3, 500), ("knots", 1, 200)):
            object.__setattr__(self, name, check_count(name, getattr(self, name), least, most))
        if self.penalty is not None:
            check_number("penalty", self.penalty, 0, 100)
        check_number("tolerance", self.tolerance, 0, 1)
        check_type("squares", self.squares, bool)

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
            values, first = (np.tile(one, (len(subsets), 1)) for one in (values[:, rows], precedence[outputs]))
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
        x, y, fold = (one.cpu().numpy() for one in arrays)
        subsets = [fold == KEPT] if not table.small else [*(fold != i for i in range(table.folds)), fold != KEPT]
        found = self.splines(x, y, np.stack(subsets), precedence)
        *trials, final = (found.take(at) for at in np.arange(len(found.gcv)).reshape(len(subsets), -1))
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
        factors = calibrate(mean - test_y, terms, pooled=False)
        factors[0] += STEPS**-2  # The table's rounding, which its own errors cannot show.
        predictor = _frozen(_state(final, test_x.device), factors, table)
        return Fit(predictor, table.failures, table.held_out(mean, (factors[:, None] * terms).sum(dim=0)))

    def parts(self, table: TrainingTable) -> list[np.ndarray]:
        """Outputs with the same rows have the same knots, and are several times quicker to fit in a batch."""
        return with_same_gaps(~table.y.isnan().cpu().numpy())

    def joined(self, predictors: Sequence[MarsPredictor], placed: Callable[[Tensor], Tensor]) -> Predictor:
        size = max(one.weights.shape[1] for one in predictors)
        states = [_widened(one, size) for one in predictors]
        return _placed({name: torch.cat([state[name] for state in states]) for name in states[0]}, placed)

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return MarsPredictor(**state)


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


def _placed(state: Mapping[str, Tensor], placed: Callable[[Tensor], Tensor]) -> MarsPredictor:
    """An output that is constant gets spare terms alone."""
    return MarsPredictor(
        **{name: placed(one.movedim(0, -1)).movedim(-1, 0).contiguous() for name, one in state.items()}
    )


def _widened(predictor: MarsPredictor, size: int) -> dict[str, Tensor]:
    """Its state, with spare terms to make up `size`."""
    more = size - predictor.weights.shape[1]
    widths = {"floor": (0, 0), "weights": (0, more), "root": (0, more, 0, more)}
    return {name: pad(one, widths.get(name, (0, 0, 0, more))) for name, one in predictor.state_dict().items()}


def _as_if_alone(table: TrainingTable) -> tuple[Tensor, Ints]:
    """Each output's folds (rows, outputs) and the inputs' places (outputs, inputs), as a table of its own has them."""
    rows, inputs = table.problem.x.shape
    folds, places = table.fold.new_zeros(rows, len(table.outputs)), table.fold.new_zeros(len(table.outputs), inputs)
    for column, output in enumerate(table.outputs.tolist()):
        own = table if len(table.outputs) == 1 else table.of([output])
        folds[own.rows, column] = own.fold
        places[column, own.inputs] = torch.arange(len(own.inputs), device=places.device)
    return folds[table.rows], places[:, table.inputs].cpu().numpy()
