"""Draws of an emulator's errors given the observed values, by Matheron's rule.

A draw starts as one held-out run's errors. Its misfit to the observations is then regressed out, which is to say that
other runs' errors are mixed in. Each run is scaled as if the regression had not seen it.
"""

from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from emulators.calibration.cost import Cost
from emulators.calibration.covariance import Errors, MisfitCovariance
from emulators.calibration.emulated import EmulatedTarget
from emulators.validation.draws import emulator_errors, moments_at, within_bounds


@dataclass(frozen=True)
class Conditioned:
    target: EmulatedTarget
    mix: Tensor
    """(draws, rows of the target's `shared`): how much of each held-out run's errors a draw has."""
    own: Tensor
    """(draws, values): the rest of each observed value's error, in its own units."""
    random: torch.Generator

    def runs_at(self, site: int, x: Tensor, columns: np.ndarray) -> Tensor:
        """(draws, columns): what the simulator might give at the draws' parameters, given the observations."""
        part = self.target.parts[site]
        mean, variance = moments_at(part.emulator, x, columns)
        block, runs = self.target.held_out_runs.get(site, (slice(0), None))
        errors, _ = emulator_errors([(part.emulator, columns)], runs)
        own = torch.randn(mean.shape, generator=self.random).to(mean) * errors.unseen.sqrt().to(mean) * variance.sqrt()
        _, here, there = np.intersect1d(columns, part.columns, return_indices=True)
        own[:, here.tolist()] = self.own[:, self.target.rows(site)[there].tolist()]
        if runs is not None:
            own += self.mix[:, block] @ errors.patterns.to(mean) * variance.sqrt()
        return within_bounds(part.emulator, columns, mean + own)


def condition(cost: Cost, target: EmulatedTarget, errors: Errors, x: Tensor, seed: int) -> Conditioned:
    """One draw at each row of `x`, which are samples of the posterior in the parameters' own units."""
    random, tensor = torch.Generator().manual_seed(seed + 1), cost.prior.tensor
    usual = target.predict(x[:: 1 + len(x) // 50, None]).variance.nanmean(dim=0).cpu().numpy()
    errors = errors._replace(reference=usual, inflation=np.ones(len(target.values)))
    # The independent variance acts as the regression's ridge, of which few values beside many runs need little.
    lighter, share = copy(target), min(1, len(target.values) / max(1, len(target.shared)))
    lighter.independent = target.unseen + share * (target.independent - target.unseen)
    covariance = MisfitCovariance(lighter, cost.fits, cost.stated, errors, cost.matrices)

    mix = x.new_zeros(len(x), len(target.shared))
    for start, stop in sorted({(block.start, block.stop) for block, _ in target.held_out_runs.values()}):
        turn = torch.randperm(len(x), generator=random).to(x.device)[:, None]
        mix.scatter_(1, start + turn // 2 % (stop - start), (2 * (turn % 2) - 1).to(x) * (stop - start) ** 0.5)
    observed, shared, unseen = tensor(cost.observed), tensor(target.shared), tensor(np.sqrt(target.unseen))
    owns = []
    for rows in torch.arange(len(x), device=x.device).split(max(16, 2**20 // len(observed))):
        mean, variance = target.predict(x[rows, None])
        amplitude, sd = covariance.amplitude(variance[None]), variance.sqrt()
        stretch = covariance.stretch(variance[None], amplitude).sqrt()
        first = mix[rows] / (1 - covariance.leverage(amplitude)[0])
        normal = torch.randn(len(rows), 2, len(observed), generator=random).to(mean).transpose(0, 1)
        own = sd * unseen * normal[0]
        drawn = mean + first @ shared * sd + own + covariance.observation_errors(normal[1:])
        pull = covariance.solve((observed - drawn) / stretch, amplitude)
        mix[rows] = first + (amplitude.sqrt() * pull @ covariance.errors.mT)[0]
        owns.append((own + stretch * covariance.own * pull)[0])
    return Conditioned(target, mix, torch.cat(owns), random)
