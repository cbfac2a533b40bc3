"""Kernel fusion on a GPU: Triton compiles a kernel's equation to one pass over a matrix, where torch takes seven."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["size", "columns"])
def _correlate(matrix, offsets, size, columns, equation: tl.constexpr, numbers: tl.constexpr):  # type: ignore[no-untyped-def]
    start = tl.program_id(0).to(tl.int64) * BLOCK
    steps = tl.arange(0, BLOCK)
    inside = steps < size - start
    s = tl.load(matrix + start + steps, inside)
    s = tl.where(s < numbers[1], numbers[1], tl.where(s > numbers[2], numbers[2], s))  # Unlike tl.clamp, it keeps NaN.
    offset = tl.load(offsets + ((start % columns).to(tl.int32) + steps) % columns)
    tl.store(matrix + start + steps, equation(s * numbers[0]) + offset, inside)


def compile_correlation(
    equation: Callable[[Tensor], Tensor], stretch: float, limits: tuple[float, float]
) -> Callable[[Tensor, Tensor], Tensor]:
    """As `Kernel.correlation`, but it also clamps `s`. Both arguments must be contiguous."""
    compiled = triton.jit(equation)

    def correlation(s: Tensor, offset: Tensor) -> Tensor:
        with torch.cuda.device_of(s):
            launch = _correlate[(triton.cdiv(s.numel(), BLOCK.value),)]
            launch(s, offset, s.numel(), offset.numel(), compiled, (1 / stretch, *limits))
        return s

    return correlation
