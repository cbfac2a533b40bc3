"""The restricted likelihood, with its gradient and curvature in closed form.

The trend is integrated out and the amplitude is profiled out, which leaves the logarithms of the
length scales and of the nugget. One Cholesky factor, one inverse and three thin products give all
derivatives; autograd through the same factorisation costs several times as much.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.models.gp.algebra import JITTER, cholesky, fit_trend, squared_distances, trend_size, with_ones
from emulators.models.gp.kernels import Kernel


class Evaluation(NamedTuple):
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
    relevance: Tensor,
    nugget: Tensor,
    floor: float = 0.0,
    ceiling: float = math.inf,
) -> Evaluation:
    """Minus the log likelihood, up to a constant. `y` is (outputs, runs); `relevance` is 1 / length scale.

    The curvature is the average information matrix of Gilmour, Thompson and Cullis, which is never
    negative definite. The loss is infinite where the covariance cannot be factorised. `floor` is a fixed part of
    the nugget, and an amplitude above `ceiling` is penalised.
    """
    present = ~y.isnan()
    y = y.nan_to_num()[..., None]
    z = x * (relevance * kernel.stretch**0.5)[:, None]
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
    return Evaluation(torch.where(sound, loss, torch.inf), gradient / 2, curvature / 2, amplitude)
