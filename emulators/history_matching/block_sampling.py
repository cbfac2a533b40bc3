"""Nested importance sampling of an NROY region whose blocks are independent given the shared inputs.

The region's volume is the mean, over the shared inputs s, of the product of the blocks' fractions p_k(s). So each draw
of s has draws of its own for every block. They estimate each p_k(s) without bias and independently, and the product
weights s (IS², Tran et al. 2013). The proposals are fitted as the cutoff is lowered, by the cross-entropy method.
All points are held as normal scores of the unit cube, in which the space itself is a standard normal.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from emulators.core.progress import progress
from emulators.data.space import Space
from emulators.design.cube_map import CubeMap
from emulators.design.unit_cube import maximin_subset
from emulators.history_matching.candidates import PILOT_ROWS
from emulators.history_matching.rule import CHUNK_ROWS, Factor, Region

ROUND = 1000
"""The fewest draws of the shared inputs in a round."""
KEPT = 0.3
"""The share of them that each lower cutoff keeps."""
MOST_LEVELS = 60
FIRST_DRAWS, MOST_DRAWS, MOST_VALUES = 8, 4096, 2**25
"""Of one block for each draw of the shared inputs; and the most numbers that a round may hold."""
TUNING = 2
"""Rounds at the final cutoff that serve only to fit the proposals."""
EFFECTIVE = (50, 300, 1000)
"""Effective sample sizes: the least that is an answer, the least that is worth any cost, and the least aimed for."""
EFFORT, ROW_COST = 1e12, 100_000
"""In the units of a shortcut's cost. Past this effort the sample may stop short of its aim."""
MOST_EVALUATIONS = 40_000_000
FEWEST_A_ROUND = 3
"""If a condition that spans the blocks leaves fewer effective points a round, subset simulation does better."""
MOST_CELLS = 16
COMPONENTS = 4
"""How many principal components of a block's predictions its proposal follows."""
BINS = 8
MEMORY = 8
"""How many earlier rounds at the final cutoff also shape the shared inputs' proposal."""
DEFENCE = (0.8, 0.12, 0.08)
"""A proposal's shares for the fitted normal, a wider one, and the whole space, which bounds the weights."""
SWEEPS = 4
TOLERANCE = 0.01
ALLOWED_DRAWS = 2**18
EDGE = 1e-12


class BlockSample(NamedTuple):
    points: Tensor
    """In the parameters' own units. If there is no `effective` sample, the one least implausible point."""
    effective: float
    """How many independent points they are worth."""
    fraction: float
    error: float
    levels: list[float]
    """In cutoffs, as is `least`."""
    least: float


def sample_blocks(region: Region, n: int, seed: int, is_empty: Callable[[Tensor], bool]) -> BlockSample | None:
    """Uniform points of a region and its volume; or None, unless it has several blocks with inputs of their own.

    A condition that spans the blocks, such as one on their total or a later wave's, is met by rejection.
    If the cutoff proves costly to reach, `is_empty` is asked once whether to give up, with the closest point.
    """
    factors = sorted(region.factors(), key=lambda factor: len(factor.inputs))
    for count in range(len(factors), 1, -1):
        groups = _grouped(region.space, factors[:count])
        readers = Counter(i for inputs, _ in groups for i in inputs)
        if len(groups) > 1 and 1 in readers.values():
            shared = sorted(i for i, blocks in readers.items() if blocks > 1)
            with progress("Sampling the blocks", max(n, EFFECTIVE[2])) as update:
                return _NestedSampler(region, groups, shared, factors[count:], seed).run(n, update, is_empty)
    return None


