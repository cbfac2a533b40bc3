"""Whatever a simulator returns, as a Dataset of numbers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.alignment import decoded
from emulators.data.table import Floats

UNNAMED = "output"


class Run(NamedTuple):
    """A run that is over. It has an output, or else the reason for its failure."""

    member: str
    x: Floats
    output: xr.Dataset | None
    failure: str
    seconds: float


class RunFailed(Exception):
    """One run gave no result. The study records the reason, and goes on."""


def as_output(returned: object) -> xr.Dataset:
    """A number or a bare array becomes the variable `output`. Anything with names and coordinates keeps them."""
    if returned is None:
        raise RunFailed("It returned nothing.")
    try:
        output = _named(returned)
    except (TypeError, ValueError) as error:
        raise RunFailed(f"What it returned is not numbers: {error}.") from error
    values = {name: output.variables[name].values for name in output.data_vars}
    if infinite := [name for name, one in values.items() if np.isinf(one).any()]:
        raise RunFailed(f"Its {infinite[0]} is infinite.")
    if all(np.isnan(one).all() for one in values.values()):
        raise RunFailed("It gave only missing values.")
    return output


def each_row(returned: Any, count: int) -> list[Any]:
    """What a vectorised function returned, run by run. The runs lie along each array's first dimension."""
    if isinstance(returned, Mapping):
        columns = {name: each_row(values, count) for name, values in returned.items()}
        return [{name: values[row] for name, values in columns.items()} for row in range(count)]
    if isinstance(returned, pd.DataFrame):
        return each_row({name: returned[name].to_numpy() for name in returned}, count)
    if (shape := np.shape(returned))[:1] != (count,):
        raise RunFailed(f"A vectorised function gives a result for each row, but {count} rows gave the shape {shape}.")
    if isinstance(returned, xr.DataArray):
        return [returned.isel({returned.dims[0]: row}, drop=True) for row in range(count)]
    return list(returned)


def with_dates(dataset: xr.Dataset) -> xr.Dataset:
    """Dates are decoded in coordinates alone, since an output may itself be a number of days."""
    counted = [name for name, coord in dataset.coords.items() if " since " in str(coord.attrs.get("units"))]
    return dataset.assign_coords({name: decoded(dataset[name])[name].variable for name in counted})


def _named(returned: object) -> xr.Dataset:
    if isinstance(returned, pd.Series | pd.DataFrame):
        returned = returned.to_xarray()
    if isinstance(returned, xr.DataArray):
        returned = {returned.name or UNNAMED: returned}
    named = returned if isinstance(returned, Mapping) else {UNNAMED: returned}
    dataset = xr.Dataset({str(name): _labelled(str(name), values) for name, values in named.items()})
    return with_dates(dataset) if dataset.coords else dataset


def _labelled(name: str, values: Any) -> xr.DataArray | xr.Variable:
    """Always a copy, as a model may write its next run into the same array."""
    if isinstance(values, pd.Series):
        values = values.to_xarray()
    if isinstance(values, xr.DataArray):
        return values.compute().astype(np.float64)
    if np.iscomplexobj(values := values.detach().cpu().numpy() if hasattr(values, "detach") else values):
        raise ValueError(f"{name} is complex")
    array = np.ma.filled(np.ma.array(values, dtype=np.float64, copy=True), np.nan)
    return xr.Variable([f"{name}_{axis}" for axis in range(array.ndim)], array)
