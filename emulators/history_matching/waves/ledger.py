"""The ledger of a study's runs, in `runs.nc`, and how results that come back are matched to them."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr

from emulators.core.folders import read_netcdf, write_netcdf
from emulators.core.types import Floats
from emulators.data.categories import positions_of, with_words
from emulators.data.checks import is_fill
from emulators.data.conditions import words_in
from emulators.data.io.formats import read_table
from emulators.data.io.table import Source, Table, without_summary
from emulators.data.joining import join, run_keys
from emulators.data.reading import gather_outputs, matched_space
from emulators.data.selection import rows_meeting
from emulators.data.space import Space
from emulators.data.units import units_conflict
from emulators.errors import DataError, EmulatorError, counted, listing, unknown, warn
from emulators.history_matching.waves.settings import Settings
from emulators.models.scaling import InputScaler

RUNS, VERDICTS = "runs.nc", "verdicts.nc"
_PER_RUN = ("wave", "imported", "recorded")
SAME = 1e-5
"""Values this close, relative to their size, are one value saved with fewer digits."""
SAME_INPUT = 2e-3
"""Likewise for a parameter, as a share of its range."""


@dataclass(frozen=True)
class Ledger:
    """Every run of a study, in the order of the waves. A run that is `recorded` with no outputs has failed."""

    members: np.ndarray
    wave: np.ndarray
    imported: np.ndarray
    x: Floats
    y: Floats
    recorded: np.ndarray

    @classmethod
    def waiting(cls, members: Sequence[str], wave: int, x: Floats, outputs: int, imported: bool = False) -> "Ledger":
        size = len(members)
        flags, y = np.full(size, imported), np.full((size, outputs), np.nan)
        return cls(np.array(members, dtype=object), np.full(size, wave), flags, x, y, np.zeros(size, dtype=bool))

    @classmethod
    def read(cls, folder: Path, settings: Settings) -> "Ledger":
        if not (path := folder / RUNS).exists():
            if any(folder.glob(f"wave-*/{VERDICTS}")):
                raise EmulatorError(f"{path} is missing, and it held the study's runs. Restore it from a copy.")
            return cls.waiting([], 0, np.empty((0, len(settings.space))), len(settings.recorded))
        runs = read_netcdf(path, "Restore it from a copy.")
        try:
            x, y = runs["x"].sel(input=settings.space.names), runs["y"].reindex(output=settings.recorded)
            wave, imported, recorded = (runs[name].to_numpy() for name in _PER_RUN)
        except KeyError as error:
            raise EmulatorError(f"{path} does not have the parameters of this study.") from error
        return cls(runs["member"].to_numpy().astype(object), wave, imported, x.to_numpy(), y.to_numpy(), recorded)

    def write(self, folder: Path, settings: Settings) -> None:
        runs = xr.Dataset(
            {"x": (("member", "input"), self.x), "y": (("member", "output"), self.y)},
            {"member": self.members.astype(str), "input": settings.space.names, "output": settings.recorded},
        )
        runs = runs.assign({name: ("member", getattr(self, name)) for name in _PER_RUN})
        write_netcdf(runs, folder / RUNS, atomically=True)

    @property
    def waves(self) -> int:
        return int(self.wave.max(initial=-1)) + 1

    def __add__(self, other: "Ledger") -> "Ledger":
        return Ledger(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def __getitem__(self, rows: np.ndarray) -> "Ledger":
        return Ledger(*(values[rows] for values in vars(self).values()))

    def __len__(self) -> int:
        return len(self.members)

    def positions(self, members: Sequence[str] | np.ndarray) -> np.ndarray:
        """Each member's row, or -1 for one that is not here."""
        return pd.Index(self.members, dtype=object).get_indexer(pd.Index(members, dtype=object))

    def to_frame(self, settings: Settings) -> pd.DataFrame:
        frame = pd.DataFrame(np.hstack([self.x, self.y]), columns=settings.columns)
        frame.insert(0, "member", self.members)
        return with_words(frame, settings.space.categories)


class Batch(NamedTuple):
    """The rows of one source. Columns that it lacks are NaN."""

    label: str
    members: list[str]
    x: Floats
    y: Floats


class Recorded(NamedTuple):
    """How many runs one call changed, found already there, or corrected; and the study's totals after it."""

    new: int
    unchanged: int
    replaced: int
    waiting: int
    without_output: int

    @property
    def sentence(self) -> str:
        others = {"already there": self.unchanged, "replaced": self.replaced, "still awaited": self.waiting}
        parts = [f"Recorded {counted(self.new, 'run')}", *(f"{n:,} {kind}" for kind, n in others.items() if n)]
        return f"{'; '.join(parts)}."


