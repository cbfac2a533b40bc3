"""The CF NetCDF reader: masks, packing and valid ranges, applied as written and only to the parts that are read.

xarray and netCDF4 apply the masks and the packing. xarray knows no valid range and no default fill value, and netCDF4
passes over a range or a `missing_value` that is not of its variable's type, so those are compared with the unpacked
values here.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from emulators.core.types import Floats
from emulators.data.coordinates import axis_of, has_date_units
from emulators.data.io import reading_from
from emulators.errors import DataError, warn

NETCDF = (".nc", ".nc4", ".cdf", ".netcdf")
SAMPLE = 2**20
"""About how many of a variable's values are read to see whether its range masks most of it."""
_RANGE = ("valid_range", "valid_min", "valid_max")
_PACKING = ("scale_factor", "add_offset")
_NO_DATES: dict[str, Any] = {"decode_times": False, "decode_timedelta": False}


class ValidRangeError(DataError):
    """A variable's valid range would mask most of it."""


def open_netcdf(path: Path, engine: str = "netcdf4", **options: Any) -> xr.Dataset:
    """Open a file lazily. Times stay numbers, as an output in `days` must, and as those that cannot be decoded do."""
    with reading_from(path):
        dataset = xr.open_dataset(path, engine=engine, cache=False, **_NO_DATES, **options)
    return within_valid_ranges(dataset, str(path))


def within_valid_ranges(dataset: xr.Dataset, label: str) -> xr.Dataset:
    """NaN for values that are outside their range, or were never written.

    What was computed from a file's variable has lost its encoding, and stays.
    """
    changed = {}
    for name in dataset:
        variable = dataset.variables[name]
        # With its packing among its attributes, a variable was opened with mask_and_scale=False.
        if variable.dtype.kind not in "iuf" or "dtype" not in variable.encoding or variable.attrs.keys() & _PACKING:
            continue
        attrs, stored = variable.encoding | variable.attrs, np.dtype(variable.encoding["dtype"])
        if not _needs_masking(attrs, stored) and _unwritten(attrs, stored) is None:
            continue
        dtype = np.promote_types(variable.dtype, np.float32)
        masked = _Masked(str(name), label, attrs, stored, variable.shape, dtype, variable.__getitem__)
        # Whole numbers that name runs or cells must not become floats for nothing.
        if variable.dtype.kind == "f" or variable.ndim > 1 or masked.masks_any():
            attrs = {key: value for key, value in variable.attrs.items() if key not in _RANGE}
            encoding = {key: value for key, value in variable.encoding.items() if key != "dtype"}
            changed[name] = xr.Variable(variable.dims, indexing.LazilyIndexedArray(masked), attrs, encoding)
    if not changed:
        return dataset
    result = dataset.assign(changed)
    result.set_close(dataset.close)
    return result


def read_variable(variable: Any, index: Any, label: str) -> Floats:
    """Part of a `netCDF4.Variable`, unpacked, with NaN for what is missing or was never written.

    This is for a few variables from each of many files, where xarray would take longer to open them than to read.
    """
    attrs, stored = vars(variable), np.dtype(variable.dtype)
    if not _needs_masking(attrs, stored):
        return np.ma.asarray(variable[index], dtype=float).filled(np.nan)
    unpacked = partial(_unpacked, variable)
    return _Masked(variable.name, label, attrs, stored, variable.shape, np.dtype(float), unpacked).read(index)


def observed_names(dataset: xr.Dataset) -> list[str]:
    """The numeric variables that are not another's errors or bounds."""
    serving = {f"{name}_{kind}" for name in dataset for kind in ("sd", "discrepancy")}
    for variable in dataset.variables.values():
        for key in ("bounds", "climatology", "ancillary_variables", "grid_mapping", "cell_measures"):
            serving.update(str(variable.attrs.get(key, variable.encoding.get(key, ""))).split())
    return [str(name) for name, variable in dataset.items() if name not in serving and variable.dtype.kind in "iuf"]


