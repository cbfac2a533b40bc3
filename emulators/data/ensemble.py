"""Simulator runs: inputs, outputs, and what the checks found."""

import hashlib
import json
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from emulators.core.types import Floats, Ints
from emulators.data.categories import with_words
from emulators.data.fields import Field, Layout
from emulators.data.space import Parameter, Space
from emulators.errors import DataError, counted, listing, unknown, warn

LARGE_TABLE = 20_000
"""A checkpoint keeps only a sample of more rows than this."""
STATUSES = SOUND, CRASHED, BLOWN_UP, COLLAPSED = ("sound", "failed", "blown up", "collapsed")


class Finding(NamedTuple):
    """Something that the checks found in one run."""

    member: str
    reason: str
    detail: str
    left_out: bool
    """Whether the whole run was left out. If not, its sound outputs are used."""
    rows: int = 1
    """In a large table, a reason's last finding also stands for all the later rows."""


class OtherRuns(NamedTuple):
    """Runs that an emulator does not learn from, but that show where the simulator goes wrong."""

    members: list[str]
    x: Floats
    y: Floats
    status: np.ndarray
    """One of `STATUSES` for each. A sound run is here if it was looked at beside the others, but not chosen."""
    extreme: list[str]
    """The outputs that blew up in any of them."""

    def take(self, rows: NDArray[np.bool_]) -> "OtherRuns":
        members = np.array(self.members, dtype=object)[rows].tolist()
        return OtherRuns(members, self.x[rows], self.y[rows], self.status[rows], self.extreme)


class Stream(NamedTuple):
    """Training rows that stay on disk. The ensemble that carries this holds only a sample of them."""

    chunks: Callable[[int], Iterator[tuple[Floats, Floats, Ints]]]
    """Given a seed, one pass over the rows as checked (x, y, cell), each chunk a mix from all over the files."""
    validation: "Ensemble | None"
    """A sample of the validation rows, which `chunks` never yields. A stream of cells need have none."""


