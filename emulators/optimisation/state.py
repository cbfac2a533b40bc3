"""The state of a search: its free parameters as a unit cube, the finished runs, and their Pareto front."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist

from emulators.core.types import Floats
from emulators.data.categories import OneHot
from emulators.data.space import Space
from emulators.design.allowed_region import AllowedRegion
from emulators.design.unit_cube import Placer
from emulators.errors import EmulatorError
from emulators.optimisation.objectives import ObservedOutput

SAME = 1e-7
"""Two points closer than this in every coordinate are one run."""
FEWEST_SOUND = 3
"""With fewer runs that worked, no surrogate is fitted, and proposals fill the space."""
AUGMENTATION = 0.02
"""The weight of the sum beside the worst objective. It breaks ties in favour of the Pareto set."""


class Cube:
    """The unit cube of the free parameters, each even on its own scale. A switch has the middles of equal cells.

    A parameter that an equation gives from the others is not free.
    """

    def __init__(self, space: Space):
        narrowed, device = space.narrowed(), torch.device("cpu")
        self.space, self.region, self._placer = space, AllowedRegion(narrowed, device), Placer(narrowed, device)
        self.free = self.region.space.lower < self.region.space.upper
        self.free[self.region.unused] = False
        if not self.free.any():
            raise EmulatorError("Every parameter has equal bounds, so there is nothing to search.")
        self.size = int(self.free.sum())
        self.levels = np.array([(p.upper - p.lower + 1) * (p.scale == "switch") for p in self.region.space])[self.free]
        """How many values each switch has, and 0 for any other parameter."""
        self.coding = OneHot.of(p.categories for p, free in zip(space, self.free, strict=True) if free)

    def features(self, unit: Floats) -> Floats:
        """What surrogates and distances see, in which each category is as far from every other."""
        if not (marked := self.coding.codes >= 0).any():
            return unit
        return np.where(marked, self.coding(np.floor(unit * self.levels)) / 2, unit[:, self.coding.owners])

    def placed(self, unit: Floats) -> Floats:
        """To the parameters' own units, fixed ones included."""
        return self.region.transform(self._whole(unit)).numpy().clip(self.space.lower, self.space.upper)

    def unit(self, x: Floats) -> Floats:
        x = np.array(x, dtype=float).reshape(-1, len(self.space))
        return self.region.inverse(torch.from_numpy(x)).numpy()[:, self.free]

    def drawn(self, unit: Floats) -> Floats:
        """Points that follow the distributions and can be run, from uniform points of the whole cube."""
        if self.region.space.constraints or self._placer.quantiles:
            unit = self.unit(self._placer(self._whole(unit)).numpy())
        return self.snapped(unit)

    def allowed(self, unit: Floats) -> np.ndarray:
        return self.region.allowed(self._whole(unit)).numpy()

    def snapped(self, unit: Floats) -> Floats:
        """Nearby points that can be run."""
        unit, switches = unit.clip(0, 1), self.levels > 0
        if self.region.space.constraints:
            unit = self.region.retracted(self._whole(unit)).numpy()[:, self.free]
        if switches.any():
            levels = self.levels[switches]
            unit[:, switches] = (np.minimum(np.floor(unit[:, switches] * levels), levels - 1) + 0.5) / levels
        return unit

    def _whole(self, unit: Floats) -> torch.Tensor:
        whole = np.zeros((len(unit), len(self.space)))
        whole[:, self.free] = unit
        return torch.from_numpy(whole)


def is_new(points: Floats, tried: Floats, tolerance: float = SAME) -> np.ndarray:
    return cdist(points, tried, "chebyshev").min(axis=1, initial=np.inf) > tolerance


class History(NamedTuple):
    """The finished runs."""

    x: Floats
    """(runs, parameters), in the parameters' own units."""
    losses: Floats
    """(runs, objectives), to be minimised. A failed run has NaN."""
    streams: Sequence[ObservedOutput] = ()
    """The outputs that give those losses, in order, where the simulator returns more than its error."""
    initial: int = 0
    """How many of the runs belong to the first design."""

    @property
    def failed(self) -> np.ndarray:
        return ~np.asarray(np.isfinite(self.losses).all(axis=1))


def pareto_set(losses: Floats) -> np.ndarray:
    """Which rows no other dominates. A row with NaN is never one."""
    kept = np.asarray(np.isfinite(losses).all(axis=1))
    left = np.flatnonzero(kept)
    left = left[np.lexsort(losses[left].T)]
    while len(left):  # In this order, nothing dominates the first that is left.
        no_better = (losses[left] >= losses[left[0]]).all(axis=1)
        kept[left[no_better]] = (losses[left[no_better]] == losses[left[0]]).all(axis=1)
        left = left[~no_better]
    return kept


def chebyshev(losses: Floats, shares: Floats) -> Callable[[Floats], Floats]:
    """The augmented Chebyshev loss of ParEGO (Knowles 2006). Each objective is scaled to its range on the front."""
    if len(shares) == 1:
        return lambda values: values[..., 0]
    front = losses[pareto_set(losses)]
    ideal, span = front.min(axis=0), np.ptp(front, axis=0)
    span = np.where(span > 0, span, np.nanmedian(losses, axis=0) - ideal)
    gain = shares / np.where(span > 0, span, np.inf)

    def loss(values: Floats) -> Floats:
        excess = (values - ideal) * gain
        # An objective with no share must not set a floor of zero.
        return excess[..., shares > 0].max(axis=-1) + AUGMENTATION * excess.sum(axis=-1)

    return loss


def chebyshev_weights(number: int, objectives: int, rng: np.random.Generator) -> Floats:
    """Weights for one proposal. Every third has one objective alone, so that the set reaches its ends."""
    return np.eye(objectives)[number // 3 % objectives] if number % 3 == 0 else rng.dirichlet(np.ones(objectives))


def compromise(losses: Floats) -> int:
    """The member of the Pareto set whose worst objective is best. With one objective, the first best row."""
    loss = chebyshev(losses, np.ones(losses.shape[1]))(losses)
    return int(np.where(pareto_set(losses), loss, np.inf).argmin())
