"""The plan of a join: what each name means in a scenario, and which source gives its rows."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from emulators.core.types import Floats, Ints
from emulators.data.conditions import words_in
from emulators.data.coordinates import LATITUDE, LONGITUDE
from emulators.data.grids.parts import AGGREGATES, FEATURES, Keys, Part, Wanted, aggregate
from emulators.data.io.table import Table
from emulators.data.names import named, refuse_repeats, respellings
from emulators.data.selection import rows_meeting
from emulators.data.units import units_conflict
from emulators.errors import DataError, listing, unknown

Layer = tuple[Part, ...]
"""Parts with the same columns and no row in common, such as one file for each decade."""

TIMER = "time_since_disturbance"
BIOME = ("biome", "biomes", "veg_class")


@dataclass(frozen=True, kw_only=True)
class GridOptions:
    """What `read_grid`, `stream` and `predict_grid` all take. `read_grid` describes them."""

    units: Mapping[str, str] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    disturbed: int | str | None = None
    initial_year: int | Mapping[str, int] | None = None
    biome: str | None = None
    split: str | None = None


class Recipe(NamedTuple):
    """How to get one value for each row."""

    kind: str
    """`column`; `agreed`, where several columns are equal; `initial`; `timer`; `lon`, `lat`, `year` or `scenario`."""
    layer: Layer = ()
    wanted: tuple[Wanted, ...] = ()
    units: str = ""
    year: int | None = None
    """Of an initial pool, if it was given."""
    aggregate: str = ""
    """`sum` or `mean`, if that was chosen for the user."""

    def as_text(self) -> "Recipe":
        return self._replace(wanted=(Wanted(self.wanted[0].column, as_text=True),)) if self.wanted else self

    @property
    def holds_words(self) -> bool:
        stored = self.kind == "column" and self.wanted[0].reduce is None
        return self.kind == "scenario" or (stored and self.layer[0].holds_words(self.wanted[0].column))


def layer_label(layer: Layer) -> str:
    """A layer's source, as messages name it."""
    return listing(dict.fromkeys(part.origin.label for part in layer), 1)


def check_same_units(name: str, units: str, label: str, other: str, other_label: str) -> None:
    """Refuse a column that two sources give in different units."""
    if units_conflict(units, other):
        raise DataError(
            f"{name!r} is in {units!r} in {label}, but in {other!r} in {other_label}. Convert it, or if these are "
            "the same, state one spelling with units=."
        )


