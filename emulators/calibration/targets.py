"""Calibration targets: one list of observed values, and the simulator or the emulators that predict them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.core.types import Floats
from emulators.data.alignment import aligned
from emulators.data.io.table import Source, tidy
from emulators.data.names import Names
from emulators.data.observations import as_variables
from emulators.data.observed_series import Sd, SeriesSource, read_series
from emulators.data.space import Space, SpaceLike, as_space
from emulators.design.allowed_region import standard_point
from emulators.emulator import Emulator, RangeWatch
from emulators.errors import DataError, EmulatorError, check_type, listing
from emulators.history_matching.failed_runs import Collapse
from emulators.history_matching.implausibility import Criterion, Terms, joined
from emulators.models.base import Moments
from emulators.models.trees.predictor import Trees
from emulators.simulators.sites import FLUX_SPACE, STREAMS, Sites
from emulators.validation.cross_validation import held_out_errors
from emulators.validation.error_model import emulator_errors

FEWEST_VALUES = 8
"""From which to judge a correlation."""
NUMBER = re.compile(r"[0-9]+")

Simulator: TypeAlias = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
"""From a tensor (runs, 1) for each parameter, to a tensor (runs, rows of the table) for each stream."""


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
    """A model lined up with its observations, as one list of values over all sites and streams."""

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
    blocks: Sequence[tuple[list[str], np.ndarray]] = ()
    """If an emulator has several: the inputs that each reads, and the values that it predicts."""
    shared: Floats
    """(held-out runs, values): an emulator's errors in its own sds. Their outer products sum to a correlation."""
    independent: Floats
    """(values,): the further share of an emulator's variance that each value has to itself."""
    unseen: Floats
    """(values,): the part of that which stands for gaps in the held-out runs."""

    @abstractmethod
    def predict(self, x: Tensor) -> Predicted:
        """At every parameter in its own units: (runs, 1, parameters), or (runs, sites, parameters) to vary by site."""

    def collapse_chance(self, x: Tensor) -> Tensor:
        """(runs, sites): the probability that a run collapses, if the target `collapses`."""
        return x.new_zeros(len(x), len(self.sites))

    def fields(self, columns: pd.DataFrame) -> dict[str, xr.Dataset]:
        """These columns, which follow `values`, on the grid of each stream that has one."""
        return {}

    def default_run(self, source: Source) -> Floats:
        """The simulator's own outputs at its defaults, in the order of `values`."""
        raise EmulatorError("default_run is for an emulator. A simulator makes its own.")

    def check_range(self, x: Tensor) -> None:
        """Warn if any of these parameter sets (runs, parameters) lies outside the training range."""
        return


Calibrated: TypeAlias = Emulator | Mapping[str, Emulator] | Simulator | Sites | Target


@torch.inference_mode(False)
def target_of(model: Calibrated, observations: Any, space: SpaceLike | None, streams: Names | None, sd: Sd) -> Target:
    """The model lined up with its observations. One that already is comes back as it is."""
    if isinstance(model, Target):
        return model
    if isinstance(model, Emulator | Mapping):
        if streams is not None or sd is not None:
            raise EmulatorError("streams and sd are for a simulator. Give an emulator's errors with its observations.")
        return EmulatedTarget(model, observations, space)
    if not (isinstance(model, Sites) or callable(model)):
        raise EmulatorError(f"Give an emulator or a simulator to calibrate, not {type(model).__name__}.")
    return SimulatedTarget(model, observations, space, streams, sd)


