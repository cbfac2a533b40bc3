"""The autocorrelation of a series' or a field's errors, from the residuals of a fit.

Fitting takes the slow part out of residuals, and a short series hardly shows it. So along each axis an AR(1) process is
fitted by restricted likelihood, and averaged over its posterior. Lags that it does not explain are added as found.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import fft, special, stats

from emulators.calibration.targets import Series
from emulators.data.table import Floats

FALSE_ALARMS = 0.001
"""How often a test rejects errors that were stated rightly."""
FEWEST_VALUES = 8
"""From which to judge a correlation."""
LAG_ONE = np.sin(np.arange(64) * np.pi / 128)
"""The lag-one correlations that are weighed. Even steps in the arcsine make the reference prior."""
INDEPENDENT = 0.25
"""Stated errors stand while their probability of being independent, at first a half, is above this."""
MOST_VARIANCE = 100.0
WINSORISED = 0.95
"""A Gaussian has the 90 % interval of a scale mixture if its variance is the mixture's mean, capped at this level."""


class Spectrum(NamedTuple):
    """The errors' covariance along one axis, over that of independent errors with the variance that they were given."""

    power: Floats
    """Of the correlation, at the frequencies of twice the axis' length."""
    variance: float


@dataclass(frozen=True)
class Grids:
    """Series that share their errors' statistics. Arrays have a row for each of their values, series after series."""

    series: list[Series]

    @cached_property
    def rows(self) -> np.ndarray:
        return np.concatenate([one.rows for one in self.series])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(np.max([one.shape for one in self.series], axis=0))

    @cached_property
    def places(self) -> tuple[np.ndarray, ...]:
        """Each value's series, and then its position along each axis."""
        parts = (
            (np.full(len(one.cells), i), *np.unravel_index(one.cells, one.shape)) for i, one in enumerate(self.series)
        )
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    def neighbours(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """For each value, the one before it along an axis, and the gap between them. The first of a line has gap 0."""
        along, others = self.places[axis + 1], np.delete(self.places, axis + 1, axis=0)
        order = np.lexsort([along, *others])
        before = np.empty_like(order)
        before[order] = np.roll(order, 1)
        gap = np.where((others == others[:, before]).all(axis=0), along - along[before], 0)
        return before, gap.clip(min=0)

    def lagged_sums(self, values: Floats, axis: int) -> Floats:
        """The sum of the products of values that lie 0, 1, 2 and more steps apart."""
        power = abs(_fourier(self._on_grid(values), axis)) ** 2
        return fft.irfft(power.reshape(-1, power.shape[-1]).sum(axis=0))[: self.shape[axis]]

    def correlated(self, values: Floats, spectra: dict[int, Spectrum]) -> Floats:
        """The product of the correlation matrix, which is separable, and a vector."""
        grid = self._on_grid(values)
        for axis, (power, _) in spectra.items():
            grid = np.moveaxis(fft.irfft(_fourier(grid, axis) * power)[..., : self.shape[axis]], -1, axis + 1)
        return grid[self.places]

    def _on_grid(self, values: Floats) -> Floats:
        grid = np.zeros((len(self.series), *self.shape))
        grid[self.places] = values
        return grid


def spectrum(
    grids: Grids, axis: int, residual: Floats, absorbed: Floats, left: Floats, suspect: bool
) -> Spectrum | None:
    """The errors' spectrum along one axis, or None if they may stand as they are.

    Args:
        grids: Where the values lie.
        axis: Of the grids.
        residual: (values,), standardised.
        absorbed: (values, patterns), likewise: what the parameters and the emulator's shared error may have added.
        left: The residual, less the emulator's likely error.
        suspect: Whether the errors' variance was not stated, or has been rejected.
    """
    size, count = grids.shape[axis], len(residual)
    before, gap = grids.neighbours(axis)
    # An error that outlasts the series is a bias. It cannot be told from the parameters, unless they fail to mimic it.
    longest = size if np.count_nonzero(gap) >= FEWEST_VALUES - 1 else 1
    lag_one = LAG_ONE[longest >= (1 + LAG_ONE) / (1 - LAG_ONE)]
    chance, variance = _posterior(lag_one, np.column_stack([absorbed, residual]), before, gap, suspect)
    correlations = lag_one[:, None] ** np.arange(size)
    if stands := not suspect and chance[0].sum() > INDEPENDENT:
        covariance = correlations[0]
    else:
        of_mean = variance * (2 * correlations @ (1 - np.arange(size) / size) - 1)[:, None]
        cap = np.quantile(of_mean.ravel(), WINSORISED, weights=chance.ravel(), method="inverted_cdf")
        covariance = (chance * variance * np.minimum(1, cap / of_mean)).sum(axis=1) @ correlations
    amplitude, correlation = max(1.0, covariance[0]), covariance / covariance[0]

    # The mean is not taken out, as a bias is an error that all the values share.
    pairs = grids.lagged_sums(np.ones(count), axis).round() / count
    excess = grids.lagged_sums(left, axis) / count - amplitude * correlation * pairs
    excess[0] = 0
    chance_size = amplitude * np.sqrt((2 * correlation @ correlation - 1) / count)  # By Bartlett's formula.
    runs = np.diff(np.sign(excess), prepend=0).astype(bool).cumsum()
    clear = np.isin(runs, runs[abs(excess) > stats.norm.isf(FALSE_ALARMS / size / 2) * chance_size])
    if stands and not clear.any():
        return None
    unexplained = _power(clear * excess / pairs.clip(min=0.25) / amplitude).clip(min=0)
    return Spectrum(_power(correlation) + unexplained, amplitude)


def _fourier(grid: Floats, axis: int) -> np.ndarray:
    """Along one axis, which then comes last. It is padded, so that its ends do not meet."""
    return fft.rfft(np.moveaxis(grid, axis + 1, -1), 2 * grid.shape[axis + 1])


def _power(correlation: Floats) -> Floats:
    return 2 * fft.rfft(correlation, 2 * len(correlation)).real - correlation[0]


def _posterior(
    lag_one: Floats, columns: Floats, before: np.ndarray, gap: np.ndarray, suspect: bool
) -> tuple[Floats, Floats]:
    """The probabilities of some variances at each lag-one correlation, and those variances.

    The last of `columns` is the residual. The others have unknown coefficients, each standard normal.
    """
    count, gram, log_determinant = len(columns), np.zeros((len(lag_one), *[columns.shape[1]] * 2)), 0.0
    for step in np.unique(gap):
        now, then = columns[gap == step], columns[before[gap == step]]
        kept = (lag_one**step * (step > 0))[:, None, None]
        across = now.T @ then
        gram += (now.T @ now - kept * (across + across.T) + kept**2 * (then.T @ then)) / (1 - kept**2)
        log_determinant += len(now) * np.log1p(-(kept[:, 0] ** 2))
    energy, axes = np.linalg.eigh(gram[:, :-1, :-1])
    energy, along = energy.clip(min=0)[:, None], (gram[:, -1:, :-1] @ axes) ** 2

    def squares(variance: Floats) -> Floats:
        total = gram[:, -1, -1:]
        return np.maximum(total - (along / (variance[..., None] + energy)).sum(axis=-1), 1e-12 * total)

    centre = np.ones((len(lag_one), 1))
    for _ in range(3):
        freedom = (count - (energy / (centre[..., None] + energy)).sum(axis=-1)).clip(min=1)
        centre = (squares(centre) / freedom).clip(1e-6, MOST_VARIANCE)
    spacing = np.sqrt(2 / freedom) / 2
    variance = np.hstack([np.ones_like(centre), centre * np.exp(spacing * np.arange(-8, 15))])
    # The variance is uniform in its logarithm, over a factor of 10,000; or it is as stated.
    prior = np.hstack([np.full_like(centre, not suspect), spacing / np.log(1e4) * (variance[:, 1:] <= MOST_VARIANCE)])
    prior[1:] /= max(1, len(lag_one) - 1)
    log_determinant = log_determinant + count * np.log(variance) + np.log1p(energy / variance[..., None]).sum(axis=-1)
    with np.errstate(divide="ignore"):
        return special.softmax(np.log(prior) - (squares(variance) / variance + log_determinant) / 2), variance
