"""Implausibility, and the observations laid out as tensors against an emulator's outputs."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from emulators.data.observations import Observations
from emulators.data.table import Source
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_count, check_type, listing
from emulators.models.base import Bracket


def implausibility_of(distance: Tensor, variance: Tensor) -> Tensor:
    """Equation 3 of McNeall et al. An exact match is 0 even with no variance. NaN stays NaN."""
    return torch.where(distance == 0, variance.clamp_max(0), distance.abs() * variance.rsqrt())


@dataclass(frozen=True)
class Criterion:
    """A row passes unless its `nth` largest implausibility is above `cutoff`.

    Distances are from the interval between `low` and `high`, which for an observation is one point.
    """

    observations: Observations
    outputs: list[int]
    low: Tensor
    high: Tensor
    variance: Tensor
    cutoff: float
    nth: int
    uses_emulator_variance: bool = True

    @classmethod
    def implausibility(
        cls, emulator: Emulator, observations: Observations | Source, cutoff: float, nth: int
    ) -> "Criterion":
        observations, outputs = _aligned(emulator, observations)
        check_rule(observations, cutoff, nth)
        value, variance = emulator.tensor(observations.value), emulator.tensor(observations.variance)
        return cls(observations, outputs, value, value, variance, float(cutoff), int(nth))

    @classmethod
    def limits(cls, emulator: Emulator, observations: Observations | Source) -> "Criterion":
        """With no variance at all, the implausibility is 0 within the limits and infinite outside."""
        observations, outputs = _aligned(emulator, observations)
        lower, upper = emulator.tensor(observations.lower), emulator.tensor(observations.upper)
        return cls(observations, outputs, lower, upper, torch.zeros_like(lower), 1.0, 1, False)

    def each(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Every observation's implausibility, from the observed outputs' moments (rows, observations)."""
        return implausibility_of(mean - mean.clamp(self.low, self.high), self._total(variance, self.variance))

    def combined(self, each: Tensor) -> Tensor:
        """The `nth` largest. A row with a NaN is infinitely implausible."""
        return torch.where(each.isnan().any(dim=1), torch.inf, each.topk(self.nth, dim=1).values[:, -1])

    def bounds(self, observation: int, bracket: Bracket) -> tuple[Tensor, Tensor]:
        """The least and greatest implausibility that a bracket allows."""
        low, high, variance = self.low[observation], self.high[observation], self.variance[observation]
        nearest = torch.maximum(bracket.mean_low - high, low - bracket.mean_high).clamp_min_(0)
        farthest = torch.maximum(bracket.mean_high - high, low - bracket.mean_low).clamp_min_(0)
        return (
            implausibility_of(nearest, self._total(bracket.variance_high, variance)),
            implausibility_of(farthest, self._total(bracket.variance_low, variance)),
        )

    def _total(self, emulator: Tensor, others: Tensor) -> Tensor:
        return emulator + others if self.uses_emulator_variance else others


def check_rule(observations: Observations, cutoff: float, nth: int) -> None:
    if not (isinstance(cutoff, Real) and 0 < float(cutoff) < math.inf):
        raise EmulatorError(f"The cutoff must be a number above 0, not {cutoff!r}.")
    check_count("nth", nth, 1, len(observations))
    if len(open_ended := np.array(observations.names)[np.isnan(observations.value)]):
        raise DataError(
            f"An implausibility needs a value and sd, or two finite limits, for {listing(open_ended)}. "
            "Open-ended limits serve only to test the mean."
        )


def _aligned(emulator: Emulator, observations: Observations | Source) -> tuple[Observations, list[int]]:
    check_type("emulator", emulator, Emulator)
    if not isinstance(observations, Observations):
        observations = Observations.read(observations)
    return observations, emulator.positions(observations.names, observations.units)
