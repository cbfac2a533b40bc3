"""Selecting places, levels and times: in a run's file, and among an ensemble's outputs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pandas.api.types import is_list_like

from emulators.core.types import Floats
from emulators.data.alignment import as_stamps, is_time
from emulators.data.collect.run_files import RunFile
from emulators.data.ensemble import Ensemble
from emulators.data.fields import Field
from emulators.data.names import Names, select
from emulators.errors import (
    DataError,
    EmulatorError,
    check_choice,
    check_count,
    check_number,
    check_type,
    listing,
    unknown,
)

PLACE_KEYS = ("x", "y", "lat", "lon", "size", "mask", "equals")
RANGE_KEYS = ("first", "last", "every")
Positions = NDArray[np.intp]


class Window(NamedTuple):
    """A box of cells, and each one's weight in the mean."""

    box: dict[str, slice]
    weights: Floats


def window(name: str, place: Any, file: RunFile) -> Window:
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


def _ends(key: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, Mapping) or (is_list_like(value) and len(value) != 2):
        raise DataError(f"{key} must be one number, or [first, last]; not {value!r}.")
    return tuple(value) if is_list_like(value) else (value, value)


def _spans(place: Mapping[str, Any], sizes: list[int]) -> list[tuple[int, int]]:
    if len(sizes) == 1 and "y" in place:
        raise DataError("the files have a list of land points, so give x alone.")
    spans = []
    for key, size in zip("yx"[-len(sizes) :], sizes, strict=True):
        first, last = _ends(key, place.get(key, (0, size - 1)))
        first = check_count(key, first, 0, size - 1)
        spans.append((first, check_count(key, last, first, size - 1)))
    return spans


def _widened(spans: list[tuple[int, int]], size: Any, shape: tuple[int, ...]) -> tuple[slice, ...]:
    widths = [check_count("size", one, 1) for one in _ends("size", size)][::-1]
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
    lat, lon = (one.set_dims(sizes).transpose(*sizes).to_numpy() for one in file.lat_lon)
    if lat.size > 1 and np.ptp(lat) == np.ptp(lon) == 0:
        raise DataError("all cells have the same latitude and longitude, as in an idealised run, so give x and y.")
    return lat, lon


def _degrees(place: Mapping[str, Any]) -> tuple[float, ...]:
    """South, north, west and east."""
    ends = (*_ends("lat", place.get("lat", (-90, 90))), *_ends("lon", place.get("lon", (0, 360))))
    for key, value, most in zip(("lat", "lat", "lon", "lon"), ends, (90, 90, 360, 360), strict=True):
        check_number(key, value, -most, most)
    return min(ends[:2]), max(ends[:2]), *ends[2:]


def within_box(place: Mapping[str, Any], lat: Floats, lon: Floats) -> NDArray[np.bool_]:
    """A region runs east from its first longitude, across any meridian. The slack allows for float32."""
    south, north, west, east = _degrees(place)
    width, slack = 360 if east - west >= 360 else (east - west) % 360, 1e-4
    return (lat >= south - slack) & (lat <= north + slack) & ((lon - west + slack) % 360 <= width + 2 * slack)


def _nearest(place: Mapping[str, Any], lat: Floats, lon: Floats) -> list[tuple[int, int]]:
    def distances(north: float, east: float) -> Floats:
        """In degrees along a great circle."""
        up, along = np.deg2rad(lat - north), np.deg2rad(lon - east)
        haversine = np.sin(up / 2) ** 2 + np.cos(np.deg2rad(lat)) * np.cos(np.deg2rad(north)) * np.sin(along / 2) ** 2
        return np.nan_to_num(np.rad2deg(2 * np.arcsin(np.sqrt(haversine.clip(0, 1)))), nan=np.inf)

    north, _, east, _ = _degrees(place)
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


