"""Reading a covariance matrix that a user gives."""

import os
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.files import PathLike
from emulators.core.types import Floats
from emulators.data.io.sources import read_table
from emulators.data.io.table import tidy
from emulators.data.names import refuse_repeats
from emulators.errors import DataError, listing, unknown

Covariance: TypeAlias = PathLike | pd.DataFrame | xr.DataArray | ArrayLike
"""A matrix with names on both sides, or a table whose first column names its rows, or an array in a known order."""


def is_labelled(source: Covariance) -> bool:
    if isinstance(source, xr.DataArray):
        return bool(source.indexes)
    return isinstance(source, str | os.PathLike) or not isinstance(
        getattr(source, "columns", pd.RangeIndex(0)), pd.RangeIndex
    )


def read_covariance(source: Covariance, names: Sequence[str], what: str) -> Floats:
    """The matrix over `names`, in that order. One with labels may hold other names too."""
    if isinstance(source, str | os.PathLike):
        table = read_table(source)
        source = pd.DataFrame(table.matrix(table.names[1:]), table.text(table.names[0]), table.names[1:])
    if isinstance(source, xr.DataArray) and source.ndim == 2:
        source = source.to_pandas()
    if isinstance(source, pd.DataFrame) and not isinstance(source.columns, pd.RangeIndex):
        source = source.rename(index=tidy, columns=tidy)
        for side, labels in (("row", source.index), ("column", source.columns)):
            refuse_repeats(labels, f"The {side}s of {what}")
            if missing := [name for name in names if name not in labels]:
                raise DataError(f"In {what}: {unknown(side, missing[0], labels)}")
        source = source.loc[list(names), list(names)]
    try:
        matrix = np.array(source, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"Cannot read {what} as a matrix of numbers.") from error
    if matrix.shape != (len(names), len(names)):
        raise DataError(f"Expected a row and a column of {what} for each of {listing(names)}, not {matrix.shape}.")
    if not (np.isfinite(matrix).all() and (matrix.diagonal() > 0).all()):
        raise DataError(f"Every entry of {what} must be finite, and each variance above 0.")
    sd = np.sqrt(matrix.diagonal())
    correlation = matrix / sd / sd[:, None]
    if not np.allclose(correlation, correlation.T, rtol=0, atol=1e-6):
        raise DataError(f"A covariance is symmetric, and {what} is not.")
    if np.linalg.eigvalsh(correlation)[0] <= len(names) * np.finfo(float).eps:
        raise DataError(f"A covariance must be positive definite, and {what} is not. Check its correlations.")
    return (matrix + matrix.T) / 2
