"""Stationary correlations as functions of squared distance.

These element-wise passes are most of the cost of a predicted mean. So they overwrite their argument
when no gradient is wanted, and distances are stretched to suit `exp2`, which is much faster than `exp`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.models.tracing import is_traced

LN2 = math.log(2)


class Kernel(NamedTuple):
    """The functions take `s = stretch * r**2`, where `r` is the distance in length scales."""

    stretch: float
    limits: tuple[float, float]
    """`s` must be clamped to these. They change no correlation by 1e-20, and keep every step finite."""
    correlation: Callable[[Tensor, Tensor], Tensor]
    """(s, offset) -> k + offset. It may overwrite s."""
    slope: Callable[[Tensor, Tensor], Tensor]
    """(s, k) -> -2 dk/ds. It may overwrite s."""
    derivatives: Callable[[Tensor], list[Tensor]]
    """s -> the first four derivatives of k, each short of a constant factor. It may overwrite s."""
    factors: tuple[float, float]
    """The n-th derivative's factor is the first of these times the second to the power n."""


def _spare(tensor: Tensor) -> Tensor | None:
    return None if tensor.requires_grad or is_traced() else tensor


def _shifted_root(s: Tensor) -> Tensor:
    """sqrt(s) + 1 / ln 2, through the reciprocal root, which is up to twice as fast."""
    root = s.rsqrt()
    return torch.addcmul(s.new_full((), 1 / LN2), s, root, out=_spare(root))


def _matern52(s: Tensor, offset: Tensor) -> Tensor:
    t = _shifted_root(s)
    polynomial = torch.add(t, s, alpha=LN2 / 3, out=_spare(s))
    return torch.addcdiv(offset, polynomial, torch.exp2(t, out=_spare(t)), value=LN2 * math.e, out=_spare(s))


def _matern52_slope(s: Tensor, k: Tensor) -> Tensor:
    t = _shifted_root(s)
    return t.div_(torch.add(t, s, alpha=LN2 / 3, out=s)).mul_(k).mul_(LN2**2 / 3)


def _matern32(s: Tensor, offset: Tensor) -> Tensor:
    t = _shifted_root(s)
    return torch.addcdiv(offset, t, torch.exp2(t, out=_spare(s)), value=LN2 * math.e, out=_spare(t))


def _matern32_slope(s: Tensor, k: Tensor) -> Tensor:
    return torch.div(k, _shifted_root(s), out=s).mul_(LN2)


def _rbf(s: Tensor, offset: Tensor) -> Tensor:
    return torch.addcdiv(offset, torch.ones_like(offset), torch.exp2(s, out=_spare(s)), out=_spare(s))


def _rbf_slope(s: Tensor, k: Tensor) -> Tensor:
    return torch.mul(k, 2 * LN2, out=s)


def _matern52_derivatives(s: Tensor) -> list[Tensor]:
    """Each derivative of a Matérn kernel is the Matérn form of one less smoothness: here 3/2 down to -3/2."""
    inverse = s.rsqrt()
    root = s.mul_(inverse)
    second = root.neg().exp2_()
    first = root.add_(1 / LN2).mul_(second)
    return [first, second, second * inverse, inverse.pow_(3).mul_(first)]


def _matern32_derivatives(s: Tensor) -> list[Tensor]:
    _, first, second, third = _matern52_derivatives(s.clone())
    return [first, second, third, torch.add(second, third, alpha=3 / LN2).div_(s)]


def _rbf_derivatives(s: Tensor) -> list[Tensor]:
    return [s.neg_().exp2_()] * 4


KERNELS = {
    "matern52": Kernel(
        5 / LN2**2, (1e-30, 1e4), _matern52, _matern52_slope, _matern52_derivatives, (LN2**2 / 3, -LN2 / 2)
    ),
    "matern32": Kernel(3 / LN2**2, (1e-30, 1e4), _matern32, _matern32_slope, _matern32_derivatives, (LN2, -LN2 / 2)),
    "rbf": Kernel(0.5 / LN2, (0.0, 100.0), _rbf, _rbf_slope, _rbf_derivatives, (1.0, -LN2)),
}
