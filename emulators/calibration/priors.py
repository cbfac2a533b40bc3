"""The prior, in coordinates in which each calibrated parameter runs from 0 to 1."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from emulators.calibration.marginals import WIDEST
from emulators.calibration.mcmc import CHAINS, Sampler
from emulators.core.types import Floats
from emulators.data.names import Names, by_name, select
from emulators.data.space import Space
from emulators.data.uncertainties import Covariance, read_covariance
from emulators.errors import EmulatorError, check_number

USUAL_SD = 0.4
"""As a share of the range."""
UNIFORM_PRECISION = 12


class Prior:
    """A truncated Gaussian prior, cut off at the bounds. On a log scale it is Gaussian in the logarithm.

    `space` has the calibrated parameters. `held` has the value of each other one of `whole`.
    """

    def __init__(
        self,
        whole: Space,
        device: torch.device,
        inputs: Names | None = None,
        fixed: Mapping[str, float] | None = None,
        mean: Mapping[str, float] | None = None,
        sd: Mapping[str, float] | None = None,
        covariance: Covariance | None = None,
    ):
        if whole.constraints or any(parameter.distribution for parameter in whole):
            raise EmulatorError("A calibration cannot use distributions or constraints.")
        self.held = _held(whole, inputs, fixed)
        if len(self.held) == len(whole):
            raise EmulatorError("No parameter is left to calibrate. Switches, and those with no range, are held.")
        self.whole, self.space = whole, whole.select(name for name in whole.names if name not in self.held)
        names = self.space.names
        self.logs = np.array([parameter.scale == "log" for parameter in self.space])
        self.start = self._straight(self.space.lower)
        self.width = self._straight(self.space.upper) - self.start

        inside = (self.space.lower <= self.space.defaults) & (self.space.defaults <= self.space.upper)
        centre = np.where(inside, self.space.defaults, self.physical(np.full(len(names), 0.5)))
        for name, value in by_name(mean, names, "calibrated parameter").items():
            check_number(f"The prior mean of {name!r}", value, whole[name].lower, whole[name].upper)
            centre[names.index(name)] = value
        self.mean = self.unit(centre)

        slope = self.slope(self.mean)
        if covariance is None:
            self.sd = np.full(len(names), USUAL_SD)
            for name, value in by_name(sd, names, "calibrated parameter").items():
                check_number(f"The prior sd of {name!r}", value, 0, math.inf)
                if value == 0:
                    raise EmulatorError(f"The prior sd of {name!r} is 0. To hold a parameter, name it in fixed.")
                self.sd[names.index(name)] = value / slope[names.index(name)]
            self.precision = np.diag(self.sd**-2.0)
        elif sd is None:
            matrix = read_covariance(covariance, names, "the prior covariance") / slope / slope[:, None]
            self.sd, self.precision = np.sqrt(matrix.diagonal()), np.linalg.inv(matrix)
        else:
            raise EmulatorError("Give the prior's sd or its covariance, not both.")
        self.floor = self.precision + np.diag(np.where(np.isinf(self.sd), UNIFORM_PRECISION, 0))
        """The least that is known: the precision, with that of the uniform where the prior is flat."""

        self.device = device
        self._mean, self._precision, self._start, self._width = map(
            self.tensor, (self.mean, self.precision, self.start, self.width)
        )
        self._logs = torch.tensor(self.logs, device=device)
        self._held = self.tensor(np.array(list(self.held.values()), dtype=float))
        self._order = [[*names, *self.held].index(name) for name in whole.names]

    def tensor(self, values: Floats) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float64, device=self.device)

    def cost(self, unit: Tensor) -> Tensor:
        """The second term of equation 2 of Raoult et al."""
        departure = unit - self._mean
        return ((departure @ self._precision) * departure).sum(dim=-1) / 2

    def complete(self, unit: Tensor) -> Tensor:
        """From (..., calibrated) to every parameter in its own units. Gradients flow."""
        straight = self._start + unit * self._width
        x = torch.where(self._logs, torch.where(self._logs, straight, 0).exp(), straight)
        return torch.cat([x, self._held.expand(*x.shape[:-1], -1)], dim=-1)[..., self._order]

    def physical(self, unit: Floats) -> Floats:
        """From (..., calibrated) to the same in their own units."""
        straight = self.start + unit * self.width
        return np.exp(straight, out=straight, where=self.logs).clip(self.space.lower, self.space.upper)

    def unit(self, x: Floats) -> Floats:
        """The inverse of `physical`."""
        return (self._straight(x) - self.start) / self.width

    def sample(self, count: int, seed: int) -> Floats:
        """(count, calibrated), in the unit cube. Independent parameters make a Latin hypercube."""
        if np.count_nonzero(self.precision - np.diag(self.precision.diagonal())):
            walk = Sampler(self.cost, 1, len(self.mean), self.device, seed, CHAINS).anneal().sample()
            return np.resize(walk.points.flatten(0, 2).cpu().numpy(), (count, len(self.mean)))
        levels = stats.qmc.LatinHypercube(len(self.mean), rng=seed).random(count)
        sd = np.minimum(self.sd, WIDEST)
        low, high = special.ndtr(-self.mean / sd), special.ndtr((1 - self.mean) / sd)
        return (self.mean + sd * special.ndtri(low + levels * (high - low))).clip(0, 1)

    def slope(self, unit: Floats) -> Floats:
        """The derivative of `physical`."""
        return self.width * np.where(self.logs, self.physical(unit), 1)

    def _straight(self, x: Floats) -> Floats:
        return np.log(x, out=x.copy(), where=self.logs)


def _held(space: Space, inputs: Names | None, fixed: Mapping[str, float] | None) -> dict[str, float]:
    given = by_name(fixed, space.names, "parameter")
    for name, value in given.items():
        check_number(f"The fixed value of {name!r}", value, space[name].lower, space[name].upper)
    chosen = space.names if inputs is None else select(inputs, space.names, "parameter")
    held = {}
    for parameter in space:
        name, switch = parameter.name, parameter.scale == "switch"
        if name in given or parameter.lower == parameter.upper:
            value = given.get(name, parameter.lower)
            held[name] = float(round(value) if switch else value)
        elif name not in chosen or switch:
            if parameter.default is None:
                why = "is a switch, which has no gradient" if name in chosen else "is not among the inputs"
                raise EmulatorError(f"{name!r} {why}, and has no default to be held at. Give its value in fixed.")
            held[name] = parameter.default
    return held