def positions(what: str, chosen: Any, size: int, stamps: Sequence[str] = ()) -> Positions:
    """One position, a list, or `first`, `last` and `every`. Among `stamps`, a date may stand for a position."""

    def span(item: Any) -> tuple[int, int]:
        if isinstance(item, Integral | float) or not stamps:
            return (check_count(f"Each of {what}", item, 0, size - 1),) * 2
        start = re.sub(r"(?<=\d)[T_](?=\d)", " ", str(item).strip()).removesuffix(".000000000")
        found = [
            i for i, stamp in enumerate(stamps) if stamp.startswith(start) and not stamp[len(start) :][:1].isdigit()
        ]
        if not found:
            raise DataError(f"The runs have no time {item}. They go from {stamps[0]} to {stamps[-1]}.")
        return found[0], found[-1]

    if chosen is None:
        return np.arange(size)
    if isinstance(chosen, slice):
        chosen = range(size)[chosen]
    if isinstance(chosen, Mapping):
        for key in chosen:
            check_choice(f"key of {what} called", key, RANGE_KEYS)
        first, last = span(chosen.get("first", 0))[0], span(chosen.get("last", size - 1))[1]
        at = np.arange(first, last + 1, check_count("every", chosen.get("every", 1), 1))
    else:
        spans = map(span, chosen if is_list_like(chosen) else [chosen])
        at = np.unique([i for first, last in spans for i in range(first, last + 1)])
    if not len(at):
        raise DataError(f"{what} = {chosen!r} selects nothing.")
    return at


def level_positions(levels: Any, file: RunFile, variables: Sequence[str]) -> dict[str, Positions]:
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


def part_of(data: Ensemble, outputs: Names | None = None, labels: Mapping[str, Any] | None = None) -> Ensemble:
    """`labels` has, by dimension, values of its coordinate: one, a list, or `first`, `last` and `every`."""
    names = select(outputs, data.outputs, "output") if outputs else data.outputs
    labels = check_type("The selection", labels or {}, Mapping)  # type: ignore[type-abstract]
    dims = [str(dim) for name in names if name in data.fields for dim in data.fields[name].dims]
    if not names or (labels and not dims):
        raise DataError("These outputs have no dimensions to select from." if names else "No output is left.")
    for dim in labels:
        check_choice("dimension", dim, dims)
    fields, columns = {}, []
    for name in names:
        part = data.layout.slices[name]
        own = np.arange(part.start, part.stop)
        if field := data.fields.get(name):
            at = {dim: label_positions(field.grid[dim], labels[dim]) for dim in labels if dim in field.dims}
            fields[name] = Field(field.grid.isel(at))
            own = field.fold(own).isel(at).to_numpy().ravel()[fields[name].cells].astype(int)
            if not len(own):
                raise DataError(f"Every selected cell of {name} is masked.")
        columns.append(own)
    units = {name: data.units[name] for name in names if name in data.units}
    return replace(data, outputs=names, y=data.y[:, np.concatenate(columns)], fields=fields, units=units)


def label_positions(coord: xr.DataArray, wanted: Any) -> np.ndarray:
    """Where a coordinate has one label, those of a list, or those from `first` to `last`."""
    values, name = coord.to_numpy(), str(coord.name)
    if is_time(coord):
        return positions(name, wanted, len(values), as_stamps(coord).tolist())

    def find(label: Any) -> int:
        numbers = values.dtype.kind == "f" and isinstance(label, int | float)
        same = np.isclose(values, label, rtol=1e-5, atol=0) if numbers else values.astype(str) == str(label)
        if not same.any():
            raise DataError(f"There is no {name} {label!r}. Choose from: {listing(values, 12)}.")
        return int(np.abs(values - label).argmin() if numbers else same.argmax())

    if not isinstance(wanted, Mapping):
        found = np.unique([find(label) for label in (wanted if is_list_like(wanted) else [wanted])])
    else:
        for key in wanted:
            check_choice(f"key of {name} called", key, RANGE_KEYS)
        if values.dtype.kind in "iuf":
            ends = wanted.get("first", values.min()), wanted.get("last", values.max())
            for key, end in zip(RANGE_KEYS, ends, strict=False):
                check_number(key, end, -np.inf, np.inf)
            found = np.flatnonzero((values >= min(ends)) & (values <= max(ends)))
        else:
            found = np.arange(find(wanted.get("first", values[0])), find(wanted.get("last", values[-1])) + 1)
        found = found[:: check_count("every", wanted.get("every", 1), 1)]
    if not len(found):
        raise DataError(f"{name} = {wanted!r} selects nothing.")
    return found
