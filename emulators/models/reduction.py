"""From a field's cells to the scores of a few components, and back. docs/fields.md gives the method."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from emulators.devices import tile_size
from emulators.models.base import Moments
from emulators.models.expansion import Basis
from emulators.models.scaling import standardise
from emulators.models.transforms import Output

MOST_COMPONENTS = 64
MOST_ROTATED = 8192
"""Cells from which the rotation is found. Any rotation is valid, so a sample costs little."""
FOLDS = 10
SLACK = 1.01
"""The fewest components are kept whose held-out error is within this factor of the least."""


class Reduction:
    """The principal components of one field's training rows. `y` is (rows, cells), in physical units."""

    def __init__(self, spec: Output, y: Tensor, weights: Tensor, groups: Tensor):
        self.spec, self.weights = spec, weights / weights.sum()
        self.has = ~y.isnan().all(dim=1)
        self.latent = spec.to_latent(y)
        standard, centre, scale = _by_cells(standardise, self.latent[self.has])
        # Pareto scaling, by the root of each cell's spread: quiet cells are heard, but do not drown the rest.
        self.unit = scale.sqrt() * scale.max().sqrt()
        anomalies = fill_gaps(standard * _over(scale, self.unit), self.weights)
        self.centre = centre + anomalies.mean(dim=0) * self.unit
        self.anomalies = anomalies - anomalies.mean(dim=0)
        found = principal_scores(self.anomalies * self.weights.sqrt())
        self.axes = _over(found.T @ self.anomalies, found.square().sum(dim=0)[:, None])
        self.scores = found.new_full((len(y), found.shape[1]), torch.nan).index_put_((self.has,), found)
        self.fold = torch.full_like(groups, -1)
        # Groups are dealt to folds by their first score, so that the order of the runs plays no part.
        distinct, group = groups[self.has].unique(return_inverse=True)
        totals = found.new_zeros(len(distinct)).index_add_(0, group, found[:, 0])
        self.fold[self.has] = totals.argsort(stable=True).argsort()[group] % FOLDS
        self.refits = list(self._refits())

    @property
    def rank(self) -> int:
        return len(self.axes)

    def _refits(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each fold, with the mean and the axes that the other rows give, in terms of the scores."""
        for fold in range(int(self.fold.max()) + 1):
            others = self.scores[self.has & (self.fold != fold)]
            others = others if len(others) else self.scores[self.has]
            centred = others - others.mean(dim=0)
            found = principal_scores(centred)
            yield fold, others.mean(dim=0), _over(found.T @ centred, found.square().sum(dim=0)[:, None])

    def unseen(self, rows: Tensor, scores: Tensor, count: int) -> Tensor:
        """These rows' leading scores, less whatever needs an axis that their own fold helped to find."""
        scores = torch.nn.functional.pad(scores[:, :count], (0, self.rank - count))
        for fold, mean, axes in self.refits:
            chosen = self.fold[rows] == fold
            scores[chosen] = mean + (scores[chosen] - mean) @ axes[:count].T @ axes[:count]
        return scores

    def best_count(self, rows: Tensor, predicted: Tensor) -> int:
        """From held-out predictions of the leading scores."""
        counts = range(1, predicted.shape[1] + 1)
        errors = torch.stack([(self.unseen(rows, predicted, k) - self.scores[rows]).square().nanmean() for k in counts])
        # The last one kept must itself be predictable. One that is noise can only mend the folds' axes a little.
        own = self.scores[rows, : len(counts)]
        errors[1:][((predicted - own).square().nanmean(dim=0) > own.square().nanmean(dim=0))[1:]] = torch.inf
        return int((errors <= SLACK**2 * errors.min()).int().argmax()) + 1

    def views(self, count: int) -> Tensor:
        """(count, 2 * count): from principal scores to those that are emulated, themselves and then rotated."""
        rotation = varimax(self.axes[:count].T, self.weights)
        return torch.cat([torch.eye(count).to(rotation), rotation], dim=1)

    def scores_of(self, y: Tensor, count: int) -> Tensor:
        """The leading scores of other rows."""
        anomalies, has = _over(self.spec.to_latent(y) - self.centre, self.unit), ~y.isnan().all(dim=1)
        anomalies[has] = fill_gaps(torch.cat([self.anomalies, anomalies[has]]), self.weights)[len(self.anomalies) :]
        return torch.where(has[:, None], anomalies @ (self.axes[:count] * self.weights).T, torch.nan)

    def basis(self, views: Tensor) -> Basis:
        """The mean of the two views' maps and of their variances, plus what the truncation loses on unseen rows."""
        count, rows = len(views), self.has.nonzero()[:, 0]
        kept = self._cells(self.unseen(rows, self.scores[rows], count))
        (lost,) = _by_cells(lambda kept, true: [(kept - true[rows]).square().nanmean(dim=0)], kept, self.latent)
        residual = torch.where(self.unit > 0, lost, 0)
        loadings = views.T @ self.axes[:count] * self.unit / 2
        return Basis(self.spec, self.centre, loadings, torch.full_like(residual, 2), residual)

    def held_out(self, basis: Basis, views: Tensor, rows: Tensor, mean: Tensor, variance: Tensor) -> Moments:
        """The cells of training rows, from held-out predictions of their scores, before any transform is undone."""
        return self._cells(self.unseen(rows, mean @ views.T / 2, len(views))), basis.latent(mean, variance)[1]

    def _cells(self, scores: Tensor) -> Tensor:
        return (scores @ self.axes).mul_(self.unit).add_(self.centre)


def calibration(error: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """What each cell's variance must be multiplied by to match its held-out errors; and that without each row.

    A few errors can all be small by chance, so with few rows a variance is not narrowed all the way to them.
    """

    def factor(total: Tensor, count: Tensor) -> Tensor:
        ratio = total / count
        return torch.where(ratio > 0, ratio.maximum((ratio * (1 + 6 / count)).clamp_max(1)), 1).nan_to_num(posinf=1)

    def factors(error: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        squares = torch.where(variance > 0, error.square() / variance, torch.nan)
        known = ~squares.isnan()
        total, count = squares.nansum(dim=0), known.sum(dim=0)
        return factor(total, count), factor(total - squares.nan_to_num(), count - known.long())

    whole, without_each = _by_cells(factors, error, variance)
    return whole, without_each


def _by_cells(work: Callable[..., Sequence[Tensor]], *values: Tensor) -> list[Tensor]:
    """`work` on a few cells of (rows, cells) at a time. On a whole field, getting memory takes longer than the sums."""
    size = tile_size(values[0].device, 32 * len(values[0]))
    parts = [work(*tiles) for tiles in zip(*(one.split(size, dim=1) for one in values), strict=True)]
    return [torch.cat(same, dim=-1) for same in zip(*parts, strict=True)]


def principal_scores(values: Tensor) -> Tensor:
    """(rows, components), largest first, from the smaller of the two covariance matrices. There is at least one."""
    wide = values.shape[0] <= values.shape[1]
    energy, vectors = torch.linalg.eigh(values @ values.T if wide else values.T @ values)
    kept = max(1, int((energy > 1e-12 * energy[-1]).sum()))
    energy, vectors = energy.flip(0)[:kept].clamp_min(0), vectors.flip(1)[:, :kept]
    scores = vectors * energy.sqrt() if wide else values @ vectors
    # A sign that the rows settle does not depend on the order of the cells.
    return scores * scores.gather(0, scores.abs().argmax(dim=0, keepdim=True)).sign()


def varimax(axes: Tensor, weights: Tensor, steps: int = 100) -> Tensor:
    """Kaiser's rotation of (cells, components), after which each is large in few cells.

    A local pattern answers to fewer inputs than a global one, and more simply, so it is easier to emulate.
    """
    if len(axes) > MOST_ROTATED:
        axes, weights = _telling_cells(axes, weights)
    rotation = torch.eye(axes.shape[1]).to(axes)
    weighted = (axes * weights[:, None]).T.contiguous()
    for step in range(steps):
        rotated = axes @ rotation
        # The axes have unit weighted length however they are turned, so the criterion is just their fourth powers.
        left, _, right = torch.linalg.svd(weighted @ rotated.square().mul_(rotated))
        rotation, before = left @ right, rotation
        if step % 10 == 9 and (rotation - before).abs().max() < 1e-6:
            break
    return rotation


def _telling_cells(axes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A sample of the cells, with weights that make it stand for all. It does not depend on their order.

    A cell's chance goes with its share of the axes, so even a pattern of few cells has its part in the sample.
    """
    size, order = axes.square().sum(dim=1).sort()
    reach = (size * weights[order]).cumsum(dim=0)
    marks = (torch.arange(MOST_ROTATED).to(axes) + 0.5) * reach[-1] / MOST_ROTATED
    drawn = torch.searchsorted(reach, marks)
    return axes[order[drawn]], _over(reach[-1] / MOST_ROTATED, size[drawn])


def fill_gaps(values: Tensor, weights: Tensor, steps: int = 60) -> Tensor:
    """Replace each NaN by what the other cells and rows suggest, from ever more of their principal components."""
    gaps = values.isnan()
    values = values.nan_to_num()
    columns = gaps.any(dim=0).nonzero()[:, 0]
    if not len(columns):
        return values
    for step in range(steps):
        mean = values.mean(dim=0)
        centred = values - mean
        scores = principal_scores(centred * weights.sqrt())
        energy = scores.square().sum(dim=0)
        # Components below a falling level are damped. Those that are not yet trusted cannot just repeat the guess.
        level = energy[0] * 1e-5 ** (step / steps)
        guess = mean[columns] + _over(scores, energy + level) @ (scores.T @ centred[:, columns])
        values[:, columns] = torch.where(gaps[:, columns], guess, values[:, columns])
    return values


def _over(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero where there is nothing to divide by, as in a constant cell."""
    return torch.where(bottom > 0, top / bottom, 0)
