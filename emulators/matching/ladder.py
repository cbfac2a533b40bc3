"""Uniform points of a region too small for rejection, and its volume, by a ladder of falling cutoffs.

This is subset simulation (Au and Beck 2001). Each rung keeps the least implausible points, copies them, and moves
the copies about within that rung's cutoff. The volume is the product of the shares kept.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.design.sampling import Placer
from emulators.matching.candidates import PILOT_ROWS
from emulators.matching.history import TOLERANCE
from emulators.matching.moves import Mover
from emulators.matching.region import Region
from emulators.progress import progress

KEPT = 0.25
"""The share of points that each rung keeps."""
MOST_RUNGS = 40
"""That reaches a volume of 1e-24."""


class Descent(NamedTuple):
    points: Tensor
    """In the parameters' own units. If the cutoff was not `reached`, the one least implausible point."""
    reached: bool
    fraction: float
    """The volume within the last cutoff."""
    error: float
    cutoffs: list[float]
    least: float


def descend(region: Region, count: int, seed: int) -> Descent:
    generator = torch.Generator(region.device).manual_seed(seed)
    placer, mover = Placer(region.space, region.device), Mover(len(region.space), generator)

    def place(unit: Tensor) -> Tensor:
        return placer(unit.clone())

    def mixed(unit: Tensor, level: float) -> Tensor:
        judge = region.judge(level, None, place(unit[:: len(unit) // PILOT_ROWS + 1]))
        rounds, renewed = (30, 0.99) if level == region.cutoff else (8, 0.8)
        return mover.mix(unit, lambda points: judge(place(points)) <= level, rounds, renewed)

    unit = torch.rand(count, len(region.space), generator=generator, dtype=torch.float64, device=region.device)
    ancestors = numbers = torch.arange(count, device=region.device)
    fraction, cutoffs = 1.0, list[float]()
    with progress("Lowering the cutoff", MOST_RUNGS) as update:
        while region.cutoff not in cutoffs:
            update(len(cutoffs))
            x = place(unit)
            values = region.judge(region.cutoff, TOLERANCE, x[:: count // PILOT_ROWS + 1])(x)
            level = _next_level(values, region.cutoff)
            if level is None or (level > region.cutoff and _out_of_reach([*cutoffs, level], region.cutoff)):
                return Descent(x[values.argmin()][None], False, fraction, 0.0, cutoffs, float(values.min()))
            kept = (values <= level).nonzero()[:, 0]
            fraction *= len(kept) / count
            cutoffs.append(level)
            # Copies stay side by side, so the two halves of the population have different parents.
            parents = kept[numbers * len(kept) // count]
            unit, ancestors = mixed(unit[parents], level), ancestors[parents]
    # Chan and Lai's (2013) variance, from how unevenly the first points have left descendants.
    error = fraction * float((ancestors.bincount(minlength=count) / count - 1 / count).norm())
    shuffled = unit[torch.randperm(count, generator=generator, device=region.device)]
    return Descent(place(shuffled), True, fraction, error, cutoffs, float(values.min()))


def _next_level(values: Tensor, cutoff: float) -> float | None:
    """Where most points share the highest value, as with switches, the next one down. None if all share it."""
    level, highest = float(values.kthvalue(int(KEPT * len(values))).values), float(values.max())
    if level >= highest > cutoff:
        lower = values[values < highest]
        if not len(lower):
            return None
        level = float(lower.max())
    return max(level, cutoff)


def _out_of_reach(cutoffs: list[float], target: float) -> bool:
    """Whether the rungs are closing up, and would stop short of the target even at their present spacing."""
    if len(cutoffs) < 9:
        return False
    earlier, lately = cutoffs[-7] - cutoffs[-4], cutoffs[-4] - cutoffs[-1]
    left = MOST_RUNGS - len(cutoffs)
    return left < 0 or (lately <= earlier < math.inf and cutoffs[-1] - left * lately / 3 > target)