class Catalogue:
    """The columns that one scenario's sources hold, and the features that can be derived from them."""

    def __init__(self, parts: Sequence[Part], scenario: str, options: GridOptions):
        self.scenario, self.options = scenario, options
        self.layers = _layers(parts)
        self.holders: dict[str, list[Layer]] = {}
        for layer in self.layers:
            for column in layer[0].units:
                self.holders.setdefault(column, []).append(layer)
        refuse_repeats(options.rename.values(), "The new names")
        self._old_names = {new: old for old, new in options.rename.items()}

    @property
    def names(self) -> list[str]:
        """What patterns choose from. A name that two sources have is `stem.name`."""
        own = [
            f"{layer[0].origin.stem}.{column}" if len(self.holders[column]) > 1 else column
            for layer in self.layers
            for column in layer[0].units
        ]
        return list(dict.fromkeys([*(self.options.rename.get(name, name) for name in own), *self._old_names]))

    def label(self, given: str | None, usual: Sequence[str]) -> Recipe | None:
        """A column of words, such as the biome. It may be in several sources."""
        name = named(self.names, usual) or named(self.holders, usual) if given is None else given
        if not name:
            return None
        found = (self.holders[name][0], name) if name in self.holders else self._column(name)
        if found is None:
            raise self._unknown(name)
        return Recipe("column", found[0], (Wanted(found[1], as_text=True),))

    def recipe(self, name: str) -> Recipe:
        if found := self.find(name):
            return found
        raise self._unknown(name)

    def find(self, name: str) -> Recipe | None:
        """A stored yearly column always wins over anything derived."""
        found = self._column(name)
        if found and found[0][0].steps_a_year == 1:
            return Recipe("column", found[0], (Wanted(found[1]),), self._units(*found, name))
        if recipe := self._feature(name):
            return recipe
        base, _, how = (name, "", "") if found else self._old_names.get(name, name).rpartition("_")
        found = found or (self._column(base) if how in AGGREGATES else None)
        if found and found[0][0].steps_a_year > 1:
            layer, column = found
            unnamed_in = layer_label(layer) if layer[0].unnamed else ""
            chosen, reduce, units = aggregate(how, self._units(layer, column, base), (column, base), unnamed_in)
            stated = self.options.units.get(name) if how else None
            return Recipe("column", layer, (Wanted(column, reduce),), stated or units, aggregate="" if how else chosen)
        pool = self.find(named(self.names, [base.casefold()]) or base) if how == "init" else None
        if pool and pool.kind == "column" and pool.layer[0].years is not None:
            years = self.options.initial_year
            year = years.get(name) if isinstance(years, Mapping) else years
            return pool._replace(kind="initial", units=self.options.units.get(name, pool.units), year=year)
        if name == TIMER:
            if self.options.disturbed is None:
                raise DataError(f"No source has {TIMER}. To derive it, give the year of the disturbance as disturbed=.")
            return Recipe("timer", units="yr")
        keys = {**dict.fromkeys(LONGITUDE, "lon"), **dict.fromkeys(LATITUDE, "lat"), "year": "year"}
        keys |= {"scenario": "scenario"} if self.scenario else {}
        return Recipe(keys[name.casefold()]) if name.casefold() in keys else self._by_scenario(name)

    def _column(self, name: str) -> tuple[Layer, str] | None:
        name = self._old_names.get(name, name)
        column, layers = name, self.holders.get(name, [])
        for dot in () if layers else re.finditer(r"\.", name):
            stem, column = name[: dot.start()], name[dot.end() :]
            holders = self.holders.get(column, [])
            # `cpool.Total` serves for cpool_rcp26.out and cpool_rcp85.out alike.
            layers = [layer for layer in holders if layer[0].origin.stem == stem]
            if layers := layers or [layer for layer in holders if stem and layer[0].origin.stem.startswith(stem)]:
                break
        if len(layers) > 1:
            choices = dict.fromkeys(f"{layer[0].origin.stem}.{column}" for layer in layers)
            mend = f"Write one of: {listing(choices)}" if len(choices) > 1 else "If they are scenarios, name each one"
            raise DataError(f"{column!r} is in each of {listing(map(layer_label, layers))}, for the same rows. {mend}.")
        return (layers[0], column) if layers else None

    def _feature(self, name: str) -> Recipe | None:
        if name not in FEATURES:
            return None
        feature = FEATURES[name]
        standard = {own[0].standard_names.get(key): key for key, layers in self.holders.items() for own in layers}
        names = (named([*self.holders, *self._old_names], [usual]) or standard.get(usual) for usual in feature.sources)
        found = [(usual, at) for usual in names if usual and (at := self._column(usual))]
        if not found:
            return None
        source, (layer, column) = next((pair for pair in found if pair[1][0][0].steps_a_year > 1), found[0])
        units, steps = self._units(layer, column, source), min(part.steps_a_year for part in layer)
        reduce = feature.made_from(name, column, units, steps, layer_label(layer))
        return Recipe("column", layer, (Wanted(column, reduce),), feature.units)

    def _by_scenario(self, name: str) -> Recipe | None:
        """`co2` from a column `co2_ssp126`, or from a column `ssp126` of a yearly table with co2 in its file's name."""
        for layer in self.layers:
            part = layer[0]
            titled = part.places is None and name.casefold() in re.split(r"[\W_]", part.origin.stem.casefold())
            own = {_bare(column[len(name) :]): column for column in part.units if column.startswith(f"{name}_")}
            own = own or ({_bare(column): column for column in part.units} if titled else {})
            columns = [own[_bare(self.scenario)]] if _bare(self.scenario) in own else list(own.values())
            if columns and part.steps_a_year == 1 and (_bare(self.scenario) in own or part.places is None):
                return Recipe("agreed", layer, tuple(map(Wanted, columns)), self._units(layer, columns[0], name))
        return None

    def _units(self, layer: Layer, column: str, name: str) -> str:
        for pattern, units in reversed(list(self.options.units.items())):
            if any(spelt == pattern or fnmatchcase(spelt, pattern) for spelt in (name, column)):
                return units
        for part in layer[1:]:
            check_same_units(
                column, part.units[column], part.origin.label, layer[0].units[column], layer_label(layer[:1])
            )
        return layer[0].units[column]

    def _unknown(self, name: str) -> DataError:
        name = self._old_names.get(name, name)
        for layer in self.layers:
            if name in layer[0].refused:
                return DataError(layer[0].refused[name])
        start = f"In {self.scenario}: " if self.scenario else ""
        if name in FEATURES:
            return DataError(
                f"{start}There is no column {name!r}, and nothing to derive it from, such as "
                f"{listing(FEATURES[name].sources[:3])}. Give your variable one of those names with rename=."
            )
        return DataError(start + unknown("column", name, [own for own in self.names if own not in self._old_names]))


