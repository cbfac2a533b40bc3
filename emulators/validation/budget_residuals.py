"""Budget residuals: how closely the simulator, the model alone and the emulator close each of an emulator's budgets."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
import xarray as xr

from emulators.core.types import Floats
from emulators.data.budgets import Budget
from emulators.data.ensemble import LARGE_TABLE, Ensemble
from emulators.data.folds import spread_sample
from emulators.data.grids.chains import Chains
from emulators.emulator import Emulator
from emulators.errors import EmulatorWarning
from emulators.validation.rollout import dynamics_of, predict_rows

Columns = Mapping[str, Floats]


def budget_residuals(emulator: Emulator, test: Ensemble | None) -> xr.Dataset:
    """The largest of each, over `budget`. The emulator's is that of the `test` rows, rolled out if it has state."""
    data = emulator.training_data()
    x = data.x[spread_sample(len(data), LARGE_TABLE)]
    budgets = [Budget.parse(text) for text in emulator.budgets]
    names = list(dict.fromkeys(name for budget in budgets for name in budget.names))
    columns = {
        "simulator": dict(zip(names, data.columns(names).T, strict=True)),
        "model": _predicted(emulator.unbudgeted, x),
    }
    if test is None:
        columns["emulator"] = _predicted(emulator, x)
        label = f"its {'single steps' if emulator.state else 'predictions'} at the training inputs"
    elif emulator.state:
        columns["emulator"], label = _rolled(emulator, test), "every step of the test rollouts"
    else:
        columns["emulator"], label = _predicted(emulator, test.inputs_in(emulator.space)), "its test predictions"
    residuals = {whose: ("budget", [_largest(budget, own) for budget in budgets]) for whose, own in columns.items()}
    return xr.Dataset(residuals, {"budget": emulator.budgets}, {"section": "budgets", "label": label})


@torch.no_grad()
def _predicted(emulator: Emulator, x: Floats) -> Columns:
    mean = emulator.moments(emulator.tensor(x))[0].cpu().numpy()
    scalars = [name for name in emulator.outputs if name not in emulator.fields]
    values = np.hstack([x, mean[:, emulator.positions(scalars)]])
    return dict(zip([*emulator.inputs, *scalars], values.T, strict=True))


def _rolled(emulator: Emulator, test: Ensemble) -> Columns:
    """Each step beside the state that the rollout had before it."""
    with warnings.catch_warnings(action="ignore", category=EmulatorWarning):  # The scores have said it all.
        mean = predict_rows(emulator, test)[0]
    dynamics = dynamics_of(emulator)
    chains, forcing = Chains.of(test.labels, dynamics.step), test.columns(emulator.forcing)
    lagged = [lag.along(chains, forcing[chains.rows, lag.source]) for lag in dynamics.lagged]
    before = chains.before(mean[:, emulator.positions(emulator.state)])
    values = np.column_stack([forcing[chains.rows], *lagged, before, mean[chains.rows]])
    return dict(zip([*emulator.inputs, *emulator.outputs], values.T, strict=True))


def _largest(budget: Budget, columns: Columns) -> float:
    residuals = [
        sum(weight * columns[name] for name, weight in equation.weights.items()) - equation.limit
        for equation in budget.equations
    ]
    return float(np.fmax.reduce(np.abs(np.array(residuals)), axis=None))
