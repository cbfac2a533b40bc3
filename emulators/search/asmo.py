"""ASMO (Wang et al. 2014) as it was applied to CLM4: a lattice, then the optimum of a MARS fit, again and again."""

import itertools
from contextlib import suppress

import numpy as np

from emulators.data.table import Floats
from emulators.design.lattices import good_lattice_points
from emulators.errors import EmulatorError
from emulators.search.cube import Cube, is_new
from emulators.search.history import History
from emulators.search.pareto import chebyshev, shares_for
from emulators.search.sce import sce_ua

PATIENCE = 5
"""It stops when this many searches for each parameter have found nothing better."""
REPEAT, NUDGE = 1e-3, 0.05
"""An optimum this close to an earlier run would teach nothing, so it is moved at random by about that much."""


def first_size(parameters: int, budget: int) -> int:
    """The paper's 100 of 133."""
    return max(3, min(15 * parameters, round(0.75 * budget)))


def lattice(count: int, size: int, rng: np.random.Generator) -> Floats:
    """Good lattice points, with the axes in a random order and direction, which keeps their discrepancy."""
    for total in itertools.count(count):
        with suppress(EmulatorError):
            points = good_lattice_points(total, size)
            break
    points = points[np.sort(rng.permutation(total)[:count])][:, rng.permutation(size)]
    return np.where(rng.random(size) < 0.5, points, 1 - points)


class Asmo:
    """The next proposals, given one history. A failed run counts as the worst one."""

    def __init__(self, cube: Cube, history: History):
        from emulators.models.mars import Mars

        self.cube, self.history = cube, history
        self.tried = cube.unit(history.x)
        # The paper fits the RMSE, not its square.
        powers = [0.5 if one.of_moments else 1 for stream in history.streams for one in stream.objectives]
        self.errors = history.losses ** np.array(powers or 1)
        self.errors[history.failed] = self.errors[~history.failed].max(axis=0)
        self.splines = Mars().splines(self.tried, self.errors)

    def propose(self, pending: Floats, rng: np.random.Generator) -> Floats:
        size = self.cube.size
        number = len(self.tried) + len(pending) - self.history.initial
        combined = chebyshev(self.errors, shares_for(number, self.errors.shape[1], rng))
        point = sce_ua(lambda unit: combined(self.splines.predict(self.cube.snapped(unit))), size, rng)[None]
        if not is_new(self.cube.snapped(point), np.vstack([self.tried, pending]), REPEAT)[0]:
            point += NUDGE * rng.standard_normal(size)
        return self.cube.snapped(point)[0]
