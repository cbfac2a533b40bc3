"""One table type over text files, Parquet, NetCDF, DataFrames and Datasets."""

import difflib
import gzip
import os
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from emulators.data.names import refuse_repeats
from emulators.data.text import ROW_NAMES, parse_text
from emulators.errors import DataError, listing, unknown
from emulators.files import PathLike

Floats = NDArray[np.float64]
Source: TypeAlias = PathLike | pd.DataFrame | xr.Dataset | Mapping[str, Any]

MEMBER_KEYS = ("member", "run", "member_id", "run_id", "realization", "id", ROW_NAMES)
_MISSING = r"(?i)|na|n/a|#n/a|<na>|[-+]?nan|null|none|missing|-|--|\*+"


@dataclass(frozen=True)
class Table:
    """Columns as they were stored. They become numbers only when asked for, so other columns may hold anything."""

    frame: pd.DataFrame
    label: str
    units: dict[str, str] = field(default_factory=dict)
    separator: str = ","
    fields: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """NetCDF variables that are not one number a row, with their dimensions."""

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def column(self, name: str) -> pd.Series:
        if name in self.fields:
            raise DataError(
                f"{name!r} in {self.label} has dimensions ({', '.join(self.fields[name])}), but must be one "
                "number a run. Average over or select from its other dimensions first."
            )
        if name not in self.frame:
            raise DataError(f"{self.label}: {unknown('column', name, self.names)}")
        return self.frame[name]

    def text(self, name: str) -> list[str]:
        return [tidy(cell) for cell in self.column(name).astype("string").fillna("")]

    def matrix(self, names: Sequence[str]) -> Floats:
        """The named columns as an array of shape (rows, names)."""
        values = np.empty((len(self.frame), len(names)), order="F")
        for i, name in enumerate(names):
            values[:, i] = self.numbers(name)
        return values

    def numbers(self, name: str) -> Floats:
        """One column as floats, NaN where a value is missing."""
        column = self.column(name)
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(dtype=np.float64, na_value=np.nan)
        cells = column.astype("string").fillna("").str.strip().str.replace("−", "-")
        cells = cells.mask(cells.str.fullmatch(_MISSING), "nan")
        cells = cells.str.replace(r"(?i)^\.?true\.?$", "1", regex=True).str.replace(
            r"(?i)^\.?false\.?$", "0", regex=True
        )
        # Fortran writes 1.0D-3, and drops the letter from three-digit exponents: 1.0-100.
        cells = cells.str.replace(r"(\d\.?)[dD]([-+]?\d+)$", r"\1e\2", regex=True)
        cells = cells.str.replace(r"(\.\d+)([-+]\d{3})$", r"\1e\2", regex=True)
        if cells.str.contains(",").any():
            cells = self._decimal_commas(name, cells)
        bad = pd.to_numeric(cells, errors="coerce").isna() & (cells != "nan")
        if bad.any():
            row = int(bad.argmax())
            raise DataError(
                f"Column {name!r} of {self.label} holds {column.iloc[row]!r} in data row {row + 1}, which is "
                "not a number. Leave the cell empty or write NA if the value is missing."
            )
        return cells.to_numpy(dtype=object).astype(np.float64)

    def _decimal_commas(self, name: str, cells: pd.Series) -> pd.Series:
        commas = cells[cells.str.contains(",")]
        could_be_thousands = commas.str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+").all() and self.separator != ";"
        if could_be_thousands or cells.str.contains(".", regex=False).any():
            raise DataError(
                f"Column {name!r} of {self.label} holds {commas.iloc[0]!r}, where the comma could mark decimals "
                "or thousands. Save it with one decimal mark and no thousands separators."
            )
        return cells.str.replace(",", ".")

    def member_key(self) -> str | None:
        """The column that names each run, if one has a usual name."""
        folded = {name.casefold(): name for name in self.names}
        return next((folded[key] for key in MEMBER_KEYS if key in folded), None)

    def with_columns(self, allowed: Sequence[str]) -> "Table":
        """For tables with fixed headings: ignore their case, and catch a misspelt one."""
        names = [name.casefold() for name in self.names]
        absent = tuple(name for name in allowed if name not in names)
        for name in names:
            if name not in allowed and (
                name.startswith(absent) or difflib.get_close_matches(name, absent, cutoff=0.75)
            ):
                raise DataError(f"{self.label}: {unknown('heading', name, allowed)}")
        refuse_repeats(names, f"The headings of {self.label}")
        frame = self.frame.set_axis(names, axis=1)
        return Table(frame, self.label, separator=self.separator)


