"""The sieve for a rule that needs all the observed outputs at once.

As in `sieve`, each row gets the cheapest evaluation that settles it, and what stays in doubt ends in float64.
A few telling terms are tried first, since their own distance is a lower bound on that of all.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.matching.confidence import Score
from emulators.matching.sieve import Sifted, cheapest_plan
from emulators.matching.terms import LinearTerms, Terms
from emulators.models.base import Bracket, Shortcut

AUDIT_WIDTH = 0.05
"""What each observation rules out is counted from misfits that are known to within this."""
TERM_COST = 2000
"""Of bounding one term in one row, in the units of a shortcut's cost."""
FEWEST_ROWS = 200
"""Fewer go straight to the exact step, as a shortcut has a cost for each call too."""
FEW_TERMS = (1, 2, 4, 8, 16, 32)


class _Bounds(NamedTuple):
    misfit: Tensor
    reach: Tensor
    """Each misfit's half width."""
    value: Tensor
    doubt: Tensor


@dataclass(frozen=True, eq=False)
class _Step:
    """A shortcut's bounds on the implausibility. Unless they are of `all_terms`, they can only rule a row out."""

    shortcut: Shortcut
    terms: LinearTerms
    score: Score
    all_terms: bool

    @property
    def cost(self) -> float:
        return self.shortcut.cost + TERM_COST * len(self.terms.value)

    def bounds(self, bracket: Bracket, level: float, tolerance: float | None) -> _Bounds:
        misfit, reach = self.terms.bracketed(bracket)
        size, width = self.score.each(misfit), self.score.each(reach)
        least, most = (size - width).amax(dim=1), size.add_(width).amax(dim=1)
        if (metric := self.score.metric) is not None:
            # The distance is convex, so it lies above its tangent, and the triangle inequality bounds the rest.
            pull = misfit @ metric
            squares, change = torch.linalg.vecdot(pull, misfit), torch.linalg.vecdot(pull.abs_(), reach)
            rest = torch.minimum(reach @ self._gains[0], torch.linalg.vector_norm(reach, dim=1) * self._gains[1])
            least = torch.maximum(least, (squares - change) * squares.clamp_min(1e-300).rsqrt())
            most = torch.maximum(most, (squares + 2 * change + rest**2).sqrt())
        if not self.all_terms:
            return _Bounds(misfit, reach, least, ~(least > level))
        known = (least > level) | (most <= level)
        if tolerance is not None:
            known &= most - least <= 2 * tolerance * (least / level).clamp_min(1)
        value = torch.where(most.isfinite(), (least + most) / 2, least)
        return _Bounds(misfit, reach, value, ~known | value.isnan())

    @cached_property
    def _gains(self) -> tuple[Tensor, Tensor]:
        """How much the joint distance can grow for each term, and for a misfit of unit length."""
        assert self.score.metric is not None
        return self.score.metric.diagonal().sqrt(), torch.linalg.eigvalsh(self.score.metric)[-1].sqrt()


