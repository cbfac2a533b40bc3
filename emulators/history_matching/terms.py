"""The observed values as one vector of terms: each scalar, and then each observed cell of each field."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.data.fields import side_by_side
from emulators.data.held_out import HeldOutErrors
from emulators.emulator import Emulator
from emulators.history_matching.implausibility import Criterion, FieldTerm
from emulators.models.base import Bracket, Moments, Shortcut
from emulators.validation.error_model import TINY, standardised

MOST_CELLS = 256
"""A field with more observed cells is judged by this many superobservations: means of cells that respond alike."""


@dataclass(frozen=True, eq=False)
class _FieldTerms:
    """One observed field. `scores` is where its scores lie among the columns that the terms need."""

    term: FieldTerm
    scores: slice
    group: Tensor | None = None
    """(cells,): each one's superobservation."""
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.term.cells) if self.group is None else MOST_CELLS

    def pool(self, values: Tensor, power: int = 1) -> Tensor:
        """From (..., cells) to (..., terms). A `power` of 2 gives the variance of a mean of independent errors."""
        if self.group is None or self.weights is None:
            return values
        return values.new_zeros(*values.shape[:-1], len(self)).index_add_(-1, self.group, values * self.weights**power)

    @cached_property
    def linear(self) -> tuple[Tensor, ...]:
        basis = self.term.basis
        return tuple(map(self.pool, (basis.centre, basis.loadings, basis.residual, basis.squares)))

    def moments(self, mean: Tensor, variance: Tensor) -> Moments:
        mean, variance = mean[:, self.scores], variance[:, self.scores]
        if not self.term.basis.linear:
            mean, variance = self.term.basis(mean, variance)
            return self.pool(mean), self.pool(variance)
        centre, loadings, residual, squares = self.linear
        return torch.addmm(centre, mean, loadings), torch.addmm(residual, variance, squares)


class LinearTerms(NamedTuple):
    """Terms whose means and variances are linear in those of some `columns` of the reduced emulator."""

    columns: list[int]
    value: Tensor
    variance: Tensor
    """Any constant part of the prediction is folded into these two."""
    inflation: Tensor
    matrices: Tensor | None
    """(2, columns, terms), for the means and the variances. With None, each term is a column."""

    def bracketed(self, bracket: Bracket) -> tuple[Tensor, Tensor]:
        """The middle and the half width of each term's misfit."""
        mean, reach = (bracket.mean_low + bracket.mean_high) / 2, (bracket.mean_high - bracket.mean_low) / 2
        low, high = bracket.variance_low, bracket.variance_high
        if self.matrices is not None:
            loadings, squares = self.matrices
            mean, reach = mean @ loadings, reach @ loadings.abs()
            low, high = low @ squares, high.clamp_max(1e200) @ squares
        most, least = (
            torch.addcmul(self.variance, one, self.inflation).clamp_min_(TINY).rsqrt_() for one in (low, high)
        )
        half = (self.value - mean).mul_(0.5)
        return (most + least).mul_(half), least.neg_().add_(most).mul_(half.abs_()).addcmul_(reach, most)


