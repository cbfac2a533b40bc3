"""Joining several sources of runs into one table, by the names of their members."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from emulators.data.io.formats import read_table
from emulators.data.io.table import MEMBER_KEYS, ROW_NAMES, RUN_DIMENSIONS, Table
from emulators.data.names import folded, named, refuse_repeats, respellings
from emulators.data.units import units_conflict
from emulators.errors import DataError, check_count, counted, listing


def join(tables: list[Table], key: str) -> Table:
    """Tables may add columns, runs or both. A run that one of them lacks is kept, for the checks to name.

    Each table's runs are named by its `run_column`. The result's are in `key`, or if that is empty, in `member`.
    """
    if not tables:
        raise DataError("The list of sources is empty.")
    joined = pd.DataFrame()
    spelling: dict[str, str] = {}
    fields: dict[str, tuple[str, ...]] = {}
    # A column that the user names may be one of several that label runs. Another cannot then stand in for it.
    is_usual = folded(key) in ("", *MEMBER_KEYS, *RUN_DIMENSIONS, *(folded(table.dim or "") for table in tables))
    is_known = any(key in table.names for table in tables)
    for table in tables:
        if key and not (is_known and (is_usual or table.dim)):
            table.column(key)
        own = run_column(table, key)
        if not len(table.frame):
            raise DataError(f"{table.label} has no rows.")
        if own is None or (own == table.counter and (own != key or own != ROW_NAMES)):
            raise DataError(
                f"{table.label} has no column that names each run, and row positions could pair the wrong runs. "
                "Add one, and give its name as key= unless it is member, run or id."
                + (" If its runs are in the design's order, give first_run=0." if table.dim else "")
            )
        labels = table.text(own)
        keys = run_keys(table, key)
        refuse_repeats(keys, f"The values of {own!r} in {table.label}")
        spelling = dict(zip(keys, labels, strict=True)) | spelling
        frame = table.frame.drop(columns=[own, ROW_NAMES, table.counter], errors="ignore").set_axis(keys)
        new_fields = frame.columns.empty and not table.fields.keys() <= fields.keys()
        joined = frame if table is tables[0] else _merged(joined, frame, table.label, new_fields)
        fields |= table.fields
    return Table(
        joined.assign(**{key or "member": joined.index.map(spelling)}),
        " + ".join(table.label for table in tables),
        units=_units(tables),
        fields=fields,
        decimal_comma=any(table.decimal_comma for table in tables),
        cut_short={place: name for table in tables for place, name in table.cut_short.items()},
    )


def run_column(table: Table, key: str) -> str | None:
    """The column that names a table's runs: `key`, one with a usual name, or the coordinate of a file's runs."""
    if key in table.names:
        return key
    usual = table.member_key()
    return (usual != table.counter and usual) or table.dim or named(table.names, RUN_DIMENSIONS) or usual


def run_keys(table: Table, key: str) -> list[str]:
    """One program writes run 7 as 007, another as 7.0."""
    return [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", label) for label in table.text(run_column(table, key) or key)]


def spelt_alike(tables: Sequence[Table], names: Sequence[str], key: str) -> list[Table]:
    """Each table with these names for headings that differ only in case.

    A heading stays if another table gives the same runs a column of the exact name: it is then another variable.
    """

    def runs(table: Table) -> set[str]:
        return set(run_keys(table, key)) if run_column(table, key) else set()

    def is_given(name: str, table: Table) -> bool:
        return any(name in (*other.names, *other.fields) and runs(other) & runs(table) for other in tables)

    tables = [table.spelt_as([key]) for table in tables]
    found = []
    for table in tables:
        own = {*table.names, *table.fields}
        exact, new = own.intersection(names), respellings(own, names).values()
        found.append(table.spelt_as([*exact, *(name for name in new if not is_given(name, table))]))
    return found


def with_series(tables: Sequence[Table], outputs: Sequence[str], key: str) -> list[Table]:
    """The tables, with each bare matrix as one output over `year`.

    Its rows have no names, so they are the runs of the design, in order.
    """
    matrices = [table for table in tables if table.over_years]
    if not matrices:
        return list(tables)
    others = [table for table in tables if not table.over_years]
    if not others:
        raise DataError(
            f"{matrices[0].label} has years in place of column names. If each row is a run's series, list the "
            "design beside it. If not, add a row of column names."
        )
    others = _with_members(others, key)
    present = {name for table in others for name in (*table.names, *table.fields)}
    lacking = [name for name in dict.fromkeys(outputs) if name not in present and not re.search(r"^!|[*?:]", name)]
    names = [_output_name(matrix, lacking, len(matrices) == 1) for matrix in matrices]
    return [*others, *(_series(matrix, name, others, key) for matrix, name in zip(matrices, names, strict=True))]


def _output_name(matrix: Table, lacking: Sequence[str], alone: bool) -> str:
    """The output that its file is named for; or the only one that is wanted; or else the file's own name."""
    stem = Path(matrix.label.removesuffix(".gz")).stem
    within = [name for name in lacking if re.search(rf"(?i)(?<![^\W_]){re.escape(name)}(?![^\W_])", stem)]
    if distinct := [name for name in within if not any(name != other and name in other for other in within)]:
        if len(distinct) > 1:
            raise DataError(f"By its name, {matrix.label} could hold any of {listing(distinct)}. Rename it.")
        return distinct[0]
    return lacking[0] if alone and len(lacking) == 1 else stem


