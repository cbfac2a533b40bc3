"""The extended Fourier amplitude sensitivity test of Saltelli, Tarantola and Chan (1999)."""

import math

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from emulators.core.devices import shrinking
from emulators.data.names import Names
from emulators.data.space import SpaceLike
from emulators.emulator import Emulator, chunks
from emulators.errors import EmulatorError, check_count, check_number, counted
from emulators.sensitivity.analysis import (
    REPLICATES,
    SensitivityProblem,
    Swaps,
    refuse_dependent,
    shares,
    varies,
    verdict,
)

HARMONICS = 6
USUAL = 8192


@shrinking
def fast(
    emulator: Emulator,
    n: int | None = None,
    *,
    harmonics: int = HARMONICS,
    replicates: int = REPLICATES,
    outputs: Names | None = None,
    space: SpaceLike | None = None,
    tolerance: float = 0.05,
    exact: bool = False,
    seed: int = 0,
) -> xr.Dataset:
    """The extended Fourier amplitude sensitivity test (FAST99): first-order and total indices.

    Along each input's curve, that input swings quickly and the others slowly. The variance at the quick frequency's
    harmonics is the input's own, and all the variance above half that frequency is its total.

    Args:
        emulator: Any emulator, or a wrapped function.
        n: Points on each curve, at least 4 × harmonics² × inputs. By default that, or 8,192 if it is more.
        harmonics: The interference factor, M.
        replicates: Sets of curves with other phases and slow frequencies. Their spread gives the intervals.
        outputs, space, exact: As for `sobol`.
        tolerance: An output has converged if no interval reaches farther than this from its index.
        seed: For the phases and the slow frequencies.

    Returns:
        A Dataset with `first` and `total` over (output, input), and the ends of their 95 % intervals as `first_low`,
        `first_high` and so on; and `variance`, `error` and `converged` over `output`.

    Raises:
        DataError: If constraints tie inputs together, an output is unknown, or a sampled prediction is not finite.
        EmulatorError: If `n` is below the least, another option is out of range, or the sample would be too large.

    Example:
        >>> model = em.from_function(lambda x: x[:, 0] + 2 * x[:, 1], {"a": (0, 1), "b": (0, 1)})
        >>> em.fast(model)["total"].round(2).values.tolist()
        [[0.2, 0.8]]
    """
    analysis = SensitivityProblem(emulator, outputs, space, seed)
    refuse_dependent(analysis.space, "fast")
    inputs, width = len(analysis.space), len(analysis.outputs)
    harmonics, replicates = check_count("harmonics", harmonics, 2, 64), check_count("replicates", replicates, 2, 1000)
    check_number("tolerance", tolerance, 0, 1)
    quick = math.ceil(curve_points(n, inputs, harmonics) / (2 * harmonics))
    n = 2 * harmonics * quick
    points = n * (inputs + 1) * replicates
    analysis.check_size(points, n * inputs * (width + 2))

    pool = _slow_frequencies(quick // (2 * harmonics), inputs)
    found, swaps, offset = [], None, analysis.rng.random()
    with torch.no_grad():
        for turn in chunks(replicates, 1, "FAST"):
            slow = analysis.rng.permutation(pool)[:inputs][analysis.by_name]
            a = analysis.place(_curve(n, slow, analysis.rng.random(inputs)[analysis.by_name]))
            # Harmonics above M fold back onto lower ones. Phases spread over one step cancel the error of that.
            phase = (turn.start + offset) / (replicates * 2 * harmonics)
            b = analysis.place(_curve(n, np.array([quick]), np.array([phase])).expand(-1, inputs))
            swaps = swaps or Swaps(analysis, a, b, exact=exact)
            y = analysis.predict(a)
            pieces = zip(*(rows.split(swaps.rows) for rows in (a, b, y)), strict=True)
            found.append(_spectral_parts(y - y[0], torch.cat([swaps(*piece) for piece in pieces], dim=1), quick))
            analysis.watch(a)
    first, total, variances = (torch.stack(part) for part in zip(*found, strict=True))
    analysis.refuse_undefined(first, total, variances)
    variance = variances.mean(dim=(0, 1))
    varying = varies(variance, y[0])
    indices = shares("first", first, variances, varying) | shares("total", total, variances, varying)
    variables = {**indices, "variance": variance * varying, **verdict(indices, tolerance)}
    return analysis.result("fast", variables, samples=n, predictions=points, tolerance=tolerance)


def curve_points(n: int | None, inputs: int, harmonics: int = HARMONICS) -> int:
    """The points on each curve. With fewer than the least, inputs would share a slow frequency and move in step."""
    least = 4 * harmonics**2 * inputs
    if n is None:
        return max(least, USUAL)
    if (n := check_count("n", n, 1)) < least:
        raise EmulatorError(
            f"FAST needs at least {least:,} points on each curve for {counted(inputs, 'input')} and "
            f"{harmonics} harmonics, not {n:,}."
        )
    return n


def _slow_frequencies(highest: int, inputs: int) -> list[int]:
    """Slow frequencies to choose from: primes, which share no low harmonics, and if too few, the highest others."""
    primes = [k for k in range(7, highest + 1) if all(k % j for j in range(2, math.isqrt(k) + 1))]
    return primes + sorted(set(range(1, highest + 1)) - set(primes), reverse=True)[: max(0, inputs - len(primes))]


def _curve(n: int, frequencies: np.ndarray, phases: np.ndarray) -> Tensor:
    """The search curve 1/2 + arcsin(sin(angle)) / π, which is a triangle wave. Phases are in turns."""
    turns = torch.addr(torch.from_numpy(phases), torch.arange(n).double(), torch.from_numpy(frequencies / n))
    return turns.frac_().mul_(2).sub_(1).abs_()


def _spectral_parts(y: Tensor, changes: Tensor, quick: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each curve's first-order, total and whole variance (inputs, outputs). `y` is along the curve with all slow.

    The slow inputs leak into high frequencies, a switch most of all. That curve holds the same leak, so taking
    its cross-spectrum away leaves an input with no effect at exactly 0.
    """
    base, found = torch.fft.rfft(y.T, norm="forward")[:, 1:], []
    for some in changes.split(8):
        change = torch.fft.rfft(some.mT, norm="forward")[..., 1:]
        curve = base + change
        own, whole = 2 * (curve * change.conj()).real, 2 * (curve * curve.conj()).real
        own[..., -1] /= 2  # The highest frequency has no mirror image.
        whole[..., -1] /= 2
        found.append(torch.stack([own[..., quick - 1 :: quick].sum(-1), own[..., quick // 2 :].sum(-1), whole.sum(-1)]))
    first, total, whole = torch.cat(found, dim=1)
    return first, total, whole
