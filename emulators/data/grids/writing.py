"""Values for each cell and year, as a CF NetCDF file. Only one year is in memory at a time."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emulators.core.files import atomic
from emulators.core.progress import progress
from emulators.core.types import Floats, Ints
from emulators.data.calendars import MODEL_CALENDARS, USUAL_CALENDAR
from emulators.data.grids.places import NEAR, row_names
from emulators.data.grids.reading import Join
from emulators.data.grids.streaming import Buckets
from emulators.errors import DataError, EmulatorError

MOST_MAP_CELLS = 30_000_000
SPARSEST = 5000
"""Cells from a table are put on a map only if they fill one in so many of its places."""
_AXES = {
    "lat": {"standard_name": "latitude", "long_name": "latitude", "units": "degrees_north"},
    "lon": {"standard_name": "longitude", "long_name": "longitude", "units": "degrees_east"},
}
_TAKEN = ("lat", "lon", "time", "time_bnds", "year", "scenario", "cell", "cell_name", "bnds")


def write_grid(
    join: Join,
    compute: Callable[[Floats], np.ndarray],
    variables: Mapping[str, Mapping[str, str]],
    path: Path,
    attrs: Mapping[str, str],
    layout: str,
) -> int:
    """`compute` maps inputs (rows, inputs) to a column for each of the `variables`. Returns the number of rows."""
    dtype = np.dtype([("scenario", "i4"), ("cell", "i4"), ("values", "f4", (len(variables),))])
    scenarios: dict[str, int] = {}
    used, rows, dated = np.zeros(0, dtype=bool), 0, False
    with atomic(path) as scratch:
        years = Buckets(dtype, scratch.parent)
        try:
            with progress("Predicting", join.most_rows) as update:
                for block in join.blocks():
                    records = np.empty(len(block.cell), dtype)
                    records["scenario"] = scenarios.setdefault(block.scenario, len(scenarios))
                    records["cell"], records["values"] = block.cell, compute(np.array(block.columns).T)
                    years.add(np.zeros_like(block.cell) if block.year is None else block.year, records)
                    used = np.pad(used, (0, len(join.cells.places) - len(used)))
                    used[block.cell] = True
                    rows += len(records)
                    dated = block.year is not None
                    update(rows)
            _write(scratch, join, years, dated, list(scenarios), _layout(join, used, layout), variables, attrs)
        except RuntimeError as error:
            if "NetCDF" not in str(error):
                raise
            raise EmulatorError(f"Cannot write {path}: {error}. Is the disk full?") from error
        finally:
            years.close()
    return rows


class GridLayout(NamedTuple):
    """Where the cells go: on a map, or along a dimension `cell`."""

    dims: dict[str, int]
    coords: dict[str, np.ndarray]
    position: Ints
    """Each of the join's cells, in the flattened dimensions."""


def _write(
    path: Path,
    join: Join,
    years: Buckets,
    dated: bool,
    scenarios: list[str],
    layout: GridLayout,
    variables: Mapping[str, Mapping[str, str]],
    attrs: Mapping[str, str],
) -> None:
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        file.setncatts({"Conventions": "CF-1.11", **attrs})
        outer = {"scenario": len(scenarios)} if any(scenarios) else {}
        outer |= {"time": len(years.numbers)} if dated else {}
        for dim, size in (outer | layout.dims).items():
            file.createDimension(dim, size)
        if any(scenarios):
            _add(file, "scenario", ["scenario"], np.array(scenarios, dtype=object), {"long_name": "scenario"})
        if dated:
            _add_time(file, np.array(years.numbers), join.leads[0].calendar)
        for name, values in layout.coords.items():
            on_map = name in layout.dims and name in _AXES
            axis = {"axis": "Y" if name == "lat" else "X"} if on_map else {}
            _add(file, name, [name if on_map else "cell"], values, _AXES.get(name, {"long_name": "cell"}) | axis)
        auxiliary = " ".join([*["year"] * dated, *(name for name in layout.coords if name not in layout.dims)])
        shape = tuple(layout.dims.values())
        names = _safe_names(list(variables))
        targets = []
        for name, own in variables.items():
            chunks = [1] * len(outer) + [min(size, 2**20 if len(shape) == 1 else 1024) for size in shape]
            target = file.createVariable(
                names[name], "f4", [*outer, *layout.dims], "zlib", complevel=1, shuffle=False, chunksizes=chunks,
                fill_value=netCDF4.default_fillvals["f4"], chunk_cache=2**16,
            )  # fmt: skip
            linked = {"ancillary_variables": names[own["ancillary_variables"]]} if "ancillary_variables" in own else {}
            target.setncatts({key: text for key, text in {**own, **linked, "coordinates": auxiliary}.items() if text})
            target.set_auto_maskandscale(False)
            targets.append(target)
        for step, year in enumerate(years.numbers):
            everything = years[year]
            for number in np.unique(everything["scenario"]).tolist():
                records = everything[everything["scenario"] == number]
                if (count := np.bincount(records["cell"])).max() > 1:
                    row = row_names(join.cells.places, np.array([count.argmax()]), None, scenarios[number])[0]
                    raise DataError(f"There is more than one row for {row}{f' {year}' if dated else ''}.")
                where = tuple(at for dim, at in (("scenario", number), ("time", step)) if dim in outer)
                sheet = np.full(shape, targets[0]._FillValue)
                at = layout.position[records["cell"]]
                for target, values in zip(targets, records["values"].T, strict=True):
                    sheet.ravel()[at] = np.where(np.isnan(values), target._FillValue, values)
                    target[(*where, ...)] = sheet


