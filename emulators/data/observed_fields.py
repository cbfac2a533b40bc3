"""Observed maps, profiles and time series, with their errors."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from emulators.data.alignment import decoded, is_latitude, is_longitude, with_stamps_placed
from emulators.data.checks import fills_as_nan
from emulators.data.io.netcdf import within_valid_ranges
from emulators.data.io.sources import NETCDF, open_netcdf
from emulators.data.io.table import tidy
from emulators.data.joining import on_grid
from emulators.data.names import by_name
from emulators.data.uncertainties import SD_CURE, check_units, find_uncertainties, is_statistic, owners, with_known_sd
from emulators.errors import DataError, counted, listing, warn

Error: TypeAlias = str | xr.DataArray | ArrayLike | None
Errors: TypeAlias = Error | Mapping[str, Error]
"""A number, an array or the name of a variable; or these by the name of the output."""


class ObservedField(NamedTuple):
    """All three are on the observation's own grid. `value` is NaN where nothing was observed."""

    value: xr.DataArray
    sd: xr.DataArray
    discrepancy: xr.DataArray


def as_variables(source: object) -> tuple[xr.Dataset, str] | None:
    """The source and its label, if it has a variable for each observed output. A table has a row for each."""
    if isinstance(source, xr.DataArray):
        if source.name is None:
            raise DataError("An observed DataArray needs the name of its output: use array.rename(NAME).")
        return within_valid_ranges(source.to_dataset(), "the array"), "the array"
    label = "the dataset"
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).suffix.lower() in NETCDF:
        with open_netcdf(path) as dataset:
            source, label = dataset.load(), str(path)
    if not isinstance(source, xr.Dataset) or {"value", "lower"} & {tidy(name).casefold() for name in source}:
        return None
    return with_stamps_placed(within_valid_ranges(source, label)), label


def observed_names(dataset: xr.Dataset) -> list[str]:
    """The variables that are not another's errors or bounds."""
    serving = {f"{name}_{kind}" for name in dataset for kind in ("sd", "discrepancy")}
    for variable in dataset.variables.values():
        for key in ("bounds", "climatology", "ancillary_variables", "grid_mapping", "cell_measures"):
            serving.update(str(variable.attrs.get(key, variable.encoding.get(key, ""))).split())
    return [str(name) for name, variable in dataset.items() if name not in serving and variable.dtype.kind in "iuf"]


def read_variables(
    dataset: xr.Dataset,
    label: str,
    sds: Mapping[str, Error],
    discrepancies: Mapping[str, Error],
    meant: Collection[str],
) -> dict[str, ObservedField]:
    """Each variable that has an sd: given by name, or else beside it in the dataset.

    Those that are `meant` are observations, even if they are named like uncertainties.
    """
    named, structural = ({one for one in errors.values() if isinstance(one, str)} for errors in (sds, discrepancies))
    variables = {
        str(name): one.attrs for name, one in dataset.items() if name not in structural and not is_one_place(one)
    }
    belonging = owners(variables)

    def is_observed(name: str) -> bool:
        """`tas_std` may be the error of `tas`, or an observed statistic. It is the latter if it has an sd itself."""
        if name not in belonging or name in meant or [name] in belonging.values():
            return True
        return sds.get(name) is not None and (not belonging[name] or is_statistic(name))

    names = [name for name in observed_names(dataset) if name in variables and name not in named and is_observed(name)]
    uncertainties = find_uncertainties(variables, names, sds)
    advice = uncertainties.advice(label, SD_CURE)
    found = {}
    for name in names:
        if (sd := uncertainties.sds.get(name, sds.get(name))) is None:
            continue
        if (discrepancy := discrepancies.get(name)) is None:
            discrepancy = dataset.get(f"{name}_discrepancy", 0.0)
        found[tidy(name)] = _checked(dataset, name, label, sd, discrepancy)
    if not found:
        name = names[0] if names else "NAME"
        raise DataError(
            f"{label} gives no standard deviation for {listing(names) or 'any variable'}. Give the observation's "
            f"error as sd (a number or an array, 0 if it is exact), or add a variable {name}_sd. "
            f"The simulator's own structural error goes in discrepancy. {advice}".strip()
        )
    if ignored := [name for name in names if tidy(name) not in found]:
        warn(f"Ignored {listing(ignored)} in {label}, for want of an sd. {advice}".strip())
    elif advice:
        warn(advice)
    return found


def is_one_place(variable: xr.DataArray) -> bool:
    """A site's file gives its latitude and longitude as variables over dimensions of one value."""
    return variable.ndim > 0 and variable.size == 1 and (is_latitude(variable) or is_longitude(variable))


def each_error(errors: Errors, names: list[str]) -> dict[str, Error]:
    return by_name(errors, names, "observed variable") if isinstance(errors, Mapping) else dict.fromkeys(names, errors)


def _checked(dataset: xr.Dataset, name: str, label: str, sd: Error, discrepancy: Error) -> ObservedField:
    array = decoded(dataset[name])
    what = f"{name!r} in {label}"
    value = fills_as_nan(array.to_numpy().astype(float))
    errors = []
    for kind, given in (("sd", sd), ("discrepancy", discrepancy)):
        if isinstance(given, str) and given not in dataset:
            raise DataError(f"The {kind} of {what} must be a number, an array or one of its variables, not {given!r}.")
        given = dataset[given] if isinstance(given, str) else given
        check_units(array.attrs, getattr(given, "attrs", {}), f"The {kind} of {what}")
        error = fills_as_nan(on_grid(given, array, f"The {kind} of {what}"))
        if kind == "sd" and isinstance(sd, str):
            value = with_known_sd(value, error, what)
        if faulty := int((~np.isnan(value) & ~(np.isfinite(error) & (error >= 0))).sum()):
            raise DataError(f"The {kind} of {what} is missing, negative or infinite in {counted(faulty, 'cell')}.")
        errors.append(array.copy(data=np.where(np.isnan(value), np.nan, error)))
    if np.isinf(value).any():
        raise DataError(f"The observation of {what} is not finite.")
    return ObservedField(array.copy(data=value), *errors)
