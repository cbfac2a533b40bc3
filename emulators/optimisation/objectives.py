"""Scores of simulated against observed values. Each takes (..., cells), (cells,) and weights that sum to 1."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from emulators.core.types import Floats
from emulators.errors import EmulatorError, check_choice

Score = Callable[[Floats, Floats, Floats], Floats]


def mse(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    return (simulated - observed) ** 2 @ weights


def rmse(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    return np.sqrt(mse(simulated, observed, weights))


def mae(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    return np.abs(simulated - observed) @ weights


def nse(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    """The efficiency of Nash and Sutcliffe (1970)."""
    return 1 - mse(simulated, observed, weights) / mse(observed @ weights, observed, weights)


def kge(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    """The efficiency of Gupta et al. (2009)."""
    return 1 - np.sqrt(_kge_misfit(simulated, observed, weights))


def _kge_misfit(simulated: Floats, observed: Floats, weights: Floats) -> Floats:
    """A constant simulation counts as uncorrelated."""
    mean, observed_mean = simulated @ weights, observed @ weights
    anomaly, observed_anomaly = simulated - mean[..., None], observed - observed_mean
    sd, observed_sd = np.sqrt(anomaly**2 @ weights), np.sqrt(observed_anomaly**2 @ weights)
    correlation = anomaly @ (observed_anomaly * weights) / np.where(sd > 0, sd, np.inf) / observed_sd
    return (correlation - 1) ** 2 + (sd / observed_sd - 1) ** 2 + (mean / observed_mean - 1) ** 2


class Objective(NamedTuple):
    name: str
    score: Score
    """As people quote it."""
    loss: Score
    """What the search lowers: a smooth function with the same optimum. RMSE and NSE share one."""
    maximise: bool = False
    of_moments: bool = False
    """Whether it depends only on weighted means, variances and covariances."""

    def fault(self, observed: Floats, weights: Floats) -> str:
        """Why it is undefined for these observations, if it is."""
        size = 1e-12 * np.abs(observed).max()
        if self.score in (nse, kge) and np.ptp(observed) <= size:
            return f"{self.name.upper()} needs observations that vary"
        if self.score is kge and abs(observed @ weights) <= size:
            return "KGE needs observations whose mean is not zero"
        return ""


OBJECTIVES = {
    "rmse": Objective("rmse", rmse, mse, of_moments=True),
    "nse": Objective("nse", nse, mse, maximise=True, of_moments=True),
    "kge": Objective("kge", kge, _kge_misfit, maximise=True, of_moments=True),
    "mae": Objective("mae", mae, mae),
}


def as_objective(given: object, weighted: bool = False, maximise: bool = False) -> Objective:
    """A name, or a function of (simulated, observed), which may also take `weights`."""
    if not callable(given):
        check_choice("objective", name := str(given).lower(), OBJECTIVES)
        return OBJECTIVES[name]
    function = given
    name = getattr(given, "__name__", "").strip("<>").replace("lambda", "") or "loss"
    takes_weights = "weights" in inspect.signature(function).parameters
    if weighted and not takes_weights:
        raise EmulatorError(f"Weights were given, so the objective {name!r} needs an argument called weights.")

    def own(simulated: Floats, observed: Floats, weights: Floats) -> float:
        extra = {"weights": weights.copy()} if takes_weights else {}
        try:
            with np.errstate(all="ignore"):
                return float(function(simulated.copy(), observed.copy(), **extra))
        except Exception as error:
            raise EmulatorError(
                f"The objective {name!r} must give one number from arrays (simulated, observed), but: {error}"
            ) from error

    def loss(simulated: Floats, observed: Floats, weights: Floats) -> float:
        """An emulated output may lie where the function is undefined, as below zero."""
        try:
            return own(simulated, observed, weights) * (-1 if maximise else 1)
        except EmulatorError:
            return np.nan

    by_row = partial(np.vectorize, otypes=[float], signature="(m),(m),(m)->()")
    return Objective(name, by_row(own), by_row(loss), maximise)
