"""MARS on plain arrays: the backward pass by generalised cross-validation, and the whole fit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulators.core.types import Floats, Ints
from emulators.models.mars.forward import Forward, ForwardPass, HingeProducts, Knots, Rules

EXACT = 1e-12
"""A mean square error below this is rounding, as the outputs are standardised."""
_BATCH = 100_000
"""Numbers for each parent of a batch of fits. Small fits then share Python's overhead."""


class _Solution(NamedTuple):
    """Least squares on the terms that are `kept`. The others' weights are 0."""

    kept: NDArray[np.bool_]
    weights: Floats
    root: Floats
    """(fits, terms, terms): times its transpose, the inverse of the kept terms' products."""
    rss: Floats


def gcv(rss: Floats, rows: Floats, freedom: Floats) -> Floats:
    """Generalised cross-validation (GCV), equation 2 of the CLM4 study, for terms of this many degrees of freedom."""
    return np.maximum(rss / rows, EXACT) / np.maximum(1 - freedom / rows, EXACT) ** 2


def _solve(triangle: Floats, projection: Floats, rss: Floats, kept: NDArray[np.bool_]) -> _Solution:
    design = triangle * kept[:, None]
    spare = np.eye(kept.shape[1]) * ~kept[:, None]
    root = np.linalg.inv(np.linalg.qr(np.concatenate([design, spare], axis=1), mode="r")) * kept[:, None]
    weights = root @ ((design @ root).mT @ projection[..., None])
    return _Solution(kept, weights[..., 0], root, rss + np.square(projection - (design @ weights)[..., 0]).sum(axis=1))


def _prune(grown: ForwardPass, rows: Floats, costs: Floats) -> _Solution:
    """Drop the least useful term, again and again, and keep the set whose GCV was least."""
    size, fits = grown.projection.shape[1], np.arange(len(rows))
    kept, weights, root, rss = _solve(*grown[2:], np.arange(size) < grown.sizes[:, None])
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
    return _solve(*grown[2:], best)


def _without_each(grown: ForwardPass, solution: _Solution, inputs: int) -> tuple[Floats, np.ndarray]:
    """(fits, inputs) each: the RSS when an input's terms go and the rest are refitted, and (..., terms) which go."""
    gone = (grown.terms.use(inputs) & solution.kept[..., None]).transpose(0, 2, 1)
    rss, (fit, input_) = np.repeat(solution.rss[:, None], inputs, axis=1), np.nonzero(gone.any(axis=2))
    mask = gone[fit, input_]
    block = np.where(mask[:, None] & mask[:, :, None], (solution.root @ solution.root.mT)[fit], np.eye(mask.shape[1]))
    weights = (solution.weights[fit] * mask)[..., None]
    rss[fit, input_] += (weights.mT @ np.linalg.solve(block, weights))[:, 0, 0]
    return rss, gone


class Splines(NamedTuple):
    """Fitted outputs, in the units that they came in. Term 0 is the constant, and a spare term has weight 0."""

    terms: HingeProducts
    """(outputs, terms, degree)"""
    weights: Floats
    """(outputs, terms)"""
    root: Floats
    """(outputs, terms, terms): a row's leverage is `|terms @ root|²`."""
    gcv: Floats
    """(outputs,)"""
    rises: Floats
    """(outputs, inputs)"""

    @property
    def importance(self) -> Floats:
        """(inputs, outputs): the rise in GCV when an input's terms go, and the others are refitted."""
        return self.rises.T

    def predict(self, x: Floats) -> Floats:
        """(rows, outputs)"""
        result, step = np.empty((len(self.weights), len(x))), 1 + _BATCH // max(1, len(x) * self.weights.shape[1])
        for start in range(0, len(result), step):
            part = slice(start, start + step)
            result[part] = (self.weights[part, None] @ self.terms.take(part).values(x))[:, 0]
        return result.T

    def take(self, outputs: Any) -> "Splines":
        return Splines(self.terms.take(outputs), *(array[outputs] for array in self[1:]))

    @classmethod
    def joined(cls, parts: Sequence[tuple[NDArray[np.intp], "Splines"]]) -> "Splines":
        """One from several, each with the positions of its outputs."""
        outputs, size = sum(len(at) for at, _ in parts), max(part.weights.shape[1] for _, part in parts)
        degree, inputs = parts[0][1].terms.inputs.shape[2], parts[0][1].rises.shape[1]
        shapes = (outputs, size), (outputs, size, size), (outputs,), (outputs, inputs)
        whole = cls(HingeProducts.ones(outputs, size, degree), *map(np.zeros, shapes))
        for at, part in parts:
            own = slice(part.weights.shape[1])
            whole.terms.put((at, own), part.terms)
            whole.weights[at, own], whole.root[at, own, own], whole.gcv[at], whole.rises[at] = part[1:]
        return whole


def fit_splines(x: Floats, y: Floats, used: NDArray[np.bool_], precedence: Ints, rules: Rules, knots: int) -> Splines:
    """Fit each row of `y` (fits, rows) on the rows that it `used`. They all share one set of knots."""
    x, x_centre, x_scale = (array.T for array in _standardised(x.T, np.ones(x.T.shape, bool)))
    y, centre, scale = _standardised(y, used)
    grid, inputs = Knots(x, knots), x.shape[1]
    parts = []
    for at in np.array_split(np.arange(len(y)), min(len(y), 1 + len(y) * (len(x) + 4 * grid.at.size) // _BATCH)):
        rows = used[at].sum(axis=1)
        grown = Forward(x, grid, y[at], used[at].astype(float), precedence[at], rules).run()
        costs = 1 + rules.charge * grown.terms.choices()
        found = _prune(grown, rows, costs)
        count, freedom = found.kept.sum(axis=1), (found.kept * costs).sum(axis=1)
        score = gcv(found.rss, rows, freedom)
        rss, gone = _without_each(grown, found, inputs)
        rises = gcv(rss, rows[:, None], freedom[:, None] - (gone * costs[:, None]).sum(axis=2)) - score[:, None]
        order = np.argsort(~found.kept, axis=1, kind="stable")[:, : count.max()]
        fits = np.arange(len(at))[:, None]
        terms = grown.terms.take((fits, order))
        terms.put(~found.kept[fits, order], HingeProducts.ones(rules.degree))
        root = found.root[fits[..., None], order[..., None], order[:, None]]
        parts.append((at, Splines(terms, found.weights[fits, order], root, score, rises.clip(0))))
    terms, weights, root, score, rises = Splines.joined(parts)
    weights = weights * scale
    weights[:, :1] += centre
    slopes = terms.slopes / np.where(x_scale > 0, x_scale, 1)[0, terms.inputs]
    terms = terms._replace(slopes=slopes, offsets=terms.offsets - slopes * x_centre[0, terms.inputs])
    return Splines(terms, weights, root, score * scale[:, 0] ** 2, rises * scale**2)


def _standardised(values: Floats, used: NDArray[np.bool_]) -> tuple[Floats, Floats, Floats]:
    """Each row's used values with mean 0 and variance 1, or all 0 if they are equal; and its centre and scale."""
    origin = np.take_along_axis(values, used.argmax(axis=1)[:, None], axis=1)
    values, count = np.where(used, values - origin, 0), used.sum(axis=1, keepdims=True)
    mean = values.sum(axis=1, keepdims=True) / count
    values = (values - mean) * used
    scale = np.sqrt(np.square(values).sum(axis=1, keepdims=True) / count)
    scale *= scale > 4 * np.finfo(float).eps * np.abs(origin)
    return values / np.where(scale > 0, scale, np.inf), origin + mean, scale
