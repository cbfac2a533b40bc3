"""Whatever a simulator returns, as a Dataset of numbers."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

UNNAMED = "output"


class RunFailed(Exception):
    """One run gave no result. The study records the reason, and goes on."""


def as_output(returned: object) -> xr.Dataset:
    """A number or a bare array becomes the variable `output`. Anything with names and coordinates keeps them."""
    if returned is None:
        raise RunFailed("It returned nothing.")
    try:
        output = _named(returned).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise RunFailed(f"What it returned is not numbers: {error}") from error
    if infinite := [name for name, one in output.data_vars.items() if np.isinf(one.values).any()]:
        raise RunFailed(f"Its {infinite[0]} is infinite.")
    if all(np.isnan(one.values).all() for one in output.data_vars.values()):
        raise RunFailed("It gave only missing values.")
    return output


def _named(returned: object) -> xr.Dataset:
    if isinstance(returned, pd.Series | pd.DataFrame):
        returned = returned.to_xarray()
    if isinstance(returned, xr.Dataset):
        return returned
    if isinstance(returned, xr.DataArray):
        return returned.to_dataset(name=returned.name or UNNAMED)
    named = returned if isinstance(returned, Mapping) else {UNNAMED: returned}
    return xr.Dataset({str(name): _labelled(str(name), values) for name, values in named.items()})


def _labelled(name: str, values: object) -> xr.DataArray | xr.Variable:
    if isinstance(values, pd.Series):
        values = values.to_xarray()
    if isinstance(values, xr.DataArray):
        return values
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, dtype=np.float64)
    return xr.Variable([f"{name}_{axis}" for axis in range(array.ndim)], array)
