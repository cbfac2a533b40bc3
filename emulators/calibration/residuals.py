"""Checking the stated errors of series and fields against what the best fit leaves over.

A model that is wrong leaves residuals that are too large, and alike in neighbouring months or cells. Counting
them as small and independent would give a posterior far too narrow.
"""

import numpy as np
from scipy import fft, optimize, stats

from emulators.calibration.cost import Cost, Errors
from emulators.calibration.targets import Series
from emulators.data.table import Floats

FALSE_ALARMS = 0.001
"""How often each test rejects errors that were stated rightly."""
Z = float(stats.norm.isf(FALSE_ALARMS))


def first_errors(cost: Cost, residual: Floats) -> Errors:
    """Before any fit: a stream with no stated error is allowed the mean square of these residuals."""
    errors = Errors(np.zeros_like(cost.errors.variance), np.ones_like(cost.errors.redundancy))
    for at, _, rows in _groups(cost, each_site=False):
        if not cost.stated[rows].all():
            observed = cost.target.values["observed"].to_numpy()[rows]
            errors.variance[at] = np.mean(np.nan_to_num(residual[rows]) ** 2) + observed.var()
    return errors


def checked_errors(cost: Cost, residual: Floats, emulated: Floats, spread: Floats, each_site: bool) -> Errors:
    """The errors that a fit's residuals call for.

    `emulated` is the emulator's variance. `spread` is the fit's own variance, which is what fitting took away
    from the squared residuals.
    """
    errors = Errors(np.zeros_like(cost.errors.variance), np.ones_like(cost.errors.redundancy))
    known = cost.stated + emulated
    weight = cost.target.values["weight"].to_numpy()
    for at, series, rows in _groups(cost, each_site):
        squares = residual[rows] ** 2
        unstated = not cost.stated[rows].all()
        rejected = unstated or (squares / known[rows]).sum() > stats.chi2.isf(FALSE_ALARMS, len(rows))
        if rejected:
            added = _missing_variance(squares + spread[rows], known[rows], weight[rows])
            # Values with no stated error must keep some, so theirs falls by steps.
            least = cost.errors.variance[at].max() / 20 if unstated else 0
            errors.variance[at] = max(added, least)
        scale = np.sqrt(known + errors.variance[at].max())
        errors.redundancy[at] = redundancy(series, residual / np.where(scale > 0, scale, np.inf), rejected)
    return errors


def redundancy(series: list[Series], standardised: Floats, suspect: bool) -> float:
    """How many values count as one: the product, over the axes, of the summed autocorrelation.

    The mean is not taken out, as a bias is an error that all the values share. Lags count up to the first that is
    not positive, and later ones where they stand out, as those of whole years do.
    """
    sums: dict[int, Floats] = {}
    count = sum(len(one.rows) for one in series)
    longest = max(size for one in series for size in (1, *one.shape))
    for one in series:
        grid = np.zeros(one.shape)
        grid.flat[one.cells] = standardised[one.rows]
        for axis in one.axes:
            power = abs(fft.rfft(np.moveaxis(grid, axis, -1), 2 * longest)) ** 2
            sums[axis] = sums.get(axis, 0) + fft.irfft(power.reshape(-1, longest + 1).sum(axis=0))[:longest]
    total = 1.0
    for products in sums.values():
        if products[0] > 0 and longest > 1:
            correlation = products[1:] / products[0]
            clear = correlation > Z / np.sqrt(count)
            if suspect or clear[0]:
                total *= 1 + 2 * correlation[np.logical_and.accumulate(correlation > 0) | clear].sum()
    return min(total, count)


def _missing_variance(squares: Floats, known: Floats, weight: Floats) -> float:
    """The variance that, added to each known one, leaves standardised squares that average 1."""
    most = 2 * np.average(squares, weights=weight)

    def excess(share: float) -> float:
        return float(np.average(squares / (known + share * most), weights=weight)) - 1

    return most * optimize.brentq(excess, 1e-9, 1) if most > 0 and excess(1e-9) > 0 else 0.0


def _groups(cost: Cost, each_site: bool) -> list[tuple[tuple[int | slice, int], list[Series], np.ndarray]]:
    """The series that share their errors: their place in `Errors`, themselves, and all their rows."""
    site, stream = (cost.target.values[key].to_numpy() for key in ("site", "stream"))
    groups: dict[tuple[int, int], list[Series]] = {}
    for one in cost.target.series:
        groups.setdefault((site[one.rows[0]] if each_site else 0, stream[one.rows[0]]), []).append(one)
    return [
        ((i if each_site else slice(None), j), series, np.concatenate([one.rows for one in series]))
        for (i, j), series in groups.items()
    ]