class Terms:
    """Unless `pooled`, every cell is a term, however many there are."""

    def __init__(self, emulator: Emulator, criterion: Criterion, pooled: bool):
        self.emulator, self.reduced, self.criterion = emulator, emulator.reduced, criterion
        self.scalars = len(criterion.outputs)
        self.columns = [*criterion.outputs, *(i for term in criterion.fields for i in term.columns)]
        """Those of `emulator.reduced` that the terms need."""
        places = side_by_side({"": self.scalars} | {term.name: len(term.columns) for term in criterion.fields})
        self.fields = [
            _FieldTerms(term, places[term.name], *(_superobservations(term) if pooled else ()))
            for term in criterion.fields
        ]
        names = criterion.observations.names
        self.slices = side_by_side(dict(zip(names, [1] * self.scalars + list(map(len, self.fields)), strict=True)))
        """Each observation's terms."""
        self.value = torch.cat([criterion.low, *(cells.pool(cells.term.value) for cells in self.fields)])
        self.variance = torch.cat([criterion.variance, *(cells.pool(cells.term.variance, 2) for cells in self.fields)])
        self.covariance = None
        if criterion.covariance is not None:
            self.covariance = self.of_cells(self.of_cells(criterion.covariance).T)
            self.variance = self.covariance.diagonal()
        self.inflation = torch.ones_like(self.value) if criterion.inflation is None else criterion.inflation
        """A factor on each term's emulator variance."""
        self._shortcuts: dict[tuple[int, ...], list[Shortcut]] = {}
        self.linear = all(term.basis.linear for term in criterion.fields)
        self.row_bytes = 32 * len(self) + sum(t.basis.row_bytes for t in criterion.fields if not t.basis.linear)

    def __len__(self) -> int:
        return len(self.value)

    @cached_property
    def owner(self) -> Tensor:
        """(terms,): the position of each one's observation."""
        return torch.cat([torch.full((part.stop - part.start,), i) for i, part in enumerate(self.slices.values())])

    @cached_property
    def order(self) -> Tensor:
        """(terms,): each one's place when the observations are sorted by name."""
        by_name = [i for name in sorted(self.slices) for i in range(len(self))[self.slices[name]]]
        return torch.tensor(by_name).argsort()

    @cached_property
    def cells(self) -> np.ndarray:
        """The emulator's own columns that are observed: the scalars, and then each field's observed cells."""
        starts = [self.emulator.layout.slices[name].start for name in self.slices]
        fields = (start + cells.term.cells for start, cells in zip(starts[self.scalars :], self.fields, strict=True))
        return np.concatenate([np.array(starts[: self.scalars], dtype=int), *fields])

    @property
    def labels(self) -> list[str]:
        """A name for each of `cells`."""
        return [*list(self.slices)[: self.scalars], *(label for cells in self.fields for label in cells.term.labels)]

    def of_cells(self, values: Tensor) -> Tensor:
        """From (..., `cells`) to (..., terms). Like its value, a term's emulator variance is its cells' mean."""
        scalars, *fields = values.split([self.scalars, *(len(cells.term.cells) for cells in self.fields)], dim=-1)
        return torch.cat([scalars, *(cells.pool(one) for cells, one in zip(self.fields, fields, strict=True))], dim=-1)

    def held_out(self, errors: HeldOutErrors) -> tuple[Tensor, Tensor, Tensor]:
        """(runs, terms): the true values, the held-out errors, and their predicted variances before any inflation."""
        true, error, sd = map(self.emulator.tensor, (errors.true[:, self.cells], *errors.at(self.cells)))
        return self.of_cells(true), self.of_cells(error), self.of_cells(sd**2)

    def of_runs(self, y: np.ndarray) -> Tensor:
        """(runs, terms), from an array that is laid out as the training runs' outputs are."""
        columns = np.array(self.emulator.training_data().layout.positions(self.emulator.outputs))
        return self.of_cells(self.emulator.tensor(y[:, columns[self.cells]]))

    def moments(self, mean: Tensor, variance: Tensor) -> Moments:
        """From those of `columns`."""
        means, variances = zip(
            (mean[:, : self.scalars], variance[:, : self.scalars]),
            *(f.moments(mean, variance) for f in self.fields),
            strict=True,
        )
        return joined(means), joined(variances) * self.inflation

    def at(self, x: Tensor) -> Moments:
        """The terms' predicted means and variances at any number of rows."""
        parts = []
        for rows in x.split(max(64, 2**27 // self.row_bytes)):
            mean, variance = self.reduced.moments(rows)
            parts.append(self.moments(mean[:, self.columns], variance[:, self.columns]))
        means, variances = zip(*parts, strict=True)
        return torch.cat(means), torch.cat(variances)

    def misfit(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Observed minus predicted, in standard deviations of the two together."""
        return standardised(self.value - mean, variance + self.variance)

    def shortcuts(self, columns: list[int]) -> list[Shortcut]:
        """The predictor's for these columns. They take time to prepare, and a ladder asks again at every rung."""
        if (key := tuple(columns)) not in self._shortcuts:
            self._shortcuts = dict(list(self._shortcuts.items())[:8])
            self._shortcuts[key] = self.reduced.predictor.joint_shortcuts(columns)
        return self._shortcuts[key]

    def as_linear(self, chosen: Tensor | None) -> LinearTerms:
        """The `chosen` terms, or all, and the columns that those need. Every field must be `linear`."""
        if not self.fields:
            own = slice(None) if chosen is None else chosen
            columns = self.columns if chosen is None else [self.columns[i] for i in chosen.tolist()]
            return LinearTerms(columns, self.value[own], self.variance[own], self.inflation[own], None)
        centres, loadings, residuals, squares = zip(*(cells.linear for cells in self.fields), strict=True)
        scalars, own = torch.eye(self.scalars).to(self.value), slice(None) if chosen is None else chosen
        centre, residual = (torch.cat([scalars.new_zeros(self.scalars), *parts]) for parts in (centres, residuals))
        matrices = torch.stack([torch.block_diag(scalars, *parts)[:, own] for parts in (loadings, squares)])
        value, variance = self.value - centre, self.variance + residual * self.inflation
        return LinearTerms(self.columns, value[own], variance[own], self.inflation[own], matrices)


def joined(parts: tuple[Tensor, ...]) -> Tensor:
    filled = [part for part in parts if part.shape[1]]
    return filled[0] if len(filled) == 1 else torch.cat(filled, dim=1)


def _superobservations(term: FieldTerm) -> tuple[Tensor, ...]:
    """Each cell's group and its weight there, by halving the cells along the direction in which they differ most."""
    if len(term.cells) <= MOST_CELLS:
        return ()
    total = term.variance + term.basis.residual + term.typical @ term.basis.squares
    weights = total.clamp_min(1e-12 * total.max() + 1e-300).rsqrt()
    responses = (term.basis.loadings * weights).T.cpu()
    groups = [torch.arange(len(responses))]
    while len(groups) < MOST_CELLS:
        groups = [half for cells in groups for half in _halves(cells, responses[cells])]
    group = torch.empty(len(responses), dtype=torch.int64)
    group[torch.cat(groups)] = torch.arange(len(groups)).repeat_interleave(torch.tensor(list(map(len, groups))))
    group = group.to(weights.device)
    return group, weights / weights.new_zeros(len(groups)).index_add_(0, group, weights)[group]


def _halves(cells: Tensor, responses: Tensor) -> tuple[Tensor, ...]:
    centred = responses - responses.mean(dim=0)
    direction = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -1]
    along = centred @ (direction * direction[direction.abs().argmax()].sign())
    return cells[along.argsort(stable=True)].tensor_split(2)
