"""Putting results on disk without destroying earlier ones."""

import filecmp
import itertools
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyarrow.csv
import xarray as xr

from emulators.errors import EmulatorError

_FORMULA = re.compile(r"^(?=[=@\t\r]|[-+](?![\d.]+$))")


@contextmanager
def publishing(folder: Path, owned: Collection[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose files move into `folder` once all are complete.

    If that would change or outdate any file named in `owned`, those first move to `earlier/N/`.
    """
    if taken := [name for name in owned if (folder / name).is_dir()]:
        raise EmulatorError(f"{folder / taken[0]} is a folder, and this needs the name of a file.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
            scratch = Path(name)
            yield scratch
            old = [name for name in owned if (folder / name).exists()]
            if len(filecmp.cmpfiles(folder, scratch, old, shallow=False)[0]) < len(old):
                earlier = next(path for i in itertools.count(1) if not (path := folder / "earlier" / str(i)).exists())
                earlier.mkdir(parents=True)
                for name in old:
                    (folder / name).rename(earlier / name)
                print(f"Moved the earlier {old[0] if len(old) == 1 else 'results'} to {earlier}")
            for path in scratch.iterdir():
                path.replace(folder / path.name)
    except OSError as error:
        raise EmulatorError(f"Cannot write in {folder}: {error.strerror or error}.") from error


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """A leading quote stops a spreadsheet from running a name such as `=1+1` as a formula."""

    def as_text(cell: object) -> str:
        return _FORMULA.sub("'", str(cell))

    words = [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]
    frame = frame.assign(**{name: frame[name].map(as_text) for name in words}).rename(columns=as_text)
    pyarrow.csv.write_csv(pyarrow.Table.from_pandas(frame, preserve_index=False), path)


def write_netcdf(dataset: xr.Dataset | xr.DataArray, path: Path) -> None:
    try:
        dataset.to_netcdf(path, engine="netcdf4")
    except RuntimeError as error:  # How the NetCDF library reports a full disk.
        raise OSError(str(error)) from error
    except ValueError as error:
        raise EmulatorError(f"NetCDF cannot hold {path.name}: {error}") from error
