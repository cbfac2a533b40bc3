"""Implausibility: its equation, and the observations lined up with an emulator's outputs.

A `Criterion` takes a field as one observation, as the papers' rule does. `Terms` lays all the observed values out as
one vector, for the rule at a stated confidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.core.devices import gathered, tile_size
from emulators.data.alignment import aligned
from emulators.data.fields import side_by_side
from emulators.data.folds import order_by_inputs
from emulators.data.held_out import HeldOutErrors
from emulators.data.observations import Observations, Observed, ObservedField, as_observations
from emulators.data.uncertainties import Covariance, is_labelled, read_covariance
from emulators.emulator import Emulator, as_limits
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.models.base import CHUNK_BYTES, Bracket, Moments, Shortcut
from emulators.models.principal_components import Expanded
from emulators.validation.error_model import TINY, standardised

MARGIN = 1e-7
FIELD_ROWS = 16_384
"""All the scores of a whole chunk of candidates would crowd the memory, so fields take this many rows at once."""
MOST_CELLS = 256
"""A field with more observed cells is judged by this many superobservations: means of cells that respond alike."""


def implausibility_of(distance: Tensor, variance: Tensor) -> Tensor:
    """Implausibility, equation 3 of McNeall et al. An exact match is 0 even with no variance. NaN stays NaN."""
    return torch.where(distance == 0, variance.clamp_max(0), distance.abs() * variance.rsqrt())


class FieldTerm:
    """The implausibility of one observed field, on the cells that it shares with the emulator.

    At the true parameters each cell's squared error averages 1, so their weighted mean does too, whatever their
    correlation. More cells, or a finer grid, add no evidence.
    """

    def __init__(self, emulator: Emulator, name: str, observed: ObservedField):
        assert isinstance(emulator.predictor, Expanded)
        field, what = emulator.fields[name], f"The observed {name!r}"
        value, sd, discrepancy = (
            aligned(array, field.grid, what, "the emulator").to_numpy().ravel()[field.cells] for array in observed
        )
        basis, self.scores = emulator.predictor.parts[name]
        self.columns = range(self.scores.start, self.scores.stop)
        self.name, self.cells = name, np.flatnonzero(~np.isnan(value) & (field.weights > 0))
        if not len(self.cells):
            raise DataError(f"{what} has no value in any of the {len(field):,} cells that the emulator predicts.")
        places = observed.value.copy(data=np.arange(observed.value.size, dtype=float).reshape(observed.value.shape))
        places = aligned(places, field.grid, what, "the emulator").to_numpy().ravel()[field.cells[self.cells]]
        self.in_order = bool((np.diff(places) > 0).all())
        """Whether the observation has its cells in the emulator's order."""
        self.unobserved = int(np.isnan(value).sum())
        self.unemulated = int(observed.value.count()) - int((~np.isnan(value)).sum())
        self.basis = basis.at(torch.tensor(self.cells, device=emulator.device))
        self.emulator, self.observed, self.sd = emulator, value[self.cells], sd[self.cells]
        self.discrepancy = discrepancy[self.cells]
        self.value, self.weights = emulator.tensor(self.observed), emulator.tensor(field.weights[self.cells])

    @property
    def labels(self) -> list[str]:
        """The observed cells' names."""
        return np.array(self.emulator.fields[self.name].names(self.name), dtype=object)[self.cells].tolist()

    def average(self, key: str) -> float:
        """The weighted mean of the `value`, `sd` or `discrepancy`."""
        values = {"value": self.observed, "sd": self.sd, "discrepancy": self.discrepancy}[key]
        return float(np.average(values, weights=self.emulator.fields[self.name].weights[self.cells]))

    @cached_property
    def variance(self) -> Tensor:
        return self.emulator.tensor(self.sd**2 + self.discrepancy**2)

    @cached_property
    def typical(self) -> Tensor:
        """The scores' variances between runs."""
        x = self.emulator.typical_runs.x
        x = x[order_by_inputs(x, self.emulator.space)[:: 1 + len(x) // 64]]
        x = self.emulator.space.between(x, x[::-1])
        return self.emulator.reduced.moments(self.emulator.tensor(x))[1][:, self.scores].mean(dim=0)

    def of_cells(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The implausibility from the moments of the observed cells."""
        squares, weights = (mean - self.value).square_(), self.weights
        # An exact match is 0 even with no variance.
        total = (variance + self.variance).clamp_min_(torch.finfo(mean.dtype).tiny)
        return (squares.div_(total) @ (weights / weights.sum())).sqrt_()

    def __call__(self, mean: Tensor, variance: Tensor, cutoff: float, tolerance: float | None) -> Tensor:
        """From the moments of `emulator.reduced`. Always on the right side of the cutoff, and within any tolerance."""
        mean, variance = mean[:, self.scores], variance[:, self.scores]
        if self.forms is None or tolerance == 0:
            return self._exact(mean, variance)
        least, most = self.bounds(Bracket(mean, mean, variance, variance))
        rows = (~settled(least, most, cutoff, tolerance)).nonzero()[:, 0]
        return ((least + most) / 2).index_copy_(0, rows, self._exact(mean[rows], variance[rows]))

    def _exact(self, mean: Tensor, variance: Tensor) -> Tensor:
        rows = max(32, tile_size(mean.device, self.basis.row_bytes))
        tiles = zip(mean.split(rows), variance.split(rows), strict=True)
        return torch.cat([self.of_cells(*self.basis(*tile)) for tile in tiles])

    @cached_property
    def forms(self) -> Tensor | None:
        """For a linear basis: two sums over the cells as quadratic forms in the scores, at their typical variances.

        The first is the squared implausibility. The second weights each cell by the scores' share of its variance.
        """
        if not self.basis.linear:
            return None
        own = self.typical @ self.basis.squares
        total = own + self.basis.residual + self.variance
        errors = torch.cat([self.basis.loadings, (self.basis.centre - self.value)[None]])
        weighted = errors * (self.weights / self.weights.sum() / total)
        return torch.cat([weighted @ errors.T, (weighted * (own / total)) @ errors.T], dim=1)

    def bounds(self, scores: Bracket) -> tuple[Tensor, Tensor]:
        """The least and greatest implausibility, from brackets (rows, scores), at a cost that is not the cells'.

        The variances give bounds by Jensen's inequality and by a chord, and the means by the triangle inequality.
        """
        assert self.forms is not None
        typical, forms = self.typical, self.forms
        centre = torch.nn.functional.pad((scores.mean_low + scores.mean_high) / 2, (0, 1), value=1.0)
        whole, part = ((centre @ forms).view(len(centre), 2, len(forms)) * centre[:, None]).sum(dim=2).T
        low, high = (scores.variance_low / typical).amin(dim=1), (scores.variance_high / typical).amax(dim=1)
        lengths = forms.diagonal().sqrt()
        # The forms subtract large sums, where the exact value does not.
        slack = (scores.mean_high - scores.mean_low) @ lengths[:-1] / 2 + MARGIN * (centre.abs() @ lengths)
        slack /= low.clamp_max(1).sqrt()
        least = (whole / (1 + (high - 1) * part / whole)).sqrt()
        return (least - slack).clamp_min_(0), (whole + (1 / low - 1) * part).sqrt() + slack


def settled(least: Tensor, most: Tensor, cutoff: float, tolerance: float | None) -> Tensor:
    """Whether bounds lie on one side of the cutoff, and their middle within any tolerance. Never with a NaN."""
    return ((least > cutoff) | (most <= cutoff)) & (most - least <= (torch.inf if tolerance is None else 2 * tolerance))


@dataclass(frozen=True)
class Criterion:
    """The papers' criterion: a row passes unless its `nth` largest implausibility is above `cutoff`.

    Distances are from the interval between `low` and `high`, which for an observation is one point.
    Those, and `outputs`, which are columns of `emulator.reduced`, are for the scalars. The `fields` follow them.
    """

    observations: Observations
    outputs: list[int]
    low: Tensor
    high: Tensor
    variance: Tensor
    cutoff: float
    nth: int
    uses_emulator_variance: bool = True
    fields: tuple[FieldTerm, ...] = ()
    inflation: Tensor | None = None
    """For each scalar, a factor on the emulator's variance."""
    covariance: Tensor | None = None
    """Of the errors of the scalars and the observed cells, discrepancy included, unless those are independent."""

    @classmethod
    def implausibility(
        cls,
        emulator: Emulator,
        observations: Observations | Observed,
        cutoff: float,
        nth: int,
        covariance: Covariance | None = None,
    ) -> "Criterion":
        """A `covariance` takes the place of the observations' sds."""
        observations, outputs = _aligned(emulator, observations)
        check_rule(observations, cutoff, nth)
        scalars, matrix = len(outputs), None
        fields = tuple(FieldTerm(emulator, *item) for item in observations.fields.items())
        if covariance is not None:
            labels = [*observations.names[:scalars], *(label for term in fields for label in term.labels)]
            if not is_labelled(covariance) and (turned := [term.name for term in fields if not term.in_order]):
                raise DataError(
                    f"The observed {listing(turned)} has its cells in another order than the emulator, so the "
                    f"covariance needs names on its rows and columns, such as {labels[-1]!r}."
                )
            given = read_covariance(covariance, labels, "the observation covariance")
            own, *sds = np.split(np.sqrt(given.diagonal()), np.cumsum([scalars, *(len(t.cells) for t in fields)])[:-1])
            observations = replace(observations, sd=np.append(own, observations.sd[scalars:]))
            for term, sd in zip(fields, sds, strict=True):
                term.sd = sd
            discrepancy = np.concatenate([observations.discrepancy[:scalars], *(term.discrepancy for term in fields)])
            matrix = emulator.tensor(given + np.diag(discrepancy**2))
        value, variance = (emulator.tensor(values[:scalars]) for values in (observations.value, observations.variance))
        # A result shows the observations as they were used, which for a field is on the emulator's cells.
        used: dict[str, Any] = {
            key: np.append(getattr(observations, key)[:scalars], [term.average(key) for term in fields])
            for key in ("value", "sd", "discrepancy")
        }
        observations = replace(observations, **used)
        return cls(
            observations, outputs, value, value, variance, float(cutoff), int(nth), fields=fields, covariance=matrix
        )

    @classmethod
    def limits(cls, emulator: Emulator, observations: Observations | Observed) -> "Criterion":
        """The test of the mean. With no variance at all, the implausibility is 0 within limits, else infinite."""
        observations = as_limits(emulator, observations)
        outputs = emulator.reduced.positions(observations.names)
        lower, upper = emulator.tensor(observations.lower), emulator.tensor(observations.upper)
        variance = torch.zeros_like(lower)
        return cls(observations, outputs, lower, upper, variance, cutoff=1.0, nth=1, uses_emulator_variance=False)

    def each(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Every scalar observation's implausibility, from the observed outputs' moments (rows, observations)."""
        return implausibility_of(mean - mean.clamp(self.low, self.high), self._total(variance, slice(None)))

    def at(self, reduced: Emulator, x: Tensor, tolerance: float | None = 0.0) -> Tensor:
        """Every observation's implausibility. That of a field is only as exact as `tolerance` asks."""
        parts = []
        for rows in x.split(FIELD_ROWS) if self.fields else [x]:
            mean, variance = reduced.moments(rows)
            scalars = self.each(mean[:, self.outputs], variance[:, self.outputs])
            parts.append(
                torch.column_stack([scalars, *(f(mean, variance, self.cutoff, tolerance) for f in self.fields)])
            )
        return torch.cat(parts)

    def combined(self, each: Tensor) -> Tensor:
        """The `nth` largest. A row with a NaN is infinitely implausible."""
        return torch.where(each.isnan().any(dim=1), torch.inf, each.topk(self.nth, dim=1).values[:, -1])

    def bounds(self, observation: int, bracket: Bracket) -> tuple[Tensor, Tensor]:
        """The least and greatest implausibility that a bracket allows."""
        low, high = self.low[observation], self.high[observation]
        nearest = torch.maximum(bracket.mean_low - high, low - bracket.mean_high).clamp_min_(0)
        farthest = torch.maximum(bracket.mean_high - high, low - bracket.mean_low).clamp_min_(0)
        return (
            implausibility_of(nearest, self._total(bracket.variance_high, observation)),
            implausibility_of(farthest, self._total(bracket.variance_low, observation)),
        )

    def _total(self, emulator: Tensor, which: int | slice) -> Tensor:
        if not self.uses_emulator_variance:
            return self.variance[which]
        return self.variance[which] + (emulator if self.inflation is None else emulator * self.inflation[which])


def check_rule(observations: Observations, cutoff: float, nth: int) -> None:
    if not (isinstance(cutoff, Real) and 0 < float(cutoff) < math.inf):
        raise EmulatorError(f"The cutoff must be a number above 0, not {cutoff!r}.")
    check_count("nth", nth, 1, len(observations))
    if len(open_ended := np.array(observations.names)[np.isnan(observations.value)]):
        raise DataError(
            f"An implausibility needs a value and sd, or two finite limits, for {listing(open_ended)}. "
            "Open-ended limits serve only to test the mean."
        )


def _aligned(emulator: Emulator, observations: Observations | Observed) -> tuple[Observations, list[int]]:
    check_type("emulator", emulator, Emulator)
    observations = as_observations(observations).predicted([*emulator.outputs, *emulator.failures], emulator.fields)
    emulator.positions(observations.names, observations.units)
    for name in observations.names:
        if (name in emulator.fields) != (name in observations.fields):
            field = emulator.fields[name].grid if name in emulator.fields else observations.fields[name].value
            sides = ("emulated", "observed") if name in emulator.fields else ("observed", "emulated")
            raise DataError(f"{name!r} is {sides[0]} over ({listing(field.dims)}), but {sides[1]} as one number.")
    scalars = [name for name in observations.names if name not in emulator.fields]
    return observations, emulator.reduced.positions(scalars)


@dataclass(frozen=True, eq=False)
class _FieldTerms:
    """One observed field. `scores` is where its scores lie among the columns that the terms need."""

    term: FieldTerm
    scores: slice
    group: Tensor | None = None
    """(cells,): each one's superobservation."""
    weights: Tensor | None = None

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _count(self) -> int:
        return len(self.term.cells) if self.group is None else int(self.group.max()) + 1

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
            torch.addcmul(self.variance, variance, self.inflation).clamp_min_(TINY).rsqrt_() for variance in (low, high)
        )
        half = (self.value - mean).mul_(0.5)
        return (most + least).mul_(half), least.neg_().add_(most).mul_(half.abs_()).addcmul_(reach, most)


class Terms:
    """The observed values as one vector: each scalar, and then each observed cell of each field.

    If `pooled`, the terms of a large field are its superobservations. A list gives each field's groups and weights.
    """

    def __init__(self, emulator: Emulator, criterion: Criterion, pooled: bool | Sequence[tuple[Tensor, ...]]):
        self.emulator, self.reduced, self.criterion = emulator, emulator.reduced, criterion
        self.scalars = len(criterion.outputs)
        self.columns = [*criterion.outputs, *(i for term in criterion.fields for i in term.columns)]
        """Those of `emulator.reduced` that the terms need."""
        places = side_by_side({"": self.scalars} | {term.name: len(term.columns) for term in criterion.fields})
        if isinstance(pooled, bool):
            pooled = [_superobservations(term) if pooled else () for term in criterion.fields]
        self.fields = [
            _FieldTerms(term, places[term.name], *pool) for term, pool in zip(criterion.fields, pooled, strict=True)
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

    @cached_property
    def pools(self) -> tuple[Tensor, Tensor]:
        """For each of `cells`, its term and its weight there."""
        numbers = torch.arange(len(self), device=self.value.device)
        groups, weights = [numbers[: self.scalars]], [self.value.new_ones(self.scalars)]
        for cells in self.fields:
            own = numbers[self.slices[cells.term.name]]
            groups.append(own if cells.group is None else own[cells.group])
            weights.append(self.value.new_ones(len(own)) if cells.weights is None else cells.weights)
        return torch.cat(groups), torch.cat(weights)

    @property
    def labels(self) -> list[str]:
        """A name for each of `cells`."""
        return [*list(self.slices)[: self.scalars], *(label for cells in self.fields for label in cells.term.labels)]

    def of_cells(self, values: Tensor) -> Tensor:
        """From (..., `cells`) to (..., terms). Like its value, a term's emulator variance is its cells' mean."""
        scalars, *fields = values.split([self.scalars, *(len(cells.term.cells) for cells in self.fields)], dim=-1)
        return torch.cat([scalars, *map(_FieldTerms.pool, self.fields, fields)], dim=-1)

    def held_out(self, errors: HeldOutErrors) -> tuple[Tensor, Tensor, Tensor]:
        """(runs, terms): the true values, the held-out errors, and their predicted variances before any inflation."""
        true, error, sd = map(self.emulator.tensor, (errors.true[:, self.cells], *errors.at(self.cells)))
        return self.of_cells(true), self.of_cells(error), self.of_cells(sd**2)

    def of_runs(self, y: np.ndarray) -> Tensor:
        """(runs, terms), from an array that is laid out as the training runs' outputs are."""
        columns = np.array(self.emulator.training_data().layout.positions(self.emulator.outputs))
        return self.of_cells(self.emulator.tensor(y[:, columns[self.cells]]))

    def moments(self, mean: Tensor, variance: Tensor) -> Moments:
        """The terms' means and variances, from those of `columns`."""
        means, variances = zip(
            (mean[:, : self.scalars], variance[:, : self.scalars]),
            *(f.moments(mean, variance) for f in self.fields),
            strict=True,
        )
        return joined(means), joined(variances) * self.inflation

    def at(self, x: Tensor) -> Moments:
        """The terms' predicted means and variances at any number of rows."""

        def moments(rows: Tensor) -> Moments:
            mean, variance = self.reduced.moments(rows)
            return self.moments(mean[:, self.columns], variance[:, self.columns])

        # The outputs that are not observed take room too.
        size = max(64, CHUNK_BYTES // (self.row_bytes + 16 * len(self.reduced.specs)))
        mean, variance = gathered(map(moments, x.split(size)), len(x))
        return mean, variance

    def misfit(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Observed minus predicted, in standard deviations of the two together."""
        return standardised(self.value - mean, variance + self.variance)

    def shortcuts(self, columns: list[int]) -> list[Shortcut]:
        """The predictor's shortcuts for these columns, kept because subset simulation asks again at every level."""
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
