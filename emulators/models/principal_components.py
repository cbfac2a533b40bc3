"""Principal component analysis (PCA, or EOFs) of fields: from cells to a few scores, and back to cells."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from emulators.core.devices import tile_size
from emulators.data.fields import Field, side_by_side
from emulators.data.folds import assign_folds
from emulators.data.periods import changes, places
from emulators.models.base import Moments, Predictor
from emulators.models.scaling import TRANSFORMS, Output, standardise

MOST_COMPONENTS = 64
MOST_ROTATED = 8192
"""Cells from which the rotation is found. Any rotation is valid, so a sample costs little."""
FOLDS = 10
SLACK = 1.01
"""The fewest components are kept whose held-out error is within this factor of the least."""
DWARFED = 0.05
"""What has less than this share of a larger part's variance would be lost in that part's error, so it is set apart."""
NEGLIGIBLE = 1e-12
"""A share of a variance that is only rounding."""


class Basis(nn.Module):
    """One field's cells as a linear map of its scores, then its transform and bounds."""

    centre: Tensor
    loadings: Tensor
    """(scores, cells)."""
    gain: Tensor
    """What each cell's variance from the scores is multiplied by."""
    residual: Tensor
    """Each cell's variance from the components that were left out."""
    squares: Tensor
    constants: Tensor

    def __init__(self, spec: Output, centre: Tensor, loadings: Tensor, gain: Tensor, residual: Tensor):
        super().__init__()
        self.spec = spec
        self.bounded = spec.lower is not None or spec.upper is not None
        self.linear = not self.bounded and spec.transform is None
        for name, value in {"centre": centre, "loadings": loadings, "gain": gain, "residual": residual}.items():
            self.register_buffer(name, value)
        self.register_buffer("squares", loadings.square() * gain, persistent=False)
        self.register_buffer("constants", centre.new_tensor([*spec.frame, *spec.bounds]), persistent=False)
        self.row_bytes = len(centre) * (32 + (TRANSFORMS[spec.transform].cell_bytes if spec.transform else 0))

    def forward(self, mean: Tensor, variance: Tensor) -> Moments:
        return self.physical(*self.latent(mean, variance))

    def latent(self, mean: Tensor, variance: Tensor) -> Moments:
        return torch.addmm(self.centre, mean, self.loadings), torch.addmm(self.residual, variance, self.squares)

    def physical(self, mean: Tensor, variance: Tensor) -> Moments:
        if self.spec.transform:
            origin, unit = self.constants[:2]
            mean, variance = TRANSFORMS[self.spec.transform].undo(mean, variance)
            mean, variance = origin + unit * mean, unit**2 * variance
        return self._bound(mean), variance

    def mean(self, scores: Tensor) -> Tensor:
        """Only without a transform."""
        return self._bound(torch.addmm(self.centre, scores, self.loadings))

    def rescaled(self, factor: Tensor) -> "Basis":
        return Basis(self.spec, self.centre, self.loadings, self.gain * factor, self.residual * factor)

    def at(self, cells: Tensor) -> "Basis":
        return Basis(self.spec, self.centre[cells], self.loadings[:, cells], self.gain[cells], self.residual[cells])

    def _bound(self, mean: Tensor) -> Tensor:
        return mean.clamp(*self.constants[2:]) if self.bounded else mean


