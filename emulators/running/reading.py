"""Reading the numbers, series or fields in a run's files. Observations are read the same way."""

import fnmatch
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.checks import is_fill_anywhere
from emulators.data.names import Names, as_list, select
from emulators.data.observed_fields import observed_names
from emulators.data.sources import NETCDF, PARQUET, open_netcdf, read_table, unreadable
from emulators.data.table import Table
from emulators.data.workbooks import is_sheet
from emulators.design.slots import NUMBER
from emulators.errors import DataError, listing
from emulators.running.outputs import UNNAMED, with_dates
from emulators.running.tables import NAMED, as_dataset

_VALUE = rf"(?:{NUMBER}(?:[-+]\d{{3}})?|[-+]?(?:nan|inf(?:inity)?)|\*{{3,}})"
_ONLY_NUMBERS = re.compile(rf"{_VALUE}(?:[\s,;]+{_VALUE})*[,;]?", re.IGNORECASE)
_PAIR = re.compile(rf"([^\W\d][^=:,;]*?)\s*[=:]\s*({_VALUE})(?:\s.*)?", re.IGNORECASE)


def read_output(paths: Sequence[Path], variables: Names | None = None) -> xr.Dataset:
    """Several files may hold other variables, or other times of the same ones. Fill values become NaN."""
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
            dataset = dataset[select(variables, list(map(str, dataset)), f"variable in {listing(paths, 2)} called")]
    return without_fills(dataset)


def without_fills(dataset: xr.Dataset) -> xr.Dataset:
    def cleaned(array: xr.DataArray) -> xr.DataArray:
        values = array.to_numpy().astype(np.float64)
        fill = is_fill_anywhere(values)
        # A lone -99 may be an honest value, as there is nothing to compare it with.
        return array.copy(data=np.where(fill & ((values.size > 1) | (np.abs(values) > 999)), np.nan, values))

    return dataset.assign({name: cleaned(array) for name, array in dataset.items()})


def _read(path: Path, variables: Names | None, among_others: bool = False) -> xr.Dataset:
    if path.suffix.lower() in NETCDF:
        with open_netcdf(path) as dataset:
            names = observed_names(dataset)
            if variables is not None:
                wanted = as_list(variables)
                own = [one for one in wanted if not among_others or one in names or fnmatch.filter(names, one)]
                names = select(own, names, f"variable in {path} called") if own else names
            if not names and not among_others:
                raise DataError(f"{path} has no variable of numbers.")
            try:
                return with_dates(dataset[names].load())
            except (OSError, RuntimeError) as error:
                raise unreadable(path, error) from error
    variables = None if among_others else variables
    is_text = path.suffix.lower() not in (*PARQUET, ".gz") and not is_sheet(path)
    if is_text and (plain := _without_headings(path, variables)):
        return plain
    return as_dataset(read_table(path, NAMED), variables)


def _without_headings(path: Path, variables: Names | None) -> xr.Dataset | None:
    """Bare numbers, or lines of `name = value` among any others. None for a table."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise unreadable(path, error) from error
    every = [line.strip() for line in io.StringIO(text) if line.strip()]
    if not (lines := [line for line in every if not line.startswith(("#", "!"))]):
        raise DataError(f"{path} is empty.")
    if all(map(_ONLY_NUMBERS.fullmatch, lines)):
        rows = [re.split(r"[\s,;]+", line.rstrip(",;")) for line in lines]
        above = every[every.index(lines[0]) - 1]
        if above.startswith("#") and len(re.split(r"[\s,;]+", above.lstrip("# "))) == len(rows[0]) > 1:
            return None  # numpy.savetxt writes its headings as a comment.
        return _bare(rows, str(path), None if variables is None else as_list(variables))
    pairs = {found[1]: [found[2]] for line in lines if (found := _PAIR.fullmatch(line))}
    named = variables is not None and set(as_list(variables)) <= set(pairs)
    ends_in_row = not _PAIR.fullmatch(lines[-1]) and re.search(rf"(^|[,;\s]){NUMBER}[,;]?$", lines[-1])
    if not pairs or (ends_in_row and not named):
        return None  # Settings may stand above a table.
    table = Table(pd.DataFrame(pairs), str(path))
    names = table.names if variables is None else select(variables, table.names, f"value in {path} called")
    return xr.Dataset({name: table.numbers(name)[0] for name in names})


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
