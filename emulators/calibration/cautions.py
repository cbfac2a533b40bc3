"""What the user must be told about a calibration."""

import numpy as np
import torch
import xarray as xr
from scipy import stats

from emulators.calibration.autocorrelation import FALSE_ALARMS
from emulators.calibration.fits import Fit
from emulators.errors import counted, listing

RIVAL_COST = 3
"""Another optimum matters if its cost is within this of the best: a twentieth of the density."""
RIVAL_DISTANCE = 4
"""In the Hessian's standard deviations."""


def ambiguities(result: xr.Dataset, fit: Fit) -> list[str]:
    """Where one number would not describe a parameter."""
    names = result["input"].to_numpy()
    found = []
    if len(loose := names[~result["identified"].to_numpy()]):
        found.append(
            f"The observations do not identify {listing(loose)}. Where a parameter's effect is too weak, or others can "
            "undo it, or several values fit, the prior sets its spread."
        )
    if count := int(_rivals(fit).sum()):
        found.append(
            f"{counted(count, 'start')} ended at another optimum that fits nearly as well. The samples and quantiles "
            "cover them all, and best is only one."
        )
    return found


def faults(result: xr.Dataset, fit: Fit) -> list[str]:
    """Signs that the model, its errors or the samples cannot be trusted."""
    names = result["input"].to_numpy()
    found = []
    if len(bound := names[result["on_bound"].to_numpy()]):
        found.append(
            f"The optimum is on a bound of {listing(bound)}. The range may be too narrow, or the parameter may be "
            "making up for a fault of the model."
        )
    if len(unsettled := names[~result["converged"].to_numpy()]):
        found.append(
            f"The chains have not converged for {listing(unsettled)}: R-hat is up to {result['r_hat'].max():.3g}, and "
            f"the effective sample size as low as {result['ess'].min():.0f}. Take more steps, with mcmc."
        )
    return found + _misses(result, fit)


def _rivals(fit: Fit) -> np.ndarray:
    """Which starts ended in another optimum that is nearly as good."""
    offset = fit.ends[:, 0] - fit.optimum.point
    distance = (offset * np.linalg.lstsq(fit.optimum.covariance[0], offset.T)[0].T).sum(axis=1)
    return (fit.costs[:, 0] < fit.optimum.cost + RIVAL_COST) & (distance > RIVAL_DISTANCE**2)


def _misses(result: xr.Dataset, fit: Fit) -> list[str]:
    """Errors that were widened more than a user would expect, and a misfit that is still too large for them."""
    cost, found = fit.cost, []
    scalars = np.concatenate([[], *(one.rows for one in cost.target.series if one.stem is not None)]).astype(int)
    if len(widened := scalars[cost.errors.added[scalars] > 0]):
        ratio = np.median((1 - cost.errors.added / result["error_sd"].to_numpy() ** 2)[widened] ** -0.5)
        found.append(
            f"The best fit misses {listing(result['value_label'].to_numpy()[widened], 4)} by {ratio:.2g} times the "
            "stated errors, so those were widened to match. conflicts tells whether a few observations are the cause."
        )
    spread = cost.target.values.groupby("stream")["observed"].std().to_numpy()
    in_series = ~np.isin(range(len(spread)), cost.target.values["stream"][scalars])
    swamped = (result["added_sd"].to_numpy() > 2 * spread) & (spread > 0) & in_series
    if len(lost := result["stream"].to_numpy()[swamped]):
        found.append(
            f"The best fit misses {listing(lost)} by over twice as much as the observed values vary, and their errors "
            "were widened to match. Check the units."
        )
    if ratio := rejected_misfit(fit):
        found.append(
            f"The best fit misses by {ratio:.2g} times the stated errors, so the posterior is too narrow. Allow for "
            "the simulator's own error, as a discrepancy."
        )
    return found


def rejected_misfit(fit: Fit) -> float | None:
    """The root mean square of the standardised misfit at the optimum, if a χ² test rejects it."""
    with torch.no_grad():
        squares = float(fit.cost.squares(fit.cost.prior.tensor(fit.optimum.point)[None]).sum())
    count = fit.cost.fits.used.sum()
    return float(np.sqrt(squares / count)) if squares > stats.chi2.isf(FALSE_ALARMS, count) else None
