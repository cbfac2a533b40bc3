"""Cross-validation of a GP's hyperparameters: its folds, and the factor that its variance needs."""

import torch
from torch import Tensor

from emulators.models.table import FOLDS

OUTLYING = 3.5
"""A standardised error past this many times their scale counts as if it lay there."""


def deal_folds(x: Tensor, y: Tensor, groups: Tensor) -> Tensor:
    """Each run's fold for each output, from `y` of shape (outputs, runs). It is -1 where there is no value.

    Runs are dealt by their inputs' ranks among that output's own runs, and by its value where those tie.
    So neither units, nor the order of rows and columns, nor another output changes a fold.
    """
    folds, present = torch.full_like(y, -1, dtype=torch.int64), ~y.isnan()
    patterns, pattern = present.unique(dim=0, return_inverse=True)
    for i, known in enumerate(patterns):
        rows, outputs = known.nonzero()[:, 0], (pattern == i).nonzero()
        columns = x[rows].T.contiguous()
        ranks = torch.searchsorted(columns.sort().values, columns)
        key = (ranks**3 * 7919 % 1_000_003).sum(dim=0)
        order = y[outputs, rows].argsort(stable=True)
        place = order.gather(1, key[order].argsort(stable=True)).argsort()
        distinct, group = groups[rows].unique(return_inverse=True)
        if len(distinct) > 1:  # One cell alone can only be divided row by row.
            first = place.new_zeros(len(place), len(distinct))
            first.scatter_reduce_(1, group.expand_as(place), place, "amin", include_self=False)
            place = first.argsort().argsort()[:, group]
        folds[outputs, rows] = place % FOLDS
    return folds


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
