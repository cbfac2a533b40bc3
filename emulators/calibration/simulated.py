"""A table of observed series, predicted by a differentiable simulator."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.calibration.targets import Predicted, Series, Target
from emulators.data.names import Names
from emulators.data.series import Sd, SeriesSource, read_series
from emulators.data.space import SpaceLike, as_space
from emulators.errors import EmulatorError, listing
from emulators.simulators.sites import FLUX_SPACE, STREAMS, Sites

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
