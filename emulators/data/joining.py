"""Joining tables and fields by their member key, never by position."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.types import Floats
from emulators.data.alignment import aligned, decoded, is_latitude
from emulators.data.fields import Field
from emulators.data.io.table import Table
from emulators.data.io.text import ROW_NAMES
from emulators.data.names import by_name, refuse_repeats
from emulators.errors import DataError, listing


def join(tables: list[Table], key: str) -> Table:
    """Tables may add columns, runs or both. A run that one of them lacks is kept, for the checks to name.

    With an empty `key`, each table's usual member column serves, and the result's is `member`.
    """
    if not tables:
        raise DataError("The list of sources is empty.")
    joined = pd.DataFrame()
    spelling: dict[str, str] = {}
    fields: dict[str, tuple[str, ...]] = {}
    for table in tables:
        own = key or table.member_key()
        if not len(table.frame):
            raise DataError(f"{table.label} has no rows.")
        if own is None or (own == table.counter and (not key or own != ROW_NAMES)):
            raise DataError(
                f"{table.label} has no column that names each run, and row positions could pair the wrong runs. "
                "Add one, and give its name as key= unless it is member, run or id."
            )
        labels = table.text(own)
        keys = run_keys(table, key)
        refuse_repeats(keys, f"The values of {own!r} in {table.label}")
        spelling = dict(zip(keys, labels, strict=True)) | spelling
        frame = table.frame.drop(columns=[own, ROW_NAMES], errors="ignore").set_axis(keys)
        new_fields = frame.columns.empty and not table.fields.keys() <= fields.keys()
        joined = frame if table is tables[0] else _merged(joined, frame, table.label, new_fields)
        fields |= table.fields
    return Table(
        joined.assign(**{key or "member": joined.index.map(spelling)}),
        " + ".join(table.label for table in tables),
        units={name: unit for table in tables for name, unit in table.units.items()},
        fields=fields,
        decimal_comma=any(table.decimal_comma for table in tables),
        cut_short={place: name for table in tables for place, name in table.cut_short.items()},
    )


def run_keys(table: Table, key: str) -> list[str]:
    """One program writes run 7 as 007, another as 7.0."""
    return [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", label) for label in table.text(key or str(table.member_key()))]


def _merged(earlier: pd.DataFrame, frame: pd.DataFrame, label: str, new_fields: bool) -> pd.DataFrame:
    runs, shared = earlier.index.intersection(frame.index), earlier.columns.intersection(frame.columns)
    if runs.empty and (len(shared) < len(frame.columns) or new_fields):
        raise DataError(
            f"{label} and the files before it have no member in common: it has {listing(frame.index, 2)}, "
            f"and they have {listing(earlier.index, 2)}."
        )
    one, other = earlier.loc[runs, shared], frame.loc[runs, shared]
    if len(differ := shared[(one.ne(other) & one.notna() & other.notna()).any()]):
        raise DataError(f"{label} and an earlier file give different values of {listing(differ)} for the same member.")
    order = {
        "index": earlier.index.union(frame.index, sort=False),
        "columns": earlier.columns.union(frame.columns, sort=False),
    }
    return earlier.combine_first(frame).reindex(**order)


Weight: TypeAlias = str | xr.DataArray | ArrayLike | None
Weights: TypeAlias = Weight | Mapping[str, Weight]


def gather_outputs(
    names: Sequence[str], tables: Sequence[Table], chosen: Table, key: str, weights: Weights
) -> tuple[Floats, dict[str, Field]]:
    """The columns of these outputs for the rows of `chosen`, which is the tables joined and filtered."""
    wanted = [name for name in names if name in chosen.fields]
    if weights is not None and not wanted:
        raise DataError("Weights are for the cells of a field, and every output here is one number a run.")
    if not wanted:
        return chosen.matrix(names), {}
    each = by_name(weights, wanted, "field") if isinstance(weights, Mapping) else dict.fromkeys(wanted, weights)
    fields, values = {}, {}
    for name in wanted:
        grid, values[name] = _gather(name, tables, chosen, key)
        weight = each.get(name)
        # One setting for all the fields passes over a time series among maps.
        lacks_area = isinstance(weight, str) and weight == "area" and _latitude(grid) is None
        if lacks_area and not isinstance(weights, Mapping) and any(_has_latitude(tables, one) for one in wanted):
            weight = None
        fields[name] = Field(grid.copy(data=cell_weights(name, grid, weight, tables, values[name])))
    _refuse_clashes(fields, names)
    return np.hstack([values[name] if name in fields else chosen.matrix([name]) for name in names]), fields


def _gather(name: str, tables: Sequence[Table], chosen: Table, key: str) -> tuple[xr.DataArray, Floats]:
    grid, values = None, np.empty(0)
    for table in (table for table in tables if name in table.fields):
        array = table.array(name)
        if array.dtype.kind not in "biuf" or not array.size:
            raise DataError(f"{name!r} in {table.label} must hold numbers, in at least one cell.")
        own = array.dims[0]
        array = array.reset_index([dim for dim in array.dims if isinstance(array.indexes.get(dim), pd.MultiIndex)])
        array = array.drop_vars([label for label, coord in array.coords.items() if own in coord.dims or not coord.ndim])
        if grid is None:
            grid = array.isel({own: 0}).astype(float)
            # Others, such as valid_range, need not hold for a prediction or its sd.
            grid.attrs = {key: str(array.attrs[key]) for key in ("long_name", "standard_name") if key in array.attrs}
            values = np.full((len(chosen.frame), grid.size), np.nan)
        else:
            array = aligned(array, grid, f"{name!r} in {table.label}", "the earlier file", keep=own, whole=True)
        if len(tables) == 1:
            rows = np.arange(len(array)) if chosen.taken is None else chosen.taken
        else:
            rows = pd.Index(run_keys(table, key)).get_indexer(chosen.frame.index)
        new, earlier = array.to_numpy().reshape(len(array), -1)[rows[rows >= 0]], values[rows >= 0]
        if (np.abs(new - earlier) > 0).any():
            raise DataError(f"{table.label} and an earlier file give different values of {name} for the same member.")
        values[rows >= 0] = np.where(np.isnan(earlier), new, earlier)
    assert grid is not None
    return grid, values


def _latitude(array: xr.DataArray) -> xr.DataArray | None:
    return next((coord for coord in array.coords.values() if is_latitude(coord) and coord.ndim), None)


def _has_latitude(tables: Sequence[Table], name: str) -> bool:
    return any(_latitude(table.dataset[name]) is not None for table in tables if name in table.fields and table.dataset)


def cell_weights(name: str, grid: xr.DataArray, weight: Weight, tables: Sequence[Table], values: Floats) -> Floats:
    if weight is None:
        return np.ones(grid.shape)
    if isinstance(weight, str):
        weight = _named_weights(name, grid, weight, tables)
    weights = on_grid(weight, grid, f"The weights of {name!r}")
    used = weights.ravel()[~np.isnan(values).all(axis=0)]
    if len(used) and not (np.isfinite(used).all() and used.min() >= 0 and used.max() > 0):
        raise DataError(f"The weights of {name!r} must be finite and not negative wherever it has values, nor all 0.")
    return np.nan_to_num(weights)


def _named_weights(name: str, grid: xr.DataArray, weight: str, tables: Sequence[Table]) -> xr.DataArray:
    for table in tables:
        if table.dataset is not None and weight in table.dataset.variables:
            return table.array(weight)
    if weight != "area":
        raise DataError(f"There is no variable {weight!r} to weight {name!r} by. Name one, or give 'area' or an array.")
    if (latitude := _latitude(grid)) is None or float(abs(latitude).max()) > 90:
        raise DataError(
            f"Area weights need a latitude in degrees, but {name!r} has only {listing(grid.coords or grid.dims)}."
        )
    return latitude.copy(data=np.cos(np.deg2rad(latitude.to_numpy().astype(float))).clip(min=0)).rename(None)


def on_grid(given: Weight, grid: xr.DataArray, what: str) -> Floats:
    """A number, a labelled array over some of the grid's dimensions, or a bare array of its shape, for every cell."""
    if isinstance(given, xr.DataArray):
        part = grid.isel({dim: 0 for dim in grid.dims if dim not in given.dims}, drop=True)
        given = aligned(decoded(given), part, what, "the field").variable.set_dims(grid.sizes).transpose(*grid.dims)
    try:
        array: Floats = np.ma.asarray(given, dtype=float).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be numbers: {error}.") from error
    if array.shape not in ((), grid.shape):
        raise DataError(f"{what} must be a number, a DataArray, or an array of shape {grid.shape}, not {array.shape}.")
    return np.broadcast_to(array, grid.shape)


def _refuse_clashes(fields: Mapping[str, Field], outputs: Sequence[str]) -> None:
    """One Dataset holds all the predictions, so each name must mean one thing."""
    try:
        together = xr.merge([field.grid.rename(name) for name, field in fields.items()], join="exact", compat="equals")
    except ValueError as error:
        raise DataError(
            f"The fields {listing(fields)} give different values to a coordinate of the same name. Rename it in one."
        ) from error
    if taken := [name for name in outputs if name in together.coords or name in together.dims]:
        raise DataError(f"{taken[0]!r} names both an output and a coordinate of a field. Rename one.")
