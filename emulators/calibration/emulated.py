"""Observed scalars and fields, predicted by one emulator or by one for each site."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import pad

from emulators.calibration.targets import LinearCells, Predicted, Series, Target
from emulators.data.alignment import aligned, is_time
from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.table import tidy
from emulators.emulator import Emulator, RangeWatch
from emulators.errors import DataError, EmulatorError, check_type, listing
from emulators.matching.criterion import Criterion
from emulators.models.trees import Trees

TINY = 1e-150


class EmulatedTarget(Target):
    kind = "emulator"

    def __init__(self, emulators: Emulator | Mapping[str, Emulator], observations: Any, space: SpaceLike | None):
        pairs = _by_site(emulators, observations)
        first = next(iter(pairs.values()))[0]
        self.space = first.space if space is None else first.space.updated(as_space(space))
        self.device = first.device
        self.sites = list(pairs)
        self.smooth = not any(isinstance(part, Trees) for one, _ in pairs.values() for part in one.predictor.modules())
        self._parts = [_Site(*pair, self.space) for pair in pairs.values()]
        self.streams = {name: part.emulator.units[name] for part in self._parts for name in part.names}
        frames = [part.values.assign(site=i) for i, part in enumerate(self._parts)]
        self.values = pd.concat(frames, ignore_index=True).assign(held_out=False)
        self.values["stream"] = pd.Index(list(self.streams)).get_indexer(self.values["stream"])
        self.linear = self._parts[0].linear_cells() if len(self._parts) == 1 else None
        self.series = []
        for i, part in enumerate(self._parts):
            for term in part.terms:
                field = part.emulator.fields[term.name]
                coords = [field.grid[dim] for dim in field.dims]
                axes = tuple(k for k, coord in enumerate(coords) if coord.dtype.kind in "iuf" or is_time(coord))
                self.series.append(Series(self._rows(i, term.name), field.cells[term.cells], field.grid.shape, axes))

    def predict(self, x: Tensor) -> Predicted:
        parts = [
            part.predict(own)
            for part, own in zip(self._parts, x.expand(-1, len(self.sites), -1).unbind(1), strict=True)
        ]
        means, variances, loadings, sds = zip(*parts, strict=True)
        if not (scores := max(one.shape[-1] for one in sds)):
            return Predicted(_joined(means), _joined(variances))
        loadings, sds = (tuple(pad(one, (0, scores - one.shape[-1])) for one in group) for group in (loadings, sds))
        return Predicted(_joined(means), _joined(variances), _joined(loadings), torch.stack(sds, dim=1))

    def fields(self, columns: pd.DataFrame) -> dict[str, xr.Dataset]:
        found = {}
        for i, part in enumerate(self._parts):
            for term in part.terms:
                field = part.emulator.fields[term.name]
                cells = np.full((columns.shape[1], len(field)), np.nan)
                cells[:, term.cells] = columns.iloc[self._rows(i, term.name)].to_numpy().T
                maps = (field.fold(row).assign_attrs(units=self.streams[term.name]) for row in cells)
                name = term.name if len(self.sites) == 1 else f"{term.name} at {self.sites[i]}"
                found[name] = xr.Dataset(dict(zip(columns, maps, strict=True)))
        return found

    def at_values(self, run: xr.Dataset, what: str) -> np.ndarray:
        """One run's outputs, in the order of `values`."""
        if len(self._parts) > 1:
            raise EmulatorError(f"{what} is for one site.")
        (part,) = self._parts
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
            found[self._rows(0, name)] = own.to_numpy().ravel()[cells.get(name, 0)]
        if not np.isfinite(found).all():
            raise DataError(f"{what} lacks {listing(self.values['label'][~np.isfinite(found)], 3)}.")
        return found

    def check_range(self, x: Tensor) -> None:
        for part in self._parts:
            watch = RangeWatch(part.emulator)
            watch.see(x[:, part.inputs])
            watch.warn()

    def _rows(self, site: int, stream: str) -> np.ndarray:
        return np.flatnonzero(
            (self.values["site"] == site) & (self.values["stream"] == list(self.streams).index(stream))
        )