class SimulatedTarget(Target):
    """Observed series, predicted by a simulator. `values` has the further column `row`: that of `table`."""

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
            space = FLUX_SPACE if space is None else FLUX_SPACE.updated(space)
        if observations is None or space is None:
            raise EmulatorError("A simulator needs a table of observations, and its parameters' ranges as space.")
        self.space = as_space(space)
        self.streams = {}  # One run tells which there are.
        middle = torch.tensor(standard_point(self.space))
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
        self.shared, (self.independent, self.unseen) = np.zeros((0, len(values))), np.ones((2, len(values)))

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
        streams = {name: torch.tensor(y) if isinstance(y, np.ndarray) else y for name, y in streams.items()}
        for name in self.streams:
            if not isinstance(values := streams[name], Tensor) or values.shape != (len(x), self._rows):
                found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
                raise EmulatorError(
                    f"The simulator must give {name!r} as a tensor (runs, rows of the table), here "
                    f"{(len(x), self._rows)}, not {found}."
                )
        return streams


class EmulatedTarget(Target):
    """Observed scalars and fields, predicted by one emulator or by one for each site."""

    kind = "emulator"
    held_out_runs: dict[int, tuple[slice, np.ndarray | None]]
    """For each site whose emulator has any: their rows of `shared`, and their places among the emulator's."""

    def __init__(self, emulators: Emulator | Mapping[str, Emulator], observations: Any, space: SpaceLike | None):
        pairs = _by_site(emulators, observations)
        first = next(iter(pairs.values()))[0]
        self.space = first.space if space is None else first.space.updated(space)
        self.device = first.device
        self.sites = list(pairs)
        self.parts = [_Site(*pair, self.space) for pair in pairs.values()]
        modules = (module for part in self.parts for module in part.emulator.predictor.modules())
        self.smooth = not any(isinstance(module, Trees) for module in modules)
        self.streams = {name: part.emulator.units[name] for part in self.parts for name in part.names}
        self.outputs = list(dict.fromkeys(name for part in self.parts for name in part.emulator.outputs))
        frames = [part.values.assign(site=i) for i, part in enumerate(self.parts)]
        self.values = pd.concat(frames, ignore_index=True).assign(held_out=False)
        self.values["stream"] = pd.Index(list(self.streams)).get_indexer(self.values["stream"])
        self.blocks = self._blocks()
        # Condensed cells keep one pattern of variances, but each block's follow its own inputs.
        self.linear = self.parts[0].linear_cells() if len(self.parts) == 1 and not self.blocks else None
        self.series = []
        for i, part in enumerate(self.parts):
            self.series += _scalar_series(part.emulator, part.names[: part.scalars], self.rows(i))
            for term in part.terms:
                field = part.emulator.fields[term.name]
                self.series.append(Series(self.rows(i, term.name), field.cells[term.cells], field.grid.shape))
        self.collapses = any(part.collapse for part in self.parts)
        self._take_errors()

    def predict(self, x: Tensor) -> Predicted:
        return Predicted(*map(joined, zip(*(part.predict(own) for part, own in self._each_site(x)), strict=True)))

    def collapse_chance(self, x: Tensor) -> Tensor:
        return torch.stack([part.collapse_chance(own) for part, own in self._each_site(x)], dim=1)

    def _each_site(self, x: Tensor) -> Iterator[tuple["_Site", Tensor]]:
        return zip(self.parts, x.expand(-1, len(self.sites), -1).unbind(1), strict=True)

    def _blocks(self) -> list[tuple[list[str], np.ndarray]]:
        """Blocks that read the same inputs count as one. One that is not observed reads only what no other does."""
        rows: dict[frozenset[str], list[int]] = {}
        for i, part in enumerate(self.parts):
            for block in part.emulator.blocks:
                inputs = frozenset(part.emulator.inputs[j] for j in block.inputs)
                rows.setdefault(inputs, []).extend(self.rows(i)[np.isin(part.columns, block.columns)])
        found, read = [], set[str]()
        for inputs in sorted(rows, key=lambda inputs: not rows[inputs]):
            found.append((sorted(inputs if rows[inputs] else inputs - read), np.array(rows[inputs], dtype=int)))
            read |= inputs
        return found if len(found) > 1 else []

    def _take_errors(self) -> None:
        """Sites whose emulators were fitted to the same runs share their errors, as one emulator's outputs do."""
        groups: dict[bytes, list[int]] = {}
        for i, part in enumerate(self.parts):
            if held_out := held_out_errors(part.emulator):
                groups.setdefault(held_out.x.tobytes(), []).append(i)
        self.independent, self.unseen = np.ones((2, len(self.values)))
        self.shared, self.held_out_runs = np.zeros((0, len(self.values))), {}
        for sites in groups.values():
            rows = np.concatenate([self.rows(i) for i in sites])
            errors, runs = emulator_errors([(self.parts[i].emulator, self.parts[i].columns) for i in sites])
            block = np.zeros((len(errors), len(self.values)))
            block[:, rows] = errors.patterns.numpy()
            self.held_out_runs |= dict.fromkeys(sites, (slice(len(self.shared), len(self.shared) + len(errors)), runs))
            self.shared = np.vstack([self.shared, block])
            self.unseen[rows] = errors.unseen.numpy()
            self.independent[rows] = self.unseen[rows] + errors.ridge()

    def fields(self, columns: pd.DataFrame) -> dict[str, xr.Dataset]:
        found = {}
        for i, part in enumerate(self.parts):
            for term in part.terms:
                field = part.emulator.fields[term.name]
                cells = np.full((columns.shape[1], len(field)), np.nan)
                cells[:, term.cells] = columns.iloc[self.rows(i, term.name)].to_numpy().T
                maps = (field.fold(row).assign_attrs(units=self.streams[term.name]) for row in cells)
                name = term.name if len(self.sites) == 1 else f"{term.name} at {self.sites[i]}"
                found[name] = xr.Dataset(dict(zip(columns, maps, strict=True)))
        return found

    def default_run(self, source: Source) -> Floats:
        if (opened := as_variables(source)) is None:
            raise DataError("default_run must be a NetCDF file or a Dataset, with a variable for each observed output.")
        if len(self.parts) > 1:
            raise EmulatorError("The default run is for one site.")
        run, emulator, found = opened[0], self.parts[0].emulator, np.empty(len(self.values))
        cells = {term.name: emulator.fields[term.name].cells[term.cells] for term in self.parts[0].terms}
        for name in self.streams:
            if name not in run or (name not in cells and run[name].size > 1):
                raise DataError(f"The default run needs a variable {name!r}, like that of the emulator.")
            emulator.positions([name], [str((array := run[name]).attrs.get("units", ""))])
            if name in cells:
                array = aligned(array, emulator.fields[name].grid, "The default run", "the emulator")
            found[self.rows(0, name)] = array.to_numpy().ravel()[cells.get(name, 0)]
        if not np.isfinite(found).all():
            raise DataError(f"The default run lacks {listing(self.values['label'][~np.isfinite(found)], 3)}.")
        return found

    def check_range(self, x: Tensor) -> None:
        for part in self.parts:
            watch = RangeWatch(part.emulator)
            watch.see(x[:, part.inputs])
            watch.warn()

    def rows(self, site: int, stream: str | None = None) -> np.ndarray:
        """Where a site's values, or those of one of its streams, lie among them all."""
        chosen = True if stream is None else self.values["stream"] == list(self.streams).index(stream)
        return np.flatnonzero((self.values["site"] == site) & chosen)


