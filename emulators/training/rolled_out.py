"""An emulator of rolled-out outputs: from parameters or an initial state to a later year, for given forcing."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from emulators.core.types import Floats, Ints
from emulators.data.ensemble import Ensemble
from emulators.data.grids.chains import previous
from emulators.data.grids.forcing import Drivers, Initial, are_numbers
from emulators.data.grids.sources import GridSource
from emulators.data.held_out import HeldOutErrors
from emulators.data.names import Names, select
from emulators.data.space import Space, as_space
from emulators.design.unit_cube import UniformSampler
from emulators.emulator import ROLLED_OUT, Emulator, RangeWatch
from emulators.errors import DataError, check_count, check_type, counted, listing, unknown, warn
from emulators.models.base import Moments, Predictor
from emulators.validation.bands import band_sd, past_the_bands, standardised_errors
from emulators.validation.rollout import dynamics_of, read_drivers, steps_by_block, without_state


def rolled_out(
    emulator: Emulator,
    grid: Ensemble | GridSource,
    inputs: Names | Space | Mapping[str, Any] | None = None,
    outputs: Names | None = None,
    years: int | Sequence[int] | None = None,
    *,
    cell: int | tuple[float, float] | None = None,
    scenario: str | None = None,
    initial: Initial | None = None,
    start: int | None = None,
    suffix: str = "",
    **options: Any,
) -> Emulator:
    """An emulator of a whole rollout, for one cell's forcing, on which every analysis works and gradients flow.

    Its sd is the rollout's band, and its held-out errors are those of held-out rollouts at the same lead times.

    Args:
        emulator: One that was fitted with `state`.
        grid: The forcing, as for `rollout`.
        inputs: What to vary: inputs, which then keep one value throughout, and starting states such as
            `initial(VegC)`. Names or patterns, or a space with their ranges. By default, the inputs that the forcing
            keeps constant and the training rows did not.
        outputs: Names or patterns. By default, the state.
        years: Those to predict. By default, the last.
        cell: Its label, or its (lon, lat), if the grid has several.
        scenario: Its name, if the grid has several.
        initial: As for `rollout`. It can leave out the states among `inputs`, so it is `{}` if all are.
        start: As for `rollout`.
        suffix: For the outputs' names, so that `combine` can join the emulators of several cells or scenarios.
        options: As for `rollout`.

    Returns:
        An `Emulator` with an output such as `VegC_2100` for each output and year. It has no training runs, and cannot
        be saved: save the one that it was made from.

    Raises:
        DataError: If the grid is not of one cell and scenario, a year is not reached from the start without a gap, a
            name is unknown, or nothing varies; and as `rollout` does.
        EmulatorError: If the emulator has no state.

    Example:
        >>> rows = pd.DataFrame([(cell, year) for cell in range(8) for year in range(20)], columns=["cell", "year"])
        >>> rows = rows.eval("rain = cell / 8").eval("C = 10 * rain * (1 - 0.9 ** year)")
        >>> grid = em.read_grid(rows, ["rain"], ["C"])
        >>> later = em.rolled_out(em.fit(grid, "bayesian_ridge", state=["C"]), grid, ["rain", "initial(C)"], cell=0)
        >>> round(later.predict({"rain": [0.5], "initial(C)": [5]}).mean["C_19"].item(), 2)
        5.0
    """
    dynamics = dynamics_of(emulator)
    space = None if inputs is None else _varied(emulator, inputs)
    drivers, initial = _read_the_rest(emulator, grid, {own.name: own.lower for own in space or ()}, initial, options)
    x, reached, last = _one_run(emulator, _in_cell(drivers, cell), scenario, initial, start)
    wanted = [last] if years is None else [check_count("years", year, -(10**6)) for year in np.ravel(years).tolist()]
    if not wanted or not set(wanted) <= set(reached):
        raise DataError(f"The rollout runs from {reached[0]} to {reached[-1]} with no gap. Choose `years` among those.")
    leads = np.unique([reached.index(year) + 1 for year in wanted])
    x, columns = x[: leads[-1]], emulator.positions(select(outputs or dynamics.state, emulator.outputs, "output"))
    space = space or _varied(emulator, _constant(emulator, x))
    places, watch = _places(emulator, space), RangeWatch(emulator)
    watch.see_array(np.where(places.any(axis=0), np.nan, without_state(emulator, x)))
    watch.warn()
    if notes := past_the_bands(emulator, int(leads[-1])):
        warn(notes[0])
    check_type("suffix", suffix, str)
    specs = [
        replace(emulator.specs[i], name=f"{emulator.outputs[i]}_{reached[lead - 1]}{suffix}")
        for lead in leads
        for i in columns
    ]
    own = replace(emulator, predictor=deepcopy(emulator.predictor))
    whole = Emulator(RolloutPredictor(own, x, places, leads, columns), space, specs, emulator.device, ROLLED_OUT)
    return _with_errors(whole, standardised_errors(emulator, leads)[..., columns])


def _read_the_rest(
    emulator: Emulator,
    grid: Ensemble | GridSource,
    varied: Mapping[str, float],
    initial: Initial | None,
    options: Mapping[str, Any],
) -> tuple[Drivers, Initial | None]:
    """The forcing and the initial state. Neither needs what is `varied`, whose values here only hold its place."""
    starts = {name: varied[f"initial({name})"] for name in emulator.state if f"initial({name})" in varied}
    if are_numbers(initial):
        initial = {**starts, **initial}
    rest = [name for name in emulator.forcing if name not in varied] or emulator.forcing
    drivers = read_drivers(emulator, grid, initial is None, options, rest)
    x = pd.DataFrame(drivers.x, columns=rest).assign(**varied)[emulator.forcing].to_numpy()
    return drivers._replace(x=x), initial


def _in_cell(drivers: Drivers, cell: int | tuple[float, float] | None) -> Drivers:
    labels = drivers.labels
    if cell is None or "cell" not in labels:
        chosen = np.ones(len(drivers.x), dtype=bool)
    elif np.shape(cell) == (2,) and "lon" in labels:
        lon, lat = np.asarray(cell, dtype=float)
        chosen = (np.abs((labels["lon"] - lon + 180) % 360 - 180) < 0.005) & (np.abs(labels["lat"] - lat) < 0.005)
    else:
        chosen = np.isin(labels["cell"], cell)
    if (count := len(np.unique(labels.get("cell", np.zeros(len(chosen)))[chosen]))) != 1:
        raise DataError(
            f"The forcing must be that of one cell, and {counted(count, 'cell')} of the grid would do. "
            "Choose one with `cell`: its label, or its (lon, lat)."
        )
    return Drivers(drivers.x[chosen], drivers.y[chosen], [], {name: own[chosen] for name, own in labels.items()})


def _one_run(
    emulator: Emulator, drivers: Drivers, scenario: str | None, initial: Initial | None, start: int | None
) -> tuple[Floats, list[int], int]:
    """The inputs (steps, inputs) of the scenario's first chain, each step's year, and the scenario's last year."""
    for rows, every, steps in steps_by_block(emulator, drivers, initial, start):
        chains = steps.chains if scenario is not None else steps.chains.distinct()
        names = [chains.scenarios[i] for i in np.unique(chains.scenario)]
        if scenario is None and len(names) > 1:
            raise DataError(f"The forcing must be that of one scenario. Choose `scenario` from {listing(names)}.")
        if scenario is not None and scenario not in names:
            raise DataError(unknown("scenario", scenario, names))
        first = np.argmax(chains.scenario == chains.scenarios.index(scenario or names[0]))
        own = chains.rows[first : chains.last[first] + 1]
        year = drivers.labels["year"][rows]
        return steps.x[own], year[steps.rows[own]].tolist(), int(year[every.rows[every.run == chains.run[first]]].max())
    raise DataError(f"Nothing can be rolled out. Give {listing(emulator.state)} in the grid, or as `initial`.")


