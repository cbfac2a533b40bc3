"""`stream`: out-of-core training rows, for data that are larger than memory.

One pass sorts the rows into temporary files by a hash of their inputs. Each file is then a fair sample of the whole,
whatever order the source had, and holds every repeat of its rows. So the usual checks can run on one at a time.
"""

import hashlib
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from emulators.core.files import PathLike
from emulators.core.progress import progress
from emulators.core.types import Floats, Ints
from emulators.data.categories import Vocabulary, holds_words
from emulators.data.checks import check_runs
from emulators.data.ensemble import Ensemble, Stream, describe, row_hashes
from emulators.data.grids import reading
from emulators.data.grids.plan import GridOptions
from emulators.data.grids.reading import Join, Losses, RowBlock, checked_options, describe_rows
from emulators.data.grids.sources import GridSource, LongTable, Opened, open_sources
from emulators.data.grids.splitting import (
    SHARE,
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Scenarios,
    Split,
    SplitRule,
    with_held_out,
)
from emulators.data.grids.tables import has_cells
from emulators.data.io.table import MEMBER_KEYS
from emulators.data.names import Names, by_name, named
from emulators.data.reading import chosen_columns, matched_space, requested
from emulators.data.selection import rows_meeting
from emulators.data.space import Space, SpaceLike
from emulators.errors import DataError, EmulatorError, check_count, listing, warn

MOST_HELD_BYTES = 2**26

CHUNK_ROWS = 2**18
SAMPLE_ROWS = 100_000
EXAMINED = 4096
"""The first rows of a table, which show whether a column is text."""


def stream(
    source: GridSource,
    inputs: Names | None = None,
    outputs: Names | None = None,
    *,
    space: SpaceLike | None = None,
    validation: float | None = None,
    seed: int = 0,
    chunk_rows: int = CHUNK_ROWS,
    sample_rows: int = SAMPLE_ROWS,
    scratch: PathLike | None = None,
    keep_extremes: bool = False,
    units: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    where: str | None = None,
    disturbed: int | str | None = None,
    initial_year: int | Mapping[str, int] | None = None,
    biome: str | None = None,
    split: str | None = None,
) -> Ensemble:
    """Read and check rows that do not fit in memory, so that `fit` can stream them from disk.

    Args:
        source, inputs, outputs, space: As for `read_grid`. A table need have no cells.
        validation: The share of the cells, or of the rows if there are not several cells, that training never sees.
            By default it sees every cell that no split column keeps out; or else nine tenths of the rows.
        seed: For the choice of those.
        chunk_rows: About how many rows are in memory at a time.
        sample_rows: About how many are kept as a sample, of each side.
        scratch: A folder for a shuffled copy of the chosen columns. By default, the system's temporary one.
        keep_extremes, units, where: As for `read_grid`.
        rename, disturbed, initial_year, biome, split: As for `read_grid`, and only for rows with cells.

    Returns:
        An `Ensemble` that holds a sample of the training rows, and the way to all of them. Its `sampled_from` counts
        those. `split_cells` takes it too, to set aside test cells and scenarios.

    Raises:
        DataError: As `read_grid` does; or if there are too few rows for both training and validation.
        EmulatorError: If `validation` is not between 0 and 1, or the temporary files cannot be written.

    Example:
        >>> cells = pd.DataFrame({"lon": np.arange(10) + 0.25, "lat": 50.25, "clay": np.arange(10) / 10})
        >>> rows = cells.merge(pd.DataFrame({"year": [2000, 2001], "co2": [370, 372]}), how="cross")
        >>> rows["VegC"] = rows["clay"] * rows["co2"]
        >>> em.stream(rows, ["clay", "co2"], ["VegC"]).sampled_from
        20
    """
    space, inputs, outputs = requested(space, inputs, outputs)
    rule = SplitRule.checked(validation or 0, 0, (), seed)
    given = checked_options(
        {"units": units, "rename": rename, "where": where, "biome": biome, "split": split}
        | {"disturbed": disturbed, "initial_year": initial_year}
    )
    chunk_rows, sample_rows = check_count("chunk_rows", chunk_rows, 100), check_count("sample_rows", sample_rows, 100)
    with ExitStack() as stack:
        sources = open_sources(source, stack)
        plain = not any(isinstance(opened.content, xr.Dataset) or has_cells(opened.content.names) for opened in sources)
        reader = (
            _Runs(sources, inputs, outputs, given, space)
            if plain
            else Join(sources, inputs, outputs, given, space, bounded=True)
        )
        store = _Store(reader, space, chunk_rows, sample_rows, scratch)
    store.check(keep_extremes, listing((opened.origin.label for opened in sources), 3))
    if validation is None and not store.has_cells:
        rule = rule._replace(validation=SHARE)
    return store.split(rule, first=True).train


