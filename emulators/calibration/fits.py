"""One fit of the parameters: its optimum and its errors, found in turn, and then samples of its posterior."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from emulators.calibration import laplace
from emulators.calibration.cost import Cost
from emulators.calibration.covariance import Errors
from emulators.calibration.descent import descend
from emulators.calibration.laplace import Optimum
from emulators.calibration.residuals import checked_correlations, checked_variances, first_errors
from emulators.calibration.sampler import Sampler, tempered_weights
from emulators.data.table import Floats
from emulators.errors import EmulatorError

MOST_SEARCHES = 1024
"""At one time. Each has a thread."""
MOST_ROUNDS = 8
SETTLED = 0.05
"""The relative change of the errors at which the rounds stop."""
EFFECTIVE_POINTS = 200
MISSED = 1.0
"""If a particle's cost is this far below the optimum's, the search missed a better one."""


class Fit(NamedTuple):
    cost: Cost
    optimum: Optimum
    ends: Floats
    """Where each start ended: (starts, fits, inputs)."""
    costs: Floats


Search = Callable[[Cost, Floats, bool], Fit]
"""From a cost, starts (starts, fits, inputs), and whether a rough optimum will do."""


def annealed_fit(cost: Cost, starts: Floats | None, checked: bool, seed: int, chains: int) -> tuple[Fit, Sampler]:
    """A fit, and particles of its posterior. With no `starts`, the particles alone find the optimum."""
    samplers = []

    def anneal(cost: Cost) -> Fit:
        samplers.append(Sampler(cost, len(cost.fits.rows), len(cost.prior.mean), cost.prior.device, seed, chains))
        sampler = samplers[-1].anneal()
        return among_particles(cost, sampler.points.cpu().numpy(), sampler.costs.cpu().numpy())

    if starts is None:
        middle = np.tile(cost.prior.mean, (1, len(cost.fits.rows), 1))
        return fit_with_errors(cost, lambda cost, *_: anneal(cost), middle, checked), samplers[-1]
    for _ in range(3):
        fit = fit_with_errors(cost, _descend, starts, checked)
        found = anneal(fit.cost).optimum
        if not (missed := found.cost < fit.optimum.cost - MISSED).any():
            break
        starts = np.concatenate([starts, np.where(missed[:, None], found.point, fit.optimum.point)[None]])
    samplers[-1].suggest(fit.optimum.point, fit.optimum.covariance)
    return fit, samplers[-1]


def fit_with_errors(cost: Cost, search: Search, starts: Floats, checked: bool) -> Fit:
    """Rough fits and the errors' variances are found in turn; then their correlations, and the last fit."""
    errors = first_errors(cost, *laplace.moments(cost, starts[0]), checked)
    first = fit = search(cost.with_errors(errors), starts, True)
    for _ in range(MOST_ROUNDS):
        plane = laplace.linearised(fit.cost, fit.optimum)
        errors = checked_variances(fit.cost, plane, checked)
        if _settled(errors, fit.cost.errors):
            break
        fit = search(cost.with_errors(errors), fit.optimum.point[None], True)
    if checked:
        errors = checked_correlations(cost.with_errors(errors), plane)
    first.ends[first.costs.argmin(axis=0), range(starts.shape[1])] = fit.optimum.point
    return search(cost.with_errors(errors), first.ends, False)


def among_particles(cost: Cost, points: Floats, costs: Floats) -> Fit:
    """From particles (fits, particles, inputs). They set out from everywhere, and so count as one start."""
    best, centred = (range(len(points)), costs.argmin(axis=1)), points - points.mean(axis=1, keepdims=True)
    covariance = centred.mT @ centred / points.shape[1] + 1e-30 * np.eye(points.shape[2])
    optimum = Optimum(points[best], costs[best], covariance, 0 * points[best], points.swapaxes(0, 1))
    return Fit(cost, optimum, optimum.point[None].copy(), optimum.cost[None])


def among_points(points: Floats, draws: int, cost: Cost, starts: Floats, rough: bool) -> Fit:
    """A search that draws from given points (points, inputs) by their posterior density.

    Where that would leave too few of them, the density is flattened, which errs on the wide side.
    """
    with torch.no_grad():
        costs = cost(cost.prior.tensor(points)[:, None])[:, 0].nan_to_num(torch.inf, torch.inf, torch.inf)
    weights = tempered_weights(costs, min(0.5, EFFECTIVE_POINTS / len(points))).cpu().numpy()
    chosen = weights.cumsum().searchsorted((np.arange(draws) + 0.5) / draws)
    return among_particles(cost, points[None, chosen], costs.cpu().numpy()[None, chosen])


def _descend(cost: Cost, starts: Floats, rough: bool) -> Fit:
    size = max(1, MOST_SEARCHES // starts.shape[1])
    parts = [descend(partial(laplace.gradients, cost), starts[i : i + size]) for i in range(0, len(starts), size)]
    ends, costs = (np.concatenate(part) for part in zip(*parts, strict=True))
    if not np.isfinite(costs).any(axis=0).all():
        raise EmulatorError("The model gave no finite prediction and gradient at any start. Narrow the ranges.")
    best = ends[costs.argmin(axis=0), range(ends.shape[1])]
    return Fit(cost, laplace.refine(cost, best, 0 if rough else laplace.NEWTON_STEPS), ends, costs)


def _settled(new: Errors, old: Errors) -> bool:
    """The emulator's variance has a wider margin, as the cost follows it by itself."""
    now, before = (one.reference * one.inflation for one in (new, old))
    change = np.divide(abs(now - before), now + before, out=0 * now, where=now + before > 0)
    return np.allclose(new.added, old.added, rtol=SETTLED, atol=0) and change.mean() < 2 * SETTLED
