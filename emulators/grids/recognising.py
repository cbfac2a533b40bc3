"""Telling a grid from a table of runs, where the user has not said which it is."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import xarray as xr

from emulators.data.sources import NETCDF
from emulators.data.table import MEMBER_KEYS, Table
from emulators.data.text import ROW_NAMES
from emulators.errors import DataError
from emulators.grids.arrays import place_variables, time_variables
from emulators.grids.places import LATITUDE, LONGITUDE, named
from emulators.grids.sources import LongTable, open_sources
from emulators.grids.tables import DATE, YEAR

ROWS_EXAMINED = 2**20
_KEYS = [key for key in MEMBER_KEYS if key != ROW_NAMES]


def has_cell_years(paths: Iterable[str]) -> bool:
    """Whether any file has places that repeat over time, and nothing that counts runs."""
    for path in paths:
        # The reader that follows reports any fault.
        with suppress(DataError), ExitStack() as stack:
            if any(_repeats(one.content) for one in open_sources(path, stack)):
                return True
    return False


def has_map(paths: Iterable[str]) -> bool:
    """Whether any file is NetCDF or Zarr over places and time, or over a map, and so is no table."""
    with ExitStack() as stack:
        arrays = (path for path in paths if Path(path).suffix.lower() in (*NETCDF, ".zarr"))
        contents = [one.content for path in arrays for one in open_sources(path, stack)]
        return any(isinstance(one, xr.Dataset) and len(_grid_dims(one)) > 1 for one in contents)


def _repeats(content: xr.Dataset | Table | LongTable) -> bool:
    if isinstance(content, xr.Dataset):
        return bool(_grid_dims(content) & {dim for dim in time_variables(content) if content.sizes[dim] > 1})
    lon, lat, time = (named(content.names, usual) for usual in (LONGITUDE, LATITUDE, (*YEAR, *DATE)))
    if not (lon and lat and time) or named(content.names, _KEYS):
        return False
    table = next(content.batches(ROWS_EXAMINED)) if isinstance(content, LongTable) else content
    return bool(table.frame[[lon, lat, time]].drop_duplicates().duplicated([lon, lat]).any())


def _grid_dims(dataset: xr.Dataset) -> set[object]:
    """Those of the variables that lie over places and perhaps time. There are none if a dimension may count runs."""
    lon, lat, _ = place_variables(dataset)
    if lon is None or lat is None or named(dataset.dims, _KEYS):
        return set()
    space = {*dataset[lon].dims, *dataset[lat].dims}
    known = {*space, *time_variables(dataset), named(dataset.dims, ["scenario"]), named(dataset.dims, ["month"])}
    shapes = [{dim for dim in one.dims if one.sizes[dim] > 1 or dim in space} for one in dataset.data_vars.values()]
    if not space or any(len(dims) == 1 and not dims <= known for dims in shapes):
        return set()
    return {dim for dims in shapes if space <= dims <= known for dim in dims}
