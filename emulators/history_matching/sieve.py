"""The sieve: each candidate gets the cheapest evaluation that settles its verdict, at a cutoff or at a confidence.

A predictor may offer shortcuts, which bracket an output. A verdict needs no more once the bracket is on
one side of the cutoff, and a maximum needs no more from an output that cannot be the largest. What
stays in doubt ends at the exact float64 value, so the order of work changes the time and not the verdict.

At a confidence, all observations are judged together. A few telling terms are tried first, since their own distance
is a lower bound on that of all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.emulator import Emulator
from emulators.history_matching.conformal_cutoffs import Score
from emulators.history_matching.implausibility import FIELD_ROWS, Criterion, LinearTerms, Terms, settled
from emulators.models.base import CHUNK_BYTES, Bracket, Shortcut


class _Costed(Protocol):
    @property
    def cost(self) -> float: ...


Step = TypeVar("Step", bound=_Costed)


class Sifted(NamedTuple):
    implausibility: Tensor
    """(rows,). Always on the right side of the cutoff, and within the tolerance if one was set."""
    undefined: Tensor
    """(rows,). Whether a prediction was NaN."""
    rules_out: Tensor
    """(audited rows, observations). Whether that observation's own implausibility is above the cutoff."""
    decisive: Tensor
    """(audited rows, observations). Whether the row fails, but would pass without that observation."""