def _series(matrix: Table, name: str, others: Sequence[Table], key: str) -> Table:
    matrix.refuse_short_lines()
    if ROW_NAMES in matrix.names and not matrix.counter:
        members = matrix.row_names(ROW_NAMES)
    else:
        members = _paired(matrix.label, len(matrix.frame), "below its years", others, key)
    years = [heading for heading in matrix.names if heading != ROW_NAMES]
    if odd := [heading for heading in years if not heading.isdigit()]:
        raise DataError(f"The {odd[0]} of {matrix.label} has values, but no year above them.")
    coords = {"member": members, "year": np.array(years, dtype=int)}
    series = xr.Dataset({name: (("member", "year"), matrix.matrix(years))}, coords)
    return replace(read_table(series), label=matrix.label)


def in_design_order(tables: Sequence[Table], first_run: int, key: str) -> list[Table]:
    """The tables, with the design's members as the runs of each dataset that names none, from position `first_run`."""
    first = check_count("first_run", first_run, 0)
    nameless = [table for table in tables if table.dim and run_column(table, key) == table.counter]
    if not nameless:
        raise DataError("first_run is for a NetCDF file whose runs have no names, and there is none. Leave it out.")
    others = _with_members([table for table in tables if all(table is not own for own in nameless)], key)
    found = list(others)
    for table in nameless:
        assert table.dataset is not None
        members = _paired(table.label, max(len(table.frame) - first, 0), f"from position {first}", others, key)
        dataset = table.dataset.isel({table.dim: slice(first, None)}).assign_coords({table.dim: members})
        dataset.set_close(table.dataset.close)
        found.append(replace(read_table(dataset, along=[str(table.dim)]), label=table.label, on_disk=table.on_disk))
    return found


def _with_members(others: list[Table], key: str) -> list[Table]:
    """A lone design whose runs have no names is given a column `member` that counts from 0."""
    if len(others) == 1 and not key and run_column(design := others[0], "") in (None, design.counter):
        frame = design.frame.drop(columns=design.counter or []).assign(member=range(len(design.frame)))
        return [replace(design, frame=frame, counter=None)]
    return others


def _paired(label: str, rows: int, where: str, others: Sequence[Table], key: str) -> list[str]:
    """The names of a source's nameless rows, which are the runs of the design beside it, in order."""
    orders = {tuple(run_keys(table, key)): table for table in others if run_column(table, key)}
    if len(orders) != 1:
        raise DataError(
            f"The rows of {label} have no names, and {listing(table.label for table in others)} do not "
            "give one order of runs to pair them with. List one design beside it."
        )
    ((members, design),) = orders.items()
    if len(members) != rows:
        raise DataError(
            f"{label} has {counted(rows, 'row')} {where}, and {design.label} has "
            f"{counted(len(members), 'run')}, so they cannot be paired. Write nan for a run that failed."
        )
    return list(members)


def _units(tables: Sequence[Table]) -> dict[str, str]:
    found: dict[str, tuple[str, str]] = {}
    for table in tables:
        own = [name for name in (*table.names, *table.fields) if table.units.get(name) and name != table.dim]
        for name in own:
            units, label = found.setdefault(name, (table.units[name], table.label))
            if units_conflict(units, table.units[name]):
                raise DataError(
                    f"{name!r} is in {units!r} in {label}, but in {table.units[name]!r} in {table.label}. Convert it."
                )
    return {name: units for name, (units, _) in found.items()}


def _merged(earlier: pd.DataFrame, frame: pd.DataFrame, label: str, new_fields: bool) -> pd.DataFrame:
    runs, shared = earlier.index.intersection(frame.index), earlier.columns.intersection(frame.columns)
    if runs.empty and (len(shared) < len(frame.columns) or new_fields):
        raise DataError(
            f"{label} and the files before it have no member in common: it has {listing(frame.index, 2)}, "
            f"and they have {listing(earlier.index, 2)}."
        )
    known, other = earlier.loc[runs, shared], frame.loc[runs, shared]
    if len(differ := shared[(known.ne(other) & known.notna() & other.notna()).any()]):
        raise DataError(f"{label} and an earlier file give different values of {listing(differ)} for the same member.")
    index, columns = earlier.index.union(frame.index, sort=False), earlier.columns.union(frame.columns, sort=False)
    return earlier.combine_first(frame).reindex(index=index, columns=columns)
