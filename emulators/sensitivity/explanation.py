"""Handing Shapley values to the `shap` library, for its plots."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from emulators.errors import EmulatorError, unknown

if TYPE_CHECKING:
    import shap


def to_explanation(values: xr.DataArray, output: str | None = None) -> "shap.Explanation":
    """A result of `shapley`, or a selection from one, with the groups as features.

    Its shape is (rows, groups) for one output, which is what shap's plots take, and otherwise (rows, groups, outputs).
    """
    if not isinstance(values, xr.DataArray) or "group" not in values.dims or "base_value" not in values.coords:
        raise EmulatorError("to_explanation takes a result of shapley, with its dimension of groups.")
    import shap

    names = [str(name) for name in np.atleast_1d(values["output"])]
    if output is not None and output not in names:
        raise EmulatorError(unknown("output", output, names))
    if "output" in values.dims and (output is not None or len(names) == 1):
        values = values.sel(output=output or names[0])
    values = values.transpose("row", "group", "output", missing_dims="ignore")
    base = values["base_value"].broadcast_like(values["prediction"]).to_numpy()
    return shap.Explanation(
        values.to_numpy().copy(),
        base_values=base.copy() if base.ndim else base.item(),
        data=values["feature_value"].to_numpy().copy(),
        feature_names=[str(name) for name in values["group"].to_numpy()],
        output_names=names if "output" in values.dims else None,
        error_std=values["standard_error"].to_numpy().copy(),
    )
