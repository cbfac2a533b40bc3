"""What a rollout reads: the forcing of every cell, scenario and year, and an initial state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import pandas as pd

from emulators.core.types import Floats, Ints
from emulators.data.checks import is_fill
from emulators.data.ensemble import Ensemble, describe
from emulators.data.grids.chains import Chains
from emulators.data.grids.plan import check_same_units
from emulators.data.grids.reading import Join, as_trained, checked_options, describe_rows, joined_rows
from emulators.data.grids.sources import GridSource, Opened, open_sources
from emulators.data.grids.streaming import Buckets
from emulators.data.space import Parameter, Space
from emulators.errors import DataError, counted, listing, unknown, warn

Initial = Mapping[str, float] | GridSource
CELLS_A_BUCKET = 64


class Drivers(NamedTuple):
    """Rows of forcing `x`, and of an emulator's outputs `y`. Both are NaN where they are not known."""

    x: Floats
    y: Floats
    members: Sequence[str]
    labels: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, grid: Ensemble, forcing: Sequence[Parameter], outputs: Mapping[str, str]) -> "Drivers":
        """`outputs` has the emulator's units by name."""
        if grid.sampled_from:
            raise DataError("These rows are only a sample, so their years do not follow on. Read them with read_grid.")
        y = np.full((len(grid), len(outputs)), np.nan)
        for i, (name, units) in enumerate(outputs.items()):
            if name in grid.outputs:
                check_same_units(name, grid.units.get(name, ""), "the grid", units, "the emulator")
                y[:, i : i + 1] = grid.columns([name])
        for parameter in (own for own in forcing if own.name in grid.space):
            check_same_units(
                parameter.name, grid.space[parameter.name].units, "the grid", parameter.units, "the emulator"
            )
        return cls(grid.inputs_in(Space(forcing)), y, grid.members, grid.labels)

    @classmethod
    def read(
        cls,
        source: GridSource,
        forcing: Sequence[Parameter],
        outputs: Mapping[str, str],
        wanted: Sequence[str],
        trained: Ensemble | None,
        options: Mapping[str, Any],
    ) -> "Drivers":
        """With only the `wanted` outputs. Every scenario keeps all its rows, as equal forcing can meet other states."""
        with ExitStack() as stack:
            reader = DriverReader(open_sources(source, stack), forcing, outputs, wanted, trained, options)
            scenarios, scenario, cell, year, values, _ = joined_rows(reader.join)
        reader.finish()
        members, labels = describe_rows(reader.join, scenarios, scenario, cell, year)
        return reader.drivers(values, members.tolist(), labels)


