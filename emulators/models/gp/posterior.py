"""A conditioned GP as plain tensors, and the universal kriging equations over them."""

from typing import NamedTuple

import torch
from torch import Tensor

from emulators.core.devices import Linear
from emulators.models.gp.algebra import (
    JITTER,
    cholesky,
    fit_trend,
    invert_lower,
    squared_distances,
    trend_basis,
    with_ones,
)
from emulators.models.gp.kernels import Kernel

BLOCK_ROWS = 128
MOST_BLOCKS = 8


class Posterior(NamedTuple):
    """Each tensor may have a leading dimension of outputs. Variances are in units of the amplitude."""

    metric: Tensor
    """(inputs,): the weight of each squared difference."""
    anchors: Tensor
    """(runs, inputs + 2): `extend(x) @ anchors.T` is the squared distance to each run."""
    weights: Tensor
    """(runs,): the mean is `correlations @ weights + with_ones(x) @ trend`."""
    trend: Tensor
    whitener: Tensor
    """(runs, runs): the inverse of the covariance's Cholesky factor, which is lower triangular."""
    trend_root: Tensor
    projection: Tensor
    """The trend's uncertainty is the squared length of `trend_root @ with_ones(x) - projection @ correlations`."""


def extend(x: Tensor, metric: Tensor) -> Tensor:
    """Append each row's squared length, and a one."""
    norm = (x * x) @ metric[..., None]
    return torch.cat([x.expand(*norm.shape[:-1], -1), norm, torch.ones_like(norm)], dim=-1)


def condition(kernel: Kernel, trend: str, x: Tensor, y: Tensor, relevance: Tensor, nugget: Tensor) -> Posterior:
    """Condition on `y` of shape (outputs, runs), by dense Cholesky whatever the number of runs."""
    present = ~y.isnan()
    y = y.nan_to_num()[..., None]
    stretch = (relevance * kernel.stretch**0.5)[:, None]
    z = x * stretch
    factor, _ = cholesky(kernel.correlation(squared_distances(z, kernel.limits), x.new_zeros(())), nugget, present)
    basis = trend_basis(x, present, trend)
    terms = with_ones(x) @ basis
    root, projection = fit_trend(terms, torch.cholesky_solve(terms, factor))
    coefficients = root.mT @ (projection @ y)
    weights = torch.cholesky_solve(y - terms @ coefficients, factor)
    return Posterior(
        metric=stretch[:, 0] ** 2,
        anchors=torch.cat([with_ones(-2 * z * stretch), z.square().sum(dim=-1, keepdim=True)], dim=-1),
        weights=weights[..., 0] * present,
        trend=(basis @ coefficients)[..., 0],
        whitener=invert_lower(factor).mul_(present[:, None]).mul_(present[..., None]),
        trend_root=root @ basis.mT,
        projection=projection * present[:, None],
    )


def triangular_blocks(whitener: Tensor) -> list[Tensor]:
    """Bands of rows without their zero tails, which nearly halves the work of a product."""
    runs = whitener.shape[-1]
    rows = max(BLOCK_ROWS, -(-runs // MOST_BLOCKS))
    return [whitener[..., start : start + rows, : start + rows] for start in range(0, runs, rows)]


def explained(correlations: Tensor, blocks: list[Linear]) -> Tensor:
    """The share of the prior variance that the runs remove. Fewer blocks give a lower bound on it."""
    lengths = [torch.linalg.vector_norm(block(correlations[..., : block.shape[-1]]), dim=-1) for block in blocks]
    return torch.stack(lengths).double().square().sum(dim=0)


def predictive_variance(removed: Tensor, nugget: Tensor) -> Tensor:
    """For a new run. `removed` is what the runs explain, less the trend's uncertainty."""
    return (1 - removed).clamp_min(0) + (nugget + JITTER)