class _Site:
    """One emulator, lined up with its site's observations."""

    def __init__(self, emulator: Emulator, observations: Any, space: Space):
        if differing := sorted(set(emulator.inputs) ^ set(space.names)):
            raise DataError(f"Every site's emulator needs the same inputs, and only some have {listing(differing)}.")
        if differing := [name for name in space.names if emulator.space[name].categories != space[name].categories]:
            raise DataError(f"Every site's emulator needs the same categories of {listing(differing)}, in one order.")
        # A history match lines the observations up with the outputs in the same way. Its cutoff has no part here.
        criterion = Criterion.implausibility(emulator, observations, 3, 1)
        self.lined_up = Terms(emulator, criterion, pooled=False)
        self.emulator, self.terms, self.scalars = emulator, criterion.fields, len(criterion.outputs)
        self.columns, self.names = self.lined_up.cells, criterion.observations.names
        self.inputs = [space.names.index(name) for name in emulator.inputs]
        self.predictor = emulator.reduced.predictor.selected(self.lined_up.columns)
        collapse = Collapse.of(self.lined_up, 0.05)
        self.collapse = collapse.model if collapse and collapse.ruled_out else None
        scalars = criterion.observations.to_frame().iloc[: self.scalars]
        frames = [scalars.assign(stream=scalars["name"], label=scalars["name"], observed=scalars["value"], weight=1.0)]
        for term in self.terms:
            weight = emulator.fields[term.name].weights[term.cells]
            columns = {"observed": term.observed, "sd": term.sd, "discrepancy": term.discrepancy, "label": term.labels}
            frames.append(pd.DataFrame(columns | {"stream": term.name, "weight": weight / weight.mean()}))
        self.values = pd.concat(frames)[["stream", "label", "observed", "sd", "discrepancy", "weight"]]

    def linear_cells(self) -> LinearCells | None:
        bases = [term.basis for term in self.terms]
        if not bases or not all(basis.linear for basis in bases):
            return None
        return LinearCells(
            torch.cat([basis.centre for basis in bases]),
            torch.block_diag(*(basis.loadings for basis in bases)),
            torch.cat([basis.residual for basis in bases]),
            torch.block_diag(*(basis.squares for basis in bases)),
            self.reduced,
        )

    def reduced(self, x: Tensor) -> Moments:
        return self.predictor.in_chunks(x[:, self.inputs])

    def predict(self, x: Tensor) -> Moments:
        return self.lined_up.moments(*self.reduced(x)) if self.terms else self.reduced(x)

    def collapse_chance(self, x: Tensor) -> Tensor:
        return self.collapse.probability(x[:, self.inputs]) if self.collapse else 0 * x[:, 0]


