"""A variance that matches held-out errors, for models that have no posterior of their own."""

import torch
from torch import Tensor

PRIOR_ROWS = 20
"""How strongly the terms are drawn to equal shares, so that none vanishes by chance."""
ENOUGH = 10


def calibrate(error: Tensor, terms: Tensor, *, pooled: bool = True) -> Tensor:
    """Factors (terms, outputs) whose sum with `terms` (terms, rows, outputs) is the variance of `error`.

    The terms' shares maximise the Gaussian likelihood, and if `pooled` are common to all outputs. Each output's
    own factor then makes its standardised errors' mean square 1. An error is NaN where there is none.
    """
    known = ~error.isnan()
    count, squares = known.sum(dim=0), error.nan_to_num().square()
    typical = ((terms * known).sum(dim=1) / count).nan_to_num()
    unit = torch.where(typical > 0, 1 / typical, 0)
    terms = terms * unit[:, None]
    shares = error.new_full((len(terms), 1, 1), 1 / len(terms))
    for _ in range(25 if len(terms) > 1 else 0):
        variance = (shares * terms).sum(dim=0).clamp_min(1e-12)
        size = (squares / variance).sum(dim=0) / count.clamp_min(1)
        found = shares * terms / variance * known
        wanted = shares * terms / variance**2 * squares / size.clamp_min(1e-300)
        if pooled:
            found, wanted = found.mean(dim=2, keepdim=True), wanted.mean(dim=2, keepdim=True)
        step = (wanted.sum(dim=1) + PRIOR_ROWS / len(terms)) / (found.sum(dim=1) + PRIOR_ROWS * shares[:, 0])
        shares = shares * step[:, None]
        shares = shares / shares.sum(dim=0)
    size = (squares / (shares * terms).sum(dim=0).clamp_min(1e-12)).sum(dim=0) / (count - 2).clamp_min(1)
    factors = shares[:, 0] * unit * size
    # A few errors can all be small by chance. Until there are enough, the output's whole spread, 1, has a share.
    factors[0] = torch.where(size > 0, factors[0], 1 / (1 + count)) + (1 - count / ENOUGH).clamp_min(0) ** 2
    return factors
