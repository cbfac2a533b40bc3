"""A synthetic block problem whose NROY region is known by quadrature.

Block k predicts `u + v - g(s)`, where only `s` is shared, and any other inputs are idle. With the cutoff 3 it keeps a
band of the triangular distribution of `u + v`, so the region's volume is one integral over `s`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

import emulators as em

GRID = (np.arange(4000) + 0.5) / 4000


@dataclass
class BlockProblem:
    blocks: int = 14
    sd: float = 0.01
    idle_shared: int = 0
    idle_own: int = 0
    folded: bool = False
    """Whether g turns back on itself, which breaks the region into two unequal pieces."""

    def g(self, s):
        return abs(s - 0.6) * (3 + 2 * (s > 0.6)) if self.folded else s

    @property
    def observed(self):
        values = np.linspace(0, 0.5, self.blocks) - 0.3 * self.folded
        return {"name": [f"y{k}" for k in range(self.blocks)], "value": values, "sd": [self.sd] * self.blocks}

    @property
    def emulator(self):
        names, own = self.observed["name"], ["u", "v", *(f"own{i}" for i in range(self.idle_own))]
        space = dict.fromkeys(["s", *own, *(f"shared{i}" for i in range(self.idle_shared))], (0, 1))

        def tied(x):
            return torch.outer(x[:, 1] + x[:, 2] - self.g(x[:, 0]), x.new_ones(self.blocks))

        return em.free(em.from_function(tied, space, names), own, {"pft": {name: k for k, name in enumerate(names)}})

    def _band(self, distribution, centre):
        return distribution.cdf(centre + 3 * self.sd) - distribution.cdf(centre - 3 * self.sd)

    @property
    def fractions(self):
        """(blocks, grid): the share of each block's own inputs that pass, given `s`."""
        return self._band(stats.triang(0.5, 0, 2), self.observed["value"][:, None] + self.g(GRID))

    @property
    def volume(self):
        return self.fractions.prod(axis=0).mean()

    @property
    def marginals(self):
        """The cumulative distribution on `GRID` of `s`, and of the first block's `u`."""
        given = self._band(stats.uniform(), self.observed["value"][0] + self.g(GRID[::4, None]) - GRID)
        densities = {"s": self.fractions.prod(axis=0), "u[pft=0]": self.fractions[1:, ::4].prod(axis=0) @ given}
        return {name: density.cumsum() / density.sum() for name, density in densities.items()}

    def z_scores(self, sample):
        """The errors of the volume, and of each marginal at its quartiles, over the errors that the sample states."""
        levels, count = np.array([0.25, 0.5, 0.75]), float(sample["effective_points"])
        scores = [float((sample["nroy_fraction"] - self.volume) / sample["nroy_fraction_error"])]
        for name, marginal in self.marginals.items():
            below = np.interp(sample["points"].sel(input=name), GRID, marginal)[:, None] < levels
            scores += list((below.mean(axis=0) - levels) / np.sqrt(levels * (1 - levels) / count))
        return np.array(scores)