class Expanded(Predictor):
    """A predictor of fields' cells, from a `reduced` one of the scalar outputs and then each field's scores.

    Its columns are in the order of `outputs`.
    """

    order: Tensor

    def __init__(self, reduced: Predictor, outputs: Sequence[str], bases: Sequence[Basis]):
        super().__init__()
        self.reduced, self.bases = reduced, nn.ModuleList(bases)
        self.row_bytes = reduced.row_bytes + sum(basis.row_bytes for basis in bases)
        fields = {basis.spec.name: basis for basis in bases}
        self.scalar_names = [name for name in outputs if name not in fields]
        self.scalars = len(self.scalar_names)
        self.parts = {name: (basis, at) for name, (basis, at) in reduced_columns(outputs, fields).items() if basis}
        """Each field's basis, and its scores' place among the columns of `reduced`."""
        widths = dict.fromkeys(self.scalar_names, 1) | {name: len(basis.centre) for name, basis in fields.items()}
        columns = dict(zip(widths, torch.arange(sum(widths.values())).split(list(widths.values())), strict=True))
        self.in_order = list(widths) == list(outputs)
        order = torch.cat([columns[name] for name in outputs]).to(bases[0].centre.device)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Moments:
        mean, variance = self.reduced(x)
        means, variances = zip(*(basis(mean[:, at], variance[:, at]) for basis, at in self.parts.values()), strict=True)
        return self.joined(mean, means), self.joined(variance, variances)

    def mean(self, x: Tensor, *, exact: bool = True) -> Tensor:
        if any(basis.spec.transform for basis, _ in self.parts.values()):
            return self(x)[0]
        mean = self.reduced.mean(x, exact=exact)
        return self.joined(mean, [basis.mean(mean[:, at]) for basis, at in self.parts.values()])

    def selected(self, outputs: list[int]) -> Predictor:
        """From only the scalars, scores and cells that these columns need."""
        if (places := self.order[outputs]).lt(self.scalars).all():
            return self.reduced.selected(places.tolist())
        wanted, order = places.unique(return_inverse=True)
        needed, bases, start = wanted[wanted < self.scalars].tolist(), [], self.scalars
        names = [self.scalar_names[i] for i in needed]
        for basis, scores in self.parts.values():
            if len(cells := wanted[(wanted >= start) & (wanted < start + len(basis.centre))]):
                own = basis.at(cells - start)
                # A freed field's cells load only on their own block's scores.
                used = own.loadings.any(dim=1) | ~own.loadings.any()
                bases.append(Basis(own.spec, own.centre, own.loadings[used], own.gain, own.residual))
                needed += (scores.start + used.nonzero()[:, 0]).tolist()
            start += len(basis.centre)
        chosen = Expanded(self.reduced.selected(needed), names + [basis.spec.name for basis in bases], bases)
        chosen.order, chosen.in_order = order, torch.equal(wanted, places)
        return chosen

    def joined(self, reduced: Tensor, fields: Sequence[Tensor]) -> Tensor:
        """The scalars of `reduced` and these fields' cells, in the order of the outputs."""
        alone = not self.scalars and len(fields) == 1
        joined = fields[0] if alone else torch.cat([reduced[:, : self.scalars], *fields], dim=1)
        return joined if self.in_order else joined[:, self.order]


def reduced_columns(outputs: Sequence[str], bases: Mapping[str, Basis]) -> dict[str, tuple[Basis | None, slice]]:
    """Each output's basis if it is a field, and its place among the columns of the reduced predictor."""
    widths = {name: 1 for name in outputs if name not in bases} | {name: len(b.loadings) for name, b in bases.items()}
    return {name: (bases.get(name), place) for name, place in side_by_side(widths).items()}


def reduced_outputs(specs: Sequence[Output], scores: dict[str, int]) -> list[Output]:
    """What the model itself is fitted to: the scalars, then this many scores of each field."""
    scalars = [spec for spec in specs if spec.name not in scores]
    return scalars + [Output(f"{name}, score {i + 1}") for name, count in scores.items() for i in range(count)]


class Components:
    """The principal components of anomalies (rows, cells), of which the first `count` are in use.

    `scores` has a row for every run, and is NaN where `has` is false.
    """

    def __init__(self, anomalies: Tensor, weights: Tensor, has: Tensor, groups: Tensor, most: int):
        found = principal_scores(anomalies * weights.sqrt())
        self.axes = _over(found.T @ anomalies, found.square().sum(dim=0)[:, None])
        self.has, self.count = has, min(most, len(self.axes))
        self.scores = found.new_full((len(has), found.shape[1]), torch.nan).index_put_((has,), found)
        self.fold = torch.full_like(groups, -1)
        # Groups are dealt to folds by their first score, so that the order of the runs plays no part.
        distinct, group = groups[has].unique(return_inverse=True)
        totals = found.new_zeros(len(distinct)).index_add_(0, group, found[:, 0])
        dealt = assign_folds(distinct.cpu().numpy(), FOLDS, order=totals.argsort(stable=True).cpu().numpy())
        self.fold[has] = groups.new_tensor(dealt)[group]
        self.refits = list(self._refits())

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
        scores = torch.nn.functional.pad(scores[:, :count], (0, len(self.axes) - count))
        for fold, mean, axes in self.refits:
            chosen = self.fold[rows] == fold
            scores[chosen] = mean + (scores[chosen] - mean) @ axes[:count].T @ axes[:count]
        return scores

    def best_count(self, rows: Tensor, predicted: Tensor, change: Tensor | None = None) -> int:
        """The fewest components that will do, from held-out predictions of the leading scores.

        `change` (components, places) is what each axis adds to a series' change, whose error must do as well.
        """
        true = self.scores[rows]
        own = true[:, : predicted.shape[1]]
        # The last one kept must itself be predictable. One that is noise can only mend the folds' axes a little.
        noise = (predicted - own).square().nanmean(dim=0) > own.square().nanmean(dim=0)
        noise[0] = False
        metric = None if change is None else change @ change.T

        def errors(count: int) -> Tensor:
            """Mean squares: of the field, and of any change."""
            error = self.unseen(rows, predicted, count) - true
            squares = [error.square()] if metric is None else [error.square(), (error @ metric) * error]
            return torch.stack(squares).nanmean(dim=(1, 2))

        each = torch.stack([errors(count + 1) for count in range(len(noise))])
        # A change that is only rounding has no say.
        each = each.clamp_min(NEGLIGIBLE * true.square().nanmean()).masked_fill(noise[:, None], torch.inf)
        return int((each <= SLACK**2 * each.amin(dim=0)).int().argmax(dim=0).max()) + 1

    def rotation(self, weights: Tensor) -> Tensor:
        """(count, count). Components are not mixed with any that they dwarf, whose signal their error would swamp."""
        energy = self.scores[self.has, : self.count].square().sum(dim=0)
        ends = [k for k in range(1, self.count) if energy[k:].sum() < DWARFED * energy[k - 1]]
        return torch.block_diag(*(varimax(axes.T, weights) for axes in self.axes[: self.count].tensor_split(ends)))


