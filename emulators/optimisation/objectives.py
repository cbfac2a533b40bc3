"""Objective functions (RMSE, MAE, NSE and KGE), the observations that they score, and the scores of the runs so far.

Each score takes simulated values (..., cells), observed ones (cells,), and weights that sum to 1.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats
from emulators.data.alignment import aligned
from emulators.data.checks import is_fill
from emulators.data.coordinates import is_latitude, is_time
from emulators.data.fields import Weights, side_by_side
from emulators.data.names import by_name, respellings
from emulators.data.reading import cell_weights
from emulators.data.units import units_conflict
from emulators.errors import DataError, EmulatorError, check_choice, check_type, counted, listing, unknown

Score = Callable[[Floats, Floats, Floats], Floats]
MOST_OBJECTIVES = 8
UNNAMED = "output"


def mse(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    return (simulated - observed) ** 2 @ weights


def rmse(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    return np.sqrt(mse(simulated, observed, weights))


def mae(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    return np.abs(simulated - observed) @ weights


def nse(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    """The Nash-Sutcliffe efficiency (1970)."""
    return 1 - mse(simulated, observed, weights) / mse(observed @ weights, observed, weights)


def kge(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    """The Kling-Gupta efficiency (Gupta et al. 2009)."""
    return 1 - np.sqrt(_kge_misfit(simulated, observed, weights))


def _kge_misfit(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    """A constant simulation counts as uncorrelated."""
    mean, observed_mean = simulated @ weights, observed @ weights
    anomaly, observed_anomaly = simulated - mean[..., None], observed - observed_mean
    sd, observed_sd = np.sqrt(anomaly**2 @ weights), np.sqrt(observed_anomaly**2 @ weights)
    correlation = anomaly @ (observed_anomaly * weights) / np.where(sd > 0, sd, np.inf) / observed_sd
    return (correlation - 1) ** 2 + (sd / observed_sd - 1) ** 2 + (mean / observed_mean - 1) ** 2


class Objective(NamedTuple):
    """An objective function."""

    name: str
    score: Score
    """As people quote it."""
    loss: Score
    """What the search lowers: a smooth function with the same optimum. RMSE and NSE share one."""
    maximise: bool = False
    of_moments: bool = False
    """Whether it depends only on weighted means, variances and covariances."""

    def fault(self, observed: Floats, weights: Floats) -> str:
        """Why it is undefined for these observations, if it is."""
        size = 1e-12 * np.abs(observed).max()
        if self.score in (nse, kge) and np.ptp(observed) <= size:
            return f"{self.name.upper()} needs observations that vary"
        if self.score is kge and abs(observed @ weights) <= size:
            return "KGE needs observations whose mean is not zero"
        return ""


OBJECTIVES = {
    "rmse": Objective("rmse", rmse, mse, of_moments=True),
    "nse": Objective("nse", nse, mse, maximise=True, of_moments=True),
    "kge": Objective("kge", kge, _kge_misfit, maximise=True, of_moments=True),
    "mae": Objective("mae", mae, mae),
}


def _as_objective(given: object, weighted: bool = False, maximise: bool = False) -> Objective:
    """A name, or a function of (simulated, observed), which may also take `weights`."""
    if not callable(given):
        check_choice("objective", name := str(given).lower(), OBJECTIVES)
        return OBJECTIVES[name]
    function = given
    name = getattr(given, "__name__", "").strip("<>").replace("lambda", "") or "loss"
    takes_weights = "weights" in inspect.signature(function).parameters
    if weighted and not takes_weights:
        raise EmulatorError(f"Weights were given, so the objective {name!r} needs an argument called weights.")

    def own(simulated: Floats, observed: Floats, weights: Floats) -> float:
        extra = {"weights": weights.copy()} if takes_weights else {}
        try:
            with np.errstate(all="ignore"):
                return float(function(simulated.copy(), observed.copy(), **extra))
        except Exception as error:
            raise EmulatorError(
                f"The objective {name!r} must give one number from arrays (simulated, observed), but: {error}"
            ) from error

    def loss(simulated: Floats, observed: Floats, weights: Floats) -> float:
        """An emulated output may lie where the function is undefined, as below zero."""
        try:
            return own(simulated, observed, weights) * (-1 if maximise else 1)
        except EmulatorError:
            return np.nan

    by_row = partial(np.vectorize, otypes=[float], signature="(m),(m),(m)->()")
    return Objective(name, by_row(own), by_row(loss), maximise)


class ObservedOutput(NamedTuple):
    """One output of every run, at the cells that are observed."""

    simulated: Floats
    """(runs, cells)"""
    observed: Floats
    weights: Floats
    objectives: Sequence[Objective]

    def losses(self, simulated: Floats) -> Floats:
        """From (..., cells) to (..., objectives)."""
        return np.stack([score.loss(simulated, self.observed, self.weights) for score in self.objectives], axis=-1)


class Goal:
    """The objectives and the observations that they score. Without any, the simulator returns its own scores."""

    def __init__(self, objective: Any = None, observed: Any = None, weights: Weights = None, maximise: bool = False):
        self.maximise = check_type("maximise", maximise, bool)
        self.observed: dict[str, xr.DataArray] = {}
        self.weights: dict[str, xr.DataArray] = {}
        self.recorded_weights: dict[str, xr.DataArray] = {}
        self.objectives: list[Objective] = []
        self._own_names: list[str] = []
        self._cells: dict[str, np.ndarray] = {}
        if observed is None:
            if objective is not None or weights is not None:
                raise EmulatorError(
                    "An objective and weights need `observed`. If the simulator returns its own score, leave them "
                    "out, and give maximise=True if higher is better."
                )
            return
        given = list(objective) if isinstance(objective, list | tuple) else [objective or "rmse"]
        if maximise and not any(map(callable, given)):
            raise EmulatorError("maximise is for a score of your own. NSE and KGE are maximised as they are.")
        self.objectives = [_as_objective(score, weights is not None, maximise) for score in given]
        self.observed = {name: _observed(name, values) for name, values in _named(observed).items()}
        each = self._each_weight(weights)
        for name, grid in self.observed.items():
            if isinstance(weight := each.get(name), pd.Series):
                weight = weight.to_numpy() if _is_bare(grid) else _along(weight.to_xarray(), grid)
            values = cell_weights(name, grid, weight, (), grid.to_numpy().reshape(1, -1))
            self.weights[name] = xr.DataArray(values, grid.coords, grid.dims)
            self.recorded_weights[name] = _as_recorded(self.weights[name], weight)
            self._cells[name] = grid.notnull().values & (self.weights[name].values > 0)
        # Single numbers have no error of their own to compare, so together they make one series.
        pooled = all(not grid.ndim for grid in self.observed.values())
        self._streams = {UNNAMED: list(self.observed)} if pooled else {name: [name] for name in self.observed}
        self._truth = {
            name: [self._joined(part, names) for part in (self.observed, self.weights)]
            for name, names in self._streams.items()
        }
        if not 0 < len(self._streams) * len(given) <= MOST_OBJECTIVES:
            raise EmulatorError(
                f"There can be 1 to {MOST_OBJECTIVES} objectives, and {counted(len(self._streams), 'observed output')} "
                f"with {counted(len(given), 'score')} each make {len(self._streams) * len(given)}."
            )
        for name, (values, shares) in self._truth.items():
            self._stream(name, values[None], values, shares)  # Refuses observations that an objective cannot use.

    def _each_weight(self, weights: Weights) -> Mapping[str, Any]:
        if isinstance(weights, Mapping):
            return by_name({str(name): own for name, own in weights.items()}, list(self.observed), "observed output")
        if isinstance(weights, str) and weights == "area":
            maps = [name for name, grid in self.observed.items() if any(map(is_latitude, grid.coords.values()))]
            return dict.fromkeys(maps or self.observed, weights)
        return dict.fromkeys(self.observed, weights)

    def _joined(self, arrays: Mapping[str, xr.DataArray], names: Sequence[str]) -> Floats:
        return np.concatenate([arrays[name].values[self._cells[name]] for name in names])

    def aligned(self, output: xr.Dataset) -> dict[str, xr.DataArray]:
        """Each observed output of one run, on the grid of its observations. Bare arrays go by position."""
        output = output.rename(respellings(map(str, output.data_vars), self.observed))
        names = [str(name) for name in output.data_vars]
        found = {}
        for name, grid in self.observed.items():
            alone = len(self.observed) == len(names) == 1 and UNNAMED in (name, names[0])
            if name == UNNAMED and name not in names and not alone:
                raise DataError(f"The simulator returns {listing(names)}. Name the observed one, as {{name: values}}.")
            if name not in names and not alone:
                raise DataError(unknown("simulated output", name, names))
            array = output[names[0] if alone else name]
            units = [str(part.attrs.get("units", "")) for part in (array, grid)]
            if units_conflict(*units):
                raise DataError(f"{name!r} is simulated in {units[0]!r} and observed in {units[1]!r}. Convert one.")
            if not (_is_bare(array) or _is_bare(grid) or _other_rows(array, grid)):
                array = aligned(_along(array, grid), grid, f"The simulated {name!r}", "the observed one")
            elif array.squeeze().shape != grid.squeeze().shape:
                raise DataError(f"The simulated {name!r} has shape {array.shape}, and the observed one {grid.shape}.")
            found[name] = grid.copy(data=_without_fills(array.to_numpy().reshape(grid.shape)))
        return found

    def vector(self, output: xr.Dataset) -> Floats:
        """All that the objectives need of one run."""
        if self.observed:
            return self._joined(self.aligned(output), list(self.observed))
        sizes = {str(name): array.size for name, array in output.data_vars.items()}
        if (total := sum(sizes.values())) > MOST_OBJECTIVES:
            raise DataError(
                f"The simulator returns {total:,} values. Give `observed` to score them, or return one loss "
                f"(or up to {MOST_OBJECTIVES}, for a Pareto set)."
            )
        names = [f"{name}_{i}" if size > 1 else name for name, size in sizes.items() for i in range(size)]
        self._own_names = self._own_names or names
        if set(names) != set(self._own_names):
            raise DataError(f"It returned {listing(names)}, where earlier runs gave {listing(self._own_names)}.")
        values = np.concatenate([array.to_numpy().ravel() for array in output.data_vars.values()])
        return values[[names.index(name) for name in self._own_names]]

    @property
    def width(self) -> int:
        """Of a run's `vector`."""
        return sum(len(values) for values, _ in self._truth.values()) if self.observed else len(self._own_names) or 1

    @property
    def names(self) -> list[str]:
        """Of the objectives."""
        if not self.observed:
            return ["value" if name == UNNAMED else name for name in self._own_names or [UNNAMED]]
        own = [objective.name for objective in self.objectives]
        own = [f"{name}_{i}" if own.count(name) > 1 else name for i, name in enumerate(own)]
        return [f"{stream} {name}" if len(self._streams) > 1 else name for stream in self._streams for name in own]

    @property
    def maximised(self) -> list[bool]:
        """Which of the objectives are better when higher."""
        if not self.observed:
            return [self.maximise] * self.width
        return [objective.maximise for objective in self.objectives] * len(self._streams)

    def streams(self, y: Floats, used: np.ndarray) -> list[ObservedOutput]:
        """Views of `y`, whose rows are the `used` cells of each run's `vector`."""
        cells = side_by_side({name: len(observed) for name, (observed, _) in self._truth.items()})
        kept = {name: used[part] for name, part in cells.items()}
        columns = side_by_side({name: int(mask.sum()) for name, mask in kept.items()})
        return [
            self._stream(name, y[:, columns[name]], observed[kept[name]], weights[kept[name]])
            for name, (observed, weights) in self._truth.items()
        ]

    def _stream(self, name: str, simulated: Floats, observed: Floats, weights: Floats) -> ObservedOutput:
        if not len(observed):
            raise DataError(f"No run has a value of {name!r} where it is observed.")
        weights = weights / weights.sum()
        for fault in filter(None, (objective.fault(observed, weights) for objective in self.objectives)):
            raise DataError(f"{fault}, and those of {name!r} do not serve. Use rmse.")
        return ObservedOutput(simulated, observed, weights, self.objectives)


