"""NetCDF's `valid_range`, `valid_min` and `valid_max`, which xarray does not apply; nor a miscast `missing_value`."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from emulators.data.alignment import is_latitude, is_longitude
from emulators.data.io import unreadable
from emulators.errors import warn

KEYS = ("valid_range", "valid_min", "valid_max")
SAMPLE = 2**20
"""About how many of a variable's values are read to judge its range."""
MOST_CODES = 10
"""So few distinct values outside a range may all be flags, such as MODIS's for water, ice and towns."""


@dataclass
class ValidRange:
    """In the units of the unpacked values."""

    what: str
    low: float
    high: float
    shape: tuple[int, ...]
    read: Callable[[Any], np.ndarray]
    codes: np.ndarray

    @classmethod
    def of(
        cls, name: str, label: str, attrs: Mapping[Any, Any], stored: np.dtype, shape: tuple[int, ...], read: Any
    ) -> "ValidRange | None":
        """Places and times have none: their ranges often outlive a shift of longitude or a change of units."""
        bare = xr.DataArray(0, name=name, attrs=attrs)
        if is_latitude(bare) or is_longitude(bare) or " since " in str(attrs.get("units")):
            return None
        ends = np.ravel(attrs.get("valid_range", []))
        given = ends if len(ends) == 2 else (attrs.get("valid_min"), attrs.get("valid_max"))
        low, high = (_unpacked(end, side, attrs, stored) for end, side in zip(given, (-1, 1), strict=True))
        if attrs.get("scale_factor", 1) < 0 and any(_is_packed(end, stored) for end in given):
            low, high = high, low
        return cls(f"{name!r} in {label}", low, high, shape, read, miscast_codes(attrs, stored))

    def outside(self, values: np.ndarray) -> np.ndarray:
        return (values < self.low) | (values > self.high)

    def masked(self, values: np.ndarray, judge: "ValidRange | None" = None) -> np.ndarray:
        """Where the variable is one of many files', `judge` says for them all whether the range is to be believed."""
        if len(self.codes):
            values = np.where(np.isin(values, self.codes), np.nan, values)
        outside = self.outside(values)
        return np.where(outside, np.nan, values) if outside.any() and (judge or self)._holds else values

    def sample(self) -> np.ndarray:
        index, room = [], SAMPLE
        for size in reversed(self.shape):
            index.append(slice(None, None, math.ceil(size / room)))
            room = max(room // size, 1)
        return np.ravel(self.read(tuple(index[::-1])))

    @cached_property
    def _holds(self) -> bool:
        """Judged once, on the same sample whichever part is read, and only if some value is outside."""
        distinct = np.unique(self.sample())
        distinct = distinct[np.isfinite(distinct)]
        beyond = int(self.outside(distinct).sum())
        span = f"{self.low:.4g} to {self.high:.4g}"
        if beyond > max(MOST_CODES, len(distinct) - beyond):
            warn(f"Ignored the valid range of {self.what}, {span}, as most values are outside it. Check its units.")
            return False
        warn(
            f"Values of {self.what} that are outside its valid range, {span}, count as missing. "
            "If they are sound, remove its valid_range, valid_min and valid_max."
        )
        return True


def miscast_codes(attrs: Mapping[Any, Any], stored: np.dtype) -> np.ndarray:
    """A `missing_value` given as text, or with more digits than the variable has, equals none of its values."""
    given = np.ravel(attrs.get("missing_value", np.empty(0, stored)))
    if stored.kind == "f" and given.dtype != stored and not attrs.keys() & {"scale_factor", "add_offset"}:
        with suppress(ValueError), np.errstate(over="ignore"):
            return given.astype(stored)
    return np.empty(0)


def _is_packed(end: Any, stored: np.dtype) -> bool:
    """CF gives a range in the stored type. Floats beside integers, as in NCEP's reanalyses, are already unpacked."""
    kind = np.asarray(end).dtype.kind
    return kind in "iu" or kind == stored.kind == "f"


def _unpacked(end: Any, side: int, attrs: Mapping[Any, Any], stored: np.dtype) -> float:
    """One end, moved outwards by what rounding may have added to a value that is on it."""
    scale, offset = float(attrs.get("scale_factor", 1)), float(attrs.get("add_offset", 0))
    try:
        value = float(np.asarray(end).item())
    except (TypeError, ValueError):
        return math.nan if scale < 0 else side * math.inf
    if _is_packed(end, stored):
        if value < 0 and str(attrs.get("_Unsigned")).lower() == "true":
            value += 256**stored.itemsize
        value, side = value * scale + offset, side if scale > 0 else -side
    rounded = stored.kind in "iu" and (scale, offset) != (1, 0)
    return value + side * (0.501 * abs(scale) * rounded + 2e-7 * abs(value))


class _Masked(xr.backends.BackendArray):
    """Reads only the part that is asked for, as the file's own array does."""

    def __init__(self, valid: ValidRange, dtype: np.dtype):
        self.valid, self.shape, self.dtype = valid, valid.shape, np.promote_types(dtype, np.float32)

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, index: tuple[Any, ...]) -> np.ndarray:
        return self.valid.masked(self.valid.read(index).astype(self.dtype, copy=False))


def within_valid_ranges(dataset: xr.Dataset, label: str) -> xr.Dataset:
    """NaN for values outside their range. What was computed from a file's variable has lost its encoding, and stays."""
    changed = {}
    for name in dataset:
        one = dataset.variables[name]
        if one.dtype.kind not in "iuf" or "dtype" not in one.encoding:
            continue
        stored, read = np.dtype(one.encoding["dtype"]), partial(_part, one)
        if not (one.attrs.keys() & KEYS or len(miscast_codes(one.encoding, stored))):
            continue
        if one.attrs.keys() & {"scale_factor", "add_offset"}:  # Opened with mask_and_scale=False.
            continue
        valid = ValidRange.of(str(name), label, one.encoding | one.attrs, stored, one.shape, read)
        # Whole numbers that name runs or cells must not become floats for nothing.
        if valid and (one.dtype.kind == "f" or one.ndim > 1 or valid.outside(one.to_numpy()).any()):
            attrs = {key: value for key, value in one.attrs.items() if key not in KEYS}
            encoding = {key: value for key, value in one.encoding.items() if key != "dtype"}
            lazy = indexing.LazilyIndexedArray(_Masked(valid, one.dtype))
            changed[name] = xr.Variable(one.dims, lazy, attrs, encoding)
    if not changed:
        return dataset
    result = dataset.assign(changed)
    result.set_close(dataset.close)
    return result


def _part(variable: xr.Variable, index: tuple[Any, ...]) -> np.ndarray:
    return variable[index].to_numpy()


NETCDF = (".nc", ".nc4", ".cdf", ".netcdf")


def open_netcdf(path: Path) -> xr.Dataset:
    """Times stay numbers, as an output in `days` must, and as those that cannot be decoded do."""
    try:
        dataset = xr.open_dataset(path, engine="netcdf4", decode_times=False, decode_timedelta=False, cache=False)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error
    return within_valid_ranges(dataset, str(path))


def observed_names(dataset: xr.Dataset) -> list[str]:
    """The variables that are not another's errors or bounds."""
    serving = {f"{name}_{kind}" for name in dataset for kind in ("sd", "discrepancy")}
    for variable in dataset.variables.values():
        for key in ("bounds", "climatology", "ancillary_variables", "grid_mapping", "cell_measures"):
            serving.update(str(variable.attrs.get(key, variable.encoding.get(key, ""))).split())
    return [str(name) for name, variable in dataset.items() if name not in serving and variable.dtype.kind in "iuf"]
