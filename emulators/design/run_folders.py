"""One folder for each run of a design, made from the user's own files. No folder that exists is ever changed."""

import filecmp
import os
import re
import shutil
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from emulators.core.files import PathLike, Paths, reporting
from emulators.core.types import Floats
from emulators.data.categories import positions_of
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source, Table, is_number, without_summary
from emulators.data.names import Names, as_list, refuse_repeats
from emulators.data.space import MULTIPLIERS, Parameter, SpaceLike, as_space, warn_of_breaches
from emulators.design.placement import CODEC, Placement, is_plain
from emulators.design.run_sources import RangesLike, RunSettings
from emulators.design.templates import RunValues, filled
from emulators.errors import DataError, EmulatorError, counted, listing, warn

_UNFINISHED = ".unfinished-run-"
_NOT_A_WORD = re.compile(r"(?i)|na|n/a|#n/a|<na>|\.?(true|false)\.?")


def write_runs(
    table: Source,
    folder: PathLike,
    template: Paths = None,
    namelist: Paths = None,
    *,
    netcdf: Paths = None,
    json: Paths = None,
    ranges: RangesLike | None = None,
    space: SpaceLike | None = None,
    multipliers: Names | None = None,
    append: Names | None = None,
    leave_out: Names | None = None,
    ignore: Names | None = None,
) -> list[Path]:
    """Write a run folder, `folder/MEMBER/`, for each row of `table`. A repeat adds only those missing.

    Args:
        table: A column for each parameter, and the runs' names in `member`. With none they are run0001 and so on.
        folder: Where to write them.
        template: Files or folders to copy, with each `{{ parameter }}` and `{{ member }}` filled in.
        namelist: Fortran namelists, folders with *.nml files, `user_nl_clm` or `rose-app.conf`, in which each
            parameter's value is changed. `a[pft=2]` is `a(2)`. An array listed without subscripts starts at 1.
        netcdf: Base parameter files to copy, in which a parameter is a variable, such as `fff`, or some of its
            elements, such as `slatop[pft=3]`. The label is a name or a coordinate's value, or else counts from 0
            (along the dimensions of FATES, from 1).
        json: The same for FATES's JSON parameter file.
        ranges: What 0 and 1 mean, if the table holds coordinates on [0, 1]: a `Ranges`, the path of its table, or a
            dict of the arguments of `Ranges.read`.
        space: Says which columns are parameters, and which are multipliers, switches or categories. A DataFrame that
            `make_design` or `next_wave` made remembers its multipliers.
        multipliers: Names or patterns of further parameters that scale the files' values.
        append: Parameters to add to `user_nl_clm`. Where there is no parameter file, it takes all that it lacks.
        leave_out: Parameters to write nowhere.
        ignore: Patterns of placeholders to leave for another program.

    Returns:
        Each run's folder, in the table's order.

    Raises:
        DataError: The table is at fault, a file is missing, the files have no place for a parameter, a
            variable's type cannot hold its value, or only the program's declarations could say which of a namelist's
            values it is. Nothing is written then.
        EmulatorError: A run's folder exists with other settings, or cannot be written.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("soil.cfg").write_text("depth = {{ depth }}")
        >>> folders = em.write_runs(pd.DataFrame({"depth": [0.5, 2.5]}), "runs", template="soil.cfg")
        >>> folders[1].name, (folders[1] / "soil.cfg").read_text()
        ('run0002', 'depth = 2.5')
    """
    files = RunSettings(
        template=template,
        namelist=namelist,
        netcdf=netcdf,
        json=json,
        ranges=ranges,
        multipliers=multipliers,
        append=append,
        leave_out=leave_out,
        ignore=ignore,
    )
    return RunFolders.plan(table, folder, files, space).write()


def _factors(table: Source) -> list[str]:
    """The multipliers that a design remembers, unless its columns have since been turned into values."""
    if not isinstance(table, pd.DataFrame):
        return []
    return [
        name
        for name, ends in table.attrs.get(MULTIPLIERS, {}).items()
        if name in table and table[name].between(*ends).all()
    ]


def member_names(count: int, prefix: str = "run", first: int = 1) -> list[str]:
    """run0001, run0002 and so on."""
    return [f"{prefix}{number:04d}" for number in range(first, first + count)]


