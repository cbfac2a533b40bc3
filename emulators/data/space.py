"""The simulator's parameters and their ranges."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from emulators.core.types import Floats
from emulators.data.fill_values import fills_in_rows
from emulators.data.io.formats import is_sheet, read_table
from emulators.data.io.table import Source, tidy, without_summary
from emulators.data.names import refuse_repeats, respellings
from emulators.errors import DataError, unknown

SCALES = ("linear", "log", "switch")
KINDS = ("value", "multiplier")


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

    Raises:
        DataError: If it has no name, its scale or kind is unknown, or its bounds do not suit them.

    Example:
        >>> em.Parameter("q10", 0.5, 2, scale="log", kind="multiplier").default
        1.0
    """

    name: str
    lower: float
    upper: float
    default: float | None = None
    scale: str = "linear"
    units: str = ""
    group: str = ""
    kind: str = "value"

    def __post_init__(self) -> None:
        for key in ("lower", "upper", "default"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, float(getattr(self, key)))
        if self.kind == "multiplier" and self.default is None:
            object.__setattr__(self, "default", 1.0)
        if fault := self._fault():
            raise DataError(f"Parameter {self.name!r}: {fault}")

    def _fault(self) -> str | None:
        if not self.name:
            return "it needs a name."
        if self.scale not in SCALES:
            return unknown("scale", self.scale, SCALES)
        if self.kind not in KINDS:
            return unknown("kind", self.kind, KINDS)
        if not (math.isfinite(self.lower) and math.isfinite(self.upper)):
            return "it needs a finite lower and upper bound."
        if self.lower > self.upper:
            return f"its lower bound {self.lower:g} is above its upper bound {self.upper:g}."
        if self.scale == "log" and self.lower <= 0:
            return f"a log scale needs bounds above zero, not {self.lower:g}."
        if self.scale == "switch" and not (self.lower.is_integer() and self.upper.is_integer()):
            return "a switch needs whole numbers as bounds, such as 0 and 1."
        if self.kind == "multiplier" and self.default != 1 and not self.lower <= (self.default or 0) <= self.upper:
            return f"its default {self.default:g} is not a multiplier in its range. Give a standard value as `base`."
        return None