def _named(observed: Any) -> Mapping[str, Any]:
    if isinstance(observed, Mapping | pd.DataFrame):
        return {str(name): values for name, values in observed.items()}
    return {str(getattr(observed, "name", None) or UNNAMED): observed}


def _observed(name: str, values: Any) -> xr.DataArray:
    try:
        if isinstance(values, pd.Series):
            numbered = values.index.names == [None] and _counts(values.index)
            values = values.to_numpy(float, na_value=np.nan) if numbered else values.to_xarray()
        if not isinstance(values, xr.DataArray):
            values = np.ma.asarray(values, dtype=float).filled(np.nan)
            values = xr.DataArray(values, dims=[f"{name}_{axis}" for axis in range(values.ndim)])
        array = values.copy(data=_without_fills(values.to_numpy().astype(float))).rename(name)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The observed {name!r} must be numbers: an array, a Series or a DataArray, or these by name. {error}"
        ) from error
    if array.isnull().all():
        raise DataError(f"The observed {name!r} has no values, only gaps.")
    return array


def _without_fills(values: Floats) -> Floats:
    return np.where(np.isinf(values) | is_fill(values.reshape(-1, 1)).reshape(values.shape), np.nan, values)


def _counts(index: pd.Index) -> bool:
    """0, 1, 2 and so on are row numbers, not coordinates."""
    return index.dtype.kind == "i" and index.equals(pd.RangeIndex(len(index)))


