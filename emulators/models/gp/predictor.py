"""The frozen GP predictor. It needs neither GPyTorch nor Lightning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from emulators.core.devices import Linear, gathered, tile_size
from emulators.models.base import OUTPUT_BYTES, Bracket, Moments, Predictor, Shortcut, is_traced
from emulators.models.gp.kernels import KERNELS
from emulators.models.gp.posterior import (
    ConditionedGP,
    condition,
    explained,
    extend,
    predictive_variance,
    triangular_blocks,
    whitener_of,
    with_ones,
)
from emulators.models.gp.shortcuts import QuickGPMean, SingleOutputGP, gp_shortcuts

LEAST_QUICK_WORK = 2**16
"""In rows times runs."""
TRACED_ROWS, MOST_TRACED_GROUPS = 256, 8
MANY_OUTPUTS = 256
"""Past this many, a predictor starts without its whiteners, which take the square of the runs for each output."""
MOST_SIFTED_OUTPUTS = 1024
"""Rough brackets hold some hundred kilobytes for each output, so more than this are judged together only exactly."""


class GPPredictor(Predictor):
    """Its state is the runs and the hyperparameters. The factors, far larger, are derived from them."""

    separable = True
    x: Tensor
    y: Tensor
    relevance: Tensor
    """(outputs, inputs): the inverse length scales, under the name that checkpoints store."""
    nugget: Tensor
    amplitude: Tensor
    whitener: Tensor
    """Empty while each is made afresh where it is needed."""

    def __init__(
        self, kernel: str, trend: str, x: Tensor, y: Tensor, relevance: Tensor, nugget: Tensor, amplitude: Tensor
    ):
        super().__init__(x=x, y=y, relevance=relevance, nugget=nugget, amplitude=amplitude)
        self.kernel, self.kernel_name, self.trend_name = KERNELS[kernel], kernel, trend
        self.row_bytes = max(8 * len(x), OUTPUT_BYTES * len(y))
        self._prepared: dict[tuple[torch.device, int], SingleOutputGP] = {}
        self._rows_served = 0
        for group in self._groups(len(x)):
            part = condition(self.kernel, trend, x, y[group], relevance[group], nugget[group])
            if len(y) > MANY_OUTPUTS:
                part = part._replace(whitener=part.whitener[:, :0])
            for name, value in part._asdict().items():
                if group.start == 0:
                    self.register_buffer(name, value.new_empty(len(y), *value.shape[1:]), persistent=False)
                self.get_buffer(name)[group] = value

    def forward(self, x: Tensor) -> Moments:
        return self._moments(x, self._traced_groups() if is_traced() else self._groups(len(x)), len(self.y))

    def _moments(self, x: Tensor, groups: Sequence[slice | Tensor], outputs: int) -> Moments:
        if not (self.whitener.numel() or is_traced()):
            self._keep_if_busy(len(x))

        def moments(group: slice | Tensor) -> Moments:
            posterior = self._posterior(group)
            correlations, mean = self._mean(posterior, x)
            gap = with_ones(x) @ posterior.trend_root.mT - correlations @ posterior.projection.mT
            whitener = posterior.whitener if posterior.whitener.numel() else self._whitener(group)
            blocks = [Linear(block) for block in triangular_blocks(whitener)]
            removed = explained(correlations, blocks) - gap.square().sum(dim=-1)
            return mean, self.amplitude[group, None] * predictive_variance(removed, self.nugget[group, None])

        if is_traced():
            means, variances = zip(*map(moments, groups), strict=True)
            return torch.cat(means).T, torch.cat(variances).T
        mean, variance = gathered(map(moments, groups), outputs)
        return mean.T, variance.T

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        # Outputs are taken one by one in float32, which repays only where each has enough work.
        if not exact and len(x) * len(self.x) >= LEAST_QUICK_WORK:
            with torch.no_grad():
                return gathered(([self.quick_mean(i)(x)[None]] for i in range(len(self.y))), len(self.y))[0].T
        return gathered((self._mean(self._posterior(own), x)[1:] for own in self._groups(len(x))), len(self.y))[0].T

    @torch.inference_mode(False)
    def keep_whiteners(self) -> None:
        """Hold every output's whitener from now on, as a GP of few outputs does from the start."""
        if not self.whitener.numel():
            (self.whitener,) = gathered(([self._whitener(own)] for own in self._groups(len(self.x))), len(self.y))

    def _keep_if_busy(self, rows: int) -> None:
        """Once the results so far dwarf the whiteners; or after a few calls with too few rows to repay making them."""
        runs = len(self.x)
        self._rows_served += rows if 2 * rows >= runs else runs**2
        if self._rows_served > 4 * runs**2:
            self.keep_whiteners()

    def _whitener(self, outputs: slice | Tensor) -> Tensor:
        if self.whitener.numel():
            return self.whitener[outputs]
        return whitener_of(self.kernel, self.x, self.y[outputs], self.relevance[outputs], self.nugget[outputs])

    def selected(self, outputs: list[int]) -> Predictor:
        own = (tensor[outputs] for tensor in (self.y, self.relevance, self.nugget, self.amplitude))
        return GPPredictor(self.kernel_name, self.trend_name, self.x, *own)

    def quick_mean(self, output: int) -> QuickGPMean:
        return self._single(output).quick_mean

    def _single(self, output: int) -> SingleOutputGP:
        """Kept, with its float32 weights and rounding margins, for the next analysis."""
        if (key := (self.x.device, output)) not in self._prepared:
            self.keep_whiteners()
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
        lengths = ([torch.linalg.vector_norm(self._whitener(own), dim=1)] for own in self._groups(len(self.x)))
        precision = gathered(lengths, len(self.y))[0] ** 2 - posterior.projection.square().sum(dim=1)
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
        chosen = torch.tensor(outputs, device=self.x.device)

        def exactly(x: Tensor) -> Bracket:
            mean, variance = self.in_chunks(
                x, lambda rows: self._moments(rows, chosen.split(self._groups(len(rows))[0].stop), len(chosen))
            )
            return Bracket(mean, mean, variance, variance)

        if len(outputs) > MOST_SIFTED_OUTPUTS:
            return [Shortcut(exactly, len(outputs) * self.shortcuts(outputs[0])[-1].cost)]
        *rough, exact = super().joint_shortcuts(outputs)
        return [*rough, exact._replace(bracket=exactly)]

    def _posterior(self, outputs: int | slice | Tensor) -> ConditionedGP:
        return ConditionedGP(*(getattr(self, name)[outputs] for name in ConditionedGP._fields))

    def _traced_groups(self) -> list[slice]:
        """For a usual batch, but few, since an export holds each group's steps separately."""
        return self._groups(TRACED_ROWS, least=-(-len(self.y) // MOST_TRACED_GROUPS))

    def _groups(self, rows: int, least: int = 1) -> list[slice]:
        if len(self.y) > MANY_OUTPUTS:  # A group's whiteners, when made or picked out, take as much as so many rows.
            rows = max(rows, len(self.x))
        size = max(least, tile_size(self.x.device, max(1, rows) * 8 * len(self.x)))
        return [slice(start, start + size) for start in range(0, len(self.y), size)]
