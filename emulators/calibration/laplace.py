"""The Laplace approximation: the optimum by batched L-BFGS-B, and the Gaussian that the Hessian implies."""

from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import Bounds, minimize
from torch import Tensor

from emulators.calibration.cost import Cost
from emulators.calibration.priors import Prior
from emulators.core.progress import progress
from emulators.core.types import Floats
from emulators.data.folds import spread_sample
from emulators.errors import EmulatorError, listing

MOST_EVALUATIONS = 400
TOLERANCE = 1e-8
"""On the relative fall of the cost in one iteration. Newton steps take it from there."""

Evaluate = Callable[[Floats], tuple[Floats, Floats]]
"""From points (starts, fits, inputs) of the unit cube to each one's cost and gradient."""

CLEARANCE = 1e-9
"""Between the optimum and a constraint, which may be strict."""
NEWTON_STEPS = 3
PROBE = 1e-3
CLOUD = 100


class Optimum(NamedTuple):
    """The posterior's mode, in the unit cube. Each has the fits as its first dimension."""

    point: Floats
    cost: Floats
    covariance: Floats
    pull: Floats
    """The cost's downward slope in each input that a bound holds, and 0 in the others."""
    particles: Floats | None = None
    """(particles, fits, inputs), where the optimum is the best of these, and the covariance is theirs."""


class Linearised(NamedTuple):
    """The predictions of a fit, as a plane across its posterior. Each has the values as its first dimension."""

    mean: Floats
    """At the optimum."""
    variance: Floats
    """The emulator's, around the optimum."""
    slopes: Floats
    """(values, inputs), along independent directions of the prior, for a step of one sd."""
    spread: Floats
    """The variance that comes from the posterior."""


def descend(evaluate: Evaluate, starts: Floats, prior: Prior | None = None) -> tuple[Floats, Floats]:
    """Batched L-BFGS-B: the best point from each start, and its cost, which is infinite if it never had a value.

    If the `prior` has constraints, it is sequential quadratic programming, which can slide along them. Beyond one,
    the cost is continued in a straight line from the edge, so the model is never run there.
    """
    margins = prior.region.margins if prior and prior.space.constraints else None
    points, best = starts.copy(), starts.copy()
    least = np.full(starts.shape[:2], np.inf)
    searches = {at: _lbfgsb(starts[at].copy(), margins) for at in np.ndindex(least.shape)}
    try:
        for at, search in searches.items():
            points[at] = next(search)
        with progress("Calibrating", MOST_EVALUATIONS) as update:
            for step in range(MOST_EVALUATIONS):
                update(step)
                if not (active := sorted({start for start, _ in searches})):
                    break
                costs, gradients = np.full_like(least, np.nan), np.zeros_like(points)
                inside = points if prior is None else prior.retracted(points)
                costs[active], gradients[active] = evaluate(inside[active])
                sound = np.isfinite(costs) & np.isfinite(gradients).all(axis=-1)
                better = sound & (costs < least)
                best[better], least[better] = inside[better], costs[better]
                costs += (gradients * (points - inside)).sum(axis=-1)
                # Where the model fails, a flat and higher cost makes the line search step back.
                costs = np.where(sound, costs, np.nan_to_num(least + abs(least) + 1))
                gradients[~sound] = 0
                for at, search in list(searches.items()):
                    try:
                        points[at] = search.send((float(costs[at]), gradients[at]))
                    except StopIteration:
                        del searches[at]
    finally:
        for search in searches.values():
            search.close()
    return best, least