@dataclass(frozen=True)
class RunFolders:
    """Runs that have been checked against the user's files, and against the folders that are there."""

    folder: Path
    runs: list[RunValues]
    places: Placement

    @classmethod
    def plan(
        cls,
        table: Source,
        folder: PathLike,
        files: RunSettings,
        space: SpaceLike | None,
        elsewhere: Collection[str] = (),
        compare: bool = True,
    ) -> "RunFolders":
        """Raise whatever is wrong, and write nothing.

        Parameters that are given `elsewhere` need no place in the files. Unless `compare`, the run folders that exist
        are not looked at.
        """
        folder = Path(folder).expanduser()
        space = None if space is None else as_space(space)
        runs = read_runs(table, space)
        if space is None and (factors := _factors(table)):
            files = replace(files, multipliers=[*as_list(files.multipliers), *factors])
        if compare and space is not None and space.constraints:
            tied = space.select(name for name in space.names if name not in space.categories)
            warn_of_breaches(tied, np.array([[run[name] for name in tied.names] for run in runs], dtype=float), "run")
        with reporting("read"):
            plan = cls(folder, runs, Placement.of(files, runs[0], space, folder, elsewhere))
            for run in runs:
                plan._contents(run)
            if compare:
                plan._compare()
        return plan

    def missing(self) -> list[RunValues]:
        return [run for run in self.runs if not _holds_anything(self.folder / run["member"])]

    def write(self) -> list[Path]:
        """Each folder is built under a hidden name, and renamed once it is whole."""
        with reporting("write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            for stale in list(self.folder.glob(f"{_UNFINISHED}*")):
                # Moved first, so that a command still at work in it fails instead of publishing part of a run.
                with suppress(OSError):
                    shutil.rmtree(stale.rename(self._scratch()))
            for run in self.missing():
                scratch = self._scratch()
                try:
                    self.build(run, scratch)
                    scratch.rename(self.folder / run["member"])
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
        return [self.folder / run["member"] for run in self.runs]

    def _scratch(self) -> Path:
        return self.folder / f"{_UNFINISHED}{uuid.uuid4().hex}"

    def _contents(self, run: RunValues) -> tuple[dict[Path, bytes], dict[Path, dict[str, Floats]]]:
        """The bytes of each text that differs from run to run, and the changed variables of each parameter file."""
        run = self.places.physical(run)
        texts = {name: filled(*text, run).encode(*CODEC) for name, text in self.places.texts.items()}
        edits = self.places.edits
        return texts, {name: {edit.variable.name: edit.values(run) for edit in edits[name]} for name in edits}

    def build(self, run: RunValues, folder: Path) -> None:
        texts, arrays = self._contents(run)
        sources = self.places.sources.paths
        folder.mkdir()
        for name, source in sources.items():
            if name in arrays:
                self.places.bases[name].write(folder / name, arrays[name])
            elif name in texts:
                (folder / name).write_bytes(texts[name])
                shutil.copymode(source, folder / name)
            elif source.is_symlink():
                inside = Path(os.path.normpath(name.parent / source.readlink())) in sources
                (folder / name).symlink_to(source.readlink() if inside else source.resolve())
            elif source.is_dir():
                (folder / name).mkdir()
            else:
                shutil.copy(source, folder / name)

    def _compare(self) -> None:
        places = self.places
        own_to_each = {*places.texts, *places.bases}
        copies = {
            name: path for name, path in places.sources.paths.items() if name not in own_to_each and is_plain(path)
        }
        other, changed = [], []
        for run in self.runs:
            own = self.folder / run["member"]
            if _holds_anything(own):
                texts, arrays = self._contents(run)
                other += [
                    own / name
                    for name in (*texts, *arrays)
                    if not (own / name).is_file()
                    or (name in texts and (own / name).read_bytes() != texts[name])
                    or (name in arrays and not places.bases[name].matches(own / name, arrays[name]))
                ][:1]
                changed += [
                    own / name
                    for name, source in copies.items()
                    if not ((own / name).is_file() and filecmp.cmp(source, own / name))
                ]
        if other:
            raise EmulatorError(
                f"{self.folder} already has {counted(len(other), 'run folder')} with other settings than these: see "
                f"{listing(other, 2)}. They may hold results, so nothing was written. Choose another folder."
            )
        if changed:
            warn(f"These differ from the template, and were left as they are: {listing(changed, 3)}.")


def read_runs(source: Source, space: SpaceLike | None = None) -> list[RunValues]:
    """Each row's member and parameters, with switches rounded."""
    space = None if space is None else as_space(space)
    table = without_summary(read_table(source).spelt_as(space.names if space else []))
    key = table.member_key()
    names = space.names if space else [name for name in table.names if name not in (key, table.counter)]
    if "member" in names:
        raise DataError("A parameter cannot be called 'member', which names the runs.")
    table.refuse_short_lines()
    if not (len(table.frame) and names):
        raise DataError(f"There are no runs in {table.label}.")
    members = table.row_names(key) if key and key not in (table.counter, *names) else member_names(len(table.frame))
    if odd := [repr(member) for member in members if not re.fullmatch(r"\w([\w.+ -]{0,200}\w)?", member)]:
        raise DataError(f"A member names its folder, so it takes letters, digits, _ and -; not {listing(odd, 3)}.")
    refuse_repeats((member.casefold() for member in members), "Members")
    columns = {name: _values(table, name, space[name] if space else None, members) for name in names}
    return [dict(zip(("member", *names), row, strict=True)) for row in zip(members, *columns.values(), strict=True)]


def run_values(parameter: Parameter, numbers: Floats) -> list[float | str]:
    """As a run's files take them: switches rounded, and a category's word in place of its position."""
    shown = parameter.shown(numbers.round() if parameter.scale == "switch" else numbers)
    return [value if isinstance(value, str) else float(value) for value in shown]


def _values(table: Table, name: str, parameter: Parameter | None, members: list[str]) -> list[float | str]:
    """With no parameter to say so, a column holds words only if nothing in it reads as a number."""
    is_text = not (parameter or pd.api.types.is_numeric_dtype(table.column(name)))
    if is_text and not any(is_number(cell) or _NOT_A_WORD.fullmatch(cell) for cell in table.text(name)):
        return [*table.text(name)]
    if parameter and parameter.categories:
        numbers = positions_of(name, parameter.categories, table.text(name))
    else:
        numbers = table.numbers(name)
    for row in np.flatnonzero(~np.isfinite(numbers))[:1]:
        raise DataError(f"Member {members[row]} has no finite value of {name} in {table.label}.")
    return run_values(parameter, numbers) if parameter else numbers.tolist()


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)
