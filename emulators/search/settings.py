"""Minimising a function of a model's settings."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from emulators.data.space import Parameter, Space
from emulators.data.table import Floats
from emulators.errors import EmulatorError, check_count
from emulators.search.history import History
from emulators.search.strategy import MOST_RUNS, Search

Settings = dict[str, Any]
FEW_VALUES = 16
"""A logarithmic range of more whole numbers than this is searched as if it were continuous."""


class Trials(NamedTuple):
    settings: list[Settings]
    losses: Floats
    """NaN where a trial failed."""

    @property
    def best(self) -> Settings:
        """The earliest of the best."""
        return self.settings[int(np.nanargmin(self.losses))]


def minimise(
    loss: Callable[[Settings], float],
    ranges: Mapping[str, Any],
    budget: int = 20,
    seed: int = 0,
    start: Mapping[str, Any] | None = None,
) -> Trials:
    """Try up to `budget` settings from ranges as in `Model.ranges`. `start` is tried first, as it stands.

    A trial fails if it gives NaN or raises an `EmulatorError`.
    """
    tried: list[Settings] = []
    losses: list[float] = []
    reasons: list[str] = []

    def attempt(settings: Settings) -> float:
        if settings in tried:
            return losses[tried.index(settings)]
        try:
            value = float(loss(dict(settings)))
        except EmulatorError as error:
            value = np.nan
            reasons.append(str(error))
        tried.append(settings)
        losses.append(value if np.isfinite(value) else np.nan)
        return losses[-1]

    left = check_count("trials", budget, 1, MOST_RUNS) - (start is not None)
    axes = [_axis(name, given) for name, given in ranges.items()]
    if start is not None:
        attempt(dict(start))
    if not any(one.lower < one.upper for one, _ in axes):
        attempt({one.name: value(one.lower) for one, value in axes})
    elif left:
        search = Search(Space(one for one, _ in axes), left, seed=seed)
        history = History(np.empty((0, len(axes))), np.empty((0, 1)))
        while not search.stopped(history):
            x = search.propose(history)
            found = [[attempt({one.name: value(at) for (one, value), at in zip(axes, row, strict=True)})] for row in x]
            history = History(np.vstack([history.x, x]), np.vstack([history.losses, found]), (), search.initial)
    if np.isnan(losses).all():
        raise EmulatorError(f"No setting that was tried gave a score. {' '.join(reasons[:1])}".strip())
    return Trials(tried, np.array(losses))


def extremes(name: str, given: object) -> list[Any]:
    """Every choice, or both ends of a range."""
    parameter, value = _axis(name, given)
    return given if isinstance(given, list) else [value(parameter.lower), value(parameter.upper)]


def _axis(name: str, given: object) -> tuple[Parameter, Callable[[float], Any]]:
    """A parameter to search, and the setting that each of its values stands for."""
    if isinstance(given, list) and given:
        choices = given
        return Parameter(name, 0, len(choices) - 1, scale="switch"), lambda at: choices[int(at)]
    if isinstance(given, Mapping) and {"lower", "upper"} <= set(given) <= {"lower", "upper", "scale"}:
        scale = given.get("scale", "linear")
        given = (given["lower"], given["upper"], *([] if scale == "linear" else [scale]))
    numbers = isinstance(given, tuple) and len(given) > 1 and all(isinstance(end, Real) for end in given[:2])
    if not isinstance(given, tuple) or not numbers or given[2:] not in ((), ("log",)):
        raise EmulatorError(
            f"The range of {name!r} must be a list of choices, (low, high), (low, high, 'log'), or a mapping of "
            f"lower, upper and optionally scale: log. It is {given!r}."
        )
    low, high, *log = given
    if not (isinstance(low, int) and isinstance(high, int)):
        return Parameter(name, low, high, scale="log" if log else "linear"), lambda at: _short(at, low, high)
    return Parameter(name, low, high, scale="log" if log and high - low > FEW_VALUES else "switch"), round


def _short(value: float, low: float, high: float) -> float:
    """With few enough digits to be typed again."""
    return float(min(max(float(f"{value:.4g}"), low), high))
