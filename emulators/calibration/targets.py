"""Calibration targets: one list of observed values, and a differentiable simulator that predicts them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.types import Floats
from emulators.data.names import Names
from emulators.data.observed_series import Sd, SeriesSource, read_series
from emulators.data.space import Space, SpaceLike, as_space
from emulators.errors import EmulatorError, listing
from emulators.simulators.sites import FLUX_SPACE, STREAMS, Sites


class Predicted(NamedTuple):
    mean: Tensor
    """(runs, values)."""
    variance: Tensor
    """(runs or 1, values): the emulator's."""


class LinearCells(NamedTuple):
    """The last of a target's values, where their means and variances are linear in those of some scores."""

    centre: Tensor
    loadings: Tensor
    """(scores, cells)."""
    residual: Tensor
    squares: Tensor
    """(scores, cells): the variance is `residual` plus the product of the scores' with this."""
    reduced: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From (runs, parameters) to the means and variances of the other values, and then of the scores."""


@dataclass(frozen=True)
class Series:
    """Values at one site whose neighbours may err alike: a stream's, in time or on a grid, or a run of scalars."""

    rows: np.ndarray
    """Among the target's values."""
    cells: np.ndarray
    """Their positions in the flattened grid."""
    shape: tuple[int, ...]
    stem: str | None = None
    """For scalars, the part of their names that they share."""


class Target(ABC):
    kind: str
    """`emulator` or `simulator`: whose predictions these are."""
    smooth = True
    """False for trees, which are flat between their steps."""
    collapses = False
    """Whether some runs collapse, and the observations show that the truth did not."""
    space: Space
    device = torch.device("cpu")
    sites: list[str]
    streams: dict[str, str]
    """With their units."""
    outputs: list[str]
    """All that the model gives, observed or not."""
    values: pd.DataFrame
    """Columns site and stream (both as positions), label, observed, sd, discrepancy, weight and held_out."""
    series: list[Series]
    linear: LinearCells | None = None
    """Only with one site, and no value held out."""

    @cached_property
    def shared(self) -> Floats:
        """(held-out runs, values): an emulator's errors in its own sds. Their outer products sum to a correlation."""
        return np.zeros((0, len(self.values)))

    @cached_property
    def independent(self) -> Floats:
        """(values,): the further share of an emulator's variance that each value has to itself."""
        return np.ones(len(self.values))

    @cached_property
    def unseen(self) -> Floats:
        """(values,): the part of that which stands for gaps in the held-out runs."""
        return self.independent

    @abstractmethod
    def predict(self, x: Tensor) -> Predicted:
        """At every parameter in its own units: (runs, 1, parameters), or (runs, sites, parameters) to vary by site."""

    def collapse_chance(self, x: Tensor) -> Tensor:
        """(runs, sites): the probability that a run collapses, if the target `collapses`."""
        return x.new_zeros(len(x), len(self.sites))

    def fields(self, columns: pd.DataFrame) -> dict[str, xr.Dataset]:
        """These columns, which follow `values`, on the grid of each stream that has one."""
        return {}

    def check_range(self, x: Tensor) -> None:
        """Warn if a parameter set (1, parameters) is one that the model knows nothing of."""
        return


Simulator: TypeAlias = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
"""From a tensor (runs, 1) for each parameter, to a tensor (runs, rows of the table) for each stream."""


class SimulatedTarget(Target):
    """Its `values` have the further column `row`, which is each value's row of `table`."""

    kind = "simulator"
    table: xr.Dataset
    """Over `row`, observed or not, with the coordinate `site`, and `time` if the rows have one."""

    def __init__(
        self,
        simulator: Simulator | Sites,
        observations: SeriesSource | None,
        space: SpaceLike | None,
        streams: Names | None,
        sd: Sd,
    ):
        self._simulator = simulator
        if isinstance(simulator, Sites):
            if observations is not None:
                raise EmulatorError("Sites holds its own observations. Leave them out.")
            observations = simulator.months
            space = FLUX_SPACE if space is None else FLUX_SPACE.updated(as_space(space))
        if observations is None or space is None:
            raise EmulatorError("A simulator needs a table of observations, and its parameters' ranges as space.")
        self.space = as_space(space)
        self.streams = {}  # One run tells which there are.
        middle = torch.tensor((self.space.lower + self.space.upper) / 2)
        self.table, steps, values, units = read_series(
            observations, list(self._simulate(middle[None, None])), streams, sd
        )
        self.streams = {name: STREAMS[name] for name in units} if isinstance(simulator, Sites) else units
        self._rows = self.table.sizes["row"]
        self.outputs = list(self.simulate_all(middle[None]))

        rows, names = values["row"].to_numpy(), list(units)
        site, found = pd.factorize(self.table["site"].to_numpy()[rows], sort=True)
        labels = [f"{names[stream]}[{row}]" for stream, row in zip(values["stream"], rows, strict=True)]
        self.values, self.sites = values.assign(site=site, label=labels, weight=1.0), found.tolist()
        self._columns = torch.tensor(values["stream"].to_numpy() * self._rows + rows)
        self._site = torch.tensor(site)

        fitted, steps = self.values[~self.values["held_out"]], steps[rows]
        self.series = [
            Series(own, steps[own], (int(steps[own].max()) + 1,))
            for own in map(np.asarray, fitted.groupby(["site", "stream"]).groups.values())
        ]

    def predict(self, x: Tensor) -> Predicted:
        streams = self._simulate(x)
        mean = torch.cat([streams[name] for name in self.streams], dim=-1).double()
        if len(mean) == len(x):
            mean = mean[:, self._columns]
        else:  # Each site's parameters were run everywhere.
            mean = mean.unflatten(0, x.shape[:2])[:, self._site, self._columns]
        return Predicted(mean, mean.new_zeros(1, mean.shape[1]))

    def simulate_all(self, x: Tensor) -> dict[str, Tensor]:
        """Every stream, fitted or not, at every row of `table`: (runs, rows), from x (runs, parameters) in own units.

        What the simulator returns in another shape, such as one number a run, is no stream, and is left out.
        """
        shapes = {(len(x), self._rows), (1, self._rows), (self._rows,)}
        return {
            name: values.double().expand(len(x), -1)
            for name, values in self._simulate(x[:, None]).items()
            if isinstance(values, Tensor) and values.shape in shapes
        }

    def _simulate(self, x: Tensor) -> Mapping[str, Tensor]:
        if isinstance(self._simulator, Sites):
            return self._simulator.simulate(dict(zip(self.space.names, x.unbind(-1), strict=True)))
        x = x.flatten(0, 1)
        try:
            streams = self._simulator({name: x[:, [i]] for i, name in enumerate(self.space.names)})
        except Exception as error:
            raise EmulatorError(
                f"The simulator raised {type(error).__name__}: {error}. It is given a tensor (runs, 1) for each of "
                f"{listing(self.space.names)}."
            ) from error
        if not isinstance(streams, Mapping):
            raise EmulatorError(
                "A simulator returns a tensor for each stream, by name. Wrap a function of one tensor in from_function."
            )
        streams = {name: torch.tensor(one) if isinstance(one, np.ndarray) else one for name, one in streams.items()}
        for name in self.streams:
            if not isinstance(values := streams[name], Tensor) or values.shape != (len(x), self._rows):
                found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise EmulatorError(
                    f"The simulator must give {name!r} as a tensor (runs, rows of the table), here "
                    f"{(len(x), self._rows)}, not {found}."
                )
        return streams
