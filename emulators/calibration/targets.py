"""What is calibrated against: one list of observed values, and a model that predicts each of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.data.space import Space
from emulators.data.table import Floats


class Predicted(NamedTuple):
    mean: Tensor
    """(runs, values)."""
    variance: Tensor
    """(runs or 1, values): the emulator's."""


class LinearCells(NamedTuple):
    """The last of a target's values, where their means and variances are linear in those of some scores."""

    centre: Tensor
    loadings: Tensor
    """(scores, cells)."""
    residual: Tensor
    squares: Tensor
    """(scores, cells): the variance is `residual` plus the product of the scores' with this."""
    reduced: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From (runs, parameters) to the means and variances of the other values, and then of the scores."""


@dataclass(frozen=True)
class Series:
    """Values at one site whose neighbours may err alike: a stream's, in time or on a grid, or a run of scalars."""

    rows: np.ndarray
    """Among the target's values."""
    cells: np.ndarray
    """Their positions in the flattened grid."""
    shape: tuple[int, ...]
    stem: str | None = None
    """For scalars, the part of their names that they share."""


class Target(ABC):
    kind: str
    """`emulator` or `simulator`: whose predictions these are."""
    smooth = True
    """False for trees, which are flat between their steps."""
    collapses = False
    """Whether some runs collapse, and the observations show that the truth did not."""
    space: Space
    device = torch.device("cpu")
    sites: list[str]
    streams: dict[str, str]
    """With their units."""
    outputs: list[str]
    """All that the model gives, observed or not."""
    values: pd.DataFrame
    """Columns site and stream (both as positions), label, observed, sd, discrepancy, weight and held_out."""
    series: list[Series]
    linear: LinearCells | None = None
    """Only with one site, and no value held out."""

    @cached_property
    def shared(self) -> Floats:
        """(held-out runs, values): an emulator's errors in its own sds. Their outer products sum to a correlation."""
        return np.zeros((0, len(self.values)))

    @cached_property
    def independent(self) -> Floats:
        """(values,): the further share of an emulator's variance that each value has to itself."""
        return np.ones(len(self.values))

    @cached_property
    def unseen(self) -> Floats:
        """(values,): the part of that which stands for gaps in the held-out runs."""
        return self.independent

    @abstractmethod
    def predict(self, x: Tensor) -> Predicted:
        """At every parameter in its own units: (runs, 1, parameters), or (runs, sites, parameters) to vary by site."""

    def collapse_chance(self, x: Tensor) -> Tensor:
        """(runs, sites): the probability that a run collapses, if the target `collapses`."""
        return x.new_zeros(len(x), len(self.sites))

    def fields(self, columns: pd.DataFrame) -> dict[str, xr.Dataset]:
        """These columns, which follow `values`, on the grid of each stream that has one."""
        return {}

    def check_range(self, x: Tensor) -> None:
        """Warn if a parameter set (1, parameters) is one that the model knows nothing of."""
        return