def _scalar_series(emulator: Emulator, names: list[str], rows: np.ndarray) -> list[Series]:
    """Scalars whose names differ only in numbers lie in the order of those. The rest lie in the emulator's order."""
    families: dict[str, list[str]] = {}
    for name in emulator.outputs:
        families.setdefault(NUMBER.sub("#", name), []).append(name)
    observed, rest, series = dict(zip(names, rows, strict=False)), [], []
    for stem, family in families.items():
        family.sort(key=lambda name: [int(number) for number in NUMBER.findall(name)])
        if len(cells := [i for i, name in enumerate(family) if name in observed]) >= FEWEST_VALUES:
            own = np.array([observed[family[i]] for i in cells])
            series.append(Series(own, np.array(cells), (len(family),), stem))
        else:
            rest += [observed[family[i]] for i in cells]
    return [*series, Series(np.array(rest), np.arange(len(rest)), (len(rest),), "")] if rest else series


def _by_site(emulators: Emulator | Mapping[str, Emulator], observations: Any) -> dict[str, tuple[Emulator, Any]]:
    if observations is None:
        raise EmulatorError("Give the observations to calibrate against.")
    # A mapping may also be a table's columns, whose values are no tables themselves.
    by_site = isinstance(observations, Mapping) and not (isinstance(observations, xr.Dataset) or "name" in observations)
    if isinstance(emulators, Emulator):
        if not by_site:
            return {"": (emulators, observations)}
        emulators = dict.fromkeys(observations, emulators)
    if not (by_site and emulators and set(emulators) == set(observations)):
        raise EmulatorError(f"Give observations for each site that has an emulator, by name: {listing(emulators)}.")
    return {
        tidy(site): (check_type(f"The emulator of {site!r}", emulator, Emulator), observations[site])
        for site, emulator in emulators.items()
    }
