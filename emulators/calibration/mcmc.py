"""The posterior sampler: sequential Monte Carlo, then Metropolis-Hastings chains, with Gaussian mixture proposals.

It needs no gradient, and takes all chains of all fits in one batch. docs/calibration.md has the method.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import Tensor
from torch.special import ndtr, ndtri

from emulators.core.progress import progress
from emulators.core.types import Floats
from emulators.data.folds import spread_sample
from emulators.errors import EmulatorError

MOST_R_HAT, LEAST_ESS = 1.05, 400
"""For chains to count as converged."""

EDGE = 1e-15
TRIAL_STEPS = 2
"""Of expectation-maximisation, after which the worse coordinates are dropped."""
WIDE_SHARE = 0.1
"""The weight of the wider copy of each component, whose tails must outreach the posterior's."""

CHAINS = 256
"""While annealing. There are more with many parameters."""
KEPT_STEPS = 6
"""Of each walk, as the particles of the next stage."""
KEPT_SHARE = 0.3
"""Each rise in β leaves this share of the particles' effective number."""
MOST_STAGES, MOST_STEPS, MOST_COMPONENTS = 300, 48, 32
EFFECTIVE_SAMPLES = 1000
SAMPLES = 8192
MOST_EVALUATIONS = 1_000_000
"""By the chains, after which they are reported as they stand."""
MOST_POOLED = 5000
"""Points from which a proposal is learned, unless there are many parameters."""
HESSIAN_SHARE = 0.05


class Walk(NamedTuple):
    """Some steps of all chains."""

    points: Tensor
    """(fits, steps, chains, inputs), in the unit cube."""
    costs: Tensor
    acceptance: Tensor
    """(fits,)."""


class ChainStep(NamedTuple):
    """One step of all chains. Each has (fits, chains) as its first dimensions."""

    points: Tensor
    costs: Tensor
    taken: Tensor
    """The share of its moves that were accepted."""
    forgotten: Tensor
    """(fits, chains, directions): on average, 1 less the correlation with the point before."""


