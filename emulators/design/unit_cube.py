"""The unit cube: numbered uniform candidates, their values in a space, and maximin subsets."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.design.cube_map import CubeMap
from emulators.errors import DataError, check_count, listing

PILOT_DRAWS, MOST_PILOT_DRAWS, FEWEST_ALLOWED = 2**13, 2**20, 50
ROUNDS = 4
"""Each has twice the tries of the last. They leave fewer than 3 points in 10 million to be taken from the pilot's."""


class UniformSampler:
    """An endless numbered list of random points of a space, which follow its distributions and meet its constraints.

    Point `i` depends only on the seed and `i` (it is SplitMix64 at a counter), so chunk size and
    device do not change it, and a point can be made again instead of being stored.
    """

    def __init__(self, space: Space, seed: int, device: torch.device):
        state = np.random.SeedSequence(check_count("seed", seed, 0)).generate_state(1, np.uint64).view(np.int64)
        self._state = int(state[0])
        self._place = Placer(space, device)
        self._size, self._constrained = len(space), bool(space.constraints)

    def __call__(self, index: Tensor) -> Tensor:
        """The points with these numbers, in the parameters' own units."""
        points = torch.empty(len(index), self._size, dtype=torch.float64, device=index.device)
        # Rejection has many small steps, which only a larger tile repays.
        tile = tile_size(index.device, self._size * (2 if self._constrained else 16))
        for numbers, unit in zip(index.split(tile), points.split(tile), strict=True):
            self._place(_uniform(numbers, self._size, self._state, unit))
        return points


def placed(space: Space, unit: Floats) -> pd.DataFrame:
    """Points of the unit cube, which are overwritten, as a table in the parameters' own units."""
    return space.table(Placer(space, torch.device("cpu"))(torch.from_numpy(unit)).numpy())


class Placer(CubeMap):
    """Moves uniform points of the unit cube, in place, to points that follow a space's distributions and constraints.

    A point that breaks a constraint is drawn again. A walk within the cube should instead start from points that are
    `redrawn`, take only the steps that are `passing`, and `transform` its points.
    """

    def __init__(self, space: Space, device: torch.device):
        super().__init__(space, device)
        self._groups = [_Rejection(part, space.names, device) for part in space.constrained_parts()]

    def __call__(self, unit: Tensor) -> Tensor:
        return self.transform(self.redrawn(unit))

    def redrawn(self, unit: Tensor) -> Tensor:
        """In place, with others for the points that are not allowed. Uniform points become uniform among the rest."""
        for group in self._groups:
            unit[:, group.columns] = group(unit[:, group.columns])
        return unit

    def passing(self, unit: Tensor, test: Callable[[Tensor], Tensor]) -> Tensor:
        """Which points of the cube are allowed, and pass a test of their values, which sees only allowed ones."""
        if not self._groups:
            return test(self.transform(unit.clone()))
        allowed, spare = self.allowed(unit), unit.clone()
        for group in self._groups:
            spare[:, group.columns] = group.spares[0]
        return allowed & test(self.transform(torch.where(allowed[:, None], unit, spare)))


