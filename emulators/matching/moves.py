"""Moves of a population of points that leave it uniform within a region of the unit cube.

Each half of the population moves by what the other half looks like, so every step is a valid Metropolis step.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from emulators.design.maximin import maximin_subset

MOST_COMPONENTS = 8
MOST_FITTED = 10_000
_EDGE = 1e-12


class Mixture:
    """Gaussians fitted to the normal scores of points. An input that the region leaves free is then fitted exactly."""

    def __init__(self, unit: Tensor):
        z = _scores(unit[:: math.ceil(len(unit) / MOST_FITTED)])
        count, size = z.shape
        spread = z.std(dim=0) + _EDGE
        # Starting from the points farthest apart gives even a small, distant piece its own component.
        starts = z[maximin_subset(z, max(1, min(MOST_COMPONENTS, count // (15 * size))))]
        shares = torch.nn.functional.one_hot(torch.cdist(z, starts).argmin(dim=1), len(starts)).T.to(z)
        for _ in range(4):
            weights = shares.sum(dim=1) + _EDGE
            self.means = shares @ z / weights[:, None]
            offsets = z - self.means[:, None]
            scatter = (offsets * shares[..., None]).mT @ offsets
            # A component with few points borrows the others' shape.
            covariance = (scatter + 2 * scatter.sum(dim=0) / count) / (weights[:, None, None] + 2)
            self.factors = torch.linalg.cholesky_ex(covariance + torch.diag(1e-10 * spread**2)).L
            self.weights = weights / count
            shares = self._each(z).softmax(dim=0)

    def _each(self, z: Tensor) -> Tensor:
        whitened = torch.linalg.solve_triangular(self.factors.mT, z - self.means[:, None], upper=True, left=False)
        heights = self.weights.log() - self.factors.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        return heights[:, None] - whitened.square_().sum(dim=2) / 2

    def log_density(self, unit: Tensor) -> Tensor:
        """In the unit cube."""
        z = _scores(unit)
        return self._each(z).logsumexp(dim=0) + z.square().sum(dim=1) / 2

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        which = torch.multinomial(self.weights.nan_to_num(1.0), count, replacement=True, generator=generator)
        noise = self.means.new_empty(count, self.means.shape[1]).normal_(generator=generator)
        z = self.means[:, None] + noise @ self.factors.mT
        return torch.special.ndtr(z[which, torch.arange(count, device=z.device)]).clamp_(_EDGE, 1 - _EDGE)


class Mover:
    """Jumps carry points between separate pieces, which keeps those in proportion. Steps follow any shape.

    In a thin region both can be slow, so the inputs that it leaves free are also drawn afresh.
    """

    def __init__(self, size: int, generator: torch.Generator):
        self.generator = generator
        self.freedom = torch.zeros(size, dtype=torch.float64, device=generator.device)
        self.stride = torch.tensor(0.5, dtype=torch.float64, device=generator.device)

    def mix(self, unit: Tensor, inside: Callable[[Tensor], Tensor], rounds: int, renewed: float) -> Tensor:
        """Move for some `rounds`, or until the share `renewed` of the points has jumped."""
        halves = list(unit.clone().chunk(2))
        mixtures = [Mixture(half) for half in reversed(halves)]
        jumped = [torch.zeros(len(half), dtype=torch.bool, device=unit.device) for half in halves]
        for _ in range(rounds):
            for half, other, mixture, done in zip(halves, reversed(halves), mixtures, jumped, strict=True):
                done |= self._jump(half, mixture, inside)
                self._step(half, other, inside)
                self._redraw(half, inside)
            if torch.cat(jumped).double().mean() >= renewed:
                break
        return torch.cat(halves)

    def _jump(self, unit: Tensor, mixture: Mixture, inside: Callable[[Tensor], Tensor]) -> Tensor:
        proposed = mixture.draw(len(unit), self.generator)
        taken = self._uniform(unit[:, 0]).log() < mixture.log_density(unit) - mixture.log_density(proposed)
        taken[taken.clone()] = inside(proposed[taken])
        unit.copy_(torch.where(taken[:, None], proposed, unit))
        return taken

    def _step(self, unit: Tensor, other: Tensor, inside: Callable[[Tensor], Tensor]) -> None:
        """Differential evolution (ter Braak 2006), in all inputs or in a few. The cube's faces wrap round."""
        first, second = torch.randint(len(other), (2, len(unit)), generator=self.generator, device=unit.device)
        share, reach, whole = (self._uniform(unit[:, :1]) for _ in range(3))
        draws = self._uniform(unit)
        moving = (draws < 2 * share) | (draws == draws.amin(dim=1, keepdim=True))
        length = self.stride * (3 * reach - 1.5).exp() / moving.sum(dim=1, keepdim=True).sqrt()
        length = torch.where(whole < 0.1, 1.0, length)
        proposed = (unit + length * moving * (other[first] - other[second])).remainder_(1).clamp_(_EDGE, 1 - _EDGE)
        taken = inside(proposed)
        unit.copy_(torch.where(taken[:, None], proposed, unit))
        self.stride = (self.stride * (2 * (taken.double().mean() - 0.3)).exp()).clamp_max(math.sqrt(unit.shape[1]))

    def _redraw(self, unit: Tensor, inside: Callable[[Tensor], Tensor]) -> None:
        """Half of the points draw one input anew. The others draw all those for which that is seldom refused."""
        draws, probing = self._uniform(unit), len(unit) // 2
        moving = draws == draws.amin(dim=1, keepdim=True)
        moving[probing:] = self._uniform(unit[probing:]) < self.freedom ** (1 + len(self.freedom) / 4)
        proposed = torch.where(moving, self._uniform(unit), unit)
        taken = inside(proposed)
        unit.copy_(torch.where(taken[:, None], proposed, unit))
        self.freedom = (moving & taken[:, None])[:probing].sum(dim=0) / (moving[:probing].sum(dim=0) + 1.0)

    def _uniform(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).uniform_(generator=self.generator)


def _scores(unit: Tensor) -> Tensor:
    return torch.special.ndtri(unit.clamp(_EDGE, 1 - _EDGE))