class Sampler:
    """Sequential Monte Carlo on exp(-cost) in the unit cube. `cost` takes (runs, fits, inputs) to (runs, fits)."""

    def __init__(
        self,
        cost: Callable[..., Tensor],
        fits: int,
        inputs: int,
        device: torch.device,
        seed: int,
        chains: int,
        filled: Callable[[Tensor], Tensor] = lambda unit: unit,
        views: list[list[int]] | None = None,
    ):
        """`filled` turns uniform points of the cube into uniform points of the part where the cost can be finite."""
        self._cost, self.device, self.inputs = cost, device, inputs
        self.views = views or [list(range(inputs))]
        """The inputs that each mixture of a proposal is over."""
        self.chains = max(chains, chains * max(map(len, self.views)) // 32)
        self._random = torch.Generator().manual_seed(seed)
        self.beta = torch.zeros(fits, 1, dtype=torch.float64, device=device)
        self._size, self._jumps = (self.beta.new_full((len(self.views), fits, 1), start) for start in (0.7, 0.5))
        """For each view, the size of a local step, and the share of moves that are fresh draws instead."""
        self._rate = 1.0
        """About how many independent samples a step of one chain is worth."""
        self._work = 1
        """About how many plain steps it costs."""
        self._guess: Tensor | None = None
        self.points = filled(self._uniform(fits * KEPT_STEPS * self.chains, inputs)).view(fits, -1, inputs)
        """The particles: (fits, particles, inputs)."""
        self.costs = torch.cat([self._evaluate(part) for part in self.points.split(self.chains, dim=1)], dim=1)
        if self.costs.isfinite().sum(dim=1).min() <= 2 * inputs:
            raise EmulatorError("The model gave a finite prediction at hardly any point. Narrow the ranges.")

    def anneal(self) -> "Sampler":
        """Carry the particles from the uniform distribution to the posterior, through exp(-β cost)."""
        shares = [self._k_means_seeding(self.points[..., view], self._distinct) for view in self.views]
        with progress("Annealing", 100) as update:
            for _ in range(MOST_STAGES):
                rise = _tempering_step(self.costs, 1 - self.beta)
                self.beta = self.beta + rise
                weights = (-rise * self.costs).nan_to_num(-torch.inf).softmax(dim=1)
                mixtures = [
                    _fit_mixture(self.points[..., view], weights, own, KEPT_SHARE * self._distinct, 2)
                    for view, own in zip(self.views, shares, strict=True)
                ]
                self._renew([mixture.with_tails() for mixture in mixtures], weights)
                shares = [
                    mixture.log_parts(mixture.from_cube(self.points[..., view])).softmax(dim=1)
                    for view, mixture in zip(self.views, mixtures, strict=True)
                ]
                update(int(100 * (least := float(self.beta.min()))))
                if least >= 1 - 1e-12:
                    return self
        raise EmulatorError("The posterior is too narrow to sample. Give the most exact observations a larger sd.")

    def suggest(self, point: Floats, covariance: Floats) -> None:
        """Also propose from this Gaussian, whose peak may be too narrow for annealing to have found."""
        draws = torch.randn(len(point), 20 * self.inputs + 50, self.inputs, generator=self._random).double()
        draws = torch.tensor(point)[:, None] + draws @ torch.tensor(np.linalg.cholesky(covariance)).mT
        self._guess = ((draws + 1) % 2 - 1).abs().to(self.device)  # Reflected at the bounds.

    def settled(self) -> Walk:
        """A few steps of every chain, with no test of convergence."""
        proposal = self._settle()
        return self._walk(proposal, *self._resampled(torch.ones_like(self.costs), self.chains), 32, 2, "Sampling")

    def _settle(self) -> "list[GaussianMixture]":
        """Let the particles move at β = 1 while the proposal learns from them, and return that proposal."""
        pool = self.points
        for rounds in (1, 2):
            proposal = self._learned(pool, rounds * self._distinct)
            self._renew(proposal, torch.ones_like(self.costs))
            pool = torch.cat([pool, self.points], dim=1)
        return proposal

    def sample(self, chains: int | None = None, steps: int | None = None) -> Walk:
        """Chains with a fixed proposal: for so many `steps`, less a quarter, or else until they have converged."""
        proposal = self._settle()
        # A chain must be long enough for R-hat, so where steps are worth little there are fewer chains.
        chains = chains or int(np.clip(2 ** round(math.log2(400 * self._rate)), 64, min(CHAINS, self.chains)))
        state = self._resampled(torch.ones_like(self.costs), chains)
        if steps is not None:
            warm = self._walk(proposal, *state, steps // 4, max(1, steps // 400), "Warming up")
            proposal = self._learned(warm.points.flatten(1, 2), 4 * self._distinct) if steps >= 400 else proposal
            return self._walk(proposal, warm.points[:, -1], warm.costs[:, -1], steps - steps // 4, 1, "Sampling")
        draws = SAMPLES * min(self.chains, CHAINS) // CHAINS // chains
        thin = max(1, round(min(24 / self._rate, 400) / draws))
        whole = self._walk(proposal, *state, thin * draws, thin, "Sampling")
        while not _has_converged(whole) and whole.costs[0].numel() * thin * self._work * 1.5 < MOST_EVALUATIONS:
            proposal = self._learned(whole.points.flatten(1, 2), 6 * self._distinct)
            steps = thin * (whole.costs.shape[1] // 2)
            walk = self._walk(proposal, whole.points[:, -1], whole.costs[:, -1], steps, thin, "Sampling")
            points, costs = torch.cat([whole.points, walk.points], 1), torch.cat([whole.costs, walk.costs], 1)
            every = costs.shape[1] // draws
            whole = Walk(points[:, every - 1 :: every], costs[:, every - 1 :: every], walk.acceptance)
            thin *= every
        return whole

    def _learned(self, pool: Tensor, distinct: float) -> "list[GaussianMixture]":
        return [self._mixture(pool, view, distinct) for view in self.views]

    def _mixture(self, pool: Tensor, view: list[int], distinct: float) -> "GaussianMixture":
        pool = pool[:, spread_sample(pool.shape[1], max(MOST_POOLED, 100 * len(view))).tolist()][..., view]
        even = pool.new_full(pool.shape[:2], 1 / pool.shape[1])
        mixture = _fit_mixture(pool, even, self._k_means_seeding(pool, distinct), distinct, 10)
        if self._guess is not None:
            guess = mixture.from_cube(self._guess[..., view])
            even = guess.new_full((len(guess), 1, guess.shape[1]), 1 / guess.shape[1])
            mixture = mixture.joined(_m_step(mixture.probit, guess, even, math.inf), HESSIAN_SHARE)
        return mixture.with_tails()

    @property
    def _distinct(self) -> float:
        """About how many independent points the particles are worth."""
        return 3.0 * self.chains

    def _renew(self, proposal: "list[GaussianMixture]", weights: Tensor) -> None:
        """Resample a few particles, and let their chains' steps be the new ones."""
        thin = math.ceil(min(MOST_STEPS / self._work, 1.5 / self._rate) / KEPT_STEPS)
        walk = self._walk(proposal, *self._resampled(weights, self.chains), thin * KEPT_STEPS, thin)
        self.points, self.costs = walk.points.flatten(1, 2), walk.costs.flatten(1)

    def _resampled(self, weights: Tensor, count: int) -> tuple[Tensor, Tensor]:
        kept = systematic_resampling(weights, count, self._uniform(len(weights), 1))
        return self.points.take_along_dim(kept[..., None], dim=1), self.costs.gather(1, kept)

    def _walk(
        self, proposal: "list[GaussianMixture]", unit: Tensor, cost: Tensor, steps: int, thin: int, label: str = ""
    ) -> Walk:
        """Metropolis-Hastings steps.

        A walk with no `label` is not kept as samples, so it may tune the steps as it goes.
        """
        points, costs = [], []
        moved, worth = torch.zeros_like(cost), cost.new_zeros(1)
        with progress(label or "Moving particles", steps) as update:
            for count, step in enumerate(islice(self._steps(proposal, unit, cost, not label), steps)):
                update(count)
                moved, worth = moved + step.taken, worth + step.forgotten
                if count % thin == thin - 1:
                    points.append(step.points)
                    costs.append(step.costs)
        if not label:
            forgotten = min(1, float(worth.mean(dim=1).amin(dim=1).median()) / steps)
            self._rate = max(1e-4, forgotten / (2 - forgotten))
        return Walk(torch.stack(points, dim=1), torch.stack(costs, dim=1), moved.mean(dim=1) / steps)

    def _steps(
        self, proposal: "list[GaussianMixture]", unit: Tensor, cost: Tensor, tuning: bool
    ) -> Iterator[ChainStep]:
        """Each leaves the proposal's own distribution as it is."""
        (mixture,) = proposal
        y = mixture.from_cube(unit)
        parts = mixture.log_parts(y)
        density = parts.logsumexp(dim=1)
        while True:
            kind, mark, length, threshold = self._uniform(4, *cost.shape)
            jump, size = self._kind(0, kind, length)
            component = categorical(torch.where(jump[:, None], mixture.log_weights[..., None], parts), mark)
            noise = torch.randn(y.shape, generator=self._random).to(y)
            new_y = mixture.step(y, component, size[..., None], noise)
            new_unit, new_parts = mixture.to_cube(new_y), mixture.log_parts(new_y)
            new_cost, new_density = self._evaluate(new_unit), new_parts.logsumexp(dim=1)
            taken = self.beta * (cost - new_cost) + density - new_density > threshold.log()
            y, unit = torch.where(taken[..., None], new_y, y), torch.where(taken[..., None], new_unit, unit)
            cost, density = torch.where(taken, new_cost, cost), torch.where(taken, new_density, density)
            parts = torch.where(taken[:, None], new_parts, parts)
            if tuning:
                self._tune(0, jump, taken)
            yield ChainStep(unit, cost, taken, (taken * (1 - (1 - size**2).sqrt()))[..., None])

    def _kind(self, view: int, kind: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """From uniform numbers: which moves are fresh draws, and the size of each."""
        jump = kind < self._jumps[view]
        return jump, torch.where(jump, 1, (self._size[view] * 4 ** (length - 0.5)).clamp_max(1))

    def _tune(self, view: int, jump: Tensor, taken: Tensor) -> None:
        """A third of local steps should be taken. Fresh draws are tried as often as they repay."""
        jumps, locals_ = ((taken & kind).sum(dim=1) / kind.sum(dim=1).clamp_min(1) for kind in (jump, ~jump))
        self._size[view] = (self._size[view] * (1.5 * (locals_[:, None] - 1 / 3)).exp()).clamp_max(1)
        self._jumps[view] = torch.lerp(self._jumps[view], (2.5 * jumps[:, None].double()).clamp(0.1, 0.85), 0.3)

    def _evaluate(self, unit: Tensor, *known: Any) -> Tensor:
        """Infinite outside the cube, and where the model fails. Anything `known` of the points goes to the cost."""
        inside = unit.clamp(0, 1)
        with torch.no_grad():
            cost = self._cost(inside.transpose(0, 1), *known).T.nan_to_num(torch.inf, torch.inf, torch.inf)
        return torch.where((inside - unit).abs_().sum(dim=-1) > 0, torch.inf, cost)

    def _k_means_seeding(self, points: Tensor, distinct: float) -> Tensor:
        """Each point goes to the nearest of a few that lie far apart: as many as `distinct` points can support."""
        scaled = (points - points.mean(dim=1, keepdim=True)) / points.std(dim=1, keepdim=True).clamp_min(1e-15)
        nearest, distances = torch.ones_like(points[..., 0]), []
        each = max(10 * points.shape[2] + 10, points.shape[2] ** 2 / 2)
        for _ in range(int(np.clip(distinct / each, 1, MOST_COMPONENTS))):
            chosen = (nearest / -self._uniform(*nearest.shape).log()).argmax(dim=1)  # As in k-means++.
            distances.append((scaled - scaled.take_along_dim(chosen[:, None, None], dim=1)).square().sum(dim=-1))
            nearest = torch.minimum(nearest, distances[-1]) if len(distances) > 1 else distances[0]
        return (torch.stack(distances, dim=1) == nearest[:, None]).double()

    def _uniform(self, *shape: int) -> Tensor:
        """Drawn on the CPU, so that every device takes the same steps."""
        return torch.rand(shape, generator=self._random, dtype=torch.float64).to(self.device)


def categorical(log_chances: Tensor, mark: Tensor) -> Tensor:
    """A choice along the second dimension of (fits, options, points), by uniform numbers (fits, points)."""
    return (log_chances.softmax(dim=1).cumsum(dim=1)[:, :-1] < mark[:, None]).sum(dim=1)


def tempered_weights(costs: Tensor, share: float) -> Tensor:
    """exp(-β cost) for (fits, points), with β as near 1 as leaves this share of the points' effective number."""
    return (-_tempering_step(costs, torch.ones_like(costs[:, :1]), share) * costs).softmax(dim=1)


def _tempering_step(costs: Tensor, most: Tensor, share: float = KEPT_SHARE) -> Tensor:
    """(fits, 1): the rise in β that leaves `share` of the finite particles' effective number, by bisection."""
    excess = costs - costs.amin(dim=1, keepdim=True)
    least = share * costs.isfinite().sum(dim=1, keepdim=True)
    exponent = torch.zeros_like(most)
    for jump in 2.0 ** np.arange(6, -4, -1):
        weights = (excess * -(most * (0.125 - exponent - jump).exp2())).exp_()
        too_few = weights.sum(dim=1, keepdim=True) ** 2 < least * weights.square_().sum(dim=1, keepdim=True)
        exponent += jump * too_few
    return most * (-exponent).exp2()


def systematic_resampling(weights: Tensor, count: int, offset: Tensor | float) -> Tensor:
    """(fits, count): the points met by even steps through the cumulative weights. `offset` is a share of one step."""
    marks = (torch.arange(count, dtype=weights.dtype, device=weights.device) + offset) / count
    total = weights.cumsum(dim=1)
    return torch.searchsorted(total, marks * total[:, -1:])


@np.errstate(invalid="ignore")
def diagnostics(samples: Floats, least_ess: float = LEAST_ESS) -> tuple[Floats, Floats, np.ndarray]:
    """R-hat, the bulk effective sample size, and whether both pass, for each input of (chains, draws, inputs)."""
    r_hat, ess = (measure(samples, chain_axis=0, draw_axis=1) for measure in (array_stats.rhat, array_stats.ess))
    return r_hat, ess, (r_hat < MOST_R_HAT) & (ess >= least_ess)


def _has_converged(walk: Walk) -> bool:
    return all(diagnostics(chains.transpose(0, 1).cpu().numpy(), EFFECTIVE_SAMPLES)[2].all() for chains in walk.points)


@dataclass(frozen=True, eq=False)
class GaussianMixture:
    """A Gaussian mixture for each fit, over the unit cube or over its normal scores. Points are (fits, points, inputs).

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

    def step(self, y: Tensor, component: Tensor, size: Tensor, noise: Tensor, given: int = 0) -> Tensor:
        """A Crank-Nicolson step (Cotter et al. 2013) about each point's component, with the first inputs `given`.

        A `size` of 1 is a fresh draw.
        """
        mean = self.means_given(y, component, given)
        fresh = _of_component(noise[:, None, :, given:] @ self.roots[..., given:].mT, component)
        return mean + (1 - size**2).sqrt() * (y - mean) + size * fresh

    def means_given(self, y: Tensor, component: Tensor, given: int) -> Tensor:
        """The mean of each point's component, given the point's first inputs."""
        if given:
            return _of_component(self._each_mean_given(y, given), component)
        return self.means.take_along_dim(component[..., None], dim=1)

    def regression(self, y: Tensor, given: int) -> Tensor:
        """The mean of the whole mixture, given each point's first inputs."""
        shares = self.log_weights_given(y, given).softmax(dim=1)
        return (shares[..., None] * self._each_mean_given(y, given)).sum(dim=1)

    def _each_mean_given(self, y: Tensor, given: int) -> Tensor:
        """(fits, components, points, inputs)."""
        means, roots = self.means[:, :, None], self.roots[..., :given]
        slopes = torch.linalg.solve_triangular(roots[..., :given, :], roots, upper=False, left=False)
        return means + (y[:, None, :, :given] - means[..., :given]) @ slopes.mT

    def log_weights_given(self, y: Tensor, given: int) -> Tensor:
        """(fits, components, points): the weights given each point's first inputs, but for a constant."""
        if not given:
            return self.log_weights[..., None]
        first = replace(self, means=self.means[..., :given], roots=self.roots[..., :given, :given])
        return first.log_parts(y[..., :given])

    def joined(self, other: "GaussianMixture", share: float) -> "GaussianMixture":
        weights = torch.cat([self.log_weights + math.log(1 - share), other.log_weights + math.log(share)], dim=1)
        means, roots = torch.cat([self.means, other.means], dim=1), torch.cat([self.roots, other.roots], dim=1)
        return GaussianMixture(self.probit, weights, means, roots)

    def with_tails(self) -> "GaussianMixture":
        wider = math.sqrt(1 + 4 / math.sqrt(self.means.shape[-1]))
        return self.joined(replace(self, roots=self.roots * wider), WIDE_SHARE)


def _of_component(values: Tensor, component: Tensor) -> Tensor:
    """From (fits, components, points, inputs) to each point's own."""
    return values.gather(1, component[:, None, :, None].expand(-1, 1, -1, values.shape[-1]))[:, 0]


def _fit_mixture(unit: Tensor, weights: Tensor, shares: Tensor, distinct: float, steps: int) -> GaussianMixture:
    """A Gaussian mixture by expectation-maximisation, in whichever coordinates suit each fit better.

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
        mixture = _m_step(probit, y, shares * weights[:, None], distinct)
        parts = mixture.log_parts(y)
        shares = (parts - parts.amax(dim=1, keepdim=True)).clamp_min_(-60).softmax(dim=1)  # Denormals are slow.
        if step == TRIAL_STEPS - 1:
            scores = (parts.logsumexp(dim=1) * weights).sum(dim=1).view(2, fits)
            better = scores.argmax(dim=0) * fits + torch.arange(fits, device=unit.device)
            probit, y, shares, weights = (part[better] for part in (probit, y, shares, weights))
    return _m_step(probit, y, shares * weights[:, None], distinct)


def _m_step(probit: Tensor, y: Tensor, weights: Tensor, distinct: float) -> GaussianMixture:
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
    return GaussianMixture(probit, total.log(), means, torch.linalg.cholesky_ex(covariance).L)


def _coordinates(unit: Tensor, probit: Tensor) -> Tensor:
    return torch.where(probit, ndtri(unit.clamp(EDGE, 1 - EDGE)), unit)
