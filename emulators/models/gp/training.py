"""Training GPs: the GPyTorch model and its priors, the MAP fit under Lightning, and cross-validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import gpytorch
import lightning
import numpy as np
import torch
from gpytorch.constraints import Positive
from gpytorch.priors import LogNormalPrior
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.core.progress import progress
from emulators.data.ensemble import first_with_same_inputs
from emulators.data.folds import assign_folds, with_same_gaps
from emulators.errors import counted, warn
from emulators.models.base import LEAVE_ONE_OUT, Fit, HeldOut, Predictor, Problem
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.likelihood import TOLERANCE, Likelihood, MapEstimate, Newton, restricted_likelihood
from emulators.models.gp.posterior import ABSENT, JITTER, input_ranges, trend_basis, trend_size
from emulators.models.gp.predictor import GPPredictor
from emulators.models.trainer import run_trainer
from emulators.models.training_table import FOLDS

FLOORS = {True: 1e-8, False: 2e-9}
"""The least nugget, where one is fitted and where not. With less, the fit to a smooth, noiseless output is so nearly
singular that rounding moves its predictions by over 1e-9 of their spread, between batches, machines or exports."""
CEILING = 100.0
"""For the same reason, the amplitude is held to about this many times the output's variance."""

MANY_RUNS, THINNING = 1000, 3
"""An output with more runs starts from a fit to a third of them, whose steps cost a 27th as much."""
LEAST_GAIN = 2e-4
"""It also stops when a step promises less log probability than this for each run: about that share of its error."""
FEW_RUNS = 300
NOISY = (0.001, 0.15)
"""A fit can mistake fine structure for noise. So an output gets a second start, from short length
scales, if its nugget takes more than this share of its variance: with few runs, and with many."""
AFRESH_RUNS = (150, 500)
"""A fold's search starts afresh up to this many runs: always, and where there are few for each hyperparameter."""
CROSS_VALIDATED = f"{FOLDS}-fold, within the fit"

OUTLYING = 3.5
"""A standardised error past this many times their scale counts as if it lay there."""


class BatchedGP(gpytorch.models.ExactGP):
    """Independent GPs of unit amplitude, one for each row of `y`.

    Length scales are in units of each input's range over that output's own runs. Their prior is
    centred on the square root of the number of inputs, so that two typical runs stay correlated
    however many inputs there are.
    """

    inverse_ranges: Tensor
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
        self.register_buffer("inverse_ranges", torch.where(ranges > 0, 1 / ranges, 0))
        self.register_buffer("basis", trend_basis(x, present, trend))
        self.to(x)

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        """The prior of the residual from the trend."""
        x = x * self.inverse_ranges[:, None]
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.covar_module(x))

    @property
    def inverse_lengths(self) -> Tensor:
        return self.inverse_ranges / self.covar_module.lengthscale[:, 0]

    @property
    def nugget(self) -> Tensor:
        noise = self.likelihood.second_noise_covar
        return torch.zeros_like(self.inverse_ranges[:, 0]) if noise is None else noise.noise[:, 0]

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
            torch.nn.functional.pad(part[:, 0].expand_as(self.inverse_ranges), (0, 1), value=last)
            for part, last in zip((lengthscale.loc, lengthscale.scale), nugget, strict=True)
        )
        return mean, sd

    def start(self, shorter: float, nugget: float) -> Tensor:
        """Logarithms to start from: length scales this many times shorter than the prior's centre."""
        logs = self.log_priors()[0]
        logs[:, :-1] -= math.log(shorter) * self.inverse_ranges.sign()
        logs[:, -1] = 0.0 if self.likelihood.second_noise_covar is None else math.log(nugget)
        return logs

    def evaluate(self, logs: Tensor, rows: Tensor) -> Likelihood:
        """Set these logarithms, and give the restricted likelihood of the outputs `rows`, a few in memory at a time."""
        self.set_logs(logs.clone())
        x, y, inverse_lengths, nugget = self.train_inputs[0], self.train_targets, self.inverse_lengths, self.nugget
        parts = [
            restricted_likelihood(
                self.kernel, x, y[i], self.basis[i], inverse_lengths[i], nugget[i], self.floor, CEILING
            )
            for i in rows.split(tile_size(rows.device, 8 * len(x) ** 2))
        ]
        return Likelihood(*map(torch.cat, zip(*parts, strict=True)))


