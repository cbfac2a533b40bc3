"""Feed-forward nets that learn all outputs together."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from emulators.models.base import Fit, Predictor
from emulators.models.nets.predictor import NetPredictor
from emulators.models.nets.settings import Net
from emulators.models.table import TableModel, TrainingTable


@dataclass(frozen=True)
class MLP(Net, TableModel):
    """One net."""

    def fit_table(self, table: TrainingTable) -> Fit:
        from emulators.models.nets.training import train

        return train(self, table)

    def rebuild(self, state: Mapping[str, Tensor]) -> Predictor:
        return NetPredictor(self.activation, state)


@dataclass(frozen=True)
class DeepEnsemble(MLP):
    """Several nets, whose mean is more accurate than any one, and whose disagreement adds to the variance."""

    members: int = 8