class Buckets:
    """Records in numbered buckets, which spill to temporary files. The files go when this does, or at `close`."""

    def __init__(self, dtype: np.dtype, folder: PathLike | None):
        self.dtype = dtype
        self._parent = Path(tempfile.gettempdir() if folder is None else folder).expanduser()
        self._held: dict[int, list[np.ndarray]] = {}
        self._held_bytes = 0
        self._filed: set[int] = set()
        with self._writing():
            self._parent.mkdir(parents=True, exist_ok=True)
            self._folder = Path(tempfile.mkdtemp(prefix=".emulators-", dir=self._parent))
        self.close = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    @property
    def numbers(self) -> list[int]:
        return sorted({*self._held, *self._filed})

    def add(self, numbers: Ints, records: np.ndarray) -> None:
        low = numbers.min()
        order = np.argsort((numbers - low).astype(np.min_scalar_type(numbers.max() - low)), kind="stable")
        starts = np.flatnonzero(np.diff(numbers[order], prepend=low - 1))
        pieces = np.split(records.take(order), starts[1:])
        for number, piece in zip(numbers[order[starts]].tolist(), pieces, strict=True):
            self._held.setdefault(number, []).append(piece)
        self._held_bytes += records.nbytes
        if self._held_bytes > MOST_HELD_BYTES:
            self.flush()

    def flush(self) -> None:
        with self._writing():
            for number, pieces in self._held.items():
                with (self._folder / str(number)).open("ab") as file:
                    file.writelines(piece.tobytes() for piece in pieces)
        self._filed |= set(self._held)
        self._held, self._held_bytes = {}, 0

    def replace(self, number: int, records: np.ndarray) -> None:
        self._held.pop(number, None)
        self._filed.add(number)
        with self._writing():
            (self._folder / str(number)).write_bytes(records.tobytes())

    def __getitem__(self, number: int) -> np.ndarray:
        pieces = self._held.get(number, [])
        if number in self._filed:
            try:
                pieces = [np.fromfile(self._folder / str(number), self.dtype), *pieces]
            except OSError as error:
                raise EmulatorError(f"The temporary files in {self._folder} have gone. Read the rows again.") from error
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, self.dtype), *pieces])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EmulatorError(
                f"Cannot write temporary files in {self._parent}: {error.strerror or error}."
            ) from error


