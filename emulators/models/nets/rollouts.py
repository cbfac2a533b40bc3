"""Training nets on rollouts of growing length, so that the errors that build up are the ones that they unlearn.

A rollout is followed as its departure from the true state, in units of each state's typical change. So float32
serves, whatever the size of the pools.
"""

from collections.abc import Callable, Iterator
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.core import distributed
from emulators.data.folds import spread_sample
from emulators.models.nets import NetSettings, Schedule
from emulators.models.nets.members import misfit
from emulators.models.nets.predictor import NetPredictor, variance_terms
from emulators.models.nets.training import (
    LEAST_ERROR,
    MOST_WATCHED,
    MemberRoles,
    NetModule,
    frozen,
    levelled,
    predicted,
    progress_files,
)
from emulators.models.training_table import TrainingTable, variance_factors

SINGLE_SHARE, FULL_SHARE = 0.3, 0.9
"""As shares of the optimiser's steps: when the rollouts start to grow, and when they reach their full length."""
FEWEST_ROLLOUTS = 16
"""In a batch."""
RATE = 0.4
"""Beside that of a net without state. A rollout's gradient is noisier, and its errors feed back."""
DRIFT_HUBER = 3.0
"""In mean absolute errors."""
PENALTY = 3.0
"""The steps of a run are far from independent, so they count for less than so many runs."""
TRIAL_MEMBERS = 4


class Sequences(NamedTuple):
    """How a problem's rows follow one another. Its outputs are changes and fluxes, and all is in its units."""

    rows: Tensor
    """(entries,): chains of rows, end to end."""
    first: Tensor
    last: Tensor
    """(entries,): the ends of each entry's chain."""
    unseen: Tensor
    tested: Tensor
    """(trials, rows): what each trial must not learn from, and what tests it."""
    state: list[int]
    """The outputs that are changes of state."""
    feedback: Tensor
    """(states, inputs): how an error in a state moves the next step's inputs."""
    room: Tensor
    """(2, rows, states): the least and greatest error that leaves the new state within its bounds."""
    closing: Callable[[Tensor], Tensor]
    """From the outputs' typical errors to a matrix (outputs + states, outputs), which takes the errors of a step and
    those of the state before it to the errors that are left once the budgets are closed."""
    horizon: int
    """The longest rollout to train on."""