def _logarithmic() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)


class GPModule(lightning.LightningModule):
    """One training step is one Newton step for every output that has not yet converged."""

    def __init__(self, model: BatchedGP, start: Tensor, on_step: Callable[[int], None]):
        super().__init__()
        self.automatic_optimization = False
        self.model = model
        self.on_step = on_step
        y = model.train_targets
        self.varies = y.nan_to_num().ne(0).any(dim=1)
        runs = (~y.isnan()).sum(dim=1)
        self.noisy = torch.where(runs <= FEW_RUNS, *NOISY)
        tolerance = torch.where(runs > MANY_RUNS, LEAST_GAIN * runs, TOLERANCE)
        self.estimate = MapEstimate(Newton(start, self.varies.clone(), tolerance), *model.log_priors())
        self.restarted = torch.zeros_like(self.varies)

    def configure_optimizers(self) -> None:
        """None of torch's: they share one step length and one stopping rule among all outputs."""

    @torch.no_grad()
    def training_step(self, step: int) -> None:
        estimate, model = self.estimate, self.model
        active = estimate.step(model.evaluate)
        self.on_step(len(self.varies) - active)
        if not active:
            self.trainer.should_stop = True
            return
        model.set_logs(estimate.best.clone())
        doubtful = (model.nugget * estimate.amplitude > self.noisy) | estimate.loss.isinf()
        again = self.varies & doubtful & ~estimate.newton.active & ~self.restarted
        estimate.newton.restart(again, model.start(shorter=10, nugget=0.002))
        self.restarted |= again
        if self.logger:
            loss = estimate.loss.nan_to_num(posinf=0).sum()
            self.log_dict({"loss": loss, "active_outputs": float(active)}, batch_size=1)


@dataclass(frozen=True)
class _MapSearch:
    """The search for the most probable hyperparameters, for outputs `y` of shape (outputs, runs)."""

    kernel: str
    trend: str
    fit_nugget: bool

    def fewest_runs(self, x: Tensor) -> int:
        return 3 if self.trend == "constant" else x.shape[1] + 3

    def has_enough_runs(self, x: Tensor, y: Tensor) -> Tensor:
        present = ~y.isnan()
        return present.sum(dim=1) >= trend_size(trend_basis(x, present, self.trend)) + 2

    def from_prior(
        self,
        x: Tensor,
        y: Tensor,
        steps: int,
        on_step: Callable[[int], None] = lambda _: None,
        log_dir: Path | None = None,
    ) -> GPModule:
        model = BatchedGP(x, y, self.kernel, self.trend, self.fit_nugget)
        start = model.start(shorter=3, nugget=0.02)
        for output, count in enumerate((~y.isnan()).sum(dim=1).tolist()):
            if count > max(MANY_RUNS, 2 * THINNING * self.fewest_runs(x)):
                # Chosen by value, and among equals by their inputs, so that order plays no part. Gaps sort last.
                order = x.sum(dim=1).argsort()
                rows = order[y[output, order].argsort(stable=True)[1:count:THINNING]]
                start[output] = self.from_prior(x[rows], y[output, None, rows], steps).estimate.best[0]
        module = GPModule(model, start, on_step)
        run_trainer(module, range(steps), x.device, log_dir)
        return module.to(x.device)  # Lightning leaves it on the CPU.

    def from_fit(self, x: Tensor, y: Tensor, steps: int, start: Tensor, amplitude: Tensor) -> GPModule:
        """A few steps away from a fit to more runs. The last step is taken on trust."""
        module = GPModule(BatchedGP(x, y, self.kernel, self.trend, self.fit_nugget), start.clone(), lambda _: None)
        module.restarted[:], module.estimate.amplitude = True, amplitude.clone()
        if steps:
            run_trainer(module, range(steps), x.device, None)
        module.to(x.device).model.set_logs(module.estimate.newton.trial)
        return module

    def frozen(self, module: GPModule, x: Tensor, y: Tensor, outputs: Tensor | slice = slice(None)) -> GPPredictor:
        model = module.model
        state = (y, model.inverse_lengths.detach(), model.nugget.detach() + model.floor, module.estimate.amplitude)
        return GPPredictor(self.kernel, self.trend, x, *(tensor[outputs] for tensor in state))


