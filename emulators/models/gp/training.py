"""Fitting the batched GP under Lightning, cross-validating it, and freezing it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import lightning
import torch
from torch import Tensor

from emulators.core.devices import tile_size
from emulators.core.progress import progress
from emulators.errors import counted, warn
from emulators.models.base import LEAVE_ONE_OUT, Fit, HeldOut, Predictor, Problem
from emulators.models.gp.algebra import trend_basis, trend_size
from emulators.models.gp.folds import deal_folds, variance_factor
from emulators.models.gp.model import BatchedGP
from emulators.models.gp.newton import TOLERANCE, Newton
from emulators.models.gp.predictor import GPPredictor
from emulators.models.table import FOLDS
from emulators.models.trainer import run_trainer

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


class GPModule(lightning.LightningModule):
    """One training step is one Newton step for every output that has not yet converged."""

    def __init__(self, model: BatchedGP, start: Tensor, on_step: Callable[[int], None]):
        super().__init__()
        self.automatic_optimization = False
        self.model = model
        self.on_step = on_step
        self.prior_mean, self.prior_sd = model.log_priors()
        y = model.train_targets
        self.varies = y.nan_to_num().ne(0).any(dim=1)
        runs = (~y.isnan()).sum(dim=1)
        self.noisy = torch.where(runs <= FEW_RUNS, *NOISY)
        tolerance = torch.where(runs > MANY_RUNS, LEAST_GAIN * runs, TOLERANCE)
        self.newton = Newton(start, self.varies.clone(), tolerance)
        self.restarted = torch.zeros_like(self.varies)
        self.best = self.newton.best.clone()
        self.loss = torch.where(self.varies, self.newton.loss, 0)
        self.amplitude = torch.zeros_like(self.loss)

    def configure_optimizers(self) -> None:
        """None of torch's: they share one step length and one stopping rule among all outputs."""

    @torch.no_grad()
    def training_step(self, step: int) -> None:
        newton, model = self.newton, self.model
        rows = newton.active.nonzero()[:, 0]
        self.on_step(len(self.varies) - len(rows))
        if not len(rows):
            self.trainer.should_stop = True
            return
        model.set_logs(newton.trial.clone())
        runs = model.train_targets.shape[1]
        loss, gradient, curvature, amplitude = model.evaluate(rows.split(tile_size(rows.device, 8 * runs**2)))
        trial, sd = newton.trial[rows], self.prior_sd[rows]
        offset = (trial - self.prior_mean[rows]) / sd
        loss = loss + offset.square().sum(dim=1) / 2
        newton.update(rows, loss, gradient + offset / sd, curvature + torch.diag_embed(sd**-2))

        record = loss < self.loss[rows]
        self.best[rows] = torch.where(record[:, None], trial, self.best[rows])
        self.amplitude[rows] = torch.where(record, amplitude, self.amplitude[rows])
        self.loss[rows] = torch.where(record, loss, self.loss[rows])

        model.set_logs(self.best.clone())
        doubtful = (model.nugget * self.amplitude > self.noisy) | self.loss.isinf()
        again = self.varies & doubtful & ~newton.active & ~self.restarted
        newton.restart(again, model.start(shorter=10, nugget=0.002))
        self.restarted |= again
        if self.logger:
            self.log_dict(
                {"loss": self.loss.nan_to_num(posinf=0).sum(), "active_outputs": float(len(rows))}, batch_size=1
            )


@dataclass(frozen=True)
class _Descent:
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
                start[output] = self.from_prior(x[rows], y[output, None, rows], steps).best[0]
        module = GPModule(model, start, on_step)
        run_trainer(module, range(steps), x.device, log_dir)
        return module.to(x.device)  # Lightning leaves it on the CPU.

    def from_fit(self, x: Tensor, y: Tensor, steps: int, start: Tensor, amplitude: Tensor) -> GPModule:
        """A few steps away from a fit to more runs. The last step is taken on trust."""
        module = GPModule(BatchedGP(x, y, self.kernel, self.trend, self.fit_nugget), start.clone(), lambda _: None)
        module.restarted[:], module.amplitude = True, amplitude.clone()
        if steps:
            run_trainer(module, range(steps), x.device, None)
        module.to(x.device).model.set_logs(module.newton.trial)
        return module

    def frozen(self, module: GPModule, x: Tensor, y: Tensor, outputs: Tensor | slice = slice(None)) -> GPPredictor:
        model = module.model
        state = (y, model.relevance.detach(), model.nugget.detach() + model.floor, module.amplitude)
        return GPPredictor(self.kernel, self.trend, x, *(one[outputs] for one in state))


