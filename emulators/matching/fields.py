"""An observed field as one observation: the root mean square of its cells' standardised errors.

At the true parameters each cell's squared error averages 1, so their weighted mean does too, whatever their
correlation. More cells, or a finer grid, add no evidence.
"""

import numpy as np
import torch
from torch import Tensor

from emulators.data.alignment import aligned
from emulators.data.observed_fields import ObservedField
from emulators.devices import tile_size
from emulators.emulator import Emulator
from emulators.errors import DataError
from emulators.models.expansion import Expanded

MARGIN = 1e-6
"""For rounding in a bracket, which subtracts large sums where the exact value does not."""


class FieldTerm:
    """One observed field, on the cells that it shares with the emulator."""

    def __init__(self, emulator: Emulator, name: str, observed: ObservedField):
        assert isinstance(emulator.predictor, Expanded)
        field, what = emulator.fields[name], f"The observed {name!r}"
        value, sd, discrepancy = (
            aligned(one, field.grid, what, "the emulator").to_numpy().ravel()[field.cells] for one in observed
        )
        basis, self.scores = emulator.predictor.parts[name]
        self.name, self.cells = name, np.flatnonzero(~np.isnan(value) & (field.weights > 0))
        if not len(self.cells):
            raise DataError(f"{what} has no value in any of the {len(field):,} cells that the emulator predicts.")
        self.unobserved = int(np.isnan(value).sum())
        self.unemulated = int(observed.value.count()) - int((~np.isnan(value)).sum())
        self.basis = basis.at(torch.tensor(self.cells, device=emulator.device))
        self.value, self.variance, self.weights = (
            emulator.tensor(one[self.cells]) for one in (value, sd**2 + discrepancy**2, field.weights)
        )
        self.summary = {
            key: float(np.average(one[self.cells], weights=field.weights[self.cells]))
            for key, one in {"value": value, "sd": sd, "discrepancy": discrepancy}.items()
        }
        self.forms = None if basis.bounded or basis.spec.transform else self._forms(emulator)

    def of_cells(self, mean: Tensor, variance: Tensor, cells: Tensor | slice = slice(None)) -> Tensor:
        """The implausibility from the moments of the observed cells, or of some of them."""
        squares, weights = (mean - self.value[cells]).square_(), self.weights[cells]
        # An exact match is 0 even with no variance.
        total = (variance + self.variance[cells]).clamp_min_(torch.finfo(mean.dtype).tiny)
        return (squares.div_(total) @ (weights / weights.sum())).sqrt_()

    def __call__(self, mean: Tensor, variance: Tensor, cutoff: float, tolerance: float | None) -> Tensor:
        """From the moments of `emulator.reduced`. Always on the right side of the cutoff, and within any tolerance."""
        mean, variance = mean[:, self.scores], variance[:, self.scores]
        if self.forms is None or tolerance == 0:
            return self._exact(mean, variance)
        least, most = self._bracket(mean, variance)
        settled = ((least > cutoff) | (most <= cutoff)) & (
            most - least <= (torch.inf if tolerance is None else 2 * tolerance)
        )
        rows = (~settled).nonzero()[:, 0]
        return ((least + most) / 2).index_copy_(0, rows, self._exact(mean[rows], variance[rows]))

    def _exact(self, mean: Tensor, variance: Tensor) -> Tensor:
        rows = max(32, tile_size(mean.device, self.basis.row_bytes))
        tiles = zip(mean.split(rows), variance.split(rows), strict=True)
        return torch.cat([self.of_cells(*self.basis(*tile)) for tile in tiles])

    def _forms(self, emulator: Emulator) -> tuple[Tensor, Tensor]:
        """Typical variances of the scores; and, at those, two sums over the cells as quadratic forms in the scores.

        The first is the squared implausibility. The second weights each cell by the scores' share of its variance.
        """
        x = emulator.training_data().x[:64]
        typical = emulator.reduced.moments(emulator.tensor((x + x[::-1]) / 2))[1][:, self.scores].mean(dim=0)
        own = typical @ self.basis.squares
        total = own + self.basis.residual + self.variance
        errors = torch.cat([self.basis.loadings, (self.basis.centre - self.value)[None]])
        weighted = errors * (self.weights / self.weights.sum() / total)
        return typical, torch.cat([weighted @ errors.T, (weighted * (own / total)) @ errors.T], dim=1)

    def _bracket(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Bounds whose cost does not grow with the cells: Jensen's inequality below, and a chord above."""
        assert self.forms is not None
        typical, forms = self.forms
        scores = torch.nn.functional.pad(mean, (0, 1), value=1.0)
        whole, part = ((scores @ forms).view(len(mean), 2, -1) * scores[:, None]).sum(dim=2).T
        low, high = (variance / typical).aminmax(dim=1)
        slack = MARGIN * (1 + whole) + 1e-12 * forms[-1, len(forms) - 1]
        least = whole / (1 + (high - 1) * part / whole)
        most = whole + (1 / low - 1) * part
        return (least - slack / high.clamp_max(1)).clamp_min_(0).sqrt_(), (most + slack / low.clamp_max(1)).sqrt_()
