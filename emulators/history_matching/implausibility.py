"""Implausibility of scalars and fields, and the observations laid out against an emulator's outputs.

At the true parameters each cell's squared error averages 1, so their weighted mean does too, whatever their
correlation. More cells, or a finer grid, add no evidence.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.data.alignment import aligned
from emulators.data.folds import order_by_inputs
from emulators.data.observations import Observations, Observed, ObservedField, as_observations
from emulators.data.uncertainties import Covariance, is_labelled, read_covariance
from emulators.emulator import Emulator, as_limits
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.models.base import Bracket
from emulators.models.principal_components import Expanded

MARGIN = 1e-7


class FieldTerm:
    """One observed field, on the cells that it shares with the emulator."""

    def __init__(self, emulator: Emulator, name: str, observed: ObservedField):
        assert isinstance(emulator.predictor, Expanded)
        field, what = emulator.fields[name], f"The observed {name!r}"
        value, sd, discrepancy = (
            aligned(one, field.grid, what, "the emulator").to_numpy().ravel()[field.cells] for one in observed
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
        x = self.emulator.training_data().x
        x = x[order_by_inputs(x, self.emulator.inputs)[:: 1 + len(x) // 64]]
        return self.emulator.reduced.moments(self.emulator.tensor((x + x[::-1]) / 2))[1][:, self.scores].mean(dim=0)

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


FIELD_ROWS = 16_384
"""All the scores of a whole chunk of candidates would crowd the memory, so fields take this many rows at once."""


def implausibility_of(distance: Tensor, variance: Tensor) -> Tensor:
    """Equation 3 of McNeall et al. An exact match is 0 even with no variance. NaN stays NaN."""
    return torch.where(distance == 0, variance.clamp_max(0), distance.abs() * variance.rsqrt())


@dataclass(frozen=True)
class Criterion:
    """A row passes unless its `nth` largest implausibility is above `cutoff`.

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
        value, variance = (emulator.tensor(one[:scalars]) for one in (observations.value, observations.variance))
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
        """With no variance at all, the implausibility is 0 within the limits and infinite outside."""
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
