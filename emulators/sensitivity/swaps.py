"""How predictions at some rows change when an input, or a group, is taken from other rows.

Sobol's, Morris's and the Fourier method all come down to this, so it is the one place that needs to be fast.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.models.gp.predictor import GPPredictor
from emulators.models.scaling import Scaled
from emulators.sensitivity.analysis import Analysis

PROBES = 64
ROUNDING = 1e-3
"""The RMS error allowed to a quick prediction, as a share of the output's standard deviation."""
TRUNCATION = 2e-3
"""Likewise for a GP's series. An index moves by about as much at the most."""
FEWEST_EXPANDED = 6
"""A series for all inputs costs about as much as this many swaps."""


class Swaps:
    """Quick paths are used only where they pass a check on rows from `a` and `b`."""

    def __init__(
        self, analysis: Analysis, a: Tensor, b: Tensor, groups: Sequence[Sequence[str]] = (), exact: bool = False
    ):
        self.targets, space = analysis.targets, analysis.space
        groups = groups or [[name] for name in space.names]
        moved = [[p.name in group and p.lower < p.upper for p in space] for group in map(set, groups)]
        self.masks = torch.tensor(moved, device=a.device)
        self.moving = self.masks.any(dim=1).nonzero()[:, 0]
        self.rows = 256 * max(1, tile_size(a.device, 256 * len(groups) * (4 + len(analysis.outputs))))
        """How many to pass at once."""
        a, b = (rows[torch.arange(PROBES, device=a.device) * 2654435761 % len(rows)] for rows in (a, b))
        self.exact = exact or not self._rounds_little(torch.cat([a, b]))
        source = self.targets.source.predictor
        self.scaled = source if isinstance(source, Scaled) and not any(source.transforms) else None
        self.gp = self.scaled.inner if self.scaled and isinstance(self.scaled.inner, GPPredictor) else None
        self.plans = {} if self.exact else self._plans(a, b)
        """For each column of a GP, the groups that its series serves, and the others."""

    def predict(self, x: Tensor) -> Tensor:
        return self.targets(x, exact=self.exact)

    def __call__(self, a: Tensor, b: Tensor, at_a: Tensor | None = None) -> Tensor:
        """The changes (groups, rows, outputs). `at_a` is `predict(a)`, if the caller has it."""
        changes = a.new_zeros(len(self.masks), len(a), len(self.targets.names))
        if self.plans and self.scaled is not None:
            return self._by_series(self.scaled, a, b)
        at_a = self.predict(a) if at_a is None else at_a
        if not self.exact:
            a, b = self.targets.views(a), self.targets.views(b)
        masks = self.masks.repeat(1, a.shape[1] // self.masks.shape[1])
        for groups in self.moving.split(tile_size(a.device, a.numel() * a.element_size())) if len(self.moving) else ():
            mixed = _mixed(a, b, masks[groups])
            y = self.targets(mixed) if self.exact else self.targets.of_views(mixed)
            changes[groups] = y.unflatten(0, (-1, len(a))) - at_a
        return changes

    def _rounds_little(self, x: Tensor) -> bool:
        y = self.targets(x)
        return bool((_rms(self.targets(x, exact=False) - y) <= ROUNDING * (y - y[0]).std(dim=0)).all())

    def _plans(self, a: Tensor, b: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        single = (self.masks.sum(dim=1) == 1).nonzero()[:, 0]
        if self.scaled is None or self.gp is None or len(single) < FEWEST_EXPANDED:
            return {}
        a, b, plans = self.scaled.inputs(a), self.scaled.inputs(b), {}
        rows = torch.cat([a, b, _mixed(a, b, self.masks[single])])
        for column in self.targets.columns:
            mean = self.gp.quick(column)
            y = mean(rows).view(-1, len(a))
            error = _rms(mean.changes(a, b)[:, self._inputs(single)] - (y[2:] - y[0]).T)
            served = single[error <= TRUNCATION * y[:2].std()]
            served = served if len(served) >= FEWEST_EXPANDED else served[:0]
            plans[column] = served, self.moving[~torch.isin(self.moving, served)]
        return plans

    def _by_series(self, scaled: Scaled, a: Tensor, b: Tensor) -> Tensor:
        assert self.gp is not None
        a, b = scaled.inputs(a), scaled.inputs(b)
        latent = a.new_zeros(len(scaled.centre), 1 + len(self.masks), len(a))
        for column, (served, others) in self.plans.items():
            mean = self.gp.quick(column)
            y = mean(torch.cat([a, _mixed(a, b, self.masks[others])])).view(-1, len(a))
            latent[column] = y[0]
            latent[column, 1 + others] = y[1:]
            if len(served):
                latent[column, 1 + served] += mean.changes(a, b)[:, self._inputs(served)].T
        flat = latent.flatten(1).T
        y = self.targets.of_columns(scaled.physical(flat, flat[:1])[0]).unflatten(0, (-1, len(a)))
        return y[1:] - y[0]

    def _inputs(self, single: Tensor) -> Tensor:
        return self.masks[single].byte().argmax(dim=1)


def _mixed(a: Tensor, b: Tensor, masks: Tensor) -> Tensor:
    """For each mask in turn, all the rows. For finite values this is exact, and quicker than `torch.where`."""
    masks = masks[:, None].to(a.dtype)
    return (a * (1 - masks)).addcmul_(b, masks).flatten(0, 1)


def _rms(values: Tensor) -> Tensor:
    return values.square().mean(dim=0).sqrt()
