"""The GPyTorch model that holds the hyperparameters, their limits and their priors."""

import math

import gpytorch
import torch
from gpytorch.constraints import Positive
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from emulators.models.gp.algebra import ABSENT, JITTER, input_ranges, trend_basis
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.likelihood import Evaluation, restricted_likelihood

FLOORS = {True: 1e-8, False: 2e-9}
"""The least nugget, where one is fitted and where not. With less, the fit to a smooth, noiseless output is so nearly
singular that rounding moves its predictions by over 1e-9 of their spread, between batches, machines or exports."""
CEILING = 100.0
"""For the same reason, the amplitude is held to about this many times the output's variance."""


class BatchedGP(gpytorch.models.ExactGP):
    """Independent GPs of unit amplitude, one for each row of `y`.

    Length scales are in units of each input's range over that output's own runs. Their prior is
    centred on the square root of the number of inputs, so that two typical runs stay correlated
    however many inputs there are.
    """

    relevance_unit: Tensor
    basis: Tensor

    def __init__(self, x: Tensor, y: Tensor, kernel: str, trend: str, fit_nugget: bool):
        batch, present = y.shape[:1], ~y.isnan()
        ranges = input_ranges(x, present)
        typical = ranges.gt(0).sum(dim=1).clamp_min(1).to(x.dtype).log()[:, None, None] / 2
        floor = FLOORS[fit_nugget]
        with gpytorch.settings.min_fixed_noise(double_value=0.0):
            likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(
                torch.full_like(y, ABSENT).masked_fill(present, JITTER + floor),
                learn_additional_noise=fit_nugget,
                batch_shape=batch,
                noise_prior=LogNormalPrior(x.new_tensor(-6.0), x.new_tensor(3.0)),
                noise_constraint=_logarithmic(),
            )
        super().__init__(x, y, likelihood)
        options = {
            "ard_num_dims": x.shape[1],
            "batch_shape": batch,
            "lengthscale_prior": LogNormalPrior(typical, torch.full_like(typical, 1.5)),
            "lengthscale_constraint": _logarithmic(),
        }
        nu = {"matern52": 2.5, "matern32": 1.5}.get(kernel)
        self.covar_module = (
            gpytorch.kernels.MaternKernel(nu, **options) if nu else gpytorch.kernels.RBFKernel(**options)
        )
        self.kernel, self.floor = KERNELS[kernel], floor
        self.register_buffer("relevance_unit", torch.where(ranges > 0, 1 / ranges, 0))
        self.register_buffer("basis", trend_basis(x, present, trend))
        self.to(x)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        """The prior of the residual from the trend."""
        x = x * self.relevance_unit[:, None]
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.covar_module(x))

    @property
    def relevance(self) -> Tensor:
        return self.relevance_unit / self.covar_module.lengthscale[:, 0]

    @property
    def nugget(self) -> Tensor:
        noise = self.likelihood.second_noise_covar
        return torch.zeros_like(self.relevance_unit[:, 0]) if noise is None else noise.noise[:, 0]

    def set_logs(self, logs: Tensor) -> None:
        """Set the log length scales and, from the last column, the log nuggets."""
        self.covar_module.raw_lengthscale.data = logs[:, None, :-1]
        if self.likelihood.second_noise_covar is not None:
            self.likelihood.second_noise_covar.raw_noise.data = logs[:, -1:]

    def log_priors(self) -> tuple[Tensor, Tensor]:
        """The means and standard deviations of those logarithms under their priors."""
        lengthscale, noise = self.covar_module.lengthscale_prior, self.likelihood.second_noise_covar
        nugget = (0.0, 1.0) if noise is None else (float(noise.noise_prior.loc), float(noise.noise_prior.scale))
        mean, sd = (
            torch.nn.functional.pad(part[:, 0].expand_as(self.relevance_unit), (0, 1), value=last)
            for part, last in zip((lengthscale.loc, lengthscale.scale), nugget, strict=True)
        )
        return mean, sd

    def start(self, shorter: float, nugget: float) -> Tensor:
        """Logarithms to start from: length scales this many times shorter than the prior's centre."""
        logs = self.log_priors()[0]
        logs[:, :-1] -= math.log(shorter) * self.relevance_unit.sign()
        logs[:, -1] = 0.0 if self.likelihood.second_noise_covar is None else math.log(nugget)
        return logs

    def evaluate(self, groups: tuple[Tensor, ...]) -> Evaluation:
        """The restricted likelihood of these groups of outputs, one group in memory at a time."""
        x, y, relevance, nugget = self.train_inputs[0], self.train_targets, self.relevance, self.nugget
        parts = [
            restricted_likelihood(self.kernel, x, y[i], self.basis[i], relevance[i], nugget[i], self.floor, CEILING)
            for i in groups
        ]
        return Evaluation(*map(torch.cat, zip(*parts, strict=True)))


def _logarithmic() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)
