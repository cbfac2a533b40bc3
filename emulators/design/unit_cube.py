"""The unit cube: numbered uniform candidates, their values in a space, and maximin subsets."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.errors import check_count


class UniformSampler:
    """An endless numbered list of uniform points of a space.

    Point `i` depends only on the seed and `i` (it is SplitMix64 at a counter), so chunk size and
    device do not change it, and a point can be made again instead of being stored.
    """

    def __init__(self, space: Space, seed: int, device: torch.device):
        state = np.random.SeedSequence(check_count("seed", seed, 0)).generate_state(1, np.uint64).view(np.int64)
        self._pairs = torch.arange((len(space) + 1) // 2, device=device)
        self._state = int(state[0])
        self._place = Placer(space, device)
        self._size = len(space)

    def __call__(self, index: Tensor) -> Tensor:
        """The points with these numbers, in the parameters' own units."""
        points = torch.empty(len(index), self._size, dtype=torch.float64, device=index.device)
        tile = tile_size(index.device, 16 * self._size)
        for numbers, unit in zip(index.split(tile), points.split(tile), strict=True):
            bits = _splitmix64(numbers[:, None] * len(self._pairs) + self._pairs, self._state)
            unit.copy_(bits.view(torch.int32)[:, : self._size])
            self._place(unit.mul_(2.0**-32).add_(0.5 + 2.0**-33))
        return points


def placed(space: Space, unit: Floats) -> pd.DataFrame:
    """Points of the unit cube, which are overwritten, as a table in the parameters' own units."""
    return pd.DataFrame(Placer(space, torch.device("cpu"))(torch.from_numpy(unit)).numpy(), columns=space.names)


class Placer:
    """Moves points of the unit cube, in place, to the parameters' own units. Uniform stays uniform on each scale."""

    def __init__(self, space: Space, device: torch.device):
        self.logs = [i for i, parameter in enumerate(space) if parameter.scale == "log"]
        self.switches = [i for i, parameter in enumerate(space) if parameter.scale == "switch"]
        ends = torch.tensor(np.stack([space.lower, space.upper]), device=device)
        self.lower, self.upper = ends.clone()
        ends[:, self.logs] = ends[:, self.logs].log()
        ends[1, self.switches] += 1
        self.start, self.width = ends[0], ends[1] - ends[0]

    def __call__(self, unit: Tensor) -> Tensor:
        x = torch.addcmul(self.start, unit, self.width, out=unit)
        if self.logs:
            x[:, self.logs] = x[:, self.logs].exp()
        if self.switches:
            x[:, self.switches] = x[:, self.switches].floor()
        return x.clamp_(self.lower, self.upper) if self.logs or self.switches else x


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
