"""What a strategy knows of the finished runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emulators.data.table import Floats
from emulators.search.objectives import Objective

FEWEST_SOUND = 3
"""With fewer runs that worked, no surrogate is fitted, and proposals fill the space."""


class Stream(NamedTuple):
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
    streams: Sequence[Stream] = ()
    """The outputs that give those losses, in order, where the simulator returns more than its error."""
    initial: int = 0
    """How many of the runs belong to the first design."""

    @property
    def failed(self) -> np.ndarray:
        return ~np.asarray(np.isfinite(self.losses).all(axis=1))
