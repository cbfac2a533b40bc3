"""ASMO (Wang et al. 2014): a MARS surrogate, searched by shuffled complex evolution (SCE-UA, Duan et al. 1992)."""

import itertools
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from emulators.core.types import Floats
from emulators.design.space_filling import good_lattice_points
from emulators.errors import EmulatorError
from emulators.optimisation.state import Cube, History, chebyshev, chebyshev_weights, is_new

MOST_SHUFFLES, STALLED_SHUFFLES = 30, 5
TOLERANCE = 1e-4
"""It stops when some shuffles gain less than this share of the first spread, or the points lie this close."""

PATIENCE = 5
"""It stops when this many searches for each parameter have found nothing better."""
REPEAT, NUDGE = 1e-3, 0.05
"""An optimum this close to an earlier run would teach nothing, so it is moved at random by about that much."""


class Asmo:
    """Adaptive surrogate modelling-based optimisation: the next proposals. A failed run counts as the worst one."""

    def __init__(self, cube: Cube, history: History):
        from emulators.models.mars import Mars

        self.cube, self.history = cube, history
        self.tried = cube.unit(history.x)
        # The paper fits the RMSE, not its square.
        powers = [0.5 if score.of_moments else 1 for stream in history.streams for score in stream.objectives]
        self.errors = history.losses ** np.array(powers or 1)
        self.errors[history.failed] = self.errors[~history.failed].max(axis=0)
        self.splines = Mars().splines(cube.features(self.tried), self.errors)

    def propose(self, pending: Floats, rng: np.random.Generator) -> Floats:
        size = self.cube.size
        number = len(self.tried) + len(pending) - self.history.initial
        combined = chebyshev(self.errors, chebyshev_weights(number, self.errors.shape[1], rng))
        point = sce_ua(
            lambda unit: combined(self.splines.predict(self.cube.features(self.cube.snapped(unit)))), size, rng
        )[None]
        if not is_new(self.cube.snapped(point), np.vstack([self.tried, pending]), REPEAT)[0]:
            point += NUDGE * rng.standard_normal(size)
        return self.cube.snapped(point)[0]


def sce_ua(f: Callable[[Floats], Floats], size: int, rng: np.random.Generator, complexes: int = 8) -> Floats:
    """Shuffled complex evolution in the unit cube. All complexes evolve in step, so `f` takes many rows at once."""
    members = 2 * size + 1
    x = rng.random((complexes * members, size))
    y = f(x)
    spread = y.std()
    bests = []
    for _ in range(MOST_SHUFFLES):
        dealt = np.argsort(y, kind="stable").reshape(members, complexes).T
        x, y = x[dealt], y[dealt]
        for _ in range(members):
            x, y = _evolved(f, x, y, rng)
        x, y = x.reshape(-1, size), y.ravel()
        bests.append(y.min())
        stalled = len(bests) > STALLED_SHUFFLES and bests[-1 - STALLED_SHUFFLES] - bests[-1] <= TOLERANCE * spread
        if stalled or np.ptp(x, axis=0).max() < TOLERANCE:
            break
    return x[y.argmin()]


def _evolved(f: Callable[[Floats], Floats], x: Floats, y: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """One offspring for each sorted complex: a reflection, or else a contraction, or else a random point."""
    complexes, members, size = x.shape
    each = np.arange(complexes)
    # The smallest of these keys are a draw without replacement, with triangular weights that favour the best.
    keys = rng.exponential(size=y.shape) / np.arange(members, 0, -1)
    parents = np.sort(np.argsort(keys, axis=1)[:, : size + 1], axis=1)
    worst = parents[:, -1]
    centroid = x[each[:, None], parents[:, :-1]].mean(axis=1)
    reflected = 2 * centroid - x[each, worst]
    random = rng.uniform(x.min(axis=1), x.max(axis=1), (2, complexes, size))
    outside = ((reflected < 0) | (reflected > 1)).any(axis=1, keepdims=True)
    trials = np.stack([np.where(outside, random[0], reflected), (centroid + x[each, worst]) / 2, random[1]])
    values = f(trials.reshape(-1, size)).reshape(3, complexes)
    accepted = values < y[each, worst]
    accepted[-1] = True
    chosen = accepted.argmax(axis=0)
    x[each, worst], y[each, worst] = trials[chosen, each], values[chosen, each]
    order = np.argsort(y, axis=1, kind="stable")
    return x[each[:, None], order], y[each[:, None], order]


def first_size(parameters: int, budget: int) -> int:
    """The size of the first design, after the paper's 100 of 133."""
    return max(3, min(15 * parameters, round(0.75 * budget)))


def lattice(count: int, size: int, rng: np.random.Generator) -> Floats:
    """Good lattice points, with the axes in a random order and direction, which keeps their discrepancy."""
    for total in itertools.count(count):
        with suppress(EmulatorError):
            points = good_lattice_points(total, size)
            break
    points = points[np.sort(rng.permutation(total)[:count])][:, rng.permutation(size)]
    return np.where(rng.random(size) < 0.5, points, 1 - points)
