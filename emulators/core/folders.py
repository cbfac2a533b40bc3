"""What every kind of study folder needs: a lock, and NetCDF files that are whole or absent."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr
from filelock import FileLock, Timeout

from emulators.core.files import atomic
from emulators.errors import EmulatorError, warn


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """One writer at a time. The system frees the lock of a process that dies."""
    lock = FileLock(folder / ".lock")
    try:
        try:
            lock.acquire(timeout=5 if wait else 0.5)
        except Timeout:
            if not wait:
                raise EmulatorError(
                    f"Another process is working in {folder}. Let it finish, or choose another folder."
                ) from None
            warn(f"Waiting for another process that is working in {folder}.")
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        raise EmulatorError(f"Cannot lock {folder} for writing: {error}.") from error
    try:
        yield
    finally:
        lock.release()


def read(path: Path, mend: str, decode_times: bool = True) -> xr.Dataset:
    try:
        return xr.load_dataset(path, engine="netcdf4", decode_times=decode_times)
    except (OSError, ValueError, RuntimeError) as error:
        raise EmulatorError(f"Cannot read {path}: it is damaged or not yours to read. {mend}") from error


def write(dataset: xr.Dataset, path: Path) -> None:
    with atomic(path) as scratch:
        try:
            dataset.to_netcdf(scratch, engine="netcdf4")
        except RuntimeError as error:
            raise OSError(str(error)) from error
