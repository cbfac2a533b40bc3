"""Permutation importance: how much worse any emulator predicts unseen runs when an input is shuffled."""

import numpy as np
import torch
import xarray as xr

from emulators.data.ensemble import Ensemble
from emulators.emulator import Emulator
from emulators.errors import DataError, check_count, check_type
from emulators.ranking.importance import constant
from emulators.ranking.results import check_names, labelled
from emulators.ranking.trials import as_shares, scores, shuffled_copies
from emulators.validation.methods import refits, unseen_runs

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
        data, tests = emulator.training_data(), refits(emulator, FOLDS, shuffle=True, seed=seed)
        layout = emulator.layout
    else:
        data = unseen_runs(emulator, data)
        emulator.positions(data.outputs, [data.units.get(name, "") for name in data.outputs])
        layout, tests = emulator.layout.select(data.outputs), iter([(emulator, np.ones(len(data), bool))])
    check_names(layout)
    x, truth = data.columns(emulator.inputs), data.on(layout)
    predicted, rise = np.full(truth.shape, np.nan), np.zeros((len(emulator.inputs), layout.size))
    for fitted, held in tests:
        if (count := int(held.sum())) < 2:
            raise DataError("Too few runs are held out to shuffle.")
        rows = np.flatnonzero(held)[np.lexsort(x[held][:, np.argsort(emulator.inputs)].T)]
        names = [name for name in layout.slices if name in fitted.outputs]
        own, columns = fitted.positions(names), np.array(layout.positions(names), dtype=int)

        def predict(at: np.ndarray, fitted: Emulator = fitted, own: list[int] = own) -> np.ndarray:
            with torch.no_grad():
                return fitted.means(fitted.tensor(at))[:, own].cpu().numpy()

        y, predicted[np.ix_(rows, columns)] = truth[np.ix_(rows, columns)], (base := predict(x[rows]))
        for i, copies in enumerate(shuffled_copies(x[rows], repeats, seed)):
            errors = np.square(predict(copies).reshape(repeats, count, -1) - y).mean(axis=0)
            rise[i, columns] += np.nansum(errors - np.square(base - y), axis=0)
    found = scores(truth, predicted)
    squares = np.nansum(np.square(truth - np.nansum(truth, axis=0) / (~np.isnan(truth)).sum(axis=0).clip(1)), axis=0)
    flat = constant(truth)
    rise = np.where(flat, 0, rise / np.where(squares > 0, squares, np.nan)) + 0 * found["mse"]
    arrays = {kind: one[None] for kind, one in {"importance": as_shares(rise), "rise": rise, **found}.items()}
    coords = {"method": [emulator.model], "input": emulator.inputs}
    return labelled(layout, emulator.units, arrays | {"constant": flat}, coords, runs=len(data), test_runs=len(data))