def _with_starts(emulator: Emulator) -> tuple[Space, list[str]]:
    """The inputs, with the previous state named as a start; and those of them that can be varied."""
    space = emulator.space.renamed({previous(name): f"initial({name})" for name in emulator.state})
    return space, [*emulator.forcing, *space.names[-len(emulator.state) :]]


def _constant(emulator: Emulator, x: Floats) -> list[str]:
    """The inputs that these steps keep constant, and the training rows did not."""
    space, available = _with_starts(emulator)
    inputs = [name for name, own in zip(emulator.forcing, x.T, strict=False) if name in space.free and not np.ptp(own)]
    if not inputs:
        raise DataError(f"No input is constant in this forcing. Name those to vary, from {listing(available, 30)}.")
    return inputs


def _varied(emulator: Emulator, inputs: Names | Space | Mapping[str, Any]) -> Space:
    space, available = _with_starts(emulator)
    if isinstance(inputs, Space | Mapping):
        ranges = as_space(inputs).spelt_as(available)
        return space.select(select(ranges.names, available, "input")).updated(ranges)
    return space.select(select(inputs, available, "input"))


def _places(emulator: Emulator, varied: Space) -> Floats:
    """A matrix (what varies, the emulator's inputs) that puts each in its places."""
    names = _with_starts(emulator)[0].names
    places = np.eye(len(names))[[names.index(name) for name in varied.names]]
    for lag in dynamics_of(emulator).lagged:
        places[:, names.index(lag.name)] = places[:, lag.source]
    return places


