"""The cost function J, and R, the covariance of the observations' and the emulator's errors."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.calibration.priors import Prior
from emulators.calibration.targets import LinearCells, Predicted, Target
from emulators.core.devices import room
from emulators.core.types import Floats
from emulators.data.io.table import tidy
from emulators.data.uncertainties import Covariance, read_covariance
from emulators.errors import EmulatorError, check_choice
from emulators.validation.error_model import principal_mixes

LEAST_ENERGY = 1e-3
"""A pattern of shared errors is dropped if its variance is less than this share of the other errors'."""


class Directions(NamedTuple):
    """Orthonormal patterns over some values, along which their errors have other variances than elsewhere."""

    rows: np.ndarray
    basis: Floats
    """(rows, patterns)."""
    variance: Floats
    """Over the variance elsewhere."""


class Errors(NamedTuple):
    """What a fit has learned of its errors. Arrays have a number for each value."""

    reference: Floats
    """The emulator's variance around the optimum."""
    inflation: Floats
    """A factor on it, for the uncertainty of the errors' estimated correlation."""
    added: Floats
    """To the stated variance."""
    redundancy: Floats
    """How many values count as one."""
    directions: tuple[Directions, ...] = ()

    @property
    def emulated(self) -> Floats:
        """The emulator's variance as the cost takes it."""
        return self.reference * self.inflation


class Fits:
    """The fitted values as (fits, width). There is one fit to all sites, or one to each, padded with unused places."""

    def __init__(self, target: Target, each_site: bool):
        values, fitted = target.values, np.flatnonzero(~target.values["held_out"])
        self.fit = values["site"].to_numpy() * each_site
        """(values,): the fit that predicts each, held out or not."""
        self.place = np.zeros(len(values), dtype=int)
        """(values,): along the width."""
        self.place[fitted] = values.iloc[fitted].groupby(self.fit[fitted]).cumcount()
        self.rows = np.zeros((len(target.sites) if each_site else 1, self.place.max() + 1), dtype=int)
        self.used, at = np.zeros(self.rows.shape, dtype=bool), (self.fit[fitted], self.place[fitted])
        self.rows[at], self.used[at] = fitted, True


