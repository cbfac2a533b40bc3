"""Bayesian optimisation by expected improvement, mostly in a trust region: the default strategy.

A region's size follows from how closely the runs crowd its centre, so there is no state to keep.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.distance import cdist
from scipy.special import erfcx, ndtr

from emulators.core.types import Floats
from emulators.data.space import Space
from emulators.design.failure_model import FailureModel, fit_failures
from emulators.optimisation import surrogates
from emulators.optimisation.state import FEWEST_SOUND, Cube, History, chebyshev, chebyshev_weights, is_new

FIRST_CANDIDATES, CANDIDATES, KEPT, ROUNDS = 384, 96, 16, 8
"""Of the evolution that maximises the expected improvement."""

CYCLE = 5
"""One proposal in this many looks at the whole space."""
MOST_RUNS = 250
"""In one GP."""
NEIGHBOURS = 8
"""A region's GP learns from the nearest runs: ten, and this many more for each parameter."""
GROW, GROW_FOR_OUTPUTS, WIDEST = 3.0, 1.5, 0.25
"""A region reaches this many times as far as the nearest few runs, up to that share of each range."""
SETTLED, OTHER_SETTLED = 1e-5, 1e-3
"""The best basin, or another, is left when a run there promises less than this share of what the search has gained."""
STALLED = 1e-3
"""It is also left when its latest runs have gained less than this share."""
BLOW_UP = 1e4
"""A run counts as failed if it is this many times farther above the best than most of the first design is."""
BASIN = 0.2
"""A run heads its own basin if no better one is nearer than this, as a root mean square over the parameters."""
CROWD = 0.02
"""A run this near a better one, in the same measure, is left out of the GP of the whole space."""
CAUTION = 12
"""The power of the chance of success. Beyond an edge the GP has no runs, and would always promise a gain there."""


