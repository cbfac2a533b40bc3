"""Taking the chosen places, levels and times out of one run's files, a block at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import xarray as xr

from emulators.core.types import Floats
from emulators.data.checks import fills_as_nan
from emulators.data.collect.run_files import STAGGERED, FailedRun, RunFile, RunFiles, opened
from emulators.data.io.netcdf import ValidRange
from emulators.data.io.table import tidy
from emulators.data.selection import Positions, Window, level_positions, positions, window
from emulators.errors import DataError, counted, listing

BLOCK = 2**21
"""About how many values are read at once."""
_SHORTER = {"bottom_top": "level"}


@dataclass(frozen=True)
class Extraction:
    """What to take from every file, worked out from one of them."""

    windows: dict[str, Window]
    levels: dict[str, Positions]
    stamps: list[str]
    grids: dict[str, xr.DataArray]
    """The dimensions, coordinates and attributes of each variable's result."""

    @classmethod
    def plan(cls, run: RunFiles, variables: Sequence[str], places: Any, levels: Any, times: Any) -> "Extraction":
        time, stamps = run.time_axis(), run.header.stamps
        with opened(next(iter(run.parts))) as file:
            return cls._plan(file, time, stamps, variables, places, levels, times)

    @classmethod
    def _plan(
        cls,
        file: RunFile,
        time: xr.Variable,
        stamps: Sequence[str],
        variables: Sequence[str],
        places: Any,
        levels: Any,
        times: Any,
    ) -> "Extraction":
        if places is not None and not (isinstance(places, Mapping) and places):
            raise DataError("Give places by name, as in {land: {x: 100, y: 105}}.")
        windows = {tidy(name): window(str(name), place, file) for name, place in (places or {}).items()}
        timed = any(file.time_dim in file.dims(name) for name in variables)
        if times is not None and not timed:
            raise DataError("None of the variables has times.")
        steps = positions("times", times, len(stamps), stamps) if timed else np.arange(0)
        chosen = level_positions(levels, file, variables)
        grids = {}
        for name in variables:
            coords = {}
            own = file.dims(name)
            flat = [dim for dim in file.plane if dim in own]
            if windows and flat and len(flat) < len(file.plane):
                raise DataError(f"{name} is over ({listing(own)}), so it has no value at a place.")
            if windows and flat:
                coords["place"] = xr.Variable("place", list(windows))
            for dim in file.others(name):
                axis, short = file.axis(dim)[chosen[dim]], _SHORTER.get(dim, dim)
                coords[short] = xr.Variable(short, axis.to_numpy(), axis.attrs)
            if file.time_dim in own:
                coords["time"] = time[steps]
            coords |= {} if windows else {dim: file.axis(dim) for dim in flat}
            blank = np.broadcast_to(np.nan, [one.size for one in coords.values()])
            attrs = {key: str(value) for key, value in file.attrs(name).items() if key in ("units", "long_name")}
            grids[name] = xr.DataArray(blank, coords, list(coords), attrs=attrs)
            if not windows and flat and len(flat) == len(file.plane):
                degrees = zip(("lat", "lon"), file.lat_lon, strict=False)
                grids[name] = grids[name].assign_coords(
                    {key: one for key, one in degrees if not (one.ndim == 1 and len(flat) == 2) and key not in own}
                )
        return cls(windows, chosen, [stamps[i] for i in steps], grids)

    def take(self, run: RunFiles, judges: Mapping[str, ValidRange]) -> dict[str, tuple[Floats, np.ndarray]]:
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
            with opened(path, judges) as file:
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
        at = dict(zip(file.stamps, file.times[0], strict=True))
        steps = np.array([at[stamp] for stamp in stamps], dtype=int)
        found = {}
        for name, grid in self.grids.items():
            if "place" in grid.dims and self.windows:
                means, counts = zip(*(self._part(file, name, steps, one) for one in self.windows.values()), strict=True)
                found[name] = np.stack(means), np.stack(counts)
            else:
                found[name] = self._part(file, name, steps, None)
        return found

    def _part(self, file: RunFile, name: str, steps: Positions, place: Window | None) -> tuple[Floats, np.ndarray]:
        """Over (levels, time), and then the plane if there is no place."""
        dims, others, time = file.dims(name), file.others(name), file.time_dim
        box = {dim: slice(0, file.size(dim)) for dim in file.plane if dim in dims} | (place.box if place else {})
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
                values, present = (one[..., place.weights > 0] for one in (values, present))
                weights = place.weights[place.weights > 0]
                with np.errstate(invalid="ignore"):
                    values = (np.where(present, values, 0) * weights).sum(-1) / (present * weights).sum(-1)
            means.append(values)
            counts.append(present.sum(-1, dtype=np.int32) if place else present)
        if time not in dims:
            return means[0], counts[0]
        return np.concatenate(means, len(others)), np.concatenate(counts, len(others))


def _blocks(steps: Positions, longest: int) -> Iterator[slice]:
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
