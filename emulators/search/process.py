"""Small Gaussian processes that are refitted for every proposal, from the mathematics of `models.gp`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.data.table import Floats
from emulators.models.gp.algebra import JITTER, trend_basis
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.likelihood import restricted_likelihood
from emulators.models.gp.newton import Newton
from emulators.models.gp.predictor import GPPredictor

NUGGET_SD = 4.0


class Prior(NamedTuple):
    """Of the logarithms. Simulators are mostly free of noise, and the last digits of an optimum need a small nugget."""

    length_sd: float
    nugget_mean: float
    most_steps: int
    """A looser prior takes more Newton steps."""
    enough: float
    """A gain in log probability too small to change a proposal."""


FIRM, LOOSE = Prior(1.0, -12.0, 10, 0.3), Prior(2.0, -16.0, 15, 0.1)
"""Outputs vary gently, and their errors add up in the loss. A loss itself has steep walls around flat valleys."""


@dataclass(frozen=True, eq=False)
class Process:
    """One GP for each column of `y`, whose values are standardised."""

    kernel: str
    x: Tensor
    y: Tensor
    origin: Floats
    logs: Tensor
    """(columns, inputs + 1): the log length scales, and the log nugget."""
    amplitude: Tensor
    centre: Floats
    scale: Floats
    surprise: Floats
    """Minus the log probability of each column, in its own units."""

    @cached_property
    def _predictor(self) -> GPPredictor:
        relevance, nugget = (-self.logs[:, :-1]).exp(), self.logs[:, -1].exp()
        return GPPredictor(self.kernel, "constant", self.x, self.y, relevance, nugget, self.amplitude)

    @cached_property
    def _noise(self) -> Floats:
        return (self.amplitude * (self._predictor.nugget + JITTER)).numpy()

    @property
    def lengths(self) -> Floats:
        return self.logs[:, :-1].exp().numpy()

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation, without noise, each (points, columns)."""
        mean, variance = (one.numpy() for one in self._predictor.forward(torch.from_numpy(points - self.origin)))
        return self.centre + self.scale * mean, self.scale * np.sqrt((variance - self._noise).clip(min=1e-20))

    def column(self, i: int) -> "Process":
        names = ("y", "logs", "amplitude", "centre", "scale", "surprise")
        return replace(self, **{name: getattr(self, name)[i : i + 1] for name in names})

    def believing(self, points: Floats) -> "Process":
        """As if these points had given the predicted values (Ginsbourger et al. 2010). Only the variance changes."""
        if not len(points):
            return self
        x = torch.from_numpy(points - self.origin)
        return replace(self, x=torch.cat([self.x, x]), y=torch.cat([self.y, self._predictor.mean(x).T], dim=1))


def fit_process(points: Floats, values: Floats, kernel: str, prior: Prior = FIRM) -> Process:
    """Maximum a posteriori, with length scales whose prior follows the spread of the points."""
    origin, centre, spread = points.mean(axis=0), values.mean(axis=0), values.std(axis=0)
    scale = np.where(spread > 1e-13 * np.abs(centre), spread, 0)
    x = torch.from_numpy(points - origin)
    y = torch.from_numpy(np.ascontiguousarray(((values - centre) / np.where(scale > 0, scale, np.inf)).T))
    columns, inputs = len(y), points.shape[1]
    reach = math.log(max(1e-9, 2 * math.sqrt(points.var(axis=0).sum())))
    mean = x.new_tensor([reach] * inputs + [prior.nugget_mean])
    sd = x.new_tensor([prior.length_sd] * inputs + [NUGGET_SD])
    basis = trend_basis(x, ~y.isnan(), "constant")

    start = x.new_tensor([reach - 0.5] * inputs + [-8.0]).repeat(columns, 1)
    newton = Newton(start, torch.from_numpy(scale > 0))
    amplitude = x.new_zeros(columns)
    for _ in range(prior.most_steps):
        if not len(rows := newton.active.nonzero()[:, 0]):
            break
        trial, before = newton.trial[rows], newton.loss[rows]
        found = restricted_likelihood(
            KERNELS[kernel], x, y[rows], basis[rows], (-trial[:, :-1]).exp(), trial[:, -1].exp()
        )
        offset = (trial - mean) / sd
        loss = found.loss + offset.square().sum(dim=1) / 2
        better = newton.update(rows, loss, found.gradient + offset / sd, found.curvature + torch.diag(sd**-2))
        amplitude[rows] = torch.where(better, found.amplitude, amplitude[rows])
        newton.active[rows] &= ~better | (before - loss > prior.enough)
    surprise = newton.loss.numpy() + (len(x) - 1) * np.log(np.where(scale > 0, scale, 1))
    return Process(kernel, x, y, origin, newton.best, amplitude, centre, scale, surprise)
