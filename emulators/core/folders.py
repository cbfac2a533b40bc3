"""The NetCDF files of a folder of results."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import xarray as xr

from emulators.core.files import atomic
from emulators.errors import DataError, EmulatorError


def read_netcdf(path: Path, mend: str, decode_times: bool = True) -> xr.Dataset:
    """Load a file that this package wrote, or raise an `EmulatorError` that ends with the sentence `mend`."""
    try:
        return xr.load_dataset(path, engine="netcdf4", decode_times=decode_times)
    except (OSError, ValueError, RuntimeError) as error:
        raise EmulatorError(f"Cannot read {path}: it is damaged or not yours to read. {mend}") from error


def write_netcdf(data: xr.Dataset | xr.DataArray | xr.DataTree, path: Path, atomically: bool = False) -> None:
    """Write NetCDF-4. What that format cannot hold raises a `DataError`.

    Write `atomically` unless `path` is the scratch of `files.atomic` or `files.publishing`, which report an `OSError`.
    """
    with atomic(path) if atomically else nullcontext(path) as target, netcdf_errors(path):
        data.to_netcdf(target, engine="netcdf4")


@contextmanager
def netcdf_errors(path: Path) -> Iterator[None]:
    """For writing `path`: what NetCDF cannot hold raises a `DataError`, and a full disk an `OSError`."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        raise DataError(f"NetCDF cannot hold {path.name}: {error}") from error
    except RuntimeError as error:
        raise OSError(str(error)) from error
