"""Where an input's hinges may bend, and sums against every hinge at once."""

import numpy as np

from emulators.data.table import Floats

_TILE = 32_768
"""Numbers in a tile of rows, so that it stays in the cache."""


class Knots:
    """Up to `count` knots for each column of `x`, at evenly spaced ranks.

    Knot 0 is the column's least value, so its hinge is the straight line. A row adds only to the interval that it
    lies in, and running sums from the top knot down give each hinge's total. So a sum costs (rows × inputs), however
    many knots there are.
    """

    def __init__(self, x: Floats, count: int):
        from scipy.sparse import csr_array

        rows, inputs = x.shape
        count = min(count, rows - 1)
        self.at = np.sort(x, axis=0)[np.arange(count + 1) * (rows - 1) // (count + 1)].T
        """(inputs, knots)"""
        interval = np.stack([np.searchsorted(at, column, "right") - 1 for at, column in zip(self.at, x.T, strict=True)])
        past = x.T - np.take_along_axis(self.at, interval, axis=1)
        where = (interval + np.arange(inputs)[:, None] * (count + 1)).ravel(), np.tile(np.arange(rows), inputs)
        self._moments = [csr_array((past.ravel() ** power, where), (self.at.size, rows)) for power in range(3)]
        above = np.tri(count + 1)
        gap = (self.at[:, :, None] - self.at[:, None]) * above
        self._running = [[above], [gap, above], [gap**2, 2 * gap, above]]

    def sums(self, weights: Floats, power: int) -> Floats:
        """(len(weights), inputs, knots): the sum over rows at or past a knot of weight × (x − knot)^power."""
        result = np.zeros((len(weights), *self.at.shape))
        tile = max(16, _TILE // weights.shape[1])
        for start in range(0, len(weights), tile):
            part, out = np.ascontiguousarray(weights[start : start + tile].T), result[start : start + tile]
            for lower in range(power + 1):  # x − knot is the way past its own interval's knot, plus a gap.
                within = (self._moments[lower] @ part).reshape(*self.at.shape, -1).transpose(0, 2, 1)
                out += (within @ self._running[power][lower]).transpose(1, 0, 2)
        return result
