"""Where the NROY points lie, and which inputs the observations constrain."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

MOST_POINTS = 200_000
MOST_PAIRED = 40


@dataclass
class Densities:
    """Histograms of a match's points. For uniform candidates, values are the share of each cell that is NROY."""

    match: xr.Dataset

    def __post_init__(self) -> None:
        points = self.match["points"].to_numpy()
        points = points[:: max(1, len(points) // MOST_POINTS)]
        self.names = [str(name) for name in self.match["input"].to_numpy()]
        self.uniform = self.match.attrs["candidates"] == "uniform"
        self.scales = self.match["scale"].to_numpy()
        self.lower = np.minimum(self.match["lower"].to_numpy(), points.min(axis=0))
        self.upper = np.maximum(self.match["upper"].to_numpy(), points.max(axis=0))
        self.bins = int(np.clip((len(points) / 60) ** 0.5, 5, 20))
        fixed = self.upper <= self.lower
        self.levels = np.where(self.scales == "switch", np.minimum(self.upper - self.lower + 1, self.bins), self.bins)
        self.levels = np.where(fixed, 1, self.levels).astype(int)
        self.cells = [
            np.clip(self.position(i, column) * self.levels[i], 0, self.levels[i] - 1).astype(np.intp)
            for i, column in enumerate(points.T)
        ]
        self.gain = float(self.match["nroy_fraction"]) if self.uniform else 1.0

    def position(self, i: int, values: np.ndarray) -> np.ndarray:
        """From an input's own units to [0, 1] along its axis."""
        low, high = self.lower[i], self.upper[i]
        if self.scales[i] == "log":
            values, low, high = np.log(values), np.log(low), np.log(high)
        if self.scales[i] == "switch":
            low, high = low - 0.5, high + 0.5
        return (values - low) / (high - low) if high > low else np.zeros_like(values) + 0.5

    def marginal(self, i: int) -> np.ndarray:
        counts = np.bincount(self.cells[i], minlength=self.levels[i])
        return self.gain * counts / counts.mean()

    def pair(self, row: int, column: int) -> np.ndarray:
        shape = self.levels[row], self.levels[column]
        counts = np.bincount(self.cells[row] * shape[1] + self.cells[column], minlength=shape[0] * shape[1])
        return self.gain * counts.reshape(shape) / counts.mean()

    @cached_property
    def constraint(self) -> np.ndarray:
        """How far each input is from uniform, beyond sampling noise: alone, or jointly with its strongest partner."""
        alone = np.array([self._divergence(self.marginal(i)) for i in range(len(self.names))])
        joint = np.zeros_like(alone)
        leading = np.argsort(-alone, kind="stable")[:MOST_PAIRED]
        for position, i in enumerate(leading):
            for j in leading[:position]:
                shared = (self._divergence(self.pair(i, j)) - alone[i] - alone[j]) / 2
                joint[[i, j]] = np.maximum(joint[[i, j]], shared)
        return alone + joint

    @property
    def ranked(self) -> list[int]:
        return np.argsort(-self.constraint, kind="stable").tolist()

    def _divergence(self, histogram: np.ndarray) -> float:
        ratio = histogram[histogram > 0] / self.gain
        noise = (histogram.size - 1 + 3 * (2 * (histogram.size - 1)) ** 0.5) / (2 * len(self.cells[0]))
        return max(0.0, float((ratio * np.log(ratio)).sum() / histogram.size - noise))
