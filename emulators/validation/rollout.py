"""Rollouts: an emulator with state, fed its own predictions step after step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from emulators.core.progress import progress
from emulators.core.types import Floats, Ints
from emulators.data.ensemble import LARGE_TABLE, Ensemble
from emulators.data.grids.chains import Chains, Steps, first_of_each, previous
from emulators.data.grids.forcing import Drivers, Initial, InitialState
from emulators.data.grids.sources import GridSource
from emulators.data.sums import with_sums
from emulators.emulator import Emulator, Prediction, RangeWatch
from emulators.errors import DataError, EmulatorError, check_count, check_type, counted, listing, warn
from emulators.models.budgets import Projection
from emulators.models.stepped import Dynamics
from emulators.validation.bands import band_sd, past_the_bands

BLOCK_ROWS = {"cpu": 2**18, "cuda": 2**22}
"""Whole cells are rolled out together, about so many rows at a time."""
_LABELS = ("cell", "lon", "lat", "year", "scenario")


def rollout(
    emulator: Emulator,
    grid: Ensemble | GridSource,
    *,
    initial: Initial | None = None,
    start: int | None = None,
    exact: bool | None = None,
    **options: Any,
) -> Prediction:
    """Roll an emulator with state out: step each cell and scenario through its forcing, from its own last state.

    A gap in the years is never bridged. The rollout starts again after it, from the next state that the grid has.
    Warnings count such starts, the rows that no start reaches, and those outside the training range.

    Args:
        emulator: One that was fitted with `state`.
        grid: Rows from `read_grid`; or its sources, which then need only the forcing.
        initial: The state one step before each cell's first row: a number for each name, or a source with a row for
            each cell. By default, the grid's own state in each cell's first year.
        start: The year whose state to start from. Earlier rows only give the lagged inputs.
        exact: Whether a net works in float64. By default it does for up to 20,000 rows, as in `predict`.
        options: `units`, `rename`, `where`, `disturbed` and `initial_year`, for reading sources as `read_grid` does.

    Returns:
        A `Prediction` with a row for each of the grid's. The rows are labelled with `cell`, `year`, and where known
        `lon`, `lat` and `scenario`; `lead`, the steps since the start; and `outside`, whether the state has left the
        training range. A row whose lead is 0 has the grid's own values and an sd of 0, or NaN if it has none.

    Raises:
        DataError: If the grid has no years, lacks an input or has it in other units, has another step than the
            training rows, or has no state to start from; or if `initial` is out of bounds, or the step after it has
            no forcing.
        EmulatorError: If the emulator has no state.

    Example:
        >>> rows = pd.DataFrame([(cell, year) for cell in range(8) for year in range(20)], columns=["cell", "year"])
        >>> rows = rows.eval("rain = cell / 8").eval("C = 10 * rain * (1 - 0.9 ** year)")
        >>> grid = em.read_grid(rows, ["rain"], ["C"])
        >>> emulator = em.fit(grid, "bayesian_ridge", state=["C"])
        >>> forcing = pd.DataFrame({"cell": 1, "year": range(3), "rain": 0.5})
        >>> em.rollout(emulator, forcing, initial={"C": 0}).mean["C"].round(3).values.tolist()
        [0.5, 0.95, 1.355]
    """
    drivers = read_drivers(emulator, grid, initial is None, options)
    rolled = roll_grid(emulator, drivers, initial, start, exact)
    labels = {name: drivers.labels[name] for name in _LABELS if name in drivers.labels}
    labels |= {"lead": rolled.lead, "outside": np.any(rolled.outside, axis=1)}
    coords = {name: (emulator.row_dim, values) for name, values in labels.items() if name not in emulator.outputs}
    mean = emulator.labelled(rolled.mean, pd.Index(drivers.members, dtype=object)).assign_coords(coords)
    return Prediction(mean, mean.copy(data=dict(zip(emulator.outputs, rolled.sd.T, strict=True))))


def predict_rows(emulator: Emulator, rows: Ensemble) -> tuple[Floats, Floats]:
    """The mean and sd (rows, columns) to score. With state they are a rollout's, and NaN where that starts."""
    if not needs_rollout(emulator, rows):
        return emulator.predict_columns(rows.inputs_in(emulator.space))
    mean, sd, lead, *_ = roll_grid(emulator, read_drivers(emulator, rows, True, {}), None, None, None)
    mean[lead == 0] = np.nan
    return mean, sd


