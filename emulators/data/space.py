"""The simulator's parameters and their ranges."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from emulators.core.types import Floats
from emulators.data.categories import (
    SEPARATOR,
    Categories,
    OneHot,
    alphabetical,
    are_words,
    category_coords,
    input_matrix,
    listed_words,
    positions_of,
    with_words,
    word,
    words_at,
)
from emulators.data.conditions import substituted, written
from emulators.data.constraints import Constraint, LinearConstraint, connected, listed_constraints, without
from emulators.data.distributions import ARGUMENTS, as_distribution, mass_between, names_distribution, support
from emulators.data.fill_values import fills_in_rows
from emulators.data.io.formats import is_sheet, read_table
from emulators.data.io.table import Source, tidy, without_summary
from emulators.data.names import refuse_repeats, respellings
from emulators.errors import DataError, counted, listing, unknown, warn

SCALES = ("linear", "log", "switch")
KINDS = ("value", "multiplier")
CONSTRAINTS = "constraints"
"""The key, column or coordinate that holds a space's constraints."""
MULTIPLIERS = "multipliers"
"""The attribute in which a table of points keeps the bounds of those columns that are factors."""
_CONSTRAINT_KEYS = (CONSTRAINTS, "constraint")
_BOUND_HEADINGS = {"min": "lower", "minimum": "lower", "max": "upper", "maximum": "upper"}
LEAST_MASS = 1e-6


