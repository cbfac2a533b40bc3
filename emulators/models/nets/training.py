"""Training nets under Lightning: cross-validated trials, early stopping, resuming, the variance and freezing."""

import copy
import hashlib
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import lightning
import torch
from torch import Tensor

from emulators.core import distributed
from emulators.core.files import atomic
from emulators.core.progress import progress
from emulators.errors import CheckpointError, EmulatorError
from emulators.models.base import Fit
from emulators.models.nets import FEWEST_ROWS, NetSettings, Schedule
from emulators.models.nets.members import NetStack, misfit
from emulators.models.nets.predictor import NetPredictor, variance_terms
from emulators.models.nets.soap import Soap
from emulators.models.trainer import run_trainer
from emulators.models.training_table import TrainingTable, variance_factors

SAVE_SECONDS = 2.0
MOST_WATCHED = 20_000
"""Held-out rows that are predicted after each round."""
DROPOUT_ENDS = 0.8
"""As a share of the steps. A net that has only ever seen dropout is biased by some percent once that is off."""
LEAST_ERROR = 0.003
"""As a share of an output's spread. An output that is already this good gains no more weight."""

PENALTIES = (0.35, 1.0, 2.8)
"""The strengths that a small table tries."""
NO_FOLD = -2


@dataclass(frozen=True)
class MemberRoles:
    """What sets the members apart. Each tensor has one entry for each."""

    penalty: Tensor
    holds_out: Tensor
    """The fold that it must not learn from."""
    pool: Tensor
    """A number from 0. Members that share one pool their held-out errors, and stop at the same round."""
    errors: Tensor | None = None
    """(rounds, members, outputs). For members that hold nothing out: the errors that others had in their place."""