def _add(file: Any, name: str, dims: list[str], values: np.ndarray, attrs: Mapping[str, str]) -> None:
    variable = file.createVariable(name, str if values.dtype == object else values.dtype, dims)
    variable.setncatts(attrs)
    variable[:] = values


def _add_time(file: Any, years: Ints, calendar: str) -> None:
    """Each year is stamped at its middle, and bounded by its two ends."""
    import cftime

    # The historical calendars have no year 0.
    if calendar not in MODEL_CALENDARS and (years[0] < 1 or calendar not in ("standard", "gregorian", "julian")):
        calendar = USUAL_CALENDAR
    units = f"days since {max(1, years[0]):04d}-01-01 00:00:00"
    ends = [[cftime.datetime(year + later, 1, 1, calendar=calendar) for later in (0, 1)] for year in years.tolist()]
    bounds = np.array(cftime.date2num(np.array(ends), units, calendar)).astype(float)
    file.createDimension("bnds", 2)
    attrs = {"standard_name": "time", "axis": "T", "units": units, "calendar": calendar, "bounds": "time_bnds"}
    _add(file, "time", ["time"], bounds.mean(axis=1), attrs)
    _add(file, "time_bnds", ["time", "bnds"], bounds, {})
    _add(file, "year", ["time"], years.astype(np.int32), {"long_name": "year"})


def _safe_names(names: list[str]) -> dict[str, str]:
    """CF allows letters, digits and underscores. `long_name` keeps the user's own."""
    safe: dict[str, str] = {}
    for name in names:
        plain = re.sub(r"^(?![A-Za-z])", "v", re.sub(r"[^A-Za-z0-9_]", "_", name))[-200:]
        while plain in (*_TAKEN, *safe.values()):
            plain += "_"
        safe[name] = plain
    return safe


def _layout(join: Join, used: np.ndarray, wanted: str) -> GridLayout:
    """The source's own map, or else the regular one that its cells lie on."""
    places, position = join.cells.places, np.full(len(used), -1)
    cells = places.take(used)
    if wanted != "cells" and cells.lon is not None and cells.lat is not None:
        if (axes := join.leads[0].axes) and join.leads[0].places is places:
            return GridLayout(
                {"lat": len(axes[0]), "lon": len(axes[1])}, {"lat": axes[0], "lon": axes[1]}, np.arange(len(used))
            )
        lon = cells.lon if np.ptp(cells.lon) <= np.ptp(cells.labels()["lon"]) else cells.labels()["lon"]
        (north, row), (east, column) = _axis(cells.lat), _axis(lon)
        largest = MOST_MAP_CELLS if wanted == "map" else min(MOST_MAP_CELLS, max(SPARSEST * len(cells), 2**18))
        if 0 < len(north) * len(east) <= largest:
            position[used] = row * len(east) + column
            return GridLayout({"lat": len(north), "lon": len(east)}, {"lat": north, "lon": east}, position)
    if wanted == "map":
        raise DataError(f"The cells of {places.label} do not lie on a regular map of lon and lat. Use layout='cells'.")
    position[used] = np.arange(len(cells))
    coords = {"lat": cells.lat, "lon": cells.lon, "cell_name": cells.names}
    return GridLayout({"cell": len(cells)}, {name: own for name, own in coords.items() if own is not None}, position)


def _axis(values: Floats) -> tuple[Floats, Ints]:
    """Evenly spaced values that include these, and where each is. It is empty if there are none."""
    distinct, inverse = np.unique(values, return_inverse=True)
    gaps = np.diff(distinct)
    if not len(gaps):
        return distinct, inverse
    # A sample may have no two neighbours, and printed coordinates are rounded.
    for parts in range(1, 9 if len(gaps) < 3 else 5):
        step = gaps[gaps < 1.3 * gaps.min()].mean() / parts
        places = np.append(0, np.cumsum(np.rint(gaps / step))).astype(np.int64)
        if places[-1] < MOST_MAP_CELLS:
            axis = np.linspace(distinct[0], distinct[-1], places[-1] + 1).round(8)
            if np.abs(axis[places] - distinct).max() <= min(2 * NEAR, 0.1 * step, 1e-6 if parts > 1 else np.inf):
                axis[places] = distinct
                return axis, places[inverse]
    return distinct[:0], inverse
