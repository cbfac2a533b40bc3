"""One output's mean in float32, and its change when one input at a time is taken from another row.

A swap moves the squared distance to a run by `u + v * x`, where `x` is the run's own value of that input. So the
Taylor series of the correlation in that move needs only the sums over the runs of `weight * derivative * x**power`,
and one product gives those for every input. No swapped row's correlations are ever formed.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from emulators.core.devices import Linear, strict_float32, tile_size
from emulators.models.gp.evaluator import Evaluator
from emulators.models.gp.posterior import extend

MOST_ROUNDING = 5e-3
"""In spreads of the output. It limits `Evaluator.mean_error`, which is some ten times the typical error."""
ORDER = 4
NEAREST = 0.002
"""The series diverges beside a run. It is taken no nearer than this share of the greatest squared distance."""


class QuickMean:
    """It works in float64 where float32 would round too much, as it can with no nugget."""

    def __init__(self, exact: Evaluator):
        rounded = exact.in_float32()
        self.evaluator = rounded if rounded.mean_error <= MOST_ROUNDING else exact

    def __call__(self, x: Tensor) -> Tensor:
        return self.evaluator.mean(x)

    def changes(self, a: Tensor, b: Tensor) -> Tensor:
        """(rows, inputs): about how the mean at `a` changes when each input alone is taken from `b`.

        The series is poor for an input that makes up much of the distance. The caller must check it.
        """
        evaluator, posterior = self.evaluator, self.evaluator.posterior
        metric = posterior.metric.to(evaluator.dtype)
        nearest = (NEAREST * metric.sum()).clamp_min(1e-8)
        parts = []
        with strict_float32(a.device):
            for tile in a.to(metric.dtype).split(256 * max(1, tile_size(a.device, 8192 * len(evaluator.runs)))):
                derivatives = evaluator.kernel.derivatives(
                    evaluator.distances(extend(tile, metric)).clamp_min_(nearest)
                )
                parts.append([sums(derivative) for sums, derivative in zip(self._sums, derivatives, strict=True)])
        step = b - a
        u, v = (metric * one.to(metric.dtype) for one in (step * (a + b), -2 * step))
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
        runs, weights = self.evaluator.runs.T, self.evaluator.posterior.weights
        powers = [torch.ones_like(runs[:1]), *(runs**power for power in range(1, ORDER + 1))]
        products, (scale, ratio) = [], self.evaluator.kernel.factors
        for order in range(1, ORDER + 1):
            terms = [powers[p] / (math.factorial(p) * math.factorial(order - p)) for p in range(order + 1)]
            factor = scale * ratio**order
            products.append(Linear((factor * torch.cat(terms) * weights).to(self.evaluator.dtype)))
        return products
