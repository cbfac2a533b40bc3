"""Scores of rollouts by lead time, beside persistence."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from emulators.core.types import Floats
from emulators.data.ensemble import Ensemble, row_hashes
from emulators.emulator import Emulator
from emulators.errors import check_type, warn
from emulators.validation.bands import LEVEL
from emulators.validation.rollout import Rolled, dynamics_of, read_drivers, roll_grid
from emulators.validation.scores import SCORES, error_scores, half_width, prediction_error


def rollout_scores(emulator: Emulator, grid: Ensemble, *, start: int | None = None) -> xr.Dataset:
    """Score rollouts by lead time, beside persistence: the forecast that nothing changes from the start.

    Args:
        emulator: One that was fitted with `state`.
        grid: Rows from `read_grid` that it was not trained on, with the forcing, the state and any other outputs.
        start: The year whose state to start from. By default, each cell's first.

    Returns:
        Over (output, lead): `runs`, `rmse`, `nrmse`, `mae`, `bias`, `r2`, `persistence_rmse`, `coverage` (of the 90 %
        band), the means `true`, `predicted` and `sd`, and `outside`, the share of states outside the training range.
        `lead` counts steps, and `years` their length. `is_state` is over output.

    Raises:
        DataError: As `rollout` does.
        EmulatorError: If the emulator has no state.

    Example:
        >>> rows = pd.DataFrame([(cell, year) for cell in range(8) for year in range(20)], columns=["cell", "year"])
        >>> rows = rows.eval("rain = cell / 8").eval("C = 10 * rain * (1 - 0.9 ** year)")
        >>> train, _, test = em.split_cells(em.read_grid(rows, ["rain"], ["C"]), validation=0, test=0.25)
        >>> scores = em.rollout_scores(em.fit(train, "bayesian_ridge", state=["C"]), test).sel(output="C", lead=19)
        >>> bool(scores["rmse"] < 0.01 * scores["persistence_rmse"])
        True
    """
    drivers = read_drivers(emulator, check_type("grid", grid, Ensemble), True, {})
    rolled = roll_grid(emulator, drivers, None, start, None)
    label = "separate test rollouts"
    if _share_trained_on(emulator, grid) > 0.5:
        warn("The emulator was trained on most of these rows, so the scores flatter it.")
        label = "rollouts of training rows"
    return by_lead(emulator, rolled, drivers.y, drivers.y[rolled.origin], label)


def _share_trained_on(emulator: Emulator, grid: Ensemble) -> float:
    trained = emulator.training_data()
    known, rows = (
        row_hashes(np.column_stack([own.labels["cell"], own.labels["year"], own.columns(emulator.state)]))
        for own in (trained, grid)
    )
    return pd.Index(rows).isin(known).mean() * (trained.sampled_from or len(trained)) / len(trained)


def by_lead(emulator: Emulator, rolled: Rolled, true: Floats, persisted: Floats, label: str) -> xr.Dataset:
    """The result of `rollout_scores`, from the true values and those at the start, each (rows, outputs)."""
    known = np.isfinite(true) & (rolled.lead > 0)[:, None]
    columns, leads = np.flatnonzero(known.any(axis=0)), np.arange(1, rolled.lead.max() + 1)

    def each(values: np.ndarray, how: str = "mean", **options: Any) -> Floats:
        groups = pd.DataFrame(np.where(known, values, np.nan)[:, columns]).groupby(rolled.lead)
        return groups.agg(how, **options).reindex(leads).to_numpy().T

    # A rollout that has blown up is no missing value.
    error = np.nan_to_num(prediction_error(true, rolled.mean), nan=np.inf, posinf=np.inf, neginf=-np.inf)
    spread, variance = each(true, "max") - each(true, "min"), each(true, "var", ddof=0)
    scores = error_scores(
        each(error), each(np.abs(error)), each(error**2), each(true), variance=variance, spread=spread
    )
    found = {
        "runs": (np.nan_to_num(each(true, "count")).astype(int), "rollouts scored"),
        **{name: (scores[name], SCORES[name]) for name in ("rmse", "nrmse", "mae", "r2")},
        "bias": (each(error), "mean of predicted - true"),
        "persistence_rmse": (
            np.sqrt(each((persisted - true) ** 2)),
            "root mean square error of the value at the start",
        ),
        "coverage": (each(np.abs(error) <= half_width(LEVEL) * rolled.sd), "share inside the 90 % band"),
        "true": (each(true), "mean true value"),
        "predicted": (each(rolled.mean), "mean predicted value"),
        "sd": (each(rolled.sd), "mean predicted standard deviation"),
        "outside": (each(rolled.outside), "share of states outside the training range"),
    }
    names = [emulator.outputs[i] for i in columns]
    return xr.Dataset(
        {name: (("output", "lead"), values, {"long_name": meaning}) for name, (values, meaning) in found.items()},
        {
            "output": names,
            "units": ("output", emulator.units_of(names)),
            "is_state": ("output", np.isin(names, emulator.state)),
            "lead": leads,
            "years": ("lead", leads * dynamics_of(emulator).step),
        },
        {"method": "rollout", "label": label, "level": LEVEL},
    )