def tidy(name: object) -> str:
    """One spelling for text that looks the same: macOS and Windows store accents differently."""
    return unicodedata.normalize("NFC", str(name)).strip()


def read_table(source: Source, as_text: Collection[str] = (), along: Sequence[str] = ()) -> Table:
    """Read any supported source.

    Columns in `as_text` keep their spelling (`007`, `NA`). In a Dataset, rows run along the
    dimension of the first variable or dimension of `along` that it has.
    """
    if isinstance(source, xr.Dataset):
        return _from_dataset(source, "the dataset", along)
    if isinstance(source, Mapping):
        try:
            source = pd.DataFrame(source, index=None if any(map(np.ndim, source.values())) else [0])
        except ValueError as error:
            raise DataError(f"The columns do not form a table: {error}.") from error
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "the table")
    if not isinstance(source, str | os.PathLike):
        raise DataError(f"Expected a path, a DataFrame or a Dataset, not {type(source).__name__}.")
    path = Path(source).expanduser()
    try:
        return _from_file(path, {name.casefold() for name in (*as_text, *MEMBER_KEYS)}, along)
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def _from_file(path: Path, as_text: Collection[str], along: Sequence[str]) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".nc", ".nc4", ".cdf", ".netcdf"):
        with xr.open_dataset(path, engine="netcdf4", decode_times=False, decode_timedelta=False) as dataset:
            return _from_dataset(dataset, str(path), along)
    if suffix in (".parquet", ".pq"):
        return _from_frame(pd.read_parquet(path), str(path))
    if suffix in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a workbook. Save the sheet as CSV.")
    from bs4 import UnicodeDammit

    raw = gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes()
    text = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise DataError(f"{path} is not a text table. Name NetCDF files .nc and Parquet files .parquet.")
    frame, separator = parse_text(text, str(path), as_text)
    return Table(_from_frame(frame, str(path)).frame, str(path), separator=separator)


def _from_frame(frame: pd.DataFrame, label: str) -> Table:
    frame = frame.set_axis([tidy(name) for name in frame.columns], axis=1)
    refuse_repeats(frame.columns, f"The column names of {label}")
    if levels := [name for name in frame.index.names if name is not None and tidy(name) not in frame]:
        frame = frame.assign(**{tidy(name): frame.index.get_level_values(name) for name in levels})
    return Table(frame, label)


def _from_dataset(dataset: xr.Dataset, label: str, along: Sequence[str]) -> Table:
    variables = {tidy(name): variable for name, variable in dataset.variables.items()}
    dims = [str(v.dims[0]) for name, v in variables.items() if v.ndim == 1 and name not in dataset.dims]
    hinted = [str(variables[name].dims[0]) for name in along if name in variables and variables[name].ndim == 1]
    hinted += [name for name in (*along, *MEMBER_KEYS) if name in dataset.dims]
    if not hinted and len(set(dims)) != 1:
        raise DataError(
            f"Cannot tell which dimension of {label} counts the runs ({listing(dataset.dims)}). Name it with key=."
        )
    dim = (hinted or dims)[0]
    columns: dict[str, np.ndarray] = {dim: np.arange(dataset.sizes[dim])}
    fields = {}
    for name, variable in variables.items():
        squeezed = variable.squeeze([d for d, size in variable.sizes.items() if size == 1 and d != dim])
        if squeezed.dims == (dim,):
            values = squeezed.to_numpy()
            columns[name] = np.char.decode(values) if values.dtype.kind == "S" else values
        elif dim in variable.dims:
            fields[name] = tuple(map(str, variable.dims))
    units = {name: str(v.attrs["units"]) for name, v in variables.items() if "units" in v.attrs}
    return Table(pd.DataFrame(columns, index=dataset.indexes.get(dim)), label, units, fields=fields)
