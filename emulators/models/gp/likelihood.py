"""The restricted likelihood (REML) with its derivatives in closed form, and the MAP estimate by Newton steps.

The trend is integrated out and the amplitude is profiled out, which leaves the logarithms of the
length scales and of the nugget. One Cholesky factor, one inverse and three thin products give all
derivatives; autograd through the same factorisation costs several times as much.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.models.gp.kernels import Kernel
from emulators.models.gp.posterior import JITTER, cholesky, fit_trend, squared_distances, trend_size, with_ones

TOLERANCE = 0.02
"""Stop when a step promises less than this in log probability: far below the posterior's own width."""
LONGEST_STEP = 1.5
LONGEST_LAST_STEP = 4.0


class Likelihood(NamedTuple):
    """For each output: a loss, and its derivatives in the log length scales and then the log nugget."""

    loss: Tensor
    gradient: Tensor
    curvature: Tensor
    amplitude: Tensor


def restricted_likelihood(
    kernel: Kernel,
    x: Tensor,
    y: Tensor,
    basis: Tensor,
    inverse_lengths: Tensor,
    nugget: Tensor,
    floor: float = 0.0,
    ceiling: float = math.inf,
) -> Likelihood:
    """Minus the log likelihood, up to a constant. `y` is (outputs, runs), and `inverse_lengths` (outputs, inputs).

    The curvature is the average information matrix of Gilmour, Thompson and Cullis, which is never
    negative definite. The loss is infinite where the covariance cannot be factorised. `floor` is a fixed part of
    the nugget, and an amplitude above `ceiling` is penalised.
    """
    present = ~y.isnan()
    y = y.nan_to_num()[..., None]
    z = x * (inverse_lengths * kernel.stretch**0.5)[:, None]
    s = squared_distances(z, kernel.limits)
    correlation = kernel.correlation(s.clone(), s.new_zeros(()))
    slope = kernel.slope(s, correlation)
    slope.diagonal(dim1=1, dim2=2).zero_()
    factor, factorised = cholesky(correlation, nugget + floor, present)
    pivots = factor.diagonal(dim1=1, dim2=2)
    pivots.copy_(torch.where(factorised[:, None], pivots, 1))

    terms = with_ones(x) @ basis
    solved = torch.cholesky_solve(torch.cat([terms, y], dim=-1), factor)
    trend = fit_trend(terms, solved[..., :-1])
    weights = solved[..., -1:] - trend.projection.mT @ (trend.projection @ y)
    precision = torch.cholesky_inverse(factor).mT.baddbmm_(trend.projection.mT, trend.projection, alpha=-1)
    freedom = present.sum(dim=1) - trend_size(basis)
    # Outputs are standardised, so this floor is relative. It acts only where the trend alone fits exactly.
    amplitude = ((weights * y).sum(dim=(1, 2)) / freedom).clamp_min(1e-14)
    loss = (
        freedom * amplitude.log() / 2
        + (pivots.log() * present).sum(dim=1)
        - trend.root.diagonal(dim1=1, dim2=2).log().sum(dim=1)
    )

    # dK/d(log length scale i) is slope * (z_i - z_i')**2; expanding the square turns sums over pairs into products.
    squares, inputs = z.square(), z.shape[-1]
    total, first, second = (slope @ (torch.cat([torch.ones_like(y), z, squares], dim=-1) * weights)).split(
        [1, inputs, inputs], dim=-1
    )
    moved = torch.cat([squares * total - 2 * z * first + second, nugget[:, None, None] * weights], dim=-1)
    first, total = (slope.mul_(precision) @ with_ones(z)).split([inputs, 1], dim=-1)
    traces = torch.cat(
        [
            2 * (squares * total - z * first).sum(dim=1),
            (nugget * precision.diagonal(dim1=1, dim2=2).sum(dim=1))[:, None],
        ],
        dim=1,
    )
    pull = weights.mT @ moved / amplitude[:, None, None]
    curvature = moved.mT @ (precision @ moved) / amplitude[:, None, None] - pull.mT @ pull / freedom[:, None, None]
    gradient = traces - pull[:, 0]
    # Near the jitter the loss is linear in the nugget, and so curved in its logarithm.
    curvature[:, -1, -1] += gradient[:, -1].clamp_min(0) * (JITTER + floor) / (nugget + JITTER + floor)
    excess = (amplitude / ceiling).log().clamp_min(0)
    loss += freedom * excess**2 / 8
    gradient -= excess[:, None] * pull[:, 0] / 2
    curvature += (excess > 0)[:, None, None] * (pull.mT @ pull) / (2 * freedom[:, None, None])
    sound = factorised & (loss + curvature.sum(dim=(1, 2))).isfinite()
    return Likelihood(torch.where(sound, loss, torch.inf), gradient / 2, curvature / 2, amplitude)


