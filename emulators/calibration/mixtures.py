"""Gaussian mixtures that are fitted to particles, and from which the sampler proposes its moves."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

EDGE = 1e-15
TRIAL_STEPS = 2
"""Of expectation-maximisation, after which the worse coordinates are dropped."""
WIDE_SHARE = 0.1
"""The weight of the wider copy of each component, whose tails must outreach the posterior's."""


@dataclass(frozen=True, eq=False)
class Mixture:
    """One mixture for each fit, over the unit cube or over its normal scores. Points are (fits, points, inputs).

    A straight ridge is Gaussian in the cube, and a parameter that fills its range is so in normal scores.
    """

    probit: Tensor
    """(fits, 1, 1): whether it is over normal scores."""
    log_weights: Tensor
    """(fits, components)."""
    means: Tensor
    roots: Tensor
    """(fits, components, inputs, inputs): the Cholesky factors of the covariances."""

    @cached_property
    def _whitening(self) -> tuple[Tensor, Tensor, Tensor]:
        """One affine map for all components, from the first one's mean; and each one's log density at its own."""
        eye = torch.eye(self.means.shape[-1]).to(self.means)
        levels = self.log_weights - self.roots.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1)
        inverse = torch.linalg.solve_triangular(self.roots, eye, upper=False).mT
        offset = ((self.means[:, :1] - self.means)[:, :, None] @ inverse).flatten(1)[:, None]
        return inverse.transpose(1, 2).flatten(2), offset, levels[..., None]

    def from_cube(self, unit: Tensor) -> Tensor:
        return _coordinates(unit, self.probit)

    def to_cube(self, y: Tensor) -> Tensor:
        return torch.where(self.probit, ndtr(y), y)

    def log_parts(self, y: Tensor) -> Tensor:
        """(fits, components, points): each component's part of the density in the cube, but for a constant."""
        inverse, offset, levels = self._whitening
        white = torch.baddbmm(offset, y - self.means[:, :1], inverse).unflatten(-1, self.means.shape[1:])
        distance = torch.linalg.vector_norm(white, dim=-1).square_().mT
        stretch = (y.square().sum(dim=-1) + y.shape[-1] * math.log(2 * math.pi))[:, None] * self.probit
        return torch.add(levels, stretch - distance, alpha=0.5)

    def step(self, y: Tensor, component: Tensor, size: Tensor, noise: Tensor) -> Tensor:
        """A Crank-Nicolson step (Cotter et al. 2013) about each point's component. A `size` of 1 is a fresh draw."""
        chosen = component[:, None, :, None].expand(-1, 1, -1, y.shape[-1])
        mean = self.means.gather(1, chosen[:, 0])
        fresh = (noise[:, None] @ self.roots.mT).gather(1, chosen)[:, 0]
        return mean + (1 - size**2).sqrt() * (y - mean) + size * fresh

    def joined(self, other: "Mixture", share: float) -> "Mixture":
        weights = torch.cat([self.log_weights + math.log(1 - share), other.log_weights + math.log(share)], dim=1)
        means, roots = torch.cat([self.means, other.means], dim=1), torch.cat([self.roots, other.roots], dim=1)
        return Mixture(self.probit, weights, means, roots)

    def with_tails(self) -> "Mixture":
        wider = math.sqrt(1 + 4 / math.sqrt(self.means.shape[-1]))
        return self.joined(replace(self, roots=self.roots * wider), WIDE_SHARE)


def fit_mixture(unit: Tensor, weights: Tensor, shares: Tensor, distinct: float, steps: int) -> Mixture:
    """By expectation-maximisation, in whichever coordinates suit each fit better.

    Args:
        unit: (fits, points, inputs).
        weights: (fits, points), summing to 1.
        shares: (fits, components, points): how each point is first shared among the components.
        distinct: About how many independent points these are worth.
        steps: Of the algorithm.
    """
    fits = len(unit)
    probit = torch.arange(2 * fits, device=unit.device)[:, None, None] >= fits
    y, weights = _coordinates(unit.repeat(2, 1, 1), probit), weights.repeat(2, 1)
    shares = shares.repeat(2, 1, 1)
    for step in range(steps):
        mixture = maximised(probit, y, shares * weights[:, None], distinct)
        parts = mixture.log_parts(y)
        shares = (parts - parts.amax(dim=1, keepdim=True)).clamp_min_(-60).softmax(dim=1)  # Denormals are slow.
        if step == TRIAL_STEPS - 1:
            scores = (parts.logsumexp(dim=1) * weights).sum(dim=1).view(2, fits)
            better = scores.argmax(dim=0) * fits + torch.arange(fits, device=unit.device)
            probit, y, shares, weights = (one[better] for one in (probit, y, shares, weights))
    return maximised(probit, y, shares * weights[:, None], distinct)


def maximised(probit: Tensor, y: Tensor, weights: Tensor, distinct: float) -> Mixture:
    """The M step, from weights (fits, components, points). Small components borrow the shape of the others."""
    weights = weights + 1e-12 * weights.sum(dim=1, keepdim=True)
    total = weights.sum(dim=2)
    means = weights @ y / total[..., None]
    centred = (y[:, None] - means[:, :, None]).mul_(weights.sqrt()[..., None])
    scatter = centred.mT @ centred
    borrowed = (y.shape[-1] + 1) / distinct
    scatter.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-12).add_(1e-30)  # Too few distinct points would leave no root.
    pooled = scatter.sum(dim=1, keepdim=True)
    size = (torch.linalg.inv_ex(pooled).inverse * scatter).sum(dim=(2, 3)) / (y.shape[-1] * total)
    covariance = (scatter + borrowed * size[..., None, None] * pooled) / (total + borrowed)[..., None, None]
    return Mixture(probit, total.log(), means, torch.linalg.cholesky_ex(covariance).L)


def _coordinates(unit: Tensor, probit: Tensor) -> Tensor:
    return torch.where(probit, ndtri(unit.clamp(EDGE, 1 - EDGE)), unit)