class MisfitCovariance:
    """The error covariance R(x) = S (N + g E) S, for each fit. Vectors are (fits, runs, width).

    N has the observations' errors, and the independent part of the emulator's. E has the second moments of the
    held-out errors, at the size that they have near the optimum. The number g(x) follows that size, and the diagonal
    S(x) then makes each value's variance exact. So one factorisation serves every x.
    """

    def __init__(
        self, target: Target, fits: Fits, stated: Floats, errors: Errors, matrices: list[tuple[np.ndarray, Floats]]
    ):
        """`matrices` are the user's own covariances, each after its values' rows. `stated` has their diagonal."""
        self.fits, self._device = fits, target.device
        emulated, noise = errors.emulated, stated + errors.added
        own = target.independent * emulated
        total, weight = noise + own, target.values["weight"].to_numpy() / errors.redundancy
        directions = list(errors.directions)
        for rows, matrix in matrices:
            sd = np.sqrt(total[rows])
            correlation = matrix / sd / sd[:, None]
            np.fill_diagonal(correlation, 1)
            directions.append(Directions(rows, *np.linalg.eigh(correlation)[::-1]))
            weight[rows] = 1
        total = np.where(total > 0, total, 1)  # Such a value is held out.
        self.weight, self.precision_root = self.padded(weight), self.padded(np.sqrt(weight / total))
        self.noise, self.own = self.padded(noise, 1), self.padded(own)
        self._basis, self._stretch = self._stacked(directions)

        self.errors = self.padded(target.shared * np.sqrt(emulated))
        """(fits, held-out runs, width): E is the sum of their outer products."""
        white = self.whitened(self.errors)
        left, energy = principal_mixes(white)
        kept = int((energy > LEAST_ENERGY).sum(dim=1).max())
        self._left, self.energy = left[..., :kept], energy[:, None, :kept] * (energy[:, None, :kept] > LEAST_ENERGY)
        self.axes = white.mT @ self._left * self.energy.clamp_min(LEAST_ENERGY).rsqrt()

        share = np.square(target.shared).sum(axis=0)
        self._shared = self.padded(share * emulated)
        self._gain = self.padded((share + target.independent) * errors.inflation)
        weights = self.padded(share / (total + share * emulated))
        self.amplitude_weights = (weights / (weights * self.padded(errors.reference)).sum(-1, True)).nan_to_num(0, 0).mT

    def padded(self, values: Floats, fill: float = 0) -> Tensor:
        """From (values,) to (fits, 1, width), or from (runs, values) to (fits, runs, width)."""
        padded = np.atleast_2d(values).astype(float, copy=False).take(self.fits.rows, axis=1)
        padded[:, ~self.fits.used] = fill
        return torch.from_numpy(padded).to(self._device).transpose(0, 1)

    def amplitude(self, variance: Tensor) -> Tensor:
        """g, from the emulator's variances: (fits, runs, 1)."""
        return variance @ self.amplitude_weights

    def stretch(self, variance: Tensor, amplitude: Tensor) -> Tensor:
        """The square of S, for as many of the first values as `variance` has."""
        parts = self.noise, self.own, self._shared, self._gain
        noise, own, shared, gain = (part[..., : variance.shape[-1]] for part in parts)
        return torch.addcmul(noise, variance, gain) / torch.addcmul(noise + own, amplitude, shared)

    def whitened(self, vectors: Tensor) -> Tensor:
        """In coordinates in which N is the identity."""
        return self._along_directions(vectors * self.precision_root, self._stretch)

    def terms(self, squares: Tensor, along: Tensor, amplitude: Tensor) -> tuple[Tensor, Tensor]:
        """The squared Mahalanobis distance in N + g E, and the log of its determinant over N's (Woodbury's identity).

        `squares` is the squared length of a whitened misfit, and `along` its product with `axes`.
        """
        energy = amplitude * self.energy
        return squares - (along.square() * (energy / (1 + energy))).sum(dim=-1), energy.log1p().sum(dim=-1)

    def solve(self, vectors: Tensor, amplitude: Tensor | float = 1.0) -> Tensor:
        """The product with the inverse of N + g E."""
        white, energy = self.whitened(vectors), amplitude * self.energy
        white = white - (white @ self.axes * (energy / (1 + energy))) @ self.axes.mT
        return self._along_directions(white, self._stretch) * self.precision_root

    def leverage(self, amplitude: Tensor | float = 1.0) -> Tensor:
        """(fits, runs or 1, held-out runs): how much of each held-out run's error the estimate of E owes to itself."""
        energy = amplitude * self.energy
        return (energy / (1 + energy)) @ self._left.square().mT

    def observation_errors(self, normal: Tensor) -> Tensor:
        """Draws of the observations' errors, from standard normal ones."""
        coloured = self._along_directions(normal, 1 / (1 + self._stretch) - 1)
        return coloured * (self.noise / self.weight).sqrt()

    def _along_directions(self, vectors: Tensor, stretch: Tensor) -> Tensor:
        return vectors + (vectors @ self._basis * stretch) @ self._basis.mT if stretch.shape[-1] else vectors

    def _stacked(self, directions: list[Directions]) -> tuple[Tensor, Tensor]:
        """Each fit's patterns side by side, and what whitening adds along each."""
        fit, place = self.fits.fit, self.fits.place
        counts = np.zeros(len(self.fits.rows), dtype=int)
        for rows, _, variances in directions:
            counts[fit[rows[0]]] += len(variances)
        basis, variance = np.zeros((*self.fits.rows.shape, counts.max())), np.ones((len(counts), 1, counts.max()))
        for rows, patterns, variances in directions:
            i = fit[rows[0]]
            columns = slice(counts[i] - len(variances), counts[i])
            basis[i, place[rows], columns], variance[i, 0, columns] = patterns, variances
            counts[i] = columns.start
        return torch.tensor(basis, device=self._device), torch.tensor(variance**-0.5 - 1, device=self._device)


