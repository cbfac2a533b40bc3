"""From a table to frozen nets: trials on held-out rows, the final members, and their variance."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor

from emulators.errors import EmulatorError
from emulators.models.base import Fit
from emulators.models.nets.layers import variance_terms
from emulators.models.nets.members import Members
from emulators.models.nets.module import NetModule, Team
from emulators.models.nets.predictor import NetPredictor
from emulators.models.nets.settings import Net
from emulators.models.table import TrainingTable, variance_factors

PENALTIES = (0.35, 1.0, 2.8)
"""The strengths that a small table tries."""
NO_FOLD = -2


def train(net: Net, table: TrainingTable) -> Fit:
    files = _progress_files(net, table)
    members, mean, terms = (_cross_validated if table.small else _held_back)(net, table, files)
    factors = variance_factors(mean - table.tests[1], terms)
    predictor = _frozen(members, table, factors * _gain_from_all_rows(members, table, mean))
    for path in filter(None, files):
        path.unlink(missing_ok=True)
    return Fit(predictor, table.failures, table.held_out(mean, (factors[:, None] * terms).sum(dim=0)))


def _held_back(net: Net, table: TrainingTable, files: list[Path | None]) -> tuple[Members, Tensor, Tensor]:
    """Every member learns from the same rows, and stops by its error on the rest."""
    squad = torch.arange(net.members, device=table.x.device)
    penalty = table.x.new_full((net.members,), 1.0 if net.penalty is None else net.penalty)
    module = NetModule(net, table, Team(penalty, torch.zeros_like(squad), squad), files[0])
    module.train_all("Training")
    mean, log_variance = _predicted(_levelled(module.best, table), table.tests[0])
    return module.best, mean.mean(dim=0), torch.stack(variance_terms(mean, log_variance))


def _cross_validated(net: Net, table: TrainingTable, files: list[Path | None]) -> tuple[Members, Tensor, Tensor]:
    """Trial nets leave out each fold under each penalty. The final ones learn from all rows, as the best trials did.

    An ensemble takes two neighbouring penalties, so that its trials show how disagreement goes with error.
    """
    together = min(2, net.members)
    penalties = table.x.new_tensor(PENALTIES if net.penalty is None else [net.penalty] * together)
    folds = torch.arange(table.folds, device=table.x.device)
    squad, holds_out = torch.cartesian_prod(torch.arange(len(penalties), device=folds.device), folds).T
    trial = NetModule(net, table, Team(penalties[squad], holds_out, squad), files[0])
    trial.train_all("Cross-validating")

    x, y, fold = table.tests
    rows = torch.arange(len(x), device=x.device)
    # (choices, members together, rows, outputs), each row from the nets that left it out.
    mean, log_variance = (
        one.unflatten(0, (-1, table.folds))[:, fold, rows].unfold(0, together, 1).movedim(-1, 1)
        for one in _predicted(_levelled(trial.best, table), x)
    )
    errors = (mean.mean(dim=1) - y).abs().nan_to_num()
    by_fold = errors.new_zeros(len(errors), table.folds, y.shape[1]).index_add_(1, fold, errors)
    total = by_fold.sum(dim=1, keepdim=True) + 1e-9
    choice = total[:, 0].log().mean(dim=1).argmin()
    # A fold is scored under the penalty that the other folds choose.
    nested = (total - by_fold).clamp_min(1e-9).log().mean(dim=2).argmin(dim=0)[fold]
    mean, log_variance = (one[nested, :, rows].transpose(0, 1) for one in (mean, log_variance))

    squad = torch.arange(net.members, device=x.device) % together
    errors = trial.errors[:, (choice + squad) * table.folds]
    errors[int(trial.done) :] = torch.inf
    final = NetModule(
        net, table, Team(penalties[choice + squad], torch.full_like(squad, NO_FOLD), squad, errors), files[1]
    )
    final.train_all("Training")
    return _levelled(final.best, table), mean.mean(dim=0), torch.stack(variance_terms(mean, log_variance))


def _gain_from_all_rows(members: Members, table: TrainingTable, held_out: Tensor) -> Tensor | float:
    """The final nets have a fold more to learn from than the trials, so their variance is up to a fifth less.

    Noise does not shrink. Its share is taken to be what the nets leave unexplained in their own rows. And the learning
    curve starts flat: an error variance of 1 / (1 + rows / k) falls in proportion to the share that is explained.
    """
    if not table.small:
        return 1.0
    own, unseen = ((one - table.y).abs().nanmean(dim=0) for one in (_predicted(members, table.x)[0].mean(0), held_out))
    spread = (table.y - table.y.nanmean(dim=0)).square().nanmean(dim=0)
    unexplained = ((held_out - table.y).square().nanmean(dim=0) / spread).nan_to_num(1).clamp_max(1)
    return 1 - (1 - (own / unseen).nan_to_num(1).clamp_max(1) ** 2) * (1 - unexplained) / table.folds


def _predicted(members: Members, x: Tensor) -> list[Tensor]:
    with torch.no_grad():
        return [torch.cat(parts, dim=1).double() for parts in zip(*map(members, x.split(1024)), strict=True)]


def _levelled(members: Members, table: TrainingTable) -> Members:
    """Make each log variance 0 on average, so that all members' are alike. Training leaves that level free."""
    log_variance = _predicted(members, table.x[:: 1 + len(table.x) // 10_000])[1]
    members.biases[-1][..., table.y.shape[1] :] -= log_variance.mean(dim=1, keepdim=True)
    return members


def _frozen(members: Members, table: TrainingTable, factors: Tensor) -> NetPredictor:
    """Fold the table's scaling and order into the weights."""
    members = members.double()
    weights, biases = [one.data for one in members.weights], [one.data for one in members.biases]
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


def _progress_files(net: Net, table: TrainingTable) -> list[Path | None]:
    """Named by the settings and the rows, so that only the same fit resumes from them."""
    if (folder := table.problem.resume_dir) is None:
        return [None, None]
    if folder.exists() and not folder.is_dir():
        raise EmulatorError(f"A net keeps its progress in a folder, and {folder} is a file.")
    digest = hashlib.sha256(repr((net, table.problem.seed, table.training_rows, table.x.device.type)).encode())
    for values in (table.x, table.y, table.fold, *table.tests):
        digest.update(values.contiguous().cpu().numpy().data)
    return [folder / f"{digest.hexdigest()[:16]}-{stage}.ckpt" for stage in (1, 2)]
