"""Residual diagnostics: the size and the autocorrelation of the errors that a fit calls for.

Fitting takes the slow part out of residuals, and a short series hardly shows it. So along each axis an AR(1) process is
fitted by restricted likelihood, and averaged over its posterior. Lags that it does not explain are added as found.

A model that is wrong leaves residuals that are too large, and alike in neighbouring months or cells. Counting
them as small and independent would give a posterior far too narrow.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import fft, optimize, special, stats

from emulators.calibration.cost import LEAST_ENERGY, Cost, Directions, Errors
from emulators.calibration.laplace import Linearised
from emulators.calibration.targets import FEWEST_VALUES, Series
from emulators.core.types import Floats
from emulators.errors import DataError, listing
from emulators.validation.error_model import principal_mixes

FALSE_ALARMS = 0.001
"""How often a test rejects errors that were stated rightly."""
LAG_ONE = np.sin(np.arange(64) * np.pi / 128)
"""The lag-one correlations that are weighed. Even steps in the arcsine make the reference prior."""
INDEPENDENT = 0.25
"""Stated errors stand while their probability of being independent, at first a half, is above this."""
MOST_VARIANCE = 100.0
WINSORISED = 0.95
"""A Gaussian has the 90 % interval of a scale mixture if its variance is the mixture's mean, capped at this level."""

NEGLIGIBLE = 0.01
"""Residuals with less than this share of the stated variance, as those of data with no noise, show no correlation."""
INFLATION = (0.5, 100.0)


class Spectrum(NamedTuple):
    """The errors' covariance along one axis, over that of independent errors with the variance that they were given."""

    power: Floats
    """Of the correlation, at the frequencies of twice the axis' length."""
    variance: float


class Grids:
    """Series that share their errors' statistics. Arrays have a row for each of their values, series after series."""

    def __init__(self, members: list[Series]):
        self.count, self.of_scalars = len(members), members[0].stem is not None
        self.rows = np.concatenate([series.rows for series in members])
        self.shape = tuple(np.max([series.shape for series in members], axis=0))
        along = np.hstack([np.unravel_index(series.cells, series.shape) for series in members])
        self.places = np.repeat(range(self.count), [len(series.cells) for series in members]), *along
        """Each value's series, and then its position along each axis."""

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
        grid = np.zeros((self.count, *self.shape))
        grid[self.places] = values
        return grid


class _Residuals:
    """The residuals of one stream, or of one run of scalars, with their variances."""

    def __init__(self, cost: Cost, fit: Linearised, errors: Errors, grids: Grids):
        target, rows, emulated = cost.target, grids.rows, errors.emulated[grids.rows]
        self.residual = fit.mean[rows] - cost.observed[rows]
        self.known = cost.stated[rows] + target.independent[rows] * emulated
        """All but the emulator's shared part."""
        shared = target.shared.take(rows, axis=1) * np.sqrt(emulated)
        mixes, energy = principal_mixes(torch.from_numpy(shared / np.sqrt(self.known + errors.added[rows])))
        self.shared = shared.T @ mixes[:, energy > LEAST_ENERGY].numpy()
        """(values, patterns): that part's root."""
        self.shape = cost.stated[rows] + errors.reference[rows] if grids.of_scalars else np.ones(len(rows))
        """Any added variance is a multiple of this. Scalars have units of their own, so each gains in proportion."""


def first_errors(cost: Cost, mean: Floats, variance: Floats, checked: bool) -> Errors:
    """Before any fit, from one prediction. A stream with no stated error is allowed the mean square of its misses."""
    ones, values = np.ones(len(mean)), cost.target.values
    errors = Errors(np.nan_to_num(variance), ones, 0 * ones, ones)
    for grids in _grids(cost) if checked else ():
        # With fewer values than this, the parameters could take up all of the error that is to be found.
        too_few = len(cost.fits.rows) == 1 and (len(grids.rows) < 2 or cost.fits.used.sum() <= len(cost.prior.mean))
        if _unstated(cost, grids) and not too_few:
            observed = cost.observed[grids.rows]
            errors.added[grids.rows] = np.mean(np.nan_to_num(mean[grids.rows] - observed) ** 2) + observed.var()
    if (exact := (cost.stated + errors.reference + errors.added == 0) & ~values["held_out"]).any():
        raise DataError(
            f"Neither the observation nor the model has any error for {listing(values['label'][exact], 4)}, so only "
            "an exact match would do. Give an sd above 0."
        )
    return errors