@dataclass(frozen=True)
class Parameter:
    """One of a simulator's parameters, with its range.

    Attributes:
        name: Its name.
        lower: Its least value.
        upper: Its greatest value. If the two are equal, it is held there.
        default: Its standard value, if it has one.
        scale: `linear`; `log`, to sample and emulate it in its logarithm; or `switch`, for the whole numbers from
            `lower` to `upper`, to which other values are rounded.
        units: Its units, for labels.
        group: The name of a group of parameters that it belongs to.
        kind: `value`; or `multiplier`, which scales the simulator's standard value, or a whole array of them, and so
            has a default of 1.
        distribution: What is known of its value, cut off at the bounds: `normal(mean, sd)`, `lognormal(mu, sigma)`,
            `beta(alpha, beta)`, `triangular(mode)` or `uniform`; or a frozen one of those from `scipy.stats`. It is
            kept as text. With none, the parameter is drawn uniformly on its scale.
        categories: The names of unordered options, in place of bounds. It is then a switch over their positions,
            which arrays and tensors hold, while tables hold the names. Its default may be given by name.

    Raises:
        DataError: If it has no name, its scale or kind is unknown, or its bounds do not suit them.

    Example:
        >>> em.Parameter("q10", 0.5, 2, scale="log", kind="multiplier").default
        1.0
    """

    name: str
    lower: float = math.nan
    upper: float = math.nan
    default: float | None = None
    scale: str = "linear"
    units: str = ""
    group: str = ""
    kind: str = "value"
    distribution: str = ""
    categories: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "categories", listed_words(self.categories))
        if self.categories and self.scale in ("category", "categorical"):
            object.__setattr__(self, "scale", "switch")
        if self.categories and math.isnan(self.lower) and math.isnan(self.upper):
            default = None if self.default is None else self.position(self.default)
            for key, value in {"lower": 0, "upper": len(self.categories) - 1, "default": default}.items():
                object.__setattr__(self, key, value)
            object.__setattr__(self, "scale", "switch" if self.scale == "linear" else self.scale)
        for key in ("lower", "upper", "default"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, float(getattr(self, key)))
        if self.kind == "multiplier" and self.default is None:
            object.__setattr__(self, "default", 1.0)
        if fault := self._fault() or self._distribution_fault():
            raise DataError(f"Parameter {self.name!r}: {fault}")

    def _fault(self) -> str | None:
        if not self.name:
            return "it needs a name."
        if self.scale not in SCALES:
            return unknown("scale", self.scale, SCALES)
        if self.kind not in KINDS:
            return unknown("kind", self.kind, KINDS)
        if not (math.isfinite(self.lower) and math.isfinite(self.upper)):
            return "it needs a finite lower and upper bound, or else `categories`."
        if self.categories and (fault := self._category_fault()):
            return fault
        if self.lower > self.upper:
            return f"its lower bound {self.lower:g} is above its upper bound {self.upper:g}."
        if self.scale == "log" and self.lower <= 0:
            return f"a log scale needs bounds above zero, not {self.lower:g}."
        if self.scale == "switch" and not (self.lower.is_integer() and self.upper.is_integer()):
            return "a switch needs whole numbers as bounds, such as 0 and 1."
        if self.kind == "multiplier" and self.default != 1 and not self.lower <= (self.default or 0) <= self.upper:
            return f"its default {self.default:g} is not a multiplier in its range. Give a standard value as `base`."
        return None

    def _category_fault(self) -> str | None:
        count = len(self.categories)
        if len(set(self.categories) - {""}) < count or any(SEPARATOR in name for name in self.categories):
            return f"each of its categories needs a name of its own, with no {SEPARATOR} in it."
        whole, held = (self.lower, self.upper) == (0, count - 1), 0 <= self.lower == self.upper < count
        if self.scale != "switch" or self.kind != "value" or not (whole or held):
            return "categories have no order, so they take no bounds, scale or kind."
        return None

    @property
    def allowed_categories(self) -> tuple[str, ...]:
        """All of them, or the one at which it is held."""
        return self.categories[int(self.lower) : int(self.upper) + 1]

    def position(self, category: object) -> float:
        """The number that stands for a category in arrays and tensors."""
        return float(positions_of(self.name, self.categories, [word(category)])[0])

    def number(self, value: Any) -> Any:
        """A value that a user gave, with a category turned to its position."""
        return self.position(value) if self.categories else value

    def recoded(self, values: Floats, other: "Parameter") -> Floats:
        """Values of this parameter as those of `other`, whose categories may be listed in another way."""
        if self.categories == other.categories:
            return values
        if not other.categories and self.shown([0]).dtype == object:
            raise DataError(
                f"{self.name!r} holds categories, such as {self.categories[0]!r}, where numbers are needed."
            )
        shown = self.shown(values)
        return positions_of(other.name, other.categories, shown) if other.categories else shown.astype(float)

    def restricted_to(self, other: "Parameter") -> "Parameter":
        """With the categories that `other` allows, which must be all of them or one."""
        if not (self.categories and other.categories):
            raise DataError(f"{self.name!r} has categories in one space, and bounds in the other. Give it the same.")
        allowed = {self.position(name) for name in other.allowed_categories}
        if 1 < len(allowed) < len(self.categories):
            raise DataError(
                f"A space may hold {self.name!r} at one category, or keep all of {listing(self.categories, 30)}. "
                "To use only some, fit to those runs alone, which `where` can choose."
            )
        return replace(self, lower=min(allowed), upper=max(allowed))

    def shown(self, values: Any) -> Any:
        """Values as a table holds them: the names of categories in place of their positions."""
        return words_at(self.categories, values) if self.categories else values

    def _distribution_fault(self) -> str | None:
        """It is put in its full form on the way."""
        try:
            given = self.distribution if self.lower < self.upper else ""
            object.__setattr__(self, "distribution", as_distribution(given, self.lower, self.upper, self.default))
        except ValueError as error:
            return str(error)
        if not self.is_uniform and self.scale == "switch":
            return "the values of a switch are equally likely, so it takes no distribution."
        if not (self.is_uniform or mass_between(self.distribution, self.lower, self.upper) > LEAST_MASS):
            return f"{self.distribution} lies outside its bounds, {self.lower:g} to {self.upper:g}. Check the units."
        return None

    @property
    def is_uniform(self) -> bool:
        """Whether it is drawn uniformly on its scale."""
        return self.distribution in ("", "uniform")

    def within_support(self) -> "Parameter":
        """Without any part of its range that its distribution never gives."""
        lower, upper = support(self.distribution)
        return replace(self, lower=max(lower, self.lower), upper=min(upper, self.upper))

    def to_dict(self) -> dict[str, Any]:
        """Its fields. Those that few parameters use are left out where unused, so that fingerprints do not change."""
        return {key: value for key, value in asdict(self).items() if key not in ("distribution", "categories") or value}

    def __repr__(self) -> str:
        return f"Parameter({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


