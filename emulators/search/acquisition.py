"""How much a run at a point is expected to gain, and the point of a box where that is greatest."""

from collections.abc import Callable

import numpy as np

from emulators.data.table import Floats
from emulators.search.cube import Cube

FIRST_CANDIDATES, CANDIDATES, KEPT, ROUNDS = 384, 96, 16, 8


def log_expected_improvement(mean: Floats, sd: Floats, best: float) -> Floats:
    """In a form that keeps its slope far into the tail (Ament et al. 2023)."""
    from scipy.special import erfcx, ndtr

    sd = np.maximum(sd, 1e-9 * np.abs(best - mean) + 1e-300)
    z = (best - mean) / sd
    low, high = z.clip(-1e4, 0), z.clip(min=0)
    tail = np.log1p(low * np.sqrt(np.pi / 2) * erfcx(-low / np.sqrt(2))) - z**2 / 2 - np.log(2 * np.pi) / 2
    head = np.log(np.exp(-(high**2) / 2) / np.sqrt(2 * np.pi) + high * ndtr(high))
    return np.log(sd) + np.where(z < 0, tail, head)


def maximise(
    worth: Callable[[Floats], Floats], cube: Cube, centre: Floats, low: Floats, high: Floats, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Try points at all distances from the centre, and breed from the best. It needs no gradient, so switches are free.

    Steps are random sums of the best points' differences, which turns them along any valley.
    """
    reach = np.geomspace(0.01, 4, FIRST_CANDIDATES)[:, None].clip(max=1.1)
    trials = centre + reach * (rng.uniform(low, high, (FIRST_CANDIDATES, cube.size)) - centre)
    points, values = np.empty((0, cube.size)), np.empty(0)
    for _ in range(ROUNDS + 1):
        trials = cube.snapped(trials.clip(low, high))
        points, values = np.vstack([points, trials]), np.append(values, np.nan_to_num(worth(trials), nan=-np.inf))
        best = np.argsort(-values, kind="stable")[:KEPT]
        points, values = points[best], values[best]
        steps = rng.standard_normal((CANDIDATES, KEPT)) @ (points - points.mean(axis=0)) / np.sqrt(KEPT)
        trials = points[rng.integers(KEPT // 4, size=CANDIDATES)] + steps * rng.uniform(0.3, 1.5, (CANDIDATES, 1))
    return points[0], float(values[0])
