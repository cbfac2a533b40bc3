"""The types that keys take, and the groups of keys that several commands share."""

from dataclasses import dataclass
from typing import Any

Names = str | list[str]
"""A name or a pattern, or a list of them."""
Paths = str | list[str]
"""A path or a pattern, or a list of them."""
Sources = str | dict[str, Paths] | list[str | dict[str, Paths]]
"""Paths, which may be given by scenario, site or member."""
Settings = dict[str, Any]
"""Values by name, which the function that takes them checks."""
Ranges = str | Settings
"""A space: the path of its table; or each parameter's range by name, with any `constraints` and a `table` to change."""
ModelChoice = str | Settings
"""A model's name, or its settings with the name among them."""
CountOrRows = int | str | Settings | list[Any]
"""How many rows to draw; or a table of them, as a path or written out."""
PerCell = int | float | str | list[Any] | Settings
"""Weights or errors: a number, the name of a variable or an array; or these by field."""
Matrix = str | list[list[float]]
"""A covariance: the path of its table, or its rows."""
InitialKey = str | list[str] | dict[str, float]
"""A state to start from: a number for each name, or the files of a table or map."""
GRID_KEYS = ("where", "units", "rename", "disturbed", "initial_year")
"""Those that say how to read a grid's drivers."""


@dataclass
class RunsKeys:
    """The arguments of `read`."""

    path: Sources | None
    inputs: Names | None
    outputs: Names | None
    space: Ranges | None
    key: str | None
    where: str | None
    units: dict[str, str] | None
    keep_extremes: bool
    periods: Settings | None
    first_run: int | None


@dataclass
class WeightedRunsKeys(RunsKeys):
    weights: PerCell | None


@dataclass
class ObservedKeys:
    sd: PerCell | None
    discrepancy: PerCell | None
    output: str | None
    along: Names | None


@dataclass
class RolloutKeys:
    """The arguments of `rolled_out`."""

    path: Sources | None
    inputs: Names | Settings | None
    outputs: Names | None
    years: int | list[int] | None
    cell: int | list[float] | None
    scenario: str | None
    initial: InitialKey | None
    start: int | None
    where: str | None
    units: dict[str, str] | None
    rename: dict[str, str] | None
    disturbed: int | str | None
    initial_year: int | None


@dataclass
class RunFolderKeys:
    """The arguments of `write_runs`."""

    template: Paths | None
    namelist: Paths | None
    netcdf: Paths | None
    json: Paths | None
    ranges: str | Settings | None
    multipliers: Names | None
    append: Names | None
    leave_out: Names | None
    ignore: Names | None
