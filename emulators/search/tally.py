"""The scores of a study's runs, kept up to date batch by batch."""

from collections.abc import Sequence

import numpy as np

from emulators.data.checks import is_fill
from emulators.data.table import Floats
from emulators.search.goal import Goal
from emulators.search.history import Stream


class Tally:
    """All runs are scored on the same cells. One that no run has is a gap; a run that lacks any other has a fault.

    So a run is scored again only when a later one has a cell that none had before.
    `values` and `losses` are (runs, objectives), with NaN for a run that has a fault.
    """

    def __init__(self, goal: Goal):
        self.goal = goal
        self.values = self.losses = np.empty((0, 1))
        self.streams: list[Stream] = []
        self.faults: list[str] = []
        self._seen = np.zeros(0, bool)
        self._y = np.empty((0, 0))
        """The cells in use, with room for more runs."""

    def add(self, vectors: Sequence[Floats | None]) -> None:
        """From the goal's `vector` of each new run, or None for one that failed."""
        width, runs = self.goal.width, len(self.faults)
        new = np.array([np.full(width, np.nan) if one is None else one for one in vectors]).reshape(-1, width)
        # The number of a simulator's own scores is known only once a run has worked.
        before = self._seen if len(self._seen) == width else np.zeros(width, bool)
        self._seen = before | ~np.isnan(new).all(axis=0) | (not self.goal.observed)
        used = self._seen | ~self._seen.any()
        changed = not runs or (self._seen != before).any()
        if changed or runs + len(new) > len(self._y):
            earlier, self._y = self._y[:runs], np.empty((2 * runs + len(new), used.sum()))
            self._y[:runs] = np.nan
            if before.any():
                self._y[:runs, before[used]] = earlier
        y = self._y[: runs + len(new)]
        y[runs:] = new[:, used]
        if self.goal.observed:
            self._against_observed(y, used, 0 if changed else runs)
        else:
            self._own_scores(y)

    def _own_scores(self, y: Floats) -> None:
        """Whether a number is a fill value depends on all the others."""
        missing = np.asarray((np.isnan(y) | is_fill(y)).any(axis=1))
        self.values = np.where(missing[:, None], np.nan, y)
        self.losses = -self.values if self.goal.maximise else self.values
        self.faults = ["Its score is missing, or is a fill value." if bad else "" for bad in missing.tolist()]

    def _against_observed(self, y: Floats, used: np.ndarray, first: int) -> None:
        """Score the runs from `first` on."""
        self.streams = self.goal.streams(y, used)
        lacking = np.isnan(y[first:]).sum(axis=1)
        pairs = [(stream, one) for stream in self.streams for one in stream.objectives]
        values, losses = np.full((2, len(lacking), len(pairs)), np.nan)
        for i, (stream, one) in enumerate(pairs):
            arrays = stream.simulated[first:][lacking == 0], stream.observed, stream.weights
            with np.errstate(over="ignore", invalid="ignore"):
                values[lacking == 0, i], losses[lacking == 0, i] = one.score(*arrays), one.loss(*arrays)
        undefined = ~np.isfinite(losses).all(axis=1)
        values[undefined] = losses[undefined] = np.nan
        self.values = np.vstack([self.values, values]) if first else values
        self.losses = np.vstack([self.losses, losses]) if first else losses
        self.faults[first:] = [
            f"It lacks {count:,} of the {used.sum():,} observed values." if count else "Its score is not finite." * bad
            for count, bad in zip(lacking.tolist(), undefined.tolist(), strict=True)
        ]
