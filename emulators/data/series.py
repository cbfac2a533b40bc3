"""Observed series for a simulator: a table with a column for each stream, or one such table for each site."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.checks import fills_as_nan
from emulators.data.names import Names, by_name, refuse_repeats, select
from emulators.data.observed_fields import observed_names
from emulators.data.row_times import TIMES, read_times
from emulators.data.sources import read_table
from emulators.data.table import Floats, Source, Table, tidy
from emulators.data.uncertainties import (
    SD_CURE,
    Variables,
    check_units,
    find_uncertainties,
    owners,
    with_known_sd,
)
from emulators.errors import DataError, check_number, listing, unknown, warn

SeriesSource: TypeAlias = Source | Mapping[str, Source]
Sd: TypeAlias = float | str | Mapping[str, float | str] | None
"""A number or the name of a column; or these by the name of the stream."""

SPLITS = {"train": False, "validation": True, "test": True}
"""Whether the rows of each are held out."""
_KEYS = ("site", "split", *TIMES)


class ObservedSeries(NamedTuple):
    table: xr.Dataset
    """Over `row`, observed or not, with the coordinate `site`, and `time` if the rows have one."""
    steps: np.ndarray
    """Each row's place in the regular series of its site."""
    values: pd.DataFrame
    """The observed values, stream by stream: stream, row, observed, sd, discrepancy and held_out."""
    units: dict[str, str]
    """Of the streams that are fitted, in their order."""


def read_series(source: SeriesSource, outputs: Sequence[str], chosen: Names | None, sd: Sd) -> ObservedSeries:
    """Read the observations of a simulator's streams. Several sites' rows follow one another in the mapping's order.

    Args:
        source: A table, or one for each site by name.
        outputs: The streams that the simulator gives.
        chosen: Those to fit. By default, all that are observed.
        sd: The streams' errors, in place of those that the tables hold.
    """
    opened = [(site, _opened(own, outputs)) for site, own in _by_site(source)]
    tables = [table for _, table in opened]
    label = listing(dict.fromkeys(table.label for table in tables), 3)
    names = _fitted_streams(tables, outputs, chosen, label)
    sds = by_name(sd if isinstance(sd, Mapping | None) else {"*": sd}, names, "stream")
    frames, sites, stamps, steps, start = [], [], [], [], 0
    for site, table in opened:
        frame = _values(table, names, outputs, sds, warn_of_others=chosen is None)
        observed = np.isin(np.arange(len(table.frame)), frame["row"])
        sites.append(_sites(table, site))
        times, own_steps = read_times(table, observed), np.zeros(len(observed), dtype=np.int64)
        for rows in pd.Series(sites[-1]).groupby(sites[-1]).indices.values():
            own_steps[rows] = times.steps(rows)
        frames.append(frame.assign(held_out=_held_out(table, frame["row"].to_numpy()), row=frame["row"] + start))
        stamps += [] if times.stamps is None else [times.stamps]
        steps.append(own_steps)
        start += len(observed)

    distinct = [name for own in sites for name in sorted(set(own))]
    refuse_repeats((name.casefold() for name in distinct), f"Whatever their case, the sites of {label}")
    values = pd.concat(frames).sort_values(["stream", "row"], ignore_index=True)
    if idle := [repr(name) for i, name in enumerate(names) if i not in values["stream"][~values["held_out"]].array]:
        raise DataError(f"{label} has no value to fit for the stream {listing(idle)}.")
    coords = {"site": ("row", np.concatenate(sites))}
    if len(stamps) == len(tables) and len({own.dtype.kind for own in stamps}) == 1:
        coords["time"] = "row", np.concatenate(stamps)
    return ObservedSeries(xr.Dataset(coords=coords), np.concatenate(steps), values, _units(tables, names))


