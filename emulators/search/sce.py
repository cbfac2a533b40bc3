"""Shuffled complex evolution, SCE-UA (Duan et al. 1992), with the settings of Duan et al. (1994)."""

from collections.abc import Callable

import numpy as np

from emulators.data.table import Floats

MOST_SHUFFLES, PATIENCE = 30, 5
TOLERANCE = 1e-4
"""It stops when some shuffles gain less than this share of the first spread, or the points lie this close."""


def sce_ua(f: Callable[[Floats], Floats], size: int, rng: np.random.Generator, complexes: int = 8) -> Floats:
    """The lowest point found in the unit cube. All complexes evolve in step, so `f` takes many rows at once."""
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
        stalled = len(bests) > PATIENCE and bests[-1 - PATIENCE] - bests[-1] <= TOLERANCE * spread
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