class Cost:
    """The cost function J at points of the unit cube (runs, fits, inputs), once `with_errors` has set R."""

    errors: Errors
    covariance: MisfitCovariance
    _condensed: tuple[Tensor, Tensor, Tensor, Tensor]

    def __init__(self, target: Target, prior: Prior, covariance: Covariance | Mapping[str, Covariance] | None):
        self.target, self.prior, self.fits = target, prior, Fits(target, each_site=False)
        self.observed = target.values["observed"].to_numpy()
        self.stated = (target.values["sd"] ** 2 + target.values["discrepancy"] ** 2).to_numpy(copy=True)
        self.matrices = [] if covariance is None else self._matrices(covariance)

    def for_each_site(self) -> "Cost":
        other = copy(self)
        other.fits = Fits(self.target, each_site=True)
        return other

    def with_errors(self, errors: Errors) -> "Cost":
        """The determinant is counted from that at the prior mean, so that J has no units."""
        other = copy(self)
        other._weigh(errors)
        return other

    def __call__(self, unit: Tensor, predicted: Predicted | None = None) -> Tensor:
        """Equation 2: half the squared misfit in R, plus half the squared departure from the prior in B.

        The model is not run if what it `predicted` at these points is given.
        """
        terms = [self._misfit(predicted)] if predicted else map(self._terms, unit.split(self._runs_at_once))
        parts = [torch.add(*pair) for pair in terms]
        cost = ((parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)) - self._offset).T / 2 + self.prior.cost(unit)
        if not self.target.collapses:
            return cost
        chance = self.target.collapse_chance(self.prior.complete(unit))
        # The emulator knows only sound runs, so its likelihood is that given no collapse.
        return cost - (1 + 1e-12 - (chance if cost.shape[1] > 1 else chance.amax(dim=1, keepdim=True))).log()

    def squares(self, unit: Tensor) -> Tensor:
        """The squared misfit in R, for each run and fit."""
        return self._terms(unit)[0].T

    def predict(self, unit: Tensor) -> Predicted:
        return self.target.predict(self.prior.complete(unit))

    def _terms(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The squared misfit and the log determinant of its covariance, each (fits, runs or 1)."""
        if self.target.linear is not None:
            return self._condensed_terms(self.target.linear, unit)
        return self._misfit(self.predict(unit))

    def _misfit(self, predicted: Predicted) -> tuple[Tensor, Tensor]:
        covariance = self.covariance
        mean, variance = map(self._side_by_side, predicted)
        amplitude = covariance.amplitude(variance)
        stretch = covariance.stretch(variance, amplitude)
        white = covariance.whitened((mean - self._observed) * stretch.rsqrt())
        squares, log_determinant = covariance.terms(white.square().sum(dim=-1), white @ covariance.axes, amplitude)
        return squares, log_determinant + (stretch.log() * covariance.weight).sum(dim=-1)

    def _condensed_terms(self, cells: LinearCells, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The same, at a cost that is not the cells'. Their variances keep one pattern, and so whitening is linear."""
        covariance, (triangle, axes, weights, least) = self.covariance, self._condensed
        mean, variance = (moment[None] for moment in cells.reduced(self.prior.complete(unit)[:, 0]))
        scalars, amplitude = mean.shape[-1] - len(cells.loadings), variance @ weights + least
        stretch = covariance.stretch(variance[..., :scalars], amplitude)
        misses = (mean[..., :scalars] - self._observed[..., :scalars]) * stretch.rsqrt()
        parts = torch.cat([misses, mean[..., scalars:], torch.ones_like(amplitude)], dim=-1)
        squares, log_determinant = covariance.terms((parts @ triangle).square().sum(dim=-1), parts @ axes, amplitude)
        return squares, log_determinant + (stretch.log() * covariance.weight[..., :scalars]).sum(dim=-1)

    def _side_by_side(self, values: Tensor) -> Tensor:
        """From (runs, values) to (fits, runs, width)."""
        if self.fits.rows.shape == (1, values.shape[1]):
            return values[None]
        return torch.where(self._used, values[:, self._rows].transpose(0, 1), 0)

    def _weigh(self, errors: Errors) -> None:
        target, prior = self.target, self.prior
        self.errors, self.covariance = errors, MisfitCovariance(target, self.fits, self.stated, errors, self.matrices)
        self._rows = torch.tensor(self.fits.rows, device=prior.device)
        self._used = torch.tensor(self.fits.used[:, None], device=prior.device)
        self._observed = self.covariance.padded(self.observed)
        self._runs_at_once = max(1, room(prior.device, 2**25) // (8 * self.fits.rows.size))
        if cells := target.linear:
            scalars = len(self.observed) - len(cells.centre)
            constant = torch.cat([cells.centre.new_zeros(scalars), cells.centre - self._observed[0, 0, scalars:]])
            eye, weights = torch.eye(scalars).to(constant), self.covariance.amplitude_weights[0]
            white = self.covariance.whitened(torch.vstack([torch.block_diag(eye, cells.loadings), constant])[None])
            self._condensed = (
                torch.linalg.qr(white[0].T, mode="r").R.T,
                white @ self.covariance.axes,
                torch.cat([weights[:scalars], cells.squares @ weights[scalars:]]),
                cells.residual @ weights[scalars:],
            )
            self._runs_at_once = 2**16
        with torch.no_grad():
            middle = prior.tensor(prior.mean).expand(1, len(self.fits.rows), -1)
            self._offset = self._terms(middle)[1].nan_to_num(0, 0, 0)

    def _matrices(self, given: Covariance | Mapping[str, Covariance]) -> list[tuple[np.ndarray, Floats]]:
        """The fitted values of each site, and their covariance. Its diagonal takes the place of their sds."""
        sites, values = self.target.sites, self.target.values
        fitted = values[~values["held_out"]]
        if len(sites) > 1 and not (isinstance(given, Mapping) and len(given) >= fitted["site"].nunique()):
            raise EmulatorError("With several sites, give the observation covariance of each, by the site's name.")
        matrices = []
        for site, source in given.items() if isinstance(given, Mapping) else [(sites[0], given)]:
            check_choice("site", tidy(site), sites)
            own = fitted[fitted["site"] == sites.index(tidy(site))]
            matrix = read_covariance(source, list(own["label"]), "the observation covariance")
            self.stated[own.index] = matrix.diagonal() + own["discrepancy"].to_numpy() ** 2
            matrices.append((own.index.to_numpy(), matrix))
        return matrices