class NetModule(lightning.LightningModule):
    """One training step is a whole round, since Lightning's work for a step takes as long as a small net's."""

    errors: Tensor
    best_loss: Tensor
    best_round: Tensor
    done: Tensor

    def __init__(self, net: NetSettings, table: TrainingTable, roles: MemberRoles, progress_file: Path | None):
        super().__init__()
        self.automatic_optimization = False
        self.table, self.roles, self.progress_file = table, roles, progress_file
        self.schedule = self._planned(net)
        self.random = torch.Generator(table.x.device).manual_seed(table.problem.seed)
        size, outputs = len(roles.pool), table.y.shape[1]
        self.members = NetStack(net, size, table.x, outputs, self.random)
        self.average, self.best = (copy.deepcopy(self.members).requires_grad_(False) for _ in range(2))
        self.mixed = (table.x.is_cuda and not table.small) if net.mixed_precision is None else net.mixed_precision
        self.register_buffer("errors", table.x.new_full((self.schedule.rounds, size, outputs), 0.8))
        self.register_buffer("best_loss", table.x.new_full((size,), torch.inf))
        self.register_buffer("best_round", roles.pool.new_zeros(size))
        self.register_buffer("done", roles.pool.new_zeros(()))
        others = [*self.members.biases, self.members.own_warp, self.members.shared_warp]
        # On a small table the rotations are much of the work, and the second side lowers no error.
        self.soap = Soap(self.members.weights, refresh=40, one_sided=table.small)
        self.adam = torch.optim.Adam(others, betas=(0.9, 0.99), fused=True)
        self.on_round: Callable[[int], None] = lambda _: None

    def _planned(self, net: NetSettings) -> Schedule:
        table = self.table
        schedule = net.schedule(table.training_rows, distributed.size())
        if not table.refits or self.roles.errors is not None:
            return schedule
        # Trials are many, and half the steps rank them as well.
        size = schedule.batch_size
        size = size if table.small else max(min(size, FEWEST_ROWS), size // table.folds)
        return schedule._replace(steps=math.ceil(schedule.steps / 2), batch_size=size)

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.soap, self.adam]

    def train_all(self, description: str) -> None:
        """Take the rounds that are left. `best` then holds each member's weights from its best round."""
        self._resume()
        first, device = int(self.done), self.table.x.device
        if first == self.schedule.rounds or self._stalled():
            return
        # The ranks draw the same batches, and take them in turn.
        self.batches = islice(
            self._batches(),
            first * self.schedule.steps * distributed.size() + distributed.rank(),
            None,
            distributed.size(),
        )
        self.saved = time.monotonic()
        with progress(description, self.schedule.rounds) as self.on_round:
            rounds = range(first, self.schedule.rounds)
            run_trainer(self, rounds, device, self.table.problem.log_dir, precision="32-true", shared=True)
        # Lightning leaves it on the CPU. Unlike devices may have rounded their steps differently.
        self.best.load_state_dict(distributed.from_first(self.best.state_dict))
        self.to(device)

    def training_step(self, number: int) -> None:
        self.on_round(number)
        self.random.manual_seed(self.table.problem.seed + number + 1 + distributed.rank() * self.schedule.rounds)
        steps, scale = self.schedule.steps, self.errors[max(number - 1, 0), :, None] + LEAST_ERROR
        weights, averages = ([weight.data for weight in net.parameters()] for net in (self.members, self.average))
        for step in range(number * steps, (number + 1) * steps):
            self._descend(step, scale, *next(self.batches))
            # An average over recent steps has little of their noise, so it is what is judged.
            torch._foreach_lerp_(averages, weights, min(1.0, 5 / steps))
        self._judge(number)
        self.trainer.should_stop = self._stalled()

    def on_train_batch_end(self, *_: object) -> None:
        last = self.trainer.should_stop or int(self.done) == self.schedule.rounds
        due = time.monotonic() - self.saved > SAVE_SECONDS
        path = self.progress_file
        if distributed.from_first(lambda: path is not None and (due or (last and path.exists()))):
            # Every rank must make the call. Only the first has a file, and Lightning lets only that one write.
            with atomic(path) if path else nullcontext(os.devnull) as scratch:
                self.trainer.save_checkpoint(scratch, weights_only=False)
            self.saved = time.monotonic()

    def _descend(self, step: int, scale: Tensor, *batch: Tensor) -> None:
        share = step / (self.schedule.rounds * self.schedule.steps)
        dropout = self.members.net.dropout * min(1, max(0, (DROPOUT_ENDS - share) / 0.3))
        # The penalty comes in slowly. At full strength it would switch units off before they had found a use.
        ramp = min(1, 0.05 + 2 * share)
        loss = self._misfit(share, scale, dropout, *batch) / ramp
        self.manual_backward(loss.sum())
        self.members.penalise(self.roles.penalty[:, None, None] / self.table.training_rows)
        for optimiser in (self.soap, self.adam):
            optimiser.param_groups[0]["lr"] = self.schedule.rate(step)
            optimiser.step()
            optimiser.zero_grad()

    def _misfit(self, share: float, scale: Tensor, dropout: float, *batch: Tensor) -> Tensor:
        """(members,), once this `share` of the steps is taken."""
        x, y, fold = batch
        mean, log_variance = self.members(x, dropout, self.random, self.mixed)
        used = ((fold != self.roles.holds_out[:, None])[..., None] & ~y.isnan()).float()
        return misfit((mean - y.nan_to_num()) / scale, log_variance, used, self.table.training_rows)

    def _improved(self, loss: Tensor) -> Tensor:
        return loss < self.best_loss

    @torch.no_grad()
    def _judge(self, number: int) -> None:
        """Record the held-out errors, and keep the weights of the members that have done their best so far."""
        given = self.roles.errors
        # One rank judges for all, so that they stop at the same round.
        self.errors[number] = distributed.from_first(
            lambda: (self._held_out_errors() if given is None else given[number]).cpu()
        )
        loss = (self.errors[number] + 1e-6).log().mean(dim=1)
        better = self._improved(loss)
        self.best_loss = torch.where(better, loss, self.best_loss)
        self.best_round.masked_fill_(better, number)
        for best, latest in zip(self.best.parameters(), self.average.parameters(), strict=True):
            best.copy_(torch.where(better[:, None, None], latest, best))
        self.done += 1
        if self.logger:
            self.log("held_out_error", loss.min().exp(), batch_size=1)

    def _held_out_errors(self) -> Tensor:
        """(members, outputs): the mean absolute error of each member's pool."""
        table = self.table
        # What a net gets wrong in a few unseen cells says nothing of how well it has learned the others.
        in_own_cells = table.watched is not None
        x, y, fold = (part[table.watched] for part in (table.x, table.y, table.fold)) if in_own_cells else table.tests
        watched = torch.arange(len(x), device=x.device)[:: math.ceil(len(x) / MOST_WATCHED)]
        sums = self.errors.new_zeros(2, *self.errors.shape[1:])
        for rows in watched.split(1024):
            error = (self.average(x[rows])[0] - y[rows]).abs()
            held = ((fold[rows] == self.roles.holds_out[:, None]) != in_own_cells)[..., None] & ~y[rows].isnan()
            sums += torch.stack([torch.where(held, error, 0).sum(dim=1), held.sum(dim=1)])
        total, number = torch.zeros_like(sums).index_add_(1, self.roles.pool, sums)[:, self.roles.pool]
        return torch.where(number > 0, total / number, 0.8)

    def _stalled(self) -> bool:
        net, done = self.members.net, int(self.done)
        settled = not net.dropout or done > DROPOUT_ENDS * self.schedule.rounds + 1
        return settled and done - int(self.best_round.max()) > net.patience

    def _batches(self) -> Iterator[tuple[Tensor, ...]]:
        random = torch.Generator(self.table.x.device).manual_seed(self.table.problem.seed)
        for number in count(self.table.problem.seed):
            for chunk in self.table.chunks(number, watched=self.roles.errors is not None):
                if rows := len(chunk[0]):
                    order = torch.randperm(rows, generator=random, device=random.device)
                    parts = max(1, round(rows / self.schedule.batch_size))
                    yield from zip(*(part.index_select(0, order).tensor_split(parts) for part in chunk), strict=True)

    def _resume(self) -> None:
        path = self.progress_file

        def read() -> Any:
            return torch.load(path, map_location="cpu", weights_only=True) if path and path.exists() else None

        try:
            if (saved := distributed.from_first(read)) is None:
                return
            self.load_state_dict(saved["state_dict"])
            for optimiser, state in zip(self.configure_optimizers(), saved["optimizer_states"], strict=True):
                optimiser.load_state_dict(state)
        except (OSError, RuntimeError, KeyError, ValueError, EOFError, UnpicklingError) as error:
            raise CheckpointError(f"Cannot resume from {path}. Delete it to start again.") from error