def read_batches(
    source: Source | Sequence[Source],
    settings: Settings,
    key: str | None,
    where: str | None,
    importing: bool,
    members: Collection[str],
) -> list[Batch]:
    """Read the results. An empty file whose path names one of the `members` is that run's, which has failed."""
    sources = source if isinstance(source, list | tuple) else [source]
    if not sources:
        raise DataError("The list of results is empty.")
    as_text = [key or "", *words_in(where or ""), *settings.space.categories]
    along = [key or "", *settings.space.names, *settings.outputs]
    tables, empty = [], []
    for given in sources:
        table = None if _is_blank(given) else without_summary(read_table(given, as_text, along).spelt_as(along))
        if table is None or (table.from_text and not len(table.frame)):
            empty.append(str(given))
        else:
            tables.append(table)
    crashed = _crashed(empty, () if importing else members, settings, alone=not tables)
    results = [table for table in tables if {*table.names, *table.fields} & {*settings.outputs, *settings.recorded}]
    parts = [(table, [table]) for table in tables]
    if importing and 0 < len(results) < len(tables):
        # A design beside its results. Members that have no result were perhaps never run.
        whole = join(tables, key or "")
        ran = [member for table in results for member in run_keys(table, key or "")]
        parts = [(whole.take(np.isin(run_keys(whole, key or ""), ran)), tables)]
    return [*(_batch(*part, settings, key, where, importing) for part in parts), *crashed]


def _is_blank(source: Source) -> bool:
    if not isinstance(source, str | os.PathLike) or not os.access(path := Path(source).expanduser(), os.R_OK):
        return False
    return path.is_file() and path.stat().st_size < 1024 and not path.read_bytes().strip()


def _crashed(paths: list[str], members: Collection[str], settings: Settings, alone: bool) -> list[Batch]:
    """A batch with no values for the runs that left these empty files."""
    named = {path: set(re.findall(r"(?<![^\W_])w\d+(?:v\d+)?-\d+", path)).intersection(members) for path in paths}
    owners = {path: found.pop() for path, found in named.items() if len(found) == 1}
    if strays := [path for path in paths if path not in owners]:
        if alone and not owners:
            raise DataError(f"{strays[0]} is empty, and its path names no proposed run. There is nothing to record.")
        warn(f"Passed over {counted(len(strays), 'empty file')} whose path names no proposed run: {listing(strays)}.")
    if not owners:
        return []
    runs = list(dict.fromkeys(owners.values()))
    warn(
        f"Found an empty file for {listing(runs, 20)}, such as {next(iter(owners))}. "
        "A run with no other results counts as failed, until values come for it."
    )
    x, y = (np.full((len(runs), len(names)), np.nan) for names in (settings.space, settings.recorded))
    return [Batch("the empty files", runs, x, y)]


def _batch(
    table: Table, sources: list[Table], settings: Settings, key: str | None, where: str | None, importing: bool
) -> Batch:
    """`table` is the `sources` joined. Fields are taken from those."""
    given_key, key = key or "", key or table.member_key()
    present = {*table.names, *table.fields}
    if not key and not importing:
        raise DataError(f"{table.label} needs a column that names each run. Call it member, or name it with key=.")
    if not present & {*settings.outputs, *settings.recorded}:
        raise DataError(f"{table.label} has none of the outputs. {unknown('column', settings.outputs[0], present)}")
    spelt = {name.casefold(): name for name in present - {*settings.columns, *settings.outputs}}
    if name := next((name for name in settings.outputs if name not in present and name.casefold() in spelt), None):
        raise DataError(
            f"The study has {name!r}, and {table.label} has {spelt[name.casefold()]!r}. Rename the column, or "
            "start again with the right name and replace=true."
        )
    table.refuse_short_lines((key, *settings.space.names))
    for name, own in settings.units.items():
        if units_conflict(given := table.units.get(name), own):
            raise DataError(f"{name!r} is in {given!r} in {table.label}, but observed in {own!r}.")
    if where:
        table = table.take(rows_meeting(table, where))
    members = table.row_names(key) if key else [f"row{label}" for label in table.frame.index]

    def column(name: str) -> Floats:
        categories = settings.space.categories.get(name)
        return positions_of(name, categories, table.column(name)) if categories else table.numbers(name)

    def matrix(names: Sequence[str], needed: bool) -> Floats:
        absent = np.full(len(members), np.nan)
        return np.column_stack([column(name) if needed or name in present else absent for name in names])

    def output(name: str) -> Floats:
        if (observed := settings.layout.fields.get(name)) is None:
            return matrix([name], False)
        if name in table.fields:
            values, fields = gather_outputs([name], sources, table, given_key, None)
            return fields[name].on(observed, values, f"{name!r} in {table.label}", "its observation")
        if name in present:
            raise DataError(
                f"{name!r} is observed over ({listing(observed.dims)}), but is one number in {table.label}."
            )
        return matrix(settings.recorded[settings.layout.slices[name]], False)

    x, y = matrix(settings.space.names, importing), np.hstack([output(name) for name in settings.outputs])
    if importing:
        matched_space(settings.space, settings.space.names, x)
    return Batch(table.label, members, x, np.where(is_fill(y), np.nan, y))


