"""The MARS forward pass: knots, products of hinges, and adding them greedily, for a batch of fits.

A candidate is a parent times a hinge. Its sums with itself, with its parent's straight line and with the residual are
kept with the terms so far projected out, so a step only has to project out the new terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emulators.core.types import Floats, Ints

PATIENCE = 3
"""Steps in a row that may gain less than they cost, as a useless term can be the parent of a useful one."""
NEW = 1e-7
"""A term must have this share of its sum of squares outside the span of the others."""
_TIE = 1e-9
"""Gains that are this close are equal, and the first wins, so that rounding decides nothing."""
_TILE = 32_768
"""Numbers in a tile of rows, so that it stays in the cache."""


class HingeProducts(NamedTuple):
    """Arrays of shape (..., degree). A factor is `slope * x[input] + offset`, or its positive part if `hinged`.

    A spare factor has slope 0 and offset 1.
    """

    inputs: NDArray[np.intp]
    slopes: Floats
    offsets: Floats
    hinged: NDArray[np.bool_]

    @classmethod
    def ones(cls, *shape: int) -> "HingeProducts":
        return cls(np.zeros(shape, np.intp), np.zeros(shape), np.ones(shape), np.zeros(shape, bool))

    @classmethod
    def joined(cls, parts: Sequence["HingeProducts"]) -> "HingeProducts":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: Any) -> "HingeProducts":
        return HingeProducts(*(array[index] for array in self))

    def put(self, index: Any, terms: "HingeProducts") -> None:
        for own, other in zip(self, terms, strict=True):
            own[index] = other

    def values(self, x: Floats) -> Floats:
        """(..., rows)"""
        line = x.T[self.inputs] * self.slopes[..., None] + self.offsets[..., None]
        return np.where(self.hinged[..., None], np.maximum(line, 0), line).prod(axis=-2)

    def choices(self) -> np.ndarray:
        """How many things were searched for in each term: an input for each factor, and a knot for each hinge."""
        return np.count_nonzero(self.slopes, axis=-1) + self.hinged.sum(axis=-1)

    def use(self, inputs: int) -> NDArray[np.bool_]:
        """(..., inputs): whether a term has a factor of each input."""
        return ((self.inputs[..., None] == np.arange(inputs)) & (self.slopes[..., None] != 0)).any(axis=-2)


class Knots:
    """Up to `count` knots for each column of `x`, at evenly spaced ranks.

    Knot 0 is the column's least value, so its hinge is the straight line. A row adds only to the interval that it
    lies in, and running sums from the top knot down give each hinge's total. So a sum costs (rows × inputs), however
    many knots there are.
    """

    def __init__(self, x: Floats, count: int):
        from scipy.sparse import csr_array

        rows, inputs = x.shape
        count = min(count, rows - 1)
        self.at = np.sort(x, axis=0)[np.arange(count + 1) * (rows - 1) // (count + 1)].T
        """(inputs, knots)"""
        interval = np.stack([np.searchsorted(at, column, "right") - 1 for at, column in zip(self.at, x.T, strict=True)])
        past = x.T - np.take_along_axis(self.at, interval, axis=1)
        where = (interval + np.arange(inputs)[:, None] * (count + 1)).ravel(), np.tile(np.arange(rows), inputs)
        self._moments = [csr_array((past.ravel() ** power, where), (self.at.size, rows)) for power in range(3)]
        above = np.tri(count + 1)
        gap = (self.at[:, :, None] - self.at[:, None]) * above
        self._running = [[above], [gap, above], [gap**2, 2 * gap, above]]

    def sums(self, weights: Floats, power: int) -> Floats:
        """(len(weights), inputs, knots): the sum over rows at or past a knot of weight × (x − knot)^power."""
        result = np.zeros((len(weights), *self.at.shape))
        tile = max(16, _TILE // weights.shape[1])
        for start in range(0, len(weights), tile):
            part, out = np.ascontiguousarray(weights[start : start + tile].T), result[start : start + tile]
            for lower in range(power + 1):  # x − knot is the way past its own interval's knot, plus a gap.
                within = (self._moments[lower] @ part).reshape(*self.at.shape, -1).transpose(0, 2, 1)
                out += (within @ self._running[power][lower]).transpose(1, 0, 2)
        return result


class Rules(NamedTuple):
    degree: int
    max_terms: int
    charge: float
    """The degrees of freedom that each of a term's choices uses. Its weight uses one more."""
    tolerance: float
    squares: bool
    span: int
    """A hinge needs this many rows on each side of its knot, and twice as many in a product."""


class ForwardPass(NamedTuple):
    """For each fit: its terms, of which the first is the constant and the first `sizes` are real; and their QR."""

    terms: HingeProducts
    sizes: Ints
    triangle: Floats
    """(fits, terms, terms)"""
    projection: Floats
    """(fits, terms): the output on the orthonormal basis."""
    rss: Floats


