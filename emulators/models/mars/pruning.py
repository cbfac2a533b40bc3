"""The backward pass, and what each input is worth, by generalised cross-validation (GCV)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulators.data.table import Floats
from emulators.models.mars.forward import Grown

EXACT = 1e-12
"""A mean square error below this is rounding, as the outputs are standardised."""


class Solution(NamedTuple):
    """Least squares on the terms that are `kept`. The others' weights are 0."""

    kept: NDArray[np.bool_]
    weights: Floats
    root: Floats
    """(fits, terms, terms): times its transpose, the inverse of the kept terms' products."""
    rss: Floats


def gcv(rss: Floats, rows: Floats, freedom: Floats) -> Floats:
    """Equation 2 of the CLM4 study. `freedom` is the degrees of freedom that the terms use."""
    return np.maximum(rss / rows, EXACT) / np.maximum(1 - freedom / rows, EXACT) ** 2


def solve(triangle: Floats, projection: Floats, rss: Floats, kept: NDArray[np.bool_]) -> Solution:
    design = triangle * kept[:, None]
    spare = np.eye(kept.shape[1]) * ~kept[:, None]
    root = np.linalg.inv(np.linalg.qr(np.concatenate([design, spare], axis=1), mode="r")) * kept[:, None]
    weights = root @ ((design @ root).mT @ projection[..., None])
    return Solution(kept, weights[..., 0], root, rss + np.square(projection - (design @ weights)[..., 0]).sum(axis=1))


def prune(grown: Grown, rows: Floats, costs: Floats) -> Solution:
    """Drop the least useful term, again and again, and keep the set whose GCV was least."""
    size, fits = grown.projection.shape[1], np.arange(len(rows))
    kept, weights, root, rss = solve(*grown[2:], np.arange(size) < grown.sizes[:, None])
    best, least = kept.copy(), gcv(rss, rows, (kept * costs).sum(axis=1))
    inverse = root @ root.mT
    for _ in range(size - 1):
        pivots = np.where(kept, inverse.diagonal(axis1=1, axis2=2), 1)
        loss = np.where(kept, weights**2 / pivots, np.inf)
        loss[:, 0] = np.inf
        drop = (loss / costs).argmin(axis=1)
        able = drop > 0
        column = inverse[fits, drop] * able[:, None]
        step = column / pivots[fits, drop, None]
        rss = rss + np.where(able, loss[fits, drop], 0)
        weights -= step * weights[fits, drop, None]
        inverse -= step[:, :, None] * column[:, None]
        kept[fits, drop] = ~able
        score = gcv(rss, rows, (kept * costs).sum(axis=1))
        best[score <= least], least = kept[score <= least], np.minimum(score, least)
    return solve(*grown[2:], best)


def without_each(grown: Grown, solution: Solution, inputs: int) -> tuple[Floats, np.ndarray]:
    """(fits, inputs) each: the RSS when an input's terms go and the rest are refitted, and (..., terms) which go."""
    gone = (grown.terms.use(inputs) & solution.kept[..., None]).transpose(0, 2, 1)
    rss, (fit, input_) = np.repeat(solution.rss[:, None], inputs, axis=1), np.nonzero(gone.any(axis=2))
    mask = gone[fit, input_]
    block = np.where(mask[:, None] & mask[:, :, None], (solution.root @ solution.root.mT)[fit], np.eye(mask.shape[1]))
    weights = (solution.weights[fit] * mask)[..., None]
    rss[fit, input_] += (weights.mT @ np.linalg.solve(block, weights))[:, 0, 0]
    return rss, gone
