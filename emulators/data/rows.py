"""Parameter sets to predict at, in whatever form the caller has them."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.data.ensemble import Ensemble
from emulators.data.sources import read_table
from emulators.data.summaries import without_summary
from emulators.data.table import Floats, Source
from emulators.errors import DataError, listing

Rows: TypeAlias = Source | Ensemble | pd.Series | xr.DataArray | ArrayLike


def as_matrix(rows: Rows, inputs: Sequence[str]) -> tuple[Floats, pd.Index]:
    """An array of shape (rows, inputs), and the rows' labels. Labelled columns are matched by name."""
    if isinstance(rows, Ensemble):
        return rows.columns(inputs), pd.Index(rows.members)
    if isinstance(rows, xr.DataArray):
        named = [dim for dim, index in rows.indexes.items() if index.isin(inputs).any()]
        rows = rows.transpose(..., named[0]).to_pandas() if named and rows.ndim <= 2 else rows.to_numpy()
    if isinstance(rows, pd.Series):
        rows = rows.to_frame() if rows.name in inputs else rows.to_frame().T.infer_objects()
    if isinstance(rows, xr.Dataset) and not rows.sizes:
        rows = rows.expand_dims("row").reset_coords()
    if isinstance(rows, list) and rows and isinstance(rows[0], Mapping):
        rows = pd.DataFrame(rows)
    if isinstance(rows, str | PathLike | pd.DataFrame | xr.Dataset | Mapping):
        table = without_summary(read_table(rows, along=inputs))
        table.refuse_short_lines(inputs)
        key = table.member_key() if isinstance(rows, str | PathLike) else None
        return table.matrix(inputs), pd.Index(table.text(key)) if key else table.frame.index
    try:
        array = rows.detach().cpu().numpy() if hasattr(rows, "detach") else rows
        x = np.ma.asarray(array, dtype=np.float64).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise DataError(f"The rows are not an array of numbers: {error}.") from error
    if x.ndim == 1:
        x = x[:, None] if len(inputs) == 1 else x[None, :]
    if x.ndim != 2 or x.shape[1] != len(inputs):
        raise DataError(
            f"An array of rows needs one column for each of {listing(inputs)} ({len(inputs)} in all), "
            f"but this one has shape {x.shape}."
        )
    return x, pd.RangeIndex(len(x))
