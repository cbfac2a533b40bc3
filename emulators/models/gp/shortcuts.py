"""Cheap brackets on one output of a GP.

Two things make them cheap. The first blocks of the triangular factor already bound the variance from
above. And float32 is about four times as fast as float64; its rounding error is measured on probe
points for each fitted GP, and the brackets are widened by a multiple of the worst seen.
"""

from functools import partial

import torch
from torch import Tensor

from emulators.devices import linear, strict_float32, tile_size
from emulators.models.base import Bracket, Shortcut
from emulators.models.gp.kernels import Kernel
from emulators.models.gp.posterior import Posterior, explained, predictive_variance, triangular_blocks

PROBES = 256
SAFETY = 4.0
"""The worst of some hundreds of rounding errors is three standard deviations, so this allows twelve."""
KERNEL_COST = 100
"""The element-wise work for one pair of points, in multiply-adds of a matrix product."""


def gp_shortcuts(kernel: Kernel, posterior: Posterior, runs: Tensor, nugget: Tensor, amplitude: Tensor) -> list[Shortcut]:
    probes = _probes(runs)
    exact = _Evaluator(kernel, posterior, nugget, amplitude, probes, torch.float64)
    rough = _Evaluator(kernel, posterior, nugget, amplitude, probes, torch.float32)
    rough.measure_error(probes, exact)
    blocks = len(exact.blocks)
    return [
        Shortcut(partial(evaluator.bracket, depth), slowness * evaluator.cost(depth))
        for evaluator, slowness in ((rough, 1.0), (exact, 3.0))
        for depth in sorted({0, 1, (blocks + 1) // 2, blocks})
    ]


def _probes(runs: Tensor) -> Tensor:
    """Points across the runs' box, and points beside runs, where rounding behaves differently."""
    generator = torch.Generator().manual_seed(0)
    low, high = runs.aminmax(dim=0)
    spread = torch.lerp(low, high, torch.rand(PROBES, runs.shape[1], generator=generator, dtype=runs.dtype).to(runs.device))
    beside = runs[torch.arange(PROBES, device=runs.device) * len(runs) // PROBES]
    return torch.cat([spread, torch.lerp(beside, spread, 0.01)])


class _Evaluator:
    """The posterior of one output in one precision, laid out for speed."""

    def __init__(self, kernel: Kernel, posterior: Posterior, nugget: Tensor, amplitude: Tensor, probes: Tensor, dtype: torch.dtype):
        self.kernel, self.posterior, self.nugget, self.amplitude, self.dtype = kernel, posterior, nugget, amplitude, dtype
        extended = posterior.extend(probes)
        # Correlations near their mean cancel less, so sums are taken over the differences from it.
        shift = kernel.correlation(linear(extended[:32], posterior.anchors, relu=True), nugget.new_zeros(())).mean()
        self.offset = -shift.to(dtype)
        shift = -self.offset.double()
        self.anchors = posterior.anchors.to(dtype)
        readout = torch.cat([posterior.weights[None], -posterior.projection])
        self.readout = readout.to(dtype)
        self.affine = torch.cat([posterior.trend[None], posterior.trend_root])
        self.affine[:, -1] += shift * readout.sum(dim=1)
        blocks = triangular_blocks(posterior.whitener)
        self.blocks = [block.to(dtype) for block in blocks]
        self.biases = [(shift * block.sum(dim=1)).to(dtype) for block in blocks]
        self.reach = extended[:, -2].max().clamp_min(1)
        self.mean_error = self.variance_error = nugget.new_zeros(())

    def cost(self, depth: int) -> float:
        pairs = self.anchors.numel() + len(self.anchors) * (KERNEL_COST + (len(self.readout) + 16 if depth else 0))
        return pairs + sum(block.numel() for block in self.blocks[:depth])

    def measure_error(self, probes: Tensor, exact: "_Evaluator") -> None:
        ours, theirs = (evaluator.bracket(len(self.blocks), probes) for evaluator in (self, exact))
        rounding = torch.finfo(self.dtype).eps
        self.mean_error = SAFETY * ((ours.mean_low - theirs.mean_low).abs().max() + rounding * self.amplitude.sqrt())
        self.variance_error = SAFETY * ((ours.variance_low - theirs.variance_low).abs().max() + rounding * self.amplitude)

    def bracket(self, depth: int, x: Tensor) -> Bracket:
        """Bounds from the mean and the first `depth` blocks."""
        extended = self.posterior.extend(x)
        terms = len(self.readout) if depth else 1
        sums, removed = [], []
        with strict_float32(x.device):
            for tile in extended.to(self.dtype).split(self._tile_rows(depth)):
                k = self.kernel.correlation(linear(tile, self.anchors, relu=True), self.offset)
                sums.append(linear(k, self.readout) if depth else (k @ self.readout[0])[:, None])
                if depth:
                    removed.append(explained(k, self.blocks[:depth], self.biases))
        values = linear(x, self.affine[:terms, :-1], self.affine[:terms, -1]) + torch.cat(sums)
        # Rounding in the distances grows with the square of the distance from the centre.
        growth = (extended[:, -2] / self.reach).clamp_min_(1)
        mean, margin = values[:, 0], self.mean_error * growth
        low = (self.amplitude * self.nugget).expand_as(mean)
        high = torch.full_like(mean, torch.inf)
        if depth:
            variance = self.amplitude * predictive_variance(torch.cat(removed).double(), values[:, 1:], self.nugget)
            high = variance + self.variance_error * growth
            if depth == len(self.blocks):
                low = torch.maximum(low, variance - self.variance_error * growth)
        return Bracket(mean - margin, mean + margin, low, high)

    def _tile_rows(self, depth: int) -> int:
        rows = tile_size(self.anchors.device, len(self.anchors) * self.dtype.itemsize)
        return max(rows, 512 if depth > 1 else 64)
