"""The one-at-a-time design: the default run, and each parameter at its minimum and its maximum."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from emulators.core.types import Floats
from emulators.data.space import Parameter, Space
from emulators.errors import EmulatorError

SHORTENINGS = 1000
"""A move that breaks a constraint is cut back by one part in this many at a time."""


def one_at_a_time_design(space: Space) -> pd.DataFrame:
    """The runs, by member: `default`, and then such as `fff_min` and `fff_max`."""
    default = np.array([_default(parameter) for parameter in space])
    if not space.allows(default):
        raise EmulatorError("The default run breaks a constraint. Give the parameters defaults that meet them all.")
    runs = {"default": default}
    for i, parameter in enumerate(space):
        ends = {"min": parameter.lower, "max": parameter.upper}
        if parameter.categories:
            ends = {parameter.categories[k]: k for k in range(int(parameter.lower), int(parameter.upper) + 1)}
        moves = {label: run for label, end in ends.items() if (run := _moved(space, default, i, end)) is not None}
        if not moves and parameter.name in space.free:
            raise EmulatorError(f"The constraints let {parameter.name} move only with others, and not one at a time.")
        for label, run in moves.items():
            member = _member(f"{parameter.name}_{label}")
            taken = member.casefold() in map(str.casefold, runs)
            runs[f"{member}_{len(runs)}" if taken else member] = run
    return space.table(np.array(list(runs.values()))).set_axis(pd.Index(list(runs), name="member"))


def left_alone(member: str, names: Sequence[str]) -> list[str]:
    """The parameters that a run does not move, if it is named as in a one-at-a-time design. Otherwise none."""
    own = [name for name in names if member.startswith(f"{_member(name)}_")]
    moved = max(own, key=len, default=None)
    return [name for name in names if name != moved] if own or member == "default" else []


def _member(text: str) -> str:
    return re.sub(r"[\W_]+", "_", text).strip("_")


def _default(parameter: Parameter) -> float:
    """Or else the middle of its range, on its own scale."""
    low, high = parameter.lower, parameter.upper
    if parameter.default is not None and low < high:
        return parameter.default
    middle = np.sqrt(low * high) if parameter.scale == "log" and low < high else (low + high) / 2
    return np.floor(middle) if parameter.scale == "switch" else middle


def _moved(space: Space, default: Floats, i: int, end: float) -> Floats | None:
    """With one parameter as near to `end` as the constraints allow, or None if that is its default."""
    parameter = space[space.names[i]]
    values = np.linspace(end, default[i], 1 if parameter.categories else SHORTENINGS, endpoint=False)
    runs = np.tile(default, (len(values), 1))
    runs[:, i] = values.round() if parameter.scale == "switch" else values
    allowed = runs[space.allows(runs) & (runs[:, i] != default[i])]
    return allowed[0] if len(allowed) else None