@dataclass
class _Masked(xr.backends.BackendArray):
    """A lazy array of a variable's unpacked values, with NaN for those that are missing or outside its valid range."""

    name: str
    label: str
    attrs: Mapping[Any, Any]
    stored: np.dtype
    shape: tuple[int, ...]
    dtype: np.dtype
    unpacked: Callable[[Any], Any]
    warned: bool = False

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self.read)

    def _written(self, index: Any) -> np.ndarray:
        values = np.asarray(self.unpacked(index), self.dtype)
        if len(codes := _miscast_codes(self.attrs, self.stored)):
            values = np.where(np.isin(values, codes), np.nan, values)
        if (unwritten := _unwritten(self.attrs, self.stored)) is not None:
            low, high = unwritten
            if (blank := (values >= low) & (values <= high)).any():
                values = np.where(blank, np.nan, values)
        return values

    def read(self, index: Any) -> np.ndarray:
        values = self._written(index)
        if not self.attrs.keys() & _RANGE or not (outside := self.outside(values)).any():
            return values
        what = f"{self.name!r} in {self.label}"
        span = "{:.4g} to {:.4g}".format(*self._range)
        if 2 * outside.sum() > np.count_nonzero(values == values) and self._masks_most:
            raise ValidRangeError(
                f"Most values of {what} are outside its valid range, {span}, as happens when its units are changed. "
                "Correct or remove its valid_range, valid_min and valid_max; or name any flags in missing_value."
            )
        if not self.warned:
            self.warned = True
            warn(
                f"Values of {what} that are outside its valid range, {span}, count as missing. "
                "If they are sound, remove its valid_range, valid_min and valid_max."
            )
        return np.where(outside, np.nan, values)

    def masks_any(self) -> bool:
        values = self._written(...)
        return bool((np.isnan(values) | self.outside(values)).any())

    def outside(self, values: np.ndarray) -> np.ndarray:
        low, high = self._range
        return (values < low) | (values > high)

    @cached_property
    def _range(self) -> list[float]:
        """Places and times have none: their ranges often outlive a shift of longitude or a change of units."""
        if not (axis_of(self.name, self.attrs) or has_date_units(xr.Variable((), 0, self.attrs))):
            with suppress(ValueError):  # A range in words.
                return _unpacked_range(self.attrs, self.stored).tolist()
        return [-np.inf, np.inf]

    @cached_property
    def _masks_most(self) -> bool:
        """Each distinct value counts once, so that a flag for the sea may fill most of a map."""
        index, room = [], SAMPLE
        for size in reversed(self.shape):
            index.append(slice(None, None, -(-size // room)))
            room = max(room // size, 1)
        distinct = np.unique(self._written(tuple(index[::-1])))
        return bool(2 * self.outside(distinct).sum() > np.count_nonzero(distinct == distinct) > 1)


def _needs_masking(attrs: Mapping[Any, Any], stored: np.dtype) -> bool:
    return bool(attrs.keys() & _RANGE or len(_miscast_codes(attrs, stored)))


def _unwritten(attrs: Mapping[Any, Any], stored: np.dtype) -> Floats | None:
    """The least and greatest that NetCDF's default fill value may unpack to.

    It marks what was never written, unless the variable has a fill value of its own. Bytes have none.
    """
    from netCDF4 import default_fillvals

    code = default_fillvals.get(stored.str[1:])
    if code is None or stored.itemsize == 1 or attrs.get("_FillValue") is not None or "_Unsigned" in attrs:
        return None
    scale, offset = float(attrs.get("scale_factor", 1)), float(attrs.get("add_offset", 0))
    rounding = 1e-6 * float(code) if stored.kind == "f" else 0.5
    return np.sort((float(code) + np.array([-rounding, rounding])) * scale + offset)


def _miscast_codes(attrs: Mapping[Any, Any], stored: np.dtype) -> np.ndarray:
    """A `missing_value` given as text, or with more digits than the variable has, equals none of its values."""
    given = np.ravel(attrs.get("missing_value", np.empty(0, stored)))
    if stored.kind == "f" and given.dtype != stored and not attrs.keys() & _PACKING:
        with suppress(ValueError), np.errstate(over="ignore"):
            return given.astype(stored)
    return np.empty(0)


def _unpacked_range(attrs: Mapping[Any, Any], stored: np.dtype) -> Floats:
    """Both ends, moved outwards by what rounding may have added to a value that is on one.

    CF gives a range in the stored type. Floats beside integers, as in NCEP's reanalyses, are already unpacked.
    """
    scale, offset = float(attrs.get("scale_factor", 1)), float(attrs.get("add_offset", 0))
    given = attrs.get("valid_range", (attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)))
    ends = np.array(given, dtype=float).reshape(2)
    if stored.kind == "f" or any(np.asarray(attrs[key]).dtype.kind in "iu" for key in attrs.keys() & _RANGE):
        wrapped = (ends < 0) & (str(attrs.get("_Unsigned")).lower() == "true")
        ends = np.sort((ends + wrapped * 256.0**stored.itemsize) * scale + offset)
    rounded = stored.kind in "iu" and (scale, offset) != (1, 0)
    return ends + [-1, 1] * (0.501 * abs(scale) * rounded + 2e-7 * np.abs(ends))


def _unpacked(variable: Any, index: Any) -> Floats:
    """By xarray, since netCDF4 would also apply the valid range, in silence."""
    variable.set_auto_maskandscale(False)
    raw, attrs = np.asarray(variable[index]), vars(variable).copy()
    variable.set_auto_maskandscale(True)
    missing = np.isin(raw, np.append(attrs.pop("_FillValue", []), attrs.pop("missing_value", [])).astype(raw.dtype))
    packed = xr.Dataset({"values": ("cell", raw.ravel(), attrs)})
    values = xr.decode_cf(packed, decode_coords=False, **_NO_DATES)["values"]
    return np.where(missing, np.nan, values.to_numpy().astype(float).reshape(raw.shape))
