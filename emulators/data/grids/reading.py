"""From gridded drivers and targets to a checked `Ensemble` of cell-years."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from emulators.core.types import Floats
from emulators.data.calendars import Ints
from emulators.data.ensemble import Ensemble
from emulators.data.grids.joining import Block, Join, checked_options
from emulators.data.grids.places import row_names
from emulators.data.grids.sources import GridSource, open_sources
from emulators.data.grids.splitting import Scenarios
from emulators.data.names import Names
from emulators.data.reading import checked_ensemble, requested
from emulators.data.space import SpaceLike
from emulators.errors import listing


def read_grid(
    source: GridSource,
    inputs: Names | None = None,
    outputs: Names | None = None,
    *,
    space: SpaceLike | None = None,
    units: Mapping[str, str] | None = None,
    rename: Mapping[str, str] | None = None,
    where: str | None = None,
    disturbed: int | str | None = None,
    initial_year: int | Mapping[str, int] | None = None,
    biome: str | None = None,
    split: str | None = None,
    keep_extremes: bool = False,
) -> Ensemble:
    """Join sources by cell and year, and check the rows. One warning counts any that were left out, and why.

    The result's `labels` hold each row's cell, and where known its lon, lat, year, scenario, biome and split.

    Args:
        source: A path, DataFrame or Dataset; a list of them; or a mapping from scenario names to those.
            A list may hold such a mapping beside the sources that all scenarios share.
        inputs: Names or patterns, as for `read`. A name that two files have is `stem.name`.
            Features such as `gdd0`, `vegc_init` and `tas_max` are derived if no source has them.
        outputs: Likewise.
        space: The inputs' ranges. By default, those of the rows.
        units: Units by name or pattern, in place of those that the sources state.
        rename: New names by old ones, such as `{"anpp.Total": "NPP"}`.
        where: A condition that rows must meet, such as `"year >= 1901 and lat > 50"`.
        disturbed: The year of the last disturbance, or the name of a column that holds it.
        initial_year: The year of the `*_init` pools, or of each by its name.
            By default, that before the disturbance, or else the first.
        biome: The column that names each cell's biome. `biome` and `veg_class` are found unasked.
        split: The column that puts each cell in training, validation or test. `split` is found unasked.
        keep_extremes: Keep finite values however far out they lie.
    """
    space, inputs, outputs = requested(space, inputs, outputs)
    options = checked_options(
        {"units": units, "rename": rename, "where": where, "biome": biome, "split": split}
        | {"disturbed": disturbed, "initial_year": initial_year}
    )
    with ExitStack() as stack:
        sources = open_sources(source, stack)
        join = Join(sources, inputs, outputs, options)
        blocks = list(join.blocks())
    scenarios = Scenarios(list(dict.fromkeys(block.scenario for block in blocks)))
    scenario = np.repeat([scenarios.names.index(one.scenario) for one in blocks], [len(one.cell) for one in blocks])
    cell = np.concatenate([block.cell for block in blocks])
    year = None if blocks[0].year is None else np.concatenate([np.asarray(block.year) for block in blocks])
    x, y = _stacked(blocks, slice(len(join.inputs))), _stacked(blocks, slice(len(join.inputs), None))
    del blocks

    if year is not None:
        rows = np.flatnonzero(scenarios.without_copies(scenario, cell, year, x, y))
        scenarios.warn_of_copies()
        # The same order, however the files were laid out.
        order = ((scenarios.ranks()[scenario] * len(join.cells.places) + cell) * (np.ptp(year) + 1) + year)[rows]
        rows = rows if (order[1:] > order[:-1]).all() else rows[np.argsort(order, kind="stable")]
        if not np.array_equal(rows, np.arange(len(cell))):
            scenario, cell, year, x, y = scenario[rows], cell[rows], year[rows], x.take(rows, 0), y.take(rows, 0)
    members, labels = describe_rows(join, scenarios, scenario, cell, year)
    label = listing((one.origin.label for one in sources), 3)
    ensemble = checked_ensemble(
        members, join.inputs, join.outputs, x, y, join.units, space, keep_extremes, label, labels, found=join.findings
    )
    return replace(ensemble, filtered=join.filtered, derived_with=join.derived_with)


def describe_rows(
    join: Join, scenarios: Scenarios, scenario: Ints, cell: Ints, year: Ints | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Each row's name and labels."""
    labels = {name: values[cell] for name, values in join.cells.labels().items()}
    labels |= {} if year is None else {"year": year}
    labels |= {name: words[scenario] for name, words in scenarios.labels().items()} if any(scenarios.names) else {}
    members = np.empty(len(cell), dtype=object)
    for number, name in enumerate(scenarios.titles()):
        rows = np.flatnonzero(scenario == number)
        members[rows] = row_names(join.cells.places, cell[rows], None if year is None else year[rows], name)
    return members, labels


def _stacked(blocks: list[Block], columns: slice) -> Floats:
    values = np.empty((sum(len(block.cell) for block in blocks), len(blocks[0].columns[columns])))
    done = 0
    for block in blocks:
        # Turned in pieces that stay in the cache.
        for start in range(0, len(block.cell), 4096):
            piece = np.array([column[start : start + 4096] for column in block.columns[columns]]).T
            values[done : done + len(piece)] = piece
            done += len(piece)
    return values