class RolloutPredictor(Predictor):
    """Steps an emulator through `steps` (steps, its inputs), with its own inputs in their `places`.

    Its outputs are the `columns` at each of the `leads` in turn.
    """

    steps: Tensor
    places: Tensor
    state: Tensor
    columns: Tensor
    memory: Tensor

    def __init__(self, emulator: Emulator, steps: Floats, places: Floats, leads: Ints, columns: list[int]):
        state = emulator.positions(emulator.state)
        super().__init__(
            steps=emulator.tensor(np.where(places.any(axis=0), 0, np.nan_to_num(steps))),
            places=emulator.tensor(places),
            state=torch.tensor(state, device=emulator.device),
            columns=torch.tensor(columns, device=emulator.device),
            memory=emulator.tensor(np.isin(np.arange(emulator.layout.size), state)),
        )
        self.emulator, self.one_step, self.leads = emulator, emulator.predictor, leads
        self.row_bytes = emulator.predictor.row_bytes + 64 * len(leads) * emulator.layout.size

    def forward(self, x: Tensor) -> Moments:
        return self._banded(*self._rolled(x, self.one_step))

    def rough(self, x: Tensor) -> Moments:
        return self._banded(*self._rolled(x, self.one_step.rough))

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        def step(inputs: Tensor) -> Moments:
            mean = self.one_step.mean(inputs, exact=exact)
            return mean, torch.zeros_like(mean)

        return self._rolled(x, step)[0].index_select(2, self.columns).flatten(1)

    def _rolled(self, x: Tensor, step: Callable[[Tensor], Moments]) -> Moments:
        """Each (rows, leads, the step's outputs). The variance is as the bands take it."""
        varied, states, found = x @ self.places, len(self.state), []
        mean, variance = step(varied + self.steps[0])
        for lead in range(1, len(self.steps) + 1):
            if lead in self.leads:
                found.append((mean, variance))
            if lead < len(self.steps):
                forcing = (varied + self.steps[lead])[:, :-states]
                mean, new = step(torch.cat([forcing, mean.index_select(1, self.state)], dim=1))
                variance = new.lerp(variance, self.memory * (lead / (lead + 1)))
        means, variances = zip(*found, strict=True)
        return torch.stack(means, dim=1), torch.stack(variances, dim=1)

    def _banded(self, mean: Tensor, variance: Tensor) -> Moments:
        sd = band_sd(self.emulator, self.leads, variance)
        return mean.index_select(2, self.columns).flatten(1), sd.index_select(2, self.columns).flatten(1).square()


@torch.no_grad()
def _with_errors(whole: Emulator, z: Floats) -> Emulator:
    """Synthetic runs: points of the space, each with the standardised errors `z` of one held-out rollout."""
    x = UniformSampler(whole.space, 0, whole.device)(torch.arange(len(z), device=whole.device))
    mean, variance = (part.cpu().numpy() for part in whole.moments(x))
    error, label = z.reshape(len(z), -1) * np.sqrt(variance), "held-out rollouts, at the same lead times"
    errors = HeldOutErrors.from_errors([""] * len(z), x.cpu().numpy(), mean + error, error, np.sqrt(variance), label)
    return replace(whole, held_out=errors)
