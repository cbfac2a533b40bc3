"""Search strategies: the next runs from a history and a seed, for a simulator or for a model's settings."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from emulators.core.devices import numpy_on_one_thread
from emulators.core.types import Floats
from emulators.data.space import Parameter, Space
from emulators.design.space_filling import maximin_ranks
from emulators.errors import EmulatorError, check_choice, check_count, counted
from emulators.optimisation import asmo, bayesian_optimisation
from emulators.optimisation.state import FEWEST_SOUND, Cube, History, is_new, pareto_set

METHODS = ("gp", "asmo")
MOST_RUNS = 5_000
ENUMERATED, MOST_COUNTED = 4096, 2**20

Settings = dict[str, Any]
FEW_VALUES = 16
"""A logarithmic range of more whole numbers than this is searched as if it were continuous."""


class Search:
    """Sequential model-based search, which proposes the next runs from a history and a seed.

    `initial` is the size of the first design. `patience` is how many later runs may pass without a gain.
    """

    def __init__(
        self,
        space: Space,
        budget: int,
        method: str = "gp",
        seed: int = 0,
        initial: int | None = None,
        patience: int | None = None,
        batch: int = 1,
    ):
        check_choice("method", method, METHODS)
        self.method = method
        self.cube = Cube(space)
        self.seed = check_count("seed", seed, 0)
        self.budget = check_count("budget", budget, 1, MOST_RUNS)
        self.batch = check_count("batch", batch, 1, MOST_RUNS)
        self.combinations = np.prod(self.cube.levels) if self.cube.levels.all() else np.inf
        if space.constraints and self.combinations <= MOST_COUNTED:
            self.combinations = len(self._enumerated())
        if initial is None:
            usual = (asmo if method == "asmo" else bayesian_optimisation).first_size(self.cube.size, self.budget)
            initial = min(self.budget, math.ceil(usual / self.batch) * self.batch)
        self.initial = check_count("initial", initial, 1, self.budget)
        if patience is None and method == "asmo":
            patience = asmo.PATIENCE * self.cube.size
        self.patience = None if patience is None else check_count("patience", patience, 1)

    @property
    def default(self) -> Floats | None:
        """The default run, if every free parameter has a default in its range, and those meet the constraints."""
        space = self.cube.space
        x = np.where(space.lower < space.upper, space.defaults, space.lower)
        x = np.where([p.scale == "switch" for p in space], x.round(), x)
        return x if ((space.lower <= x) & (x <= space.upper)).all() and space.allows(x) else None

    def stopped(self, history: History) -> str:
        """Why there is nothing more to propose, or else an empty string."""
        runs = len(history.x)
        if runs >= self.combinations:
            return "Every combination of the switches has been run."
        if self.patience and runs - history.initial >= self.patience:
            # The first of equal runs stands for them all.
            _, first = np.unique(history.losses, axis=0, return_index=True)
            latest = first[pareto_set(history.losses[first])].max(initial=0)
            if latest < runs - self.patience:
                return f"The last {counted(self.patience, 'run')} brought no improvement."
        return f"The budget of {counted(self.budget, 'run')} is spent." if runs >= self.budget else ""

    @numpy_on_one_thread()
    def propose(self, history: History) -> Floats:
        """The whole first design, or one batch, in the parameters' own units. No point is proposed twice."""
        cube, runs = self.cube, len(history.x)
        rng = np.random.default_rng([self.seed, runs])
        tried = cube.unit(history.x)
        count = int(min(self.batch if runs else self.initial, min(self.budget, self.combinations) - runs))
        default = None if runs else self.default
        pending = np.empty((0, cube.size)) if default is None else cube.unit(default)
        design = iter(() if runs else cube.drawn(self._design(count - len(pending), rng)))
        informed = (~history.failed).sum() >= FEWEST_SOUND and np.ptp(history.losses[~history.failed], axis=0).any()
        proposer = asmo.Asmo if self.method == "asmo" else bayesian_optimisation.TrustRegions
        strategy = proposer(cube, history) if informed else None
        while len(pending) < count:
            point = strategy.propose(pending, rng) if strategy else next(design, None)
            taken = np.vstack([tried, pending])
            if point is None or not is_new(point[None], taken)[0]:
                point = self._farthest(taken, rng)
            pending = np.vstack([pending, point])
        x = cube.placed(pending)
        if default is not None:
            x[0] = default
        return x

    def _design(self, count: int, rng: np.random.Generator) -> Floats:
        size = self.cube.size
        if not count:
            return np.empty((0, size))
        if self.method == "asmo":
            return asmo.lattice(count, size, rng)
        return (maximin_ranks(np.tile(np.arange(count, dtype=float)[:, None], size), rng) + 0.5) / count

    def _farthest(self, taken: Floats, rng: np.random.Generator) -> Floats:
        """A point far from all the others."""
        if self.combinations <= ENUMERATED + len(taken):
            points = self._enumerated()
        else:
            points = self.cube.drawn(rng.random((256, self.cube.size)))
        return points[cdist(points, taken).min(axis=1).argmax()]

    def _enumerated(self) -> Floats:
        """Every allowed combination of switches."""
        levels = self.cube.levels
        points = (np.indices(levels.astype(int).tolist()).reshape(len(levels), -1).T + 0.5) / levels
        return points[self.cube.allowed(points)]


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
    """Hyperparameter search: try up to `budget` settings from ranges as in `Model.ranges`.

    `start` is tried first, as it stands. A trial fails if it gives NaN or raises an `EmulatorError`.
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
    if not any(p.lower < p.upper for p, _ in axes):
        attempt({p.name: value(p.lower) for p, value in axes})
    elif left:
        search = Search(Space(p for p, _ in axes), left, seed=seed)
        history = History(np.empty((0, len(axes))), np.empty((0, 1)))
        while not search.stopped(history):
            x = search.propose(history)
            found = [[attempt({p.name: value(at) for (p, value), at in zip(axes, row, strict=True)})] for row in x]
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
