"""Writing predictions to a CSV, Parquet or NetCDF file a block of rows at a time, so that none is held whole."""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import xarray as xr

from emulators.core.folders import netcdf_errors, write_netcdf
from emulators.data.grids.reading import RowBlock
from emulators.data.names import for_netcdf
from emulators.emulator import Emulator, PredictedRows, Prediction, row_labels
from emulators.validation.rollout_blocks import MARKS, BlockedRollout
from emulators.workflows.saving import as_text

BLOCK_BYTES, MOST_BLOCK_BYTES = 2**23, 2**28
FEWEST_ROWS = {".csv": 256, ".parquet": 4096, ".nc": 64}
"""In a block. Each block costs time for every column, and in Parquet it adds to the index too."""
TEXT_CELLS = 2**17
"""About how many numbers are turned into text at once."""


def write_predictions(emulator: Emulator, x: np.ndarray, labels: pd.Index, path: Path) -> None:
    """Predict at the rows `x`, into the kind of file that `path` ends in."""
    each = 16 * max(emulator.layout.size, sum(field.grid.size for field in emulator.fields.values()))
    rows = max(1, BLOCK_BYTES // each, min(FEWEST_ROWS[path.suffix], MOST_BLOCK_BYTES // each))
    write = _write_netcdf if path.suffix == ".nc" else _write_table
    write(emulator, emulator.predict_blocks(x, rows), row_labels(labels), path)


def write_rollout(rollout: BlockedRollout, path: Path) -> int:
    """Into a CSV or Parquet file, which can be read as a grid. Returns the number of rows."""
    blocks, cells = rollout.blocks(), rollout.reader.join.cells
    first, count = next(blocks), 0

    def keys(block: RowBlock) -> dict[str, Any]:
        places = cells.places.take(block.cell)
        own = {"scenario": np.full(len(block.cell), block.scenario, dtype=object)} if block.scenario else {}
        own |= {} if places.names is None else {"cell": places.names}
        return own | {name: values for name, values in places.labels().items() if name != "cell"} | {"year": block.year}

    def columns(block: RowBlock) -> list[Any]:
        nonlocal count
        count += len(block.cell)
        return [*keys(block).values(), *block.columns[:-1], block.columns[-1].astype(np.int8)]

    names = [*keys(first), *_moment_names(rollout.emulator), *MARKS]
    _write_columns(names, map(columns, chain([first], blocks)), path)
    return count


def _moment_names(emulator: Emulator) -> list[str]:
    return [f"{name}_{kind}" for name in emulator.layout.names for kind in Prediction._fields]


def _write_table(emulator: Emulator, blocks: Iterator[PredictedRows], labels: pd.Index, path: Path) -> None:
    """The columns of `Prediction.to_frame`, after that of the rows' labels."""

    def columns(rows: slice, mean: np.ndarray, sd: np.ndarray) -> list[Any]:
        pairs = zip(np.ascontiguousarray(mean.T), np.ascontiguousarray(sd.T), strict=True)
        return [labels[rows], *(column for pair in pairs for column in pair)]

    if not len(labels):  # The file still gets its headings.
        blocks = iter([PredictedRows(slice(0), *np.empty((2, 0, emulator.layout.size)))])
    _write_columns([emulator.row_dim, *_moment_names(emulator)], starmap(columns, blocks), path)


def _write_columns(names: list[str], blocks: Iterator[list[Any]], path: Path) -> None:
    """Each block has a column for each of the names."""
    is_csv = path.suffix == ".csv"

    def array(column: Any) -> pyarrow.Array:
        if is_csv and not pd.api.types.is_numeric_dtype(column):
            codes, words = pd.factorize(column, use_na_sentinel=False)
            return pyarrow.array(list(map(as_text, words)), pyarrow.string()).take(codes)
        return pyarrow.array(column, from_pandas=True)

    names = list(map(as_text, names)) if is_csv else names
    with ExitStack() as stack:
        writer = None
        for columns in blocks:
            table = pyarrow.table(list(map(array, columns)), names)
            writer = writer or stack.enter_context(_writer(path, table.schema))
            writer.write_table(table)


def _writer(path: Path, schema: pyarrow.Schema) -> Any:
    if path.suffix == ".csv":
        options = pyarrow.csv.WriteOptions(batch_size=int(np.clip(TEXT_CELLS // len(schema), 16, 1024)))
        return pyarrow.csv.CSVWriter(path, schema, write_options=options)
    from pyarrow.parquet import ParquetWriter

    return ParquetWriter(path, schema, use_dictionary=False)


def _write_netcdf(emulator: Emulator, blocks: Iterator[PredictedRows], labels: pd.Index, path: Path) -> None:
    """The names of scalars are values of a coordinate, since NetCDF restricts the names of variables."""
    import netCDF4

    row, layout = emulator.row_dim, emulator.layout
    scalars = [name for name in emulator.outputs if name not in emulator.fields]
    columns = layout.positions(scalars) if layout.fields else slice(None)
    grids = xr.Dataset({name: field.grid for name, field in layout.fields.items()})
    coords = {"output": scalars, "units": ("output", emulator.units_of(scalars))} if scalars else {}
    write_netcdf(xr.Dataset(coords=grids.coords).assign_coords({row: labels, **coords}), path)
    stored = {name: name for name in layout.fields} | for_netcdf(list(layout.fields))
    with netcdf_errors(path), netCDF4.Dataset(path, "a") as file:
        if "coordinates" in file.ncattrs():  # Each variable names its own.
            file.delncattr("coordinates")
        for dim, size in grids.sizes.items():
            if dim not in file.dimensions:
                file.createDimension(str(dim), size)
        for kind in Prediction._fields:
            if scalars:
                file.createVariable(kind, "f8", (row, "output"), fill_value=np.nan).coordinates = "units"
            for name, field in layout.fields.items():
                dims = (row, *map(str, field.dims))
                variable = file.createVariable(f"{stored[name]}_{kind}", "f8", dims, fill_value=np.nan)
                variable.setncatts(_field_attrs(emulator, name, kind, stored[name]))
    for rows, *moments in blocks:
        with netcdf_errors(path), netCDF4.Dataset(path, "a") as file:
            for kind, values in zip(Prediction._fields, moments, strict=True):
                if scalars:
                    file[kind][rows] = values[:, columns]
                for name, field in layout.fields.items():
                    file[f"{stored[name]}_{kind}"][rows] = field.fold(values[:, layout.slices[name]], [row]).to_numpy()


def _field_attrs(emulator: Emulator, name: str, kind: str, stored: str) -> dict[str, object]:
    """With CF's link from the mean to its standard deviation."""
    grid, attrs = emulator.fields[name].grid, emulator.attrs_of(emulator.specs[emulator.outputs.index(name)])
    if auxiliary := [str(coord) for coord in grid.coords if coord not in grid.dims]:
        attrs["coordinates"] = " ".join(auxiliary)
    if kind == "mean":
        attrs["ancillary_variables"] = f"{stored}_sd"
    elif "standard_name" in attrs:
        attrs["standard_name"] += " standard_error"
    return attrs
