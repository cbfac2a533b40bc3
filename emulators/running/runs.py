"""Batches of simulator runs."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from emulators.data.space import Space
from emulators.data.table import Floats
from emulators.errors import EmulatorError
from emulators.running.outputs import as_output


class Waiting(EmulatorError):
    """A batch has been written for the user to run."""


class Run(NamedTuple):
    member: str
    x: Floats
    output: xr.Dataset | None
    failure: str
    seconds: float


class Runner:
    def __init__(
        self, simulator: Any, space: Space, settings: Mapping[str, Any] | None = None, vectorised: bool = False
    ):
        self.simulator, self.space, self.vectorised, self.workers = simulator, space, vectorised, 1
        self.runs: list[Run] = []

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *raised: object) -> None:
        pass

    def run(self, propose: Callable[[], Floats]) -> list[Run]:
        first, x = len(self.runs), np.array(propose(), dtype=float)
        x = np.where([one.scale == "switch" for one in self.space], x.round(), x)
        for row in x:
            member = f"run{len(self.runs) + 1:04d}"
            try:
                returned = self.simulator(row[None].copy())[0] if self.vectorised else self.simulator(row.copy())
                self.runs.append(Run(member, row, as_output(returned), "", 0.0))
            except Exception as error:
                self.runs.append(Run(member, row, None, str(error) or type(error).__name__, 0.0))
        return self.runs[first:]
