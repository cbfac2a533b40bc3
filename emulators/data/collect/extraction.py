"""Extracting the chosen places, levels and times from one run's files, a block at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from emulators.core.types import Floats, Ints
from emulators.data.checks import fills_as_nan
from emulators.data.collect.run_files import STAGGERED, FailedRun, RunFile, RunFiles, opened
from emulators.data.io.table import tidy
from emulators.data.selection import RANGE_KEYS, box_edges, ends_of, positions, within_box
from emulators.errors import DataError, EmulatorError, check_choice, check_count, counted, listing, unknown

BLOCK = 2**21
"""About how many values are read at once."""
_SHORTER = {"bottom_top": "level"}

PLACE_KEYS = ("x", "y", "lat", "lon", "size", "mask", "equals")


class Window(NamedTuple):
    """A box of cells, and each one's weight in the mean."""

    box: dict[str, slice]
    weights: Floats


@dataclass(frozen=True)
class Extraction:
    """What to take from every file, worked out from one of them."""

    windows: dict[str, Window]
    levels: dict[str, Ints]
    stamps: list[str]
    grids: dict[str, xr.DataArray]
    """The dimensions, coordinates and attributes of each variable's result."""

    @classmethod
    def plan(cls, file: RunFile, run: RunFiles, variables: list[str], places: Any, levels: Any, times: Any) -> Self:
        """From a run and the first of its files."""
        time, stamps = run.time_axis(), run.header.stamps
        if places is not None and not (isinstance(places, Mapping) and places):
            raise DataError("Give places by name, as in {land: {x: 100, y: 105}}.")
        windows = {tidy(name): _window(str(name), place, file) for name, place in (places or {}).items()}
        timed = any(file.time_dim in file.dims(name) for name in variables)
        if times is not None and not timed:
            raise DataError("None of the variables has times.")
        steps = positions("times", times, len(stamps), stamps) if timed else np.arange(0)
        chosen = _level_positions(levels, file, variables)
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
            blank = np.broadcast_to(np.nan, [coord.size for coord in coords.values()])
            attrs = {key: str(value) for key, value in file.attrs(name).items() if key in ("units", "long_name")}
            grids[name] = xr.DataArray(blank, coords, list(coords), attrs=attrs)
            if not windows and flat and len(flat) == len(file.plane):
                for key, degrees in zip(("lat", "lon"), file.lat_lon, strict=False):
                    if not (degrees.ndim == 1 and len(flat) == 2) and key not in own:
                        grids[name].coords[key] = degrees
        return cls(windows, chosen, [stamps[i] for i in steps], grids)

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
            if "place" in grid.dims and self.windows:
                each = [self._part(file, name, steps, place) for place in self.windows.values()]
                means, counts = zip(*each, strict=True)
                found[name] = np.stack(means), np.stack(counts)
            else:
                found[name] = self._part(file, name, steps, None)
        return found

    def _part(self, file: RunFile, name: str, steps: Ints, place: Window | None) -> tuple[Floats, np.ndarray]:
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


def _window(name: str, place: Any, file: RunFile) -> Window:
    try:
        weights = _weights(place, file)
        if not weights.any():
            raise DataError("it holds no cell of the grid.")
    except EmulatorError as error:
        raise DataError(f"Place {name!r}: {error}") from error
    box = tuple(slice(int(at.min()), int(at.max()) + 1) for at in np.nonzero(weights))
    return Window(dict(zip(file.plane, box, strict=True)), weights[box])


def _weights(place: Any, file: RunFile) -> Floats:
    if not isinstance(place, Mapping):
        raise DataError(f"give it as {{x: 100, y: 105}} or {{lat: 47, lon: 11}}, not {place!r}.")
    for key in place:
        check_choice("key", key, PLACE_KEYS)
    if not file.plane:
        raise DataError("the files have no horizontal grid, so leave places out.")
    sizes = {dim: file.size(dim) for dim in file.plane}
    by_index, by_degrees = place.keys() & {"x", "y"}, place.keys() & {"lat", "lon"}
    if by_index and by_degrees:
        raise DataError("give either x and y, or lat and lon.")
    given = [place[key] for key in by_index | by_degrees]
    point = bool(given) and not any(map(is_list_like, given))
    if point and len(given) != (2 if by_degrees else len(sizes)):
        raise DataError("a point needs both x and y, or both lat and lon. On a list of land points, x alone.")
    if "size" in place and not point:
        raise DataError("size is for the neighbourhood of a point.")
    chosen = np.zeros(tuple(sizes.values()), dtype=bool)
    if by_degrees and not point:
        chosen = within_box(place, *_lat_lon(file, sizes))
    else:
        spans = _nearest(place, *_lat_lon(file, sizes)) if by_degrees else _spans(place, list(sizes.values()))
        chosen[_widened(spans, place.get("size", 1), chosen.shape)] = True
    if "mask" in place or "equals" in place:
        chosen &= _mask(place, file)
    # Cells between meridians narrow towards the poles. Those of a projected grid are about equal.
    between_meridians = file.lat_lon and file.lat_lon[0].ndim == 1 and len(sizes) == 2
    return chosen * (np.cos(np.deg2rad(_lat_lon(file, sizes)[0])) if between_meridians else 1.0)


