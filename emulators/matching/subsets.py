"""Whether some of the observations can be met together: the search for a point that passes their rule."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from emulators.data.space import Space
from emulators.design.sampling import Placer
from emulators.matching.confidence import Score
from emulators.matching.rule import Rule
from emulators.models.scaling import InputScaler
from emulators.validation.error_model import standardised

Subset = frozenset[int]

MOST_NAMED = 300
"""Up to this many observed values, each cell of a field is an observation of its own. Past it, a field is one."""
POINTS, STARTS, STEPS = 4096, 3, 60
POWERS = (8, 64)
"""A descent lowers a norm of the misfits and the joint distance, as a smooth stand-in for their largest.
Its power starts at the first of these, and doubles at each stall."""
NEAR_MISS = 1.2
"""In cutoffs. A set that fails by less is searched again."""
FAR = 1e6
"""The misfit of a point that cannot be plausible."""


class SubsetSearch:
    """Keeps every point that it has tried, with its misfits, as one subset's best point is a good start for the next.

    A subset that passes is certain. One that fails has failed a local descent from its best few points.
    """

    def __init__(self, rule: Rule, space: Space, starts: np.ndarray | None = None):
        self.rule, self.terms = rule, rule.terms
        self.names, self.units = _units(rule)
        """The observations, and each one's terms."""
        self.all = frozenset(range(len(self.names)))
        self.placer, self.random = Placer(space, rule.emulator.device), torch.Generator().manual_seed(0)
        self.descents, self.settled = 0, False
        self._scores: dict[Subset, Score] = {}
        self._searched: set[Subset] = set()
        count = int(np.clip(2e7 // len(self.terms), 64, POINTS))
        unit = torch.rand(count, len(space), generator=self.random, dtype=torch.float64)
        self.unit = unit if starts is None else torch.cat([_in_unit_cube(space, starts), unit])
        self._drawn = len(self.unit)
        self._most_variance: Tensor | None = None
        self.error, self.variance = self._evaluate(self.unit)
        # A descent would find corners that pass only as the emulator knows nothing there, and that no match would draw.
        self._most_variance = self.variance.amax(dim=0)

    def terms_of(self, subset: Iterable[int]) -> Tensor:
        return torch.cat([self.units[i] for i in sorted(subset)])

    def score(self, subset: Subset, extra: Tensor | float = 0.0) -> Score:
        """The rule that a match of these observations alone would use, with any `extra` variance for each term."""
        if isinstance(extra, Tensor) and self.rule.risk is not None:
            return self.rule.score_of(self.terms_of(subset), self.rule.twins.with_variance(extra))
        if subset not in self._scores:
            if sum(len(one) ** 2 for one in self._scores) > 2e7:  # Each holds a square matrix.
                self._scores.clear()
            self._scores[subset] = self.rule.score_of(self.terms_of(subset))
        return self._scores[subset]

    def misfits(self, rows: Tensor | slice | int = slice(None), extra: Tensor | float = 0.0) -> Tensor:
        """Of the points tried so far. `extra` is a further variance for each term."""
        return standardised(self.error[rows], self.variance[rows] + extra)

    def by_observation(self, misfit: Tensor) -> Tensor:
        """(..., observations): the size of each one's misfit, which for a whole field is the RMS."""
        if len(self.units) == misfit.shape[-1]:
            return misfit.abs()
        return torch.stack([misfit[..., terms].square().mean(dim=-1).sqrt() for terms in self.units], dim=-1)

    def settle(self, subset: Subset) -> None:
        """Let the points found so far decide this subset, with no search of its own."""
        self.settled = True
        self._searched.add(subset)

    def passes(self, subset: Subset) -> bool:
        """A subset is searched for once. After that, only the points that other searches find can redeem it."""
        enough = torch.inf if subset in self._searched else 1.0
        self._searched.add(subset)
        return not subset or self.best(subset, enough)[1] <= 1

    def best(self, subset: Subset, enough: float = 0.0, extra: Tensor | float = 0.0) -> tuple[int, float]:
        """The least implausible point, and its implausibility over the cutoff. The search stops at `enough`."""
        score, terms = self.score(subset, extra), self.terms_of(subset)
        if score.cutoff == torch.inf:
            return 0, 0.0
        values = score(self.misfits(extra=extra)[:, terms]) / score.cutoff
        if values.min() > enough:
            self._descend(values.topk(STARTS, largest=False).indices, score, terms, enough, extra)
            values = score(self.misfits(extra=extra)[:, terms]) / score.cutoff
        if enough >= 1 and enough < values.min() < NEAR_MISS:
            # The best points so far may all lie in one hollow, so these starts are from the first, uniform ones.
            starts = values[: self._drawn].topk(3 * STARTS, largest=False).indices
            self._descend(starts, score, terms, enough, extra)
            values = score(self.misfits(extra=extra)[:, terms]) / score.cutoff
        return int(values.argmin()), float(values.min())

    def point(self, row: int) -> np.ndarray:
        return self.placer(self.unit[[row]].to(self.rule.emulator.device))[0].cpu().numpy()

    def _evaluate(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Observed minus predicted, and the variance of that, for each term."""
        rule, x = self.rule, self.placer(unit.clone().to(self.rule.emulator.device))
        mean, variance = self.terms.at(x)
        error, variance = self.terms.value - mean, variance + self.terms.variance
        if rule.extremes:
            error.masked_fill_(rule.extremes(x)[:, None] & rule.extremes.terms, 0)
        if rule.collapse:
            error[rule.collapse(x)] = torch.nan if rule.collapse.ruled_out else 0
        lost = (error + variance).isnan()
        variance = torch.where(lost, self.terms.variance, variance).cpu()
        return error.masked_fill_(lost, FAR).cpu(), variance if self._most_variance is None else variance.clamp_max(
            self._most_variance
        )

    def _descend(self, rows: Tensor, score: Score, terms: Tensor, enough: float, extra: Tensor | float) -> None:
        """Damped Gauss-Newton steps on differences, beside random ones for a surface with no slope."""
        self.descents += 1
        unit, error, variance = self.unit[rows], self.error[rows], self.variance[rows]
        starts, size = torch.arange(len(unit)), unit.shape[1]

        def misfit(error: Tensor, variance: Tensor) -> Tensor:
            return standardised(error, variance + extra)[..., terms].clamp(-FAR, FAR) / score.cutoff

        def tried(points: Tensor) -> tuple[Tensor, ...]:
            return tuple(one.unflatten(0, points.shape[:2]) for one in self._evaluate(points.flatten(0, 1)))

        power, losses = POWERS[0], list[float]()
        reach = torch.logspace(-2.5, -0.5, 6)[:, None]
        for step in range(STEPS):
            here, width = misfit(error, variance), torch.where(unit > 0.5, -1, 1) * max(0.01 * 0.8**step, 1e-4)
            slopes = (misfit(*tried(unit[:, None] + torch.diag_embed(width))) - here[:, None]) / width[..., None]
            jumps = torch.randn(len(unit), len(reach), size, generator=self.random).double() * reach
            steps = [torch.zeros_like(unit[:, None]), _newton_steps(score, unit, here, slopes, power), jumps]
            points = (unit[:, None] + torch.cat(steps, dim=1)).clamp(1e-9, 1 - 1e-9)
            errors, variances = tried(points)
            loss, chosen = _loss(score, misfit(errors, variances), power).min(dim=1)
            unit, error, variance = (one[starts, chosen] for one in (points, errors, variances))
            losses.append(float(loss.min()))
            if (value := float(score(misfit(error, variance)).min())) <= enough:
                break
            if len(losses) < 3:
                continue
            pace = (losses[-3] - losses[-1]) / 2
            # It would not get there in ten more steps, nor by coming nearer to the largest misfit itself.
            if enough and value - 10 * pace > enough * len(terms) ** (0.5 / power) + 0.02:
                break
            if pace < 0.003 * losses[-1]:
                if not enough or power == POWERS[1]:
                    break
                power, losses = 2 * power, []
        self.unit, self.error = torch.cat([self.unit, unit]), torch.cat([self.error, error])
        self.variance = torch.cat([self.variance, variance])


def _counted(score: Score, misfit: Tensor) -> Tensor:
    """Each observation's misfit, or 0 for those that the rule lets disagree."""
    each = score.each(misfit)
    return each.scatter(-1, each.topk(score.nth - 1, dim=-1).indices, 0)


def _loss(score: Score, misfit: Tensor, power: int) -> Tensor:
    parts = torch.cat([_counted(score, misfit), score.joint(misfit)[..., None]], dim=-1)
    largest = parts.amax(dim=-1, keepdim=True).clamp_min(1e-12)
    return largest[..., 0] * torch.linalg.vector_norm(parts / largest, power, dim=-1)


def _newton_steps(score: Score, unit: Tensor, misfit: Tensor, slopes: Tensor, power: int) -> Tensor:
    """(starts, trials, inputs), by reweighted least squares, from `slopes` (starts, inputs, terms)."""
    scale = _loss(score, misfit, power).clamp_min(1e-12)[:, None]
    weights = (_counted(score, misfit) / scale) ** (power - 2)
    weights = weights if score.gains is None else weights * score.gains**2
    weighted = slopes * (weights if score.shares is None else weights @ score.shares.T)[:, None]
    if score.metric is not None:
        weighted += slopes @ score.metric * (score.joint(misfit)[:, None, None] / scale[..., None]) ** (power - 2)
    gradient = (weighted @ misfit[..., None])[..., 0]
    free = ~(((unit < 1e-6) & (gradient > 0)) | ((unit > 1 - 1e-6) & (gradient < 0)))
    curvature = weighted @ slopes.mT * free[:, None] * free[..., None]
    size = curvature.diagonal(dim1=1, dim2=2).mean(dim=1).clamp_min(1e-30)
    damping = size[:, None] * unit.new_tensor([1e-5, 1e-2, 0.3, 5])
    damped = curvature[:, None] + damping[..., None, None] * torch.eye(unit.shape[1])
    steps = -torch.linalg.solve_ex(damped, (gradient * free)[:, None, :, None].expand(-1, 4, -1, -1)).result[..., 0]
    return torch.cat([steps * length for length in (1, power**-0.5, 1 / (power - 1))], dim=1).nan_to_num()


def _units(rule: Rule) -> tuple[list[str], list[Tensor]]:
    terms = rule.terms
    if rule.risk is not None and len(terms) == len(terms.cells) <= MOST_NAMED:
        return terms.labels, list(torch.arange(len(terms))[:, None])
    return rule.observations.names, [torch.arange(part.start, part.stop) for part in terms.slices.values()]


def _in_unit_cube(space: Space, x: np.ndarray) -> Tensor:
    return (InputScaler(space)(torch.tensor(x)) + 0.5).nan_to_num(0.5).clamp(1e-9, 1 - 1e-9)