def needs_rollout(emulator: Emulator, rows: Ensemble) -> bool:
    """Rows that have their own previous state are single steps."""
    return any(previous(name) not in rows.inputs for name in emulator.state)


def dynamics_of(emulator: Emulator) -> Dynamics:
    if (dynamics := check_type("emulator", emulator, Emulator).dynamics) is None:
        raise EmulatorError("This emulator has no state to roll out. Fit one with state=[...], or use predict.")
    return dynamics


def read_drivers(
    emulator: Emulator,
    grid: Ensemble | GridSource,
    state: bool,
    options: Mapping[str, Any],
    names: Sequence[str] | None = None,
) -> Drivers:
    """The forcing, or just its `names`, and the outputs that a grid has. Sources are asked only for the `state`."""
    dynamics = dynamics_of(emulator)
    forcing = [emulator.space[name] for name in names or emulator.forcing]
    if not isinstance(grid, Ensemble):
        wanted = dynamics.state if state else []
        with suggesting_initial(wanted):
            return Drivers.read(grid, forcing, emulator.units, wanted, emulator.training_data(), options)
    if options:
        raise EmulatorError(f"These rows have been read already, so give {listing(options)} to read_grid.")
    return Drivers.of(with_sums(grid, emulator.derived, emulator.layout), forcing, emulator.units)


@contextmanager
def suggesting_initial(wanted: Sequence[str]) -> Iterator[None]:
    """Add the other cure to the message of a source that lacks one of the `wanted` states."""
    try:
        yield
    except DataError as error:
        if not any(repr(name) in str(error) for name in wanted):
            raise
        raise DataError(f"{error} To roll out from forcing alone, give the state as `initial`.") from error


class Rolled(NamedTuple):
    """Rollouts, with a row for each of a grid's."""

    mean: Floats
    sd: Floats
    lead: Ints
    origin: Ints
    """The row that it started from. It means nothing where the initial state was given."""
    outside: np.ndarray
    """(rows, outputs): whether a state is outside the training range."""


def roll_grid(
    emulator: Emulator, drivers: Drivers, initial: Initial | None, start: int | None, exact: bool | None
) -> Rolled:
    watch = RolloutWatch(emulator, start)
    exact = len(drivers.x) <= LARGE_TABLE if exact is None else check_type("exact", exact, bool)
    rolled = roll_cells(emulator, drivers, initial, exact, watch)
    watch.finish()
    return rolled


def roll_cells(
    emulator: Emulator, drivers: Drivers, initial: Initial | InitialState | None, exact: bool, watch: "RolloutWatch"
) -> Rolled:
    """Where scenarios share a row but not its past, the row has the longest of their rollouts."""
    mean, (lead, origin) = drivers.y.copy(), np.zeros((2, len(drivers.x)), dtype=np.int64)
    for name, total in emulator.derived.items():
        columns, weights = total.on(emulator.layout)
        mean[:, emulator.outputs.index(name)] = mean[:, columns] @ weights
    sd = np.abs(0 * mean)
    for rows, chains, steps in steps_by_block(emulator, drivers, initial, watch.start):
        own, at = steps.chains, first_of_each(steps.chains.rows)
        watch.restarts += int((~own.follows[1:] & (np.diff(own.run) == 0)).sum())
        # The state is judged once it is known, and the forcing here.
        watch.forcing.see_array(without_state(emulator, steps.x))
        moments = roll(emulator, steps.x, own, exact=exact)
        chosen = np.lexsort((-at, own.lead[at]))
        at, target = at[chosen], rows[steps.rows[chosen]]
        lead[target], origin[target] = own.lead[at] + 1, rows[chains.rows[steps.entries[own.first[at]] - 1]]
        mean[target], variance = moments.at(at)
        sd[target] = band_sd(emulator, lead[target], torch.from_numpy(variance)).numpy()
    _close_at_start(emulator, drivers.x, mean, lead == 0)
    rolled = Rolled(mean, sd, lead, origin, outside_range(emulator, mean) & (lead > 0)[:, None])
    watch.see(rolled, drivers.labels["year"])
    return rolled


def without_state(emulator: Emulator, x: Floats) -> Floats:
    """The inputs of steps, with NaN for the previous state."""
    return np.where(np.arange(x.shape[1]) < x.shape[1] - len(emulator.state), x, np.nan)


