"""What a rollout reads: the forcing of every cell, scenario and year, and an initial state."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from emulators.core.types import Floats, Ints
from emulators.data.checks import is_fill
from emulators.data.ensemble import Ensemble, describe
from emulators.data.grids.chains import Chains
from emulators.data.grids.plan import check_same_units
from emulators.data.grids.reading import Join, as_trained, checked_options, describe_rows, joined_rows
from emulators.data.grids.sources import GridSource, open_sources
from emulators.data.space import Parameter, Space
from emulators.errors import DataError, counted, listing, unknown, warn

Initial = Mapping[str, float] | GridSource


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
        units = {own.name: own.units for own in forcing} | {name: outputs[name] for name in wanted}
        with ExitStack() as stack:
            given, space = (
                checked_options(as_trained(trained, options)),
                Space([*forcing, *(Parameter(name, 0, 1) for name in wanted)]),
            )
            join = Join(open_sources(source, stack), list(units), [], given, space)
            scenarios, scenario, cell, year, values, _ = joined_rows(join)
        for name, own in units.items():
            check_same_units(name, join.units.get(name, ""), join.stated_in.get(name, ""), own, "the emulator")
        if notes := describe(join.findings, join.noun):
            warn("\n".join(notes))
        # A column may hold nothing but fill values, so they are judged beside the training rows.
        usual = trained.columns(list(units))[:100] if trained else values[:0]
        values[is_fill(np.vstack([usual, values]))[len(usual) :] | np.isinf(values)] = np.nan
        y = np.full((len(values), len(outputs)), np.nan)
        y[:, [list(outputs).index(name) for name in wanted]] = values[:, len(forcing) :]
        members, labels = describe_rows(join, scenarios, scenario, cell, year)
        return cls(values[:, : len(forcing)], y, members.tolist(), labels)


class InitialState(NamedTuple):
    """States (rows, names), with those of the labels `cell`, `scenario` and `year` that tell them apart."""

    values: Floats
    keys: pd.DataFrame

    @classmethod
    def read(cls, initial: Initial, units: Mapping[str, str]) -> "InitialState":
        """`units` has those of each state, by name."""
        if isinstance(initial, pd.Series):
            initial = initial.to_dict()
        if isinstance(initial, Mapping) and all(isinstance(value, Real) for value in initial.values()):
            for name in initial.keys() - units.keys():
                raise DataError(f"In the initial state: {unknown('state', name, units)}")
            if missing := [name for name in units if not np.isfinite(initial.get(name, np.nan))]:
                raise DataError(f"The initial state needs a number for {listing(missing)}.")
            return cls(np.array([[initial[name] for name in units]], dtype=float), pd.DataFrame(index=[0]))
        rows = Drivers.read(initial, [], units, list(units), None, {})  # type: ignore[arg-type]
        keys = pd.DataFrame({name: rows.labels[name] for name in ("cell", "scenario", "year") if name in rows.labels})
        return cls(rows.y, keys)

    def before(self, chains: Chains, entries: Ints, labels: Mapping[str, np.ndarray]) -> Floats:
        """(entries, names): the state one step before each of these entries."""
        if not len(self.keys.columns):
            return self.values
        rows = chains.rows[entries]
        wanted = pd.DataFrame({"cell": labels["cell"][rows], "year": labels["year"][rows] - chains.step})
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
