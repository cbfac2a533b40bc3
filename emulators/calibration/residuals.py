"""Checking the errors against a fit: the stated ones by its residuals, and the emulator's by the held-out runs.

A model that is wrong leaves residuals that are too large, and alike in neighbouring months or cells. Counting
them as small and independent would give a posterior far too narrow.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, stats

from emulators.calibration.autocorrelation import FALSE_ALARMS, FEWEST_VALUES, Grids, spectrum
from emulators.calibration.cost import Cost
from emulators.calibration.covariance import LEAST_ENERGY, Directions, Errors
from emulators.calibration.laplace import Linearised
from emulators.calibration.targets import Series
from emulators.data.table import Floats
from emulators.errors import DataError, listing
from emulators.validation.error_model import principal_mixes

NEGLIGIBLE = 0.01
"""Residuals with less than this share of the stated variance, as those of data with no noise, show no correlation."""
INFLATION = (0.5, 100.0)


class _Group(NamedTuple):
    """The values of one stream, or of one run of scalars, with their variances."""

    grids: Grids
    residual: Floats
    known: Floats
    """All but the emulator's shared part."""
    shared: Floats
    """(values, patterns): that part's root."""
    shape: Floats
    """Any added variance is a multiple of this."""
    unstated: bool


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
        errors = errors._replace(inflation=_inflation(cost.with_errors(errors), fit))
    added, weight = np.zeros(len(cost.observed)), cost.target.values["weight"].to_numpy()
    for group in _groups(cost, fit, errors) if checked else ():
        rows = group.grids.rows
        # A miss in a few scalars may as well be that of a parameter on its bound.
        judged = group.grids.series[0].stem is None or len(rows) >= min(FEWEST_VALUES, fit.slopes.shape[1] + 2)
        if group.unstated or (judged and _distance(group, group.known) > stats.chi2.isf(FALSE_ALARMS, len(rows))):
            added[rows] = _missing_variance(group, fit.spread[rows], weight[rows])
        if group.unstated:  # Values with no stated error must keep some, so theirs falls by steps.
            added[rows] = added[rows].clip(min=errors.added[rows] / 20)
    return errors._replace(added=added)


def checked_correlations(cost: Cost, fit: Linearised) -> Errors:
    """The sandwich estimate: in each direction in which the parameters move a group's values, its errors' variance.

    So correlated errors widen the posterior by just as much as they should, and least squares still gives the fit.
    """
    errors, weight = cost.errors, cost.target.values["weight"].to_numpy()
    redundancy, directions = np.ones(len(weight)), []
    for group in _groups(cost, fit, errors):
        grids, rows = group.grids, group.grids.rows
        sd = np.sqrt(group.known + errors.added[rows])
        residual, slopes, shared = group.residual / sd, fit.slopes[rows] / sd[:, None], group.shared / sd[:, None]
        left, suspect = _unshared(residual, shared), bool(errors.added[rows].any())
        few_scalars = grids.series[0].stem is not None and grids.shape[0] < FEWEST_VALUES
        if np.mean(left**2) < NEGLIGIBLE or (few_scalars and not suspect):
            continue
        axes = [axis for axis, size in enumerate(grids.shape) if size > 1] or [0]
        found = {axis: spectrum(grids, axis, residual, np.hstack([slopes, shared]), left, suspect) for axis in axes}
        if not (spectra := {axis: one for axis, one in found.items() if one}):
            continue
        basis = _basis(slopes * np.sqrt(weight[rows])[:, None])
        patterns = np.column_stack([basis, np.full(len(rows), len(rows) ** -0.5)])
        covariance = patterns.T @ np.column_stack([grids.correlated(one, spectra) for one in patterns.T])
        covariance *= max(one.variance for one in spectra.values())
        variance, turn = np.linalg.eigh(covariance[:-1, :-1])
        redundancy[rows] = most = max(1, covariance[-1, -1], *variance)
        directions.append(Directions(rows, basis @ turn, variance / most))
    return errors._replace(redundancy=redundancy, directions=tuple(directions))


