"""Putting several tables together by their member key, never by position."""

import re

import pandas as pd

from emulators.data.names import refuse_repeats
from emulators.data.table import Table
from emulators.data.text import ROW_NAMES
from emulators.errors import DataError, listing


def join(tables: list[Table], key: str) -> Table:
    """Tables may add columns, runs or both. A run that one of them lacks is kept, for the checks to name.

    With an empty `key`, each table's usual member column serves, and the result's is `member`.
    """
    if not tables:
        raise DataError("The list of sources is empty.")
    joined = pd.DataFrame()
    spelling: dict[str, str] = {}
    fields: dict[str, tuple[str, ...]] = {}
    for table in tables:
        own = key or table.member_key()
        if not len(table.frame):
            raise DataError(f"{table.label} has no rows.")
        if own is None or (own == table.counter and (not key or own != ROW_NAMES)):
            raise DataError(
                f"{table.label} has no column that names each run, and row positions could pair the wrong runs. "
                "Add one, and give its name as key= unless it is member, run or id."
            )
        labels = table.text(own)
        keys = run_keys(table, key)
        refuse_repeats(keys, f"The values of {own!r} in {table.label}")
        spelling = dict(zip(keys, labels, strict=True)) | spelling
        frame = table.frame.drop(columns=[own, ROW_NAMES], errors="ignore").set_axis(keys)
        new_fields = frame.columns.empty and not table.fields.keys() <= fields.keys()
        joined = frame if table is tables[0] else _merged(joined, frame, table.label, new_fields)
        fields |= table.fields
    return Table(
        joined.assign(**{key or "member": joined.index.map(spelling)}),
        " + ".join(table.label for table in tables),
        units={name: unit for table in tables for name, unit in table.units.items()},
        fields=fields,
        decimal_comma=any(table.decimal_comma for table in tables),
        cut_short={place: name for table in tables for place, name in table.cut_short.items()},
    )


def run_keys(table: Table, key: str) -> list[str]:
    """One program writes run 7 as 007, another as 7.0."""
    return [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", label) for label in table.text(key or str(table.member_key()))]


def _merged(earlier: pd.DataFrame, frame: pd.DataFrame, label: str, new_fields: bool) -> pd.DataFrame:
    runs, shared = earlier.index.intersection(frame.index), earlier.columns.intersection(frame.columns)
    if runs.empty and (len(shared) < len(frame.columns) or new_fields):
        raise DataError(
            f"{label} and the files before it have no member in common: it has {listing(frame.index, 2)}, "
            f"and they have {listing(earlier.index, 2)}."
        )
    one, other = earlier.loc[runs, shared], frame.loc[runs, shared]
    if len(differ := shared[(one.ne(other) & one.notna() & other.notna()).any()]):
        raise DataError(f"{label} and an earlier file give different values of {listing(differ)} for the same member.")
    order = {
        "index": earlier.index.union(frame.index, sort=False),
        "columns": earlier.columns.union(frame.columns, sort=False),
    }
    return earlier.combine_first(frame).reindex(**order)