class _Site:
    def __init__(self, emulator: Emulator, observations: Any, space: Space):
        if differing := sorted(set(emulator.inputs) ^ set(space.names)):
            raise DataError(f"Every site's emulator needs the same inputs, and only some have {listing(differing)}.")
        # A history match lines the observations up with the outputs in the same way. Its cutoff has no part here.
        criterion = Criterion.implausibility(emulator, observations, 3, 1)
        self.emulator, self.reduced = emulator, emulator.reduced
        self.inputs = [space.names.index(name) for name in emulator.inputs]
        self.outputs, self.terms = criterion.outputs, criterion.fields
        given = criterion.observations
        self.names = given.names
        scalars = given.to_frame().iloc[: len(self.outputs)]
        frames = [
            scalars.rename(columns={"name": "stream", "value": "observed"}).assign(label=scalars["name"], weight=1.0)
        ]
        for term in self.terms:
            field = emulator.fields[term.name]
            observed, sd, discrepancy = (
                aligned(one, field.grid, term.name, "the emulator").to_numpy().ravel()[field.cells[term.cells]]
                for one in given.fields[term.name]
            )
            weight = field.weights[term.cells]
            label = np.array(field.names(term.name), dtype=object)[term.cells]
            columns = {"observed": observed, "sd": sd, "discrepancy": discrepancy, "weight": weight / weight.mean()}
            frames.append(pd.DataFrame(columns | {"stream": term.name, "label": label}))
        self.values = pd.concat(frames)[["stream", "label", "observed", "sd", "discrepancy", "weight"]]
        self.scores = [column for term in self.terms for column in term.columns]
        self.loadings = torch.block_diag(
            emulator.tensor(np.empty((len(self.outputs), 0))),
            *((term.basis.loadings * term.basis.gain.sqrt()).T for term in self.terms),
        )[None]

    def linear_cells(self) -> LinearCells | None:
        bases = [term.basis for term in self.terms]
        if not bases or not all(basis.linear for basis in bases):
            return None

        def reduced(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            mean, variance = self.reduced.moments(x[:, self.inputs])
            scalars, scores = self.outputs, self.scores
            return mean[:, scalars], variance[:, scalars], mean[:, scores], _root(variance[:, scores])

        return LinearCells(
            torch.cat([basis.centre for basis in bases]),
            torch.block_diag(*(basis.loadings.T for basis in bases)),
            self.loadings[0, len(self.outputs) :],
            torch.cat([basis.residual for basis in bases]),
            reduced,
        )

    def predict(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        mean, variance = self.reduced.moments(x[:, self.inputs])
        means, variances = [mean[:, self.outputs]], [variance[:, self.outputs]]
        stretches = [mean.new_ones(1, len(self.outputs))]
        for term in self.terms:
            latent = term.basis.latent(mean[:, term.scores], variance[:, term.scores])
            cells, total = term.basis.physical(*latent)
            # A transform stretches each cell's error, and leaves the correlations nearly as they were.
            stretch = total / latent[1].clamp_min(TINY) if term.basis.spec.transform else torch.ones_like(cells[:1])
            means.append(cells)
            variances.append(term.basis.residual * stretch)
            stretches.append(stretch)
        loadings = self.loadings * _root(_joined(stretches))[..., None]
        return _joined(means), _joined(variances), loadings, _root(variance[:, self.scores])


def _root(variance: Tensor) -> Tensor:
    """With a finite gradient at 0."""
    return variance.clamp_min(TINY).sqrt()


def _joined(parts: Any) -> Tensor:
    """Side by side. Where no part differs between runs, the result has one row, which saves most of the algebra."""
    parts = [part for part in parts if part.shape[1]]
    runs = max(map(len, parts))
    return torch.cat([part.expand(runs, *part.shape[1:]) for part in parts], dim=1)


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
