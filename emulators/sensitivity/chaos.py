"""A sparse chaos expansion of one output over a sample, which gives its mean given any subset of the inputs.

A term is a product of functions of single inputs. Least squares on the terms that lie within a subset estimates
E[y | subset], however the inputs depend on each other. So terms are chosen for subsets too, and not only for y itself.
"""

from collections.abc import Iterable
from itertools import combinations, islice

import numpy as np
from scipy import stats
from scipy.linalg import cho_solve, cholesky, solve_triangular

from emulators.core.types import Floats

Term = tuple[int, ...]
"""The positions of its factors, in order. The constant has none."""

WAVES = 12
MOST_LEVELS = (24, 256)
"""An input with no more values than this has an indicator for each. The second is for a switch, such as a category."""
RIDGE, DEPENDENT = 1e-10, 1e-7
"""Terms have a mean square of 1. One that the others leave less than `DEPENDENT` of adds nothing."""
SIGNIFICANT, LEAST_GAIN = 18, 1e-4
"""A new term needs this F statistic, about the largest that chance gives among thousands, and this share of y."""
SCREENED_ROWS, POOL, MOST_PARENTS = 4096, 96, 192
MOST_TERMS, ROWS_PER_TERM = 900, 4
MOST_ROUNDS = 12
SETTLED, PATIENCE, MOST_SUBSETS = 0.002, 8, 96
"""The search ends when so many subsets in a row have gained less than this share, on average."""


class Factors:
    """For each input that varies, orthonormal functions of it: a line, a parabola, then waves in its rank."""

    def __init__(self, x: Floats, switches: Iterable[bool]):
        bases = [_basis(column, flag) for column, flag in zip(x.T, switches, strict=True)]
        self.inputs = len(bases)
        self.values = np.concatenate(bases)
        """(factors, rows)."""
        self.owner = np.repeat(range(len(bases)), [len(basis) for basis in bases])
        self.degree = np.concatenate([np.arange(len(basis)) + 1 for basis in bases])
        self.rough = self.values[:, :SCREENED_ROWS].astype(np.float32)

    def products(self, terms: list[Term]) -> Floats:
        """(terms, rows), each with a mean square of 1, or 0."""
        values = np.ones((len(terms), self.values.shape[1]))
        for row, term in zip(values, terms, strict=True):
            for factor in term:
                row *= self.values[factor]
            row /= np.sqrt(row @ row / len(row)).clip(1e-6)
        return values

    def simplest(self, count: int) -> list[Term]:
        """The terms of the lowest total degree, up to 3."""
        lines, squares, cubes = (np.flatnonzero(self.degree == degree).tolist() for degree in (1, 2, 3))
        terms: list[Term] = [(factor,) for factor in squares]
        terms += [*islice(combinations(lines, 2), count), *((factor,) for factor in cubes)]
        terms += [(min(a, b), max(a, b)) for a in lines for b in squares if self.owner[a] != self.owner[b]]
        return [*terms, *islice(combinations(lines, 3), count)][:count]