def _other_rows(array: xr.DataArray, grid: xr.DataArray) -> bool:
    """A Series with only row numbers goes by position, unless the observed one is a choice of those rows."""
    if array.dims != ("index",) or (rows := array.indexes.get("index")) is None or not _counts(rows):
        return False
    return grid.dims != array.dims or not grid["index"].to_index().isin(rows).all()


def _along(array: xr.DataArray, grid: xr.DataArray) -> xr.DataArray:
    """Two series share their axis if pandas gave either no name, or if both are dates."""
    if array.ndim == grid.ndim == 1 and (theirs := grid.dims[0]) not in array.coords:
        own = array.dims[0]
        if "index" in (own, theirs) or (is_time(array[own]) and is_time(grid[theirs])):
            return array.rename({own: theirs}) if own != theirs else array
    return array


def _as_recorded(weights: xr.DataArray, given: object) -> xr.DataArray:
    """An optimisation folder knows area weights by the cosine of their latitudes, whatever the layout of the grid."""
    if not (isinstance(given, str) and given == "area"):
        return weights
    latitude = next(coord for coord in weights.coords.values() if is_latitude(coord) and coord.ndim)
    cosine = np.cos(np.deg2rad(latitude.variable.to_base_variable().astype(float))).clip(min=0).fillna(0)
    return weights.copy(data=cosine.set_dims(weights.sizes).transpose(*weights.dims).to_numpy())


