"""Answering only what is asked: each row gets the cheapest evaluation that settles it.

A predictor may offer shortcuts, which bracket an output. A verdict needs no more once the bracket is on
one side of the cutoff, and a maximum needs no more from an output that cannot be the largest. What
stays in doubt ends at the exact float64 value, so the order of work changes the time and not the verdict.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from emulators.emulator import Emulator
from emulators.matching.criterion import FIELD_ROWS, Criterion
from emulators.matching.fields import settled
from emulators.models.base import Bracket, Shortcut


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
        if best and not np.all([doubts[one] for one in best], axis=0).any():
            break
        doubts[shortcut] = in_doubt(shortcut)
        pool = [one for i, one in enumerate(doubts) if one in best or i >= len(doubts) - 3]
        best = min((plan for size in range(7) for plan in combinations(pool, size)), key=cost)
    return [*best, exact]


def _insert(largest: list[Tensor], values: Tensor) -> list[Tensor]:
    """Update each row's few largest values, which are held in falling order."""
    updated = []
    for held in largest:
        updated.append(torch.maximum(held, values))
        values = torch.minimum(held, values)
    return updated
