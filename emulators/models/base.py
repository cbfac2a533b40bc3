"""What every model and every predictor must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from emulators.errors import EmulatorError

Moments = tuple[Tensor, Tensor]


class Bracket(NamedTuple):
    """Bounds, each of shape (rows,), that hold one output's exact mean and variance."""

    mean_low: Tensor
    mean_high: Tensor
    variance_low: Tensor
    variance_high: Tensor


class Shortcut(NamedTuple):
    """A way to bracket one output, and its cost for a row relative to the output's other shortcuts."""

    bracket: Callable[[Tensor], Bracket]
    cost: float


class Predictor(nn.Module):
    """A frozen map from float64 inputs (rows, inputs) to a mean and a variance (rows, outputs)."""

    row_bytes: int = 1024
    """Working memory for each row, which sets the chunk size."""

    def forward(self, x: Tensor) -> Moments:
        raise NotImplementedError

    def prepare(self, x: Tensor) -> Tensor:
        """The rows as the shortcuts take them. All outputs' shortcuts share this work."""
        return x

    def shortcuts(self, output: int) -> list[Shortcut]:
        """Brackets for analyses that seldom need exact values, ending with an exact one. Optional."""
        return []

    def leave_one_out(self) -> Moments:
        """The prediction of each training run from the others, where there is a closed form."""
        raise EmulatorError("This model has no closed-form leave-one-out. Use k_fold.")


class Fit(NamedTuple):
    """A predictor of the outputs that could be fitted, and why each other one, by position, could not."""

    predictor: Predictor
    failures: dict[int, str]


@dataclass(frozen=True)
class Model(ABC):
    """A model's settings. Its fields are the keys of its Hydra config."""

    @abstractmethod
    def fit(self, x: Tensor, y: Tensor, seed: int, log_dir: Path | None) -> Fit:
        """Fit inputs scaled to about [-0.5, 0.5] and standardised outputs, which are NaN where missing."""

    @abstractmethod
    def restore(self, state: Mapping[str, Tensor]) -> Predictor:
        """Rebuild a predictor from its `state_dict`."""
