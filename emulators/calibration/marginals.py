"""One parameter's distribution in a calibration result: a Gaussian on its own scale, cut off at its bounds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import stats

from emulators.data.table import Floats

LEVELS = (0.025, 0.05, 0.16, 0.5, 0.84, 0.95, 0.975)
WIDEST = 1e3
"""In ranges. A flat prior is taken to be this wide."""


@dataclass(frozen=True)
class Marginal:
    """All in the parameter's own units. On a log scale, `sd` is `centre` times the sd of the logarithm."""

    centre: Any
    sd: Any
    lower: Any
    upper: Any
    log: Any

    @classmethod
    def of(cls, result: xr.Dataset, centre: str = "best", sd: str = "sd") -> "Marginal":
        """From the variables of these names. They may have any dimensions that end in `input`."""
        return cls(
            *(
                one.to_numpy()
                for one in (*(result[key] for key in (centre, sd, "lower", "upper")), result["scale"] == "log")
            )
        )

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
        return stats.truncnorm((lower - centre) / sd, (upper - centre) / sd, centre, sd)
