"""The frozen predictor of derived outputs: weighted sums of another predictor's scalars and cells."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from emulators.data.sums import WeightedSum
from emulators.models.base import Bracket, Moments, Predictor, Shortcut
from emulators.models.principal_components import Basis

Parts = Mapping[str, tuple[Basis | None, slice]]
"""As `reduced_columns` gives them."""


class CellSum(nn.Module):
    """A sum over cells of a transformed or bounded field. Each of them has to be predicted."""

    weights: Tensor

    def __init__(self, basis: Basis, scores: slice, weights: Tensor):
        super().__init__()
        cells = weights.nonzero()[:, 0]
        self.basis, self.scores = basis.at(cells), scores
        self.register_buffer("weights", torch.stack([weights[cells], weights[cells].square()]))

    def forward(self, mean: Tensor, variance: Tensor) -> Moments:
        mean, variance = self.basis(mean[:, self.scores], variance[:, self.scores])
        return mean @ self.weights[0][:, None], variance @ self.weights[1][:, None]


class _Sum(nn.Module):
    """One derived output. Scalars and linear fields collapse to a linear form in the reduced predictor's columns."""

    columns: Tensor
    slopes: Tensor
    """(2, columns, 1), for the mean and the variance."""
    constants: Tensor
    """The mean's offset, the variance's, and the variance's factor."""

    def __init__(self, definition: WeightedSum, parts: Parts, device: torch.device):
        super().__init__()
        tensor = partial(torch.tensor, dtype=torch.float64, device=device)
        self.used: list[int] = []
        slopes, constants, cells = [tensor(np.empty((2, 0)))], tensor([0, 0, definition.factor]), []
        for name, given in definition.weights.items():
            (basis, place), weights = parts[name], tensor(given)
            if basis is None:
                slopes.append(torch.stack([weights, weights**2]))
            elif basis.linear:
                slopes.append(torch.stack([basis.loadings @ weights, basis.squares @ weights**2]))
                constants[:2] += torch.stack([basis.centre @ weights, basis.residual @ weights**2])
            else:
                cells.append(CellSum(basis, place, weights))
                continue
            self.used += range(place.start, place.stop)
        self.cells = nn.ModuleList(cells)
        self.row_bytes = max((part.basis.row_bytes for part in cells), default=0)
        self.register_buffer("columns", torch.tensor(self.used, dtype=torch.int64, device=device))
        self.register_buffer("slopes", torch.cat(slopes, dim=1)[..., None])
        self.register_buffer("constants", constants)

    def forward(self, mean: Tensor, variance: Tensor) -> Moments:
        total, squares = self.constants[0], self.constants[1]
        if self.used:
            total, squares = self.mean(mean), squares + variance[:, self.columns] @ self.slopes[1]
        for cells in self.cells:
            own_mean, own_variance = cells(mean, variance)
            total, squares = total + own_mean, squares + own_variance
        return total, squares * self.constants[2]

    def mean(self, mean: Tensor) -> Tensor:
        """Without any `cells`."""
        return self.constants[0] + mean[:, self.columns] @ self.slopes[0]

    def bracket(self, parts: Bracket) -> Bracket:
        """From brackets of the columns `used`. Exact ones give an exact one."""
        offset, residual, factor = self.constants
        rising, falling = self.slopes[0].clamp_min(0), self.slopes[0].clamp_max(0)
        return Bracket(
            offset + parts.mean_low @ rising + parts.mean_high @ falling,
            offset + parts.mean_high @ rising + parts.mean_low @ falling,
            factor * (residual + parts.variance_low @ self.slopes[1]),
            factor * (residual + parts.variance_high.clamp_max(1e200) @ self.slopes[1]),
        )


class Summed(Predictor):
    """`base` predicts the scalars and then the fields' scores. This puts the sums between the two."""

    def __init__(self, base: Predictor, sums: Mapping[str, WeightedSum], parts: Parts, device: torch.device):
        super().__init__()
        self.base, self.sums = base, dict(sums)
        self.scalars = sum(basis is None for basis, _ in parts.values())
        self.totals = [_Sum(definition, parts, device) for definition in sums.values()]
        self.each = nn.ModuleList(self.totals)
        self.linear = not any(total.cells for total in self.totals)
        self.row_bytes = base.row_bytes + 32 * len(sums) + max(total.row_bytes for total in self.totals)

    def forward(self, x: Tensor) -> Moments:
        return self._extended(*self.base(x))

    def rough(self, x: Tensor) -> Moments:
        return self._extended(*self.base.rough(x))

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        if not self.linear:
            return (self(x) if exact else self.rough(x))[0]
        mean = self.base.mean(x, exact=exact)
        return self._joined(mean, [total.mean(mean) for total in self.totals])

    def leave_one_out(self) -> Moments:
        return self._extended(*self.base.leave_one_out())

    def selected(self, outputs: list[int]) -> Predictor:
        columns = [source for output in outputs if isinstance(source := self._source(output), int)]
        return self.base.selected(columns) if len(columns) == len(outputs) else super().selected(outputs)

    def prepare(self, x: Tensor) -> Tensor:
        return self.base.prepare(x)

    def shortcuts(self, output: int) -> list[Shortcut]:
        if isinstance(source := self._source(output), int):
            return self.base.shortcuts(source)

        def bracket(joint: Shortcut, x: Tensor) -> Bracket:
            return Bracket(*(end[:, 0] for end in joint.bracket(x)))

        return [Shortcut(partial(bracket, joint), joint.cost) for joint in self.joint_shortcuts([output])]

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        sources = [self._source(output) for output in outputs]
        if any(isinstance(source, _Sum) and source.cells for source in sources):
            return []
        used = [[source] if isinstance(source, int) else source.used for source in sources]
        needed = list(dict.fromkeys(column for own in used for column in own))
        if all(isinstance(source, int) for source in sources) and len(needed) == len(sources):
            return self.base.joint_shortcuts(needed)
        places = [[needed.index(column) for column in own] for own in used]

        def each(whole: Bracket) -> Iterator[Bracket]:
            for source, at in zip(sources, places, strict=True):
                parts = Bracket(*(end[:, at] for end in whole))
                yield parts if isinstance(source, int) else source.bracket(parts)

        def bracket(inner: Shortcut, x: Tensor) -> Bracket:
            return Bracket(*(torch.cat(end, dim=1) for end in zip(*each(inner.bracket(x)), strict=True)))

        return [Shortcut(partial(bracket, inner), inner.cost) for inner in self.base.joint_shortcuts(needed)]

    def _source(self, output: int) -> int | _Sum:
        """A column of `base`, or a sum."""
        if output < self.scalars:
            return output
        return self.totals[i] if (i := output - self.scalars) < len(self.totals) else output - len(self.totals)

    def _extended(self, mean: Tensor, variance: Tensor) -> Moments:
        means, variances = zip(*(total(mean, variance) for total in self.each), strict=True)
        return self._joined(mean, means), self._joined(variance, variances)

    def _joined(self, base: Tensor, sums: Sequence[Tensor]) -> Tensor:
        return torch.cat([base[:, : self.scalars], *sums, base[:, self.scalars :]], dim=1)