def _inflation(cost: Cost, fit: Linearised) -> Floats:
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
    unseen = (gain * covariance.padded(cost.target.unseen * errors.reference * errors.inflation)).sum(dim=(1, 2))
    claimed = each.sum(dim=1) + (gain * covariance.own).sum(dim=(1, 2))
    ratio = ((each / (1 - leverage) ** 2).sum(dim=1) + unseen) / claimed
    return ratio.nan_to_num(1).clamp(*INFLATION).cpu().numpy()[cost.fits.fit]


def _distance(group: _Group, variance: Floats) -> float:
    """The squared Mahalanobis distance of the residuals, with these variances beside the shared error."""
    residual = group.residual / np.sqrt(variance)
    return float(residual @ _unshared(residual, group.shared / np.sqrt(variance)[:, None]))


def _unshared(residual: Floats, shared: Floats) -> Floats:
    """Standardised residuals, less the part that is likely to be the emulator's shared error."""
    return residual - shared @ np.linalg.solve(shared.T @ shared + np.eye(shared.shape[1]), shared.T @ residual)


def _missing_variance(group: _Group, spread: Floats, weight: Floats) -> Floats:
    """The variance with which the squared distance is what it should be (Paule and Mandel 1982).

    `spread` is the fit's own variance, which is what fitting took away from the squared residuals.
    """
    most = 2 * np.average((group.residual**2 + spread) / group.shape, weights=weight) * group.shape
    shared = np.square(group.shared).sum(axis=1)

    def excess(log_share: float) -> float:
        variance = group.known + np.exp(log_share) * most
        return _distance(group, variance / weight) + weight @ (spread / (variance + shared) - 1)

    return most * np.exp(optimize.brentq(excess, -25, 0, xtol=0.01)) if most.all() and excess(-25) > 0 else 0 * most


def _basis(slopes: Floats) -> Floats:
    """An orthonormal one, of the standardised slopes that matter."""
    basis, size, _ = np.linalg.svd(slopes, full_matrices=False)
    return basis[:, size**2 > LEAST_ENERGY]


def _groups(cost: Cost, fit: Linearised, errors: Errors) -> list[_Group]:
    target, emulated, groups = cost.target, errors.reference * errors.inflation, []
    for grids in _grids(cost):
        rows, scalars = grids.rows, grids.series[0].stem is not None
        known = cost.stated[rows] + target.independent[rows] * emulated[rows]
        shared = target.shared.take(rows, axis=1) * np.sqrt(emulated[rows])
        mixes, energy = principal_mixes(torch.from_numpy(shared / np.sqrt(known + errors.added[rows])))
        shared = shared.T @ mixes[:, energy > LEAST_ENERGY].numpy()
        # Scalars have units of their own, so each gains in proportion to what it has.
        shape = cost.stated[rows] + errors.reference[rows] if scalars else np.ones(len(rows))
        residual = fit.mean[rows] - cost.observed[rows]
        groups.append(_Group(grids, residual, known, shared, shape, _unstated(cost, grids)))
    return groups


def _unstated(cost: Cost, grids: Grids) -> bool:
    """A scalar with an sd of 0 is exact."""
    return grids.series[0].stem is None and not cost.stated[grids.rows].all()


def _grids(cost: Cost) -> list[Grids]:
    """Within a fit, the sites' series of one stream share their errors' statistics."""
    stream = cost.target.values["stream"].to_numpy()
    groups: dict[tuple[int, object, int], list[Series]] = {}
    for one in cost.target.series:
        kind = stream[one.rows[0]] if one.stem is None else one.stem
        groups.setdefault((cost.fits.fit[one.rows[0]], kind, len(one.shape)), []).append(one)
    return [Grids(series) for series in groups.values()]
