"""Multilayer perceptrons and deep ensembles, which learn all outputs together: their settings and schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from emulators.core.devices import is_out_of_memory
from emulators.errors import EmulatorError, check_choice, check_count, check_number, check_type
from emulators.models.base import Fit, Predictor
from emulators.models.nets.predictor import ACTIVATIONS, NetPredictor
from emulators.models.training_table import TableModel, TrainingTable

MOST_WEIGHTS = 50_000_000
FEWEST_ROWS = 64
"""Ranks divide a batch no finer than this, since the loss scales the errors by their mean over a rank's rows."""


class Schedule(NamedTuple):
    """A round is some steps of the optimiser, and then a look at the held-out rows."""

    rounds: int
    steps: int
    """In each round."""
    batch_size: int
    """On each rank."""
    learning_rate: float

    def rate(self, step: int) -> float:
        """A short rise, and a straight fall to nothing."""
        total = self.rounds * self.steps
        return self.learning_rate * min((step + 1) / (0.05 * total + 1), (1 - step / total) / 0.95)


@dataclass(frozen=True)
class NetSettings:
    """A setting of None is chosen from the number of rows."""

    streams: ClassVar[bool] = True
    ranges: ClassVar[Mapping[str, tuple | list]] = {
        "depth": (1, 4),
        "width": (16, 256, "log"),
        "learning_rate": (0.003, 0.1, "log"),
        "activation": list(ACTIVATIONS),
    }

    members: int = 1
    depth: int = 3
    width: int = 64
    activation: str = "silu"
    dropout: float = 0.0
    warp: bool = True
    penalty: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    patience: int = 10
    mixed_precision: bool | None = None

    def __post_init__(self) -> None:
        limits = {"members": 64, "depth": 32, "width": 4096, "patience": None, "steps": None, "batch_size": None}
        for name, most in limits.items():
            if getattr(self, name) is not None or name not in ("steps", "batch_size"):
                object.__setattr__(self, name, check_count(name, getattr(self, name), 1, most))
        check_choice("activation", self.activation, ACTIVATIONS)
        check_number("dropout", self.dropout, 0, 0.9)
        check_type("warp", self.warp, bool)
        if self.penalty is not None:
            check_number("penalty", self.penalty, 0, 1000)
        if self.learning_rate is not None:
            check_number("learning_rate", self.learning_rate, 1e-8, 1)
        if self.mixed_precision is not None:
            check_type("mixed_precision", self.mixed_precision, bool)
        if self.members * self.depth * self.width**2 > MOST_WEIGHTS:
            raise EmulatorError(f"These nets would have more than {MOST_WEIGHTS:,} weights. Lower width or members.")

    def schedule(self, rows: int, ranks: int = 1) -> Schedule:
        size = max(1.0, rows / 1000)
        batch_size = self.batch_size or min(1024, round(64 * size**0.5))
        # A few rows are soon learned. And there are enough steps for every row to be seen, however many there are.
        usual = round(min(3000, 1000 * size**0.25, max(500, 25 * rows)))
        steps = self.steps or max(usual, rows // batch_size)
        rounds = min(40, math.ceil(steps / 50))
        rate = self.learning_rate or 0.03 * max(0.6, size**-0.1) * min(1, 64 / self.width) ** 0.5
        each = max(min(batch_size, FEWEST_ROWS), math.ceil(batch_size / ranks))
        return Schedule(rounds, math.ceil(steps / rounds), each, rate)


@dataclass(frozen=True)
class MLP(NetSettings, TableModel):
    """One net."""

    def fit_table(self, table: TrainingTable) -> Fit:
        from emulators.models.nets.training import train

        try:
            return train(self, table)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Smaller batches would give another fit, so that choice is the user's.
        raise EmulatorError(
            "The device ran out of memory while training nets. Lower batch_size, width or members, or use device=cpu."
        )

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return NetPredictor(self.activation, state)


@dataclass(frozen=True)
class DeepEnsemble(MLP):
    """Several nets, whose mean is more accurate than any one, and whose disagreement adds to the variance."""

    members: int = 8
