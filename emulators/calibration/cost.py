"""The cost of Raoult et al., with the emulator's errors as part of the observations' covariance."""

from collections.abc import Mapping
from copy import copy

import numpy as np
import torch
from torch import Tensor

from emulators.calibration.covariance import Errors, Fits, MisfitCovariance
from emulators.calibration.priors import Prior
from emulators.calibration.targets import LinearCells, Predicted, Target
from emulators.data.covariances import Covariance, read_covariance
from emulators.data.table import Floats, tidy
from emulators.devices import room
from emulators.errors import EmulatorError, check_choice


class Cost:
    """J at points of the unit cube (runs, fits, inputs), once `with_errors` has set R."""

    errors: Errors
    covariance: MisfitCovariance
    _condensed: tuple[Tensor, Tensor, Tensor, Tensor]

    def __init__(self, target: Target, prior: Prior, covariance: Covariance | Mapping[str, Covariance] | None):
        self.target, self.prior, self.fits = target, prior, Fits.of(target, each_site=False)
        self.observed = target.values["observed"].to_numpy()
        self.stated = (target.values["sd"] ** 2 + target.values["discrepancy"] ** 2).to_numpy(copy=True)
        self.matrices = [] if covariance is None else self._matrices(covariance)

    def for_each_site(self) -> "Cost":
        other = copy(self)
        other.fits = Fits.of(self.target, each_site=True)
        return other

    def with_errors(self, errors: Errors) -> "Cost":
        """The determinant is counted from that at the prior mean, so that J has no units."""
        other = copy(self)
        other._weigh(errors)
        return other

    def __call__(self, unit: Tensor) -> Tensor:
        """Equation 2: half the squared misfit in R, plus half the squared departure from the prior in B."""
        parts = [torch.add(*self._terms(part)) for part in unit.split(self._runs_at_once)]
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
        covariance = self.covariance
        mean, variance = (self._side_by_side(one) for one in self.predict(unit))
        amplitude = covariance.amplitude(variance)
        stretch = covariance.stretch(variance, amplitude)
        white = covariance.whitened((mean - self._observed) * stretch.rsqrt())
        squares, log_determinant = covariance.terms(white.square().sum(dim=-1), white @ covariance.axes, amplitude)
        return squares, log_determinant + (stretch.log() * covariance.weight).sum(dim=-1)

    def _condensed_terms(self, cells: LinearCells, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The same, at a cost that is not the cells'. Their variances keep one pattern, and so whitening is linear."""
        covariance, (triangle, axes, weights, least) = self.covariance, self._condensed
        mean, variance = (one[None] for one in cells.reduced(self.prior.complete(unit)[:, 0]))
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
