"""Hamiltonian Monte Carlo in the normal scores of the unit cube, where no bound is in a trajectory's way."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from emulators.calibration.mcmc import EDGE

DURATION = 2.8
"""Of a usual trajectory. A standard normal forgets its start in π/2, but a curved ridge takes longer."""
MOST_LEAPS = 24
ACCEPTANCE = 0.75
RIDGE = 1e-9


class Hamiltonian:
    """Trajectories of some inputs, with the others held. Points are (fits, chains, inputs).

    Args:
        cost: From points to (fits, chains). Gradients must flow.
        moved: The positions of those inputs.
        beta: (fits, 1): the power of exp(-cost) that is sampled, until `adapt` gives another.
    """

    def __init__(self, cost: Callable[[Tensor], Tensor], moved: list[int], beta: Tensor):
        self._cost, self.moved, self._beta = cost, torch.tensor(moved, device=beta.device), beta
        self._size = torch.full_like(beta, len(moved) ** -0.25)
        self._root = torch.eye(len(moved)).to(beta)
        """Of the inverse mass matrix."""
        self.leaps = 1

    def adapt(self, particles: Tensor, beta: Tensor, at_once: int) -> None:
        """Learn the mass matrix from these particles, and choose how many leaps make a trajectory."""
        self._beta, parts = beta, particles.split(at_once, dim=1)
        slopes = torch.cat([self._slope(part, self._scores(part)) for part in parts], dim=1)
        self._root = _inverse_mass_root(self._scores(particles), slopes)
        self.leaps = min(MOST_LEAPS, math.ceil(DURATION / float(self._size.median())))

    def offer(self, unit: Tensor, momentum: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """The end of a leapfrog trajectory, and the log odds of accepting it but for the cost's part.

        `momentum` is standard normal (fits, chains, moved). `length` is uniform (fits, chains), and varies the leaps.
        """
        z, size = self._scores(unit), (self._size * 2 ** (1.5 * length - 1))[..., None]
        before = (z.square() + momentum.square()).sum(dim=-1)
        momentum = momentum - size / 2 * self._slope(unit, z) @ self._root
        for leap in range(self.leaps, 0, -1):
            z = z + size * momentum @ self._root.mT
            momentum = momentum - size / (1 + (leap == 1)) * self._slope(unit, z) @ self._root
        return self._points(unit, z), (before - (z.square() + momentum.square()).sum(dim=-1)) / 2

    def tune(self, taken: Tensor) -> None:
        """Lengthen the leaps if many trajectories were accepted, and shorten them if few were."""
        excess = taken.double().mean(dim=1, keepdim=True) - ACCEPTANCE
        self._size = (self._size * (1.5 * excess).exp()).clamp_max(1)

    def _scores(self, unit: Tensor) -> Tensor:
        return ndtri(unit[..., self.moved].clamp(EDGE, 1 - EDGE))

    def _points(self, unit: Tensor, z: Tensor) -> Tensor:
        return unit.index_copy(-1, self.moved, ndtr(z))

    @torch.enable_grad()
    def _slope(self, unit: Tensor, z: Tensor) -> Tensor:
        """Of the potential energy. Where the model fails, a trajectory goes on as if the cost were flat."""
        z = z.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self._cost(self._points(unit, z)).sum(), z)
        return z.detach() + self._beta[..., None] * slope.nan_to_num(0, 0, 0)


def _inverse_mass_root(points: Tensor, slopes: Tensor) -> Tensor:
    """A root of the geometric mean of the points' covariance and the inverse of the slopes'.

    For a Gaussian that is its covariance exactly, from hardly more points than inputs, wherever they lie.
    """

    def root(values: Tensor) -> Tensor:
        centred = values - values.mean(dim=1, keepdim=True)
        scatter = centred.mT @ centred
        scatter.diagonal(dim1=1, dim2=2).mul_(1 + RIDGE).add_(1e-30)
        return torch.linalg.cholesky_ex(scatter).L

    spread = root(points)
    axes, sizes, _ = torch.linalg.svd(spread.mT @ root(slopes))
    return spread @ axes * sizes[:, None].rsqrt()