def _by_site(source: SeriesSource) -> list[tuple[str | None, Source]]:
    """A mapping may also be a table's columns, whose values are no tables themselves."""
    if isinstance(source, list | tuple):
        raise DataError("A simulator takes one table, or one for each site by name, as in {north:north.nc}.")
    entries = list(source.items()) if isinstance(source, Mapping) and not isinstance(source, xr.Dataset) else []
    if entries and all(isinstance(own, str | os.PathLike | pd.DataFrame | Mapping) for _, own in entries):
        return [(tidy(site), own) for site, own in entries]
    return [(None, source)]


def _opened(source: Source, outputs: Sequence[str]) -> Table:
    """`GPP` and `Site` serve for `gpp` and `site`."""
    table = read_table(source, ("site", "split"), (*outputs, "time", "Time", "TIME", "date"))
    wanted = [f"{name}{end}" for name in outputs for end in ("", "_sd", "_discrepancy")]
    usual = {name.casefold(): name for name in (*_KEYS, *wanted)}
    renamed = {name: name if name in wanted else usual.get(name.casefold(), name) for name in table.names}
    refuse_repeats(renamed.values(), f"The columns of {table.label}")
    if gridded := [name for name in outputs if name in table.fields]:
        raise DataError(
            f"{gridded[0]!r} in {table.label} has dimensions ({listing(table.fields[gridded[0]])}), but a simulator's "
            "stream is one series. Select one place, or give each site's Dataset by name."
        )
    units = {renamed.get(name, name): unit for name, unit in table.units.items()}
    return replace(table, frame=table.frame.rename(columns=renamed), units=units)


def _fitted_streams(tables: list[Table], outputs: Sequence[str], chosen: Names | None, label: str) -> list[str]:
    observed = [name for name in outputs if any(name in table.names for table in tables)]
    names = observed if chosen is None else select(chosen, outputs, "stream")
    for table in tables:
        if not set(names) & set(table.names):
            raise DataError(
                f"{table.label} has no column for any of the simulator's streams: {listing(names or outputs)}. "
                f"It has {listing(table.names)}."
            )
        if lacking := [name for name in names if name in observed and name not in table.names]:
            warn(f"{table.label} has no column for {listing(lacking)}, which is fitted only at the other sites.")
    if absent := [name for name in names if name not in observed]:
        raise DataError(f"{label}: {unknown('column', absent[0], tables[0].names)}")
    if chosen is None and (absent := [name for name in outputs if name not in names]):
        strays = dict.fromkeys(name for table in tables for name in _strays(table, absent))
        rest = f", so {listing(strays)} goes unused" if strays else ""
        warn(f"{label} has no column for {listing(absent)}, which is not fitted{rest}. If so meant, give streams.")
    return names


def _variables(table: Table) -> Variables:
    """The columns that may be measurements or their errors, with their attributes."""
    stored = {} if table.dataset is None else table.dataset.variables
    attributes = {tidy(name).casefold(): variable.attrs for name, variable in stored.items()}
    names = [name for name in (*table.names, *table.fields) if name not in (*_KEYS, table.counter)]
    return {name: attributes.get(name.casefold(), {}) for name in names}


def _strays(table: Table, outputs: Sequence[str]) -> list[str]:
    """The uncertainties of those outputs that the table lacks."""
    absent: Variables = {name: {} for name in outputs if name not in table.names}
    return [name for name, of in owners({**_variables(table), **absent}, outputs).items() if absent.keys() & set(of)]