class Space:
    """A parameter space: the simulator's parameters and their ranges, in order.

    Iterate over it for each `Parameter`, or look one up by name. `Space.read` makes one from a file.

    Args:
        parameters: By name, `(lower, upper)`, a list of categories, a bounded distribution from `scipy.stats`, or a
            dict with the columns that `Space.read` takes; or `Parameter`s.
        constraints: Conditions that every point must meet, such as `t_low < t_upp` or `f1 + f2 + f3 == 1`. A dict of
            parameters may also list them under the key `constraints`.

    Raises:
        DataError: If there is no parameter, a name repeats, a range is not valid, or a constraint cannot be understood
            or cannot hold within the bounds.

    Example:
        >>> space = em.Space({"a": (0, 1), "b": {"lower": 0.1, "upper": 10, "scale": "log"}})
        >>> space.names, space["b"].upper
        (['a', 'b'], 10.0)
    """

    def __init__(
        self,
        parameters: Mapping[str, Sequence[Any] | Mapping[str, Any]] | Iterable[Parameter],
        constraints: str | Iterable[str] = (),
    ):
        texts = listed_constraints(constraints)
        if isinstance(parameters, Mapping):
            specs, own = _split(parameters)
            parameters, texts = [_parameter(tidy(name), spec) for name, spec in specs.items()], own + texts
        listed = list(parameters)
        if not listed or not all(isinstance(parameter, Parameter) for parameter in listed):
            raise DataError(
                "A space needs at least one parameter, as in Space({'a': (0, 1)}). Space.read opens a file."
            )
        refuse_repeats((parameter.name for parameter in listed), "Parameters")
        self._parameters = {parameter.name: parameter for parameter in listed}
        self._constraints = [self._checked(text) for text in dict.fromkeys(texts)]

    def _checked(self, text: str) -> Constraint:
        constraint = Constraint(_renamed(text, respellings(Constraint(text).names, self.names)))
        if strange := [name for name in constraint.names if name not in self]:
            raise DataError(f"In the constraint {text!r}: {unknown('parameter', strange[0], self.names)}")
        if unordered := [name for name in constraint.names if self[name].categories]:
            raise DataError(f"The constraint {text!r} names {unordered[0]!r}, and only numbers can be constrained.")
        bounds = {name: (self[name].lower, self[name].upper) for name in constraint.names}
        constraint.holds({name: np.array(ends) for name, ends in bounds.items()})
        if not bounds or not all(row.can_hold(bounds) for row in constraint.rows):
            ranges = "; ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in bounds.items())
            raise DataError(
                f"The constraint {text!r} cannot hold with {ranges or 'no parameter'}. Correct one of them."
            )
        return constraint

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, Any]]) -> "Space":
        """The inverse of `to_records`."""
        rows = [dict(record) for record in records]
        constraints = [row.pop(CONSTRAINTS, "") for row in rows]
        return cls((Parameter(**row) for row in rows), constraints)

    @classmethod
    def read(cls, source: Source, constraints: str | Iterable[str] = ()) -> "Space":
        """Read a table of parameters.

        Args:
            source: A path or a table, with the columns `name`, and `lower` and `upper` or `percent`; and any of
                `default`, `scale`, `units`, `group`, `kind` and `base`, which is a multiplier's standard value.
                A `distribution` has its arguments in brackets, or in columns such as `mean` and `sd`. The column
                `constraints` may have some in any row, with semicolons between them.
                A row with `categories`, such as `medlyn|ball_berry`, has no bounds.
            constraints: More of them.

        Returns:
            The parameters, in the order of the rows.

        Raises:
            DataError: If a column is missing or misspelt, a range is not valid, or a default is outside it.
        """
        words = ("name", "scale", "units", "group", "kind", "distribution", "categories", *_CONSTRAINT_KEYS)
        table = without_summary(read_table(source, words), of_runs=False)
        headings = [name.casefold() for name in table.names]
        if not {"lower", "upper"} & {*headings}:
            headings = [_BOUND_HEADINGS.get(name, name) for name in headings]
            names = [new if new in ("lower", "upper") else old for old, new in zip(table.names, headings, strict=True)]
            table = replace(table, frame=table.frame.set_axis(names, axis=1))
        priors = table.text(table.names[headings.index("prior")]) if "prior" in headings else []
        if "distribution" not in headings and any(map(names_distribution, priors)):
            raise DataError(f"The column `prior` of {table.label} holds distributions. Call it `distribution`.")
        shapes = ("distribution", *ARGUMENTS) if "distribution" in headings else ()
        extras = [*_CONSTRAINT_KEYS, "categories", *shapes]
        # These count only where they are spelt exactly, so that a column such as `distribution_source` is no mistake.
        usual = [*(f.name for f in fields(Parameter) if f.name not in extras), "percent", "base"]
        table = table.with_columns([*usual, *(key for key in extras if key in headings)])
        columns: dict[str, Any] = {key: table.text(key) for key in words if key in table.names}
        columns["name"] = table.row_names("name")
        if not columns["name"]:
            raise DataError(f"{table.label} has headings, but no parameter below them.")
        texts = [text for key in _CONSTRAINT_KEYS for text in columns.pop(key, [])] + listed_constraints(constraints)
        for key, blank in (("scale", "linear"), ("kind", "value")):
            if key in columns:
                columns[key] = [word.lower() or blank for word in columns[key]]
        if "percent" in table.names and not pd.api.types.is_numeric_dtype(table.frame["percent"]):
            table = replace(table, frame=table.frame.assign(percent=[c.strip("±+/-% ") for c in table.text("percent")]))
        elif "percent" in table.names and is_sheet(Path(table.label)) and (table.numbers("percent") <= 1).any():
            raise DataError(
                f"{table.label} has a percent of 1 or less, and a workbook stores a cell that shows 30% as 0.3. "
                "Write plain numbers, such as 30, or text, such as ±0.5."
            )
        for name, cell in zip(columns["name"], columns.get("categories", ()), strict=False):
            if SEPARATOR not in cell and len(listed_words(cell)) == 1 and re.search(r"[\s/]", cell):
                raise DataError(
                    f"In {table.label}, {name!r} has the one category {cell!r}. Put {SEPARATOR} between categories, "
                    "or after a single one."
                )
        choices = [bool(cell) for cell in columns.get("categories", [""] * len(table.frame))]
        named = table.text("default") if any(choices) and "default" in table.names else []
        if named:
            table = replace(table, frame=table.frame.assign(default=table.frame["default"].mask(np.array(choices))))
        needed = () if "percent" in table.names or all(choices) else ("lower", "upper")
        keys = [key for key in ("lower", "upper", "default", "percent", "base") if key in (*table.names, *needed)]
        keys += [key for key in ARGUMENTS if key in extras and key in headings]
        numbers = table.matrix(keys)
        for key, values, fill in zip(keys, numbers.T, fills_in_rows(numbers).T, strict=True):
            if key != "default" and fill.any():
                name, value = columns["name"][fill.argmax()], values[fill.argmax()]
                raise DataError(
                    f"In {table.label}, {name!r} has the fill value {value:g} as its {key}. Give a real one."
                )
            columns[key] = [None if math.isnan(value) else value for value in np.where(fill, np.nan, values)]
        for row in np.flatnonzero(choices) if named else ():
            columns["default"][row] = named[row] or None
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        space = cls((_ranged(**row) for row in rows), texts)
        defaults = columns.get("default", [None] * len(space))
        if stray := [own for own, stated in zip(space, defaults, strict=True) if _is_stray(stated, own)]:
            raise DataError(
                f"In {table.label}, the default of {stray[0].name!r}, {stray[0].default:g}, is outside its bounds, "
                f"{stray[0].lower:g} to {stray[0].upper:g}. Correct one of them, or leave the default empty."
            )
        return space

    @classmethod
    def spanning(
        cls, names: Sequence[str], x: Floats, units: Mapping[str, str], categories: Categories | None = None
    ) -> "Space":
        """The smallest box that holds the rows of `x`, with all of any `categories`."""
        bounds = zip(names, x.min(axis=0), x.max(axis=0), strict=True)
        return cls(
            Parameter(name, categories=categories[name])
            if categories and name in categories
            else Parameter(name, low, high, units=units.get(name, ""))
            for name, low, high in bounds
        )

    @property
    def names(self) -> list[str]:
        return list(self._parameters)

    @property
    def lower(self) -> Floats:
        return np.array([parameter.lower for parameter in self])

    @property
    def upper(self) -> Floats:
        return np.array([parameter.upper for parameter in self])

    @property
    def bounds(self) -> dict[str, tuple[float, float]]:
        return {parameter.name: (parameter.lower, parameter.upper) for parameter in self}

    @property
    def defaults(self) -> Floats:
        """NaN where a parameter has no default."""
        return np.array([parameter.default for parameter in self], dtype=float)

    @property
    def groups(self) -> dict[str, list[str]]:
        """The parameters of each named group."""
        groups: dict[str, list[str]] = {}
        for parameter in self:
            if parameter.group:
                groups.setdefault(parameter.group, []).append(parameter.name)
        return groups

    @property
    def free(self) -> list[str]:
        """The names of the parameters that can vary."""
        return [parameter.name for parameter in self if parameter.lower < parameter.upper]

    @property
    def held(self) -> dict[str, float]:
        """The value of each parameter whose bounds are equal."""
        return {parameter.name: parameter.lower for parameter in self if parameter.lower == parameter.upper}

    @property
    def constraints(self) -> tuple[str, ...]:
        """The conditions that every point must meet."""
        return tuple(constraint.text for constraint in self._constraints)

    @property
    def linear_constraints(self) -> list[LinearConstraint]:
        rows = [row for constraint in self._constraints for row in constraint.rows]
        return [row for i, row in enumerate(rows) if row not in rows[:i]]

    @property
    def dependent(self) -> bool:
        """Whether a constraint does more than narrow one range: it ties parameters that vary, or may cut a gap."""
        parts = (part for part in self.constrained_parts() if part.free)
        return any(len(part.free) > 1 or not all(own.rows for own in part._constraints) for part in parts)

    def constrained_parts(self) -> list["Space"]:
        """The space of each group of parameters that constraints tie together. The groups are independent."""
        parts = []
        for group in connected(self._constraints, self.free):
            names = {name for constraint in group for name in constraint.names}
            texts = [constraint.text for constraint in self._constraints if constraint in group]
            parts.append(Space((parameter for parameter in self if parameter.name in names), texts))
        return parts

    def allows(self, x: Any) -> Any:
        """Which points meet every constraint. The bounds are not checked.

        Args:
            x: An array or a tensor (..., parameters), or a table with a column for each parameter.

        Returns:
            A boolean array, or a tensor on the same device, with one dimension fewer.

        Example:
            >>> em.Space({"a": (0, 1), "b": (0, 1)}, ["a < b"]).allows([[0.2, 0.7], [0.7, 0.2]]).tolist()
            [True, False]
        """
        if isinstance(x, pd.DataFrame | Mapping):
            x = input_matrix(read_table(x).spelt_as(self.names), self.names, self.categories)
        x = x if hasattr(x, "new_ones") else np.asarray(x, dtype=float)
        if x.shape[-1:] != (len(self),):
            raise DataError(f"Points of this space have {len(self)} columns, and these have the shape {(*x.shape,)}.")
        verdict = np.ones(x.shape[:-1], bool) if isinstance(x, np.ndarray) else x.new_ones(x.shape[:-1]).bool()
        positions = {name: i for i, name in enumerate(self._parameters)}
        for constraint in self._constraints:
            verdict &= constraint.holds({name: x[..., positions[name]] for name in constraint.names})
        return verdict

    @property
    def categories(self) -> dict[str, tuple[str, ...]]:
        """The categories of each parameter that has them."""
        return {parameter.name: parameter.categories for parameter in self if parameter.categories}

    @property
    def one_hot(self) -> OneHot:
        return OneHot.of(parameter.categories for parameter in self)

    def matrix(self, table: pd.DataFrame) -> Floats:
        """The inverse of `table`."""
        return (
            table[self.names].to_numpy()
            if not self.categories
            else input_matrix(read_table(table), self.names, self.categories)
        )

    def table(self, x: Floats) -> pd.DataFrame:
        """Points (rows, parameters) as the table that a user is given, in which categories have their names."""
        table = with_words(pd.DataFrame(x, columns=self.names), self.categories)
        if factors := {own.name: [own.lower, own.upper] for own in self if own.kind == "multiplier"}:
            table.attrs[MULTIPLIERS] = factors
        return table

    def margins(self, x: Floats) -> list[float]:
        """By how much one point meets each inequality. A margin is negative where it does not."""
        point = dict(zip(self.names, x, strict=True))
        return [margin for constraint in self._constraints for margin in constraint.margins(point)]

    def narrowed(self) -> "Space":
        """The same region in tighter bounds: each distribution's ends, and each linear constraint on one parameter."""
        parameters, kept, held = {own.name: own.within_support() for own in self}, [], self.held
        for constraint in self._constraints:
            free = [name for name in constraint.names if name not in held]
            if len(free) > 1 or not constraint.rows:
                kept.append(constraint.text)
                continue
            for name, row in product(free, constraint.rows):
                own = parameters[name]
                lower, upper = row.range_of(name, held, own.lower, own.upper, whole=own.scale == "switch")
                parameters[name] = replace(own, lower=lower, upper=upper)
        if len(kept) == len(self._constraints) and parameters == self._parameters:
            return self
        return Space(parameters.values(), kept).narrowed()

    def between(self, first: Floats, second: Floats, share: Floats | None = None) -> Floats:
        """Points half way, or that share of the way, from each to its pair. They keep the first's categories."""
        x = (first + second) / 2 if share is None else first + share * (second - first)
        return np.where([bool(parameter.categories) for parameter in self], first, x)

    def canonical(self, x: Floats) -> Floats:
        """Points with each category's alphabetical rank, which does not depend on how the categories were listed."""
        x = x.copy() if self.categories else x
        for name, categories in self.categories.items():
            column = x[:, self.names.index(name)]
            column[:] = alphabetical(categories).argsort()[np.nan_to_num(column).astype(np.intp)]
        return x

    def holding(self, values: Mapping[str, Any]) -> "Space":
        """Hold some parameters fixed.

        Args:
            values: The value or category of each, by name.

        Returns:
            A space in which their bounds are equal. They stay in it, so every run is given them.
        """
        return self.held_at({name: self[name].number(value) for name, value in values.items()})

    def held_at(self, values: Mapping[str, float]) -> "Space":
        """As `holding`, with positions for categories."""
        held = {name: replace(self[name], lower=value, upper=value, default=value) for name, value in values.items()}
        return Space((self._parameters | held).values(), self.constraints)

    def updated(self, other: "SpaceLike") -> "Space":
        """This space with `other`'s bounds, any distributions that it states, and the constraints of both.

        A log scale or a switch stays one, as the emulator learned it so. A dict may give a parameter a distribution
        and no bounds, and constraints on parameters that it does not list.
        """
        if not isinstance(other, dict):
            return self._with_ranges(as_space(other))
        specs, constraints = _split(other)
        table = _table_in(specs)
        space = self if table is None else self._with_ranges(Space.read(table))
        names = respellings(list(specs), self.names)
        for name, spec in specs.items():
            if isinstance(spec, Mapping) and not {"percent", "categories"} & {*spec}:
                own = space[names.get(name, name)]
                specs[name] = {"lower": own.lower, "upper": own.upper, **spec}
        space = space._with_ranges(Space(specs)) if specs else space
        return Space(space, [*space.constraints, *constraints])

    def _with_ranges(self, other: "Space") -> "Space":
        other, parameters = other.spelt_as(self.names), dict(self._parameters)
        for new in other:
            own = self[new.name]
            new = own.restricted_to(new) if own.categories or new.categories else new
            scale = own.scale if new.scale == "linear" else new.scale
            shape = new.distribution or own.distribution
            parameters[new.name] = replace(own, lower=new.lower, upper=new.upper, scale=scale, distribution=shape)
        return Space(parameters.values(), self.constraints + other.constraints)

    def spelt_as(self, names: Iterable[str]) -> "Space":
        """With these names in place of any that differ from them only in case."""
        return self.renamed(new) if (new := respellings(self.names, names)) else self

    def renamed(self, new: Mapping[str, str]) -> "Space":
        """With new names in place of some, in the constraints too."""
        parameters = (replace(own, name=new.get(own.name, own.name)) for own in self)
        return Space(parameters, [_renamed(text, new) for text in self.constraints])

    def select(self, names: Iterable[str]) -> "Space":
        """Keep some of the parameters.

        Args:
            names: Their names.

        Returns:
            A space of those, in the order given, with what the constraints require of them. So without `f3`,
            `f1 + f2 + f3 == 1` becomes `f1 + f2 <= 1`.

        Raises:
            DataError: If a name is unknown, or a nonlinear constraint ties one of them to one that is left out.
        """
        kept = [self[name] for name in names]
        chosen = {parameter.name for parameter in kept}
        groups = connected(self._constraints, self.free)
        reached = [own for group in groups if any(chosen & {*own.names} for own in group) for own in group]
        constraints = [own for own in self._constraints if own in reached]
        if left_out := {name for own in constraints for name in own.names} - chosen:
            for name in (name for name in (*self.held, *self.free) if name in left_out):
                constraints = without(constraints, name, self.bounds)
        return Space(kept, [own.text for own in constraints])

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each parameter, to store as JSON. A constraint goes with the first parameter that it names."""
        cells = zip(self, self._constraint_cells(), strict=True)
        return [parameter.to_dict() | ({CONSTRAINTS: cell} if cell else {}) for parameter, cell in cells]

    def _constraint_cells(self) -> list[str]:
        return ["; ".join(own.text for own in self._constraints if own.names[0] == name) for name in self._parameters]

    def _rare_columns(self) -> dict[str, list[str]]:
        columns = {"distribution": [own.distribution for own in self], CONSTRAINTS: self._constraint_cells()}
        return {key: cells for key, cells in columns.items() if any(cells)}

    def to_frame(self) -> pd.DataFrame:
        """The table that `Space.read` takes."""
        return pd.DataFrame([_row(parameter) for parameter in self]).assign(**self._rare_columns())

    def to_coords(self) -> dict[str, Any]:
        """The coordinates along `input` by which a result records the space that it was drawn from."""
        numbers = {"lower": self.lower, "upper": self.upper, "default": self.defaults}
        words = {
            key: [getattr(parameter, key) for parameter in self] for key in ("scale", "units")
        } | self._rare_columns()
        coords = {key: ("input", values) for key, values in (numbers | words).items()}
        return {"input": self.names} | coords | category_coords(self.categories, self.names)

    def __getitem__(self, name: str) -> Parameter:
        if name not in self._parameters:
            raise DataError(unknown("parameter", name, self._parameters))
        return self._parameters[name]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._parameters.values())

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def __len__(self) -> int:
        return len(self._parameters)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Space) and (list(self), {*self.constraints}) == (list(other), {*other.constraints})

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)


SpaceLike: TypeAlias = Space | Source


def as_space(space: SpaceLike) -> Space:
    """Accept what `Space` or `Space.read` would; or a dict with the path of a `table`, and changes to it."""
    if not isinstance(space, dict):
        return space if isinstance(space, Space) else Space.read(space)
    table = _table_in(changes := dict(space))
    return Space(space) if table is None else Space.read(table).updated(changes)


def _table_in(specs: dict[str, Any]) -> str | Path | None:
    """Take out the path of a table. A parameter that is called `table` has a range, and stays."""
    return specs.pop("table") if isinstance(specs.get("table"), str | Path) else None


def warn_of_breaches(space: Space, x: Floats, noun: str) -> None:
    """For rows that the user gave, which are used as they are."""
    if space.constraints and (broken := ~space.allows(x) & np.isfinite(x).all(axis=1)).any():
        unmet = [text for text in space.constraints if not Space(space, text).allows(x[broken]).all()]
        warn(
            f"The constraints {listing(unmet)} do not hold in {counted(int(broken.sum()), noun)}. To leave those out, "
            "keep the rows where space.allows(rows) is true. An equation needs values with seven digits."
        )


def recorded_space(result: Mapping[Any, Any]) -> Space:
    """The space in a result's coordinates, as `Space.to_coords` writes it."""
    keys = [
        key for key in ("input", "lower", "upper", "scale", "distribution", "categories", CONSTRAINTS) if key in result
    ]
    rows = zip(*(result[key].to_numpy().tolist() for key in keys), strict=True)
    return Space.from_records(dict(zip(["name", *keys[1:]], row, strict=True)) for row in rows)


