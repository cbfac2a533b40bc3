"""What is calibrated against: one list of observed values, and a model that predicts each of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from emulators.data.space import Space


class Predicted(NamedTuple):
    """An emulator's error has a part of each value's own, and a part that a field's cells share through its scores."""

    mean: Tensor
    """(runs, values)."""
    variance: Tensor
    """(runs or 1, values)."""
    loadings: Tensor | None = None
    """(runs or 1, values, scores)."""
    score_sd: Tensor | None = None
    """(runs, sites, scores)."""


class LinearCells(NamedTuple):
    """The last of a target's values, where they are linear in some scores and have a fixed variance of their own."""

    centre: Tensor
    basis: Tensor
    """(cells, scores): the mean is `centre + basis @ scores`."""
    loadings: Tensor
    variance: Tensor
    reduced: Callable[[Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]
    """From (runs, parameters) to the other values' mean and variance, and the scores with their sd."""


@dataclass(frozen=True)
class Series:
    """The values of one stream at one site that lie in order, in time or on a grid."""

    rows: np.ndarray
    """Among the target's values."""
    cells: np.ndarray
    """Their positions in the flattened grid."""
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    """The axes along which neighbours mean something."""


class Target(ABC):
    kind: str
    """`emulator` or `simulator`: whose predictions these are."""
    smooth = True
    """False for trees, which are flat between their steps."""
    space: Space
    device = torch.device("cpu")
    sites: list[str]
    streams: dict[str, str]
    """With their units."""
    values: pd.DataFrame
    """Columns site and stream (both as positions), label, observed, sd, discrepancy, weight and held_out."""
    series: list[Series]
    linear: LinearCells | None = None
    """Only with one site, and no value held out."""

    @abstractmethod
    def predict(self, x: Tensor) -> Predicted:
        """At every parameter in its own units: (runs, 1, parameters), or (runs, sites, parameters) to vary by site."""

    def fields(self, columns: pd.DataFrame) -> dict[str, xr.Dataset]:
        """These columns, which follow `values`, on the grid of each stream that has one."""
        return {}

    def check_range(self, x: Tensor) -> None:
        """Warn if a parameter set (1, parameters) is one that the model knows nothing of."""
        return
