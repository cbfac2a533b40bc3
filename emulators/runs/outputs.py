"""A simulator's output as a Dataset: what a function returns, or the numbers, series and fields in a run's files."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats
from emulators.data.checks import is_fill_anywhere
from emulators.data.coordinates import LATITUDE, LONGITUDE, decoded
from emulators.data.io import reading_from
from emulators.data.io.formats import PARQUET, is_sheet, read_table
from emulators.data.io.netcdf import NETCDF, observed_names, open_netcdf
from emulators.data.io.table import MISSING, NUMBER, PRINTED, ROW_NAMES, TYPED, Table
from emulators.data.io.text import read_text
from emulators.data.io.truncation import refuse_truncated
from emulators.data.names import Names, as_list, names_in, refuse_two_spellings, respellings, select
from emulators.data.time_bounds import with_stamps_placed
from emulators.errors import DataError, listing

UNNAMED = "output"

TIMES = ("time", "date", "datetime", "year", "month", "day", "doy", "hour", "step")
POINTS = ("site", "station", "cell", "point")
ANGLES = (*LATITUDE, *LONGITUDE)
PLACES = (*POINTS, *ANGLES, "region")
NAMED = POINTS[:2]
"""These keep their spelling, as 007."""
LEVELS = ("level", "layer", "depth", "pft")
MOST_CELLS, MOST_STEPS = 10**8, 10**6

_VALUE = rf"(?:{PRINTED}|\*{{3,}})"
"""Fortran prints stars for a number that does not fit."""
_ONLY_NUMBERS = re.compile(rf"{_VALUE}(?:[\s,;]+{_VALUE})*[,;]?", re.IGNORECASE)
_PAIR = re.compile(rf"([^\W\d][^=:,;]*?)\s*[=:]\s*({_VALUE})(?:\s.*)?", re.IGNORECASE)
_COMMA_PAIR = re.compile(_PAIR.pattern.replace(r"\.", "[.,]"), re.IGNORECASE)
"""With a decimal comma. Beside decimal points, `10,20` is a list."""


class Run(NamedTuple):
    """A run that is over. It has an output, or else the reason for its failure."""

    member: str
    x: Floats
    output: xr.Dataset | None
    failure: str
    seconds: float


class RunFailed(Exception):
    """One run gave no result. The study records the reason, and goes on."""


def read_output(paths: Sequence[Path], variables: Names | None = None) -> xr.Dataset:
    """A run's output from its files, which may hold other variables or other times. Fill values become NaN."""
    if len(paths) == 1:
        dataset = _read(paths[0], variables)
    else:
        try:
            parts = [_read(path, variables, among_others=True) for path in paths]
            dataset = cast(
                xr.Dataset,
                xr.combine_by_coords(
                    [part for part in parts if part.data_vars],
                    data_vars="minimal",
                    coords="minimal",
                    compat="no_conflicts",
                    join="outer",
                    combine_attrs="drop_conflicts",
                ),
            )
        except ValueError as error:
            raise DataError(f"{listing(paths, 3)} do not fit together: {error}") from error
        if variables is not None:
            dataset = _spelt_as(dataset, variables)
            dataset = dataset[select(variables, list(map(str, dataset)), f"variable in {listing(paths, 2)} called")]
    return without_fills(dataset)


def as_output(returned: object) -> xr.Dataset:
    """What a function returned, as a Dataset. A number or a bare array becomes the variable `output`."""
    if returned is None:
        raise RunFailed("It returned nothing.")
    try:
        output = _named(returned)
    except (TypeError, ValueError) as error:
        raise RunFailed(f"What it returned is not numbers: {error}.") from error
    values = {name: output.variables[name].values for name in output.data_vars}
    if infinite := [name for name, array in values.items() if np.isinf(array).any()]:
        raise RunFailed(f"Its {infinite[0]} is infinite.")
    if all(np.isnan(array).all() for array in values.values()):
        raise RunFailed("It gave only missing values.")
    return output


def as_dataset(table: Table, variables: Names | None = None) -> xr.Dataset:
    """A table as a Dataset. Columns of text, or with a usual name for a time, place or level, become coordinates."""
    table = table.spelt_as(names_in(as_list(variables)))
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
        if pd.api.types.is_string_dtype(frame[dim]):
            refuse_two_spellings(frame[dim], dim, table.label)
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


def each_row(returned: Any, count: int) -> list[Any]:
    """What a vectorised function returned, run by run. The runs lie along each array's first dimension."""
    if isinstance(returned, Mapping):
        columns = {name: each_row(values, count) for name, values in returned.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(count)]
    if isinstance(returned, pd.DataFrame):
        return each_row({name: returned[name].to_numpy() for name in returned}, count)
    if (shape := np.shape(returned))[:1] != (count,):
        raise RunFailed(f"A vectorised function gives a result for each row, but {count} rows gave the shape {shape}.")
    if isinstance(returned, xr.DataArray):
        return [returned.isel({returned.dims[0]: row}, drop=True) for row in range(count)]
    return list(returned)


def without_fills(dataset: xr.Dataset) -> xr.Dataset:
    """The variables as floats, with NaN for conventional fill values such as -9999."""

    def cleaned(array: xr.DataArray) -> xr.DataArray:
        values = array.to_numpy().astype(np.float64)
        fill = is_fill_anywhere(values)
        # A lone -99 may be an honest value, as there is nothing to compare it with.
        return array.copy(data=np.where(fill & ((values.size > 1) | (np.abs(values) > 999)), np.nan, values))

    return dataset.assign({name: cleaned(array) for name, array in dataset.items()})


