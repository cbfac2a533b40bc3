"""The part of a space's box that its constraints allow, in the plain coordinates that a search needs."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from emulators.core.types import Floats
from emulators.data.distributions import truncated_quantiles
from emulators.data.space import Parameter, Space
from emulators.design.cube_map import CubeMap
from emulators.design.unit_cube import Placer
from emulators.errors import DataError

CENTRE_DRAWS = 1024
SECTIONS, REFINEMENTS = 32, 5
"""Of the search for the region's edge along a line."""


class AllowedRegion(CubeMap):
    """The allowed points of a unit cube in which each parameter is even on its own scale, whatever its distribution."""

    def __init__(self, space: Space, device: torch.device):
        super().__init__(Space((replace(own, distribution="") for own in space), space.constraints), device)
        self.simplices, self._placer = [], Placer(self.space, device)
        self.unused = [equation.column for equation in self.solved]
        """The coordinates that have no effect, as equations give those parameters."""
        tied = {name for part in space.constrained_parts() for name in part.free}
        self._moved = torch.tensor([name in tied for name in space.names], device=device)
        self._moved[self.unused] = False

    def filled(self, unit: Tensor) -> Tensor:
        """Uniform points of the region, from uniform points of the cube."""
        if not self.space.constraints:
            return unit
        return torch.where(self._moved, self.inverse(self._placer(unit.clone())), unit)

    @cached_property
    def centre(self) -> Tensor:
        """The centroid, or where that is not allowed, the nearest of some points that are."""
        unit = torch.rand(CENTRE_DRAWS, len(self.space), generator=torch.Generator().manual_seed(0)).to(self.start)
        points = torch.where(self._moved, self.filled(unit), 0.5)
        points = torch.cat([points.mean(dim=0, keepdim=True), points])
        return points[torch.where(self.allowed(points), (points - points[0]).norm(dim=1), torch.inf).argmin()]

    def centred(self, unit: Tensor) -> Tensor:
        """With every constrained parameter at the centre."""
        return torch.where(self._moved, self.centre, unit)

    def retracted(self, unit: Tensor) -> Tensor:
        """Radial retraction: each point (..., parameters) moves towards the centre until it is allowed."""
        if not self.space.constraints:
            return unit
        points = unit.reshape(-1, unit.shape[-1]).clone()
        outside = ~self.allowed(points)
        start = self.centred(points[outside])
        step, marks = points[outside] - start, torch.arange(SECTIONS).to(unit)
        for _ in range(REFINEMENTS if len(start) else 0):
            step = step / SECTIONS
            trials = start[:, None] + marks[:, None] * step[:, None]
            farthest = (self.allowed(trials.flatten(0, 1)).view(-1, SECTIONS) * marks).argmax(dim=1)
            start = trials[range(len(trials)), farthest]
        points[outside] = start
        return points.view(unit.shape)

    def margins(self, unit: Floats) -> Floats:
        """How far one point is inside each inequality, and the bounds of each parameter that an equation gives."""
        x = self._unbounded(torch.tensor(unit[None], device=self.start.device))[0].cpu().numpy()
        solved = (x - self.space.lower)[self.unused] / (self.space.upper - self.space.lower)[self.unused]
        return np.array([*self.space.margins(x), *solved, *(1 - solved)])


def standard_point(space: Space, defaults: Floats | None = None) -> Floats:
    """Each parameter at its default, or else its median; moved to where the constraints hold, if they do not there.

    `defaults` has NaN for a parameter with none. Those that it gives stay, unless they leave no allowed point.
    """
    defaults = np.full(len(space), np.nan) if defaults is None else defaults
    given = {name: value for name, value in zip(space.names, defaults, strict=True) if not np.isnan(value)}
    values = {own.name: _median(own) for own in space} | given | space.held
    for part in space.constrained_parts():
        if not part.allows([values[name] for name in part.names]):
            try:
                centre = _centre(part.held_at({name: given[name] for name in part.free if name in given}).narrowed())
            except DataError:
                centre = _centre(part)
            values |= centre
    return np.array(list(values.values()), dtype=float)


def _centre(space: Space) -> dict[str, float]:
    region = AllowedRegion(space, torch.device("cpu"))
    return dict(zip(space.names, region.transform(region.centre[None].clone())[0].tolist(), strict=True))


def _median(parameter: Parameter) -> float:
    if not parameter.is_uniform:
        return float(truncated_quantiles(parameter.distribution, parameter.lower, parameter.upper, np.array(0.5)))
    if parameter.scale == "log":
        return math.sqrt(parameter.lower) * math.sqrt(parameter.upper)
    middle = (parameter.lower + parameter.upper) / 2
    return math.floor(middle) if parameter.scale == "switch" else middle