def _bare(name: str) -> str:
    """`SSP2-4.5` is `ssp245`."""
    return re.sub(r"[\W_]", "", name.casefold())


def _layers(parts: Sequence[Part]) -> list[Layer]:
    def kind(part: Part) -> tuple[object, ...]:
        return set(part.units), part.places is None, part.years is None, part.steps_a_year == 1

    layers: list[list[Part]] = []
    for part in parts:
        fitting = (layer for layer in layers if kind(layer[0]) == kind(part) and not any(map(part.overlaps, layer)))
        if layer := next(fitting, None):
            layer.append(part)
        else:
            layers.append([part])
    return list(map(tuple, layers))


class Plan:
    """A recipe for each input and output of one scenario, and the layer, `lead`, that gives the rows."""

    def __init__(
        self,
        catalogue: Catalogue,
        inputs: Sequence[str],
        outputs: Sequence[str],
        batched: Sequence[Part] = (),
        text: Container[str] = (),
    ):
        """If some parts are only a batch of a long table, the rows must be theirs. Inputs in `text` hold words."""
        self.catalogue, self.options = catalogue, catalogue.options
        self.recipes = {name: catalogue.recipe(name) for name in (*inputs, *outputs)}
        self.recipes |= {name: self.recipes[name].as_text() for name in inputs if name in text}
        self.biome = catalogue.label(self.options.biome, BIOME)
        self.split = catalogue.label(self.options.split, ["split"])
        direct = [self.recipes[name].layer for name in (*outputs, *inputs) if self.recipes[name].kind != "initial"]
        self.layers = list(dict.fromkeys(filter(None, direct)))
        """Those that a row must be in."""
        self.lead = self._lead(batched)
        timed = [name for name, recipe in self.recipes.items() if recipe.kind in ("timer", "year")]
        if timed and self.lead[0].years is None:
            raise DataError(f"{timed[0]} needs the years, and {layer_label(self.lead)} has none.")
        if outputs and (fixed := [name for name in outputs if not self._varies_as_rows(self.recipes[name])]):
            raise DataError(f"The output {listing(fixed)} must have a value for each cell and year, as the inputs do.")
        placed = [layer for layer in self.layers if layer[0].places is self.lead[0].places]
        numeric = [name for name in inputs if name not in text]
        self.defining = list(outputs) or [name for name in numeric if self.recipes[name].layer in placed[:1]]
        """The columns that are empty at sea."""

    @cached_property
    def disturbed(self) -> Recipe | None:
        """The column of years, if there is one. Stored features need none."""
        return self.catalogue.recipe(self.options.disturbed) if isinstance(self.options.disturbed, str) else None

    def pools(self, recipe: Recipe, history: Sequence[Part]) -> tuple[list[Part], Ints]:
        """The parts that have an initial pool's column, and all their years."""
        column, own = recipe.wanted[0].column, recipe.layer[0]
        parts = [p for p in history if column in p.units and p.years is not None]
        if len(self.catalogue.holders[column]) > 1:
            parts = [p for p in parts if p.origin.stem == own.origin.stem or set(p.units) == set(own.units)]
        return parts, np.unique(np.concatenate([p.years for p in parts if p.years is not None] or [np.empty(0, int)]))

    def initial_year(self, recipe: Recipe, history: Sequence[Part]) -> int | None:
        """The year that was given, or the first of the record. None stands for the year before the disturbance."""
        if recipe.year is not None or self.options.disturbed is not None:
            return recipe.year
        return int(self.pools(recipe, history)[1][0])

    def _lead(self, batched: Sequence[Part]) -> Layer:
        layers = self.layers or self.catalogue.layers
        placed = [layer for layer in layers if layer[0].places is not None]
        placed = placed or [layer for layer in self.catalogue.layers if layer[0].places is not None]
        if not placed:
            raise DataError(f"There are no cells in {listing(map(layer_label, layers))}. Add lon and lat, or cell.")
        lead = max(placed, key=lambda layer: (layer[0].years is not None, layer[0] in batched))
        if lead[0].years is not None:
            return lead
        needs_years = any(recipe.kind in ("timer", "year", "initial") for recipe in self.recipes.values())
        candidates = [*layers, *self.catalogue.layers] if needs_years else layers
        dated = [layer for layer in candidates if layer[0].years is not None]
        if not dated:
            return lead
        years = np.unique(np.concatenate([part.years for part in dated[0] if part.years is not None]))
        return tuple(Part(part.origin, part.places, years, axes=part.axes, masked=part.masked) for part in lead)

    def _varies_as_rows(self, recipe: Recipe) -> bool:
        own = recipe.layer[0] if recipe.kind == "column" else None
        return own is not None and own.places is not None and (own.years is None) == (self.lead[0].years is None)


