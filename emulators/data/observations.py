"""`Observations`: measured values and fields, with their errors and the simulator's discrepancy."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from emulators.core.types import Floats
from emulators.data.alignment import leap_days_left_out
from emulators.data.checks import fills_as_nan
from emulators.data.coordinates import decoded, is_latitude, is_longitude, with_places
from emulators.data.fields import Field, on_grid
from emulators.data.fill_values import fills_in_rows
from emulators.data.io.formats import read_table
from emulators.data.io.netcdf import NETCDF, observed_names, open_netcdf, within_valid_ranges
from emulators.data.io.table import Source, Table, tidy, without_summary
from emulators.data.names import Names, as_list, by_name, refuse_repeats, respellings
from emulators.data.time_bounds import with_stamps_placed
from emulators.data.uncertainties import (
    SD_CURE,
    check_units,
    find_uncertainties,
    is_statistic,
    is_uncertainty,
    owners,
    with_known_sd,
    words,
)
from emulators.errors import DataError, counted, listing, warn

Error: TypeAlias = str | xr.DataArray | ArrayLike | None
Errors: TypeAlias = Error | Mapping[str, Error]
"""A number, an array or the name of a variable; or these by the name of the output."""

SDS_IN_LIMITS = 4
"""McNeall et al. (section 2.5) take a pair of limits to span four standard deviations."""

_NUMBERS = ("value", "sd", "discrepancy", "lower", "upper")

Observed: TypeAlias = Source | xr.DataArray | Sequence[Source | xr.DataArray]


class ObservedField(NamedTuple):
    """An observed field and its errors, on its own grid. `value` is NaN where nothing was observed."""

    value: xr.DataArray
    sd: xr.DataArray
    discrepancy: xr.DataArray


@dataclass(frozen=True, eq=False)
class Observations:
    """Observations of a simulator's outputs, with their errors. `Observations.read` makes them.

    Each array has one entry for each name. Observed fields come last, and their entries are means over the cells.

    Attributes:
        names: The observed outputs.
        value: What was observed. For a pair of limits, it is their middle.
        sd: The standard deviation of the observation's error. For a pair of limits, it is a quarter of their range.
        discrepancy: The standard deviation of the simulator's own structural error.
        lower: The lower limit, or else the value minus 2 sd. It is NaN for a field.
        upper: The upper limit, likewise.
        units: Those of each value, or an empty string.
        has_limits: Whether every row gave its own limits.
        skipped: The names of the rows that had no value.
        fields: The `value`, `sd` and `discrepancy` of each observed field, on its own grid.
        variables: The names that came from each NetCDF file or Dataset, which may hold more than a model gives.

    Example:
        >>> observed = em.Observations.read({"name": ["npp"], "lower": [35], "upper": [80]})
        >>> observed.value.tolist(), observed.sd.tolist()
        ([57.5], [11.25])
    """

    names: list[str]
    value: Floats
    sd: Floats
    discrepancy: Floats
    lower: Floats
    upper: Floats
    units: list[str]
    has_limits: bool
    skipped: list[str]
    fields: dict[str, ObservedField] = field(default_factory=dict)
    variables: list[list[str]] = field(default_factory=list)

    @classmethod
    def read(
        cls,
        source: Observed,
        *,
        sd: Errors = None,
        discrepancy: Errors = None,
        output: str | None = None,
        along: Names | None = None,
    ) -> "Observations":
        """Read a table, observed fields, or a list of these.

        Args:
            source: A table has columns name, value, sd or name, lower, upper; and optionally discrepancy and
                units. Fields are the variables of a NetCDF file or Dataset, or a DataArray, named as the outputs are.
            sd: For fields: a number, an array or the name of a variable; or these by field name.
                By default, the variable `NAME_sd`, or another that plainly is its uncertainty, such as `NAME_uc`.
            discrepancy: Likewise. By default `NAME_discrepancy`, or else 0.
            output: For a table whose rows are cells of a field, and so have no names: the field.
            along: With `output`, the columns that hold each row's coordinates, named as the field's dimensions.

        Returns:
            The observations that have a value. A warning names any that have none.

        Raises:
            DataError: If a source cannot be read, a name repeats, an error is missing, negative or infinite, or a row
                contradicts itself.
        """
        sources = list(source) if isinstance(source, list | tuple) else [source]
        if not sources:
            raise DataError("The list of observations is empty.")
        if output is not None or along is not None:
            if not (output and along and len(sources) == 1):
                raise DataError("For one table of a field's cells, give both output and along, as in TLAI and pxb.")
            sources = [cls._as_field(sources[0], output, as_list(along))]
        opened = [as_variables(item) for item in sources]
        names = [name for dataset, _ in filter(None, opened) for name in observed_names(dataset)]
        if not names and (sd is not None or discrepancy is not None):
            raise DataError("sd and discrepancy are for observed fields. A table gives them in its own columns.")
        tables = [read_table(item, ("name", "units")) for item, own in zip(sources, opened, strict=True) if not own]
        parts = [cls._from_table(without_summary(table, of_runs=False)) for table in tables]
        errors = _each_error(sd, names), _each_error(discrepancy, names)
        meant = list(sd) if isinstance(sd, Mapping) else []
        read = [_read_variables(*found, *errors, meant) for found in filter(None, opened)]
        variables = [item for own in read for item in own.items()]
        parts += [cls._from_variable(*item) for item in sorted(variables, key=lambda item: item[1].value.ndim > 0)]
        refuse_repeats((name for part in parts for name in part.names), "Observed outputs")
        return cls(
            names=[name for part in parts for name in part.names],
            **{key: np.concatenate([getattr(part, key) for part in parts]) for key in _NUMBERS},
            units=[units for part in parts for units in part.units],
            has_limits=all(part.has_limits for part in parts),
            skipped=[name for part in parts for name in part.skipped],
            fields={name: observed for part in parts for name, observed in part.fields.items()},
            variables=[list(own) for own in read],
        )

    def select(self, names: Collection[str]) -> "Observations":
        """Those of these outputs, in their present order."""
        kept = [i for i, name in enumerate(self.names) if name in names]
        parts: dict[str, Any] = {key: getattr(self, key)[kept] for key in _NUMBERS}
        parts |= {key: [getattr(self, key)[i] for i in kept] for key in ("names", "units")}
        return replace(self, fields={name: own for name, own in self.fields.items() if name in names}, **parts)

    def spelt_as(self, outputs: Collection[str]) -> "Observations":
        """With these names in place of any that differ from them only in case."""
        if not (new := respellings(self.names, outputs)):
            return self
        return replace(
            self,
            names=[new.get(name, name) for name in self.names],
            fields={new.get(name, name): own for name, own in self.fields.items()},
            variables=[[new.get(name, name) for name in names] for names in self.variables],
        )

    def predicted(self, outputs: Collection[str], fields: Mapping[str, Field]) -> "Observations":
        """Those that a model with these outputs and fields can be compared with. A warning names what is left out.

        Only a variable that came beside one of the outputs is left out, and only if it is not nearly the name of an
        unobserved one. Any other name may be misspelt, and so stays for the caller to refuse.
        """
        if (spelt := self.spelt_as(outputs)) is not self:
            return spelt.predicted(outputs, fields)
        beside = {name for names in self.variables if set(names) & set(outputs) for name in names}
        # That both end in `_daily`, as the names that match do, does not make two names alike.
        usual = {part for name in beside.intersection(outputs) for part in name.casefold().split("_")[1:]}

        def stem(name: str) -> str:
            return "".join(part for part in name.casefold().split("_") if part not in usual)

        unobserved = [stem(name) for name in outputs if name not in self.names]
        others = [name for name in self.names if name in beside and name not in outputs]
        if spare := [name for name in others if not get_close_matches(stem(name), unobserved, cutoff=0.75)]:
            warn(f"Left out the observed {listing(spare)}: the emulator gives only {listing(outputs)}.")
        for name in (name for name in self.fields if name in fields):
            if count := leap_days_left_out(self.fields[name].value, fields[name].grid):
                warn(f"Left out {counted(count, 'value')} of {name!r} on 29 February, which the runs do not have.")
        return self.select([name for name in self.names if name not in spare])

    def within(self, values: Floats) -> np.ndarray:
        """Which rows of (rows, observations) are inside all the limits. One with a NaN is not."""
        return np.asarray(((self.lower <= values) & (values <= self.upper)).all(axis=1))

    @classmethod
    def _from_variable(cls, name: str, observed: ObservedField) -> "Observations":
        if not observed.value.count():
            raise DataError(f"The observation of {name!r} has no value.")
        value, sd, discrepancy = (np.array([float(array.mean())]) for array in observed)
        reach = SDS_IN_LIMITS / 2 * sd * (np.nan if observed.value.ndim else 1)
        units = [str(observed.value.attrs.get("units", ""))]
        fields = {name: observed} if observed.value.ndim else {}
        return cls([name], value, sd, discrepancy, value - reach, value + reach, units, False, [], fields)

    @classmethod
    def _as_field(cls, source: Source, output: str, along: list[str]) -> xr.Dataset:
        """A table of cells as a field with its errors. Each row is checked as a scalar's is."""
        table = without_summary(read_table(source, ["units"]).spelt_as(along), of_runs=False)
        cells = pd.MultiIndex.from_arrays([table.column(dim) for dim in along])
        labels = [",".join(f"{dim}={label}" for dim, label in zip(along, cell, strict=True)) for cell in cells]
        if blank := [dim for dim in along if table.column(dim).isna().any()]:
            raise DataError(f"A row of {table.label} has no {blank[0]}. Fill it in, or remove the row.")
        # Other columns, such as a plant type's name, only describe the cell.
        kept = [name for name in table.names if name.casefold() in (*_NUMBERS, "units") or is_uncertainty(name)]
        frame = table.frame[kept].assign(name=[f"{output}[{label}]" for label in labels])
        rows = cls._from_table(replace(table, frame=frame))
        if len(units := set(rows.units) - {""}) > 1:
            raise DataError(f"The cells of {output} in {table.label} have different units: {listing(sorted(units))}.")
        columns = {output: rows.value, f"{output}_sd": rows.sd, f"{output}_discrepancy": rows.discrepancy}
        index = cells[frame["name"].isin(rows.names).to_numpy()]
        dataset = pd.DataFrame(columns, index if len(along) > 1 else index.get_level_values(0)).to_xarray()
        dataset[output].attrs = {"units": units.pop()} if units else {}
        return dataset

    @classmethod
    def _from_table(cls, table: Table) -> "Observations":
        table, advice = _with_sd(table)
        table = table.with_columns(("name", "units", *_NUMBERS))
        if not ({"value", "sd"} <= set(table.names) or {"lower", "upper"} <= set(table.names)):
            raise DataError(
                f"Observations need columns name, value and sd, or name, lower and upper, but {table.label} has "
                f"{listing(table.names)}. {advice}".strip()
            )
        if advice:
            warn(advice)
        names = np.array(table.row_names("name"), dtype=object)
        refuse_repeats(names, "Observed outputs")
        given = np.array(
            [table.numbers(key) if key in table.names else np.full(len(names), np.nan) for key in _NUMBERS]
        )
        fill = fills_in_rows(given.T).T
        value, sd, discrepancy, lower, upper = np.where(fill, np.nan, given)

        def refuse(rows: np.ndarray, fault: str) -> None:
            if rows.any():
                raise DataError(f"In {table.label}, the observation of {listing(names[rows])} {fault}.")

        limited = ~np.isnan(lower) & ~np.isnan(upper)
        one_sided, cure = np.isnan(lower) != np.isnan(upper), "(write inf or -inf for an open end)"
        refuse(one_sided & fill[3:].any(axis=0), f"has a fill value for a limit {cure}")
        refuse(one_sided, f"needs both limits {cure}")
        refuse(lower >= upper, "needs its lower limit below its upper limit")
        refuse(np.isinf(value) | np.isinf(sd) | np.isinf(discrepancy), "is not finite")
        refuse((value < lower) | (value > upper), "has a value outside its own limits")
        refuse(sd > upper - lower, "has an sd that is larger than the whole range of its limits")
        width = np.where(np.isinf(upper - lower), np.nan, upper - lower)
        value = np.where(np.isnan(value), lower + width / 2, value)
        sd = np.where(np.isnan(sd), width / SDS_IN_LIMITS, sd)
        discrepancy = np.where(np.isnan(discrepancy), 0.0, discrepancy)
        refuse(~np.isnan(value) & fill[2], "has a fill value for its discrepancy (write 0 if there is none)")
        refuse(~np.isnan(value) & np.isnan(sd) & fill[1], "has a fill value for its sd (write 0 if it is exact)")
        refuse(~np.isnan(value) & np.isnan(sd), "has no sd (write 0 if it is exact)")
        known = ~np.isnan(value) | limited
        refuse(known & ((sd < 0) | (discrepancy < 0)), "has a negative standard deviation")
        if not known.any():
            raise DataError(f"There is no observation with a value in {table.label}.")
        if skipped := list(names[~known]):
            warn(f"Skipped {counted(len(skipped), 'observation')} with no value: {listing(skipped)}.")
        lower = np.where(limited, lower, value - SDS_IN_LIMITS / 2 * sd)
        upper = np.where(limited, upper, value + SDS_IN_LIMITS / 2 * sd)
        units = table.text("units") if "units" in table.names else [""] * len(names)
        every = cls(list(names), value, sd, discrepancy, lower, upper, units, bool(limited[known].all()), skipped)
        return every.select(set(names[known]))

    @property
    def variance(self) -> Floats:
        """The part of the implausibility's variance that is not the emulator's."""
        return self.sd**2 + self.discrepancy**2

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"name": self.names, **{key: getattr(self, key) for key in (*_NUMBERS, "units")}})

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)


