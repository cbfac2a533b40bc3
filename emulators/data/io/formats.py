"""`read_table`: text files, workbooks, Parquet, NetCDF, DataFrames and Datasets as a `Table`."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.coordinates import is_time
from emulators.data.io import reading_from
from emulators.data.io.netcdf import NETCDF, open_netcdf, within_valid_ranges
from emulators.data.io.table import MEMBER_KEYS, RUN_DIMENSIONS, Source, Table, tidy
from emulators.data.io.text import parse_text, read_text
from emulators.data.names import folded, named, refuse_repeats, respellings
from emulators.data.time_bounds import with_stamps_placed
from emulators.errors import DataError, listing, unknown

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")

PARQUET = (".parquet", ".pq")
_AXES = r"[xyz]|(time|year|month|day|step|lat|lon|lev|layer|depth|pft|cell|site|region|land)\w*"


def read_table(
    source: Source, as_text: Collection[str] = (), along: Sequence[str] = (), *, or_years: bool = False
) -> Table:
    """Read any supported source.

    Columns in `as_text` keep their spelling (`007`, `NA`). In a Dataset, rows run along the
    dimension of the first variable or dimension of `along` that it has. With `or_years`, a text or a sheet may
    have a row of years in place of its column names.
    """
    if isinstance(source, xr.Dataset):
        return _from_dataset(with_stamps_placed(within_valid_ranges(source, "the dataset")), "the dataset", along)
    if isinstance(source, Mapping):
        try:
            source = pd.DataFrame(source, index=None if any(map(np.ndim, source.values())) else [0])
        except ValueError as error:
            raise DataError(f"The columns do not form a table: {error}.") from error
    if isinstance(source, pd.DataFrame):
        return _tidied(Table(source, "the table"))
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"Expected a path, a DataFrame or a Dataset, not {type(source).__name__}.")
    path = Path(source).expanduser()
    with reading_from(path):
        return _from_file(path, set(map(folded, (*as_text, *MEMBER_KEYS))), along, or_years)


def is_sheet(path: Path) -> bool:
    """A sheet is named as a file in a folder is: `runs.xlsx/wave 1`."""
    return any(part.suffix.lower() in WORKBOOKS and not part.is_dir() for part in (path, path.parent))


def _sheet_text(path: Path) -> str:
    """Numbers keep all their digits, however the cells show them. `#REF!` stays, where pandas would leave a blank."""
    from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetTypeEnum

    def as_text(cell: object) -> str:
        if isinstance(cell, float) and cell.is_integer():
            return str(int(cell))
        return cell.value if isinstance(cell, CellError) else str(cell)

    book, name = (path.parent, path.name) if path.parent.is_file() else (path, None)
    try:
        with book.open("rb") as file, CalamineWorkbook.from_filelike(file) as opened:
            titles = [sheet.name for sheet in opened.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
            found = [opened.get_sheet_by_name(title, load_merged_cells=False) for title in titles]
    except CalamineError as error:
        raise DataError(f"Cannot read {book} as a workbook: {error}.") from error
    sheets = {sheet.name: pd.DataFrame(sheet.to_python(preserve_errors=True), dtype=object) for sheet in found}
    filled = [title for title, cells in sheets.items() if cells.size]
    if name is None and len(filled) > 1:
        raise DataError(f"{book} has the sheets {listing(filled)}. Name one, as in {book / filled[0]}.")
    if name is not None and name not in sheets:
        raise DataError(f"{book}: {unknown('sheet', name, sheets)}")
    cells = sheets[name or next(iter(filled or sheets))].map(as_text).replace(r"[\t\r\n]+", " ", regex=True)
    return cells.loc[:, cells.ne("").any()].to_csv(sep="\t", header=False, index=False, lineterminator="\n")


def _from_file(path: Path, as_text: Collection[str], along: Sequence[str], or_years: bool) -> Table:
    suffix = path.suffix.lower()
    if suffix in NETCDF:
        with open_netcdf(path) as dataset:
            placed = with_stamps_placed(dataset)
            return replace(_from_dataset(placed, str(path), along), dataset=placed, on_disk=True)
    if suffix in PARQUET:
        return _tidied(Table(pd.read_parquet(path), str(path)))
    text = _sheet_text(path) if is_sheet(path) else read_text(path)
    return _tidied(parse_text(text, str(path), as_text, or_years)).with_counter()


def _tidied(table: Table) -> Table:
    """With one spelling of each heading, and a named index among the columns."""
    frame = table.frame.set_axis([tidy(name) for name in table.names], axis=1)
    refuse_repeats(frame.columns, f"The column names of {table.label}")
    if levels := [name for name in frame.index.names if name is not None and tidy(name) not in frame]:
        frame = frame.assign(**{tidy(name): frame.index.get_level_values(name) for name in levels})
    return replace(table, frame=frame)


def _from_dataset(dataset: xr.Dataset, label: str, along: Sequence[str]) -> Table:
    variables = {tidy(name): variable for name, variable in dataset.variables.items()}
    dim = _row_dimension(dataset, label, along)
    columns: dict[str, np.ndarray] = {dim: np.arange(dataset.sizes[dim])}
    fields = {}
    for name, variable in variables.items():
        squeezed = variable.squeeze([d for d, size in variable.sizes.items() if size == 1 and d != dim])
        if squeezed.dims == (dim,):
            values = squeezed.to_numpy()
            columns[name] = np.char.decode(values) if values.dtype.kind == "S" else values
        elif dim in variable.dims:
            fields[name] = (dim, *(str(other) for other in variable.dims if other != dim))
    units = {name: str(v.attrs["units"]) for name, v in variables.items() if "units" in v.attrs}
    return Table(
        pd.DataFrame(columns, index=dataset.indexes.get(dim)),
        label,
        units,
        fields,
        counter=None if dim in variables else dim,
        dataset=dataset,
        dim=dim,
    )


def _row_dimension(dataset: xr.Dataset, label: str, along: Sequence[str]) -> str:
    """That of the first name in `along`; or one that is named for runs; or else the only one that could be."""
    single = {tidy(name): str(variable.dims[0]) for name, variable in dataset.variables.items() if variable.ndim == 1}
    dims = list(map(str, dataset.dims))
    stored = {new: old for old, new in respellings([*map(tidy, dataset.variables), *dims], along).items()}
    along = [stored.get(name, name) for name in along]
    hinted = [*(single[name] for name in along if name in single), *(name for name in along if name in dims)]
    hinted += filter(None, [named(dims, (*MEMBER_KEYS, *RUN_DIMENSIONS))])
    hinted += [
        dim for name, dim in single.items() if dataset.get(name, dataset).attrs.get("standard_name") == "realization"
    ]
    possible = {dim for name, dim in single.items() if name not in dims}
    possible = possible or {dim for dim in dims if dim in single and not _is_axis(dataset[dim])}
    if not hinted and len(possible) != 1:
        raise DataError(f"Cannot tell which dimension of {label} counts the runs ({listing(dims)}). Name it with key=.")
    return hinted[0] if hinted else possible.pop()


def _is_axis(coord: xr.DataArray) -> bool:
    """Whether it measures time or space. Runs have names or whole numbers, and no units."""
    measured = coord.dtype.kind not in "iuOUS" or is_time(coord) or {"units", "axis"} & coord.attrs.keys()
    return bool(measured or re.fullmatch(_AXES, str(coord.name).casefold()))