def _renamed(constraint: str, new: Mapping[str, str]) -> str:
    return substituted(constraint, {old: written(name) for old, name in new.items()})


def _split(specs: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The parameters of a dict, and the constraints that it has beside them or among their keys."""
    parameters, constraints = {}, []
    for name, spec in specs.items():
        if isinstance(spec, Mapping):
            constraints += [text for key in _CONSTRAINT_KEYS for text in listed_constraints(spec.get(key))]
            parameters[name] = {key: value for key, value in spec.items() if key not in _CONSTRAINT_KEYS}
        elif name in _CONSTRAINT_KEYS and all(isinstance(text, str) for text in spec or ()):
            constraints += listed_constraints(spec)
        else:
            parameters[name] = spec
    return parameters, constraints


def _row(parameter: Parameter) -> dict[str, Any]:
    """A parameter's row in a table. Categories have no bounds there, and one that is held is listed alone."""
    row = parameter.to_dict()
    if parameter.categories:
        names = parameter.allowed_categories
        default = None if parameter.default is None else parameter.categories[int(parameter.default)]
        cell = SEPARATOR.join(names) + SEPARATOR * (len(names) == 1)
        row |= {"lower": None, "upper": None, "default": default if default in names else None, "categories": cell}
    return row


def _is_stray(default: float | None, parameter: Parameter) -> bool:
    """Whether a stated default is out of range. A parameter may be held away from it, and factors need not span 1."""
    if default is None or default != parameter.default or parameter.kind == "multiplier":
        return False
    return parameter.lower < parameter.upper and not parameter.lower <= default <= parameter.upper


def _parameter(name: str, spec: Sequence[Any] | Mapping[str, Any]) -> Parameter:
    try:
        spec = {"categories": spec} if are_words(spec) else spec
        if hasattr(spec, "dist"):
            spec = _within_own_ends(name, spec)
        keys = spec if isinstance(spec, Mapping) else dict(zip(("lower", "upper"), spec, strict=True))
        return _ranged(name, **keys)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Parameter {name!r} needs (lower, upper), or a dict with those keys or percent, and any of default, "
            f"scale, units, group, kind, base and distribution; or a list of words, or a dict with categories; "
            f"not {spec!r}."
        ) from error


