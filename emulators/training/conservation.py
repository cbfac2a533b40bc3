"""Making a fitted emulator close its budgets: held-out errors set each output's share of a correction, and its sd."""

from collections.abc import Sequence

import torch
from torch import Tensor

from emulators.data.budgets import Budget
from emulators.data.ensemble import Ensemble
from emulators.emulator import Emulator
from emulators.errors import listing, warn
from emulators.models.base import HeldOut
from emulators.models.budgets import Projection, filled


@torch.no_grad()
def conserving(
    emulator: Emulator, budgets: Sequence[Budget], held_out: HeldOut | None, validation: Ensemble | None
) -> tuple[Emulator, HeldOut | None]:
    """The emulator and its held-out predictions, both projected. Without those, the `validation` rows serve."""
    if lost := [budget.text for budget in budgets if emulator.failures.keys() & budget.names]:
        warn(f"Left out the budget {listing(map(repr, lost))}, as one of its outputs could not be fitted.")
    if not (budgets := [budget for budget in budgets if budget.text not in lost]):
        return emulator, held_out
    data = emulator.training_data()
    runs = data.take(held_out.rows.cpu().numpy()) if held_out else validation or data
    x = emulator.tensor(runs.inputs_in(emulator.space))
    mean, variance = filled(held_out[1:3], emulator.predictor, x) if held_out else emulator.moments(x)
    specs = [spec for spec in emulator.specs if spec.name not in emulator.fields]
    scalars = emulator.positions([spec.name for spec in specs])
    true, own = emulator.tensor(runs.columns([spec.name for spec in specs])), (mean[:, scalars], variance[:, scalars])
    squares = (true - own[0]).square()
    squares = torch.where(squares.isfinite(), squares, own[1]).nan_to_num(torch.nan, torch.nan)
    projection = Projection(budgets, emulator.inputs, specs, squares.nanmean(dim=0).sqrt().nan_to_num().tolist())
    projection = projection.to(emulator.device)
    emulator = emulator.with_budgets(projection, _factor(projection, true - projection(x, own[0]), squares, own[1]))
    if held_out and emulator.budgeted:
        mean, variance = mean.clone(), variance.clone()
        mean[:, scalars], variance[:, scalars] = emulator.budgeted.projected(x, *own)
        held_out = held_out._replace(mean=mean, variance=variance)
    return emulator, held_out


def _factor(projection: Projection, error: Tensor, squares: Tensor, variance: Tensor) -> Tensor:
    """The projected `error`'s mean square, over what it would be had the errors before, `squares`, been independent.

    Both are standardised. So the model's own calibration stays, and this adds only how its errors go together.
    """
    found, shares = error[:, projection.columns].square(), projection.shares
    independent, predicted = (values[:, projection.columns] @ shares for values in (squares, variance))
    known = (found + independent).isfinite() & (predicted > 0)
    found, independent = (torch.where(known, values / predicted, 0).sum(dim=0) for values in (found, independent))
    return torch.where(independent > 0, found / independent, 1)
