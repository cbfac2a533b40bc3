"""Derivatives of the cost, and the Gaussian that they imply at an optimum."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.calibration.cost import Cost
from emulators.data.table import Floats
from emulators.errors import EmulatorError, listing

NEWTON_STEPS = 3
NUDGE = 1e-6
PROBE = 1e-3
SPREAD_PARTICLES = 100


class Optimum(NamedTuple):
    """In the unit cube. Each has the fits as its first dimension."""

    point: Floats
    cost: Floats
    covariance: Floats
    floor: Floats
    """The precision that the prior alone gives, which all fits share."""
    remaining: Floats
    """How far the cost would fall in another Newton step."""
    pull: Floats
    """The cost's downward slope in each input that a bound holds, and 0 in the others."""
    particles: Floats | None = None
    """(particles, fits, inputs), where the posterior was sampled."""


def gradients(cost: Cost, points: Floats) -> tuple[Floats, Floats]:
    """The cost and its gradient at points (runs, fits, inputs)."""
    with torch.enable_grad():
        unit = cost.prior.tensor(points).requires_grad_()
        value = cost(unit)
        return _array(value), _array(torch.autograd.grad(value.sum(), unit)[0])


def check_gradient(cost: Cost) -> None:
    """Refuse a model that autograd cannot follow, or that it follows in only some of its parameters."""
    advice = "Write it in torch. If it is quick, method=sampled needs no gradient; if slow, emulate it or use optimise."
    inputs = len(cost.prior.mean)
    points = cost.prior.tensor(np.random.default_rng(0).uniform(0.3, 0.7, (3, 1, inputs)))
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
        raise EmulatorError(f"The model has no gradient. {advice} The cause: {error}") from error
    lost = ((followed == 0) & ((slopes * weights).sum(dim=-1).abs() > PROBE)).all(dim=1)
    if names := [name for name, flag in zip(cost.prior.space.names, lost.tolist(), strict=True) if flag]:
        raise EmulatorError(f"The model depends on {listing(names)}, but has no gradient for that. {advice}")


def hessians(cost: Cost, point: Floats) -> tuple[Floats, Floats, Floats]:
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
        value, gradient, hessian = hessians(cost, point)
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
            return Optimum(point, value, covariance, cost.prior.floor, remaining, -gradient * ~free)
        point = np.where(helps[:, None], trial, point)
        steps -= 1


def spread_of_fit(cost: Cost, optimum: Optimum) -> Floats:
    """The variance of each predicted value that comes from the posterior: over particles, or to first order."""
    if optimum.particles is not None:
        some = optimum.particles[:: len(optimum.particles) // SPREAD_PARTICLES]
        with torch.no_grad():
            return _array(cost.predict(cost.prior.tensor(some)).mean.var(dim=0))
    inputs = optimum.point.shape[1]
    nudges = np.where(optimum.point < 0.5, NUDGE, -NUDGE)
    nudged = optimum.point + nudges * np.eye(inputs + 1, inputs)[:, None]  # The last is the optimum itself.
    with torch.no_grad():
        means = _array(cost.predict(cost.prior.tensor(nudged)).mean)
    # The fit that predicts each value: its own site's, or the joint one.
    fit = cost.target.values["site"].to_numpy() * (len(nudges) > 1)
    slopes = (means[:-1] - means[-1]).T / nudges[fit]
    variance = np.empty(len(fit))
    for i, covariance in enumerate(optimum.covariance):
        variance[fit == i] = ((slopes[fit == i] @ covariance) * slopes[fit == i]).sum(axis=1)
    return variance.clip(min=0)


def moments(cost: Cost, point: Floats) -> tuple[Floats, Floats]:
    """Each value's prediction at (fits, inputs), and the emulator's whole variance for it."""
    with torch.no_grad():
        mean, variance, loadings, sd = cost.predict(cost.prior.tensor(point)[None])
    if loadings is not None and sd is not None:
        variance = variance + (loadings * sd[:, cost.target.values["site"].tolist()]).square().sum(dim=-1)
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
