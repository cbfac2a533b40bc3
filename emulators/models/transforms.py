"""Output transforms, and the mean and variance that a Gaussian has once a transform is undone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.errors import DataError, check_choice
from emulators.models.base import Moments


def _lognormal(mean: Tensor, variance: Tensor) -> Moments:
    physical = torch.exp(mean + variance / 2)
    return physical, physical**2 * torch.expm1(variance)


def _squared_normal(mean: Tensor, variance: Tensor) -> Moments:
    square = mean.clamp_min(0) ** 2
    return square + variance, (4 * square + 2 * variance) * variance


@cache
def hermite_rule() -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a mean over a standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(48)
    return nodes, weights / weights.sum()


def _logit_normal(mean: Tensor, variance: Tensor) -> Moments:
    nodes, weights = (mean.new_tensor(part) for part in hermite_rule())
    values = torch.sigmoid(mean[..., None] + variance.clamp_min(1e-300).sqrt()[..., None] * nodes)
    physical = values @ weights
    return physical, (values - physical[..., None]) ** 2 @ weights


class Transform(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    undo: Callable[[Tensor, Tensor], Moments]
    domain: str
    monotone: bool
    """Whether both physical moments rise with both latent ones, so that bounds carry over."""


TRANSFORMS = {
    "log": Transform(torch.log, _lognormal, "above its lower bound (0 unless given)", True),
    "sqrt": Transform(torch.sqrt, _squared_normal, "at or above its lower bound (0 unless given)", True),
    "logit": Transform(torch.logit, _logit_normal, "strictly between its bounds", False),
}


@dataclass(frozen=True)
class Output:
    """One output. Its predicted mean never leaves its bounds, and a transform is measured from them."""

    name: str
    units: str = ""
    transform: str | None = None
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        if self.transform is not None:
            check_choice("transform", self.transform, TRANSFORMS)
        low, high = self.bounds
        if not low < high:
            raise DataError(f"The lower bound of {self.name!r} must be below its upper bound.")
        if self.transform == "logit" and not math.isfinite(high - low):
            raise DataError(f"The logit transform of {self.name!r} needs both bounds.")

    @property
    def bounds(self) -> tuple[float, float]:
        return -math.inf if self.lower is None else self.lower, math.inf if self.upper is None else self.upper

    @property
    def frame(self) -> tuple[float, float]:
        """The origin and unit in which the transform sees the output."""
        low, high = self.bounds
        origin = low if self.transform and math.isfinite(low) else 0.0
        return origin, high - low if self.transform == "logit" else 1.0

    def to_latent(self, values: Tensor) -> Tensor:
        if self.transform is None:
            return values
        origin, unit = self.frame
        transform = TRANSFORMS[self.transform]
        latent = transform.apply((values - origin) / unit)
        if len(bad := values[values.isfinite() & ~latent.isfinite()]):
            raise DataError(
                f"The {self.transform} transform needs {self.name!r} {transform.domain}, but a run gives {bad[0]:g}."
            )
        return latent
