"""The prior, in coordinates in which each calibrated parameter runs from 0 to 1."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from emulators.calibration.marginals import WIDEST
from emulators.calibration.mcmc import CHAINS, Sampler
from emulators.core.types import Floats
from emulators.data.distributions import negative_log_density, truncated_quantiles
from emulators.data.names import Names, by_name, select
from emulators.data.space import Space
from emulators.data.uncertainties import Covariance, read_covariance
from emulators.design.allowed_region import AllowedRegion
from emulators.errors import EmulatorError, check_number

USUAL_SD = 0.4
"""As a share of the range."""
UNIFORM_PRECISION = 12
LEVELS = (np.arange(10_000) + 0.5) / 10_000
"""The quantiles from which a distribution's mean and sd are found."""


class Prior:
    """The prior, cut off at the bounds and the constraints.

    A parameter has its distribution, unless it has none or is given a `mean`, `sd` or `covariance`. It is then
    Gaussian, in the logarithm if its scale is that. `mean` is a point that the constraints allow.

    `space` has the calibrated parameters. `held` has the value of each other one of `whole`.
    """

    def __init__(
        self,
        whole: Space,
        device: torch.device,
        inputs: Names | None = None,
        fixed: Mapping[str, float | str] | None = None,
        mean: Mapping[str, float] | None = None,
        sd: Mapping[str, float] | None = None,
        covariance: Covariance | None = None,
    ):
        self.held = _held(whole, inputs, fixed)
        conditional = whole.held_at(self.held)
        self.held |= conditional.narrowed().held
        if len(self.held) == len(whole):
            raise EmulatorError("No parameter is left to calibrate. Switches, and those with no range, are held.")
        names = [name for name in whole.names if name not in self.held]
        means, sds = (by_name(given, names, "calibrated parameter") for given in (mean, sd))
        shaped = [name for name in names if covariance is None and name not in means | sds]
        calibrated = whole.held_at(self.held).select(names)
        parameters = (
            own.within_support() if own.name in shaped else replace(own, distribution="") for own in calibrated
        )
        self.whole, self.space = whole, Space(parameters, calibrated.constraints)
        self.device, self.region = device, AllowedRegion(self.space, device)
        self._shaped = {i: own.distribution for i, own in enumerate(self.space) if not own.is_uniform}
        self.logs = np.array([parameter.scale == "log" for parameter in self.space])
        self.start = self._straight(self.space.lower)
        self.width = self._straight(self.space.upper) - self.start

        inside = (self.space.lower <= self.space.defaults) & (self.space.defaults <= self.space.upper)
        centre = np.where(inside, self.space.defaults, self._scaled(np.full(len(names), 0.5)))
        usual_sd = np.full(len(names), USUAL_SD)
        for i, own in enumerate(calibrated):
            if not own.is_uniform:
                draws = np.tile(centre, (len(LEVELS), 1))
                draws[:, i] = truncated_quantiles(own.distribution, own.lower, own.upper, LEVELS)
                centre[i], usual_sd[i] = draws[:, i].mean(), self.unit(draws)[:, i].std()
            elif own.distribution and own.name not in means:
                usual_sd[i] = math.inf
        for name, value in means.items():
            check_number(f"The prior mean of {name!r}", value, whole[name].lower, whole[name].upper)
            centre[names.index(name)] = value
        self.mean = self.unit(centre)

        slope = self.slope(self.mean)
        if covariance is None:
            self.sd = usual_sd
            for name, value in sds.items():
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

        self.precision[list(self._shaped)] = 0
        self._mean, self._precision, self._start, self._width = map(
            self.tensor, (self.mean, self.precision, self.start, self.width)
        )
        self.mean = self.mean.copy()
        self.mean[self.region.unused] = 0.5
        if not self.region.allowed(self.tensor(self.mean)[None]):
            self.mean = self.region.centred(self.tensor(self.mean)).cpu().numpy()
        self._allowed_point = self.tensor(self.mean)
        self._logs = torch.tensor(self.logs, device=device)
        self._held = self.tensor(np.array(list(self.held.values()), dtype=float))
        self._order = [[*names, *self.held].index(name) for name in whole.names]

    def tensor(self, values: Floats) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=torch.float64, device=self.device)

    def cost(self, unit: Tensor) -> Tensor:
        """The second term of equation 2 of Raoult et al., with any other distributions. Infinite where not allowed."""
        x = self._calibrated(unit) if self._shaped or self.region.solved else unit
        departure = unit - self._mean
        for column in self.region.unused:
            departure[..., column] = (x[..., column] - self._start[column]) / self._width[column] - self._mean[column]
        cost = ((departure @ self._precision) * departure).sum(dim=-1) / 2
        for column, distribution in self._shaped.items():
            cost = cost + negative_log_density(distribution, x[..., column])
            if self.logs[column]:  # The density of the logarithm is that of the value, times the value.
                cost = cost - unit[..., column] * self._width[column]
        return torch.where(self.allows(unit), cost, torch.inf) if self.space.constraints else cost

    def complete(self, unit: Tensor) -> Tensor:
        """From (..., calibrated) to every parameter in its own units. Gradients flow.

        The mean stands in for a point that is not allowed, so that no model is ever run there.
        """
        if self.space.constraints:
            unit = torch.where(self.allows(unit)[..., None], unit, self._allowed_point)
        x = self._calibrated(unit)
        return torch.cat([x, self._held.expand(*x.shape[:-1], -1)], dim=-1)[..., self._order]

    def _calibrated(self, unit: Tensor) -> Tensor:
        straight = self._start + unit * self._width
        x = torch.where(self._logs, torch.where(self._logs, straight, 0).exp(), straight)
        for equation in self.region.solved:
            x = x.select_scatter(equation(x), -1, equation.column)
        return x

    def allows(self, unit: Tensor) -> Tensor:
        """Which points (..., calibrated) meet the constraints."""
        return self.region.allowed(unit.detach().reshape(-1, unit.shape[-1])).view(unit.shape[:-1])

    def retracted(self, unit: Floats) -> Floats:
        """With a point on the edge of the allowed region in place of each that is beyond it."""
        return self.region.retracted(self.tensor(unit)).cpu().numpy() if self.space.constraints else unit

    def filled(self, unit: Floats) -> Floats:
        """Uniform points of the allowed region, from uniform points (points, calibrated) of the cube."""
        return self.region.filled(self.tensor(unit)).cpu().numpy()

    def physical(self, unit: Floats) -> Floats:
        """From (..., calibrated) to the same in their own units."""
        x = self._calibrated(self.tensor(unit)).cpu().numpy() if self.region.solved else self._scaled(unit)
        return x.clip(self.space.lower, self.space.upper)

    def resolved(self, unit: Floats) -> Floats:
        """With its true coordinate for each parameter that an equation gives."""
        return self.unit(self.physical(unit)) if self.region.solved else unit

    def unit(self, x: Floats) -> Floats:
        """The inverse of `physical`."""
        return (self._straight(x) - self.start) / self.width

    def sample(self, count: int, seed: int) -> Floats:
        """(count, calibrated), in the unit cube. Independent parameters make a Latin hypercube."""
        if self.space.constraints or np.count_nonzero(self.precision - np.diag(self.precision.diagonal())):
            walk = (
                Sampler(self.cost, 1, len(self.mean), self.device, seed, CHAINS, self.region.filled).anneal().sample()
            )
            return np.resize(walk.points.flatten(0, 2).cpu().numpy(), (count, len(self.mean)))
        levels = stats.qmc.LatinHypercube(len(self.mean), rng=seed).random(count)
        sd = np.minimum(self.sd, WIDEST)
        low, high = special.ndtr(-self.mean / sd), special.ndtr((1 - self.mean) / sd)
        unit = (self.mean + sd * special.ndtri(low + levels * (high - low))).clip(0, 1)
        x, shaped = self._scaled(unit), list(self._shaped)
        for i, distribution in self._shaped.items():
            x[:, i] = truncated_quantiles(distribution, self.space.lower[i], self.space.upper[i], levels[:, i])
        unit[:, shaped] = self.unit(x)[:, shaped]
        return unit

    def slope(self, unit: Floats) -> Floats:
        """The derivative of each parameter in its own coordinate."""
        return self.width * np.where(self.logs, self._scaled(unit), 1)

    def jacobian(self, unit: Floats) -> Floats:
        """(..., parameters, coordinates): the derivative of `physical`."""
        jacobian = self.slope(unit)[..., None] * np.eye(len(self.space))
        for equation in self.region.solved:
            jacobian[..., equation.column, :] = equation.weights.cpu().numpy() @ jacobian
        return jacobian

    def _scaled(self, unit: Floats) -> Floats:
        straight = self.start + unit * self.width
        return np.exp(straight, out=straight, where=self.logs).clip(self.space.lower, self.space.upper)

    def _straight(self, x: Floats) -> Floats:
        return np.log(x, out=x.copy(), where=self.logs)


def _held(space: Space, inputs: Names | None, fixed: Mapping[str, float | str] | None) -> dict[str, float]:
    given = {name: space[name].number(value) for name, value in by_name(fixed, space.names, "parameter").items()}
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
                kind = "has categories, which have" if parameter.categories else "is a switch, which has"
                why = f"{kind} no gradient" if name in chosen else "is not among the inputs"
                raise EmulatorError(f"{name!r} {why}, and has no default to be held at. Give its value in fixed.")
            held[name] = parameter.default
    return held