def train(net: NetSettings, table: TrainingTable) -> Fit:
    files = progress_files(net, table)
    members, mean, terms = (_cross_validated if table.refits else _held_back)(net, table, files)
    factors = variance_factors(mean - table.tests[1], terms)
    predictor = frozen(members, table, factors * _gain_from_all_rows(members, table, mean))
    for path in filter(None, files):
        path.unlink(missing_ok=True)
    sets = "the stopping and the variance" if table.watched is None else "the variance"
    return Fit(predictor, table.failures, table.held_out(mean, (factors[:, None] * terms).sum(dim=0), sets))


def _penalty(net: NetSettings) -> float:
    return 1.0 if net.penalty is None else net.penalty


def _held_back(net: NetSettings, table: TrainingTable, files: list[Path | None]) -> tuple[NetStack, Tensor, Tensor]:
    """Every member learns from the same rows, and stops by its error on the rest."""
    pool = torch.arange(net.members, device=table.x.device)
    penalty = table.x.new_full((net.members,), _penalty(net))
    module = NetModule(net, table, MemberRoles(penalty, torch.zeros_like(pool), pool), files[0])
    module.train_all("Training")
    mean, log_variance = predicted(levelled(module.best, table), table.tests[0])
    return module.best, mean.mean(dim=0), torch.stack(variance_terms(mean, log_variance))


def _cross_validated(
    net: NetSettings, table: TrainingTable, files: list[Path | None]
) -> tuple[NetStack, Tensor, Tensor]:
    """Trial nets leave out each fold under each penalty. The final ones learn from all rows, as the best trials did.

    An ensemble takes two neighbouring penalties, so that its trials show how disagreement goes with error.
    A large table tries only one.
    """
    together = min(2, net.members)
    penalties = table.x.new_tensor(PENALTIES if net.penalty is None and table.small else [_penalty(net)] * together)
    folds = torch.arange(table.folds, device=table.x.device)
    pool, holds_out = torch.cartesian_prod(torch.arange(len(penalties), device=folds.device), folds).T
    trial = NetModule(net, table, MemberRoles(penalties[pool], holds_out, pool), files[0])
    trial.train_all("Cross-validating")

    x, y, fold = table.tests
    rows = torch.arange(len(x), device=x.device)
    # (choices, members together, rows, outputs), each row from the nets that left it out.
    mean, log_variance = (
        moment.unflatten(0, (-1, table.folds))[:, fold, rows].unfold(0, together, 1).movedim(-1, 1)
        for moment in predicted(levelled(trial.best, table), x)
    )
    errors = (mean.mean(dim=1) - y).abs().nan_to_num()
    by_fold = errors.new_zeros(len(errors), table.folds, y.shape[1]).index_add_(1, fold, errors)
    total = by_fold.sum(dim=1, keepdim=True) + 1e-9
    choice = total[:, 0].log().mean(dim=1).argmin()
    # A fold is scored under the penalty that the other folds choose.
    nested = (total - by_fold).clamp_min(1e-9).log().mean(dim=2).argmin(dim=0)[fold]
    mean, log_variance = (moment[nested, :, rows].transpose(0, 1) for moment in (mean, log_variance))

    pool = torch.arange(net.members, device=x.device) % together
    errors = trial.errors[:, (choice + pool) * table.folds]
    errors[int(trial.done) :] = torch.inf
    final = NetModule(
        net, table, MemberRoles(penalties[choice + pool], torch.full_like(pool, NO_FOLD), pool, errors), files[1]
    )
    final.train_all("Training")
    return levelled(final.best, table), mean.mean(dim=0), torch.stack(variance_terms(mean, log_variance))


