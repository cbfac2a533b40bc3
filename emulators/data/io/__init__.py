"""File formats: one reader of text tables, and one of CF NetCDF."""

from emulators.errors import DataError


def unreadable(path: object, error: Exception) -> DataError:
    return DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")
