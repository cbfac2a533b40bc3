"""Fitting the batched GP under Lightning, and freezing it."""

from collections.abc import Callable
from pathlib import Path

import lightning
import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.errors import counted, warn
from emulators.models.base import Fit, Predictor
from emulators.models.gp.algebra import trend_basis, trend_size
from emulators.models.gp.model import BatchedGP
from emulators.models.gp.newton import TOLERANCE, Newton
from emulators.models.gp.predictor import GPPredictor
from emulators.models.trainer import run_trainer
from emulators.progress import progress

MANY_RUNS, THINNING = 1000, 3
"""An output with more runs starts from a fit to a third of them, whose steps cost a 27th as much."""
LEAST_GAIN = 2e-4
"""It also stops when a step promises less log probability than this for each run: about that share of its error."""
FEW_RUNS = 300
NOISY = (0.001, 0.15)
"""A fit can mistake fine structure for noise. So an output gets a second start, from short length
scales, if its nugget takes more than this share of its variance: with few runs, and with many."""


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


def train(x: Tensor, y: Tensor, kernel: str, trend: str, fit_nugget: bool, max_steps: int, log_dir: Path | None) -> Fit:
    """Fit `y` of shape (runs, outputs), and freeze the outputs that succeed."""
    y = (y if fit_nugget else _average_repeats(x, y)).T
    present = ~y.isnan()
    available, needed = present.sum(dim=1), trend_size(trend_basis(x, present, trend)) + 2
    enough = 3 if trend == "constant" else x.shape[1] + 3
    failures = {
        i: f"a {trend} trend needs at least {enough} distinct runs, and it has {available[i]}"
        for i in (available < needed).nonzero()[:, 0].tolist()
    }
    tried = (available >= needed).nonzero()[:, 0]
    if not len(tried):
        return Fit(Predictor(), failures)

    def descend(x: Tensor, y: Tensor, on_step: Callable[[int], None], log_dir: Path | None) -> GPModule:
        model = BatchedGP(x, y, kernel, trend, fit_nugget)
        start = model.start(shorter=3, nugget=0.02)
        for output, count in enumerate((~y.isnan()).sum(dim=1).tolist()):
            if count > max(MANY_RUNS, 2 * THINNING * enough):
                # Chosen by value, and among equals by their inputs, so that order plays no part. Gaps sort last.
                order = x.sum(dim=1).argsort()
                rows = order[y[output, order].argsort(stable=True)[1:count:THINNING]]
                start[output] = descend(x[rows], y[output, None, rows], lambda _: None, None).best[0]
        module = GPModule(model, start, on_step)
        run_trainer(module, range(max_steps), x.device, log_dir)
        return module

    with progress("Fitting GPs", len(tried)) as on_step:
        module = descend(x, y[tried], on_step, log_dir)
    if unfinished := int(module.newton.active.sum()):
        warn(f"{counted(unfinished, 'output')} had not converged after {max_steps} steps. Raise max_steps.")
    fitted = module.loss.isfinite()
    failures |= dict.fromkeys(tried[~fitted].tolist(), "its covariance cannot be factorised; fit a nugget")
    if not fitted.any():
        return Fit(Predictor(), failures)
    model = module.model.to(x.device)  # Lightning leaves it on the CPU.
    relevance, nugget = model.relevance.detach()[fitted], model.nugget.detach()[fitted] + model.floor
    return Fit(GPPredictor(kernel, trend, x, y[tried][fitted], relevance, nugget, module.amplitude[fitted]), failures)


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