class _Runs:
    """Long tables with no cells, read as a `Join` is. A row's `cell` is its number."""

    noun = "run"

    def __init__(
        self,
        sources: Sequence[Opened],
        inputs: list[str],
        outputs: list[str],
        options: GridOptions,
        space: Space | None,
    ):
        if unusable := [name for name, value in vars(options).items() if value and name not in ("units", "where")]:
            raise DataError(f"{listing(unusable)} can be given only for rows with cells.")
        if small := [source.origin.label for source in sources if not isinstance(source.content, LongTable)]:
            raise DataError(f"To stream {small[0]}, which has no cells, save it as Parquet, NetCDF or Zarr.")
        self.tables = [source.content for source in sources if isinstance(source.content, LongTable)]
        first, key = next(self.tables[0].batches(EXAMINED)), named(self.tables[0].names, MEMBER_KEYS)
        available = [name for name in first.names if name not in (key, first.counter) or name in inputs]
        self.inputs, self.outputs = chosen_columns(inputs, outputs, available)
        self.units = first.units | by_name(options.units, available, "column")
        self.words = Vocabulary(space.categories if space else {})
        for name in (name for name in self.inputs if space is None and holds_words(first.column(name))):
            self.words.add(name)
        self.where = options.where
        self.losses = Losses()
        self.filtered = 0
        self.derived_with: dict[str, Any] = {}
        self.aggregates: dict[str, str] = {}
        self.most_rows = sum(table.rows for table in self.tables)

    def blocks(self) -> Iterator[RowBlock]:
        start = 0
        for table in (batch for long in self.tables for batch in long.batches(reading.BLOCK_ROWS)):
            rows = np.arange(len(table.frame))
            rows = rows[rows_meeting(table, self.where, or_none=True)] if self.where else rows
            if len(rows):
                columns = [
                    self.words.numbers(name, table.column(name).to_numpy()[rows])
                    if name in self.words
                    else table.numbers(name)[rows]
                    for name in (*self.inputs, *self.outputs)
                ]
                yield RowBlock("", start + rows, None, columns)
            start += len(table.frame)
            self.filtered += len(table.frame) - len(rows)
        if self.filtered == start:
            raise DataError(f"No row meets the condition {self.where!r}.")