def checked_variances(cost: Cost, fit: Linearised, checked: bool) -> Errors:
    """The variances that a fit calls for. Values count in full, as a stream that counted for less would fit worse."""
    errors = cost.errors
    if cost.target.shared.size:
        errors = errors._replace(reference=np.where(fit.variance > 0, fit.variance, errors.reference))
        errors = errors._replace(inflation=_variance_inflation(cost.with_errors(errors), fit))
    added, weight = np.zeros(len(cost.observed)), cost.target.values["weight"].to_numpy()
    for grids in _grids(cost) if checked else ():
        rows, group, unstated = grids.rows, _Residuals(cost, fit, errors, grids), _unstated(cost, grids)
        # A miss in a few scalars may as well be that of a parameter on its bound.
        judged = not grids.of_scalars or len(rows) >= min(FEWEST_VALUES, fit.slopes.shape[1] + 2)
        if unstated or (judged and _mahalanobis(group, group.known) > stats.chi2.isf(FALSE_ALARMS, len(rows))):
            added[rows] = _paule_mandel(group, fit.spread[rows], weight[rows])
        if unstated:  # Values with no stated error must keep some, so theirs falls by steps.
            added[rows] = added[rows].clip(min=errors.added[rows] / 20)
    return errors._replace(added=added)


def checked_correlations(cost: Cost, fit: Linearised) -> Errors:
    """The sandwich estimate: in each direction in which the parameters move a group's values, its errors' variance.

    So correlated errors widen the posterior by just as much as they should, and least squares still gives the fit.
    """
    errors, weight = cost.errors, cost.target.values["weight"].to_numpy()
    redundancy, directions = np.ones(len(weight)), []
    for grids in _grids(cost):
        rows, group = grids.rows, _Residuals(cost, fit, errors, grids)
        sd = np.sqrt(group.known + errors.added[rows])
        residual, slopes, shared = group.residual / sd, fit.slopes[rows] / sd[:, None], group.shared / sd[:, None]
        left, suspect = _unshared(residual, shared), bool(errors.added[rows].any())
        few_scalars = grids.of_scalars and grids.shape[0] < FEWEST_VALUES
        if np.mean(left**2) < NEGLIGIBLE or (few_scalars and not suspect):
            continue
        axes = [axis for axis, size in enumerate(grids.shape) if size > 1] or [0]
        found = {axis: _spectrum(grids, axis, residual, np.hstack([slopes, shared]), left, suspect) for axis in axes}
        if not (spectra := {axis: spectrum for axis, spectrum in found.items() if spectrum}):
            continue
        basis = _basis(slopes * np.sqrt(weight[rows])[:, None])
        patterns = np.column_stack([basis, np.full(len(rows), len(rows) ** -0.5)])
        covariance = patterns.T @ np.column_stack([grids.correlated(pattern, spectra) for pattern in patterns.T])
        covariance *= max(spectrum.variance for spectrum in spectra.values())
        variance, turn = np.linalg.eigh(covariance[:-1, :-1])
        redundancy[rows] = most = max(1, covariance[-1, -1], *variance)
        directions.append(Directions(rows, basis @ turn, variance / most))
    return errors._replace(redundancy=redundancy, directions=tuple(directions))