def first_size(parameters: int, budget: int) -> int:
    """The size of the first design."""
    return max(3, min(2 * parameters + 2, budget // 3))


class TrustRegions:
    """Trust-region Bayesian optimisation: the next proposals, given one history."""

    def __init__(self, cube: Cube, history: History):
        self.cube, self.history = cube, history
        self.tried = cube.unit(history.x)
        self.failed = history.failed | _blown_up(history)
        self.sound = np.flatnonzero(~self.failed)
        self.features = cube.features(self.tried)
        self.x, self.losses = self.features[self.sound], history.losses[self.sound]
        self.failures = self.features[self.failed]

    def propose(self, pending: Floats, rng: np.random.Generator) -> Floats:
        number = len(self.tried) + len(pending) - self.history.initial
        step = _Proposal(self, pending, number, rng)
        best = int(step.loss.argmin())
        if number % CYCLE == 0:
            return step.anywhere(best)
        point, gain, stretch = step.around(best)
        # A settled basin is still polished now and then, as a narrow valley promises little at each step.
        if self.losses.shape[1] > 1 or number % (2 * CYCLE) == 1:
            return point
        if gain > SETTLED * step.gained and not step.has_stalled(best, stretch):
            return point
        for centre in [run for run in step.basins(stretch)[1:] if not step.has_stalled(run, stretch)][:3]:
            point, gain, _ = step.around(centre)
            if gain > OTHER_SETTLED * step.gained:
                return point
        return step.anywhere(best)

    def log_success(self, points: Floats) -> Floats | float:
        """The failure model finds the edges. Until it has enough runs, a point shares the fate of its neighbours."""
        if not len(self.failures):
            return 0.0
        points = self.cube.features(points)
        to_sound, to_failed = (cdist(points, runs).min(axis=1) ** 4 for runs in (self.x, self.failures))
        chance = 1 - self._failure_model.probability(torch.from_numpy(points)).numpy()
        return CAUTION * np.log(chance * to_failed / (to_failed + to_sound + 1e-300) + 1e-300)

    @cached_property
    def _failure_model(self) -> FailureModel:
        return fit_failures(Space({f"x{i}": (0, 1) for i in range(self.x.shape[1])}), self.features, self.failed)


def _blown_up(history: History) -> np.ndarray:
    sound = history.losses[~history.failed]
    excess = history.losses - sound.min(axis=0)
    usual = np.median(excess[~history.failed][: max(5, history.initial)], axis=0)
    blown = ((usual > 0) & (excess > BLOW_UP * usual)).any(axis=1)
    return blown & (len(sound) - blown.sum() >= FEWEST_SOUND)


class _Proposal:
    """One proposal. With several objectives, each has its own balance of them."""

    def __init__(self, regions: TrustRegions, pending: Floats, number: int, rng: np.random.Generator):
        self.regions, self.pending, self.rng, self.x = regions, pending, rng, regions.x
        self.combined = chebyshev(regions.losses, chebyshev_weights(number, regions.losses.shape[1], rng))
        self.loss = self.combined(regions.losses)
        first = self.loss[: max(3, regions.history.initial)]
        # The first design alone can overstate what matters near the optimum; the median alone can sink to nothing.
        best = self.loss.min()
        self.gained = max(np.median(self.loss) - best, (np.quantile(first, 0.25) - best) / 30)

    def basins(self, stretch: Floats) -> list[int]:
        order = np.argsort(self.loss, kind="stable")[:MOST_RUNS]
        return order[~np.tril(self._near(order, stretch)[:, order], -1).any(axis=1)].tolist()

    def has_stalled(self, centre: int, stretch: Floats) -> bool:
        """Whether the latest runs near this one gained next to nothing, whatever the GP promised of them."""
        losses = self.loss[self._near(np.array([centre]), stretch)[0]]
        latest = 2 * self.x.shape[1] + 2
        return len(losses) > latest and losses[:-latest].min() - losses.min() < STALLED * self.gained

    def _near(self, rows: np.ndarray, stretch: Floats) -> np.ndarray:
        """(rows, all runs). A basin reaches farther along the parameters that matter little in it."""
        x = self.x / np.maximum(stretch, 1)
        return cdist(x[rows], x) < BASIN * np.sqrt(x.shape[1])

    def anywhere(self, centre: int) -> Floats:
        rows = np.argsort(self.loss, kind="stable")
        # A crowd of runs at an optimum tells little about the rest, and would shorten the length scales.
        crowded = np.tril(cdist(self.x[rows], self.x[rows]) < CROWD * np.sqrt(self.x.shape[1]), -1).any(axis=1)
        rows = rows[~crowded] if (~crowded).sum() > 2 else rows
        if len(rows) > MOST_RUNS:
            rows = rows[np.linspace(0, len(rows) - 1, MOST_RUNS).astype(int)]
        streams = self.regions.history.streams
        surrogate = self._surrogate(rows, bool(streams) and surrogates.is_quick(streams))
        return self._best(surrogate, centre, np.ones(self.regions.cube.size))[0]

    def around(self, centre: int) -> tuple[Floats, float, Floats]:
        """The best point near this run, its expected gain, and how the region is stretched along each parameter."""
        size, cube = self.x.shape[1], self.regions.cube
        apart = cdist(self.x[centre][None], self.x)[0]
        apart[centre] = -1
        rows = np.argsort(apart, kind="stable")[: min(MOST_RUNS, 10 + NEIGHBOURS * size)]
        surrogate = self._surrogate(rows, bool(self.regions.history.streams))
        shape = np.log(surrogate.gp.lengths[0])
        grow = GROW_FOR_OUTPUTS if self.regions.history.streams else GROW
        radius = grow * apart[rows[min(size + 1, len(rows) - 1)]] / np.sqrt(size)
        stretch = np.exp((shape - shape.mean()).clip(-1, 1))
        half = min(radius, WIDEST) * stretch
        if self.regions.losses.shape[1] > 1:  # The next run may belong anywhere along the Pareto set.
            half = np.full(size, 2 * WIDEST)
        # Any category is a neighbour of any other.
        half = np.where(cube.coding.codes < 0, half, 1)[np.unique(cube.coding.owners, return_index=True)[1]]
        switch_step = (cube.levels > 0) / cube.levels.clip(min=1)
        point, gain = self._best(surrogate, centre, np.maximum(half, switch_step))
        return point, gain, stretch

    def _surrogate(self, rows: np.ndarray, outputs: bool) -> surrogates.Surrogate:
        """The first row is the centre."""
        regions = self.regions
        if outputs:
            streams = [own._replace(simulated=own.simulated[regions.sound[rows]]) for own in regions.history.streams]
            return surrogates.of_outputs(self.x[rows], streams, self.combined, self.rng)
        if regions.losses.shape[1] > 1:
            return surrogates.of_losses(self.x[rows], regions.losses[rows], self.combined, self.rng)
        return surrogates.of_loss(self.x[rows], self.loss[rows])

    def _best(self, surrogate: surrogates.Surrogate, centre: int, half: Floats) -> tuple[Floats, float]:
        regions, features = self.regions, self.regions.cube.features
        at = regions.tried[regions.sound[centre]]
        low, high = (at - half).clip(0, 1), (at + half).clip(0, 1)
        surrogate = replace(surrogate, gp=surrogate.gp.kriging_believer(features(self.pending)))
        inside = ((self.pending >= low) & (self.pending <= high)).all(axis=1)
        target = float(surrogate(features(np.vstack([at, self.pending[inside]])))[0].min())
        taken = np.vstack([regions.tried, self.pending])

        def acquisition(points: Floats) -> Floats:
            value = log_expected_improvement(*surrogate(features(points)), target) + regions.log_success(points)
            return np.where(is_new(points, taken), value, -np.inf)

        point, value = _maximise(acquisition, regions.cube, at, low, high, self.rng)
        return point, float(np.exp(value - np.max(regions.log_success(at[None]))))


def log_expected_improvement(mean: Floats, sd: Floats, best: float) -> Floats:
    """The log of the expected improvement, in a form that keeps its slope far into the tail (Ament et al. 2023)."""
    sd = np.maximum(sd, 1e-9 * np.abs(best - mean) + 1e-300)
    z = (best - mean) / sd
    low, high = z.clip(-1e4, 0), z.clip(min=0)
    tail = np.log1p(low * np.sqrt(np.pi / 2) * erfcx(-low / np.sqrt(2))) - z**2 / 2 - np.log(2 * np.pi) / 2
    head = np.log(np.exp(-(high**2) / 2) / np.sqrt(2 * np.pi) + high * ndtr(high))
    return np.log(sd) + np.where(z < 0, tail, head)


def _maximise(
    acquire: Callable[[Floats], Floats], cube: Cube, centre: Floats, low: Floats, high: Floats, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Maximise an acquisition function by evolution, from points at all distances from the centre.

    It needs no gradient, so switches are free. Steps are random sums of the best points' differences, which turns them
    along any valley.
    """
    reach = np.geomspace(0.01, 4, FIRST_CANDIDATES)[:, None].clip(max=1.1)
    trials = centre + reach * (rng.uniform(low, high, (FIRST_CANDIDATES, cube.size)) - centre)
    points, values = np.empty((0, cube.size)), np.empty(0)
    for _ in range(ROUNDS + 1):
        trials = cube.snapped(trials.clip(low, high))
        points, values = np.vstack([points, trials]), np.append(values, np.nan_to_num(acquire(trials), nan=-np.inf))
        best = np.argsort(-values, kind="stable")[:KEPT]
        points, values = points[best], values[best]
        steps = rng.standard_normal((CANDIDATES, KEPT)) @ (points - points.mean(axis=0)) / np.sqrt(KEPT)
        trials = points[rng.integers(KEPT // 4, size=CANDIDATES)] + steps * rng.uniform(0.3, 1.5, (CANDIDATES, 1))
    return points[0], float(values[0])