class RolloutModule(NetModule):
    """The final members and the trials learn side by side, each from rollouts that it draws for itself."""

    def __init__(self, net: NetSettings, table: TrainingTable, sequences: Sequences, progress_file: Path | None):
        together, trials = min(TRIAL_MEMBERS, net.members), len(sequences.unseen)
        role = torch.tensor([trials] * net.members + [*range(trials)] * together, device=table.x.device)
        roles = MemberRoles(
            table.x.new_full(role.shape, PENALTY if net.penalty is None else net.penalty),
            role,
            torch.arange(len(role)).to(role),
        )
        super().__init__(net, table, roles, progress_file)
        self.sequences, self.mixed = sequences, bool(net.mixed_precision)
        self.rows = table.rows.argsort()[sequences.rows]
        # A row that several chains share is drawn no more often than any other.
        self.chances = (1 / self.rows.bincount().double())[self.rows].cumsum(dim=0)
        self.allowed = torch.cat([~sequences.unseen, sequences.unseen.new_ones(1, len(table.x))])[:, table.rows]
        # A state whose change is constant has no error.
        columns = table.outputs.tolist()
        self.varying = [i for i, output in enumerate(sequences.state) if output in columns]
        self.state = table.outputs.new_tensor([columns.index(sequences.state[i]) for i in self.varying])
        unit = table.y_scale[self.state]
        self.feedback = (sequences.feedback[self.varying][:, table.inputs] * unit[:, None] / table.x_scale).float()
        # An early rollout may run away. Beyond a few times the state's range, there is nothing more to learn from it.
        reach = 10 / self.feedback.abs().amax(dim=1).clamp_min(1e-9)
        self.room = (sequences.room[:, table.rows][..., self.varying] / unit).float().clamp(-reach, reach)

    def _planned(self, net: NetSettings) -> Schedule:
        usual = net.schedule(self.table.training_rows, distributed.size())
        return usual._replace(learning_rate=net.learning_rate or RATE * usual.learning_rate)

    def _batches(self) -> Iterator[tuple[Tensor, ...]]:
        return repeat(())

    def _length(self, share: float) -> int:
        growth = (share - SINGLE_SHARE) / (FULL_SHARE - SINGLE_SHARE)
        return round(self.sequences.horizon ** min(1, max(0, growth)))

    def _drawn(self, length: int) -> tuple[Tensor, Tensor]:
        """(length, members, rollouts): rows, and whether each counts. A rollout ends at a gap or a held-out row."""
        size = max(FEWEST_ROLLOUTS, self.schedule.batch_size // length)
        shape, own = (len(self.roles.pool), size), self.sequences
        draws = torch.rand(2, *shape, generator=self.random, device=self.rows.device, dtype=torch.float64)
        anchor = torch.searchsorted(self.chances, draws[0] * self.chances[-1]).clamp_max(len(self.rows) - 1)
        first, last = own.first[anchor], own.last[anchor]
        start = (anchor - (draws[1] * length).long()).minimum(last - length + 1).maximum(first)
        entries = start + torch.arange(length, device=start.device)[:, None, None]
        rows = self.rows[entries.minimum(last)]
        return rows, ((entries <= last) & self.allowed[self.roles.holds_out[:, None], rows]).float().cumprod(dim=0)

    def training_step(self, number: int) -> None:
        table, typical = self.table, self.errors[max(number - 1, 0)].mean(dim=0) + LEAST_ERROR
        kept = torch.cat([table.outputs, table.outputs.new_tensor(self.varying) + table.problem.y.shape[1]])
        sizes = table.problem.y.new_zeros(table.problem.y.shape[1]).index_copy(
            0, table.outputs, typical * table.y_scale
        )
        units = torch.cat([table.y_scale, table.y_scale[self.state]])
        closing = self.sequences.closing(sizes)[kept][:, table.outputs] * units[:, None] / table.y_scale
        self.closing = closing.float()[:, self.state].split([len(typical), len(self.state)])
        super().training_step(number)

    def _misfit(self, share: float, scale: Tensor, dropout: float, *_: Tensor) -> Tensor:
        """That of each step's change and fluxes, plus that of the state."""
        rows, counts = self._drawn(self._length(share))
        x, y, (low, high) = self.table.x[rows], self.table.y[rows], self.room[:, rows]
        known, y = ~y.isnan() * counts[..., None], y.nan_to_num()
        net, departure = self.members.function(dropout, self.random, self.mixed), x.new_zeros(low.shape[1:])
        feedback, of_step, of_state = (part.expand(len(departure), -1, -1) for part in (self.feedback, *self.closing))
        found = []
        for inputs, true, used, least, most in zip(x, y, known, low, high, strict=True):
            mean, log_variance = net(torch.baddbmm(inputs, departure, feedback))
            error = (mean - true) * used
            departure = torch.baddbmm(departure.bmm(of_state), error, of_step).clamp(least, most)
            found.append((error, log_variance, departure))
        error, log_variance, departure = (torch.stack(part, dim=1) for part in zip(*found, strict=True))
        known, counts = known.transpose(0, 1), counts.transpose(0, 1)[..., None]
        steps = error.flatten(1, 2) / scale, log_variance.flatten(1, 2), known.flatten(1, 2)
        loss = misfit(*steps, self.table.training_rows)
        return loss + _drift(departure, counts) if len(rows) > 1 and len(self.state) else loss

    def _held_out_errors(self) -> Tensor:
        """The errors of single steps in the rows that it learns from. They only weigh the outputs."""
        rows = self.rows.new_tensor(spread_sample(len(self.table.x), 1024))
        error = (self.average(self.table.x[rows])[0] - self.table.y[rows]).abs()
        used = self.allowed[:, rows][self.roles.holds_out, :, None]
        return torch.where(used, error, torch.nan).nanmean(dim=1).nan_to_num(0.8)

    def _improved(self, loss: Tensor) -> Tensor:
        """The task changes as the rollouts grow, so the latest weights are always the best."""
        return loss.isfinite()


def _drift(departure: Tensor, counts: Tensor) -> Tensor:
    """(members,), from (members, steps, rollouts, states). Each lead time counts by its relative error."""
    typical = (departure.detach().abs() * counts).sum(dim=(0, 2), keepdim=True) / counts.sum(
        dim=(0, 2), keepdim=True
    ).clamp_min(1)
    z = departure / (typical + LEAST_ERROR)
    huber = torch.nn.functional.huber_loss(z, torch.zeros_like(z), reduction="none", delta=DRIFT_HUBER)
    return (huber * counts).mean(dim=3).sum(dim=(1, 2)) / counts.sum(dim=(1, 2, 3)).clamp_min(1)


def train_on_rollouts(net: NetSettings, table: TrainingTable, sequences: Sequences) -> list[NetPredictor]:
    """The final predictor of single steps, and then each trial's."""
    path = progress_files(
        net, table, torch.tensor(sequences.horizon), sequences.rows, sequences.first, sequences.unseen
    )[0]
    module = RolloutModule(net, table, sequences, path)
    module.train_all("Training on rollouts")
    members, trials = levelled(module.best, table), len(sequences.unseen)
    teams = [(module.roles.holds_out == role).nonzero()[:, 0] for role in (trials, *range(trials))]
    errors, terms = [], []
    for team, tested in zip(teams[1:], sequences.tested[:, table.rows], strict=True):
        rows = tested.nonzero()[:, 0]
        rows = rows[rows.new_tensor(spread_sample(len(rows), MOST_WATCHED // trials))]
        mean, log_variance = (moment[team] for moment in predicted(members, table.x[rows]))
        errors.append(mean.mean(dim=0) - table.y[rows])
        terms.append(torch.stack(variance_terms(mean, log_variance)))
    whole = frozen(members, table, variance_factors(torch.cat(errors), torch.cat(terms, dim=1)))
    if path:
        path.unlink(missing_ok=True)
    return [whole.of_members(team) for team in teams]
