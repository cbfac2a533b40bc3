"""File formats: one reader of text tables, and one of CF NetCDF."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from emulators.errors import DataError


@contextmanager
def reading_from(source: object) -> Iterator[None]:
    """Turn whatever a library raises for a missing or damaged file into a `DataError` that names the source."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, KeyError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        cause = "No such file or directory" if isinstance(error, FileNotFoundError) else getattr(error, "strerror", "")
        raise DataError(f"Cannot read {source}: {cause or str(error).rstrip('.')}.") from error
