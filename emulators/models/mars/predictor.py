"""MARS frozen to tensors."""

import torch
from torch import Tensor

from emulators.models.base import Moments, Predictor


class MarsPredictor(Predictor):
    """For each output, a weighted sum of terms, each a product of factors of one input.

    A factor is `slope * x[input] + offset`, or its positive part where it is `hinged`. A factor with slope 0 and
    offset 1 fills a spare place, and a term with weight 0 does. The variance is `floor + |terms @ root|²`, which
    grows with a row's leverage.
    """

    inputs: Tensor
    """(outputs, terms, degree), as are `slopes`, `offsets` and `hinged`."""
    slopes: Tensor
    offsets: Tensor
    hinged: Tensor
    weights: Tensor
    """(outputs, terms)"""
    root: Tensor
    """(outputs, terms, terms)"""
    floor: Tensor
    """(outputs,)"""

    def __init__(self, **state: Tensor):
        super().__init__(**state)
        self.row_bytes = 8 * 5 * self.weights.numel()

    def terms(self, x: Tensor) -> Tensor:
        """(outputs, terms, rows)"""
        columns = x.T.contiguous()
        terms = self._factor(columns, 0)
        for place in range(1, self.inputs.shape[2]):
            terms = terms * self._factor(columns, place)
        return terms

    def _factor(self, columns: Tensor, place: int) -> Tensor:
        line = columns[self.inputs[:, :, place]] * self.slopes[:, :, place, None] + self.offsets[:, :, place, None]
        return torch.where(self.hinged[:, :, place, None], line.relu(), line)

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._mean(self.terms(x))

    def _mean(self, terms: Tensor) -> Tensor:
        return (self.weights[:, None] @ terms)[:, 0].T

    def forward(self, x: Tensor) -> Moments:
        terms = self.terms(x)
        return self._mean(terms), self.floor + (self.root.transpose(1, 2) @ terms).square().sum(dim=1).T
