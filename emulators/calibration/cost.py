"""The cost of Raoult et al., with the emulator's variance as part of the observations' covariance."""

from collections.abc import Mapping
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from emulators.calibration.priors import Prior
from emulators.calibration.targets import LinearCells, Predicted, Target
from emulators.data.covariances import Covariance, read_covariance
from emulators.data.table import Floats, tidy
from emulators.errors import EmulatorError, check_choice


class Errors(NamedTuple):
    """What the residuals add to the stated errors. Each is (sites, streams)."""

    variance: Floats
    """Added to each value's own."""
    redundancy: Floats
    """How many values count as one."""


class Cost:
    """J at points of the unit cube (runs, fits, inputs). There is one fit to all sites, or one to each."""

    _variance: Tensor
    _weight: Tensor
    _rotated: tuple[Tensor, Tensor] | None

    def __init__(self, target: Target, prior: Prior, covariance: Covariance | Mapping[str, Covariance] | None):
        self.target, self.prior = target, prior
        values = target.values
        fitted = values[~values["held_out"]]
        # Sites lie side by side, each padded with values of no weight.
        place = (fitted["site"].to_numpy(), fitted.groupby("site").cumcount().to_numpy())
        self.rows = np.zeros((len(target.sites), place[1].max() + 1), dtype=int)
        self.used = np.zeros(self.rows.shape, dtype=bool)
        self.rows[place], self.used[place] = fitted.index, True
        self._rows = torch.tensor(self.rows, device=prior.device)
        self._used = torch.tensor(self.used, device=prior.device)
        self._observed = self._padded(values["observed"].to_numpy())
        self.stated = (values["sd"] ** 2 + values["discrepancy"] ** 2).to_numpy(copy=True)
        self.matrix = None if covariance is None else self._matrices(covariance)
        shape = (len(target.sites), len(target.streams))
        self._weigh(Errors(np.zeros(shape), np.ones(shape)))
        self._offset = prior.tensor(np.zeros(len(target.sites)))

    def with_errors(self, errors: Errors) -> "Cost":
        """The determinant is counted from that at the prior mean, so that J has no units."""
        other = copy(self)
        other._weigh(errors)
        with torch.no_grad():
            _, log_determinant = other._terms(self.prior.tensor(self.prior.mean)[None, None])
        other._offset = log_determinant[0].nan_to_num(0, 0, 0)
        return other

    def __call__(self, unit: Tensor) -> Tensor:
        """Equation 2: half the squared misfit in R, plus half the squared departure from the prior in B."""
        squares, log_determinant = self._terms(unit)
        misfit = (squares + (log_determinant - self._offset)) / 2
        return (misfit.sum(dim=1, keepdim=True) if unit.shape[1] == 1 else misfit) + self.prior.cost(unit)

    def squares(self, unit: Tensor) -> Tensor:
        """The squared misfit in R, for each run and site."""
        return self._terms(unit)[0]

    def predict(self, unit: Tensor) -> Predicted:
        return self.target.predict(self.prior.complete(unit))

    def _terms(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The squared misfit and the log determinant of its covariance, each (runs or 1, sites)."""
        if self.target.linear is not None and self.matrix is None:
            return self._condensed_terms(self.target.linear, unit)
        predicted = self.predict(unit)
        residual = torch.where(self._used, predicted.mean[:, self._rows] - self._observed, 0)
        variance = torch.where(self._used, predicted.variance[:, self._rows] + self._variance, 1)
        loadings = None if predicted.loadings is None else predicted.loadings[:, self._rows] * self._used[..., None]
        if self.matrix is not None:
            covariance = self.matrix + torch.diag_embed(variance)
            if loadings is not None and predicted.score_sd is not None:
                shared = loadings * predicted.score_sd[:, :, None]
                covariance = covariance + shared @ shared.mT
            return _gaussian(covariance, residual)
        squares, log_determinant = _independent(residual, variance, self._weight)
        if loadings is None or predicted.score_sd is None:
            return squares, log_determinant
        explained, more = _shared(residual, self._weight / variance, loadings, predicted.score_sd)
        return squares - explained, log_determinant + more

    def _condensed_terms(self, cells: LinearCells, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The same, at a cost that is not the cells'. They are whitened, and rotated into a few values, only once."""
        mean, variance, scores, sd = (one[:, None] for one in cells.reduced(self.prior.complete(unit)[:, 0]))
        scalars, count = mean.shape[-1], scores.shape[-1]
        if self._rotated is None:
            total, weight = cells.variance + self._variance[0, scalars:], self._weight[0, scalars:]
            columns = torch.column_stack([cells.basis, cells.loadings, cells.centre - self._observed[0, scalars:]])
            triangle = torch.linalg.qr(columns * (weight / total).sqrt()[:, None], mode="r").R
            self._rotated = triangle, (weight * total.log()).sum()
        triangle, of_cells = self._rotated
        basis, loadings, offset = triangle.split([count, count, 1], dim=1)
        residual = scores @ basis.T + offset.T
        explained, more = _shared(residual, residual.new_ones(1, 1, 1), loadings[None, None], sd)
        observed, stated, weight = (one[:, :scalars] for one in (self._observed, self._variance, self._weight))
        squares, log_determinant = _independent(mean - observed, variance + stated, weight)
        return squares + residual.square().sum(dim=-1) - explained, log_determinant + of_cells + more

    def _weigh(self, errors: Errors) -> None:
        self.errors = errors
        self._rotated = None
        values = self.target.values
        own = (values["site"].to_numpy(), values["stream"].to_numpy())
        diagonal = self.stated if self.matrix is None else values["discrepancy"].to_numpy() ** 2
        self._variance = self._padded(diagonal + errors.variance[own])
        self._weight = self._padded(values["weight"].to_numpy() / errors.redundancy[own])

    def _padded(self, values: Floats) -> Tensor:
        return self.prior.tensor(np.where(self.used, values[self.rows], 0))

    def _matrices(self, given: Covariance | Mapping[str, Covariance]) -> Tensor:
        sites, values = self.target.sites, self.target.values
        if len(sites) > 1 and not (isinstance(given, Mapping) and len(given) >= self.used.any(axis=1).sum()):
            raise EmulatorError("With several sites, give the observation covariance of each, by the site's name.")
        matrices = np.zeros((*self.rows.shape, self.rows.shape[1]))
        for site, source in given.items() if isinstance(given, Mapping) else [(sites[0], given)]:
            check_choice("site", tidy(site), sites)
            i = sites.index(tidy(site))
            rows = self.rows[i][self.used[i]]
            matrix = read_covariance(source, list(values["label"].iloc[rows]), "the observation covariance")
            matrices[i, : len(rows), : len(rows)] = matrix
            self.stated[rows] = matrix.diagonal() + values["discrepancy"].to_numpy()[rows] ** 2
        return self.prior.tensor(matrices)


def _independent(residual: Tensor, variance: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return (weight / variance * residual**2).sum(dim=-1), (weight * variance.log()).sum(dim=-1)


def _shared(residual: Tensor, precision: Tensor, loadings: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
    """What the scores' errors take off the squares, and add to the log determinant, by Woodbury's identity."""
    weighted = loadings * precision[..., None]
    inner = (weighted.mT @ loadings) * sd[..., None] * sd[..., None, :] + torch.diag_embed(torch.ones_like(sd))
    return _gaussian(inner, torch.einsum("rsv,rsvk->rsk", residual, weighted) * sd)


def _gaussian(covariance: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The squared Mahalanobis distance and the log determinant. Both are NaN where the covariance has no root."""
    root, failed = torch.linalg.cholesky_ex(covariance)
    if len(root) == 1:  # One solve serves every run.
        whitened = torch.linalg.solve_triangular(root[0], residual.permute(1, 2, 0), upper=False).permute(2, 0, 1)
    else:
        whitened = torch.linalg.solve_triangular(root, residual[..., None], upper=False)[..., 0]
    log_determinant = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1)
    return whitened.square().sum(dim=-1), torch.where(failed == 0, log_determinant, torch.nan)
