"""Implausibility, and the observations laid out as tensors against an emulator's outputs."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emulators.data.covariances import Covariance, is_labelled, read_covariance
from emulators.data.observations import Observations, Observed, as_observations
from emulators.emulator import Emulator, as_limits
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.matching.fields import FieldTerm
from emulators.models.base import Bracket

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