def _grouped(space: Space, factors: Sequence[Factor]) -> list[tuple[set[int], list[Factor]]]:
    """Each block's inputs and factors. A factor brings the inputs that constraints tie to its own, and joins any
    block that has all of those. A last block has the inputs that nothing reads."""
    ties = [{space.names.index(name) for name in part.names} for part in space.constrained_parts()]

    def closed(inputs: set[int]) -> set[int]:
        more = inputs.union(*(tie for tie in ties if tie & inputs))
        return inputs if more == inputs else closed(more)

    groups: list[tuple[set[int], list[Factor]]] = []
    for inputs, factor in sorted(((closed({*f.inputs}), f) for f in factors), key=lambda pair: -len(pair[0])):
        if (group := next((group for group in groups if inputs <= group[0]), None)) is None:
            groups.append(group := (inputs, []))
        group[1].append(factor)
    unread = set(range(len(space))).difference(*(inputs for inputs, _ in groups))
    return [*groups, (unread, [])] if unread and len(groups) > 1 else groups


class _Normals:
    """A proposal for each cell: a normal distribution about a linear regression on `features`, with two defences.

    What the weighted points cannot tell from the standard normal stays standard, so an idle input costs nothing.
    """

    def __init__(self, features: Tensor, points: Tensor, weights: Tensor):
        """From features (points, p), points (points, d) and weights (cells, points)."""
        known, size = features.shape[1], points.shape[1]
        weights = weights / weights.sum(dim=1, keepdim=True).clamp_min(1e-300)
        count = weights.square().sum(dim=1, keepdim=True).reciprocal().nan_to_num(0, 0)
        weighted, spare = features.T * weights[:, None], (count - known).clamp_min(1)
        slopes = torch.linalg.solve(weighted @ features + 1e-12 * torch.eye(known).to(points), weighted @ points)
        fitted = features @ slopes
        residuals = (points - fitted) * (weights * count / spare).sqrt()[..., None]
        # Too few points for a whole covariance matrix still give its diagonal.
        whole, covariance = spare > 5 * size, residuals.mT @ residuals
        variance, self.axes = torch.linalg.eigh(covariance * (whole[..., None] | torch.eye(size).to(whole)))
        # James and Stein's shrinkage of the regression, and Marchenko and Pastur's range of a sample's eigenvalues.
        explained = (weights[:, None] @ (fitted @ self.axes).square())[:, 0]
        trust = (1 - variance * (known + (8 * known) ** 0.5) / spare / explained).nan_to_num(0).clamp(0, 1)
        noise = (torch.where(whole, size + 2, 3) / spare).sqrt().clamp_max(0.5)
        variance = torch.ones_like(variance).clamp(variance / (1 + noise) ** 2, variance / (1 - noise) ** 2)
        enough = spare > 10
        self.slopes = slopes @ self.axes * (trust * enough)[:, None]
        sd = torch.where(enough, variance.clamp_min(EDGE**2).sqrt(), 1)
        self.sds = torch.stack([sd, (3 * sd).clamp_max(1).maximum(sd), torch.ones_like(sd)], dim=1)
        self.shares = points.new_tensor(DEFENCE)

    def draw(self, cells: Tensor, features: Tensor, count: int, generator: torch.Generator) -> Tensor:
        """(rows, count, d), for each row's cell and features."""
        kinds = torch.multinomial(self.shares, len(cells) * count, True, generator=generator).view(-1, count)
        # Single precision is several times quicker to draw.
        noise = features.new_empty(*kinds.shape, self.sds.shape[2], dtype=torch.float32).normal_(generator=generator)
        centre = features[:, None] @ self.slopes[cells] * (kinds < 2)[..., None]
        return centre.addcmul_(noise.double(), self.sds[cells[:, None], kinds]) @ self.axes[cells].mT

    def log_ratio(self, cells: Tensor, features: Tensor, points: Tensor) -> Tensor:
        """(rows, count): the logarithm of the proposal's density over the standard normal's."""
        sds, offsets = self.sds[cells, :2], points @ self.axes[cells] - features[:, None] @ self.slopes[cells]
        squares = points.square().sum(dim=2, keepdim=True) - offsets.square_() @ sds.mT**-2
        ratios = torch.nn.functional.pad(squares / 2 - sds.log().sum(dim=2)[:, None], (0, 1))
        return (ratios + self.shares.log()).logsumexp(dim=2)


