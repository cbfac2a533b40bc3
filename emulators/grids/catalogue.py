"""What each name means in one scenario: a column of some source, or a feature derived from one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from emulators.data.names import refuse_repeats
from emulators.errors import DataError, listing, unknown
from emulators.grids.features import AGGREGATES, FEATURES, aggregate, spelling
from emulators.grids.parts import Part, Wanted
from emulators.grids.places import LATITUDE, LONGITUDE, named

Layer = tuple[Part, ...]
"""Parts with the same columns and no row in common, such as one file for each decade."""

TIMER = "time_since_disturbance"
BIOME = ("biome", "biomes", "veg_class")


@dataclass(frozen=True, kw_only=True)
class Options:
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
    """`column`; `agreed`, where several columns are equal; `initial`; `timer`; or `lon`, `lat` or `year`."""
    layer: Layer = ()
    wanted: tuple[Wanted, ...] = ()
    units: str = ""
    year: int | None = None
    """Of an initial pool, if it was given."""

    def as_text(self) -> "Recipe":
        return self._replace(wanted=(Wanted(self.wanted[0].column, as_text=True),))


def layer_label(layer: Layer) -> str:
    return listing(dict.fromkeys(part.origin.label for part in layer), 1)


def check_same_units(name: str, units: str, label: str, other: str, other_label: str) -> None:
    if units and other and spelling(units) != spelling(other):
        raise DataError(
            f"{name!r} is in {units!r} in {label}, but in {other!r} in {other_label}. Convert it, or if these are "
            "the same, state one spelling with units=."
        )


class Catalogue:
    def __init__(self, parts: Sequence[Part], scenario: str, options: Options):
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
        base, _, how = (name, "", "") if found else name.rpartition("_")
        found = found or (self._column(base) if how in AGGREGATES else None)
        if found and found[0][0].steps_a_year > 1:
            reduce, units = aggregate(found[1], how, self._units(*found, base))
            stated = self.options.units.get(name) if how else None
            return Recipe("column", found[0], (Wanted(found[1], reduce),), stated or units)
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
        return Recipe(keys[name.casefold()]) if name.casefold() in keys else self._by_scenario(name)

    def _column(self, name: str) -> tuple[Layer, str] | None:
        name = self._old_names.get(name, name)
        column, layers = name, self.holders.get(name, [])
        for dot in () if layers else re.finditer(r"\.", name):
            stem, column = name[: dot.start()], name[dot.end() :]
            holders = self.holders.get(column, [])
            # `cpool.Total` serves for cpool_rcp26.out and cpool_rcp85.out alike.
            layers = [one for one in holders if one[0].origin.stem == stem]
            if layers := layers or [one for one in holders if stem and one[0].origin.stem.startswith(stem)]:
                break
        if len(layers) > 1:
            choices = dict.fromkeys(f"{one[0].origin.stem}.{column}" for one in layers)
            mend = f"Write one of: {listing(choices)}" if len(choices) > 1 else "If they are scenarios, name each one"
            raise DataError(f"{column!r} is in each of {listing(map(layer_label, layers))}, for the same rows. {mend}.")
        return (layers[0], column) if layers else None

    def _feature(self, name: str) -> Recipe | None:
        if name not in FEATURES:
            return None
        feature = FEATURES[name]
        standard = {one[0].standard_names.get(column): column for column, ones in self.holders.items() for one in ones}
        names = (named([*self.holders, *self._old_names], [usual]) or standard.get(usual) for usual in feature.sources)
        found = [(one, at) for one in names if one and (at := self._column(one))]
        if not found:
            return None
        source, (layer, column) = next((one for one in found if one[1][0][0].steps_a_year > 1), found[0])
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
            if any(one == pattern or fnmatchcase(one, pattern) for one in (name, column)):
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
        return DataError(start + unknown("column", name, [one for one in self.names if one not in self._old_names]))


def _bare(name: str) -> str:
    """`SSP2-4.5` is `ssp245`."""
    return re.sub(r"[\W_]", "", name.casefold())


def _layers(parts: Sequence[Part]) -> list[Layer]:
    def kind(part: Part) -> tuple[object, ...]:
        return set(part.units), part.places is None, part.years is None, part.steps_a_year == 1

    layers: list[list[Part]] = []
    for part in parts:
        fitting = (one for one in layers if kind(one[0]) == kind(part) and not any(map(part.overlaps, one)))
        if layer := next(fitting, None):
            layer.append(part)
        else:
            layers.append([part])
    return list(map(tuple, layers))
