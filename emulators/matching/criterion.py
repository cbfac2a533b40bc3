"""Implausibility, and the observations laid out as tensors against an emulator's outputs."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from emulators.data.observations import Observations
from emulators.data.table import Source
from emulators.emulator import Emulator
from emulators.errors import DataError, EmulatorError, check_count
from emulators.models.base import Bracket


def implausibility_of(distance: Tensor, variance: Tensor) -> Tensor:
    """Equation 3 of McNeall et al. An exact match is 0 even with no variance. NaN stays NaN."""
    return torch.where(distance == 0, variance.clamp_max(0), distance.abs() * variance.rsqrt())


@dataclass(frozen=True)
class Criterion:
    """A row passes unless its `nth` largest implausibility is above `cutoff`."""

    observations: Observations
    outputs: list[int]
    value: Tensor
    variance: Tensor
    cutoff: float
    nth: int
    uses_emulator_variance: bool = True

    @classmethod
    def implausibility(
        cls, emulator: Emulator, observations: Observations | Source, cutoff: float, nth: int
    ) -> "Criterion":
        observations, outputs = _aligned(emulator, observations)
        if not (isinstance(cutoff, Real) and 0 < float(cutoff) < math.inf):
            raise EmulatorError(f"The cutoff must be a number above 0, not {cutoff!r}.")
        value, variance = emulator.tensor(observations.value), emulator.tensor(observations.variance)
        return cls(observations, outputs, value, variance, float(cutoff), check_count("nth", nth, 1, len(outputs)))

    @classmethod
    def limits(cls, emulator: Emulator, observations: Observations | Source) -> "Criterion":
        """The mean is within its limits when it is at most one half-width from their midpoint."""
        observations, outputs = _aligned(emulator, observations)
        lower, upper = emulator.tensor(observations.lower), emulator.tensor(observations.upper)
        # The limits themselves pass, whichever way the midpoint rounds.
        return cls(observations, outputs, (lower + upper) / 2, ((upper - lower) / 2) ** 2, 1 + 1e-14, 1, False)

    def each(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Every observation's implausibility, from the observed outputs' moments (rows, observations)."""
        return implausibility_of(mean - self.value, self._total(variance, self.variance))

    def combined(self, each: Tensor) -> Tensor:
        """The `nth` largest. A row with a NaN is infinitely implausible."""
        return torch.where(each.isnan().any(dim=1), torch.inf, each.topk(self.nth, dim=1).values[:, -1])

    def bounds(self, observation: int, bracket: Bracket) -> tuple[Tensor, Tensor]:
        """The least and greatest implausibility that a bracket allows."""
        value, variance = self.value[observation], self.variance[observation]
        below, above = bracket.mean_low - value, value - bracket.mean_high
        nearest, farthest = torch.maximum(below, above).clamp_min_(0), torch.minimum(below, above)
        return (
            implausibility_of(nearest, self._total(bracket.variance_high, variance)),
            implausibility_of(farthest, self._total(bracket.variance_low, variance)),
        )

    def _total(self, emulator: Tensor, others: Tensor) -> Tensor:
        return emulator + others if self.uses_emulator_variance else others


def _aligned(emulator: Emulator, observations: Observations | Source) -> tuple[Observations, list[int]]:
    if not isinstance(observations, Observations):
        observations = Observations.read(observations)
    outputs = emulator.positions(observations.names)
    for output, units in zip(outputs, observations.units, strict=True):
        spec = emulator.specs[output]
        if units and spec.units and units.replace(" ", "") != spec.units.replace(" ", ""):
            raise DataError(
                f"{spec.name!r} is observed in {units!r} but emulated in {spec.units!r}. Convert the observation, "
                "or spell its units the same way."
            )
    return observations, outputs
