"""Permutation importance: how much worse any emulator predicts unseen runs when an input is shuffled."""

import numpy as np
import torch
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.data.folds import order_by_inputs
from emulators.emulator import Emulator
from emulators.errors import DataError, check_count, check_type
from emulators.sensitivity.estimators import as_shares, check_names, constant, labelled, rise_in_error, scores
from emulators.validation.cross_validation import refits, unseen_runs

FOLDS = 5


def permutation_importance(
    emulator: Emulator, data: Ensemble | None = None, *, repeats: int = 10, seed: int = 0
) -> xr.Dataset:
    """The rise in squared error on held-out runs when one input at a time is shuffled among them.

    Without `data`, the emulator is refitted in five folds, as its own runs would flatter it. The result is laid out
    as that of `importance`, with one method. `NAME.rise` is the rise as a share of the output's variance: for a
    perfect emulator of independent inputs, twice the total Sobol index.
    """
    check_type("emulator", emulator, Emulator)
    repeats, seed = check_count("repeats", repeats, 1, 1000), check_count("seed", seed, 0)
    if data is None:
        data = emulator.training_data()
        layout = emulator.layout
        tests = refits(emulator, FOLDS, shuffle=True, seed=seed)
    else:
        data = unseen_runs(emulator, data)
        emulator.positions(data.outputs, [data.units.get(name, "") for name in data.outputs])
        layout = emulator.layout.select(data.outputs)
        tests = iter([(emulator, np.ones(len(data), bool))])
    check_names(layout)
    x, truth = data.columns(emulator.inputs), data.on(layout)
    predicted = np.full(truth.shape, np.nan)
    rise = np.zeros((len(emulator.inputs), layout.size))
    for fitted, held in tests:
        if held.sum() < 2:
            raise DataError("Too few runs are held out to shuffle.")
        rows = np.flatnonzero(held)[order_by_inputs(x[held], emulator.inputs)]
        names = [name for name in layout.slices if name in fitted.layout.slices]
        columns = np.array(layout.positions(names), dtype=int)
        cells = np.ix_(rows, columns)
        predicted[cells], rises = _shuffled(fitted, names, x[rows], truth[cells], repeats, seed)
        rise[:, columns] += rises
    found = scores(truth, predicted)
    centre = np.nansum(truth, axis=0) / (~np.isnan(truth)).sum(axis=0).clip(1)
    squares = np.nansum(np.square(truth - centre), axis=0)
    flat = constant(truth)
    rise = np.where(flat, 0, rise / np.where(squares > 0, squares, np.nan))
    rise[:, ~np.isfinite(found["mse"])] = np.nan
    arrays = {kind: one[None] for kind, one in {"importance": as_shares(rise), "rise": rise, **found}.items()}
    coords = {"method": [emulator.model], "input": emulator.inputs}
    return labelled(layout, emulator.units, arrays | {"constant": flat}, coords, runs=len(data), test_runs=len(data))


@torch.no_grad()
def _shuffled(
    emulator: Emulator, names: list[str], x: np.ndarray, y: np.ndarray, repeats: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The predictions at `x`, and the rise (inputs, columns) in their squared errors as each input is shuffled."""
    columns = emulator.positions(names)

    def predict(rows: np.ndarray) -> np.ndarray:
        return emulator.means(emulator.tensor(rows))[:, columns].cpu().numpy()

    return rise_in_error(predict, x, y, repeats, seed)