def _gain_from_all_rows(members: NetStack, table: TrainingTable, held_out: Tensor) -> Tensor | float:
    """The final nets have a fold more to learn from than the trials, so their variance is up to a fifth less.

    Noise does not shrink. Its share is taken to be what the nets leave unexplained in their own rows. And the learning
    curve starts flat: an error variance of 1 / (1 + rows / k) falls in proportion to the share that is explained.
    Nor is anything taken off where cells are few, as errors in new cells are then too uncertain.
    """
    if not table.small or table.watched is not None:
        return 1.0
    own, unseen = ((y - table.y).abs().nanmean(dim=0) for y in (predicted(members, table.x)[0].mean(0), held_out))
    spread = (table.y - table.y.nanmean(dim=0)).square().nanmean(dim=0)
    unexplained = ((held_out - table.y).square().nanmean(dim=0) / spread).nan_to_num(1).clamp_max(1)
    return 1 - (1 - (own / unseen).nan_to_num(1).clamp_max(1) ** 2) * (1 - unexplained) / table.folds


def predicted(members: NetStack, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [torch.cat(parts, dim=1).double() for parts in zip(*map(members, x.split(1024)), strict=True)]


def levelled(members: NetStack, table: TrainingTable) -> NetStack:
    """Make each log variance 0 on average, so that all members' are alike. Training leaves that level free."""
    log_variance = predicted(members, table.x[:: 1 + len(table.x) // 10_000])[1]
    members.biases[-1][..., table.y.shape[1] :] -= log_variance.mean(dim=1, keepdim=True)
    return members


def frozen(members: NetStack, table: TrainingTable, factors: Tensor) -> NetPredictor:
    """Fold the table's scaling and order into the weights."""
    members = members.double()
    weights, biases = ([layer.data for layer in layers] for layers in (members.weights, members.biases))
    for parts, centre in ((weights, 0), (biases, table.y_centre)):
        mean, log_variance = parts[-1].chunk(2, dim=2)
        parts[-1] = torch.cat([table.placed(mean * table.y_scale + centre), table.placed(log_variance)], dim=2)
    # The members' disagreement, the third term, is now in the problem's units already.
    factors = torch.cat([factors[:2] * table.y_scale**2, factors[2:]])

    def by_input(values: Tensor) -> Tensor:
        return values.new_zeros(*values.shape[:-1], table.problem.x.shape[1]).index_copy(-1, table.inputs, values)

    weights[0] = by_input(weights[0].mT).mT
    state = {
        "middle": by_input(table.x_centre + members.middle * table.x_scale),
        "gain": by_input(1 / (members.reach * table.x_scale)),
        "slope": by_input(members.reach),
        "curve": by_input(members.curve()),
        "factors": table.placed(factors),
        **{f"weight{i}": weight for i, weight in enumerate(weights)},
        **{f"bias{i}": bias for i, bias in enumerate(biases)},
    }
    return NetPredictor(members.net.activation, state)


def progress_files(net: NetSettings, table: TrainingTable, *more: Tensor) -> list[Path | None]:
    """Named by the settings and the rows, so that only the same fit resumes from them."""
    if (folder := table.problem.resume_dir) is None:
        return [None, None]
    if folder.exists() and not folder.is_dir():
        raise EmulatorError(f"A net keeps its progress in a folder, and {folder} is a file.")
    digest = hashlib.sha256(repr((net, table.problem.seed, table.training_rows, table.x.device.type)).encode())
    for values in (table.x, table.y, table.fold, *table.tests, *more):
        digest.update(values.contiguous().cpu().numpy().data)
    return [folder / f"{digest.hexdigest()[:16]}-{stage}.ckpt" for stage in (1, 2)]
