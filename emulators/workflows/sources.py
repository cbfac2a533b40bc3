"""Reading what `data` names, as runs, a grid or a stream, and finding the rows that can test an emulator."""

from dataclasses import asdict, replace
from typing import NamedTuple

from emulators.data.ensemble import Ensemble, describe_aggregates
from emulators.data.grids.chains import Chains
from emulators.data.grids.reading import as_trained, read_grid
from emulators.data.grids.sources import has_cell_years
from emulators.data.grids.splitting import SHARE, split_cells
from emulators.data.grids.streaming import stream
from emulators.data.grids.templates import is_template
from emulators.data.grids.weights import cell_weights
from emulators.data.io.formats import read_table
from emulators.data.reading import read
from emulators.emulator import Emulator
from emulators.errors import EmulatorError
from emulators.validation.cross_validation import in_other_scenarios, is_unseen, shared_cells
from emulators.workflows.config import given, overridden, paths, with_keys
from emulators.workflows.keys import Sources
from emulators.workflows.study import DataKeys, SplitKeys, StudyKeys

_FOR_RUNS = ("key", "weights", "periods", "first_run")
_FOR_GRIDS = ("rename", "disturbed", "initial_year", "biome", "split")


class Sides(NamedTuple):
    train: Ensemble
    validation: Ensemble | None = None
    test: Ensemble | None = None


def is_grid(source: Sources | None, grid: bool | None, default: bool) -> bool:
    """Whether `data.path` is a grid, by its scenarios or by `data.grid`."""
    items = source if isinstance(source, list) else [source]
    scenarios = any(isinstance(item, dict) or is_template(item) for item in items)
    if scenarios and grid is False:
        raise EmulatorError("data.path names scenarios, which only a grid has. Leave data.grid out.")
    return scenarios or (default if grid is None else grid)


def holds_grid(data: DataKeys) -> bool:
    """Where the keys do not say, the files decide, unless a key is given that only runs have."""
    if data.grid is not None or is_grid(data.path, None, False):
        return is_grid(data.path, data.grid, False)
    return not given(_FOR_RUNS, data) and has_cell_years(paths(data.path))


def has_cells(emulator: Emulator) -> bool:
    return "cell" in emulator.training_data().labels


def refuse_keys(data: object, names: tuple[str, ...], reason: str) -> None:
    if idle := list(given(names, data)):
        raise EmulatorError(f"data.{idle[0]} {reason}")


def _read_rows(data: DataKeys, collapsed: str | None = None) -> Ensemble:
    if not data.stream:
        refuse_keys(data, ("scratch",), "is for a stream. Add data.stream=true.")
    if not (data.stream or data.grid):
        refuse_keys(data, _FOR_GRIDS, "is for rows that are cells. Add data.grid=true.")
        return with_keys(read, data)(data.path, collapsed=collapsed)
    refuse_keys(data, _FOR_RUNS, "is for a table of runs, not for a grid or a stream.")
    if data.stream:  # It hands these to the reader of grids.
        return with_keys(stream, data)(data.path, **given(("where", "units", *_FOR_GRIDS), data))
    return with_keys(read_grid, data)(data.path)


def read_sides(study: StudyKeys) -> Sides:
    """A grid or a stream is split. A table of runs is all for training."""
    if study.state:
        if study.data.stream or study.data.grid is False:
            raise EmulatorError("state needs a grid's cells and years in memory. Leave data.stream and data.grid out.")
        # The fit holds out rollouts of its own, so validation cells would only be lost to it.
        split = replace(study.split, validation=study.split.validation or 0.0)
        return _split(_read_rows(replace(study.data, grid=True)), split)
    data = study.data if study.data.stream else replace(study.data, grid=holds_grid(study.data))
    if data.grid and not is_grid(study.data.path, study.data.grid, False):
        print("data.path is read as a grid, as its places repeat over time. data.grid=false reads it as runs.")
    if data.stream or data.grid:
        return _split(_read_rows(data), study.split)
    if key := overridden("split") or (study.split.held_out_scenarios and "split.held_out_scenarios"):
        raise EmulatorError(f"{key} divides cells. Add data.grid=true, or choose runs with data.where.")
    return Sides(_read_rows(data, study.failures.collapsed))


