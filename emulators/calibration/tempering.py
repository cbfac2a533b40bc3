"""A posterior with no derivatives, by sequential Monte Carlo: particles follow exp(-βJ) as β rises from 0 to 1."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from emulators.calibration.cost import Cost
from emulators.calibration.laplace import Optimum
from emulators.data.table import Floats
from emulators.errors import EmulatorError
from emulators.progress import progress

PARTICLES = 1000
ROUGH_PARTICLES = 200
"""Enough while the errors are being found."""
MOST_STAGES = 200
BATCH = 250


def temper(cost: Cost, fits: int, seed: int, rough: bool = False) -> Optimum:
    """The particles of each fit, the best of them, and their covariance."""
    prior = cost.prior
    random = np.random.default_rng(seed)

    def sample(function: Callable[[Tensor], Tensor], count: int, fits: int) -> tuple[Floats, Floats]:
        @torch.no_grad()
        def evaluate(points: Floats) -> Floats:
            values = torch.cat([function(part) for part in prior.tensor(points).split(max(1, BATCH // fits))])
            return values.nan_to_num(np.inf, np.inf, np.inf).cpu().numpy()

        return _anneal(evaluate, random.random((count, fits, len(prior.mean))), random)

    points, costs = sample(cost, ROUGH_PARTICLES if rough else PARTICLES, fits)
    # The bounds narrow the prior as they do the particles, so it is sampled too.
    floor = np.linalg.inv(_covariance(sample(prior.cost, PARTICLES, 1)[0])[0])
    best = points[costs.argmin(axis=0), range(fits)]
    return Optimum(best, costs.min(axis=0), _covariance(points), floor, np.zeros(fits), np.zeros_like(best), points)


def _anneal(evaluate: Callable[[Floats], Floats], points: Floats, random: np.random.Generator) -> tuple[Floats, Floats]:
    """From uniform points (particles, fits, inputs) to samples of exp(-cost), and their costs."""
    count, fits, inputs = points.shape
    costs = evaluate(points)
    if np.isfinite(costs).sum(axis=0).min() <= 2 * inputs:
        raise EmulatorError("The model gave a finite prediction at hardly any point. Narrow the ranges.")
    beta = np.zeros(fits)
    with progress("Sampling", 100) as update:
        for _ in range(MOST_STAGES):
            for fit in np.flatnonzero(beta < 1):
                rise = _rise(costs[:, fit], 1 - beta[fit])
                # Systematic resampling: even steps through the cumulative weights.
                steps = (np.arange(count) + random.random()) / count
                kept = special.softmax(-rise * costs[:, fit]).cumsum()[:-1].searchsorted(steps, "right")
                points[:, fit], costs[:, fit] = points[kept, fit], costs[kept, fit]
                beta[fit] += rise
            _move(evaluate, points, costs, beta, random)
            update(int(100 * beta.min()))
            if beta.min() >= 1:
                return points, costs
    raise EmulatorError("The posterior is too narrow to sample. Give the most exact observations a larger sd.")


def _rise(costs: Floats, most: float) -> float:
    """The rise in β that halves the effective number of particles."""
    excess = costs[np.isfinite(costs)] - costs.min()

    def spare(log_rise: float) -> float:
        weights = np.exp(-np.exp(log_rise) * excess)
        return float(weights.sum() ** 2 / (weights**2).sum() - len(excess) / 2)

    if spare(np.log(most)) >= 0:
        return most
    return float(np.exp(optimize.brentq(spare, np.log(0.1 / excess.max()), np.log(most), xtol=0.01)))


def _move(
    evaluate: Callable[[Floats], Floats], points: Floats, costs: Floats, beta: Floats, random: np.random.Generator
) -> None:
    """Metropolis steps, in place, along the differences between the particles as they first stood."""
    count, _, inputs = points.shape
    before = points.copy()
    for _ in range(8 + 2 * inputs):
        first, second = random.integers(count, size=(2, count))
        # Whole differences jump between modes, and short ones follow a bend.
        length = np.where(random.random(count) < 0.1, 1, random.uniform(0.1, 2, count) / np.sqrt(inputs))
        trial = points + length[:, None, None] * (before[first] - before[second])
        inside = ((trial >= 0) & (trial <= 1)).all(axis=-1)
        tried = inside.any(axis=1)
        found = np.full_like(costs, np.inf)
        found[tried] = evaluate(trial[tried].clip(0, 1))
        taken = inside & (beta * (found - costs) < random.exponential(size=costs.shape))
        points[taken], costs[taken] = trial[taken], found[taken]


def _covariance(points: Floats) -> Floats:
    centred = points - points.mean(axis=0)
    return np.einsum("pfi,pfj->fij", centred, centred) / (len(points) - 1)
