"""`emulators design`: a table of parameter sets, and a run folder for each."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from emulators.core.files import atomic
from emulators.core.locks import locked
from emulators.data.space import Parameter, Space, as_space
from emulators.design.run_folders import RunFolders, member_names, read_runs
from emulators.design.run_sources import RunSettings
from emulators.errors import DataError, EmulatorError, counted
from emulators.workflows.config import given, with_keys
from emulators.workflows.keys import Ranges, RunFolderKeys
from emulators.workflows.saving import write_csv

_FOR_NEW_DESIGNS = {"n": None, "method": "maximin", "seed": 0, "default_run": False, "prefix": "run"}


@dataclass
class DesignKeys(RunFolderKeys):
    space: Ranges | None
    n: int | None
    method: str
    seed: int
    default_run: bool
    prefix: str
    table: str | None
    out: Path


def run(keys: DesignKeys) -> None:
    files = with_keys(RunSettings, keys)()
    ranges = files.read_ranges()
    space = as_space(keys.space) if keys.space is not None else ranges.space if ranges and not keys.table else None
    table = pd.DataFrame(read_runs(_table(keys, space), space))
    path = keys.out / "design.csv"
    _refuse_another(path, table)
    folders = None
    if files.has_files:
        folders = RunFolders.plan(table, keys.out / "runs", replace(files, ranges=ranges), space)
    elif idle := given(("table", *vars(files)), keys):
        raise EmulatorError(f"{next(iter(idle))} is for run folders. Give a template, a namelist or a parameter file.")
    size = f"{counted(len(table), 'run')} of {counted(table.shape[1] - 1, 'parameter')}"
    with locked(keys.out, required=False):
        _refuse_another(path, table)  # One may have come while the run folders were planned.
        if path.exists():
            print(f"{path} already holds these {size}.")
        else:
            with atomic(path) as scratch:
                write_csv(table, scratch)
            print(f"Wrote {size} to {path}")
    if folders:
        new = len(folders.missing())
        kept = len(folders.write()) - new
        print(f"Wrote {counted(new, 'run folder')} in {folders.folder}" + (f", and kept {kept:,}." if kept else ""))


def _table(keys: DesignKeys, space: Space | None) -> pd.DataFrame | str:
    if keys.table:
        if idle := [key for key, usual in _FOR_NEW_DESIGNS.items() if getattr(keys, key) != usual]:
            raise EmulatorError(f"{idle[0]} is for a new design, and table= gives one already. Leave one of them out.")
        return keys.table
    if space is None:
        raise EmulatorError("Give the parameters' ranges, as in space=parameters.csv, or a design as table=FILE.")
    from emulators.design.space_filling import make_design

    table = make_design(space, keys.n, keys.method, keys.seed, default_run=keys.default_run)
    if table.index.name == "member":
        return table
    members = ["default"] * keys.default_run + member_names(len(table) - keys.default_run, keys.prefix)
    return table.set_axis(pd.Index(members, name="member"))


def _refuse_another(path: Path, table: pd.DataFrame) -> None:
    if path.exists() and not _holds(path, table):
        raise EmulatorError(
            f"{path} holds another design, and results may belong to it, so nothing was written. "
            "Give out= a new folder, or delete that one."
        )


def _holds(path: Path, table: pd.DataFrame) -> bool:
    """The user may since have added results as columns, sorted the rows, or saved it from a spreadsheet."""
    wanted = table.set_index("member").sort_index()
    words = list(wanted.select_dtypes(exclude="number"))
    space = Space(
        Parameter(name, np.nan, np.nan, categories=tuple(own.unique())) if name in words else Parameter(name, 0, 1)
        for name, own in wanted.items()
    )
    try:
        saved = pd.DataFrame(read_runs(path, space)).set_index("member").sort_index()
    except DataError:
        return False
    numbers = wanted.columns.drop(words)
    return saved[words].equals(wanted[words]) and np.allclose(saved[numbers], wanted[numbers], rtol=1e-8, atol=0)