def _split(rows: Ensemble, split: SplitKeys) -> Sides:
    # Unasked, no cell is taken from so few that a tenth is less than one. The fit is scored by folds of cells.
    cells = len(set(rows.labels["cell"].tolist())) if "cell" in rows.labels else 0
    few = 0 < cells * SHARE < 1 and not (rows.stream and cells == 1)
    shares = {"validation": 0.0, "test": 0.0} if few else {}
    train, *others = with_keys(split_cells, split)(rows, **shares | given(shares, split))
    return Sides(train, *(side if len(side) else None for side in others))


def check_weights(study: StudyKeys, test: Ensemble | None) -> None:
    """Refuse before a long fit the weights that could not be used after it."""
    if keys := list(given(("weights", "resolution"), study.analysis)):
        if test is None or "cell" not in test.labels:
            raise EmulatorError(
                f"analysis.{keys[0]} is for the scores of a grid's test rows, and there are none. "
                "Give split.test or split.held_out_scenarios. For a field, use data.weights."
            )
        with_keys(cell_weights, study.analysis)(test)


def read_test(study: StudyKeys, emulator: Emulator) -> Ensemble | None:
    """The rows of `data.path` to score on. Of the grid that the emulator learned from, those are its test cells."""
    grid = is_grid(study.data.path, study.data.grid, has_cells(emulator))
    fitted = [name for name in emulator.outputs if name not in emulator.derived]
    outputs = study.data.outputs or (fitted if grid or study.data.stream else _present(study.data, emulator) or fitted)
    data = replace(study.data, **as_trained(emulator.data if grid else None, vars(study.data)))
    rows = _read_rows(
        replace(data, inputs=emulator.forcing, outputs=outputs, space=None, weights=None, grid=grid),
        study.failures.collapsed,
    )
    for sentence in describe_aggregates(rows.aggregates):
        print(sentence)
    if _learned_from(emulator, rows):
        # These files need not have the scenarios that were held out.
        recorded = SplitKeys(**emulator.config.get("split", asdict(study.split)))
        test = _split(rows, replace(recorded, held_out_scenarios=None)).test
        if test is None and (other := in_other_scenarios(emulator, rows)).any():
            print("The emulator was trained on these cells, so it is scored on the scenarios that it has not seen.")
            return rows.take(other)
        if test is not None and not _learned_from(emulator, test):
            print("The emulator was trained on part of data.path, so it is scored on the test side of its split.")
            return test
    unseen = is_unseen(emulator, rows)
    if emulator.dynamics and unseen.any():  # The row that a chain starts from is no training row, but tests nothing.
        chains = Chains.of(rows.labels, emulator.dynamics.step)
        unseen = unseen[chains.rows[chains.follows]] if chains.follows.any() else unseen
    if unseen.any():
        return rows
    print(f"The emulator was trained on all the {rows.noun}s in data.path, so it keeps the scores it was saved with.")
    return None


def _learned_from(emulator: Emulator, rows: Ensemble) -> bool:
    """Whether rows that can be split share a cell with the training rows, or else are a stream that shares a row."""
    if "cell" in rows.labels and has_cells(emulator):
        return bool(shared_cells(emulator, rows).any())
    return rows.stream is not None and not is_unseen(emulator, rows).all()


def _present(data: DataKeys, emulator: Emulator) -> list[str]:
    tables = [read_table(path, along=[data.key or "", *emulator.inputs], or_years=True) for path in paths(data.path)]
    tables = [table.spelt_as([*emulator.inputs, *emulator.outputs]) for table in tables]
    columns = {name for table in tables for name in (*table.names, *table.fields)}
    return [name for name in emulator.outputs if name in columns]
