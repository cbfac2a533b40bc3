"""Points and regions of a run's grid: which cells a place holds, and their weights in its mean."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from emulators.core.types import Floats
from emulators.data.collect.run_files import RunFile
from emulators.data.selection import box_edges, ends_of, within_box
from emulators.errors import DataError, EmulatorError, check_choice, check_count, listing, unknown

PLACE_KEYS = ("x", "y", "lat", "lon", "size", "mask", "equals")


class OutsideGrid(DataError):
    """A place is not on the grid as it lies at one time."""


class Window(NamedTuple):
    """A box of cells, and each one's weight in the mean."""

    box: dict[str, slice]
    weights: Floats


def horizontal(file: RunFile, variable: str) -> tuple[str, ...]:
    """The dimensions over which a variable's values lie in different places."""
    gathered = file.geometry().gathered(variable)
    return (str(gathered[0]),) if gathered else tuple(dim for dim in file.plane if dim in file.dims(variable))


def window(name: str, place: Any, file: RunFile, variable: str, step: int, moves: bool) -> Window:
    """Where a variable has its values at a place, at one step. If the grid `moves` off the place, all weights are 0."""
    dims = horizontal(file, variable)
    try:
        if not (weights := _weights(place, file, variable, step)).any():
            raise OutsideGrid("it holds no cell of the grid that has an area.")
    except EmulatorError as error:
        if moves and isinstance(error, OutsideGrid):
            return Window(dict.fromkeys(dims, slice(0, 1)), np.zeros([1] * len(dims)))
        raise DataError(f"Place {name!r}: {error}") from error
    box = tuple(slice(int(at.min()), int(at.max()) + 1) for at in np.nonzero(weights))
    return Window(dict(zip(dims, box, strict=True)), weights[box].copy())


def _weights(place: Any, file: RunFile, variable: str, step: int) -> Floats:
    chosen, geometry = _cells(place, file, step), file.geometry(step)
    if gathered := geometry.gathered(variable):
        return chosen[gathered[1]] * geometry.weights(variable).to_numpy()
    # A few cells around a point of a projected grid are taken alike, as the studies that use them do.
    projected = "size" in place and all(coord.ndim > 1 for coord in file.lat_lon(step))
    return chosen * (1.0 if projected or chosen.sum() == 1 else geometry.weights(variable).to_numpy())


def _cells(place: Any, file: RunFile, step: int) -> NDArray[np.bool_]:
    if not isinstance(place, Mapping):
        raise DataError(f"give it as {{x: 100, y: 105}} or {{lat: 47, lon: 11}}, not {place!r}.")
    for key in place:
        check_choice("key", key, PLACE_KEYS)
    sizes = {dim: file.size(dim) for dim in file.plane}
    by_index, by_degrees = place.keys() & {"x", "y"}, place.keys() & {"lat", "lon"}
    if by_index and by_degrees:
        raise DataError("give either x and y, or lat and lon.")
    given = [place[key] for key in by_index | by_degrees]
    point = bool(given) and not any(map(is_list_like, given))
    # JULES writes its land points as one row.
    needed = {key for key, size in zip("xy", reversed(sizes.values()), strict=False) if size > 1}
    if point and (len(by_degrees) == 1 or (by_index and not needed <= by_index)):
        raise DataError("a point needs both x and y, or both lat and lon. On a list of land points, x alone.")
    if "size" in place and not point:
        raise DataError("size is for the neighbourhood of a point.")
    chosen = np.zeros(tuple(sizes.values()), dtype=bool)
    if by_degrees and not point:
        chosen = within_box(place, *_lat_lon(file, sizes, step))
    else:
        spans = _nearest(place, *_lat_lon(file, sizes, step)) if by_degrees else _spans(place, list(sizes.values()))
        chosen[_widened(spans, place.get("size", 1), chosen.shape)] = True
    if "mask" in place or "equals" in place:
        chosen &= _mask(place, file, step)
    return chosen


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
        raise OutsideGrid(f"its neighbourhood goes past the edge of the grid of {shape[1]} × {shape[0]} cells.")
    return box


def _lat_lon(file: RunFile, sizes: dict[str, int], step: int) -> tuple[Floats, Floats]:
    if not (coords := file.lat_lon(step)):
        raise DataError("the files have no latitude and longitude, so give x and y.")
    lat, lon = (coord.set_dims(sizes).transpose(*sizes).to_numpy() for coord in coords)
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
        raise OutsideGrid(
            f"lat {north:g}, lon {east:g} is outside the grid. The nearest cell is {111.2 * away[at]:,.0f} km away, "
            f"at lat {lat[at]:.4g}, lon {lon[at]:.4g}."
        )
    return [(int(i), int(i)) for i in at]


def _mask(place: Mapping[str, Any], file: RunFile, step: int) -> NDArray[np.bool_]:
    if (name := place.get("mask")) not in file.numeric:
        raise DataError(unknown("mask", name, file.numeric) if name else "equals needs a mask, as in mask: LU_INDEX.")
    mask = file.at(step, name)
    if mask.sizes != {dim: file.size(dim) for dim in file.plane}:
        raise DataError(f"a mask needs one value for each cell, and {name} is over ({listing(mask.dims)}).")
    values = mask.transpose(*file.plane).to_numpy()
    return np.isin(values, place["equals"]) if "equals" in place else values > 0