class Lookup:
    """The values of some rows of a plan's lead. `history` has the parts in which to look for initial pools."""

    def __init__(self, plan: Plan, part: Part, at: Ints, history: Sequence[Part]):
        self.plan, self.history, self.keys = plan, history, part.keys(at)
        self.located = {part: at}
        self._values: dict[Recipe, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.keys.cell)

    def keep(self, rows: np.ndarray) -> None:
        if not rows.all():
            self.keys = self.keys.take(rows)
            self.located = {part: at[rows] for part, at in self.located.items()}
            self._values = {recipe: values[rows] for recipe, values in self._values.items()}

    def at(self, part: Part) -> Ints:
        if part not in self.located:
            self.located[part] = part.locate(self.keys)
        return self.located[part]

    def within(self, layer: Layer) -> np.ndarray:
        return np.logical_or.reduce([self.at(part) >= 0 for part in layer])

    def values(self, recipes: Sequence[Recipe]) -> list[np.ndarray]:
        """Each part is read once, however many features come from it."""
        unread = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self._values]
        stored = [recipe for recipe in unread if recipe.kind in ("column", "agreed")]
        for layer in dict.fromkeys(recipe.layer for recipe in stored):
            own = [recipe for recipe in stored if recipe.layer == layer]
            located = {part: self.at(part) for part in layer}
            found = iter(_gathered([wanted for recipe in own for wanted in recipe.wanted], located))
            for recipe in own:
                first, *others = (next(found) for _ in recipe.wanted)
                for other in others:
                    first = np.where(first == other, first, np.nan)
                self._values[recipe] = first
        return [self._values[recipe] if recipe in self._values else self._derived(recipe) for recipe in recipes]

    def meeting(self, condition: str) -> np.ndarray:
        catalogue = self.plan.catalogue
        known: dict[str, np.ndarray] = {"scenario": np.full(len(self), catalogue.scenario, dtype=object)}
        # The other names are there only to be suggested for a misspelt one.
        words = set(words_in(condition)) - {"scenario"}
        names = [*catalogue.names, "lon", "lat", "year"]
        words |= {name for word in words for name in respellings(names, [word])}
        unused = [name for name in names if name not in words]
        known |= dict.fromkeys(unused, np.zeros(len(self), bool))
        for word in words:
            recipe = self.plan.biome if word == "biome" else catalogue.find(word)
            if recipe:
                try:
                    known[word] = self.values([recipe])[0]
                except DataError:
                    known[word] = self.values([recipe.as_text()])[0]
        table = Table(pd.DataFrame(known, copy=False), layer_label(self.plan.lead))
        return rows_meeting(table, condition, or_none=True)

    def _derived(self, recipe: Recipe) -> Floats:
        places, cell, year = self.keys
        if recipe.kind == "initial":
            return self._initial(recipe)
        if recipe.kind == "scenario":
            return np.full(len(self), self.plan.catalogue.scenario, dtype=object)
        if recipe.kind in ("lon", "lat"):
            if places.lon is None:
                raise DataError(f"{places.label} has no lon and lat.")
            return places.labels()[recipe.kind][cell]
        if year is None:
            raise DataError(f"{places.label} has no years.")
        if recipe.kind == "year":
            return year.astype(float)
        elapsed = year - self._disturbed()
        return np.where(elapsed >= 0, elapsed, np.nan)

    def _disturbed(self) -> Floats:
        if self.plan.disturbed:
            return self.values([self.plan.disturbed])[0]
        return np.full(len(self), self.plan.options.disturbed, dtype=float)

    def _initial(self, recipe: Recipe) -> Floats:
        """The pool in the year before the disturbance, or else in the first year of the record."""
        parts, recorded = self.plan.pools(recipe, self.history)
        own = self.plan.catalogue.scenario
        if (fixed := self.plan.initial_year(recipe, self.history)) is not None:
            year = np.full(len(self), fixed)
        else:
            year = np.nan_to_num(self._disturbed() - 1, nan=-1e6).astype(np.int64)
        if len(year) and (fixed is not None or not self.plan.disturbed) and year[0] not in recorded:
            raise DataError(
                f"The initial {recipe.wanted[0].column} is that of {year[0]}, which {layer_label(recipe.layer)} does "
                "not have. An emulator keeps the year that it was trained with. Add that year, give the initial "
                "pools in a table of their own, or choose another year with initial_year=."
            )
        # A scenario that starts later goes on from another, such as `historical`.
        years = pd.unique(year)
        near = [p for p in parts if p.origin.scenario in (own, "") and np.isin(np.asarray(p.years), years).any()]
        keys = Keys(self.keys.places, self.keys.cell, year)
        return _gathered(recipe.wanted, {part: part.locate(keys) for part in (near or parts)[::-1]})[0]


def _gathered(wanted: Sequence[Wanted], located: Mapping[Part, Ints]) -> list[np.ndarray]:
    """Each row's values from the last part that has it. They are missing where none does."""
    results: list[np.ndarray] = []
    for part, at in located.items():
        rows = np.flatnonzero(at >= 0)
        if len(rows) == len(at):
            results = part.read(wanted, at)
            continue
        results = results or [
            np.full(len(at), "", object) if want.as_text else np.full(len(at), np.nan) for want in wanted
        ]
        for result, values in zip(results, part.read(wanted, at[rows]), strict=True):
            result[rows] = values
    return results
