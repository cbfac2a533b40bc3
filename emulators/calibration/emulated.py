"""Observed scalars and fields, predicted by one emulator or by one for each site."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.calibration.residuals import FEWEST_VALUES
from emulators.calibration.targets import LinearCells, Predicted, Series, Target
from emulators.data.alignment import aligned
from emulators.data.io.table import tidy
from emulators.data.space import Space, SpaceLike, as_space
from emulators.emulator import Emulator, RangeWatch
from emulators.errors import DataError, EmulatorError, check_type, listing
from emulators.history_matching.failures import Collapse
from emulators.history_matching.implausibility import Criterion, Terms, joined
from emulators.models.base import Moments
from emulators.models.trees.predictor import Trees
from emulators.validation.cross_validation import held_out_errors
from emulators.validation.error_model import emulator_errors

NUMBER = re.compile(r"[0-9]+")


class EmulatedTarget(Target):
    kind = "emulator"
    held_out_runs: dict[int, tuple[slice, np.ndarray | None]]
    """For each site whose emulator has any: their rows of `shared`, and their places among the emulator's."""

    def __init__(self, emulators: Emulator | Mapping[str, Emulator], observations: Any, space: SpaceLike | None):
        pairs = _by_site(emulators, observations)
        first = next(iter(pairs.values()))[0]
        self.space = first.space if space is None else first.space.updated(as_space(space))
        self.device = first.device
        self.sites = list(pairs)
        self.smooth = not any(isinstance(part, Trees) for one, _ in pairs.values() for part in one.predictor.modules())
        self.parts = [_Site(*pair, self.space) for pair in pairs.values()]
        self.streams = {name: part.emulator.units[name] for part in self.parts for name in part.names}
        self.outputs = list(dict.fromkeys(name for part in self.parts for name in part.emulator.outputs))
        frames = [part.values.assign(site=i) for i, part in enumerate(self.parts)]
        self.values = pd.concat(frames, ignore_index=True).assign(held_out=False)
        self.values["stream"] = pd.Index(list(self.streams)).get_indexer(self.values["stream"])
        self.linear = self.parts[0].linear_cells() if len(self.parts) == 1 else None
        self.series = []
        for i, part in enumerate(self.parts):
            self.series += _scalar_series(part.emulator, part.names[: part.scalars], self.rows(i))
            for term in part.terms:
                field = part.emulator.fields[term.name]
                self.series.append(Series(self.rows(i, term.name), field.cells[term.cells], field.grid.shape))
        self.collapses = any(part.collapse for part in self.parts)
        self._take_errors()

    def predict(self, x: Tensor) -> Predicted:
        parts = [
            part.predict(own) for part, own in zip(self.parts, x.expand(-1, len(self.sites), -1).unbind(1), strict=True)
        ]
        return Predicted(*map(joined, zip(*parts, strict=True)))

    def collapse_chance(self, x: Tensor) -> Tensor:
        pairs = zip(self.parts, x.expand(-1, len(self.sites), -1).unbind(1), strict=True)
        return torch.stack(
            [part.collapse.probability(own[:, part.inputs]) if part.collapse else 0 * own[:, 0] for part, own in pairs],
            dim=1,
        )

    def _take_errors(self) -> None:
        """Sites whose emulators were fitted to the same runs share their errors, as one emulator's outputs do."""
        groups: dict[bytes, list[int]] = {}
        for i, part in enumerate(self.parts):
            if held_out := held_out_errors(part.emulator):
                groups.setdefault(held_out.x.tobytes(), []).append(i)
        self.independent, self.unseen, self.held_out_runs = np.ones(len(self.values)), np.ones(len(self.values)), {}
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

    def at_values(self, run: xr.Dataset, what: str) -> np.ndarray:
        """One run's outputs, in the order of `values`."""
        if len(self.parts) > 1:
            raise EmulatorError(f"{what} is for one site.")
        (part,) = self.parts
        found = np.empty(len(self.values))
        cells = {term.name: part.emulator.fields[term.name].cells[term.cells] for term in part.terms}
        for name in part.names:
            if name not in run or (name not in cells and run[name].size > 1):
                raise DataError(f"{what} needs a variable {name!r}, like that of the emulator.")
            part.emulator.positions([name], [str(run[name].attrs.get("units", ""))])
            own = (
                aligned(run[name], part.emulator.fields[name].grid, what, "the emulator")
                if name in cells
                else run[name]
            )
            found[self.rows(0, name)] = own.to_numpy().ravel()[cells.get(name, 0)]
        if not np.isfinite(found).all():
            raise DataError(f"{what} lacks {listing(self.values['label'][~np.isfinite(found)], 3)}.")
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
    def __init__(self, emulator: Emulator, observations: Any, space: Space):
        if differing := sorted(set(emulator.inputs) ^ set(space.names)):
            raise DataError(f"Every site's emulator needs the same inputs, and only some have {listing(differing)}.")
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
        frames = [
            scalars.rename(columns={"name": "stream", "value": "observed"}).assign(label=scalars["name"], weight=1.0)
        ]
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
    by_site = (
        isinstance(observations, Mapping) and not isinstance(observations, xr.Dataset) and "name" not in observations
    )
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
