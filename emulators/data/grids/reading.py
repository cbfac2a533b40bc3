"""`read_grid`: joining gridded sources by cell and year, a block of rows at a time, into an `Ensemble`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from emulators.core.types import Floats, Ints
from emulators.data.categories import Vocabulary
from emulators.data.ensemble import Ensemble, Finding, row_noun
from emulators.data.grids.parts import Keys, Origin, Part
from emulators.data.grids.places import Cells, Places, row_names
from emulators.data.grids.plan import BIOME, Catalogue, GridOptions, Layer, Lookup, Plan, check_same_units, layer_label
from emulators.data.grids.sources import GridSource, LongTable, Opened, open_sources
from emulators.data.grids.splitting import Scenarios
from emulators.data.grids.tables import DATE, WITHIN_YEAR, YEAR, has_cells, table_parts
from emulators.data.io.table import Table, tidy
from emulators.data.names import Names, named, names_in, respellings, select
from emulators.data.reading import Unchecked, chosen_columns, requested
from emulators.data.space import Space, SpaceLike
from emulators.errors import DataError, EmulatorError, check_choice, check_count, check_type, listing

MOST_NAMED = 8

BLOCK_ROWS = 2**18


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
    """Read gridded drivers and targets as rows of cell-years, joined by cell and year, and check them.

    One warning counts any rows that were left out, and says why.

    Args:
        source: A path, DataFrame or Dataset; a list of them; or a mapping from scenario names to those.
            A list may hold such a mapping beside the sources that all scenarios share. A path with fields,
            such as `runs/{management}_{rcp}/*.out`, gives a scenario for each set of values, and a column of each.
        inputs: Names or patterns, as for `read`. A name that two files have is `stem.name`.
            Features such as `gdd0`, `vegc_init` and `tas_max` are derived if no source has them.
            A column of text holds unordered categories, and so does `scenario`.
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

    Returns:
        An `Ensemble` with a row for each cell and year. Its `labels` hold each row's `cell`, and where known its `lon`,
        `lat`, `year`, `scenario`, `biome` and `split`. Its `aggregates`, and its summary, say which monthly or daily
        variables were summed over each year, and which were averaged.

    Raises:
        DataError: If a source cannot be read, a name is in none of them, their units differ, no row joins, or
            nothing tells whether columns Jan to Dec are to be summed or averaged.
        EmulatorError: If an option has the wrong type.

    Example:
        >>> soil = pd.DataFrame({"lon": [0.25, 0.75], "lat": 50.25, "clay": [0.1, 0.3]})
        >>> run = pd.DataFrame({"lon": [0.25, 0.25, 0.75], "lat": 50.25, "year": [1990, 1991, 1990], "C": [4, 5, 9]})
        >>> data = em.read_grid([soil, run], inputs=["clay", "year"], outputs=["C"])
        >>> data.x.tolist()
        [[0.1, 1990.0], [0.1, 1991.0], [0.3, 1990.0]]
    """
    space, inputs, outputs = requested(space, inputs, outputs)
    options = checked_options(
        {"units": units, "rename": rename, "where": where, "biome": biome, "split": split}
        | {"disturbed": disturbed, "initial_year": initial_year}
    )
    with ExitStack() as stack:
        sources = open_sources(source, stack)
        join = Join(sources, inputs, outputs, options, space)
        scenarios, scenario, cell, year, x, y = joined_rows(join)

    if year is not None:
        rows = np.flatnonzero(scenarios.without_copies(scenario, cell, year, x, y))
        scenarios.warn_of_copies()
        # The same order, however the files were laid out.
        order = ((scenarios.ranks()[scenario] * len(join.cells.places) + cell) * (np.ptp(year) + 1) + year)[rows]
        rows = rows if (order[1:] > order[:-1]).all() else rows[np.argsort(order, kind="stable")]
        if not np.array_equal(rows, np.arange(len(cell))):
            scenario, cell, year, x, y = scenario[rows], cell[rows], year[rows], x.take(rows, 0), y.take(rows, 0)
    members, labels = describe_rows(join, scenarios, scenario, cell, year)
    label = listing((opened.origin.label for opened in sources), 3)
    rows_read = Unchecked(label, members, join.inputs, join.outputs, x, y, join.units, {}, join.filtered, labels=labels)
    data = rows_read._replace(categories=join.words.categories).checked(space, keep_extremes, join.losses.findings)
    return replace(data.with_seen_categories(), derived_with=join.derived_with, aggregates=join.aggregates)


def joined_rows(join: "Join") -> tuple[Scenarios, Ints, Ints, Ints | None, Floats, Floats]:
    """All its rows: the scenarios, and each row's scenario, cell, year, inputs and outputs."""
    blocks = list(join.blocks())
    scenarios = Scenarios(list(dict.fromkeys(block.scenario for block in blocks)))
    scenario = np.concatenate([np.full(len(block.cell), scenarios.names.index(block.scenario)) for block in blocks])
    cell = np.concatenate([block.cell for block in blocks])
    year = None if blocks[0].year is None else np.concatenate([np.asarray(block.year) for block in blocks])
    x, y = _stacked(blocks, slice(len(join.inputs))), _stacked(blocks, slice(len(join.inputs), None))
    del blocks
    join.words.settle(x, join.inputs)
    return scenarios, scenario, cell, year, x, y


