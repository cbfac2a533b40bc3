"""Maximin Latin hypercubes: the order of each column that keeps the nearest two points farthest apart.

Coordinates and weights are whole numbers, so matrix products are exact and no number of threads changes the design.
"""

import numpy as np
from numpy.typing import NDArray

from emulators.data.table import Floats

Ranks = NDArray[np.intp]
PUSHES, EXCHANGES, TRIED_AT_ONCE, MOST_STARTS = 120, 1500, 32, 30


def maximin_ranks(levels: Floats, rng: np.random.Generator) -> Ranks:
    """A permutation for each column of `levels` (points, inputs), whose columns are whole numbers in rising order."""
    # A small design soon sticks where no swap helps, and is cheap to begin again.
    starts = [_ranks(rng.random(levels.shape)) for _ in range(np.clip(600 // levels.size, 1, MOST_STARTS))]
    if len(levels) < 3 or levels.shape[1] < 2:
        return starts[0]
    starts[::4] = [_pushed_apart(ranks, levels) for ranks in starts[::4]]
    found = (_exchanged(ranks, levels, rng) for ranks in starts)
    return max(found, key=lambda ranks: _squared_distances(np.take_along_axis(levels, ranks, 0)).min())


def _pushed_apart(ranks: Ranks, levels: Floats) -> Ranks:
    """Let all points repel their neighbours at once, and rank each column again to keep one point in each stratum."""
    n, d = levels.shape
    best, widest, velocity, loose = ranks, -1.0, np.zeros((n, d)), ranks.astype(float)
    for stride in np.linspace(0.1, 0.005, PUSHES if n <= 1500 else PUSHES // 3) * n ** (1 - 1 / d):
        points = np.take_along_axis(levels, ranks, 0)
        squares = _squared_distances(points)
        if (least := squares.min()) > widest:
            best, widest = ranks, least
        weights = _crowding(squares, np.median(squares.min(axis=1)), 4 if d > 8 else 3)
        weights *= 1024
        np.rint(weights.clip(max=2**20, out=weights), out=weights)
        force = weights.sum(axis=1)[:, None] * points - weights @ points
        # Every stratum must stay filled, so the part of the force that only pushes outwards is of no use.
        centred = points - (n - 1) / 2
        force -= centred * ((force * centred).sum(axis=0) / (centred * centred).sum(axis=0))
        size = np.sqrt((force * force).mean(axis=1, keepdims=True))
        velocity = 0.5 * velocity + force / (size + size.mean() + 1)
        loose += stride * velocity
        ranks = _ranks(loose)
        loose += 0.5 * (ranks - loose)
    return best


def _exchanged(ranks: Ranks, levels: Floats, rng: np.random.Generator) -> Ranks:
    """Swap one coordinate of a crowded point with another point's, whenever that lowers Morris and Mitchell's φ."""
    n, d = levels.shape
    points = np.take_along_axis(levels, ranks, 0)
    squares = _squared_distances(points)
    nearest, trials = squares.min(axis=1), np.arange(TRIED_AT_ONCE)
    best, widest, last_swap = ranks.copy(), nearest.min(), 0
    for step in range(EXCHANGES):
        if step - last_swap > 10 + n:
            break
        i = int(np.argmin(nearest * (1 + rng.random(n) / d)))
        others, columns = (i + rng.integers(1, n, TRIED_AT_ONCE)) % n, rng.integers(d, size=TRIED_AT_ONCE)
        mine, theirs = points[i, columns, None], points[others, columns, None]
        change = (theirs - mine) * (theirs + mine - 2 * points.T[columns])
        change[trials, others] = change[:, i] = 0  # The two stay as far apart as they were.
        after = np.stack([squares[i] + change, squares[others] - change])
        gain = _crowding(squares[others], widest).sum(axis=1) - _crowding(after.copy(), widest).sum(axis=(0, 2))
        trial = int(gain.argmax())
        if gain[trial] + _crowding(squares[i].copy(), widest).sum() <= 0:
            continue
        pair, column, last_swap = [i, others[trial]], columns[trial], step
        for array in (points, ranks):
            array[pair, column] = array[pair[::-1], column]
        stale = squares[pair].min(axis=0) <= nearest
        stale[pair] = True
        squares[pair], squares[:, pair] = after[:, trial], after[:, trial].T
        nearest = np.minimum(nearest, after[:, trial].min(axis=0))
        nearest[stale] = squares[stale].min(axis=1)
        if nearest.min() >= widest:
            best, widest = ranks.copy(), nearest.min()
    return best


def _ranks(values: Floats) -> Ranks:
    ranks = np.empty(values.shape, dtype=np.intp)
    np.put_along_axis(ranks, np.argsort(values, axis=0, kind="stable"), np.arange(len(values))[:, None], 0)
    return ranks


def _squared_distances(points: Floats) -> Floats:
    """Plus one, so that none is zero. A point is infinitely far from itself."""
    norms, ones = (points * points).sum(axis=1), np.ones(len(points))
    squares = np.column_stack([-2 * points, norms + 1, ones]) @ np.column_stack([points, ones, norms]).T
    np.fill_diagonal(squares, np.inf)
    return squares


def _crowding(squares: Floats, typical: float, squarings: int = 4) -> Floats:
    """In place, (typical / squares) to the power 2 ** squarings."""
    np.divide(typical, squares, out=squares)
    for _ in range(squarings):
        squares *= squares
    return squares
