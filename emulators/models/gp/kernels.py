"""Covariance kernels: Matérn 5/2, Matérn 3/2 and the radial basis function.

Each is written first as its equation, which a GPU compiles as it stands. The forms after those are the same
functions, in as few of torch's element-wise passes as can be, since those are most of the cost of a predicted mean.
They overwrite their argument when no gradient is wanted, and take distances that are stretched to suit `exp2`, which
is much faster than `exp`.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.core.devices import Linear
from emulators.models.base import is_traced

LN2 = math.log(2)
COMPILING_BYTES = 2e11
"""Over this much of a kernel's matrices, unfused passes on a GPU lose about the time that compiling takes."""
_bytes_done: Counter[tuple] = Counter()

Correlation = Callable[[Tensor, Tensor], Tensor]


# Triton would look up an annotation that is not in quotes.
def matern52(r2: "Tensor") -> "Tensor":
    """(1 + √5 r + 5r²/3) exp(−√5 r), where r is the distance in length scales and `r2` is its square."""
    t = (5 * r2).sqrt()
    return (1 + t + 5 / 3 * r2) * (-t).exp()


def matern32(r2: "Tensor") -> "Tensor":
    """(1 + √3 r) exp(−√3 r)."""
    t = (3 * r2).sqrt()
    return (1 + t) * (-t).exp()


def rbf(r2: "Tensor") -> "Tensor":
    """exp(−r²/2)."""
    return (-0.5 * r2).exp()


class Kernel(NamedTuple):
    """All functions but the `equation` take `s = stretch * r**2`."""

    equation: Callable[[Tensor], Tensor]
    stretch: float
    limits: tuple[float, float]
    """`s` must be clamped to these. They change no correlation by 1e-20, and keep every step finite."""
    correlation: Correlation
    """(s, offset) -> k + offset. It may overwrite s."""
    slope: Callable[[Tensor, Tensor], Tensor]
    """(s, k) -> -2 dk/ds. It may overwrite s."""
    derivatives: Callable[[Tensor], list[Tensor]]
    """s -> the first four derivatives of k, each short of a constant factor. It may overwrite s."""
    factors: tuple[float, float]
    """The n-th derivative's factor is the first of these times the second to the power n."""

    def correlations(self, distances: Linear, rows: Tensor, offset: Tensor) -> Tensor:
        """`correlation(distances(rows), offset)`. A GPU fuses its passes, once enough work has come to repay it."""
        if rows.is_cuda and not (rows.requires_grad or is_traced()):
            key = self, rows.dtype, rows.device
            _bytes_done[key] += rows.nbytes // rows.shape[-1] * distances.shape[-2]
            if _bytes_done[key] >= COMPILING_BYTES and (fused := _fused(*key)):
                return fused(distances.product(rows), offset)
        return self.correlation(distances(rows), offset)


@cache
def _fused(kernel: Kernel, dtype: torch.dtype, device: torch.device) -> Correlation | None:
    """The compiled equation, if Triton works here and it agrees with torch at probes to within rounding."""
    s = torch.logspace(-8, 5, 3000, dtype=dtype, device=device).view(-1, 3)
    s[0], offset = s.new_tensor([-1, 0, math.nan]), s.new_tensor([0, -0.5, -1])
    expected = kernel.correlation(s.clamp(*kernel.limits), offset)
    try:
        from emulators.models.gp.fused import compile_correlation

        fused = compile_correlation(kernel.equation, kernel.stretch, kernel.limits)
        found = fused(s, offset)
    except Exception:  # Triton may be absent, or lack a C compiler, or not know this GPU.
        return None
    return fused if found.allclose(expected, rtol=0, atol=6 * torch.finfo(dtype).eps, equal_nan=True) else None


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
        matern52, 5 / LN2**2, (1e-30, 1e4), _matern52, _matern52_slope, _matern52_derivatives, (LN2**2 / 3, -LN2 / 2)
    ),
    "matern32": Kernel(
        matern32, 3 / LN2**2, (1e-30, 1e4), _matern32, _matern32_slope, _matern32_derivatives, (LN2, -LN2 / 2)
    ),
    "rbf": Kernel(rbf, 0.5 / LN2, (0.0, 100.0), _rbf, _rbf_slope, _rbf_derivatives, (1.0, -LN2)),
}
