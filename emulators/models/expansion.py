"""The frozen predictor of fields: component scores in, every cell out."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from emulators.models.base import Moments, Predictor
from emulators.models.transforms import TRANSFORMS, Output


class Basis(nn.Module):
    """One field's cells as a linear map of its scores, then its transform and bounds."""

    centre: Tensor
    loadings: Tensor
    """(scores, cells)."""
    gain: Tensor
    """What each cell's variance from the scores is multiplied by."""
    residual: Tensor
    """Each cell's variance from the components that were left out."""
    squares: Tensor
    constants: Tensor

    def __init__(self, spec: Output, centre: Tensor, loadings: Tensor, gain: Tensor, residual: Tensor):
        super().__init__()
        self.spec = spec
        self.bounded = spec.lower is not None or spec.upper is not None
        self.linear = not self.bounded and spec.transform is None
        for name, value in {"centre": centre, "loadings": loadings, "gain": gain, "residual": residual}.items():
            self.register_buffer(name, value)
        self.register_buffer("squares", loadings.square() * gain, persistent=False)
        self.register_buffer("constants", centre.new_tensor([*spec.frame, *spec.bounds]), persistent=False)
        # Undoing a logit takes 48 nodes for each cell.
        self.row_bytes = 8 * len(centre) * (4 if spec.transform is None else 160 if spec.transform == "logit" else 8)

    def forward(self, mean: Tensor, variance: Tensor) -> Moments:
        return self.physical(*self.latent(mean, variance))

    def latent(self, mean: Tensor, variance: Tensor) -> Moments:
        return torch.addmm(self.centre, mean, self.loadings), torch.addmm(self.residual, variance, self.squares)

    def physical(self, mean: Tensor, variance: Tensor) -> Moments:
        if self.spec.transform:
            origin, unit = self.constants[:2]
            mean, variance = TRANSFORMS[self.spec.transform].undo(mean, variance)
            mean, variance = origin + unit * mean, unit**2 * variance
        return self._bound(mean), variance

    def mean(self, scores: Tensor) -> Tensor:
        """Only without a transform."""
        return self._bound(torch.addmm(self.centre, scores, self.loadings))

    def rescaled(self, factor: Tensor) -> "Basis":
        return Basis(self.spec, self.centre, self.loadings, self.gain * factor, self.residual * factor)

    def at(self, cells: Tensor) -> "Basis":
        return Basis(self.spec, self.centre[cells], self.loadings[:, cells], self.gain[cells], self.residual[cells])

    def _bound(self, mean: Tensor) -> Tensor:
        return mean.clamp(*self.constants[2:]) if self.bounded else mean


class Expanded(Predictor):
    """`reduced` predicts the scalar outputs and then each field's scores. The result is in the order of `outputs`."""

    order: Tensor

    def __init__(self, reduced: Predictor, outputs: Sequence[str], bases: Sequence[Basis]):
        super().__init__()
        self.reduced, self.bases = reduced, nn.ModuleList(bases)
        self.row_bytes = reduced.row_bytes + sum(basis.row_bytes for basis in bases)
        cells = {basis.spec.name: len(basis.centre) for basis in bases}
        widths = {name: 1 for name in outputs if name not in cells} | cells
        self.scalars = len(widths) - len(cells)
        ends = accumulate([self.scalars, *(len(basis.loadings) for basis in bases)])
        self.parts = {b.spec.name: (b, slice(*pair)) for b, pair in zip(bases, pairwise(ends), strict=True)}
        """Each field's basis, and its scores' place among the columns of `reduced`."""
        columns = dict(zip(widths, torch.arange(sum(widths.values())).split(list(widths.values())), strict=True))
        self.in_order = list(widths) == list(outputs)
        order = torch.cat([columns[name] for name in outputs]).to(bases[0].centre.device)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Moments:
        mean, variance = self.reduced(x)
        means, variances = zip(*(basis(mean[:, at], variance[:, at]) for basis, at in self.parts.values()), strict=True)
        return self.joined(mean, means), self.joined(variance, variances)

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        if any(basis.spec.transform for basis, _ in self.parts.values()):
            return self(x)[0]
        mean = self.reduced.mean(x, exact=exact)
        return self.joined(mean, [basis.mean(mean[:, at]) for basis, at in self.parts.values()])

    def joined(self, reduced: Tensor, fields: Sequence[Tensor]) -> Tensor:
        """The scalars of `reduced` and these fields' cells, in the order of the outputs."""
        if not self.scalars and len(fields) == 1:
            return fields[0]
        joined = torch.cat([reduced[:, : self.scalars], *fields], dim=1)
        return joined if self.in_order else joined[:, self.order]


def reduced_outputs(specs: Sequence[Output], scores: dict[str, int]) -> list[Output]:
    """What the model itself is fitted to: the scalars, then this many scores of each field."""
    scalars = [spec for spec in specs if spec.name not in scores]
    return scalars + [Output(f"{name}, score {i + 1}") for name, count in scores.items() for i in range(count)]