@dataclass(frozen=True, eq=False)
class Ensemble:
    """An ensemble of simulator runs, or of grid-cell years, that passed the checks. `read` makes one.

    Attributes:
        space: The inputs and their ranges. `inputs` lists their names.
        outputs: The outputs' names.
        members: The runs' names.
        x: The inputs, of shape (runs, inputs). A category is its position in `space.categories`.
        y: The outputs, of shape (runs, columns), with NaN where a value is missing. A scalar has one column, and a
            field one for each unmasked cell. `layout` says which are whose.
        units: Those of the outputs that have any, by name.
        findings: What the checks found. `left_out` and `checks()` give it as tables.
        filtered: How many rows the user's condition excluded.
        labels: What each row of gridded data is: its `cell` (an integer), `lon`, `lat`, `year`, `scenario` and `biome`.
        sampled_from: If these rows are only a sample, the number in the whole.
        stream: If the whole stays on disk, the way to it.
        fields: The outputs that have dimensions of their own.
        whole_hash: For the sample in a checkpoint, the hash of the whole.
        derived_with: The `disturbed` and `initial_year` that derived features of gridded data count from.
        others: The runs that failed, blew up or collapsed, if any did.
        aggregates: `sum` or `mean`, for each monthly or daily variable that `read_grid` made yearly under its own name.

    Example:
        >>> data = em.read({"a": [0.1, 0.5, 0.9], "npp": [40, 55, 61]}, inputs=["a"], outputs=["npp"])
        >>> data
        Ensemble: 3 runs, 1 input, 1 output.
        >>> data.to_frame()["npp"].tolist()
        [40.0, 55.0, 61.0]
    """

    space: Space
    outputs: list[str]
    members: list[str]
    x: Floats
    y: Floats
    units: dict[str, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    filtered: int = 0
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    sampled_from: int = 0
    stream: Stream | None = None
    fields: dict[str, Field] = field(default_factory=dict)
    whole_hash: str = ""
    derived_with: dict[str, Any] = field(default_factory=dict)
    others: OtherRuns | None = None
    aggregates: dict[str, str] = field(default_factory=dict)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.outputs, self.fields)

    @cached_property
    def extent(self) -> tuple[Floats, Floats]:
        """Each input's least and greatest value."""
        return self.x.min(axis=0), self.x.max(axis=0)

    @property
    def inputs(self) -> list[str]:
        return self.space.names

    @property
    def noun(self) -> str:
        """What messages call a row."""
        return row_noun(self.labels)

    @property
    def groups(self) -> NDArray[np.intp]:
        """A number from 0 for each row. Rows of one cell, or with the same inputs, are held out together."""
        return pd.factorize(self.labels["cell"] if "cell" in self.labels else first_with_same_inputs(self.x))[0]

    @property
    def left_out(self) -> pd.DataFrame:
        """The runs that the checks left out: member, reason and detail."""
        rows = [finding[:3] for finding in self.findings if finding.left_out]
        return pd.DataFrame(rows, columns=["member", "reason", "detail"])

    @property
    def hash(self) -> str:
        """SHA-256 of the names and numbers."""
        if self.whole_hash:
            return self.whole_hash
        digest = hashlib.sha256(json.dumps([self.inputs, self.outputs, *self.space.categories.values()]).encode())
        for values in (self.x, self.y, *(output.grid.to_numpy() for output in self.fields.values())):
            digest.update(np.where(np.isnan(values), np.nan, values).astype("<f8").tobytes())
        return digest.hexdigest()

    def columns(self, names: Sequence[str]) -> Floats:
        """The named inputs or outputs, as an array of shape (runs, columns). It may be `x` or `y` itself."""
        if list(names) in (self.inputs, self.outputs):
            return self.x if list(names) == self.inputs else self.y
        parts = {name: self.x[:, i : i + 1] for i, name in enumerate(self.inputs)}
        parts |= {name: self.y[:, part] for name, part in self.layout.slices.items()}
        for name in names:
            if name not in parts:
                raise DataError(unknown("column", name, parts))
        return np.hstack([self.x[:, :0], *(parts[name] for name in names)])

    def inputs_in(self, space: Space) -> Floats:
        """The inputs of another space, such as an emulator's. Categories are matched by name."""
        x = self.columns(space.names)
        if not (space.categories or self.space.categories):
            return x
        own = (self.space[name] if name in self.space else Parameter(name, 0, 0) for name in space.names)
        return np.column_stack([old.recoded(values, new) for old, values, new in zip(own, x.T, space, strict=True)])

    def with_seen_categories(self) -> "Ensemble":
        """Without the categories that no sound run has, of which an emulator could learn nothing."""
        parameters, others = list(self.space), self.others
        for i, own in enumerate(parameters):
            if own.categories and len(seen := np.unique(self.x[:, i]).astype(int)) < len(own.categories):
                kept = tuple(own.categories[position] for position in seen)
                if lost := listing(name for name in own.allowed_categories if name not in kept):
                    warn(f"Left {lost} out of the categories of {own.name!r}, for lack of a sound {self.noun}.")
                default = own.categories[int(own.default)] if own.default is not None and own.default in seen else None
                parameters[i] = replace(own, lower=np.nan, upper=np.nan, default=default, categories=kept)  # type: ignore[arg-type]
                others = others and others.take(np.isin(others.x[:, i], seen))
        if (space := Space(parameters, self.space.constraints)) == self.space:
            return self
        others = others._replace(x=replace(self, x=others.x).inputs_in(space)) if others and others.members else None
        return replace(self, space=space, x=self.inputs_in(space), others=others)

    def on(self, layout: Layout) -> Floats:
        """The values of another layout's outputs and cells. Fields are lined up by their coordinates."""
        if all(self.fields.get(name) is layout.fields.get(name) for name in layout.slices):
            return self.columns(list(layout.slices))
        parts = []
        for name in layout.slices:
            values, own, other = self.columns([name]), self.fields.get(name), layout.fields.get(name)
            if own and other:
                values = own.on(other, values, f"{name!r} in these runs", "the emulator")
            elif own or other:
                raise DataError(f"{name!r} is a field in only one of these runs and the training runs.")
            parts.append(values)
        return np.hstack(parts)

    def take(self, rows: NDArray[np.bool_] | NDArray[np.intp]) -> "Ensemble":
        """Some of the runs, chosen by mask or position."""
        members = np.array(self.members, dtype=object)[rows].tolist()
        labels = {name: values[rows] for name, values in self.labels.items()}
        whole: dict[str, Any] = {"findings": [], "filtered": 0, "sampled_from": 0, "stream": None, "whole_hash": ""}
        return replace(self, members=members, x=self.x[rows], y=self.y[rows], labels=labels, **whole)

    def beside(self, seen: "Ensemble") -> "Ensemble":
        """With every further run of `seen`, sound or not, among its `others`. Both have the same inputs and outputs."""
        parts = [(self, self.others), (seen, seen.others)]
        parts.append((seen, OtherRuns(seen.members, seen.x, seen.y, np.full(len(seen), SOUND, dtype=object), [])))
        each = [(own, replace(whose, x=own.x, y=own.y)) for whose, own in parts if own]
        runs = [own._replace(x=rows.inputs_in(self.space), y=rows.on(self.layout)) for own, rows in each]
        members, x, y, status = (np.concatenate([group[i] for group in runs]) for i in range(4))
        first = first_with_same_inputs(np.vstack([self.x, x]))
        new = (first == np.arange(len(first)))[len(self) :]
        if (status[new] == SOUND).all():
            return self
        extreme = sorted({name for group in runs for name in group.extreme})
        return replace(self, others=OtherRuns(members[new].tolist(), x[new], y[new], status[new], extreme))

    def checks(self) -> xr.Dataset:
        """Everything that the checks found.

        Returns:
            A Dataset over `finding`, with its `member`, `reason` and `detail`, whether the run was `left_out`, and the
            number of `rows` that it stands for.
        """
        columns = zip(*self.findings, strict=True) if self.findings else [()] * 5
        kinds = (str, str, str, bool, int)
        variables: dict[str, tuple[str, np.ndarray]] = {
            name: ("finding", np.array(column, dtype=kind))
            for name, column, kind in zip(Finding._fields, columns, kinds, strict=True)
        }
        attrs = {"runs": self.sampled_from or len(self), "inputs": len(self.inputs), "noun": self.noun}
        return xr.Dataset(variables, attrs=attrs)

    def to_frame(self) -> pd.DataFrame:
        """The runs as a table.

        Returns:
            A DataFrame indexed by `member`, with a column for each input, scalar output and unmasked cell.
        """
        index = pd.Index(self.members, name="member")
        table = pd.DataFrame(np.hstack([self.x, self.y]), index=index, columns=[*self.inputs, *self.layout.names])
        return with_words(table, self.space.categories)

    def summary(self) -> str:
        """The ensemble's size, then each kind of finding with its members."""
        counts = self.sampled_from or len(self), len(self.inputs), len(self.outputs)
        size = ", ".join(map(counted, counts, (self.noun, "input", "output")))
        filtered = f" ({counted(self.filtered, 'more row')} did not meet the condition)" if self.filtered else ""
        return "\n".join([f"{size}{filtered}.", *describe_aggregates(self.aggregates), *self.notes()])

    def notes(self) -> list[str]:
        """What the checks found, in sentences."""
        sparse = ((name, output.sparse) for name, output in self.fields.items() if output.sparse)
        masked = [f"Masked {counted(cells, 'cell')} of {name} that most runs lack." for name, cells in sparse]
        return [*describe(self.findings, self.noun), *masked]

    def __len__(self) -> int:
        return len(self.members)

    def __repr__(self) -> str:
        return f"Ensemble: {self.summary()}"