def _close_at_start(emulator: Emulator, forcing: Floats, mean: Floats, starts: np.ndarray) -> None:
    """The grid closes its budgets only to its printed digits. Where outputs beside the state can mend that, they do."""
    if not (budgeted := emulator.budgeted):
        return
    specs, state = emulator.underived.specs, set(emulator.state)
    free = {spec.name for spec in specs} - state
    known = free | state | set(emulator.forcing)
    if not (budgets := [own for own in budgeted.projection.budgets if known >= {*own.names} and free & {*own.names}]):
        return
    sd = [
        0.0 if spec.name in state else size for spec, size in zip(specs, budgeted.projection.sd.tolist(), strict=True)
    ]
    closed = Projection(budgets, emulator.forcing, specs, sd)(torch.tensor(forcing[starts]), torch.tensor(mean[starts]))
    kept = np.isnan(closed.numpy()) | ~np.isin(emulator.outputs, list(free))
    mean[starts] = np.where(kept, mean[starts], closed.numpy())


def steps_by_block(
    emulator: Emulator, drivers: Drivers, initial: Initial | InitialState | None, start: int | None
) -> Iterator[tuple[Ints, Chains, Steps]]:
    """For some whole cells at a time: their rows of the grid, their chains, and the steps to take."""
    dynamics = dynamics_of(emulator)
    Chains.check(drivers.labels)
    start = None if start is None else check_count("start", start, -1_000_000, 1_000_000)
    units = dict(zip(dynamics.state, emulator.units_of(dynamics.state), strict=True))
    given = None if initial is None else InitialState.read(initial, units)
    cell = pd.factorize(drivers.labels["cell"])[0]
    block = (np.bincount(cell).cumsum() // BLOCK_ROWS.get(emulator.device.type, BLOCK_ROWS["cpu"]))[cell]
    groups = pd.Series(block).groupby(block).indices.values()
    with progress("Rolling out", len(groups)) as update:
        for number, rows in enumerate(groups):
            update(number)
            labels = {name: values[rows] for name, values in drivers.labels.items()}
            whole = Chains.of(labels, dynamics.step)
            if not whole.follows.any() and (np.diff(whole.run) == 0).any():
                continue  # These rows have a longer step.
            # A row with no forcing is a gap.
            chains = whole.take(np.flatnonzero(np.isfinite(drivers.x[rows]).all(axis=1)[whole.rows]))
            before = chains.before(drivers.y[np.ix_(rows, emulator.positions(dynamics.state))])
            due = np.full(len(chains), True) if start is None else labels["year"][chains.rows] - chains.step >= start
            before[~due] = np.nan
            if given is not None:
                first = np.flatnonzero(due)[np.diff(chains.run[due], prepend=-1) != 0]
                begins = labels["year"][whole.rows[np.searchsorted(whole.run, chains.run[first])]] - chains.step
                years = begins if start is None else np.full_like(begins, start)
                before[first] = given.before(chains, first, labels, years)
                _check_bounds(emulator, before[first])
            if len((steps := Steps.of(chains, drivers.x[rows], before, dynamics.lagged)).x):
                yield rows, chains, steps


def _check_bounds(emulator: Emulator, initial: Floats) -> None:
    for column, values in zip(emulator.positions(emulator.state), initial.T, strict=True):
        spec = emulator.specs[column]
        if len(wrong := values[(values < spec.bounds[0]) | (values > spec.bounds[1])]):
            raise DataError(f"The initial state has {spec.name} = {wrong[0]:g}, outside its bounds {spec.bounds}.")


class Trajectories(NamedTuple):
    """What `roll` found at each distinct step, as (steps, outputs); and which of those each entry is."""

    mean: Floats
    variance: Floats
    """That of one step. For a state, its mean over the steps so far."""
    step: Ints

    def at(self, entries: Ints | slice = slice(None)) -> tuple[Floats, Floats]:
        return self.mean[self.step[entries]], self.variance[self.step[entries]]


@torch.no_grad()
def roll(emulator: Emulator, x: Floats, chains: Chains, *, exact: bool) -> Trajectories:
    """Step along chains whose `rows` are those of `x`. Only the first of each takes its previous state from there.

    All chains take a step together, on the device. A past that they share is stepped once.
    """
    number = pd.factorize(chains.past)[0]
    entries = first_of_each(number)
    order = np.argsort(chains.lead[entries], kind="stable")
    step, entries = np.argsort(order)[number], entries[order]
    sizes, states = np.bincount(chains.lead[entries]).tolist(), len(emulator.state)
    inputs = torch.from_numpy(x[chains.rows[entries]]).to(emulator.device)
    parents = torch.from_numpy(step[entries - 1]).to(emulator.device)
    columns = torch.tensor(emulator.positions(emulator.state), device=emulator.device)
    mean, variance = inputs.new_empty(2, len(inputs), emulator.layout.size)
    memory = inputs.new_zeros(emulator.layout.size).index_fill_(0, columns, 1)
    predictor, most = emulator.predictor, emulator.chunk_rows
    evaluate = predictor.forward if exact else predictor.rough
    levels = zip(*(values.split(sizes) for values in (inputs, parents, mean, variance)), strict=True)
    for lead, (own, parent, new, spread) in enumerate(levels):
        if lead:
            own[:, -states:] = mean.index_select(0, parent).index_select(1, columns)
        moments = evaluate(own) if len(own) <= most else predictor.in_chunks(own, evaluate)
        new.copy_(moments[0])
        spread.copy_(
            moments[1].lerp(variance.index_select(0, parent), memory * (lead / (lead + 1))) if lead else moments[1]
        )
    return Trajectories(mean.cpu().numpy(), variance.cpu().numpy(), step)


def outside_range(emulator: Emulator, mean: Floats) -> np.ndarray:
    """(rows, outputs): the states that the emulator was never trained on, either before a step or after one."""
    watch, outside = RangeWatch(emulator), np.zeros(mean.shape, dtype=bool)
    for name in emulator.state:
        i, j, seen = emulator.inputs.index(previous(name)), emulator.outputs.index(name), emulator.training_data()
        after = seen.columns([name])
        low, high = min(float(watch.low[i]), np.nanmin(after)), max(float(watch.high[i]), np.nanmax(after))
        outside[:, j] = ~((mean[:, j] >= low) & (mean[:, j] <= high))
    return outside


class RolloutWatch:
    """Counts what befalls the rollouts of many blocks of cells, for one warning at the end."""

    def __init__(self, emulator: Emulator, start: int | None):
        self.emulator, self.start, self.forcing = emulator, start, RangeWatch(emulator)
        self.restarts = self.lost = self.outside = self.longest = 0
        self.left, self.soonest = np.zeros(len(emulator.outputs), dtype=bool), np.inf

    def see(self, rolled: Rolled, year: Ints) -> None:
        lost = np.isnan(rolled.mean[:, self.emulator.positions(self.emulator.state)]).any(axis=1) & (rolled.lead == 0)
        self.lost += int((lost if self.start is None else lost & (year > self.start)).sum())
        outside = rolled.outside.any(axis=1)
        self.outside += int(outside.sum())
        self.left |= rolled.outside.any(axis=0)
        self.soonest = rolled.lead[outside].astype(float).min(initial=self.soonest)
        self.longest = int(rolled.lead.max(initial=self.longest))

    def finish(self) -> None:
        """Refuse a rollout of no step, and warn of the rest."""
        dynamics, notes = dynamics_of(self.emulator), []
        if not self.longest:
            raise DataError(
                f"Nothing can be rolled out: no row comes {counted(dynamics.step, 'year')} after one that has "
                f"{listing(dynamics.state)}{'' if self.start is None else f', from {self.start} on'}. Give forcing "
                "with the step of the training rows, and a state in the grid or as `initial`."
            )
        if self.restarts:
            notes.append(f"The rollout starts again from the grid's own state after {counted(self.restarts, 'gap')}.")
        if self.lost:
            rows = counted(self.lost, "row")
            notes.append(f"There is no prediction in {rows}, for want of forcing or of a state before it.")
        if self.outside:
            names = [name for name, left in zip(self.emulator.outputs, self.left, strict=True) if left]
            notes.append(
                f"The state leaves the training range of {listing(names)} in {counted(self.outside, 'row')}, "
                f"first after {counted(int(self.soonest), 'step')}."
            )
        if notes := notes + past_the_bands(self.emulator, self.longest):
            warn("\n".join(notes))
        self.forcing.warn()
