"""One ranking from several methods."""

from collections.abc import Sequence

import numpy as np

from emulators.ranking.methods import BY_COEFFICIENTS
from emulators.ranking.trials import as_shares

LEAST_MISFIT = 0.05
"""Added to each method's unexplained share, so that small differences between good fits decide nothing."""


def of_variance(names: Sequence[str], importance: np.ndarray) -> np.ndarray:
    """Shares (methods, inputs, columns) that can be compared: coefficients are squared."""
    pairs = zip(names, importance, strict=True)
    return np.array([as_shares(one**2) if name in BY_COEFFICIENTS else one for name, one in pairs])


def consensus(names: Sequence[str], importance: np.ndarray, r2: np.ndarray) -> dict[str, np.ndarray]:
    """From shares (methods, inputs, columns) and held-out R² (methods, columns).

    A method's weight is what it explains over what it leaves. One that does no better than the mean has none,
    and where that is so of all, there is no consensus.
    """
    shares = np.nan_to_num(of_variance(names, importance))
    explained = np.nan_to_num(r2).clip(0, 1)
    weight = explained / (1 - explained + LEAST_MISFIT) * (shares.sum(axis=1) > 0)
    weight /= np.where(weight.sum(axis=0) > 0, weight.sum(axis=0), np.nan)
    mean = np.einsum("mc,mic->ic", weight, shares)
    ahead = np.array([(mean > one).sum(axis=0) for one in mean])
    return {
        "weight": weight,
        "consensus": mean,
        "disagreement": np.sqrt(np.einsum("mc,mic->ic", weight, (shares - mean) ** 2)),
        "rank": np.where(np.isnan(mean), np.nan, 1 + ahead),
    }
