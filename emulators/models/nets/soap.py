"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of each layer's gradient covariances.

On smooth regression it needs several times fewer steps than Adam. Here it runs on a stack of members at once.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM, MEMORY = 0.9, 0.99
WIDEST = 256
"""A wider side of a matrix is left unrotated, since its eigenvectors would take longer than they save."""


class Soap(torch.optim.Optimizer):
    """For parameters of shape (members, rows, columns). If `one_sided`, square ones are rotated on the right alone."""

    def __init__(self, weights: Iterable[Tensor], refresh: int, one_sided: bool = False):
        super().__init__(weights, {"lr": 0.0, "steps": 0})
        self.refresh, self.one_sided = refresh, one_sided

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        steps = group["steps"] = group["steps"] + 1
        rate = group["lr"] * (1 - MEMORY**steps) ** 0.5 / (1 - MOMENTUM**steps)
        for weight in group["params"]:
            state, gradient = self.state[weight], weight.grad
            if not state:
                state |= {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
            sides = (("right", gradient.mT), ("left", gradient))
            for side, matrix in sides[: 1 if self.one_sided and weight.shape[1] == weight.shape[2] else 2]:
                if matrix.shape[1] <= WIDEST and (steps < 10 or steps % 2):
                    past = state.get(f"{side}_covariance", matrix.new_zeros(()))
                    state[f"{side}_covariance"] = torch.baddbmm(past, matrix, matrix.mT, beta=MEMORY**2)
            if steps in (1, 3, 8, 20) or steps % self.refresh == 0:
                _turn(state)
            left, right = state.get("left"), state.get("right")
            turned = _between(left, gradient, right)
            state["mean"].lerp_(turned, 1 - MOMENTUM)
            state["square"].lerp_(turned.square_(), 1 - MEMORY)
            update = state["mean"] / state["square"].sqrt().add_(1e-8)
            weight.sub_(_between(left, update, right, back=True), alpha=rate)


def _between(left: Tensor | None, matrix: Tensor, right: Tensor | None, *, back: bool = False) -> Tensor:
    """Into the bases, or `back` out of them. Always a new tensor."""
    matrix = matrix.clone() if left is None else (left if back else left.mT) @ matrix
    return matrix if right is None else matrix @ (right.mT if back else right)


def _turn(state: dict[str, Tensor]) -> None:
    """Find the new eigenvectors, and carry Adam's averages over to them."""
    changes: list[Tensor | None] = []
    for side in ("left", "right"):
        covariance, old = state.get(f"{side}_covariance"), state.get(side)
        if covariance is not None:
            size = covariance.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min(1e-30)[:, None, None]
            # Distinct small additions keep the solver from stalling on the equal eigenvalues of dead units.
            floor = torch.linspace(1e-6, 2e-6, covariance.shape[1], device=covariance.device).diag()
            state[side] = torch.linalg.eigh((covariance / size + floor).double()).eigenvectors.float()
        changes.append(None if old is None else old.mT @ state[side])
    state["mean"] = _between(changes[0], state["mean"], changes[1])
    left, right = (None if change is None else change.square() for change in changes)
    state["square"] = _between(left, state["square"], right)