class JointSieve:
    """With `tolerance=None`, only the side of `level` is right. With no `pilot`, every row is computed exactly."""

    def __init__(self, terms: Terms, score: Score, level: float, tolerance: float | None, pilot: Tensor | None):
        self.terms, self.score, self.level, self.tolerance = terms, score, level, tolerance
        self.predictor = terms.reduced.predictor
        self.plan: list[_Step] = []
        if pilot is not None and terms.linear and (shortcuts := terms.shortcuts(terms.columns)):
            self.plan = self._plan(shortcuts, self.predictor.prepare(pilot))

    def __call__(self, x: Tensor, audited: Tensor) -> Sifted:
        """Sift rows. For the `audited` ones, by position, it also finds what each observation rules out."""
        values, undefined = x.new_zeros(len(x)), ~x.sum(dim=1).isfinite()
        # The last row of `misfits` takes those that are not audited.
        place = audited.new_full((len(x),), -1).index_copy_(0, audited, torch.arange(len(audited), device=x.device))
        misfits = x.new_zeros(len(audited) + 1, len(self.terms))
        rows = (~undefined).nonzero()[:, 0]
        x = self.predictor.prepare(x) if self.plan else x
        for step in [*self.plan[:-1], None]:
            if step is not None and len(rows) < FEWEST_ROWS:
                continue
            row_bytes = self.terms.row_bytes if step is None else 32 * len(step.terms.value)
            doubts = [undefined[:0]]
            for tile in rows.split(max(2048, tile_size(x.device, row_bytes // 2))) if len(rows) else ():
                chosen, own = x.index_select(0, tile), place[tile]
                if step is None:
                    misfit = self.terms.misfit(*self._exact(chosen))
                    values[tile], undefined[tile] = self.score(misfit), misfit.isnan().any(dim=1)
                else:
                    misfit, reach, values[tile], doubt = step.bounds(
                        step.shortcut.bracket(chosen), self.level, self.tolerance
                    )
                    doubts.append(doubt | ((own >= 0) & ~((reach.amax(dim=1) <= AUDIT_WIDTH) & step.all_terms)))
                if len(audited) and (step is None or step.all_terms):
                    misfits[own] = misfit
            rows = rows if step is None else rows[torch.cat(doubts)]
        return Sifted(values.masked_fill_(undefined, torch.inf), undefined, *self._audit(misfits[:-1]))

    def _exact(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.terms.moments(*self.plan[-1].shortcut.bracket(x)[::2]) if self.plan else self.terms.at(x)

    def _plan(self, shortcuts: list[Shortcut], pilot: Tensor) -> list[_Step]:
        """The steps that cost least on the pilot rows."""
        whole = self.terms.as_linear(None)
        steps = [_Step(shortcut, whole, self.score, True) for shortcut in shortcuts]
        sizes = [size for size in FEW_TERMS if 2 * size <= len(self.terms)]
        if self.tolerance is None and self.score.metric is not None and sizes:
            covariance = torch.linalg.inv(self.score.metric)
            order = _most_telling(
                self.terms.misfit(*self.terms.moments(*shortcuts[-1].bracket(pilot)[::2])),
                covariance,
                self.level,
                sizes[-1],
            )
            for chosen in (order[:size] for size in sizes):
                root = torch.linalg.cholesky(torch.linalg.inv(covariance[chosen][:, chosen]))
                few, gains = self.terms.as_linear(chosen), self.score.gains
                score = Score(self.score.cutoff, whitening=root, gains=None if gains is None else gains[chosen])
                steps[-1:-1] = [_Step(one, few, score, False) for one in self.terms.shortcuts(few.columns)]

        def in_doubt(step: _Step) -> np.ndarray:
            return step.bounds(step.shortcut.bracket(pilot), self.level, self.tolerance).doubt.cpu().numpy()

        return cheapest_plan(steps, in_doubt)

    def _audit(self, misfit: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, observations): whether each rules a row out by itself, and whether the row would pass without it."""
        owner, count = self.terms.owner.to(misfit.device), len(self.terms.slices)
        over = (
            misfit.new_zeros(len(misfit), count).index_add_(1, owner, (self.score.each(misfit) > self.level).to(misfit))
            > 0
        )
        others_pass = over.sum(dim=1, keepdim=True) == over
        if (metric := self.score.metric) is None or not len(misfit):
            return over, over & others_pass
        pull = misfit @ metric
        squares, scalars = (pull * misfit).sum(dim=1, keepdim=True), self.terms.scalars
        # Leaving terms out takes their Schur complement off the squared distance.
        own = [pull[:, :scalars].square() / metric.diagonal()[:scalars]]
        for part in list(self.terms.slices.values())[scalars:]:
            own.append((torch.linalg.solve(metric[part, part], pull[:, part].T).T * pull[:, part]).sum(dim=1)[:, None])
        fails = over.any(dim=1, keepdim=True) | (squares > self.level**2)
        return over, fails & others_pass & (squares - torch.cat(own, dim=1) <= self.level**2)


def _most_telling(misfit: Tensor, covariance: Tensor, level: float, count: int) -> Tensor:
    """Terms in the order that brings the pilot's rows nearest to being ruled out, each given those before it."""
    misfit = residual = misfit.nan_to_num(0, 1e6, -1e6)
    largest = squares = misfit.new_zeros(len(misfit), 1)
    taken, order = torch.zeros_like(misfit[0], dtype=torch.bool), []
    for _ in range(count):
        with_each = squares + residual.square() / covariance.diagonal().clamp_min(1e-300)
        reached = torch.maximum(with_each, torch.maximum(largest, misfit.square())).clamp_max(level**2)
        best = reached.mean(dim=0).masked_fill(taken, -1).argmax()[None]
        squares, largest = with_each[:, best], torch.maximum(largest, misfit[:, best].square())
        regression = covariance[best] / covariance[best, best]
        residual, covariance = residual - residual[:, best] * regression, covariance - covariance[:, best] * regression
        taken.index_fill_(0, best, True)
        order.append(best)
    return torch.cat(order)