def with_imported(ledger: Ledger, batches: Sequence[Batch], wave: int, overwrite: bool) -> Ledger:
    """Add the runs that the study does not know yet to `wave`. With `overwrite`, correct imported runs' parameters."""
    for batch in batches:
        if len(lacking := np.flatnonzero(~np.isfinite(batch.x).all(axis=1))):
            names = listing(batch.members[i] for i in lacking)
            raise DataError(f"In {batch.label}, a parameter has no value for {names}. Leave such rows out with where=.")
        new = (ledger.positions(batch.members) < 0) & ~pd.Index(batch.members).duplicated()
        members = np.array(batch.members, dtype=object)[new].tolist()
        ledger += Ledger.waiting(members, wave, batch.x[new], batch.y.shape[1], imported=True)
        if overwrite:
            rows, x = ledger.positions(batch.members), ledger.x.copy()
            x[rows] = np.where(ledger.imported[rows, None], batch.x, x[rows])
            ledger = replace(ledger, x=x)
    return ledger


def merged(ledger: Ledger, batches: Sequence[Batch], settings: Settings, overwrite: bool) -> tuple[Ledger, Recorded]:
    """The ledger with these results. A value fills a gap, a gap leaves a value alone, and two values conflict."""
    given, seen = np.full_like(ledger.y, np.nan), np.zeros(len(ledger), dtype=bool)
    twice = []
    for batch in batches:
        rows = rows_of(ledger, batch, settings.space)
        for row, values in zip(rows, batch.y, strict=True):
            if (clash := clashes(given[row], values)).any():
                twice += _described(ledger.members[[row]], settings.recorded, given[[row]], values[None], clash[None])
            given[row] = np.where(np.isnan(given[row]), values, given[row])
        seen[rows] = True
    if twice:
        raise DataError(f"These results disagree with each other, so nothing was recorded: {listing(twice)}.")
    clash = clashes(ledger.y, given)
    if not overwrite:
        refuse_conflicts(_described(ledger.members, settings.recorded, ledger.y, given, clash))
    y = np.where(clash | np.isnan(ledger.y), given, ledger.y)
    replaced = clash.any(axis=1)
    new = seen & ~replaced & (~ledger.recorded | (np.isnan(ledger.y) & ~np.isnan(given)).any(axis=1))
    ledger = replace(ledger, y=y, recorded=ledger.recorded | seen)
    absent = [name for name, part in settings.layout.slices.items() if np.isnan(y[seen, part]).all()]
    if 0 < len(absent) < len(settings.outputs):
        warn(f"These runs have no value of {listing(absent)} yet.")
    unchanged = seen & ~new & ~replaced
    without_output = ledger.recorded & np.isnan(y).all(axis=1)
    kinds = new, unchanged, replaced, ~ledger.recorded, without_output
    return ledger, Recorded(*(int(kind.sum()) for kind in kinds))


def rows_of(ledger: Ledger, batch: Batch, space: Space) -> np.ndarray:
    """Where the batch's runs are. Any parameters that it gives must be those of the design."""
    rows = ledger.positions(batch.members)
    if missing := [member for member, row in zip(batch.members, rows, strict=True) if row < 0]:
        design = re.match(r"w\d+(v\d+)?-", missing[0])
        hint = unknown("member", missing[0], ledger.members)
        if design and not any(member.startswith(design[0]) for member in ledger.members):
            hint = "Were they in a design that was replaced?"  # Renaming them would pair results with other parameters.
        raise DataError(
            f"{batch.label} has {counted(len(missing), 'run')} in no wave of this study, so nothing was recorded: "
            f"{listing(missing, 5)}. {hint}"
        )
    scaler = InputScaler(space)
    gap = (scaler(torch.tensor(batch.x)) - scaler(torch.tensor(ledger.x[rows]))).abs().numpy()
    if (moved := ~(gap <= SAME_INPUT) & clashes(ledger.x[rows], batch.x)).any():
        old, new = (space.table(x).to_numpy() for x in (ledger.x[rows], batch.x))
        raise DataError(
            f"The parameters in {batch.label} are not those of the design, so nothing was recorded: "
            f"{listing(_described(ledger.members[rows], space.names, old, new, moved), 5)}. "
            "Other runs need other member names. To correct imported ones, import them with replace=true."
        )
    return rows


def refuse_conflicts(runs: Sequence[str]) -> None:
    if runs:
        raise DataError(
            f"These results conflict with those already recorded, so nothing was recorded: {listing(runs)}. "
            "If the new values are right, record them with replace=true."
        )


def clashes(old: Floats, new: Floats) -> np.ndarray:
    return ~np.isnan(old) & ~np.isnan(new) & ~np.isclose(old, new, rtol=SAME, atol=0)


def _described(members: np.ndarray, names: Sequence[str], old: Floats, new: Floats, flags: np.ndarray) -> list[str]:
    """Each flagged run, with its first flagged value."""
    firsts = ((row, int(flags[row].argmax())) for row in np.flatnonzero(flags.any(axis=1)).tolist())

    def text(value: float | str) -> str:
        return value if isinstance(value, str) else f"{value:.7g}"

    return [f"{members[i]} ({names[j]} = {text(old[i, j])}, then {text(new[i, j])})" for i, j in firsts]
