"""The parameters that are free to move, as a unit cube."""

import numpy as np
import torch

from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.design.sampling import Placer
from emulators.errors import EmulatorError

SAME = 1e-7
"""Two points closer than this in every coordinate are one run."""


class Cube:
    """Each parameter is even on its own scale. A switch's values lie at the middles of equal cells."""

    def __init__(self, space: Space):
        self.space = space
        self.free = space.lower < space.upper
        if not self.free.any():
            raise EmulatorError("Every parameter has equal bounds, so there is nothing to search.")
        self._place = Placer(space, torch.device("cpu"))
        self.size = int(self.free.sum())
        self.levels = np.array([(one.upper - one.lower + 1) * (one.scale == "switch") for one in space])[self.free]
        """How many values each switch has, and 0 for any other parameter."""

    def placed(self, unit: Floats) -> Floats:
        """To the parameters' own units, fixed ones included."""
        whole = np.zeros((len(unit), len(self.space)))
        whole[:, self.free] = unit
        return self._place(torch.from_numpy(whole)).numpy().clip(self.space.lower, self.space.upper)

    def unit(self, x: Floats) -> Floats:
        place = self._place
        x = np.array(x, dtype=float).reshape(-1, len(self.space))
        x[:, place.logs] = np.log(x[:, place.logs])
        x[:, place.switches] += 0.5
        return (x - place.start.numpy())[:, self.free] / place.width.numpy()[self.free]

    def snapped(self, unit: Floats) -> Floats:
        """The nearest points that can be run."""
        unit, switches = unit.clip(0, 1), self.levels > 0
        if switches.any():
            levels = self.levels[switches]
            unit[:, switches] = (np.minimum(np.floor(unit[:, switches] * levels), levels - 1) + 0.5) / levels
        return unit


def distances(a: Floats, b: Floats, metric: str = "euclidean") -> Floats:
    from scipy.spatial.distance import cdist

    return cdist(a, b, metric)


def is_new(points: Floats, tried: Floats, tolerance: float = SAME) -> np.ndarray:
    return distances(points, tried, "chebyshev").min(axis=1, initial=np.inf) > tolerance
