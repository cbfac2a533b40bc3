"""Fast approximations to one output of a GP: float32, bounds on its mean and variance, and a Taylor series.

- float32 gives everything several times as fast, to within a rounding error that is measured at probes.
- A GP on a few of the runs bounds the variance from above, and the mean on both sides.
- The mean alone bounds the implausibility from above.
- The first block of the triangular factor bounds the variance from above.
- A Taylor series gives the change in the mean when one input at a time is taken from another row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.core.devices import Linear, strict_float32, tile_size
from emulators.models.base import Bracket, Shortcut
from emulators.models.gp.kernels import Kernel
from emulators.models.gp.posterior import (
    JITTER,
    ConditionedGP,
    explained,
    extend,
    predictive_variance,
    triangular_blocks,
)

PROBES = 256
SAFETY = 4.0
"""The worst of some hundreds of rounding errors is three standard deviations, so this allows twelve."""

# Costs are in multiply-adds of a float32 matrix product.
ROW_COST, KERNEL_COST, VARIANCE_COST = 15_000, 65, 35
SLOWNESS = {torch.float32: 1.0, torch.float64: 3.5}

FEWEST_RUNS = 48
"""Below this, the fixed cost of a row outweighs any saving."""

MOST_ROUNDING = 5e-3
"""In spreads of the output. It limits `SingleOutputGP.mean_error`, which is some ten times the typical error."""
ORDER = 4
NEAREST = 0.002
"""The series diverges beside a run. It is taken no nearer than this share of the greatest squared distance."""


class _Sums(NamedTuple):
    mean: Tensor
    removed: Tensor
    """The variance that the blocks explain, less the trend's uncertainty."""
    growth: Tensor
    """Rounding in the distances grows with the square of the distance from the centre."""


