"""The SOAP optimiser (Vyas et al. 2024): Adam in the eigenbasis of each layer's gradient covariances.

On smooth regression it needs several times fewer steps than Adam. Here it runs on a stack of members at once.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.9, 0.99
WIDEST = 256
"""A wider side of a matrix is left unrotated, since its eigenvectors would take longer than they save."""


class Phase(NamedTuple):
    """Whether a step also adds to the covariances, and whether it finds their eigenvectors again."""

    accumulates: bool
    turns: bool


class Soap(torch.optim.Optimizer):
    """For parameters of shape (members, rows, columns). If `one_sided`, square ones are rotated on the right alone."""

    def __init__(self, weights: Iterable[Tensor], refresh: int, one_sided: bool = False):
        super().__init__(weights, {"steps": 0})
        self.refresh, self.one_sided = refresh, one_sided

    def advance(self, learning_rate: float) -> tuple[float, Phase]:
        """Count a step, and give the arguments of `update`: the rate with Adam's bias correction, and the phase."""
        group = self.param_groups[0]
        steps = group["steps"] = group["steps"] + 1
        rate = learning_rate * (1 - MEMORY**steps) ** 0.5 / (1 - MOMENTUM**steps)
        return rate, Phase(steps < 10 or steps % 2 == 1, steps in (1, 3, 8, 20) or steps % self.refresh == 0)

    @torch.no_grad()
    def update(self, rate: float | Tensor, phase: Phase) -> None:
        """All state changes in place, so that a CUDA graph can replay any step that does not turn."""
        for weight in self.param_groups[0]["params"]:
            state, gradient = self.state[weight], weight.grad
            if not state:
                state |= {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
            sides = (("right", gradient.mT), ("left", gradient))
            for side, matrix in sides[: 1 if self.one_sided and weight.shape[1] == weight.shape[2] else 2]:
                if matrix.shape[1] <= WIDEST and phase.accumulates:
                    if (name := f"{side}_covariance") not in state:
                        state[name] = matrix.new_zeros(*matrix.shape[:2], matrix.shape[1])
                    state[name].baddbmm_(matrix, matrix.mT, beta=MEMORY**2)
            if phase.turns:
                _turn(state)
            left, right = state.get("left"), state.get("right")
            turned = _between(left, gradient, right)
            state["mean"].lerp_(turned, 1 - MOMENTUM)
            state["square"].lerp_(turned.square_(), 1 - MEMORY)
            step = _between(left, state["mean"] / state["square"].sqrt().add_(1e-8), right, back=True)
            weight.addcmul_(step, rate, value=-1) if isinstance(rate, Tensor) else weight.sub_(step, alpha=rate)


def _between(left: Tensor | None, matrix: Tensor, right: Tensor | None, *, back: bool = False) -> Tensor:
    """Into the bases, or `back` out of them. Always a new tensor."""
    matrix = matrix.clone() if left is None else (left if back else left.mT) @ matrix
    return matrix if right is None else matrix @ (right.mT if back else right)


def _turn(state: dict[str, Tensor]) -> None:
    """Find the new eigenvectors, and carry Adam's averages over to them."""
    changes: list[Tensor | None] = []
    for side in ("left", "right"):
        changes.append(None)
        if (covariance := state.get(f"{side}_covariance")) is not None:
            size = covariance.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min(1e-30)[:, None, None]
            # Distinct small additions keep the solver from stalling on the equal eigenvalues of dead units.
            floor = torch.linspace(1e-6, 2e-6, covariance.shape[1], device=covariance.device).diag()
            # On the host, since a GPU takes matrices of this size one by one, and is the slower at it.
            basis = torch.linalg.eigh((covariance / size + floor).double().cpu()).eigenvectors.to(covariance)
            if side in state:
                changes[-1] = state[side].mT @ basis
            state.setdefault(side, basis).copy_(basis)
    state["mean"].copy_(_between(changes[0], state["mean"], changes[1]))
    left, right = (None if change is None else change.square() for change in changes)
    state["square"].copy_(_between(left, state["square"], right))