class _Store:
    """The checked rows on disk."""

    def __init__(
        self, reader: Join | _Runs, space: Space | None, chunk_rows: int, sample_rows: int, scratch: PathLike | None
    ):
        self.reader, self.space, self.chunk_rows, self.sample_rows = reader, space, chunk_rows, sample_rows
        self.width = len(reader.inputs)
        self.dated = False
        keys = [("cell", "i8"), ("year", "i4"), ("scenario", "i4")]
        self.buckets = Buckets(np.dtype([*keys, ("values", "f8", (self.width + len(reader.outputs),))]), scratch)
        scenarios: dict[str, int] = {}
        count = math.ceil(reader.most_rows / chunk_rows)
        self.rows = 0
        with progress("Reading", reader.most_rows) as update:
            for block in reader.blocks():
                records = np.zeros(len(block.cell), self.buckets.dtype)
                records["scenario"] = scenarios.setdefault(block.scenario, len(scenarios))
                records["cell"], records["values"] = block.cell, np.array(block.columns).T
                if block.year is not None:
                    records["year"] = block.year
                    self.dated = True
                self.buckets.add(self._bucket_numbers(records["values"][:, : self.width], count), records)
                self.rows += len(records)
                update(self.rows)
        self.buckets.flush()
        self.scenarios = Scenarios(list(scenarios))
        # Where most of a grid is sea, several files make one chunk.
        step = max(1, chunk_rows * count // self.rows)
        numbers = self.buckets.numbers
        self.groups = [numbers[start : start + step] for start in range(0, len(numbers), step)]

    def _bucket_numbers(self, x: Floats, count: int) -> Ints:
        """Any rows that share their inputs with very many others are dealt in turn, so that no file grows large."""
        number = (_splitmix64(row_hashes(x)) % np.uint64(count)).astype(np.int64)
        crowded = (np.bincount(number, minlength=count) > 4 * len(x) / count + 64)[number]
        return np.where(crowded, np.random.default_rng(self.rows).integers(count, size=len(x)), number)

    def check(self, keep_extremes: bool, label: str) -> None:
        reader = self.reader
        self.digest = hashlib.sha256(repr([reader.inputs, reader.outputs, *reader.words.categories.values()]).encode())
        self.present = np.zeros(len(reader.cells.places) if isinstance(reader, Join) else 0, dtype=bool)
        self.rows = 0
        with progress("Checking", len(self.groups)) as update:
            for done, group in enumerate(self.groups):
                update(done)
                records = self._without_copies(np.concatenate([self.buckets[number] for number in group]))
                reader.words.settle(records["values"], reader.inputs)
                x, y = self.x_and_y(records)
                members = self._described(records)[0].tolist()
                keys = [records[name] for name in ("scenario", "cell", "year")]
                identity = np.column_stack([*keys, x]) if isinstance(reader, Join) else None
                checked = check_runs(members, reader.inputs, reader.outputs, x, y, keep_extremes, identity=identity)
                keep, y, findings = checked.keep, checked.y, checked.findings
                reader.losses.extend(findings)
                records["values"][:, self.width :] = y
                records = records[keep]
                for number in group:
                    self.buckets.replace(number, records if number == group[0] else records[:0])
                if len(self.present):
                    self.present[records["cell"]] = True
                self.digest.update(records.tobytes())
                self.rows += len(records)
        self.numbers = [group[0] for group in self.groups]
        self.has_cells = self.present.sum() > 1
        """Whether there are several, so that whole cells can be held out."""
        notes = describe(reader.losses.findings, reader.noun)
        if not self.rows:
            raise DataError(" ".join([f"There is no usable {reader.noun} in {label}.", *notes]))
        self.scenarios.warn_of_copies()
        if notes:
            warn("\n".join(notes))

    def _without_copies(self, records: np.ndarray) -> np.ndarray:
        if not self.dated:
            return records
        keep = self.scenarios.without_copies(*(records[name] for name in ("scenario", "cell", "year", "values")))
        return records if keep.all() else records[keep]

    def x_and_y(self, records: np.ndarray) -> tuple[Floats, Floats]:
        return records["values"][:, : self.width].copy(), records["values"][:, self.width :].copy()

    def split(self, rule: SplitRule, first: bool = False) -> Split:
        """A pass that counts each side, and takes its sample and its extremes."""
        chunks = _Chunks(self, rule, rule.held_out(self.scenarios.labels()))
        if self.has_cells:
            assert isinstance(self.reader, Join)
            cells = {name: values[self.present] for name, values in self.reader.cells.labels().items()}
            chunks.cell_sides = np.full(len(self.present), UNUSED, dtype=np.int8)
            chunks.cell_sides[self.present] = rule.sides(cells)
            if (chunks.cell_sides == TRAIN).sum() == 1:
                raise DataError("This split leaves one cell to train on, and a stream needs several. Use read_grid.")
        elif not rule.validation:
            raise EmulatorError("A stream needs several cells, or a share of validation rows, for a net to stop by.")
        coded = [i for i, name in enumerate(self.reader.inputs) if name in self.reader.words]
        samples = [_Sample(self.buckets.dtype, self.sample_rows, coded) for _ in (TRAIN, VALIDATION, TEST)]
        for number in self.numbers:
            records = self.buckets[number]
            sides = chunks.sides(records)
            for side, sample in enumerate(samples):
                sample.see(records[sides == side])
        if not samples[TRAIN].count or (rule.validation and not samples[VALIDATION].count):
            raise DataError(f"There are too few rows ({self.rows:,}) for both training and validation.")
        names, x = self.reader.inputs, self.x_and_y(samples[TRAIN].rows())[0]
        if self.space is None:
            space = Space.spanning(names, x, self.reader.units, self.reader.words.categories)
        else:
            space = matched_space(self.space, names, x, self.reader.noun) if first else self.space.select(names)
        train, validation, test = (self._ensemble(sample, space) for sample in samples)
        digest = self.digest.copy()
        digest.update(repr(rule).replace("SplitRule", "Rule", 1).encode())  # Checkpoints and exports record this hash.
        whole: dict[str, Any] = {"findings": self.reader.losses.findings, "filtered": self.reader.filtered}
        whole |= {"sampled_from": samples[TRAIN].count, "whole_hash": digest.hexdigest()}
        streamed = Stream(chunks, validation if len(validation) else None)
        return Split(replace(train, stream=streamed, **whole), validation, test)

    def _described(self, records: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if not isinstance(self.reader, Join):
            return np.array(list(map(str, records["cell"].tolist())), dtype=object), {}
        year = records["year"].astype(np.int64) if self.dated else None
        return describe_rows(self.reader, self.scenarios, records["scenario"], records["cell"], year)

    def _ensemble(self, sample: "_Sample", space: Space) -> Ensemble:
        records, outputs = sample.rows(), self.reader.outputs
        members, labels = self._described(records)
        units = {name: self.reader.units[name] for name in outputs if name in self.reader.units}
        whole = sample.count if sample.count > len(records) else 0
        return Ensemble(
            space,
            outputs,
            members.tolist(),
            *self.x_and_y(records),
            units,
            labels=labels,
            sampled_from=whole,
            derived_with=self.reader.derived_with,
            aggregates=self.reader.aggregates,
        )


@dataclass
class _Chunks:
    """The training side of a store."""

    store: _Store
    rule: SplitRule
    held_out: np.ndarray
    """For each scenario."""
    cell_sides: np.ndarray | None = field(default=None, repr=False)

    def sides(self, records: np.ndarray) -> np.ndarray:
        if self.cell_sides is None:
            # By the inputs, so that repeats stay together.
            hashes = row_hashes(records["values"][:, : self.store.width]) + np.uint64(self.rule.seed % 2**63 + 1)
            draws = _splitmix64(_splitmix64(hashes)) / 2.0**64
            side = np.select([draws < self.rule.validation, draws >= 1 - self.rule.test], [VALIDATION, TEST], TRAIN)
        else:
            side = self.cell_sides[records["cell"]]
        tested = self.rule.test > 0 if self.cell_sides is None else (self.cell_sides == TEST).any()
        return with_held_out(side, self.held_out[records["scenario"]], bool(tested))

    def __call__(self, seed: int) -> Iterator[tuple[Floats, Floats, Ints]]:
        random, reader = np.random.default_rng(seed), self.store.reader
        for number in random.permutation(self.store.numbers).tolist():
            records = self.store.buckets[number]
            if len(rows := np.flatnonzero(self.sides(records) == TRAIN)):
                records = records.take(random.permutation(rows))
                cell = reader.cells.places.ids[records["cell"]] if isinstance(reader, Join) else records["cell"]
                yield *self.store.x_and_y(records), cell

    def split(self, rule: SplitRule) -> Split:
        return self.store.split(rule)


class _Sample:
    """The first rows seen, which are a fair sample, and those with each column's extremes and each category."""

    def __init__(self, dtype: np.dtype, size: int, coded: list[int]):
        self.size, self.count, self._coded = size, 0, coded
        self._first, self._extremes = np.empty(0, dtype), np.empty(0, dtype)

    def see(self, records: np.ndarray) -> None:
        self.count += len(records)
        if room := self.size - len(self._first):
            records = records.take(np.random.default_rng(0).permutation(len(records)))
            self._first, records = np.concatenate([self._first, records[:room]]), records[room:]
        if len(records):
            self._extremes = _extremes(np.concatenate([self._extremes, _extremes(records, self._coded)]), self._coded)

    def rows(self) -> np.ndarray:
        rows = np.concatenate([self._first, self._extremes])
        return rows.take(np.lexsort((rows["year"], rows["cell"], rows["scenario"])))


def _extremes(records: np.ndarray, coded: list[int]) -> np.ndarray:
    values = records["values"]
    ends = (how.reduce(values, axis=0) for how in (np.fmin, np.fmax))
    firsts = (np.unique(values[:, i], return_index=True)[1] for i in coded)
    return records[np.unique(np.concatenate([*((values == end).argmax(axis=0) for end in ends), *firsts]))]


def _splitmix64(hashes: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64, after which every bit depends on every other."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return hashes ^ (hashes >> np.uint64(31))
