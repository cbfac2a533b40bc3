"""The one-at-a-time design: the default run, and each parameter at its minimum and its maximum."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from emulators.core.types import Floats
from emulators.data.constraints import ROUNDING, LinearConstraint
from emulators.data.space import Space
from emulators.design.allowed_region import standard_point
from emulators.errors import EmulatorError

SHORTENINGS = 1000
"""A move that breaks a constraint is cut back by one part in this many at a time."""


def one_at_a_time_design(space: Space) -> pd.DataFrame:
    """The runs, by member: `default`, and then such as `fff_min` and `fff_max`."""
    default = standard_point(space, space.defaults)
    if ((abs(default - space.defaults) > 0) & (space.lower < space.upper)).any() or not space.allows(default):
        raise EmulatorError("The default run breaks a constraint. Give the parameters defaults that meet them all.")
    runs = {"default": default}
    for i, parameter in enumerate(own.within_support() for own in space):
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


def _moved(space: Space, default: Floats, i: int, end: float) -> Floats | None:
    """With one parameter as near to `end` as the constraints allow, or None if that is its default."""
    parameter = space[space.names[i]]
    values = np.linspace(end, default[i], 1 if parameter.categories else SHORTENINGS, endpoint=False)
    runs = np.tile(default, (len(values), 1))
    runs[:, i] = values.round() if parameter.scale == "switch" else values
    for equation in space.linear_constraints:
        if equation.sign == "==" and parameter.name in equation.weights:
            runs = _balanced(space, equation, runs, i)
    allowed = runs[space.allows(runs) & (runs[:, i] != default[i])]
    return allowed[0] if len(allowed) else None


def _balanced(space: Space, equation: LinearConstraint, runs: Floats, i: int) -> Floats:
    """The Cox direction: the other terms of an equation make up for a move, and so fractions keep their ratios.

    Each takes a share by how far it is from the bound where its term is least. One that meets a bound stays there.
    """
    weights = np.array([equation.weights.get(name, 0) for name in space.names])
    least = np.where(weights > 0, space.lower, space.upper)
    partners = (weights != 0) & (np.arange(len(space)) != i) & [own.scale != "switch" for own in space]
    for _ in range(partners.sum()):
        gap = equation.limit - runs @ weights[:, None]
        has_room = partners & (runs != np.where(gap * weights > 0, space.upper, space.lower))
        shares = (runs - least) * weights * has_room
        shares = np.where(shares.any(axis=1, keepdims=True), shares, has_room)
        steps = gap * shares / np.where(shares > 0, shares.sum(axis=1, keepdims=True) * weights, 1)
        runs = np.where(partners, (runs + steps).clip(space.lower, space.upper), runs)
    return runs[abs(runs @ weights - equation.limit) <= ROUNDING * (abs(runs) @ abs(weights))]
