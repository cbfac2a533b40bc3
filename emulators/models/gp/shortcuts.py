"""Cheap brackets on one output of a GP, from the cheapest to the exact.

- A GP on a few of the runs bounds the variance from above, and the mean on both sides.
- The mean alone bounds the implausibility from above.
- The first block of the triangular factor bounds the variance from above.
- float32 gives everything several times as fast, to within its rounding error.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from emulators.models.base import Bracket, Shortcut
from emulators.models.gp.algebra import JITTER
from emulators.models.gp.evaluator import Evaluator
from emulators.models.gp.kernels import Kernel
from emulators.models.gp.posterior import Posterior

FEWEST_RUNS = 48
"""Below this, the fixed cost of a row outweighs any saving."""


def gp_shortcuts(
    kernel: Kernel,
    posterior: Posterior,
    x: Tensor,
    y: Tensor,
    nugget: Tensor,
    amplitude: Tensor,
    on_runs: Callable[[Tensor], Posterior],
) -> list[Shortcut]:
    """`on_runs` conditions the same GP on some of its runs."""
    shortcuts = []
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
            exact = Evaluator(kernel, part, x, nugget, amplitude)
            for one in (exact.in_float32(), exact):
                shortcuts.append(Shortcut(partial(_from_some_runs, one, unseen), one.cost(one.depth)))

    exact = Evaluator(kernel, posterior, x, nugget, amplitude)
    for one in (exact.in_float32(), exact):
        shortcuts += [Shortcut(partial(one.bracket, depth), one.cost(depth)) for depth in sorted({0, 1, one.depth})]
    return shortcuts


def _from_some_runs(part: Evaluator, unseen: Tensor, x: Tensor) -> Bracket:
    """By Cauchy-Schwarz, the other runs move the mean by at most the present standard deviation times
    the length of their standardised surprises, whose square is `unseen`."""
    bracket = part.bracket(part.depth, x)
    noise = part.amplitude * part.nugget
    high = bracket.variance_high + part.amplitude * JITTER  # Room for float64's own rounding.
    radius = ((high - noise) * unseen).sqrt()
    return Bracket(bracket.mean_low - radius, bracket.mean_high + radius, noise.expand_as(radius), high)