@dataclass
class _Parents:
    """What a new hinge may multiply, with the sums (parents, inputs, knots) of each candidate."""

    fit: Ints
    term: Ints
    values: Floats
    own: Floats
    with_line: Floats
    with_residual: Floats
    least: Floats
    """The smallest `own` that counts; infinite for a candidate that is not allowed."""

    def arrays(self) -> list[np.ndarray]:
        return [getattr(self, field.name) for field in fields(self)]


class Forward:
    """The forward pass for a batch of fits.

    `y` and `used` are (fits, rows). Each output has mean 0 and variance 1 on the rows that it uses.

    Of inputs that are equally good, a fit takes the one with the least `precedence` (fits, inputs).
    """

    def __init__(self, x: Floats, knots: Knots, y: Floats, used: Floats, precedence: Ints, rules: Rules):
        self.x, self.knots, self.used, self.precedence, self.rules = x, knots, used, precedence, rules
        fits, size = len(y), rules.max_terms + 1
        self.all, self.rows = np.arange(fits), used.sum(axis=1)
        self.terms, self.count = HingeProducts.ones(fits, size, rules.degree), np.zeros(fits, np.intp)
        self.basis, self.residual = np.zeros((fits, size, len(x))), y * used
        self.triangle, self.projection = np.zeros((fits, size, size)), np.zeros((fits, size))
        self.lines = np.zeros((fits, x.shape[1]), bool)
        """The inputs that are parents as they stand."""
        self.stock = HingeProducts.ones(0, rules.degree)
        """Every parent's factors."""
        constant = HingeProducts.ones(fits, rules.degree)
        self._add(constant, np.ones(fits, bool))
        self.parents = self._candidates(self.all, constant)

    def run(self) -> ForwardPass:
        rules, idle = self.rules, np.zeros(len(self.all), np.intp)
        while True:
            rss = np.square(self.residual).sum(axis=1)
            room = self.rows - self.count
            gain, price, parent, input_, knot, pair = self._best(2 * rss / room.clip(1))
            idle = np.where(gain > price, 0, idle + 1)
            going = (gain > rules.tolerance * self.rows) & (idle < PATIENCE) & (room > 2)
            going &= self.count + pair < rules.max_terms
            if not going.any():
                size = self.count.max()
                terms = self.terms.take(np.s_[:, :size])
                return ForwardPass(terms, self.count, self.triangle[:, :size, :size], self.projection[:, :size], rss)
            self._step(going, parent, input_, knot, pair)

    def _best(self, rate: Floats) -> tuple[Floats, Floats, Ints, Ints, Ints, NDArray[np.bool_]]:
        """Each fit's best step: its fall in the RSS and its price; its parent, input and knot; and if it adds a pair.

        `rate` is the fall that pays for one degree of freedom under GCV.
        """
        parents = self.parents
        line_is_new = parents.own[..., :1] > parents.least[..., :1]
        inverse = line_is_new / np.where(line_is_new, parents.own[..., :1], 1)
        share = parents.with_line * inverse
        own = parents.own - share * parents.with_line
        own[own <= parents.least] = np.inf
        gain = parents.with_residual - share * parents.with_residual[..., :1]
        gain *= gain
        gain /= own
        knot = _first_best(gain)
        hinge = np.take_along_axis(gain, knot[..., None], axis=2)[..., 0]
        line, line_is_new = (parents.with_residual[..., :1] ** 2 * inverse)[..., 0], line_is_new[..., 0]
        # A knot on a new line is a second term, and must pay for itself.
        rate, charge = rate[parents.fit, None], self.rules.charge
        line_price = rate * (1 + charge * (self.stock.choices()[parents.term, None] + 1))
        extra = rate * charge + line_is_new * (line_price + rate * charge)
        bends = hinge > extra * line_is_new
        price = line_price + extra * bends
        pair, gain = bends & line_is_new, line + hinge * bends
        worth = gain**2 / (gain + price + 1e-300)  # About gain − price, but it also ranks steps that do not pay.
        input_ = np.where(_are_best(worth), self.precedence[parents.fit], np.inf).argmin(axis=1)
        by_fit = np.where(parents.fit == self.all[:, None], worth[np.arange(len(worth)), input_], 0)
        parent = _first_best(by_fit)
        at = parent, input_[parent]
        return gain[at] * (parents.fit[parent] == self.all), price[at], *at, (knot * bends)[at], pair[at]

    def _step(self, going: NDArray[np.bool_], parent: Ints, input_: Ints, knot: Ints, pair: NDArray[np.bool_]) -> None:
        """Add the terms, and offer as parents the hinges and the line that they span."""
        stem, at, bends = self.stock.take(self.parents.term[parent]), self.knots.at[input_, knot], knot > 0
        place = np.count_nonzero(stem.slopes, axis=1)

        def times(slope: Floats, at: Floats, hinged: NDArray[np.bool_]) -> HingeProducts:
            terms = stem.take(self.all)
            terms.put((self.all, place), HingeProducts(input_, slope, -slope * at, hinged))
            return terms

        # Where the line is there already, either hinge will do, and the shorter leaves the rest of it alone.
        side = np.where(bends & (at < 0), -1.0, 1.0)
        first, second = times(side, at * bends, bends), times(-side, at, bends)
        if not going[self.parents.fit].all():
            self.parents = _Parents(*(array[going[self.parents.fit]] for array in self.parents.arrays()))
        self._project([self._add(first, going), self._add(second, going & pair)])
        if (fertile := going & (place + 1 < self.rules.degree)).any():
            line = fertile & np.where(place == 0, ~self.lines[self.all, input_], ~bends)
            self.lines[self.all, input_] |= line & (place == 0)
            kinds = (
                (first, fertile & bends),
                (second, fertile & bends),
                (times(np.ones_like(at), 0 * at, np.zeros_like(line)), line),
            )
            terms = HingeProducts.joined([kind.take(chosen) for kind, chosen in kinds])
            new = self._candidates(np.concatenate([self.all[chosen] for _, chosen in kinds]), terms)
            self.parents = _Parents(*map(np.concatenate, zip(self.parents.arrays(), new.arrays(), strict=True)))

    def _add(self, terms: HingeProducts, chosen: NDArray[np.bool_]) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Give the chosen fits a term each. Returns the new unit vectors, and the residuals' parts along them."""
        if not chosen.any():
            return self.residual, self.rows, chosen
        values = terms.values(self.x) * (self.used * chosen[:, None])
        basis, at = self.basis[:, : self.count.max()], (self.all, self.count)
        column = np.zeros(self.projection.shape)
        for _ in range(2):  # Once would leave too much rounding.
            along = basis @ values[:, :, None]
            values -= (along.transpose(0, 2, 1) @ basis)[:, 0]
            column[:, : basis.shape[1]] += along[..., 0]
        column[at] = length = np.sqrt(np.square(values).sum(axis=1))
        values /= np.where(chosen, length, 1)[:, None]
        part = (values * self.residual).sum(axis=1)
        self.residual -= part[:, None] * values
        self.terms.put(at, terms)
        self.basis[at], self.projection[at], self.triangle[self.all, :, self.count] = values, part, column
        self.count += chosen
        return values, part, chosen

    def _project(self, added: list[tuple[Floats, Floats, NDArray[np.bool_]]]) -> None:
        """Take the new unit vectors out of every candidate's sums."""
        parents = self.parents
        for unit, part, chosen in added:
            if (touched := chosen[parents.fit]).any():
                rows = slice(None) if touched.all() else touched
                along = self.knots.sums(parents.values[rows] * unit[parents.fit[rows]], 1)
                parents.with_line[rows] -= along * along[..., :1]
                parents.with_residual[rows] -= along * part[parents.fit[rows], None, None]
                parents.own[rows] -= np.square(along, out=along)

    def _candidates(self, fit: Ints, terms: HingeProducts) -> _Parents:
        knots, size = self.knots, self.count.max()
        values = terms.values(self.x) * self.used[fit]
        own = knots.sums(values**2, 2)
        with_line = own + (knots.at - knots.at[:, :1]) * knots.sums(values**2, 1)
        past = knots.sums(1.0 * (values != 0), 0)
        product, span = terms.slopes[:, :1] != 0, self.rules.span
        allowed = np.minimum(past, past[..., :1] - past) >= span * (1 + product[..., None])
        allowed[..., 0] = past[..., 0] >= span * product
        if not self.rules.squares:
            allowed &= ~terms.use(self.x.shape[1])[..., None]
        least = np.where(allowed, NEW * own[..., :1], np.inf)
        along = knots.sums((self.basis[fit, :size] * values[:, None]).reshape(-1, len(self.x)), 1)
        along = along.reshape(len(fit), size, *knots.at.shape)
        own -= np.einsum("pmik,pmik->pik", along, along)
        with_line -= np.einsum("pmik,pmi->pik", along, along[..., 0])
        term = len(self.stock.inputs) + np.arange(len(fit))
        self.stock = HingeProducts.joined([self.stock, terms])
        return _Parents(fit, term, values, own, with_line, knots.sums(values * self.residual[fit], 1), least)


def _are_best(gains: Floats) -> NDArray[np.bool_]:
    return gains >= gains.max(axis=-1, keepdims=True) * (1 - _TIE)


def _first_best(gains: Floats) -> Ints:
    return _are_best(gains).argmax(axis=-1)