def _within_own_ends(name: str, distribution: Any) -> dict[str, Any]:
    """A parameter that is given as a frozen distribution of scipy's alone."""
    lower, upper = distribution.support()
    if not math.isfinite(upper - lower):
        raise DataError(
            f"Parameter {name!r}: its {distribution.dist.name} distribution needs bounds at which to cut it off. Write "
            "{'lower': ..., 'upper': ..., 'distribution': ...}."
        )
    return {"lower": lower, "upper": upper, "distribution": distribution}


def _ranged(
    name: str,
    lower: float | None = None,
    upper: float | None = None,
    percent: float | None = None,
    base: float | None = None,
    **rest: Any,
) -> Parameter:
    """± percent is a pair of multipliers, and multipliers of a known standard value are plain bounds."""
    distribution = _with_arguments(rest.pop("distribution", ""), {key: rest.pop(key, None) for key in ARGUMENTS}, name)
    if distribution and base is not None and percent is None:
        raise DataError(f"Parameter {name!r}: with a distribution, give its bounds as values, and no base.")
    if percent is not None:
        if lower is not None or upper is not None or not percent >= 0:
            raise DataError(f"Parameter {name!r}: give either lower and upper, or a percent of at least 0.")
        if base is None and rest.get("kind") != "multiplier":
            base = rest.pop("default", None)
        lower, upper, rest["kind"] = (100 - percent) / 100, (100 + percent) / 100, "multiplier"
    parameter = Parameter(name, math.nan if lower is None else lower, math.nan if upper is None else upper, **rest)
    if base is None:
        return replace(parameter, distribution=distribution) if distribution else parameter
    if parameter.kind != "multiplier" or base == 0:
        raise DataError(f"Parameter {name!r}: only multipliers and percents have a standard value, and it cannot be 0.")
    low, high = sorted((base * parameter.lower, base * parameter.upper))
    default = base * (parameter.default or 0)
    return replace(parameter, lower=low, upper=high, default=default, kind="value", distribution=distribution)


def _with_arguments(distribution: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """A distribution together with any arguments that stand beside it."""
    stated = {key: value for key, value in arguments.items() if value is not None}
    if stated and not distribution:
        raise DataError(f"Parameter {name!r} has a {next(iter(stated))} but no distribution. Name one, such as normal.")
    return {"name": distribution, **stated} if stated else distribution
