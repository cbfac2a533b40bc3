"""The map from the unit cube to a space's own units: inverse transform sampling, and stick breaking for sums."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.data.constraints import ROUNDING, LinearConstraint
from emulators.data.distributions import truncated_quantiles
from emulators.data.space import Parameter, Space
from emulators.errors import DataError

NODES = 8193
REACH = 6.5
"""The normal score at the ends of a table of quantiles, beyond which lies a probability of 4e-11."""


class CubeMap:
    """Maps uniform points of the unit cube to points that follow each parameter's distribution, and meet each equation.

    A point may still break an inequality. Those that are `allowed` follow the distributions within the constraints.
    """

    def __init__(self, space: Space, device: torch.device):
        self.space = space
        self.logs = [i for i, parameter in enumerate(space) if parameter.scale == "log"]
        self.switches = [i for i, parameter in enumerate(space) if parameter.scale == "switch"]
        ends = torch.tensor(np.stack([space.lower, space.upper]), device=device)
        self.lower, self.upper = ends.clone()
        ends[:, self.logs] = ends[:, self.logs].log()
        ends[1, self.switches] += 1
        self.start, self.width = ends[0], ends[1] - ends[0]
        self.quantiles = {i: Quantiles(p, device) for i, p in enumerate(space) if not p.is_uniform}
        self.solved = solved_equations(space, device)
        self.simplices = _simplices(space, device, {equation.column for equation in self.solved})

    def transform(self, unit: Tensor) -> Tensor:
        """In place, to the parameters' own units."""
        x = self._unbounded(unit)
        return x.clamp_(self.lower, self.upper) if self.logs or self.switches or self.space.constraints else x

    def allowed(self, unit: Tensor) -> Tensor:
        """Which points of the cube stand for parameters that meet the constraints."""
        if not self.space.constraints:
            return unit.new_ones(len(unit), dtype=torch.bool)
        x = self._unbounded(unit.clone())
        inside = x.clamp(self.lower, self.upper)
        slack = ROUNDING * (self.lower.abs() + self.upper.abs())
        return ((x - inside).abs() <= slack).all(dim=1) & self.space.allows(inside)

    def inverse(self, x: Tensor) -> Tensor:
        """The points of the cube that give these. A switch has the middle of its cell."""
        unit = x.clone()
        unit[:, self.logs] = unit[:, self.logs].log()
        unit[:, self.switches] += 0.5
        unit = (unit - self.start) / self.width
        for column, quantiles in self.quantiles.items():
            unit[:, column] = quantiles.levels(x[:, column])
        for simplex in self.simplices:
            unit[:, simplex.columns] = simplex.inverse(x[:, simplex.columns])
        return unit.nan_to_num(0.5)

    def evened(self, x: Tensor) -> Tensor:
        """With each distribution stretched to be even over its range, so that distance counts probability."""
        x = x.clone()
        for column, quantiles in self.quantiles.items():
            straight = self.start[column] + quantiles.levels(x[:, column]) * self.width[column]
            x[:, column] = straight.exp() if column in self.logs else straight
        return x

    def _unbounded(self, unit: Tensor) -> Tensor:
        shaped = [(column, quantiles(unit[:, column])) for column, quantiles in self.quantiles.items()]
        broken = [(simplex.columns, simplex(unit[:, simplex.columns])) for simplex in self.simplices]
        x = torch.addcmul(self.start, unit, self.width, out=unit)
        if self.logs:
            x[:, self.logs] = x[:, self.logs].exp()
        if self.switches:
            x[:, self.switches] = x[:, self.switches].floor().minimum(self.upper[self.switches])
        for column, values in shaped:
            x[:, column] = values
        for columns, values in broken:
            x[:, columns] = values
        for equation in self.solved:
            x[:, equation.column] = equation(x)
        return x


