"""The sieve for a rule that needs all the observed outputs at once.

As in `sieve`, each row gets the cheapest evaluation that settles it, and what stays in doubt ends in float64.
"""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.matching.confidence import Score
from emulators.matching.sieve import Sifted, cheapest_plan
from emulators.matching.terms import Terms
from emulators.models.base import Bracket, Shortcut

AUDIT_WIDTH = 0.05
"""What each observation rules out is counted from misfits that are known to within this."""


class JointSieve:
    """With `tolerance=None`, only the side of `level` is right. With no `pilot`, every row is computed exactly."""

    def __init__(self, terms: Terms, score: Score, level: float, tolerance: float | None, pilot: Tensor | None):
        self.terms, self.score, self.level, self.tolerance = terms, score, level, tolerance
        self.predictor = terms.reduced.predictor
        self.plan: list[Shortcut] = []
        if pilot is not None and terms.linear and (shortcuts := self.predictor.joint_shortcuts(terms.columns)):
            pilot = self.predictor.prepare(pilot)
            self.plan = cheapest_plan(shortcuts, lambda one: self._bounds(one.bracket(pilot))[2].cpu().numpy())

    def __call__(self, x: Tensor, audited: Tensor) -> Sifted:
        """Sift rows. For the `audited` ones, by position, it also finds what each observation rules out."""
        values, undefined = x.new_zeros(len(x)), ~x.sum(dim=1).isfinite()
        place = audited.new_full((len(x),), -1).index_copy_(0, audited, torch.arange(len(audited), device=x.device))
        misfits = x.new_zeros(len(audited) + 1, len(self.terms))  # The last row takes those that are not audited.
        rows = (~undefined).nonzero()[:, 0]
        x = self.predictor.prepare(x) if self.plan else x
        for bracket in [*(shortcut.bracket for shortcut in self.plan[:-1]), None]:
            left = [rows[:0]]
            for tile in rows.split(self._tile_rows) if len(rows) else ():
                chosen, own = x.index_select(0, tile), place[tile]
                if bracket is None:
                    misfit = self.terms.misfit(*self._exact(chosen))
                    values[tile], undefined[tile] = self.score(misfit), misfit.isnan().any(dim=1)
                else:
                    misfit, values[tile], doubt, width = self._bounds(bracket(chosen))
                    left.append(tile[doubt | ((own >= 0) & ~(width <= AUDIT_WIDTH))])
                if len(audited):
                    misfits[own[own >= 0]] = misfit[own >= 0]
            rows = torch.cat(left)
        return Sifted(values.masked_fill_(undefined, torch.inf), undefined, *self._audit(misfits[:-1]))

    @property
    def _tile_rows(self) -> int:
        return max(2048, tile_size(self.terms.value.device, self.terms.row_bytes // 2))

    @property
    def _exact(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        if not self.plan:
            return self.terms.at
        return lambda prepared: self.terms.moments(*self.plan[-1].bracket(prepared)[::2])

    def _bounds(self, bracket: Bracket) -> tuple[Tensor, ...]:
        """The misfits, the implausibility, whether that is in doubt, and the widest half width of a misfit.

        A misfit's half width moves the joint distance by no more than the triangle inequality allows.
        """
        misfit, reach = self.terms.bracketed(bracket)
        size = misfit.abs()
        least, most = (size - reach).amax(dim=1), size.add_(reach).amax(dim=1)
        if self.score.whitening is not None:
            joint = self.score.joint(misfit)
            slack = torch.minimum(reach @ self._gains[0], torch.linalg.vector_norm(reach, dim=1) * self._gains[1])
            least, most = torch.maximum(least, joint - slack), torch.maximum(most, joint + slack)
        known = (least > self.level) | (most <= self.level)
        if self.tolerance is not None:
            known &= most - least <= 2 * self.tolerance * (least / self.level).clamp_min(1)
        value = torch.where(most.isfinite(), (least + most) / 2, least)
        return misfit, value, ~known | value.isnan(), reach.amax(dim=1)

    @cached_property
    def _gains(self) -> tuple[Tensor, Tensor]:
        """How much the joint distance can grow for each term, and for a misfit of unit length."""
        assert self.score.metric is not None
        return self.score.metric.diagonal().sqrt(), torch.linalg.eigvalsh(self.score.metric)[-1].sqrt()

    def _audit(self, misfit: Tensor) -> tuple[Tensor, Tensor]:
        """(rows, observations): whether each rules a row out by itself, and whether the row would pass without it."""
        owner, count = self.terms.owner.to(misfit.device), len(self.terms.slices)
        over = misfit.new_zeros(len(misfit), count).index_add_(1, owner, (misfit.abs() > self.level).to(misfit)) > 0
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
