"""A table with a row for each time and place, as a Dataset over those dimensions."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.names import Names, as_list, select
from emulators.data.table import MISSING, Table
from emulators.data.text import ROW_NAMES
from emulators.errors import DataError, listing

TIMES = ("time", "date", "datetime", "year", "month", "day", "doy", "hour", "step")
POINTS = ("site", "station", "cell", "point")
ANGLES = ("lat", "latitude", "lon", "longitude")
PLACES = (*POINTS, *ANGLES, "region")
NAMED = POINTS[:2]
"""These keep their spelling, as 007."""
LEVELS = ("level", "layer", "depth", "pft")
MOST_CELLS, MOST_STEPS = 10**8, 10**6
_NUMERAL = r"(?i)[-+−]?[\d.,]+([ed]?[-+]\d+|[ed]\d+)?|[-+]?(inf|infinity|nan)|\*+"


def as_dataset(table: Table, variables: Names | None = None) -> xr.Dataset:
    """Columns with a usual name for a time, place or level say where a row belongs, as do those of text."""
    table.refuse_short_lines()
    if table.frame.empty:
        raise DataError(f"{table.label} has no rows.")
    usual = {name.casefold(): name for name in table.names if name.casefold() in (*TIMES, *PLACES, *LEVELS)}
    wanted = as_list(variables)
    usual = {key: name for key, name in usual.items() if name not in wanted}  # A depth may be that of snow.
    words = [name for name in table.names if name not in usual.values() and _is_text(table, name)]
    names = [name for name in table.names if name not in (*usual.values(), *words, ROW_NAMES)]
    if variables is not None:
        names = select(variables, names or table.names, f"column of numbers in {table.label} called")
    if not names:
        raise DataError(f"{table.label} has no column of values, only {listing(table.names)}.")
    keys = _times(table, usual)
    keys |= {key: _key(table, usual[key], key in NAMED) for key in (*PLACES, *LEVELS) if key in usual}
    frame = pd.DataFrame(keys | {name: table.text(name) for name in words}, index=range(len(table.frame)))
    dims, labels = _dimensions(frame, words, table.label)
    if not dims:
        single = len(frame) == 1
        return xr.Dataset({name: table.numbers(name)[0] if single else ("row", table.numbers(name)) for name in names})
    for dim in dims:
        _refuse_two_spellings(frame[dim], table.label)
    axes = [_unbroken(pd.Index(frame[dim].unique()).sort_values(), dim) for dim in dims]
    codes = tuple(axis.get_indexer(frame[dim]) for dim, axis in zip(dims, axes, strict=True))
    if math.prod(shape := [len(axis) for axis in axes]) > MOST_CELLS:
        raise DataError(f"{table.label} would fill a grid of {' × '.join(map(str, shape))} over {listing(dims)}.")
    dataset = xr.Dataset(coords={dim: axis.to_numpy() for dim, axis in zip(dims, axes, strict=True)})
    for name, owners in labels.items():
        label = frame.groupby(owners)[name].first().to_xarray().reindex({dim: dataset[dim] for dim in owners})
        dataset.coords[name] = owners, (label.fillna("").astype(str) if label.dtype.kind not in "if" else label).data
    for name in names:
        values = np.full(shape, np.nan)
        values[codes] = table.numbers(name)
        dataset[name] = dims, values
    return dataset


def _unbroken(axis: pd.Index, name: str) -> pd.Index:
    """A regular axis with its gaps put back, as a table has no row for a month in which nothing was observed."""
    if len(axis) < 3 or name not in (*TIMES, *ANGLES) or axis.dtype.kind not in "fM":
        return axis
    if isinstance(axis, pd.DatetimeIndex) and (axis.is_month_end.all() or axis.day.nunique() == 1):
        months = 12 * (axis.year - axis.year[0]) + axis.month - axis.month[0]
        if step := int(np.gcd.reduce(np.diff(months))) * months.is_unique:
            shift = pd.offsets.MonthEnd if axis.is_month_end.all() else lambda count: pd.DateOffset(months=count)
            lacking = [axis[0] + shift(n) for n in range(0, months[-1], step) if n not in months]
            return axis.append(pd.DatetimeIndex(lacking)).sort_values()
    step = (axis[1:] - axis[:-1]).min()
    places = np.asarray((axis - axis[0]) / step)
    if places[-1] > MOST_STEPS or not np.allclose(places, places.round(), rtol=0, atol=1e-3):
        return axis
    gaps = np.setdiff1d(np.arange(places[-1].round()), places.round())
    return axis.append(pd.Index(axis[0] + step * gaps, axis.dtype)).sort_values()


def _refuse_two_spellings(column: pd.Series, label: str) -> None:
    if pd.api.types.is_string_dtype(column):
        names = column.drop_duplicates()
        folded = names.str.normalize("NFKC").str.casefold().str.rstrip(".")
        if len(alike := names[folded.duplicated(keep=False)]):
            raise DataError(f"{label} spells a {column.name} in more than one way: {listing(map(repr, alike), 4)}.")


def _is_text(table: Table, name: str) -> bool:
    """One stray word among numbers does not make a column of labels."""
    if pd.api.types.is_numeric_dtype(table.frame[name]):
        return False
    cells = pd.Series(table.text(name))
    return not (cells.str.fullmatch(_NUMERAL).any() or cells.str.fullmatch(MISSING).all())


def _key(table: Table, name: str, as_text: bool = False) -> np.ndarray:
    values = np.array(table.text(name)) if as_text or _is_text(table, name) else table.numbers(name)
    if (lacking := values == "" if values.dtype.kind == "U" else ~np.isfinite(values)).any():
        raise DataError(f"Data row {lacking.argmax() + 1} of {table.label} has no {name}.")
    return values


def _times(table: Table, usual: dict[str, str]) -> dict[str, np.ndarray]:
    """Dates become `time`, whether they are written out or are in columns of year, month, day and hour."""
    dotted = [key for key in TIMES[:3] if key in usual and table.text(usual[key])[0].count(".") == 2]
    keys = {key: _key(table, usual[key], key in dotted) for key in TIMES if key in usual}
    parts = [key for key in ("year", "month", "day", "hour") if key in keys]
    written = next((key for key in TIMES[:3] if key in keys and keys[key].dtype.kind == "U"), None)
    if written:
        dates = pd.to_datetime(keys[written], format="ISO8601", errors="coerce", utc=True).tz_localize(None)
        if dates.isna().any():
            raise DataError(
                f"{table.label} has the {written} {keys[written][dates.isna()][0]}. Write it as 2009-01-31."
            )
        return {"time": dates.to_numpy()}
    if parts[:2] == ["year", "month"]:
        dates = pd.to_datetime(pd.DataFrame({"day": 1} | {key: keys[key] for key in parts}), errors="coerce")
        if dates.notna().all():  # Other calendars, and years of spin-up, keep their columns.
            return {"time": dates.to_numpy()}
    return keys


def _dimensions(frame: pd.DataFrame, words: Sequence[str], label: str) -> tuple[list[str], dict[str, list[str]]]:
    """The keys that are dimensions; and those that only label one, as a site's latitude does."""
    dims: list[str] = []
    labels = {}
    for name in frame:
        # A longitude labels a site, but is a dimension beside a latitude.
        owners = [dim for dim in dims if dim in (POINTS if name in (*POINTS, *ANGLES) else PLACES)]
        if owners and name not in LEVELS and frame.groupby(owners)[name].nunique().max() == 1:
            labels[name] = owners
        elif name not in words or (frame.duplicated(dims).any() if dims else frame[name].nunique() > 1):
            dims.append(name)
    if dims and (twice := frame.duplicated(dims)).any():
        place = ", ".join(f"{dim} = {frame[dim][twice.idxmax()]}" for dim in dims)
        raise DataError(f"{label} has more than one row for {place}.")
    return dims, labels