def _variance_inflation(cost: Cost, fit: Linearised) -> Floats:
    """The factor on the emulator's variance with which held-out runs, as truths, would err as far as is claimed.

    A likelihood leans on the gaps between the few errors that it knows. Each run is judged by the others alone.
    """
    covariance, errors = cost.covariance, cost.errors
    slopes = covariance.padded(fit.slopes.T)
    pull = covariance.solve(slopes)
    spread = torch.linalg.inv(pull @ slopes.mT + torch.eye(slopes.shape[1]).to(slopes))
    shifts = covariance.errors @ pull.mT
    each, leverage = (shifts @ spread * shifts).sum(dim=-1), covariance.leverage()[:, 0]
    gain = (pull * (spread @ pull)).sum(dim=1, keepdim=True)
    unseen = (gain * covariance.padded(cost.target.unseen * errors.emulated)).sum(dim=(1, 2))
    claimed = each.sum(dim=1) + (gain * covariance.own).sum(dim=(1, 2))
    ratio = ((each / (1 - leverage) ** 2).sum(dim=1) + unseen) / claimed
    return ratio.nan_to_num(1).clamp(*INFLATION).cpu().numpy()[cost.fits.fit]


def _mahalanobis(group: _Residuals, variance: Floats) -> float:
    """The squared Mahalanobis distance of the residuals, with these variances beside the shared error."""
    residual = group.residual / np.sqrt(variance)
    return float(residual @ _unshared(residual, group.shared / np.sqrt(variance)[:, None]))


def _unshared(residual: Floats, shared: Floats) -> Floats:
    """Standardised residuals, less the part that is likely to be the emulator's shared error."""
    return residual - shared @ np.linalg.solve(shared.T @ shared + np.eye(shared.shape[1]), shared.T @ residual)


def _paule_mandel(group: _Residuals, spread: Floats, weight: Floats) -> Floats:
    """The variance with which the squared distance is what it should be (Paule and Mandel 1982).

    `spread` is the fit's own variance, which is what fitting took away from the squared residuals.
    """
    most = 2 * np.average((group.residual**2 + spread) / group.shape, weights=weight) * group.shape
    shared = np.square(group.shared).sum(axis=1)

    def excess(log_share: float) -> float:
        variance = group.known + np.exp(log_share) * most
        return _mahalanobis(group, variance / weight) + weight @ (spread / (variance + shared) - 1)

    return most * np.exp(optimize.brentq(excess, -25, 0, xtol=0.01)) if most.all() and excess(-25) > 0 else 0 * most


def _basis(slopes: Floats) -> Floats:
    """An orthonormal basis of the standardised slopes that matter."""
    basis, size, _ = np.linalg.svd(slopes, full_matrices=False)
    return basis[:, size**2 > LEAST_ENERGY]


def _unstated(cost: Cost, grids: Grids) -> bool:
    """A scalar with an sd of 0 is exact."""
    return not grids.of_scalars and not cost.stated[grids.rows].all()


def _grids(cost: Cost) -> list[Grids]:
    """Within a fit, the sites' series of one stream share their errors' statistics."""
    stream = cost.target.values["stream"].to_numpy()
    groups: dict[tuple[int, object, int], list[Series]] = {}
    for series in cost.target.series:
        kind = stream[series.rows[0]] if series.stem is None else series.stem
        groups.setdefault((cost.fits.fit[series.rows[0]], kind, len(series.shape)), []).append(series)
    return [Grids(series) for series in groups.values()]


def _spectrum(
    grids: Grids, axis: int, residual: Floats, absorbed: Floats, left: Floats, suspect: bool
) -> Spectrum | None:
    """The errors' power spectrum along one axis, or None if they may stand as they are.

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
    chance, variance = _ar1_posterior(lag_one, np.column_stack([absorbed, residual]), before, gap, suspect)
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


def _ar1_posterior(
    lag_one: Floats, columns: Floats, before: np.ndarray, gap: np.ndarray, suspect: bool
) -> tuple[Floats, Floats]:
    """The posterior of an AR(1) process: the probabilities of some variances at each correlation, and the variances.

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