def _lbfgsb(
    start: Floats, margins: Callable[[Floats], Floats] | None = None
) -> Generator[Floats, tuple[float, Floats], None]:
    """SciPy's L-BFGS-B turned inside out: it yields points, and is sent their cost and gradient.

    SciPy only calls back, so it waits in a thread. No two threads ever run at once.
    """
    asked: SimpleQueue[Floats | None] = SimpleQueue()
    told: SimpleQueue[tuple[float, Floats] | None] = SimpleQueue()
    scale = 0.0 if margins else 1.0

    def objective(point: Floats) -> tuple[float, Floats]:
        nonlocal scale
        asked.put(point)
        if (answer := told.get()) is None:
            raise CancelledError
        # SLSQP's first step is the gradient itself, and it gives up if that is far too long.
        scale = scale or 1 / max(1, np.abs(answer[1]).max())
        return answer[0] * scale, answer[1] * scale

    settings = {"jac": True, "method": "L-BFGS-B", "bounds": Bounds(0, 1), "options": {"ftol": TOLERANCE, "maxcor": 20}}
    if margins:
        inside = {"type": "ineq", "fun": lambda point: margins(point) - CLEARANCE}
        settings |= {"method": "SLSQP", "constraints": inside, "options": {"ftol": 1e-16, "maxiter": MOST_EVALUATIONS}}
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(minimize, objective, start, **settings)
        run.add_done_callback(lambda _: asked.put(None))
        try:
            while (point := asked.get()) is not None:
                told.put((yield point))
        finally:
            told.put(None)
    run.result()  # Raises what SciPy raised.


def gradients(cost: Cost, points: Floats) -> tuple[Floats, Floats]:
    """The cost and its gradient at points (runs, fits, inputs)."""
    with torch.enable_grad():
        unit = cost.prior.tensor(points).requires_grad_()
        value = cost(unit)
        return _array(value), _array(torch.autograd.grad(value.sum(), unit)[0])


def gradient_fault(cost: Cost) -> str | None:
    """Why autograd cannot follow the model in all of its parameters, if it cannot."""
    if not cost.target.smooth:
        return "This emulator holds trees, which have no gradient."
    inputs = len(cost.prior.mean)
    points = cost.prior.tensor(cost.prior.filled(np.random.default_rng(0).uniform(0.3, 0.7, (3, inputs)))[:, None])
    steps = cost.prior.tensor(PROBE * np.stack([np.eye(inputs), -np.eye(inputs)])[:, :, None, None])
    with torch.no_grad():
        above, below = cost.predict((points + steps).flatten(0, 2)).mean.unflatten(0, (2, inputs, 3))
    slopes = ((above - below) / (2 * PROBE)).nan_to_num(0, 0, 0)
    weights = (1 / slopes.abs().amax(dim=0)).nan_to_num(0, 0, 0)
    try:
        with torch.enable_grad():
            total = (cost.predict(points.requires_grad_()).mean * weights).sum()
            followed = torch.autograd.grad(total, points)[0][:, 0].T
    except (RuntimeError, EmulatorError) as error:
        return f"The model has no gradient. The cause: {str(error).rstrip('.')}."
    lost = ((followed == 0) & ((slopes * weights).sum(dim=-1).abs() > PROBE)).all(dim=1)
    names = [name for name, flag in zip(cost.prior.space.names, lost.tolist(), strict=True) if flag]
    return f"The model depends on {listing(names)}, but has no gradient for that." if names else None


def _hessians(cost: Cost, point: Floats) -> tuple[Floats, Floats, Floats]:
    """The cost, gradient and Hessian at (fits, inputs). A copy of the point for each input gives them in one pass."""
    with torch.enable_grad():
        unit = cost.prior.tensor(point).repeat(point.shape[1], 1, 1).requires_grad_()
        value = cost(unit)
        gradient = torch.autograd.grad(value.sum(), unit, create_graph=True)[0]
        hessian = _array(torch.autograd.grad(gradient.diagonal(dim1=0, dim2=2).sum(), unit)[0].transpose(0, 1))
    if not np.isfinite(hessian).all():
        raise EmulatorError("The model has no finite second derivative at the optimum. Narrow the parameters' ranges.")
    return _array(value[0]), _array(gradient[0]), (hessian + hessian.mT) / 2


