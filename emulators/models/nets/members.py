"""The members of a deep ensemble as one batched module: their weights, loss and weight penalty."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from emulators.models.nets import NetSettings
from emulators.models.nets.predictor import MOST_LOG_VARIANCE, stacked_layers, warped

DEGREE = 8
HUBER = 0.7
"""In mean absolute errors. It grows with the rows, so that a large table's fit is of the mean, not the median."""
FIRST_L1, FIRST_GROUP, LATER_L2, WARP_L2, WARP_GROUP = 2.4, 1.2, 0.6, 0.5, 1.0
"""The penalties' weights, beside a loss that is summed over rows."""
REWEIGHT, HEAD = 0.3, 0.1


class NetStack(nn.Module):
    """Each gives every output a mean and a log variance, from standardised inputs."""

    middle: Tensor
    reach: Tensor
    legendre: Tensor

    def __init__(self, net: NetSettings, count: int, x: Tensor, outputs: int, random: torch.Generator):
        super().__init__()
        self.net = net
        low, high = x.amin(dim=0), x.amax(dim=0)
        self.register_buffer("middle", (low + high) / 2)
        self.register_buffer("reach", torch.where(high > low, (high - low) / 2, 1))
        # Columns: Legendre polynomials from degree 2, as powers from the highest. Later ones are damped.
        powers = np.zeros((DEGREE + 1, DEGREE - 1))
        for k in range(2, DEGREE + 1):
            powers[DEGREE - k :, k - 2] = np.polynomial.legendre.leg2poly(np.eye(k + 1)[k] / (k - 1))[::-1]
        self.register_buffer("legendre", x.new_tensor(powers))

        def draw(*shape: int) -> Tensor:
            return torch.randn(count, *shape, generator=random, device=x.device)

        sizes = [x.shape[1], *[net.width] * net.depth, 2 * outputs]
        gains = [0.75, *[1.5] * (net.depth - 1), 0.1]
        self.weights = nn.ParameterList(
            draw(a, b) * gain / math.sqrt(a) for (a, b), gain in zip(pairwise(sizes), gains, strict=True)
        )
        self.biases = nn.ParameterList(0.1 * draw(1, size) for size in sizes[1:])
        self.own_warp = nn.Parameter(x.new_zeros(DEGREE - 1, count, 1, x.shape[1]))
        self.shared_warp = nn.Parameter(x.new_zeros(DEGREE - 1, count, 1, 1))

    def curve(self) -> Tensor:
        """The warps as `warped` takes them, with `reach` as the slope. At first they leave the inputs as they are."""
        curve = torch.tensordot(self.legendre, self.own_warp + self.shared_warp, dims=1) * self.net.warp
        return torch.cat([curve[:-1], curve[-1:] + self.middle])

    def forward(
        self, x: Tensor, dropout: float = 0.0, random: torch.Generator | None = None, mixed: bool = False
    ) -> tuple[Tensor, ...]:
        return self.function(dropout, random, mixed)(x)

    def function(
        self, dropout: float, random: torch.Generator | None, mixed: bool
    ) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """`forward`, to call many times with the same weights. If `mixed`, the inner layers run in bfloat16."""
        *hidden, last = stacked_layers(list(self.weights), list(self.biases), self.net.activation)
        curve, count = self.curve() if self.net.warp else None, len(self.biases[0])

        def apply(x: Tensor) -> tuple[Tensor, ...]:
            h = x.expand(count, -1, -1) if curve is None else warped((x - self.middle) / self.reach, self.reach, curve)
            for i, layer in enumerate(hidden):
                # Autocast's copies of the weights would outlive a step, and go stale.
                with (
                    torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False) if mixed and i else nullcontext()
                ):
                    h = layer(h)
                if dropout:
                    kept = torch.rand(h.shape, generator=random, device=h.device) >= dropout
                    h = h * kept / (1 - dropout)
            return last(h.float()).chunk(2, dim=2)

        return apply

    @torch.no_grad()
    def penalise(self, strength: Tensor) -> None:
        """Add the penalty's gradient, times `strength` (members, 1, 1). Autograd would take several times the steps.

        The first layer's penalty is a sparse group lasso, so that inputs with no effect drop out.
        """
        (first, *later), warp = self.weights, self.own_warp
        pulls = [
            (first, first.sign(), FIRST_L1),
            (first, nn.functional.normalize(first, dim=2), FIRST_GROUP),
            *((weight, weight, 2 * LATER_L2) for weight in later),
            (warp, warp, 2 * WARP_L2),
            (warp, warp * warp.square().sum(dim=0).add_(1e-6).rsqrt_(), WARP_GROUP),
        ]
        for weight, pull, factor in pulls if self.net.warp else pulls[:-2]:
            assert weight.grad is not None
            weight.grad.addcmul_(pull, strength, value=factor)


def misfit(z: Tensor, log_variance: Tensor, used: Tensor, rows: int) -> Tensor:
    """(members,), from errors (members, rows, outputs) in units of each output's held-out error.

    The mean has a Huber loss, which counts somewhat less where a large variance is expected. The variance
    has a Gaussian likelihood. It only has to say where errors are larger, so its level is taken out.
    """
    count = used.sum(dim=1, keepdim=True).clamp_min(1)

    def average(values: Tensor) -> Tensor:
        return (values * used).sum(dim=1, keepdim=True) / count

    relative = (log_variance - average(log_variance)).clamp(-MOST_LOG_VARIANCE, MOST_LOG_VARIANCE)
    squares = z.detach().square()
    squares = (squares / average(squares).clamp_min(1e-12)).clamp_max(50)
    delta = HUBER * max(1, rows / 1000) ** 0.75
    huber = nn.functional.huber_loss(z, z.new_zeros(()).expand_as(z), reduction="none", delta=delta) / HUBER
    weight = (relative.detach().mean(dim=2, keepdim=True) * -REWEIGHT).exp()
    return average(huber * weight + HEAD * (squares * (-relative).exp() + relative)).mean(dim=(1, 2))
