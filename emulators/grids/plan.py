"""Which source gives the rows of one scenario, and how each column is looked up for them."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from emulators.data.calendars import Ints
from emulators.data.conditions import rows_meeting, words_in
from emulators.data.table import Floats, Table
from emulators.errors import DataError, listing
from emulators.grids.catalogue import BIOME, Catalogue, Layer, Recipe, layer_label
from emulators.grids.parts import Keys, Part, Wanted


class Plan:
    def __init__(
        self, catalogue: Catalogue, inputs: Sequence[str], outputs: Sequence[str], batched: Sequence[Part] = ()
    ):
        """If some parts are only a batch of a long table, the rows must be theirs."""
        self.catalogue, self.options = catalogue, catalogue.options
        self.recipes = {name: catalogue.recipe(name) for name in (*inputs, *outputs)}
        self.biome = catalogue.label(self.options.biome, BIOME)
        self.split = catalogue.label(self.options.split, ["split"])
        direct = [self.recipes[name] for name in (*outputs, *inputs)]
        self.layers = list(dict.fromkeys(one.layer for one in direct if one.layer and one.kind != "initial"))
        """Those that a row must be in."""
        self.lead = self._lead(batched)
        if self.lead[0].years is None:
            self._check_timeless()
        if outputs and (fixed := [name for name in outputs if not self._varies_as_rows(self.recipes[name])]):
            raise DataError(f"The output {listing(fixed)} must have a value for each cell and year, as the inputs do.")
        placed = [one for one in self.layers if one[0].places is self.lead[0].places]
        self.defining = list(outputs) or [name for name in inputs if self.recipes[name].layer in placed[:1]]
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
        needs_years = any(one.kind in ("timer", "year", "initial") for one in self.recipes.values())
        dated = [one for one in (*layers, *(self.catalogue.layers if needs_years else ())) if one[0].years is not None]
        if not dated:
            return lead
        years = np.unique(np.concatenate([part.years for part in dated[0] if part.years is not None]))
        return tuple(Part(part.origin, part.places, years, axes=part.axes, masked=part.masked) for part in lead)

    def _check_timeless(self) -> None:
        for name, recipe in self.recipes.items():
            if recipe.kind in ("timer", "year"):
                raise DataError(f"{name} needs the years, and {layer_label(self.lead)} has none.")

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
        stored = [one for one in dict.fromkeys(recipes) if one.kind in ("column", "agreed") and one not in self._values]
        for layer in dict.fromkeys(one.layer for one in stored):
            own = [one for one in stored if one.layer == layer]
            found = iter(_gathered([wanted for one in own for wanted in one.wanted], {p: self.at(p) for p in layer}))
            for recipe in own:
                first, *others = (next(found) for _ in recipe.wanted)
                for other in others:
                    first = np.where(first == other, first, np.nan)
                self._values[recipe] = first
        return [self._values[one] if one in self._values else self._derived(one) for one in recipes]

    def meeting(self, condition: str) -> np.ndarray:
        catalogue = self.plan.catalogue
        known: dict[str, np.ndarray] = {"scenario": np.full(len(self), catalogue.scenario, dtype=object)}
        # The other names are there only to be suggested for a misspelt one.
        words = set(words_in(condition)) - {"scenario"}
        known |= {
            name: np.zeros(len(self), bool) for name in (*catalogue.names, "lon", "lat", "year") if name not in words
        }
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
            np.full(len(at), "", object) if one.as_text else np.full(len(at), np.nan) for one in wanted
        ]
        for result, values in zip(results, part.read(wanted, at[rows]), strict=True):
            result[rows] = values
    return results