def train(problem: Problem, kernel: str, trend: str, fit_nugget: bool, max_steps: int) -> Fit:
    """Fit every output, cross-validate, and freeze the outputs that succeed."""
    x, search = problem.x, _MapSearch(kernel, trend, fit_nugget)
    y = (problem.y if fit_nugget else _average_repeats(x, problem.y)).T
    # Cells may share their values, as deserts do. Each copy would pass for proof that there is no noise.
    rows = torch.arange(len(x), device=x.device)
    first = _first_copies(x, problem.y) if problem.gridded else rows.expand_as(y)
    y = y.where(first == rows, torch.nan)
    enough, available = search.has_enough_runs(x, y), (~y.isnan()).sum(dim=1)
    failures = {
        i: f"a {trend} trend needs at least {search.fewest_runs(x)} distinct {problem.noun}s, and it has {available[i]}"
        for i in (~enough).nonzero()[:, 0].tolist()
    }
    tried = enough.nonzero()[:, 0]
    if not len(tried):
        return Fit(Predictor(), failures)
    with progress("Fitting GPs", len(tried)) as on_step:
        module = search.from_prior(x, y[tried], max_steps, on_step, problem.log_dir)
    if unfinished := int(module.estimate.newton.active.sum()):
        warn(f"{counted(unfinished, 'output')} had not converged after {max_steps} steps. Raise max_steps.")
    fitted = module.estimate.loss.isfinite()
    failures |= dict.fromkeys(tried[~fitted].tolist(), "its covariance cannot be factorised; fit a nugget")
    if not fitted.any():
        return Fit(Predictor(), failures)
    gp, first = search.frozen(module, x, y[tried], fitted), first[tried[fitted]].T
    mean, variance = gp.leave_one_out()
    if not problem.refit:
        return Fit(gp, failures, HeldOut(rows, mean.gather(0, first), variance.gather(0, first), LEAVE_ONE_OUT))
    folds = deal_folds(x, gp.y, problem.groups)
    refitted = _cross_validated(search, gp, module.estimate.best[fitted], folds, max_steps)
    mean, variance = torch.where(refitted.isfinite().all(dim=0), refitted, torch.stack([mean, variance]))
    z, count = (gp.y - mean.T) / variance.T.sqrt(), _hyperparameters(gp)
    gp.amplitude *= variance_factor(z, count)
    # A fold is scored under the factor that the other folds give.
    factors = torch.stack([variance_factor(z.masked_fill(folds == i, torch.nan), count) for i in range(FOLDS)], dim=1)
    variance = variance * factors.gather(1, folds.clamp_min(0)).T
    return Fit(gp, failures, HeldOut(rows, mean.gather(0, first), variance.gather(0, first), CROSS_VALIDATED))


def _cross_validated(search: _MapSearch, gp: GPPredictor, logs: Tensor, folds: Tensor, max_steps: int) -> Tensor:
    """(2, runs, outputs): each run's mean and variance under hyperparameters that were found again without its fold.

    With few runs for each hyperparameter, the search starts afresh. With more, a few steps from the whole fit
    give the same errors, and with very many its hyperparameters owe nothing to any one fold.
    """
    x, runs = gp.x, (folds >= 0).sum(dim=1)
    each = runs / _hyperparameters(gp)
    afresh = (runs <= AFRESH_RUNS[0]) | ((runs <= AFRESH_RUNS[1]) & (each <= 8))
    steps = torch.where(afresh, -1, torch.where(each <= 8, 5, torch.where(each <= 40, 2, 0)))
    moments = x.new_full((2, len(x), len(folds)), torch.nan)
    with progress("Cross-validating GPs", FOLDS) as update:
        for fold, count in product(range(FOLDS), steps.unique().tolist()):
            update(fold)
            held, rest = folds == fold, gp.y.masked_fill(folds == fold, torch.nan)
            outputs = ((steps == count) & held.any(dim=1) & search.has_enough_runs(x, rest)).nonzero()[:, 0]
            if not len(outputs):
                continue
            used, tested = ~rest[outputs].isnan().all(dim=0), held[outputs].any(dim=0).nonzero()
            known = x[used], rest[outputs][:, used]
            if count < 0:
                module = search.from_prior(*known, max_steps)
            else:
                module = search.from_fit(*known, count, logs[outputs], gp.amplitude[outputs])
            found = torch.stack(search.frozen(module, *known).in_chunks(x[tested[:, 0]]))
            moments[:, tested, outputs] = torch.where(held[outputs, tested], found, moments[:, tested, outputs])
    return moments


