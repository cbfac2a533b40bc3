"""Recording the results of runs that the user has made by hand."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace as with_changes
from pathlib import Path

import numpy as np
import xarray as xr

from emulators.core.files import PathLike
from emulators.core.locks import locked
from emulators.data.categories import input_matrix
from emulators.data.io.formats import read_table
from emulators.data.io.netcdf import observed_names
from emulators.data.io.table import Source, Table, without_foot
from emulators.data.names import Names, as_list, names_in, select
from emulators.data.space import Space
from emulators.errors import DataError, EmulatorError
from emulators.history_matching.waves.ledger import Batch, Ledger, Recorded, clashes, refuse_conflicts, rows_of
from emulators.runs.outputs import NAMED, Run, RunFailed, as_dataset, as_output, read_output, without_fills
from emulators.runs.records import BY_FILES, Records


def record_runs(
    folder: PathLike | Sequence[PathLike],
    results: Source | Sequence[Source] = (),
    *,
    key: str | None = None,
    variables: Names | None = None,
    failed: Sequence[str] = (),
    replace: bool = False,
) -> Recorded:
    """Give a folder the results of runs that it proposed. If any is at fault, none is recorded.

    Args:
        folder: That of the study which raised `Waiting`, or several such folders.
        results: Tables or Datasets that name each run in `member`; or files with one run's name in their path.
            A run whose values are all missing has failed.
        key: The column that names the runs, if it is not `member`.
        variables: Which of the results' variables to keep.
        failed: Runs that will never give a result.
        replace: Let a result take the place of a different one that is already recorded.

    Returns:
        A named tuple of counts: the runs that were `new`, `unchanged` or `replaced`; and the folder's totals of those
        that are still `waiting`, and of those `without_output`.

    Raises:
        EmulatorError: The folder has proposed no runs, or runs its simulator itself.
        DataError: A result names an unknown run, has other parameters than were proposed, or conflicts with another.

    Example:
        >>> try:
        ...     em.optimise(None, {"a": (0, 1)}, budget=12, folder="search")
        ... except em.Waiting as waiting:
        ...     runs = waiting.table.eval("loss = (a - 0.3) ** 2")
        >>> recorded = em.record_runs("search", runs)
        >>> recorded.new == len(runs), recorded.waiting
        (True, 0)
    """
    paths = [folder] if isinstance(folder, str | os.PathLike) else folder
    folders = [Records(Path(path).expanduser()) for path in paths]
    if not folders:
        raise EmulatorError("Name the folder that proposed the runs.")
    if any(records.settings().get("simulator") != BY_FILES for records in folders):
        raise EmulatorError(f"{folders[0].folder} runs its simulator itself, so it takes no results from files.")
    with ExitStack() as stack:
        for records in folders:
            stack.enter_context(locked(records.folder))
        proposed = {member: (records, x) for records in folders for member, x in records.proposed().items()}
        space, members = folders[0].space(), list(proposed)
        ledger = Ledger.waiting(members, 0, np.array([x for _, x in proposed.values()]), 0)
        sources = results if isinstance(results, list | tuple) else [results]
        failed = as_list(failed)
        if not sources and not failed:
            raise DataError("There is nothing to record. Give results, or name the runs that failed.")
        rows_of(ledger, Batch("The failed runs", failed, np.full((len(failed), len(space)), np.nan), ledger.y), space)
        given = {
            member: Run(member, proposed[member][1], None, "It was reported as failed.", math.nan) for member in failed
        }
        for member, output in _results(sources, ledger, space, key, variables):
            if member not in failed:
                if member in given and (earlier := given[member].output) is not None:
                    output = _joined(member, earlier, output)
                given[member] = _as_run(member, proposed[member][1], output)
        old = {member: records.run(member, x) for member, (records, x) in proposed.items()}
        changed = [run for run in given.values() if _adds_to(old[run.member], run, failed)]
        conflicts = [run.member for run in changed if (known := old[run.member]) and not known.failure]
        if not replace:
            refuse_conflicts(conflicts)
        for run in changed:
            records = proposed[run.member][0]
            if old[run.member]:
                records.keep_copy(run.member)
            old[run.member] = records.save(run)
        waiting = sum(run is None for run in old.values())
        failures = sum(bool(run and run.failure) for run in old.values())
        return Recorded(len(changed) - len(conflicts), len(given) - len(changed), len(conflicts), waiting, failures)


def _as_run(member: str, x: np.ndarray, output: xr.Dataset) -> Run:
    try:
        return Run(member, x, as_output(output), "", math.nan)
    except RunFailed as error:
        return Run(member, x, None, str(error), math.nan)


def _adds_to(old: Run | None, new: Run, failed: Collection[str]) -> bool:
    """A blank row leaves a recorded value alone, and so do the same values with fewer digits."""
    if old is None or old.output is None or new.output is None:
        return old is None or new.output is not None or (old.output is not None and new.member in failed)
    pairs = [(old.output[name].to_numpy(), new.output[name].to_numpy()) for name in new.output if name in old.output]
    return len(pairs) < len(new.output) or any(
        was.shape != now.shape or (clashes(was, now) | (np.isnan(was) & ~np.isnan(now))).any() for was, now in pairs
    )


def _joined(member: str, first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    try:
        return xr.merge([first, second], compat="no_conflicts", join="outer", combine_attrs="drop_conflicts")
    except ValueError as error:
        raise DataError(f"The results for {member} disagree with each other, so nothing was recorded.") from error


def _results(
    sources: Sequence[Source], ledger: Ledger, space: Space, key: str | None, variables: Names | None
) -> Iterator[tuple[str, xr.Dataset]]:
    members = set(ledger.members)
    own_files, shared = defaultdict(list), []
    for source in sources:
        if isinstance(source, str | os.PathLike) and (member := _named_in(Path(source), members)):
            own_files[member].append(Path(source).expanduser())
        else:
            shared.append(source)
    for member, paths in own_files.items():
        output = read_output(paths, variables)
        if (key or "member") in output.dims:
            shared += paths
            continue
        echoed = [name for name in space.names if name in output and output[name].size == 1]
        x = np.array([[own.number(output[own.name].item()) if own.name in echoed else np.nan for own in space]])
        rows_of(ledger, Batch(str(paths[0]), [member], x, ledger.y), space)
        yield member, output.drop_vars(echoed)
    for source in shared:
        table = read_table(source, [key or "", *NAMED], [key or ""]).spelt_as([key or ""])
        if variables is not None:  # Otherwise `A` beside a parameter `a` may be an output.
            table = table.spelt_as([*names_in(as_list(variables)), *space.names])
        yield from _of_many(without_foot(table, key or table.member_key()), ledger, space, key, variables)


def _named_in(path: Path, members: set[str]) -> str | None:
    """The one run that a path is named after. A table of several may be named after the first and the last."""
    named = members.intersection(re.findall(r"[a-z]+\d+", str(path)))
    return named.pop() if len(named) == 1 else None


def _of_many(
    table: Table, ledger: Ledger, space: Space, key: str | None, variables: Names | None
) -> Iterator[tuple[str, xr.Dataset]]:
    if not (key := key or table.member_key()):
        raise DataError(
            f"{table.label} needs a column that names each run. Call it member, or name it with key=. "
            f"A file for one run has that run's name in its path, as in {ledger.members[-1]}/output.csv."
        )
    members, absent = table.text(key), np.full(len(table.frame), np.nan)
    x = np.column_stack(
        [input_matrix(table, [name], space.categories) if name in table.names else absent for name in space.names]
    )
    rows_of(ledger, Batch(table.label, members, x, ledger.y), space)
    if table.dataset is not None:
        names = [name for name in observed_names(table.dataset) if name in (*table.names, *table.fields)]
        names = [name for name in names if name not in (key, *space.names)]
        arrays = {name: table.array(name) for name in select(variables or "*", names, "variable")}
        for row, member in enumerate(members):
            output = xr.Dataset({name: array.isel({array.dims[0]: row}, drop=True) for name, array in arrays.items()})
            yield member, without_fills(output)
        return
    values = with_changes(table, frame=table.frame.drop(columns=[key, *space.names], errors="ignore"))
    rows, places = defaultdict(list), table.rows
    for row, member in enumerate(members):
        rows[member].append(row)
    for member, at in rows.items():
        own = with_changes(values, frame=values.frame.iloc[at], taken=places[at], label=f"{table.label}, for {member},")
        own = own.take(~own.frame.duplicated().to_numpy()) if len(own.frame.drop_duplicates()) == 1 else own
        if "row" in (output := as_dataset(own, variables)).dims:
            raise DataError(f"{own.label} has more than one row. A series needs a column such as time, year or site.")
        yield member, without_fills(output)