def _spans(place: Mapping[str, Any], sizes: list[int]) -> list[tuple[int, int]]:
    if len(sizes) == 1 and "y" in place:
        raise DataError("the files have a list of land points, so give x alone.")
    spans = []
    for key, size in zip("yx"[-len(sizes) :], sizes, strict=True):
        first, last = ends_of(key, place.get(key, (0, size - 1)))
        first = check_count(key, first, 0, size - 1)
        spans.append((first, check_count(key, last, first, size - 1)))
    return spans


def _widened(spans: list[tuple[int, int]], size: Any, shape: tuple[int, ...]) -> tuple[slice, ...]:
    widths = [check_count("size", width, 1) for width in ends_of("size", size)][::-1]
    if not all(width % 2 for width in widths):
        raise DataError(f"size must be odd, so that the point is in the middle; not {size!r}.")
    if len(shape) == 1 and widths != [1, 1]:
        raise DataError("a list of land points has no neighbourhoods. Give ranges of lat and lon.")
    box = tuple(slice(a - width // 2, b + width // 2 + 1) for (a, b), width in zip(spans, widths, strict=False))
    if any(part.start < 0 or part.stop > length for part, length in zip(box, shape, strict=True)):
        raise DataError(f"its neighbourhood goes past the edge of the grid of {shape[1]} × {shape[0]} cells.")
    return box


def _lat_lon(file: RunFile, sizes: dict[str, int]) -> tuple[Floats, Floats]:
    if not file.lat_lon:
        raise DataError("the files have no latitude and longitude, so give x and y.")
    lat, lon = (coord.set_dims(sizes).transpose(*sizes).to_numpy() for coord in file.lat_lon)
    if lat.size > 1 and np.ptp(lat) == np.ptp(lon) == 0:
        raise DataError("all cells have the same latitude and longitude, as in an idealised run, so give x and y.")
    return lat, lon


def _nearest(place: Mapping[str, Any], lat: Floats, lon: Floats) -> list[tuple[int, int]]:
    def distances(north: float, east: float) -> Floats:
        """Great-circle distances in degrees, by the haversine formula."""
        up, along = np.deg2rad(lat - north), np.deg2rad(lon - east)
        haversine = np.sin(up / 2) ** 2 + np.cos(np.deg2rad(lat)) * np.cos(np.deg2rad(north)) * np.sin(along / 2) ** 2
        return np.nan_to_num(np.rad2deg(2 * np.arcsin(np.sqrt(haversine.clip(0, 1)))), nan=np.inf)

    north, _, east, _ = box_edges(place)
    away = distances(north, east)
    at = np.unravel_index(away.argmin(), away.shape)
    around = distances(lat[at], lon[at])
    if 1 in (lat.ndim, *lat.shape):
        spacing = np.sort(around[around > 0])[:3].max(initial=0) or 1.0
    else:
        spacing = around[tuple(slice(max(i - 1, 0), i + 2) for i in at)].max()
    if away[at] > 0.75 * spacing:
        raise DataError(
            f"lat {north:g}, lon {east:g} is outside the grid. The nearest cell is {111.2 * away[at]:,.0f} km away, "
            f"at lat {lat[at]:.4g}, lon {lon[at]:.4g}."
        )
    return [(int(i), int(i)) for i in at]


def _mask(place: Mapping[str, Any], file: RunFile) -> NDArray[np.bool_]:
    if (name := place.get("mask")) not in file.numeric:
        raise DataError(unknown("mask", name, file.numeric) if name else "equals needs a mask, as in mask: LU_INDEX.")
    mask = file.at_start(name)
    if mask.sizes != {dim: file.size(dim) for dim in file.plane}:
        raise DataError(f"a mask needs one value for each cell, and {name} is over ({listing(mask.dims)}).")
    values = mask.transpose(*file.plane).to_numpy()
    return np.isin(values, place["equals"]) if "equals" in place else values > 0


def _level_positions(levels: Any, file: RunFile, variables: Sequence[str]) -> dict[str, Ints]:
    """Positions along each dimension that is neither time nor horizontal."""
    dims = list(dict.fromkeys(dim for name in variables for dim in file.others(name)))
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
