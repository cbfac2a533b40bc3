"""MARS on plain arrays: many outputs at once, and no cross-validation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulators.data.table import Floats
from emulators.models.mars.forward import Forward, Ints, Rules
from emulators.models.mars.knots import Knots
from emulators.models.mars.pruning import gcv, prune, without_each
from emulators.models.mars.terms import Terms

_BATCH = 100_000
"""Numbers for each parent of a batch of fits. Small fits then share Python's overhead."""


class Splines(NamedTuple):
    """Fitted outputs, in the units that they came in. Term 0 is the constant, and a spare term has weight 0."""

    terms: Terms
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
        return Splines(self.terms.take(outputs), *(one[outputs] for one in self[1:]))

    @classmethod
    def joined(cls, parts: Sequence[tuple[NDArray[np.intp], "Splines"]]) -> "Splines":
        """One from several, each with the positions of its outputs."""
        outputs, size = sum(len(at) for at, _ in parts), max(one.weights.shape[1] for _, one in parts)
        degree, inputs = parts[0][1].terms.inputs.shape[2], parts[0][1].rises.shape[1]
        shapes = (outputs, size), (outputs, size, size), (outputs,), (outputs, inputs)
        whole = cls(Terms.ones(outputs, size, degree), *map(np.zeros, shapes))
        for at, one in parts:
            own = slice(one.weights.shape[1])
            whole.terms.put((at, own), one.terms)
            whole.weights[at, own], whole.root[at, own, own], whole.gcv[at], whole.rises[at] = one[1:]
        return whole


def fit_splines(x: Floats, y: Floats, used: NDArray[np.bool_], precedence: Ints, rules: Rules, knots: int) -> Splines:
    """Fit each row of `y` (fits, rows) on the rows that it `used`. They all share one set of knots."""
    x, x_centre, x_scale = (one.T for one in _standardised(x.T, np.ones(x.T.shape, bool)))
    y, centre, scale = _standardised(y, used)
    grid, inputs = Knots(x, knots), x.shape[1]
    parts = []
    for at in np.array_split(np.arange(len(y)), min(len(y), 1 + len(y) * (len(x) + 4 * grid.at.size) // _BATCH)):
        rows = used[at].sum(axis=1)
        grown = Forward(x, grid, y[at], used[at].astype(float), precedence[at], rules).run()
        costs = 1 + rules.charge * grown.terms.choices()
        found = prune(grown, rows, costs)
        count, freedom = found.kept.sum(axis=1), (found.kept * costs).sum(axis=1)
        score = gcv(found.rss, rows, freedom)
        rss, gone = without_each(grown, found, inputs)
        rises = gcv(rss, rows[:, None], freedom[:, None] - (gone * costs[:, None]).sum(axis=2)) - score[:, None]
        order = np.argsort(~found.kept, axis=1, kind="stable")[:, : count.max()]
        fits = np.arange(len(at))[:, None]
        terms = grown.terms.take((fits, order))
        terms.put(~found.kept[fits, order], Terms.ones(rules.degree))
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
