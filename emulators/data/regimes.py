"""Rare regimes: extreme values that the inputs explain, such as runoff past a threshold. They are no blow-ups."""

import math

import numpy as np

from emulators.data.table import Floats, Mask

SIGNIFICANCE = 0.03
ERRATIC = 30.0
"""A value this many times as far out as its regime's median is not part of it, and most lie within that factor."""
ABSURD = 1e5
"""In spreads of the ordinary values. A regime may rise this far, but it does not jump there."""


def is_regime(x: Floats, values: Floats, extreme: Mask) -> Mask:
    """Which of an output's `extreme` values lie together among the inputs `x`, and are of one order of size."""
    regime, ordinary = np.zeros_like(extreme), np.isfinite(values) & ~extreme
    if not extreme.any():
        return regime
    low, middle, high = np.quantile(np.unique(values[ordinary]), [0.05, 0.5, 0.95])
    for sign in (1, -1):
        height = sign * (values - middle)
        if (side := extreme & (height > 0)).sum() < 2:
            continue
        typical = np.quantile(height[side], 0.5, method="lower")
        alike = side & (height / ERRATIC <= typical) & (typical / ERRATIC <= height)
        if alike.sum() < max(2, 0.65 * side.sum()):
            continue
        side &= height / ERRATIC <= typical
        chances = _chances_of_clustering(x[ordinary | side], side[ordinary | side])
        rises = _rises(x[side, chances.argmin()], height[side] / typical)
        if _least_chance(chances) < SIGNIFICANCE and (typical < ABSURD * (high - low) or rises):
            regime |= side
    return regime


def _chances_of_clustering(x: Floats, chosen: Mask) -> Floats:
    """For each input, the chance that as many runs, taken at random, would lie as near to an end or to each other."""
    count, least, most = int(chosen.sum()), x[chosen].min(axis=0), x[chosen].max(axis=0)
    above, below = (x >= least).mean(axis=0), (x <= most).mean(axis=0)
    drawn = np.arange(count)[:, None] / len(x)
    at_end = 2 * ((np.minimum(above, below) - drawn) / (1 - drawn)).prod(axis=0)
    together = count * (above + below - 1) ** (count - 1)
    return np.minimum(np.minimum(at_end / 0.8, together / 0.2), 1)


def _least_chance(chances: Floats) -> float:
    """For the best input, or the best two or three by Fisher's method, times the number of such choices."""
    logs = -np.log(np.sort(chances)[:3].clip(1e-100)).cumsum()
    return min(
        math.comb(len(chances), k + 1) * 2**k * math.exp(-log) * sum(log**i / math.factorial(i) for i in range(k + 1))
        for k, log in enumerate(logs)
    )


def _rises(along: Floats, height: Floats) -> bool:
    """Whether the values grow steadily from the ordinary ones, as an input goes on past its threshold."""
    steady = len(height) >= 4 and np.ptp(along) > 0 and height.min() < 0.4 * height.max()
    return bool(steady and abs(np.corrcoef(along, height)[0, 1]) > 0.7)