def _values(
    table: Table, names: list[str], outputs: Sequence[str], sds: Mapping[str, float | str], warn_of_others: bool
) -> pd.DataFrame:
    variables = _variables(table)
    present = [name for name in names if name in table.names]
    # An output that is not fitted is no uncertainty, whatever it is called.
    odd = {name for name in outputs if name not in present and not name.endswith("_sd")} & set(owners(variables))
    passed_over = {*odd, *_strays(table, outputs)}
    variables = {name: attrs for name, attrs in variables.items() if name not in passed_over}
    uncertainties = find_uncertainties(variables, present, sds)
    if advice := uncertainties.advice(table.label, SD_CURE):
        warn(advice)
    spelt = {*outputs, *sds.values(), *(f"{name}_discrepancy" for name in table.names)}
    if misspelt := [name for name in variables if "discrep" in name.casefold() and name not in spelt]:
        warn(f"Ignored {listing(misspelt)} in {table.label}. Name a discrepancy as in {present[0]}_discrepancy.")
    if warn_of_others:
        # A text table's other columns are as often the simulator's drivers, unless they have uncertainties.
        belonging = owners(variables, present)
        measured = {name for of in belonging.values() for name in of}
        measured |= set() if table.dataset is None else set(observed_names(table.dataset)) - set(belonging)
        used = (*outputs, *uncertainties.sds.values())
        if others := [name for name in variables if name in measured and name not in used]:
            warn(
                f"Left out {listing(others)} in {table.label}, which the simulator does not give. "
                "If so meant, give streams."
            )
    return pd.concat(
        _stream(table, name, uncertainties.sds.get(name, sds.get(name)), variables).assign(stream=names.index(name))
        for name in present
    )


def _stream(table: Table, name: str, sd: float | str | None, variables: Variables) -> pd.DataFrame:
    observed = fills_as_nan(table.numbers(name))
    if np.isinf(observed).any():
        raise DataError(f"Column {name!r} of {table.label} is not finite.")

    def error(column: str) -> Floats:
        check_units(variables[name], variables.get(column, {}), f"{column!r} of {table.label}")
        return fills_as_nan(table.numbers(column))

    columns = {"discrepancy": f"{name}_discrepancy"} if f"{name}_discrepancy" in table.names else {}
    errors: dict[str, Floats | float] = {"sd": 0.0, "discrepancy": 0.0} | {
        key: error(at) for key, at in columns.items()
    }
    known = ~np.isnan(observed)
    if not isinstance(sd, str | None):
        check_number(f"The sd of {name!r}", sd, 0, np.finfo(float).max)
        errors["sd"] = float(sd)
    elif sd is not None and np.isnan(stated := error(sd))[known].all() and known.any():
        warn(f"Ignored {sd} in {table.label}, which is empty wherever {name!r} has a value. Fill it in, or give sd.")
    elif sd is not None:
        observed = with_known_sd(observed, stated, f"{name!r} in {table.label}")
        errors["sd"], columns["sd"] = stated, sd
    for key, column in columns.items():
        if (bad := ~np.isnan(observed) & ~(np.isfinite(errors[key]) & (errors[key] >= 0))).any():
            raise DataError(
                f"{column!r} of {table.label} is missing, negative or infinite in data row {bad.argmax() + 1}."
            )
    return pd.DataFrame({"row": np.arange(len(observed)), "observed": observed, **errors}).dropna(subset="observed")


def _sites(table: Table, site: str | None) -> np.ndarray:
    own = table.text("site") if "site" in table.names else [""] * len(table.frame)
    if site is not None and len(distinct := set(own) - {""}) > 1:
        raise DataError(f"{table.label} is given for the site {site!r}, but holds {listing(sorted(distinct))}.")
    return np.array(own if site is None else [site] * len(own), dtype=str)


def _held_out(table: Table, rows: np.ndarray) -> np.ndarray:
    if "split" not in table.names:
        return np.zeros(len(rows), dtype=bool)
    splits = pd.Series(table.text("split")).str.lower().iloc[rows]
    if len(others := splits[~splits.isin(list(SPLITS))]):
        raise DataError(f"{table.label}: {unknown('split', others.iloc[0], SPLITS)}")
    return splits.map(SPLITS).to_numpy(dtype=bool)


def _units(tables: list[Table], names: list[str]) -> dict[str, str]:
    found = {}
    for name in names:
        stated = {unit.replace(" ", ""): (unit, table.label) for table in tables if (unit := table.units.get(name))}
        if len(stated) > 1:
            sides = " and ".join(f"{unit!r} in {label}" for unit, label in stated.values())
            raise DataError(f"{name!r} is in {sides}. Convert it, or spell both the same way.")
        found[name] = next((unit for unit, _ in stated.values()), "")
    return found