@dataclass(eq=False)
class SingleOutputGP:
    """One output, laid out for speed. It works in float64, or in float32 if it has an `exact` twin to check against."""

    kernel: Kernel
    posterior: ConditionedGP
    runs: Tensor
    nugget: Tensor
    amplitude: Tensor
    exact: "SingleOutputGP | None" = None

    def __post_init__(self) -> None:
        self.dtype = torch.float32 if self.exact else torch.float64
        self.bands = triangular_blocks(self.posterior.whitener)
        self.depth = len(self.bands)

    @cached_property
    def in_float32(self) -> "SingleOutputGP":
        return replace(self, exact=self)

    @cached_property
    def quick_mean(self) -> "QuickGPMean":
        return QuickGPMean(self)

    def cost(self, depth: int) -> float:
        runs, inputs = self.posterior.anchors.shape
        each = inputs + KERNEL_COST + (VARIANCE_COST + len(self.posterior.projection) if depth else 0)
        return ROW_COST + SLOWNESS[self.dtype] * (runs * each + sum(band.numel() for band in self.bands[:depth]))

    def bracket(self, depth: int, x: Tensor) -> Bracket:
        """Bounds from the mean and the first `depth` blocks."""
        sums = self._sums(depth, x)
        mean_error, error = (self.errors[0] * sums.growth, self.errors[1] * self._leverage(sums, self.errors[1]))
        low, high = (self.amplitude * self.nugget).expand_as(error), torch.full_like(error, torch.inf)
        if depth:
            high = self.amplitude * predictive_variance(sums.removed - error, self.nugget)
        if depth == self.depth:
            low = self.amplitude * predictive_variance(sums.removed + error, self.nugget)
        return Bracket(sums.mean - mean_error, sums.mean + mean_error, low, high)

    def mean(self, x: Tensor) -> Tensor:
        return self._sums(0, x).mean

    @cached_property
    def mean_error(self) -> Tensor:
        """The first of `errors`, from fewer probes and without the cost of any variance."""
        assert self.exact
        probes = self.probes[: 2 * PROBES : 8]
        seen = (self.mean(probes) - self.exact.mean(probes)).abs().max()
        return SAFETY * torch.maximum(seen, (self.posterior.weights * self._rounding).norm())

    @cached_property
    def probes(self) -> Tensor:
        """Points across the runs' box, beside runs, and outside the box. Rounding differs among the three."""
        if self.exact:
            return self.exact.probes
        runs = self.runs
        unit = torch.rand(PROBES, runs.shape[1], generator=torch.Generator().manual_seed(0), dtype=runs.dtype)
        spread = torch.lerp(*runs.aminmax(dim=0), unit.to(runs.device))
        beside = runs[torch.arange(PROBES, device=runs.device) * len(runs) // PROBES]
        far = torch.logspace(0, 3, PROBES, dtype=runs.dtype, device=runs.device)
        return torch.cat([spread, torch.lerp(beside, spread, 0.01), torch.lerp(beside, spread, far[:, None])])

    @cached_property
    def reach(self) -> Tensor:
        return extend(self.probes[:PROBES], self.posterior.metric)[:, -2].max().clamp_min(1)

    @cached_property
    def at_probes(self) -> _Sums:
        return self._sums(self.depth, self.probes)

    @cached_property
    def errors(self) -> tuple[Tensor | float, Tensor | float]:
        """For the mean and for the removed variance: a multiple of the worst error seen on the probes.

        Probes can miss a spot where a few runs carry huge weights. So neither falls below an estimate
        from the rounding in each run's correlation, at its steepest.
        """
        if not self.exact:
            return 0.0, 0.0
        ours, true = self.at_probes, self.exact.at_probes
        mean = ((ours.mean - true.mean).abs() / true.growth).max()
        removed = ((ours.removed - true.removed).abs() / self._leverage(true, 0.0)).max()
        return (
            SAFETY * torch.maximum(mean, (self.posterior.weights * self._rounding).norm()),
            SAFETY * torch.maximum(removed, 2 * self._rounding.max()),
        )

    @property
    def _rounding(self) -> Tensor:
        steepest = self.kernel.slope(self.runs.new_full((), self.kernel.limits[0]), self.runs.new_ones(())) / 2
        return torch.finfo(self.dtype).eps * (1 + steepest * self.posterior.anchors[:, -1])

    @cached_property
    def typical_variance(self) -> Tensor:
        return predictive_variance((self.exact or self).at_probes.removed[:PROBES], self.nugget).median()

    def _leverage(self, sums: _Sums, error: Tensor | float) -> Tensor:
        """Rounding in the variance also grows with the kriging weights, which grow with the standard deviation.

        That is itself known only to within `error`, hence the last term.
        """
        if not self.exact:
            return sums.growth
        ratio = predictive_variance(sums.removed, self.nugget) / self.typical_variance
        return sums.growth * (1 + ratio + (error / self.typical_variance) ** 2).sqrt()

    @cached_property
    def distances(self) -> Linear:
        return Linear(self.posterior.anchors.to(self.dtype), clamp=self.kernel.limits)

    @cached_property
    def offset(self) -> Tensor:
        """Minus each run's mean correlation. Sums over differences from the mean cancel less."""
        s = self.distances(extend(self.probes[:64], self.posterior.metric).to(self.dtype))
        return -self.kernel.correlation(s, s.new_zeros(())).mean(dim=0)

    @cached_property
    def readouts(self) -> list[tuple[Linear, Tensor, Tensor]]:
        """Weights on the correlations, on the inputs and on 1: for the mean, and then with the trend's uncertainty."""
        posterior = self.posterior
        weights = torch.cat([posterior.weights[None], -posterior.projection])
        trend = torch.cat([posterior.trend[None], posterior.trend_root])
        constants = trend[:, -1] - weights @ self.offset.double()
        return [(Linear(weights[:n].to(self.dtype)), trend[:n, :-1].T, constants[:n]) for n in (1, len(weights))]

    @cached_property
    def blocks(self) -> list[Linear]:
        return [
            Linear(band.to(self.dtype), -(band @ self.offset[: band.shape[1]].double()).to(self.dtype))
            for band in self.bands
        ]

    def _sums(self, depth: int, x: Tensor) -> _Sums:
        readout, slopes, constants = self.readouts[depth > 0]
        metric = self.posterior.metric.to(self.dtype)
        sums, parts, lengths = [], [], []
        with strict_float32(x.device):
            for tile in self._tiles(x):
                extended = extend(tile.to(self.dtype), metric)
                centred = self.kernel.correlations(self.distances, extended, self.offset)
                lengths.append(extended[:, -2].double())
                sums.append(readout(centred))
                if depth:
                    parts.append(explained(centred, self.blocks[:depth]))
        values = torch.cat(sums)[: len(x)].double().add_(constants)
        if len(self.posterior.projection) > 1:
            values.addmm_(x, slopes)
        removed = torch.zeros_like(values[:, 0])
        if depth:
            removed = torch.cat(parts)[: len(x)] - values[:, 1:].square().sum(dim=1)
        return _Sums(values[:, 0], removed, (torch.cat(lengths)[: len(x)] / self.reach).clamp_min_(1))

    def _tiles(self, rows: Tensor) -> list[Tensor]:
        """Pieces in few distinct sizes, since oneDNN compiles a kernel for each. The last may be padded."""
        size = 256 * max(2, tile_size(rows.device, 128 * sum(self.distances.shape) * self.dtype.itemsize))
        *whole, last = rows.split(size)
        step = min(size, max(64, 2 ** len(last).bit_length() // 4)) if self.exact else 1
        return [*whole, torch.nn.functional.pad(last, (0, 0, 0, -len(last) % step))]


def gp_shortcuts(whole: SingleOutputGP, y: Tensor, on_runs: Callable[[Tensor], ConditionedGP]) -> list[Shortcut]:
    """Brackets on one output, from the cheapest to the exact. `on_runs` conditions the same GP on some of its runs."""
    shortcuts, posterior, x, amplitude = [], whole.posterior, whole.runs, whole.amplitude
    present = (~y.isnan()).nonzero()[:, 0]
    y = y.nan_to_num()
    for size in (len(present) // 15, len(present) // 5):
        if size < FEWEST_RUNS:
            continue
        rows = present[torch.arange(size, device=x.device) * len(present) // size]
        part = on_runs(rows)
        # The bound needs these runs to identify every term of the trend.
        if part.projection.any(dim=1).sum() == posterior.projection.any(dim=1).sum():
            unseen = (posterior.weights @ y - part.weights @ y[rows]).clamp_min(0) * 1.01 / amplitude.clamp_min(1e-300)
            exact = replace(whole, posterior=part)
            for gp in (exact.in_float32, exact):
                shortcuts.append(Shortcut(partial(_from_some_runs, gp, unseen), gp.cost(gp.depth)))

    for gp in (whole.in_float32, whole):
        shortcuts += [Shortcut(partial(gp.bracket, depth), gp.cost(depth)) for depth in sorted({0, 1, gp.depth})]
    return shortcuts


def _from_some_runs(part: SingleOutputGP, unseen: Tensor, x: Tensor) -> Bracket:
    """By Cauchy-Schwarz, the other runs move the mean by at most the present standard deviation times
    the length of their standardised residuals, whose square is `unseen`."""
    bracket = part.bracket(part.depth, x)
    noise = part.amplitude * part.nugget
    high = bracket.variance_high + part.amplitude * JITTER  # Room for float64's own rounding.
    radius = ((high - noise) * unseen).sqrt()
    return Bracket(bracket.mean_low - radius, bracket.mean_high + radius, noise.expand_as(radius), high)


class QuickGPMean:
    """One output's mean in float32; or in float64 where that would round too much, as it can with no nugget."""

    def __init__(self, exact: SingleOutputGP):
        rounded = exact.in_float32
        self.gp = rounded if rounded.mean_error <= MOST_ROUNDING else exact
        self.runs = len(exact.runs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.gp.mean(x)

    def changes(self, a: Tensor, b: Tensor) -> Tensor:
        """(rows, inputs): about how the mean at `a` changes when each input alone is taken from `b`.

        A swap moves the squared distance to a run by `u + v * x`, where `x` is the run's own value of that input. So
        the Taylor series of the correlation in that move needs only the sums over the runs of
        `weight * derivative * x**power`, and one product gives those for every input.

        The series is poor for an input that makes up much of the distance. The caller must check it.
        """
        gp, posterior = self.gp, self.gp.posterior
        metric = posterior.metric.to(gp.dtype)
        nearest = (NEAREST * metric.sum()).clamp_min(1e-8)
        parts = []
        with strict_float32(a.device):
            for tile in a.to(metric.dtype).split(256 * max(1, tile_size(a.device, 8192 * len(gp.runs)))):
                derivatives = gp.kernel.derivatives(gp.distances(extend(tile, metric)).clamp_min_(nearest))
                parts.append([sums(derivative) for sums, derivative in zip(self._sums, derivatives, strict=True)])
        step = b - a
        u, v = (metric * term.to(metric.dtype) for term in (step * (a + b), -2 * step))
        # Horner's rule in both, over the terms sums[order][power] * u**(order - power) * v**power.
        sums = [torch.cat(part) for part in zip(*parts, strict=True)]
        total = torch.zeros_like(u)
        for power in range(ORDER, -1, -1):
            columns = slice(1 + (power - 1) * len(metric), 1 + power * len(metric)) if power else slice(1)
            inner = sums[-1][:, columns]
            for order in range(ORDER - 1, power - 1, -1):
                inner = torch.addcmul(sums[order - 1][:, columns], inner, u) if order else inner * u
            total = torch.addcmul(inner, total, v)
        return torch.addcmul(total.double(), step, posterior.trend[:-1])

    @cached_property
    def _sums(self) -> list[Linear]:
        """For each order, from its derivatives at the runs to its coefficients: for power 0, then each input's."""
        runs, weights = self.gp.runs.T, self.gp.posterior.weights
        powers = [torch.ones_like(runs[:1]), *(runs**power for power in range(1, ORDER + 1))]
        products, (scale, ratio) = [], self.gp.kernel.factors
        for order in range(1, ORDER + 1):
            terms = [powers[p] / (math.factorial(p) * math.factorial(order - p)) for p in range(order + 1)]
            factor = scale * ratio**order
            products.append(Linear((factor * torch.cat(terms) * weights).to(self.gp.dtype)))
        return products