class _Inputs:
    """Some inputs that no constraint ties to any other."""

    def __init__(self, space: Space, columns: list[int], device: torch.device):
        self.columns = columns
        self.map = CubeMap(space.select(space.names[i] for i in columns), device) if columns else None

    def __call__(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """From normal scores (rows, inputs) to values in the inputs' own units, and whether those are allowed."""
        unit = torch.special.ndtr(scores).clamp_(EDGE, 1 - EDGE)
        if self.map is None:
            return unit, unit.new_ones(len(unit), dtype=torch.bool)
        allowed = self.map.allowed(unit)
        return self.map.transform(unit), allowed


class _Draws(NamedTuple):
    """One block's draws, over (draws of the shared inputs, its own draws)."""

    scores: Tensor
    values: Tensor
    log_weights: Tensor
    features: Tensor
    """(draws of the shared inputs, features)."""

    def passing(self, level: float) -> Tensor:
        return self.log_weights.masked_fill(~(self.values <= level), -torch.inf)


class _BlockSampler:
    """One block's own inputs, given the shared ones."""

    def __init__(self, region: Region, inputs: set[int], factors: list[Factor], shared: list[int]):
        self.own = _Inputs(region.space, sorted(inputs.difference(shared)), region.device)
        self.shared = [place for place, i in enumerate(shared) if i in inputs]
        place = {i: at for at, i in enumerate([*(shared[at] for at in self.shared), *self.own.columns])}
        self.factors = [(factor, [place[i] for i in factor.inputs]) for factor in factors]
        self.cost = ROW_COST + sum(factor.cost for factor in factors)
        self.count = FIRST_DRAWS if self.own.columns else 1
        nothing = torch.empty(0, len(inputs) + 1 + COMPONENTS, dtype=torch.float64, device=region.device)
        features, points = nothing.tensor_split([len(self.shared) + 1 + COMPONENTS], dim=1)
        self.proposal = _Normals(features, points, nothing[None, :, 0])
        self._judges: dict[float | None, list[Callable[[Tensor], Tensor]]] = {}
        self._basis: tuple[Tensor, Tensor] | None = None
        trials = torch.randn(PILOT_ROWS, points.shape[1], generator=torch.Generator().manual_seed(0)).to(points)
        x, allowed = self.own(trials * torch.linspace(0, 2, PILOT_ROWS).to(points)[:, None])
        self._reference = x[allowed][:1]

    def features(self, shared: Tensor, placed: Tensor, live: Tensor) -> Tensor:
        """A constant, the shared inputs, and principal components of the predictions at one value of its own inputs.

        The last tell where its own inputs must lie, however far from linear the shared inputs' effect is.
        """
        features = torch.nn.functional.pad(shared[:, self.shared], (1, COMPONENTS))
        features[:, 0] = 1
        predictors = [(factor.predict, at) for factor, at in self.factors if factor.predict]
        if predictors and self.shared and self._reference.numel() and len(rows := placed[live][:, self.shared]):
            x = torch.cat([rows, self._reference.expand(len(rows), -1)], dim=1)
            parts = [torch.cat([predict(part[:, at]) for predict, at in predictors], dim=1) for part in x.split(ROUND)]
            y = torch.cat(parts).nan_to_num_(0, 0, 0)
            self._basis = centre, axes = self._basis or _principal_axes(y)
            features[live, -COMPONENTS:] = ((y - centre) @ axes).clamp_(-10, 10)
        return features

    def values(self, placed: Tensor, scores: Tensor, tolerance: float | None = None) -> Tensor:
        """Implausibilities in cutoffs (rows, count), from the shared values and its own scores (rows, count, d)."""
        parts, count = [], scores.shape[1]
        for shared, own in zip(*(part.split(max(1, CHUNK_ROWS // count)) for part in (placed, scores)), strict=True):
            x, allowed = self.own(own.flatten(0, 1))
            x = torch.cat([shared[:, self.shared].repeat_interleave(count, dim=0), x], dim=1)[allowed]
            values = own.new_full(allowed.shape, torch.inf)
            if len(x):
                if tolerance not in self._judges:
                    pilot = x[:: len(x) // PILOT_ROWS + 1]
                    self._judges[tolerance] = [factor.judge(tolerance, pilot[:, at]) for factor, at in self.factors]
                each = (judge(x[:, at]) for judge, (_, at) in zip(self._judges[tolerance], self.factors, strict=True))
                values[allowed] = torch.stack([x.new_zeros(len(x)), *each]).amax(dim=0)
            parts.append(values.view(-1, count))
        return torch.cat(parts)

    def draw(
        self,
        shared: Tensor,
        placed: Tensor,
        cells: Tensor,
        count: int,
        tolerance: float | None,
        random: torch.Generator,
        live: Tensor,
    ) -> _Draws:
        """Only the `live` rows are judged. The rest are infinitely implausible."""
        features = self.features(shared, placed, live)
        scores = self.proposal.draw(cells, features, count, random)
        values = scores.new_full(scores.shape[:2], torch.inf)
        values[live] = self.values(placed[live], scores[live], tolerance)
        return _Draws(scores, values, -self.proposal.log_ratio(cells, features, scores), features)

    def refit(self, members: Tensor, draws: _Draws, level: float) -> None:
        """To the draws that pass. `members` is (cells, rows)."""
        rows, own = (draws.values <= level).nonzero().T
        weights = _tempered(draws.log_weights[rows, own], len(self.shared) + len(self.own.columns))
        self.proposal = _Normals(draws.features[rows], draws.scores[rows, own], members[:, rows] * weights)


class _NestedSampler:
    def __init__(
        self,
        region: Region,
        groups: list[tuple[set[int], list[Factor]]],
        shared: list[int],
        spanning: list[Factor],
        seed: int,
    ):
        self.spanning, self._judges = spanning, list[Callable[[Tensor], Tensor]]()
        self.region, self.random = region, torch.Generator(region.device).manual_seed(seed)
        self.shared = _Inputs(region.space, shared, region.device)
        self.blocks = [_BlockSampler(region, inputs, factors, shared) for inputs, factors in groups]
        self.size = max(ROUND, 50 * len(shared))
        self.most = min(MOST_DRAWS, max(FIRST_DRAWS, MOST_VALUES // self.size // len(region.space)))
        self.centres = torch.zeros(1, len(shared), dtype=torch.float64, device=region.device)
        self.shares, self.telling = self.centres.new_ones(1), self.centres.new_ones(len(shared))
        self.proposal = _Normals(self.shares[:0, None], self.centres[:0], self.shares[None, :0])
        self.evaluations = self.effort = 0.0

    def run(self, n: int, update: Callable[[int], None], is_empty: Callable[[Tensor], bool]) -> BlockSample:
        levels, volume, settled, effective = list[float](), math.inf, 0, 0.0
        least, closest, asked = math.inf, None, False
        kept: list[tuple[Tensor, Tensor]] = []
        seen = kept.copy()
        while self.evaluations < MOST_EVALUATIONS and not _hopeless(levels):
            shared, log_weights, draws = self._draw(None if settled else TOLERANCE)
            best = [own.values.min(dim=1) for own in draws]
            values = torch.stack([own.values for own in best]).amax(dim=0).masked_fill(log_weights.isinf(), torch.inf)
            if closest is None or values.min() < least:
                least = float(values.min())
                closest = _joined(shared, draws, [own.indices for own in best])[values.argmin()][None]
            if least > 1 and self.effort > EFFORT / 2 and not asked:
                asked = True
                if is_empty(self._placed(closest)):
                    break
            if not settled:
                levels.append(max(1.0, float(values.kthvalue(int(KEPT * self.size)).values)))
            # Where most draws are infinitely implausible, the rest still show the way.
            level = levels[-1] if levels[-1] < math.inf else max(1.0, float(values.nan_to_num(0, 0).max()))
            inner = [own.passing(level) for own in draws]
            log_weights = log_weights + sum(own.logsumexp(dim=1) - math.log(own.shape[1]) for own in inner)
            if settled >= TUNING:
                scores = _joined(shared, draws, list(map(self._chosen, inner)))
                kept.append((scores, log_weights.where(self._spanned(scores, log_weights.isfinite()), -torch.inf)))
                effective = _effective(torch.cat([weights for _, weights in kept]))
                update(int(effective))
                if effective >= (max(n, EFFECTIVE[2]) if self.effort < EFFORT else max(n / 10, EFFECTIVE[1])):
                    break
                if self.spanning and len(kept) >= 3 and effective < FEWEST_A_ROUND * len(kept):
                    break
            settled += levels[-1] == 1
            before, volume = volume, float(log_weights.logsumexp(dim=0))
            if settled or not volume < before - math.log(2):
                self._allocate(log_weights, inner)
            seen = [*seen[-MEMORY:], (shared, log_weights)] if settled > 1 else [(shared, log_weights)]
            members = self._refit(*map(torch.cat, zip(*seen, strict=True)))[:, -self.size :]
            for block, own in zip(self.blocks, draws, strict=True):
                block.refit(members, own, level)
        assert closest is not None
        if effective < EFFECTIVE[0]:
            return BlockSample(self._placed(closest), 0.0, 0.0, 0.0, levels, least)
        scores, log_weights = (torch.cat(parts) for parts in zip(*kept, strict=True))
        weights, (allowed, variance) = log_weights.softmax(dim=0), self._allowed_share()
        fraction = math.exp(float(log_weights.logsumexp(dim=0))) / len(weights) / allowed
        error = fraction * math.sqrt(float(weights.var()) * len(weights) + variance)
        points = self._placed(self._moved(scores[self._resampled(weights, n)]))
        return BlockSample(points, 1 / (1 / effective + 1 / n), fraction, error, levels, least)

    def _draw(self, tolerance: float | None) -> tuple[Tensor, Tensor, list[_Draws]]:
        """A round: the shared inputs, their log weights, and each block's draws."""
        ones, every = self.shares.new_ones(self.size, 1), torch.arange(len(self.shares), device=self.shares.device)
        cells = torch.multinomial(self.shares, self.size, True, generator=self.random)
        shared = self.proposal.draw(cells, ones, 1, self.random)[:, 0]
        ratios = self.proposal.log_ratio(every, ones[every], shared.expand(len(every), -1, -1))
        (placed, allowed), cells = self.shared(shared), self._cells(shared)
        log_weights = (ratios + self.shares.log()[:, None]).logsumexp(dim=0).neg_().masked_fill_(~allowed, -torch.inf)
        live, draws = allowed, []
        for block in self.blocks:
            draws.append(own := block.draw(shared, placed, cells, block.count, tolerance, self.random, live))
            self.effort += int(live.sum()) * block.count * block.cost
            # At the final cutoff, a draw that one block rules out has no weight, so the other blocks pass it by.
            live = live & (own.values <= 1).any(dim=1) if tolerance is None else live
        self.evaluations += self.size * sum(block.count for block in self.blocks)
        return shared, log_weights, draws

    def _cells(self, shared: Tensor) -> Tensor:
        """Each point's nearest centre. Regressions within cells follow a ridge that bends."""
        return ((torch.special.ndtr(shared)[:, None] - self.centres).square() @ self.telling).argmin(dim=1)

    def _allocate(self, log_weights: Tensor, inner: list[Tensor]) -> None:
        """Set each block's draws so that together they add about 1 to the relative variance of a weight."""
        weights = log_weights.softmax(dim=0)
        for block, own in zip(self.blocks, inner, strict=True):
            variance = (weights @ own.softmax(dim=1).nan_to_num_().square().sum(dim=1) - 1 / block.count).nan_to_num(1)
            factor = min(3.0, max(0.5, float(variance) * max(4, len(self.blocks))))
            block.count = min(self.most, max(2, round(block.count * factor))) if block.own.columns else 1

    def _refit(self, shared: Tensor, log_weights: Tensor) -> Tensor:
        """Fit the shared inputs' proposal, in cells that k-means finds. It gives each cell's members (cells, rows)."""
        if not (passing := log_weights.isfinite()).any():
            return passing.expand(len(self.shares), -1)
        points, size = shared[passing], shared.shape[1]
        weights, unit = _tempered(log_weights[passing], size), torch.special.ndtr(points)
        effective = _effective(weights.log())
        self.telling = _uneven(unit, weights, effective)
        each = max(40 * int(self.telling.sum()), 3 * size + 10)
        # A cell needs points for its own normal, and rows for the blocks' regressions.
        count = min(MOST_CELLS, self.size // (8 * (size + COMPONENTS)), max(1, int(effective / each))) if size else 1
        self.centres = unit[maximin_subset(unit * self.telling, count)]
        every = torch.arange(count, device=unit.device)[:, None]
        for _ in range(5):
            members = (self._cells(points) == every) * weights
            self.centres = members @ unit / members.sum(dim=1, keepdim=True).clamp_min(1e-300)
        self.shares, self.proposal = members.sum(dim=1), _Normals(weights.new_ones(len(points), 1), points, members)
        return self._cells(shared) == every

    def _spanned(self, scores: Tensor, live: Tensor) -> Tensor:
        """Which of the `live` whole points meet the conditions that span the blocks."""
        if not self.spanning or not len(x := self._placed(scores[live])):
            return live
        pilot = x[:: len(x) // PILOT_ROWS + 1]
        self._judges = self._judges or [factor.judge(None, pilot[:, factor.inputs]) for factor in self.spanning]
        each = [judge(x[:, factor.inputs]) for judge, factor in zip(self._judges, self.spanning, strict=True)]
        return live.masked_scatter(live, torch.stack(each).amax(dim=0) <= 1)

    def _chosen(self, log_weights: Tensor) -> Tensor:
        """One of each row's draws, in proportion to its weight, by the Gumbel trick."""
        return (log_weights - self._uniform(log_weights).log_().neg_().log_()).argmax(dim=1)

    def _resampled(self, weights: Tensor, n: int) -> Tensor:
        """Systematic resampling, which repeats as few as can be, and then a shuffle."""
        marks = (torch.randperm(n, generator=self.random, device=weights.device) + self._uniform(weights[:1])) / n
        reach = weights.cumsum(dim=0)
        return torch.searchsorted(reach, marks * reach[-1])

    def _moved(self, scores: Tensor) -> Tensor:
        """Metropolis moves, which keep the points uniform and part the copies that resampling made."""
        shared, *owns = scores.split([len(self.shared.columns), *(len(b.own.columns) for b in self.blocks)], dim=1)

        def undone(before: Tensor) -> Tensor:
            """Take back each move that broke a condition on the whole. Both kinds of move are reversible."""
            return scores.copy_(scores.where(self._spanned(scores, (scores != before).any(dim=1))[:, None], before))

        for _ in range(SWEEPS):
            before = scores.clone()
            (placed, allowed), cells = self.shared(shared), self._cells(shared)
            for block, own in zip(self.blocks, owns, strict=True):
                new = block.draw(shared, placed, cells, 1, None, self.random, allowed)
                odds = new.passing(1) + block.proposal.log_ratio(cells, new.features, own[:, None])
                own.copy_(torch.where(self._uniform(odds).log() < odds, new.scores[:, 0], own))
            before = undone(before).clone()
            # Crank-Nicolson steps, which keep the standard normal, in some inputs and on all scales.
            angle = 10 ** (-4 * self._uniform(scores[:, :1])) * (
                self._uniform(shared) < 2 * self._uniform(scores[:, :1])
            )
            proposed = shared * angle.cos() + torch.empty_like(angle).normal_(generator=self.random) * angle.sin()
            placed, taken = self.shared(proposed)
            for block, own in zip(self.blocks, owns, strict=True):
                if len(rows := taken.nonzero()[:, 0]):
                    taken[rows] = block.values(placed[rows], own[rows, None])[:, 0] <= 1
            shared.copy_(torch.where(taken[:, None], proposed, shared))
            undone(before)
        return scores

    def _placed(self, scores: Tensor) -> Tensor:
        x, parts = torch.empty_like(scores), [self.shared, *(block.own for block in self.blocks)]
        for inputs, own in zip(parts, scores.split([len(inputs.columns) for inputs in parts], dim=1), strict=True):
            x[:, inputs.columns] = inputs(own)[0]
        return x

    def _allowed_share(self) -> tuple[float, float]:
        """The share of the cube that meets the constraints, and the relative variance of that estimate."""
        share, variance = 1.0, 0.0
        for part in self.region.space.constrained_parts():
            unit = self._uniform(self.shares.new_empty(ALLOWED_DRAWS, len(part)))
            own = max(1, int(CubeMap(part, self.region.device).allowed(unit).sum())) / ALLOWED_DRAWS
            share, variance = share * own, variance + (1 / own - 1) / ALLOWED_DRAWS
        return share, variance

    def _uniform(self, like: Tensor) -> Tensor:
        return like.new_empty(like.shape).uniform_(generator=self.random)


def _joined(shared: Tensor, draws: list[_Draws], chosen: list[Tensor]) -> Tensor:
    """Whole points: the shared inputs, and then each block's chosen draw."""
    rows = torch.arange(len(shared), device=shared.device)
    return torch.cat([shared, *(own.scores[rows, at] for own, at in zip(draws, chosen, strict=True))], dim=1)


def _principal_axes(y: Tensor) -> tuple[Tensor, Tensor]:
    """The centre of these rows, and the map from there to `COMPONENTS` scores, of variance 1 or else all 0."""
    centre, sd = y.mean(dim=0), y.std(dim=0, correction=0)
    scale = torch.where(sd > 1e-12 * centre.abs(), 1 / sd, 0)
    _, sds, axes = torch.linalg.svd((y - centre) * scale / len(y) ** 0.5, full_matrices=False)
    axes = (scale[:, None] * axes.T * torch.where(sds > 1e-3, 1 / sds, 0))[:, :COMPONENTS]
    return centre, torch.nn.functional.pad(axes, (0, COMPONENTS - axes.shape[1]))


def _uneven(unit: Tensor, weights: Tensor, effective: float) -> Tensor:
    """1 for each input whose histogram is plainly not flat, by Pearson's test; or for all, if none is."""
    shares = unit.new_zeros(BINS, unit.shape[1]).scatter_add_(
        0, (unit * BINS * (1 - EDGE)).long(), weights[:, None].expand_as(unit)
    )
    uneven = effective * BINS * (shares - 1 / BINS).square().sum(dim=0) > 4 * BINS
    return (uneven | ~uneven.any()).double()


def _effective(log_weights: Tensor) -> float:
    """Kish's effective sample size."""
    return float(log_weights.softmax(dim=0).square().sum().reciprocal().nan_to_num(0, 0))


def _tempered(log_weights: Tensor, size: int) -> Tensor:
    """Weights, to the highest power that leaves enough of the points for a fit in so many dimensions."""
    needed = min(len(log_weights) / 2, 100 + 10 * size)
    power = next((power for power in (1, 0.8, 0.6, 0.4, 0.2) if _effective(power * log_weights) >= needed), 0)
    return (power * log_weights).softmax(dim=0)


def _hopeless(levels: list[float]) -> bool:
    """Whether the levels have all but stopped, short of the cutoff."""
    if len(levels) < 7 or levels[-1] == 1:
        return False
    return len(levels) >= MOST_LEVELS or not min(levels[:-4]) - min(levels[-4:]) > (min(levels) - 1) / 10
