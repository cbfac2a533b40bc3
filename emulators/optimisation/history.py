"""What a search knows: the finished runs, and their Pareto front."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from emulators.core.types import Floats
from emulators.optimisation.objectives import Objective

FEWEST_SOUND = 3
"""With fewer runs that worked, no surrogate is fitted, and proposals fill the space."""


class ObservedOutput(NamedTuple):
    """One output of every run, at the cells that are observed."""

    simulated: Floats
    """(runs, cells)"""
    observed: Floats
    weights: Floats
    objectives: Sequence[Objective]

    def losses(self, simulated: Floats) -> Floats:
        """From (..., cells) to (..., objectives)."""
        return np.stack([one.loss(simulated, self.observed, self.weights) for one in self.objectives], axis=-1)


class History(NamedTuple):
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


AUGMENTATION = 0.02
"""The weight of the sum beside the worst objective. It breaks ties in favour of the Pareto set."""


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
    """The loss of ParEGO (Knowles 2006), with each objective in units of its range over the Pareto set."""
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


def shares_for(number: int, objectives: int, rng: np.random.Generator) -> Floats:
    """Weights for one proposal. Every third has one objective alone, so that the set reaches its ends."""
    return np.eye(objectives)[number // 3 % objectives] if number % 3 == 0 else rng.dirichlet(np.ones(objectives))


def compromise(losses: Floats) -> int:
    """The member of the Pareto set whose worst objective is best. With one objective, the first best row."""
    loss = chebyshev(losses, np.ones(losses.shape[1]))(losses)
    return int(np.where(pareto_set(losses), loss, np.inf).argmin())
