"""The one-step predictor of an emulator with state, and the record of how to roll it out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import xarray as xr
from torch import Tensor

from emulators.data.grids.chains import Lagged, previous
from emulators.models.base import Moments, Predictor
from emulators.models.scaling import Output, Scaled


class Dynamics(NamedTuple):
    """What sets an emulator with state apart. Its inputs are the forcing, then `lagged`, then the previous state."""

    state: list[str]
    """The outputs that feed the next step."""
    step: int
    """In years."""
    lagged: list[Lagged]
    bands: xr.Dataset | None = None
    """The errors of held-out rollouts, as `validation/bands.py` records them."""


def as_changes(outputs: Sequence[Output], state: Sequence[str]) -> list[Output]:
    """What the model learns. A state's change has no bounds."""
    return [Output(spec.name, spec.units) if spec.name in state else spec for spec in outputs]


class Stepped(Predictor):
    """One step: each state output is its previous value plus the change that `changes` predicts, within its bounds.

    The other outputs, and all the variances, are those of `changes`.

    Attributes:
        changes: A fitted predictor with the same inputs and outputs.
        state_inputs, state_outputs: For each state, the position of its previous value and that of its new one.
    """

    carry: Tensor
    bounds: Tensor

    def __init__(self, changes: Scaled, outputs: Sequence[Output], state: Sequence[str]):
        super().__init__()
        self.changes, self.row_bytes = changes, changes.row_bytes + 16 * len(outputs)
        self.state_inputs = [changes.space.names.index(previous(name)) for name in state]
        self.state_outputs = [[spec.name for spec in outputs].index(name) for name in state]
        self.bounded = any(outputs[i].lower is not None or outputs[i].upper is not None for i in self.state_outputs)
        carry = changes.centre.new_zeros(len(changes.space), len(outputs))
        carry[self.state_inputs, self.state_outputs] = 1
        self.register_buffer("carry", carry, persistent=False)
        self.register_buffer("bounds", carry.new_tensor([spec.bounds for spec in outputs]).T, persistent=False)

    def forward(self, x: Tensor) -> Moments:
        return self.added(x, *self.changes(x))

    def rough(self, x: Tensor) -> Moments:
        return self.added(x, *self.changes.rough(x))

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        return self._new(x, self.changes.mean(x, exact=exact))

    def added(self, x: Tensor, change: Tensor, variance: Tensor) -> Moments:
        return self._new(x, change), variance

    def _new(self, x: Tensor, change: Tensor) -> Tensor:
        new = change + x @ self.carry
        return torch.clamp(new, self.bounds[0], self.bounds[1]) if self.bounded else new