class _Level:
    """The level of anomalies (rows, cells): each cell's regression on the mean of its series, or of its whole map.

    A regression, and not the mean itself, so that a seasonal cycle or a pattern that scales with the mean goes with it.
    """

    def __init__(self, anomalies: Tensor, weights: Tensor, places: Tensor, unit: Tensor):
        # A place of no weight still has a mean.
        self.places, self.shares = places, weights.clamp_min(NEGLIGIBLE * weights.max()) * unit
        means = self._means(anomalies)
        self.slope = _over((means * anomalies).sum(dim=0), means.square().sum(dim=0))

    def __call__(self, anomalies: Tensor) -> Tensor:
        return self._means(anomalies).mul_(self.slope)

    def _means(self, anomalies: Tensor) -> Tensor:
        """(rows, cells), each up to a factor that the slope takes out."""
        totals = anomalies.new_zeros(len(anomalies), int(self.places.max()) + 1)
        return totals.index_add_(1, self.places, anomalies * self.shares)[:, self.places]


class Reduction:
    """The components of one field's training rows. `y` is (rows, cells), in physical units.

    Where the level dwarfs the changes or contrasts about it, each of the two has components of its own, and
    its own error chooses how many. A given `count` is of the principal components of the whole field.
    """

    def __init__(self, spec: Output, field: Field, y: Tensor, groups: Tensor, count: int | None = None):
        self.spec, self.field = spec, field
        self.weights = y.new_tensor(field.weights / field.weights.sum())
        self.has = ~y.isnan().all(dim=1)
        self.latent = spec.to_latent(y)
        standard, centre, scale = _by_cells(standardise, self.latent[self.has])
        # Pareto scaling, by the root of each cell's spread: quiet cells are heard, but do not drown the rest.
        self.unit = scale.sqrt() * scale.max().sqrt()
        anomalies = fill_gaps(standard * _over(scale, self.unit), self.weights)
        self.centre = centre + anomalies.mean(dim=0) * self.unit
        self.anomalies = anomalies - anomalies.mean(dim=0)
        self.level = None if count else self._dwarfing_level()
        parts = self._split(self.anomalies)
        self.parts = [Components(part, self.weights, self.has, groups, count or MOST_COMPONENTS) for part in parts]

    def _dwarfing_level(self) -> _Level | None:
        series = torch.tensor(places(self.field), device=self.has.device)
        level = _Level(self.anomalies, self.weights, series, self.unit)
        own = level(self.anomalies)
        size, rest = (part.square().sum(dim=0) @ self.weights for part in (own, self.anomalies - own))
        return level if NEGLIGIBLE * size < rest < DWARFED * size else None

    def _split(self, anomalies: Tensor) -> list[Tensor]:
        if self.level is None:
            return [anomalies]
        level = self.level(anomalies)
        return [level, anomalies - level]

    @property
    def counts(self) -> list[int]:
        return [part.count for part in self.parts]

    @property
    def scores(self) -> Tensor:
        """(rows, components in use)."""
        return torch.cat([part.scores[:, : part.count] for part in self.parts], dim=1)

    def truncate(self, rows: Tensor, predicted: Tensor) -> None:
        """Keep as few components as will do, from held-out predictions of `scores`."""
        for part, own in zip(self.parts, predicted.split(self.counts, dim=1), strict=True):
            part.count = part.best_count(rows, own, self._change(part) if part is self.parts[-1] else None)

    def _change(self, part: Components) -> Tensor | None:
        """(components, places): each axis' change, on the scale of the scores. Cells of no weight have no part."""
        axes = torch.where(self.weights > 0, part.axes * self.unit, torch.nan)
        if (change := changes(self.field, axes.cpu().numpy())) is None:
            return None
        return _over(axes.new_tensor(change).nan_to_num(), self.unit.max() * change.shape[1] ** 0.5)

    def views(self) -> Tensor:
        """(count, 2 * count): from principal scores to those that are emulated, themselves and then rotated."""
        rotation = torch.block_diag(*(part.rotation(self.weights) for part in self.parts))
        return torch.cat([torch.eye(len(rotation)).to(rotation), rotation], dim=1)

    def scores_of(self, y: Tensor) -> Tensor:
        """The scores of other rows."""
        anomalies, has = _over(self.spec.to_latent(y) - self.centre, self.unit), ~y.isnan().all(dim=1)
        anomalies[has] = fill_gaps(torch.cat([self.anomalies, anomalies[has]]), self.weights)[len(self.anomalies) :]
        pairs = zip(self._split(anomalies), self.parts, strict=True)
        scores = torch.cat([own @ (part.axes[: part.count] * self.weights).T for own, part in pairs], dim=1)
        return torch.where(has[:, None], scores, torch.nan)

    def basis(self, views: Tensor) -> Basis:
        """The mean of the two views' maps and of their variances, plus what the truncation loses on unseen rows."""
        rows = self.has.nonzero()[:, 0]
        kept = self._unseen_cells(rows, self.scores[rows])
        (lost,) = _by_cells(lambda kept, true: [(kept - true[rows]).square().nanmean(dim=0)], kept, self.latent)
        residual = torch.where(self.unit > 0, lost, 0)
        loadings = views.T @ torch.cat([part.axes[: part.count] for part in self.parts]) * self.unit / 2
        return Basis(self.spec, self.centre, loadings, torch.full_like(residual, 2), residual)

    def held_out(self, basis: Basis, views: Tensor, rows: Tensor, mean: Tensor, variance: Tensor) -> Moments:
        """The cells of training rows, from held-out predictions of their scores, before any transform is undone."""
        return self._unseen_cells(rows, mean @ views.T / 2), basis.latent(mean, variance)[1]

    def _unseen_cells(self, rows: Tensor, scores: Tensor) -> Tensor:
        pairs = zip(self.parts, scores.split(self.counts, dim=1), strict=True)
        anomalies = reduce(torch.add, (part.unseen(rows, own, part.count) @ part.axes for part, own in pairs))
        return anomalies.mul_(self.unit).add_(self.centre)


