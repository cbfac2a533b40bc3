"""Extracting the chosen places, levels and times from one run's files, a block at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, Self

import numpy as np
import xarray as xr

from emulators.core.types import Floats, Ints
from emulators.data.checks import fills_as_nan
from emulators.data.collect.places import Window, horizontal, window
from emulators.data.collect.run_files import STAGGERED, FailedRun, RunFile, RunFiles, opened
from emulators.data.io.table import tidy
from emulators.data.selection import RANGE_KEYS, positions
from emulators.errors import DataError, check_choice, counted, listing

BLOCK = 2**21
"""About how many values are read at once."""
_SHORTER = {"bottom_top": "level"}


@dataclass(frozen=True)
class Extraction:
    """What to take from every file, worked out from one of them."""

    places: dict[str, Any]
    levels: dict[str, Ints]
    stamps: list[str]
    grids: dict[str, xr.DataArray]
    """The dimensions, coordinates and attributes of each variable's result."""
    areas: dict[str, xr.Variable]
    """Those of the cells, if the results keep their cells and the file states them."""
    moves: bool
    """Whether the grid moves in any run."""
    _known: dict[tuple[str, Any], list[Window]] = field(default_factory=dict)

    @classmethod
    def plan(
        cls, file: RunFile, run: RunFiles, variables: list[str], places: Any, levels: Any, times: Any, moves: bool
    ) -> Self:
        """From a run and the first of its files."""
        if places is not None and not (isinstance(places, Mapping) and places):
            raise DataError("Give places by name, as in {land: {x: 100, y: 105}}.")
        if places and not file.plane:
            raise DataError("The files have no horizontal grid, so leave places out.")
        places = {tidy(name): place for name, place in (places or {}).items()}
        time, stamps = run.time_coordinates(), run.header.stamps
        timed = any(file.time_dim in file.dims(name) for name in variables)
        if times is not None and not timed:
            raise DataError("None of the variables has times.")
        steps = positions("times", times, len(stamps), stamps) if timed else np.arange(0)
        across = {name: horizontal(file, name) if places else () for name in variables}
        others = {name: [dim for dim in file.others(name) if dim not in across[name]] for name in variables}
        chosen = _level_positions(levels, file, [dim for dims in others.values() for dim in dims])
        grids, areas = {}, dict[str, xr.Variable]()
        for name in variables:
            coords = {}
            own = file.dims(name)
            flat = [dim for dim in file.plane if dim in own]
            if places and flat and len(flat) < len(file.plane):
                raise DataError(f"{name} is over ({listing(own)}), so it has no value at a place.")
            if across[name]:
                coords["place"] = xr.Variable("place", list(places))
            for dim in others[name]:
                axis, short = file.axis(dim)[chosen[dim]], _SHORTER.get(dim, dim)
                coords[short] = xr.Variable(short, axis.to_numpy(), axis.attrs)
            dated = {key: axis[steps] for key, axis in time.items()} if file.time_dim in own else {}
            coords |= {"time": dated["time"]} if dated else {}
            coords |= {} if places else {dim: file.axis(dim) for dim in flat}
            blank = np.broadcast_to(np.nan, [coord.size for coord in coords.values()])
            attrs = {key: str(value) for key, value in file.attrs(name).items() if key in ("units", "long_name")}
            grids[name] = xr.DataArray(blank, coords | dated, list(coords), attrs=attrs)
            # The cells of a moving grid have no one place.
            if not (places or moves) and flat and len(flat) == len(file.plane):
                for key, degrees in zip(("lat", "lon"), file.lat_lon(), strict=False):
                    if not (degrees.ndim == 1 and len(flat) == 2) and key not in own:
                        grids[name].coords[key] = degrees
                if not areas and "cell_area" not in variables and (stated := file.geometry().stated(name)) is not None:
                    areas["cell_area"] = stated
        plan = cls(places, chosen, [stamps[i] for i in steps], grids, areas, moves)
        for name in variables:
            if across[name]:
                plan._windows(file, name, 0)
        return plan

    def _windows(self, file: RunFile, name: str, step: int) -> list[Window]:
        """One for each place. They are found again only where the grid has moved."""
        if (key := (name, self.moves and file.track.get(step))) not in self._known:
            self._known[key] = [window(*place, file, name, step, self.moves) for place in self.places.items()]
        return self._known[key]

    def take(self, run: RunFiles) -> dict[str, tuple[Floats, np.ndarray]]:
        """Each variable's values, and the number of cells in each one's mean."""
        holders = (path for path, kept in run.parts.items() for _ in range(kept))
        holder = dict(zip(run.header.stamps, holders, strict=True))
        if lacking := [stamp for stamp in self.stamps if stamp not in holder]:
            detail = f"lacks {counted(len(lacking), 'time')} of {len(self.stamps):,}, from {lacking[0]}"
            raise FailedRun("failed, with a short file", detail)
        pieces = []
        for path, stamps in (
            groupby(self.stamps, holder.__getitem__) if self.stamps else [(next(iter(run.parts)), iter(()))]
        ):
            with opened(path) as file:
                pieces.append(self._from_file(file, list(stamps)))
        found = pieces[0]
        for name, grid in self.grids.items():
            if "time" in grid.dims:
                means, counts = zip(*(piece[name] for piece in pieces), strict=True)
                axis = grid.dims.index("time")
                found[name] = np.concatenate(means, axis), np.concatenate(counts, axis)
        return found

    def _from_file(self, file: RunFile, stamps: list[str]) -> dict[str, tuple[Floats, np.ndarray]]:
        # After a restart WRF may write a time again, and the later one counts.
        at = dict(zip(file.times.stamps, file.times.positions, strict=True))
        steps = np.array([at[stamp] for stamp in stamps], dtype=int)
        found = {}
        for name, grid in self.grids.items():
            if not (self.places and "place" in grid.dims):
                found[name] = self._part(file, name, steps, None)
                continue
            timed, pieces = "time" in grid.dims, []
            moved = [file.track.get(i) != file.track.get(j) for i, j in pairwise(steps.tolist())] if self.moves else []
            for still in np.split(steps, np.flatnonzero(moved) + 1) if timed else [steps[:0]]:
                windows = self._windows(file, name, int(still[0]) if timed else 0)
                pieces.append(
                    [
                        np.stack(own)
                        for own in zip(*(self._part(file, name, still, place) for place in windows), strict=True)
                    ]
                )
            means, counts = (np.concatenate(own, axis=-1) for own in zip(*pieces, strict=True))
            found[name] = means, counts
        return found

    def _part(self, file: RunFile, name: str, steps: Ints, place: Window | None) -> tuple[Floats, np.ndarray]:
        """Over (levels, time), and then the plane if there is no place."""
        dims, time = file.dims(name), file.time_dim
        box = dict(place.box) if place else {dim: slice(0, file.size(dim)) for dim in file.plane if dim in dims}
        others = [dim for dim in file.others(name) if dim not in box]
        order = [dims.index(dim) for dim in (*others, time, *box) if dim in dims]
        box |= {dim: slice(int(self.levels[dim][0]), int(self.levels[dim][-1]) + 1) for dim in others}
        width = math.prod(part.stop - part.start for part in box.values())
        means, counts = [], []
        for block in _blocks(steps, max(1, BLOCK // width)) if time in dims else [slice(0)]:
            values = _at_centres(file, name, [box.get(dim, block) for dim in dims]).transpose(order)
            for axis, dim in enumerate(others):
                values = values.take(self.levels[dim] - box[dim].start, axis)
            present = ~np.isnan(values)
            if place:
                values, present = (array[..., place.weights > 0] for array in (values, present))
                weights = place.weights[place.weights > 0]
                with np.errstate(invalid="ignore"):
                    values = (np.where(present, values, 0) * weights).sum(-1) / (present * weights).sum(-1)
            means.append(values)
            counts.append(present.sum(-1, dtype=np.int32) if place else present)
        if time not in dims:
            return means[0], counts[0]
        return np.concatenate(means, len(others)), np.concatenate(counts, len(others))


def _blocks(steps: Ints, longest: int) -> Iterator[slice]:
    for unbroken in np.split(steps, np.flatnonzero(np.diff(steps) != 1) + 1):
        for start in unbroken[::longest].tolist():
            yield slice(start, min(start + longest, int(unbroken[-1]) + 1))


def _at_centres(file: RunFile, name: str, box: list[slice]) -> Floats:
    """A staggered variable is the mean of the two faces of each cell."""
    variable = file.dataset.variables[name]
    faces = [axis for axis, dim in enumerate(variable.dimensions) if dim in STAGGERED]
    for axis in faces:
        box[axis] = slice(box[axis].start, box[axis].stop + 1)
        if box[axis].stop > variable.shape[axis]:
            raise DataError(
                f"{name} lacks the last cell's far face along {variable.dimensions[axis]}. Stop short of it."
            )
    values = fills_as_nan(file.read(name, tuple(box) or ...))
    for axis in faces:
        values = (np.delete(values, 0, axis) + np.delete(values, -1, axis)) / 2
    return values


def _level_positions(levels: Any, file: RunFile, others: Sequence[str]) -> dict[str, Ints]:
    """Positions along each dimension that is neither time nor horizontal."""
    dims = list(dict.fromkeys(others))
    if isinstance(levels, Mapping) and not levels.keys() & set(RANGE_KEYS):
        for dim in levels:
            check_choice("dimension of levels called", dim, dims)
    elif levels is not None and len(dims) != 1:
        raise DataError(
            f"The variables have the dimensions {listing(dims)}, so give levels by dimension, as in {{{dims[0]}: 0}}."
            if dims
            else "None of the variables has levels."
        )
    else:
        levels = dict.fromkeys(dims, levels)
    return {dim: positions(f"levels of {dim}", levels.get(dim), file.size(dim)) for dim in dims}
