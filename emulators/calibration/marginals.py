"""One parameter's marginal distribution in a calibration result."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import ndimage, stats

from emulators.core.types import Floats

LEVELS = (0.025, 0.05, 0.16, 0.5, 0.84, 0.95, 0.975)
WIDEST = 1e3
"""In ranges. A flat prior is taken to be this wide."""


class Marginal:
    """A truncated Gaussian on each parameter's own scale: the Hessian's, with `site_` each site's, or the `prior_`.

    All is in the parameters' own units, and the last dimension is `input`. On a log scale, `sd` is `centre` times the
    sd of the logarithm.
    """

    def __init__(self, result: xr.Dataset, prefix: str = ""):
        width = f"{prefix}hessian_sd" if f"{prefix}hessian_sd" in result else f"{prefix}sd"
        keys = ("prior_mean" if prefix == "prior_" else f"{prefix}best", width, "lower", "upper")
        self.centre, self.sd, self.lower, self.upper = (result[key].to_numpy() for key in keys)
        self.log = result["scale"].to_numpy() == "log"
        self.beyond = np.asarray(result.get(f"{prefix}beyond", 0))
        """In sds. Where a bound holds the optimum, the Gaussian peaks this far above it, or below if negative."""

    def quantile(self, level: ArrayLike) -> Floats:
        straight = self._gaussian().ppf(level)
        return np.where(self.log, np.exp(np.where(self.log, straight, 0)), straight).clip(self.lower, self.upper)

    def pdf(self, x: Floats) -> Floats:
        inside = x.clip(self.lower, self.upper)
        return np.where(x == inside, self._gaussian().pdf(self._straight(inside)) / np.where(self.log, inside, 1), 0)

    def _straight(self, x: Floats) -> Floats:
        return np.where(self.log, np.log(np.where(self.log, x, 1)), x)

    def _gaussian(self) -> Any:
        centre, lower, upper = map(self._straight, (self.centre, self.lower, self.upper))
        sd = np.minimum(self.sd / np.where(self.log, self.centre, 1), WIDEST * (upper - lower))
        centre = centre + sd * np.clip(self.beyond, -WIDEST, WIDEST)
        return stats.truncnorm((lower - centre) / sd, (upper - centre) / sd, centre, sd)


def density(own: xr.Dataset, x: Floats, prefix: str = "") -> Floats:
    """The posterior density of one parameter at `x`; or with `site_`, each site's, as (x, sites).

    A stored result that has no samples gives the Hessian's.
    """
    if f"{prefix}samples" not in own:
        return Marginal(own, prefix).pdf(x[:, None] if prefix else x)
    samples, bounds = own[f"{prefix}samples"].to_numpy(), np.array([own["lower"].item(), own["upper"].item()])
    slope = np.ones_like(x)
    if own["scale"].item() == "log":
        slope = x.clip(min=bounds[0] / 2)
        samples, bounds, x = np.log(samples), np.log(bounds), np.log(slope)
    if prefix:
        return np.column_stack([_kernel_density(site, x, bounds) / slope for site in samples])
    return _kernel_density(samples.ravel(), x, bounds) / slope


def prior_density(own: xr.Dataset, x: Floats) -> Floats:
    """The prior density of one parameter at `x`. Where it need not be Gaussian, that is estimated from its samples."""
    if "constraints" in own.coords or np.asarray(own.coords.get("distribution", "")).item() not in ("", "uniform"):
        return density(own.assign(samples=own["prior_samples"]), x)
    return Marginal(own, "prior_").pdf(x)


def _kernel_density(samples: Floats, x: Floats, bounds: Floats) -> Floats:
    """A kernel density estimate, reflected at the bounds."""
    margin = np.ptp(samples) / 10 + 1e-12 * np.ptp(bounds)
    ends = np.clip([samples.min() - margin, samples.max() + margin], *bounds)
    heights, edges = np.histogram(samples, 400, tuple(ends), density=True)
    heights = ndimage.gaussian_filter1d(heights, 45 * len(samples) ** -0.2, mode="reflect")
    return np.interp(x, (edges[1:] + edges[:-1]) / 2, heights) * ((ends[0] <= x) & (x <= ends[1]))
