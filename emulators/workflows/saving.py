"""Writing a command's results as CSV, NetCDF and a report, in the folder that `files.publishing` gives."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow.csv
import xarray as xr

from emulators.data.io.text import FORMULA
from emulators.data.names import for_netcdf

Result = xr.Dataset | xr.DataArray
_FORMULA = re.compile(f"^(?={FORMULA})")


def write_results(
    folder: Path,
    title: str,
    *,
    stored: Mapping[str, Result],
    tables: Mapping[str, pd.DataFrame],
    drawn: Iterable[Result],
    notes: Sequence[str],
) -> list[str]:
    """Write NAME.nc for each of `stored`, each table under its file name, and the report. Returns its summary."""
    # Imported here, as `design` and `compare` need only `write_csv`.
    from emulators.core.folders import write_netcdf
    from emulators.report.page import write_report

    for name, result in stored.items():
        if isinstance(result, xr.Dataset):
            result = result.rename(for_netcdf(list(map(str, result.variables))))
        write_netcdf(result.assign_attrs(title=title), folder / f"{name}.nc")
    for file, frame in tables.items():
        write_csv(frame, folder / file)
    return write_report(folder / "report.html", *drawn, title=title, notes=notes)


def as_text(cell: object) -> str:
    """A leading quote stops a spreadsheet from running a name such as `=1+1` as a formula."""
    return _FORMULA.sub("'", str(cell))


def write_csv(frame: pd.DataFrame, path: Path | BinaryIO) -> None:
    """Write a table without its index, and its text `as_text`."""
    words = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    frame = frame.assign(**{name: frame[name].map(as_text) for name in words}).rename(columns=as_text)
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame, preserve_index=False), path)