class Sieve:
    """With `tolerance=None`, only verdicts are right. With no `pilot`, every scalar is computed exactly."""

    def __init__(self, emulator: Emulator, criterion: Criterion, tolerance: float | None, pilot: Tensor | None):
        emulator = emulator.reduced
        self.emulator, self.criterion, self.tolerance = emulator, criterion, tolerance
        self.plans: dict[int, list[Shortcut]] = {}
        self.rough: dict[int, Shortcut] = {}
        if pilot is None:
            return
        if criterion.fields:
            self._plan_fields(pilot)
            return
        self.plans = {i: emulator.predictor.shortcuts(output) for i, output in enumerate(criterion.outputs)}
        if not all(self.plans.values()):
            self.plans = {}
            return
        each = criterion.at(emulator, pilot).nan_to_num(torch.inf)
        # The most restrictive observation goes first, so that the others see the fewest rows.
        strength = each.clamp_max(criterion.cutoff).mean(dim=0) + (each > criterion.cutoff).double().mean(dim=0)
        order = strength.argsort(descending=True, stable=True).tolist()
        pilot = emulator.predictor.prepare(pilot)
        largest, plans = self._nothing_yet(pilot), {}
        for i in order:
            plans[i] = self._plan(i, pilot, largest[-1])
            largest = _insert(largest, each[:, i])
        self.plans = plans

    def __call__(self, x: Tensor, audited: Tensor) -> Sifted:
        """Sift rows. For the `audited` ones, by position, every observation gives its own verdict."""
        criterion = self.criterion
        if not self.plans:
            each = self._with_fields(x) if self.rough else criterion.at(self.emulator, x, self.tolerance)
            return self._sifted(criterion.combined(each), each.isnan().any(dim=1), each[audited] > criterion.cutoff)
        x = self.emulator.predictor.prepare(x)
        undefined = ~x.sum(dim=1).isfinite()
        is_audited = torch.zeros_like(undefined).index_fill_(0, audited, True)
        rules_out = undefined.new_zeros(len(audited), len(self.plans))
        lows = highs = self._nothing_yet(x)
        for i, plan in self.plans.items():
            rows = ((self._matters(lows[-1]) | is_audited) & ~undefined).nonzero()[:, 0]
            low, high = x.new_zeros(2, len(x))
            for shortcut in plan:
                if not len(rows):
                    break
                chosen = x if len(rows) == len(x) else x.index_select(0, rows)
                least, most = criterion.bounds(i, shortcut.bracket(chosen))
                low.index_copy_(0, rows, least)
                high.index_copy_(0, rows, most)
                rows = rows[self._in_doubt(least, most, lows[-1].index_select(0, rows))]
            undefined |= (low + high).isnan()
            rules_out[:, i] = low[audited] > criterion.cutoff
            lows, highs = _insert(lows, low), _insert(highs, high)
        value = lows[-1] if self.tolerance is None else (lows[-1] + highs[-1]) / 2
        return self._sifted(value.masked_fill(undefined, torch.inf), undefined, rules_out)

    def _sifted(self, values: Tensor, undefined: Tensor, rules_out: Tensor) -> Sifted:
        decisive = rules_out & (rules_out.sum(dim=1, keepdim=True) == self.criterion.nth)
        return Sifted(values, undefined, rules_out, decisive)

    def _plan_fields(self, pilot: Tensor) -> None:
        """A field needs all its scores at once. Each gets its cheapest bracket, if together they settle most rows."""
        criterion, predictor = self.criterion, self.emulator.predictor
        if any(term.forms is None for term in criterion.fields):
            return
        columns = [*criterion.outputs, *(i for term in criterion.fields for i in term.columns)]
        prepared = predictor.prepare(pilot)
        for i in columns:
            for shortcut in sorted(predictor.shortcuts(i), key=lambda shortcut: shortcut.cost):
                bracket = shortcut.bracket(prepared)
                if (bracket.variance_high / bracket.variance_low).nanmedian() < 2:
                    self.rough[i] = shortcut
                    break
        if len(self.rough) < len(columns) or self._roughly(pilot)[1].double().mean() > 0.5:
            self.rough = {}

    def _roughly(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Every observation's implausibility from the brackets, and which rows that leaves in doubt."""
        criterion, x = self.criterion, self.emulator.predictor.prepare(x)
        bounds = [criterion.bounds(i, self.rough[column].bracket(x)) for i, column in enumerate(criterion.outputs)]
        for term in criterion.fields:
            ends = zip(*(self.rough[column].bracket(x) for column in term.columns), strict=True)
            bounds.append(term.bounds(Bracket(*(torch.stack(end).T for end in ends))))
        least, most = (torch.column_stack(end) for end in zip(*bounds, strict=True))
        return (least + most) / 2, ~settled(least, most, criterion.cutoff, self.tolerance).all(dim=1)

    def _with_fields(self, x: Tensor) -> Tensor:
        each, doubt = (torch.cat(parts) for parts in zip(*map(self._roughly, x.split(FIELD_ROWS)), strict=True))
        if len(rows := doubt.nonzero()[:, 0]):
            each[rows] = self.criterion.at(self.emulator, x[rows], self.tolerance)
        return each

    def _nothing_yet(self, x: Tensor) -> list[Tensor]:
        return [x.new_zeros(len(x))] * self.criterion.nth

    def _matters(self, reached: Tensor) -> Tensor:
        """Whether more observations could change the answer, given the implausibility `reached` so far."""
        return reached <= (self.criterion.cutoff if self.tolerance is None else torch.inf)

    def _in_doubt(self, least: Tensor, most: Tensor, reached: Tensor) -> Tensor:
        """Stated as what is settled, so that a NaN from a shortcut stays in doubt."""
        known = (least > self.criterion.cutoff) | (most <= self.criterion.cutoff)
        if self.tolerance is not None:
            known &= (most - least <= 2 * self.tolerance) | (most <= reached)
        return ~known | (least + most).isnan()

    def _plan(self, i: int, pilot: Tensor, reached: Tensor) -> list[Shortcut]:
        def in_doubt(shortcut: Shortcut) -> np.ndarray:
            return self._in_doubt(*self.criterion.bounds(i, shortcut.bracket(pilot)), reached).cpu().numpy()

        return cheapest_plan(self.plans[i], in_doubt)


def cheapest_plan(shortcuts: Sequence[Step], in_doubt: Callable[[Step], np.ndarray]) -> list[Step]:
    """The sequence that costs least, given which pilot rows each leaves in doubt. It ends with the last, exact one."""
    *rough, exact = shortcuts
    doubts: dict[Step, np.ndarray] = {}

    def cost(plan: Sequence[Step]) -> float:
        left, total = np.ones_like(next(iter(doubts.values()))), 0.0
        for shortcut in plan:
            # One more row than was seen: the pilot can miss a rare case, and an idle step is not free.
            total += shortcut.cost * (left.sum() + 1)
            left &= doubts[shortcut]
        return total + exact.cost * (left.sum() + 1)

    best: Sequence[Step] = ()
    for shortcut in sorted(rough, key=lambda shortcut: shortcut.cost):
        # Preparing a shortcut takes time too, so stop once nothing is left for the dearer ones.
        if best and not np.all([doubts[step] for step in best], axis=0).any():
            break
        doubts[shortcut] = in_doubt(shortcut)
        pool = [step for i, step in enumerate(doubts) if step in best or i >= len(doubts) - 3]
        best = min((plan for size in range(7) for plan in combinations(pool, size)), key=cost)
    return [*best, exact]


def _insert(largest: list[Tensor], values: Tensor) -> list[Tensor]:
    """Update each row's few largest values, which are held in falling order."""
    updated = []
    for held in largest:
        updated.append(torch.maximum(held, values))
        values = torch.minimum(held, values)
    return updated


AUDIT_WIDTH = 0.05
"""What each observation rules out is counted from misfits that are known to within this."""
TERM_COST = 2000
"""Of bounding one term in one row, in the units of a shortcut's cost."""
FEWEST_ROWS = 200
"""Fewer go straight to the exact step, as a shortcut has a cost for each call too."""
FEW_TERMS = (1, 2, 4, 8, 16, 32)
MANY_TERMS = 500
"""Past this many, the joint distance, whose cost is their square, is most of the work."""


class _Bounds(NamedTuple):
    misfit: Tensor
    reach: Tensor
    """Each misfit's half width."""
    value: Tensor
    doubt: Tensor


@dataclass(frozen=True, eq=False)
class _JointStep:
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
        self.plan: list[_JointStep] = []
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
            size = max(min(2048, CHUNK_BYTES // 2 // row_bytes), tile_size(x.device, row_bytes // 2))
            for tile in rows.split(size) if len(rows) else ():
                chosen, own = x.index_select(0, tile), place[tile]
                if step is None:
                    misfit = self.terms.misfit(*self._exact(chosen))
                    values[tile], undefined[tile] = self._scored(misfit), misfit.isnan().any(dim=1)
                else:
                    misfit, reach, values[tile], doubt = step.bounds(
                        step.shortcut.bracket(chosen), self.level, self.tolerance
                    )
                    doubts.append(doubt | ((own >= 0) & ~((reach.amax(dim=1) <= AUDIT_WIDTH) & step.all_terms)))
                if len(audited) and (step is None or step.all_terms):
                    misfits[own] = misfit
            rows = rows if step is None else rows[torch.cat(doubts)]
        return Sifted(values.masked_fill_(undefined, torch.inf), undefined, *self._audit(misfits[:-1]))

    def _scored(self, misfit: Tensor) -> Tensor:
        """For a verdict alone, rows that one of many terms rules out are spared the joint distance."""
        if self.tolerance is not None or len(self.terms) <= MANY_TERMS:
            return self.score(misfit)
        values = self.score.largest(misfit)
        rows = (~(values > self.level)).nonzero()[:, 0]
        return values.index_copy_(0, rows, self.score(misfit[rows]))

    def _exact(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.terms.moments(*self.plan[-1].shortcut.bracket(x)[::2]) if self.plan else self.terms.at(x)

    def _plan(self, shortcuts: list[Shortcut], pilot: Tensor) -> list[_JointStep]:
        """The steps that cost least on the pilot rows."""
        whole = self.terms.as_linear(None)
        steps = [_JointStep(shortcut, whole, self.score, True) for shortcut in shortcuts]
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
                steps[-1:-1] = [
                    _JointStep(shortcut, few, score, False) for shortcut in self.terms.shortcuts(few.columns)
                ]

        def in_doubt(step: _JointStep) -> np.ndarray:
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


class BlockSieve(NamedTuple):
    """One block's sieve, the positions of its inputs and observations, and the factor to the scale of the whole."""

    sieve: Callable[[Tensor, Tensor], Sifted]
    inputs: list[int]
    observations: list[int]
    ratio: float


def sift_blocks(
    blocks: Sequence[BlockSieve], observations: int, level: float, tolerance: float | None, x: Tensor, audited: Tensor
) -> Sifted:
    """Each row's largest implausibility over the blocks. For a verdict alone, it leaves once one rules it out."""
    values, undefined = x.new_zeros(len(x)), ~x.sum(dim=1).isfinite()
    is_audited = torch.zeros_like(undefined).index_fill_(0, audited, True)
    rules_out = undefined.new_zeros(len(audited), observations)
    mended = torch.ones_like(rules_out)
    for sieve, inputs, own, ratio in blocks:
        if not len(rows := ((values <= level) | is_audited | (tolerance is not None)).nonzero()[:, 0]):
            break
        sifted = sieve(x[:, inputs][rows], torch.searchsorted(rows, audited))
        found = sifted.implausibility * ratio
        values[rows], undefined[rows] = values[rows].maximum(found), undefined[rows] | sifted.undefined
        rules_out[:, own] |= sifted.rules_out
        passes = (found[is_audited[rows]] <= level)[:, None].repeat(1, observations)
        passes[:, own] |= sifted.decisive
        mended &= passes
    values.masked_fill_(undefined, torch.inf)
    return Sifted(values, undefined, rules_out, mended & (values[audited, None] > level))
