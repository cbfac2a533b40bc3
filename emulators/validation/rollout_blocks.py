"""A rollout of gridded sources some cells at a time, so that neither its forcing nor its result is held whole."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from emulators.core.types import Ints
from emulators.data.ensemble import LARGE_TABLE
from emulators.data.grids.forcing import DriverReader, Initial, InitialState
from emulators.data.grids.reading import RowBlock
from emulators.data.grids.sources import Opened
from emulators.emulator import Emulator
from emulators.validation.rollout import BLOCK_ROWS, Rolled, RolloutWatch, roll_cells, suggesting_initial

MARKS = {"lead": "steps since the start of the rollout", "outside": "1 if the state is outside the training range"}
"""The columns that follow each output's mean and sd."""


class BlockedRollout:
    """The arguments are those of `rollout`. Temporary files go in `folder`."""

    def __init__(
        self,
        emulator: Emulator,
        sources: Sequence[Opened],
        initial: Initial | None,
        start: int | None,
        options: Mapping[str, Any],
        folder: Path,
    ):
        self.emulator, self.folder, self.watch = emulator, folder, RolloutWatch(emulator, start)
        units = {name: emulator.units[name] for name in emulator.state}
        self.initial = None if initial is None else InitialState.read(initial, units)
        forcing, wanted = [emulator.space[name] for name in emulator.forcing], emulator.state * (initial is None)
        with suggesting_initial(wanted):
            self.reader = DriverReader(sources, forcing, emulator.units, wanted, emulator.data, options, bounded=True)

    def blocks(self) -> Iterator[RowBlock]:
        """Their columns are each output's mean and sd, and then the `MARKS`. Rows with no state are left out."""
        exact = self.reader.join.most_rows <= LARGE_TABLE
        for cell, drivers in self.reader.by_cells(BLOCK_ROWS["cpu"], self.folder):
            rolled = roll_cells(self.emulator, drivers, self.initial, exact, self.watch)
            year = drivers.labels["year"]
            known = (rolled.lead > 0) | np.isfinite(rolled.mean).any(axis=1)
            kept = np.flatnonzero(known if self.watch.start is None else known & (year >= self.watch.start))
            scenario = drivers.labels.get("scenario", np.full(len(cell), "", dtype=object))[kept]
            for name, at in pd.Series(kept).groupby(scenario, sort=False):
                rows = at.to_numpy()
                yield RowBlock(str(name), cell[rows], year[rows], _columns(rolled, rows))
        self.watch.finish()


def _columns(rolled: Rolled, rows: Ints) -> list[np.ndarray]:
    pairs = zip(rolled.mean[rows].T, rolled.sd[rows].T, strict=True)
    return [*(column for pair in pairs for column in pair), rolled.lead[rows], np.any(rolled.outside[rows], axis=1)]