def checked_options(given: Mapping[str, Any]) -> GridOptions:
    """The options that are not None, with their types checked."""
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        check_choice("option", name, (option.name for option in fields(GridOptions)))
        if name in ("units", "rename"):
            if not isinstance(value, Mapping):
                raise EmulatorError(f"{name} must be a mapping from the names of columns, not {value!r}.")
            options[name] = {tidy(key): tidy(text) for key, text in value.items()}
        elif name == "initial_year" and isinstance(value, Mapping):
            options[name] = {tidy(key): check_count(name, year, -1_000_000, 1_000_000) for key, year in value.items()}
        elif name == "initial_year" or (name == "disturbed" and not isinstance(value, str)):
            options[name] = check_count(name, value, -1_000_000, 1_000_000)
        else:
            check_type(name, value, str)
    return GridOptions(**options)


def as_trained(trained: Ensemble | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, and otherwise those that keep derived features what they were in training."""
    recorded = {} if trained is None else trained.derived_with
    return {**given, **{name: value for name, value in recorded.items() if given.get(name) is None}}


class RowBlock(NamedTuple):
    """Some joined rows of one scenario."""

    scenario: str
    cell: Ints
    """Positions among `Join.cells`."""
    year: Ints | None
    columns: list[Floats]
    """The inputs, then the outputs."""


class Losses:
    """The rows that were left out: for each reason, a count and the first few."""

    def __init__(self) -> None:
        self._named: dict[tuple[str, bool], list[Finding]] = {}

    def add(self, reason: str, keys: Keys, scenario: str, count: int | None = None) -> None:
        """`keys` may be only the first of `count` rows."""
        count = len(keys.cell) if count is None else count
        names = row_names(*keys.take(np.arange(min(len(keys.cell), MOST_NAMED))), scenario).tolist() or ["some"]
        found = [Finding(name, reason, "", True) for name in names[:count]]
        self.extend([*found[:-1], found[-1]._replace(rows=count - len(found) + 1)] if count else [])

    def extend(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            named = self._named.setdefault((finding.reason, finding.left_out), [])
            if len(named) < MOST_NAMED:
                named.append(finding)
            else:
                named[-1] = named[-1]._replace(rows=named[-1].rows + finding.rows)

    def add_partial_years(self, part: Part) -> None:
        for year in part.partial_years:
            reason = f"in a year that {part.origin.label} has only part of"
            self.extend([Finding(str(year), reason, "", True, int(part.filled(next(iter(part.units))).sum()))])

    @property
    def findings(self) -> list[Finding]:
        return [finding for named in self._named.values() for finding in named]


class Join:
    """An inner join of gridded sources on cell and year.

    With `outputs`, names may be patterns. With `bounded`, the longest table is read a batch at a time.
    """

    def __init__(
        self,
        sources: Sequence[Opened],
        inputs: list[str],
        outputs: list[str],
        options: GridOptions,
        space: Space | None = None,
        *,
        bounded: bool = False,
    ):
        self.options = options
        self.cells = Cells()
        self.losses = Losses()
        self.filtered = 0
        self._long = _to_batch(sources) if bounded else []
        self._parts = [part for source in sources if source not in self._long for part in source.parts()]
        self._declared = [source.origin.scenario for source in sources if not _has_scenarios(source)]
        batch = next(self._batches())
        first = next(self._catalogues(batch))
        if spelt := _in_other_case(first, [*inputs, *outputs]):
            self.options = replace(options, rename={**options.rename, **spelt})
            first = next(self._catalogues(batch))
        self.inputs, self.outputs = _chosen(first, inputs, outputs) if outputs else (inputs, [])
        self.words = Vocabulary(space.spelt_as(self.inputs).categories if space else {})
        for name in self.inputs:
            if name not in self.words and (recipe := first.recipe(name)).holds_words:
                if space is None:
                    self.words.add(name)
                elif recipe.kind == "scenario":
                    raise DataError(f"The space gives bounds for {name!r}. List its categories instead.")
        if batch and not _leads(batch, Plan(first, self.inputs, self.outputs, batch)):
            self._long, self._parts = [], [part for source in sources for part in source.parts()]
        self.units: dict[str, str] = {}
        self.stated_in: dict[str, str] = {}
        """The source that each column's units come from."""
        self.aggregates: dict[str, str] = {}
        """`sum` or `mean`, for each column that was made yearly with no word from the user."""
        self.leads: list[Part] = []
        """The parts that gave the rows. Of a long table, only the first batch is kept."""
        self._initial_years: dict[str, int] = {}
        self._counts_from_disturbance = False
        self._causes: dict[str, str] = {}
        self._labels: dict[str, str] = {}
        self._joined: Counter[str] = Counter()
        self._companions: dict[Part, tuple[str, bool]] = {}
        """A column of each, and whether it only drives the outputs."""

    @cached_property
    def most_rows(self) -> int:
        """No more than this, and often far fewer, as a grid is mostly sea."""
        long = [(source.origin, source.content) for source in self._long if isinstance(source.content, LongTable)]
        tagged = [origin.scenario or named(table.names, ["scenario"]) for origin, table in long]
        rows = sum(
            table.rows * (1 if own else len(self._scenarios)) for (_, table), own in zip(long, tagged, strict=True)
        )
        for catalogue in self._catalogues([]) if all(tagged) else ():
            # A scenario whose targets are in a long table has no plan without them.
            with suppress(DataError) if long else nullcontext():
                rows += sum(map(len, Plan(catalogue, self.inputs, self.outputs).lead))
        return rows

    def blocks(self) -> Iterator[RowBlock]:
        """One pass. The counts and findings are complete at its end."""
        done = set()
        for batch in self._batches() if self._long else ():
            for catalogue in self._catalogues(batch):
                done.add(catalogue.scenario)
                yield from self._scenario(catalogue, batch)
        for catalogue in self._catalogues([]):
            if not done or catalogue.scenario in set(self._run) - done:
                yield from self._scenario(catalogue, [])
        self._finish()

    def _scenario(self, catalogue: Catalogue, batch: list[Part]) -> Iterator[RowBlock]:
        plan = Plan(catalogue, self.inputs, self.outputs, batch, self.words)
        if batch and not _leads(batch, plan):
            raise DataError(f"{batch[0].origin.label} is read in batches, so it must give the rows of every scenario.")
        if self.leads and (self.leads[0].years is None) != (plan.lead[0].years is None):
            raise DataError(f"Only one of {self.leads[0].origin.label} and {layer_label(plan.lead)} has years.")
        self._note_units(plan)
        self.aggregates |= {name: recipe.aggregate for name, recipe in plan.recipes.items() if recipe.aggregate}
        self._labels.setdefault(catalogue.scenario, layer_label(plan.lead))
        initial = any(recipe.kind == "initial" for recipe in plan.recipes.values())
        self._note_years(plan)
        for part in plan.lead:
            if not batch or not self.leads:
                self.leads.append(part)
            yield from self._blocks_of(plan, part, self._history if initial else [])

    def _blocks_of(self, plan: Plan, part: Part, history: Sequence[Part]) -> Iterator[RowBlock]:
        scenario = plan.catalogue.scenario
        empty, present = np.zeros(part.shape[0], dtype=np.int64), np.zeros(part.shape[0], dtype=bool)
        last_empty = np.zeros(part.shape[0], dtype=np.int64)
        self.losses.add_partial_years(part)
        for at in part.pieces(BLOCK_ROWS):
            rows = Lookup(plan, part, at, history)
            self._mark_used(plan, rows)
            if part.masked and plan.defining:
                defining = rows.values([plan.recipes[name] for name in plan.defining])
                nothing = np.logical_and.reduce([np.isnan(values) for values in defining])
                if nothing.any():
                    empty += np.bincount(rows.keys.cell[nothing], minlength=len(empty))
                    last_empty[rows.keys.cell[nothing]] = at[nothing]
                rows.keep(~nothing)
                present[rows.keys.cell] = True
            if self.options.where and len(rows):
                meets = rows.meeting(self.options.where)
                self.filtered += int((~meets).sum())
                rows.keep(meets)
            for layer in (layer for layer in plan.layers if layer != plan.lead):
                if not (within := rows.within(layer)).all():
                    self.losses.add(f"with no row in {layer_label(layer)}", rows.keys.take(~within), scenario)
                    if not within.any() and scenario not in self._causes:
                        self._causes[scenario] = _why_no_row_joins(part, layer)
                    rows.keep(within)
            if len(rows):
                yield self._block(plan, rows)
        reason = "with no values, in a cell that has some in other years"
        self.losses.add(reason, part.keys(last_empty[present & (empty > 0)]), scenario, int(empty[present].sum()))

    def _block(self, plan: Plan, rows: Lookup) -> RowBlock:
        places, cell, year = rows.keys
        read = zip(plan.recipes, rows.values(list(plan.recipes.values())), strict=True)
        values = [self.words.numbers(name, column) if name in self.words else column for name, column in read]
        block = RowBlock(plan.catalogue.scenario, self.cells.positions(places)[cell], year, values)
        self._joined[block.scenario] += len(rows)
        if plan.split and self.outputs:
            self.cells.note_all("split", block.cell, rows.values([plan.split])[0])
        if plan.biome and self.outputs:
            rows.keep((self.cells.known("biome") == "")[block.cell] & (np.diff(cell, prepend=-1) != 0))
            self.cells.note_first("biome", self.cells.positions(places)[rows.keys.cell], rows.values([plan.biome])[0])
        return block

    def _mark_used(self, plan: Plan, rows: Lookup) -> None:
        """A table of cells or of years is only looked up. Others should have the same rows as the lead."""
        for layer in plan.layers:
            if (
                layer != plan.lead
                and layer[0].places is not None
                and (layer[0].years is None) == (rows.keys.year is None)
            ):
                column = next(recipe.wanted[0].column for recipe in plan.recipes.values() if recipe.layer == layer)
                drives = bool(self.outputs) and all(plan.recipes[name].layer != layer for name in self.outputs)
                for part in (part for part in layer if part in self._parts):
                    at = rows.at(part)
                    part.mark_used(at[at >= 0])
                    self._companions.setdefault(part, (column, drives))

    def _finish(self) -> None:
        for scenario, cause in self._causes.items():
            if not self._joined[scenario]:
                raise DataError(cause)
        # A condition may leave out a whole scenario, but not all of them.
        empty = [label for scenario, label in self._labels.items() if not self._joined[scenario]]
        if len(empty) == len(self._labels) or (empty and not self.filtered):
            sources = listing(dict.fromkeys(empty), 3)
            fault = f"meets the condition {self.options.where!r}" if self.filtered else "has any values"
            raise DataError(f"No row of {sources} {fault}.")
        for part, (column, drives) in self._companions.items():
            count, examples = part.unused(column, or_sea=drives)
            reason = f"in {part.origin.label} but not in {layer_label(tuple(self.leads))}"
            self.losses.add(reason, part.keys(examples), part.origin.scenario, count)

    @property
    def findings(self) -> list[Finding]:
        return self.losses.findings

    @property
    def noun(self) -> str:
        """What messages call a row."""
        return row_noun(["cell"] if self.leads[0].years is None else ["cell", "year"])

    @property
    def derived_with(self) -> dict[str, Any]:
        """The options that would give the derived features the same meaning in other files."""
        used: dict[str, Any] = {"disturbed": self.options.disturbed} if self._counts_from_disturbance else {}
        by_name = isinstance(self.options.initial_year, Mapping)
        if years := set(self._initial_years.values()):
            used["initial_year"] = years.pop() if len(years) == 1 and not by_name else self._initial_years
        return used

    def _note_years(self, plan: Plan) -> None:
        for name, recipe in plan.recipes.items():
            year = plan.initial_year(recipe, self._history) if recipe.kind == "initial" else None
            if year is not None:
                self._initial_years.setdefault(name, year)
            elif recipe.kind in ("initial", "timer"):
                self._counts_from_disturbance = True

    def _note_units(self, plan: Plan) -> None:
        for name, recipe in plan.recipes.items():
            if recipe.units:
                label = layer_label(recipe.layer)
                first = self.units.setdefault(name, recipe.units), self.stated_in.setdefault(name, label)
                check_same_units(name, recipe.units, label, *first)

    def _batches(self) -> Iterator[list[Part]]:
        if not self._long:
            yield []
        for origin, table in self._tables():
            yield table_parts(table, origin)

    def _tables(self) -> Iterator[tuple[Origin, Table]]:
        for source in self._long:
            assert isinstance(source.content, LongTable)
            yield from ((source.origin, table) for table in source.content.batches(BLOCK_ROWS))

    @property
    def _run(self) -> list[str]:
        """The scenarios that were named, or that have cells. A yearly table may know of more."""
        placed = (part.origin.scenario for part in self._parts if part.places is not None)
        return list(dict.fromkeys(filter(None, (*self._declared, *placed))))

    @property
    def _scenarios(self) -> list[str]:
        return self._run or _tags(self._parts) or [""]

    def _catalogues(self, batch: list[Part]) -> Iterator[Catalogue]:
        for scenario in _tags(batch) or self._scenarios:
            parts = [part for part in (*batch, *self._parts) if part.origin.scenario in (scenario, "")]
            yield Catalogue(parts, scenario, self.options)

    @cached_property
    def _history(self) -> list[Part]:
        """Where the initial pools are. Of a long table, a first pass keeps the years that may be initial."""
        given, disturbed = self.options.initial_year, self.options.disturbed
        if self._long and isinstance(disturbed, str) and given is None:
            raise DataError(
                f"{self._long[0].origin.label} is too long to look up each cell's own initial year in. "
                "Give initial_year=, or put the initial pools in a table of their own."
            )
        wanted = [*given.values()] if isinstance(given, Mapping) else [] if given is None else [given]
        wanted += [disturbed - 1] if isinstance(disturbed, int) else []
        kept: list[tuple[float, list[Part]]] = []
        first = np.inf
        for origin, table in self._tables():
            years = np.floor(table.numbers(named(table.names, YEAR) or "year"))
            first = min(first, years.min())
            kept = [pair for pair in kept if pair[0] in (first, *wanted)]
            kept += [
                (year, table_parts(table.take(years == year), origin)) for year in {first, *wanted} if year in years
            ]
        return [*(part for _, parts in kept for part in parts), *self._parts]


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


def _why_no_row_joins(lead: Part, layer: Layer) -> str:
    """Why no row of `lead` is in `layer`."""
    ours, theirs = lead.origin.label, layer_label(layer)
    start = f"No row of {ours} joins {theirs}"
    if lead.years is not None and layer[0].years is not None:
        years = np.concatenate([part.years for part in layer if part.years is not None])
        if not np.isin(lead.years, years).any():
            spans = [f"{own.min()} to {own.max()}" for own in (lead.years, years)]
            return f"{start}: its years are {spans[0]}, and those of the other are {spans[1]}."
    own, other = lead.places, layer[0].places
    if own is None or other is None or any((part.cells_of(own) >= 0).any() for part in layer):
        return f"{start}: they share cells and years, but no cell in the same year."
    if own.lon is None or own.lat is None or other.lon is None or other.lat is None:
        names = [() if cells.names is None else cells.names[:4] for cells in (own, other)]
        return f"{start}: its cells have names such as {listing(names[0])}, and the other's {listing(names[1])}."
    some = own.take(np.flatnonzero(own.ids >= 0)[:1000])
    if (other.find(Places(ours, some.lat, some.lon)) >= 0).mean() > 0.5:
        return f"{start}, but they would with lon and lat exchanged. One of them has the two the wrong way round."
    distance, nearest = other.nearest(some)
    best = np.array([distance[:, 0].argmin()])
    return (
        f"{start}: they share no cell. The nearest are {some.take(best).words()[0]} and "
        f"{other.take(nearest[best]).words()[0]}, {distance[best[0], 0]:.3g}° apart. Nothing is interpolated. "
        "Put both on one grid, and check that both give the centres of the cells."
    )


def _tags(parts: Sequence[Part]) -> list[str]:
    return list(dict.fromkeys(part.origin.scenario for part in parts if part.origin.scenario))


def _leads(batch: Sequence[Part], plan: Plan) -> bool:
    return all(any(part.places is batched.places for batched in batch) for part in plan.lead)


def _has_scenarios(source: Opened) -> bool:
    return isinstance(source.content, LongTable) and bool(named(source.content.names, ["scenario"]))


def _to_batch(sources: Sequence[Opened]) -> list[Opened]:
    """The longest table of cells with one row a year, and the others with its columns."""
    tables = [(source, source.content) for source in sources if isinstance(source.content, LongTable)]
    tables = [pair for pair in tables if has_cells(pair[1].names) and not named(pair[1].names, (*WITHIN_YEAR, *DATE))]
    if not tables:
        return []
    names = set(max(tables, key=lambda pair: (bool(named(pair[1].names, YEAR)), pair[1].rows))[1].names)
    alike = [pair for pair in tables if set(pair[1].names) == names]
    alone = len(alike) == len(sources) or named(names, YEAR)
    return [source for source, _ in alike] if alone and sum(table.rows for _, table in alike) > BLOCK_ROWS else []


def _in_other_case(catalogue: Catalogue, wanted: list[str]) -> dict[str, str]:
    """The wanted name of each column that differs only in case. A feature that can be derived comes first."""
    spelt = {
        old: new for old, new in respellings(catalogue.names, names_in(wanted)).items() if old in catalogue.holders
    }
    for old, new in list(spelt.items()):
        with suppress(DataError):
            if catalogue.find(new):
                del spelt[old]
    return spelt


def _chosen(catalogue: Catalogue, inputs: list[str], outputs: list[str]) -> tuple[list[str], list[str]]:
    """Patterns pass over derived features, the biome and the split."""
    labels = catalogue.label(catalogue.options.biome, BIOME), catalogue.label(catalogue.options.split, ["split"])
    names = [name for name in catalogue.names if name not in {label.wanted[0].column for label in labels if label}]
    for name in (*inputs, *outputs):
        if name not in names and (catalogue.find(name) or not set(name) & set("*?[:!")):
            catalogue.recipe(name)
            names.append(name)
    for pattern in catalogue.options.units:
        if pattern not in catalogue.holders and pattern not in names and not catalogue.find(pattern):
            select(pattern, [*names, *catalogue.holders], "column")
    return chosen_columns(inputs, outputs, names)


def _stacked(blocks: list[RowBlock], columns: slice) -> Floats:
    values = np.empty((sum(len(block.cell) for block in blocks), len(blocks[0].columns[columns])))
    done = 0
    for block in blocks:
        # Turned in pieces that stay in the cache.
        for start in range(0, len(block.cell), 4096):
            piece = np.array([column[start : start + 4096] for column in block.columns[columns]]).T
            values[done : done + len(piece)] = piece
            done += len(piece)
    return values
