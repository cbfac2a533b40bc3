"""An observed field, and its implausibility: the root mean square of its cells' standardised errors.

At the true parameters each cell's squared error averages 1, so their weighted mean does too, whatever their
correlation. More cells, or a finer grid, add no evidence.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from emulators.data.alignment import aligned
from emulators.data.observed_fields import ObservedField
from emulators.data.splits import order_by_inputs
from emulators.devices import tile_size
from emulators.emulator import Emulator
from emulators.errors import DataError
from emulators.models.base import Bracket
from emulators.models.expansion import Expanded

MARGIN = 1e-7


class FieldTerm:
    """One observed field, on the cells that it shares with the emulator."""

    def __init__(self, emulator: Emulator, name: str, observed: ObservedField):
        assert isinstance(emulator.predictor, Expanded)
        field, what = emulator.fields[name], f"The observed {name!r}"
        value, sd, discrepancy = (
            aligned(one, field.grid, what, "the emulator").to_numpy().ravel()[field.cells] for one in observed
        )
        basis, self.scores = emulator.predictor.parts[name]
        self.columns = range(self.scores.start, self.scores.stop)
        self.name, self.cells = name, np.flatnonzero(~np.isnan(value) & (field.weights > 0))
        if not len(self.cells):
            raise DataError(f"{what} has no value in any of the {len(field):,} cells that the emulator predicts.")
        places = observed.value.copy(data=np.arange(observed.value.size, dtype=float).reshape(observed.value.shape))
        places = aligned(places, field.grid, what, "the emulator").to_numpy().ravel()[field.cells[self.cells]]
        self.in_order = bool((np.diff(places) > 0).all())
        """Whether the observation has its cells in the emulator's order."""
        self.unobserved = int(np.isnan(value).sum())
        self.unemulated = int(observed.value.count()) - int((~np.isnan(value)).sum())
        self.basis = basis.at(torch.tensor(self.cells, device=emulator.device))
        self.emulator, self.observed, self.sd = emulator, value[self.cells], sd[self.cells]
        self.discrepancy = discrepancy[self.cells]
        self.value, self.weights = emulator.tensor(self.observed), emulator.tensor(field.weights[self.cells])

    @property
    def labels(self) -> list[str]:
        """The observed cells' names."""
        return np.array(self.emulator.fields[self.name].names(self.name), dtype=object)[self.cells].tolist()

    def average(self, key: str) -> float:
        """The weighted mean of the `value`, `sd` or `discrepancy`."""
        values = {"value": self.observed, "sd": self.sd, "discrepancy": self.discrepancy}[key]
        return float(np.average(values, weights=self.emulator.fields[self.name].weights[self.cells]))

    @cached_property
    def variance(self) -> Tensor:
        return self.emulator.tensor(self.sd**2 + self.discrepancy**2)

    @cached_property
    def typical(self) -> Tensor:
        """The scores' variances between runs."""
        x = self.emulator.training_data().x
        x = x[order_by_inputs(x, self.emulator.inputs)[:: 1 + len(x) // 64]]
        return self.emulator.reduced.moments(self.emulator.tensor((x + x[::-1]) / 2))[1][:, self.scores].mean(dim=0)

    def of_cells(self, mean: Tensor, variance: Tensor) -> Tensor:
        """The implausibility from the moments of the observed cells."""
        squares, weights = (mean - self.value).square_(), self.weights
        # An exact match is 0 even with no variance.
        total = (variance + self.variance).clamp_min_(torch.finfo(mean.dtype).tiny)
        return (squares.div_(total) @ (weights / weights.sum())).sqrt_()

    def __call__(self, mean: Tensor, variance: Tensor, cutoff: float, tolerance: float | None) -> Tensor:
        """From the moments of `emulator.reduced`. Always on the right side of the cutoff, and within any tolerance."""
        mean, variance = mean[:, self.scores], variance[:, self.scores]
        if self.forms is None or tolerance == 0:
            return self._exact(mean, variance)
        least, most = self.bounds(Bracket(mean, mean, variance, variance))
        rows = (~settled(least, most, cutoff, tolerance)).nonzero()[:, 0]
        return ((least + most) / 2).index_copy_(0, rows, self._exact(mean[rows], variance[rows]))

    def _exact(self, mean: Tensor, variance: Tensor) -> Tensor:
        rows = max(32, tile_size(mean.device, self.basis.row_bytes))
        tiles = zip(mean.split(rows), variance.split(rows), strict=True)
        return torch.cat([self.of_cells(*self.basis(*tile)) for tile in tiles])

    @cached_property
    def forms(self) -> Tensor | None:
        """For a linear basis: two sums over the cells as quadratic forms in the scores, at their typical variances.

        The first is the squared implausibility. The second weights each cell by the scores' share of its variance.
        """
        if not self.basis.linear:
            return None
        own = self.typical @ self.basis.squares
        total = own + self.basis.residual + self.variance
        errors = torch.cat([self.basis.loadings, (self.basis.centre - self.value)[None]])
        weighted = errors * (self.weights / self.weights.sum() / total)
        return torch.cat([weighted @ errors.T, (weighted * (own / total)) @ errors.T], dim=1)

    def bounds(self, scores: Bracket) -> tuple[Tensor, Tensor]:
        """The least and greatest implausibility, from brackets (rows, scores), at a cost that is not the cells'.

        The variances give bounds by Jensen's inequality and by a chord, and the means by the triangle inequality.
        """
        assert self.forms is not None
        typical, forms = self.typical, self.forms
        centre = torch.nn.functional.pad((scores.mean_low + scores.mean_high) / 2, (0, 1), value=1.0)
        whole, part = ((centre @ forms).view(len(centre), 2, len(forms)) * centre[:, None]).sum(dim=2).T
        low, high = (scores.variance_low / typical).amin(dim=1), (scores.variance_high / typical).amax(dim=1)
        lengths = forms.diagonal().sqrt()
        # The forms subtract large sums, where the exact value does not.
        slack = (scores.mean_high - scores.mean_low) @ lengths[:-1] / 2 + MARGIN * (centre.abs() @ lengths)
        slack /= low.clamp_max(1).sqrt()
        least = (whole / (1 + (high - 1) * part / whole)).sqrt()
        return (least - slack).clamp_min_(0), (whole + (1 / low - 1) * part).sqrt() + slack


def settled(least: Tensor, most: Tensor, cutoff: float, tolerance: float | None) -> Tensor:
    """Whether bounds lie on one side of the cutoff, and their middle within any tolerance. Never with a NaN."""
    return ((least > cutoff) | (most <= cutoff)) & (most - least <= (torch.inf if tolerance is None else 2 * tolerance))
