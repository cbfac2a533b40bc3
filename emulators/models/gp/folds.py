"""Cross-validation of a GP's hyperparameters: its folds, and the factor that its variance needs."""

import numpy as np
import torch
from torch import Tensor

from emulators.data.folds import assign_folds, with_same_gaps
from emulators.models.table import FOLDS

OUTLYING = 3.5
"""A standardised error past this many times their scale counts as if it lay there."""


def deal_folds(x: Tensor, y: Tensor, groups: Tensor) -> Tensor:
    """Each run's fold for each output, from `y` of shape (outputs, runs). It is -1 where there is no value.

    Runs are dealt by their inputs' ranks among that output's own runs, and by its value where those tie.
    So neither units, nor the order of rows and columns, nor another output changes a fold.
    """
    inputs, values, labels = (tensor.cpu().numpy() for tensor in (x, y, groups))
    folds, known = np.full(values.shape, -1), ~np.isnan(values)
    for outputs in with_same_gaps(known.T):
        rows = np.flatnonzero(known[outputs[0]])
        ranks = (np.sort(column).searchsorted(column) for column in inputs[rows].T)
        key = sum((rank**3 * 7919 % 1_000_003 for rank in ranks), np.zeros_like(rows))
        together = labels[rows] if len(np.unique(labels[rows])) > 1 else rows  # One cell is divided row by row.
        for output in outputs:
            folds[output, rows] = assign_folds(together, FOLDS, order=np.lexsort([values[output, rows], key]))
    return torch.tensor(folds, device=y.device)


def variance_factor(z: Tensor, hyperparameters: Tensor) -> Tensor:
    """What each output's variance must be multiplied by, from its standardised held-out errors (outputs, runs).

    This is their mean square, with outliers drawn in (Huber's proposal 2). A few errors can all be small by
    chance, so it is at least Akaike's final prediction error for that many fitted hyperparameters.
    """
    squares = torch.where(z.isfinite(), z.square(), torch.nan)
    runs = (~squares.isnan()).sum(dim=1).clamp_min(1).to(z)
    factor = squares.nanmean(dim=1)
    for _ in range(20):
        factor = squares.clamp_max(OUTLYING**2 * factor[:, None]).nanmean(dim=1)
    fitted = torch.minimum(hyperparameters.to(z), runs / 2)
    return torch.fmax(factor * (1 + 2 / runs), (runs + fitted) / (runs - fitted))