class _Rejection:
    """Rejection sampling of some parameters that constraints tie together.

    A point's own bits seed its further draws, so its fate does not depend on the points beside it. The size of each
    round follows from the share that is allowed, and so the host never waits for a count.
    """

    def __init__(self, part: Space, names: list[str], device: torch.device):
        self.columns = torch.tensor([names.index(name) for name in part.names], device=device)
        self.map, on_host = CubeMap(part, device), CubeMap(part, torch.device("cpu"))
        found, drawn = torch.empty(0, len(part), dtype=torch.float64), 0
        while len(found) < FEWEST_ALLOWED:
            if drawn >= MOST_PILOT_DRAWS:
                raise DataError(
                    f"{len(found) or 'None'} of {drawn:,} points within the bounds meet {listing(part.constraints)}, "
                    "which is too few to draw from. Correct the constraints, or narrow the bounds to where they can "
                    "hold. An equation must be linear."
                )
            unit = _uniform(torch.arange(drawn, drawn + PILOT_DRAWS), len(part), 0)
            found, drawn = torch.cat([found, unit[on_host.allowed(unit)]]), drawn + PILOT_DRAWS
        self.spares = found.to(device)
        self.failing = 1 - (len(found) - 3 * math.sqrt(len(found))) / drawn
        """At most this share of the cube is not allowed."""

    def __call__(self, unit: Tensor) -> Tensor:
        size, waiting, share = unit.shape[1], ~self.map.allowed(unit), self.failing
        seeds = _splitmix64(unit.contiguous().view(torch.int64).cumsum(dim=1), 0).sum(dim=1)
        for number in range(ROUNDS):
            tries, expected = math.ceil(2**number / -math.log(self.failing)), share * len(unit)
            most = min(len(unit), math.ceil(expected + 6 * math.sqrt(expected) + 8))
            for rows in waiting.byte().topk(most).indices.split(tile_size(unit.device, 32 * tries * size)):
                numbers = seeds[rows, None] + torch.arange(tries, device=unit.device)
                trials = _uniform(numbers.flatten(), size, number + 1)
                met, first = self.map.allowed(trials).view(-1, tries).max(dim=1)
                chosen = trials.view(-1, tries, size).take_along_dim(first[:, None, None], dim=1)[:, 0]
                unit[rows] = torch.where((waiting[rows] & met)[:, None], chosen, unit[rows])
                waiting[rows] &= ~met
            share *= self.failing**tries
        return torch.where(waiting[:, None], self.spares[seeds % len(self.spares)], unit)


def _uniform(numbers: Tensor, size: int, state: int, out: Tensor | None = None) -> Tensor:
    """The points (numbers, size) of the unit cube that have these numbers."""
    pairs = torch.arange((size + 1) // 2, device=numbers.device)
    bits = _splitmix64(numbers[:, None] * len(pairs) + pairs, state).view(torch.int32)[:, :size]
    return (bits.double() if out is None else out.copy_(bits)).mul_(2.0**-32).add_(0.5 + 2.0**-33)


def _splitmix64(counter: Tensor, state: int) -> Tensor:
    """Steele, Lea and Flood's generator, in signed arithmetic that wraps."""
    z = counter.mul_(0x9E3779B97F4A7C15 - 2**64).add_(state)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)):
        z ^= (z >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if multiplier:
            z *= multiplier - 2**64
    return z


def maximin_subset(points: Tensor, count: int, away_from: Tensor | None = None) -> Tensor:
    """The positions of `count` of the `points` (rows, inputs), each the farthest from all before it.

    The least distance is at least half of the best possible (Gonzalez 1985), and that also holds for
    the first few of them, so a design that is run only in part is still well spread.
    """
    count = check_count("count", count, 0, len(points))
    # Distances come from products, which lose digits far from the origin.
    centre = points.mean(dim=0)
    points = points - centre
    squares = points.square().sum(dim=1)
    gaps = torch.full_like(squares, torch.inf)
    preference = squares  # With nothing to keep away from, the first point is the farthest from the centre.
    if away_from is not None and len(away_from):
        for others in (away_from.to(points) - centre).split(tile_size(points.device, 8 * len(points) + 8)):
            gaps = torch.minimum(gaps, torch.cdist(points, others).amin(dim=1).square())
        preference = gaps
    chosen = torch.empty(count, dtype=torch.int64, device=points.device)
    for i in range(count):
        best = (gaps if i else preference).argmax(dim=0, keepdim=True)
        chosen[i : i + 1] = best
        to_best = torch.addmv(squares + squares[best], points, points[best][0], alpha=-2)
        gaps = torch.minimum(gaps, to_best).index_fill_(0, best, -torch.inf)
    return chosen