def _hyperparameters(gp: GPPredictor) -> Tensor:
    """For each output: a length scale for each input that varies, the amplitude and the nugget."""
    return gp.relevance.count_nonzero(dim=1) + 2


def _first_copies(x: Tensor, y: Tensor) -> Tensor:
    """(outputs, runs): the first run with the same inputs and the same value of that output."""
    inputs, values = x.cpu().numpy(), y.cpu().numpy()
    first = [first_with_same_inputs(np.column_stack([inputs, column])) for column in values.T]
    return torch.tensor(np.array(first), device=x.device)


def _average_repeats(x: Tensor, y: Tensor) -> Tensor:
    """With no nugget the mean cannot pass through two values at one point. Give their average to the first."""
    points, point = x.unique(dim=0, return_inverse=True)
    if len(points) == len(x):
        return y
    zeros = y.new_zeros(len(points), y.shape[1])
    average = zeros.index_add(0, point, y.nan_to_num()) / zeros.index_add(0, point, (~y.isnan()).to(y.dtype))
    position = torch.arange(len(x), device=x.device)
    first = position.new_zeros(len(points)).scatter_reduce(0, point, position, "amin", include_self=False)
    return torch.full_like(y, torch.nan).index_copy(0, first, average)


def deal_folds(x: Tensor, y: Tensor, groups: Tensor) -> Tensor:
    """Each run's fold for each output, from `y` of shape (outputs, runs). It is -1 where there is no value.

    Runs are dealt by their inputs' ranks among that output's own runs, and by its value where those tie.
    So neither units, nor the order of rows and columns, nor another output changes a fold.
    """
    inputs, values, labels = (tensor.cpu().numpy() for tensor in (x, y, groups))
    folds, known = np.full(values.shape, -1), ~np.isnan(values)
    for outputs in with_same_gaps(known.T):
        rows = np.flatnonzero(known[outputs[0]])
        ranks = (np.sort(column).searchsorted(column) for column in inputs[rows].T)
        key = sum((rank**3 * 7919 % 1_000_003 for rank in ranks), np.zeros_like(rows))
        together = labels[rows] if len(np.unique(labels[rows])) > 1 else rows  # One cell is divided row by row.
        for output in outputs:
            folds[output, rows] = assign_folds(together, FOLDS, order=np.lexsort([values[output, rows], key]))
    return torch.tensor(folds, device=y.device)


def variance_factor(z: Tensor, hyperparameters: Tensor) -> Tensor:
    """What each output's variance must be multiplied by, from its standardised held-out errors (outputs, runs).

    This is their mean square, with outliers drawn in (Huber's proposal 2). A few errors can all be small by
    chance, so it is at least Akaike's final prediction error for that many fitted hyperparameters.
    """
    squares = torch.where(z.isfinite(), z.square(), torch.nan)
    runs = (~squares.isnan()).sum(dim=1).clamp_min(1).to(z)
    factor = squares.nanmean(dim=1)
    for _ in range(20):
        factor = squares.clamp_max(OUTLYING**2 * factor[:, None]).nanmean(dim=1)
    fitted = torch.minimum(hyperparameters.to(z), runs / 2)
    return torch.fmax(factor * (1 + 2 / runs), (runs + fitted) / (runs - fitted))
