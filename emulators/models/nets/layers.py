"""The arithmetic of a stack of nets, which training and prediction share."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "relu": torch.relu,
}
"""Those that every export target has in double precision."""
MOST_LOG_VARIANCE = 8.0

Layer = Callable[[Tensor], Tensor]


def warped(t: Tensor, slope: Tensor, curve: Tensor) -> Tensor:
    """Each member's view (members, rows, inputs) of inputs whose training range is [-1, 1].

    `curve` (powers, members, 1, inputs) is a polynomial, highest power first. Outside the range only the slope acts.
    """
    inside, result = t.clamp(-1, 1), curve[0]
    for coefficient in curve[1:]:
        result = torch.addcmul(coefficient, result, inside)
    return torch.addcmul(result, t, slope)


def stacked_layers(weights: Sequence[Tensor], biases: Sequence[Tensor], activation: str) -> list[Layer]:
    """One function for each layer, from (members, rows, width) to the same. The last has no activation."""

    def layer(weight: Tensor, bias: Tensor, finish: Layer) -> Layer:
        return lambda h: finish(torch.baddbmm(bias, h, weight))

    finishes = [ACTIVATIONS[activation]] * (len(weights) - 1) + [lambda h: h]
    return [layer(*parts) for parts in zip(weights, biases, finishes, strict=True)]


def variance_terms(mean: Tensor, log_variance: Tensor) -> list[Tensor]:
    """From (members, rows, outputs): a constant, the variance that the members expect, and their disagreement."""
    if len(mean) == 1:
        log_variance, spread = log_variance[0], []
    else:
        log_variance = log_variance.mean(dim=0)
        spread = [(mean - mean.mean(dim=0)).square().sum(dim=0) / (len(mean) - 1)]
    expected = log_variance.clamp(-MOST_LOG_VARIANCE, MOST_LOG_VARIANCE).exp()
    return [expected.new_ones(()).expand_as(expected), expected, *spread]
