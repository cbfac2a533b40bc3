"""From the user's files to a checked `Ensemble`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from emulators.data.checks import check_runs
from emulators.data.conditions import rows_meeting
from emulators.data.ensemble import Ensemble, describe
from emulators.data.names import Names, by_name, refuse_repeats, select
from emulators.data.space import Space, SpaceLike, as_space
from emulators.data.table import Source, Table, read_table, tidy
from emulators.errors import DataError, counted, listing, warn


def read(
    source: Source | Sequence[Source],
    inputs: Names | None = None,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    *,
    key: str | None = None,
    where: str | None = None,
    units: Mapping[str, str] | None = None,
    keep_extremes: bool = False,
) -> Ensemble:
    """Read runs and check them. One warning lists any that were left out, and why.

    Args:
        source: A path, DataFrame or Dataset; or a list of them, joined on the member key.
        inputs: Names, patterns (`k_*`), ranges (`first:last`) or exclusions (`!name`).
            By default, the parameters of `space`.
        outputs: Likewise. Patterns pass over the inputs and the key.
        space: The parameters' ranges. By default, the range of the runs.
        key: The column or dimension that names each run. `member`, `run` and `id` are found unasked.
        where: A condition that rows must meet, such as `"wave == 0"`.
        units: Units by name or pattern, for sources that do not carry their own.
        keep_extremes: Keep finite values however far out they lie.
    """
    space = None if space is None else as_space(space)
    if inputs is None and space is not None:
        inputs = space.names
    if inputs is None or outputs is None or not len(inputs) or not len(outputs):
        raise DataError("Name the inputs (or give a space) and the outputs.")
    sources = source if isinstance(source, list | tuple) else [source]
    inputs, outputs = ([names] if isinstance(names, str) else list(map(tidy, names)) for names in (inputs, outputs))
    keys = [key] if key else []
    tables = [read_table(one, as_text=keys, along=[*keys, *inputs, *outputs]) for one in sources]
    table, key = (tables[0], key or tables[0].member_key()) if len(tables) == 1 else _join(tables, key)
    members = np.array(table.text(key) if key else list(map(str, table.frame.index)), dtype=object)

    available = [name for name in (*table.names, *table.fields) if name != key or name in inputs]
    input_names = select(inputs, available, "column")
    if both := set(input_names) & set(outputs):
        raise DataError(f"A column cannot be both an input and an output: {listing(sorted(both))}.")
    taken = set(input_names)
    output_names = [name for name in select(outputs, available, "column") if name not in taken]
    if not input_names or not output_names:
        raise DataError(f"The patterns leave no {'output' if input_names else 'input'} in {table.label}.")

    chosen = rows_meeting(table, where) if where else np.ones(len(members), dtype=bool)
    x, y = table.matrix(input_names)[chosen], table.matrix(output_names)[chosen]
    members = members[chosen]
    keep, y, findings = check_runs(list(members), input_names, output_names, x, y, keep_extremes)
    if not keep.any():
        raise DataError(" ".join([f"There is no usable run in {table.label}.", *describe(findings)]))
    all_units = table.units | by_name(units, available, "column")
    x = np.ascontiguousarray(x[keep])
    ensemble = Ensemble(
        Space.spanning(input_names, x, all_units) if space is None else _matched(space, input_names, x),
        output_names,
        list(members[keep]),
        x,
        np.ascontiguousarray(y[keep]),
        {name: all_units[name] for name in output_names if name in all_units},
        findings,
        int((~chosen).sum()),
    )
    if findings:
        warn("\n".join(describe(findings)))
    return ensemble


def _join(tables: list[Table], key: str | None) -> tuple[Table, str]:
    """Match rows by key, never by position. A run that one table lacks is kept, for the checks to name."""
    if not tables:
        raise DataError("The list of sources is empty.")
    frames = []
    spelling: dict[str, str] = {}
    for table in tables:
        own = key or table.member_key()
        if own is None:
            raise DataError(
                f"{table.label} has no member column to join on. Name the column that identifies each run with key=."
            )
        labels = table.text(own)
        # One program writes run 7 as 007, another as 7.0.
        keys = [re.sub(r"^0*(\d+)(\.0*)?$", r"\1", label) for label in labels]
        refuse_repeats(keys, f"The values of {own!r} in {table.label}")
        spelling = dict(zip(keys, labels, strict=True)) | spelling
        frames.append(table.frame.drop(columns=own).set_axis(keys))
    joined = frames[0]
    for table, frame in zip(tables[1:], frames[1:], strict=True):
        common = joined.index.intersection(frame.index)
        if common.empty:
            raise DataError(
                f"{tables[0].label} and {table.label} have no member in common: one has "
                f"{listing(joined.index, 2)}, the other {listing(frame.index, 2)}."
            )
        shared = joined.columns.intersection(frame.columns)
        if differ := [name for name in shared if not joined.loc[common, name].equals(frame.loc[common, name])]:
            raise DataError(f"{table.label} and an earlier file give different values of {listing(differ)}.")
        joined = pd.concat([joined, frame.drop(columns=shared)], axis=1, sort=False)
    key = key or "member"
    return replace(
        tables[0],
        frame=joined.assign(**{key: joined.index.map(spelling)}),
        label=" + ".join(table.label for table in tables),
        units={name: unit for table in tables for name, unit in table.units.items()},
        fields={name: dims for table in tables for name, dims in table.fields.items()},
    ), key


def _matched(space: Space, names: list[str], x: np.ndarray) -> Space:
    """The parameters that are inputs, checked against the runs."""
    space = space.select(names)
    for parameter, column in zip(space, x.T, strict=True):
        if parameter.scale == "log" and (column <= 0).any():
            raise DataError(f"Parameter {parameter.name!r} has a log scale, but a run sets it to {column.min():g}.")
    slack = 0.01 * (space.upper - space.lower)
    outside = (x < space.lower - slack) | (x > space.upper + slack)
    if outside.any():
        warn(
            f"Kept {counted(int(outside.any(axis=1).sum()), 'run')} outside the bounds given for "
            f"{listing(np.array(names)[outside.any(axis=0)])}. Check that both use the same units."
        )
    return space