def row_noun(labels: Collection[Hashable]) -> str:
    """What messages call a row that has these labels."""
    return "run" if "cell" not in labels else "cell-year" if "year" in labels else "cell"


def describe(findings: list[Finding], noun: str = "run") -> list[str]:
    """One sentence for each reason."""
    groups: dict[tuple[bool, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.left_out, finding.reason), []).append(finding)
    sentences = []
    for (left_out, reason), group in groups.items():
        total = sum(finding.rows for finding in group)
        members = listing((f"{run.member} ({run.detail})" if run.detail else run.member for run in group), total=total)
        sentences.append(f"{'Left out' if left_out else 'Kept'} {counted(total, noun)}, {reason}: {members}.")
    return sentences


def describe_aggregates(aggregates: Mapping[str, str]) -> list[str]:
    """A sentence for the variables that were summed over each year, and one for those that were averaged."""
    verbs = {"sum": "Summed", "mean": "Averaged"}
    each = {verb: [name for name in aggregates if aggregates[name] == how] for how, verb in verbs.items()}
    return [f"{verb} over each year: {', '.join(names)}." for verb, names in each.items() if names]


def row_hashes(x: Floats) -> NDArray[np.uint64]:
    """Equal for equal rows."""
    weights = np.random.default_rng(0).integers(0, 2**63, x.shape[1], dtype=np.uint64) * 2 + 1
    hashes = np.empty(len(x), dtype=np.uint64)
    for start in range(0, len(x), 4096):  # Few enough rows to stay in the cache.
        bits = (x[start : start + 4096] + 0.0).view(np.uint64)
        hashes[start : start + 4096] = (bits ^ (bits >> 32)) @ weights
    return hashes


def first_with_same_inputs(x: Floats) -> NDArray[np.intp]:
    """For each row, the position of the first row equal to it."""
    first = np.arange(len(x))
    # Sorting whole rows is slow, so a hash first picks out those that may repeat.
    suspects = first[pd.Index(row_hashes(x)).duplicated(keep=False)]
    _, position, inverse = np.unique(x[suspects], axis=0, return_index=True, return_inverse=True)
    first[suspects] = suspects[position[inverse.ravel()]]
    return first
