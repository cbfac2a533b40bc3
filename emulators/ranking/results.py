"""Arrays over an ensemble's columns as one labelled result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from emulators.data.fields import Layout
from emulators.errors import DataError

_BY_METHOD, _BY_INPUT = ("method",), ("input",)
KINDS = {
    "importance": (("method", "input"), "share of the importance"),
    "permutation": (("method", "input"), "share of the rise in held-out error when an input is shuffled"),
    "rise": (("method", "input"), "rise in held-out mean squared error, as a share of the variance"),
    "r2": (_BY_METHOD, "held-out coefficient of determination"),
    "p_value": (_BY_METHOD, "chance of so high a correlation with unrelated held-out values"),
    "mse": (_BY_METHOD, "held-out mean squared error"),
    "mae": (_BY_METHOD, "held-out mean absolute error"),
    "weight": (_BY_METHOD, "weight in the consensus"),
    "change": (_BY_METHOD, "greatest change in a share of the variance, from half the runs to all"),
    "consensus": (_BY_INPUT, "weighted mean share of the variance"),
    "disagreement": (_BY_INPUT, "weighted standard deviation of the methods' shares"),
    "rank": (_BY_INPUT, "rank by consensus"),
    "first": (_BY_INPUT, "first-order Sobol index"),
    "total": (_BY_INPUT, "total Sobol index"),
    "second": (("input", "other_input"), "second-order Sobol index"),
    "constant": ((), "whether the output is the same in all runs"),
    "enough": ((), "whether there are enough runs"),
}
_DIMS = ("method", "input", "other_input", "runs")


def check_names(layout: Layout) -> None:
    """The result's own names must be free."""
    own = {*_DIMS, *(f"{name}.{kind}" for name in layout.slices for kind in KINDS)}
    theirs = [*layout.slices, *(name for one in layout.fields.values() for name in (*one.dims, *one.grid.coords))]
    if taken := [name for name in theirs if name in own]:
        raise DataError(f"The result needs the name {taken[0]!r}, so rename that output or dimension.")


def labelled(
    layout: Layout,
    units: Mapping[str, str],
    arrays: Mapping[str, np.ndarray],
    coords: Mapping[str, Sequence[Any]],
    **attrs: Any,
) -> xr.Dataset:
    """Each output's importance is under its own name, and the rest under `NAME.r2` and so on.

    An array with one dimension more than its kind has is over `runs` first.
    """
    labels: dict[Any, Any] = {name: list(values) for name, values in coords.items()}
    variables = {}
    for kind, values in arrays.items():
        dims, meaning = KINDS[kind]
        over_runs = values.ndim > len(dims) + 1
        folded = layout.fold(values, ("runs", *dims) if over_runs else dims)
        labels |= folded.coords.variables
        for name in layout.slices:
            variable = folded.variables[name]
            variable.attrs = {"long_name": meaning}
            if kind == "importance":
                variable.attrs |= {"measure": kind, "output_units": units.get(name, "")}
                variables[name] = variable
            else:
                variables[f"{name}.{kind}"] = variable
    if "second" in arrays:
        labels["other_input"] = labels["input"]
    return xr.Dataset(variables, labels, {"section": "importance", **attrs})