def cell_factors(error: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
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
    parts = [work(*tiles) for tiles in zip(*(array.split(size, dim=1) for array in values), strict=True)]
    return [torch.cat(same, dim=-1) for same in zip(*parts, strict=True)]


def principal_scores(values: Tensor) -> Tensor:
    """(rows, components), largest first, from the smaller of the two covariance matrices. There is at least one."""
    wide = values.shape[0] <= values.shape[1]
    energy, vectors = torch.linalg.eigh(values @ values.T if wide else values.T @ values)
    kept = max(1, int((energy > NEGLIGIBLE * energy[-1]).sum()))
    energy, vectors = energy.flip(0)[:kept].clamp_min(0), vectors.flip(1)[:, :kept]
    scores = vectors * energy.sqrt() if wide else values @ vectors
    # A sign that the rows settle does not depend on the order of the cells.
    return scores * scores.gather(0, scores.abs().argmax(dim=0, keepdim=True)).sign()


def varimax(axes: Tensor, weights: Tensor, steps: int = 100) -> Tensor:
    """Kaiser's rotation of (cells, components), after which each is large in few cells.

    A local pattern answers to fewer inputs than a global one, and more simply, so it is easier to emulate.
    """
    if len(axes) > MOST_ROTATED:
        axes, weights = _importance_sample(axes, weights)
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


def _importance_sample(axes: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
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
