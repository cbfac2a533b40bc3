"""The frozen GP predictor. It needs neither GPyTorch nor Lightning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from emulators.core.devices import Linear, tile_size
from emulators.models.base import Bracket, Moments, Predictor, Shortcut, is_traced
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.posterior import (
    ConditionedGP,
    condition,
    explained,
    extend,
    predictive_variance,
    triangular_blocks,
    with_ones,
)
from emulators.models.gp.shortcuts import QuickGPMean, SingleOutputGP, gp_shortcuts

LEAST_QUICK_WORK = 2**16
"""In rows times runs."""
TRACED_ROWS, MOST_TRACED_GROUPS = 256, 8


class GPPredictor(Predictor):
    """Its state is the runs and the hyperparameters. The factors, far larger, are derived from them."""

    separable = True
    x: Tensor
    y: Tensor
    relevance: Tensor
    """(outputs, inputs): the inverse length scales, under the name that checkpoints store."""
    nugget: Tensor
    amplitude: Tensor

    def __init__(
        self, kernel: str, trend: str, x: Tensor, y: Tensor, relevance: Tensor, nugget: Tensor, amplitude: Tensor
    ):
        super().__init__(x=x, y=y, relevance=relevance, nugget=nugget, amplitude=amplitude)
        self.kernel, self.kernel_name, self.trend_name = KERNELS[kernel], kernel, trend
        self.row_bytes = 8 * len(x)
        self._prepared: dict[tuple[torch.device, int], SingleOutputGP] = {}
        for group in self._groups(len(x)):
            part = condition(self.kernel, trend, x, y[group], relevance[group], nugget[group])
            for name, value in part._asdict().items():
                if group.start == 0:
                    self.register_buffer(name, value.new_empty(len(y), *value.shape[1:]), persistent=False)
                self.get_buffer(name)[group] = value

    def forward(self, x: Tensor) -> Moments:
        return self._moments(x, self._traced_groups() if is_traced() else self._groups(len(x)))

    def _moments(self, x: Tensor, groups: Sequence[slice | Tensor]) -> Moments:
        means, variances = [], []
        for group in groups:
            posterior = self._posterior(group)
            correlations, mean = self._mean(posterior, x)
            gap = with_ones(x) @ posterior.trend_root.mT - correlations @ posterior.projection.mT
            blocks = [Linear(block) for block in triangular_blocks(posterior.whitener)]
            removed = explained(correlations, blocks) - gap.square().sum(dim=-1)
            means.append(mean)
            variances.append(self.amplitude[group, None] * predictive_variance(removed, self.nugget[group, None]))
        return torch.cat(means).T, torch.cat(variances).T

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        # Outputs are taken one by one in float32, which repays only where each has enough work.
        if not exact and len(x) * len(self.x) >= LEAST_QUICK_WORK:
            with torch.no_grad():
                return torch.stack([self.quick_mean(output)(x) for output in range(len(self.y))]).T
        return torch.cat([self._mean(self._posterior(group), x)[1] for group in self._groups(len(x))]).T

    def selected(self, outputs: list[int]) -> Predictor:
        own = (tensor[outputs] for tensor in (self.y, self.relevance, self.nugget, self.amplitude))
        return GPPredictor(self.kernel_name, self.trend_name, self.x, *own)

    def quick_mean(self, output: int) -> QuickGPMean:
        return self._single(output).quick_mean

    def _single(self, output: int) -> SingleOutputGP:
        """Kept, with its float32 weights and rounding margins, for the next analysis."""
        if (key := (self.x.device, output)) not in self._prepared:
            own = self._posterior(output), self.x, self.nugget[output], self.amplitude[output]
            self._prepared[key] = SingleOutputGP(self.kernel, *own)
        return self._prepared[key]

    def __getstate__(self) -> dict[str, object]:
        """Packed weights cannot be copied or sent to another process."""
        return super().__getstate__() | {"_prepared": {}}

    def _mean(self, posterior: ConditionedGP, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' correlations with the runs, and the mean that follows from them."""
        distances = Linear(posterior.anchors, clamp=self.kernel.limits)
        correlations = self.kernel.correlations(distances, extend(x, posterior.metric), x.new_zeros(()))
        return correlations, (correlations @ posterior.weights[..., None])[..., 0] + posterior.trend @ with_ones(x).T

    def leave_one_out(self) -> Moments:
        """Dubrule's identities. The trend is estimated again without each run; the hyperparameters are not."""
        posterior = self._posterior(slice(None))
        precision = torch.linalg.vector_norm(posterior.whitener, dim=1) ** 2 - posterior.projection.square().sum(dim=1)
        precision = torch.where(precision > 0, precision, torch.nan)
        return (self.y - posterior.weights / precision).T, (self.amplitude[:, None] / precision).T

    def shortcuts(self, output: int) -> list[Shortcut]:
        def on_runs(rows: Tensor) -> ConditionedGP:
            own = slice(output, output + 1)
            part = condition(
                self.kernel, self.trend_name, self.x[rows], self.y[own, rows], self.relevance[own], self.nugget[own]
            )
            return ConditionedGP(*(value[0] for value in part))

        return gp_shortcuts(self._single(output), self.y[output], on_runs)

    def joint_shortcuts(self, outputs: list[int]) -> list[Shortcut]:
        """The exact step seldom has many rows, so it takes the outputs in batches."""
        *rough, exact = super().joint_shortcuts(outputs)
        chosen = torch.tensor(outputs, device=self.x.device)

        def exactly(x: Tensor) -> Bracket:
            mean, variance = self.in_chunks(
                x, lambda rows: self._moments(rows, chosen.split(self._groups(len(rows))[0].stop))
            )
            return Bracket(mean, mean, variance, variance)

        return [*rough, exact._replace(bracket=exactly)]

    def _posterior(self, outputs: int | slice | Tensor) -> ConditionedGP:
        return ConditionedGP(*(getattr(self, name)[outputs] for name in ConditionedGP._fields))

    def _traced_groups(self) -> list[slice]:
        """For a usual batch, but few, since an export holds each group's steps separately."""
        return self._groups(TRACED_ROWS, least=-(-len(self.y) // MOST_TRACED_GROUPS))

    def _groups(self, rows: int, least: int = 1) -> list[slice]:
        size = max(least, tile_size(self.x.device, max(1, rows) * self.row_bytes))
        return [slice(start, start + size) for start in range(0, len(self.y), size)]
