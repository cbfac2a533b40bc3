"""How predictions at some rows change when an input, or a group, is taken from other rows.

Sobol's, Morris's and the Fourier method all come down to this, so it is the one place that needs to be fast.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.models.gp.predictor import GPPredictor
from emulators.models.scaling import Scaled
from emulators.sensitivity.analysis import Analysis, probes, rms

TRUNCATION = 2e-3
"""The RMS error allowed to a GP's series, as a share of the output's standard deviation."""
FEWEST_EXPANDED = 6
"""A series for all inputs costs about as much as this many swaps."""
CHECK_COST = 3e6
"""Setting up one output's series and checking it costs about as much as this many correlations."""


class Swaps:
    """Unless `exact`, quick paths are used where they pass a check on rows from `a` and `b`."""

    def __init__(
        self, analysis: Analysis, a: Tensor, b: Tensor, groups: Sequence[Sequence[str]] = (), exact: bool = False
    ):
        self.analysis, self.targets, space = analysis, analysis.targets, analysis.space
        groups = groups or [[name] for name in space.names]
        moved = [[p.name in group and p.lower < p.upper for p in space] for group in map(set, groups)]
        self.masks = torch.tensor(moved, device=a.device)
        self.moving = self.masks.any(dim=1).nonzero()[:, 0]
        width = max(len(analysis.outputs), len(self.targets.gp[0].centre) if self.targets.gp else 0)
        self.rows = 256 * max(1, tile_size(a.device, 256 * len(groups) * (4 + width)))
        """How many to pass at once."""
        if not exact:
            analysis.allow_float32(a)
        self.gp = None if analysis.exact else self.targets.gp
        self.plans = self._plans(*self.gp, probes(a), probes(b), len(a)) if self.gp else {}
        """For each column of a GP, the groups that its series serves, and the others that move."""

    def __call__(self, a: Tensor, b: Tensor, at_a: Tensor) -> Tensor:
        """The changes (groups, rows, outputs) from the predictions `at_a`."""
        if self.gp:
            return self._of_gp(*self.gp, a, b)
        changes = a.new_zeros(len(self.masks), *at_a.shape)
        predict: Callable[[Tensor], Tensor] = self.targets
        if not self.analysis.exact:
            a, b, predict = self.targets.views(a), self.targets.views(b), self.targets.of_views
        masks = self.masks.repeat(1, a.shape[1] // self.masks.shape[1])
        for groups in filter(len, self.moving.split(tile_size(a.device, a.numel() * a.element_size()))):
            changes[groups] = predict(_mixed(a, b, masks[groups])).unflatten(0, (-1, len(a))) - at_a
        return changes

    def _plans(
        self, scaled: Scaled, gp: GPPredictor, a: Tensor, b: Tensor, total: int
    ) -> dict[int, tuple[Tensor, Tensor]]:
        single = (self.masks.sum(dim=1) == 1).nonzero()[:, 0]
        plans = dict.fromkeys(self.targets.columns, (single[:0], self.moving))
        correlations_saved = (len(single) - FEWEST_EXPANDED) * total * len(gp.x)
        if correlations_saved <= CHECK_COST:
            return plans
        a, b = scaled.inputs(a), scaled.inputs(b)
        rows = torch.cat([a, b, _mixed(a, b, self.masks[single])])
        for column in plans:
            mean = gp.quick(column)
            y = mean(rows).view(-1, len(a))
            error = rms(mean.changes(a, b)[:, self._inputs(single)] - (y[2:] - y[0]).T)
            if len(served := single[error <= TRUNCATION * y[:2].std()]) >= FEWEST_EXPANDED:
                plans[column] = served, self.moving[~torch.isin(self.moving, served)]
        return plans

    def _of_gp(self, scaled: Scaled, gp: GPPredictor, a: Tensor, b: Tensor) -> Tensor:
        a, b = scaled.inputs(a), scaled.inputs(b)
        latent = a.new_zeros(len(scaled.centre), 1 + len(self.masks), len(a))
        for column, (served, others) in self.plans.items():
            mean = gp.quick(column)
            latent[column] = mean(a)
            for groups in filter(len, others.split(tile_size(a.device, a.numel() * a.element_size()))):
                latent[column, 1 + groups] = mean(_mixed(a, b, self.masks[groups])).view(-1, len(a))
            if len(served):
                latent[column, 1 + served] += mean.changes(a, b)[:, self._inputs(served)].T
        y = self.targets.of_latent(scaled, latent.flatten(1).T).unflatten(0, (-1, len(a)))
        return y[1:] - y[0]

    def _inputs(self, single: Tensor) -> Tensor:
        return self.masks[single].byte().argmax(dim=1)


def _mixed(a: Tensor, b: Tensor, masks: Tensor) -> Tensor:
    """For each mask in turn, all the rows. For finite values this is exact, and quicker than `torch.where`."""
    masks = masks[:, None].to(a.dtype)
    return (a * (1 - masks)).addcmul_(b, masks).flatten(0, 1)