def _is_bare(array: xr.DataArray) -> bool:
    return not array.indexes and array.dims == tuple(f"{array.name}_{axis}" for axis in range(array.ndim))


class Tally:
    """The scores of the runs so far, all on the same cells.

    A cell that no run has is a gap, and a run that lacks any other has a fault. So a run is scored again only when a
    later one has a cell that none had before. `values` and `losses` are (runs, objectives), with NaN for a fault.
    """

    def __init__(self, goal: Goal):
        self.goal = goal
        self.values = self.losses = np.empty((0, 1))
        self.streams: list[ObservedOutput] = []
        self.faults: list[str] = []
        self._seen = np.zeros(0, bool)
        self._y = np.empty((0, 0))
        """The cells in use, with room for more runs."""

    def add(self, vectors: Sequence[Floats | None]) -> None:
        """From the goal's `vector` of each new run, or None for one that failed."""
        width, runs = self.goal.width, len(self.faults)
        new = np.array([np.full(width, np.nan) if row is None else row for row in vectors]).reshape(-1, width)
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
        pairs = [(stream, objective) for stream in self.streams for objective in stream.objectives]
        values, losses = np.full((2, len(lacking), len(pairs)), np.nan)
        for i, (stream, objective) in enumerate(pairs):
            arrays = stream.simulated[first:][lacking == 0], stream.observed, stream.weights
            with np.errstate(over="ignore", invalid="ignore"):
                values[lacking == 0, i], losses[lacking == 0, i] = objective.score(*arrays), objective.loss(*arrays)
        undefined = ~np.isfinite(losses).all(axis=1)
        values[undefined] = losses[undefined] = np.nan
        self.values = np.vstack([self.values, values]) if first else values
        self.losses = np.vstack([self.losses, losses]) if first else losses
        self.faults[first:] = [
            f"It lacks {count:,} of the {used.sum():,} observed values." if count else "Its score is not finite." * bad
            for count, bad in zip(lacking.tolist(), undefined.tolist(), strict=True)
        ]
