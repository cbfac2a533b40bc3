"""An importance result as a few arrays for each field, with all its scalar outputs as one more."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from emulators.data.alignment import is_time

SCORES = {"r2": "R²", "mse": "MSE", "mae": "MAE", "p_value": "p-value"}
MEASURES = (
    *SCORES, "weight", "consensus", "disagreement", "rank", "constant",
    "first", "total", "second", "permutation", "change", "enough",
)  # fmt: skip
TITLES = {
    "lasso": "LASSO", "svm": "SVM", "cart": "CART", "random_forest": "random forest", "xgboost": "XGBoost",
    "gp": "GP", "bayesian_ridge": "Bayesian ridge", "mars": "MARS",
}  # fmt: skip
LEADING_DIMS = ("runs", "method", "input", "other_input")
_TIMES = ("time", "step", "year", "month", "day", "hour")
_LEVELS = ("lev", "plev", "depth", "height", "layer", "soil", "bottom_top", "altitude")


@dataclass(frozen=True)
class View:
    name: str
    data: xr.Dataset
    """`importance` and its companions, by their short names."""
    scalars: bool = False
    """Whether the one dimension, `output`, runs over separate outputs."""

    @property
    def dims(self) -> list[Hashable]:
        return [dim for dim in self.data["importance"].dims if dim not in LEADING_DIMS]

    @property
    def inputs(self) -> list[str]:
        return list(map(str, self.data["input"].to_numpy()))

    @property
    def methods(self) -> list[str]:
        return [TITLES.get(name, name) for name in map(str, self.data["method"].to_numpy())]

    @property
    def time(self) -> Hashable | None:
        return next((d for d in self._long if str(d).casefold() in _TIMES or is_time(self.data[d])), None)

    @property
    def level(self) -> Hashable | None:
        named = (d for d in self._long if str(d).casefold().startswith(_LEVELS) or str(d).casefold() == "z")
        return next(named, next((d for d in self._long if self.data[d].attrs.get("axis") == "Z"), None))

    @property
    def places(self) -> list[Hashable]:
        return [dim for dim in self.dims if dim not in (self.time, self.level)]

    @property
    def _long(self) -> list[Hashable]:
        return [dim for dim in self.dims if self.data.sizes[dim] > 1]

    def labels(self, dim: Hashable) -> list[str]:
        coord = self.data[dim]
        if is_time(coord):
            texts = coord.dt.strftime("%Y-%m-%d %H:%M:%S").to_numpy().tolist()
            end = next((end for end in (" 00:00:00", ":00") if all(text.endswith(end) for text in texts)), "")
            return [text.removesuffix(end) for text in texts]
        exact = [str(value) for value in coord.to_numpy()]
        short = [f"{value:.6g}" for value in coord.to_numpy()] if coord.dtype.kind == "f" else exact
        return short if len(set(short)) == len(short) else exact

    def where(self, at: dict[Hashable, int]) -> str:
        """Such as `land, level 1`."""
        words = {dim for dim in at if self.data[dim].dtype.kind in "OUST" or is_time(self.data[dim])}
        return ", ".join(("" if dim in words else f"{dim} ") + self.labels(dim)[i] for dim, i in at.items())

    def flat(self, measure: str) -> np.ndarray:
        """With all the output's own dimensions as one last axis."""
        array = self.data[measure].transpose(
            *(dim for dim in LEADING_DIMS if dim in self.data[measure].dims), *self.dims
        )
        return array.to_numpy().astype(float).reshape(*array.shape[: array.ndim - len(self.dims)], -1)

    @cached_property
    def varying(self) -> np.ndarray:
        """The cells that were analysed, being neither masked nor constant."""
        r2 = self.flat("r2")
        return np.isfinite(r2).reshape(-1, r2.shape[-1]).any(axis=0)

    @property
    def varies(self) -> bool:
        return bool(self.varying.any())

    @cached_property
    def mean(self) -> xr.Dataset:
        """Over the cells that vary. Scores are medians, as one bad fit has no lower limit."""
        shape = [self.data.sizes[dim] for dim in self.dims]
        own = self.data.where(xr.DataArray(self.varying.reshape(shape), dims=self.dims))
        if not self.dims:
            return own
        scores = [name for name in own if name in SCORES]
        # A median of nothing warns, and a mean does not.
        medians = own[scores].where(own[scores].notnull().any(self.dims), 0).median(self.dims)
        return own.mean(self.dims).assign(medians.where(own[scores].notnull().any(self.dims)))

    @cached_property
    def order(self) -> list[int]:
        """The inputs, the most important first."""
        mean = self.mean.isel(runs=-1, missing_dims="ignore")
        shares = mean["consensus"].fillna(mean["importance"].mean("method")).fillna(0).to_numpy()
        return np.argsort(-shares, kind="stable").tolist()


def first_varying(found: list[View], most: int) -> list[View]:
    """The first outputs that vary, with the scalars one by one."""
    each = []
    for view in found:
        if view.scalars:
            names = view.labels("output")
            each += [View(names[i], view.data.isel(output=i, drop=True)) for i in np.flatnonzero(view.varying)[:most]]
        elif view.varies:
            each.append(view)
    return each[:most]


def views(result: xr.Dataset) -> list[View]:
    # Each of `data_vars` takes a pass over all the variables, and there may be tens of thousands.
    names = [str(name) for name, one in result.variables.items() if one.attrs.get("measure") == "importance"]

    def keys(name: str) -> dict[str, str]:
        found = {short: f"{name}.{short}" for short in MEASURES}
        return {"importance": name} | {short: key for short, key in found.items() if key in result.variables}

    found, scalars = [], []
    for name in names:
        if set(result.variables[name].dims) <= set(LEADING_DIMS):
            scalars.append(name)
        else:
            found.append(View(name, _whole(xr.Dataset({short: result[key] for short, key in keys(name).items()}))))
    if not scalars:
        return found
    each = list(map(keys, scalars))
    stacked = {short: xr.Variable.concat([result.variables[one[short]] for one in each], "output") for short in each[0]}
    coords = {dim: result[dim].variable for dim in LEADING_DIMS if dim in result.coords}
    data = xr.Dataset(stacked, {"output": scalars, **coords}).transpose(..., "output")
    return [View(scalars[0] if len(scalars) == 1 else "scalar outputs", _whole(data), scalars=True), *found]


def _whole(data: xr.Dataset) -> xr.Dataset:
    """Permutation importance has one method, which is its own consensus where it beats the mean."""
    if "consensus" in data:
        return data
    return data.assign(consensus=data["importance"].where(data["r2"] > 0).mean("method"))
