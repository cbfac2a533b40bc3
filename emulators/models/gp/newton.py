"""Damped Newton descent on many independent problems at once."""

import torch
from torch import Tensor

TOLERANCE = 0.02
"""Stop when a step promises less than this in log probability: far below the posterior's own width."""
LONGEST_STEP = 1.5
LONGEST_LAST_STEP = 4.0


def _newton_step(gradient: Tensor, curvature: Tensor) -> Tensor:
    """The best step whose last element is not too long.

    For a noiseless simulator the log nugget wants to fall without end. Shortening the whole step
    for its sake would leave the length scales standing still.
    """
    last = torch.nn.functional.pad(torch.ones_like(gradient[:, :1]), (gradient.shape[1] - 1, 0))
    step, coupling = torch.linalg.solve_ex(curvature, torch.stack([-gradient, last], dim=-1)).result.unbind(-1)
    excess = step[:, -1:] - step[:, -1:].clamp(-LONGEST_LAST_STEP, LONGEST_LAST_STEP)
    return step - coupling * excess / coupling[:, -1:]


class Newton:
    """Each row has its own step length, and stops on its own. So no output affects another."""

    def __init__(self, start: Tensor, active: Tensor, tolerance: Tensor | float = TOLERANCE):
        self.trial = start
        self.active = active
        self.best = start.clone()
        self.loss = torch.full_like(start[:, 0], torch.inf)
        self._tolerance = torch.zeros_like(self.loss) + tolerance
        self._direction = torch.zeros_like(start)
        self._promise = torch.zeros_like(self.loss)
        self._length = torch.ones_like(self.loss)

    def update(self, rows: Tensor, loss: Tensor, gradient: Tensor, curvature: Tensor) -> Tensor:
        """Take the values at `trial[rows]` and choose the next trials. Returns which rows improved."""
        better = loss < self.loss[rows]
        direction = _newton_step(gradient, curvature)
        promise = -(direction * gradient).sum(dim=1) / 2
        # Rounding can spoil the curvature of a nearly singular covariance; the gradient still points downhill.
        spoilt = ~(promise >= 0)
        direction = torch.where(spoilt[:, None], -gradient.clamp(-1, 1), direction)
        promise = torch.where(spoilt, gradient.abs().amax(dim=1), promise)
        direction *= (LONGEST_STEP / direction[:, :-1].abs().amax(dim=1, keepdim=True)).clamp_max(1)

        self.loss[rows] = torch.where(better, loss, self.loss[rows])
        self.best[rows] = torch.where(better[:, None], self.trial[rows], self.best[rows])
        self._direction[rows] = torch.where(better[:, None], direction, self._direction[rows])
        self._promise[rows] = torch.where(better, promise, self._promise[rows])
        self._length[rows] = torch.where(better, (2 * self._length[rows]).clamp_max(1), 0.4 * self._length[rows])
        worthwhile = self._promise[rows] * self._length[rows] > self._tolerance[rows]
        self.active[rows] = worthwhile & (self._length[rows] > 1e-3)
        self.trial[rows] = self.best[rows] + self._length[rows, None] * self._direction[rows]
        return better

    def restart(self, chosen: Tensor, start: Tensor) -> None:
        """Begin the chosen rows afresh, forgetting their best."""
        self.trial = torch.where(chosen[:, None], start, self.trial)
        self.loss = torch.where(chosen, torch.inf, self.loss)
        self._promise = torch.where(chosen, 0, self._promise)
        self._length = torch.where(chosen, 1, self._length)
        self.active = self.active | chosen