def as_observations(observations: Observations | Observed) -> Observations:
    """Accept `Observations`, or what `Observations.read` would."""
    return observations if isinstance(observations, Observations) else Observations.read(observations)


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


def _read_variables(
    dataset: xr.Dataset,
    label: str,
    sds: Mapping[str, Error],
    discrepancies: Mapping[str, Error],
    meant: Collection[str],
) -> dict[str, ObservedField]:
    """Each variable that has an sd: given by name, or else beside it in the dataset.

    Those that are `meant` are observations, even if they are named like uncertainties.
    """
    named, structural = ({own for own in errors.values() if isinstance(own, str)} for errors in (sds, discrepancies))
    places = {name for name, array in dataset.items() if _is_one_place(array)}
    places |= {name for array in dataset.values() for name in with_places(array, dataset).coords} - {*meant}
    variables = {str(name): array.attrs for name, array in dataset.items() if name not in structural | places}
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


def _is_one_place(variable: xr.DataArray) -> bool:
    """A site's file gives its latitude and longitude as variables over dimensions of one value."""
    return variable.ndim > 0 and variable.size == 1 and (is_latitude(variable) or is_longitude(variable))


def _each_error(errors: Errors, names: list[str]) -> dict[str, Error]:
    return by_name(errors, names, "observed variable") if isinstance(errors, Mapping) else dict.fromkeys(names, errors)


def _checked(dataset: xr.Dataset, name: str, label: str, sd: Error, discrepancy: Error) -> ObservedField:
    array = decoded(with_places(dataset[name], dataset))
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


def _with_sd(table: Table) -> tuple[Table, str]:
    """With a column such as `uncertainty` or `std` renamed `sd`, and advice on any such that are taken away."""
    attributes = {name: {"units": table.units.get(name, "")} for name in table.names}
    value = next((name for name in table.names if name.casefold() == "value"), "value")
    # What has a word of another heading in it, such as `discrepancy_variance`, is a misspelling of that one.
    others = [name for name in table.names if is_uncertainty(name) and "discrepancy" not in words(name)]
    given = {value: next((name for name in others if name.casefold() == "sd"), None)}
    found = find_uncertainties({name: attributes.get(name, {}) for name in (value, *others)}, [value], given)
    unused = {name: found.unused.get(name, "gives way to sd") for name in others if name not in found.sds.values()}
    frame = table.frame.drop(columns=list(unused)).rename(columns=dict.fromkeys(found.sds.values(), "sd"))
    cure = "Call one standard deviation of the observation sd, and one of the simulator's own error discrepancy."
    return replace(table, frame=frame), found._replace(unused=unused).advice(table.label, cure)