class Quantiles:
    """A parameter's quantile function on any device: scipy's, tabulated at even steps of the normal score."""

    def __init__(self, parameter: Parameter, device: torch.device):
        levels = torch.special.ndtr(torch.linspace(-REACH, REACH, NODES, dtype=torch.float64)).numpy()
        values = truncated_quantiles(parameter.distribution, parameter.lower, parameter.upper, levels)
        self.values = torch.tensor(np.maximum.accumulate(values), device=device)

    def __call__(self, levels: Tensor) -> Tensor:
        place = (torch.special.ndtri(levels).clamp(-REACH, REACH) / REACH + 1) * (NODES // 2)
        node = place.long().clamp(0, NODES - 2)
        return torch.lerp(self.values[node], self.values[node + 1], place - node)

    def levels(self, x: Tensor) -> Tensor:
        """The inverse: the cumulative distribution function."""
        node = (torch.searchsorted(self.values, x.contiguous()) - 1).clamp(0, NODES - 2)
        step = ((x - self.values[node]) / (self.values[node + 1] - self.values[node])).nan_to_num(0).clamp(0, 1)
        return torch.special.ndtr(((node + step) / (NODES // 2) - 1) * REACH)


class Solved(NamedTuple):
    """A parameter that an equation gives from the others. Its own coordinate of the cube has no effect."""

    column: int
    weights: Tensor
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        return self.offset + (x * self.weights).sum(dim=-1)


class Simplex(NamedTuple):
    """The part of a box that a limit on a sum cuts off round one corner. It is filled evenly by stick breaking."""

    columns: Tensor
    corner: Tensor
    edges: Tensor
    powers: Tensor

    def __call__(self, unit: Tensor) -> Tensor:
        left = ((1 - unit) ** (1 / self.powers)).cumprod(dim=1)
        return self.corner - self.edges * left.diff(dim=1, prepend=torch.ones_like(left[:, :1]))

    def inverse(self, x: Tensor) -> Tensor:
        pieces = (x - self.corner) / self.edges
        left = 1 - pieces.cumsum(dim=1)
        return 1 - (left / (left + pieces)).clamp(0, 1) ** self.powers


def solved_equations(space: Space, device: torch.device) -> list[Solved]:
    """One parameter for each linear equation, in an order in which they can be found."""
    smooth = {name for name in space.free if space[name].scale != "switch"}
    left = [row for row in space.linear_constraints if row.sign == "==" and smooth & {*row.weights}]
    solved = []
    while left:
        options = [
            (row, name)
            for row in left
            for name in _widths(row, space)
            if not any(name in other.weights for other in left if other is not row)
        ]
        if not options:
            raise DataError(
                f"The constraint {left[0]} needs a parameter that is uniform on a linear scale and in no other "
                "equation, to take up what the others leave. Give one of them no distribution and no log scale."
            )
        row, name = options[0]
        left.remove(row)
        weights = [-row.weights.get(other, 0) / row.weights[name] * (other != name) for other in space.names]
        on_device = torch.tensor(weights, dtype=torch.float64, device=device)
        solved.append(Solved(space.names.index(name), on_device, row.limit / row.weights[name]))
    return solved[::-1]


def _simplices(space: Space, device: torch.device, solved: set[int]) -> list[Simplex]:
    """For each limit on a sum, the simplex that wastes fewest draws. Ten fractions fill 1 in 362,880 of their box."""
    bounds, taken, simplices = space.bounds, {space.names[column] for column in solved}, []
    for row in sorted(space.linear_constraints, key=lambda row: row.sign != "=="):
        greatest = row.sign == "==" and row.room(bounds, True) < row.room(bounds)
        room = row.room(bounds, greatest)
        widths = {name: width for name, width in _widths(row, space).items() if name not in taken}
        volumes = np.cumprod([1, *(room / (count * width) for count, width in enumerate(widths.values(), 1))])
        if names := list(widths)[: volumes.argmin()]:
            taken.update(names)
            corner = [row.corner(bounds, greatest)[name] for name in names]
            edges = [(-room if greatest else room) / row.weights[name] for name in names]
            parts = torch.tensor([corner, edges, range(len(names), 0, -1)], dtype=torch.float64, device=device)
            simplices.append(Simplex(torch.tensor([*map(space.names.index, names)], device=device), *parts))
    return simplices


def _widths(row: LinearConstraint, space: Space) -> dict[str, float]:
    """How far each parameter that is uniform on a linear scale can move the sum, the farthest first."""
    even = [
        p for p in map(space.__getitem__, row.weights) if p.is_uniform and p.scale == "linear" and p.lower < p.upper
    ]
    widths = {p.name: abs(row.weights[p.name]) * (p.upper - p.lower) for p in even}
    return dict(sorted(widths.items(), key=lambda item: -item[1]))