def _named(returned: object) -> xr.Dataset:
    if isinstance(returned, pd.Series | pd.DataFrame):
        returned = returned.to_xarray()
    if isinstance(returned, xr.DataArray):
        returned = {returned.name or UNNAMED: returned}
    named = returned if isinstance(returned, Mapping) else {UNNAMED: returned}
    dataset = xr.Dataset({str(name): _labelled(str(name), values) for name, values in named.items()})
    return decoded(dataset)


def _labelled(name: str, values: Any) -> xr.DataArray | xr.Variable:
    """Always a copy, as a model may write its next run into the same array."""
    if isinstance(values, pd.Series):
        values = values.to_xarray()
    if isinstance(values, xr.DataArray):
        return values.compute().astype(np.float64)
    if np.iscomplexobj(values := values.detach().cpu().numpy() if hasattr(values, "detach") else values):
        raise ValueError(f"{name} is complex")
    array = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
    return xr.Variable([f"{name}_{axis}" for axis in range(array.ndim)], array)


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


def _spelt_as(dataset: xr.Dataset, variables: Names | None) -> xr.Dataset:
    return dataset.rename(respellings(map(str, dataset), names_in(as_list(variables))))


def _is_text(table: Table, name: str) -> bool:
    """One stray word among numbers does not make a column of labels."""
    if pd.api.types.is_numeric_dtype(table.frame[name]):
        return False
    cells = pd.Series(table.text(name))
    # With marks between thousands they are numbers too, and will be refused as such.
    numbers = pd.concat([cells, cells.str.replace("[.,]", "", regex=True)]).str.fullmatch(TYPED.pattern)
    return not (numbers.any() or cells.str.fullmatch(MISSING).all())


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


def _read(path: Path, variables: Names | None, among_others: bool = False) -> xr.Dataset:
    if path.suffix.lower() in NETCDF:
        with open_netcdf(path) as opened:
            dataset = opened if among_others else _spelt_as(opened, variables)
            names = observed_names(dataset)
            if variables is not None:
                wanted = as_list(variables)
                own = [name for name in wanted if not among_others or name in names or fnmatch.filter(names, name)]
                names = select(own, names, f"variable in {path} called") if own else names
            if not names and not among_others:
                raise DataError(f"{path} has no variable of numbers.")
            with reading_from(path):
                return decoded(with_stamps_placed(dataset)[names].load())
    variables = None if among_others else variables
    is_text = path.suffix.lower() not in PARQUET and not is_sheet(path)
    if is_text and (plain := _without_headings(path, variables)):
        return plain
    return as_dataset(read_table(path, NAMED), variables)


def _without_headings(path: Path, variables: Names | None) -> xr.Dataset | None:
    """Bare numbers, or lines of `name = value` among any others. None for a table."""
    with reading_from(path):
        text = read_text(path)
    every = [line.strip() for line in text.replace("−", "-").splitlines() if line.strip()]
    if not (lines := [line for line in every if not line.startswith(("#", "!"))]):
        raise DataError(f"{path} is empty.")
    if all(map(_ONLY_NUMBERS.fullmatch, lines)):
        # Semicolons part the numbers where commas mark their decimals.
        commas = all(";" in line.rstrip(";") and "." not in line for line in lines)
        rows = [_cells(line.replace(",", ".") if commas else line) for line in lines]
        above = every[every.index(lines[0]) - 1]
        if above.startswith("#") and len(_cells(above.lstrip("# "))) == len(rows[0]) > 1:
            return None  # numpy.savetxt writes its headings as a comment.
        refuse_truncated(text, str(path), _cells)
        return _bare(rows, str(path), None if variables is None else as_list(variables))
    pairs = {found[1]: [found[2]] for line in lines if (found := _PAIR.fullmatch(line))}
    if not re.search(r"\d\.\d", text):
        pairs |= {found[1]: [found[2]] for line in lines if (found := _COMMA_PAIR.fullmatch(line))}
    table = Table(pd.DataFrame(pairs), str(path)).spelt_as(names_in(as_list(variables)))
    named = variables is not None and set(as_list(variables)) <= set(table.names)
    ends_in_row = not _COMMA_PAIR.fullmatch(lines[-1]) and re.search(rf"(^|[,;\s]){NUMBER}[,;]?$", lines[-1])
    if not pairs or (ends_in_row and not named):
        return None  # Settings may stand above a table.
    names = table.names if variables is None else select(variables, table.names, f"value in {path} called")
    return xr.Dataset({name: table.numbers(name)[0] for name in names})


def _cells(line: str) -> list[str]:
    return re.split(r"[\s,;]+", line.strip().rstrip(",;"))


def _bare(rows: list[list[str]], label: str, names: Sequence[str] | None) -> xr.Dataset:
    if len({len(row) for row in rows}) > 1:
        raise DataError(f"The lines of {label} do not all have {len(rows[0])} numbers.")
    if names is not None and len(names) == len(rows[0]):
        return as_dataset(Table(pd.DataFrame(rows, columns=list(names)), label))
    if names is not None and len(names) > 1:
        raise DataError(f"{label} has no headings, and {len(rows[0])} columns for the variables {listing(names)}.")
    table = Table(pd.DataFrame(rows).rename(columns=lambda i: str(i + 1)), label)
    name = names[0] if names else UNNAMED
    values = table.matrix(table.names).squeeze()
    return xr.Dataset({name: (["row", "column"][: values.ndim], values)})