def train(problem: Problem, kernel: str, trend: str, fit_nugget: bool, max_steps: int) -> Fit:
    """Fit every output, cross-validate, and freeze the outputs that succeed."""
    x, descent = problem.x, _Descent(kernel, trend, fit_nugget)
    y = (problem.y if fit_nugget else _average_repeats(x, problem.y)).T
    enough, available = descent.has_enough_runs(x, y), (~y.isnan()).sum(dim=1)
    failures = {
        i: f"a {trend} trend needs at least {descent.fewest_runs(x)} distinct runs, and it has {available[i]}"
        for i in (~enough).nonzero()[:, 0].tolist()
    }
    tried = enough.nonzero()[:, 0]
    if not len(tried):
        return Fit(Predictor(), failures)
    with progress("Fitting GPs", len(tried)) as on_step:
        module = descent.from_prior(x, y[tried], max_steps, on_step, problem.log_dir)
    if unfinished := int(module.newton.active.sum()):
        warn(f"{counted(unfinished, 'output')} had not converged after {max_steps} steps. Raise max_steps.")
    fitted = module.loss.isfinite()
    failures |= dict.fromkeys(tried[~fitted].tolist(), "its covariance cannot be factorised; fit a nugget")
    if not fitted.any():
        return Fit(Predictor(), failures)
    gp, rows = descent.frozen(module, x, y[tried], fitted), torch.arange(len(x), device=x.device)
    mean, variance = gp.leave_one_out()
    if not problem.refit:
        return Fit(gp, failures, HeldOut(rows, mean, variance, LEAVE_ONE_OUT))
    folds = deal_folds(x, gp.y, problem.groups)
    refitted = _cross_validated(descent, gp, module.best[fitted], folds, max_steps)
    mean, variance = torch.where(refitted.isfinite().all(dim=0), refitted, torch.stack([mean, variance]))
    z, count = (gp.y - mean.T) / variance.T.sqrt(), _hyperparameters(gp)
    gp.amplitude *= variance_factor(z, count)
    # A fold is scored under the factor that the other folds give.
    factors = torch.stack([variance_factor(z.masked_fill(folds == i, torch.nan), count) for i in range(FOLDS)], dim=1)
    return Fit(gp, failures, HeldOut(rows, mean, variance * factors.gather(1, folds.clamp_min(0)).T, CROSS_VALIDATED))


def _cross_validated(descent: _Descent, gp: GPPredictor, logs: Tensor, folds: Tensor, max_steps: int) -> Tensor:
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
            outputs = ((steps == count) & held.any(dim=1) & descent.has_enough_runs(x, rest)).nonzero()[:, 0]
            if not len(outputs):
                continue
            used, tested = ~rest[outputs].isnan().all(dim=0), held[outputs].any(dim=0).nonzero()
            known = x[used], rest[outputs][:, used]
            if count < 0:
                module = descent.from_prior(*known, max_steps)
            else:
                module = descent.from_fit(*known, count, logs[outputs], gp.amplitude[outputs])
            found = torch.stack(descent.frozen(module, *known).in_chunks(x[tested[:, 0]]))
            moments[:, tested, outputs] = torch.where(held[outputs, tested], found, moments[:, tested, outputs])
    return moments


def _hyperparameters(gp: GPPredictor) -> Tensor:
    """For each output: a length scale for each input that varies, the amplitude and the nugget."""
    return gp.relevance.count_nonzero(dim=1) + 2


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
