"""Scores of Gaussian predictions against true values, for each output."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr

from emulators.data.table import Floats

LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
RANK_BINS = 10

SCORES = {
    "runs": "runs scored",
    "pmae": "mean absolute error, % of the true range",
    "rmse": "root mean square error",
    "nrmse": "root mean square error, as a share of the true range",
    "mae": "mean absolute error",
    "relative_bias": "total error, % of the true total",
    "r2": "coefficient of determination",
    "crps": "continuous ranked probability score",
    "coverage": "share of runs inside the 95 % interval",
    "standardised_mean": "mean standardised error (ideally 0)",
    "standardised_rms": "root mean square standardised error (ideally 1)",
}


def score(
    true: Floats, mean: Floats, sd: Floats, members: Sequence[str], outputs: Sequence[str], units: Sequence[str]
) -> xr.Dataset:
    """All scores, from arrays of shape (runs, outputs). Pairs with a NaN are skipped."""
    scored = ~np.isnan(true + mean + sd)
    truth = np.where(scored, true, np.nan)
    error = mean - truth
    # Rounding is no error, or a constant output would have none of its runs covered.
    error[np.abs(error) <= 16 * np.finfo(float).eps * np.abs(truth)] = 0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        spread = np.nanmax(truth, axis=0) - np.nanmin(truth, axis=0)
        constant = spread <= 16 * np.finfo(float).eps * np.abs(np.nan_to_num(truth)).max(axis=0)
        constant &= ~np.nan_to_num(error).any(axis=0)
        # One test run has no range or variance to compare an error with.
        spread[spread == 0] = np.nan
        mae, rmse = np.nanmean(np.abs(error), axis=0), np.sqrt(np.nanmean(error**2, axis=0))
        z = _ratio(-error, sd)
        quantile = torch.special.ndtr(torch.from_numpy(z)).numpy()
        runs = scored.sum(axis=0)
        covered = np.stack([(np.abs(quantile - 0.5) <= level / 2).sum(axis=0) / runs for level in LEVELS], axis=1)
        values = {
            "runs": runs,
            "pmae": 100 * _ratio(mae, spread),
            "rmse": rmse,
            "nrmse": _ratio(rmse, spread),
            "mae": mae,
            "relative_bias": 100 * _ratio(np.nanmean(error, axis=0), np.abs(np.nanmean(truth, axis=0))),
            "r2": 1 - _ratio(rmse**2, np.where(spread > 0, np.nanvar(truth, axis=0), np.nan)),
            "crps": np.nanmean(crps(-error, sd), axis=0),
            "coverage": covered[:, LEVELS.index(0.95)],
            "standardised_mean": np.nanmean(z, axis=0),
            "standardised_rms": np.sqrt(np.nanmean(z**2, axis=0)),
        }
    rank = np.minimum(np.floor(quantile * RANK_BINS), RANK_BINS - 1)
    both = ("member", "output")
    return xr.Dataset(
        {
            **{name: ("output", values[name], {"long_name": meaning}) for name, meaning in SCORES.items()},
            "constant": ("output", constant),
            "interval_coverage": (("output", "level"), covered),
            "rank_histogram": (
                ("output", "rank"),
                np.stack([(rank == i).sum(axis=0) for i in range(RANK_BINS)], axis=1),
            ),
            "true": (both, true),
            "predicted": (both, mean),
            "sd": (both, sd),
            "standardised_error": (both, z, {"long_name": "(true - predicted) / sd"}),
        },
        {
            "member": list(members),
            "output": list(outputs),
            "units": ("output", list(units)),
            "level": list(LEVELS),
            "rank": (np.arange(RANK_BINS) + 0.5) / RANK_BINS,
        },
    )


def crps(residual: Floats, sd: Floats) -> Floats:
    """The continuous ranked probability score of a Gaussian, which is the absolute error when `sd` is 0."""
    z = torch.from_numpy(_ratio(residual, sd))
    density = torch.exp(-(z**2) / 2).numpy() / math.sqrt(2 * math.pi)
    return residual * torch.erf(z / math.sqrt(2)).numpy() + sd * (2 * density - 1 / math.sqrt(math.pi))


def _ratio(top: Floats, bottom: Floats) -> Floats:
    """Zero over anything is zero: a perfect prediction of a constant has no error."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)