class DriverReader:
    """The join that gives `Drivers`. With `bounded`, a long table is read a batch at a time."""

    def __init__(
        self,
        sources: Sequence[Opened],
        forcing: Sequence[Parameter],
        outputs: Mapping[str, str],
        wanted: Sequence[str],
        trained: Ensemble | None,
        options: Mapping[str, Any],
        *,
        bounded: bool = False,
    ):
        self.outputs, self.wanted, self.trained = list(outputs), wanted, trained
        self.units = {own.name: own.units for own in forcing} | {name: outputs[name] for name in wanted}
        given = checked_options(as_trained(trained, options))
        space = Space([*forcing, *(Parameter(name, 0, 1) for name in wanted)])
        self.join = Join(sources, list(self.units), [], given, space, bounded=bounded)

    def finish(self) -> None:
        """Once every row has been read, check the units and count what was left out."""
        for name, own in self.units.items():
            check_same_units(
                name, self.join.units.get(name, ""), self.join.stated_in.get(name, ""), own, "the emulator"
            )
        if notes := describe(self.join.findings, self.join.noun):
            warn("\n".join(notes))

    def drivers(self, values: Floats, members: Sequence[str], labels: Mapping[str, np.ndarray]) -> Drivers:
        """From rows of the join's columns."""
        # A column may hold nothing but fill values, so they are judged beside the training rows.
        usual = self.trained.columns(list(self.units))[:100] if self.trained else values[:0]
        values[is_fill(np.vstack([usual, values]))[len(usual) :] | np.isinf(values)] = np.nan
        y, forcing = np.full((len(values), len(self.outputs)), np.nan), len(self.units) - len(self.wanted)
        y[:, [self.outputs.index(name) for name in self.wanted]] = values[:, forcing:]
        return Drivers(values[:, :forcing], y, members, labels)

    def by_cells(self, rows: int, folder: Path) -> Iterator[tuple[Ints, Drivers]]:
        """Whole cells, about so many `rows` at a time, with each row's position among the join's cells.

        Files are mostly in the order of years, so their rows are first sorted through temporary files in `folder`.
        """
        dtype = np.dtype([("scenario", "i4"), ("cell", "i8"), ("year", "i8"), ("values", "f8", (len(self.units),))])
        scenarios: dict[str, int] = {}
        with closing(Buckets(dtype, folder)) as buckets:
            for block in self.join.blocks():
                Chains.check({"cell": block.cell} | ({} if block.year is None else {"year": block.year}))
                records = np.empty(len(block.cell), dtype)
                records["scenario"] = scenarios.setdefault(block.scenario, len(scenarios))
                records["cell"], records["year"], records["values"] = block.cell, block.year, np.array(block.columns).T
                buckets.add(block.cell // CELLS_A_BUCKET, records)
            self.finish()
            cells, names, held = self.join.cells.labels(), np.array(list(scenarios), dtype=object), []
            for number in (numbers := buckets.numbers):
                held.append(buckets[number])
                if sum(map(len, held)) < rows and number != numbers[-1]:
                    continue
                records, held = np.concatenate(held), []
                records = records[np.lexsort([records[key] for key in ("year", "cell", "scenario")])]
                labels = {name: own[records["cell"]] for name, own in cells.items()} | {"year": records["year"]}
                labels |= {"scenario": names[records["scenario"]]} if any(names) else {}
                yield records["cell"], self.drivers(records["values"].copy(), [], labels)


def are_numbers(initial: object) -> TypeGuard[Mapping[str, float]]:
    return isinstance(initial, Mapping) and all(isinstance(value, Real) for value in initial.values())


class InitialState(NamedTuple):
    """States (rows, names), with those of the labels `cell`, `scenario` and `year` that tell them apart."""

    values: Floats
    keys: pd.DataFrame

    @classmethod
    def read(cls, initial: "Initial | InitialState", units: Mapping[str, str]) -> "InitialState":
        """`units` has those of each state, by name."""
        if isinstance(initial, InitialState):
            return initial
        if isinstance(initial, pd.Series):
            initial = initial.to_dict()
        if are_numbers(initial):
            for name in initial.keys() - units.keys():
                raise DataError(f"In the initial state: {unknown('state', name, units)}")
            if missing := [name for name in units if not np.isfinite(initial.get(name, np.nan))]:
                raise DataError(f"The initial state needs a number for {listing(missing)}.")
            return cls(np.array([[initial[name] for name in units]], dtype=float), pd.DataFrame(index=[0]))
        if isinstance(initial, Mapping) and initial.keys() & units.keys():
            raise DataError("Give the initial state as one number for each name, or as a table of cells.")
        rows = Drivers.read(initial, [], units, list(units), None, {})
        keys = pd.DataFrame({name: rows.labels[name] for name in ("cell", "scenario", "year") if name in rows.labels})
        return cls(rows.y, keys)

    def before(self, chains: Chains, entries: Ints, labels: Mapping[str, np.ndarray], years: Ints) -> Floats:
        """(entries, names): the state one step before each of these entries. One with no year is that of `years`."""
        rows = chains.rows[entries]
        wanted = pd.DataFrame({"cell": labels["cell"][rows], "year": labels["year"][rows] - chains.step})
        if "year" not in self.keys and len(late := np.flatnonzero(wanted["year"] != years)):
            year, resumed = years[late[0]], wanted["year"].iloc[late[0]]
            raise DataError(
                f"The initial state is that of {year}, but the forcing has no values for {year + chains.step} in "
                f"{counted(len(late), 'rollout')}. Fill them in; or give the state of {resumed}, with start={resumed}."
            )
        if not len(self.keys.columns):
            return self.values
        wanted["scenario"] = np.array(chains.scenarios, dtype=object)[chains.scenario[entries]]
        found = pd.MultiIndex.from_frame(self.keys).get_indexer(pd.MultiIndex.from_frame(wanted[self.keys.columns]))
        if len(missing := np.flatnonzero(found < 0)):
            place = (f"{name} {labels[name][rows[missing[0]]]:g}" for name in ("lon", "lat") if name in labels)
            first = (
                f"{name} {wanted[name].iloc[missing[0]]}" for name in self.keys if name != "cell" or "lon" not in labels
            )
            raise DataError(
                f"The initial state has no row for {counted(len(missing), 'rollout')}, such as that from "
                f"{', '.join([*place, *first])}. Give one for each cell, from the year before its forcing begins."
            )
        return self.values[found]