class Space:
    """A parameter space: the simulator's parameters and their ranges, in order.

    Iterate over it for each `Parameter`, or look one up by name. `Space.read` makes one from a file.

    Args:
        parameters: By name, `(lower, upper)` or a dict with the columns that `Space.read` takes; or `Parameter`s.

    Raises:
        DataError: If there is no parameter, a name repeats, or a range is not valid.

    Example:
        >>> space = em.Space({"a": (0, 1), "b": {"lower": 0.1, "upper": 10, "scale": "log"}})
        >>> space.names, space["b"].upper
        (['a', 'b'], 10.0)
    """

    def __init__(self, parameters: Mapping[str, Sequence[float] | Mapping[str, Any]] | Iterable[Parameter]):
        if isinstance(parameters, Mapping):
            parameters = [_parameter(tidy(name), spec) for name, spec in parameters.items()]
        listed = list(parameters)
        if not listed or not all(isinstance(parameter, Parameter) for parameter in listed):
            raise DataError(
                "A space needs at least one parameter, as in Space({'a': (0, 1)}). Space.read opens a file."
            )
        refuse_repeats((parameter.name for parameter in listed), "Parameters")
        self._parameters = {parameter.name: parameter for parameter in listed}

    @classmethod
    def read(cls, source: Source) -> "Space":
        """Read a table of parameters.

        Args:
            source: A path or a table, with the columns `name`, and `lower` and `upper` or `percent`; and any of
                `default`, `scale`, `units`, `group`, `kind` and `base`, which is a multiplier's standard value.

        Returns:
            The parameters, in the order of the rows.

        Raises:
            DataError: If a column is missing or misspelt, a range is not valid, or a default is outside it.
        """
        words = ("name", "scale", "units", "group", "kind")
        table = without_summary(read_table(source, words), of_runs=False)
        table = table.with_columns([*(f.name for f in fields(Parameter)), "percent", "base"])
        columns: dict[str, Any] = {key: table.text(key) for key in words if key in table.names}
        columns["name"] = table.row_names("name")
        if not columns["name"]:
            raise DataError(f"{table.label} has headings, but no parameter below them.")
        for key, usual in (("scale", "linear"), ("kind", "value")):
            if key in columns:
                columns[key] = [word.lower() or usual for word in columns[key]]
        if "percent" in table.names and not pd.api.types.is_numeric_dtype(table.frame["percent"]):
            table = replace(table, frame=table.frame.assign(percent=[c.strip("±+/-% ") for c in table.text("percent")]))
        elif "percent" in table.names and is_sheet(Path(table.label)) and (table.numbers("percent") <= 1).any():
            raise DataError(
                f"{table.label} has a percent of 1 or less, and a workbook stores a cell that shows 30% as 0.3. "
                "Write plain numbers, such as 30, or text, such as ±0.5."
            )
        needed = () if "percent" in table.names else ("lower", "upper")
        keys = [key for key in ("lower", "upper", "default", "percent", "base") if key in (*table.names, *needed)]
        numbers = table.matrix(keys)
        for key, values, fill in zip(keys, numbers.T, fills_in_rows(numbers).T, strict=True):
            if key != "default" and fill.any():
                name, value = columns["name"][fill.argmax()], values[fill.argmax()]
                raise DataError(
                    f"In {table.label}, {name!r} has the fill value {value:g} as its {key}. Give a real one."
                )
            columns[key] = [None if math.isnan(value) else value for value in np.where(fill, np.nan, values)]
        space = cls(_ranged(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
        defaults = columns.get("default", [None] * len(space))
        if stray := [own for own, stated in zip(space, defaults, strict=True) if _is_stray(stated, own)]:
            raise DataError(
                f"In {table.label}, the default of {stray[0].name!r}, {stray[0].default:g}, is outside its bounds, "
                f"{stray[0].lower:g} to {stray[0].upper:g}. Correct one of them, or leave the default empty."
            )
        return space

    @classmethod
    def spanning(cls, names: Sequence[str], x: Floats, units: Mapping[str, str]) -> "Space":
        """The smallest box that holds the rows of `x`."""
        bounds = zip(names, x.min(axis=0), x.max(axis=0), strict=True)
        return cls(Parameter(name, low, high, units=units.get(name, "")) for name, low, high in bounds)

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

    def holding(self, values: Mapping[str, float]) -> "Space":
        """Hold some parameters fixed.

        Args:
            values: The value of each, by name.

        Returns:
            A space in which their bounds are equal. They stay in it, so every run is given them.
        """
        held = {name: replace(self[name], lower=value, upper=value, default=value) for name, value in values.items()}
        return Space((self._parameters | held).values())

    def updated(self, other: "Space") -> "Space":
        """This space with `other`'s bounds. A log scale or a switch stays one, as the emulator learned it so."""
        other = other.spelt_as(self.names)
        moved = {new.name: replace(self[new.name], lower=new.lower, upper=new.upper) for new in other}
        rescaled = {new.name: replace(moved[new.name], scale=new.scale) for new in other if new.scale != "linear"}
        return Space((self._parameters | moved | rescaled).values())

    def spelt_as(self, names: Iterable[str]) -> "Space":
        """With these names in place of any that differ from them only in case."""
        new = respellings(self.names, names)
        return Space(replace(own, name=new.get(own.name, own.name)) for own in self) if new else self

    def select(self, names: Iterable[str]) -> "Space":
        """Keep some of the parameters.

        Args:
            names: Their names.

        Returns:
            A space of those, in the order given.
        """
        return Space(self[name] for name in names)

    def to_frame(self) -> pd.DataFrame:
        """The table that `Space.read` takes."""
        return pd.DataFrame([asdict(parameter) for parameter in self])

    def to_coords(self) -> dict[str, Any]:
        """The coordinates along `input` by which a result records the space that it was drawn from."""
        numbers = {"lower": self.lower, "upper": self.upper, "default": self.defaults}
        words = {key: [getattr(parameter, key) for parameter in self] for key in ("scale", "units")}
        return {"input": self.names} | {key: ("input", values) for key, values in (numbers | words).items()}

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
        return isinstance(other, Space) and list(self) == list(other)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False)


SpaceLike: TypeAlias = Space | Source


def as_space(space: SpaceLike) -> Space:
    """Accept what `Space` or `Space.read` would."""
    if isinstance(space, Space):
        return space
    return Space(space) if isinstance(space, dict) else Space.read(space)


def recorded_parameters(result: Mapping[Any, Any]) -> list[Parameter]:
    """The ranges and scales in a result's coordinates, as `Space.to_coords` writes them."""
    rows = zip(*(result[key].to_numpy().tolist() for key in ("input", "lower", "upper", "scale")), strict=True)
    return [Parameter(name, low, high, scale=scale) for name, low, high, scale in rows]


def _is_stray(default: float | None, parameter: Parameter) -> bool:
    """Whether a stated default is out of range. A parameter may be held away from it, and factors need not span 1."""
    if default is None or default != parameter.default or parameter.kind == "multiplier":
        return False
    return parameter.lower < parameter.upper and not parameter.lower <= default <= parameter.upper


def _parameter(name: str, spec: Sequence[float] | Mapping[str, Any]) -> Parameter:
    try:
        keys = spec if isinstance(spec, Mapping) else dict(zip(("lower", "upper"), spec, strict=True))
        return _ranged(name, **keys)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"Parameter {name!r} needs (lower, upper), or a dict with those keys or percent, and any of default, "
            f"scale, units, group, kind and base; not {spec!r}."
        ) from error


def _ranged(
    name: str,
    lower: float | None = None,
    upper: float | None = None,
    percent: float | None = None,
    base: float | None = None,
    **rest: Any,
) -> Parameter:
    """± percent is a pair of multipliers, and multipliers of a known standard value are plain bounds."""
    if percent is not None:
        if lower is not None or upper is not None or not percent >= 0:
            raise DataError(f"Parameter {name!r}: give either lower and upper, or a percent of at least 0.")
        if base is None and rest.get("kind") != "multiplier":
            base = rest.pop("default", None)
        lower, upper, rest["kind"] = (100 - percent) / 100, (100 + percent) / 100, "multiplier"
    parameter = Parameter(name, math.nan if lower is None else lower, math.nan if upper is None else upper, **rest)
    if base is None:
        return parameter
    if parameter.kind != "multiplier" or base == 0:
        raise DataError(f"Parameter {name!r}: only multipliers and percents have a standard value, and it cannot be 0.")
    low, high = sorted((base * parameter.lower, base * parameter.upper))
    return replace(parameter, lower=low, upper=high, default=base * (parameter.default or 0), kind="value")
