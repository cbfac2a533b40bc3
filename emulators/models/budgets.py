"""Conservation: the projection of predictions onto linear budgets, within the outputs' bounds.

First comes weighted least squares, in which each output takes a share of the residual by its error variance. Then each
output in turn, the best known first, is kept to the interval in which those after it can still close the budgets within
their bounds, and they make up for its move. Those intervals come from Fourier-Motzkin elimination, once. So a fixed
number of steps finds a point that meets both, whenever there is one.
"""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor, nn

from emulators.data.budgets import Budget
from emulators.data.constraints import LinearConstraint
from emulators.errors import DataError, listing
from emulators.models.base import Moments, Predictor, Shortcut
from emulators.models.scaling import Output

CLOSED = 1e-9
"""A residual within this share of the size of its terms is only rounding."""
LEAST_SHARE = 1e-7
"""An output's sd counts as at least this share of the largest in its budgets, so that constants can close one too."""
MOST_LIMITS = 2000


class Affine(nn.Module):
    """values -> values @ weights + offsets, from a matrix whose last row is the offsets."""

    weights: Tensor
    offsets: Tensor

    def __init__(self, matrix: np.ndarray):
        super().__init__()
        self.register_buffer("weights", torch.tensor(matrix[:-1]).contiguous(), persistent=False)
        self.register_buffer("offsets", torch.tensor(matrix[-1]).contiguous(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return torch.addmm(self.offsets, values, self.weights)


class Clip(nn.Module):
    """Keeps one value above the first `lows` of its `limits` and below the rest. The others move along `direction`."""

    direction: Tensor
    own: Tensor

    def __init__(self, place: int, limits: np.ndarray, lows: int, direction: np.ndarray):
        super().__init__()
        self.place, self.limits, self.lows, self.highs = place, Affine(limits), lows, limits.shape[1] - lows
        self.register_buffer("direction", torch.tensor(direction), persistent=False)
        self.register_buffer("own", torch.arange(len(direction)) == place, persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        limits = self.limits(values)
        new = old = values[:, self.place : self.place + 1]
        if self.highs:
            new = new.clamp(max=limits[:, self.lows :].amin(dim=1, keepdim=True))
        if self.lows:
            new = new.clamp(min=limits[:, : self.lows].amax(dim=1, keepdim=True))
        # The sum would miss the limit by the rounding of a far larger value.
        return torch.where(self.own, new, values + (new - old) * self.direction)


class Projection(nn.Module):
    """From inputs (rows, inputs) and outputs (rows, outputs) to outputs that close the budgets. Gradients flow.

    Both are in physical units. Where the inputs leave no way to close a budget within the bounds, the bounds hold.

    Args:
        budgets: From `read_budgets`.
        inputs: The names of the inputs.
        outputs: Those of the first columns, with their bounds. Any columns after them are left as they are.
        sd: The typical error of each of those, which sets its share of a correction.

    Raises:
        DataError: If the budgets contradict each other or the bounds, or together tie only inputs.
    """

    sd: Tensor
    equations: Tensor
    """(values + 1, equations): the residuals, as an `Affine` of the values, which are `columns` and then `inputs`."""
    columns: Tensor
    inputs: Tensor
    bounds: Tensor

    def __init__(
        self, budgets: Sequence[Budget], inputs: Sequence[str], outputs: Sequence[Output], sd: Sequence[float]
    ):
        super().__init__()
        self.budgets, rows = list(budgets), [row for budget in budgets for row in budget.equations]
        largest = {spec.name: max(abs(row.weights.get(spec.name, 0)) for row in rows) for spec in outputs}
        sizes = {i: sd[i] * largest[spec.name] for i, spec in enumerate(outputs) if largest[spec.name]}
        self.used = sorted(sizes, key=lambda i: (sizes[i], outputs[i].name))
        """The positions of the budgets' outputs, in the order in which they are settled."""
        specs, count = [outputs[i] for i in self.used], len(self.used)
        given = [i for i, name in enumerate(inputs) if any(name in row.weights for row in rows)]
        names = [spec.name for spec in specs] + [inputs[i] for i in given]

        def matrix(forms: Sequence[LinearConstraint]) -> np.ndarray:
            return np.array([[*(form.weights.get(name, 0.0) for name in names), -form.limit] for form in forms]).T

        solved, limits = _eliminate(rows, specs, listing(repr(budget.text) for budget in budgets))
        equations = matrix(rows)
        weights = _floored(np.array([sd[i] for i in self.used], float), equations[:count])
        first, last, clips = np.eye(len(names) + 1, len(names)), np.eye(len(names) + 1), []
        first[:, :count] -= equations @ _gain(equations[:count], weights)
        for i, name in enumerate(names[:count]):
            if name in solved:
                last[:, i] = last @ _solved_for(i, matrix([solved[name]]))[:, 0]
            elif own := sorted(limits[name], key=lambda row: row.weights[name]):
                direction, later = np.eye(len(names))[i], slice(i + 1, count)
                direction[later] = -equations[i] @ _gain(equations[later], weights[later])
                lows = sum(row.weights[name] < 0 for row in own)
                clips.append(Clip(i, last @ _solved_for(i, matrix(own)), lows, direction))
        self.first, self.clips, self.last = Affine(first), nn.ModuleList(clips), Affine(last[:, :count])
        self.register_buffer("sd", torch.tensor(list(sd), dtype=torch.float64))
        self.register_buffer("equations", torch.tensor(equations))
        self.register_buffer("columns", torch.tensor(self.used), persistent=False)
        self.register_buffer("inputs", torch.tensor(given, dtype=torch.int64), persistent=False)
        self.register_buffer(
            "bounds", torch.tensor([s.support for s in specs], dtype=torch.float64).T, persistent=False
        )
        self.reads_inputs = bool(given)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.placed(y, self.closed(x, y.index_select(1, self.columns)))

    def closed(self, x: Tensor, own: Tensor) -> Tensor:
        """As `forward`, for `columns` alone."""
        values = self.first(self._values(x, own))
        for clip in self.clips:
            values = clip(values)
        # Outputs that the others determine are worked out from those, so that no rounding builds up.
        return self.last(values).clamp(*self.bounds)

    def placed(self, whole: Tensor, own: Tensor) -> Tensor:
        return whole.scatter(1, self.columns.expand_as(own), own)

    def is_open(self, x: Tensor, own: Tensor) -> Tensor:
        """(rows,): whether these values of `columns` miss some budget by more than rounding."""
        values = nn.functional.pad(self._values(x, own), (0, 1), value=1)
        size = values.abs() @ self.equations.abs() + self.sd[self.columns] @ self.equations[: len(self.used)].abs()
        return ((values @ self.equations).abs() > CLOSED * size).any(dim=1)

    @property
    def shares(self) -> Tensor:
        """(columns, columns): the share of each one's error variance that each ends with, were they independent."""
        return self.first.weights[: len(self.used), : len(self.used)].square()

    def _values(self, x: Tensor, own: Tensor) -> Tensor:
        return torch.cat([own, x.index_select(1, self.inputs)], dim=1) if self.reads_inputs else own


def _floored(sd: np.ndarray, equations: np.ndarray) -> np.ndarray:
    """`equations` is (outputs, equations)."""
    size = np.abs(equations)
    largest = (size * sd[:, None]).max(axis=0)
    least = np.divide(np.where(largest > 0, largest, 1), size, out=np.full_like(size, np.inf), where=size > 0)
    return np.maximum(sd, LEAST_SHARE * least.min(axis=1))


def _gain(equations: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """(equations, outputs): the least moves, in sds, that make up a residual of 1 in each equation."""
    scaled = equations * sd[:, None]
    norms = np.linalg.norm(scaled, axis=0)
    norms[norms == 0] = 1
    return np.linalg.pinv(scaled / norms, rcond=1e-12) * sd / norms[:, None]


def _solved_for(place: int, forms: np.ndarray) -> np.ndarray:
    """The value at this place that makes each column of `forms` 0, as a form in the other values."""
    solved = -forms / forms[place]
    solved[place] = 0
    return solved


def _eliminate(
    equations: list[LinearConstraint], outputs: Sequence[Output], shown: str
) -> tuple[dict[str, LinearConstraint], dict[str, list[LinearConstraint]]]:
    """Fourier-Motzkin elimination, from the last output to the first.

    Each output gets an equation or some inequalities, in itself, the outputs before it and the inputs. An inequality
    is known by the bounds that it sums, and is redundant if another sums only some of them (Kohler's rule).
    """
    rows = {
        frozenset([(spec.name, sign)]): LinearConstraint({spec.name: sign}, "<=", sign * end)
        for spec in outputs
        for sign, end in zip((-1, 1), spec.support, strict=True)
        if math.isfinite(end)
    }
    solved, limits = {}, {}
    slack = CLOSED * max(abs(row.limit) for row in (*equations, *rows.values()))
    for name in (spec.name for spec in reversed(outputs)):
        if own := [row for row in equations if name in row.weights]:
            solved[name] = pivot = min(own, key=lambda row: len(row.weights))
            equations = [_cancelled(name, row, pivot) for row in equations if row is not pivot]
            rows = {key: _cancelled(name, row, pivot) for key, row in rows.items()}
            continue
        lows, highs = ([key for key, row in rows.items() if sign * row.weights.get(name, 0) > 0] for sign in (-1, 1))
        limits[name] = [rows[key] for key in lows + highs]
        pairs = {low | high: (rows[low], rows[high]) for low, high in product(lows, highs)}
        rows = {key: row for key, row in rows.items() if name not in row.weights}
        for key in sorted(pairs, key=len):
            if not any(other <= key for other in rows):
                rows[key] = _cancelled(name, *pairs[key])
            if len(rows) > MOST_LIMITS:
                raise DataError(f"The budgets {shown} share too many bounded outputs. Drop some budgets or bounds.")
    if tied := [row for row in equations if row.weights]:
        raise DataError(
            f"The budgets {shown} together ask that {tied[0]}, which is not up to the outputs. Drop one of them."
        )
    if any(abs(row.limit) > slack for row in equations):
        raise DataError(f"The budgets {shown} contradict each other. Drop one of them.")
    if any(row.limit < -slack for row in rows.values() if not row.weights):
        raise DataError(f"No values within the outputs' bounds can close {shown}. Widen the bounds.")
    return solved, limits


def _cancelled(name: str, row: LinearConstraint, other: LinearConstraint) -> LinearConstraint:
    return row.plus(-row.weights[name] / other.weights[name], other) if name in row.weights else row


class Budgeted(Predictor):
    """`base`, with its mean projected onto the budgets, and the variance of that projection.

    `factor` has, for each of the projection's columns, its held-out error variance over that of independent errors.
    `runs` are the inputs of the training runs.
    """

    factor: Tensor
    mixing: Tensor

    def __init__(self, base: Predictor, projection: Projection, factor: Tensor, runs: np.ndarray):
        super().__init__()
        self.base, self.projection, self.runs = base, projection.to(factor.device), runs
        self.row_bytes = base.row_bytes + 48 * len(projection.equations)
        self.register_buffer("factor", factor)
        self.register_buffer("mixing", projection.shares * factor, persistent=False)

    def forward(self, x: Tensor) -> Moments:
        return self.projected(x, *self.base(x))

    def rough(self, x: Tensor) -> Moments:
        return self.projected(x, *self.base.rough(x))

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self.projection(x, self.base.mean(x, exact=exact))

    def projected(self, x: Tensor, mean: Tensor, variance: Tensor) -> Moments:
        own = variance.index_select(1, self.projection.columns) @ self.mixing
        return self.projection(x, mean), self.projection.placed(variance, own)

    def leave_one_out(self) -> Moments:
        x = self.factor.new_tensor(self.runs)
        return self.projected(x, *filled(self.base.leave_one_out(), self.base, x))

    def selected(self, outputs: list[int]) -> Predictor:
        return super().selected(outputs) if self._moves(outputs) else self.base.selected(outputs)

    def prepare(self, x: Tensor) -> Tensor:
        return self.base.prepare(x)

    def shortcuts(self, output: int) -> list[Shortcut]:
        return [] if self._moves([output]) else self.base.shortcuts(output)

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        return [] if self._moves(outputs) else self.base.joint_shortcuts(outputs)

    def _moves(self, outputs: list[int]) -> bool:
        return not set(outputs).isdisjoint(self.projection.used)


def filled(held_out: Moments, predictor: Predictor, x: Tensor) -> Moments:
    """Some models hold out no prediction where a run lacks an output. The whole fit has not seen that value either."""
    mean, variance = held_out
    if not (gaps := (mean + variance).isnan()).any():
        return mean, variance
    own = predictor.in_chunks(x)
    return torch.where(gaps, own[0], mean), torch.where(gaps, own[1], variance)
