"""Values for each cell and year, as a CF NetCDF file. Only one year is in memory at a time."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from emulators.core.files import atomic
from emulators.core.progress import progress
from emulators.core.types import Floats, Ints
from emulators.data.calendars import MODEL_CALENDARS, USUAL_CALENDAR
from emulators.data.ensemble import describe_aggregates
from emulators.data.grids.lattice import Axis, Steps, even_step, filled_axis, shown_resolution
from emulators.data.grids.places import row_names
from emulators.data.grids.reading import Join, RowBlock
from emulators.data.grids.streaming import Buckets
from emulators.errors import DataError, EmulatorError

MOST_MAP_CELLS = 30_000_000
SPARSEST = 5000
"""Cells from a table are put on a map only if they fill one in so many of its places."""
_AXES = {
    "lat": {"standard_name": "latitude", "long_name": "latitude", "units": "degrees_north"},
    "lon": {"standard_name": "longitude", "long_name": "longitude", "units": "degrees_east"},
}
_TAKEN = (
    "lat",
    "lon",
    "time",
    "time_bnds",
    "year",
    "scenario",
    "cell",
    "cell_name",
    "bnds",
    "lat_bnds",
    "lon_bnds",
    "nv",
)


def write_grid(
    join: Join,
    blocks: Iterable[RowBlock],
    variables: Mapping[str, Mapping[str, str]],
    path: Path,
    attrs: Mapping[str, str],
    layout: str,
    resolution: Steps | None,
    precision: str,
) -> int:
    """The `blocks` of the join's rows have a column for each of the `variables`. Returns the number of rows.

    `precision` is `f4` or `f8`.
    """
    dtype = np.dtype([("scenario", "i4"), ("cell", "i4"), ("values", precision, (len(variables),))])
    scenarios: dict[str, int] = {}
    used, rows, dated = np.zeros(0, dtype=bool), 0, False
    with atomic(path) as scratch:
        years = Buckets(dtype, scratch.parent)
        try:
            with progress("Predicting", join.most_rows) as update:
                for block in blocks:
                    records = np.empty(len(block.cell), dtype)
                    records["scenario"] = scenarios.setdefault(block.scenario, len(scenarios))
                    records["cell"], records["values"] = block.cell, np.array(block.columns).T
                    years.add(np.zeros_like(block.cell) if block.year is None else block.year, records)
                    used = np.pad(used, (0, len(join.cells.places) - len(used)))
                    used[block.cell] = True
                    rows += len(records)
                    dated = block.year is not None
                    update(rows)
            comment = " ".join(describe_aggregates(join.aggregates))
            attrs = {**attrs, **({"comment": comment} if comment else {})}
            cells = _layout(join, used, layout, resolution)
            _write(scratch, join, years, dated, list(scenarios), cells, variables, attrs)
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
    coords: dict[str, Axis]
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
        for name, (values, bounds) in layout.coords.items():
            on_map = name in layout.dims
            axis = {"axis": "Y" if name == "lat" else "X"} if on_map else {}
            described = _AXES.get(name, {"long_name": "cell"}) | axis
            _add(file, name, [name if on_map else "cell"], values, described, bounds)
        auxiliary = " ".join([*["year"] * dated, *(name for name in layout.coords if name not in layout.dims)])
        shape = tuple(layout.dims.values())
        names = _safe_names(list(variables))
        targets, precision = [], f"f{years.dtype['values'].base.itemsize}"
        for name, own in variables.items():
            chunks = [1] * len(outer) + [min(size, 2**20 if len(shape) == 1 else 1024) for size in shape]
            target = file.createVariable(
                names[name], precision, [*outer, *layout.dims], "zlib", complevel=1, shuffle=False, chunksizes=chunks,
                fill_value=netCDF4.default_fillvals[precision], chunk_cache=2**16,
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


def _add(
    file: Any, name: str, dims: list[str], values: np.ndarray, attrs: Mapping[str, str], bounds: Floats | None = None
) -> None:
    variable = file.createVariable(name, str if values.dtype == object else values.dtype, dims)
    variable.setncatts(attrs)
    variable[:] = values
    if bounds is not None:
        vertices = "bnds" if bounds.shape[1] == 2 else "nv"
        if vertices not in file.dimensions:
            file.createDimension(vertices, bounds.shape[1])
        variable.bounds = f"{name}_bnds"
        _add(file, variable.bounds, [*dims, vertices], bounds, {})


def _add_time(file: Any, years: Ints, calendar: str) -> None:
    """Each year is stamped at its middle, and bounded by its two ends."""
    import cftime

    # The historical calendars have no year 0.
    if calendar not in MODEL_CALENDARS and (years[0] < 1 or calendar not in ("standard", "gregorian", "julian")):
        calendar = USUAL_CALENDAR
    units = f"days since {max(1, years[0]):04d}-01-01 00:00:00"
    ends = [[cftime.datetime(year + later, 1, 1, calendar=calendar) for later in (0, 1)] for year in years.tolist()]
    bounds = np.array(cftime.date2num(np.array(ends), units, calendar)).astype(float)
    attrs = {"standard_name": "time", "axis": "T", "units": units, "calendar": calendar}
    _add(file, "time", ["time"], bounds.mean(axis=1), attrs, bounds)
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


def _layout(join: Join, used: np.ndarray, wanted: str, resolution: Steps | None) -> GridLayout:
    """The source's own map; or a regular one, if the resolution is known; or else a list of the cells."""
    places, position = join.cells.places, np.full(len(used), -1)
    cells = places.take(used)
    names = {} if cells.names is None else {"cell_name": Axis(cells.names)}
    listed = GridLayout({"cell": len(cells)}, names, np.where(used, np.cumsum(used) - 1, -1))
    if cells.lon is None or cells.lat is None:
        if wanted == "map" or resolution:
            raise DataError(f"{places.label} has no lon and lat, so its cells have no map or resolution.")
        return listed
    if wanted != "cells" and (axes := join.leads[0].axes) and join.leads[0].places is places:
        steps = [even_step(axis.centres) if axis.bounds is None else 0 for axis in axes]
        return _on_map(_bounded(*axes, resolution or (steps[0], steps[1])), np.arange(len(used)))
    lon = cells.lon if np.ptp(cells.lon) <= np.ptp(cells.labels()["lon"]) else cells.labels()["lon"]
    size = resolution or shown_resolution(cells.lat, lon)
    if wanted != "cells" and size:
        largest = MOST_MAP_CELLS if wanted == "map" else min(MOST_MAP_CELLS, max(SPARSEST * len(cells), 2**18))
        north, east = filled_axis(cells.lat, size[0], largest), filled_axis(lon, size[1], largest)
        if north and east and len(north[0]) * len(east[0]) <= largest:
            position[used] = north[1] * len(east[0]) + east[1]
            return _on_map(_bounded(Axis(north[0]), Axis(east[0]), size), position)
    if wanted == "map":
        fault = f"of {size[0]:g}° by {size[1]:g}°" if size else "whose resolution they show. Give it as resolution="
        raise DataError(f"The cells of {places.label} do not lie on a regular map {fault}. Or use layout='cells'.")
    coords = {"lat": Axis(cells.lat), "lon": Axis(cells.lon)}
    if size and all(size):
        # CF gives a listed cell its four corners, anticlockwise.
        lats = (cells.lat[:, None] + size[0] / 2 * np.array([-1, -1, 1, 1])).clip(-90, 90)
        lons = cells.lon[:, None] + size[1] / 2 * np.array([-1, 1, 1, -1])
        coords = {"lat": Axis(cells.lat, lats.round(8)), "lon": Axis(cells.lon, lons.round(8))}
    return listed._replace(coords=coords | names)


def _bounded(lat: Axis, lon: Axis, size: Steps) -> dict[str, Axis]:
    return {"lat": lat.with_width(size[0], limit=90), "lon": lon.with_width(size[1])}


def _on_map(axes: dict[str, Axis], position: Ints) -> GridLayout:
    return GridLayout({name: len(axis.centres) for name, axis in axes.items()}, axes, position)