class MapEstimate:
    """Maximum a posteriori estimates of each output's log length scales and log nugget, under a Gaussian prior.

    `best` has the most probable values found, over all restarts of `newton`. `loss` is their negative log probability,
    or 0 for an output that was never active.
    """

    def __init__(self, newton: "Newton", prior_mean: Tensor, prior_sd: Tensor, least_gain: float = 0.0):
        """An output also stops after a step that gains no more than `least_gain` in log probability."""
        self.newton, self._least_gain = newton, least_gain
        self._mean, self._sd = prior_mean.expand_as(newton.best), prior_sd.expand_as(newton.best)
        self.best = newton.best.clone()
        self.loss = torch.where(newton.active, newton.loss, 0)
        self.amplitude = torch.zeros_like(self.loss)

    def step(self, likelihood: Callable[[Tensor, Tensor], Likelihood]) -> int:
        """One Newton step for each active output, and how many there were.

        `likelihood` takes the logarithms (outputs, inputs + 1) of all outputs, and the positions of those to evaluate.
        """
        newton = self.newton
        if not len(rows := newton.active.nonzero()[:, 0]):
            return 0
        loss, gradient, curvature, amplitude = likelihood(newton.trial, rows)
        trial, before, sd = newton.trial[rows], newton.loss[rows], self._sd[rows]
        offset = (trial - self._mean[rows]) / sd
        loss = loss + offset.square().sum(dim=1) / 2
        better = newton.update(rows, loss, gradient + offset / sd, curvature + torch.diag_embed(sd**-2))
        newton.active[rows] &= ~better | (before - loss > self._least_gain)

        record = loss < self.loss[rows]
        self.best[rows] = torch.where(record[:, None], trial, self.best[rows])
        self.amplitude[rows] = torch.where(record, amplitude, self.amplitude[rows])
        self.loss[rows] = torch.where(record, loss, self.loss[rows])
        return len(rows)


def _newton_step(gradient: Tensor, curvature: Tensor) -> Tensor:
    """The best step whose last element is not too long.

    For a noiseless simulator the log nugget wants to fall without end. Shortening the whole step
    for its sake would leave the length scales standing still.
    """
    last = torch.nn.functional.pad(torch.ones_like(gradient[:, :1]), (gradient.shape[1] - 1, 0))
    step, coupling = torch.linalg.solve_ex(curvature, torch.stack([-gradient, last], dim=-1)).result.unbind(-1)
    excess = step[:, -1:] - step[:, -1:].clamp(-LONGEST_LAST_STEP, LONGEST_LAST_STEP)
    return step - coupling * excess / coupling[:, -1:]


class Newton:
    """Damped Newton descent on many problems at once. Each row has its own step length, and stops on its own."""

    def __init__(self, start: Tensor, active: Tensor, tolerance: Tensor | float = TOLERANCE):
        self.trial = start
        self.active = active
        self.best = start.clone()
        self.loss = torch.full_like(start[:, 0], torch.inf)
        self._tolerance = torch.zeros_like(self.loss) + tolerance
        self._direction = torch.zeros_like(start)
        self._promise = torch.zeros_like(self.loss)
        self._length = torch.ones_like(self.loss)

    def update(self, rows: Tensor, loss: Tensor, gradient: Tensor, curvature: Tensor) -> Tensor:
        """Take the values at `trial[rows]` and choose the next trials. Returns which rows improved."""
        better = loss < self.loss[rows]
        direction = _newton_step(gradient, curvature)
        promise = -(direction * gradient).sum(dim=1) / 2
        # Rounding can spoil the curvature of a nearly singular covariance; the gradient still points downhill.
        spoilt = ~(promise >= 0)
        direction = torch.where(spoilt[:, None], -gradient.clamp(-1, 1), direction)
        promise = torch.where(spoilt, gradient.abs().amax(dim=1), promise)
        direction *= (LONGEST_STEP / direction[:, :-1].abs().amax(dim=1, keepdim=True)).clamp_max(1)

        self.loss[rows] = torch.where(better, loss, self.loss[rows])
        self.best[rows] = torch.where(better[:, None], self.trial[rows], self.best[rows])
        self._direction[rows] = torch.where(better[:, None], direction, self._direction[rows])
        self._promise[rows] = torch.where(better, promise, self._promise[rows])
        self._length[rows] = torch.where(better, (2 * self._length[rows]).clamp_max(1), 0.4 * self._length[rows])
        worthwhile = self._promise[rows] * self._length[rows] > self._tolerance[rows]
        self.active[rows] = worthwhile & (self._length[rows] > 1e-3)
        self.trial[rows] = self.best[rows] + self._length[rows, None] * self._direction[rows]
        return better

    def restart(self, chosen: Tensor, start: Tensor) -> None:
        """Begin the chosen rows afresh, forgetting their best."""
        self.trial = torch.where(chosen[:, None], start, self.trial)
        self.loss = torch.where(chosen, torch.inf, self.loss)
        self._promise = torch.where(chosen, 0, self._promise)
        self._length = torch.where(chosen, 1, self._length)
        self.active = self.active | chosen
