"""The next runs to make. They depend only on the history and the seed, so a search can be taken up at any point."""

import math

import numpy as np

from emulators.data.space import Space
from emulators.data.table import Floats
from emulators.design.hypercubes import maximin_ranks
from emulators.devices import numpy_on_one_thread
from emulators.errors import check_choice, check_count, counted
from emulators.search import asmo, regions
from emulators.search.cube import Cube, distances, is_new
from emulators.search.history import FEWEST_SOUND, History
from emulators.search.pareto import pareto_set

METHODS = ("gp", "asmo")
MOST_RUNS = 5_000
ENUMERATED = 4096


class Search:
    """`initial` is the size of the first design. `patience` is how many later runs may pass without a gain."""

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
        if initial is None:
            usual = (asmo if method == "asmo" else regions).first_size(self.cube.size, self.budget)
            initial = min(self.budget, math.ceil(usual / self.batch) * self.batch)
        self.initial = check_count("initial", initial, 1, self.budget)
        if patience is None and method == "asmo":
            patience = asmo.PATIENCE * self.cube.size
        self.patience = None if patience is None else check_count("patience", patience, 1)

    @property
    def default(self) -> Floats | None:
        """The default run, if every free parameter has a default in its range."""
        space = self.cube.space
        x = np.where(self.cube.free, space.defaults, space.lower)
        x = np.where([one.scale == "switch" for one in space], x.round(), x)
        return x if ((space.lower <= x) & (x <= space.upper)).all() else None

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
        design = iter(() if runs else cube.snapped(self._design(count - len(pending), rng)))
        informed = (~history.failed).sum() >= FEWEST_SOUND and np.ptp(history.losses[~history.failed], axis=0).any()
        strategy = (asmo.Asmo if self.method == "asmo" else regions.Regions)(cube, history) if informed else None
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
        levels = self.cube.levels
        if self.combinations <= ENUMERATED + len(taken):
            points = (np.indices(levels.astype(int).tolist()).reshape(len(levels), -1).T + 0.5) / levels
        else:
            points = self.cube.snapped(rng.random((256, len(levels))))
        return points[distances(points, taken).min(axis=1).argmax()]