class Expansion:
    """The terms for a standardised output `y`. The rows are worth `count` independent ones."""

    def __init__(self, factors: Factors, y: Floats, count: float, random: np.random.Generator):
        self.factors, self.y, self.count = factors, y, count
        self.most = min(MOST_TERMS, int(count / ROWS_PER_TERM))
        self.terms: list[Term] = []
        self.values, self.gram = np.empty((0, len(y))), np.empty((0, 0))
        self.reads = np.empty((0, factors.inputs), dtype=bool)
        """(terms, inputs)."""
        self._add([(), *((factor,) for factor in np.flatnonzero(factors.degree == 1).tolist())])
        everything = np.ones(factors.inputs, dtype=bool)
        self._grow(everything)
        self._try_together(everything)
        gains: list[float] = []
        while len(gains) < PATIENCE or (np.mean(gains[-PATIENCE:]) > SETTLED and len(gains) < MOST_SUBSETS):
            subset = random.permutation(factors.inputs) < max(1, int(random.integers(factors.inputs)))
            gains += [self._grow(subset), self._grow(~subset)]
        self._grow_alone()
        self.missed = float(np.mean(gains[-PATIENCE:]))
        """About how much of y a further subset would gain from further terms."""

    def _add(self, terms: list[Term]) -> None:
        new = self.factors.products(terms)
        across = self.values @ new.T / len(self.y)
        self.gram = np.block([[self.gram, across], [across.T, new @ new.T / len(self.y)]])
        reads = np.zeros((len(terms), self.factors.inputs), dtype=bool)
        for row, term in zip(reads, terms, strict=True):
            row[self.factors.owner[list(term)]] = True
        self.terms += terms
        self.values, self.reads = np.vstack([self.values, new]), np.vstack([self.reads, reads])

    def _fit(self, subset: np.ndarray) -> tuple[np.ndarray, Floats, Floats]:
        """The terms within a subset of the inputs, the root of their Gram matrix, and the residuals."""
        within = np.flatnonzero(~self.reads[:, ~subset].any(axis=1))
        root, values = root_of(self.gram[np.ix_(within, within)]), self.values[within]
        return within, root, self.y - cho_solve((root, True), values @ self.y / len(self.y)) @ values

    def _grow(self, subset: np.ndarray) -> float:
        """Add the terms that E[y | subset] needs, and return the share of y that they explain."""
        gained = 0.0
        for _ in range(MOST_ROUNDS):
            within, root, residual = self._fit(subset)
            if residual.var() < LEAST_GAIN or len(self.terms) >= self.most:
                break
            gain = self._select(self._screen(subset, within, residual), within, root, residual)
            gained += gain
            if gain < SETTLED / 2:
                break
        return gained

    def _grow_alone(self) -> None:
        """An input that comes first is credited with all that it tells, so its mean matters most."""
        for own in np.eye(self.factors.inputs, dtype=bool):
            pool: list[Term] = [(factor,) for factor in np.flatnonzero(own[self.factors.owner]).tolist()]
            self._select(pool, *self._fit(own))

    def _try_together(self, subset: np.ndarray) -> None:
        """Terms may help only together: each is small, or they cancel, as a² and b² do on a thin ring."""
        within, root, residual = self._fit(subset)
        if (left := residual.var()) < 5 * SETTLED:
            return
        known = set(self.terms)
        pool = [term for term in self.factors.simplest(self.most) if term not in known][: self.most - len(known)]
        new = self._beside(pool, within, root)
        gram, along = new @ new.T / len(residual), new @ residual / len(residual)
        rest = left - np.cumsum(solve_triangular(root_of(gram), along, lower=True) ** 2)
        # By generalised cross-validation, which charges each term twice what it would gain by chance.
        scores = np.append(left, rest) / (1 - (len(known) + np.arange(len(pool) + 1)) / self.count) ** 2
        if scores.min() < 0.8 * scores[0]:
            self._add(pool[: np.argmax(scores < scores.min() + LEAST_GAIN)])
            self._grow(subset)

    def _screen(self, subset: np.ndarray, within: np.ndarray, residual: Floats) -> list[Term]:
        """The candidates that are most like the residual. Each is a term, or a part of one, times one more factor."""
        factors = self.factors
        usable = np.flatnonzero(subset[factors.owner])
        newest = [self.terms[i] for i in within[::-1]]
        parts = [part for term in newest for size in (0, 1) for part in combinations(term, max(0, len(term) - size))]
        lowest = [(factor,) for degree in (1, 2) for factor in usable[factors.degree[usable] == degree].tolist()]
        parents = list(dict.fromkeys([(), *lowest[: MOST_PARENTS // 2], *parts]))[:MOST_PARENTS]
        left, right = np.stack([factors.rough[list(term)].prod(axis=0) for term in parents]), factors.rough[usable]
        scores = (left * residual[:SCREENED_ROWS].astype(np.float32) @ right.T) ** 2 / (left**2 @ (right**2).T + 1e-6)
        seen, pool = set(self.terms), []
        for place in np.argsort(-scores, axis=None):
            parent, factor = parents[place // len(usable)], int(usable[place % len(usable)])
            term = tuple(sorted((*parent, factor)))
            if term not in seen and factors.owner[factor] not in factors.owner[list(parent)]:
                seen.add(term)
                pool.append(term)
                if len(pool) == POOL:
                    break
        return pool

    def _beside(self, pool: list[Term], within: np.ndarray, root: Floats) -> Floats:
        """(pool, rows): what the terms `within` leave of each candidate."""
        new, values = self.factors.products(pool), self.values[within]
        return new - cho_solve((root, True), values @ new.T / len(self.y)).T @ values

    def _select(self, pool: list[Term], within: np.ndarray, root: Floats, residual: Floats) -> float:
        """Forward selection by orthogonal least squares. It returns the share of y that is gained."""
        new, left = self._beside(pool, within, root), residual.var()
        chosen: list[Term] = []
        gram, along = new @ new.T / len(residual), new @ residual / len(residual)
        # As in White's standard errors: a term that is large just where the residuals are gains more by chance.
        chance = (new**2 @ residual**2 / len(residual) / (gram.diagonal() * left + RIDGE**2)).clip(min=1)
        for _ in range(min(len(pool), self.most - len(self.terms))):
            gains = along**2 / np.where(gram.diagonal() > DEPENDENT, gram.diagonal(), np.inf)
            needed = (SIGNIFICANT * chance * left / (self.count - len(within) - len(chosen))).clip(min=LEAST_GAIN)
            if not gains[best := int((gains * (gains > needed)).argmax())] > needed[best]:
                break
            slopes = gram[best] / gram[best, best]
            gram, along, left = gram - np.outer(slopes, gram[best]), along - slopes * along[best], left - gains[best]
            chosen.append(pool[best])
        if chosen:
            self._add(chosen)
        return float(residual.var() - left)


def root_of(gram: Floats) -> Floats:
    """The Cholesky factor of a Gram matrix, which is overwritten. It may be singular, as when fractions sum to 1."""
    gram.flat[:: len(gram) + 1] += RIDGE
    return cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)


def _basis(values: Floats, switch: bool) -> Floats:
    """(functions, rows), with a mean of 0 and a mean square of 1."""
    levels, level = np.unique(values, return_inverse=True)
    if len(levels) <= MOST_LEVELS[switch]:
        rest = (level == np.arange(len(levels))[:, None]).astype(float)
    else:
        rest = np.cos(np.pi * np.arange(1, WAVES + 1)[:, None] * (stats.rankdata(values) - 0.5) / len(values))
    line = (values - values[0]) / (np.ptp(values) or 1)
    basis = np.ones((1, len(values)))
    for function in (line, (line - line.mean()) ** 2, *rest):
        left = function - basis @ function / len(values) @ basis
        if left.var() > DEPENDENT * function.var() > 0:
            basis = np.vstack([basis, (left - left.mean()) / left.std()])
    return basis[1:]