def refine(cost: Cost, point: Floats, steps: int) -> Optimum:
    """Newton steps in the inputs that no bound holds, where they help; and the inverse Hessian at the end."""
    while True:
        value, gradient, hessian = _hessians(cost, point)
        precision = _no_wider_than_prior(hessian, cost.prior.floor)
        _check_rounding(precision)
        free = ~(((point <= 0) & (gradient > 0)) | ((point >= 1) & (gradient < 0)))
        system = np.where(free[:, None] & free[..., None], precision, np.eye(point.shape[1]))
        step = -np.linalg.solve(system, (gradient * free)[..., None])[..., 0]
        remaining = -(step * gradient).sum(axis=1) / 2
        trial = (point + step).clip(0, 1)
        with torch.no_grad():
            # Close to the optimum, the fall is lost in the rounding of the cost.
            helps = _array(cost(cost.prior.tensor(trial)[None])[0]) <= value + 1e-12 * (1 + abs(value))
        if not steps or not (helps & (remaining > 1e-18)).any():
            covariance = np.linalg.inv(precision).astype(float)
            return Optimum(point, value, covariance, -gradient * ~free)
        point = np.where(helps[:, None], trial, point)
        steps -= 1


def linearised(cost: Cost, optimum: Optimum) -> Linearised:
    """A least-squares plane through the particles, or through points one conditional sd from the optimum."""
    inputs = optimum.point.shape[1]
    if optimum.particles is None:
        steps = np.linalg.inv(optimum.covariance).diagonal(axis1=1, axis2=2) ** -0.5 * np.eye(inputs)[:, None]
        cloud = (optimum.point + np.concatenate([steps, -steps])).clip(0, 1)
    else:
        cloud = optimum.particles[spread_sample(len(optimum.particles), CLOUD + 4 * inputs)]
    cloud = np.concatenate([optimum.point[None], cost.prior.retracted(cloud)])
    with torch.no_grad():
        mean, variance = map(_array, cost.predict(cost.prior.tensor(cloud)))
    slopes, spread = np.empty((mean.shape[1], inputs)), np.empty(mean.shape[1])
    for fit, covariance in enumerate(optimum.covariance):
        own = cost.fits.fit == fit
        sound = np.isfinite(mean[:, own & ~cost.target.values["held_out"]]).all(axis=1)
        x, y = cloud[sound, fit], (mean[:, own] - mean[0, own])[sound]
        slopes[own] = (np.linalg.pinv(x - x.mean(axis=0)) @ y).T
        spread[own] = (slopes[own] @ covariance * slopes[own]).sum(axis=1).clip(min=0)
    prior_root = np.linalg.cholesky(np.linalg.inv(cost.prior.floor))
    return Linearised(mean[0], np.nanmean(variance, axis=0), slopes @ prior_root, spread)


def moments(cost: Cost, point: Floats) -> tuple[Floats, Floats]:
    """Each value's prediction at (fits, inputs), and the emulator's variance for it."""
    with torch.no_grad():
        mean, variance = cost.predict(cost.prior.tensor(point)[None])
    return _array(mean[0]), _array(variance[0])


def _no_wider_than_prior(hessian: Floats, floor: Floats) -> Floats:
    """Where the misfit curves the wrong way, as it can on a bound, take it to say nothing."""
    root = np.linalg.cholesky(floor)
    inverse = np.linalg.inv(root)
    values, vectors = np.linalg.eigh(inverse @ hessian @ inverse.T)
    directions = root @ vectors
    return hessian + (directions * (1 - values).clip(min=0)[:, None]) @ directions.mT


def _check_rounding(precision: Floats) -> None:
    root = np.sqrt(precision.diagonal(axis1=1, axis2=2))
    if not np.linalg.eigvalsh(precision / root[:, None] / root[..., None]).min() > 1e-13:
        raise EmulatorError(
            "The observations fix one mix of the parameters millions of times more tightly than another, and rounding "
            "would spoil the posterior. Give the most exact observations a larger sd, or hold a parameter."
        )


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy()
